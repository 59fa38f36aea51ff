"""Labelled rows beside what the served scorer says of them."""

import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from pcir.bundle.fingerprints import pixel_hash
from pcir.calibration.conformal import Calibration
from pcir.data import TRAIN, Row
from pcir.evaluation.metrics import MIN_SLIDES, Flags, Units, Values
from pcir.imaging.colour import colour_statistics
from pcir.imaging.patches import Patch
from pcir.results import Result
from pcir.scorer import Scorer

log = logging.getLogger(__name__)

Key = TypeVar("Key", bound=Hashable)
Basis = Literal["slides", "patches"]


@dataclass(frozen=True, slots=True)
class Outcome:
    """One row and its result.

    Attributes:
        colours: Its `colour_statistics`, if it could be read.
        fitted: Whether the model was fitted on this patch. For a bundle that does not record its
            patches, whether the row is in the training split.
        repeated: Whether an earlier row had the same pixels.
    """

    row: Row
    result: Result
    colours: NDArray[np.float32] | None = None
    fitted: bool = False
    repeated: bool = False


def score_rows(scorer: Scorer, rows: Iterable[Row]) -> list[Outcome]:
    """Score rows in order. One that cannot be read is reported, and kept as `rejected`."""
    outcomes, fitted, seen = [], scorer.bundle.fitted_hashes(), set()
    for prepared, scored in scorer.stream(rows):
        row, patch, result = prepared.row, prepared.patch, scored.result
        if result.status == "rejected" or not isinstance(patch, Patch):
            log.warning("Skipped %s: %s", row.path, result.message)
            outcomes.append(Outcome(row, result))
            continue
        digest = pixel_hash(patch.pixels)
        was_fitted = row.split == TRAIN if fitted is None else digest in fitted
        repeated = result.status == "ok" and digest in seen
        outcomes.append(Outcome(row, result, colour_statistics(patch.pixels), was_fitted, repeated))
        seen.add(digest)
    return outcomes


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


def calibration_notes(counts: Mapping[str, int], whose: str) -> list[str]:
    """Say what `calibrated_on` found."""
    return [
        f"{site}: about {count:,} of these patches set {whose} threshold, so they meet the "
        "promised false-positive rate by construction. Measure it on other slides."
        for site, count in counts.items()
    ]


def group_by(outcomes: Iterable[Outcome], key: Callable[[Row], Key]) -> dict[Key, list[Outcome]]:
    """Gather outcomes by a key of their rows, in order of first appearance."""
    groups = defaultdict(list)
    for outcome in outcomes:
        groups[key(outcome.row)].append(outcome)
    return dict(groups)


def by_site(outcomes: Iterable[Outcome]) -> dict[str, list[Outcome]]:
    """Gather outcomes by site, in alphabetical order."""
    return dict(sorted(group_by(outcomes, lambda row: row.site).items()))


def labelled(outcomes: Iterable[Outcome]) -> list[Outcome]:
    """Keep the outcomes that have both a label and a score."""
    return [o for o in outcomes if o.row.label is not None and o.result.score is not None]


def scores_and_labels(outcomes: Sequence[Outcome]) -> tuple[Values, Flags]:
    """Return the columns of `labelled` outcomes that metrics take."""
    scores = np.array([outcome.result.score for outcome in outcomes], float)
    return scores, np.array([outcome.row.label for outcome in outcomes], bool)


def resampling_units(outcomes: Sequence[Outcome]) -> tuple[Units, Basis]:
    """Number each outcome's patient or slide, or the patch itself if it has none or they are few.

    The basis is "patches" if any patch stands alone.
    """
    groups = [(o.row.site, o.row.group) if o.row.group else None for o in outcomes]
    numbers = {group: number for number, group in enumerate(sorted(set(filter(None, groups))))}
    if len(numbers) < MIN_SLIDES:
        return np.arange(len(outcomes)), "patches"
    units = [numbers[g] if g else len(numbers) + index for index, g in enumerate(groups)]
    return np.array(units), "slides" if all(groups) else "patches"
