"""A pyramid whose stored tiles pcir decodes itself, each once: TIFF's and DICOM's."""

import math
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pcir.errors import InputError
from pcir.imaging.decode import read_image
from pcir.imaging.formats import significant_bits
from pcir.slides.readers.pyramid import BAND, WHITE, Box, Pixels, Pyramid, Size, Unsupported, paste
from pcir.slides.resolution import Mpp

_MAX_TILE_PIXELS = 2**28  # A stored tile or strip is decoded whole.
_CACHED_PIXELS = 2**22  # Of each level that is in use.
_SAMPLED_TILES = 16  # For the sharpest focal plane, and for the depth of 16-bit samples.
_PROBED_TILES = 1024  # Of a compressed level, for zeros. More would be slow on a network's disk.

# From a tile's bytes, its number and the level's `shrink` to its samples, H×W×C.
Decode = Callable[[bytes, int, int], NDArray[Any]]
# Training has many slides open, and only the last few levels keep their files and pixels.
_in_use: dict["Level", Callable[[int], NDArray[Any] | None]] = {}


@dataclass(frozen=True, eq=False)
class Level:
    """One focal plane at one scale, as stored tiles. A strip is a tile of the level's width."""

    files: Sequence[Path]
    size: Size
    tile: Size
    # Colour planes × rows × columns × (place in `files`, offset, length). There is one plane unless
    # the colours are stored apart. A tile that is not stored has no length.
    index: NDArray[np.int64]
    decode: Decode
    is_jpeg: bool  # Then a `shrink` of 2, 4 or 8 gives a smaller level, for much less work.
    is_raw: bool  # Whether the tiles are stored without compression.
    bits: int | None  # The recorded depth of samples that are stored in 16 bits.
    shrink: int = 1
    samples: int = 3
    has_alpha: bool = False

    def __post_init__(self) -> None:
        if max(math.prod(self.tile), self.tile[0] * min(BAND, self.size[1])) > _MAX_TILE_PIXELS:
            raise Unsupported("too much of it would be decoded at once. Save it in tiles")
        sizes = np.array([file.stat().st_size for file in self.files])
        numbers, offsets, lengths = self.index.reshape(-1, 3).T
        if len(short := numbers[offsets + lengths > sizes[numbers]]):
            raise InputError(f"{self.files[short[0]]} is cut short. Copy it again.")

    @property
    def absent(self) -> NDArray[np.bool_]:
        """For each row and column of tiles, whether the file leaves that tile out."""
        return np.asarray((self.index[..., 2] == 0).any(axis=0))

    def read(self, box: Box) -> Pixels:
        """Return a box as RGB, white where nothing is stored."""
        (planes, down, across, _), (width, height) = self.index.shape, self.tile
        rows = range(max(0, box.y // height), min(down, -(-(box.y + box.height) // height)))
        columns = range(max(0, box.x // width), min(across, -(-(box.x + box.width) // width)))
        if not (decoded := _in_use.get(self)):
            decoded = _in_use.setdefault(self, _open(self))
            for earlier in list(_in_use)[:-4]:
                _in_use.pop(earlier, None)
        region = np.full((box.height, box.width, self.samples), WHITE, np.uint8)
        for plane, row, column in product(range(planes), rows, columns):
            if (piece := decoded((plane * down + row) * across + column)) is not None:
                if self.bits:
                    piece = (piece >> self.bits - 8).clip(max=255)
                x, y = column * width, row * height
                target = region[..., plane : plane + piece.shape[2]]
                paste(target, box, piece[: self.size[1] - y, : self.size[0] - x], x, y)
        return read_image(region, max_side=max(region.shape)) if self.has_alpha else region[..., :3]

    def sample(self) -> list[NDArray[Any]]:
        """Decode the tiles that compress least, which have the tissue, and an even spread."""
        lengths = self.index[0, ..., 2].ravel()
        spread = np.linspace(0, len(lengths) - 1, _SAMPLED_TILES).astype(int)
        numbers = np.union1d(lengths.argsort(kind="stable")[-_SAMPLED_TILES:], spread).tolist()
        return [tile for tile in map(_open(self), numbers) if tile is not None]

    def sharpness(self) -> float:
        """Say how much neighbouring pixels differ in the most detailed tiles (Brenner's rule)."""
        steps = (np.diff(tile[::4].astype(np.float32), axis=1) for tile in self.sample())
        return float(sum(sorted(np.square(one).mean() for one in steps)[-_SAMPLED_TILES:]))

    def zeroed(self) -> NDArray[np.bool_]:
        """Look for tiles whose bytes are zeros, as an interrupted copy leaves them."""
        entries = self.index.reshape(-1, 3)
        # Zeros are an error to a decoder, but without compression they would pass for black.
        step = 1 if self.is_raw else -(-len(entries) // _PROBED_TILES)
        found = np.zeros(len(entries), bool)
        for place, path in enumerate(self.files):
            with path.open("rb", buffering=0) as file:
                for number, (own, offset, length) in enumerate(entries[::step].tolist()):
                    found[number * step] |= (own == place and length > 0) and not any(
                        os.pread(file.fileno(), min(length, size), offset).strip(b"\0")
                        for size in (64, 2**16)
                    )
        return np.asarray(found.reshape(self.index.shape[:3]).any(axis=0))


def sharpest(planes: Sequence[Level]) -> Level:
    """Return the sharpest plane of a focus stack."""
    return max(planes, key=Level.sharpness) if len(planes) > 1 else planes[0]


class StoredPyramid(Pyramid):
    """Levels by their downsample. `is_sparse` if the format may leave out unscanned tiles."""

    def __init__(
        self, levels: Mapping[float, Level], mpp: Mpp, profile: bytes | None, *, is_sparse: bool
    ) -> None:
        self._base, self._is_sparse = levels[1], is_sparse
        self.bounds, self.mpp, self.icc_profile = Box(0, 0, *self._base.size), mpp, profile
        if bits := self._base.bits:
            peak = max((int(tile.max()) for tile in self._base.sample()), default=0)
            bits = significant_bits(bits, peak)
        self._stored = {
            scale: replace(level, bits=level.bits and bits)
            for scale, level in levels.items()
            if scale == 1 or not self._lacks_tiles(level, scale)
        }
        usable = dict(self._stored)
        for scale, shrink in product(sorted(self._stored, reverse=True), (2, 4, 8)):
            level = self._stored[scale]
            is_new = all(not 0.9 < own / (scale * shrink) < 1.1 for own in usable)
            if level.is_jpeg and is_new and not any(side % shrink for side in level.tile):
                size = -(-level.size[0] // shrink), -(-level.size[1] // shrink)
                tile = level.tile[0] // shrink, level.tile[1] // shrink
                usable[scale * shrink] = replace(level, size=size, tile=tile, shrink=shrink)
        self.downsamples = sorted(usable)
        self._levels = [usable[scale] for scale in self.downsamples]

    def read(self, box: Box, level: int) -> Pixels:
        """Return a box of a level's own pixels as RGB, white where nothing was scanned."""
        return self._levels[level].read(box)

    def close(self) -> None:
        """Release the files and their decoded tiles."""
        for level in self._levels:
            _in_use.pop(level, None)

    def gaps(self, edges: NDArray[Any]) -> NDArray[np.bool_]:
        """Say which boxes have lost pixels, and which lie wholly where nothing was stored."""
        absent = self._base.absent
        lost = _touch(absent & (not self._is_sparse), self._base.tile, edges)
        for scale, level in self._stored.items():
            lost |= _touch(level.zeroed(), np.multiply(level.tile, scale), edges)
        return np.stack([lost, ~_touch(~absent, self._base.tile, edges)])

    def _lacks_tiles(self, level: Level, scale: float) -> bool:
        """Some scanners drop tiles of a small level. Reading it would hide their tissue."""
        corners = np.argwhere(level.absent)[:, ::-1]
        edges = np.hstack([corners + 0.1, corners + 0.9]) * np.tile(level.tile, 2) * scale
        return bool(_touch(~self._base.absent, self._base.tile, edges.T).any())


def _touch(marked: NDArray[np.bool_], tile: ArrayLike, edges: NDArray[Any]) -> NDArray[np.bool_]:
    """Say which boxes overlap a marked tile, by a summed-area table."""
    if not marked.any():
        return np.zeros(edges.shape[1], bool)
    sums = np.pad(marked.cumsum(axis=0).cumsum(axis=1), (1, 0))
    left, top = np.floor(edges[:2].T / tile).clip(0, marked.shape[::-1]).astype(int).T
    right, bottom = np.ceil(edges[2:].T / tile).clip(0, marked.shape[::-1]).astype(int).T
    return np.asarray(sums[bottom, right] - sums[top, right] > sums[bottom, left] - sums[top, left])


def _open(level: Level) -> Callable[[int], NDArray[Any] | None]:
    """Return what decodes a level's tiles, and remembers those that the next reads will need."""
    (width, height), entries = level.tile, level.index.reshape(-1, 3)
    descriptors: list[int] = []

    @lru_cache(len(level.index) * math.ceil(max(_CACHED_PIXELS / width, 1.25 * BAND) / height + 1))
    def decoded(number: int) -> NDArray[Any] | None:
        file, offset, length = entries[number].tolist()
        data = os.pread(descriptors[file], length, offset)
        try:
            return level.decode(data, number, level.shrink) if length else None
        except Exception as error:  # Each codec has its own type of error.
            if data.endswith(bytes(64)) and not isinstance(error, NotImplementedError):
                raise ValueError("a tile's bytes are zeros") from error
            raise

    for path in level.files:
        descriptors.append(os.open(path, os.O_RDONLY))
        weakref.finalize(decoded, os.close, descriptors[-1])
    return decoded
