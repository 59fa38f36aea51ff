"""The paper's four kinds of plot, for one fold. Error bars are one sd over seeds."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pcir.evaluation.plots import tsne
from pcir_training.experiments.results import BASELINE
from pcir_training.experiments.series import Series, Values

COLUMNS = 4


def write_plots(fold: list[Series], folder: Path) -> None:
    """Write each kind of plot, with a panel for each detector, or in t-SNE for each series."""
    folder.mkdir(parents=True, exist_ok=True)
    detectors = {one.detector: [s for s in fold if s.detector == one.detector] for one in fold}
    each = {f"{series.detector}, {series.arm.name}": [series] for series in fold}
    for name, draw, panels in (
        ("shifts", _by_shifts, detectors),
        ("weights", _by_weight, detectors),
        ("gain", _gain, detectors),
        ("tsne", _by_site, each),
    ):
        rows, columns = math.ceil(len(panels) / COLUMNS), min(len(panels), COLUMNS)
        figure = Figure((3.4 * columns, 3 * rows), layout="constrained")
        for place, (title, own) in enumerate(panels.items(), 1):
            draw(figure.add_subplot(rows, columns, place, title=title), own)
        figure.savefig(folder / f"{name}.png", dpi=110)


def _by_shifts(axes: Axes, own: list[Series]) -> None:
    counts = sorted({test.shifts for test in own[0].first.tests.values()})
    for series in own:
        values = [series.aurocs(series.tests(count)) for count in counts]
        _curve(axes, counts, values, series.arm.name, ":" if series.arm.shuffled else "-")
    axes.set(xticks=counts, xlabel="shifts")


def _by_weight(axes: Axes, own: list[Series]) -> None:
    weights = sorted({series.arm.weight for series in own})
    real = [series for series in own if not (series.arm.shuffled or series.arm.encoder)]
    control = [series for series in own if series.arm.shuffled]
    for label, members, tests, line in (
        ("in distribution", real, own[0].tests(0), "--"),
        ("out of distribution", real, own[0].tests(), "-"),
        ("out, sites shuffled", control, own[0].tests(), ":"),
    ):
        if members and tests:
            places = [weights.index(series.arm.weight) for series in members]
            _curve(axes, places, [series.aurocs(tests) for series in members], label, line)
    axes.set_xticks(range(len(weights)), [f"{weight:g}" for weight in weights])
    axes.set_xlabel("PCIR weight")


def _gain(axes: Axes, own: list[Series]) -> None:
    for series in own:
        if len(gains := series.gains(BASELINE, own)):
            axes.barh(series.arm.name, gains.mean(), color="lightsteelblue")
            axes.plot(gains, [series.arm.name] * len(gains), "k.")
    axes.axvline(0, color="grey", linewidth=1)
    axes.set_xlabel("AUROC gain when shifted (dots: seeds)")


def _by_site(axes: Axes, own: list[Series]) -> None:
    sample = own[0].first.sample
    positions = np.array([point.position for point in sample])
    axes.set(xticks=[], yticks=[])
    if len(sample) < 4 or not positions.any():
        return
    plane = tsne(positions)
    for shifted, site in sorted({(point.shifted, point.site) for point in sample}):
        x, y = plane[[(point.shifted, point.site) == (shifted, site) for point in sample]].T
        name = site.replace("$", r"\$")  # matplotlib would read it as TeX.
        label, marker = (f"{name}, shifted", "x") if shifted else (name, "o")
        axes.scatter(x, y, s=9, marker=marker, linewidths=0.7, label=label)
    axes.legend(fontsize=7)


def _curve(axes: Axes, places: Sequence[int], values: list[Values], label: str, line: str) -> None:
    means = [seeds.mean() for seeds in values]
    deviations = [seeds.std(ddof=1) if len(seeds) > 1 else 0 for seeds in values]
    axes.errorbar(places, means, deviations, fmt=f"o{line}", markersize=3, capsize=2, label=label)
    axes.axhline(0.5, color="grey", linewidth=0.8)
    axes.set_ylabel("AUROC")
    axes.legend(fontsize=7)
