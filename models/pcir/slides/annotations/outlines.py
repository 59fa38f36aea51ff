"""Outlines of any format, and what they make of tiles: which are used, and with which label."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pcir.data import Labels, meaning
from pcir.errors import InputError
from pcir.slides.tiling.grid import Grid, Numbers

NORMAL, ANOMALOUS, UNKNOWN, LEFT_OUT = range(4)
# The classes that `pcir slide` gives its tiles and regions.
FLAGGED, NOT_FLAGGED, ARTEFACT = "Flagged", "Not flagged", "Artefact"
VERDICTS = {FLAGGED.casefold(): True, NOT_FLAGGED.casefold(): False}

_REGION = frozenset({"region", "roi", "region of interest", "include", "tissue"})
_EXCLUDED = frozenset(
    {"ignore", "exclude", "excluded", "exclusion", "artefact", "artifact", "ink", "fold", "blur"}
)
_INTENSITY = re.compile(r"(?i)positive|negative|[123]\+")  # QuPath appends these to any class.

Geometry = Any  # One of shapely's, which is imported when it is first needed.


class Outline(NamedTuple):
    """A labelled multipolygon in full-resolution pixels. A point's or a line's area is empty."""

    name: str  # Its class, with colons between the parts of a derived one. It may be empty.
    area: Geometry
    is_prediction: bool = False  # `pcir slide` gave it this class, and nobody has changed that.

    @property
    def parts(self) -> list[str]:
        """The parts of its class, such as "Stroma" and "Tumor"."""
        return [part.strip() for part in self.name.split(":")]

    @property
    def is_region(self) -> bool:
        """Whether only the tiles inside count."""
        return self.name.casefold().removesuffix("*") in _REGION

    @property
    def is_exclusion(self) -> bool:
        """Whether the tiles inside are left out. QuPath ignores classes that end in an asterisk."""
        is_ignored = any(part.endswith("*") or part.casefold() in _EXCLUDED for part in self.parts)
        return is_ignored and not self.is_region and not self.is_prediction


@dataclass(frozen=True)
class Annotations:
    """A slide's outlines, in full-resolution pixels from the corner of its bounds."""

    path: Path | None = None
    outlines: Sequence[Outline] = ()
    digest: str | None = None

    def allowed_tiles(self, grid: Grid) -> NDArray[np.bool_]:
        """Return for each tile whether it is in a region, if there is one, and not excluded."""
        areas = [outline for outline in self.outlines if outline.area]
        in_region = np.full(grid.shape, not any(one.is_region for one in areas), np.float32)
        excluded = np.zeros(grid.shape, np.float32)
        for outline in (one for one in areas if one.is_region or one.is_exclusion):
            numbers, share = _cover(grid, outline.area)
            (in_region if outline.is_region else excluded).flat[numbers] += share
        if not (in_region >= 0.5).any():
            raise InputError(
                f"{self.path}: its regions are too small to hold half of any tile, which is "
                f"{grid.width}×{grid.height} pixels of this slide. Draw a larger one."
            )
        return (in_region >= 0.5) & (excluded <= 0.1)

    def label_tiles(
        self, grid: Grid, diagnosis: bool | None, labels: Labels, skipped: Counter[str]
    ) -> tuple[NDArray[np.int8], bool | None]:
        """Return each tile's label, and the diagnosis, which an anomalous outline implies."""
        allowed, labelled = self.allowed_tiles(grid), list(self._labelled(labels, skipped))
        has_lesion = any(label for _, label in labelled)
        if diagnosis is False:
            if has_lesion:
                raise InputError(
                    f"{self.path} marks anomalous tissue, and its slide is labelled normal. "
                    "Correct one of them."
                )
            return np.where(allowed, NORMAL, np.int8(LEFT_OUT)), False
        tiles = np.full(allowed.size, UNKNOWN, np.int8)
        is_touched = np.zeros(tiles.shape, bool)  # By tissue that is not known to be normal.
        areas = [(_filled(area), area, label) for area, label in labelled if area]
        # Where outlines nest, the smaller one says more.
        for filled, area, label in sorted(areas, key=lambda one: -one[0].area):
            numbers, share = _cover(grid, area)
            if label is False:
                is_clear = (share > 0.99) | ((share >= 0.5) & ~is_touched[numbers])
                tiles[numbers[share >= 0.5]] = UNKNOWN
                tiles[numbers[is_clear]] = NORMAL
                continue
            # A hole in a lesion may be necrosis, so it is normal only if it is outlined as such.
            within = numbers if filled.equals(area) else _cover(grid, filled)[0]
            is_touched[within] = True
            tiles[within[tiles[within] != ANOMALOUS]] = UNKNOWN
            if label:  # It takes half of the tile, or half of a lesion that is smaller than a tile.
                whole = min(1, area.area / (grid.width * grid.height))
                tiles[numbers[share >= 0.5 * whole]] = ANOMALOUS
        return np.where(allowed, tiles.reshape(grid.shape), LEFT_OUT), has_lesion or diagnosis

    def _labelled(
        self, labels: Labels, skipped: Counter[str]
    ) -> Iterator[tuple[Geometry, bool | None]]:
        for outline in self.outlines:
            name = outline.name.casefold()
            if outline.is_region or outline.is_exclusion or name == ARTEFACT.casefold():
                continue
            if outline.is_prediction and not labels.is_named(NOT_FLAGGED):
                skipped[f'the model\'s own classes (see --normal "{NOT_FLAGGED}")'] += 1
            elif name in VERDICTS:
                yield outline.area, VERDICTS[name]
            # A point or a line may be any remark, and counts only if it marks a lesion.
            elif outline.area or any(map(meaning, outline.parts)):
                skipped["outlines without a class"] += not name
                yield outline.area, self._read_class(outline, labels)

    def _read_class(self, outline: Outline, labels: Labels) -> bool | None:
        """A derived class is anomalous if any part is, and normal only if all of them are."""
        if labels.is_named(outline.name):
            return False
        first, *rest = outline.parts
        parts = [first, *(part for part in rest if not _INTENSITY.fullmatch(part))]
        if any(meaning(part) and not labels.is_named(part) for part in parts):
            return True
        with suppress(InputError):
            return max(map(labels.parse, parts), key=[False, None, True].index)
        raise InputError(
            f'{self.path}: class "{outline.name[:80]}" is neither normal nor anomalous. Use '
            "Tumor, Normal, Region* or Ignore*, or name the normal classes with --normal."
        )


def _filled(area: Geometry) -> Geometry:
    """The area without its holes."""
    import shapely

    return shapely.union_all(shapely.polygons(shapely.get_exterior_ring(shapely.get_parts(area))))


def _cover(grid: Grid, area: Geometry) -> tuple[Numbers, NDArray[np.float64]]:
    """The tiles that an area overlaps, and the share of each that it covers."""
    import shapely

    first, last = (np.reshape(area.bounds, (2, 2)) // (grid.width, grid.height)).astype(int)
    # One more is taken, as the last tile moves back to fit the slide.
    columns, rows = map(np.arange, first.clip(0), np.minimum(last + 2, grid.shape[::-1]))
    numbers = (rows[:, None] * grid.shape[1] + columns).ravel()
    share = np.zeros(len(numbers))
    shapely.prepare(area)
    for start in range(0, len(numbers), 2**14):  # Each box is an object, of about 500 bytes.
        boxes = shapely.box(*grid.edges(numbers[start : start + 2**14]))
        part = shapely.contains(area, boxes).astype(float)
        edge = shapely.intersects(area, boxes) & (part == 0)
        part[edge] = shapely.area(shapely.intersection(boxes[edge], area))
        part[edge] /= grid.width * grid.height
        share[start : start + len(part)] = part
    return numbers[share > 0], share[share > 0]
