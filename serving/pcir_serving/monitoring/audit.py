"""The audit log: a line of JSON for each verdict and action, with the key that asked for it."""

import asyncio
import hashlib
import json
import logging
import os
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pcir.errors import InputError
from pcir.results import Result
from pcir_serving.monitoring import logs, metrics

logger = logging.getLogger(__name__)

FORMAT_VERSION = 3
_FIELDS = ("site", "slide", "status", "score", "p_value", "is_anomaly", "calibrated")

Lines = Iterable[Mapping[str, Any]]
_ONE_LINE: Lines = [{}]


class AuditLog:
    """Appends to the log, if there is one. A failure to write is counted, and stops nothing."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="audit")
        self._is_failing = False
        try:
            self._write("")
        except OSError as error:
            raise InputError(f"--audit-log {path} cannot be written: {error.strerror}.") from None

    async def log(self, event: str, key: str, lines: Lines = _ONE_LINE, /, **shared: Any) -> None:
        """Do `append` for the request in hand, off the event loop."""
        if self._path:
            shared["request_id"] = logs.REQUEST_ID.get()
            await asyncio.wrap_future(self._thread.submit(self.append, event, key, lines, **shared))

    def append(
        self, event: str, key: str | None, lines: Lines = _ONE_LINE, /, **shared: Any
    ) -> None:
        """Write each of `lines` with the event, the key's name and `shared`. It blocks."""
        if not self._path:
            return
        head = {"format_version": FORMAT_VERSION, "time": logs.timestamp(time.time())}
        head |= {"event": event, "key": key, **shared}
        texts = [json.dumps({**head, **line}) + "\n" for line in lines]
        try:
            self._write("\n" * self._is_failing + "".join(texts))  # The last line may be torn.
        except OSError as error:
            metrics.AUDIT_DROPPED.inc(len(texts))
            if not self._is_failing:
                logger.error("The audit log cannot be written: %s.", error.strerror)
            self._is_failing = True
        else:
            self._is_failing = False

    def _write(self, text: str) -> None:
        if self._path:
            # Opened each time, so that it can be rotated. One append keeps workers' lines apart.
            with open(self._path, "ab", opener=partial(os.open, mode=0o600)) as file:
                file.write(text.encode())


def verdict(result: Result, image: object) -> dict[str, Any]:
    """Give a patch's line, with the hash of its file's bytes or its array's pixels."""
    data = image.tobytes() if isinstance(image, np.ndarray) else image
    digest = hashlib.sha256(data).hexdigest() if isinstance(data, bytes) else None
    return {"image_sha256": digest} | {field: getattr(result, field) for field in _FIELDS}
