"""The BentoML service, for `pcir serve`, `bentoml serve` and `bentoml build` alike."""

from typing import Any

import bentoml
from starlette.types import ASGIApp, Receive, Scope, Send

from pcir_serving import preflight
from pcir_serving.api.app import create_app
from pcir_serving.api.connections import limit_connections
from pcir_serving.monitoring.logs import log_to_stderr
from pcir_serving.settings import Settings

app = create_app()
_settings = Settings.of()


class _MountedAppOnly(bentoml.Service[Any]):  # type: ignore[misc]  # Exported lazily, untyped.
    """BentoML runs the workers and their lifetimes. Requests go straight to the mounted app.

    BentoML's own routes would otherwise come first or fill the gaps: a page that loads a tag
    manager, metrics labelled by raw path, errors in other formats. Its tracing and timeout
    middleware, which no setting removes, also cost a good part of a small model's time.
    """

    def to_asgi(self, is_main: bool = True) -> ASGIApp:
        log_to_stderr(_settings.log_format)
        limit_connections(_settings.max_stall_seconds)
        bento: ASGIApp = super().to_asgi(is_main)

        async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
            await (bento if scope["type"] == "lifespan" else app)(scope, receive, send)

        return dispatch


@bentoml.service(
    name="pcir",
    service_class=_MountedAppOnly,
    workers=_settings.worker_count,
    http={"host": _settings.host, "port": _settings.port},
    metrics={"enabled": False},
)
@bentoml.asgi_app(app)
class Pcir:
    """Anomaly detection for histology. Settings come from the PCIR_* variables."""

    @bentoml.on_deployment  # type: ignore[untyped-decorator]
    def check_settings() -> None:  # BentoML calls it on the class.
        preflight.check_settings(_settings)
