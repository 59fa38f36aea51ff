"""An experiment's results as Markdown that also reads well in a terminal."""

import numpy as np
from numpy.typing import NDArray

from pcir_training.experiments.comparison import FoldResults, Series, compare
from pcir_training.experiments.paper import DIFFERENCES, paper_figure
from pcir_training.experiments.results import RunResult
from pcir_training.experiments.trials import Request

_LEGEND = """\
AUROC, as mean ± sd over seeds. (in) and (out): in and out of distribution.
Gain: over the baseline of the same seed, averaged out of distribution.
†: not above chance, by the 95% bootstrap interval. Trivial: the colour baseline."""


def as_markdown(request: Request, runs: list[RunResult]) -> str:
    """Render the runs as one table for each fold, with a legend and any failures."""
    seeds = ", ".join(map(str, dict.fromkeys(run.seed for run in runs)))
    parts = [f"# {request.name}: {request.budget} budget, seeds {seeds}"]
    if request.budget == "small":
        parts.append("This budget is a smoke test: it ends before the paper's detectors learn.")
    comparisons = compare(runs)
    for comparison in comparisons:
        if len(comparisons) > 1:
            parts.append(f"## Trained {comparison.fold}")
        parts.append(_aligned(_rows(request, comparison)))
    parts.append(_LEGEND)
    if not any(paper_figure(request, run, test) for run in runs for test in run.tests):
        parts.append("No figure of the paper is comparable with these.")
    else:
        parts.append(DIFFERENCES)
        if request.experiment.paper_table == 2:
            parts.append("The paper does not say which two hospitals it trained on.")
    if failed := [run for run in runs if run.failure]:
        parts.append("## Failed runs, which the means leave out")
        parts.append("\n".join(map(_failure, failed)))
    return "\n\n".join(parts) + "\n"


def _failure(run: RunResult) -> str:
    return f"- {run.detector}, {run.arm.name}, seed {run.seed}, fold {run.fold}: {run.failure}"


def _rows(request: Request, comparison: FoldResults) -> list[list[str]]:
    tests = comparison.tests
    names = [f"{name} ({'out' if test.shifts else 'in'})" for name, test in tests.items()]
    rows = [["Detector", "Arm", *names, "Gain", "Reading"]]
    for series in comparison.series.values():
        cells = [_cell(request, series, test) for test in tests]
        gain = _mean_and_sd(comparison.gains(series), "+")
        rows.append([series.detector, series.arm.name, *cells, gain, comparison.reading(series)])
    trivial = [f"{test.trivial:.3f}" for test in tests.values()]
    counts = [f"{test.normal:,} + {test.anomalous:,}" for test in tests.values()]
    return [*rows, ["trivial", "", *trivial, "", ""], ["normal + anomalous", "", *counts, "", ""]]


def _cell(request: Request, series: Series, test: str) -> str:
    if not series.runs:
        return "failed"
    cell = _mean_and_sd(series.aurocs([test])) + ("" if series.side_of_chance(test) > 0 else " †")
    figure = paper_figure(request, next(iter(series.runs.values())), test)
    return f"{cell} (paper {figure:.3f})" if figure else cell


def _mean_and_sd(values: NDArray[np.float64], sign: str = "") -> str:
    if not len(values):
        return ""
    deviation = f" ± {values.std(ddof=1):.3f}" if len(values) > 1 else ""
    return f"{values.mean():{sign}.3f}{deviation}"


def _aligned(rows: list[list[str]]) -> str:
    rows = [[cell.replace("|", r"\|") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)
