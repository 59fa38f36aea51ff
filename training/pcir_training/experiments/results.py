"""What is kept of each run. It is enough for every table and plot, without the run's bundle."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from pcir.errors import InputError
from pcir.storage import read_record

FORMAT_VERSION = 2


class Arm(BaseModel, frozen=True):
    """One way of training a detector. `shuffled` deals the site labels out at random."""

    weight: float = 0
    shuffled: bool = False
    encoder: Literal["irm", "lisa"] | None = None

    @property
    def name(self) -> str:
        """The arm's name in tables and folders."""
        if self.encoder:
            return f"{self.encoder.upper()} encoder"
        if not self.weight:
            return "baseline"
        return f"{'shuffled' if self.shuffled else 'PCIR'} {self.weight:g}"


class Measured(BaseModel):
    """One test environment. `interval` is AUROC's 95%, and `trivial` the baseline's AUROC."""

    shifts: int
    normal: int
    anomalous: int
    auroc: float
    interval: tuple[float, float]
    trivial: float


class Point(BaseModel):
    """A normal test patch, in the leading principal components of the model's embedding."""

    site: str
    shifted: bool
    position: list[float]


class RunResult(BaseModel):
    """One run's outcome, and the `settings` that decided it. A failed run has no `tests`."""

    format_version: int = FORMAT_VERSION
    fold: str
    detector: str
    arm: Arm
    seed: int
    settings: dict[str, Any]
    seconds: float
    cpu_seconds: float | None = None  # Format 1 has neither this nor `steps`.
    steps: int | None = None
    failure: str | None = None
    tests: dict[str, Measured] = {}
    sample: list[Point] = []


def read_run(path: Path) -> RunResult:
    """Read a run's result.json."""
    try:
        return RunResult.model_validate(read_record(path, FORMAT_VERSION))
    except ValidationError as error:
        raise InputError(f"{path} is damaged. Delete it, and the run is repeated.") from error
