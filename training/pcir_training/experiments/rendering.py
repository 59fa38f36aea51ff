"""Glyphs drawn under controlled factors, after DiagViB-6 (Eulig et al. 2021)."""

import colorsys
import random
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pcir_training.experiments import textures

GREY = 127

# A factor's class names a range, from which each image draws its own value.
HUES = {"red": 0, "yellow": 60, "green": 120, "cyan": 180, "blue": 240, "magenta": 300}  # ± 15°
LIGHTNESSES = {"dark": 0, "darker": 2, "brighter": 4, "bright": 6}  # Elevenths, + 0 to 1
SCALES = {"small": 1 / 1.4, "smaller": 1 / 1.2, "normal": 1, "larger": 1.2, "large": 1.4}  # ± 0.05
HEIGHTS = {"upper": 1, "centre": 3, "lower": 5}  # Sevenths of the free space, + 0 to 1
SIDES = {"left": 1, "centre": 3, "right": 5}
_SECOND_COLOUR = 4  # Elevenths lighter than the first.


@dataclass(frozen=True, slots=True)
class Style:
    """The class of each factor that a glyph is drawn under."""

    hue: str
    texture: str
    lightness: str
    position: tuple[str, str]
    scale: str


TRAINING_STYLES = {
    "style-a": Style("red", "wood", "brighter", ("upper", "centre"), "larger"),
    "style-b": Style("green", "tiles", "bright", ("centre", "centre"), "large"),
}
# The paper gives the order of the shifts but not their values. None of these occurs in training.
SHIFTED_FACTORS = ("hue", "texture", "lightness", "position")
_FULLY_SHIFTED = {
    "style-a": Style("magenta", "carpet", "darker", ("lower", "left"), "larger"),
    "style-b": Style("cyan", "bricks", "dark", ("centre", "right"), "large"),
}


def style_of(site: str, shifts: int) -> Style:
    """Return a training style with the first `shifts` of SHIFTED_FACTORS changed."""
    changes = {factor: getattr(_FULLY_SHIFTED[site], factor) for factor in SHIFTED_FACTORS[:shifts]}
    return replace(TRAINING_STYLES[site], **changes)


@dataclass(frozen=True, slots=True, eq=False)
class Drawing:
    """An image that is drawn when it is read. One seed draws alike within any style's ranges.

    The glyph's size in pixels does not depend on `canvas`, so a small canvas loses no detail.
    """

    glyph: NDArray[np.uint8]
    style: Style
    canvas: int
    seed: int

    def read(self) -> NDArray[np.uint8]:
        """Draw the glyph in its style."""
        draw, style = random.Random(self.seed).random, self.style
        side = round(len(self.glyph) * (SCALES[style.scale] + 0.1 * draw() - 0.05))
        scaled = Image.fromarray(self.glyph).resize((side, side), Image.Resampling.BILINEAR)
        ink = np.asarray(scaled)[..., None] / 255

        hue = (HUES[style.hue] + 30 * draw() - 15) / 360 % 1
        first, second = (
            255 * np.array(colorsys.hls_to_rgb(hue, (lightness + draw()) / 11, 1))
            for lightness in LIGHTNESSES[style.lightness] + np.array([0, _SECOND_COLOUR])
        )
        y, x = (int(draw() * (textures.SIDE - side)) for _ in range(2))
        blend = textures.texture(style.texture)[y : y + side, x : x + side, None]
        fill = first + blend * (second - first)

        sevenths = HEIGHTS[style.position[0]], SIDES[style.position[1]]
        top, left = (round((start + draw()) / 7 * (self.canvas - side)) for start in sevenths)
        pixels = np.full((self.canvas, self.canvas, 3), GREY, np.uint8)
        pixels[top : top + side, left : left + side] = np.rint(GREY + ink * (fill - GREY))
        return pixels
