"""Figures for reports and notebooks. matplotlib is imported only when one is drawn."""

import io
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from pcir.data import balanced_order, grouped
from pcir.display import Plot, printable
from pcir.errors import require
from pcir.evaluation.baseline import best_baseline
from pcir.evaluation.metrics import auroc, columns, roc_curve
from pcir.evaluation.outcomes import Outcome, by_site, labelled, patch_items
from pcir.scorer import Scorer

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_SITES = 10  # The largest ones. The tables have them all.
EMBEDDED = 400  # Patches of each label in the t-SNE.
_GUIDE = "#777777"
_LABELS = {
    False: ("labelled normal", "#2b7bba"),
    True: ("labelled anomalous", "#d1495b"),
    None: ("unlabelled", _GUIDE),
}


def roc_and_scores(models: Mapping[str, tuple[Sequence[Outcome], Mapping[str, float]]]) -> Plot:
    """Draw each site's ROC curves, and a histogram of each model's scores with its threshold."""
    scored = {
        name: _largest_sites([outcome for outcome in outcomes if outcome.result.score is not None])
        for name, (outcomes, _) in models.items()
    }
    sites = next(iter(scored.values()))
    figure = _figure(3.3 * len(sites))
    rows = figure.subplots(len(sites), 1 + len(models), squeeze=False)
    for site, (roc, *histograms) in zip(sites, rows, strict=True):
        _draw_roc(roc, site, {name: own[site] for name, own in scored.items()})
        for (name, (_, thresholds)), axes in zip(models.items(), histograms, strict=True):
            scores = np.array([outcome.result.score for outcome in scored[name][site]])
            for chosen, style in _by_label(scored[name][site]):
                axes.hist(scores[chosen], np.histogram_bin_edges(scores, 40), alpha=0.6, **style)
            axes.axvline(thresholds[site], color="black", label="threshold")
            axes.set(title=_plain(site), xlabel=f"{name}'s score", ylabel="patches")
            axes.legend(fontsize="small")
    return figure


def false_positives(outcomes: Sequence[Outcome], promised: float) -> "Plot | None":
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


def embeddings(outcomes: Sequence[Outcome], scorer: Scorer) -> "Plot | None":
    """Draw a t-SNE of some patches of each label, coloured by site."""
    kinds = grouped((outcome.row for outcome in outcomes), lambda row: row.label)
    rows = [row for kind in kinds for row in balanced_order(kind)[:EMBEDDED]]
    if len(rows) < 10 or not scorer.bundle.metadata.has_embedding:
        return None
    points, figure = tsne(scorer.embed_rows(rows)), _figure(5.5)
    axes = figure.subplots(subplot_kw={"xticks": [], "yticks": []})
    for number, site in enumerate(_largest_sites(outcomes)):
        for label, marker, name in ((False, ".", _plain(site)), (True, "x", None)):
            x, y = points[[(row.site, row.label) == (site, label) for row in rows]].T
            axes.scatter(x, y, s=16, c=f"C{number}", marker=marker, label=name)
    axes.set_title("t-SNE: mixed sites are invariant. Crosses are labelled anomalous.")
    axes.legend()
    return figure


def tsne(vectors: NDArray[np.floating]) -> NDArray[np.floating]:
    """Place vectors in two dimensions, the same way at every call."""
    from sklearn.manifold import TSNE

    # A start from PCA divides by zero when all the vectors are the same.
    embedder = TSNE(perplexity=min(30, (len(vectors) - 1) / 3), init="random", random_state=0)
    return np.asarray(embedder.fit_transform(vectors))


def as_png(figure: Plot) -> bytes:
    """Render a figure."""
    figure.savefig(file := io.BytesIO(), format="png", dpi=110, metadata={"Software": None})
    return file.getvalue()


def _figure(height: float) -> Plot:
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
