"""From whatever the caller has to a patch of the model's size, or the reason why it is none."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pcir.errors import ImageError
from pcir.imaging.decode import MAX_SIDE, ImageSource, SizeCheck, read_resized
from pcir.imaging.formats import USE_SLIDE_SCORING

_MAX_SHRINK = 8
_NEVER_A_REGION = 512  # Pixels a side.
_NEVER_A_CORNER = 28
_TILE_SIDES = (128, 224, 256, 512)  # Of a slide's tiles, and of no camera.


@dataclass(frozen=True, slots=True)
class Patch:
    """Pixels of the model's size, and a note if they were resized to it."""

    pixels: NDArray[np.uint8]
    message: str | None = None


def read_patch(
    image: ImageSource, side: int, *, max_side: int = MAX_SIDE, check: SizeCheck | None = None
) -> Patch | ImageError:
    """Read a patch, or return the reason why there is none, so that its neighbours go on.

    `check` refuses a width and height before decoding. By default, any shape is taken.
    """
    try:
        pixels, (width, height) = read_resized(image, side, max_side=max_side, check=check)
    except ImageError as error:
        return error.with_traceback(None)
    message = None if height == width == side else f"resized from {width}×{height}"
    return Patch(pixels, message)


def is_region(width: int, height: int, side: int, patch_size: int | None = None) -> bool:
    """Tell whether an image is too large to be shrunk to one patch of a model of `side` pixels."""
    return max(width, height) > max(_NEVER_A_REGION, _MAX_SHRINK * side, 2 * (patch_size or 0))


def check_shape(width: int, height: int, *, side: int, patch_size: int | None = None) -> None:
    """Raise an `ImageError` for a large region, or a strip or corner from a slide's edge.

    `side` is the model's input size, and `patch_size` that of its training patches, where known.
    """
    if width == height == side:
        return
    short, long = sorted((width, height))
    found = f"the image is {width}×{height} pixels"
    if is_region(width, height, side, patch_size):
        raise ImageError(
            f"{found}: a slide or a large region, and the model takes patches of {side}×{side}. "
            + USE_SLIDE_SCORING
        )
    # Up to 4:3 passes, and a camera's 3:2 or 16:9 too if neither side is then enlarged.
    is_photograph = long not in _TILE_SIDES and short >= min(side, patch_size or side)
    if long >= 2 * short or (3 * long > 4 * short and not is_photograph):
        raise ImageError(
            f"{found}: a strip, as from a slide's edge, which would be stretched to a square. "
            "Give whole, square tiles"
        )
    if long < min(side, patch_size or 3 * _NEVER_A_CORNER) / 3:
        raise ImageError(f"{found}: too small for a model of {side}×{side}. Give whole tiles")
