"""Figures for reports and notebooks. matplotlib is imported only when one is drawn."""

import io
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from pcir.display import printable
from pcir.errors import require
from pcir.evaluation.baseline import best_baseline
from pcir.evaluation.metrics import auroc, columns, roc_curve
from pcir.evaluation.outcomes import Outcome, by_site, labelled, patch_items

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_SITES = 10  # The largest ones. The tables have them all.
_GUIDE = "#777777"
_LABELS = {
    False: ("labelled normal", "#2b7bba"),
    True: ("labelled anomalous", "#d1495b"),
    None: ("unlabelled", _GUIDE),
}


def roc_and_scores(outcomes: Sequence[Outcome], thresholds: Mapping[str, float]) -> "Figure":
    """Draw each site's ROC curve beside the histogram of its scores."""
    sites = _largest_sites([outcome for outcome in outcomes if outcome.result.score is not None])
    figure = _figure(3.3 * len(sites))
    rows = figure.subplots(len(sites), 2, squeeze=False, width_ratios=(2, 3))
    for (site, own), (roc, axes) in zip(sites.items(), rows, strict=True):
        _draw_roc(roc, site, {"model": own})
        scores = np.array([outcome.result.score for outcome in own])
        for chosen, style in _by_label(own):
            axes.hist(scores[chosen], np.histogram_bin_edges(scores, 40), alpha=0.6, **style)
        axes.axvline(thresholds[site], color="black", label="threshold")
        axes.set(title=_plain(site), xlabel="score", ylabel="patches")
        axes.legend()
    return figure


def two_models(a: Sequence[Outcome], b: Sequence[Outcome], rates: list[float]) -> "Figure":
    """Draw each site's two ROC curves beside its patches' p-values, with both cut-offs."""
    sites, sites_of_b = _largest_sites(a), by_site(b)
    figure = _figure(3.8 * len(sites))
    rows = figure.subplots(len(sites), 2, squeeze=False)
    for (site, own), (roc, scatter) in zip(sites.items(), rows, strict=True):
        _draw_roc(roc, site, {"A": own, "B": sites_of_b[site]})
        points = np.array([[o.result.p_value for o in each] for each in (own, sites_of_b[site])])
        for chosen, style in _by_label(own):
            scatter.scatter(*points[:, chosen], s=8, alpha=0.5, **style)
        scatter.axvline(rates[0], color="black", linewidth=1, label="flagged at or below")
        scatter.axhline(rates[1], color="black", linewidth=1)
        scatter.set(title=_plain(site), xlabel="p-value in A", ylabel="p-value in B")
        scatter.set(xscale="log", yscale="log")
        scatter.legend(fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def false_positives(outcomes: Sequence[Outcome], promised: float) -> "Figure | None":
    """Draw the share of normal patches that each rate would flag. All must be `ok`."""
    if not (sites := _largest_sites([o for o in outcomes if o.row.label is False])):
        return None
    figure = _figure(3.6)
    axes = figure.subplots()
    rates = np.linspace(0, min(1, 4 * promised), 200)
    for site, own in sites.items():
        p_values = np.sort([outcome.result.p_value or 1 for outcome in own])
        label = _plain(site) + ("" if own[0].result.calibrated else " (not calibrated)")
        axes.plot(rates, p_values.searchsorted(rates, "right") / len(own), label=label)
    axes.plot(rates, rates, ":", color=_GUIDE, label="as promised")
    axes.axvline(promised, color="black", label="the rate in use")
    axes.set(xlabel="promised false-positive rate", ylabel="share of normal patches flagged")
    axes.legend()
    return figure


def embeddings(outcomes: Sequence[Outcome], vectors: NDArray[np.floating]) -> "Figure":
    """Draw a t-SNE of the outcomes' embeddings, coloured by site and by label."""
    points = tsne(vectors)
    figure = _figure(4.6)
    left, right = figure.subplots(1, 2, subplot_kw={"xticks": [], "yticks": []})
    for site in _largest_sites(outcomes):
        left.scatter(*points[[o.row.site == site for o in outcomes]].T, s=8, label=_plain(site))
    for chosen, style in _by_label(outcomes):
        right.scatter(*points[chosen].T, s=8, **style)
    for axes, title in ((left, "t-SNE by site: mixed is invariant"), (right, "The same, by label")):
        axes.set_title(title)
        axes.legend()
    return figure


def tsne(vectors: NDArray[np.floating]) -> NDArray[np.floating]:
    """Place vectors in two dimensions, the same way at every call."""
    from sklearn.manifold import TSNE

    # A start from PCA divides by zero when all the vectors are the same.
    embedder = TSNE(perplexity=min(30, (len(vectors) - 1) / 3), init="random", random_state=0)
    return np.asarray(embedder.fit_transform(vectors))


def as_png(figure: "Figure") -> bytes:
    """Render a figure."""
    figure.savefig(file := io.BytesIO(), format="png", dpi=110, metadata={"Software": None})
    return file.getvalue()


def _figure(height: float) -> "Figure":
    require("matplotlib", extra="report", purpose="A plot")
    from matplotlib.figure import Figure

    figure: Any = Figure(figsize=(10, height), layout="constrained")
    # A notebook draws only figures that it knows, which without pyplot are those with this hook.
    figure._repr_png_ = partial(as_png, figure)
    return figure  # type: ignore[no-any-return]


def _draw_roc(axes: "Axes", site: str, models: Mapping[str, Sequence[Outcome]]) -> None:
    axes.plot([0, 1], [0, 1], ":", color=_GUIDE)
    axes.set(title=_plain(site), xlabel="false-positive rate", ylabel="sensitivity")
    for (name, outcomes), colour in zip(models.items(), ("black", "#e07b00"), strict=False):
        scores, labels, _ = columns(patch_items(outcomes))
        if labels.all() or not labels.any():
            axes.text(0.5, 0.7, "needs both labels", ha="center", color=_GUIDE)
            return
        label = f"{name}, {auroc(scores, labels):.2f}"
        axes.plot(*roc_curve(scores, labels), color=colour, label=label)
    baseline = best_baseline(np.array([outcome.colours for outcome in labelled(outcomes)]), labels)
    label = f"{baseline.name}, {baseline.auroc:.2f}"
    axes.plot(*roc_curve(baseline.scores, labels), "--", color=_GUIDE, label=label)
    axes.legend(loc="lower right", fontsize="small")


def _by_label(outcomes: Sequence[Outcome]) -> Iterator[tuple[list[bool], dict[str, Any]]]:
    for label, (name, colour) in _LABELS.items():
        if any(chosen := [outcome.row.label is label for outcome in outcomes]):
            yield chosen, {"label": name, "color": colour}


def _largest_sites(outcomes: Sequence[Outcome]) -> dict[str, list[Outcome]]:
    sites = by_site(outcomes)
    largest = sorted(sites, key=lambda site: -len(sites[site]))[:MAX_SITES]
    return {site: sites[site] for site in sorted(largest)}


def _plain(name: str) -> str:
    """Escape dollar signs, between which matplotlib would read a formula."""
    return printable(name).replace("$", r"\$")
