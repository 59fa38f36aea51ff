"""The slow check: three signals on the mean of a window. docs/drift.md gives the method."""

import math
from collections.abc import Sequence

import numpy as np
import scipy  # Loads `special` on first use, which keeps `import pcir` quick.
from numpy.typing import NDArray

from pcir.calibration.conformal import SiteCalibration
from pcir.calibration.reference import FOURIER, AnomalyShift, Floats, Reference, statistics_in
from pcir.drift.changes import describe, without_anomalies
from pcir.drift.report import Basis, Change, Signal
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

# The main ways in which the stain and focus statistics vary between the 120 training patients of
# the IDC data (Cruz-Roa et al. 2014), a standard deviation each, in thousandths. The small ones
# matter too: patches of one slide hardly vary in those directions, so a slide stands out there.
_MODES = np.array(
    [
        [244, 146, 115, 302, 253, -1, -12, 6, -103, -121, -60],
        [-41, 36, 74, -31, 120, 2, -9, -17, 226, 20, -14],
        [14, 79, 58, -16, -24, -2, 6, -11, -29, 114, -3],
        [-34, -29, -43, 36, 47, 7, -4, -6, -14, 57, -7],
        [34, -3, -20, -17, 8, -1, -5, 9, 6, 10, 7],
        [-13, 24, -14, -14, 13, -2, 5, 5, -9, -9, -2],
        [-1, -1, 3, 2, 2, 5, 9, 8, 0, 1, 10],
        [2, -1, -2, 0, -1, 1, 10, -1, 2, 0, -8],
        [0, 3, -3, 3, -3, 4, -2, 3, 2, 0, -1],
        [0, -1, 2, -1, 1, 0, -1, 4, -1, 0, -2],
    ]
)
BETWEEN_SLIDES = _MODES.T @ _MODES / 1000**2  # For traffic with no slide ids to show it.


class WindowTest:
    """A window against the nearest mixture of a site's normal tissue and anomalous tissue.

    `rate` is the promised false-positive rate, and `has_ids` says that every slide came with an id.
    With `allows_lesions`, the thresholds rise with the tissue that may be a lesion.

    Attributes:
        basis: `slides` if the thresholds can allow for how slides differ.
        lesions: The share of the window's tissue that may be a lesion of unknown kind.
        signals: `acquisition` and `features`.
    """

    def __init__(
        self,
        slides: Sequence[RunningSum],
        anomalies: AnomalyShift,
        rate: float,
        has_ids: bool,
        reference: Reference,
        *,
        allows_lesions: bool = True,
    ) -> None:
        self._slides, self.reference, self._anomalies = slides, reference, anomalies
        self._rate, self._statistics = rate, statistics_in(len(reference.mean))
        # Each slide counts as one, or less if it has few patches. Their mean then varies by
        # per_slide × between + per_patch × within.
        counts = np.array([slide.count for slide in slides])
        weights = counts / (counts + 2)
        weights /= weights.sum()
        self._per_slide: float = weights @ weights
        self._per_patch: float = weights @ (weights / counts)
        self._mean = (weights / counts) @ np.stack([slide.total for slide in slides])
        self._gap, self.flagged = self._mean[:-1] - reference.mean, float(self._mean[-1])
        by_slide = has_ids and reference.covariance_slides >= MIN_SLIDES
        self.basis: Basis = "slides" if by_slide else "patches"
        # The floors rise where the reference has seen little of how slides differ.
        self._few_slides = 1 + FEW_SLIDES_ALLOWANCE / (reference.slides or UNKNOWN_SLIDES)
        # A detector that has seen no anomaly may be blind to tumour, so denser tissue counts too.
        red = LOG_DENSITY.start
        denser = min(self._gap[red] / math.sqrt(reference.total[red, red] + _RIDGE), 1)
        lesions = max(self.flagged - rate, DENSER_SHARE * denser * anomalies.is_guess, 0)
        self.lesions = float(lesions) if allows_lesions else 0
        self._directions: dict[str, tuple[Columns, Floats]] = {}  # In which each signal has moved.
        self.signals = {"acquisition": self._acquisition(), "features": self._features()}

    def anomaly_rate(self, site: SiteCalibration) -> Signal:
        """Test the flagged share against a beta distribution, by the calibration's own flags."""
        flags, slides = (site.scores > site.threshold(self._rate)).astype(float), site.slides
        variance, floor, level = self._per_patch + 1 / len(flags), RATE_FLOOR, LEVEL
        if self.basis == "slides":
            alike = _intraclass_correlation(flags, slides)
            per_slide = self._per_slide + 1 / len(np.unique(slides))
            variance, floor, level = alike * per_slide + (1 - alike) * variance, 0, RATE_LEVEL
        size, rate = max(1 / variance - 1, 0.1), self._rate
        threshold = floor + scipy.special.betaincinv(rate * size, (1 - rate) * size, 1 - level)
        return Signal(self.flagged, float(threshold))

    def changes(self, flagged: float) -> list[Change]:
        """Say what has moved in stain, scanner or focus, if this share of the tissue is flagged."""
        part = self._statistics
        now, before = self._mean[part], self.reference.mean[part]
        return describe(now, before, self._acquisition_noise(), self._anomalies.gap[part], flagged)

    def shares_of_shift(self, cause: str) -> Floats:
        """Say how far each slide has moved the way that the window has, which has moved by 1."""
        part, direction = self._directions[cause]
        gaps = np.stack([slide.mean[part] for slide in self._slides]) - self.reference.mean[part]
        return np.asarray((along := gaps @ direction) / along.mean())

    def _acquisition(self) -> Signal:
        """The Mahalanobis distance of the stain and focus statistics."""
        part, reference = self._statistics, self.reference
        precision, slides = np.linalg.inv(self._acquisition_noise()), reference.covariance_slides
        gap, share = without_anomalies(self._gap[part], self._anomalies.gap[part], precision)
        self._directions["acquisition"] = part, precision @ gap
        # This metric discounts the ways in which sound slides tend to differ.
        prior = np.diag((2 * NEGLIGIBLE) ** 2) + PRIOR_WEIGHT * BETWEEN_SLIDES
        metric = reference.total[part][:, part] + prior[: len(part), : len(part)]
        noise = self._acquisition_noise(share)
        if self.basis == "patches":
            floor = ACQUISITION_FLOOR * self._few_slides + LESION_ALLOWANCE * self.lesions
            chance = scipy.special.chdtri(len(gap), LEVEL) * self._without_ids(share)
            threshold = (floor + math.sqrt(chance)) ** 2
        elif slides < Reference.MIN_SLIDES:  # These are too few to give a metric of their own.
            threshold = _null_quantile(np.linalg.solve(metric, noise), slides)
        else:
            # Hotelling's T has long tails, from slides with an unusual mix of tissue. Those lie in
            # the directions in which patches of a slide differ, so its metric discounts them.
            per_slide = self._per_slide + 1 / reference.slides
            metric = noise + TISSUE_MIX * per_slide * reference.within[part][:, part]
            threshold = _null_quantile(np.linalg.solve(metric, noise), slides, is_hotelling=True)
        return Signal(math.sqrt(gap @ np.linalg.solve(metric, gap)), math.sqrt(threshold))

    def _features(self) -> Signal:
        """The MMD² between the window's embeddings and the reference's."""
        gap, share = without_anomalies(self._gap[FOURIER], self._anomalies.gap[FOURIER], None)
        self._directions["features"] = FOURIER, gap
        noise, reference = self._noise(FOURIER, share), self.reference
        if self.basis == "slides":
            return Signal(float(gap @ gap), _null_quantile(noise, reference.covariance_slides))
        floor = FEATURES_FLOOR * self._few_slides**2 + self.lesions**2
        floor *= np.trace(reference.total[FOURIER, FOURIER])
        return Signal(float(gap @ gap), float(floor + _null_quantile(noise, 10**6)))

    def _acquisition_noise(self, share: float = 0) -> Floats:
        return self._noise(self._statistics, share) + _RIDGE * np.eye(len(self._statistics))

    def _noise(self, part: Columns, share: float) -> Floats:
        """The gap's covariance, from the window, the reference's mean and the anomalies' mean."""
        reference = self.reference
        between, within = reference.between[part][:, part], reference.within[part][:, part]
        if self.basis == "patches":
            return (between + within) * self._without_ids(share)
        guess = share**2 / self._anomalies.patches
        per_slide = self._per_slide + 1 / reference.slides + guess
        per_patch = self._per_patch + 1 / (reference.slides * reference.slide_size) + guess
        lesions = (LESION_ALLOWANCE / 3 * self.lesions) ** 2  # Thresholds lie near 3 such units.
        return (per_slide + lesions) * between + (per_patch + lesions) * within

    def _without_ids(self, share: float) -> float:
        """The gap's variance as a share of one patch's, if patches are taken as independent."""
        estimates = 1 / self.reference.patches + share**2 / self._anomalies.patches
        return self._per_patch + estimates


def _intraclass_correlation(flags: Floats, slides: NDArray[np.int32]) -> float:
    """How alike two patches of a slide are. A few dozen flags say little, hence the floor."""
    _, members, counts = np.unique(slides, return_inverse=True, return_counts=True)
    centred = flags - flags.mean()
    pairs = np.square(np.bincount(members, centred)).sum() - centred @ centred
    return float(np.clip(pairs / max(counts @ (counts - 1) * flags.var(), 1e-12), 0.1, 1))


def _null_quantile(weights: Floats, slides: int, *, is_hotelling: bool = False) -> float:
    """The threshold of a weighted sum of chi-squares, by Satterthwaite's approximation.

    `weights` is the gap's covariance in the statistic's metric, estimated from so many `slides`.
    With `is_hotelling`, the metric was estimated from them too.
    """
    expected = max(np.trace(weights), 1e-12)
    dof = max(expected**2 / max(np.sum(weights * weights.T), 1e-24), 1)
    if not is_hotelling:
        return float(expected * scipy.special.fdtri(dof, dof * (slides - 1), 1 - LEVEL))
    left = slides - len(weights)
    return float(expected * (slides - 1) / left * scipy.special.fdtri(dof, left, 1 - 2 * LEVEL))
