"""The tiles of a slide at a model's resolution. Scoring and cutting both take them from here."""

import logging
import math
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pcir.errors import InputError
from pcir.imaging.decode import MAX_SIDE
from pcir.imaging.patches import Patch
from pcir.imaging.tissue import is_background
from pcir.parallel import available_cores, map_ahead
from pcir.slides.readers import Box, Slide

log = logging.getLogger(__name__)

_MOST_ENLARGED = 2.1
_READERS = min(4, available_cores())


@dataclass(frozen=True)
class Grid:
    """Whole tiles, edge to edge, numbered row by row.

    The last row and column move back to fit the slide, since padding would look like an anomaly.

    Attributes:
        side: Of a tile as it is read, in pixels.
        width: Of a tile on the slide, in full-resolution pixels. So is `height`.
    """

    slide: Slide
    side: int
    width: int
    height: int

    @classmethod
    def over(cls, slide: Slide, side: int, mpp: float) -> Self:
        _check_detail(slide, mpp)
        grid = cls(slide, side, *(max(1, round(side * mpp / own)) for own in slide.mpp))
        if grid.width > slide.bounds.width or grid.height > slide.bounds.height:
            raise InputError(
                f"{slide.path} is {slide.bounds.width}×{slide.bounds.height} pixels, and one tile "
                f"needs {grid.width}×{grid.height}. Is it a thumbnail, or its resolution wrong?"
            )
        if max(grid.width, grid.height) / slide.downsamples[grid.level] > MAX_SIDE:
            raise InputError(
                f"{slide.path} has no level near {mpp:g} µm a pixel, so a tile would be over "
                f"{MAX_SIDE} pixels a side. Check the resolutions, or save it as a pyramid."
            )
        return grid

    @property
    def shape(self) -> tuple[int, int]:
        """Rows and columns."""
        bounds = self.slide.bounds
        return math.ceil(bounds.height / self.height), math.ceil(bounds.width / self.width)

    @property
    def level(self) -> int:
        return self.slide.level_for(min(self.width, self.height) / self.side)

    def box(self, number: int) -> Box:
        row, column = divmod(int(number), self.shape[1])
        x = min(column * self.width, self.slide.bounds.width - self.width)
        y = min(row * self.height, self.slide.bounds.height - self.height)
        return Box(x, y, self.width, self.height)

    def read(self, box: Box) -> NDArray[np.uint8]:
        # About as sharp as a pyramid's own levels. Bilinear is softer, so scores would depend on
        # which levels a slide happens to have.
        region = self.slide.read(box, self.level)
        return np.array(region.resize((self.side, self.side), Image.Resampling.HAMMING))

    def tissue(self, numbers: Iterable[int]) -> Generator[tuple[Box, Patch]]:
        """Those of these tiles that are not bare glass, in order. Close it before the slide."""
        with closing(map_ahead(self._patch, map(self.box, numbers), _READERS)) as tiles:
            yield from (tile for tile in tiles if not is_background(tile[1].pixels))

    def _patch(self, box: Box) -> tuple[Box, Patch]:
        return box, Patch(self.read(box))


def _check_detail(slide: Slide, mpp: float) -> None:
    found = f"{slide.path} has {max(slide.mpp):g} µm a pixel, and {mpp:g} is wanted"
    enlargement = max(slide.mpp) / mpp
    if enlargement > _MOST_ENLARGED:
        raise InputError(
            f"{found}. Enlarging cannot supply the detail: use a finer scan, or correct the "
            "resolution with --slide-mpp."
        )
    if enlargement > 1.1:
        log.warning("%s. Its tiles are enlarged, and so blurred.", found)
