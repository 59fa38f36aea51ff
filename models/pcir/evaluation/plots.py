"""The report's figures, each as a PNG, or None when the data cannot give it."""

import io

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from sklearn.manifold import TSNE
from sklearn.metrics import roc_curve

from pcir.calibration.fit import Measurements
from pcir.evaluation.evaluate import Outcome
from pcir.scorer import Scorer

MAX_SITES = 10  # The largest ones. The table has them all.
_NORMAL, _ANOMALOUS, _GUIDE = "#2b7bba", "#d1495b", "#777777"


def by_site(scorer: Scorer, outcomes: list[Outcome]) -> bytes:
    sites = _sites([outcome for outcome in outcomes if outcome.row.label is not None])
    figure = Figure(figsize=(10, 3.2 * len(sites)), layout="constrained")
    rows = figure.subplots(len(sites), 2, squeeze=False, width_ratios=(1, 2))
    for (site, own), (roc, histogram) in zip(sites.items(), rows, strict=True):
        scores = np.array([outcome.result.score for outcome in own])
        labels = np.array([outcome.row.label for outcome in own])
        roc.plot([0, 1], [0, 1], ":", color=_GUIDE)
        if 0 < labels.sum() < len(labels):
            dark = [outcome.dark_share for outcome in own]
            roc.plot(*roc_curve(labels, scores)[:2], color="black", label="model")
            roc.plot(*roc_curve(labels, dark)[:2], "--", color=_GUIDE, label="dark pixels")
            roc.legend(loc="lower right")
        roc.set(title=_plain(site), xlabel="false alarms", ylabel="sensitivity")

        bins = np.histogram_bin_edges(scores, 40)
        histogram.hist(scores[~labels], bins, color=_NORMAL, alpha=0.6, label="normal")
        histogram.hist(scores[labels], bins, color=_ANOMALOUS, alpha=0.6, label="anomalous")
        threshold = scorer.bundle.calibration.of(site).threshold(scorer.false_alarm_rate)
        histogram.axvline(threshold, color="black", label="threshold")
        histogram.set(title=_plain(site), xlabel="score", ylabel="patches")
        histogram.legend()
    return _png(figure)


def false_alarms(scorer: Scorer, outcomes: list[Outcome]) -> bytes | None:
    sites = _sites([outcome for outcome in outcomes if outcome.row.label is False])
    if not sites:
        return None
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    axes = figure.subplots()
    rates = np.linspace(0, min(1, 4 * scorer.false_alarm_rate), 200)
    for site, own in sites.items():
        p_values = np.sort([outcome.result.p_value or 1 for outcome in own])
        label = _plain(site) + ("" if own[0].result.calibrated else " (not calibrated)")
        axes.plot(rates, p_values.searchsorted(rates, "right") / len(own), label=label)
    axes.plot(rates, rates, ":", color=_GUIDE, label="as promised")
    axes.axvline(scorer.false_alarm_rate, color="black", label="the rate in use")
    axes.set(xlabel="promised false-alarm rate", ylabel="share of normal patches flagged")
    axes.legend()
    return _png(figure)


def embeddings(normal: Measurements, anomalous: Measurements) -> bytes | None:
    if len(normal) + len(anomalous) < 10:
        return None
    both = normal + anomalous
    points = tsne(both.embeddings)
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    left, right = figure.subplots(1, 2, subplot_kw={"xticks": [], "yticks": []})
    for site in np.unique(both.sites)[:MAX_SITES]:
        left.scatter(*points[both.sites == site].T, s=8, label=_plain(site))
    right.scatter(*points[: len(normal)].T, s=8, color=_NORMAL, label="normal")
    right.scatter(*points[len(normal) :].T, s=8, color=_ANOMALOUS, label="anomalous")
    for axes, title in ((left, "t-SNE by site: mixed is invariant"), (right, "The same, by label")):
        axes.set_title(title)
        axes.legend()
    return _png(figure)


def tsne(vectors: NDArray[np.floating]) -> NDArray[np.floating]:
    perplexity = min(30, (len(vectors) - 1) / 3)
    # A start from PCA divides by zero when all the vectors are the same.
    return np.asarray(
        TSNE(perplexity=perplexity, init="random", random_state=0).fit_transform(vectors)
    )


def _sites(outcomes: list[Outcome]) -> dict[str, list[Outcome]]:
    sites: dict[str, list[Outcome]] = {}
    for outcome in outcomes:
        sites.setdefault(outcome.row.site, []).append(outcome)
    largest = sorted(sites, key=lambda site: -len(sites[site]))[:MAX_SITES]
    return {site: sites[site] for site in sorted(largest)}


def _plain(name: str) -> str:
    """Matplotlib would read what lies between dollar signs as a formula."""
    return name.replace("$", r"\$")


def _png(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=110, metadata={"Software": None})
    return file.getvalue()
