"""The routes about the server itself: its caller, its schema and its metrics."""

import asyncio
from contextlib import suppress

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST

import pcir
from pcir_serving import errors
from pcir_serving.access import needs
from pcir_serving.api.lab_metrics import lab_metrics
from pcir_serving.monitoring import metrics
from pcir_serving.monitoring.drift_metrics import drift_metrics
from pcir_serving.worker import caller_of, worker_of

router = APIRouter()

_MODEL = metrics.scraped(
    "pcir_model_info",
    "What is being served.",
    *("model", "revision", "detector", "precision", "runtime", "version"),
)
_RATE = metrics.scraped("pcir_false_alarm_rate", "The false-positive rate that is promised.")
_STATE_UP = metrics.scraped("pcir_state_up", "0 while the state is down, and its gauges absent.")


@router.get("/v1/whoami")
@needs("score", "monitor")
async def whoami(request: Request) -> dict[str, str | bool]:
    """Give the `name` and the `role` of the request's key, and whether it `has_key` at all."""
    return caller_of(request)._asdict() | {"has_key": bool(worker_of(request).access.keys)}


@router.get("/openapi.json", include_in_schema=False)
@needs("score", "monitor")
async def schema(request: Request) -> Response:
    """Give the OpenAPI schema."""
    return JSONResponse(request.app.openapi())


@router.get("/metrics", response_class=PlainTextResponse)
@needs("monitor")
async def prometheus_metrics(request: Request) -> Response:
    """Give the metrics of all workers, in Prometheus's text format."""
    worker, is_up = worker_of(request), False
    with worker.deployments.use() as deployment:
        scorer, bundle = deployment.scorer, deployment.scorer.bundle
        kind = bundle.metadata.detector, bundle.metadata.precision, scorer.runtime.name
        families = [
            _MODEL.family([(bundle.model, bundle.revision, *kind, pcir.__version__, 1)]),
            _RATE.family([(scorer.false_alarm_rate,)]),
        ]
        with suppress(errors.StateUnavailable):
            families += drift_metrics(await deployment.drift.reports())
            families += await lab_metrics(worker, deployment.revision)
            is_up = True
    text = await asyncio.to_thread(metrics.exposition, [*families, _STATE_UP.family([(is_up,)])])
    return Response(text, media_type=CONTENT_TYPE_LATEST)
