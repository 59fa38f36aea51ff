"""MNIST and Fashion-MNIST, drawn under controlled factors, after DiagViB-6 (Eulig et al. 2021)."""

import colorsys
import gzip
import random
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.ndimage import gaussian_filter

from pcir.errors import InputError

GREY = 127
_SIDE = 128  # Of a texture.
_Y, _X = np.mgrid[:_SIDE, :_SIDE]


def _noise(blur: float | tuple[float, float]) -> NDArray[np.float64]:
    # RandomState's stream is frozen, so that a NumPy release cannot change the benchmark.
    field = gaussian_filter(np.random.RandomState(0).normal(size=_X.shape), blur, mode="wrap")
    return np.asarray(field / field.std())


_MORTAR = (_Y % 4 == 0) | ((_X + 5 * (_Y // 4)) % 10 == 0)
TEXTURES = {  # Each blends a glyph's two colours, from 0 to 1.
    "tiles": np.where((_X % 6 == 0) | (_Y % 6 == 0), 0, 0.8 + 0.1 * _noise(3)),
    "wood": 0.5 + 0.5 * np.sin(1.3 * _X + 2 * _noise((10, 3))),
    "carpet": 0.5 + 0.3 * _noise(0.6),
    "bricks": np.where(_MORTAR, 1, 0.25 + 0.12 * _noise(1.5)),
}


class Style(NamedTuple):
    """The ranges from which each image draws its own values, in the order of the paper's shifts."""

    hue: int  # Degrees, ± 15.
    texture: str
    lightness: int  # Elevenths, + 0 to 1. The second colour is four lighter.
    position: tuple[int, int]  # Sevenths of the free height and width, + 0 to 1.
    scale: float  # ± 0.05, and never shifted.


# As trained on, and fully shifted. The paper gives no shifted values, so these are ours.
STYLES = {
    "style-a": (Style(0, "wood", 4, (1, 3), 1.2), Style(300, "carpet", 2, (5, 1), 1.2)),
    "style-b": (Style(120, "tiles", 6, (3, 3), 1.4), Style(180, "bricks", 0, (3, 5), 1.4)),
}


@dataclass(frozen=True, slots=True, eq=False)
class Drawing:
    """An image that is drawn when it is read. A small canvas loses margin, and no detail."""

    glyph: NDArray[np.uint8]
    style: Style
    canvas: int
    seed: int

    def read(self) -> NDArray[np.uint8]:
        """Draw the glyph. One seed draws alike within any style's ranges."""
        draw, style = random.Random(self.seed).random, self.style
        side = round(len(self.glyph) * (style.scale + 0.1 * draw() - 0.05))
        scaled = Image.fromarray(self.glyph).resize((side, side), Image.Resampling.BILINEAR)
        ink = np.asarray(scaled)[..., None] / 255
        hue = (style.hue + 30 * draw() - 15) / 360 % 1
        first, second = (
            255 * np.array(colorsys.hls_to_rgb(hue, (lightness + draw()) / 11, 1))
            for lightness in (style.lightness, style.lightness + 4)
        )
        y, x = (int(draw() * (_SIDE - side)) for _ in range(2))
        blend = TEXTURES[style.texture][y : y + side, x : x + side, None].clip(0, 1)
        fill = first + blend * (second - first)
        top, left = (round((at + draw()) / 7 * (self.canvas - side)) for at in style.position)
        pixels = np.full((self.canvas, self.canvas, 3), GREY, np.uint8)
        pixels[top : top + side, left : left + side] = np.rint(GREY + ink * (fill - GREY))
        return pixels


def read_glyphs(folder: Path, part: str) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Read the N×28×28 images of "train" or "t10k", and their N classes."""
    classes = _read_idx(folder / f"{part}-labels-idx1-ubyte", -1)
    return _read_idx(folder / f"{part}-images-idx3-ubyte", len(classes), 28, 28), classes


def _read_idx(plain: Path, *shape: int) -> NDArray[np.uint8]:
    path = plain if plain.is_file() else plain.with_suffix(".gz")
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        magic, *stated = struct.unpack_from(f">{len(shape) + 1}I", data)
        if magic != 0x800 + len(shape):
            raise ValueError("it is not an idx file of bytes")
        values = np.frombuffer(data, np.uint8, offset=4 * (len(shape) + 1))
        return values.reshape(stated).reshape(shape)
    except (OSError, EOFError, zlib.error, struct.error, ValueError) as error:
        raise InputError(
            f"{path} is damaged or missing ({error}). Give the folder of the four idx files."
        ) from error
