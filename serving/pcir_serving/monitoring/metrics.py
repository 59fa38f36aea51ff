"""Prometheus metrics.

Counters and histograms live in a file for each worker, and a scrape adds the files up. Drift is
read from the store at each scrape, so it has one value whichever worker answers.
"""

from collections import Counter as Tally
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector

import pcir
from pcir.drift.report import SIGNALS, DriftReport, State
from pcir_serving.monitoring import metric_files
from pcir_serving.schemas import JobState

# Site names are case-folded, so no real site has this one.
OTHER_SITES = "OTHER"

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)

metric_files.reserve()

REQUESTS = Counter("pcir_requests", "Requests answered.", ["route", "method", "code"])
REQUEST_SECONDS = Histogram("pcir_request_seconds", "Time to answer.", ["route"], buckets=_SECONDS)
REJECTIONS = Counter("pcir_rejections", "Requests refused, by the error's code.", ["reason"])

_STAGES = Histogram("pcir_stage_seconds", "Time in each stage.", ["stage"], buckets=_SECONDS)
READ_SECONDS = _STAGES.labels("read")
QUEUE_SECONDS = _STAGES.labels("queue")
DECODE_SECONDS = _STAGES.labels("decode")
MODEL_SECONDS = _STAGES.labels("model")
FLUSH_SECONDS = _STAGES.labels("flush")

BATCH_SIZE = Histogram("pcir_batch_size", "Patches in a batch.", buckets=[2**n for n in range(9)])
QUEUE_PATCHES = Gauge("pcir_queue_patches", "Patches in hand.", multiprocess_mode="livesum")
QUEUE_BYTES = Gauge("pcir_queue_bytes", "Bytes of bodies in hand.", multiprocess_mode="livesum")
WORKERS = Gauge("pcir_workers", "Workers that are serving.", multiprocess_mode="livesum")
DRIFT_DROPPED = Counter("pcir_drift_dropped_patches", "Patches that the store never took.")
AUDIT_DROPPED = Counter("pcir_audit_dropped", "Results that the audit log could not take.")

_PATCHES = Counter("pcir_patches", "Patches answered.", ["site", "status"])
_ANOMALIES = Counter("pcir_anomalies", "Patches flagged.", ["site"])
_P_VALUES = Histogram(
    "pcir_p_value",
    "P-values of tissue patches: uniform for normal tissue at a calibrated site.",
    ["site"],
    buckets=(0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 1),
)


class PatchCounter:
    """Callers choose site names, so only so many of them may become labels."""

    def __init__(self, max_sites: int) -> None:
        self._max_sites = max_sites
        self._labelled: set[str] = set()

    def count(self, site: str, results: Sequence[pcir.Result], *, may_label: bool) -> None:
        if may_label and len(self._labelled) < self._max_sites:
            self._labelled.add(site)
        label = site if site in self._labelled else OTHER_SITES
        for status, count in Tally(result.status for result in results).items():
            _PATCHES.labels(label, status).inc(count)
        _ANOMALIES.labels(label).inc(sum(bool(result.is_anomaly) for result in results))
        p_values = _P_VALUES.labels(label)
        for result in results:
            if result.status == "ok" and result.p_value is not None:
                p_values.observe(result.p_value)


def exposition(
    scorer: pcir.Scorer, reports: Sequence[DriftReport] | None, jobs: Iterable[str] | None
) -> bytes:
    """The text of /metrics. What the store could not give is None. Reads files, so blocks."""
    metric_files.forget_dead_gauges()
    registry = CollectorRegistry()
    MultiProcessCollector(registry, str(metric_files.server_folder()))
    families = [*_model_metrics(scorer), *_drift_metrics(reports), *_job_metrics(jobs)]
    registry.register(_Snapshot(families))
    return generate_latest(registry)


@dataclass(eq=False)
class _Snapshot:
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


def _job_metrics(states: Iterable[str] | None) -> Iterator[Metric]:
    if states is not None:
        counts = Tally(states)
        jobs = GaugeMetricFamily("pcir_jobs", "Jobs in the store.", labels=["state"])
        for state in get_args(JobState):
            jobs.add_metric([state], counts[state])
        yield jobs


def _model_metrics(scorer: pcir.Scorer) -> Iterator[Metric]:
    labels = {
        "model": scorer.bundle.model,
        "detector": scorer.bundle.metadata.detector,
        "precision": scorer.bundle.metadata.precision,
        "runtime": scorer.runtime.name,
        "version": pcir.__version__,
    }
    info = GaugeMetricFamily("pcir_model_info", "What is being served.", labels=list(labels))
    info.add_metric(list(labels.values()), 1)
    yield info
    yield GaugeMetricFamily("pcir_false_alarm_rate", "The rate in use.", scorer.false_alarm_rate)


def _drift_metrics(reports: Sequence[DriftReport] | None) -> Iterator[Metric]:
    def family(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"pcir_drift_{name}", meaning, labels=["site", *labels])

    states = family("state", "1 for the site's state, 0 for the others.", "state")
    causes = family("cause", "1 for a signal that is raising an alarm.", "signal")
    values = family("signal", "A drift signal's value.", "signal")
    thresholds = family("threshold", "A drift signal's alarm level.", "signal")
    slides = family("window_slides", "Slides in the site's window.")
    patches = family("window_patches", "Patches in the site's window.")
    for report in reports or ():
        for state in get_args(State):
            states.add_metric([report.site, state], state == report.state)
        for name in SIGNALS:
            causes.add_metric([report.site, name], name in report.causes)
        for name, signal in report.signals.items():
            values.add_metric([report.site, name], signal.value)
            thresholds.add_metric([report.site, name], signal.threshold)
        slides.add_metric([report.site], report.slides)
        patches.add_metric([report.site], report.patches)
    yield from (states, causes, values, thresholds, slides, patches)
    yield GaugeMetricFamily("pcir_state_up", "1 if the state store answers.", reports is not None)
