"""The runs of one detector in one arm, gathered over seeds."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from pcir_training.experiments.results import Arm, RunResult

Values = NDArray[np.float64]


@dataclass(frozen=True)
class Series:
    """One detector's finished runs in one arm, by seed."""

    detector: str
    arm: Arm
    runs: dict[int, RunResult]

    @property
    def first(self) -> RunResult:
        """Any run, for what all share: the tests' names, sizes and shifts."""
        return next(iter(self.runs.values()))

    def tests(self, *shifts: int) -> list[str]:
        """Name the tests with these numbers of shifts, or by default with one or more."""
        tests = self.first.tests.items()
        return [name for name, test in tests if (test.shifts in shifts if shifts else test.shifts)]

    def aurocs(self, tests: list[str]) -> Values:
        """Return each seed's mean AUROC over `tests`."""
        return np.array([np.mean([r.tests[t].auroc for t in tests]) for r in self.runs.values()])

    def gains(self, over: Arm, fold: list[Self]) -> Values:
        """Return the gain out of distribution over another arm, for each seed that both have."""
        other = next((s for s in fold if (s.detector, s.arm) == (self.detector, over)), self)
        if other is self or not (shifted := self.tests()):
            return np.empty(0)
        ours, theirs = (dict(zip(s.runs, s.aurocs(shifted), strict=True)) for s in (self, other))
        return np.array([value - theirs[seed] for seed, value in ours.items() if seed in theirs])


def by_fold(runs: list[RunResult]) -> dict[str, list[Series]]:
    """Group the finished runs by fold, and then by detector and arm."""
    folds: dict[str, list[Series]] = {}
    series: dict[tuple[str, str, Arm], Series] = {}
    for run in (run for run in runs if not run.failure):
        if (key := (run.fold, run.detector, run.arm)) not in series:
            series[key] = Series(run.detector, run.arm, {})
            folds.setdefault(run.fold, []).append(series[key])
        series[key].runs[run.seed] = run
    return folds
