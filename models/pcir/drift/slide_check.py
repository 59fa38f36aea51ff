"""The immediate check: one slide against its site's normal tissue. docs/drift.md has the method."""

import math
from functools import cache, cached_property

import numpy as np

from pcir.calibration.reference import FOURIER, AnomalyShift, Floats, Reference, statistics_in
from pcir.drift import changes
from pcir.drift.changes import without_anomalies
from pcir.drift.report import Change, SlideCheck
from pcir.drift.window import RunningSum
from pcir.imaging.stain import MIX
from pcir.imaging.tissue import BLACK_LEVEL, BLUE_CONTRAST, BLUE_COUPLING, LOG_CONTRAST, LOG_DENSITY

MIN_PATCHES = 4

# Where a slide becomes unusable. Fat, stroma or glands can fill a slide, so both limits are in
# terms of how single patches vary, and not of the far smaller error of a slide's mean.
ACQUISITION_LIMIT = 4.1  # Mahalanobis distance.
FEATURES_LIMIT = 1.25  # The same, as a share of a typical patch's.
BLACK_LEVEL_LIMIT = 0.24  # The rise of the darkest pixel, from 0 to 1, in a washed-out scan.
WARNING = 0.85  # Of the limit.
BACKGROUND_LIMIT = 0.8  # Of the share that is tissue at the site's calibration.

# Standard deviations that are added to the reference's, a statistic each. The first are changes
# too small to matter. The second are how sound laboratories differ, for a site not calibrated.
NEGLIGIBLE = np.array([0.01, 0.01, 0.01, 0.02, 0.02, 0.01, 0.02, 0.03, 0.02, 0.03, 0.01])
_BETWEEN_SITES = np.array([0.3, 0.3, 0.4, 0.25, 0.25, 0.04, 0.1, 0.25, 0.35, 0.5, 0.04])
# A few patches may be one odd field of view. A slide of n is allowed this / n of the second too.
FIELD_OF_VIEW = 2.5
_MANY = 128

# A site that sends its glass sends long runs of it, as at the edge of every slide.
_SENDS_GLASS = 0.2
_LONG_RUN = 1024


class SlideTest:
    """Measures slides against one reference.

    With `other_site`, it allows for how sound laboratories differ. Its `strict` twin never does.
    """

    def __init__(
        self, reference: Reference, anomalies: AnomalyShift, *, other_site: bool = False
    ) -> None:
        self._reference, self._lesion_features = reference, 2 * anomalies.gap[FOURIER]
        self._columns = columns = statistics_in(len(reference.mean))
        self._normal, self._lesion = reference.mean[columns], anomalies.gap[columns]
        self._has_all = len(columns) == len(NEGLIGIBLE)  # A format-1 bundle lacks some statistics.
        extra = np.square(NEGLIGIBLE) + other_site * np.square(_BETWEEN_SITES)
        self._covariance = reference.total[columns][:, columns] + np.diag(extra[: len(columns)])
        self._precision = cache(self._invert)
        self._leniency = 1.5 if other_site else 1
        self.strict: SlideTest = SlideTest(reference, anomalies) if other_site else self
        # A reference of few slides has not seen how much slides can differ.
        self._allowance = math.sqrt(1 + 4 / reference.slides) if reference.slides else 1.0

    def distance(self, slide: RunningSum) -> float:
        """Say how far out a slide is at worst, where more than 1 is over the limit."""
        return max(self._distances(slide).values())

    def check(self, slide: RunningSum, *, is_unusable: bool) -> SlideCheck:
        """Say what is wrong with a slide, if anything."""
        distances, level = self._distances(slide), 1 if is_unusable else WARNING
        causes = [name for name, distance in distances.items() if distance > level]
        found: list[Change] = []
        if "background" in causes:
            share = slide.background_share
            found.append(Change("background", round(share, 3), f"{share:.0%} bare glass"))
        if "acquisition" in causes:
            now, noise = slide.mean[self._columns], self._covariance / 2
            if fault := self.strict.colour_fault(now, slide.count):
                found.append(fault)
            else:
                found += changes.describe(now, self._normal, noise, self._lesion, slide.mean[-1])
        is_explained = any(change.name in ("sharpness", "colour") for change in found)
        if "features" in causes and not is_explained:  # A damaged image moves the features too.
            found.append(changes.OTHER_TISSUE)
        return SlideCheck(
            quality="unusable" if is_unusable else "warning" if causes else "ok",
            causes=causes,
            changes=found,
            distance=max(distances.values()),
            message=f"{changes.in_words(found).capitalize()}." if found else None,
        )

    def differ(self, first: RunningSum, second: RunningSum) -> bool:
        """Say whether two sets of patches are too unlike to have come from one scan."""
        if min(first.count, second.count) < MIN_PATCHES:
            return (self._background(first) > 1) != (self._background(second) > 1)
        gap = (first.mean - second.mean)[self._columns]
        precision = self._precision(min(first.count, second.count, _MANY), False)
        return bool(gap @ precision @ gap > (WARNING * ACQUISITION_LIMIT) ** 2)

    def colour_fault(self, statistics: Floats, patches: int) -> Change | None:
        """Test directly for greyscale and for BGR, since either can be a small distance."""
        if changes.is_greyscale(statistics) and not changes.is_greyscale(self._normal):
            return changes.GREYSCALE
        if self._has_all and (distance := self._mahalanobis(statistics, patches)) > 3:
            swapped_back = self._mahalanobis(_swap_red_and_blue(statistics), patches)
            if swapped_back < min(0.75 * distance, ACQUISITION_LIMIT * self._allowance):
                # One laboratory's colours can be roughly another's swapped, but not closely.
                return changes.SWAPPED if swapped_back < distance / 2 else changes.OTHER_COLOURS
        return None

    def _distances(self, slide: RunningSum) -> dict[str, float]:
        """Measure a slide in each respect for which it has enough patches."""
        glass = {"background": self._background(slide)}
        if slide.count < MIN_PATCHES:
            return glass
        mean, allowance = slide.mean, self._allowance * math.sqrt(1 + 2 / slide.count)
        now = mean[self._columns]
        acquisition = self._mahalanobis(now, slide.count) / (ACQUISITION_LIMIT * allowance)
        if self._has_all:  # However pale tissue is, it has dark nuclei, unless the scan lost them.
            rise = float(now[BLACK_LEVEL] - self._normal[BLACK_LEVEL])
            error = math.sqrt(self._covariance[BLACK_LEVEL, BLACK_LEVEL] / slide.count)
            acquisition = max(acquisition, rise / (BLACK_LEVEL_LIMIT * self._leniency + error))
        # The allowance for other laboratories would hide swapped channels.
        fault = self.strict.colour_fault(now, slide.count)
        if fault and (self.strict is self or fault != changes.OTHER_COLOURS):
            acquisition = max(acquisition, 1.5)
        gap: Floats = mean[FOURIER] - self._reference.mean[FOURIER]
        gap, _ = without_anomalies(gap, self._lesion_features, self._fourier_precision)
        allowance *= 1 + mean[-1] / 2  # Flagged tissue is expected to have odd features.
        limit = FEATURES_LIMIT * self._leniency * allowance
        features = math.sqrt(gap @ self._fourier_precision @ gap) / limit
        return {"acquisition": acquisition, "features": features, **glass}

    @cached_property
    def _fourier_precision(self) -> Floats:
        """Shrunk the more, the less the reference rests on. A typical patch is at distance 1."""
        reference = self._reference
        covariance = reference.total[FOURIER, FOURIER].astype(np.float64)
        shrinkage = 0.05 + 64 / reference.patches + 8 / (reference.slides or math.inf)
        ridge = shrinkage * covariance.diagonal().mean() + 1e-9
        precision = np.linalg.inv(covariance + ridge * np.eye(len(covariance)))
        return np.asarray(precision / max(np.sum(precision * covariance), 1e-3))

    def _background(self, slide: RunningSum) -> float:
        usual = self._reference.background
        if usual > _SENDS_GLASS and slide.background < _LONG_RUN:
            return 0.0
        # With these 1.5 patches, seven of glass are the fewest that can be over the limit.
        share = slide.background / (slide.background + slide.count + 1.5)
        excess = max(share - usual, 0) / max(1 - usual, 1e-6)
        return excess / BACKGROUND_LIMIT if excess > BACKGROUND_LIMIT else 0.0

    def _invert(self, patches: int, is_denser: bool) -> Floats:
        odd_field = FIELD_OF_VIEW / patches * _BETWEEN_SITES[: len(self._normal)]
        ways = _denser_tissue(self._normal, self._lesion)
        return np.linalg.inv(self._covariance + np.diag(odd_field**2) + is_denser * ways.T @ ways)

    def _mahalanobis(self, statistics: Floats, patches: int) -> float:
        gap: Floats = statistics - self._normal
        precision = self._precision(min(patches, _MANY), bool(gap[LOG_DENSITY.start] > 0))
        gap, _ = without_anomalies(gap, self._lesion, precision)
        return math.sqrt(gap @ precision @ gap)


def _denser_tissue(mean: Floats, anomalies: Floats) -> Floats:
    """Ways in which a lesion of unknown kind may lie from normal tissue, a standard deviation each.

    They are more nuclei, more cytoplasm, more contrast, and further along the known anomalies.
    """
    ways = np.zeros((4, len(mean)))
    stains = MIX[:2] / np.exp(mean[LOG_DENSITY])
    ways[:2, LOG_DENSITY] = [[0.2], [0.1]] * stains / stains.max(axis=1, keepdims=True)
    ways[2, LOG_CONTRAST] = 0.15
    ways[3] = anomalies / 2
    return ways


def _swap_red_and_blue(statistics: Floats) -> Floats:
    swapped = statistics.copy()
    swapped[[0, 2]] = statistics[[2, 0]]
    swapped[LOG_CONTRAST.start] += statistics[BLUE_CONTRAST]
    swapped[[BLUE_CONTRAST, BLUE_COUPLING]] *= -1
    return swapped
