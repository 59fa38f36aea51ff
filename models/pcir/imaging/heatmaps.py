"""The one heat scale of pictures, reports and the console: flagged tissue is hot, the rest clear.

The scale is fixed for a site and a false-positive rate, so that pictures can be compared.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

# RGBA at evenly spaced stops, from yellow to red. The first stop is far from transparent, so that
# tissue just over the threshold is plainly marked.
RAMP = ((255, 235, 0, 150), (255, 140, 0, 180), (225, 25, 0, 205))


@dataclass(frozen=True)
class HeatScale:
    """Maps scores to colours: clear below `low`, then yellow, and red from `high` on."""

    low: float
    high: float

    @classmethod
    def of(cls, calibration: Any, false_alarm_rate: float) -> Self:
        """Start at the threshold of a site's calibration, and be as wide as its normal scores."""
        low = calibration.threshold(false_alarm_rate)
        bottom, top = np.quantile(calibration.scores, [0.05, 0.95]).tolist()
        return cls(low, low + max(top - bottom, 1e-6))

    def describe(self) -> dict[str, Any]:
        """Return the scale as JSON, for clients that draw heat themselves."""
        return {"low": self.low, "high": self.high, "ramp": [list(stop) for stop in RAMP]}

    def colours(self, scores: ArrayLike) -> NDArray[np.uint8]:
        """Return RGBA for each score. NaN and scores below `low` are transparent."""
        level = (np.asarray(scores, np.float64) - self.low) / (self.high - self.low)
        is_hot = level >= 0
        stops = np.linspace(0, 1, len(RAMP))
        colours = np.zeros((*level.shape, 4), np.uint8)
        colours[is_hot] = np.transpose(
            [np.interp(level[is_hot], stops, channel) for channel in np.transpose(RAMP)]
        ).round()
        return colours


def draw_heat(
    pixels: NDArray[np.uint8],
    heatmap: ArrayLike,
    score: float | None,
    is_flagged: bool | None,
    scale: HeatScale,
) -> Image.Image:
    """Draw a flagged patch under its heat map, and any other patch as it is.

    The map is shifted so that its mean is the patch's score. That puts every detector's map on the
    scale of the threshold, so a flagged patch always shows heat.
    """
    picture = Image.fromarray(pixels)
    if not is_flagged or score is None:
        return picture
    cells = np.asarray(heatmap, np.float32)
    enlarged = np.asarray(Image.fromarray(cells).resize(picture.size, Image.Resampling.BILINEAR))
    heat = enlarged - enlarged.mean(dtype=np.float64) + score
    picture.paste(tint := Image.fromarray(scale.colours(heat)), mask=tint)
    return picture
