"""The audit log: a line of JSON for each result, with the image's hash and never its name."""

import asyncio
import hashlib
import json
import logging
import os
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pcir.errors import InputError
from pcir.results import Result
from pcir_serving.monitoring import logs, metrics

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2  # Version 1 had no revision.
_FIELDS = ("site", "status", "score", "p_value", "is_anomaly", "calibrated")


class AuditLog:
    """Appends to the log. A failure to write is counted and reported, and stops nothing."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="audit")
        self._is_failing = False

    def check(self) -> None:
        """Raise an `InputError` unless the log can be written."""
        try:
            self._append(b"")
        except OSError as error:
            raise InputError(
                f"--audit-log {self._path} cannot be written: {error.strerror}."
            ) from None

    async def record_request(
        self,
        model: str,
        revision: str,
        images: Sequence[bytes | NDArray[np.uint8]],
        results: Sequence[Result],
    ) -> None:
        """Hash a request's images and append their results, off the event loop."""
        hashed = zip(map(_sha256, images), results, strict=True)  # Lazily, so on the thread.
        request_id = logs.REQUEST_ID.get()
        await asyncio.wrap_future(
            self._thread.submit(
                self.record, model, hashed, request_id=request_id, revision=revision
            )
        )

    def record(
        self, model: str, results: Iterable[tuple[str | None, Result]], **origin: str | None
    ) -> None:
        """Append a line for each pair of an image's hash and its result. It blocks."""
        shared = {"format_version": FORMAT_VERSION, "time": logs.timestamp(time.time()), **origin}
        lines = [
            json.dumps(
                {**shared, "model": model, "image_sha256": digest}
                | {field: getattr(result, field) for field in _FIELDS}
            )
            for digest, result in results
        ]
        try:
            self._append("".join(f"{line}\n" for line in lines).encode())
        except OSError as error:
            metrics.AUDIT_DROPPED.inc(len(lines))
            if not self._is_failing:
                logger.error("The audit log cannot be written: %s.", error.strerror)
            self._is_failing = True
        else:
            self._is_failing = False

    def _append(self, data: bytes) -> None:
        # Opened each time, so that it can be rotated. One append keeps workers' lines apart.
        with open(self._path, "ab", opener=_private) as file:
            file.write(b"\n" + data if self._is_failing else data)  # The last line may be torn.


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _sha256(image: bytes | NDArray[np.uint8]) -> str:
    return hashlib.sha256(image if isinstance(image, bytes) else image.tobytes()).hexdigest()
