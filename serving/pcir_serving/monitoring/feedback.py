"""Error rates measured from reviewers' labels, beside the false-positive rate that was promised."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from pcir.evaluation.metrics import MIN_SLIDES, rate_interval
from pcir_serving.state.feedback import Review, Sampling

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


def summarise(reviews: Iterable[Review]) -> list[SiteFeedback]:
    """Measure the rates by site and revision, keeping random samples apart from selected ones."""
    groups = defaultdict(list)
    for review in reviews:
        groups[review.site, review.revision, review.sampling].append(review)
    return [_measure(groups[key]) for key in sorted(groups)]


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


def _measure(reviews: Sequence[Review]) -> SiteFeedback:
    first = reviews[0]
    promised = next((review.promised_rate for review in reviews if review.promised_rate), None)
    false_positives = _rate(tuple((r.is_anomaly, _unit(r)) for r in reviews if not r.label))
    is_broken = False
    if first.sampling == "selected":
        message = _SELECTED
    elif false_positives is None:
        message = "No normal patch has been reviewed, so the promised rate is untested."
    elif promised is None:
        message = "This revision was not being served, so its promised rate is unknown."
    else:
        # The promise is an average over slides, which one or two odd ones cannot break.
        has_slides = len({_unit(r) for r in reviews if not r.label}) >= MIN_SLIDES
        is_broken = has_slides and false_positives.low > promised
        is_vague = not has_slides or false_positives.high > 3 * promised
        message = (
            f"Between {false_positives.low:.1%} and {false_positives.high:.1%} of normal patches "
            f"are flagged, and {promised:.1%} was promised. "
        )
        if is_broken:
            message += "Calibrate this site again."
        elif is_vague:
            message += "There are too few labels, or too few patients, to tell."
        else:
            message += "That is consistent with the promise."
    return SiteFeedback(
        site=first.site,
        revision=first.revision,
        sampling=first.sampling,
        labels=len(reviews),
        promised_rate=promised,
        false_positive_rate=false_positives,
        sensitivity=_rate(tuple((r.is_anomaly, _unit(r)) for r in reviews if r.label)),
        precision=_rate(tuple((r.label, _unit(r)) for r in reviews if r.is_anomaly)),
        promise_broken=is_broken,
        message=message,
    )


def _unit(review: Review) -> str:
    return review.patient or review.slide or review.path


@lru_cache(maxsize=1024)  # Every scrape asks again, and the bootstrap is the slow part.
def _rate(outcomes: tuple[tuple[bool, str], ...]) -> Rate | None:
    if not outcomes:
        return None
    flags, names = map(np.array, zip(*outcomes, strict=True))
    low, high = rate_interval(flags, np.unique(names, return_inverse=True)[1])
    return Rate(float(flags.mean()), low, high, len(flags))
