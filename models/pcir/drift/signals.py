"""The slow check: three signals on the mean of a window. docs/drift.md gives the method."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import scipy  # Loads `special` on first use, which keeps `import pcir` quick.
from numpy.typing import NDArray

from pcir.drift.changes import describe
from pcir.drift.features import FOURIER, Floats, statistics_in
from pcir.drift.prior import BETWEEN_SLIDES
from pcir.drift.reference import MIN_OWN_SLIDES, AnomalyShift, Reference, without_anomalies
from pcir.drift.report import Change, Signal
from pcir.drift.slide_check import NEGLIGIBLE
from pcir.drift.window import RunningSum
from pcir.imaging.stain import UNMIX
from pcir.imaging.tissue import LOG_DENSITY, SHARPNESS, WHITE_LEVEL

Columns = slice | NDArray[np.intp]

MIN_SLIDES = 5  # Fewer say too little about how slides differ.

# Each signal's nominal chance of a false alarm in one window, on `slides`.
LEVEL = 0.005
RATE_LEVEL = 0.02  # `elevated` is no fault, and costs less when it is wrong.

# On `patches` the differences between slides are unknown, and these floors stand in for them.
ACQUISITION_FLOOR = 1.5  # Standard deviations of one patch.
FEATURES_FLOOR = 0.15  # Of the variance of one patch.
FEW_SLIDES_ALLOWANCE = 16  # A reference of this many slides doubles both, in standard deviations.
UNKNOWN_SLIDES = 25  # What a reference without slide ids is taken to rest on.
RATE_FLOOR = 0.08  # Over the false-alarm rate.
PRIOR_WEIGHT = 4  # How much of the prior between slides is added to `acquisition`'s metric.
PRIOR_SHRINKAGE = 0.6  # Distances are shorter in that metric, so its floor is this much as high.

# A lesion may be of any kind, so flagged tissue may lie this far from normal tissue in any
# direction, in standard deviations of one patch.
LESION_ALLOWANCE = 4.0
DENSER_SHARE = 0.7  # The share of lesions that a window one such deviation denser may hold.

TISSUE_MIX = 0.15  # How much of the covariance within slides is added to Hotelling's metric.

_RIDGE = 1e-6  # Grey or generated images leave some statistics constant.


@dataclass(frozen=True)
class WindowMean:
    """A window's mean over slides, which varies by per_slide × between + per_patch × within."""

    features: Floats
    flagged: float
    per_slide: float
    per_patch: float

    @classmethod
    def of(cls, slides: Sequence[RunningSum]) -> Self:
        """Average slides that have tissue. Each counts as one, or less if it has few patches."""
        counts = np.array([slide.count for slide in slides])
        weights = counts / (counts + 2)
        weights /= weights.sum()
        mean = (weights / counts) @ np.stack([slide.total for slide in slides])
        return cls(mean[:-1], mean[-1], weights @ weights, weights @ (weights / counts))


@dataclass(frozen=True)
class WindowTest:
    """A window against the nearest mixture of a site's normal tissue and anomalous tissue.

    Attributes:
        has_ids: Whether all of the window's slides came with an id.
        rate: The false-alarm rate.
        allows_lesions: Whether the thresholds rise with the tissue that may be a lesion.
    """

    window: WindowMean
    reference: Reference
    anomalies: AnomalyShift
    has_ids: bool
    rate: float
    allows_lesions: bool = True

    @property
    def by_slide(self) -> bool:
        """Whether the thresholds can allow for how slides differ."""
        return self.has_ids and self.reference.covariance_slides >= MIN_SLIDES

    @property
    def _is_format_1(self) -> bool:
        """Such a bundle gives the figures that it always gave, so it gets no later allowance."""
        return len(self.reference.mean) == FOURIER.stop

    @property
    def _lesions(self) -> float:
        """The share of the window's tissue that may be a lesion of unknown kind.

        A detector that has seen no anomaly may be blind to tumour, so denser tissue counts too.
        """
        if self._is_format_1 or not self.allows_lesions:
            return 0
        red, reference = LOG_DENSITY.start, self.reference
        deviation = math.sqrt(reference.between[red, red] + reference.within[red, red] + _RIDGE)
        denser = min((self.window.features[red] - reference.mean[red]) / deviation, 1)
        return float(
            max(self.window.flagged - self.rate, DENSER_SHARE * denser * self.anomalies.is_guess, 0)
        )

    @property
    def _few_slides(self) -> float:
        """Raises the floors where the reference has seen little of how slides differ."""
        slides = self.reference.slides or UNKNOWN_SLIDES
        return 1 if self._is_format_1 else 1 + FEW_SLIDES_ALLOWANCE / slides

    @cached_property
    def statistics(self) -> NDArray[np.intp]:
        """The positions of the stain and focus statistics."""
        return statistics_in(len(self.reference.mean))

    @cached_property
    def acquisition(self) -> Signal:
        """The Mahalanobis distance of the stain and focus statistics."""
        gap, share = self._acquisition_gap()
        if not self.by_slide:
            return Signal(*self._effect_size(gap, share))
        slides, noise = self.reference.covariance_slides, self._acquisition_noise(share)
        if slides >= MIN_OWN_SLIDES:
            value, threshold = self._hotelling(gap, noise)
        else:  # Too few slides to invert a covariance: five t-tests, with Bonferroni's correction.
            value = _largest_t(gap, noise, self.reference.mean)
            threshold = scipy.special.stdtrit(slides - 1, 1 - LEVEL / 2 / 5)
        return Signal(float(value), float(threshold))

    @cached_property
    def features(self) -> Signal:
        """MMD², whose null is a weighted sum of chi-squares, by Satterthwaite's approximation."""
        gap, share = self._unexplained(FOURIER, metric=None)
        noise = self._noise(FOURIER, share)
        expected = max(np.trace(noise), 1e-12)
        dof = max(expected**2 / max(np.square(noise).sum(), 1e-24), 1)
        if self.by_slide:
            estimated_on = dof * (self.reference.covariance_slides - 1)
            threshold = expected * scipy.special.fdtri(dof, estimated_on, 1 - LEVEL)
        else:
            floor = (FEATURES_FLOOR * self._few_slides**2 + self._lesions**2) * np.trace(
                self._one_patch(FOURIER)
            )
            threshold = floor + expected * scipy.special.chdtri(dof, LEVEL) / dof
        return Signal(float(gap @ gap), float(threshold))

    def acquisition_changes(self) -> list[Change]:
        """Say what has moved in stain, scanner or focus."""
        part = self.statistics
        now, before = self.window.features[part], self.reference.mean[part]
        return describe(
            now, before, self._acquisition_noise(), self.anomalies.gap[part], self.window.flagged
        )

    def excused_changes(self) -> list[Change]:
        """Say what would raise `acquisition`, were it not put down to possible lesions."""
        strict = replace(self, allows_lesions=False)
        if self._lesions and strict.acquisition.is_over and not self.acquisition.is_over:
            return replace(strict, window=replace(self.window, flagged=0)).acquisition_changes()
        return []

    def _acquisition_noise(self, share: float = 0) -> Floats:
        return self._noise(self.statistics, share) + _RIDGE * np.eye(len(self.statistics))

    def shares_of_shift(self, slides: Sequence[RunningSum], cause: str) -> Floats:
        """Say how far each slide has moved the way that the window has, which has moved by 1."""
        if cause == "acquisition":
            part: Columns = self.statistics
            direction: Floats = np.linalg.solve(
                self._acquisition_noise(), self._acquisition_gap()[0]
            )
        else:
            part, direction = FOURIER, self._unexplained(FOURIER, metric=None)[0]
        gaps = np.stack([slide.mean[part] for slide in slides]) - self.reference.mean[part]
        along = gaps @ direction
        return np.asarray(along / along.mean())

    def _effect_size(self, gap: Floats, share: float) -> tuple[float, float]:
        """The distance, in a metric that discounts the ways in which sound slides tend to differ.

        The window may hold only a few slides, and the reference may have seen few.
        """
        metric = self._one_patch(self.statistics)
        floor = ACQUISITION_FLOOR * self._few_slides + LESION_ALLOWANCE * self._lesions
        if self._is_format_1:
            metric = metric + _RIDGE * np.eye(len(gap))
        else:
            metric = metric + np.diag((2 * NEGLIGIBLE) ** 2) + PRIOR_WEIGHT * BETWEEN_SLIDES
            floor *= PRIOR_SHRINKAGE
        chance = math.sqrt(scipy.special.chdtri(len(gap), LEVEL) * self._per_patch(share))
        return _mahalanobis(gap, metric), float(floor + chance)

    def _hotelling(self, gap: Floats, noise: Floats) -> tuple[float, float]:
        """Hotelling's T, in a metric that discounts the ways in which patches of a slide differ.

        Its tails come from slides with an unusual mix of tissue, which lie in those directions.
        The null is then a weighted sum of chi-squares, taken by Satterthwaite's approximation.
        """
        discount, level = (0, LEVEL) if self._is_format_1 else (TISSUE_MIX, 2 * LEVEL)
        slides, part = self.reference.covariance_slides, self.statistics
        per_slide = self.window.per_slide + 1 / self.reference.slides
        metric = noise + discount * per_slide * self.reference.within[part][:, part]
        weights = np.linalg.solve(metric, noise)
        expected, estimated_on = np.trace(weights), slides - len(gap)
        quantile = scipy.special.fdtri(
            expected**2 / np.sum(weights * weights.T), estimated_on, 1 - level
        )
        return _mahalanobis(gap, metric), math.sqrt(
            expected * (slides - 1) / estimated_on * quantile
        )

    def _acquisition_gap(self) -> tuple[Floats, float]:
        return self._unexplained(self.statistics, np.linalg.inv(self._acquisition_noise()))

    def _unexplained(self, part: Columns, metric: Floats | None) -> tuple[Floats, float]:
        gap = self.window.features[part] - self.reference.mean[part]
        return without_anomalies(gap, self.anomalies.gap[part], metric)

    def _noise(self, part: Columns, share: float) -> Floats:
        """The gap's covariance, from the window, the reference's mean and the anomalies' mean."""
        if not self.by_slide:
            return self._one_patch(part) * self._per_patch(share)
        reference, window = self.reference, self.window
        guess = share**2 / self.anomalies.patches
        per_slide = window.per_slide + 1 / reference.slides + guess
        per_patch = window.per_patch + 1 / (reference.slides * reference.slide_size) + guess
        between, within = reference.between[part][:, part], reference.within[part][:, part]
        lesions = (LESION_ALLOWANCE / 5 * self._lesions) ** 2  # Thresholds lie near 5.
        return (per_slide + lesions) * between + (per_patch + lesions) * within

    def _per_patch(self, share: float) -> float:
        estimates = 1 / self.reference.patches + share**2 / self.anomalies.patches
        return self.window.per_patch + estimates

    def _one_patch(self, part: Columns) -> Floats:
        return self.reference.between[part][:, part] + self.reference.within[part][:, part]


def anomaly_rate(
    window: WindowMean, rate: float, flags: Floats, slides: NDArray[np.int32] | None
) -> Signal:
    """Test the flagged share against a beta distribution. `flags` are the calibration patches'."""
    per_patch = window.per_patch + 1 / len(flags)
    if slides is None:
        variance, floor, level = per_patch, RATE_FLOOR, LEVEL
    else:
        alike = _intraclass_correlation(flags, slides)
        per_slide = window.per_slide + 1 / len(np.unique(slides))
        variance, floor, level = alike * per_slide + (1 - alike) * per_patch, 0, RATE_LEVEL
    size = max(1 / variance - 1, 0.1)
    threshold = floor + scipy.special.betaincinv(rate * size, (1 - rate) * size, 1 - level)
    return Signal(float(window.flagged), float(threshold))


def majority(rate: float) -> float:
    """Return the flagged share past which no window is normal, however few its slides are."""
    return (1 + rate) / 2


def _intraclass_correlation(flags: Floats, slides: NDArray[np.int32]) -> float:
    """How alike two patches of a slide are. A few dozen flags say little, hence the floor."""
    _, members, counts = np.unique(slides, return_inverse=True, return_counts=True)
    centred = flags - flags.mean()
    pairs = np.square(np.bincount(members, centred)).sum() - centred @ centred
    return float(np.clip(pairs / max(counts @ (counts - 1) * flags.var(), 1e-12), 0.1, 1))


def _mahalanobis(gap: Floats, covariance: Floats) -> float:
    return float(np.sqrt(gap @ np.linalg.solve(covariance, gap)))


def _largest_t(gap: Floats, noise: Floats, mean: Floats) -> float:
    """The largest move of either stain, brightness and either sharpness, in standard errors."""
    axes = np.eye(len(gap))
    before = np.exp(mean[LOG_DENSITY])
    # The logarithmic mean of the densities before and after turns a log gap back into density.
    ratios = np.where(np.abs(gap[LOG_DENSITY]) < 1e-6, 1e-6, gap[LOG_DENSITY])
    haematoxylin, eosin, cast = (UNMIX.T * before * np.expm1(ratios) / ratios) @ axes[LOG_DENSITY]

    def t(contrast: Floats, leak: float = 0) -> float:
        return float(abs(contrast @ gap) / np.sqrt(contrast @ noise @ contrast + leak**2))

    return max(
        t(haematoxylin),
        t(eosin),
        # A lamp or a gain moves the brightest pixels, and by a colour that neither stain has.
        math.sqrt(t(axes[WHITE_LEVEL]) * t(cast)),
        # Sharpness hardly varies, so the little that stain moves it would otherwise count.
        *(t(axis, leak=0.03) for axis in axes[SHARPNESS]),
    )
