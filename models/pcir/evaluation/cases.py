"""From scored patches to slides and patients, which are what a laboratory diagnoses."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from pcir.calibration.conformal import Calibration
from pcir.calibration.slide_score import slide_score
from pcir.evaluation.metrics import MIN_SLIDES, Interval, auroc, auroc_interval, specificity_at
from pcir.evaluation.outcomes import Outcome, group_by


@dataclass(frozen=True, kw_only=True)
class Case:
    """A slide, or a patient, whose `slide` is then None.

    Attributes:
        label: The diagnosis, or else whether any labelled patch is anomalous.
        score: The slide score of `pcir slide`. A patient has that of their highest slide.
        patches, flagged: Its `ok` patches, and those of them that were flagged.
    """

    site: str
    patient: str | None
    slide: str | None
    label: bool | None
    score: float
    patches: int
    flagged: int


@dataclass(frozen=True, kw_only=True)
class CaseMetrics:
    """How well labelled slides or patients are ranked. The interval needs 5 of each label."""

    normal: int
    anomalous: int
    auroc: float | None = None
    auroc_interval: Interval | None = None
    specificity_at_90: float | None = None
    specificity_at_95: float | None = None


def slide_cases(outcomes: Iterable[Outcome], calibration: Calibration) -> list[Case]:
    """Score each slide that has an id and some tissue."""
    tissue = (o for o in outcomes if o.row.slide and o.result.status == "ok")
    slides = group_by(tissue, lambda row: (row.site, row.patient, row.slide))
    return [_slide_case(own, calibration) for own in slides.values()]


def patient_cases(slides: Iterable[Case]) -> list[Case]:
    """Join the slides of each patient who has an id."""
    patients = defaultdict(list)
    for slide in slides:
        if slide.patient:
            patients[slide.site, slide.patient].append(slide)
    return [
        Case(
            site=site,
            patient=patient,
            slide=None,
            label=_any_anomalous(slide.label for slide in own),
            score=max(slide.score for slide in own),
            patches=sum(slide.patches for slide in own),
            flagged=sum(slide.flagged for slide in own),
        )
        for (site, patient), own in patients.items()
    ]


def case_metrics(cases: Iterable[Case]) -> CaseMetrics | None:
    """Measure the ranking of the labelled cases, if there are any."""
    known = [case for case in cases if case.label is not None]
    if not known:
        return None
    scores, labels = np.array([c.score for c in known]), np.array([c.label for c in known])
    normal, anomalous = int((~labels).sum()), int(labels.sum())
    if not (normal and anomalous):
        return CaseMetrics(normal=normal, anomalous=anomalous)
    people = [f"{case.site}/{case.patient or case.slide}" for case in known]
    units = np.unique(people, return_inverse=True)[1]
    is_enough = min(normal, anomalous) >= MIN_SLIDES
    return CaseMetrics(
        normal=normal,
        anomalous=anomalous,
        auroc=auroc(scores, labels),
        auroc_interval=auroc_interval(scores, labels, units) if is_enough else None,
        specificity_at_90=specificity_at(scores, labels, 0.90),
        specificity_at_95=specificity_at(scores, labels, 0.95),
    )


def _slide_case(outcomes: Sequence[Outcome], calibration: Calibration) -> Case:
    first = outcomes[0].row
    scores = np.array([outcome.result.score for outcome in outcomes], np.float32)
    positions = [outcome.row.position for outcome in outcomes]
    from_patches = _any_anomalous(outcome.row.label for outcome in outcomes)
    return Case(
        site=first.site,
        patient=first.patient,
        slide=first.slide,
        label=from_patches if first.slide_label is None else first.slide_label,
        score=slide_score(
            scores, None if None in positions else np.array(positions), calibration.of(first.site)
        ),
        patches=len(outcomes),
        flagged=sum(bool(outcome.result.is_anomaly) for outcome in outcomes),
    )


def _any_anomalous(labels: Iterable[bool | None]) -> bool | None:
    return max((label for label in labels if label is not None), default=None)
