"""One log, on standard error, for the supervisor and the workers. It names no patient or file."""

import json
import logging
import sys
import traceback
from contextvars import ContextVar
from datetime import UTC, datetime

from pcir_serving.settings import LogFormat

REQUEST_ID: ContextVar[str | None] = ContextVar("request_id", default=None)

# No other logger is heard, since pcir's readers and their libraries name the files that they read.
_LEVELS = {
    "pcir_serving": logging.INFO,
    "pcir.runtimes": logging.INFO,
    "asyncio": logging.ERROR,
    "bentoml": logging.WARNING,
    "uvicorn.error": logging.WARNING,
}


class _Formatter(logging.Formatter):
    def __init__(self, *, as_json: bool) -> None:
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time, message, request_id = timestamp(record.created), record.getMessage(), REQUEST_ID.get()
        if record.name == "asyncio":  # Its further lines quote the exception and the task's values.
            message = message.partition("\n")[0]
        trace = None
        if record.exc_info and record.exc_info[0]:  # An exception's own text may quote its input.
            trace = "".join(["Traceback:\n", *traceback.format_tb(record.exc_info[2])])
            trace += record.exc_info[0].__name__
        if not self._as_json:
            words = [time, record.levelname, message, request_id and f"[{request_id}]", trace]
            return " ".join(filter(None, words))
        line = {"time": time, "level": record.levelname.lower(), "message": message}
        more = {"pid": record.process, "request_id": request_id, "traceback": trace}
        facts = getattr(record, "facts", {})
        return json.dumps({**line, **facts, **{name: more[name] for name in more if more[name]}})


def timestamp(seconds: float) -> str:
    """Write a Unix time in ISO 8601, in UTC."""
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")


def log_to_stderr(kind: LogFormat) -> None:
    """Send this process's log to standard error."""
    handler = logging.StreamHandler()
    is_text = kind == "text" or (kind == "auto" and sys.stderr.isatty())
    handler.setFormatter(_Formatter(as_json=not is_text))
    logging.getLogger("pcir").handlers.clear()  # The command line has its own.
    logging.basicConfig(handlers=[logging.NullHandler()], force=True)
    logging.captureWarnings(True)
    logging.raiseExceptions = False  # On a full disk, a line is lost and nothing more.
    for name, level in _LEVELS.items():
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(level)
