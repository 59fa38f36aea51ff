"""From a plan to a trained detector."""

import copy
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from pcir.data import Row
from pcir.errors import InputError
from pcir.evaluation.metrics import auroc
from pcir_training.data.loaders import ImageBatches
from pcir_training.detectors import registered
from pcir_training.detectors.base import Detector
from pcir_training.detectors.dense import DenseDetector
from pcir_training.nn.backbones import Backbone
from pcir_training.nn.encoders import Encoder
from pcir_training.options import Options
from pcir_training.splits import MAX_NATIVE_SIDE, Plan
from pcir_training.trainer.checkpoints import RunFolder
from pcir_training.trainer.devices import choose_device
from pcir_training.trainer.guards import TrainingFailed
from pcir_training.trainer.loop import run_loop

MAX_SUMMARISED = 4096  # Patches that closed forms and banks are drawn from.
MAX_COMPARED = 1536  # Normal patches that labelled and diagnosed ones are told from.
MAX_VALIDATION_BANK = 256  # The same, for the AUROC that is logged during training.


def fit_detector(plan: Plan, options: Options, run: RunFolder | None = None) -> Detector:
    """Return the trained detector, in eval mode on the training device. `run` lets it resume."""
    device, side = choose_device(options.device), input_side(plan.native_side, options)
    kind = registered(options.detector).load()
    torch.manual_seed(options.seed)
    detector = kind(Backbone(options.backbone, side, options.weights), len(plan.sites))
    normals = ImageBatches(plan.fitted[:MAX_SUMMARISED], side, device, "Summarising normal patches")
    with torch.no_grad():
        detector.to(device).eval().begin(normals)
        if isinstance(detector, DenseDetector) and (others := plan.known + plan.diagnosed):
            rows = plan.fitted[:MAX_COMPARED] + others
            detector.learn(ImageBatches(rows, side, device, "Learning from labels and diagnoses"))
    if options.pcir_weight or not kind.has_closed_form:
        validate = partial(_validate, detector, plan, side, device) if plan.validation else None
        run_loop(detector, plan.fitted, side, options, device, run, validate)
    torch.manual_seed(options.seed)
    with torch.no_grad():
        anomalies = ImageBatches(plan.known, side, device, "Summarising known anomalies")
        detector.eval().finish(normals, anomalies)
    return detector


def check_buildable(options: Options) -> Encoder:
    """Refuse options that the detector cannot use, and return how its backbone is built."""
    choose_device(options.device)
    backbone = Backbone(options.backbone, input_side(64, options), options.weights)
    registered(options.detector).load()(backbone, 1)
    return backbone.encoder


def input_side(native_side: int, options: Options) -> int:
    """Return --input-size, or else the size nearest to the patches' own that the detector takes."""
    multiple = registered(options.detector).load().side_multiple
    if options.input_size is None:
        side = min(max(native_side, 32), MAX_NATIVE_SIDE)
        return -(-side // multiple) * multiple
    if options.input_size % multiple:
        raise InputError(
            f"--input-size is {options.input_size}, and {options.detector} needs a multiple of "
            f"{multiple}."
        )
    return options.input_size


@torch.no_grad()
def measure_auroc(
    detector: Detector,
    normals: Sequence[Row],
    anomalies: Sequence[Row],
    side: int,
    device: torch.device,
) -> float:
    """Score both kinds of row with a finished detector, and return its AUROC."""
    images = ImageBatches([*normals, *anomalies], side, device, "Scoring")
    scores = torch.cat([detector(batch).score for batch in images]).cpu()
    if not scores.isfinite().all():
        raise TrainingFailed("The detector gave a score that is not finite.")
    return auroc(scores.numpy(), np.arange(len(scores)) >= len(normals))


@torch.no_grad()
def _validate(detector: Detector, plan: Plan, side: int, device: torch.device) -> float:
    finished = copy.deepcopy(detector).eval()
    finished.finish(
        ImageBatches(plan.fitted[:MAX_VALIDATION_BANK], side, device, "Summarising normal patches"),
        ImageBatches(plan.known, side, device, "Summarising known anomalies"),
    )
    normals = [row for row in plan.validation if not row.label]
    anomalies = [row for row in plan.validation if row.label]
    return measure_auroc(finished, normals, anomalies, side, device)
