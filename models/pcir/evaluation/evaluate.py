"""How well a bundle does on labelled data, measured through the scorer that is served."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pcir.data import Row
from pcir.errors import InputError
from pcir.evaluation.baseline import beats_baseline
from pcir.evaluation.metrics import MIN_SLIDES, auroc, auroc_interval, average_precision
from pcir.imaging.patches import Patch
from pcir.imaging.tissue import dark_share
from pcir.results import Result
from pcir.scorer import Scorer

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Outcome:
    row: Row
    result: Result
    dark_share: float | None


@dataclass(frozen=True, kw_only=True)
class Metrics:
    """One site's figures. Each is None where the labels cannot give it.

    Attributes:
        normal, anomalous: Labelled patches that were scored, which AUROC counts.
        auroc_interval: 95%, by resampling `interval_basis`. On patches it is too narrow.
        baseline_auroc: Of the share of dark pixels.
        false_alarm_rate, sensitivity: The share of normal and of anomalous `ok` patches flagged.
    """

    normal: int
    anomalous: int
    unlabelled: int
    background: int
    rejected: int
    calibrated: bool
    auroc: float | None = None
    auroc_interval: tuple[float, float] | None = None
    interval_basis: str | None = None
    average_precision: float | None = None
    baseline_auroc: float | None = None
    beats_baseline: bool | None = None
    false_alarm_rate: float | None
    sensitivity: float | None


@dataclass(frozen=True)
class Evaluation:
    model: str
    promised_false_alarm_rate: float
    sites: dict[str, Metrics]
    overall: Metrics
    format_version: int = 1


def score_rows(scorer: Scorer, rows: Iterable[Row]) -> list[Outcome]:
    outcomes = []
    for (row, patch, _), (result, _) in scorer.stream(rows):
        if result.status == "rejected":
            log.warning("Skipped %s: %s", row.path, result.message)
        baseline = float(dark_share(patch.pixels)) if isinstance(patch, Patch) else None
        outcomes.append(Outcome(row, result, baseline))
    return outcomes


def summarise(scorer: Scorer, outcomes: list[Outcome]) -> Evaluation:
    overall = _figures(outcomes)
    if not overall.normal + overall.anomalous:
        raise InputError(
            f"DATA has no readable, labelled patch ({overall.unlabelled} have no label and "
            f"{overall.rejected} cannot be read). Add a `label` column, or use `pcir score`."
        )
    sites = {
        site: _figures([outcome for outcome in outcomes if outcome.row.site == site])
        for site in sorted({outcome.row.site for outcome in outcomes})
    }
    return Evaluation(scorer.bundle.model, scorer.false_alarm_rate, sites, overall)


def _figures(outcomes: list[Outcome]) -> Metrics:
    scored = [outcome for outcome in outcomes if outcome.result.status != "rejected"]
    labelled = [outcome for outcome in scored if outcome.row.label is not None]
    anomalous = sum(outcome.row.label is True for outcome in labelled)
    return Metrics(
        normal=len(labelled) - anomalous,
        anomalous=anomalous,
        unlabelled=len(scored) - len(labelled),
        background=sum(outcome.result.status == "background" for outcome in scored),
        rejected=len(outcomes) - len(scored),
        calibrated=all(outcome.result.calibrated for outcome in outcomes),
        false_alarm_rate=_flagged_share(labelled, label=False),
        sensitivity=_flagged_share(labelled, label=True),
        **(_ranking(labelled) if 0 < anomalous < len(labelled) else {}),
    )


def _ranking(labelled: list[Outcome]) -> dict[str, Any]:
    scores = np.array([outcome.result.score for outcome in labelled])
    labels = np.array([outcome.row.label for outcome in labelled])
    groups = [f"{o.row.site}/{o.row.group}" for o in labelled if o.row.group]
    by_slide = len(groups) == len(labelled) and len(set(groups)) >= MIN_SLIDES
    units = np.unique(groups, return_inverse=True)[1] if by_slide else np.arange(len(labelled))
    model = auroc(scores, labels)
    baseline = auroc(np.array([outcome.dark_share for outcome in labelled]), labels)
    return {
        "auroc": model,
        "auroc_interval": auroc_interval(scores, labels, units),
        "interval_basis": "slides" if by_slide else "patches",
        "average_precision": average_precision(scores, labels),
        "baseline_auroc": baseline,
        "beats_baseline": beats_baseline(model, baseline),
    }


def _flagged_share(outcomes: list[Outcome], *, label: bool) -> float | None:
    flags = [
        bool(outcome.result.is_anomaly)
        for outcome in outcomes
        if outcome.row.label is label and outcome.result.status == "ok"
    ]
    return sum(flags) / len(flags) if flags else None


def as_table(evaluation: Evaluation) -> list[list[str]]:
    """A header and a row for each site, for the terminal and the report."""

    def show(value: float | None, form: str = ".3f") -> str:
        return "–" if value is None else format(value, form)

    named = list(evaluation.sites.items())
    if len(named) > 1:
        named.append(("all sites", evaluation.overall))
    header = "Site,Normal,Anomalous,AUROC,95% interval,Baseline,AP,False alarms,Sensitivity"
    return [header.split(",")] + [
        [
            site,
            str(figures.normal),
            str(figures.anomalous),
            show(figures.auroc),
            "–".join(map(show, figures.auroc_interval or [None])),
            show(figures.baseline_auroc),
            show(figures.average_precision),
            show(figures.false_alarm_rate, ".1%"),
            show(figures.sensitivity, ".1%"),
        ]
        for site, figures in named
    ]


def caveats(evaluation: Evaluation) -> list[str]:
    """What a reader of the table must not miss."""
    notes = [
        "Baseline: AUROC of the share of dark pixels. "
        f"Promised false alarms: {evaluation.promised_false_alarm_rate:.1%}."
    ]
    for site, figures in evaluation.sites.items():
        if figures.beats_baseline is False:
            notes.append(
                f"{site}: this does NOT beat the trivial baseline and chance by a clear margin."
            )
        if not figures.calibrated:
            notes.append(f"{site} is not calibrated, so its false alarms may be far from promised.")
    if any(figures.interval_basis == "patches" for figures in evaluation.sites.values()):
        notes.append(
            f"Without {MIN_SLIDES} slide ids, intervals resample patches and are too narrow."
        )
    if left_out := evaluation.overall.rejected + evaluation.overall.unlabelled:
        notes.append(f"{left_out} rows were unreadable or unlabelled, and are left out.")
    return notes
