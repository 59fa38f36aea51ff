"""From an FP32 bundle to a quantised one: a new model, with its own hash and calibration."""

import logging
from pathlib import Path

from pcir.bundle import GRAPH, Bundle, check_destination, refuse_lost_sites, write_bundle
from pcir.data import Dataset
from pcir.errors import InputError, require
from pcir.evaluation.metrics import auroc
from pcir.precision.parity import (
    Paired,
    ParityError,
    draw_tissue,
    enforce_parity,
    flagged,
    pixels_of,
    run_both,
)
from pcir.precision.recalibrate import refit
from pcir.runtimes.onnx import CpuRuntime, import_onnxruntime
from pcir.runtimes.tensorrt import ENGINE
from pcir.sites.fit import MIN_ANOMALIES

log = logging.getLogger(__name__)

RANGE_PATCHES = 128
MAX_AUROC_LOSS = 0.01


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
    original = CpuRuntime(bundle.read(GRAPH))
    rows = draw_tissue(data, bundle)
    log.info("Quantising, and comparing with FP32 on %d patches.", len(rows))
    graph = quantise(bundle.read(GRAPH), pixels_of(rows[:RANGE_PATCHES], metadata.input_size))
    paired = run_both(original, CpuRuntime(graph), rows)
    calibration = refit(bundle.calibration, paired)

    compared = paired.unfitted(bundle.calibration)
    before = flagged(compared.before, bundle.calibration, rate)
    agreed = before == flagged(compared.after, calibration, rate)
    parity = enforce_parity(compared, agreed, "int8", "patches of DATA")
    _gate_auroc(compared, force=force)

    versions = metadata.versions | {"onnxruntime-int8": import_onnxruntime().__version__}
    changes = {"precision": "int8", "parity": parity, "engine": None, "versions": versions}
    contents = {name: file for name, file in bundle.contents().items() if name != ENGINE}
    metadata = metadata.model_copy(update=changes)
    return write_bundle(out, metadata, calibration, contents | {GRAPH: graph}, force=force)


def _gate_auroc(paired: Paired, *, force: bool) -> None:
    if min(paired.anomalous.sum(), (~paired.anomalous).sum()) < MIN_ANOMALIES:
        return
    before, after = (auroc(m.scores, paired.anomalous) for m in (paired.before, paired.after))
    found = f"The AUROC on DATA is {before:.3f} in FP32 and {after:.3f} in INT8."
    if before - after > MAX_AUROC_LOSS and not force:
        raise ParityError(
            f"{found} It may lose {MAX_AUROC_LOSS}. Nothing was written: serve this model in "
            "FP32, or add --force."
        )
    log.info("%s", found)
