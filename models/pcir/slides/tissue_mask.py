"""One pass over a small level, block by block: where tissue may be, and a thumbnail."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pcir.slides.readers import Box
from pcir.slides.tiling import Grid

THUMBNAIL_SIDE = 2048
_BLOCK_SIDE = 1024  # Of one read, which bounds memory even where a slide has no small level.
_SAMPLES = 8  # Along a tile's side.
# Stain has colour, which glass, shadow and unscanned black lack. The bar is low so as to keep fat:
# a tile that passes in error is dropped when it is read in full.
_MIN_CHROMA = 8


class Survey(NamedTuple):
    stained: NDArray[np.bool_]  # One for each tile of the grid.
    thumbnail: Image.Image
    shrink: float  # Full-resolution pixels to one of the thumbnail's.


def survey(grid: Grid) -> Survey:
    slide = grid.slide
    shrink = max(1, max(slide.bounds.width, slide.bounds.height) / THUMBNAIL_SIDE)
    level = max(grid.level, slide.level_for(min(shrink, min(grid.width, grid.height) / _SAMPLES)))
    whole = shrunk(slide.bounds._replace(x=0, y=0), shrink)
    thumbnail = Image.new("RGB", (whole.width, whole.height), "white")
    stained = np.zeros(grid.shape, bool)
    for block in _blocks(grid, slide.downsamples[level]):
        picture = slide.read(block, level)
        x, y, width, height = shrunk(block, shrink)
        thumbnail.paste(picture.resize((width, height), Image.Resampling.BOX), (x, y))
        found = _stained_tiles(picture, block.height / grid.height, block.width / grid.width)
        row, column = block.y // grid.height, block.x // grid.width
        stained[row : row + found.shape[0], column : column + found.shape[1]] = found
    return Survey(stained, thumbnail, shrink)


def shrunk(box: Box, shrink: float) -> Box:
    """Where a box lies on a thumbnail. It is never less than a pixel."""
    x, y = int(box.x / shrink), int(box.y / shrink)
    right, bottom = int((box.x + box.width) / shrink), int((box.y + box.height) / shrink)
    return Box(x, y, max(1, right - x), max(1, bottom - y))


def spread(stained: NDArray[np.bool_]) -> NDArray[np.intp]:
    """The stained tiles' numbers, in an order whose every beginning covers the tissue evenly."""
    rows, columns = np.nonzero(stained)
    curve = np.zeros_like(rows)  # Z-order, along which neighbours stay near each other.
    for bit in range(max(stained.shape).bit_length()):
        curve |= (rows >> bit & 1) << 2 * bit + 1 | (columns >> bit & 1) << 2 * bit
    along = np.flatnonzero(stained)[curve.argsort()]
    # The multiples of the golden ratio whose fractions are under any limit are evenly spaced.
    return along[(np.arange(1, len(along) + 1) * (1 + 5**0.5) / 2 % 1).argsort()]


def _blocks(grid: Grid, downsample: float) -> Iterator[Box]:
    bounds = grid.slide.bounds
    tiles = max(1, int(_BLOCK_SIDE * downsample / max(grid.width, grid.height)))
    width, height = tiles * grid.width, tiles * grid.height
    for y in range(0, bounds.height, height):
        for x in range(0, bounds.width, width):
            yield Box(x, y, min(width, bounds.width - x), min(height, bounds.height - y))


def _stained_tiles(picture: Image.Image, down: float, across: float) -> NDArray[np.bool_]:
    """For each tile of a picture that is `down` by `across` tiles, part tiles included."""
    rows, columns = math.ceil(down), math.ceil(across)
    width, height = picture.width * columns / across, picture.height * rows / down
    padded = picture.crop((0, 0, math.ceil(width), math.ceil(height)))  # With black: no colour.
    size = columns * _SAMPLES, rows * _SAMPLES
    samples = padded.resize(size, Image.Resampling.BOX, (0, 0, width, height))
    chroma = np.ptp(np.array(samples.split()), axis=0).reshape(rows, _SAMPLES, columns, _SAMPLES)
    return np.asarray(chroma.max(axis=(1, 3)) >= _MIN_CHROMA)
