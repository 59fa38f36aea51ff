"""The routes. All are coroutines: FastAPI would hand a plain function to a thread."""

import asyncio
from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Path, Query, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST

from pcir.data import Row
from pcir.data.sites import site_name
from pcir.drift.report import DriftReport
from pcir_serving import console, errors
from pcir_serving.api.bodies import FIELD
from pcir_serving.api.uploads import read_upload
from pcir_serving.errors import documented
from pcir_serving.inference import reload
from pcir_serving.inference.batcher import Task
from pcir_serving.jobs import routes as jobs
from pcir_serving.monitoring import metrics
from pcir_serving.schemas import (
    BINARY,
    DriftAnswer,
    DriftHistory,
    ModelDescription,
    ScoreAnswer,
    ScoreQuery,
    SiteName,
)
from pcir_serving.state.windows import SITE_LIMIT
from pcir_serving.worker import worker_of

_BEARER = HTTPBearer(auto_error=False, description="An API key, if the server has any.")


async def _check_access(
    request: Request, given: Annotated[HTTPAuthorizationCredentials | None, Depends(_BEARER)]
) -> None:
    local_address, _ = request.scope["server"]
    worker_of(request).access.check_call(given.credentials if given else None, local_address)


api = APIRouter(
    dependencies=[Depends(_check_access)],
    responses=documented(errors.Unauthorized, errors.Forbidden),
)
api.include_router(jobs.router)
public = APIRouter()
public.include_router(console.router)

# An empty one is more likely a script's unset variable than a wish to empty `default`.
_SiteInPath = Annotated[SiteName, Path(min_length=1)]

_FORM = {
    "type": "object",
    "properties": {FIELD: {"type": "array", "items": BINARY, "minItems": 1}},
    "required": [FIELD],
    "additionalProperties": False,
}
_SCORE_BODY = {
    "required": True,
    "description": "One image (PNG, JPEG, TIFF, WebP, BMP), a uint8 N×H×W×3 `.npy`, or a form.",
    "content": {
        "application/octet-stream": {"schema": BINARY},
        "multipart/form-data": {"schema": _FORM},
    },
}


@api.post(
    "/v1/score",
    response_model=ScoreAnswer,
    openapi_extra={"requestBody": _SCORE_BODY},
    responses=documented(
        errors.MalformedBody,
        errors.SlowUpload,
        errors.TooManyBytes,
        errors.TooManyPatches,
        errors.TooManyPixels,
        errors.InvalidParameter,
        errors.UnreadableImage,
        errors.Overloaded,
    ),
)
async def score(request: Request, query: Annotated[ScoreQuery, Query()]) -> Response:
    """Score patches. In a form, an image that cannot be read is a `rejected` result."""
    worker = worker_of(request)
    site, slide = site_name(query.site), query.slide.strip() or None
    with worker.capacity.claim() as claim:
        with metrics.READ_SECONDS.time():
            upload = await read_upload(request, claim, worker.settings)
        tasks = [
            Task(Row(item.name, item.image, site, slide=slide), item.pixels, query.heatmap)
            for item in upload.items
        ]
        with worker.deployments.use() as deployment:
            scored = await deployment.batcher.score(tasks)
            results = [result for result, _ in scored]
            if upload.is_one_image and results[0].status == "rejected":
                raise errors.UnreadableImage(f"The body cannot be scored: {results[0].message}.")
            observations = [observation for _, observation in scored if observation is not None]
            drift = await deployment.drift.record(site, slide, observations)
        model = deployment.scorer.bundle.model
        if worker.audit:
            await worker.audit.record_request(model, upload.items, results)
    worker.patches.count(site, results, may_label=drift.message != SITE_LIMIT)
    answer = ScoreAnswer(model=model, results=results, drift=drift)
    return Response(answer.model_dump_json(), media_type="application/json")


@api.get("/v1/drift", responses=documented(errors.StateUnavailable))
async def drift(request: Request) -> DriftAnswer:
    """Every monitored site's drift."""
    with worker_of(request).deployments.use() as deployment:
        return DriftAnswer(sites=await deployment.drift.reports())


@api.get(
    "/v1/drift/{site:path}/history",
    responses=documented(errors.NotFound, errors.InvalidParameter, errors.StateUnavailable),
)
async def drift_history(request: Request, site: _SiteInPath) -> DriftHistory:
    """A point for each minute in which the site sent patches, and for each change of state."""
    with worker_of(request).deployments.use() as deployment:
        points = await deployment.drift.points(site_name(site))
    if points is None:
        raise _no_window(site_name(site))
    return DriftHistory(points=points)


@api.get("/v1/drift/{site:path}", responses=documented(errors.NotFound, errors.InvalidParameter))
async def site_drift(request: Request, site: _SiteInPath) -> DriftReport:
    """One site's drift."""
    site = site_name(site)
    try:
        with worker_of(request).deployments.use() as deployment:
            reports = await deployment.drift.reports(site)
    except errors.StateUnavailable as problem:
        return DriftReport(site=site, state="unavailable", message=str(problem))
    if not reports:
        raise _no_window(site)
    return reports[0]


@api.delete(
    "/v1/drift/{site:path}",
    status_code=204,
    responses=documented(errors.NotFound, errors.InvalidParameter, errors.StateUnavailable),
)
async def empty_window(request: Request, site: _SiteInPath) -> None:
    """Empty a site's window, as after mending its scanner."""
    with worker_of(request).deployments.use() as deployment:
        if not await deployment.drift.empty(site_name(site)):
            raise _no_window(site_name(site))


@api.get("/v1/model", responses={200: {"model": ModelDescription}}, response_model=None)
async def model(request: Request) -> dict[str, Any]:
    """The bundle that is being served."""
    return worker_of(request).deployments.current.scorer.describe()


@api.post(
    "/v1/model/reload",
    response_model=None,
    responses={
        200: {"model": ModelDescription},
        **documented(errors.Conflict, errors.BadBundle, errors.NoRoom),
    },
)
async def reload_model(request: Request) -> dict[str, Any]:
    """Have every worker take the bundle that is now at the served path, and wait until they do."""
    await reload.reload_all(worker_of(request).settings.bundle)
    return await model(request)


@api.get("/openapi.json", include_in_schema=False)
async def schema(request: Request) -> Response:
    return JSONResponse(request.app.openapi())


@api.get("/metrics", response_class=PlainTextResponse)
async def prometheus_metrics(request: Request) -> Response:
    """Metrics of all workers, in Prometheus's text format."""
    worker, reports, states = worker_of(request), None, None
    with suppress(errors.StateUnavailable), worker.deployments.use() as deployment:
        reports = await deployment.drift.reports()
        states = (await worker.jobs.ask(worker.jobs.table.states)).values()
    scorer = worker.deployments.current.scorer
    text = await asyncio.to_thread(metrics.exposition, scorer, reports, states)
    return Response(text, media_type=CONTENT_TYPE_LATEST)


@public.get("/livez", response_class=PlainTextResponse)
async def live() -> str:
    """Answers while the worker's event loop runs."""
    return "ok\n"


@public.get("/readyz", response_class=PlainTextResponse)
async def ready() -> str:
    """A worker takes no connection until its model is warm. Scoring does not need the store."""
    return "ok\n"


def _no_window(site: str) -> errors.NotFound:
    return errors.NotFound(f'No site "{site}" is monitored. GET /v1/drift lists those that are.')
