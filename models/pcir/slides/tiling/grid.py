"""The grid of tiles over a slide at a model's resolution."""

import logging
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from pcir.errors import InputError
from pcir.imaging.decode import MAX_SIDE
from pcir.slides.readers import BLOCK_SIDE, Box, Slide

log = logging.getLogger(__name__)

Numbers = NDArray[np.intp]

_MAX_ENLARGEMENT = 2.1
MAX_TILES = 2**24  # A 75×50 mm slide has 6.5 million tiles of 96 pixels at 0.25 µm.


@dataclass(frozen=True)
class Grid:
    """Whole tiles, edge to edge, numbered row by row.

    The last row and column move back to fit the slide, since padding would look like an anomaly.

    Attributes:
        side: Of a tile as it is read, in pixels.
        mpp: µm per pixel of a tile as it is read.
        width: Of a tile on the slide, in full-resolution pixels. So is `height`.
    """

    slide: Slide
    side: int
    mpp: float
    width: int
    height: int

    @classmethod
    def over(cls, slide: Slide, side: int, mpp: float) -> Self:
        """Lay tiles of `side` pixels at `mpp` over a slide, or say why that cannot be done."""
        _check_detail(slide, mpp)
        grid = cls(slide, side, mpp, *(max(1, round(side * mpp / own)) for own in slide.mpp))
        size = f"{slide.path} is {slide.bounds.width}×{slide.bounds.height} pixels"
        if grid.width > slide.bounds.width or grid.height > slide.bounds.height:
            raise InputError(
                f"{size}, and one tile needs {grid.width}×{grid.height}. "
                "Is it a thumbnail, or its resolution wrong?"
            )
        if math.prod(grid.shape) > MAX_TILES:
            raise InputError(f"{size}, which is over {MAX_TILES:,} tiles. Check its resolution.")
        if max(grid.width, grid.height) / slide.downsamples[grid.level] > MAX_SIDE:
            raise InputError(
                f"{slide.path} has no level near {mpp:g} µm per pixel, so a tile would be over "
                f"{MAX_SIDE} pixels a side. Check the resolutions, or save it as a pyramid."
            )
        return grid

    @cached_property
    def shape(self) -> tuple[int, int]:
        """Rows and columns."""
        bounds = self.slide.bounds
        return math.ceil(bounds.height / self.height), math.ceil(bounds.width / self.width)

    @cached_property
    def level(self) -> int:
        """The level that tiles are read from."""
        return self.slide.level_for(min(self.width, self.height) / self.side)

    def box(self, number: int) -> Box:
        """Return where a tile lies on the slide."""
        row, column = divmod(int(number), self.shape[1])
        x = min(column * self.width, self.slide.bounds.width - self.width)
        y = min(row * self.height, self.slide.bounds.height - self.height)
        return Box(x, y, self.width, self.height)

    def positions(self, numbers: Numbers) -> NDArray[np.intp]:
        """Return each tile's column and row, as N×2."""
        return np.stack(np.divmod(numbers, self.shape[1])[::-1], axis=1)

    def edges(self, numbers: Numbers) -> NDArray[np.intp]:
        """Return the tiles' left, top, right and bottom on the slide, as 4×N."""
        size = np.array([self.width, self.height])
        corners = np.minimum(self.positions(numbers) * size, self.slide.bounds[2:] - size)
        return np.hstack([corners, corners + size]).T

    def reading_order(self, numbers: Numbers) -> Numbers:
        """Sort tiles down each band of rows and then across, so a stored tile is decoded once."""
        band = max(1, int(BLOCK_SIDE * self.slide.downsamples[self.level] / self.height))
        columns, rows = self.positions(numbers).T
        return numbers[np.lexsort((rows, columns, rows // band))]

    def read(self, number: int) -> NDArray[np.uint8]:
        """Return a tile's pixels."""
        return self.slide.read_tile(self.box(number), self.side)


def spread_order(mask: NDArray[np.bool_]) -> Numbers:
    """Return a mask's tiles in an order whose every beginning covers the tissue evenly."""
    rows, columns = np.nonzero(mask)
    curve = np.zeros_like(rows)  # Z-order, along which neighbours stay near each other.
    for bit in range(max(mask.shape).bit_length()):
        curve |= (rows >> bit & 1) << 2 * bit + 1 | (columns >> bit & 1) << 2 * bit
    along = np.flatnonzero(mask)[curve.argsort()]
    # The multiples of the golden ratio whose fractions are under any limit are evenly spaced.
    return along[(np.arange(1, len(along) + 1) * (1 + 5**0.5) / 2 % 1).argsort()]


def _check_detail(slide: Slide, mpp: float) -> None:
    found = f"{slide.path} has {max(slide.mpp):g} µm per pixel, and {mpp:g} is wanted"
    enlargement = max(slide.mpp) / mpp
    if enlargement > _MAX_ENLARGEMENT:
        raise InputError(
            f"{found}. Enlarging cannot supply the detail: use a finer scan, or correct the "
            "resolution with --slide-mpp."
        )
    if enlargement > 1.1:
        log.warning("%s. Its tiles are enlarged, and so blurred.", found)
