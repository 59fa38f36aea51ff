"""One log format, on standard error, for the supervisor and the workers."""

import logging

# BentoML gives these handlers of its own, which write to standard output.
_THEIRS = ("bentoml", "circus", "uvicorn.error")


def log_to_stderr() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", force=True)
    for name in _THEIRS:
        theirs = logging.getLogger(name)
        theirs.handlers.clear()
        theirs.propagate = True
        theirs.setLevel(logging.WARNING)
    for name in ("pcir", "pcir_serving"):
        logging.getLogger(name).setLevel(logging.INFO)
    # It logs the offending bytes of a bad form, of which the caller is told anyway.
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)
