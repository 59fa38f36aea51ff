"""Starts a server: checks all that could stop a worker from starting, then runs the workers."""

import logging
import os
import signal
import sys
from dataclasses import replace

from pcir_serving import preflight
from pcir_serving.folders import new_folders
from pcir_serving.inference.model_store import is_tag
from pcir_serving.monitoring.logs import log_to_stderr
from pcir_serving.settings import MIB, Settings
from pcir_serving.supervisor import run_workers

logger = logging.getLogger(__name__)

# glibc would otherwise raise its threshold to 32 MiB, and keep large images' memory in each thread.
_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(4 * MIB), "MALLOC_TRIM_THRESHOLD_": str(16 * MIB)}


def serve(settings: Settings) -> None:
    """Serve until SIGTERM or Ctrl+C. Takes over this process's environment and signals."""
    log_to_stderr(settings.log_format)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # Tidily, until uvicorn takes over.
    preflight.check_settings(settings)
    address = preflight.free_address(settings)
    preflight.try_models(settings)
    state = preflight.try_store(settings.state)
    if settings.host.lower() not in (address, "localhost"):
        settings = replace(settings, allowed_hosts=(*settings.allowed_hosts, settings.host))
    settings = replace(settings, host=address)
    with new_folders() as folders:
        os.environ.update(_MALLOC | os.environ | settings.environment() | folders.environment())
        if not any(map(is_tag, filter(None, [settings.bundle, settings.shadow]))):
            # BentoML makes its home folder, and the user's may be read-only.
            os.environ["BENTOML_HOME"] = str(folders.control / "bentoml")
        host = f"[{address}]" if ":" in address else address
        url = f"{'https' if settings.tls_cert else 'http'}://{host}:{settings.port}"
        logger.info("Starting on %s, with state in %s.", url, state)
        run_workers(settings)
