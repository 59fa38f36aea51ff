"""Checks all that could stop a worker from starting, then has BentoML run the workers.

BentoML restarts a failing worker for ever, so a mistake has to be found before the first.
"""

import errno
import logging
import os
import signal
import socket
import sys
import tempfile
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from contextlib import closing, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from circus.arbiter import Arbiter  # type: ignore[import-untyped]
from circus.exc import ConflictError  # type: ignore[import-untyped]

from pcir.errors import InputError, PcirError
from pcir_serving.logs import log_to_stderr
from pcir_serving.settings import Settings
from pcir_serving.state.store import Store, StoreError
from pcir_serving.worker import load_scorer

logger = logging.getLogger(__name__)

_MODULE = "pcir_serving.service"
_DRAIN_SECONDS = 120


def serve(settings: Settings) -> None:
    """Serve until SIGTERM or Ctrl+C. Takes over this process's environment and signals."""
    log_to_stderr()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # Tidily, until BentoML takes over.
    address = _free_address(settings.host, settings.port)
    with tempfile.TemporaryDirectory(prefix="pcir-serve-", dir=_memory_folder()) as home:
        # BentoML wipes its metrics folder at each start, so two servers must not share a home.
        os.environ.update(settings.environment(), BENTOML_HOME=home)
        # In a process of its own, so that this one never holds a model or a GPU's memory.
        with ProcessPoolExecutor(1, initializer=_leave_ctrl_c_to_parent) as pool:
            trial = pool.submit(_try_model, settings)
            service = import_module(_MODULE).Pcir
            from _bentoml_impl.server import serve_http

            _raise_if_failed(trial, settings)
        state = _try_store(settings.state)
        host = f"[{address}]" if ":" in address else address
        logger.info("Starting on http://%s:%d, with state in %s.", host, settings.port, state)
        service.inject_config()
        server = serve_http(
            f"{_MODULE}:Pcir",
            working_dir=home,
            host=address,
            port=settings.port,
            timeout_graceful_shutdown=_DRAIN_SECONDS,
            threaded=True,
        )
        _run_until_signalled(server.arbiter)


def _run_until_signalled(arbiter: Any) -> None:
    """Left to itself, the arbiter drops a signal that comes while it is spawning a worker."""
    received: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: received.append(number))

    def stop_unless_busy() -> None:
        with suppress(ConflictError):
            Arbiter.stop(arbiter)

    with arbiter.exit_stack:
        while arbiter._thread.is_alive():
            if received and arbiter.running:
                arbiter.loop.add_callback(stop_unless_busy)
            arbiter._thread.join(0.1)
    if not received:
        raise PcirError("The server stopped without being asked to. The log above says why.")


def _free_address(host: str, port: int) -> str:
    """The host as an IP address, which is all that BentoML takes, if the port can be had."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        socket.create_server(address, family=family).close()
    except (socket.gaierror, UnicodeError):
        raise InputError(f'--host "{host}" is not an address. Try 127.0.0.1.') from None
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise PcirError(f"Port {port} is in use on {host}. Choose another --port.") from None
        raise InputError(
            f"Cannot listen on {host}, port {port}: {os.strerror(error.errno or 0).lower()}. "
            "Choose another --host or --port."
        ) from None
    return str(address[0])


def _memory_folder() -> Path | None:
    """Metrics are memory-mapped files, and writing to one on a full disk kills the process."""
    folder = Path("/dev/shm")
    return folder if os.access(folder, os.W_OK) else None


def _leave_ctrl_c_to_parent() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _try_model(settings: Settings) -> None:
    load_scorer(settings)


def _raise_if_failed(trial: Future[None], settings: Settings) -> None:
    try:
        trial.result()
    except BrokenExecutor:
        raise PcirError(
            f"The process that loaded {settings.bundle} died: it ran out of memory, or the "
            "runtime crashed."
        ) from None


def _try_store(state: str) -> str:
    with closing(Store(state)) as store:
        try:
            with store.transaction():
                pass
        except StoreError as error:
            if store.is_local:
                raise InputError(
                    f"{store} cannot be used: {error}. Choose another --state."
                ) from None
            logger.warning("Drift is unavailable until %s answers: %s", store, error)
        return str(store)
