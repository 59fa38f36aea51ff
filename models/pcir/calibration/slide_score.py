"""One score for a slide from its tiles' scores, in which a cluster outweighs scattered tiles."""

from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pcir.calibration.conformal import SiteCalibration

_WINDOW_SIDES = (2, 3)
_LESION_SHIFT = 1.5  # How far a lesion's tiles are taken to lie above normal, in deviations.


def slide_score(
    scores: ArrayLike, positions: ArrayLike | None, calibration: SiteCalibration
) -> float:
    """Return the log likelihood ratio of "a lesion somewhere" to "all normal".

    Args:
        scores: Of one slide's tiles of tissue, at least one.
        positions: Each tile's column and row, as N×2. With None, no tile has a neighbour.
        calibration: Of the slide's site.
    """
    evidence = tile_evidence(scores, calibration)
    if positions is None:
        return _log_mean_exp(evidence)
    return scan(evidence, np.asarray(positions))


def tile_evidence(scores: ArrayLike, calibration: SiteCalibration) -> NDArray[np.float32]:
    """Return each tile's log likelihood ratio of lesion to normal."""
    count = len(calibration.scores)
    ranks = np.unique(np.linspace(0, count - 1, 200).round().astype(int))
    deviates = [NormalDist().inv_cdf((rank + 1) / (count + 1)) for rank in ranks]
    z = np.interp(np.asarray(scores, np.float32), calibration.scores[ranks], deviates)
    return np.asarray(_LESION_SHIFT * (z - _LESION_SHIFT / 2), np.float32)


def scan(evidence: NDArray[np.float32], positions: NDArray[np.integer]) -> float:
    """Average the likelihood ratio over every square window of tiles that a lesion could fill."""
    columns, rows = (positions - positions.min(axis=0)).T
    margin = max(_WINDOW_SIDES) - 1
    grid = np.zeros((rows.max() + 1 + margin, columns.max() + 1 + margin), np.float32)
    grid[rows, columns] = evidence
    sums = [
        sum(grid[rows + down, columns + across] for down, across in np.ndindex(side, side))
        for side in _WINDOW_SIDES
    ]
    return _log_mean_exp(np.asarray(sums))


def _log_mean_exp(values: NDArray[np.floating]) -> float:
    top = float(values.max())
    return top + float(np.log(np.exp(values - top).mean()))
