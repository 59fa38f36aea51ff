"""Artefacts in a slide's tiles: ink and lack of focus, told from the pixels alone.

The thresholds were set on training patches of five hospitals. No model is needed, so that the same
tiles are left out of training, calibration and scoring.
"""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

Artefact = Literal["ink", "blur"]
Flags = NDArray[np.bool_]

# Focus is judged at about this many µm per pixel. At finer scales every scan is smooth.
FOCUS_MPP = 1.0

_SAMPLES = 24  # Along a tile's side.
_WINDOWS = 4
_MIN_FOCUS = 0.33
_NOISE_VARIANCE = 2.0  # Of a difference of two pixels, which no blur takes away.


def find_artefacts(
    tiles: NDArray[np.uint8], glass_level: NDArray[np.uint8], spacing: float = 1
) -> list[Artefact | None]:
    """Return what spoils each of N×H×W×3 tiles that are not bare glass, if anything does.

    A pixel at or above the RGB `glass_level` is glass. Focus is judged `spacing` pixels apart.
    """
    step = max(1, min(round(spacing), tiles.shape[1] // 12))
    is_blurred = focus(tiles[:, ::step, ::step]) < _MIN_FOCUS
    is_inked = has_ink(tiles, glass_level)
    for index in np.flatnonzero(is_blurred & ~is_inked):
        is_inked[index] = _is_film(tiles[index, ::2, ::2], glass_level)
    return [
        "ink" if inked else "blur" if blurred else None
        for inked, blurred in zip(is_inked, is_blurred, strict=True)
    ]


def _is_film(tile: NDArray[np.uint8], glass_level: NDArray[np.uint8]) -> bool:
    """Ink of any colour on bare glass is one flat shade, which even blurred tissue is not."""
    green = tile[..., 1][(tile < glass_level).any(axis=2)]
    within_seven_levels = np.convolve(np.bincount(green, minlength=1), np.ones(7))
    return bool(within_seven_levels.max() > 0.5 * len(green))


def focus(tiles: NDArray[np.uint8]) -> NDArray[np.float64]:
    """Return how much green changes over one pixel, as a share of its change over four.

    That is 0.25 for a smooth ramp and 1 for noise. As a ratio it does not depend on the stain.
    """
    green = tiles[..., 1]
    # Every fourth row and column, each running down, so that the slices below are contiguous.
    lines = np.concatenate([green[:, ::4].swapaxes(1, 2), green[:, :, ::4]], axis=2, dtype="f4")

    def energy(differences: NDArray[np.float32]) -> NDArray[np.float64]:
        mean = np.einsum("npl,npl->n", differences, differences) / differences[0].size
        return np.asarray(mean - _NOISE_VARIANCE, np.float64).clip(min=0)

    near = energy(lines[:, 2:-2] - lines[:, 1:-3])  # At the middle of each far pair.
    far = energy(lines[:, 4:] - lines[:, :-4])
    return np.asarray(np.sqrt(near / (far + 1e-3)))


def has_ink(tiles: NDArray[np.uint8], glass_level: NDArray[np.uint8]) -> Flags:
    """Tell which tiles have blue, green, red or black ink on them."""
    places = (np.arange(_SAMPLES) * 2 + 1) * tiles.shape[1] // (2 * _SAMPLES)
    sample = tiles.take(places, axis=1).take(places, axis=2)
    red, green, blue = planes = np.moveaxis(sample, -1, 0).astype(np.int16, order="C")
    covered = (planes < glass_level[:, None, None, None]).any(axis=0)
    area = covered.sum(axis=(1, 2)).clip(min=1)

    def share(pixels: Flags) -> NDArray[np.float64]:
        return np.asarray((pixels & covered).sum(axis=(1, 2)) / area)

    # Both dyes of H&E absorb green most, so only ink leaves clearly more green than red.
    green_or_blue = share(green - red >= 12 + red // 16) >= 0.1
    # Thin blue ink on purple tissue is the colour of some nuclei, but covers what lies between.
    thin_blue = share((blue - red >= 50) & (red - green <= 20)) >= 0.5
    # Redder than blood.
    deep_red = share((red >= 60) & (2 * red >= 5 * green) & (red >= 2 * blue)) >= 0.35
    brightest = planes.max(axis=0)
    black = share((brightest < 100) & (brightest - planes.min(axis=0) < 12)) >= 0.2
    # Light passes between the darkest nuclei, but not through black ink on tissue.
    side = _SAMPLES // _WINDOWS
    windows = brightest.reshape(-1, _WINDOWS, side, _WINDOWS, side).max(axis=2).max(axis=3)
    opaque = (windows < 80).mean(axis=(1, 2)) >= 0.25
    return np.asarray(green_or_blue | thin_blue | deep_red | black | opaque)
