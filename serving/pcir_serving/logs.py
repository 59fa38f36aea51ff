"""One log format, on standard error, for the supervisor and the workers."""

import logging

_LEVELS = {
    "pcir": logging.INFO,
    "pcir_serving": logging.INFO,
    "bentoml": logging.WARNING,
    "circus": logging.WARNING,
    "uvicorn.error": logging.WARNING,
    "python_multipart": logging.CRITICAL,  # It quotes a bad form's bytes; the caller is told.
}


def log_to_stderr() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", force=True)
    for name, level in _LEVELS.items():
        logger = logging.getLogger(name)
        logger.handlers.clear()  # BentoML's own write to standard output.
        logger.propagate = True
        logger.setLevel(level)
