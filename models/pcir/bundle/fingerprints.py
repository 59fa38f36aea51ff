"""Hashes of the patches that a model was fitted on, by which they are known under any name."""

import hashlib
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from pcir.data import Row
from pcir.imaging.patches import Patch, read_patch

HASH_SIZE = 8  # Bytes. Two sets of a million patches meet by chance once in 18 million runs.


def pixel_hash(pixels: NDArray[np.uint8]) -> bytes:
    """Hash a patch at the model's input size."""
    return hashlib.sha256(pixels.tobytes()).digest()[:HASH_SIZE]


def hash_rows(rows: Iterable[Row], side: int) -> bytes:
    """Return the contents of a bundle's `FITTED` file for these rows, whatever their shape."""
    patches = (read_patch(row.image, side) for row in rows)
    return b"".join(sorted({pixel_hash(p.pixels) for p in patches if isinstance(p, Patch)}))
