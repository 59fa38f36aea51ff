"""HTTP to one server: its key, its certificate, waiting out a full queue, and what it answers."""

import os
import random
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cache
from typing import Any, Self, get_args, get_origin, get_type_hints

import httpx

from pcir.errors import InputError, PcirError

_field_types: Callable[[Any], dict[str, Any]] = cache(get_type_hints)


class ServerError(PcirError):
    """The server refused, or could not be reached, in which case `status` and `code` are None."""

    def __init__(self, message: str, status: int | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


class Connection:
    """Sends requests, and turns every failure into a `ServerError`. `Client` has the arguments."""

    def __init__(
        self,
        url: str = "http://127.0.0.1:3000",
        *,
        api_key: str | None = None,
        ca_file: str | os.PathLike[str] | None = None,
        chunk_size: int = 64,
        retries: int = 30,
        timeout: float = 120,
    ) -> None:
        if chunk_size < 1:
            raise InputError(f"chunk_size is {chunk_size}. It must be at least 1.")
        key = (api_key or "").strip()
        if not (key.isascii() and key.isprintable()):  # httpx's own error would quote it.
            raise InputError("api_key holds a character that no header can carry.")
        try:
            base_url, trust = httpx.URL(url), ssl.create_default_context(cafile=ca_file)
        except httpx.InvalidURL as error:
            raise InputError(f"The server's URL cannot be used: {error}.") from None
        except OSError as error:
            raise InputError(f"ca_file {ca_file} cannot be used: {error.strerror}.") from None
        self._chunk_size, self._retries = chunk_size, max(retries, 0)
        self._http = httpx.Client(
            base_url=base_url,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            verify=trust,
            timeout=timeout,
            trust_env=False,
            # A longer wait could meet a connection just as the server closes it.
            limits=httpx.Limits(keepalive_expiry=2),
        )

    def close(self) -> None:
        """Close the open connections."""
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send(self, method: str, path: str, query: Any = None, **body: Any) -> httpx.Response:
        """Return a successful response. Parameters that are None are left out."""
        params = {name: value for name, value in (query or {}).items() if value is not None}
        for retries_left in range(self._retries, -1, -1):
            if hasattr(body.get("content"), "seek"):
                body["content"].seek(0)
            try:
                response = self._http.request(method, path, params=params, **body)
            except httpx.TransportError as error:
                url, cause = self._http.base_url.copy_with(userinfo=b""), str(error) or repr(error)
                raise ServerError(f"No answer from {url}: {cause}") from error
            if response.is_success:
                return response
            if response.status_code != 429 or not retries_left:
                break
            wait = response.headers.get("Retry-After", "")
            # Spread out, so that callers who were refused together do not come back together.
            time.sleep((int(wait) if wait.isdecimal() else 1) * random.uniform(1, 1.25))
        problem = _json(response)
        raise ServerError(problem["detail"], response.status_code, problem.get("code"))

    def _call(self, method: str, path: str, query: Any = None, **body: Any) -> dict[str, Any]:
        return _json(self._send(method, path, query, **body))


def _json(response: httpx.Response) -> dict[str, Any]:
    with suppress(ValueError, TypeError):
        if (answer := dict(response.json())) and (response.is_success or "detail" in answer):
            return answer
    status = response.status_code  # It may be a proxy's page.
    raise ServerError(f"The answer, {status} {response.reason_phrase}, is not pcir's.", status)


def from_json(kind: Any, given: Any) -> Any:
    """Build dataclasses, also in lists, dictionaries and one another.

    Nothing is validated, as pydantic would: a newer server may send more fields and states.
    """
    if isinstance(kind, type) and is_dataclass(kind):
        types = _field_types(kind)
        return kind(**{name: from_json(types[name], given[name]) for name in types.keys() & given})
    if get_origin(kind) is list:
        return [from_json(get_args(kind)[0], each) for each in given]
    if get_origin(kind) is dict:
        return {name: from_json(get_args(kind)[1], each) for name, each in given.items()}
    return given
