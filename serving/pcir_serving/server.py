"""Checks all that could stop a worker from starting, then has BentoML run the workers.

BentoML restarts a failing worker for ever, so a mistake has to be found before the first.
"""

import logging
import os
import signal
import sys
import tempfile
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from circus.arbiter import Arbiter  # type: ignore[import-untyped]
from circus.exc import ConflictError  # type: ignore[import-untyped]

from pcir.errors import PcirError
from pcir_serving import preflight
from pcir_serving.inference import copies
from pcir_serving.inference.models import load_scorer
from pcir_serving.monitoring.logs import log_to_stderr
from pcir_serving.settings import MIB, Settings

logger = logging.getLogger(__name__)

_MODULE = "pcir_serving.service"
_CIRCUS = "bentoml._internal.utils.circus"
_DRAIN_SECONDS = 120
# glibc would otherwise raise its threshold to 32 MiB, and keep large images' memory in each thread.
_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(4 * MIB), "MALLOC_TRIM_THRESHOLD_": str(16 * MIB)}


def serve(settings: Settings) -> None:
    """Serve until SIGTERM or Ctrl+C. Takes over this process's environment and signals."""
    log_to_stderr(settings.log_format)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # Tidily, until BentoML takes over.
    preflight.check_settings(settings)
    address = preflight.free_address(settings)
    with (
        tempfile.TemporaryDirectory(prefix="pcir-serve-", dir=_memory_folder()) as home,
        _folder_for_copies(home) as for_copies,
    ):
        # BentoML wipes its metrics folder at each start, so two servers must not share a home.
        os.environ.update(settings.environment(), BENTOML_HOME=home)
        os.environ[copies.FOLDER_VARIABLE] = for_copies
        os.environ.update({name: os.environ.get(name, _MALLOC[name]) for name in _MALLOC})
        os.environ.pop("BENTOML_CONTAINERIZED", None)  # With it, dead workers stay dead.
        # In a process of its own, so that this one never holds a model or a GPU's memory.
        with ProcessPoolExecutor(1, initializer=_leave_ctrl_c_to_parent) as pool:
            trial = pool.submit(_try_model, settings)
            service = import_module(_MODULE).Pcir
            from _bentoml_impl.server import serve_http

            _raise_if_failed(trial, settings)
        state = preflight.try_store(settings.state)
        host = f"[{address}]" if ":" in address else address
        url = f"{'https' if settings.tls_cert else 'http'}://{host}:{settings.port}"
        logger.info("Starting on %s, with state in %s.", url, state)
        service.inject_config()
        import_module(_CIRCUS).create_standalone_arbiter = _private_arbiter  # type: ignore[attr-defined]
        server = serve_http(
            f"{_MODULE}:Pcir",
            working_dir=home,
            host=address,
            port=settings.port,
            ssl_certfile=settings.tls_cert and str(settings.tls_cert),
            ssl_keyfile=settings.tls_key and str(settings.tls_key),
            timeout_graceful_shutdown=_DRAIN_SECONDS,
            threaded=True,
        )
        _run_until_signalled(server.arbiter)


def _private_arbiter(watchers: list[Any], *, sockets: list[Any], **_: Any) -> Any:
    """BentoML's own opens two ports through which any local user could run commands, key or no key.

    It also looks for dead workers only every 10 s. `_run_until_signalled` does that instead.
    """
    return import_module(_CIRCUS).ThreadedArbiter(
        watchers, "inproc://control", "inproc://events", check_delay=-1, sockets=sockets
    )


def _run_until_signalled(arbiter: Any) -> None:
    """Left to itself, the arbiter drops a signal that comes while it is spawning a worker."""
    received: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: received.append(number))

    def tend() -> None:
        with suppress(ConflictError):  # It is busy, and will be asked again.
            if received:
                Arbiter.stop(arbiter)
            else:
                arbiter.manage_watchers()

    with arbiter.exit_stack:
        while arbiter._thread.is_alive():
            if arbiter.running:
                arbiter.loop.add_callback(tend)
            arbiter._thread.join(0.25)
    if not received:
        raise PcirError("The server stopped without being asked to. The log above says why.")


def _memory_folder() -> Path | None:
    """Metrics are memory-mapped files, and writing to one on a full disk kills the process."""
    folder = Path("/dev/shm")
    return folder if os.access(folder, os.W_OK) else None


def _folder_for_copies(home: str) -> AbstractContextManager[str]:
    try:
        return tempfile.TemporaryDirectory(prefix="pcir-bundle-", ignore_cleanup_errors=True)
    except OSError:  # The disk is full, or read-only.
        return nullcontext(home)


def _leave_ctrl_c_to_parent() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _try_model(settings: Settings) -> None:
    load_scorer(settings, settings.bundle)


def _raise_if_failed(trial: Future[None], settings: Settings) -> None:
    try:
        trial.result()
    except BrokenExecutor:
        raise PcirError(
            f"The process that loaded {settings.bundle} died: it ran out of memory, or the "
            "runtime crashed."
        ) from None
