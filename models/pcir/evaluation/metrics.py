"""Detection metrics and their intervals, in NumPy so that evaluating needs no training stack.

Patches of one slide are not independent, so an interval resamples whole `units`: an integer for
each patch that names its patient or slide, or the patch itself where neither is known. The plain
percentile bootstrap is too narrow on few units, so it is expanded (Hesterberg, 2015).
"""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.floating]
Flags = NDArray[np.bool_]
Units = NDArray[np.integer]
Interval = tuple[float, float]

RESAMPLES = 500
MIN_SLIDES = 5  # Fewer say too little about how slides differ for an interval.


def auroc(scores: Values, labels: Flags) -> float:
    """Return the chance that an anomalous patch outscores a normal one. Ties count a half."""
    return _area(*_counts(_ranks(scores), labels))


def auroc_interval(scores: Values, labels: Flags, units: Units) -> Interval:
    """Return a 95% bootstrap interval of the AUROC."""
    return _central(_resampled_aurocs(scores, labels, units), units_of_rarer(labels, units))


def auroc_difference_interval(a: Values, b: Values, labels: Flags, units: Units) -> Interval:
    """Return a 95% interval of b's AUROC minus a's, with both measured on each resample."""
    differences = _resampled_aurocs(b, labels, units) - _resampled_aurocs(a, labels, units)
    return _central(differences, units_of_rarer(labels, units))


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


def rate_interval(flags: Flags, units: Units | None = None) -> Interval:
    """Return a 95% interval of the share of true `flags`.

    It is Wilson's interval, widened to the bootstrap's over any `units`. The bootstrap alone would
    claim certainty when no flag, or every flag, is set.
    """
    count, share, z = len(flags), float(flags.mean()), 1.959964
    centre = (count * share + z**2 / 2) / (count + z**2)
    half = z * math.sqrt(count * share * (1 - share) + z**2 / 4) / (count + z**2)
    low, high = max(0.0, min(share, centre - half)), min(1.0, max(share, centre + half))
    if units is None:
        return low, high
    shares = np.array([weights @ flags / weights.sum() for weights in _resamples(units)])
    resampled = _central(shares, len(np.unique(units)))
    return min(low, resampled[0]), max(high, resampled[1])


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
    from scipy.special import ndtr, stdtrit

    tail = ndtr(math.sqrt(count / (count - 1)) * stdtrit(count - 1, 0.025)) if count > 1 else 0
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
