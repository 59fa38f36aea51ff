"""Scoring one slide's tiles, and its quality verdict."""

from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from enum import IntEnum
from importlib import import_module
from threading import Semaphore
from typing import Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from pcir.data import Row
from pcir.drift import RunningSum, SlideCheck
from pcir.errors import InputError
from pcir.imaging.patches import Patch
from pcir.parallel import INFERENCE_THREADS, available_cores, batched, map_ahead
from pcir.progress import track
from pcir.scorer import Assess, Prepared, Scored, Scorer
from pcir.slides.tiling.grid import Grid, Numbers
from pcir.slides.tiling.tissue_mask import Tile, TissueMask, readers

Quality = Literal["ok", "warning", "unusable", "failed"]  # From the best to the worst.


class TileState(IntEnum):
    """What became of a tile of the grid."""

    NO_TISSUE = 0
    NOT_FLAGGED = 1
    FLAGGED = 2
    INK = 3
    BLUR = 4
    REJECTED = 5
    MISSING = 6  # Only counted: the tile itself is rejected, with that as its cause.


# The shares of a slide's tiles from which it gets a warning, and is unusable. A pen ring on the
# glass can be most of the tiles and harm none of the tissue.
_LIMITS = {
    TileState.INK: ("ink", "inked", 0.05, 0.9),
    TileState.BLUR: ("blur", "out of focus", 0.1, 0.5),
    TileState.REJECTED: ("rejected", "rejected", 0.01, 0.5),
    TileState.MISSING: ("missing", "missing or zeroed in the file", 1e-9, 0.1),
}
_MISSING = "its pixels are missing or zeroed in the file"


class Verdict(NamedTuple):
    """Whether a slide's scores can be trusted, and why not."""

    quality: Quality
    causes: list[str]
    message: str | None


@dataclass
class TileScores:
    """Every tile's result, in arrays of the grid's shape, and what drift monitoring needs."""

    grid: Grid
    states: NDArray[np.uint8]
    scores: NDArray[np.float32]
    p_values: NDArray[np.float64]
    messages: dict[int, str | None]  # Why each rejected tile was, by its number.
    sums: RunningSum = field(default_factory=RunningSum)

    def numbers(self, *states: TileState) -> Numbers:
        """Return the tiles that are in any of these states, row by row."""
        return np.flatnonzero(np.isin(self.states, states))

    def usable(self) -> tuple[NDArray[np.float32], NDArray[np.intp]]:
        """Return the scores and positions of the tiles whose status is `ok`."""
        numbers = self.numbers(TileState.NOT_FLAGGED, TileState.FLAGGED)
        return self.scores.flat[numbers], self.grid.positions(numbers)

    def counts(self) -> Counter[TileState]:
        """Count the tiles of tissue in each state."""
        counts = Counter({state: int((self.states == state).sum()) for state in TileState if state})
        counts[TileState.MISSING] = list(self.messages.values()).count(_MISSING)
        counts[TileState.REJECTED] -= counts[TileState.MISSING]
        return counts


def score_tiles(
    scorer: Scorer,
    mask: TissueMask,
    allowed: NDArray[np.bool_],
    site: str,
    *,
    slide: str | None = None,
    assess: Assess | None = None,
    check_cancelled: Callable[[], None] = lambda: None,
) -> TileScores:
    """Score the allowed tiles of tissue, a batch on each thread. `slide` is their id."""
    grid = mask.grid
    name = grid.slide.path.name
    if mask.stained.any() and not allowed.any():
        raise InputError(
            f"{grid.slide.path}'s annotations leave no tile to score. A region must cover half of "
            f"a tile, which is {grid.side * grid.mpp:.0f} µm a side."
        )
    missing = mask.missing & allowed
    states = np.where(missing, TileState.REJECTED, TileState.NO_TISSUE).astype(np.uint8)
    messages: dict[int, str | None] = dict.fromkeys(np.flatnonzero(missing).tolist(), _MISSING)
    scores, p_values = np.zeros(grid.shape, np.float32), np.zeros(grid.shape)
    found = TileScores(grid, states, scores, p_values, messages)

    # The CPU's runtime slices a batch itself, and the statistics are cheaper for a large one.
    is_on_cpu = scorer.runtime.name == "cpu" and not assess
    step = scorer.bulk_size if is_on_cpu else scorer.runtime.max_batch
    threads = available_cores() if is_on_cpu else readers() + 1
    inference = Semaphore(threads if is_on_cpu else 1 if assess else INFERENCE_THREADS)

    def predict(numbers: list[int]) -> RunningSum:
        check_cancelled()
        tiles, scored = mask.read(numbers), list[Scored]()
        for part in batched((tile.pixels for tile in tiles), step):
            prepared = [Prepared(Row(name, one, site, slide=slide), Patch(one)) for one in part]
            with inference:
                check_cancelled()
                scored += (assess or scorer.assess)(prepared)
        observations = (_record(found, *pair) for pair in zip(tiles, scored, strict=True))
        return RunningSum.of([one for one in observations if one is not None])

    numbers = grid.reading_order(np.flatnonzero(mask.stained & allowed)).tolist()
    batches = batched(track(numbers, name, len(numbers)), scorer.bulk_size)
    with closing(map_ahead(predict, batches, threads)) as sums:
        for batch in sums:
            import_module("scipy.special")  # The drift report needs it, when a core would idle.
            found.sums += batch
    return found


def quality_verdict(counts: Counter[TileState], check: SlideCheck) -> Verdict:
    """Join the shares of spoilt tiles with drift monitoring's check of the slide's tissue."""
    if not (total := counts.total()):
        return Verdict("unusable", ["background"], "No stained tissue was found.")
    qualities: list[Quality] = ["ok"]
    causes, sentences = [], []
    for state, (cause, words, warning, unusable) in _LIMITS.items():
        if (share := counts[state] / total) >= warning:
            qualities.append("unusable" if share >= unusable else "warning")
            causes.append(cause)
            amount = f"{share:.0%}" if share >= 0.01 else f"{counts[state]:,}"
            sentences.append(f"{amount} of the tiles are {words}, and cannot be flagged.")
    if not counts[TileState.FLAGGED] + counts[TileState.NOT_FLAGGED]:
        qualities.append("unusable")
    if counts[TileState.INK] < total:
        qualities.append(check.quality)
        causes += check.causes
        sentences += filter(None, [check.message])
    worst = max(qualities, key=get_args(Quality).index)
    return Verdict(worst, causes, " ".join(sentences) or None)


def _record(found: TileScores, tile: Tile, scored: Scored) -> NDArray[np.floating] | None:
    """Enter a tile's result, and return what it adds to drift."""
    (result, observation), number = scored, tile.number
    if result.score is None:
        found.states.flat[number], found.messages[number] = TileState.REJECTED, result.message
    if observation is None:  # It was rejected, or is bare glass.
        return None
    found.scores.flat[number], found.p_values.flat[number] = result.score, result.p_value
    if tile.artefact == "ink":
        # It counts by its share. In the drift check, a pen ring would pass for a change of stain.
        found.states.flat[number] = TileState.INK
        return None
    if tile.artefact == "blur":
        found.states.flat[number] = TileState.BLUR
        return np.append(observation[:-1], 0)  # The last number says whether it was flagged.
    found.states.flat[number] = TileState.FLAGGED if result.is_anomaly else TileState.NOT_FLAGGED
    return observation
