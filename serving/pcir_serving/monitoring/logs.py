"""One log, on standard error, for the supervisor and the workers."""

import json
import logging
import sys
from contextvars import ContextVar
from datetime import UTC, datetime

from pcir_serving.settings import LogFormat

REQUEST_ID: ContextVar[str | None] = ContextVar("request_id", default=None)

_LEVELS = {
    "pcir": logging.INFO,
    "pcir_serving": logging.INFO,
    "bentoml": logging.WARNING,
    "circus": logging.WARNING,
    "uvicorn.error": logging.WARNING,
    "psycopg": logging.ERROR,  # It warns of each broken connection; an outage is logged once.
    "python_multipart": logging.CRITICAL,  # It quotes a bad form's bytes; the caller is told.
}


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": timestamp(record.created),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            "pid": record.process,
            **getattr(record, "facts", {}),
        }
        if request_id := REQUEST_ID.get():
            line["request_id"] = request_id
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        request_id = f" [{found}]" if (found := REQUEST_ID.get()) else ""
        return f"{timestamp(record.created)} {record.levelname} {record.message}{request_id}"


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")


def log_to_stderr(kind: LogFormat) -> None:
    handler = logging.StreamHandler()
    is_text = kind == "text" or (kind == "auto" and sys.stderr.isatty())
    handler.setFormatter(_Text() if is_text else _Json())
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.raiseExceptions = False  # On a full disk, a line is lost and nothing more.
    for name, level in _LEVELS.items():
        logger = logging.getLogger(name)
        logger.handlers.clear()  # BentoML's own write to standard output.
        logger.propagate = True
        logger.setLevel(level)
