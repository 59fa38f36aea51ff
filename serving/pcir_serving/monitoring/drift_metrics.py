"""Drift as Prometheus gauges. They are read from the state, so every worker gives the same."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import get_args

from prometheus_client import Metric

from pcir.drift.report import CAUSES, DriftReport, State
from pcir_serving.monitoring.metrics import Described, scraped


def _gauge(name: str, description: str, *labels: str) -> Described:
    return scraped(f"pcir_drift_{name}", description, "site", *labels)


_STATE = _gauge("state", "1 for the site's state, 0 for the others.", "state")
_CAUSE = _gauge("cause", "1 for a signal that is raising an alarm.", "signal")
_SIGNAL = _gauge("signal", "A drift signal's value.", "signal")
_THRESHOLD = _gauge("threshold", "A drift signal's alarm level.", "signal")
_CHANGE = _gauge("change", "In drift, how far a thing has moved: -0.35 is 35% less.", "change")
_SINCE = _gauge("since_seconds", "In drift, when the alarm's first slide came, in Unix time.")
_SLIDES = _gauge("window_slides", "Slides in the site's window.")
_PATCHES = _gauge("window_patches", "Tissue patches in the site's window.")
_UNUSABLE = _gauge("unusable_slides", "Slides in the window that are grossly wrong.")
_CALIBRATED = _gauge("calibrated", "1 if the site has a reference of its own.")


def drift_metrics(reports: Sequence[DriftReport]) -> Iterator[Metric]:
    """Give the gauges of each site's report."""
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
