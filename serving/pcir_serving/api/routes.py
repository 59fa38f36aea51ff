"""The routes about the server itself: its caller, its schema and its metrics."""

import asyncio
from contextlib import suppress

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST

from pcir_serving import errors
from pcir_serving.access import needs
from pcir_serving.monitoring import metrics
from pcir_serving.monitoring.feedback import SiteFeedback, feedback_metrics, summarise
from pcir_serving.schemas import WhoAmI
from pcir_serving.state.feedback import ReviewFilter, count_reviews
from pcir_serving.worker import caller_of, worker_of

router = APIRouter()


@router.get("/v1/whoami")
@needs("score", "monitor")
async def whoami(request: Request) -> WhoAmI:
    """Give the name and the role of the request's key."""
    caller = caller_of(request)
    return WhoAmI(name=caller.name, role=caller.role, has_key=caller.key_id is not None)


@router.get("/openapi.json", include_in_schema=False)
@needs("score", "monitor")
async def schema(request: Request) -> Response:
    """Give the OpenAPI schema."""
    return JSONResponse(request.app.openapi())


@router.get("/metrics", response_class=PlainTextResponse)
@needs("monitor")
async def prometheus_metrics(request: Request) -> Response:
    """Give the metrics of all workers, in Prometheus's text format."""
    worker, reports, states = worker_of(request), None, None
    measured: list[SiteFeedback] = []
    with worker.deployments.use() as deployment:
        with suppress(errors.StateUnavailable):
            reports = await deployment.drift.reports()
            states = [job.state for job in await worker.store.ask(worker.jobs.table.in_brief)]
            served = ReviewFilter(revision=deployment.revision)
            counts = await worker.store.ask(count_reviews, worker.store, served)
            measured = await asyncio.to_thread(summarise, counts)
        text = await asyncio.to_thread(
            metrics.exposition, deployment.scorer, reports, states, feedback_metrics(measured)
        )
    return Response(text, media_type=CONTENT_TYPE_LATEST)
