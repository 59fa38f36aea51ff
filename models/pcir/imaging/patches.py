"""The first step of every road: from whatever the caller has to a patch of the model's size."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pcir.errors import ImageError
from pcir.imaging.decode import MAX_SIDE, ImageSource, read_resized


@dataclass(frozen=True, slots=True)
class Patch:
    pixels: NDArray[np.uint8]
    message: str | None = None


def read_patch(image: ImageSource, side: int, *, max_side: int = MAX_SIDE) -> Patch | ImageError:
    """The patch, or the reason why there is none: one bad image must not stop its neighbours."""
    try:
        pixels, (width, height) = read_resized(image, side, max_side=max_side)
    except ImageError as error:
        return error.with_traceback(None)
    message = None if height == width == side else f"resized from {width}×{height}"
    return Patch(pixels, message)
