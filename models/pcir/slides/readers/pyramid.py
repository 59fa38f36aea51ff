"""What every reader gives: the levels of an image pyramid, and their true scales."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pcir.slides.resolution import Mpp

Size = tuple[int, int]  # Width and height.
Pixels = NDArray[np.uint8]
WHITE = 255
BAND = 2048  # Rows of a level that are read together, from left to right.

# A 40× scan's second level has a sixteenth of the first one's pixels. One that is 4% coarser than
# the model finds the same, and at 8% some AUROC is lost (benchmarks/slide_fidelity.py).
_MOST_COARSER, _MOST_FINER = 1.06, 1.1


class Unsupported(NotImplementedError):
    """A sound file that holds no brightfield scan that can be read. The message says why."""


class Box(NamedTuple):
    """A rectangle of pixels."""

    x: int
    y: int
    width: int
    height: int


class Pyramid(ABC):
    """One scanned region of an open file, safe to read from several threads."""

    bounds: Box  # The scanned part, in full-resolution pixels.
    mpp: Mpp  # As the file records it.
    downsamples: Sequence[float]  # How many times smaller each level is, ascending from 1.
    icc_profile: bytes | None

    @abstractmethod
    def read(self, box: Box, level: int) -> Pixels:
        """Return a box of a level's own pixels as RGB, white where nothing was scanned."""

    @abstractmethod
    def close(self) -> None:
        """Release the file."""

    def gaps(self, edges: NDArray[Any]) -> NDArray[np.bool_]:
        """Say which boxes have lost pixels, and which lie wholly where nothing was stored."""
        return np.zeros((2, edges.shape[1]), bool)

    def level_for(self, downsample: float) -> int:
        """Return the smallest level that still has the detail."""
        finer = sum(scale <= downsample * _MOST_COARSER for scale in self.downsamples)
        return max(0, finer - 1)


def possible_scales(base: Size, level: Size, stored_tile: Size) -> set[float]:
    """Return the scales at which an image of this size could be a level of `base`.

    Some scanners pad each level to whole tiles, so the ratio of the sizes can be far from true.
    """
    full, ratio = np.array(base), max(base) / max(level)

    def is_exact(scale: float) -> bool:
        return ratio > 1 and bool(np.abs(full / scale - level).max() <= 1)

    padded = {2**n: np.ceil(full / 2**n / stored_tile) * stored_tile for n in range(1, 16)}
    fitting: set[float] = {scale for scale, size in padded.items() if tuple(size) == level}
    fitting |= {round(ratio)} if is_exact(round(ratio)) else set()
    return fitting or ({ratio} if is_exact(ratio) else set())


def infer_downsample(base: Size, level: Size, stored_tile: Size) -> float | None:
    """Tell a level's scale from its size, or return None if the size leaves it in doubt."""
    scales = possible_scales(base, level, stored_tile)
    return scales.pop() if len(scales) == 1 else None


def paste(region: Pixels, box: Box, piece: Pixels, x: int, y: int) -> None:
    """Copy into `region`, which shows `box`, its part of a piece whose corner is at (x, y)."""
    top, left = max(0, y - box.y), max(0, x - box.x)
    inside = piece[max(0, box.y - y) :, max(0, box.x - x) :][: box.height - top, : box.width - left]
    region[top : top + inside.shape[0], left : left + inside.shape[1]] = inside


def resample(
    pixels: Pixels, corners: NDArray[np.float64], extent: NDArray[np.float64], tiles: Pixels
) -> None:
    """Fill `tiles` from boxes of one `extent`, which lie one below the other in `pixels`."""
    side = tiles.shape[1]
    if extent.max() > _MOST_FINER * side:
        # Hamming's filter is about as sharp as a pyramid's own levels. Bilinear is softer, so
        # scores would depend on which levels a slide happens to have.
        for tile, (x, y) in zip(tiles, corners, strict=True):
            own = Image.fromarray(pixels[int(y) : math.ceil(y + extent[1])])
            box = x, y % 1, x + extent[0], y % 1 + extent[1]
            tile[:] = own.resize((side, side), Image.Resampling.HAMMING, box)
        return
    # This near to the model's scale, interpolating softens every pixel and moves the scores more
    # than repeating or dropping a few lines does. Taking the nearest is far quicker, too.
    centres = (corners[..., None] + np.outer(extent, np.arange(side) + 0.5) / side).astype(int)
    columns, rows = centres[0, 0].tolist(), centres[:, 1]
    breaks = np.flatnonzero(np.diff(centres[0, 0]) != 1) + 1
    runs = [pixels[:, columns[a] : columns[b - 1] + 1] for a, b in pairwise([0, *breaks, side])]
    np.hstack(runs).take(rows, axis=0, out=tiles, mode="clip")
