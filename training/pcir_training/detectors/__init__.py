"""The registry of detectors. A detector's module, and so anomalib, loads only when it is chosen."""

import warnings
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

from pcir.errors import InputError

if TYPE_CHECKING:
    from pcir_training.detectors.base import Detector


class Registration(NamedTuple):
    """Where a detector's class is, and the defaults of its training options."""

    module: str
    name: str
    defaults: dict[str, Any]

    def load(self) -> "type[Detector]":
        """Import the detector's class."""
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # anomalib's own.
            module = import_module(f"{__name__}.{self.module}")
        detector: type[Detector] = getattr(module, self.name)
        return detector


def _recipe(
    optimizer: str, learning_rate: float, *, batch: int, weight: float, epochs: int = 1, **more: Any
) -> dict[str, Any]:
    return {
        "optimizer": optimizer,
        "learning_rate": learning_rate,
        "batch_size": batch,
        "epochs": epochs,
        "pcir_weight": weight,
        **more,
    }


# The paper's authors use torchvision's weights.
_PAPER: dict[str, Any] = {"backbone": "resnet18.tv_in1k", "schedule": "cosine", "auroc_checks": 2}
_STUDENT = _PAPER | {"input_size": 128}  # These students learn only from enlarged patches.

DEFAULT_DETECTOR = "dense-knn"
DETECTORS = {
    "dense-knn": Registration("dense_knn", "DenseKnn", _recipe("adam", 1e-3, batch=32, weight=0.1)),
    "fast": Registration(
        "fast",
        "Fast",
        _recipe("adamw", 1e-2, batch=16, weight=0.01, min_steps=2000, schedule="cosine"),
    ),
    "region-knn": Registration(
        "region_knn", "RegionKnn", _recipe("adam", 1e-3, batch=32, weight=0.1)
    ),
    "stfpm": Registration(
        "stfpm",
        "Stfpm",
        _recipe("adamw", 3e-3, batch=8, weight=1, min_steps=1200, norm_rate_factor=16, **_STUDENT),
    ),
    "reverse-distillation": Registration(
        "reverse_distillation",
        "ReverseDistillation",
        _recipe("adam", 1e-2, batch=16, weight=5, min_steps=500, **_STUDENT),
    ),
    "cfa": Registration(
        "cfa",
        "Cfa",
        _recipe("adamw", 1e-4, batch=16, weight=100, epochs=2, min_steps=100, **_PAPER),
    ),
    "mean-shift": Registration(
        "mean_shift",
        "MeanShift",
        _recipe("adam", 1e-4, batch=32, weight=10, epochs=2, min_steps=100, **_PAPER),
    ),
    "csi": Registration(
        "csi",
        "Csi",
        _recipe("adam", 1e-3, batch=16, weight=1, epochs=5, min_steps=400, input_size=32, **_PAPER),
    ),
    "red-panda": Registration(
        "red_panda",
        "RedPanda",
        _recipe("adam", 1e-4, batch=32, weight=1, epochs=3, min_steps=150, input_size=64, **_PAPER),
    ),
}


def registered(name: str) -> Registration:
    """Look up a detector by the name that `--detector` takes."""
    if name not in DETECTORS:
        raise InputError(f'There is no detector "{name}". Choose from: {", ".join(DETECTORS)}.')
    return DETECTORS[name]
