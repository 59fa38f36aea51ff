"""Runs rows through a graph, and makes a calibration of what comes out."""

import hashlib
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pcir.bundle import HASH_SIZE
from pcir.calibration.conformal import Calibration, SiteCalibration, scores_needed
from pcir.calibration.reference import AnomalyShift, Floats, FourierFeatures, Reference
from pcir.data import Row, read_row
from pcir.errors import InputError, PcirError
from pcir.imaging.colour import colour_statistics
from pcir.imaging.patches import Patch, read_patch
from pcir.imaging.tissue import COARSE_GRID, is_background, stain_and_focus
from pcir.parallel import batched
from pcir.runtimes import Runtime

log = logging.getLogger(__name__)

FEW_SLIDES = 20
MIN_SITE_PATCHES = 100  # Fewer give quantiles too noisy to raise the pooled threshold.
MIN_ANOMALIES = 10  # Fewer say too little about what anomalies are like.


class CannotCalibrate(InputError):
    """There is too little tissue that is known to be normal."""


@dataclass(frozen=True)
class Measurements:
    """A column for each thing known of some tissue patches.

    Attributes:
        slides: Names that tell a site's slides apart, or empty where unknown.
        colours: The statistics from which the colour baseline is chosen.
        digests: Hashes of the pixels, by which repeats are found.
        background: How many patches of bare glass were passed over just before this one.
    """

    sites: NDArray[np.str_]
    slides: NDArray[np.str_]
    scores: NDArray[np.float32]
    embeddings: NDArray[np.float32]
    stain_and_focus: NDArray[np.float32]
    colours: NDArray[np.floating]
    digests: NDArray[np.str_]
    background: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, chosen: Any) -> Self:
        return type(self)(*(getattr(self, field.name)[chosen] for field in fields(self)))

    def __add__(self, other: Self) -> Self:
        if not (self and other):  # An empty one has no width to match.
            return self or other
        pairs = ((getattr(self, f.name), getattr(other, f.name)) for f in fields(self))
        return type(self)(*map(np.concatenate, pairs))

    def features(self, fourier: FourierFeatures) -> Floats:
        """Return each patch's drift features."""
        return fourier.drift_features(self.stain_and_focus, self.embeddings)

    def distinct(self) -> Self:
        """Count each patch once, since a repeat would pass for more evidence than there is."""
        return self[np.sort(np.unique(self.digests, return_index=True)[1])]

    def by_slide(self) -> list[Self]:
        """Split the patches whose slide is known."""
        numbers = self.slide_numbers() if self else np.zeros(0, np.int32)
        return [self[numbers == number] for number in np.unique(numbers[numbers >= 0])]

    def slide_numbers(self) -> NDArray[np.int32]:
        """Number the slides, with -1 for unknown. Ids identify patients, so none is stored."""
        pairs = np.stack([self.sites, self.slides], axis=1)
        numbers = np.unique(pairs, axis=0, return_inverse=True)[1]
        return np.where(self.slides == "", -1, numbers.ravel()).astype(np.int32)


def read_tissue(
    rows: Iterable[Row], side: int, *, mpp: float | None = None, patch_size: int | None = None
) -> Iterator[tuple[Row, Patch, int]]:
    """Yield each row of tissue, its patch, and how many of bare glass came since the one before."""
    glass = 0
    for row in rows:
        patch = read_row(row, side, mpp=mpp, patch_size=patch_size)
        if not isinstance(patch, Patch):
            log.warning("Skipped %s: %s", row.path, patch)
        elif is_background(patch.pixels):
            glass += 1
        else:
            yield row, patch, glass
            glass = 0


def measure(
    runtime: Runtime, rows: Iterable[Row], side: int, *, grid: int = COARSE_GRID, **scale: Any
) -> Measurements:
    """Run the rows that `read_tissue` keeps through the graph. `grid` is the bundle's."""
    batches = []
    for batch in batched(read_tissue(rows, side, **scale), runtime.max_batch):
        kept, patches, background = zip(*batch, strict=True)
        pixels = np.stack([patch.pixels for patch in patches])
        scores, embeddings, _ = runtime.run(pixels)
        if not np.isfinite(scores).all():
            raise PcirError(f"The model gave a score that is not finite near {kept[0].path}.")
        sites, slides = [row.site for row in kept], [slide_of(row) for row in kept]
        digests = [pixel_hash(patch).hex() for patch in pixels]
        stain, colours = stain_and_focus(pixels, grid), colour_statistics(pixels)
        batches.append((sites, slides, scores, embeddings, stain, colours, digests, background))
    if not batches:
        return Measurements(*(np.array(()) for _ in fields(Measurements)))
    return Measurements(*map(np.concatenate, zip(*batches, strict=True)))


def fit_calibration(
    held_out: Measurements,
    fitted: Measurements,
    anomalies: Measurements,
    false_alarm_rate: float,
    left_out: Iterable[Floats] = (),
) -> Calibration:
    """Set thresholds from the held-out normals alone, and drift references from every slide.

    `left_out` is each site's normal scores from when cross-validation left that site out.
    """
    given, held_out = len(held_out), held_out.distinct()
    if repeats := given - len(held_out):
        log.warning("%d patches repeat another's pixels, and count once in a threshold.", repeats)
    require_patches(len(held_out), false_alarm_rate, "DATA")
    normals = held_out + fitted
    fourier = FourierFeatures.fit(normals.embeddings)
    features = normals.features(fourier)
    names = np.unique(normals.sites).tolist()
    means = {site: features[normals.sites == site].mean(axis=0) for site in names}
    overall = features.mean(axis=0)

    def from_own_site(patches: Measurements) -> Floats:
        centres = [means.get(site, overall) for site in patches.sites.tolist()]
        return np.asarray(patches.features(fourier) - centres)

    # The pooled prior holds how the slides of one site differ, not how sites do.
    prior = Reference.fit(from_own_site(normals) + overall, normals.slide_numbers(), len(names))
    training = {site: _reference(fourier, normals[normals.sites == site], prior) for site in names}
    if is_guess := len(anomalies) < MIN_ANOMALIES:
        # The oddest tenth of the normals is the best guess.
        anomalies = held_out[held_out.scores >= np.quantile(held_out.scores, 0.9)]
    shift = AnomalyShift(from_own_site(anomalies).mean(axis=0), len(anomalies), is_guess)
    sites = {
        site: _site_calibration(own, reference)
        for site, reference in training.items()
        if len(own := held_out[held_out.sites == site]) >= scores_needed(false_alarm_rate)
    }
    for site, own_calibration in sites.items():
        warn_of_thin_calibration(site, own_calibration)
    # A few held-out slides can miss how much slides vary. Fitted patches score too low if anything,
    # so here they can only add caution.
    each_site = [*(normals.scores[normals.sites == site] for site in names), *left_out]
    calibration = Calibration(fourier, shift, _site_calibration(held_out, prior), training, sites)
    return calibration.with_cautious_pool(own for own in each_site if len(own) >= MIN_SITE_PATCHES)


def with_site(calibration: Calibration, site: str, normals: Measurements) -> Calibration:
    """Return the calibration with this site added or replaced, and the others as they were."""
    reference = _reference(calibration.fourier, normals, calibration.pooled.reference)
    sites = {**calibration.sites, site: _site_calibration(normals, reference)}
    return replace(calibration, sites=sites).with_cautious_pool()


def require_patches(found: int, false_alarm_rate: float, source: str, advice: str = "") -> None:
    """Refuse to calibrate on too few patches for the rate."""
    if found < (needed := scores_needed(false_alarm_rate)):
        raise CannotCalibrate(
            f"{source} leaves {found} normal tissue patches for calibration, and a false-positive "
            f"rate of {false_alarm_rate:g} needs at least {needed}. Add patches, or make the model "
            f"with a higher --false-alarm-rate.{advice}"
        )


def warn_of_thin_calibration(site: str, calibration: SiteCalibration) -> None:
    """Say what a threshold that rests on few slides can promise."""
    if 0 < (slides := calibration.slide_count) < FEW_SLIDES:
        log.warning(
            "%s: the threshold rests on only %d slide%s, so its false-positive rate on other "
            "slides may be up to %.0f points above the stated one.",
            *(site, slides, "s" * (slides > 1), 100 * calibration.excess_rate),
        )


def pixel_hash(pixels: NDArray[np.uint8]) -> bytes:
    """Hash a patch at the model's input size, by which it is known under any name."""
    return hashlib.sha256(pixels.tobytes()).digest()[:HASH_SIZE]


def hash_rows(rows: Iterable[Row], side: int) -> bytes:
    """Return the contents of a bundle's `FITTED` file for these rows, whatever their shape."""
    patches = (read_patch(row.image, side) for row in rows)
    return b"".join(sorted({pixel_hash(p.pixels) for p in patches if isinstance(p, Patch)}))


def slide_of(row: Row) -> str:
    """Name a row's slide within its site. Laboratories call a slide A1 in every patient."""
    return f"{row.patient or ''}\n{row.slide}" if row.slide else ""


def _reference(fourier: FourierFeatures, normals: Measurements, prior: Reference) -> Reference:
    reference = Reference.fit(normals.features(fourier), normals.slide_numbers())
    glass = int(normals.background.sum())
    return replace(reference, background=glass / (glass + len(normals))).with_prior(prior)


def _site_calibration(normals: Measurements, reference: Reference) -> SiteCalibration:
    ordered = normals[np.argsort(normals.scores)]
    return SiteCalibration(ordered.scores, ordered.slide_numbers(), reference)
