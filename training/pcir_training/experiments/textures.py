"""Five procedural textures, each a square of values from 0 to 1 that blends a glyph's colours."""

from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter

Field = NDArray[np.floating]

SIDE = 128
_Y, _X = np.mgrid[:SIDE, :SIDE]


def _noise(blur: float | tuple[float, float]) -> Field:
    # RandomState's stream is frozen, so that a NumPy release cannot change the benchmark.
    field = gaussian_filter(np.random.RandomState(0).normal(size=(SIDE, SIDE)), blur, mode="wrap")
    return np.asarray(field / field.std())


def _tiles() -> Field:
    grout = (_X % 6 == 0) | (_Y % 6 == 0)
    return np.where(grout, 0, 0.8 + 0.1 * _noise(3))


def _wood() -> Field:
    return np.asarray(0.5 + 0.5 * np.sin(1.3 * _X + 2 * _noise((10, 3))))


def _carpet() -> Field:
    return np.asarray(0.5 + 0.3 * _noise(0.6))


def _bricks() -> Field:
    mortar = (_Y % 4 == 0) | ((_X + 5 * (_Y // 4)) % 10 == 0)
    return np.where(mortar, 1, 0.25 + 0.12 * _noise(1.5))


def _lava() -> Field:
    return np.asarray(np.exp(-4 * _noise(2.5) ** 2))


TEXTURES: dict[str, Callable[[], Field]] = {
    "tiles": _tiles,
    "wood": _wood,
    "carpet": _carpet,
    "bricks": _bricks,
    "lava": _lava,
}


@cache
def texture(name: str) -> Field:
    """Return the named texture."""
    return TEXTURES[name]().clip(0, 1)
