"""The grid of tiles over a slide at a model's resolution."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from pcir.errors import InputError
from pcir.imaging.decode import MAX_SIDE
from pcir.slides.readers import Box, Slide
from pcir.slides.readers.pyramid import BAND

Numbers = NDArray[np.intp]

_MAX_ENLARGEMENT = 1.25  # Beyond this, tiles are so blurred that their scores are wrong.
MAX_TILES = 2**24  # A 75×50 mm slide has 6.5 million tiles of 96 pixels at 0.25 µm.


@dataclass(frozen=True)
class Grid:
    """Whole tiles, edge to edge, numbered row by row.

    Each scanned region begins a row. Its last row and column move back to fit it, since padding
    would look like an anomaly.
    """

    slide: Slide
    side: int  # Of a tile as it is read, in pixels.
    mpp: float  # Of a tile as it is read.
    width: int  # Of a tile on the slide, in full-resolution pixels.
    height: int

    @classmethod
    def over(cls, slide: Slide, side: int, mpp: float) -> Self:
        """Lay tiles of `side` pixels at `mpp` over a slide, or say why that cannot be done."""
        if max(slide.mpp) > _MAX_ENLARGEMENT * mpp:
            raise InputError(
                f"{slide.path} has {max(slide.mpp):g} µm per pixel, and {mpp:g} is wanted. "
                "Enlarging cannot supply the detail: use a finer scan or a coarser model. If the "
                "file's resolution is wrong, correct it in a slide manifest's column \"mpp\"."
            )
        grid = cls(slide, side, mpp, *(max(1, round(side * mpp / own)) for own in slide.mpp))
        size = f"{slide.path} is {slide.bounds.width}×{slide.bounds.height} pixels"
        if grid.width > slide.bounds.width or grid.height > slide.bounds.height:
            raise InputError(
                f"{size}, and one tile needs {grid.width}×{grid.height} "
                f"({side * mpp:.0f} µm). Give a larger region, or check its resolution."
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
    def first_rows(self) -> list[int]:
        """The row at which each of the slide's regions begins, and then the number of rows."""
        firsts, end = [], 0
        for region in self.slide.regions:
            firsts.append(max(end, round(region.y / self.height)))
            end = firsts[-1] + math.ceil(region.height / self.height)
        return [*firsts, end]

    @cached_property
    def shape(self) -> tuple[int, int]:
        """Rows and columns."""
        return self.first_rows[-1], math.ceil(self.slide.bounds.width / self.width)

    @cached_property
    def _rows(self) -> NDArray[np.intp]:
        """For each row, the left edge of its last tile, and its top edge."""
        rows = np.empty((self.shape[0], 2), np.intp)
        for first, region in zip(self.first_rows, self.slide.regions, strict=False):
            down = np.arange(len(rows) - first) * self.height
            rows[first:, 0] = max(0, region.width - self.width)
            rows[first:, 1] = region.y + down.clip(max=max(0, region.height - self.height))
        return rows

    @cached_property
    def level(self) -> int:
        """The level that tiles are read from."""
        return self.slide.level_for(min(self.width, self.height) / self.side)

    def box(self, number: int) -> Box:
        """Return where a tile lies on the slide."""
        row, column = divmod(int(number), self.shape[1])
        last, y = self._rows[row].tolist()
        return Box(min(column * self.width, last), y, self.width, self.height)

    def positions(self, numbers: Numbers) -> NDArray[np.intp]:
        """Return each tile's column and row, as N×2."""
        return np.stack(np.divmod(numbers, self.shape[1])[::-1], axis=1)

    def edges(self, numbers: Numbers) -> NDArray[np.intp]:
        """Return the tiles' left, top, right and bottom on the slide, as 4×N."""
        rows, columns = np.divmod(numbers, self.shape[1])
        left, top = np.minimum(columns * self.width, self._rows[rows, 0]), self._rows[rows, 1]
        return np.stack([left, top, left + self.width, top + self.height])

    def reading_order(self, numbers: Numbers) -> Numbers:
        """Sort tiles down each band of rows and then across, so a stored tile is decoded once."""
        band = max(1, int(BAND * self.slide.downsamples[self.level] / self.height))
        columns, rows = self.positions(numbers).T
        return numbers[np.lexsort((rows, columns, rows // band))]

    def read(self, numbers: Numbers) -> NDArray[np.uint8]:
        """Return the tiles' pixels, as N×side×side×3."""
        corners = self.edges(numbers)[:2].T
        return self.slide.read_tiles(corners, (self.width, self.height), self.side)


def spread_order(mask: NDArray[np.bool_]) -> Numbers:
    """Return a mask's tiles in an order whose every beginning covers the tissue evenly."""
    rows, columns = np.nonzero(mask)
    curve = np.zeros_like(rows)  # Z-order, along which neighbours stay near each other.
    for bit in range(max(mask.shape).bit_length()):
        curve |= (rows >> bit & 1) << 2 * bit + 1 | (columns >> bit & 1) << 2 * bit
    along = np.flatnonzero(mask)[curve.argsort()]
    # The multiples of the golden ratio whose fractions are under any limit are evenly spaced.
    return along[(np.arange(1, len(along) + 1) * (1 + 5**0.5) / 2 % 1).argsort()]
