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
from pcir.imaging.tissue import LOG_DENSITY

Columns = slice | NDArray[np.intp]

MIN_SLIDES = 5  # Fewer say too little about how slides differ.

# Each signal's nominal chance of a false positive in one window, on `slides`.
LEVEL = 0.005
RATE_LEVEL = 0.02  # `elevated` is no fault, and costs less when it is wrong.

# On `patches` the differences between slides are unknown, and these floors stand in for them.
ACQUISITION_FLOOR = 0.9  # A Mahalanobis distance.
FEATURES_FLOOR = 0.15  # Of the variance of one patch.
FEW_SLIDES_ALLOWANCE = 16  # A reference of this many slides doubles both, in standard deviations.
UNKNOWN_SLIDES = 25  # What a reference without slide ids is taken to rest on.
RATE_FLOOR = 0.08  # Over the promised rate.
PRIOR_WEIGHT = 4  # How much of the prior between slides is added to `acquisition`'s metric.

# A lesion may be of any kind, so flagged tissue may lie this far from normal tissue in any
# direction, in the units of ACQUISITION_FLOOR.
LESION_ALLOWANCE = 2.4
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
        rate: The promised false-positive rate.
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
    def _lesions(self) -> float:
        """The share of the window's tissue that may be a lesion of unknown kind.

        A detector that has seen no anomaly may be blind to tumour, so denser tissue counts too.
        """
        if not self.allows_lesions:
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
        return 1 + FEW_SLIDES_ALLOWANCE / (self.reference.slides or UNKNOWN_SLIDES)

    @cached_property
    def statistics(self) -> NDArray[np.intp]:
        """The positions of the stain and focus statistics."""
        return statistics_in(len(self.reference.mean))

    @cached_property
    def acquisition(self) -> Signal:
        """The Mahalanobis distance of the stain and focus statistics."""
        gap, share = self._acquisition_gap()
        part, slides = self.statistics, self.reference.covariance_slides
        # This metric discounts the ways in which sound slides tend to differ.
        prior = np.diag((2 * NEGLIGIBLE) ** 2) + PRIOR_WEIGHT * BETWEEN_SLIDES
        metric = self._one_patch(part) + prior[: len(part), : len(part)]
        noise = self._acquisition_noise(share)
        if not self.by_slide:
            floor = ACQUISITION_FLOOR * self._few_slides + LESION_ALLOWANCE * self._lesions
            chance = scipy.special.chdtri(len(gap), LEVEL) * self._per_patch(share)
            threshold = (floor + math.sqrt(chance)) ** 2
        elif slides < MIN_OWN_SLIDES:  # These are too few to give a metric of their own.
            threshold = _null_quantile(np.linalg.solve(metric, noise), slides)
        else:
            # Hotelling's T has long tails, from slides with an unusual mix of tissue. Those lie in
            # the directions in which patches of a slide differ, so its metric discounts them.
            per_slide = self.window.per_slide + 1 / self.reference.slides
            metric = noise + TISSUE_MIX * per_slide * self.reference.within[part][:, part]
            threshold = _null_quantile(np.linalg.solve(metric, noise), slides, is_hotelling=True)
        return Signal(math.sqrt(gap @ np.linalg.solve(metric, gap)), math.sqrt(threshold))

    @cached_property
    def features(self) -> Signal:
        """The MMD² between the window's embeddings and the reference's."""
        gap, share = self._unexplained(FOURIER, metric=None)
        noise = self._noise(FOURIER, share)
        if self.by_slide:
            return Signal(float(gap @ gap), _null_quantile(noise, self.reference.covariance_slides))
        floor = FEATURES_FLOOR * self._few_slides**2 + self._lesions**2
        threshold = floor * np.trace(self._one_patch(FOURIER)) + _null_quantile(noise, 10**6)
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
        lesions = (LESION_ALLOWANCE / 3 * self._lesions) ** 2  # Thresholds lie near 3 such units.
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


def _null_quantile(weights: Floats, slides: int, *, is_hotelling: bool = False) -> float:
    """The threshold of a weighted sum of chi-squares, by Satterthwaite's approximation.

    Args:
        weights: The covariance of the gap, in the statistic's metric.
        slides: How many that covariance was estimated from.
        is_hotelling: Whether the metric was estimated from them too.
    """
    expected = max(np.trace(weights), 1e-12)
    dof = max(expected**2 / max(np.sum(weights * weights.T), 1e-24), 1)
    if not is_hotelling:
        return float(expected * scipy.special.fdtri(dof, dof * (slides - 1), 1 - LEVEL))
    left = slides - len(weights)
    return float(expected * (slides - 1) / left * scipy.special.fdtri(dof, left, 1 - 2 * LEVEL))
