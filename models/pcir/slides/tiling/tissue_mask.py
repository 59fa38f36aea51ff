"""Where a slide has tissue, judged against the colour of its own glass.

One pass over a small level picks the tiles that have stain in them and makes a thumbnail. The bar
is low, so as to keep fat: a tile that passes in error is dropped when it is read in full.
"""

import math
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from pcir.imaging.tissue import GLASS_LEVEL, MIN_TISSUE_SHARE
from pcir.parallel import available_cores, batched, map_ahead
from pcir.slides.readers import BLOCK_SIDE, Box
from pcir.slides.tiling.grid import Grid, spread_order
from pcir.slides.tiling.quality import FOCUS_MPP, Artefact, find_artefacts

THUMBNAIL_SIDE = 2048

_SAMPLES = 8  # Along a tile's side.
_MIN_CHROMA = 8  # Stain has colour, which glass, shadow and unscanned black lack.
_CLEAR_GLASS = 243  # The glass for which `GLASS_LEVEL` was set.
_UNSCANNED = 254
_MAX_TISSUE_LEVEL = 180  # Of green. The colour that JPEG smears around tissue is lighter.
_MAX_GLASS_CHROMA, _MIN_GLASS_LEVEL, _MAX_GLASS_NOISE = 50, 140, 3.5
_GLASS_PROBES = 15
_READ_BATCH = 64


class Tile(NamedTuple):
    """A tile that is not bare glass. `number` is its place in the grid."""

    number: int
    pixels: NDArray[np.uint8]
    artefact: Artefact | None


@dataclass(frozen=True)
class TissueMask:
    """What one pass over a small level found."""

    grid: Grid
    stained: NDArray[np.bool_]  # For each tile of the grid, whether it may hold tissue.
    missing: NDArray[np.bool_]  # Whether the file has lost some of it. Then it is not `stained`.
    glass: NDArray[np.uint8]  # Its RGB, or white if none was found.
    thumbnail: Image.Image
    thumbnail_scale: float  # Full-resolution pixels to one of the thumbnail's.

    def tiles(self, numbers: Iterable[int]) -> Generator[Tile]:
        """Yield what `read` returns, reading ahead on threads. Close it before the slide."""
        with closing(map_ahead(self.read, batched(numbers, _READ_BATCH), readers())) as batches:
            yield from chain.from_iterable(batches)

    def read(self, numbers: list[int]) -> list[Tile]:
        """Read these tiles in order, leaving out bare glass."""
        grid = self.grid
        level = np.minimum(self.glass * (GLASS_LEVEL / _CLEAR_GLASS), GLASS_LEVEL).astype(np.uint8)
        pixels = grid.read(np.array(numbers))
        step = max(1, round(grid.side / 48))
        red, green, blue = (pixels[:, ::step, ::step, c] < level[c] for c in range(3))
        kept = np.flatnonzero((red | green | blue).mean(axis=(1, 2)) >= MIN_TISSUE_SHARE)
        if not len(kept):
            return []
        pixels = pixels if len(kept) == len(pixels) else pixels[kept]
        artefacts = find_artefacts(pixels, level, max(FOCUS_MPP, *grid.slide.mpp) / grid.mpp)
        return list(map(Tile, (int(numbers[index]) for index in kept), pixels, artefacts))


def find_tissue(grid: Grid, check_cancelled: Callable[[], None] = lambda: None) -> TissueMask:
    """Measure the slide's glass, and find the tiles whose colour differs from it."""
    slide = grid.slide
    scale = max(1, max(slide.bounds.width, slide.bounds.height) / THUMBNAIL_SIDE)
    # A somewhat smaller thumbnail is better than a pass over a much larger level.
    coarsest = min(1.8 * scale, min(grid.width, grid.height) / _SAMPLES)
    level = max(grid.level, slide.level_for(coarsest))
    scale = max(scale, slide.downsamples[level])
    thumbnail = Image.new("RGB", _scaled(slide.bounds._replace(x=0, y=0), scale)[2:], "white")
    # For each tile, the range of green, of red less green and of blue less green.
    lowest, highest = (np.zeros((3, *grid.shape), np.int16) for _ in range(2))

    def survey(block: tuple[Box, int, int]) -> None:
        box, row, column = block
        picture = Image.fromarray(slide.read(box, level))
        x, y, width, height = _scaled(box, scale)
        thumbnail.paste(picture.resize((width, height), Image.Resampling.BOX), (x, y))
        low, high = _colour_ranges(picture, box.height / grid.height, box.width / grid.width)
        place = np.s_[:, row : row + low.shape[1], column : column + low.shape[2]]
        lowest[place], highest[place] = low, high

    blocks = _blocks(grid, slide.downsamples[level])
    with closing(map_ahead(survey, blocks, readers())) as surveyed:
        for _ in surveyed:
            check_cancelled()

    glass = _measure_glass(grid, lowest, highest)
    # Shadows and unscanned areas lie between grey and the glass's tint. Stain lies beyond.
    tint = (glass[[0, 2]].astype(np.int16) - glass[1])[:, None, None]
    beyond = np.maximum(highest[1:] - tint.clip(min=0), tint.clip(max=0) - lowest[1:])
    stained = beyond.max(axis=0) >= _MIN_CHROMA
    missing = _find_missing(grid, stained & (lowest[0] < _MAX_TISSUE_LEVEL))
    return TissueMask(grid, stained & ~missing, missing, glass, thumbnail, scale)


def _find_missing(grid: Grid, is_tissue: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """A format may leave out what was not scanned, but that is never in or amid the tissue."""
    edges = grid.edges(np.arange(is_tissue.size))
    lost, absent = grid.slide.gaps(edges).reshape(2, *grid.shape)
    if absent.any():
        from scipy.ndimage import binary_fill_holes

        lost |= absent & binary_fill_holes(is_tissue)
    return np.asarray(lost)


def readers() -> int:
    """Count the threads that read a slide. More would only wait for Python's lock."""
    return min(8, available_cores())


def _scaled(box: Box, scale: float) -> Box:
    """Where a box lies on a thumbnail. It is never less than a pixel."""
    x, y = int(box.x / scale), int(box.y / scale)
    right, bottom = int((box.x + box.width) / scale), int((box.y + box.height) / scale)
    return Box(x, y, max(1, right - x), max(1, bottom - y))


def _blocks(grid: Grid, downsample: float) -> Iterator[tuple[Box, int, int]]:
    """Boxes of whole tiles that cover the scanned regions, each with its first row and column."""
    tiles = max(1, int(BLOCK_SIDE * downsample / max(grid.width, grid.height)))
    width, height = tiles * grid.width, tiles * grid.height
    for first, region in zip(grid.first_rows, grid.slide.regions, strict=False):
        for y, x in product(range(0, region.height, height), range(0, region.width, width)):
            box = Box(x, region.y + y, min(width, region.width - x), min(height, region.height - y))
            yield box, first + y // grid.height, x // grid.width


def _colour_ranges(
    picture: Image.Image, down: float, across: float
) -> tuple[NDArray[np.int16], NDArray[np.int16]]:
    """For each tile of a picture that is `down` by `across` tiles, part tiles included."""
    rows, columns = math.ceil(down), math.ceil(across)
    width, height = picture.width * columns / across, picture.height * rows / down
    padded = picture.crop((0, 0, math.ceil(width), math.ceil(height)))  # With black: no colour.
    size = columns * _SAMPLES, rows * _SAMPLES
    samples = padded.resize(size, Image.Resampling.BOX, (0, 0, width, height))
    red, green, blue = np.array(samples.split(), np.int16)
    planes = np.stack([green, red - green, blue - green])
    planes = planes.reshape(3, rows, _SAMPLES, columns, _SAMPLES)
    return planes.min(axis=2).min(axis=3), planes.max(axis=2).max(axis=3)


def _measure_glass(
    grid: Grid, lowest: NDArray[np.int16], highest: NDArray[np.int16]
) -> NDArray[np.uint8]:
    """The median colour of the tiles around the tissue that are light, nearly grey and even."""
    is_even = (highest - lowest).max(axis=0) <= 10
    is_pale = np.maximum(highest[1:], -lowest[1:]).max(axis=0) <= _MAX_GLASS_CHROMA
    candidates = is_even & is_pale & (lowest[0] >= _MIN_GLASS_LEVEL)
    # Further out may be a shadow, a label, or the white of an area that was not scanned.
    is_tissue = ~is_even & (highest[0] < _UNSCANNED) & (highest[1] >= _MIN_CHROMA)
    grown = Image.fromarray(is_tissue.astype(np.uint8)).filter(ImageFilter.MaxFilter(5))
    if (around := candidates & np.asarray(grown, bool)).any():
        candidates = around
    colours = []
    for tile in grid.read(spread_order(candidates)[:_GLASS_PROBES]):
        pixels = tile[::2, ::2].reshape(-1, 3)
        if pixels[:, 1].std() <= _MAX_GLASS_NOISE:  # Pale tissue looks even only from afar.
            colours.append(pixels.mean(axis=0))
    return np.median(colours or [(255, 255, 255)], axis=0).round().astype(np.uint8)
