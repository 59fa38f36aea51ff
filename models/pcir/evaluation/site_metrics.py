"""The figures of one site, or of all sites together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pcir.evaluation import metrics
from pcir.evaluation.baseline import beats_baseline, best_baseline
from pcir.evaluation.cases import CaseMetrics
from pcir.evaluation.metrics import Interval
from pcir.evaluation.outcomes import Basis, Outcome, labelled, resampling_units, scores_and_labels


@dataclass(frozen=True, kw_only=True)
class Metrics:
    """A model's figures on some patches. Each is None where the labels cannot give it.

    Attributes:
        normal, anomalous: Labelled patches that were scored, which AUROC counts.
        fitted: Patches that the model was fitted on, which flatter it.
        repeated: Patches with the same pixels as an earlier one.
        interval_basis: What the 95% intervals resample. On patches they are too narrow.
        interval_slides: On slides, how many patients or slides hold the rarer label.
        baseline: The colour statistic with the highest AUROC on these patches.
        specificity_at_90, specificity_at_95: At the thresholds that give that sensitivity here.
        false_alarm_rate, sensitivity: The share of normal and of anomalous `ok` patches flagged.
        slides, patients: The same ranking for whole slides and patients, where DATA names them.
    """

    normal: int
    anomalous: int
    unlabelled: int
    background: int
    rejected: int
    resized: int
    fitted: int
    repeated: int
    calibrated: bool
    auroc: float | None = None
    auroc_interval: Interval | None = None
    interval_basis: Basis | None = None
    interval_slides: int | None = None
    average_precision: float | None = None
    specificity_at_90: float | None = None
    specificity_at_95: float | None = None
    baseline: str | None = None
    baseline_auroc: float | None = None
    beats_baseline: bool | None = None
    false_alarm_rate: float | None
    false_alarm_rate_interval: Interval | None
    sensitivity: float | None
    sensitivity_interval: Interval | None
    slides: CaseMetrics | None = None
    patients: CaseMetrics | None = None


def narrow_intervals(sites: Mapping[str, Metrics]) -> list[str]:
    """Return notes that name the sites whose intervals miss how much slides differ."""
    least, notes = metrics.MIN_SLIDES, []
    if on_patches := [site for site, own in sites.items() if own.interval_basis == "patches"]:
        notes.append(
            f"At {', '.join(on_patches)}, intervals resample patches and are too narrow: they need "
            f"{least} slides, and an id on every row."
        )
    if few := [site for site, own in sites.items() if 0 < (own.interval_slides or 0) < least]:
        notes.append(
            f"At {', '.join(few)}, intervals are too narrow: all the normal or all the anomalous "
            f"patches are from fewer than {least} patients or slides."
        )
    return notes


def patch_metrics(outcomes: Sequence[Outcome]) -> Metrics:
    """Measure all that `Metrics` holds but for slides and patients."""
    known = labelled(outcomes)
    scores, labels = scores_and_labels(known)
    units, basis = resampling_units(known)
    has_slides = len(np.unique(units)) < len(units)
    is_ok = np.array([outcome.result.status == "ok" for outcome in known], bool)
    flags = np.array([outcome.result.is_anomaly for outcome in known], bool)

    def flagged(among: metrics.Flags) -> tuple[float | None, Interval | None]:
        if not among.any():
            return None, None
        slides = units[among] if has_slides else None
        return float(flags[among].mean()), metrics.rate_interval(flags[among], slides)

    false_positives, found = flagged(is_ok & ~labels), flagged(is_ok & labels)
    rejected = sum(outcome.result.status == "rejected" for outcome in outcomes)
    counted = Metrics(
        normal=int((~labels).sum()),
        anomalous=int(labels.sum()),
        unlabelled=len(outcomes) - rejected - len(known),
        background=sum(outcome.result.status == "background" for outcome in outcomes),
        rejected=rejected,
        resized=sum((o.result.message or "").startswith("resized from") for o in outcomes),
        fitted=sum(outcome.fitted for outcome in outcomes),
        repeated=sum(outcome.repeated for outcome in outcomes),
        calibrated=all(outcome.result.calibrated for outcome in outcomes),
        interval_basis=basis if known else None,
        interval_slides=metrics.units_of_rarer(labels, units) if basis == "slides" else None,
        false_alarm_rate=false_positives[0],
        false_alarm_rate_interval=false_positives[1],
        sensitivity=found[0],
        sensitivity_interval=found[1],
    )
    if not (counted.normal and counted.anomalous):
        return counted
    auroc = metrics.auroc(scores, labels)
    baseline = best_baseline(np.array([outcome.colours for outcome in known]), labels)
    return replace(
        counted,
        auroc=auroc,
        auroc_interval=metrics.auroc_interval(scores, labels, units),
        average_precision=metrics.average_precision(scores, labels),
        specificity_at_90=metrics.specificity_at(scores, labels, 0.90),
        specificity_at_95=metrics.specificity_at(scores, labels, 0.95),
        baseline=baseline.name,
        baseline_auroc=baseline.auroc,
        beats_baseline=beats_baseline(auroc, baseline.auroc),
    )
