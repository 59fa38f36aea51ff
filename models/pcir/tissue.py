"""What can be said of a patch from its pixels alone, without a network."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pcir.stain import UNMIX, optical_density

GLASS_LEVEL = 210  # A pixel is glass when all three channels are at least this bright.
MIN_TISSUE_SHARE = 0.02  # Fat is mostly empty space, and must still count as tissue.
DARK_LEVEL = 200

# What each number of `Appearance.look` speaks of.
LOOK = ("haematoxylin", "eosin", "haematoxylin", "eosin", "brightness", "sharpness")


class Appearance(NamedTuple):
    is_background: bool
    dark_share: float  # The trivial baseline's score.
    look: NDArray[np.float32]  # How the patch was stained and scanned; see LOOK.


def appearance(pixels: NDArray[np.uint8]) -> Appearance:
    sample = pixels[::2, ::2].reshape(-1, 3)
    dark_share = float((sample.mean(axis=1) < DARK_LEVEL).mean())
    is_tissue = sample.min(axis=1) < GLASS_LEVEL
    if is_tissue.mean() < MIN_TISSUE_SHARE:
        return Appearance(True, dark_share, np.zeros(len(LOOK), np.float32))
    dyes = optical_density(sample[is_tissue]) @ UNMIX
    edges = np.abs(np.diff(pixels[..., 1].astype(np.float32))).mean()
    look = [*dyes.mean(axis=0)[:2], *dyes.std(axis=0)[:2], dyes[:, 2].mean(), np.log1p(edges)]
    return Appearance(False, dark_share, np.array(look, np.float32))
