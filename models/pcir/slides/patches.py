"""Slides as rows of patches, so that train, calibrate and evaluate take them as they take DATA."""

import json
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pcir.calibration.slide_score import slide_score
from pcir.data import Data, Dataset, Row, open_data
from pcir.data.dataset import describe_skipped
from pcir.data.labels import Labels, Normal
from pcir.data.scale import TILES_RECORD
from pcir.errors import InputError
from pcir.imaging.decode import ReadFailure
from pcir.scorer import Scorer
from pcir.slides.annotations import read_annotations
from pcir.slides.readers import Box, IccPolicy, Slide, open_slide
from pcir.slides.resolution import check_mpp
from pcir.slides.score import score_tiles
from pcir.slides.selection import TileSelection, read_diagnosis
from pcir.slides.sources import Slides, list_slides
from pcir.slides.sources.detection import is_slides
from pcir.slides.sources.source import SlideSource, tile_path
from pcir.slides.tiling.grid import Grid
from pcir.slides.tiling.tissue_mask import find_tissue

log = logging.getLogger(__name__)

DEFAULT_MPP = 1.0
SAMPLED_TILES = 1000  # Of each slide. More slides help a model more than more tiles of one.

_LABELS = (False, True, None)
_OPEN_SLIDES = 256


@dataclass(frozen=True, slots=True)
class SlideTile:
    """A tile inside a slide, read when its pixels are wanted. It is an `ImageSource`."""

    file: Path
    icc: IccPolicy
    box: Box
    side: int

    def read(self) -> NDArray[np.uint8]:
        """Return the tile's pixels. A slide that fails now was sound before, so the run stops."""
        try:
            slide = _opened(self.file, self.icc, self.file.stat().st_mtime_ns)
            return slide.read_tile(self.box, self.side)
        except (InputError, OSError) as error:
            raise ReadFailure(str(error)) from error

    def fingerprint(self) -> str:
        """Return text that changes when the tile's pixels may have."""
        return f"{self} {self.file.stat().st_mtime_ns}"


@lru_cache(maxsize=_OPEN_SLIDES)
def _opened(file: Path, icc: IccPolicy, _modified: int) -> Slide:
    _forget_at_fork()
    return open_slide(file, icc=icc)


@lru_cache
def _forget_at_fork() -> None:
    """A loader's process must open its own files, or it would share their read positions."""
    os.register_at_fork(after_in_child=_opened.cache_clear)


@dataclass(frozen=True)
class _SlideRows:
    """One slide's rows, kept as a few numbers each until they are asked for.

    Attributes:
        tiles: For each, its box, its column and row, and its label's place in `_LABELS`.
    """

    template: Row
    path: str
    image: SlideTile
    tiles: NDArray[np.int32]

    def __iter__(self) -> Iterator[Row]:
        for tile in self.tiles:
            *edges, column, row, label = tile.tolist()
            yield replace(
                self.template,
                path=tile_path(self.path, box := Box(*edges)),
                image=replace(self.image, box=box),
                label=_LABELS[label],
                position=(column, row),
            )


def open_patches(
    data: Data | Slides,
    *,
    mpp: float | None,
    tile_size: int,
    icc: IccPolicy = "ignore",
    layout: str | None = None,
    normal: Normal = None,
    whole: bool = False,
) -> Dataset:
    """Open SLIDES as tiles of tissue without artefacts, or any other DATA as `open_data` does.

    Args:
        data: Slides or patches.
        mpp: µm per pixel of the tiles. The default is 1.
        tile_size: A tile's side in pixels.
        icc: "srgb" converts slides by their ICC profiles.
        layout: What each level of a folder means.
        normal: The normal classes, among diagnoses and annotations.
        whole: Give every tile, for evaluation. Otherwise each slide gives an even sample, without
            the tiles that may be anomalous but are not annotated.

    Raises:
        InputError: Naming the first slide that cannot be used.
    """
    if not is_slides(data, tile_size):
        dataset = open_data(data, layout=layout, normal=normal)  # type: ignore[arg-type]
        check_icc(dataset, icc)
        return dataset
    check_mpp(mpp, "--mpp")
    mpp, labels = mpp or DEFAULT_MPP, Labels(normal)
    listed = list_slides(data, labels=labels, layout=layout)
    sources = listed.slides
    diagnoses = [read_diagnosis(source, labels) for source in sources]
    parts, singles, skipped = [], [], Counter(listed.skipped)
    classes = {source.diagnosis for source in sources}
    seen: dict[object, tuple[SlideSource, bool | None]] = {}
    for source, diagnosis in zip(sources, diagnoses, strict=True):
        if source.box is not None:
            singles.append(_one_tile(source, source.box, diagnosis, tile_size, icc))
            continue
        annotations = read_annotations(source.annotations)
        classes |= {shape.name for shape in annotations.shapes}
        with source.open(icc) as slide:
            # A copy under another name must not be on both sides of a split.
            first = seen.setdefault((slide.fingerprint, annotations.digest), (source, diagnosis))
            if first[1] != diagnosis:
                raise InputError(f"{source.path} is a copy of {first[0].path}, with another label.")
            if first[0] is not source:
                skipped["copies of a slide"] += 1
                continue
            grid = Grid.over(slide, tile_size, mpp)
            selection = TileSelection(grid, annotations, diagnosis, labels)
            parts.append(_slide_rows(source, selection, whole=whole))
            skipped += selection.skipped
    name = data if isinstance(data, str | os.PathLike) else "SLIDES"
    labels.check_found(classes, name)
    if not (count := sum(len(part.tiles) for part in parts) + len(singles)):
        raise InputError(
            "; ".join([f"{name} has no tiles to use", *describe_skipped(skipped)]) + "."
        )
    files = len({source.file for source in sources})
    slides = f"{files:,} slide{'s' * (files != 1)}"
    summary = f"{name}: {count:,} tiles of {tile_size} px at {mpp:g} µm per pixel from {slides}"
    description = "; ".join([summary, *describe_skipped(skipped)])
    return Dataset(
        description, lambda: _rows(parts, singles), dict(skipped), files=tuple(listed.files)
    )


def whole_slide_scores(
    scorer: Scorer, data: Data | Slides, rows: Dataset, *, layout: str | None = None
) -> dict[str, NDArray[np.float32]]:
    """Score in full each normal slide that gave some of `rows`, to rank later slides among them.

    Args:
        scorer: The model, with the calibration that `rows` gave.
        data: What `open_patches` was given. If it is patches, there are no slide scores.
        rows: What `open_patches` returned, after any choice of split or site.
        layout: What each level of a folder means.
    """
    metadata = scorer.bundle.metadata
    if not is_slides(data, metadata.input_size):
        return {}
    normal = {
        (row.image.file, row.slide): row
        for row in rows
        if isinstance(row.image, SlideTile) and row.position and not row.slide_label
    }
    scores = defaultdict(list)
    for source in list_slides(data, layout=layout).slides:
        with source.open(metadata.icc) as slide:
            # One file may hold several slides, each in its own region.
            key = slide.path, source.slide or slide.folder_name()
            if source.box or (row := normal.pop(key, None)) is None:
                continue
            grid = Grid.over(slide, metadata.input_size, row.mpp or DEFAULT_MPP)
            allowed = read_annotations(source.annotations).allowed_tiles(grid)
            tiles = score_tiles(scorer, find_tissue(grid), allowed, row.site)
            calibration = scorer.bundle.calibration.of(row.site)
            if len((usable := tiles.usable())[0]):
                scores[row.site].append(slide_score(*usable, calibration))
    return {site: np.sort(np.array(values, np.float32)) for site, values in scores.items()}


def _rows(parts: Sequence[_SlideRows], singles: Sequence[Row]) -> Iterator[Row]:
    """Files that share a slide id are laid one below the other, so that no tiles coincide."""
    taken: Counter[object] = Counter()
    for part in parts:
        key = part.template.patient, part.template.slide
        tiles = part.tiles + np.array([0, 0, 0, 0, 0, taken[key], 0], np.int32)
        taken[key] = int(tiles[:, 5].max(initial=taken[key])) + 4
        yield from replace(part, tiles=tiles)
    yield from singles


def _template(source: SlideSource, slide: Slide, mpp: float) -> Row:
    name = source.slide or slide.folder_name()
    return Row("", b"", source.site, None, name, source.patient, source.split, mpp)


def _slide_rows(source: SlideSource, selection: TileSelection, *, whole: bool) -> _SlideRows:
    grid, slide = selection.grid, selection.grid.slide
    with closing(selection.tiles(None if whole else SAMPLED_TILES, with_unknown=whole)) as tiles:
        found = [(tile.number, _LABELS.index(label)) for tile, label in tiles]
    if not found and not selection.is_anomalous:
        log.warning("%s has no usable tissue.", source.path)
    numbers, labels = np.array(found, np.intp).reshape(-1, 2).T
    left, top, right, bottom = grid.edges(numbers)
    columns = [left, top, right - left, bottom - top, *grid.positions(numbers).T, labels]
    return _SlideRows(
        replace(_template(source, slide, grid.mpp), slide_label=selection.is_anomalous),
        source.path,
        SlideTile(slide.path, slide.icc, grid.box(0), grid.side),
        np.stack(columns, axis=1, dtype=np.int32),
    )


def _one_tile(source: SlideSource, box: Box, label: bool | None, side: int, icc: IccPolicy) -> Row:
    with source.open(icc) as slide:
        if box.x + box.width > slide.bounds.width or box.y + box.height > slide.bounds.height:
            raise InputError(f"{source.place}: {source.path} lies outside the slide.")
        grid = Grid.over(slide, side, round(box.width * slide.mpp[0] / side, 3))
        image = SlideTile(slide.path, icc, box, side)
        return replace(
            _template(source, slide, grid.mpp), path=source.path, image=image, label=label
        )


def check_icc(dataset: Dataset, icc: IccPolicy) -> None:
    """Refuse a tiles folder that was cut under another ICC policy than the model's."""
    first = next(iter(dataset), None)
    if first is None or not isinstance(first.image, str | Path):
        return
    path, cut_with = Path(first.image).with_name(TILES_RECORD), icc
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        record = json.loads(path.read_bytes()) if path.is_file() else {}
        cut_with = record.get("icc", "ignore") if record["tile_size"] else icc
    if cut_with != icc:
        raise InputError(
            f"{path.parent} was cut with --icc {cut_with}, and the model's policy is {icc}. "
            "Use the same for both."
        )
