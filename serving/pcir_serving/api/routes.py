"""The probes, the metrics and the schema. Routes are coroutines, or FastAPI would use a thread."""

import asyncio
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Path, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST

from pcir.data.sites import site_name
from pcir.drift.report import DriftReport
from pcir_serving import errors
from pcir_serving.errors import documented
from pcir_serving.monitoring import metrics
from pcir_serving.monitoring.feedback import SiteFeedback, feedback_metrics, summarise
from pcir_serving.schemas import DriftAnswer, DriftHistory, SiteName
from pcir_serving.state.feedback import read_reviews
from pcir_serving.worker import worker_of

router = APIRouter()
probes = APIRouter()

# An empty one is more likely a script's unset variable than a wish to empty `default`.
_SiteInPath = Annotated[SiteName, Path(min_length=1)]


@router.get("/v1/drift", responses=documented(errors.StateUnavailable))
async def drift(request: Request) -> DriftAnswer:
    """Every monitored site's drift."""
    with worker_of(request).deployments.use() as deployment:
        return DriftAnswer(sites=await deployment.drift.reports())


@router.get(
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


@router.get("/v1/drift/{site:path}", responses=documented(errors.NotFound, errors.InvalidParameter))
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


@router.delete(
    "/v1/drift/{site:path}",
    status_code=204,
    responses=documented(errors.NotFound, errors.InvalidParameter, errors.StateUnavailable),
)
async def empty_window(request: Request, site: _SiteInPath) -> None:
    """Empty a site's window, as after mending its scanner."""
    with worker_of(request).deployments.use() as deployment:
        if not await deployment.drift.empty(site_name(site)):
            raise _no_window(site_name(site))


@router.get("/openapi.json", include_in_schema=False)
async def schema(request: Request) -> Response:
    """Give the OpenAPI schema."""
    return JSONResponse(request.app.openapi())


@router.get("/metrics", response_class=PlainTextResponse)
async def prometheus_metrics(request: Request) -> Response:
    """Give the metrics of all workers, in Prometheus's text format."""
    worker, reports, states = worker_of(request), None, None
    measured: list[SiteFeedback] = []
    with worker.deployments.use() as deployment:
        with suppress(errors.StateUnavailable):
            reports = await deployment.drift.reports()
            states = (await worker.jobs.ask(worker.jobs.table.states)).values()
            reviews = await worker.jobs.ask(
                read_reviews, worker.store, revision=deployment.revision
            )
            measured = await asyncio.to_thread(summarise, reviews)
        text = await asyncio.to_thread(
            metrics.exposition, deployment.scorer, reports, states, feedback_metrics(measured)
        )
    return Response(text, media_type=CONTENT_TYPE_LATEST)


@probes.get("/livez", response_class=PlainTextResponse)
async def live() -> str:
    """Answer while the worker's event loop runs."""
    return "ok\n"


@probes.get("/readyz", response_class=PlainTextResponse)
async def ready() -> str:
    """Answer once the model is warm, since a worker takes no connection before that."""
    return "ok\n"


def _no_window(site: str) -> errors.NotFound:
    return errors.NotFound(f'No site "{site}" is monitored. GET /v1/drift lists those that are.')
