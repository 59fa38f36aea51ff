"""Making a model. `train` and `export_tensorrt` are public; the submodules are internal."""

import logging
import os
from pathlib import Path
from typing import Any

from pcir.api import open_for
from pcir.bundle import check_destination, open_bundle
from pcir.data import select_split
from pcir.errors import require
from pcir.slides import open_patches
from pcir.slides.sources import Slides
from pcir.storage import writer_lock

__all__ = ["export_tensorrt", "train"]


def train(data: Slides, out: str | os.PathLike[str], **options: Any) -> Path:
    """Train a detector on DATA's normal patches, write its bundle to `out`, and return that path.

    DATA is patches, as a table, a folder or a DataFrame, or else whole-slide images.
    `options` are those of `pcir train`, with underscores: `max_patches=2000`.
    """
    require("torch", extra="train", purpose="Training")
    require("lightning", extra="train", purpose="Training")
    require("onnxruntime", extra="cpu", purpose="Checking the exported model")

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


def export_tensorrt(
    bundle: str | os.PathLike[str],
    data: Slides | None,
    out: str | os.PathLike[str],
    *,
    layout: str | None = None,
    split: str | None = None,
    normal: str | list[str] | None = None,
) -> Path:
    """Write `bundle` to `out` with a TensorRT engine for this machine's GPU, and return that path.

    The engine must agree with the FP32 graph on DATA or, if that is None, on synthetic patches.
    """
    # `out` is often the bundle itself, and a calibration made during the build would be undone.
    with writer_lock(check_destination(out)):
        opened = open_bundle(bundle)
        dataset = None if data is None else open_for(opened, data, layout, normal, split, "train")
        for module in ("torch_tensorrt", "timm"):
            require(module, extra="tensorrt", purpose="Building a TensorRT engine")

        from pcir_training.export import tensorrt

        return tensorrt.export_tensorrt(opened, dataset, Path(out)).path
