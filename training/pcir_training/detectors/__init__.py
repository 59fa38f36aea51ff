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


def _registration(location: str, **defaults: Any) -> Registration:
    usual = {"optimizer": "adam", "learning_rate": 1e-3, "batch_size": 32, "epochs": 1}
    return Registration(location, usual | {"pcir_weight": 1} | defaults)


_TORCHVISION: dict[str, Any] = {"backbone": "resnet18.tv_in1k"}  # As the paper's authors use.
_PAPER = _TORCHVISION | {"schedule": "cosine", "auroc_checks": 2}
_STUDENT = _PAPER | {"input_size": 128}  # These students learn only from enlarged patches.

DEFAULT_DETECTOR = "dense-knn"
DETECTORS = {
    "dense-knn": _registration(".dense_knn:DenseKnn", pcir_weight=0.1, **_TORCHVISION),
    "fast": _registration(
        ".fast:Fast",
        optimizer="adamw",
        learning_rate=1e-2,
        batch_size=16,
        pcir_weight=0.01,
        min_steps=2000,
        schedule="cosine",
        **_TORCHVISION,
    ),
    "region-knn": _registration(".region_knn:RegionKnn", pcir_weight=0.1),
    "stfpm": _registration(
        ".stfpm:Stfpm",
        optimizer="adamw",
        learning_rate=3e-3,
        batch_size=8,
        min_steps=1200,
        norm_rate_factor=16,
        **_STUDENT,
    ),
    "reverse-distillation": _registration(
        ".reverse_distillation:ReverseDistillation",
        learning_rate=1e-2,
        batch_size=16,
        pcir_weight=5,
        min_steps=500,
        **_STUDENT,
    ),
    "cfa": _registration(
        ".cfa:Cfa",
        optimizer="adamw",
        learning_rate=1e-4,
        batch_size=16,
        pcir_weight=100,
        epochs=2,
        min_steps=100,
        **_PAPER,
    ),
    "mean-shift": _registration(
        ".mean_shift:MeanShift",
        learning_rate=1e-4,
        pcir_weight=10,
        epochs=2,
        min_steps=100,
        **_PAPER,
    ),
    "csi": _registration(
        ".csi:Csi", batch_size=16, epochs=5, min_steps=400, input_size=32, **_PAPER
    ),
    "red-panda": _registration(
        ".red_panda:RedPanda", learning_rate=1e-4, epochs=3, min_steps=150, input_size=64, **_PAPER
    ),
}


def registered(name: str) -> Registration:
    """Look up a detector by what `--detector` takes: a name, or the user's own module:Class."""
    if name in DETECTORS:
        return DETECTORS[name]
    if ":" in name:
        if (here := str(Path.cwd())) not in sys.path:  # As `python -m` would find the module.
            sys.path.append(here)
        return _registration(name, **_TORCHVISION | Registration(name, {}).load().defaults)
    raise InputError(
        f'There is no detector "{name}". Choose from: {", ".join(DETECTORS)}, or module:Class.'
    )
