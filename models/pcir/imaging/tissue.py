"""What can be said of patches from their pixels alone: glass, stain and focus.

Each function takes one H×W×3 patch or a stack of them. A stack costs far less for each patch, above
all beside other threads, since each numpy call hands the interpreter's lock over.
"""

import numpy as np
from numpy.typing import NDArray

from pcir.imaging.stain import optical_density

GLASS_LEVEL = 210  # A pixel is glass when all three channels are at least this bright.
MIN_TISSUE_SHARE = 0.02  # Fat is mostly empty space, and must still count as tissue.

# The stain and focus statistics. Bundles store references to these numbers, so changing what one
# means needs a new bundle format. Format 1 has the first eight, on the fine grid.
LOG_DENSITY = slice(0, 3)  # The mean optical density of tissue, in red, green and blue.
LOG_CONTRAST = slice(3, 5)  # Its standard deviation, in red and green.
WHITE_LEVEL = 5
SHARPNESS = slice(6, 8)  # Of brightness, which focus sets, and of colour, which compression takes.
BLUE_CONTRAST = 8  # The log of blue's standard deviation over red's.
BLUE_COUPLING = 9  # How much more green correlates with blue than with red, as Fisher's z.
BLACK_LEVEL = 10
STATISTICS = 11
DENSITY_OFFSET = 0.02  # Added before the logarithm, which it keeps finite on glass.

# Pixels are sampled on a grid with about this many to a side.
COARSE_GRID = 24
FINE_GRID = 48  # For glass, and for the statistics of format 1.

# Sampled pixels at a time. With more, the allocator hands the temporary arrays back to the system
# after each use, which costs four times the arithmetic.
_BLOCK = 4 * FINE_GRID**2


def is_background(pixels: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """Say of each patch whether it is bare glass."""
    step = _step(pixels, FINE_GRID)
    planes = np.ascontiguousarray(np.moveaxis(pixels[..., ::step, ::step, :], -1, 0))
    return np.asarray((planes.min(axis=0) < GLASS_LEVEL).mean(axis=(-2, -1)) < MIN_TISSUE_SHARE)


def stain_and_focus(pixels: NDArray[np.uint8], grid: int = COARSE_GRID) -> NDArray[np.float32]:
    """Measure how each patch was stained and scanned. Meaningless for bare glass."""
    statistics, _ = stain_focus_and_background(pixels.reshape(-1, *pixels.shape[-3:]), grid)
    return statistics.reshape(*pixels.shape[:-3], STATISTICS)


def stain_focus_and_background(
    stack: NDArray[np.uint8], grid: int
) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    """Give `stain_and_focus` and `is_background` of a stack, in one pass over its pixels."""
    size, step = _BLOCK // grid**2, _step(stack, grid)
    blocks = [_moments(stack[start : start + size], step) for start in range(0, len(stack), size)]
    moments = np.concatenate(blocks, axis=1)
    tissue_share, white, black = moments[:3]
    mean, variance, with_green = moments[3:6], moments[6:9], moments[9:11]
    slope, curvature = moments[11:13], moments[13:15]
    floored = variance + 1e-4
    coupling = np.arctanh(0.98 * with_green / np.sqrt(floored[::2] * floored[1]))

    statistics = np.empty((STATISTICS, len(stack)), np.float32)
    statistics[LOG_DENSITY] = np.log(mean + DENSITY_OFFSET)
    statistics[LOG_CONTRAST] = np.log(np.sqrt(variance[:2]) + 0.01)
    statistics[WHITE_LEVEL] = white / 765
    # As a ratio, sharpness hardly depends on contrast, and so on stain.
    statistics[SHARPNESS] = np.log((curvature + 0.05) / (slope + 0.05))
    statistics[BLUE_CONTRAST] = np.log(floored[2] / floored[0]) / 2
    statistics[BLUE_COUPLING] = coupling[1] - coupling[0]
    statistics[BLACK_LEVEL] = black / 255

    # Only a patch with little tissue on this grid needs the fine one, which has the last word.
    is_glass = tissue_share < 10 * MIN_TISSUE_SHARE
    if is_glass.any():
        is_glass[is_glass] = is_background(stack[is_glass])
    return statistics.T, is_glass


def _moments(block: NDArray[np.uint8], step: int) -> NDArray[np.float64]:
    """All that needs the pixels, as a row for each number and a column for each patch."""
    columns = np.ascontiguousarray(block[:, :, ::step].transpose(3, 0, 1, 2))
    sample = columns[:, :, ::step].reshape(3, len(block), -1)
    weights = (sample.min(axis=0) < GLASS_LEVEL).astype(np.float32)
    count = weights.sum(axis=-1)
    divisor = np.maximum(count, 1)

    density = optical_density(sample)
    mean = np.vecdot(density, weights) / divisor
    density -= mean[..., None]
    density *= weights

    edges = columns[:2].astype(np.int16)  # Red less blue, and green.
    edges[0] -= columns[2]
    slope = edges[:, :, 1:] - edges[:, :, :-1]
    curvature = slope[:, :, 1:] - slope[:, :, :-1]
    changes = [np.abs(c, out=c).sum(axis=(2, 3), dtype=np.int32)[::-1] for c in (slope, curvature)]

    levels = [count / sample.shape[-1], sample.max(axis=-1).sum(axis=0), sample[1].min(axis=-1)]
    products = np.concatenate([np.vecdot(density, density), np.vecdot(density[::2], density[1])])
    sharpness = np.concatenate(changes) / columns[0, 0].size
    return np.concatenate([np.array(levels, np.float64), mean, products / divisor, sharpness])


def _step(pixels: NDArray[np.uint8], grid: int) -> int:
    return max(1, round(int(pixels.shape[-3]) / grid))
