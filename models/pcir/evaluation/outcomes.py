"""Labelled rows beside what the served scorer says of them."""

import logging
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from pcir.calibration.conformal import Calibration
from pcir.data import TRAIN, Row, grouped
from pcir.errors import InputError
from pcir.evaluation.metrics import Item
from pcir.imaging.colour import colour_statistics
from pcir.imaging.patches import Patch
from pcir.results import Result, Status
from pcir.scorer import Scorer
from pcir.sites.fit import pixel_hash

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Outcome:
    """One row and its result.

    Attributes:
        colours: Its `colour_statistics`, if it could be read.
        fitted: Whether the model was fitted on this patch. For a bundle that does not record its
            patches, whether the row is in the training split.
        repeated: Whether an earlier row had the same pixels.
        withheld: Why its label and diagnosis were taken out of `row`.
    """

    row: Row
    result: Result
    colours: NDArray[np.float32] | None = None
    fitted: bool = False
    repeated: bool = False
    withheld: str | None = None

    @property
    def slide(self) -> Hashable:
        """What tells its slide from all others. A patch with no slide's id stands alone."""
        row = self.row
        return (row.site, row.patient, row.slide) if row.slide else id(row)


def score_rows(scorer: Scorer, rows: Iterable[Row]) -> list[Outcome]:
    """Score rows in order. One that cannot be read is reported, and kept as `rejected`."""
    outcomes, fitted, seen = [], scorer.bundle.fitted_hashes(), set()
    for (row, patch, _), (result, _) in scorer.stream(rows):
        if result.status == "rejected" or not isinstance(patch, Patch):
            log.warning("Skipped %s: %s", row.path, result.message)
            outcomes.append(Outcome(row, result))
            continue
        if row.unscored:  # `pcir slide` would never have flagged it.
            status: Status = "background" if row.unscored == "background" else "artefact"
            result = replace(result, status=status, is_anomaly=False, message=row.unscored)
        digest = pixel_hash(patch.pixels)
        was_fitted = digest in fitted if fitted else row.split == TRAIN
        repeated = result.status == "ok" and digest in seen
        outcomes.append(Outcome(row, result, colour_statistics(patch.pixels), was_fitted, repeated))
        seen.add(digest)
    return outcomes


def without_biased_labels(*models: Sequence[Outcome]) -> list[list[Outcome]]:
    """Withhold the labels that would bias a figure, alike from each model's outcomes of some rows.

    Those are the labels chosen by score, and those of any slide that a model was fitted on.
    """
    fitted = {outcome.slide for own in models for outcome in own if outcome.fitted}

    def judged(outcome: Outcome) -> Outcome:
        row = outcome.row
        is_biased = row.is_selected or outcome.slide in fitted
        if row.is_unknown or outcome.result.score is None or not is_biased:
            return outcome
        reason = "chosen by score" if row.is_selected else "from slides of the training data"
        return replace(outcome, row=replace(row, label=None, slide_label=None), withheld=reason)

    kept = [list(map(judged, own)) for own in models]
    reasons = {outcome.withheld for outcome in kept[0] if outcome.withheld}
    if reasons and all(outcome.row.is_unknown for outcome in kept[0]):
        raise InputError(
            f"Every labelled row of DATA is {' or '.join(sorted(reasons))}, which would bias each "
            "figure. Use a random sample of other slides, or add --force."
        )
    return kept


def calibrated_on(outcomes: Iterable[Outcome], calibration: Calibration) -> dict[str, int]:
    """Estimate, for each site that has any, how many of these patches set its threshold.

    A calibration keeps only their scores. The tolerance lets about one other patch in a hundred
    match by chance, so a site is counted from five patches and a tenth of its normal ones.
    """
    found = {}
    for site, own in by_site(outcomes).items():
        known = np.unique(calibration.of(site).scores)
        scores = np.array(
            [o.result.score for o in own if o.result.status == "ok" and not o.row.label]
        )
        tolerance = np.median(np.diff(known)) / 200 if len(known) > 1 else 0
        above, below = (known.searchsorted(scores + end) for end in (tolerance, -tolerance))
        if (count := int((above > below).sum())) >= max(5, len(scores) / 10):
            found[site] = count
    return found


def by_site(outcomes: Iterable[Outcome]) -> dict[str, list[Outcome]]:
    """Gather outcomes by site, in alphabetical order."""
    return dict(sorted((own[0].row.site, own) for own in grouped(outcomes, lambda o: o.row.site)))


def labelled(outcomes: Iterable[Outcome]) -> list[Outcome]:
    """Keep the outcomes that have both a label and a score."""
    return [o for o in outcomes if o.row.label is not None and o.result.score is not None]


def patch_items(outcomes: Iterable[Outcome]) -> list[Item]:
    """Return the `labelled` outcomes. One that is not `ok` is a miss, and never a true negative."""
    items = []
    for row, result in ((outcome.row, outcome.result) for outcome in outcomes):
        if row.label is not None and result.score is not None:
            is_ok = result.status == "ok"
            score = -np.inf if row.label and not is_ok else result.score
            verdict = result.is_anomaly if is_ok or row.label else None
            items.append(Item(row.label, score, verdict, row.group and f"{row.site}/{row.group}"))
    return items
