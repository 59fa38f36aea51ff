"""Making a model. The functions here are public, and the submodules are internal."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pcir.api import open_for
from pcir.bundle import check_destination, open_bundle
from pcir.data import select_split
from pcir.errors import require
from pcir.slides import open_patches
from pcir.slides.sources import Slides
from pcir.storage import writer_lock

if TYPE_CHECKING:
    from pcir_training.experiments.results import RunResult

__all__ = ["experiment", "export_tensorrt", "train"]


def train(data: Slides, out: str | os.PathLike[str], **options: Any) -> Path:
    """Train a detector on DATA's normal patches, write its bundle to `out`, and return that path.

    DATA is patches, as a table, a folder or a DataFrame, or else whole-slide images.
    `options` are those of `pcir train`, with underscores: `max_patches=2000`.
    """
    _require_training()

    from pcir_training.options import resolve_options

    # Mistakes are reported before torch spends seconds on loading.
    resolved = resolve_options(options)
    check_destination(out)
    patches = open_patches(
        data,
        mpp=resolved.mpp,
        tile_size=resolved.tile_size,
        icc=resolved.icc,
        layout=resolved.layout,
        normal=resolved.normal,
    )
    dataset = select_split(patches, resolved.split, default="train")

    from pcir_training.pipeline import train_as_worker, train_bundle
    from pcir_training.trainer.distributed import launched_world

    if launched_world().is_rank_zero:
        train_bundle(dataset, Path(out), resolved)
        logging.getLogger(__name__).info("Wrote %s", out)
    else:
        train_as_worker(dataset, Path(out), resolved)
    return Path(out)


def experiment(
    name: str,
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    validation: str | os.PathLike[str] | None = None,
    layout: str | None = None,
    budget: str = "small",
    detectors: Sequence[str] | None = None,
    pcir_weights: Sequence[float] | None = None,
    seeds: Sequence[int] = (0, 1, 2),
    control: bool = False,
    retry_failed: bool = False,
    max_tested: int | None = None,
    pretraining_steps: int | None = None,
    **options: Any,
) -> "list[RunResult]":
    """Compare detectors with and without PCIR, write a table and plots to `out`, and list the runs.

    The arguments are those of `pcir experiment`. `options` are those of `train`, for every run.
    A run that diverges has a `failure`, and the others go on.
    """
    _require_training()
    require("matplotlib", extra="train", purpose="Plotting an experiment")

    from pcir_training.experiments.folds import Source
    from pcir_training.experiments.trials import Request, plan_trials

    request = Request(
        name=name,
        source=Source(os.fspath(data), os.fspath(validation) if validation else None, layout),
        budget=budget,
        detectors=detectors,
        pcir_weights=pcir_weights,
        seeds=seeds,
        control=control,
        max_tested=max_tested,
        pretraining_steps=pretraining_steps,
        training={option: value for option, value in options.items() if value is not None},
    )
    trials = plan_trials(request)  # Mistakes are reported before torch spends seconds on loading.

    from pcir_training.experiments.report import write_report
    from pcir_training.experiments.runner import run_trials

    runs = run_trials(trials, Path(out), retry_failed=retry_failed)
    write_report(request, runs, Path(out))
    return runs


def export_tensorrt(
    bundle: str | os.PathLike[str],
    data: Slides | None,
    out: str | os.PathLike[str],
    *,
    layout: str | None = None,
    split: str | None = None,
    normal: str | list[str] | None = None,
    model_mpp: float | None = None,
) -> Path:
    """Write `bundle` to `out` with a TensorRT engine for this machine's GPU, and return that path.

    The engine must agree with the FP32 graph on DATA or, if that is None, on synthetic patches.
    """
    # `out` is often the bundle itself, and a calibration made during the build would be undone.
    with writer_lock(check_destination(out)):
        opened, dataset = open_bundle(bundle), None
        if data is not None:
            dataset = open_for(opened, data, layout, normal, split, "train", model_mpp)
        for module in ("torch_tensorrt", "timm"):
            require(module, extra="tensorrt", purpose="Building a TensorRT engine")

        from pcir_training.export import tensorrt

        return tensorrt.export_tensorrt(opened, dataset, Path(out)).path


def _require_training() -> None:
    for module in ("torch", "lightning"):
        require(module, extra="train", purpose="Training")
    require("onnxruntime", extra="cpu", purpose="Checking the exported model")
