"""What can be said of a patch from its pixels alone, without a network."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pcir.stain import optical_density

GLASS_LEVEL = 210  # A pixel is glass when all three channels are at least this bright.
MIN_TISSUE_SHARE = 0.02  # Fat is mostly empty space, and must still count as tissue.
DARK_LEVEL = 200

# The parts of `Appearance.look`. Bundles store references to these numbers, so changing what one
# means needs a new bundle format.
LOG_DENSITY = slice(
    0, 3
)  # Of tissue, in red, green and blue. Then its log spread in red and green.
WHITE_LEVEL = 5
SHARPNESS = slice(6, 8)  # Of brightness, which focus sets, and of colour, which compression takes.
LOOK_SIZE = 8


class Appearance(NamedTuple):
    is_background: bool
    dark_share: float  # The trivial baseline's score.
    look: NDArray[np.float32]  # How the patch was stained and scanned.


def appearance(pixels: NDArray[np.uint8]) -> Appearance:
    # About 48×48 pixels tell as much as all of them, and this runs for every patch that is served.
    step = max(1, round(len(pixels) / 48))
    columns = np.ascontiguousarray(pixels[:, ::step].transpose(2, 0, 1))
    sample = columns[:, ::step].reshape(3, -1)
    dark = np.count_nonzero(sample.sum(axis=0, dtype=np.uint16) < 3 * DARK_LEVEL)
    dark_share = float(dark / sample.shape[1])
    tissue = sample.compress(sample.min(axis=0) < GLASS_LEVEL, axis=1)
    if tissue.size < MIN_TISSUE_SHARE * sample.size:
        return Appearance(True, dark_share, np.zeros(LOOK_SIZE, np.float32))

    density = optical_density(tissue)
    red, green, blue = columns.astype(np.int16)
    look = [
        *np.log(density.mean(axis=1) + 0.02),
        *np.log(density[:2].std(axis=1) + 0.01),
        sample.max(axis=1).sum() / 765,
        _sharpness(green),
        _sharpness(red - blue),
    ]
    return Appearance(False, dark_share, np.array(look, np.float32))


def _sharpness(plane: NDArray[np.int16]) -> float:
    """Curvature over slope. As a ratio it hardly depends on contrast, and so on stain."""
    slope = plane[1:] - plane[:-1]
    curvature = slope[1:] - slope[:-1]
    floor = 0.05 * plane.size
    return math.log((np.abs(curvature).sum() + floor) / (np.abs(slope).sum() + floor))
