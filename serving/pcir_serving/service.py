"""The BentoML service. Its settings are the PCIR_* variables.

pcir serve BUNDLE
bentoml serve pcir_serving.service:Pcir
uvicorn --factory pcir_serving.service:Pcir.to_asgi
"""

import asyncio
import multiprocessing
import os
import signal
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import bentoml
from fastapi import FastAPI

from pcir_serving import preflight
from pcir_serving.api import bento
from pcir_serving.api.app import create_app
from pcir_serving.monitoring.logs import log_to_stderr
from pcir_serving.schemas import ScoreQuery
from pcir_serving.settings import Settings
from pcir_serving.worker import Worker, open_worker


class _GuardedService(bentoml.Service[Any]):  # type: ignore[misc]  # Exported lazily, untyped.
    """A service whose requests reach BentoML's app only after our keys and limits.

    The other routes are answered ahead of that app. Its tracing and timeout middleware, which no
    setting removes, cost a good part of a small model's time, and its page loads a tag manager.
    """

    def inject_config(self) -> None:
        settings = Settings.of()
        address = {"host": settings.host, "port": settings.port}  # BentoML's default is 0.0.0.0.
        self.config.update(workers=settings.worker_count, http=address)
        super().inject_config()

    def to_asgi(self, is_main: bool = True) -> FastAPI:
        log_to_stderr(Settings.of().log_format)
        inner = super().to_asgi(is_main)

        @asynccontextmanager
        async def lifespan(app: FastAPI) -> AsyncIterator[None]:
            async with inner.router.lifespan_context(inner):
                app.state.worker = bentoml.get_current_service().worker
                yield

        return create_app(lifespan, bento.router(inner, self.schema()))


@bentoml.service(
    name="pcir",
    service_class=_GuardedService,
    # pcir is on no package index, so a Bento's image installs it from the source that it carries.
    image=bentoml.images.Image().build_include("."),
    traffic={"timeout": 3600},  # The queue's bounds limit the wait, as they do for /v1/score.
    metrics={"enabled": False},  # BentoML's are labelled by raw path. Ours count its API too.
    logging={"access": {"enabled": False}},
)
class Pcir:
    """Anomaly detection for histology. Research software, not a medical device."""

    worker: Worker

    @bentoml.on_deployment  # type: ignore[untyped-decorator]
    def check_settings() -> None:  # BentoML calls it on the class.
        """Stop `bentoml serve` on a bad setting, before it starts any worker."""
        preflight.check_settings(Settings.of())

    @bentoml.on_startup  # type: ignore[untyped-decorator]
    async def load_model(self) -> None:
        """Load and warm up the model, and start its batcher, drift monitor and job queue."""
        self._resources = AsyncExitStack()
        if supervisor := _supervisor_pid():
            self._resources.callback(asyncio.create_task(_stop_with(supervisor)).cancel)
        self.worker = await self._resources.enter_async_context(open_worker(Settings.of()))

    @bentoml.on_shutdown  # type: ignore[untyped-decorator]
    async def drain(self) -> None:
        """Finish what is queued, store the drift windows, and give back a running job."""
        await self._resources.aclose()

    @bentoml.api  # type: ignore[untyped-decorator]
    async def score(
        self,
        images: list[str],
        site: str | None = "",
        slide: str | None = "",
        patient: str | None = "",
    ) -> dict[str, Any]:  # Given a schema, BentoML's client fails on a null heat map.
        """Score patches, each an image file in base64. The answer is that of POST /v1/score."""
        query = ScoreQuery(site=site or "", slide=slide or "", patient=patient or "")
        return await bento.score(self.worker, images, query)  # type: ignore[return-value]


def _supervisor_pid() -> int | None:
    if parent := multiprocessing.parent_process():
        return parent.pid
    return os.getppid() if bentoml.server_context.worker_index else None


async def _stop_with(supervisor: int) -> None:
    """Stop when the supervisor is killed, or its workers would hold its port for ever."""
    while os.getppid() == supervisor:
        await asyncio.sleep(1)
    signal.raise_signal(signal.SIGTERM)
