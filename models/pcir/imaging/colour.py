"""Colour statistics that need no model. The best of them is the baseline that a model must beat."""

import numpy as np
from numpy.typing import NDArray

# In the order of `colour_statistics`' columns. Each tends to rise with the density of nuclei.
COLOUR_STATISTICS = (
    "share of dark pixels",
    "share of red-absorbing pixels",
    "mean saturation",
    "mean of blue minus red",
)


def colour_statistics(pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Measure each of `COLOUR_STATISTICS` on one H×W×3 patch, or on a stack of them."""
    step = max(1, round(pixels.shape[-3] / 48))  # About 48×48 pixels tell as much as all of them.
    red, green, blue = np.moveaxis(pixels[..., ::step, ::step, :], -1, 0).astype(np.int16, "C")
    maps = (
        red + green + blue < 600,
        (230 - red).clip(0, 40) / np.float32(40),
        np.maximum(np.maximum(red, green), blue) - np.minimum(np.minimum(red, green), blue),
        blue - red,
    )
    return np.stack([values.mean(axis=(-2, -1)) for values in maps], axis=-1, dtype=np.float32)
