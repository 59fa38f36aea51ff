"""The metrics that are read from the state: the worklist's backlog, and the measured rates."""

import asyncio
from typing import get_args

from prometheus_client import Metric

from pcir_serving.monitoring.feedback import summarise
from pcir_serving.monitoring.metrics import scraped
from pcir_serving.schemas import JobState
from pcir_serving.state.feedback import count_labels
from pcir_serving.state.worklist import Selection
from pcir_serving.worker import Worker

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


async def lab_metrics(worker: Worker, revision: str) -> list[Metric]:
    """Read the gauges, with the feedback on one revision, or raise `StateUnavailable`."""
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
