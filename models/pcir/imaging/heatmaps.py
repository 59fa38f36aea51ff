"""The one heat scale of pictures, reports and the console: flagged tissue is hot, the rest clear.

The scale is fixed for a site and a false-alarm rate, so that pictures can be compared.
"""

from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

# RGBA at evenly spaced stops, from yellow to red. The first stop is far from transparent, so that
# tissue just over the threshold is plainly marked.
RAMP = ((255, 235, 0, 150), (255, 140, 0, 180), (225, 25, 0, 205))


class NormalScores(Protocol):
    """A site's calibration, as far as the heat scale needs it."""

    @property
    def scores(self) -> NDArray[np.float32]:
        """The scores of normal patches."""

    def threshold(self, false_alarm_rate: float) -> float:
        """Return the score above which a patch is flagged."""


@dataclass(frozen=True)
class HeatScale:
    """Maps scores to colours: clear below `low`, then yellow, and red from `high` on."""

    low: float
    high: float

    @classmethod
    def of(cls, calibration: NormalScores, false_alarm_rate: float) -> Self:
        """Return a site's scale. It starts at the threshold and is as wide as normal scores are."""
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
    return tinted(picture, Image.fromarray(scale.colours(heat)))


def tinted(picture: Image.Image, tint: Image.Image) -> Image.Image:
    """Lay an RGBA image over an RGB picture of the same size."""
    return Image.composite(tint.convert("RGB"), picture, tint)


# From clear through green to yellow: H&E has neither colour, so heat is never taken for stain.
_RAMP = np.array([(0, 130, 140, 0), (40, 200, 90, 110), (255, 240, 0, 190)])


def heat_range(scorer: Any, site: str) -> tuple[float, float]:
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
