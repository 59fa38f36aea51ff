"""One fold's runs, gathered over seeds, and the plain readings that the figures allow."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from pcir_training.experiments.results import BASELINE, Arm, Measured, RunResult

MIN_GAIN = 0.01  # Of AUROC. Anything less is not worth a penalty, however steady.


@dataclass(frozen=True)
class Series:
    """The runs of one detector in one arm. `runs` are those that finished, by seed."""

    detector: str
    arm: Arm
    runs: dict[int, RunResult]
    failed: int

    def aurocs(self, tests: list[str]) -> NDArray[np.float64]:
        """Return each seed's mean AUROC over `tests`."""
        return np.array([np.mean([r.tests[t].auroc for t in tests]) for r in self.runs.values()])

    def gains(self, other: Self, tests: list[str]) -> NDArray[np.float64]:
        """Return how far this series is above the other, for each seed that both finished."""
        theirs = dict(zip(other.runs, other.aurocs(tests), strict=True))
        ours = zip(self.runs, self.aurocs(tests), strict=True)
        return np.array([value - theirs[seed] for seed, value in ours if seed in theirs])

    def side_of_chance(self, test: str) -> int:
        """Return 1 above chance, −1 below, and 0 if the mean 95% interval holds 0.5."""
        low, high = np.mean([run.tests[test].interval for run in self.runs.values()], axis=0)
        return int(low > 0.5) - int(high < 0.5)


@dataclass(frozen=True)
class FoldResults:
    """One fold's series, by detector and arm."""

    fold: str
    series: dict[tuple[str, Arm], Series]
    tests: dict[str, Measured]  # Of any run, for what all share: counts and shifts.

    @property
    def seen(self) -> list[str]:
        """The names of the tests in distribution."""
        return [name for name, test in self.tests.items() if not test.shifts]

    @property
    def shifted(self) -> list[str]:
        """The names of the tests out of distribution."""
        return [name for name, test in self.tests.items() if test.shifts]

    def of(self, detector: str) -> list[Series]:
        """Return the detector's series that have a finished run."""
        return [s for s in self.series.values() if s.detector == detector and s.runs]

    def gains(self, series: Series, over: Arm = BASELINE) -> NDArray[np.float64]:
        """Return the series' gain out of distribution, seed by seed."""
        other = self.series.get((series.detector, over))
        if other is None or other is series or not self.shifted:
            return np.empty(0)
        return series.gains(other, self.shifted)

    def reading(self, series: Series) -> str:
        """Say in words how the series compares with chance and with its baseline."""
        notes = [f"{series.failed} failed"] if series.failed else []
        if series.runs:
            notes += self._against_chance(series) + self._against_baseline(series)
        return "; ".join(notes)

    def _against_chance(self, series: Series) -> list[str]:
        for tests, where in ((list(self.tests), ""), (self.shifted, " when shifted")):
            sides = {series.side_of_chance(test) for test in tests}
            if sides and 1 not in sides:
                word = "at" if sides == {0} else "below" if sides == {-1} else "at or below"
                return [f"{word} chance{where}"]
        return []

    def _against_baseline(self, series: Series) -> list[str]:
        arm, gains = series.arm, self.gains(series)
        if not len(gains) or arm.shuffled:
            return []
        method = arm.encoder.upper() if arm.encoder else "PCIR"
        if gains.mean() < MIN_GAIN:
            return [f"{method} did not help"]
        if len(gains) == 1:
            notes = ["gain on one seed only"]
        else:
            notes = [f"{method} helped" if _is_clear(gains) else "gain within seed noise"]
        over_control = self.gains(series, Arm(weight=arm.weight, shuffled=True))
        if len(over_control) and not _is_clear(over_control):
            notes.append("not clear of shuffled sites")
        return notes


def compare(runs: list[RunResult]) -> list[FoldResults]:
    """Group runs by fold, and then by detector and arm."""
    comparisons = []
    for fold in dict.fromkeys(run.fold for run in runs):
        own = [run for run in runs if run.fold == fold]
        series = {}
        for key in dict.fromkeys((run.detector, run.arm) for run in own):
            members = [run for run in own if (run.detector, run.arm) == key]
            finished = {run.seed: run for run in members if not run.failure}
            series[key] = Series(*key, finished, len(members) - len(finished))
        tests = next((run.tests for run in own if not run.failure), {})
        comparisons.append(FoldResults(fold, series, tests))
    return comparisons


def _is_clear(gains: NDArray[np.float64]) -> bool:
    """Worth having and, given several seeds, above zero by a one-sided t-test at 5%."""
    margin = stats.t.ppf(0.95, len(gains) - 1) * stats.sem(gains) if len(gains) > 1 else 0
    return bool(gains.mean() >= MIN_GAIN and gains.mean() > margin)
