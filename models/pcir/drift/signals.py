"""The three drift signals, each a statistic with a threshold. docs/drift.md gives the method."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv, chdtri, fdtri, stdtrit

from pcir.drift.reference import (
    ACQUISITION,
    FEATURES,
    MIN_OWN_SPREAD,
    AnomalyShift,
    Floats,
    Reference,
)
from pcir.drift.report import Signal
from pcir.drift.window import Window
from pcir.imaging.stain import UNMIX
from pcir.imaging.tissue import LOG_DENSITY, LOOK_SIZE, SHARPNESS, WHITE_LEVEL

# Each signal's nominal chance of a false alarm in one window, on `slides`.
LEVEL = 0.005
RATE_LEVEL = 0.02  # `elevated` is no fault, and costs less when it is wrong.

# On `patches` the differences between slides are unknown, and these floors stand in for them.
ACQUISITION_FLOOR = 1.5  # Standard deviations of one patch.
FEATURES_FLOOR = 0.15  # Of the variance of one patch.
RATE_FLOOR = 0.08  # Over the false-alarm rate.

_RIDGE = 1e-6 * np.eye(LOOK_SIZE)  # Grey or generated images leave some looks constant.


@dataclass(frozen=True)
class Traffic:
    """A window's mean over slides, which varies by per_slide × between + per_patch × within."""

    view: Floats
    flagged: float
    per_slide: float
    per_patch: float

    @classmethod
    def of(cls, window: Window) -> Self:
        counts = np.array([tally.count for tally in window.tallies])
        # A slide of a few patches counts for less than one, and no slide counts for more.
        weights = counts / (counts + 2)
        weights /= weights.sum()
        mean = (weights / counts) @ np.stack([tally.total for tally in window.tallies])
        return cls(mean[:-1], mean[-1], weights @ weights, weights @ (weights / counts))


@dataclass(frozen=True)
class Comparison:
    """Traffic against the nearest mixture of a site's normal tissue and anomalous tissue.

    Tumour is darker and denser than what surrounds it, and its share of the traffic is free to be
    anything. Only what no such share explains is drift.
    """

    traffic: Traffic
    reference: Reference
    anomalies: AnomalyShift
    by_slide: bool

    def acquisition(self) -> Signal:
        noise = self._noise(ACQUISITION, share=0) + _RIDGE
        gap, share = self._unexplained(ACQUISITION, np.linalg.inv(noise))
        noise = self._noise(ACQUISITION, share) + _RIDGE
        sizes = _named_changes(gap, noise, self.reference.mean)
        slides = self.reference.spread_slides
        if not self.by_slide:
            value = _mahalanobis(gap, self._one_patch(ACQUISITION) + _RIDGE)
            chance = np.sqrt(chdtri(LOOK_SIZE, LEVEL) * self._per_patch(share))
            threshold = ACQUISITION_FLOOR + chance
        elif slides >= MIN_OWN_SPREAD:  # Hotelling's T².
            value, freedom = _mahalanobis(gap, noise), slides - LOOK_SIZE
            f_quantile = fdtri(LOOK_SIZE, freedom, 1 - LEVEL)
            threshold = np.sqrt(LOOK_SIZE * (slides - 1) / freedom * f_quantile)
        else:  # Too few slides to invert a covariance: five t-tests, with Bonferroni's correction.
            value, threshold = max(sizes.values()), stdtrit(slides - 1, 1 - LEVEL / 2 / 5)
        largest = max(sizes.values())
        clear = [name for name, size in sizes.items() if size >= min(max(3, largest / 5), largest)]
        moved = sorted(clear, key=lambda name: -sizes[name]) if value > threshold else []
        return Signal(float(value), float(threshold), moved)

    def features(self) -> Signal:
        """MMD², whose null is a weighted sum of chi-squares, by Satterthwaite's approximation."""
        gap, share = self._unexplained(FEATURES, metric=None)
        noise = self._noise(FEATURES, share)
        expected = max(np.trace(noise), 1e-12)
        freedom = max(expected**2 / max(np.square(noise).sum(), 1e-24), 1)
        if self.by_slide:
            estimated_on = freedom * (self.reference.spread_slides - 1)
            threshold = expected * fdtri(freedom, estimated_on, 1 - LEVEL)
        else:
            floor = FEATURES_FLOOR * np.trace(self._one_patch(FEATURES))
            threshold = floor + expected * chdtri(freedom, LEVEL) / freedom
        return Signal(float(gap @ gap), float(threshold))

    def _unexplained(self, part: slice, metric: Floats | None) -> tuple[Floats, float]:
        """The gap that is left, and the share of anomalous tissue that leaves the least."""
        gap, shift = (self.traffic.view - self.reference.mean)[part], self.anomalies.gap[part]
        along = shift if metric is None else metric @ shift
        share = float(np.clip(along @ gap / max(float(along @ shift), 1e-12), 0, 1))
        return gap - share * shift, share

    def _noise(self, part: slice, share: float) -> Floats:
        """The gap's covariance, from the window, the reference's mean and the anomalies' mean."""
        if not self.by_slide:
            return self._one_patch(part) * self._per_patch(share)
        reference, traffic = self.reference, self.traffic
        guess = share**2 / self.anomalies.patches
        per_slide = traffic.per_slide + 1 / reference.slides + guess
        per_patch = traffic.per_patch + 1 / (reference.slides * reference.slide_size) + guess
        return per_slide * reference.between[part, part] + per_patch * reference.within[part, part]

    def _per_patch(self, share: float) -> float:
        estimates = 1 / self.reference.patches + share**2 / self.anomalies.patches
        return self.traffic.per_patch + estimates

    def _one_patch(self, part: slice) -> Floats:
        return self.reference.between[part, part] + self.reference.within[part, part]


def anomaly_rate(
    traffic: Traffic, rate: float, flags: Floats, slides: NDArray[np.int32] | None
) -> Signal:
    """The flagged share against a beta distribution. `flags` are the calibration patches' own."""
    per_patch = traffic.per_patch + 1 / len(flags)
    if slides is None:
        variance, floor, level = per_patch, RATE_FLOOR, LEVEL
    else:
        alike = _intraclass_correlation(flags, slides)
        per_slide = traffic.per_slide + 1 / len(np.unique(slides))
        variance, floor, level = alike * per_slide + (1 - alike) * per_patch, 0, RATE_LEVEL
    size = max(1 / variance - 1, 0.1)
    threshold = floor + betaincinv(rate * size, (1 - rate) * size, 1 - level)
    return Signal(float(traffic.flagged), min(float(threshold), 1.0))


def _intraclass_correlation(flags: Floats, slides: NDArray[np.int32]) -> float:
    """How alike two patches of a slide are. A few dozen flags say little, hence the floor."""
    _, members, counts = np.unique(slides, return_inverse=True, return_counts=True)
    centred = flags - flags.mean()
    pairs = np.square(np.bincount(members, centred)).sum() - centred @ centred
    return float(np.clip(pairs / max(counts @ (counts - 1) * flags.var(), 1e-12), 0.1, 1))


def _mahalanobis(gap: Floats, covariance: Floats) -> float:
    return float(np.sqrt(gap @ np.linalg.solve(covariance, gap)))


def _named_changes(gap: Floats, noise: Floats, mean: Floats) -> dict[str, float]:
    """How far each thing that a laboratory can mend has moved, in standard errors."""
    axes = np.eye(LOOK_SIZE)
    before = np.exp(mean[LOG_DENSITY])
    # The logarithmic mean of the densities before and after turns a log gap back into density.
    ratios = np.where(np.abs(gap[LOG_DENSITY]) < 1e-6, 1e-6, gap[LOG_DENSITY])
    haematoxylin, eosin, cast = (UNMIX.T * before * np.expm1(ratios) / ratios) @ axes[LOG_DENSITY]

    def size(contrast: Floats, leak: float = 0) -> float:
        return float(abs(contrast @ gap) / np.sqrt(contrast @ noise @ contrast + leak**2))

    return {
        "haematoxylin": size(haematoxylin),
        "eosin": size(eosin),
        # A lamp or a gain moves the brightest pixels, and by a colour that neither dye has.
        "brightness": math.sqrt(size(axes[WHITE_LEVEL]) * size(cast)),
        # Sharpness hardly varies, so the little that stain moves it would otherwise come first.
        "sharpness": max(size(axis, leak=0.03) for axis in axes[SHARPNESS]),
    }
