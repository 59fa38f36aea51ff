"""The tiles of a slide that are fit to learn from, with their labels."""

import logging
import os
import re
from collections import Counter
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import numpy as np

from pcir.data.labels import Labels, meaning
from pcir.errors import InputError
from pcir.progress import track
from pcir.slides.annotations import Annotations, TileLabel, read_label
from pcir.slides.sources.source import SlideSource
from pcir.slides.tiling.grid import Grid, spread_order
from pcir.slides.tiling.tissue_mask import Tile, find_tissue

log = logging.getLogger(__name__)


def read_diagnosis(source: SlideSource, labels: Labels) -> bool | None:
    """Return whether SLIDES calls the slide anomalous, or None if it does not say."""
    if not (source.diagnosis or source.annotations or source.box) and (hint := _hint(source.file)):
        log.warning(
            "%s has no label, so training counts all its tiles as normal, though %s. "
            "A slide manifest can give its label and annotations.",
            *(source.path, hint),
        )
    try:
        return read_label(source.diagnosis, labels)
    except InputError as error:
        raise InputError(f"{source.place or source.path}: {error}") from None


def _hint(file: Path) -> str | None:
    """A sign that an unlabelled slide is not normal, such as the name tumor_001.tif."""
    for name in (file.name.partition(".")[0], file.parent.name):
        if meaning(word := re.sub(r"[\W\d_]+", " ", name).strip()) and len(word) > 2:
            return f'it is named "{name}"'
    outlines = file.parent / f"{file.stem}.geojson"
    return f"{outlines.name} lies beside it" if os.path.exists(outlines) else None  # noqa: PTH110


@dataclass
class TileSelection:
    """Reads a slide's tiles of tissue, without artefacts and within its annotations.

    Attributes:
        is_anomalous: The slide's diagnosis, which an anomalous annotation implies.
        skipped: How many tiles were passed over, by reason. It is complete once they are read.
    """

    grid: Grid
    annotations: Annotations
    diagnosis: bool | None
    labels: Labels
    skipped: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self._allowed = self.annotations.allowed_tiles(self.grid)
        self._labels, self.is_anomalous = self.annotations.label_tiles(
            self.grid, self.diagnosis, self.labels
        )

    def tiles(
        self, limit: int | None = None, *, with_unknown: bool = False
    ) -> Generator[tuple[Tile, bool | None]]:
        """Yield each tile with its label.

        Args:
            limit: At most this many normal tiles, spread over the tissue, and as many anomalous.
            with_unknown: Include the tiles that may be anomalous, which must never be trained on.
        """
        mask = find_tissue(self.grid)
        wanted = mask.stained & self._allowed
        if not with_unknown:
            is_unknown = wanted & (self._labels == TileLabel.UNKNOWN)
            self.skipped["unannotated tiles of anomalous slides"] += int(is_unknown.sum())
            wanted &= ~is_unknown
        is_anomalous = self._labels == TileLabel.ANOMALOUS
        # Apart, so that a sample does not miss a small lesion.
        for group in (wanted & ~is_anomalous, wanted & is_anomalous):
            every = np.flatnonzero(group)
            numbers = self.grid.reading_order(every) if limit is None else spread_order(group)
            with closing(mask.tiles(numbers)) as tiles:
                total = min(len(numbers), limit or len(numbers))
                sound = islice(filter(self._is_sound, tiles), limit)
                for tile in track(sound, self.grid.slide.path.name, total):
                    yield tile, TileLabel(self._labels.item(tile.number)).value_for_row

    def _is_sound(self, tile: Tile) -> bool:
        self.skipped["inked or blurred tiles"] += tile.artefact is not None
        return tile.artefact is None
