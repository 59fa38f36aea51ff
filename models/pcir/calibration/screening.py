"""Finds the normal slides among a site's undiagnosed ones, of which up to a third hold tumour.

A slide is summed up by the mean normal deviate of its highest tiles, which tumour only raises.
Sigma clipping, from the lower half of the slides upwards, sets aside those that stand out.
"""

from collections.abc import Sequence
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from pcir.calibration.conformal import Calibration
from pcir.calibration.slide_score import normal_deviates

MIN_SLIDES = 8
MIN_TILES = 8
_HIGHEST = 0.3  # The share of a slide's tiles that sums it up.
_HIGHEST_VARIANCE = 1.75  # The variance of their mean, in units of that of all the tiles' mean.
_ROUNDS = 6
# These are standard deviations. Keeping a tumour slide costs more than losing a normal one.
_CUT, _FAR, _CERTAIN = 1.9, 2.8, 8.0
_OVERDISPERSION = 1.5  # Slides differ if their means vary this much more than by sampling.
_RATE = 0.05  # The constants were chosen at this rate, so slides are screened at it in any model.
_MAX_FLAGGED = 0.15  # The most that normal tissue should have flagged at an unseen site.

Scores = NDArray[np.floating]
Flags = NDArray[np.bool_]


def screen_slides(slides: Sequence[Scores], known: Calibration) -> tuple[Flags, str | None]:
    """Return whether each slide looks normal, and why that cannot be trusted, if it cannot.

    Each slide has `MIN_TILES` scores or more.
    """
    if len(slides) < MIN_SLIDES:
        doubt = f"that takes {MIN_SLIDES} slides with tissue, and there are {len(slides)}"
        return np.ones(len(slides), bool), doubt
    excess, slides_differ = _clip(slides, start=1 / 2, cut=_CUT)
    is_normal = excess <= _CUT
    if slides_differ:
        is_normal |= _borderline(slides, excess, known)
    # A majority with tumour would pass for normal above, so look again from fewer slides.
    if np.mean(_clip(slides, start=1 / 3, cut=_FAR)[0] <= _FAR) < 0.4:
        return is_normal, "most of them score far above the rest, so most may hold tumour"
    # Tumour on every slide leaves none to stand out. Stain can raise all the scores too, but it
    # raises the lowest with them, which a slide's normal tissue shows.
    scores, threshold = _pool(slides, is_normal), known.pooled.threshold(_RATE)
    raised = np.maximum(0, np.quantile(scores, 0.1) - np.quantile(known.pooled.scores, 0.1))
    flagged = np.mean(scores > threshold)
    if flagged > 1 / 3 or np.mean(scores > threshold + raised) > _MAX_FLAGGED:
        return is_normal, f"even the lowest have {flagged:.0%} of tiles flagged, as tumour would"
    return is_normal, None


def _clip(slides: Sequence[Scores], start: float, cut: float) -> tuple[Scores, bool]:
    """Clip from the lowest `start` of the slides, taking the deviates afresh from those kept.

    Return how many standard deviations each slide lies above those, and whether they differ.
    """
    sizes = np.array([len(slide) for slide in slides])
    high = _summaries(slides, np.concatenate(slides))[0]
    kept = high <= np.sort(high)[round(start * len(slides)) - 1]
    for _ in range(_ROUNDS):
        high, means, variances = _summaries(slides, _pool(slides, kept))
        noise = variances[kept].mean() / sizes + 1e-9
        # The lowest few slides can be alike by chance, so the spread is at least that of sampling.
        spread = np.sqrt(np.maximum(high[kept].var(ddof=1), _HIGHEST_VARIANCE * noise))
        excess = (high - high[kept].mean()) / spread
        kept = excess <= cut
    return excess, bool(means[kept].var() > _OVERDISPERSION * noise[kept].mean())


def _borderline(slides: Sequence[Scores], excess: Scores, known: Calibration) -> Flags:
    """Keep slides, lowest first, while the threshold stays within what the training sites predict.

    Where normal slides differ, the highest look like small lesions, and they hold most of the false
    positives. Only tissue that is known to be normal can say how many such slides to expect.
    """
    # The 96th percentile leaves room, since few held-out slides tend to miss the highest ones.
    levels = [np.quantile(site.scores, [0.5, 0.96]) for site in known.trained_at()]
    median, threshold = np.mean(levels, axis=0)
    threshold += max(0, np.median(_pool(slides, excess <= _CUT)) - median)
    order = np.argsort(excess)
    flagged = np.cumsum([np.mean(slides[index] > threshold) for index in order])
    count = np.sum(flagged <= _RATE * np.arange(1, len(slides) + 1))
    return np.isin(np.arange(len(slides)), order[:count]) & (excess <= _CERTAIN)


def _summaries(slides: Sequence[Scores], normal: Scores) -> Scores:
    """Return three rows: the slides' highest tiles' means, means and variances, as deviates."""
    ends = np.cumsum([len(slide) for slide in slides])[:-1]
    each = map(np.sort, np.split(normal_deviates(np.concatenate(slides), normal), ends))
    rows = [(z[-round(_HIGHEST * len(z)) :].mean(), z.mean(), z.var(ddof=1)) for z in each]
    return np.array(rows, float).T


def _pool(slides: Sequence[Scores], chosen: Flags) -> Scores:
    return np.concatenate(list(compress(slides, chosen)))
