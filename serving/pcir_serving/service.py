"""The BentoML service, which `pcir serve` runs. Its settings are the PCIR_* variables."""

# BentoML exports its decorators lazily, with no types.
# mypy: disable-error-code="untyped-decorator, attr-defined, return-value"

from contextlib import AsyncExitStack
from typing import Any

import bentoml

from pcir_serving import preflight
from pcir_serving.api.app import app
from pcir_serving.api.guard import Guard
from pcir_serving.api.scoring import score_base64
from pcir_serving.schemas import ScoreQuery
from pcir_serving.settings import Settings
from pcir_serving.worker import Worker, dedicate


@bentoml.service(
    name="pcir",
    # pcir is on no package index, so a Bento's image installs it from the source that it carries.
    image=bentoml.images.Image().build_include("."),
    http={"host": "127.0.0.1"},
    traffic={"timeout": 600},
    metrics={"enabled": False},  # BentoML's are labelled by raw path. The guard counts instead.
    logging={"access": {"enabled": False}},
)
@bentoml.asgi_app(app)
class Pcir:
    """Anomaly detection for histology. Research software, not a medical device."""

    @bentoml.on_deployment
    def check_settings() -> None:  # BentoML calls it on the class.
        """Stop a built Bento on a bad setting, before it starts any worker."""
        preflight.check(Settings.of())

    @bentoml.on_startup
    async def load_model(self) -> None:
        """Load and warm up the model, and start its batcher, drift monitor and job queue."""
        dedicate(settings := Settings.of())
        async with AsyncExitStack() as stack:
            self.worker = Worker(settings, stack)
            self._resources = stack.pop_all()

    @bentoml.on_shutdown
    async def drain(self) -> None:
        """Finish what is queued, store the drift windows, and give back a running job."""
        await self._resources.aclose()

    @bentoml.api
    async def score(
        self,
        images: list[str],
        ctx: bentoml.Context,
        site: str | None = "",
        slide: str | None = "",
        patient: str | None = "",
    ) -> dict[str, Any]:  # Given a schema, BentoML's client fails on a null heat map.
        """Score patches, each an image file in base64. The answer is that of POST /v1/score."""
        query = ScoreQuery(site=site or "", slide=slide or "", patient=patient or "")
        return await score_base64(ctx, images, query)


Pcir.add_asgi_middleware(Guard)
