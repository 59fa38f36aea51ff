"""Drift as Prometheus gauges. They are read from the store, so every worker gives the same."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import get_args

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from pcir.drift.report import CAUSES, DriftReport, State


def drift_metrics(reports: Sequence[DriftReport] | None) -> Iterator[Metric]:
    """Give the gauges of each site's report. `reports` is None while the store is down."""

    def family(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"pcir_drift_{name}", meaning, labels=["site", *labels])

    states = family("state", "1 for the site's state, 0 for the others.", "state")
    causes = family("cause", "1 for a signal that is raising an alarm.", "signal")
    values = family("signal", "A drift signal's value.", "signal")
    thresholds = family("threshold", "A drift signal's alarm level.", "signal")
    slides = family("window_slides", "Slides in the site's window.")
    patches = family("window_patches", "Tissue patches in the site's window.")
    unusable = family("unusable_slides", "Slides in the window that are grossly wrong.")
    since = family("since_seconds", "When the present alarm's first slide came, in Unix time.")
    changes = family("change", "How far a thing has moved: -0.35 is 35% less.", "change")
    calibrated = family("calibrated", "1 if the site has a reference of its own.")
    for report in reports or ():
        site = report.site
        for state in get_args(State):
            states.add_metric([site, state], state == report.state)
        for name in CAUSES:
            causes.add_metric([site, name], name in report.causes)
        for name, signal in report.signals.items():
            values.add_metric([site, name], signal.value)
            thresholds.add_metric([site, name], signal.threshold)
        for change in report.changes:
            if change.amount is not None:
                changes.add_metric([site, change.name], change.amount)
        if report.since:
            since.add_metric([site], datetime.fromisoformat(report.since).timestamp())
        slides.add_metric([site], report.slides)
        patches.add_metric([site], report.patches)
        unusable.add_metric([site], sum(s.quality == "unusable" for s in report.bad_slides))
        calibrated.add_metric([site], bool(report.calibrated))
    yield from (states, causes, values, thresholds, slides, patches)
    yield from (unusable, since, changes, calibrated)
    yield GaugeMetricFamily("pcir_state_up", "1 if the state store answers.", reports is not None)
