"""OME-TIFF, Aperio's JPEG slides, and TIFF of no vendor in tiles or strips, through tifffile.

OpenSlide sees neither the levels, the colour planes nor the resolution of an OME-TIFF, and takes
several times as long for the same JPEG pixels.
"""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile
from tifffile import COMPRESSION, PHOTOMETRIC

from pcir.slides.readers.codecs import decode_jpeg, decode_jpeg2000
from pcir.slides.readers.pyramid import Box, Size, Unsupported, infer_downsample, possible_scales
from pcir.slides.readers.stored import Decode, Level, StoredPyramid, sharpest
from pcir.slides.resolution import is_credible

_JPEG2000 = {COMPRESSION.JPEG2000, COMPRESSION.APERIO_JP2000_YCBC, COMPRESSION.APERIO_JP2000_RGB}
_RAW_ROWS = 32  # An image without compression is read in strips of this height.
_MICRONS = {
    **dict.fromkeys(["µm", "\u03bcm", "um", "micron", "microns", "\\u00B5m"], 1.0),
    **{"pm": 1e-6, "Å": 1e-4, "nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6, "in": 25_400},
}
_TAG_UNITS = {2: "in", 3: "cm", 4: "mm", 5: "µm"}  # The values of ResolutionUnit.
_COLOURS = {"r": 0, "red": 0, "g": 1, "green": 1, "b": 2, "blue": 2}
# What programs call a channel that has no name.
_PLACEHOLDER = re.compile(r"(c|ch|channel)?[\W\d_]*|rgb|(tl )?bright ?field")
_NOT_TISSUE = re.compile(r"(?<![a-z])(overview|label|macro|thumbnail|preview)(?![a-z])", re.I)
_COARSEST_REGION = 1.2  # µm per pixel, of a 10× objective.


class _Image:
    """One of tifffile's series, and what its tags and its OME `Pixels`, if any, say of it."""

    def __init__(self, tiff: tifffile.TiffFile, series: Any, ome: ElementTree.Element | None):
        self.series, self.page, page = series, series.keyframe, series.keyframe
        self.size = _size_and_padding(series)[0]
        # After a bar, a description has fields such as the name of the slide's file.
        self.title = f"{series.name} {'' if tiff.is_ome else page.description.partition('|')[0]}"
        ome = ElementTree.Element("Pixels") if ome is None else ome
        self.channels = [channel.get("Name", "").strip() for channel in ome.findall("{*}Channel")]
        highest = max(np.ravel(page.tags.valueof("MaxSampleValue", 2**16 - 1)))
        self.bits = int(ome.get("SignificantBits") or int(highest).bit_length()) or 16
        across, down = (
            float(ome.get(key) or 0) * _MICRONS.get(ome.get(f"{key}Unit", "µm"), 0)
            for key in ("PhysicalSizeX", "PhysicalSizeY")
        )
        # Aperio's description, which Motic and others imitate.
        if not across and (field := re.search(r"\|\s*MPP\s*=\s*(\d+[.,]?\d*)", page.description)):
            across = float(field[1].replace(",", "."))
        unit = _MICRONS.get(_TAG_UNITS.get(page.resolutionunit, ""))
        unit = _MICRONS.get((tiff.imagej_metadata or {}).get("unit", ""), unit)
        if not across and unit and "XResolution" in page.tags and all(page.resolution):
            across, down = (unit / pixels for pixels in page.resolution)
        self.mpp = across, down or across

    def is_overview_of(self, other: "_Image") -> bool:
        """It is much coarser than `other`, and shows the same field or has a low magnification."""
        if not is_credible(self.mpp) or (zoom := self.mpp[0] / other.mpp[0]) < 1.5:
            return False
        is_same_field = np.allclose(np.multiply(self.size, zoom), other.size, rtol=0.02)
        return is_same_field or self.mpp[0] > _COARSEST_REGION

    def is_region_beside(self, main: "_Image", *, is_ome: bool) -> bool:
        """Programs copy the first page's resolution to its levels and pictures, or record none."""
        is_level = possible_scales(main.size, *_size_and_padding(self.series))
        is_alike = self.page.is_tiled == main.page.is_tiled and not is_level
        is_alike &= not self.page.is_reduced
        if is_credible(self.mpp):
            return is_ome or is_alike
        return is_ome and is_alike and bool(self.page.is_tiled)


def is_ours(path: Path, vendor: str | None) -> bool:
    """Tell whether `open_scans` reads this file better than OpenSlide or Pillow would."""
    if vendor not in (None, "generic-tiff", "aperio"):
        return False
    with suppress(Exception), tifffile.TiffFile(path) as tiff:
        if tiff.is_ome:
            return True
        series = max(tiff.series, key=lambda one: math.prod(_size_and_padding(one)[0]))
        page = series.keyframe
        if vendor == "aperio":  # OpenSlide would fill in missing tiles without a word.
            return page.compression == COMPRESSION.JPEG or not all(page.databytecounts)
        return _is_rgb(page) or (page.photometric == PHOTOMETRIC.MINISBLACK and series.ndim > 2)
    return False


def open_scans(path: Path) -> list[StoredPyramid]:
    """Return each scanned region of a TIFF."""
    with tifffile.TiffFile(path) as tiff:
        scans, pyramids = _scans(tiff), []
        # A plain TIFF does not say which pages are levels, so their sizes have to.
        taken = tiff.series if tiff.is_ome else [scan.series for scan in scans]
        others = [one for one in tiff.series if one.keyframe.is_tiled and one not in taken]
        for scan in scans:
            levels = {1.0: _level(path, scan.series, scan)}
            for series in (level for one in [scan.series, *others] for level in one.levels):
                if scale := infer_downsample(scan.size, *_size_and_padding(series)):
                    with suppress(Unsupported):
                        levels[scale] = levels.get(scale) or _level(path, series, scan)
            profile = scan.page.iccprofile
            pyramids.append(StoredPyramid(levels, scan.mpp, profile, is_sparse=not tiff.is_svs))
        if len(scans) == 1 and scan.page.is_tiled and not (tiff.is_ome or tiff.is_svs):
            pyramids[0].bounds = _stored_part(levels[1])
    return pyramids


def _stored_part(level: Level) -> Box:
    """The box around a sparse TIFF's tiles. Its corner is the origin in OpenSlide and QuPath."""
    corners = np.argwhere(~level.absent | level.absent.all())[:, ::-1] * level.tile
    first, last = corners.min(axis=0), np.minimum(corners.max(axis=0) + level.tile, level.size)
    return Box(*first.tolist(), *(last - first).tolist())


def _scans(tiff: tifffile.TiffFile) -> list[_Image]:
    """The scanned regions, without the overviews, labels and other pictures beside them."""
    root = ElementTree.fromstring(tiff.ome_metadata or "<OME/>")
    own = root.get("UUID")
    for uuid in root.iterfind(".//{*}UUID"):  # This comes before tifffile opens the files named.
        if uuid.text != own if own else uuid.get("FileName") != tiff.filename:
            raise Unsupported("its XML puts planes in another file. Save it as one")
    ome = iter(root.findall("{*}Image/{*}Pixels"))
    every = [_Image(tiff, series, next(ome, None)) for series in tiff.series]
    found = [one for one in every if not _NOT_TISSUE.search(one.title)] or every
    found = [one for one in found if is_credible(one.mpp)] or found
    found = [one for one in found if not any(map(one.is_overview_of, found))]
    main = max(found, key=lambda one: math.prod(one.size))
    return [one for one in found if one is main or one.is_region_beside(main, is_ome=tiff.is_ome)]


def _size_and_padding(series: Any) -> tuple[Size, Size]:
    """An image's size, and the multiples to which a scanner may have padded that."""
    page = series.keyframe
    return (page.imagewidth, page.imagelength), (page.tilewidth or 1, page.tilelength or 1)


def _level(path: Path, series: Any, scan: _Image) -> Level:
    page = series.keyframe
    if page.compression not in tifffile.TIFF.DECOMPRESSORS:
        name = getattr(page.compression, "name", page.compression)
        raise Unsupported(f"there is no decoder for its compression, {name}")
    if page.dtype not in (np.uint8, np.uint16) or page.bitspersample < 8:
        raise Unsupported(f"its samples are {page.dtype}, not 8 or 16 bits without sign")
    return sharpest([_plane(path, one, scan.bits) for one in _focal_planes(series, scan.channels)])


def _plane(path: Path, pages: Sequence[Any], bits: int) -> Level:
    """One focal plane, from its one RGB page or from its pages of red, green and blue."""
    page = pages[0].keyframe
    width, height, samples = page.imagewidth, page.imagelength, len(pages) * page.samplesperpixel
    tile = (page.tilewidth, page.tilelength) if page.is_tiled else (width, page.rowsperstrip)
    offsets, lengths = np.hstack([np.array([p.dataoffsets, p.databytecounts], "i8") for p in pages])
    if _is_one_block(page):  # Often a single strip, which would have to be read whole.
        tile, tops, row = (width, _RAW_ROWS), np.arange(0, height, _RAW_ROWS), page.nbytes // height
        offsets, lengths = offsets[0] + tops * row, np.diff(tops, append=height) * row
    index = np.stack([0 * offsets, offsets, lengths * (offsets > 0)], axis=1)
    return Level(
        [path],
        (width, height),
        tile,
        index.reshape(-1, -(-height // tile[1]), -(-width // tile[0]), 3),
        _decoder(pages),
        is_jpeg=_is_plain_jpeg(page),
        is_raw=page.compression == COMPRESSION.NONE,
        bits=min(page.bitspersample, bits) if page.bitspersample > 8 else None,
        samples=samples,
        has_alpha=samples == 4 and any(page.extrasamples),
    )


def _decoder(pages: Sequence[Any]) -> Decode:
    page, tables = pages[0].keyframe, [one.jpegtables for one in pages]
    if _is_plain_jpeg(page):
        is_rgb = page.photometric == PHOTOMETRIC.RGB
        return lambda data, _, shrink: decode_jpeg(data, shrink, is_rgb=is_rgb, tables=tables[0])
    if _is_one_block(page):
        dtype, row = page.dtype.newbyteorder(page.parent.byteorder), page.shaped[-2:]
        return lambda data, *_: np.frombuffer(data, dtype).reshape(-1, *row)
    if page.compression in _JPEG2000 and page.shaped[-1] == 3:
        is_aperio_ycbcr = page.compression == COMPRESSION.APERIO_JP2000_YCBC
        is_ycbcr = is_aperio_ycbcr or page.photometric == PHOTOMETRIC.YCBCR
        return lambda data, *_: decode_jpeg2000(data, is_ycbcr=is_ycbcr)
    # tifffile reads the file to make its decoder, so that cannot wait for the first tile.
    decode, count = page.decode, len(page.dataoffsets)
    return lambda data, n, _: decode(data, n % count, jpegtables=tables[n // count])[0][0]


def _is_plain_jpeg(page: Any) -> bool:
    is_jpeg = page.compression == COMPRESSION.JPEG and page.bitspersample == 8
    return is_jpeg and page.shaped[-1] == 3 and _is_rgb(page)


def _is_one_block(page: Any) -> bool:
    return page.shaped[-1] >= 3 and page.is_final and not page.is_tiled


def _is_rgb(page: Any) -> bool:
    is_jpeg = page.compression in (COMPRESSION.JPEG, *_JPEG2000)  # They decode to RGB.
    return page.photometric in (PHOTOMETRIC.RGB, *([PHOTOMETRIC.YCBCR] if is_jpeg else []))


def _focal_planes(series: Any, channels: Sequence[str]) -> list[list[Any]]:
    """For each focal plane, its one RGB page, or its pages of red, green and blue."""
    page, names = series.keyframe, [name.casefold() for name in channels]
    is_named = len(names) == 3 and not all(map(_PLACEHOLDER.fullmatch, names))
    colours = [_COLOURS.get(name) for name in names] if is_named else [0, 1, 2]
    if set(colours) != {0, 1, 2}:
        raise Unsupported(f"its channels are {', '.join(channels)}, not a brightfield scan's RGB")
    stacked = len(series.shape) - len(page.shape)
    numbers = np.arange(math.prod(series.shape[:stacked])).reshape(1, *series.shape[:stacked])
    numbers = numbers.swapaxes(0, 1 + series.axes[:stacked].find("Z"))
    planes = [[series.pages[int(number)] for number in plane.flat] for plane in numbers]
    if any(one is None for pages in planes for one in pages):
        raise Unsupported("some of its planes are missing, as when a file is cut short")
    if (count := len(planes[0])) == 1 and (_is_rgb(page) or page.samplesperpixel == 3):
        if not _is_rgb(page) and page.photometric != PHOTOMETRIC.MINISBLACK:
            raise Unsupported(f"its colours are {PHOTOMETRIC(page.photometric).name}, not RGB")
        return planes
    # Three deep planes without names are more likely fluorescence.
    if count == 3 and page.samplesperpixel == 1 and (is_named or page.dtype == np.uint8):
        return [[pages[colours.index(colour)] for colour in range(3)] for pages in planes]
    raise Unsupported(
        f"it has {count * page.samplesperpixel} planes of {page.dtype}, and a brightfield scan is "
        "one RGB image, or three planes that have 8 bits or the names of their colours"
    )
