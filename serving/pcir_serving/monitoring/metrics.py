"""Prometheus metrics.

Counters and histograms live in a file for each worker, and a scrape adds the files up. What is
read from the state at each scrape has one value, whichever worker answers.
"""

import collections
import os
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from prometheus_client import REGISTRY, Counter, Gauge, Histogram, Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector

import pcir
from pcir_serving import scratch

M = TypeVar("M", Counter, Gauge, Histogram)

# Site names are case-folded, so no real site has this one.
OTHER_SITES = "OTHER"

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class Described(NamedTuple):
    """A metric's line in the reference."""

    name: str
    kind: str
    description: str
    labels: tuple[str, ...]

    def family(self, samples: Iterable[Sequence[Any]]) -> Metric:
        """Give a scraped gauge's samples, each of which is its labels' values and then its own."""
        family = GaugeMetricFamily(self.name, self.description, labels=self.labels)
        for *labels, value in samples:
            family.add_metric(labels, value)
        return family


CATALOGUE: list[Described] = []


def scraped(name: str, description: str, *labels: str) -> Described:
    """Declare a gauge that is read at each scrape, and so is the same from every worker."""
    CATALOGUE.append(Described(name, "gauge", description, labels))
    return CATALOGUE[-1]


def _recorded(kind: type[M], name: str, description: str, *labels: str, **options: Any) -> M:
    CATALOGUE.append(Described(name, kind.__name__.lower(), description, labels))
    return kind(name, description, labels, **options)


_counter: Callable[..., Counter] = partial(_recorded, Counter)
_gauge: Callable[..., Gauge] = partial(_recorded, Gauge, multiprocess_mode="livesum")
_histogram: Callable[..., Histogram] = partial(_recorded, Histogram, buckets=_SECONDS)

scratch.reserve_metrics()  # The first metric opens the files.
_PATCHES = _counter("pcir_patches_total", "Results given to requests.", "site", "status")
_ANOMALIES = _counter("pcir_anomalies_total", "Patches flagged.", "site")
_P_VALUES = _histogram(
    "pcir_p_value",
    "P-values of tissue patches: uniform for normal tissue at a calibrated site.",
    "site",
    buckets=(0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 1),
)
UNUSABLE_SLIDES = _counter(
    "pcir_unusable_slides_total", "Slides that could not be read, or are grossly wrong.", "site"
)
FAILED_JOBS = _counter("pcir_failed_jobs_total", "Jobs that ended as failed.")

REQUESTS = _counter(
    "pcir_requests_total", "Requests answered, by route pattern.", "route", "method", "code"
)
REQUEST_SECONDS = _histogram("pcir_request_seconds", "Time to answer.", "route")
REJECTIONS = _counter(
    "pcir_rejections_total", "Refusals, by error code, slow_headers or large_headers.", "reason"
)
_STAGES = _histogram(
    "pcir_stage_seconds",
    "Time to read or queue a request, to decode a batch or run the model, or to flush drift.",
    "stage",
)
READ_SECONDS, QUEUE_SECONDS, DECODE_SECONDS, MODEL_SECONDS, FLUSH_SECONDS = map(
    _STAGES.labels, ["read", "queue", "decode", "model", "flush"]
)
BATCH_SIZE = _histogram("pcir_batch_size", "Patches in a batch.", buckets=[2**n for n in range(9)])
QUEUE_PATCHES = _gauge("pcir_queue_patches", "Patches of requests that are being scored.")
QUEUE_BYTES = _gauge("pcir_queue_bytes", "Bytes of requests that are being read or scored.")
WORKERS = _gauge("pcir_workers", "Workers that are serving.")
DRIFT_DROPPED = _counter("pcir_drift_dropped_patches_total", "Patches that the state never took.")
AUDIT_DROPPED = _counter("pcir_audit_dropped_total", "Lines that the audit log could not take.")

SHADOW_PATCHES = _counter(
    "pcir_shadow_patches_total",
    "Patches that both models scored, flagged by both, live, shadow or neither.",
    *("site", "revision", "shadow_revision", "flagged_by"),
)
SHADOW_SKIPPED = _counter(
    "pcir_shadow_skipped_total",
    "Patches sampled for the shadow that were shed or failed.",
    *("revision", "shadow_revision", "reason"),
)


class SiteLabels:
    """Bounds the `site` label, since callers choose the names. A calibrated site always has one."""

    def __init__(self, max_sites: int) -> None:
        self._max_sites = max_sites
        self._labelled: set[str] = set()

    def label(self, site: str, is_calibrated: bool, is_monitored: bool) -> str:
        """Give the site's own name while there is room, and otherwise the shared label."""
        if is_monitored and not is_calibrated and len(self._labelled) < self._max_sites:
            self._labelled.add(site)
        return site if is_calibrated or site in self._labelled else OTHER_SITES


_UNUSABLE_LABELS = SiteLabels(256)


def count_unusable_slide(site: str) -> None:
    """Count a slide that could not be read, or is grossly wrong."""
    UNUSABLE_SLIDES.labels(_UNUSABLE_LABELS.label(site, False, True)).inc()


@cache
def series(metric: M, *labels: object) -> M:
    """Do `metric.labels`, which is too slow to repeat for each request."""
    return metric.labels(*labels)


def count_results(site_label: str, results: Sequence[pcir.Result]) -> None:
    """Count a request's patches, flags and p-values."""
    for status, count in collections.Counter(result.status for result in results).items():
        series(_PATCHES, site_label, status).inc(count)
    series(_ANOMALIES, site_label).inc(sum(bool(result.is_anomaly) for result in results))
    for result in results:
        if result.status == "ok" and result.p_value is not None:
            series(_P_VALUES, site_label).observe(result.p_value)


def collected() -> Iterable[Metric]:
    """Collect from all workers' files or, in a lone process with none, from memory."""
    if not (folder := os.environ.get(scratch.VARIABLE)):
        return list(REGISTRY.collect())
    scratch.forget_dead_gauges(Path(folder))
    return list(MultiProcessCollector(None, folder).collect())
