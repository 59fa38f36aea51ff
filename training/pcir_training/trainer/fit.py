"""From a plan to a trained detector."""

import torch

from pcir.errors import InputError
from pcir_training.data.loaders import Images
from pcir_training.data.splits import Plan
from pcir_training.detectors import registered
from pcir_training.detectors.base import Detector
from pcir_training.nn.backbones import Backbone
from pcir_training.options import Options
from pcir_training.trainer.checkpoints import RunFolder
from pcir_training.trainer.distributed import ALONE, World
from pcir_training.trainer.loop import run_loop

MAX_NATIVE_SIDE = 224
MAX_SUMMARISED = 4096  # Patches that closed forms and banks are drawn from.


def input_side(plan: Plan, options: Options) -> int:
    """--input-size, or else the nearest size to the patches' own that the detector takes."""
    return _side(plan.native_side, options)


def check_buildable(options: Options) -> None:
    """Refuse a device, input size, backbone or weights file that the detector cannot use."""
    choose_device(options.device)
    backbone = Backbone(options.backbone, _side(MAX_NATIVE_SIDE, options), options.weights)
    registered(options.detector).load()(backbone, 1)


def _side(native_side: int, options: Options) -> int:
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


def fit_detector(
    plan: Plan, options: Options, run: RunFolder | None = None, world: World = ALONE
) -> Detector:
    """The trained detector, in eval mode and on the training device. `run` makes it resumable."""
    device, side = choose_device(options.device), input_side(plan, options)
    kind = registered(options.detector).load()
    torch.manual_seed(options.seed)
    detector = kind(Backbone(options.backbone, side, options.weights), len(plan.sites))
    normals = Images(plan.fitted[:MAX_SUMMARISED], side, device, "Summarising normal patches")
    with torch.no_grad():
        detector.to(device).eval().begin(normals)
    if options.pcir_weight or not kind.has_closed_form:
        run_loop(detector, plan.fitted, side, options, device, run, world)
    torch.manual_seed(options.seed)
    with torch.no_grad():
        anomalies = Images(plan.known, side, device, "Summarising known anomalies")
        detector.to(device).eval().finish(normals, anomalies)
    return detector


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"--device is {name}, but torch finds {torch.cuda.device_count()} CUDA devices. "
            "Use --device cpu."
        )
    return device
