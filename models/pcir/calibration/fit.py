"""Runs rows through a graph, and makes a calibration of what comes out."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, replace
from itertools import islice
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pcir.calibration.conformal import Calibration, SiteCalibration, patches_needed
from pcir.data import Row
from pcir.drift.reference import AnomalyShift, Floats, FourierFeatures, Reference
from pcir.errors import InputError, PcirError
from pcir.imaging.patches import Patch, read_patch
from pcir.imaging.tissue import dark_share, is_background, stain_and_focus
from pcir.runtimes import Runtime

log = logging.getLogger(__name__)

FEW_SLIDES = 20
MIN_ANOMALIES = 10  # Fewer say too little about what anomalies are like.


@dataclass(frozen=True)
class Measurements:
    """A column for each thing known of some tissue patches."""

    sites: NDArray[np.str_]
    slides: NDArray[np.str_]  # Empty where unknown.
    scores: NDArray[np.float32]
    embeddings: NDArray[np.float32]
    looks: NDArray[np.float32]
    dark_shares: NDArray[np.float32]

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, chosen: Any) -> Self:
        return type(self)(*(getattr(self, field.name)[chosen] for field in fields(self)))

    def __add__(self, other: Self) -> Self:
        if not (self and other):  # An empty one has no width to match.
            return self or other
        pairs = ((getattr(self, f.name), getattr(other, f.name)) for f in fields(self))
        return type(self)(*map(np.concatenate, pairs))

    def slide_numbers(self) -> NDArray[np.int32]:
        """Slide ids may identify patients and repeat across sites: number them, -1 if unknown."""
        pairs = np.stack([self.sites, self.slides], axis=1)
        numbers = np.unique(pairs, axis=0, return_inverse=True)[1]
        return np.where(self.slides == "", -1, numbers.ravel()).astype(np.int32)


def read_tissue(rows: Iterable[Row], side: int) -> Iterator[tuple[Row, Patch]]:
    """Unreadable images are reported and skipped, and bare glass is left out."""
    for row in rows:
        patch = read_patch(row.image, side)
        if not isinstance(patch, Patch):
            log.warning("Skipped %s: %s", row.path, patch)
        elif not is_background(patch.pixels):
            yield row, patch


def measure(runtime: Runtime, rows: Iterable[Row], side: int) -> Measurements:
    """Of the rows that `read_tissue` keeps."""
    records = []
    tissue = read_tissue(rows, side)
    while batch := list(islice(tissue, runtime.max_batch)):
        pixels = np.stack([patch.pixels for _, patch in batch])
        scores, embeddings, _ = runtime.run(pixels)
        if not np.isfinite(scores).all():
            raise PcirError(f"The model gave a score that is not finite near {batch[0][0].path}.")
        measured = zip(
            batch, scores, embeddings, stain_and_focus(pixels), dark_share(pixels), strict=True
        )
        records += [(row.site, row.slide or "", *values) for (row, _), *values in measured]
    columns = zip(*records, strict=True) if records else [()] * len(fields(Measurements))
    return Measurements(*map(np.array, columns))


def fit_calibration(
    held_out: Measurements, fitted: Measurements, anomalies: Measurements, false_alarm_rate: float
) -> Calibration:
    """Thresholds from the held-out normals alone; drift references from every slide."""
    require_patches(len(held_out), false_alarm_rate, "The training data")
    normals = held_out + fitted
    lens = FourierFeatures.fit(normals.embeddings)
    views = lens.view(normals.looks, normals.embeddings)
    means = {s: views[normals.sites == s].mean(axis=0) for s in np.unique(normals.sites).tolist()}

    def from_own_site(patches: Measurements) -> Floats:
        centres = [means.get(site, views.mean(axis=0)) for site in patches.sites.tolist()]
        return np.asarray(lens.view(patches.looks, patches.embeddings) - centres)

    # The spread that sites borrow is that between the slides of one site, not between sites.
    aligned = from_own_site(normals) + views.mean(axis=0)
    lender = Reference.fit(aligned, normals.slide_numbers(), sites=len(means))
    training = {
        site: _reference(lens, normals[normals.sites == site]).borrowing(lender) for site in means
    }
    if len(anomalies) < MIN_ANOMALIES:  # The oddest tenth of the normals is the best guess.
        anomalies = held_out[held_out.scores >= np.quantile(held_out.scores, 0.9)]
    shift = AnomalyShift(from_own_site(anomalies).mean(axis=0), len(anomalies))
    sites = {
        site: _profile(own, reference)
        for site, reference in training.items()
        if len(own := held_out[held_out.sites == site]) >= patches_needed(false_alarm_rate)
    }
    return Calibration(lens, shift, _profile(held_out, lender), training, sites)


def with_site(calibration: Calibration, site: str, normals: Measurements) -> Calibration:
    """The calibration with this site's profile added or replaced, and all else as it was."""
    reference = _reference(calibration.lens, normals).borrowing(calibration.pooled.reference)
    return replace(calibration, sites={**calibration.sites, site: _profile(normals, reference)})


def require_patches(found: int, false_alarm_rate: float, source: str) -> None:
    if found < (needed := patches_needed(false_alarm_rate)):
        raise InputError(
            f"{source} leaves {found} normal tissue patches for calibration, and a false-alarm "
            f"rate of {false_alarm_rate:g} needs at least {needed}. Add patches, or train with a "
            "higher --false-alarm-rate."
        )


def warn_of_thin_calibration(site: str, profile: SiteCalibration) -> None:
    if 0 < profile.slide_count < FEW_SLIDES:
        log.warning(
            "%s: the threshold rests on only %d slides. On others, the false-alarm rate may be far "
            "from the promised one.",
            *(site, profile.slide_count),
        )
    if profile.slide_count and (unnamed := int((profile.slides < 0).sum())):
        log.warning("%s: %d calibration patches have no slide id.", site, unnamed)


def _reference(lens: FourierFeatures, normals: Measurements) -> Reference:
    return Reference.fit(lens.view(normals.looks, normals.embeddings), normals.slide_numbers())


def _profile(normals: Measurements, reference: Reference) -> SiteCalibration:
    ordered = normals[np.argsort(normals.scores)]
    return SiteCalibration(ordered.scores, ordered.slide_numbers(), reference)
