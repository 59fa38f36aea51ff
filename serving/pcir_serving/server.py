"""Runs the BentoML service in worker processes under uvicorn, which replaces any that dies.

`bentoml serve` would open two control ports, through which any local user could run commands.
"""

import logging
import os
import signal
import sys
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from uvicorn.supervisors import Multiprocess

from pcir.errors import PcirError
from pcir_serving import preflight, scratch
from pcir_serving.monitoring.logs import log_to_stderr
from pcir_serving.settings import MIB, Settings

logger = logging.getLogger(__name__)

_DRAIN_SECONDS = 120
_HEALTH_CHECK_SECONDS = 120  # Loading a model can hold the interpreter's lock for long.
# uvicorn would take these as commands, and the server would outlive the terminal that it ran in.
_TERMINAL_SIGNALS = signal.SIGHUP, signal.SIGQUIT, signal.SIGTTIN, signal.SIGTTOU
# glibc would otherwise raise its threshold to 32 MiB, and keep large images' memory in each thread.
_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(4 * MIB), "MALLOC_TRIM_THRESHOLD_": str(16 * MIB)}


def serve(settings: Settings) -> None:
    """Serve until SIGTERM or Ctrl+C. Takes over this process's environment and signals."""
    log_to_stderr(settings.log_format)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # Tidily, until uvicorn takes over.
    address = preflight.free_address(settings)
    settings = preflight.check(settings)
    os.environ.pop(scratch.VARIABLE, None)
    with scratch.scratch_folder() as folder:
        os.environ.update(_MALLOC | os.environ | settings.environment())
        os.environ[scratch.VARIABLE] = str(folder)
        home = Path(os.environ.get("BENTOML_HOME", "~/bentoml")).expanduser()
        if not (home.exists() or os.access(home.parent, os.W_OK)):  # BentoML insists on making it.
            os.environ["BENTOML_HOME"] = str(folder / "bentoml")
        host = f"[{address}]" if ":" in address else address
        scheme = "https" if settings.tls_cert else "http"
        logger.info("Starting on %s://%s:%d.", scheme, host, settings.port)
        _run_workers(settings, address)


def _application() -> Starlette:
    """Make a worker's app, without the two middlewares that BentoML puts before the guard.

    No setting removes them. Its tracing costs as much as a small model. Its timeout would cut off
    long uploads, and keeps a timer for each request until that expires.
    """
    from pcir_serving.api.guard import Guard
    from pcir_serving.service import Pcir

    app: Starlette = Pcir.to_asgi()  # type: ignore[attr-defined]
    layers: list[object] = [layer.cls for layer in app.user_middleware]
    del app.user_middleware[: layers.index(Guard)]
    return app


class _Supervisor(Multiprocess):
    has_failed = False

    def keep_subprocess_alive(self) -> None:
        if self.should_exit.is_set():
            return
        for worker in self.processes:
            # With this end open here too, a worker that died in a health check would seem slow.
            worker.child_conn.close()
        super().keep_subprocess_alive()
        self.has_failed = self.should_exit.is_set()


def _run_workers(settings: Settings, address: str) -> None:
    config = uvicorn.Config(
        _application,
        factory=True,
        host=address,
        port=settings.port,
        workers=settings.worker_count,
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
        http="pcir_serving.api.connections:HeaderTimeout",
        timeout_keep_alive=settings.max_stall_seconds,  # type: ignore[arg-type]
        # uvloop accepts one connection for each turn of its loop. Under a flood the turns are
        # long, and new callers would wait in the kernel's queue instead of being told 429.
        loop="asyncio",
        ws="none",
        lifespan="on",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_graceful_shutdown=_DRAIN_SECONDS,
        timeout_worker_healthcheck=_HEALTH_CHECK_SECONDS,
    )
    with config.bind_socket() as listener:
        handlers = {number: signal.getsignal(number) for number in _TERMINAL_SIGNALS}
        supervisor = _Supervisor(config, [listener])
        for number, handler in handlers.items():
            signal.signal(number, handler)
        supervisor.run()
    if supervisor.has_failed:
        raise PcirError("A worker could not start, so the server stopped. The log says why.")
