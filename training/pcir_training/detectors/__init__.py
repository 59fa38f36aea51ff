"""The registry of detectors. A detector's module, and so anomalib, loads only when it is chosen."""

import warnings
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

from pcir.errors import InputError

if TYPE_CHECKING:
    from pcir_training.detectors.base import Detector


class Entry(NamedTuple):
    module: str
    name: str
    defaults: dict[str, Any]

    def load(self) -> "type[Detector]":
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # anomalib's own.
            module = import_module(f"{__name__}.{self.module}")
        detector: type[Detector] = getattr(module, self.name)
        return detector


def _recipe(
    optimizer: str, learning_rate: float, *, batch: int, epochs: int, weight: float
) -> dict[str, Any]:
    return {
        "optimizer": optimizer,
        "learning_rate": learning_rate,
        "batch_size": batch,
        "epochs": epochs,
        "pcir_weight": weight,
    }


DEFAULT_DETECTOR = "dense-knn"
DETECTORS = {
    "dense-knn": Entry(
        "dense_knn", "DenseKnn", _recipe("adam", 1e-3, batch=32, epochs=1, weight=0.1)
    ),
    "region-knn": Entry(
        "region_knn", "RegionKnn", _recipe("adam", 1e-3, batch=32, epochs=1, weight=0.1)
    ),
    "stfpm": Entry("stfpm", "Stfpm", _recipe("sgd", 1e-2, batch=32, epochs=5, weight=1)),
    "reverse-distillation": Entry(
        "reverse_distillation",
        "ReverseDistillation",
        _recipe("adam", 5e-3, batch=32, epochs=5, weight=10),
    ),
    "cfa": Entry("cfa", "Cfa", _recipe("adamw", 1e-4, batch=16, epochs=2, weight=100)),
    "mean-shift": Entry(
        "mean_shift", "MeanShift", _recipe("adam", 1e-4, batch=32, epochs=2, weight=10)
    ),
    "csi": Entry("csi", "Csi", _recipe("adam", 1e-3, batch=16, epochs=5, weight=1)),
    "red-panda": Entry(
        "red_panda", "RedPanda", _recipe("adam", 1e-4, batch=32, epochs=3, weight=1)
    ),
}


def registered(name: str) -> Entry:
    if name not in DETECTORS:
        raise InputError(f'There is no detector "{name}". Choose from: {", ".join(DETECTORS)}.')
    return DETECTORS[name]
