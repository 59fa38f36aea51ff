"""Error rates measured from reviewers' labels, beside the false-positive rate that was promised."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from pcir.evaluation.metrics import MIN_SLIDES, Flags, Units, rate_interval
from pcir_serving.state.feedback import ReviewCount, Sampling

_SELECTED = (
    "Reviewers chose these patches, and they see mostly flagged ones, so the false-positive rate "
    "and the sensitivity both read too high. So does the precision, if they were picked by score. "
    "Review a random sample to test the promised rate."
)


@dataclass(frozen=True)
class Rate:
    """A share of `count` patches, with a 95% interval that resamples patients or slides."""

    value: float
    low: float
    high: float
    count: int


@dataclass(frozen=True)
class SiteFeedback:
    """What one site's labels say of one revision. A rate that no label bears on is None."""

    site: str
    revision: str
    sampling: Sampling
    labels: int
    promised_rate: float | None
    false_positive_rate: Rate | None
    sensitivity: Rate | None
    precision: Rate | None
    promise_broken: bool
    message: str


def summarise(counts: Iterable[ReviewCount]) -> list[SiteFeedback]:
    """Measure the rates by site and revision, keeping random samples apart from selected ones."""
    groups = defaultdict(list)
    for count in counts:
        groups[count.site, count.revision, count.sampling].append(count)
    return [_measure(tuple(groups[key])) for key in sorted(groups)]


def feedback_metrics(sites: Iterable[SiteFeedback]) -> Iterator[Metric]:
    """Yield Prometheus gauges for the summaries of one revision."""

    def gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"pcir_feedback_{name}", meaning, labels=["site", *labels])

    labels = gauge("labels", "Reviewed patches.", "sampling")
    false_positives = gauge("false_positive_rate", "Measured on the random sample.")
    sensitivity = gauge("sensitivity", "Measured on the random sample.")
    broken = gauge("promise_broken", "1 if the false-positive rate is above the promised one.")
    for site in sites:
        labels.add_metric([site.site, site.sampling], site.labels)
        if site.sampling == "random":
            broken.add_metric([site.site], site.promise_broken)
            if site.false_positive_rate:
                false_positives.add_metric([site.site], site.false_positive_rate.value)
            if site.sensitivity:
                sensitivity.add_metric([site.site], site.sensitivity.value)
    yield from (labels, false_positives, sensitivity, broken)


@lru_cache(maxsize=256)  # Every scrape asks again, and the bootstrap is slow.
def _measure(counts: tuple[ReviewCount, ...]) -> SiteFeedback:
    first = counts[0]
    promised = next((count.promised_rate for count in counts if count.promised_rate), None)
    names, labels, flags = (
        np.repeat(column, [count.patches for count in counts])
        for column in zip(*((c.unit or "", c.label, c.is_anomaly) for c in counts), strict=True)
    )
    units = np.unique(names, return_inverse=True)[1]
    units = np.where(names == "", -1 - np.arange(len(names)), units)  # Each stands alone.
    false_positives = _rate(flags[~labels], units[~labels])
    is_broken = False
    if first.sampling == "selected":
        message = _SELECTED
    elif false_positives is None:
        message = "No normal patch has been reviewed, so the promised rate is untested."
    elif promised is None:
        message = "This revision was not being served, so its promised rate is unknown."
    else:
        is_broken, message = _test_promise(promised, false_positives, len(set(units[~labels])))
    return SiteFeedback(
        site=first.site,
        revision=first.revision,
        sampling=first.sampling,
        labels=len(labels),
        promised_rate=promised,
        false_positive_rate=false_positives,
        sensitivity=_rate(flags[labels], units[labels]),
        precision=_rate(labels[flags], units[flags]),
        promise_broken=is_broken,
        message=message,
    )


def _test_promise(promised: float, measured: Rate, slides: int) -> tuple[bool, str]:
    """The promise is an average over slides, which one or two odd ones cannot break."""
    found = (
        f"Between {measured.low:.1%} and {measured.high:.1%} of normal patches are flagged, "
        f"and {promised:.1%} was promised."
    )
    if slides >= MIN_SLIDES and measured.low > promised:
        return True, f"{found} Calibrate this site again."
    if slides < MIN_SLIDES or measured.high > 3 * promised:
        return False, f"{found} There are too few labels, or too few patients, to tell."
    return False, f"{found} That is consistent with the promise."


def _rate(outcomes: Flags, units: Units) -> Rate | None:
    if not len(outcomes):
        return None
    is_clustered = len(np.unique(units)) < len(units)  # Otherwise Wilson's interval is enough.
    low, high = rate_interval(outcomes, units if is_clustered else None)
    return Rate(float(outcomes.mean()), low, high, len(outcomes))
