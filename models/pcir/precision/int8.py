"""From an FP32 bundle to a quantised one: a new model, with its own hash and calibration.

DATA is usually the training data, whose fitted patches score too low to set a threshold. So it
only measures what quantising changes, and that change is applied to the held-out calibration.
"""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pcir.bundle import GRAPH, Bundle, check_destination, refuse_lost_sites, write_bundle
from pcir.calibration.conformal import Calibration, SiteCalibration
from pcir.calibration.reference import Floats, Reference
from pcir.data import Dataset
from pcir.errors import InputError, require
from pcir.evaluation.metrics import Flags, auroc
from pcir.precision import parity
from pcir.precision.parity import Paired
from pcir.runtimes.onnx import CpuRuntime, import_onnxruntime
from pcir.runtimes.tensorrt import ENGINE
from pcir.sites.fit import MIN_ANOMALIES

log = logging.getLogger(__name__)

RANGE_PATCHES = 128
MAX_AUROC_LOSS = 0.01
MIN_HIGH_SCORES = 10


def export_int8(bundle: Bundle, data: Dataset, out: Path, *, force: bool = False) -> Bundle:
    """Quantise the bundle's graph, move its calibration, and write it if it passes the gate."""
    require("onnx", extra="int8", purpose="Quantising")
    from pcir.precision.quantize import quantise

    metadata, rate = bundle.metadata, bundle.metadata.false_alarm_rate
    if metadata.precision != "fp32":
        raise InputError(f"{bundle.path} is quantised already. Export from the FP32 bundle.")
    if check_destination(out) == bundle.path.resolve():
        raise InputError(f"{out} is the FP32 bundle, which would be lost. Choose another --out.")
    if not force:
        refuse_lost_sites(out, bundle.calibration.sites)
    rows, original = parity.draw_tissue(data, bundle), bundle.read(GRAPH)
    log.info("Quantising, and comparing with FP32 on %d patches.", len(rows))
    graph = quantise(original, parity.pixels_of(rows[:RANGE_PATCHES], metadata.input_size))
    paired = parity.run_both(CpuRuntime(original), CpuRuntime(graph), rows)
    calibration = refit(bundle.calibration, paired)

    compared = paired.unfitted(bundle.calibration)
    before = parity.flagged(compared.before, bundle.calibration, rate)
    agreed = before == parity.flagged(compared.after, calibration, rate)
    found = parity.enforce_parity(compared, agreed, "int8", "patches of DATA")
    if np.bincount(labels := compared.anomalous, minlength=2).min() >= MIN_ANOMALIES:
        fp32, int8 = auroc(compared.before.scores, labels), auroc(compared.after.scores, labels)
        log.info("The AUROC on DATA is %.3f in FP32 and %.3f in INT8.", fp32, int8)
        if fp32 - int8 > MAX_AUROC_LOSS and not force:
            raise parity.ParityError(
                f"INT8 loses {fp32 - int8:.3f} of AUROC on DATA, and may lose {MAX_AUROC_LOSS}. "
                "Nothing was written: serve this model in FP32, or add --force."
            )

    versions = metadata.versions | {"onnxruntime-int8": import_onnxruntime().__version__}
    made = bundle.with_metadata(precision="int8", parity=found, engine=None, versions=versions)
    contents = {name: file for name, file in bundle.contents().items() if name != ENGINE}
    return write_bundle(out, made.metadata, calibration, contents | {GRAPH: graph}, force=force)


def refit(calibration: Calibration, paired: Paired) -> Calibration:
    """Move the calibration. A site with too few patches in `paired` moves as all of them do."""
    before, after, is_normal = paired.before, paired.after, ~paired.anomalous
    moves = after.features(calibration.fourier) - before.features(calibration.fourier)

    def covers(chosen: Flags, known: SiteCalibration) -> bool:
        """Thresholds lie in the upper half of the scores, so there the map must be known."""
        return int((before.scores[chosen] >= np.median(known.scores)).sum()) >= MIN_HIGH_SCORES

    def normals_of(sites: list[str], known: SiteCalibration) -> Flags:
        own = is_normal & np.isin(before.sites, sites)
        return own if covers(own, known) else is_normal

    def reference(known: Reference, chosen: Flags) -> Reference:
        """The same slides as before, moved by quantising's bias and widened by its noise."""
        change = Reference.fit(moves[chosen], np.full(chosen.sum(), -1))
        return replace(known, mean=known.mean + change.mean, within=known.within + change.within)

    def moved(known: SiteCalibration, chosen: Flags) -> SiteCalibration:
        scores = carry_over(known.scores, before.scores[chosen], after.scores[chosen])
        ascending = np.maximum.accumulate(scores)  # Rounding may swap near ties.
        return replace(known, scores=ascending, reference=reference(known.reference, chosen))

    if not covers(is_normal, calibration.pooled):
        raise InputError(
            f"Fewer than {MIN_HIGH_SCORES} of DATA's normal patches score above the median of the "
            "calibration patches, which is too few to move the threshold by. Add normal patches "
            "that the model was not fitted on."
        )
    pool = normals_of(list(calibration.training), calibration.pooled)
    own = {site: normals_of([site], known) for site, known in calibration.sites.items()}
    gap = calibration.anomalies.gap
    if paired.anomalous.sum() >= MIN_ANOMALIES:  # Otherwise both kinds are taken to move alike.
        gap = gap + moves[~is_normal].mean(axis=0) - moves[is_normal].mean(axis=0)
    return replace(
        calibration,
        anomalies=replace(calibration.anomalies, gap=gap),
        pooled=moved(calibration.pooled, pool),
        training={s: reference(r, own.get(s, pool)) for s, r in calibration.training.items()},
        sites={site: moved(known, own[site]) for site, known in calibration.sites.items()},
    ).with_cautious_pool()


def carry_over(scores: Floats, before: Floats, after: Floats) -> NDArray[np.float32]:
    """Map `scores` quantile by quantile, from `before` to `after`.

    Beyond the ends of `before`, the shift at the end goes on.
    """
    before, after = np.sort(before), np.sort(after)
    return np.asarray(scores + np.interp(scores, before, after - before), np.float32)
