"""Slides as rows of patches, so that train, calibrate and evaluate take them as they take DATA."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pcir import data
from pcir.calibration.slide_score import slide_score
from pcir.data import Row
from pcir.data.files import read_json
from pcir.errors import InputError
from pcir.imaging.decode import ReadFailure, read_image
from pcir.progress import track
from pcir.scorer import Scorer
from pcir.slides.annotations.outlines import ANOMALOUS, LEFT_OUT, NORMAL, UNKNOWN
from pcir.slides.readers import Box, IccPolicy, Slide, open_slide
from pcir.slides.resolution import check_mpp
from pcir.slides.results.records import folder_name
from pcir.slides.score import score_tiles
from pcir.slides.sources import Slides, SlideSource, list_slides
from pcir.slides.sources.detection import is_patch, is_slides
from pcir.slides.tiling.grid import Grid, spread_order
from pcir.slides.tiling.tissue_mask import Tile, find_tissue

log = logging.getLogger(__name__)

Codes = NDArray[np.int8]  # The label of each tile of a grid.

DEFAULT_MPP = 1.0
SAMPLED_TILES = 1000  # Of each slide. More slides help a model more than more tiles of one.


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


@lru_cache(maxsize=256)
def _opened(file: Path, icc: IccPolicy, _stamp: object) -> Slide:
    return open_slide(file, icc=icc)


# A loader's process must open its own files, or it would share their read positions.
os.register_at_fork(after_in_child=_opened.cache_clear)


def open_patches(
    slides: Slides,
    declared: data.Declared = data.UNDECLARED,
    *,
    mpp: float | None,
    tile_size: int,
    icc: IccPolicy = "ignore",
    sites: Collection[str] = (),
    whole: bool = False,
) -> data.Dataset:
    """Open SLIDES as tiles of tissue without artefacts, or any other DATA as `open_data` does.

    A normal slide's tiles are normal, and outlines label the tiles of the others. Any further tile
    has no label, and only its slide's diagnosis, if there is one.

    Each slide gives an even sample. `whole` is for evaluation: it gives every tile, and also the
    outlined lesions that `pcir slide` would not judge. A slide that cannot be used raises.
    """
    if not is_slides(slides, tile_size, declared=declared):
        dataset = data.open_data(slides, declared, sites=sites)  # type: ignore[arg-type]
        check_icc(dataset, icc)
        return dataset
    check_mpp(mpp, "--mpp")
    labels = data.Labels(declared.normal, keeps_words=True)
    listed = list_slides(slides, declared, labels=labels, sites=sites)
    for source in listed.unlisted:
        log.warning("%s", source.problem)
    make, patches = data.row_maker(), (s for s in listed.slides if is_patch(s, tile_size))
    singles = {source: make(source.path, *_single(source, tile_size, icc)) for source in patches}
    wholes = {s: s.whole_label(declared.all_normal) for s in listed.slides if s not in singles}
    # Unless a scale is given, slides are cut to the field of view of the patches beside them.
    fields = (r.mpp * len(read_image(r.image)) / tile_size for r in singles.values() if r.mpp)
    mpp = mpp or next(fields, DEFAULT_MPP)
    rows: list[Row] = []
    skipped, classes = Counter(listed.skipped), set(listed.classes)
    seen: dict[object, SlideSource] = {}
    below: Counter[object] = Counter()
    for source, diagnosis in wholes.items():
        with source.open(icc, tile_size, mpp) as (grid, annotations):
            classes |= {name for one in annotations.outlines for name in (one.name, *one.parts)}
            # A copy under another name must not be on both sides of a split.
            first = seen.setdefault((grid.slide.fingerprint, annotations.digest), source)
            if wholes[first] != diagnosis:
                raise InputError(f"{source.path} is a copy of {first.path}, with another label.")
            if first is not source:
                skipped["copies of a slide"] += 1
                continue
            tiles, slide_label = annotations.label_tiles(grid, diagnosis, labels, skipped)
            facts: data.Facts = source.facts() | {"slide": source.slide or folder_name(grid.slide)}
            facts |= {"slide_label": slide_label, "mpp": mpp, "is_tile": True}
            # Files that share a slide id are laid one below the other, so that no tiles coincide.
            key = source.patient, source.slide or source
            for number, (label, unscored) in _used_tiles(grid, tiles, skipped, whole).items():
                box, (row, column) = grid.box(number), divmod(number, grid.shape[1])
                path = f"{source.path}#xywh={','.join(map(str, box))}"
                facts.update(label=label, position=(column, below[key] + row), unscored=unscored)
                rows.append(Row(path, SlideTile(source, icc, box, tile_size), **facts))
            below[key] += grid.shape[0] + 3
    if not whole:  # A reviewer's label for one tile says more than its slide's diagnosis.
        reviewed = {source.path for source in singles}
        rows = [row for row in rows if row.path not in reviewed]
    name = slides if isinstance(slides, str | os.PathLike) else "SLIDES"
    labels.check_found(classes, name)
    notes = [f"single patches: {len(singles):,}"] * bool(singles)
    notes += [*listed.notes, *data.describe_skipped(skipped)]
    if not rows and not singles:
        raise InputError("; ".join([f"{name} has no tiles to use", *notes]) + ".")
    count = f"{len(seen):,} slide{'s' * (len(seen) != 1)}"
    title = f"{name}: {len(rows):,} tiles of {tile_size} px at {mpp:g} µm per pixel from {count}"
    rows += singles.values()
    return data.Dataset("; ".join([title, *notes]), rows.__iter__, +skipped, files=(*listed.files,))


def whole_slide_scores(scorer: Scorer, rows: Iterable[Row]) -> dict[str, NDArray[np.float32]]:
    """Score in full, as `pcir slide` does, each slide that gave some rows and is not anomalous."""
    found, calibration = defaultdict(list), scorer.bundle.calibration
    side = scorer.bundle.metadata.input_size  # It may differ from the tiles' size.
    of_grids = (row for row in rows if row.position and not row.slide_label)
    tiles = {r.image.source: (r, r.image) for r in of_grids if isinstance(r.image, SlideTile)}
    for source, (row, tile) in tiles.items():
        mpp = (row.mpp or DEFAULT_MPP) * tile.side / side
        with source.open(tile.icc, side, mpp) as (grid, annotations):
            allowed = annotations.allowed_tiles(grid)
            scores, positions = score_tiles(scorer, find_tissue(grid), allowed, row.site).usable()
        if len(scores):
            found[row.site].append(slide_score(scores, positions, calibration.of(row.site)))
    return {site: np.sort(np.array(scores, np.float32)) for site, scores in found.items()}


def select_tiles(
    grid: Grid, labels: Codes, skipped: Counter[str], limit: int | None, whole: bool = False
) -> Generator[tuple[Tile, bool | None]]:
    """Yield up to `limit` sound tiles of each label, in an order whose every beginning is even.

    The rest of a slide whose lesions are outlined may hold no lesion, so it cannot stand for the
    diagnosis in training. It is given only for a `whole` slide, as are lesions under artefacts.
    """

    def is_used(tile: Tile) -> bool:
        skipped["inked or blurred tiles"] += tile.artefact is not None
        return tile.artefact is None or (whole and labels.item(tile.number) == ANOMALOUS)

    mask = find_tissue(grid)
    if (mask.missing & (labels != LEFT_OUT)).any():
        raise InputError(f"{grid.slide.path} has missing tiles. Copy or scan it again.")
    # The labels are sampled apart, so that a small lesion is not missed.
    for code, label in ((NORMAL, False), (ANOMALOUS, True), (UNKNOWN, None)):
        every = np.flatnonzero(group := mask.stained & (labels == code))
        if label is None and ANOMALOUS in labels and not whole:
            skipped["unannotated tiles of outlined slides"] += len(every)
            continue
        numbers = grid.reading_order(every) if limit is None else spread_order(group)
        with closing(mask.tiles(numbers)) as tiles:
            sound = islice(filter(is_used, tiles), limit)
            for tile in track(sound, grid.slide.path.name, len(numbers[:limit])):
                yield tile, label
    grid.slide.check_unchanged()


def check_icc(dataset: data.Dataset, icc: IccPolicy) -> None:
    """Refuse a tiles folder that was cut under another ICC policy than the model's."""
    first = next(iter(dataset), None)
    if first and first.is_tile and isinstance(first.image, str | Path):
        record = read_json(path := Path(first.image).with_name(data.TILES_RECORD))
        if "tile_size" in record and (cut_with := record.get("icc", "ignore")) != icc:
            raise InputError(
                f"{path.parent} was cut with --icc {cut_with}, and the model's policy is {icc}. "
                "Use the same for both."
            )


def _used_tiles(
    grid: Grid, labels: Codes, skipped: Counter[str], whole: bool
) -> dict[int, tuple[bool | None, str | None]]:
    """Each tile's label by its number, and why `pcir slide` would not judge it, if it would not."""
    found: dict[int, tuple[bool | None, str | None]] = {}
    for tile, label in select_tiles(grid, labels, skipped, None if whole else SAMPLED_TILES, whole):
        found[tile.number] = label, "out of focus" if tile.artefact == "blur" else tile.artefact
    skipped["slides without usable tissue"] += all(cause for _, cause in found.values())
    # A lesion that is not judged is missed, and so is a slide of which nothing is.
    for number in np.flatnonzero((labels == ANOMALOUS) & whole).tolist():
        found.setdefault(number, (True, "background"))
    return found if found or not whole else {0: (None, "background")}


def _single(source: SlideSource, side: int, icc: IccPolicy) -> tuple[str | SlideTile, data.Facts]:
    """The image and the facts of one patch, or of one tile of a slide."""
    if (box := source.box) is None:
        return str(source.file), source.facts()
    with open_slide(source.file, source.mpp, icc) as slide:
        if box.x + box.width > slide.bounds.width or box.y + box.height > slide.bounds.height:
            raise InputError(f"{source.place}: {source.path} lies outside the slide.")
        mpp = round(box.width * slide.mpp[0] / side, 3)
        own = {"slide": source.slide or folder_name(slide), "mpp": mpp, "is_tile": True}
    return SlideTile(source, icc, box, side), source.facts() | own
