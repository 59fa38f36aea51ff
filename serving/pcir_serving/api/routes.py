"""The routes about the server itself: its caller, its schema, its API docs and its metrics."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from importlib.resources import files
from typing import get_args

from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse, JSONResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, Metric

import pcir
from pcir.drift.report import CAUSES, DriftReport, State
from pcir_serving import errors
from pcir_serving.access import needs
from pcir_serving.api.lab_metrics import lab_metrics
from pcir_serving.monitoring import metrics
from pcir_serving.worker import caller_of, worker_of

router, public = APIRouter(), APIRouter(include_in_schema=False)

_DOCS = dict.fromkeys(["docs.html", "docs.js"], "pcir_serving.api")
_DOCS |= dict.fromkeys(["swagger-ui-bundle.js", "swagger-ui.css"], "fastapi_offline")
_DOCS_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data: blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}

_MODEL = metrics.scraped(
    "pcir_model_info",
    "What is being served.",
    *("model", "revision", "detector", "precision", "runtime", "version"),
)
_RATE = metrics.scraped("pcir_false_alarm_rate", "The false-positive rate that is promised.")
_STATE_UP = metrics.scraped("pcir_state_up", "0 while the state is down, and its gauges absent.")


def _drift(name: str, description: str, *labels: str) -> metrics.Described:
    return metrics.scraped(f"pcir_drift_{name}", description, "site", *labels)


_STATE = _drift("state", "1 for the site's state, 0 for the others.", "state")
_CAUSE = _drift("cause", "1 for a signal that is raising an alarm.", "signal")
_SIGNAL = _drift("signal", "A drift signal's value.", "signal")
_THRESHOLD = _drift("threshold", "A drift signal's alarm level.", "signal")
_CHANGE = _drift("change", "In drift, how far a thing has moved: -0.35 is 35% less.", "change")
_SINCE = _drift("since_seconds", "In drift, when the alarm's first slide came, in Unix time.")
_SLIDES = _drift("window_slides", "Slides in the site's window.")
_PATCHES = _drift("window_patches", "Tissue patches in the site's window.")
_UNUSABLE = _drift("unusable_slides", "Slides in the window that are grossly wrong.")
_CALIBRATED = _drift("calibrated", "1 if the site has a reference of its own.")


@public.get("/docs")
@public.get("/docs/{name}")
async def api_docs(name: str = "docs.html") -> FileResponse:
    """Give the interactive API docs. FastAPI's own page would load its scripts from a CDN."""
    if name not in _DOCS:
        raise errors.NotFound("No such file.")
    return FileResponse(str(files(_DOCS[name]) / "static" / name), headers=_DOCS_HEADERS)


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
            families += _drift_metrics(await deployment.drift.reports())
            families += await lab_metrics(worker, deployment.revision)
            is_up = True
    text = await asyncio.to_thread(metrics.exposition, [*families, _STATE_UP.family([(is_up,)])])
    return Response(text, media_type=CONTENT_TYPE_LATEST)


def _drift_metrics(reports: Sequence[DriftReport]) -> Iterator[Metric]:
    signals = [(r.site, name, signal) for r in reports for name, signal in r.signals.items()]
    changes = [(r.site, change.name, change.amount) for r in reports for change in r.changes]
    since = [(r.site, datetime.fromisoformat(r.since).timestamp()) for r in reports if r.since]
    unusable = [(r.site, sum(s.quality == "unusable" for s in r.bad_slides)) for r in reports]
    yield _STATE.family((r.site, s, s == r.state) for r in reports for s in get_args(State))
    yield _CAUSE.family((r.site, cause, cause in r.causes) for r in reports for cause in CAUSES)
    yield _SIGNAL.family((site, name, signal.value) for site, name, signal in signals)
    yield _THRESHOLD.family((site, name, signal.threshold) for site, name, signal in signals)
    yield _CHANGE.family(change for change in changes if change[-1] is not None)
    yield _SINCE.family(since)
    yield _SLIDES.family((r.site, r.slides) for r in reports)
    yield _PATCHES.family((r.site, r.patches) for r in reports)
    yield _UNUSABLE.family(unusable)
    yield _CALIBRATED.family((r.site, bool(r.calibrated)) for r in reports)
