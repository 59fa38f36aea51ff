"""The experiments and the budgets, by name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, TypeVar

from pcir.errors import InputError
from pcir_training.experiments import folds
from pcir_training.experiments.folds import Fold, Source
from pcir_training.options import WEIGHT_GRID

T = TypeVar("T")


@dataclass(frozen=True)
class Experiment:
    """What an experiment trains on and tests on, and the arms that it compares.

    Attributes:
        presets: The data set whose part of the paper's Table 7 gives each detector's options.
        weights: The PCIR weights. None is each detector's own.
        paper_table: The paper's table that measures the same thing, if any does.
    """

    folds: Callable[[Source], list[Fold]]
    presets: str = "camelyon17"
    weights: tuple[float, ...] | None = None
    encoders: tuple[Literal["irm", "lisa"], ...] = ()
    paper_table: int | None = None

    @property
    def is_synthetic(self) -> bool:
        """Whether the experiment draws its own images."""
        return self.presets != "camelyon17"


def _synthetic(name: str, normal: int, anomalous: int) -> dict[str, Experiment]:
    drawn = partial(folds.synthetic, normal=normal, anomalous=anomalous)
    return {
        name: Experiment(drawn, name),
        f"{name}-weights": Experiment(drawn, name, weights=WEIGHT_GRID),
        f"{name}-encoders": Experiment(drawn, name, encoders=("irm", "lisa")),
    }


EXPERIMENTS = {
    "camelyon17-two": Experiment(partial(folds.camelyon17, centres=(0, 3)), paper_table=2),
    "camelyon17-three": Experiment(partial(folds.camelyon17, centres=(0, 3, 4)), paper_table=3),
    "waterbirds": Experiment(folds.waterbirds),
    **_synthetic("mnist", normal=4, anomalous=9),
    **_synthetic("fashion-mnist", normal=4, anomalous=6),  # Coats and shirts.
    "by-site": Experiment(folds.by_site),
    "leave-one-site-out": Experiment(folds.leave_one_site_out),
    "stain-shift": Experiment(folds.stain_shift),
}


@dataclass(frozen=True)
class Budget:
    """What every arm of a detector may spend.

    Attributes:
        canvas: The side at which synthetic images are drawn.
        max_tested: Normal patches in each test set, and as many anomalous ones.
        options: Of training. They override the presets.
        by_detector: Options that override those.
        uses_presets: Whether the paper's presets replace each detector's own defaults.
    """

    canvas: int
    max_tested: int | None
    pretraining_steps: int
    options: Mapping[str, Any] = field(default_factory=dict)
    by_detector: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    uses_presets: bool = True


BUDGETS = {
    "paper": Budget(canvas=256, max_tested=None, pretraining_steps=5000),
    "cpu": Budget(
        canvas=128,
        max_tested=500,
        pretraining_steps=500,
        options={"max_patches": 2000},
        uses_presets=False,
    ),
    # A smoke test: in 45 steps the paper's detectors learn nothing.
    "small": Budget(
        canvas=64,
        max_tested=200,
        pretraining_steps=150,
        options={
            "backbone": "resnet18",
            "input_size": 64,
            "batch_size": 32,
            "max_patches": 640,
            "epochs": 3,
            "schedule": "constant",
            "auroc_checks": 0,
        },
        by_detector={"csi": {"input_size": 32}},  # Its published size. It sees 8 views an image.
    ),
}


def named(choices: Mapping[str, T], name: str, kind: str) -> T:
    """Look `name` up, listing the choices if it is not one."""
    if name not in choices:
        raise InputError(f'There is no {kind} "{name}". Choose from: {", ".join(choices)}.')
    return choices[name]
