"""Heat maps as pictures, on a scale that is fixed for each site so that patches compare."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from pcir.scorer import Scorer

# From clear through green to yellow: H&E has neither colour, so heat is never taken for stain.
_RAMP = np.array([(0, 130, 140, 0), (40, 200, 90, 110), (255, 240, 0, 190)])


def heat_range(scorer: Scorer, site: str) -> tuple[float, float]:
    """The scores at which heat begins and is full, from the site's normal patches.

    It begins at their median. Their 99th percentile is halfway, which leaves room above it:
    a region's score varies more than a whole patch's.
    """
    median, rare = np.quantile(scorer.bundle.calibration.of(site).scores, [0.5, 0.99]).tolist()
    return median, median + max(2 * (rare - median), 1e-6)


def overlay(pixels: NDArray[np.uint8], heatmap: ArrayLike, low: float, high: float) -> Image.Image:
    """H×W×3 pixels under a map of any size. Scores up to `low`, and NaN, leave them as they are."""
    if not low < high:
        raise ValueError(f"The heat range from {low} to {high} is empty.")
    picture = Image.fromarray(pixels)
    heat = np.nan_to_num((np.asarray(heatmap, np.float32) - low) / (high - low))
    # Clipping comes after enlarging, so that the hottest region stays the centre of the heat.
    heat = np.asarray(Image.fromarray(heat).resize(picture.size, Image.Resampling.BILINEAR))
    levels = Image.fromarray(np.rint(255 * heat.clip(0, 1)).astype(np.uint8))
    levels.putpalette(_PALETTE, "RGBA")
    tint = levels.convert("RGBA")
    return Image.composite(tint.convert("RGB"), picture, tint)


def _palette() -> bytes:
    stops = np.linspace(0, 255, len(_RAMP))
    channels = [np.interp(np.arange(256), stops, channel) for channel in _RAMP.T]
    return np.stack(channels, axis=1).round().astype(np.uint8).tobytes()


_PALETTE = _palette()
