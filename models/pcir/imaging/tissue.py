"""What can be said of patches from their pixels alone: glass, stain and focus.

Each function takes one H×W×3 patch or a stack of them. A stack costs far less for each patch, above
all beside other threads, since each numpy call hands the interpreter's lock over.
"""

import numpy as np
from numpy.typing import NDArray

from pcir.imaging.stain import optical_density

GLASS_LEVEL = 210  # A pixel is glass when all three channels are at least this bright.
MIN_TISSUE_SHARE = 0.02  # Fat is mostly empty space, and must still count as tissue.
DARK_LEVEL = 200

# The stain and focus statistics. Bundles store references to these numbers, so changing what one
# means needs a new bundle format. Format 1 has the first eight.
LOG_DENSITY = slice(0, 3)  # The mean optical density of tissue, in red, green and blue.
LOG_CONTRAST = slice(3, 5)  # Its standard deviation, in red and green.
WHITE_LEVEL = 5
SHARPNESS = slice(6, 8)  # Of brightness, which focus sets, and of colour, which compression takes.
BLUE_CONTRAST = 8  # The log of blue's standard deviation over red's.
BLUE_COUPLING = 9  # How much more green correlates with blue than with red, as Fisher's z.
BLACK_LEVEL = 10
STATISTICS = 11
DENSITY_OFFSET = 0.02  # Added before the logarithm, which it keeps finite on glass.


def is_background(pixels: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """Say of each patch whether it is bare glass."""
    return np.asarray(_is_tissue(_sample(pixels)).mean(axis=-1) < MIN_TISSUE_SHARE)


def dark_share(pixels: NDArray[np.uint8]) -> NDArray[np.float64]:
    """Return each patch's share of dark pixels."""
    brightness = _sample(pixels).sum(axis=0, dtype=np.uint16)
    return np.asarray((brightness < 3 * DARK_LEVEL).mean(axis=-1))


def stain_and_focus(pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Measure how each patch was stained and scanned. Meaningless for bare glass."""
    step = _step(pixels)
    columns = _planes(pixels[..., ::step, :])
    sample = columns[..., ::step, :].reshape(*columns.shape[:-2], -1)
    weights = _is_tissue(sample).astype(np.float32)
    count = weights.sum(axis=-1).clip(min=1)

    density = optical_density(sample)
    mean = np.einsum("...p,...p", density, weights) / count
    density -= mean[..., None]
    density *= weights
    variance = np.einsum("...p,...p", density, density) / count
    with_green = np.einsum("...p,...p", density[::2], density[1]) / count
    floored = variance + 1e-4
    coupling = np.arctanh(0.98 * with_green / np.sqrt(floored[::2] * floored[1]))
    red, green, blue = columns.astype(np.int16)
    parts = [
        *np.log(mean + DENSITY_OFFSET),
        *np.log(np.sqrt(variance[:2]) + 0.01),
        sample.max(axis=-1).sum(axis=0) / 765,
        _sharpness(green),
        _sharpness(red - blue),
        np.log(floored[2] / floored[0]) / 2,
        coupling[1] - coupling[0],
        sample[1].min(axis=-1) / 255,
    ]
    return np.stack(parts, axis=-1, dtype=np.float32)


def _step(pixels: NDArray[np.uint8]) -> int:
    """About 48×48 pixels tell as much as all of them."""
    return max(1, round(int(pixels.shape[-3]) / 48))


def _planes(pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:  # 3 × … × H × W
    return np.ascontiguousarray(np.moveaxis(pixels, -1, 0))


def _sample(pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:  # 3 × … × pixels
    planes = _planes(pixels[..., :: _step(pixels), :: _step(pixels), :])
    return planes.reshape(*planes.shape[:-2], -1)


def _is_tissue(sample: NDArray[np.uint8]) -> NDArray[np.bool_]:
    return np.asarray(sample.min(axis=0) < GLASS_LEVEL)


def _sharpness(plane: NDArray[np.int16]) -> NDArray[np.float64]:
    """Curvature over slope. As a ratio it hardly depends on contrast, and so on stain."""
    slope = np.diff(plane, axis=-2)
    floor = 0.05 * plane.shape[-2] * plane.shape[-1]
    bent, steep = (
        np.abs(change).sum(axis=(-2, -1), dtype=np.int32) + floor
        for change in (np.diff(slope, axis=-2), slope)
    )
    return np.asarray(np.log(bent / steep))
