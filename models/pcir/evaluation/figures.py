"""The figures of labelled patches, slides or patients, which are all measured in one way."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pcir.display import TextTable, number
from pcir.evaluation import metrics
from pcir.evaluation.metrics import Flags, Interval, Units, Values

_HEADINGS = {
    "auroc": ("AUROC", ".3f"),
    "average_precision": ("AP", ".3f"),
    "baseline_auroc": ("Baseline", ".3f"),
    "specificity_at_90": ("Spec. at 90% sens.", ".1%"),
    "specificity_at_95": ("at 95%", ".1%"),
    "set_aside_at_95": ("Set aside at 95% sens.", ".0%"),
    "false_alarm_rate": ("False-positive rate", ".1%"),
    "sensitivity": ("Sensitivity", ".1%"),
    "specificity": ("Specificity", ".1%"),
}


class Item(NamedTuple):
    """A labelled patch, slide or patient.

    Attributes:
        score: Minus infinity if it is missed at every threshold.
        is_anomaly: None if it counts in no rate.
        unit: Its patient or slide, where that is known. Intervals resample those whole.
    """

    label: bool
    score: float
    is_anomaly: bool | None
    unit: str | None


@dataclass(frozen=True, kw_only=True)
class Figures:
    """Each figure is None where the labels cannot give it. The intervals are of 95%.

    Attributes:
        specificity_at_90, specificity_at_95: At the thresholds that give that sensitivity here.
        set_aside_at_95: The share of all that lie under the second of those thresholds.
        false_alarm_rate, specificity, sensitivity: Of the model's own verdicts.
    """

    normal: int
    anomalous: int
    auroc: float | None = None
    auroc_interval: Interval | None = None
    average_precision: float | None = None
    specificity_at_90: float | None = None
    specificity_at_95: float | None = None
    set_aside_at_95: float | None = None
    set_aside_at_95_interval: Interval | None = None
    false_alarm_rate: float | None = None
    false_alarm_rate_interval: Interval | None = None
    specificity: float | None = None
    specificity_interval: Interval | None = None
    sensitivity: float | None = None
    sensitivity_interval: Interval | None = None


def columns(items: Sequence[Item]) -> tuple[Values, Flags, Units]:
    """Return the scores, labels and units that metrics take. An item with no unit stands alone."""
    names = [item.unit or str(index) for index, item in enumerate(items)]
    scores, labels = [item.score for item in items], [item.label for item in items]
    return np.array(scores), np.array(labels, bool), np.unique(names, return_inverse=True)[1]


def figures_of(items: Sequence[Item]) -> Figures:
    """Measure how well the items are ranked and flagged."""
    scores, labels, units = columns(items)
    is_judged = np.array([item.is_anomaly is not None for item in items], bool)
    flags = np.array([item.is_anomaly for item in items], bool)
    found: dict[str, Any] = {"normal": int((~labels).sum()), "anomalous": int(labels.sum())}
    for name, counted, label in (
        ("false_alarm_rate", flags, False),
        ("specificity", ~flags, False),
        ("sensitivity", flags, True),
    ):
        if (own := is_judged & (labels == label)).any():
            found[name] = float(counted[own].mean())
            found[f"{name}_interval"] = metrics.rate_interval(counted[own], units[own], scores[own])
    if labels.all() or not labels.any():
        return Figures(**found)
    set_aside, interval = metrics.set_aside_at(scores, labels, 0.95)
    return Figures(
        **found,
        auroc=metrics.auroc(scores, labels),
        auroc_interval=metrics.auroc_interval(scores, labels, units),
        average_precision=metrics.average_precision(scores, labels),
        specificity_at_90=metrics.specificity_at(scores, labels, 0.90),
        specificity_at_95=metrics.specificity_at(scores, labels, 0.95),
        set_aside_at_95=set_aside,
        set_aside_at_95_interval=interval,
    )


def figure_table(sites: Mapping[str, Sequence[Figures | None]], names: Sequence[str]) -> TextTable:
    """Lay out the named figures: of one model with their intervals, or of two as A → B.

    A site with none of them has no row.
    """
    table = [["Site", "Normal", "Anomalous", *(_HEADINGS[name][0] for name in names)]]
    for site, models in sites.items():
        if models[0] and any(getattr(own, name) is not None for own in models for name in names):
            counts = f"{models[0].normal:,}", f"{models[0].anomalous:,}"
            table.append([site, *counts, *(_cell(models, name) for name in names)])
    return table


def _cell(models: Sequence[Figures | None], name: str) -> str:
    interval = getattr(models[0], f"{name}_interval", None) if len(models) == 1 else None
    return " → ".join(number(getattr(own, name), _HEADINGS[name][1], interval) for own in models)
