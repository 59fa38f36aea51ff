"""Detection metrics and their intervals, in NumPy so that evaluating needs no training stack.

Patches of one slide are not independent, so an interval resamples whole `units`: an integer for
each patch that names its patient or slide, or the patch itself where neither is known. The plain
percentile bootstrap is too narrow on few units, so it is expanded (Hesterberg, 2015). It also
claims certainty when a sample has no mistake, so no interval is narrower than a score interval.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy  # Loads `special` on first use, which keeps `import pcir` quick.
from numpy.typing import NDArray

from pcir.bundle.metadata import Z_95, auroc_score_interval

Values = NDArray[np.floating]
Flags = NDArray[np.bool_]
Units = NDArray[np.integer]
Interval = tuple[float, float]

RESAMPLES = 500
MIN_SLIDES = 5  # Fewer say too little about how slides differ for an interval.
_MIN_RESAMPLED = 10  # With fewer units of a label, an AUROC's tails are those of one odd unit.


class Item(NamedTuple):
    """A labelled patch, slide or patient.

    Attributes:
        score: Minus infinity if it is missed at every threshold.
        is_anomaly: None if it counts in no rate.
        unit: Its patient or slide, where that is known. Intervals resample those whole.
    """

    label: bool
    score: float
    is_anomaly: bool | None
    unit: str | None


@dataclass(frozen=True, kw_only=True)
class Figures:
    """Each figure is None where the labels cannot give it. The intervals are of 95%.

    Attributes:
        specificity_at_90, specificity_at_95: At the thresholds that give that sensitivity here.
        set_aside_at_95: The share of all that lie under the second of those thresholds.
        false_alarm_rate, specificity, sensitivity: Of the model's own verdicts.
    """

    normal: int
    anomalous: int
    auroc: float | None = None
    auroc_interval: Interval | None = None
    average_precision: float | None = None
    specificity_at_90: float | None = None
    specificity_at_95: float | None = None
    set_aside_at_95: float | None = None
    set_aside_at_95_interval: Interval | None = None
    false_alarm_rate: float | None = None
    false_alarm_rate_interval: Interval | None = None
    specificity: float | None = None
    specificity_interval: Interval | None = None
    sensitivity: float | None = None
    sensitivity_interval: Interval | None = None


def columns(items: Sequence[Item]) -> tuple[Values, Flags, Units]:
    """Return the scores, labels and units that metrics take. An item with no unit stands alone."""
    names = [item.unit or str(index) for index, item in enumerate(items)]
    scores, labels = [item.score for item in items], [item.label for item in items]
    return np.array(scores), np.array(labels, bool), np.unique(names, return_inverse=True)[1]


def figures_of(items: Sequence[Item]) -> Figures:
    """Measure how well the items are ranked and flagged."""
    scores, labels, units = columns(items)
    is_judged = np.array([item.is_anomaly is not None for item in items], bool)
    flags = np.array([item.is_anomaly for item in items], bool)
    found: dict[str, Any] = {"normal": int((~labels).sum()), "anomalous": int(labels.sum())}
    for name, counted, label in (
        ("false_alarm_rate", flags, False),
        ("specificity", ~flags, False),
        ("sensitivity", flags, True),
    ):
        if (own := is_judged & (labels == label)).any():
            found[name] = float(counted[own].mean())
            found[f"{name}_interval"] = rate_interval(counted[own], units[own], scores[own])
    if labels.all() or not labels.any():
        return Figures(**found)
    set_aside, interval = set_aside_at(scores, labels, 0.95)
    return Figures(
        **found,
        auroc=auroc(scores, labels),
        auroc_interval=auroc_interval(scores, labels, units),
        average_precision=average_precision(scores, labels),
        specificity_at_90=specificity_at(scores, labels, 0.90),
        specificity_at_95=specificity_at(scores, labels, 0.95),
        set_aside_at_95=set_aside,
        set_aside_at_95_interval=interval,
    )


def auroc(scores: Values, labels: Flags) -> float:
    """Return the chance that an anomalous patch outscores a normal one. Ties count a half."""
    return _area(*_counts(_ranks(scores), labels))


def auroc_interval(scores: Values, labels: Flags, units: Units) -> Interval:
    """Return a 95% interval of the AUROC."""
    sizes = (_effective_size(scores[labels == own], units[labels == own]) for own in (False, True))
    low, high = auroc_score_interval(auroc(scores, labels), *sizes)
    if (count := units_of_rarer(labels, units)) < _MIN_RESAMPLED:
        return low, high
    resampled = _central(_resampled_aurocs(scores, labels, units), count)
    return min(low, resampled[0]), max(high, resampled[1])


def auroc_difference_interval(a: Values, b: Values, labels: Flags, units: Units) -> Interval:
    """Return a 95% interval of b's AUROC minus a's, with both measured on each resample."""
    if np.array_equal(a, b):
        return 0, 0
    of_a, of_b = (_resampled_aurocs(scores, labels, units) for scores in (a, b))
    count = units_of_rarer(labels, units)
    if count >= MIN_SLIDES and all(map(np.ptp, (of_a, of_b, of_b - of_a))):
        return _central(of_b - of_a, count)
    # Resamples of so few units say nothing, nor do those in which the models make no mistake or
    # the same ones. So the two intervals are combined.
    areas = auroc(a, labels), auroc(b, labels)
    (a_down, a_up), (b_down, b_up) = (
        np.subtract(auroc_interval(scores, labels, units), area)
        for scores, area in zip((a, b), areas, strict=True)
    )
    difference = areas[1] - areas[0]
    return difference - math.hypot(b_down, a_up), difference + math.hypot(b_up, a_down)


def units_of_rarer(labels: Flags, units: Units) -> int:
    """Count the units that hold each of the labels given, and return the smaller count."""
    return min((len(np.unique(units[labels == label])) for label in np.unique(labels)), default=0)


def average_precision(scores: Values, labels: Flags) -> float:
    """Return the area under the precision-recall curve, without interpolation."""
    normal, anomalous = _counts(_ranks(-scores), labels)
    precision = anomalous.cumsum() / (anomalous + normal).cumsum()
    return float(precision @ anomalous / anomalous.sum())


def roc_curve(scores: Values, labels: Flags) -> tuple[Values, Values]:
    """Return the false-positive rate and the sensitivity at each threshold, from the strictest."""
    normal, anomalous = (np.append(0, n.cumsum()) for n in _counts(_ranks(-scores), labels))
    return normal / normal[-1], anomalous / anomalous[-1]


def specificity_at(scores: Values, labels: Flags, sensitivity: float) -> float:
    """Return the highest specificity among thresholds that reach this sensitivity."""
    false_positives, found = roc_curve(scores, labels)
    return float(1 - false_positives[found >= sensitivity].min())


def sensitivity_at(scores: Values, labels: Flags, false_positive_rate: float) -> float:
    """Return the highest sensitivity among thresholds that keep to this false-positive rate."""
    false_positives, found = roc_curve(scores, labels)
    return float(found[false_positives <= false_positive_rate].max())


def set_aside_at(scores: Values, labels: Flags, sensitivity: float) -> tuple[float, Interval]:
    """Return the share of all cases under the highest threshold that reaches this sensitivity.

    Its 95% interval allows for the threshold too, which lies between two order statistics of the
    anomalous scores. On few of them it may lie under all, and the interval then starts at 0.
    """
    anomalous = np.sort(scores[labels])
    count = len(anomalous)
    missed = count - math.ceil(sensitivity * count - 1e-9)
    chances = scipy.special.bdtr(np.arange(count + 1), count, 1 - sensitivity)
    fewest, most = chances.searchsorted([0.025, 0.975])
    low = rate_interval(scores < anomalous[fewest - 1])[0] if fewest else 0.0
    high = rate_interval(scores < anomalous[min(most, count - 1)])[1]
    return float(np.mean(scores < anomalous[missed])), (low, high)


def rate_interval(
    flags: Flags, units: Units | None = None, scores: Values | None = None
) -> Interval:
    """Return a 95% interval of the share of true `flags`.

    It is Wilson's interval, widened to the bootstrap's over any `units`. Where no flag is set,
    or every flag, only the `scores` behind them can show how much alike a unit's patches are.
    """
    count, share, z = float(len(flags)), float(flags.mean()), Z_95
    if share in (0, 1) and units is not None and scores is not None:
        count = _effective_size(scores, units)
    centre = (count * share + z**2 / 2) / (count + z**2)
    half = z * math.sqrt(count * share * (1 - share) + z**2 / 4) / (count + z**2)
    low, high = max(0.0, min(share, centre - half)), min(1.0, max(share, centre + half))
    if units is None or len(np.unique(units)) == len(units):
        return low, high
    shares = np.array([weights @ flags / weights.sum() for weights in _resamples(units)])
    resampled = _central(shares, len(np.unique(units)))
    return min(low, resampled[0]), max(high, resampled[1])


def _effective_size(scores: Values, units: Units) -> float:
    """Return how many independent scores these are worth, by the design effect on their ranks."""
    _, members, sizes = np.unique(units, return_inverse=True, return_counts=True)
    if len(sizes) in (1, len(scores)):
        return len(scores)
    ranks = _ranks(scores) - _ranks(scores).mean()
    between = np.square(np.bincount(members, ranks)).sum() * len(sizes) / (len(sizes) - 1)
    effect = between / np.square(ranks).sum() if ranks.any() else math.inf
    return float(np.clip(len(scores) / max(effect, 1), len(sizes), None))


def _resamples(units: Units) -> Iterator[NDArray[np.integer]]:
    """Yield how often each patch is drawn, in the same resamples at every call."""
    names, members = np.unique(units, return_inverse=True)
    rng = np.random.default_rng(0)
    for _ in range(RESAMPLES):
        yield np.bincount(rng.integers(len(names), size=len(names)), minlength=len(names))[members]


def _resampled_aurocs(scores: Values, labels: Flags, units: Units) -> Values:
    ranks = _ranks(scores)
    counts = (_counts(ranks, labels, weights) for weights in _resamples(units))
    return np.array([_area(*both) for both in counts if both[0].any() and both[1].any()])


def _central(values: Values, count: int) -> Interval:
    """Take the percentiles that are as far out as a 95% t interval on `count` units would be."""
    t = scipy.special.stdtrit(count - 1, 0.025)
    tail = scipy.special.ndtr(math.sqrt(count / (count - 1)) * t) if count > 1 else 0
    low, high = np.quantile(values, [tail, 1 - tail]).tolist()
    return low, high


def _ranks(scores: Values) -> NDArray[np.integer]:
    return np.unique(scores, return_inverse=True)[1]


def _counts(
    ranks: NDArray[np.integer], labels: Flags, weights: NDArray[np.integer] | int = 1
) -> tuple[Values, Values]:
    """Count the normal and the anomalous patches that have each distinct score."""
    return np.bincount(ranks, weights * ~labels), np.bincount(ranks, weights * labels)  # type: ignore[return-value]


def _area(normal: Values, anomalous: Values) -> float:
    return float((normal.cumsum() - normal / 2) @ anomalous / (normal.sum() * anomalous.sum()))
