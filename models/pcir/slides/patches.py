"""Slides as rows of patches, so that train, calibrate and evaluate take them as they take DATA."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pcir.calibration.slide_score import slide_score
from pcir.data import (
    TILES_RECORD,
    UNDECLARED,
    Dataset,
    Declared,
    Labels,
    Row,
    describe_skipped,
    open_data,
)
from pcir.data.files import read_json
from pcir.errors import InputError
from pcir.imaging.decode import ReadFailure
from pcir.scorer import Scorer
from pcir.slides.annotations import TileLabel, read_annotations
from pcir.slides.readers import Box, IccPolicy, Slide, open_slide
from pcir.slides.resolution import check_mpp
from pcir.slides.results.records import folder_name
from pcir.slides.score import score_tiles
from pcir.slides.selection import TileSelection
from pcir.slides.sources import SlideList, Slides, SlideSource, is_slides, list_slides
from pcir.slides.sources.detection import is_patch
from pcir.slides.sources.source import tile_path
from pcir.slides.tiling.grid import Grid
from pcir.slides.tiling.tissue_mask import find_tissue

log = logging.getLogger(__name__)

DEFAULT_MPP = 1.0
SAMPLED_TILES = 1000  # Of each slide. More slides help a model more than more tiles of one.

_OPEN_SLIDES = 256


@dataclass(frozen=True, slots=True)
class SlideTile:
    """A tile inside a slide, read when its pixels are wanted. It is an `ImageSource`."""

    source: SlideSource
    icc: IccPolicy
    box: Box
    side: int

    def read(self) -> NDArray[np.uint8]:
        """Return the tile's pixels. A slide that fails now was sound before, so the run stops."""
        try:
            slide = _opened(self.source.file, self.icc, self.source.stamp())
            return slide.read_tile(self.box, self.side)
        except (InputError, OSError) as error:
            raise ReadFailure(str(error)) from error

    def fingerprint(self) -> str:
        """Return text that changes when the tile's pixels may have."""
        return f"{self.source.file} {self.icc} {self.box} {self.side} {self.source.stamp()}"


@lru_cache(maxsize=_OPEN_SLIDES)
def _opened(file: Path, icc: IccPolicy, _stamp: object) -> Slide:
    return open_slide(file, icc=icc)


# A loader's process must open its own files, or it would share their read positions.
os.register_at_fork(after_in_child=_opened.cache_clear)


@dataclass(frozen=True)
class _SlideRows:
    """One slide's rows, kept as a few numbers each until they are asked for.

    Attributes:
        tiles: For each, its box, its column and row, and its `TileLabel`.
        unscored: `Row.unscored`, by the tile's index.
    """

    template: Row
    image: SlideTile
    tiles: NDArray[np.int32]
    unscored: dict[int, str]

    def __iter__(self) -> Iterator[Row]:
        for index, (*edges, column, row, label) in enumerate(self.tiles.tolist()):
            yield replace(
                self.template,
                path=tile_path(self.template.path, box := Box(*edges)),
                image=replace(self.image, box=box),
                label=TileLabel(label).value_for_row,
                position=(column, row),
                unscored=self.unscored.get(index),
            )


def open_patches(
    data: Slides,
    declared: Declared = UNDECLARED,
    *,
    mpp: float | None,
    tile_size: int,
    icc: IccPolicy = "ignore",
    sites: Collection[str] = (),
    whole: bool = False,
    **former: Any,
) -> Dataset:
    """Open SLIDES as tiles of tissue without artefacts, or any other DATA as `open_data` does.

    A normal slide's tiles are normal, and outlines label the tiles of the others. Any further tile
    has no label, and only its slide's diagnosis, if there is one.

    Args:
        data: Slides, patches, or a manifest of both.
        declared: How to read it.
        mpp: µm per pixel of the tiles. The default is 1.
        tile_size: A tile's side in pixels.
        icc: "srgb" converts slides by their ICC profiles.
        sites: A bundle's sites. A folder that bears one of these names is that site.
        **former: `layout` and `normal`, until every caller passes `declared`.
        whole: Give every tile, for evaluation, and also the outlined lesions that `pcir slide`
            would not judge. Otherwise each slide gives an even sample.

    Raises:
        InputError: Naming the first slide that cannot be used.
    """
    declared = replace(declared, **former)
    if not is_slides(data, tile_size, declared=declared):
        dataset = open_data(data, declared, sites=sites)  # type: ignore[arg-type]
        check_icc(dataset, icc)
        return dataset
    check_mpp(mpp, "--mpp")
    mpp, labels = mpp or DEFAULT_MPP, Labels(declared.normal, keeps_words=True)
    listed = list_slides(data, declared, labels=labels, sites=sites)
    for source in listed.unlisted:
        log.warning("%s", source.problem)
    singles, slides = _single_rows(listed, tile_size, icc)
    # A reviewer's label for one tile says more than its slide's diagnosis.
    reviewed = {
        (r.image.source.file, r.image.box) for r in singles if isinstance(r.image, SlideTile)
    }
    parts, skipped, classes = [], Counter(listed.skipped), set(listed.classes)
    seen: dict[object, tuple[SlideSource, bool | None]] = {}
    for source, diagnosis in [(s, s.whole_label(all_normal=declared.all_normal)) for s in slides]:
        with source.open(icc) as slide:
            annotations = read_annotations(source.annotations, slide)
            classes |= {name for one in annotations.outlines for name in (one.name, *one.parts)}
            # A copy under another name must not be on both sides of a split.
            first = seen.setdefault((slide.fingerprint, annotations.digest), (source, diagnosis))
            if first[1] != diagnosis:
                raise InputError(f"{source.path} is a copy of {first[0].path}, with another label.")
            if first[0] is not source:
                skipped["copies of a slide"] += 1
                continue
            selection = TileSelection(
                Grid.over(slide, tile_size, mpp), annotations, diagnosis, labels
            )
            parts.append(_slide_rows(source, selection, set() if whole else reviewed, whole=whole))
            skipped += selection.skipped
    name = data if isinstance(data, str | os.PathLike) else "SLIDES"
    labels.check_found(classes, name)
    notes = [*listed.notes, *describe_skipped(skipped)]
    if not (count := sum(len(part.tiles) for part in parts)) + len(singles):
        raise InputError("; ".join([f"{name} has no tiles to use", *notes]) + ".")
    found = f"{count:,} tiles of {tile_size} px at {mpp:g} µm per pixel from {len(parts):,} slide"
    found += "s" * (len(parts) != 1) + f", and {len(singles):,} single patches" * bool(singles)
    description = "; ".join([f"{name}: {found}", *notes])
    return Dataset(
        description, lambda: _rows(parts, singles), dict(skipped), files=tuple(listed.files)
    )


def whole_slides(
    scorer: Scorer, rows: Iterable[Row]
) -> Iterator[tuple[Row, NDArray[np.float32], NDArray[np.intp]]]:
    """Score in full, as `pcir slide` does, each slide whose grid gave some of `rows`.

    Yields:
        The slide's first row, and the scores and positions of its tiles, if it has usable ones.
    """
    seen = set()
    for row in rows:
        if isinstance(tile := row.image, SlideTile) and row.position and tile.source not in seen:
            seen.add(tile.source)
            with tile.source.open(tile.icc) as slide:
                grid = Grid.over(slide, tile.side, row.mpp or DEFAULT_MPP)
                allowed = read_annotations(tile.source.annotations, slide).allowed_tiles(grid)
                usable = score_tiles(scorer, find_tissue(grid), allowed, row.site).usable()
            if len(usable[0]):
                yield row, *usable


def whole_slide_scores(scorer: Scorer, *given: Any, **_: Any) -> dict[str, NDArray[np.float32]]:
    """Return each site's sorted scores of its `whole_slides`, but for the anomalous ones."""
    found, rows = defaultdict(list), given[-1]
    for row, *tiles in whole_slides(scorer, (row for row in rows if not row.slide_label)):
        found[row.site].append(slide_score(*tiles, scorer.bundle.calibration.of(row.site)))
    return {site: np.sort(np.array(scores, np.float32)) for site, scores in found.items()}


def check_icc(dataset: Dataset, icc: IccPolicy) -> None:
    """Refuse a tiles folder that was cut under another ICC policy than the model's."""
    first = next(iter(dataset), None)
    if first and first.is_tile and isinstance(first.image, str | Path):
        record = read_json(path := Path(first.image).with_name(TILES_RECORD))
        if "tile_size" in record and (cut_with := record.get("icc", "ignore")) != icc:
            raise InputError(
                f"{path.parent} was cut with --icc {cut_with}, and the model's policy is {icc}. "
                "Use the same for both."
            )


def _rows(parts: Sequence[_SlideRows], singles: Sequence[Row]) -> Iterator[Row]:
    """Files that share a slide id are laid one below the other, so that no tiles coincide."""
    taken: Counter[object] = Counter()
    for part in parts:
        key = part.template.patient, part.template.slide
        tiles = part.tiles + np.array([0, 0, 0, 0, 0, taken[key], 0], np.int32)
        taken[key] = int(tiles[:, 5].max(initial=taken[key])) + 4
        yield from replace(part, tiles=tiles)
    yield from singles


def _row(source: SlideSource, slide: str | None, mpp: float | None) -> Row:
    label = False if source.label is None and source.slide_label is False else source.label
    return Row(
        *(source.path, str(source.file), source.site, label),
        *(source.slide or slide or source.patient, source.patient, source.split, mpp),
        slide_label=source.slide_label,
        is_tile=slide is not None,
        is_selected=source.is_selected,
    )


def _slide_rows(
    source: SlideSource, selection: TileSelection, reviewed: Collection[object], *, whole: bool
) -> _SlideRows:
    grid, slide = selection.grid, selection.grid.slide
    with closing(selection.tiles(None if whole else SAMPLED_TILES, whole=whole)) as tiles:
        found = {tile.number: label for tile, label in tiles}
    if reviewed:
        found = {
            n: label for n, label in found.items() if (source.file, grid.box(n)) not in reviewed
        }
    if not found:
        log.warning("%s has no usable tissue.", source.path)
    # A lesion that is not judged is missed, and so is a slide of which nothing is.
    missed = (selection.missed or ({} if found else {0: "background"})) if whole else {}
    unscored = dict(enumerate(missed.values(), len(found)))
    found |= dict.fromkeys(missed, TileLabel.ANOMALOUS if selection.missed else TileLabel.UNKNOWN)
    numbers = np.array(list(found), np.intp)
    left, top, right, bottom = grid.edges(numbers)
    columns = [left, top, right - left, bottom - top, *grid.positions(numbers).T]
    return _SlideRows(
        replace(_row(source, folder_name(slide), grid.mpp), slide_label=selection.is_anomalous),
        SlideTile(source, slide.icc, grid.box(0), grid.side),
        np.stack([*columns, np.array(list(found.values()), np.intp)], axis=1, dtype=np.int32),
        unscored,
    )


def _single_rows(
    listed: SlideList, side: int, icc: IccPolicy
) -> tuple[list[Row], list[SlideSource]]:
    """Return the rows that are one patch or one tile each, and the whole slides that remain."""
    rows, slides = [], []
    for source in listed.slides:
        if (box := source.box) is not None:
            with source.open(icc) as slide:
                if (
                    box.x + box.width > slide.bounds.width
                    or box.y + box.height > slide.bounds.height
                ):
                    raise InputError(f"{source.place}: {source.path} lies outside the slide.")
                row = _row(source, folder_name(slide), round(box.width * slide.mpp[0] / side, 3))
            rows.append(replace(row, image=SlideTile(source, icc, box, side)))
        elif is_patch(source, side):
            rows.append(_row(source, None, source.mpp))
        else:
            slides.append(source)
    return rows, slides
