"""Error rates measured from reviewers' labels, beside the false-positive rate that was promised."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from pcir.evaluation.metrics import MIN_SLIDES, Flags, Units, rate_interval
from pcir_serving.state.feedback import Count, Sampling

_SELECTED = (
    "Reviewers chose these {}, and they see mostly flagged ones, so the false-positive rate "
    "and the sensitivity both read too high. So does the precision, if they were picked by score. "
    "Review a random sample to test the promised rate."
)


@dataclass(frozen=True)
class Rate:
    """A share of `count` cases. Its 95% interval resamples patches' patients or slides."""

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


def summarise(counts: Iterable[Count], what: str) -> list[SiteFeedback]:
    """Measure the rates by site and revision, keeping random samples apart from selected ones."""
    groups = defaultdict(list)
    for count in counts:
        groups[count.site, count.revision, count.sampling].append(count)
    return [_measure(tuple(groups[key]), what) for key in sorted(groups)]


@lru_cache(maxsize=256)  # Every scrape asks again, and the bootstrap is slow.
def _measure(counts: tuple[Count, ...], what: str) -> SiteFeedback:
    first = counts[0]
    promised = next((count.promised_rate for count in counts if count.promised_rate), None)
    names, labels, flags = (
        np.repeat(column, [count.number for count in counts])
        for column in zip(*((c.unit or "", c.label, c.is_anomaly) for c in counts), strict=True)
    )
    units = np.unique(names, return_inverse=True)[1]
    units = np.where(names == "", -1 - np.arange(len(names)), units)  # Each stands alone.
    false_positives = _rate(flags[~labels], units[~labels])
    is_broken = False
    if first.sampling == "selected":
        message = _SELECTED.format(what)
    elif false_positives is None:
        message = f"No normal {what} have been reviewed, so the promised rate is untested."
    elif promised is None:
        message = "The rate that this revision promised is unknown."
    else:
        # The promise is an average over slides, which one or two odd ones cannot break.
        has_enough = len(set(units[~labels])) >= MIN_SLIDES
        low, high = false_positives.low, false_positives.high
        message = f"Between {low:.1%} and {high:.1%} of normal {what} are flagged, and "
        message += f"{promised:.1%} was promised. "
        if is_broken := has_enough and low > promised:
            message += "Calibrate this site again."
        elif has_enough and high <= 3 * promised:
            message += "That is consistent with the promise."
        else:
            message += "There are too few labels, or too few patients, to tell."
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


def _rate(outcomes: Flags, units: Units) -> Rate | None:
    if not len(outcomes):
        return None
    is_clustered = len(np.unique(units)) < len(units)  # Otherwise Wilson's interval is enough.
    low, high = rate_interval(outcomes, units if is_clustered else None)
    return Rate(float(outcomes.mean()), low, high, len(outcomes))
