"""The registry of detectors. A detector's module, and so anomalib, loads only when it is chosen."""

import sys
import warnings
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from pcir.errors import InputError

if TYPE_CHECKING:
    from pcir_training.detectors.base import Detector


class Registration(NamedTuple):
    """A detector's class, as module:Class, and the defaults of its training options."""

    location: str
    defaults: dict[str, Any]

    def load(self) -> "type[Detector]":
        """Import the detector's class."""
        from pcir_training.detectors.base import Detector

        module, _, name = self.location.partition(":")
        try:
            with warnings.catch_warnings(action="ignore", category=FutureWarning):  # anomalib's.
                detector = getattr(import_module(module, __name__), name)
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(
                f"The detector {self.location} cannot be imported: {error}. Install its package, "
                "and name it as module:Class."
            ) from error
        if not (isinstance(detector, type) and issubclass(detector, Detector)):
            raise InputError(f"{self.location} is not a subclass of pcir_training.Detector.")
        if missing := sorted(detector.__abstractmethods__):
            raise InputError(f"{self.location} must define {' and '.join(missing)}.")
        return detector


def _entry(location: str, *recipe: object, **more: object) -> Registration:
    names = ("optimizer", "learning_rate", "batch_size", "epochs", "min_steps", "pcir_weight")
    # The paper's authors use torchvision's weights.
    defaults = {"backbone": "resnet18.tv_in1k"} | dict(zip(names, recipe, strict=True))
    return Registration(location, defaults | more)


_DENSE = {"max_patches": 10_000}  # More would only lengthen the run.
_PAPER = {"schedule": "cosine", "auroc_checks": 2}
# Detectors that compare the early stages' maps tell tumour apart only in enlarged patches.
_MAPS = _PAPER | {"input_size": 224}

DEFAULT_DETECTOR = "dense-knn"
DETECTORS = {  # The class, optimiser, rate, batch, epochs, least steps and PCIR weight.
    "dense-knn": _entry(".dense_knn:DenseKnn", "adam", 1e-3, 32, 1, 0, 0.1, **_DENSE),
    "fast": _entry(".fast:Fast", "adamw", 1e-2, 16, 1, 1200, 0.01, schedule="cosine", **_DENSE),
    "region-knn": _entry(".region_knn:RegionKnn", "adam", 1e-3, 32, 1, 0, 0.1, backbone="resnet18"),
    "stfpm": _entry(".stfpm:Stfpm", "adamw", 3e-3, 4, 1, 700, 0.25, norm_rate_factor=16, **_MAPS),
    "reverse-distillation": _entry(
        ".reverse_distillation:ReverseDistillation", "adam", 5e-3, 8, 1, 400, 1, **_MAPS
    ),
    "cfa": _entry(".cfa:Cfa", "adamw", 1e-4, 16, 1, 100, 100, **_MAPS),
    "csi": _entry(".csi:Csi", "adam", 1e-3, 16, 2, 150, 1, input_size=48, **_PAPER),
    # Fine-tuning wears away the pretrained features that these two score by.
    "mean-shift": _entry(".mean_shift:MeanShift", "adam", 1e-5, 32, 1, 40, 10, **_PAPER),
    "red-panda": _entry(".red_panda:RedPanda", "adam", 1e-5, 32, 1, 40, 1, input_size=64, **_PAPER),
}


def registered(name: str) -> Registration:
    """Look up a detector by what `--detector` takes: a name, or the user's own module:Class."""
    if name in DETECTORS:
        return DETECTORS[name]
    if ":" in name:
        if (here := str(Path.cwd())) not in sys.path:  # As `python -m` would find the module.
            sys.path.append(here)
        return _entry(name, "adam", 1e-3, 32, 1, 0, 1, **Registration(name, {}).load().defaults)
    raise InputError(
        f'There is no detector "{name}". Choose from: {", ".join(DETECTORS)}, or module:Class.'
    )
