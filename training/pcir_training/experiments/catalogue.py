"""The experiments and the budgets, by name."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar

from pcir.errors import InputError
from pcir_training.experiments import folds
from pcir_training.experiments.folds import Fold, Source
from pcir_training.options import WEIGHT_GRID

T = TypeVar("T")


class Experiment(NamedTuple):
    """What an experiment trains on and tests on, and the arms that it compares.

    Attributes:
        presets: The data set whose part of the paper's Table 7 gives each detector's options.
        weights: The PCIR weights. None is each detector's own.
    """

    folds: Callable[[Source], list[Fold]]
    presets: str = "camelyon17"
    weights: tuple[float, ...] | None = None
    encoders: tuple[Literal["irm", "lisa"], ...] = ()


def _synthetic(name: str, normal: int, anomalous: int) -> dict[str, Experiment]:
    drawn = partial(folds.synthetic, normal=normal, anomalous=anomalous)
    return {
        name: Experiment(drawn, name),
        f"{name}-weights": Experiment(drawn, name, weights=WEIGHT_GRID),
        f"{name}-encoders": Experiment(drawn, name, encoders=("irm", "lisa")),
    }


EXPERIMENTS = {
    "camelyon17-two": Experiment(partial(folds.camelyon17, centres=(0, 3))),
    "camelyon17-three": Experiment(partial(folds.camelyon17, centres=(0, 3, 4))),
    "waterbirds": Experiment(folds.waterbirds),
    **_synthetic("mnist", normal=4, anomalous=9),
    **_synthetic("fashion-mnist", normal=4, anomalous=6),  # Coats and shirts.
    "by-site": Experiment(folds.by_site),
    "leave-one-site-out": Experiment(folds.leave_one_site_out),
    "stain-shift": Experiment(folds.stain_shift),
}


# What every arm may spend: options of training, the side of synthetic images (`canvas`), and how
# many patches of each label a test has. All but "cpu" start from the paper's presets.
BUDGETS: dict[str, dict[str, Any]] = {
    "paper": {"canvas": 256, "max_tested": None, "pretraining_steps": 5000},
    "cpu": {"canvas": 128, "max_tested": 500, "pretraining_steps": 500, "max_patches": 2000},
    # A smoke test: in 45 steps the paper's detectors learn nothing.
    "small": {"canvas": 64, "max_tested": 200, "pretraining_steps": 150, "max_patches": 640}
    | {"backbone": "resnet18", "input_size": 64, "batch_size": 32, "epochs": 3}
    | {"schedule": "constant", "auroc_checks": 0},
}


def named(choices: Mapping[str, T], name: str, kind: str) -> T:
    """Look `name` up, listing the choices if it is not one."""
    if name not in choices:
        raise InputError(f'There is no {kind} "{name}". Choose from: {", ".join(choices)}.')
    return choices[name]
