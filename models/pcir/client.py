"""A client for `pcir serve`. It needs no model and no runtime."""

import io
import os
import random
import ssl
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar
from urllib.parse import quote

import httpx
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pcir.data.sites import site_name
from pcir.drift.report import DriftReport, Signal
from pcir.errors import ImageError, InputError, PcirError
from pcir.imaging.decode import ImageSource, read_image
from pcir.results import Result
from pcir.scorer import named

__all__ = ["Client", "ServerError"]

T = TypeVar("T", Result, DriftReport, Signal)

_CHUNK_BYTES = 8 * 2**20


class ServerError(PcirError):
    """The server refused, or could not be reached, in which case `status` and `code` are None."""

    def __init__(self, message: str, status: int | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


class _File(NamedTuple):
    name: str
    data: bytes
    fault: str | None = None


class Client:
    """Safe to share between threads. It uses no proxy, whatever the environment says.

    Args:
        url: The server's, such as "http://127.0.0.1:3000".
        api_key: If the server has keys.
        ca_file: The certificate to trust, if no public authority signed the server's.
        chunk_size: The most patches in a request.
        retries: How often a request is sent again after a 429.
        timeout: Seconds of silence before a request fails.
    """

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
            trust = ssl.create_default_context(cafile=ca_file)
        except OSError as error:
            raise InputError(f"ca_file {ca_file} cannot be used: {error.strerror}.") from None
        self._chunk_size = chunk_size
        self._retries = retries
        self._http = httpx.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            verify=trust,
            timeout=timeout,
            trust_env=False,
            # Under the server's 5 s, or a request could meet a connection as it is being closed.
            limits=httpx.Limits(keepalive_expiry=2),
        )

    def score(
        self,
        images: Iterable[ImageSource],
        site: str | None = None,
        *,
        slide: str | None = None,
        heatmap: bool = False,
    ) -> list[Result]:
        """As `Scorer.score`: a result for each image, in order. File names are not sent."""
        query = {"site": site or "", "slide": slide or "", "heatmap": heatmap}
        files = (_file(name, image) for name, image in named(images))
        return [result for chunk in self._chunks(files) for result in self._score(chunk, query)]

    def drift(self, site: str | None = None) -> DriftReport:
        report = self._call("GET", f"v1/drift/{quote(site_name(site), safe='')}")
        signals = {name: _record(Signal, signal) for name, signal in report["signals"].items()}
        return _record(DriftReport, {**report, "signals": signals})

    def describe(self) -> dict[str, Any]:
        """What `pcir inspect` prints of the model that is being served."""
        return self._call("GET", "v1/model")

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _chunks(self, files: Iterable[_File]) -> Iterator[list[_File]]:
        chunk: list[_File] = []
        size = 0
        for file in files:
            if chunk and (len(chunk) == self._chunk_size or size + len(file.data) > _CHUNK_BYTES):
                yield chunk
                chunk, size = [], 0
            chunk.append(file)
            size += len(file.data)
        if chunk:
            yield chunk

    def _score(self, chunk: Sequence[_File], query: dict[str, Any]) -> list[Result]:
        form = [("images", (str(index), file.data)) for index, file in enumerate(chunk)]
        try:
            answer = self._call("POST", "v1/score", files=form, params=query)
        except ServerError as error:
            if error.status != 413 or (len(chunk) == 1 and not chunk[0].data):
                raise
            if len(chunk) == 1:  # One image that is too large must not cost the others' results.
                return self._score([_File(chunk[0].name, b"", str(error))], query)
            half = len(chunk) // 2
            return self._score(chunk[:half], query) + self._score(chunk[half:], query)
        results = (_record(Result, result) for result in answer["results"])
        return [
            replace(result, name=file.name, message=file.fault or result.message)
            for file, result in zip(chunk, results, strict=True)
        ]

    def _call(self, method: str, path: str, **request: Any) -> dict[str, Any]:
        response = self._send(method, path, request)
        for _ in range(self._retries):
            if response.status_code != 429:
                break
            wait = response.headers.get("Retry-After", "")
            # Spread out, so that callers who were refused together do not come back together.
            time.sleep((int(wait) if wait.isdecimal() else 1) * random.uniform(1, 1.25))
            response = self._send(method, path, request)
        try:
            body = dict(response.json())
        except (ValueError, TypeError):  # A proxy's page, perhaps.
            body = {}
        if response.is_success and body:
            return body
        other = f"The answer, {response.status_code} {response.reason_phrase}, is not pcir's."
        raise ServerError(body.get("detail", other), response.status_code, body.get("code"))

    def _send(self, method: str, path: str, request: dict[str, Any]) -> httpx.Response:
        try:
            return self._http.request(method, path, **request)
        except httpx.TransportError as error:
            url = self._http.base_url.copy_with(userinfo=b"")
            raise ServerError(
                f"No answer from {url}: {str(error) or type(error).__name__}"
            ) from error


def _file(name: str, image: ImageSource) -> _File:
    """One that cannot be read goes as an empty file, so that the server fills in its result."""
    if isinstance(image, bytes):
        return _File(name, image)
    try:
        if isinstance(image, str | os.PathLike) and os.path.isfile(image):  # noqa: PTH113 - Never raises.
            return _File(name, Path(image).read_bytes())
        return _File(name, _png(read_image(image)))
    except ImageError as error:
        return _File(name, b"", str(error))
    except OSError as error:
        return _File(name, b"", f"the file cannot be read: {str(error.strerror).lower()}")


def _png(pixels: NDArray[np.uint8]) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG", compress_level=0)
    return file.getvalue()


def _record(kind: type[T], given: dict[str, Any]) -> T:
    """A newer server may send more fields."""
    return kind(**{field.name: given[field.name] for field in fields(kind) if field.name in given})
