"""HTTP to one server: its key, its certificate, waiting out a full queue, and its errors."""

import os
import random
import ssl
import time
from typing import Any

import httpx

from pcir.errors import InputError, PcirError


class ServerError(PcirError):
    """The server refused, or could not be reached, in which case `status` and `code` are None."""

    def __init__(self, message: str, status: int | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


class Connection:
    """Sends requests, and turns every failure into a `ServerError`. `Client` has the arguments."""

    def __init__(
        self,
        url: str,
        api_key: str | None,
        ca_file: str | os.PathLike[str] | None,
        retries: int,
        timeout: float,
    ) -> None:
        key = (api_key or "").strip()
        if not (key.isascii() and key.isprintable()):  # httpx's own error would quote it.
            raise InputError("api_key holds a character that no header can carry.")
        try:
            base_url, trust = httpx.URL(url), ssl.create_default_context(cafile=ca_file)
        except httpx.InvalidURL as error:
            raise InputError(f"The server's URL cannot be used: {error}.") from None
        except OSError as error:
            raise InputError(f"ca_file {ca_file} cannot be used: {error.strerror}.") from None
        self._retries = retries
        self._http = httpx.Client(
            base_url=base_url,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            verify=trust,
            timeout=timeout,
            trust_env=False,
            # A longer wait could meet a connection just as the server closes it.
            limits=httpx.Limits(keepalive_expiry=2),
        )

    def send(
        self, method: str, path: str, query: dict[str, Any] | None = None, **body: Any
    ) -> httpx.Response:
        """Return a successful response. Parameters that are None are left out."""
        params = {name: value for name, value in (query or {}).items() if value is not None}
        response = self._send_once(method, path, params=params, **body)
        for _ in range(self._retries):
            if response.status_code != 429:
                break
            wait = response.headers.get("Retry-After", "")
            # Spread out, so that callers who were refused together do not come back together.
            time.sleep((int(wait) if wait.isdecimal() else 1) * random.uniform(1, 1.25))
            response = self._send_once(method, path, params=params, **body)
        if not response.is_success:
            raise _refusal(response)
        return response

    def call(
        self, method: str, path: str, query: dict[str, Any] | None = None, **body: Any
    ) -> dict[str, Any]:
        """Return a successful response's JSON."""
        response = self.send(method, path, query, **body)
        if answer := _json(response):
            return answer
        raise _refusal(response)

    def close(self) -> None:
        """Close the open connections."""
        self._http.close()

    def _send_once(self, method: str, path: str, **request: Any) -> httpx.Response:
        try:
            return self._http.request(method, path, **request)
        except httpx.TransportError as error:
            url = self._http.base_url.copy_with(userinfo=b"")
            raise ServerError(
                f"No answer from {url}: {str(error) or type(error).__name__}"
            ) from error


def _json(response: httpx.Response) -> dict[str, Any]:
    try:
        return dict(response.json())
    except (ValueError, TypeError):  # A proxy's page, perhaps.
        return {}


def _refusal(response: httpx.Response) -> ServerError:
    problem = _json(response)
    other = f"The answer, {response.status_code} {response.reason_phrase}, is not pcir's."
    return ServerError(problem.get("detail", other), response.status_code, problem.get("code"))
