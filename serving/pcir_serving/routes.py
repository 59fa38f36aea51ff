"""The routes. All are coroutines: FastAPI would hand a plain function to a thread."""

import asyncio
from importlib.resources import files
from typing import Annotated, Any

from fastapi import APIRouter, Path, Query, Request, Response
from fastapi.responses import HTMLResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST

from pcir.data import Row
from pcir.drift.report import DriftReport
from pcir.sites import site_name
from pcir_serving import metrics, problems
from pcir_serving.batching import Task
from pcir_serving.bodies import FIELD
from pcir_serving.problems import documented
from pcir_serving.schemas import DriftAnswer, ModelDescription, ScoreAnswer, ScoreQuery, SiteName
from pcir_serving.state.windows import SITE_LIMIT
from pcir_serving.uploads import read_upload
from pcir_serving.worker import Worker

# Apart, so that access control can guard the one and leave the other open.
api = APIRouter()
public = APIRouter()

_PAGE = files("pcir_serving").joinpath("index.html").read_bytes()
_FILE = {"type": "string", "format": "binary"}
_FORM = {
    "type": "object",
    "properties": {FIELD: {"type": "array", "items": _FILE, "minItems": 1}},
    "required": [FIELD],
    "additionalProperties": False,
}
_SCORE_BODY = {
    "required": True,
    "description": "One image (PNG, JPEG, TIFF, WebP, BMP), a uint8 N×H×W×3 `.npy`, or a form.",
    "content": {
        "application/octet-stream": {"schema": _FILE},
        "multipart/form-data": {"schema": _FORM},
    },
}


@api.post(
    "/v1/score",
    response_model=ScoreAnswer,
    openapi_extra={"requestBody": _SCORE_BODY},
    responses=documented(
        problems.MalformedBody,
        problems.SlowUpload,
        problems.TooManyBytes,
        problems.TooManyPatches,
        problems.TooManyPixels,
        problems.InvalidParameter,
        problems.UnreadableImage,
        problems.Overloaded,
    ),
)
async def score(request: Request, query: Annotated[ScoreQuery, Query()]) -> Response:
    """Score patches. In a form, an image that cannot be read is a `rejected` result."""
    worker = _worker(request)
    site, slide = site_name(query.site), query.slide.strip() or None
    with worker.capacity.claim() as claim:
        with metrics.READ_SECONDS.time():
            upload = await read_upload(request, claim, worker.settings)
        deployment = worker.deployment
        scored = await deployment.batcher.score(
            [
                Task(Row(item.name, item.image, site, slide=slide), item.pixels, query.heatmap)
                for item in upload.items
            ]
        )
        results = [result for result, _ in scored]
        if upload.is_one_image and results[0].status == "rejected":
            raise problems.UnreadableImage(f"The body cannot be scored: {results[0].message}.")
        observations = [observation for _, observation in scored if observation is not None]
        drift = await deployment.drift.record(site, slide, observations)
    worker.patches.count(site, results, may_label=drift.message != SITE_LIMIT)
    answer = ScoreAnswer(model=deployment.scorer.bundle.model, results=results, drift=drift)
    return Response(answer.model_dump_json(), media_type="application/json")


@api.get("/v1/drift", responses=documented(problems.StateUnavailable))
async def drift(request: Request) -> DriftAnswer:
    """Every monitored site's drift."""
    return DriftAnswer(sites=await _worker(request).deployment.drift.reports())


@api.get(
    "/v1/drift/{site:path}", responses=documented(problems.NotFound, problems.InvalidParameter)
)
async def site_drift(request: Request, site: Annotated[SiteName, Path()]) -> DriftReport:
    """One site's drift."""
    site = site_name(site)
    try:
        reports = await _worker(request).deployment.drift.reports(site)
    except problems.StateUnavailable as problem:
        return DriftReport(site=site, state="unavailable", message=str(problem))
    if not reports:
        raise _no_window(site)
    return reports[0]


@api.delete(
    "/v1/drift/{site:path}",
    status_code=204,
    responses=documented(problems.NotFound, problems.InvalidParameter, problems.StateUnavailable),
)
async def empty_window(request: Request, site: Annotated[SiteName, Path()]) -> None:
    """Empty a site's window, as after mending its scanner."""
    if not await _worker(request).deployment.drift.empty(site_name(site)):
        raise _no_window(site_name(site))


@api.get("/v1/model", responses={200: {"model": ModelDescription}}, response_model=None)
async def model(request: Request) -> dict[str, Any]:
    """The bundle that is being served."""
    return _worker(request).deployment.scorer.describe()


@api.get("/metrics", response_class=PlainTextResponse)
async def prometheus_metrics(request: Request) -> Response:
    """Metrics of all workers, in Prometheus's text format."""
    deployment = _worker(request).deployment
    try:
        reports = await deployment.drift.reports()
    except problems.StateUnavailable:
        reports = None
    text = await asyncio.to_thread(metrics.exposition, deployment.scorer, reports)
    return Response(text, media_type=CONTENT_TYPE_LATEST)


@public.get("/livez", response_class=PlainTextResponse)
async def live() -> str:
    """Answers while the worker's event loop runs."""
    return "ok\n"


@public.get("/readyz", response_class=PlainTextResponse)
async def ready() -> str:
    """A worker takes no connection until its model is warm. Scoring does not need the store."""
    return "ok\n"


@public.get("/", response_class=HTMLResponse)
async def page() -> Response:
    """A page for people, which loads nothing from anywhere else."""
    policy = "default-src 'none'; style-src 'unsafe-inline'"
    return HTMLResponse(_PAGE, headers={"Content-Security-Policy": policy})


def _worker(request: Request) -> Worker:
    worker: Worker = request.app.state.worker
    return worker


def _no_window(site: str) -> problems.NotFound:
    return problems.NotFound(f'No site "{site}" is monitored. GET /v1/drift lists those that are.')
