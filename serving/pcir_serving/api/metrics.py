"""`/metrics`, with the gauges that are read at each scrape: the model's, and the state's."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from types import SimpleNamespace
from typing import get_args

from fastapi import Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest

import pcir
from pcir.drift.report import CAUSES, DriftReport, State
from pcir_serving.api.app import route
from pcir_serving.errors import StateUnavailable
from pcir_serving.monitoring.feedback import summarise
from pcir_serving.monitoring.metrics import Described, collected, scraped
from pcir_serving.schemas import JobState
from pcir_serving.state.feedback import count_labels
from pcir_serving.state.windows import Windows
from pcir_serving.state.worklist import Selection
from pcir_serving.worker import Worker, worker_of

_MODEL = scraped(
    "pcir_model_info",
    "What is being served.",
    *("model", "revision", "detector", "precision", "runtime", "version"),
)
_RATE = scraped("pcir_false_alarm_rate", "The false-positive rate that is promised.")
_STATE_UP = scraped("pcir_state_up", "0 while the state is down, and its gauges absent.")


def _drift(name: str, description: str, *labels: str) -> Described:
    return scraped(f"pcir_drift_{name}", description, "site", *labels)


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

_JOBS = scraped("pcir_jobs", "Jobs that are kept.", "state")
_UNREVIEWED = scraped(
    "pcir_worklist_unreviewed",
    "Slides that wait for review: flagged, not_flagged, none (no verdict) or unusable.",
    *("site", "verdict"),
)
_FLAGGED_SINCE = scraped(
    "pcir_worklist_flagged_since_seconds",
    "When the oldest unreviewed flagged slide was scored, in Unix time.",
    "site",
)
_LABELS = scraped("pcir_feedback_labels", "Labels under the served revision.", "site", "sampling")
_RATES = {
    name: scraped(f"pcir_feedback_{name}", "Measured on the random sample of patches.", "site")
    for name in ("false_positive_rate", "sensitivity")
}
_BROKEN = scraped(
    "pcir_feedback_promise_broken", "1 if the false-positive rate is above the promise.", "site"
)


@route("GET /metrics", "monitor", gives=["text/plain"])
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
        with suppress(StateUnavailable):
            families += _drift_metrics(await deployment.drift.ask(Windows.reports))
            families += await _lab_metrics(worker, deployment.revision)
            is_up = True
    families += [_STATE_UP.family([(is_up,)]), *await asyncio.to_thread(collected)]
    text = await asyncio.to_thread(generate_latest, SimpleNamespace(collect=lambda: families))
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


async def _lab_metrics(worker: Worker, revision: str) -> list[Metric]:
    store, jobs = worker.store, worker.jobs
    kept = await store.ask(lambda: jobs.table.oldest_first(brief=True))
    backlog = await store.ask(jobs.worklist.backlog)
    counts = await store.ask(count_labels, store, Selection(revision=revision))
    measured = await asyncio.to_thread(summarise, counts, "patches")
    fair = [each for each in measured if each.sampling == "random"]
    flagged = [each for each in backlog if each.verdict == "flagged"]
    return [
        _JOBS.family((state, sum(j.state == state for j in kept)) for state in get_args(JobState)),
        _UNREVIEWED.family((each.site, each.verdict, each.slides) for each in backlog),
        _FLAGGED_SINCE.family((each.site, each.oldest.timestamp()) for each in flagged),
        _LABELS.family((each.site, each.sampling, each.labels) for each in measured),
        _BROKEN.family((each.site, each.promise_broken) for each in fair),
        *(
            gauge.family((each.site, rate.value) for each in fair if (rate := getattr(each, name)))
            for name, gauge in _RATES.items()
        ),
    ]
