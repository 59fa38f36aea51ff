"""OME-TIFF, Aperio's JPEG slides, and TIFF of no vendor in tiles or strips, through tifffile.

OpenSlide sees neither the levels, the colour planes nor the resolution of an OME-TIFF, and takes
several times as long for the same JPEG pixels.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from tifffile import COMPRESSION, PHOTOMETRIC

from pcir.slides.readers import tiff_metadata
from pcir.slides.readers.codecs import Jpeg, decode_jpeg2000
from pcir.slides.readers.pyramid import Box, Size, Unsupported, infer_downsample
from pcir.slides.readers.stored import Decode, Level, StoredPyramid, sharpest
from pcir.slides.readers.tiff_metadata import Scan

_JPEG2000 = {COMPRESSION.JPEG2000, COMPRESSION.APERIO_JP2000_YCBC, COMPRESSION.APERIO_JP2000_RGB}
_RAW_ROWS = 32  # An image without compression is read in strips of this height.


def is_ours(path: Path, vendor: str | None) -> bool:
    """Tell whether `open_scans` reads this file better than OpenSlide or Pillow would."""
    if vendor not in (None, "generic-tiff", "aperio"):
        return False
    with suppress(Exception), tifffile.TiffFile(path) as tiff:
        if tiff.is_ome:
            return True
        series = max(tiff.series, key=lambda one: math.prod(tiff_metadata.size(one)))
        page = series.keyframe
        if vendor == "aperio":  # OpenSlide would fill in missing tiles without a word.
            return page.compression == COMPRESSION.JPEG or not all(page.databytecounts)
        is_grey = page.photometric == PHOTOMETRIC.MINISBLACK
        return _is_rgb(page) or (is_grey and len(series.shape) > 2)
    return False


def open_scans(path: Path) -> list[StoredPyramid]:
    """Return each scanned region of a TIFF."""
    with tifffile.TiffFile(path) as tiff:
        scans = tiff_metadata.scans(tiff)
        # A plain TIFF does not say which pages are levels, so their sizes have to.
        taken = [scan.series for scan in scans]
        others = [one for one in tiff.series if one.keyframe.is_tiled and one not in taken]
        pyramids = [_pyramid(path, tiff, scan, [] if tiff.is_ome else others) for scan in scans]
        if len(scans) == 1 and not (tiff.is_ome or tiff.is_svs):
            pyramids[0].bounds = _stored_part(scans[0].series.keyframe)
    return pyramids


def _pyramid(path: Path, tiff: tifffile.TiffFile, scan: Scan, others: list[Any]) -> StoredPyramid:
    levels = {1.0: _level(path, scan.series, scan)}
    for series in (level for one in [scan.series, *others] for level in one.levels):
        size, padding = tiff_metadata.size(series), tiff_metadata.padding(series)
        if (scale := infer_downsample(levels[1].size, size, padding)) and scale not in levels:
            with suppress(Unsupported):
                levels[scale] = _level(path, series, scan)
    return StoredPyramid(
        levels, scan.mpp, scan.series.keyframe.iccprofile, is_sparse=not tiff.is_svs
    )


def _stored_part(page: Any) -> Box:
    """The box around a sparse TIFF's tiles. Its corner is the origin in OpenSlide and QuPath."""
    whole = page.imagewidth, page.imagelength
    stored = np.flatnonzero(page.databytecounts)
    if not page.is_tiled or page.planarconfig != 1 or not len(stored):
        return Box(0, 0, *whole)
    tile = np.array([page.tilewidth, page.tilelength])
    corners = np.stack(np.divmod(stored, -(-whole[0] // tile[0]))[::-1], axis=1) * tile
    first, last = corners.min(axis=0), np.minimum(corners.max(axis=0) + tile, whole)
    return Box(*first.tolist(), *(last - first).tolist())


def _level(path: Path, series: Any, scan: Scan) -> Level:
    page = series.keyframe
    if page.compression not in tifffile.TIFF.DECOMPRESSORS:
        name = getattr(page.compression, "name", page.compression)
        raise Unsupported(f"there is no decoder for its compression, {name}")
    if page.dtype not in (np.uint8, np.uint16) or page.bitspersample < 8:
        raise Unsupported(f"its samples are {page.dtype}, not 8 or 16 bits without sign")
    planes = []
    for pages in _focal_planes(series, scan.colours):
        tile, index = _index(pages)
        samples = len(pages) * page.samplesperpixel
        is_jpeg = page.compression == COMPRESSION.JPEG and page.bitspersample == 8
        is_quick = is_jpeg and len(index) == 1 and samples == 3 and _is_rgb(page)
        shrunk = partial(_jpeg, pages[0]) if is_quick else None
        planes.append(
            Level(
                [path],
                tiff_metadata.size(series),
                tile,
                index,
                shrunk(1) if shrunk else _decoder(pages),
                shrunk,
                is_raw=page.compression == COMPRESSION.NONE,
                bits=min(page.bitspersample, scan.bits or 16) if page.bitspersample > 8 else None,
                samples=samples,
                has_alpha=samples == 4 and any(page.extrasamples),
            )
        )
    return sharpest(planes)


def _index(pages: Sequence[Any]) -> tuple[Size, NDArray[np.int64]]:
    """The size of the stored tiles or strips, and where each is: see `Level`."""
    page = pages[0].keyframe
    width, height = page.imagewidth, page.imagelength
    entries = np.hstack(
        [np.array([one.dataoffsets, one.databytecounts], np.int64) for one in pages]
    )
    if _is_one_block(pages):  # Often a single strip, which would have to be read whole.
        row = page.nbytes // height
        tops = np.arange(0, height, _RAW_ROWS)
        entries = np.array([entries[0, 0] + tops * row, np.diff(tops, append=height) * row])
        tile = width, _RAW_ROWS
    elif page.is_tiled:
        tile = page.tilewidth, page.tilelength
    else:
        tile = width, min(page.rowsperstrip, height)
    offsets, lengths = entries
    index = np.stack([0 * offsets, offsets, lengths * (offsets > 0)], axis=1)
    return tile, index.reshape(-1, -(-height // tile[1]), -(-width // tile[0]), 3)


def _is_one_block(pages: Sequence[Any]) -> bool:
    page = pages[0].keyframe
    return len(pages) == 1 and page.is_final and page.planarconfig == 1 and not page.is_tiled


def _jpeg(page: Any, shrink: int) -> Decode:
    jpeg = Jpeg(page.jpegtables, page.keyframe.photometric == PHOTOMETRIC.RGB, shrink)
    return lambda data, _: jpeg(data)


def _decoder(pages: Sequence[Any]) -> Decode:
    page = pages[0].keyframe
    if _is_one_block(pages):
        dtype, row = page.dtype.newbyteorder(page.parent.byteorder), page.shaped[-2:]
        return lambda data, _: np.frombuffer(data, dtype).reshape(-1, *row)
    if page.compression in _JPEG2000 and page.shaped[-1] == 3:
        is_aperio_ycbcr = page.compression == COMPRESSION.APERIO_JP2000_YCBC
        is_ycbcr = is_aperio_ycbcr or page.photometric == PHOTOMETRIC.YCBCR
        return lambda data, _: decode_jpeg2000(data, is_ycbcr=is_ycbcr)
    # tifffile reads the file to make its decoder, so that cannot wait for the first tile.
    decode, count, tables = page.decode, len(page.dataoffsets), [one.jpegtables for one in pages]
    return lambda data, n: decode(data, n % count, jpegtables=tables[n // count])[0][0]


def _is_rgb(page: Any) -> bool:
    is_jpeg = page.compression in (COMPRESSION.JPEG, *_JPEG2000)  # They decode to RGB.
    return page.photometric in (PHOTOMETRIC.RGB, *([PHOTOMETRIC.YCBCR] if is_jpeg else []))


def _focal_planes(series: Any, colours: Sequence[int] | None) -> list[list[Any]]:
    """For each focal plane, its one RGB page, or its pages of red, green and blue."""
    page = series.keyframe
    stacked = len(series.shape) - len(page.shape)
    numbers = np.arange(math.prod(series.shape[:stacked])).reshape(1, *series.shape[:stacked])
    if "Z" in series.axes[:stacked]:
        numbers = numbers.swapaxes(0, 1 + series.axes.index("Z"))
    planes = [[series.pages[int(number)] for number in plane.flat] for plane in numbers]
    if any(one is None for pages in planes for one in pages):
        raise Unsupported("some of its planes are missing, as when a file is cut short")
    count = len(planes[0])
    if count == 1 and (_is_rgb(page) or page.samplesperpixel == 3):
        if not _is_rgb(page) and page.photometric != PHOTOMETRIC.MINISBLACK:
            raise Unsupported(f"its colours are {PHOTOMETRIC(page.photometric).name}, not RGB")
        return planes
    # Three deep planes without names are more likely fluorescence.
    if count == 3 and page.samplesperpixel == 1 and (colours or page.dtype == np.uint8):
        return [[pages[colour] for colour in colours or range(3)] for pages in planes]
    raise Unsupported(
        f"it has {count * page.samplesperpixel} planes of {page.dtype}, and a brightfield scan is "
        "one RGB image, or three planes that have 8 bits or the names of their colours"
    )
