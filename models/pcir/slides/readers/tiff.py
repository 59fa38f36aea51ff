"""OME-TIFF, Aperio's JPEG slides, and TIFF of no vendor in tiles or strips, through tifffile.

OpenSlide sees neither the levels, the colour planes nor the resolution of an OME-TIFF, and takes
over twice as long for the same JPEG pixels.
"""

import math
import os
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from tifffile import COMPRESSION, PHOTOMETRIC

from pcir.errors import InputError
from pcir.imaging.decode import read_image
from pcir.slides.readers import tiff_metadata
from pcir.slides.readers.pyramid import WHITE, Box, infer_downsample, paste
from pcir.slides.readers.tiff_metadata import Unsupported

MAX_SEGMENT_PIXELS = 2**28  # A strip or a tile is decoded whole.
_CACHED_PIXELS = 2**22  # Of tiles: a few blocks of `Slide`'s.
_CACHED_ROWS = 1536  # Of strips: more than one block's height.


def holds_colour(path: Path) -> bool:
    """Tell whether this is a TIFF for `TiffPyramid`, and not palette, CMYK or plain grey."""
    with suppress(Exception), tifffile.TiffFile(path) as tiff:
        if tiff.is_ome:
            return True
        series = _largest_series(tiff)
        is_grey = series.keyframe.photometric == PHOTOMETRIC.MINISBLACK
        return _is_rgb(series.keyframe) or (is_grey and len(series.shape) > 2)
    return False


def is_plain_aperio(path: Path) -> bool:
    """Tell whether an Aperio slide is JPEG with no tile missing, as `TiffPyramid` needs."""
    with suppress(Exception), tifffile.TiffFile(path) as tiff:
        pages = [level.keyframe for level in _largest_series(tiff).levels]
        return all(p.compression == COMPRESSION.JPEG and all(p.databytecounts) for p in pages)
    return False


class TiffPyramid:
    """A `Pyramid` that tifffile reads, a stored tile or strip at a time."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            with tifffile.TiffFile(path) as tiff:
                self._describe(tiff)
        except Unsupported as error:
            raise InputError(f"{path} is unsupported: {error}.") from None
        except InputError:
            raise
        except Exception as error:  # tifffile meets damage with many types of error.
            raise InputError(f"{path} has TIFF tags that cannot be read ({error}).") from error
        self._file = path.open("rb", buffering=0)
        self._close_file = weakref.finalize(self, self._file.close)
        base = self._levels[0]
        width, height = base.segment_size
        cached = _CACHED_PIXELS / width / height if base.is_tiled else _CACHED_ROWS / height
        self.cached_segments: int = len(base.planes) * math.ceil(cached + 1)

    def _describe(self, tiff: tifffile.TiffFile) -> None:
        tiff_metadata.check_single_file(tiff)
        main = _largest_series(tiff)
        number = tiff.series.index(main)
        colours = tiff_metadata.colour_order(tiff, number)
        base = _Level(main, colours)
        self.bounds = Box(0, 0, *base.size)
        self.mpp = tiff_metadata.recorded_mpp(tiff, number)
        self.icc_profile: bytes | None = main.keyframe.iccprofile

        # A plain TIFF does not say which pages are levels, so their sizes have to.
        others = [] if tiff.is_ome else [one for one in tiff.series if one.keyframe.is_tiled]
        levels = {1.0: base}
        for series in (level for one in [main, *others] for level in one.levels):
            with suppress(Unsupported):
                level = _Level(series, colours)
                padding = level.segment_size if level.is_tiled else (1, 1)
                scale = infer_downsample(base.size, level.size, padding)
                if scale and scale > 1:
                    levels.setdefault(scale, level)
        self.downsamples: Sequence[float] = sorted(levels)
        self._levels = [levels[scale] for scale in self.downsamples]
        if max(level.end for level in self._levels) > tiff.filehandle.size:
            raise InputError(f"{self._path} is cut short. Copy it again.")

    def read(self, box: Box, level: int) -> NDArray[np.uint8]:
        """Return a box of a level's own pixels as RGB, white where nothing was scanned."""
        stored, segment = self._levels[level], _cached_decoder(self)
        (width, height), (across, down) = stored.segment_size, stored.segments
        rows = range(box.y // height, min(down, math.ceil((box.y + box.height) / height)))
        columns = range(box.x // width, min(across, math.ceil((box.x + box.width) / width)))
        region = np.full((box.height, box.width, stored.samples), WHITE, np.uint8)
        planes = np.split(region, len(stored.planes), axis=2) if stored.planes[1:] else [region]
        for (plane, target), row, column in product(enumerate(planes), rows, columns):
            if (piece := segment(level, plane, row * across + column)) is not None:
                x, y = column * width, row * height
                paste(target, box, piece[: stored.size[1] - y, : stored.size[0] - x], x, y)
        if stored.has_alpha:
            return read_image(region[..., :4], max_side=max(region.shape))
        return region[..., :3]

    def close(self) -> None:
        """Release the file."""
        _cached_decoder.cache_clear()
        self._close_file()

    def decode(self, level: int, plane: int, number: int) -> NDArray[np.uint8] | None:
        """Return one stored tile or strip, or None if the file leaves it out."""
        stored = self._levels[level]
        offsets, lengths, tables, first = stored.planes[plane]
        index = first + number
        try:
            if not offsets[index] or not lengths[index]:
                return None
            data = os.pread(self._file.fileno(), int(lengths[index]), int(offsets[index]))
            pixels = stored.decode(data, index, jpegtables=tables)[0][0]
        except OSError as error:
            raise InputError(f"{self._path} cannot be read: {error.strerror}.") from error
        except NotImplementedError as error:
            raise InputError(f"{self._path} is unsupported: {error}.") from error
        except Exception as error:  # Each codec has its own type of error.
            raise InputError(
                f"{self._path} is damaged ({error}). Copy or scan it again."
            ) from error
        return np.asarray(pixels >> stored.extra_bits if stored.extra_bits else pixels, np.uint8)


@lru_cache(maxsize=4)  # Training keeps many slides open, and only the last few keep their pixels.
def _cached_decoder(pyramid: TiffPyramid) -> Callable[[int, int, int], NDArray[np.uint8] | None]:
    return lru_cache(pyramid.cached_segments)(pyramid.decode)


class _Level:
    """Where one level's pixels are. `planes` has one entry, or one for each colour."""

    def __init__(self, series: Any, colours: Sequence[int]) -> None:
        page = series.keyframe
        if page.compression not in tifffile.TIFF.DECOMPRESSORS:
            name = getattr(page.compression, "name", page.compression)
            raise Unsupported(f"there is no decoder for its compression, {name}")
        if page.dtype not in (np.uint8, np.uint16) or page.bitspersample < 8:
            raise Unsupported(f"its samples are {page.dtype}, not 8 or 16 bits without sign")
        self.decode = page.decode
        self.is_tiled = page.is_tiled
        self.extra_bits = page.bitspersample - 8
        self.size = width, height = page.imagewidth, page.imagelength
        self.segment_size = (
            (page.tilewidth, page.tilelength)
            if page.is_tiled
            else (width, min(page.rowsperstrip, height))
        )
        band = 0 if page.is_tiled else width * min(height, _CACHED_ROWS)
        if max(band, math.prod(self.segment_size)) > MAX_SEGMENT_PIXELS:
            raise Unsupported(
                f"it needs over {MAX_SEGMENT_PIXELS:,} pixels decoded at once. Save it in tiles"
            )
        self.segments = -(-width // self.segment_size[0]), -(-height // self.segment_size[1])

        pages = _colour_pages(series, colours)
        self.samples = len(pages) * page.samplesperpixel
        self.has_alpha = self.samples == 4 and any(page.extrasamples)
        separate = (
            page.samplesperpixel if page.planarconfig == tifffile.PLANARCONFIG.SEPARATE else 1
        )
        self.planes = [
            (
                np.array(one.dataoffsets, np.int64),
                np.array(one.databytecounts, np.int64),
                one.jpegtables,
                sample * math.prod(self.segments),
            )
            for one in pages
            for sample in range(separate)
        ]
        self.end = max(int((offsets + lengths).max()) for offsets, lengths, *_ in self.planes)


def _largest_series(tiff: tifffile.TiffFile) -> Any:
    return max(tiff.series, key=lambda one: one.keyframe.imagewidth * one.keyframe.imagelength)


def _is_rgb(page: Any) -> bool:
    is_jpeg = page.compression in (COMPRESSION.JPEG, COMPRESSION.JPEG2000)  # They decode to RGB.
    return page.photometric in (PHOTOMETRIC.RGB, *([PHOTOMETRIC.YCBCR] if is_jpeg else []))


def _colour_pages(series: Any, colours: Sequence[int]) -> list[Any]:
    """The one RGB page or the three colour planes, from the middle of any focus stack."""
    page = series.keyframe
    stacked = len(series.shape) - len(page.shape)
    numbers = np.arange(math.prod(series.shape[:stacked])).reshape(series.shape[:stacked])
    if "Z" in series.axes[:stacked]:
        axis = series.axes.index("Z")
        numbers = numbers.take(numbers.shape[axis] // 2, axis)
    pages = [series.pages[int(number)] for number in numbers.flat]
    if any(one is None for one in pages):
        raise Unsupported("some of its planes are missing, as when a file is cut short")
    if len(pages) == 1 and (_is_rgb(page) or page.samplesperpixel == 3):
        if not _is_rgb(page) and page.photometric != PHOTOMETRIC.MINISBLACK:
            raise Unsupported(f"its colours are {PHOTOMETRIC(page.photometric).name}, not RGB")
        return pages
    if len(pages) == 3 and page.samplesperpixel == 1 and page.dtype == np.uint8:
        return [pages[colour] for colour in colours]
    raise Unsupported(
        f"it has {len(pages) * page.samplesperpixel} planes of {page.dtype}, and a brightfield "
        "scan is one RGB image or three 8-bit planes"
    )
