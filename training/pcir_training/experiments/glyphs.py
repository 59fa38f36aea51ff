"""MNIST and Fashion-MNIST, from the idx files in which both are published."""

import gzip
import struct
import zlib
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from pcir.errors import InputError

SIDE = 28


def read_glyphs(
    folder: Path, part: Literal["train", "t10k"]
) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Read the N×28×28 images and their N classes."""
    images = _read_idx(folder / f"{part}-images-idx3-ubyte", dimensions=3)
    classes = _read_idx(folder / f"{part}-labels-idx1-ubyte", dimensions=1)
    if images.shape != (len(classes), SIDE, SIDE):
        raise InputError(
            f"{folder}: the {part} files hold {len(classes)} labels and images of shape "
            f"{images.shape}, not one {SIDE}×{SIDE} image for each label. Download them again."
        )
    return images, classes


def _read_idx(plain: Path, dimensions: int) -> NDArray[np.uint8]:
    path = plain if plain.is_file() else plain.with_suffix(".gz")
    if not path.is_file():
        raise InputError(
            f"{plain.parent} has no {path.name}. Give the folder of the data set's four idx files."
        )
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        magic, *shape = struct.unpack_from(f">{dimensions + 1}I", data)
        if magic != 0x800 + dimensions:
            raise ValueError("it is not an idx file of bytes")
        return np.frombuffer(data, np.uint8, offset=4 * (dimensions + 1)).reshape(shape)
    except (gzip.BadGzipFile, EOFError, zlib.error, struct.error, ValueError) as error:
        raise InputError(f"{path} is damaged ({error}). Download it again.") from error
