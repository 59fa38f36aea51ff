"""Making a model. `train` is the public interface; the submodules are internal."""

import logging
import os
from pathlib import Path
from typing import Any

from pcir.errors import require

__all__ = ["train"]


def train(data: str | os.PathLike[str], out: str | os.PathLike[str], **options: Any) -> Path:
    """Train a detector on DATA's normal patches, write its bundle to `out`, and return that path.

    `options` are those of `pcir train`, with underscores: `max_patches=2000`.
    """
    require("torch", extra="train", purpose="Training")
    require("lightning", extra="train", purpose="Training")
    require("onnxruntime", extra="cpu", purpose="Checking the exported model")

    from pcir.bundle import check_destination
    from pcir.data import open_data, select_split
    from pcir_training.options import resolve_options

    # Mistakes are reported before torch spends seconds on loading.
    resolved = resolve_options(options)
    check_destination(out)
    dataset = select_split(open_data(data, layout=resolved.layout), resolved.split, default="train")

    from pcir_training.pipeline import assist, train_bundle
    from pcir_training.trainer.distributed import launched_world

    if launched_world().leads:
        train_bundle(dataset, Path(out), resolved)
        logging.getLogger(__name__).info("Wrote %s", out)
    else:
        assist(dataset, Path(out), resolved)
    return Path(out)
