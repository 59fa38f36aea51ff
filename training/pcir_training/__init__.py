"""Making a model. The functions here are public, and the submodules are internal."""

import logging
import os
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Unpack

from pcir.api import Reading, open_for_model
from pcir.bundle import check_destination, open_bundle
from pcir.data import Data, Declared, select_for_fitting
from pcir.errors import require
from pcir.slides import open_patches
from pcir.slides.sources import Slides
from pcir.storage import writer_lock
from pcir_training.result import TrainedBundle

if TYPE_CHECKING:
    from pcir_training.detectors.base import Detector, Scores, Step
    from pcir_training.experiments import experiment
    from pcir_training.nn.backbones import Backbone

__all__ = [
    "Backbone",
    "Detector",
    "Scores",
    "Step",
    "TrainedBundle",
    "experiment",
    "export_tensorrt",
    "train",
]

StrPath = str | os.PathLike[str]


def __getattr__(name: str) -> Any:
    """Import what needs torch only when it is asked for."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = ".experiments" if name == "experiment" else ".detectors.base"
    return getattr(import_module(module, __name__), name)


def train(
    data: Slides,
    out: StrPath,
    *,
    name: str | None = None,
    tissue: str | None = None,
    intended_use: str | None = None,
    preset: str | None = None,
    known_anomalies: int | None = None,
    max_patches: int | None = None,
    keep_patches: int | None = None,
    false_alarm_rate: float | None = None,
    seed: int | None = None,
    config: StrPath | None = None,
    force: bool = False,
    layout: str | None = None,
    columns: str | Mapping[str, str] | None = None,
    encoding: str | None = None,
    normal: str | list[str] | None = None,
    all_normal: bool = False,
    split: str | None = None,
    slide_folder: StrPath | None = None,
    annotations: StrPath | None = None,
    mpp: float | None = None,
    tile_size: int | None = None,
    icc: Literal["ignore", "srgb"] | None = None,
    detector: str | None = None,
    backbone: StrPath | None = None,
    weights: StrPath | None = None,
    input_size: int | None = None,
    pcir_weight: float | Literal["auto"] | None = None,
    epochs: int | None = None,
    min_steps: int | None = None,
    batch_size: int | None = None,
    optimizer: Literal["sgd", "adam", "adamw"] | None = None,
    learning_rate: float | None = None,
    norm_rate_factor: float | None = None,
    schedule: Literal["constant", "cosine"] | None = None,
    auroc_checks: int | None = None,
    device: str | None = None,
    precision: Literal["auto", "fp32", "bf16", "fp16"] | None = None,
    processes: int | None = None,
    workers: int | None = None,
    checkpoint_minutes: float | None = None,
) -> TrainedBundle:
    """Train a detector on DATA's normal tissue, labels and diagnoses, and write its bundle.

    DATA is whole-slide images or patches, as a table, a folder or a DataFrame. The options are
    those of `pcir train`, and None leaves one to the config file, the preset or the detector. Each
    stage shows a progress bar.

    Returns:
        The path `out`, which also has the run's figures.
    """
    given = {option: value for option, value in locals().items() if option not in ("data", "out")}
    for module in ("torch", "lightning"):
        require(module, extra="train", purpose="Training")
    require("onnxruntime", extra="cpu", purpose="Checking the exported model")

    from pcir_training.options import resolve_options

    # Mistakes are reported before torch spends seconds on loading.
    options = resolve_options(given)
    check_destination(out)
    declared = options.declared()
    rows = open_patches(
        data, declared, mpp=options.mpp, tile_size=options.tile_size, icc=options.icc
    )
    dataset = select_for_fitting(rows, declared)

    from pcir_training.pipeline import train_as_worker, train_bundle
    from pcir_training.trainer.distributed import is_rank_zero

    if is_rank_zero():
        train_bundle(dataset, Path(out), options)
        logging.getLogger(__name__).info("Wrote %s", out)
    else:
        train_as_worker(dataset, Path(out), options)
    return TrainedBundle(out)


def export_tensorrt(
    bundle: StrPath,
    data: Data | None,
    out: StrPath,
    *,
    model_mpp: float | None = None,
    force: bool = False,
    **reading: Unpack[Reading],
) -> Path:
    """Write `bundle` to `out` with a TensorRT engine for this machine's GPU, and return that path.

    The engine must agree with the FP32 graph on DATA or, if that is None, on synthetic patches.
    """
    # `out` is often the bundle itself, and a calibration made during the build would be undone.
    with writer_lock(check_destination(out)):
        opened, dataset = open_bundle(bundle), None
        if data is not None:
            dataset = open_for_model(opened, data, Declared(**reading), model_mpp)
        for module in ("torch_tensorrt", "timm"):
            require(module, extra="tensorrt", purpose="Building a TensorRT engine")

        from pcir_training.export import tensorrt

        return tensorrt.export_tensorrt(opened, dataset, Path(out), force=force).path
