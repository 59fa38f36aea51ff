"""Finds the normal slides among a site's undiagnosed ones, of which up to a third hold tumour.

A slide is summed up by the mean normal deviate of its highest quarter of tiles. Among normal slides
that is about Gaussian, and tumour only raises it. So the Gaussian is fitted to the lower half of
the slides, those far above it are set aside, and the deviates are taken again from the rest.
"""

from collections.abc import Sequence
from itertools import compress
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from pcir.calibration.conformal import SiteCalibration
from pcir.calibration.slide_score import normal_deviates

MIN_SLIDES = 8
MIN_TILES = 8
_CUT = 2.0  # Standard deviations. Keeping a tumour slide costs more than losing a normal one.
_ROUNDS = 4
# The variance of the mean of n Gaussian values' highest quarter, and of their lower half, times n.
_HIGH_VARIANCE, _LOW_VARIANCE = 1.9, 1.36
_MAX_STRETCH = 1.4

Scores = NDArray[np.floating]
# Whether each slide looks normal, and why that cannot be trusted, if it cannot.
Screening = tuple[NDArray[np.bool_], str | None]


def screen_slides(slides: Sequence[Scores], known: Sequence[SiteCalibration]) -> Screening:
    """Screen slides, each with `MIN_TILES` scores or more, beside sites that are `known` normal."""
    if len(slides) < MIN_SLIDES:
        doubt = f"that takes {MIN_SLIDES} slides with tissue, and there are {len(slides)}"
        return np.ones(len(slides), bool), doubt
    is_normal = _fit(slides, _usual_variance(known))
    if is_normal.mean() < 0.5:
        return is_normal, "more than half of them may hold tumour"
    if min(_stretch(_pool(slides, is_normal), site.scores) for site in known) > _MAX_STRETCH:
        return is_normal, "their high scores spread as if each of them held tumour"
    # A normal slide whose stain raises all its tiles alike gets more room than one with a lesion.
    high, low, _ = _summaries(slides, _pool(slides, is_normal))
    return is_normal | (_within(high - low, is_normal, 1) & _within(high, is_normal, 3)), None


def _within(values: Scores, among: NDArray[np.bool_], deviations: float) -> NDArray[np.bool_]:
    return np.asarray(values <= np.median(values[among]) + deviations * values[among].std())


def _fit(slides: Sequence[Scores], usual: float) -> NDArray[np.bool_]:
    sizes, half = np.array([len(slide) for slide in slides]), len(slides) // 2
    high = _summaries(slides, np.concatenate(slides))[0]
    is_normal: NDArray[np.bool_] = high <= np.median(high)
    for _ in range(_ROUNDS):
        high, low, variances = _summaries(slides, _pool(slides, is_normal))
        noise = variances[is_normal].mean() / sizes
        # A Q-Q line through the lowest slides, at Blom's positions among all the normal ones.
        levels = (np.arange(half) + 0.625) / (max(is_normal.sum(), len(slides) * 2 / 3) + 0.25)
        expected = np.array([NormalDist().inv_cdf(level) for level in levels])
        highs, lows = np.sort([high, low])[:, :half]
        seen = np.polyfit(expected, highs, 1)[0] ** 2 - _HIGH_VARIANCE * noise.mean()
        # Small lesions pass for variation between slides. So that variation is bounded by what
        # known normal slides show, or else by the tiles' lower half, which lesions do not reach.
        bound = usual or np.polyfit(expected, lows, 1)[0] ** 2 - _LOW_VARIANCE * noise.mean()
        spread = np.sqrt(max(0, min(2 * seen, bound)) + _HIGH_VARIANCE * noise)
        is_normal = high <= np.mean(highs - spread.mean() * expected) + _CUT * spread
    return is_normal


def _usual_variance(known: Sequence[SiteCalibration]) -> float:
    """Return the variance between known normal slides, less sampling noise, or 0 if unknown."""
    found = []
    for site in known:
        each = (site.scores[site.slides == n] for n in np.unique(site.slides[site.slides >= 0]))
        if len(slides := [slide for slide in each if len(slide) >= MIN_TILES]) >= MIN_SLIDES:
            high, _, variances = _summaries(slides, site.scores)
            noise = np.mean(variances / [len(slide) for slide in slides])
            found.append(max(0.0, high.var(ddof=1) - _HIGH_VARIANCE * noise))
    return float(np.mean(found)) if found else 0


def _summaries(slides: Sequence[Scores], normal: Scores) -> Scores:
    """Return three rows: the slides' highest quarters, lower halves and variances, as deviates."""
    ends = np.cumsum([len(slide) for slide in slides])[:-1]
    each = map(np.sort, np.split(normal_deviates(np.concatenate(slides), normal), ends))
    return np.transpose(
        [(z[-round(len(z) / 4) :].mean(), z[: len(z) // 2].mean(), z.var(ddof=1)) for z in each]
    )


def _pool(slides: Sequence[Scores], chosen: NDArray[np.bool_]) -> Scores:
    return np.concatenate(list(compress(slides, chosen)))


def _stretch(scores: Scores, normal: Scores) -> float:
    """Return how much wider the upper scores are than `normal`'s, beyond what the lower ones are.

    Tumour on every slide leaves none to stand out, but it stretches the upper scores alone. Another
    site's stain may widen them all.
    """
    own, usual = (np.diff(np.quantile(each, [0.03, 0.3, 0.8])) for each in (scores, normal))
    lower, upper = own / usual.clip(min=1e-12)
    return float(upper / max(1, lower))
