"""The tiles of a slide that are fit to learn from, with their labels."""

from collections import Counter
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from pcir.data import Labels
from pcir.errors import InputError
from pcir.progress import track
from pcir.slides.annotations.outlines import ANOMALOUS, NORMAL, UNKNOWN, Annotations
from pcir.slides.tiling.grid import Grid, spread_order
from pcir.slides.tiling.tissue_mask import Tile, find_tissue


@dataclass
class TileSelection:
    """Reads a slide's tiles of tissue, without artefacts and within its annotations.

    Attributes:
        diagnosis: The slide's. An anomalous outline implies one, if none was given.
        skipped: How many tiles were passed over, by reason. It is complete once they are read.
        missed: After a whole pass, why each anomalous tile that was not given was not.
    """

    grid: Grid
    annotations: Annotations
    diagnosis: bool | None
    labels: Labels
    skipped: Counter[str] = field(default_factory=Counter)
    missed: dict[int, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._allowed = self.annotations.allowed_tiles(self.grid)
        self._labels, self.diagnosis = self.annotations.label_tiles(
            self.grid, self.diagnosis, self.labels, self.skipped
        )

    def tiles(
        self, limit: int | None = None, *, whole: bool = False
    ) -> Generator[tuple[Tile, bool | None]]:
        """Yield up to `limit` tiles of each label, in an order whose every beginning is even.

        The rest of a slide whose lesions are outlined may hold no lesion, so it cannot stand for
        the diagnosis in training. It is given only with `whole`.
        """
        mask = find_tissue(self.grid)
        if (mask.missing & self._allowed).any():
            raise InputError(f"{self.grid.slide.path} has missing tiles. Copy or scan it again.")
        lesions = np.flatnonzero(self._allowed & (self._labels == ANOMALOUS))
        self.missed = dict.fromkeys(lesions.tolist(), "background")
        # The labels are sampled apart, so that a small lesion is not missed.
        for code, label in ((NORMAL, False), (ANOMALOUS, True), (UNKNOWN, None)):
            group = mask.stained & self._allowed & (self._labels == code)
            if label is None and len(lesions) and not whole:
                self.skipped["unannotated tiles of outlined slides"] += int(group.sum())
                continue
            every = np.flatnonzero(group)
            numbers = self.grid.reading_order(every) if limit is None else spread_order(group)
            with closing(mask.tiles(numbers)) as tiles:
                total = min(len(numbers), limit or len(numbers))
                sound = islice(filter(self._is_sound, tiles), limit)
                for tile in track(sound, self.grid.slide.path.name, total):
                    yield tile, label
        self.grid.slide.check_unchanged()

    def _is_sound(self, tile: Tile) -> bool:
        if self.missed.pop(tile.number, None) and tile.artefact:
            self.missed[tile.number] = "out of focus" if tile.artefact == "blur" else tile.artefact
        self.skipped["inked or blurred tiles"] += tile.artefact is not None
        return tile.artefact is None
