"""The figures of one site, or of all sites together."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pcir.evaluation import metrics
from pcir.evaluation.baseline import beats_baseline, best_baseline
from pcir.evaluation.cases import Case, CaseMetrics, case_metrics, patient_cases
from pcir.evaluation.metrics import Interval
from pcir.evaluation.outcomes import Basis, Outcome, labelled, resampling_units, scores_and_labels


@dataclass(frozen=True, kw_only=True)
class Metrics:
    """A model's figures on some patches. Each is None where the labels cannot give it.

    Attributes:
        normal, anomalous: Labelled patches that were scored, which AUROC counts.
        fitted: Patches that the model was fitted on.
        withheld: Rows whose labels would bias the figures, and so do not count, by reason.
        missed_as: Anomalous patches that could never be flagged, by cause, such as `background`.
        repeated: Patches with the same pixels as an earlier one.
        interval_basis: What the 95% intervals resample. On patches they are too narrow.
        interval_slides: On slides, how many patients or slides hold the rarer label.
        baseline: The colour statistic with the highest AUROC on these patches.
        specificity_at_90, specificity_at_95: At the thresholds that give that sensitivity here.
        false_alarm_rate, sensitivity: The share flagged of the normal `ok` patches, and of all the
            anomalous ones.
        slides, patients: The figures of whole slides and patients, where DATA names them.
    """

    normal: int
    anomalous: int
    unlabelled: int
    background: int
    rejected: int
    resized: int
    fitted: int
    repeated: int
    withheld: dict[str, int]
    missed_as: dict[str, int]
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
            "a slide's id on every row."
        )
    if few := [site for site, own in sites.items() if 0 < (own.interval_slides or 0) < least]:
        notes.append(
            f"At {', '.join(few)}, intervals may be too narrow: all the normal or all the "
            f"anomalous patches are from fewer than {least} patients or slides."
        )
    return notes


def label_notes(own: Metrics) -> list[str]:
    """Return notes on the labels that were not counted, and on misses that have another cause."""
    return [
        f"{count:,} labelled rows are {reason}, so their labels do not count. --force counts them."
        for reason, count in own.withheld.items()
    ] + [
        f"{count:,} of {own.anomalous:,} anomalous patches count as missed, since they were "
        f"never judged. The cause: {cause}."
        for cause, count in own.missed_as.items()
    ]


def measure_outcomes(outcomes: Sequence[Outcome], slides: Sequence[Case]) -> Metrics:
    """Measure some patches, and the `slide_cases` that they make."""
    known = labelled(outcomes)
    scores, labels = scores_and_labels(known)
    units, basis = resampling_units(known)
    is_ok = np.array([outcome.result.status == "ok" for outcome in known], bool)
    flags = np.array([outcome.result.is_anomaly for outcome in known], bool)
    false_positives = metrics.rate(flags, is_ok & ~labels, units, scores)
    found = metrics.rate(flags, labels, units, scores)
    withheld = Counter(outcome.withheld for outcome in outcomes if outcome.withheld)
    unjudged = (o for o in known if o.row.label and o.result.status != "ok")
    counted = Metrics(
        normal=int((~labels).sum()),
        anomalous=int(labels.sum()),
        unlabelled=sum(
            o.row.label is None and o.result.score is not None and not o.withheld for o in outcomes
        ),
        background=sum(outcome.result.status == "background" for outcome in outcomes),
        rejected=sum(outcome.result.status == "rejected" for outcome in outcomes),
        resized=sum((o.result.message or "").startswith("resized from") for o in outcomes),
        fitted=sum(outcome.fitted for outcome in outcomes),
        repeated=sum(outcome.repeated for outcome in outcomes),
        withheld=dict(withheld),
        missed_as=dict(Counter(o.row.unscored or o.result.status for o in unjudged)),
        calibrated=all(outcome.result.calibrated for outcome in outcomes),
        interval_basis=basis if known else None,
        interval_slides=metrics.units_of_rarer(labels, units) if basis == "slides" else None,
        false_alarm_rate=false_positives[0],
        false_alarm_rate_interval=false_positives[1],
        sensitivity=found[0],
        sensitivity_interval=found[1],
        slides=case_metrics(slides),
        patients=case_metrics(patient_cases(slides)),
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
