"""What every reader gives: the levels of an image pyramid, and their true scales."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Size = tuple[int, int]  # Width and height.
WHITE = 255


class Box(NamedTuple):
    """A rectangle of pixels."""

    x: int
    y: int
    width: int
    height: int


class Pyramid(Protocol):
    """An open file, safe to read from several threads.

    Attributes:
        bounds: The scanned part, in full-resolution pixels.
        mpp: The µm per pixel that the file records, across and down.
        downsamples: How many times smaller each level is, ascending from 1.
    """

    bounds: Box
    mpp: tuple[float | None, float | None]
    downsamples: Sequence[float]
    icc_profile: bytes | None

    def read(self, box: Box, level: int) -> NDArray[np.uint8]:
        """Return a box of a level's own pixels as RGB, white where nothing was scanned."""

    def close(self) -> None:
        """Release the file."""


def infer_downsample(base: Size, level: Size, stored_tile: Size) -> float | None:
    """Tell a level's scale from its size, or return None if the size leaves it in doubt.

    Some scanners pad each level to whole tiles, so the ratio of the sizes can be far from true.
    """
    axes = list(zip(base, level, stored_tile, strict=True))
    ratio = max(base) / max(level)

    def is_exact(scale: float) -> bool:
        return all(abs(full / scale - small) <= 1 for full, small, _ in axes)

    def is_padded(scale: int) -> bool:
        return all(math.ceil(full / scale / tile) * tile == small for full, small, tile in axes)

    fitting = set(filter(is_padded, (2**power for power in range(1, 16))))
    if ratio >= 1 and is_exact(round(ratio)):
        fitting.add(round(ratio))
    if fitting:
        return fitting.pop() if len(fitting) == 1 else None
    return ratio if is_exact(ratio) else None


def paste(region: NDArray[np.uint8], box: Box, piece: NDArray[np.uint8], x: int, y: int) -> None:
    """Copy into `region`, which shows `box`, its part of a piece whose corner is at (x, y)."""
    inside = piece[max(0, box.y - y) : box.y + box.height - y]
    inside = inside[:, max(0, box.x - x) : box.x + box.width - x]
    top, left = max(0, y - box.y), max(0, x - box.x)
    region[top : top + inside.shape[0], left : left + inside.shape[1]] = inside
