"""Detection metrics, in NumPy so that evaluating needs no training stack."""

import numpy as np
from numpy.typing import NDArray

Scores = NDArray[np.floating]
Labels = NDArray[np.bool_]

RESAMPLES = 500
MIN_SLIDES = 5  # Fewer say too little about how slides differ for an interval or an alarm.


def auroc(scores: Scores, labels: Labels) -> float:
    """The chance that an anomalous patch outscores a normal one, with ties counting a half."""
    return _area(*_counts(np.unique(scores, return_inverse=True)[1], labels))


def auroc_interval(
    scores: Scores, labels: Labels, units: NDArray[np.integer]
) -> tuple[float, float]:
    """A 95% percentile bootstrap that resamples whole `units`: slides, where they are known."""
    ranks = np.unique(scores, return_inverse=True)[1]
    names, members = np.unique(units, return_inverse=True)
    rng = np.random.default_rng(0)
    areas = []
    for _ in range(RESAMPLES):
        draws = np.bincount(rng.integers(len(names), size=len(names)), minlength=len(names))
        normal, anomalous = _counts(ranks, labels, draws[members])
        if normal.any() and anomalous.any():
            areas.append(_area(normal, anomalous))
    low, high = np.quantile(areas, [0.025, 0.975])
    return float(low), float(high)


def average_precision(scores: Scores, labels: Labels) -> float:
    normal, anomalous = _counts(np.unique(-scores, return_inverse=True)[1], labels)
    precision = anomalous.cumsum() / (anomalous + normal).cumsum()
    return float(precision @ anomalous / anomalous.sum())


def _counts(
    ranks: NDArray[np.integer], labels: Labels, weights: NDArray[np.integer] | int = 1
) -> tuple[Scores, Scores]:
    """How many normal and how many anomalous patches have each distinct score."""
    return np.bincount(ranks, weights * ~labels), np.bincount(ranks, weights * labels)  # type: ignore[return-value]


def _area(normal: Scores, anomalous: Scores) -> float:
    return float((normal.cumsum() - normal / 2) @ anomalous / (normal.sum() * anomalous.sum()))
