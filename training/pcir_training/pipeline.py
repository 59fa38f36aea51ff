"""A training run from end to end: plan, fit, export, calibrate, check, write."""

import logging
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch

from pcir.bundle import GRAPH, WEIGHTS, Bundle, write_bundle
from pcir.bundle.metadata import FORMAT_VERSION, Metadata
from pcir.calibration.fit import fit_calibration, measure, warn_of_thin_calibration
from pcir.data import Dataset
from pcir.errors import InputError
from pcir.evaluation.baseline import check_against_baseline
from pcir.imaging.decode import COLOUR_POLICY
from pcir.progress import track
from pcir.provenance import SCORING, library_versions
from pcir.runtimes.cpu import CpuRuntime
from pcir_training.data.loaders import read_pixels
from pcir_training.data.splits import Plan, groups, make_plan, with_shuffled_sites
from pcir_training.detectors import registered
from pcir_training.detectors.base import Detector
from pcir_training.export.onnx import export_onnx, export_weights
from pcir_training.options import Options
from pcir_training.selection import Selection, select_weight
from pcir_training.trainer.checkpoints import RunFolder
from pcir_training.trainer.distributed import World, count_processes, keep_quiet, run_together
from pcir_training.trainer.fit import choose_device, fit_detector, input_side
from pcir_training.trainer.loop import choose_precision

log = logging.getLogger(__name__)

MAX_REFERENCE = 4096  # Fitted patches that join the held-out ones in the drift references.
_LIBRARIES = (*SCORING, "torch", "lightning", "timm", "anomalib", "onnx")


def train_bundle(
    data: Dataset, out: Path, options: Options, *, shuffle_sites: bool = False
) -> Bundle:
    """`shuffle_sites` hides the sites from training. Calibration still has the true ones."""
    plan, options = _prepare(data, options)
    taught = with_shuffled_sites(plan, options.seed) if shuffle_sites else plan
    run = RunFolder.beside(out, options, taught.digest)
    run.warn_of_other_runs()
    detector, selection = _learn(taught, options, run)
    side = input_side(plan, options)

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
    for site, profile in calibration.sites.items():
        warn_of_thin_calibration(site, profile)
    apart = groups(plan.unseen).isdisjoint(groups(plan.fitted + plan.known))
    check = check_against_baseline(held_out, unseen, used_anomalies=bool(known), apart=apart)
    log.log(logging.INFO if check.verdict == "beats_baseline" else logging.WARNING, check.message)

    recorded = options.model_dump(mode="json") | {"input_size": side}
    recorded["weights"] = options.weights and options.weights.name
    if shuffle_sites:
        recorded["shuffled_sites"] = True
    if selection:
        recorded |= {"pcir_weight": selection.weight, "weight_selection": asdict(selection)}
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
        versions=library_versions(_LIBRARIES),
    )
    contents = {GRAPH: graph, WEIGHTS: export_weights(detector)}
    bundle = write_bundle(out, metadata, calibration, contents)
    run.remove_checkpoints()
    return bundle


def assist(data: Dataset, out: Path, options: Options) -> None:
    """The part of a run that falls to each of torchrun's processes but the first."""
    keep_quiet()
    plan, options = _prepare(data, options)
    _learn(plan, options, RunFolder.beside(out, options, plan.digest))


def _prepare(data: Dataset, options: Options) -> tuple[Plan, Options]:
    """The plan, and the options with what depends on this machine and this data settled."""
    # Reading a large data set takes minutes, so whatever can be refused is refused before it.
    kind, device = registered(options.detector).load(), choose_device(options.device)
    if options.known_anomalies and not kind.uses_known_anomalies:
        raise InputError(f"{options.detector} cannot use --known-anomalies. Use region-knn.")
    settled = {
        "precision": choose_precision(options.precision, device),
        "processes": count_processes(options, device),
    }
    options = options.model_copy(update=settled)

    log.info("%s", data.description)
    plan = make_plan(data, options)
    for site, counts in plan.counts.sites.items():
        log.info("%s: %d patches to fit, %d held out.", site, counts.fitted, counts.held_out)
    if len(plan.sites) == 1 and options.pcir_weight:
        log.warning(
            "The data has one site, so %s. Add a `site` column if it has more.",
            "PCIR acts only between it and stain-simulated copies of it"
            if kind.simulates_sites
            else "the PCIR penalty is zero and this is the unregularised baseline",
        )
        if options.pcir_weight == "auto" and not kind.simulates_sites:
            options = options.model_copy(update={"pcir_weight": 0.0})
    side = input_side(plan, options)
    log.info("Training %s at %d px, PCIR weight %s.", options.detector, side, options.pcir_weight)
    return plan, options


def _learn(plan: Plan, options: Options, run: RunFolder) -> tuple[Detector, Selection | None]:
    return run_together(partial(_select_and_fit, plan, run), options, choose_device(options.device))


def _select_and_fit(
    plan: Plan, run: RunFolder, options: Options, world: World
) -> tuple[Detector, Selection | None]:
    if world.from_leader(lambda: run.key) != run.key:
        raise InputError(
            f"Process {world.rank} has other options, data or weights than the first. Give every "
            "machine the same command and the same files."
        )
    selection = select_weight(plan, options, run, world) if options.pcir_weight == "auto" else None
    if selection:
        options = options.model_copy(update={"pcir_weight": selection.weight})
    return fit_detector(plan, options, run, world), selection
