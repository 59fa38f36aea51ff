"""The paper's four kinds of plot, for one fold. Error bars are one sd over seeds."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray
from sklearn.manifold import TSNE

from pcir_training.experiments.comparison import FoldResults, Series

COLUMNS = 4


def write_plots(comparison: FoldResults, folder: Path) -> None:
    """Write each plot that the comparison has data for."""
    folder.mkdir(parents=True, exist_ok=True)
    plots = {"shifts": _by_shifts, "weights": _by_weight, "gain": _gain, "tsne": _by_site}
    for name, plot in plots.items():
        path = folder / f"{name}.png"
        path.unlink(missing_ok=True)  # An earlier grid's plot must not outlive its table.
        if figure := plot(comparison):
            figure.savefig(path, dpi=110)


def _by_shifts(comparison: FoldResults) -> Figure | None:
    counts = sorted({test.shifts for test in comparison.tests.values()})
    groups = [[name for name, t in comparison.tests.items() if t.shifts == n] for n in counts]

    def draw(axes: Axes, detector: str) -> None:
        for series in comparison.of(detector):
            values = [series.aurocs(tests) for tests in groups]
            _curve(axes, counts, values, series.arm.name, ":" if series.arm.shuffled else "-")
        axes.set(xticks=counts, xlabel="shifts")

    return _panels(comparison, draw)


def _by_weight(comparison: FoldResults) -> Figure | None:
    def draw(axes: Axes, detector: str) -> None:
        plain = [series for series in comparison.of(detector) if not series.arm.encoder]
        weights = sorted({series.arm.weight for series in plain})
        real = [series for series in plain if not series.arm.shuffled]
        control = [series for series in plain if series.arm.shuffled]
        for label, members, tests, line in (
            ("in distribution", real, comparison.seen, "--"),
            ("out of distribution", real, comparison.shifted, "-"),
            ("out, sites shuffled", control, comparison.shifted, ":"),
        ):
            if members and tests:
                places = [weights.index(series.arm.weight) for series in members]
                _curve(axes, places, [series.aurocs(tests) for series in members], label, line)
        axes.set_xticks(range(len(weights)), [f"{weight:g}" for weight in weights])
        axes.set_xlabel("PCIR weight")

    return _panels(comparison, draw)


def _gain(comparison: FoldResults) -> Figure | None:
    gains = {
        f"{series.detector}, {series.arm.name}": values
        for series in comparison.series.values()
        if len(values := comparison.gains(series))
    }
    if not gains:
        return None
    figure = Figure((6.5, 1 + 0.25 * len(gains)), layout="constrained")
    axes = figure.subplots()
    axes.barh(list(gains), [values.mean() for values in gains.values()], color="lightsteelblue")
    for place, values in enumerate(gains.values()):
        axes.plot(values, [place] * len(values), "k.")
    axes.axvline(0, color="grey", linewidth=1)
    axes.set(xlabel="AUROC gain out of distribution (dots: seeds)", ylim=(len(gains), -1))
    return figure


def _by_site(comparison: FoldResults) -> Figure | None:
    """Each series' first seed, with a detector's baseline before its other arms."""
    shown = [series for series in comparison.series.values() if series.runs]
    if not shown:
        return None
    arms = max(len(comparison.of(series.detector)) for series in shown)
    figure, panels = _grid(len(shown), arms * max(COLUMNS // arms, 1), (2.3, 2.1))
    legend: dict[str, Any] = {}
    for axes, series in zip(panels, shown, strict=True):
        _scatter(axes, series)
        axes.set(xticks=[], yticks=[])
        axes.set_title(f"{series.detector}, {series.arm.name}", fontsize=9)
        handles, labels = axes.get_legend_handles_labels()
        legend |= zip(labels, handles, strict=True)
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=2, markerscale=2)
    return figure


def _scatter(axes: Axes, series: Series) -> None:
    sample = next(iter(series.runs.values())).sample
    positions = np.array([point.position for point in sample])
    if len(sample) < 4 or not positions.any():
        return
    tsne = TSNE(perplexity=min(30, len(sample) / 3), max_iter=500, random_state=0)
    plane = tsne.fit_transform(positions)
    for index, (shifted, site) in enumerate(sorted({(p.shifted, p.site) for p in sample})):
        x, y = plane[[(point.shifted, point.site) == (shifted, site) for point in sample]].T
        name = site.replace("$", r"\$")  # Or matplotlib reads it as TeX.
        label, marker = (f"{name}, out of distribution", "x") if shifted else (name, "o")
        axes.scatter(x, y, s=9, color=f"C{index}", marker=marker, linewidths=0.7, label=label)


def _panels(comparison: FoldResults, draw: Callable[[Axes, str], None]) -> Figure | None:
    detectors = list(dict.fromkeys(s.detector for s in comparison.series.values() if s.runs))
    if not detectors:
        return None
    figure, panels = _grid(len(detectors), COLUMNS, (3, 2.6), sharey=True)
    for axes, detector in zip(panels, detectors, strict=True):
        draw(axes, detector)
        axes.axhline(0.5, color="grey", linewidth=0.8)
        axes.set_title(detector, fontsize=10)
        axes.legend(fontsize=7)
    figure.supylabel("AUROC", fontsize=10)
    return figure


def _grid(
    count: int, columns: int, size: tuple[float, float], *, sharey: bool = False
) -> tuple[Figure, list[Axes]]:
    rows, columns = math.ceil(count / columns), min(count, columns)
    figure = Figure((size[0] * columns + 0.4, size[1] * rows + 0.4), layout="constrained")
    panels = list(figure.subplots(rows, columns, squeeze=False, sharey=sharey).flat)
    for spare in panels[count:]:
        spare.remove()
    return figure, panels[:count]


def _curve(
    axes: Axes, places: Sequence[int], values: Sequence[NDArray[np.float64]], label: str, line: str
) -> None:
    means = [seeds.mean() for seeds in values]
    deviations = [seeds.std(ddof=1) if len(seeds) > 1 else 0 for seeds in values]
    axes.errorbar(places, means, deviations, fmt=f"o{line}", markersize=3, capsize=2, label=label)
