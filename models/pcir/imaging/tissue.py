"""What can be said of patches from their pixels alone, without a network.

Each function takes one H×W×3 patch or a stack of them. A stack costs far less for each patch, above
all beside other threads, since each numpy call hands the interpreter's lock over.
"""

import numpy as np
from numpy.typing import NDArray

from pcir.imaging.stain import optical_density

GLASS_LEVEL = 210  # A pixel is glass when all three channels are at least this bright.
MIN_TISSUE_SHARE = 0.02  # Fat is mostly empty space, and must still count as tissue.
DARK_LEVEL = 200

# The parts of a look. Bundles store references to these numbers, so changing what one means needs
# a new bundle format.
LOG_DENSITY = slice(0, 3)  # Of tissue, in red, green and blue. Then its spread in red and green.
WHITE_LEVEL = 5
SHARPNESS = slice(6, 8)  # Of brightness, which focus sets, and of colour, which compression takes.
LOOK_SIZE = 8


def is_background(pixels: NDArray[np.uint8]) -> NDArray[np.bool_]:
    return np.asarray(_is_tissue(_sample(pixels)).mean(axis=-1) < MIN_TISSUE_SHARE)


def dark_share(pixels: NDArray[np.uint8]) -> NDArray[np.float64]:
    """The trivial baseline's score."""
    brightness = _sample(pixels).sum(axis=0, dtype=np.uint16)
    return np.asarray((brightness < 3 * DARK_LEVEL).mean(axis=-1))


def stain_and_focus(pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
    """How a patch was stained and scanned, in `LOOK_SIZE` numbers. Meaningless for background."""
    step = _step(pixels)
    columns = _planes(pixels[..., ::step, :])
    sample = columns[..., ::step, :].reshape(*columns.shape[:-2], -1)
    weights = _is_tissue(sample).astype(np.float32)
    weights /= weights.sum(axis=-1, keepdims=True).clip(min=1)

    density = optical_density(sample)
    mean = np.einsum("...p,...p", density, weights)
    deviation = density[:2] - mean[:2, ..., None]
    variance = np.einsum("...p,...p", deviation * deviation, weights)
    red, green, blue = columns.astype(np.int16)
    parts = [
        *np.log(mean + 0.02),
        *np.log(np.sqrt(variance) + 0.01),
        sample.max(axis=-1).sum(axis=0) / 765,
        _sharpness(green),
        _sharpness(red - blue),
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
