"""From scored patches to slides and patients, which are what a laboratory diagnoses."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pcir.calibration.slide_score import slide_score, slide_verdict
from pcir.data import grouped
from pcir.evaluation.metrics import Item
from pcir.evaluation.outcomes import Outcome
from pcir.scorer import Scorer

_NOT_WHOLE = "Slides given as patches are ranked, and have no verdict. That needs the whole slides."


@dataclass(frozen=True, kw_only=True)
class Case:
    """A slide, or a patient, whose `slide` is then None.

    Attributes:
        label: The diagnosis. Without one it is anomalous if any patch is, and normal if all are.
        score: The slide score of `pcir slide`, or None with no usable tissue. A patient has that of
            their highest slide.
        is_anomaly: The verdict of `pcir slide`. A patient is flagged if any slide is.
        no_verdict: Why `is_anomaly` is None.
        patches, flagged: Its `ok` patches, and those of them that were flagged.
    """

    site: str
    patient: str | None
    slide: str | None
    label: bool | None
    score: float | None
    is_anomaly: bool | None
    no_verdict: str | None
    patches: int
    flagged: int


def slide_cases(outcomes: Iterable[Outcome], scorer: Scorer) -> list[Case]:
    """Judge each slide that has an id and a patch that could be read."""
    named = (o for o in outcomes if o.row.slide and o.result.status != "rejected")
    return [_slide_case(own, scorer) for own in grouped(named, lambda outcome: outcome.slide)]


def patient_cases(slides: Iterable[Case]) -> list[Case]:
    """Join the slides of each patient who has an id."""
    return [
        replace(
            max(own, key=_rank),
            slide=None,
            label=_any(slide.label for slide in own),
            is_anomaly=_any(slide.is_anomaly for slide in own),
            patches=sum(slide.patches for slide in own),
            flagged=sum(slide.flagged for slide in own),
        )
        for own in grouped((s for s in slides if s.patient), lambda s: (s.site, s.patient))
    ]


def case_items(cases: Iterable[Case]) -> list[Item]:
    """Return the labelled cases. With no usable tissue, an anomalous one counts as missed."""
    return [
        Item(
            case.label,
            _rank(case),
            case.is_anomaly if case.label or case.score is not None else None,
            f"{case.site}/{case.patient or case.slide}",
        )
        for case in cases
        if case.label is not None
    ]


def _slide_case(outcomes: Sequence[Outcome], scorer: Scorer) -> Case:
    first, calibration = outcomes[0].row, scorer.bundle.calibration
    on_grid = [outcome for outcome in outcomes if outcome.row.position]
    tissue = [outcome for outcome in on_grid or outcomes if outcome.result.status == "ok"]
    scores = np.array([outcome.result.score for outcome in tissue], np.float32)
    positions = np.array([outcome.row.position for outcome in tissue]) if on_grid else None
    score = slide_score(scores, positions, calibration.of(first.site)) if tissue else -np.inf
    verdict = slide_verdict(score, calibration, first.site, scorer.false_alarm_rate)
    diagnoses = [o.row.slide_label for o in outcomes if o.row.slide_label is not None]
    return Case(
        site=first.site,
        patient=first.patient,
        slide=first.slide,
        label=_any(diagnoses or (outcome.row.label for outcome in outcomes)),
        score=score if tissue else None,
        is_anomaly=verdict.is_anomaly if on_grid else None,
        no_verdict=verdict.message or (None if on_grid else _NOT_WHOLE),
        patches=len(tissue),
        flagged=sum(bool(outcome.result.is_anomaly) for outcome in tissue),
    )


def _rank(case: Case) -> float:
    return -np.inf if case.score is None else case.score


def _any(flags: Iterable[bool | None]) -> bool | None:
    """Return True if any flag is, False if all are, and otherwise None for unknown."""
    found = set(flags)
    return True if True in found else None if None in found else False
