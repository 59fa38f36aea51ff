"""From an FP32 bundle to a quantised one: a new model, with its own hash and calibration."""

import logging
import shlex
from dataclasses import replace
from pathlib import Path

from pcir.bundle import GRAPH, Bundle, check_destination, write_bundle
from pcir.data import Dataset
from pcir.errors import InputError, require
from pcir.evaluation.metrics import auroc
from pcir.precision.parity import Paired, draw_tissue, enforce_parity, flagged, pixels_of, run_both
from pcir.precision.recalibrate import refit
from pcir.runtimes.onnx import CpuRuntime, import_onnxruntime
from pcir.runtimes.tensorrt import ENGINE
from pcir.sites.fit import MIN_ANOMALIES

log = logging.getLogger(__name__)

RANGE_PATCHES = 128
NOTABLE_AUROC_LOSS = 0.01


def export_int8(bundle: Bundle, data: Dataset, out: Path) -> Bundle:
    """Quantise the bundle's graph, move its calibration, and write it if it passes the gate."""
    require("onnx", extra="int8", purpose="Quantising")
    from pcir.precision.quantize import quantise

    metadata, rate = bundle.metadata, bundle.metadata.false_alarm_rate
    if metadata.precision != "fp32":
        raise InputError(f"{bundle.path} is quantised already. Export from the FP32 bundle.")
    if check_destination(out) == bundle.path.resolve():
        raise InputError(f"{out} is the FP32 bundle, which would be lost. Choose another --out.")
    original = CpuRuntime(bundle.read(GRAPH))
    rows = draw_tissue(data, bundle)
    log.info("Quantising, and comparing with FP32 on %d patches.", len(rows))
    graph = quantise(bundle.read(GRAPH), pixels_of(rows[:RANGE_PATCHES], metadata.input_size))
    paired = run_both(original, CpuRuntime(graph), rows)
    calibration = refit(bundle.calibration, paired)

    # A site that lost its calibration would differ by its threshold, and not by the graph.
    kept = {site: bundle.calibration.sites[site] for site in calibration.sites}
    compared = paired.unfitted(bundle.calibration)
    before = flagged(compared.before, replace(bundle.calibration, sites=kept), rate)
    agreed = before == flagged(compared.after, calibration, rate)
    parity = enforce_parity(compared, agreed, "int8", "patches of DATA")
    _compare_auroc(compared)

    versions = metadata.versions | {"onnxruntime-int8": import_onnxruntime().__version__}
    changes = {"precision": "int8", "parity": parity, "engine": None, "versions": versions}
    contents = {name: file for name, file in bundle.contents().items() if name != ENGINE}
    written = write_bundle(
        out, metadata.model_copy(update=changes), calibration, contents | {GRAPH: graph}
    )
    _report_sites(bundle, written)
    return written


def _compare_auroc(paired: Paired) -> None:
    if min(paired.anomalous.sum(), (~paired.anomalous).sum()) < MIN_ANOMALIES:
        return
    before, after = (auroc(m.scores, paired.anomalous) for m in (paired.before, paired.after))
    log.log(
        logging.WARNING if before - after > NOTABLE_AUROC_LOSS else logging.INFO,
        "AUROC on them, which flatters both if DATA was trained on: %.3f in FP32, %.3f in INT8.",
        *(before, after),
    )


def _report_sites(original: Bundle, written: Bundle) -> None:
    rate, path = original.metadata.false_alarm_rate, shlex.quote(str(written.path))
    for site, before in original.calibration.sites.items():
        if moved := written.calibration.sites.get(site):
            thresholds = moved.threshold(rate), before.threshold(rate)
            log.info("%s: threshold %.5g in place of %.5g.", site, *thresholds)
        else:
            log.warning(
                "%s needs calibrating again: DATA has too few of its normal patches. Until then it "
                "has the pooled threshold. Run: pcir calibrate %s DATA --site %s --out %s",
                *(site, path, shlex.quote(site), path),
            )
