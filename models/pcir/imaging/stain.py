"""Haematoxylin and eosin as stain concentrations, by Beer-Lambert (Ruifrok and Johnston, 2001)."""

import numpy as np
from numpy.typing import NDArray

_HAEMATOXYLIN = np.array([0.65, 0.70, 0.29])
_EOSIN = np.array([0.07, 0.99, 0.11])
_STAINS = np.stack([_HAEMATOXYLIN, _EOSIN, np.cross(_HAEMATOXYLIN, _EOSIN)])

# Rows: the optical density of haematoxylin, eosin and the residual, in red, green and blue.
MIX = (_STAINS / np.linalg.norm(_STAINS, axis=1, keepdims=True)).astype(np.float32)
UNMIX = np.linalg.inv(MIX)

_DENSITY = -np.log((np.arange(256, dtype=np.float32) + 1) / 256)


def optical_density(pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Convert intensities to optical density, in which stains add up."""
    return _DENSITY.take(pixels)


def render(concentrations: NDArray[np.floating]) -> NDArray[np.uint8]:
    """Make pixels from concentrations of haematoxylin, eosin and residual in the last axis."""
    return np.asarray(np.rint(256 * np.exp(-concentrations @ MIX) - 1).clip(0, 255), np.uint8)


def restain(pixels: NDArray[np.uint8], haematoxylin: float, eosin: float) -> NDArray[np.uint8]:
    """Scale each stain's concentration, as another laboratory's staining might."""
    return render(optical_density(pixels) @ UNMIX * np.array([haematoxylin, eosin, 1]))
