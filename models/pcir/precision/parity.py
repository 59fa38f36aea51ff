"""The gate that every export must pass against the FP32 graph before anything is written."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from pcir.bundle import Bundle
from pcir.bundle.metadata import Parity
from pcir.calibration.conformal import Calibration
from pcir.data import Dataset, Row, balanced_order, grouped
from pcir.errors import InputError, PcirError
from pcir.imaging.patches import Patch, read_patch
from pcir.progress import track
from pcir.runtimes import Outputs, Runtime
from pcir.sites.fit import Measurements, measure, read_tissue

log = logging.getLogger(__name__)

NORMALS_A_SITE = 500
ANOMALIES = 400
MIN_PATCHES = 19  # As many as the default false-positive rate needs.
# The least rank correlation, and share of the same verdicts, that an export must reach.
LIMITS = {"int8": (0.95, 0.95), "fp16": (0.99, 0.98)}


class ParityError(PcirError):
    """An export runs, but does not agree closely enough with the FP32 graph."""


@dataclass(frozen=True)
class Paired:
    """The same tissue patches through the FP32 graph and through the export."""

    before: Measurements
    after: Measurements
    anomalous: NDArray[np.bool_]

    def unfitted(self, calibration: Calibration) -> "Paired":
        """Drop the patches that score below every calibration patch.

        A patch that is in a detector's bank scores next to nothing, and ranks by rounding alone.
        """
        sites = [calibration.pooled, *calibration.sites.values()]
        kept = self.before.scores >= min(site.scores[0] for site in sites)
        return Paired(self.before[kept], self.after[kept], self.anomalous[kept])


def draw_tissue(data: Dataset, bundle: Bundle) -> list[Row]:
    """Sample readable tissue over slides: normals of each of the bundle's sites, and anomalies."""
    rows, model = balanced_order(data), bundle.metadata

    def first(count: int, among: Iterable[Row]) -> list[Row]:
        tissue = read_tissue(among, model.input_size, mpp=model.mpp, patch_size=model.patch_size)
        # Their shapes have been checked against the model now, and need not be again.
        return [replace(row, any_shape=True) for row, _, _ in islice(tissue, count)]

    known = {*bundle.calibration.sites, *bundle.calibration.training}
    # Without labels, any tissue shows what an export changes.
    normals = [row for row in rows if row.label is False] or [r for r in rows if not r.label]
    sites = grouped(normals, lambda row: row.site in known and row.site)  # Other sites are as one.
    chosen = [row for site in sites for row in first(NORMALS_A_SITE, site)]
    if len(chosen) < MIN_PATCHES:
        raise InputError(
            f"DATA has {len(chosen)} readable normal tissue patches, and an export is checked on "
            f"at least {MIN_PATCHES}. Give the training data, or some hundreds of each site."
        )
    chosen += first(ANOMALIES, (row for row in rows if row.label))
    return balanced_order(chosen)


def pixels_of(rows: Sequence[Row], side: int) -> NDArray[np.uint8]:
    """Read rows whose shapes have been checked already, as N×side×side×3 bytes."""
    patches = (read_patch(row.image, side) for row in rows)
    return np.stack([patch.pixels for patch in patches if isinstance(patch, Patch)])


def run_both(reference: Runtime, export: Runtime, rows: Sequence[Row]) -> Paired:
    """Score the rows with both runtimes, refusing an export with any output that is not finite."""
    tissue = pixels_of(rows[: export.max_batch], export.side)
    probes = {"white": np.full_like(tissue[:1], 255), "black": np.zeros_like(tissue[:1])}
    for name, pixels in (probes | {"tissue": tissue}).items():
        for field, output in zip(Outputs._fields, export.run(pixels), strict=True):
            if output is not None and not np.isfinite(output).all():
                raise PcirError(
                    f"The export's {field} is not finite on a {name} patch. Nothing was written."
                )
    before, after = (
        measure(runtime, track(rows, "Comparing"), export.side) for runtime in (reference, export)
    )
    if not len(before) == len(after) == len(rows):
        raise InputError("DATA changed while it was being read. Nothing was written.")
    return Paired(before, after, np.array([bool(row.label) for row in rows]))


def flagged(patches: Measurements, calibration: Calibration, rate: float) -> NDArray[np.bool_]:
    """Return whether each patch is above its site's threshold."""
    thresholds = [calibration.of(site).threshold(rate) for site in patches.sites.tolist()]
    return patches.scores > np.array(thresholds)


def enforce_parity(
    paired: Paired, agreed: NDArray[np.bool_], precision: str, source: str
) -> Parity:
    """Refuse an export, or return its record. `agreed` is whether each verdict was kept."""
    from scipy.stats import spearmanr  # Takes most of a second, which scoring must not pay.

    if len(agreed) < MIN_PATCHES:
        raise InputError(
            f"Only {len(agreed)} of DATA's patches score like the calibration patches, and an "
            f"export is checked on at least {MIN_PATCHES}. Add some that were not trained on."
        )
    scores = paired.before.scores, paired.after.scores
    correlation = float(spearmanr(*scores)[0]) if all(map(np.ptp, scores)) else 0.0
    same, (least_correlation, least_same) = float(agreed.mean()), LIMITS[precision]
    found = (
        f"{precision.upper()} against FP32, on {len(agreed)} {source}: rank correlation "
        f"{correlation:.3f}, {same:.1%} of the same verdicts."
    )
    if correlation < least_correlation or same < least_same:
        raise ParityError(
            f"{found} It needs {least_correlation} and {least_same:.0%}. Nothing "
            "was written: serve this model in FP32."
        )
    log.info("%s", found)
    return Parity(
        source=source, patches=len(agreed), rank_correlation=correlation, same_verdicts=same
    )
