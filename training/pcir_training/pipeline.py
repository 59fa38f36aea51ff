"""A training run from end to end: plan, fit, export, calibrate, check, write."""

import logging
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from pcir.bundle import GRAPH, WEIGHTS, Bundle, write_bundle
from pcir.checking import check_against_baseline
from pcir.data import Dataset
from pcir.images import COLOUR_POLICY
from pcir.measuring import fit_calibration, measure
from pcir.metadata import FORMAT_VERSION, Metadata
from pcir.progress import track
from pcir.runtimes.cpu import CpuRuntime
from pcir_training.batches import read_pixels
from pcir_training.export import export_onnx, export_weights
from pcir_training.fitting import fit_detector, input_side
from pcir_training.options import Options
from pcir_training.plan import make_plan

log = logging.getLogger(__name__)

MAX_REFERENCE = 4096  # Fitted patches that join the held-out ones in the drift references.
_LIBRARIES = ("pcir", "torch", "lightning", "timm", "anomalib", "onnx", "onnxruntime", "pillow")


def train_bundle(data: Dataset, out: Path, options: Options) -> Bundle:
    log.info("%s", data.description)
    plan = make_plan(data, options)
    for site, counts in plan.counts.sites.items():
        log.info("%s: %d patches to fit, %d held out.", site, counts.fitted, counts.held_out)
    side = input_side(plan, options)
    log.info("Training %s at %d px, PCIR weight %s.", options.detector, side, options.pcir_weight)
    detector = fit_detector(plan, options)

    log.info("Exporting, and checking ONNX Runtime against torch.")
    tissue = torch.stack([read_pixels(row, side) for row in plan.held_out[:16] + plan.fitted[:6]])
    graph = export_onnx(detector, tissue)

    # From here on only the exported graph is used, so that what is measured is what is served.
    runtime = CpuRuntime(graph)
    held_out, fitted, known, unseen = (
        measure(runtime, track(rows, "Calibrating"), side)
        for rows in (plan.held_out, plan.fitted[:MAX_REFERENCE], plan.known, plan.unseen)
    )
    calibration = fit_calibration(held_out, fitted, known, options.false_alarm_rate)
    check = check_against_baseline(held_out, unseen, used_anomalies=bool(known))
    log.log(logging.INFO if check.verdict == "beats_baseline" else logging.WARNING, check.message)

    recorded = options.model_dump(mode="json") | {"input_size": side}
    recorded["weights"] = options.weights and options.weights.name
    metadata = Metadata(
        format_version=FORMAT_VERSION,
        detector=options.detector,
        input_size=side,
        mpp=options.mpp and options.mpp * plan.native_side / side,  # Of the model's own input.
        false_alarm_rate=options.false_alarm_rate,
        has_heatmap=runtime.run(tissue[:1].numpy()).heatmap is not None,
        colour_policy=COLOUR_POLICY,
        seed=options.seed,
        options=recorded,
        data=plan.counts,
        check=check,
        versions=_versions(),
    )
    contents = {GRAPH: graph, WEIGHTS: export_weights(detector)}
    return write_bundle(out, metadata, calibration, contents)


def _versions() -> dict[str, str]:
    versions = {}
    for library in (*_LIBRARIES, "onnxruntime-gpu"):
        try:
            versions[library] = version(library)
        except PackageNotFoundError:
            continue
    return versions
