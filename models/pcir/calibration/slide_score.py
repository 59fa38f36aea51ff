"""A slide's score, in which a cluster of tiles outweighs scattered ones, and its verdict by that.

It is a scan statistic. Tile scores become standard normal deviates z by the site's calibration.
If a lesion shifts z by m, a window of tiles has the log likelihood ratio Σ m (z − m/2). The
ratio is averaged over all 2×2 and 3×3 windows.
"""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pcir.calibration.conformal import Calibration, SiteCalibration, p_values, scores_needed

# The shift m for each window's side. A smaller lesion can only be found if it is more striking.
_SHIFTS = {2: 2.5, 3: 2.0}
_MAX_DEVIATE = 4.0  # So that no single tile makes a slide suspicious.
_TAIL = 0.95
_MAX_OFFSET = 0.5
_OFFSET_TILES = 400  # On a slide with fewer, a small lesion would pass for an offset.


class SlideVerdict(NamedTuple):
    """A slide's score among those of its site's normal slides.

    Attributes:
        p_value: The split conformal p-value. None if the site has no normal slide.
        is_anomaly: Whether the p-value is at most the rate. None if the normal slides are too few
            for any p-value to be that low.
        normal_slides: How many the slide was ranked among.
        message: Why there is no verdict, and how to get one. It is the same for all of a site.
    """

    p_value: float | None
    is_anomaly: bool | None
    normal_slides: int
    message: str | None


def slide_verdict(
    score: float, calibration: Calibration, site: str, false_alarm_rate: float
) -> SlideVerdict:
    """Judge a `slide_score`. Only the site's own normal slides can promise a rate there."""
    normal = calibration.of(site).slide_scores  # The pooled calibration has none.
    p_value = float(p_values(normal, np.array(score)))
    if len(normal) >= (needed := scores_needed(false_alarm_rate)):
        return SlideVerdict(p_value, p_value <= false_alarm_rate, len(normal), None)
    message = (
        f"{site} has no verdict by slide: a false-positive rate of {100 * false_alarm_rate:g}% by "
        f"slide needs {needed} of its normal slides, and the model is calibrated on "
        f"{len(normal)}. Run `pcir calibrate` on whole slides that are diagnosed as normal."
    )
    return SlideVerdict(p_value if len(normal) else None, None, len(normal), message)


def slide_score(
    scores: ArrayLike, positions: ArrayLike | None, calibration: SiteCalibration
) -> float:
    """Return the log likelihood ratio of "a lesion somewhere" to "all normal".

    `positions` is each tile's column and row, as N×2. With None, no tile has a neighbour.
    """
    deviates = normal_deviates(scores, calibration.scores)
    if positions is None:
        return _log_mean_exp(_log_ratio(deviates, min(_SHIFTS.values())))
    deviates -= _offset(deviates)
    columns, rows = (np.asarray(positions) - np.min(positions, axis=0)).T
    windows = []
    for side, shift in _SHIFTS.items():  # Gaps in the tissue add nothing to a window.
        grid = np.zeros((rows.max() + side, columns.max() + side), np.float32)
        grid[rows, columns] = _log_ratio(deviates, shift)
        windows.append(sum(grid[rows + dy, columns + dx] for dy, dx in np.ndindex(side, side)))
    return _log_mean_exp(np.asarray(windows))


def normal_deviates(scores: ArrayLike, normal: NDArray[np.floating]) -> NDArray[np.float32]:
    """Map scores quantile by quantile, so that the `normal` ones are standard normal.

    Few of those lie in the tail, so there the map goes on as a straight line.
    """
    levels = np.linspace(1 - _TAIL, _TAIL, 19)
    quantiles = np.quantile(normal, levels)
    deviates = [NormalDist().inv_cdf(level) for level in levels]
    slope = deviates[-1] / max(quantiles[-1] - np.median(normal), 1e-12)
    values = np.asarray(scores, np.float64)
    beyond = values - values.clip(quantiles[0], quantiles[-1])
    mapped = np.interp(values, quantiles, deviates) + slope * beyond
    return np.asarray(mapped.clip(-_MAX_DEVIATE, _MAX_DEVIATE), np.float32)


def _offset(deviates: NDArray[np.float32]) -> float:
    """How far the slide as a whole lies from the calibration, as normal slides do by their stain.

    It is capped, since a slide that is mostly lesion lies far off too.
    """
    if len(deviates) < _OFFSET_TILES:
        return 0
    measured = np.quantile(deviates, 0.9) - NormalDist().inv_cdf(0.9)
    return float(measured.clip(-_MAX_OFFSET, _MAX_OFFSET))


def _log_ratio(deviates: NDArray[np.float32], shift: float) -> NDArray[np.floating]:
    return shift * (deviates - shift / 2)


def _log_mean_exp(values: NDArray[np.floating]) -> float:
    top = float(values.max())
    return top + float(np.log(np.exp(values - top).mean()))
