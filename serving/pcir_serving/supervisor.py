"""Runs the BentoML service in worker processes under uvicorn, which replaces any that dies.

`bentoml serve` would open two control ports, through which any local user could run commands.

Each worker imports this module first, so it must not import anything that defines a metric.
"""

import os
import signal
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.types import ASGIApp
from uvicorn.supervisors import Multiprocess

from pcir.errors import PcirError
from pcir_serving.folders import METRICS_VARIABLE
from pcir_serving.monitoring import metric_files
from pcir_serving.settings import Settings

_DRAIN_SECONDS = 120
_HEALTH_CHECK_SECONDS = 120  # Loading a model can hold the interpreter's lock for long.
# uvicorn would take these as commands, and the server would outlive the terminal that it ran in.
_TERMINAL_SIGNALS = signal.SIGHUP, signal.SIGQUIT, signal.SIGTTIN, signal.SIGTTOU


def _application() -> ASGIApp:
    """Make a worker's app, without two of BentoML's middlewares that no setting removes.

    Its tracing costs as much as a small model. Its timeout would cut off long uploads, and keeps a
    timer for each request until that expires.
    """
    metric_files.reserve(Path(os.environ[METRICS_VARIABLE]))
    from pcir_serving.api.guard import Guard
    from pcir_serving.service import Pcir

    app: Starlette = Pcir.to_asgi()
    del app.user_middleware[: [layer.cls for layer in app.user_middleware].index(Guard)]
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


def run_workers(settings: Settings) -> None:
    """Serve until SIGTERM or Ctrl+C. Workers read their settings from the environment."""
    config = uvicorn.Config(
        _application,
        factory=True,
        host=settings.host,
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
