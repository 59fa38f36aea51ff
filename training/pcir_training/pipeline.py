"""A training run from end to end: split, fit, export, calibrate, check and write."""

import logging
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from pcir.bundle import FITTED, GRAPH, WEIGHTS, Bundle, refuse_lost_sites
from pcir.data import Dataset, balanced_order, recorded_mpp
from pcir.errors import InputError
from pcir.evaluation.baseline import check_against_baseline
from pcir.finishing import finish_bundle
from pcir.progress import track
from pcir.provenance import SCORING, library_versions
from pcir.sites.fit import fit_calibration, hash_rows, measure
from pcir_training import splits
from pcir_training.data.loaders import read_pixels
from pcir_training.detectors import DEFAULT_DETECTOR, registered
from pcir_training.detectors.base import Detector
from pcir_training.detectors.dense import DenseDetector
from pcir_training.export.onnx import export_onnx, export_weights
from pcir_training.export.torch_runtime import runtime_on
from pcir_training.nn.encoders import Encoder
from pcir_training.options import Options
from pcir_training.selection import select_weight
from pcir_training.splits import Plan, groups, slide_of
from pcir_training.trainer.checkpoints import RunFolder
from pcir_training.trainer.devices import choose_device, choose_precision
from pcir_training.trainer.distributed import broadcast, count_processes, run_in_processes, silence
from pcir_training.trainer.fit import check_buildable, fit_detector, input_side

log = logging.getLogger(__name__)

MAX_REFERENCE = 4096  # Fitted patches that join the held-out ones in the drift references.
_LIBRARIES = (*SCORING, "torch", "lightning", "timm", "anomalib", "kornia", "onnx")
_INDEXED = {"detector", "name", "tissue", "intended_use", "icc", "false_alarm_rate", "seed"}


def train_bundle(
    data: Dataset, out: Path, options: Options, *, shuffle_sites: bool = False
) -> Bundle:
    """Train on `data`, which has been through `select_for_fitting`, and write the bundle.

    `shuffle_sites` hides the sites from training, as a control. Calibration has the true ones.
    """
    options, encoder = _check_options(options)
    mpp = recorded_mpp(data, options.mpp)
    plan, options = _make_plan(data, options)
    if not options.force:
        refuse_lost_sites(out, plan.counts.sites)
    taught = splits.with_shuffled_sites(plan, options.seed) if shuffle_sites else plan
    run = RunFolder.beside(out, options, taught.digest)
    run.warn_of_other_runs()
    device = choose_device(options.device)
    detector, selected = run_in_processes(partial(_fit, taught, run), options, device)

    log.info("Exporting, and checking ONNX Runtime against torch.")
    side = input_side(plan.native_side, options)
    tissue = torch.stack([read_pixels(row, side) for row in plan.held_out[:16] + plan.fitted[:6]])
    graph = export_onnx(detector, tissue)
    runtime = runtime_on(device, detector, graph, tissue)
    terms, left_out = {}, []
    if isinstance(detector, DenseDetector):
        terms, left_out = detector.named_weights(), [own.numpy() for own in detector.unseen_scores]
        log.info("The score weighs %s.", ", ".join(f"{term} {w}" for term, w in terms.items()))

    # The rows whose AUROC was watched during training stay out of the AUROC that is reported.
    watched, learnt = set(map(id, plan.validation)), plan.fitted + plan.known + plan.diagnosed
    checked, validation, fitted, known, unseen, diagnosed = (
        measure(runtime, track(rows, "Calibrating"), side, patch_size=plan.native_side)
        for rows in (
            [row for row in plan.held_out if id(row) not in watched],
            [row for row in plan.held_out if id(row) in watched],
            plan.fitted[:MAX_REFERENCE],
            plan.known[: splits.MAX_CHECKED],
            [row for row in plan.unseen if id(row) not in watched],
            plan.unseen_diagnosed,
        )
    )
    normals = checked + validation
    calibration = fit_calibration(normals, fitted, known, options.false_alarm_rate, left_out)
    apart = groups(learnt).isdisjoint(groups(plan.held_out + plan.unseen))

    # The bundle keeps no path of this machine.
    recorded = options.model_dump(mode="json") | {"input_size": side, "encoder": asdict(encoder)}
    recorded["weights"] = options.weights and options.weights.name
    if (folder := Path(options.backbone).expanduser()).is_dir():
        recorded["backbone"] = folder.resolve().name
    bundle = finish_bundle(
        out,
        runtime,
        calibration,
        {GRAPH: graph, WEIGHTS: export_weights(detector), FITTED: hash_rows(learnt, side)},
        # With too few patients, held-out patches come from fitted slides, which score too low.
        held_out=splits.apart(plan.held_out, plan.fitted),
        kept=balanced_order(plan.fitted)[: options.keep_patches],
        force=options.force,
        terms=terms,
        learnt_from=_learnt_from(plan),
        patch_size=plan.native_side,
        mpp=mpp,
        options=recorded | selected | ({"shuffled_sites": True} if shuffle_sites else {}),
        data=plan.counts,
        check=check_against_baseline(checked, unseen, diagnosed, calibration, apart=apart),
        versions=library_versions(_LIBRARIES),
        **options.model_dump(include=_INDEXED),
    )
    run.remove_checkpoints()
    return bundle


def train_as_worker(data: Dataset, out: Path, options: Options) -> None:
    """Take part in a run that torchrun started, as any process but rank zero."""
    silence()
    plan, options = _make_plan(data, _check_options(options)[0])
    run = RunFolder.beside(out, options, plan.digest)
    run_in_processes(partial(_fit, plan, run), options, choose_device(options.device))


def _check_options(options: Options) -> tuple[Options, Encoder]:
    """Refuse what cannot work before minutes go on reading, and resolve what this machine sets."""
    kind, device = registered(options.detector).load(), choose_device(options.device)
    if options.known_anomalies and not kind.uses_known_anomalies:
        raise InputError(
            f"{options.detector} cannot use --known-anomalies. Use {DEFAULT_DETECTOR}."
        )
    precision = choose_precision(options.precision, device)
    if options.precision == "auto" and device.type == "cpu" and kind.has_closed_form:
        precision = "fp32"  # Its loop is short, so the same model on every CPU is worth more.
    resolved = {"precision": precision, "processes": count_processes(options, device)}
    if not kind.uses_known_anomalies:
        resolved["known_anomalies"] = 0
    return options.model_copy(update=resolved), check_buildable(options)


def _make_plan(data: Dataset, options: Options) -> tuple[Plan, Options]:
    log.info("%s", data.description)
    kind = registered(options.detector).load()
    plan = splits.make_plan(data, options, use_diagnoses=issubclass(kind, DenseDetector))
    log.info("%s", _learnt_from(plan))
    for site, own in plan.counts.sites.items():
        log.info("%s: %d normal patches to fit, %d held out.", site, own.fitted, own.held_out)
    if len(plan.sites) == 1 and options.pcir_weight and not kind.simulates_sites:
        log.warning("The data has one site, so the PCIR penalty is zero. Add a `site` column.")
        if options.pcir_weight == "auto":
            options = options.model_copy(update={"pcir_weight": 0.0})
    side = input_side(plan.native_side, options)
    log.info("Training %s at %d px, PCIR weight %s.", options.detector, side, options.pcir_weight)
    return plan, options


def _learnt_from(plan: Plan) -> str:
    parts = [f"{len(plan.fitted):,} normal patches"]
    if plan.known:
        parts.append(f"{len(plan.known):,} labelled anomalies")
    if slides := len(set(map(slide_of, plan.diagnosed))):
        parts.append(f"{len(plan.diagnosed):,} tiles of {slides:,} slides diagnosed as anomalous")
    said = f"It learns from {' and '.join(parts)}{' alone' * (len(parts) == 1)}."
    if not groups(plan.fitted).isdisjoint(groups(plan.held_out)):
        said += " Its thresholds are from the same slides, and promise no rate on others."
    return said


def _fit(plan: Plan, run: RunFolder, options: Options) -> tuple[Detector, dict[str, Any]]:
    if broadcast(lambda: run.key) != run.key:
        raise InputError(
            "This process has other options, data or weights than the first. Give every machine "
            "the same command and the same files."
        )
    selected = {}
    if options.pcir_weight == "auto":
        sweep = select_weight(plan, options, run)
        options = options.model_copy(update={"pcir_weight": sweep["weight"]})
        selected = {"pcir_weight": sweep["weight"], "weight_selection": sweep}
    return fit_detector(plan, options, run).cpu(), selected
