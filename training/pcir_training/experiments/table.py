"""An experiment's results as Markdown that also reads well in a terminal."""

import numpy as np
from scipy import stats

from pcir_training.experiments.results import BASELINE, Arm, RunResult
from pcir_training.experiments.series import Series, Values, by_fold
from pcir_training.experiments.trials import Request

_LEGEND = """\
AUROC, as mean ± sd over seeds. (in) and (out): in and out of distribution.
†: not above chance, by the 95% bootstrap interval.
Gain: out of distribution, over the same seed without PCIR, or with shuffled sites.
*: above zero, by a one-sided paired t-test at 5%."""


def as_markdown(request: Request, runs: list[RunResult]) -> str:
    """Render the runs as one table for each fold, with a legend and any failures."""
    seeds = ", ".join(map(str, dict.fromkeys(run.seed for run in runs)))
    parts = [f"# {request.name}: {request.budget} budget, seeds {seeds}"]
    if request.budget == "small":
        parts.append("This budget is a smoke test: it ends before the paper's detectors learn.")
    for name, fold in by_fold(runs).items():
        parts += [f"## Trained {name}"] * (name != "all") + [aligned(_rows(fold))]
    parts.append(_LEGEND)
    if failures := [
        f"- {run.detector}, {run.arm.name}, seed {run.seed}, fold {run.fold}: {run.failure}"
        for run in runs
        if run.failure
    ]:
        parts += ["## Failed runs, which the means leave out", "\n".join(failures)]
    return "\n\n".join(parts) + "\n"


def _rows(fold: list[Series]) -> list[list[str]]:
    tests = fold[0].first.tests
    names = [f"{name} ({'out' if test.shifts else 'in'})" for name, test in tests.items()]
    rows = [["Detector", "Arm", *names, "Gain", "Over shuffled"]]
    for series in fold:
        control = Arm(weight=series.arm.weight, shuffled=True)
        gains = (_gain(series.gains(arm, fold)) for arm in (BASELINE, control))
        cells = (_cell(series, test) for test in tests)
        rows.append([series.detector, series.arm.name, *cells, *gains])
    colour = [f"{test.trivial:.3f}" for test in tests.values()]
    counts = [f"{test.normal:,} + {test.anomalous:,}" for test in tests.values()]
    return [*rows, ["colour", "", *colour, "", ""], ["normal + anomalous", "", *counts, "", ""]]


def _cell(series: Series, test: str) -> str:
    low = np.mean([run.tests[test].interval[0] for run in series.runs.values()])
    return _mean_and_sd(series.aurocs([test])) + ("" if low > 0.5 else " †")


def _gain(gains: Values) -> str:
    if len(gains) < 2:
        return "".join(f"{gain:+.3f}" for gain in gains)
    is_clear = gains.mean() > stats.t.ppf(0.95, len(gains) - 1) * stats.sem(gains)
    return _mean_and_sd(gains, "+") + (" *" if is_clear else "")


def _mean_and_sd(values: Values, sign: str = "") -> str:
    deviation = f" ± {values.std(ddof=1):.3f}" if len(values) > 1 else ""
    return f"{values.mean():{sign}.3f}{deviation}"


def aligned(rows: list[list[str]]) -> str:
    """Render a header and rows as a Markdown table with its columns lined up."""
    rows = [[cell.replace("|", r"\|") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)
