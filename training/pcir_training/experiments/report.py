"""An experiment's Markdown table, and the paper's four kinds of plot."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from pandas import DataFrame, Series
from scipy import stats

from pcir.evaluation.plots import as_png, tsne
from pcir.storage import write_file
from pcir_training.experiments.results import Arm, RunResult
from pcir_training.experiments.trials import slug

COLUMNS = 4
_LEGEND = """\
AUROC, as mean ± sd over seeds. (in) and (out): in and out of distribution.
†: not above chance, by the 95% bootstrap interval.
Gain: out of distribution, over the same seed without PCIR, or with shuffled sites.
*: above zero, by a one-sided paired t-test at 5%."""


def write_report(name: str, budget: str, runs: list[RunResult], out: Path) -> None:
    """Write a table and plots for each fold of these runs, and list the runs that failed."""
    seeds = ", ".join(map(str, dict.fromkeys(run.seed for run in runs)))
    parts = [f"# {name}: {budget} budget, seeds {seeds}"]
    if budget == "small":
        parts.append("This budget is a smoke test: it ends before the paper's detectors learn.")
    for fold in dict.fromkeys(run.fold for run in runs if run.tests):
        figures = DataFrame(  # It has a row for each test of each run.
            dict(run) | dict(run.arm) | dict(test) | {"arm": run.arm.name, "test": label}
            for run in runs
            for label, test in run.tests.items()
            if run.fold == fold
        )
        parts += [f"## Trained {fold}"] * (fold != "all") + [aligned(_table(figures))]
        for kind, draw in (("shifts", _by_shifts), ("weights", _by_weight), ("gain", _gain)):
            _plot(out / "plots" / slug(fold) / f"{kind}.png", draw, figures, "detector")
        _plot(out / "plots" / slug(fold) / "tsne.png", _by_site, figures, "detector", "arm")
    parts.append(_LEGEND)
    parts += [
        f"Failed, and left out: {r.detector}, {r.arm.name}, seed {r.seed}, fold {r.fold}: {cause}"
        for r in runs
        if (cause := r.failure)
    ]
    write_file(out / "table.md", ("\n\n".join(parts) + "\n").encode())


def aligned(rows: list[list[str]]) -> str:
    """Render a header and rows as a Markdown table that also reads well in a terminal."""
    rows = [[cell.replace("|", r"\|") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def _table(figures: DataFrame) -> list[list[str]]:
    tests = list(figures.drop_duplicates("test").itertuples())
    names = [f"{test.test} ({'out' if test.shifts else 'in'})" for test in tests]
    rows = [["Detector", "Arm", *names, "Gain", "Over shuffled"]]
    for (detector, arm), own in figures.groupby(["detector", "arm"], sort=False):
        rows.append(row := [detector, arm])
        for _, test in own.groupby("test", sort=False):
            row.append(_mean_and_sd(test.auroc) + " †" * int(test.interval.str[0].mean() <= 0.5))
        for other in (Arm(), Arm(weight=own.weight.max(), shuffled=True)):
            gains = _gains(figures[figures.detector == detector], arm, other.name)
            is_clear = gains.mean() > stats.t.ppf(0.95, len(gains) - 1) * gains.sem()
            row.append(_mean_and_sd(gains, "+") + " *" * int(is_clear) if len(gains) else "")
    colour = [f"{test.trivial:.3f}" for test in tests]
    counts = [f"{test.normal:,} + {test.anomalous:,}" for test in tests]
    return [*rows, ["colour", "", *colour, "", ""], ["normal + anomalous", "", *counts, "", ""]]


def _mean_and_sd(values: Series, sign: str = "") -> str:
    return f"{values.mean():{sign}.3f}" + f" ± {values.std():.3f}" * (len(values) > 1)


def _gains(own: DataFrame, arm: str, other: str) -> Series:
    """Return one detector's gain out of distribution, for each seed that both arms have."""
    shifted = own[(own.shifts > 0) & (arm != other)]
    ours, theirs = (shifted[shifted.arm == a].groupby("seed").auroc.mean() for a in (arm, other))
    return (ours - theirs).dropna()


def _plot(path: Path, draw: Callable[[Axes, Any], None], figures: DataFrame, *by: str) -> None:
    panels = figures.groupby(list(by), sort=False)
    rows, columns = math.ceil(len(panels) / COLUMNS), min(len(panels), COLUMNS)
    figure = Figure((3.4 * columns, 3 * rows), layout="constrained")
    for place, (title, own) in enumerate(panels, 1):
        draw(figure.add_subplot(rows, columns, place, title=", ".join(title)), own)
    write_file(path, as_png(figure))


def _by_shifts(axes: Axes, own: DataFrame) -> None:
    for (arm, shuffled), series in own.groupby(["arm", "shuffled"], sort=False):
        _curve(axes, series, "shifts", arm, ":" if shuffled else "-")
    axes.set(xticks=own.shifts.unique(), xlabel="shifts")


def _by_weight(axes: Axes, own: DataFrame) -> None:
    weights, places = np.unique(own.weight, return_inverse=True)
    own = own.assign(place=places)[own.encoder.isna()]
    _curve(axes, own[~own.shuffled & (own.shifts == 0)], "place", "in distribution", "--")
    _curve(axes, own[~own.shuffled & (own.shifts > 0)], "place", "out of distribution", "-")
    _curve(axes, own[own.shuffled & (own.shifts > 0)], "place", "out, sites shuffled", ":")
    axes.set_xticks(range(len(weights)), [f"{weight:g}" for weight in weights])
    axes.set_xlabel("PCIR weight")


def _curve(axes: Axes, figures: DataFrame, x: str, label: str, line: str) -> None:
    """Plot the mean AUROC at each `x`, with a bar of one sd over seeds."""
    if len(figures):
        seeds = figures.groupby([x, "seed"]).auroc.mean().groupby(x)
        means, bars = seeds.mean(), seeds.std().fillna(0)
        axes.errorbar(means.index, means, bars, fmt=f".{line}", capsize=2, label=label)
        axes.axhline(0.5, color="grey", linewidth=0.8)
        axes.set_ylabel("AUROC")
        axes.legend(fontsize=7)


def _gain(axes: Axes, own: DataFrame) -> None:
    for arm in own.arm.unique():
        if len(gains := _gains(own, arm, Arm().name)):
            axes.barh(arm, gains.mean(), color="lightsteelblue")
            axes.plot(gains.to_numpy(), [arm] * len(gains), "k.")
    axes.axvline(0, color="grey", linewidth=1)
    axes.set_xlabel("AUROC gain when shifted (dots: seeds)")


def _by_site(axes: Axes, own: DataFrame) -> None:
    points = DataFrame(map(dict, own["sample"].iloc[0]))
    axes.set(xticks=[], yticks=[])
    if len(points) >= 4 and (positions := np.stack(points.position)).any():
        plane = tsne(positions)
        for (shifted, site), group in points.groupby(["shifted", "site"]):
            name = site.replace("$", r"\$")  # matplotlib would read it as TeX.
            label, marker = (f"{name}, shifted", "x") if shifted else (name, "o")
            axes.plot(*plane[group.index].T, marker, markersize=3, label=label)
        axes.legend(fontsize=7)
