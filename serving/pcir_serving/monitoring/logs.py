"""One log, on standard error, for the supervisor and the workers."""

import logging
import sys
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

from pythonjsonlogger.json import JsonFormatter

from pcir_serving.settings import LogFormat

REQUEST_ID: ContextVar[str | None] = ContextVar("request_id", default=None)

_LEVELS = {
    "pcir": logging.INFO,
    "pcir_serving": logging.INFO,
    "bentoml": logging.WARNING,
    "uvicorn.error": logging.WARNING,
    "psycopg": logging.ERROR,  # It warns of each broken connection; an outage is logged once.
}


class _JsonFormatter(JsonFormatter):
    def add_fields(
        self, line: dict[str, Any], record: logging.LogRecord, message: dict[str, Any]
    ) -> None:
        line.update(time=timestamp(record.created), level=record.levelname.lower())
        super().add_fields(line, record, message)
        if request_id := REQUEST_ID.get():
            line["request_id"] = request_id


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        request_id = f" [{found}]" if (found := REQUEST_ID.get()) else ""
        return f"{timestamp(record.created)} {record.levelname} {record.message}{request_id}"


def timestamp(seconds: float) -> str:
    """Write a Unix time in ISO 8601, in UTC."""
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")


def log_to_stderr(kind: LogFormat) -> None:
    """Send this process's logs, and those of its libraries, to standard error."""
    handler = logging.StreamHandler()
    if kind == "text" or (kind == "auto" and sys.stderr.isatty()):
        handler.setFormatter(_TextFormatter())
    else:
        names = {"process": "pid", "exc_info": "traceback"}
        handler.setFormatter(_JsonFormatter(["message", "process"], rename_fields=names))
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.raiseExceptions = False  # On a full disk, a line is lost and nothing more.
    for name, level in _LEVELS.items():
        logger = logging.getLogger(name)
        logger.handlers.clear()  # BentoML's own write to standard output.
        logger.propagate = True
        logger.setLevel(level)
