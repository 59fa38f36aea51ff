"""The file formats that pcir decodes, and the checks and limits that Pillow leaves out."""

import io
import math
import re
import struct
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, cast

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import Image, PngImagePlugin, UnidentifiedImageError
from PIL.ExifTags import Base as Tag
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import PREFIXES as TIFF_PREFIXES
from PIL.TiffImagePlugin import TiffImageFile

from pcir.errors import ImageError

FORMAT_NAMES = "PNG, JPEG, TIFF, WebP, BMP or JPEG 2000"
USE_SLIDE_SCORING = "Score a slide or a region with `pcir slide`, or cut it with `pcir tile`"

MAX_JPEG_SCANS = 100  # Encoders write about ten, and each costs a pass over the whole image.
MAX_PNG_NOTES = 32
MAX_JPEG2000_TILES = 1024
MAX_JPEG2000_BLOCKS = 2**16  # Of precincts, and of code blocks.
MAX_READS = 200_000  # Of markers, chunks, tags and strips, which Pillow parses in Python.
_MAX_PAGES = 32
_SEVERAL = "the file holds several pages or frames. Save one picture a file"
_IMAGE_DEPTH = 32997  # The TIFF tag of a volume.
# No brightfield image is darker than this everywhere, but 14 bits or fewer in 16 always are.
_DARKEST_PEAK = 2**14

# One search serves for both, as a plain JPEG has one scan and no EXIF or XMP.
_JPEG_SCAN_OR_NOTE = re.compile(rb"\xff[\xda\xe1]")
_JPEG_SCAN = re.compile(rb"\xff\xda\x00[\x08\x0a\x0c\x0e]")
# The start of a COD or a COC marker, then the levels and the size of a code block.
_JPEG2000_CODING = re.compile(
    rb"(?s)\xff(?:\x52\0.[\0-\7][\0-\4]..[\0\1]|\x53\0.[\0-\3][\0\1])([\0-\x20])([\0-\x08]{2}).."
)
# Scanners' ICC profiles are larger than the 1 MB that Pillow allows by default.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 2**24)
# Damaged metadata harms no pixel. The filter is permanent, as `catch_warnings` is not thread-safe.
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.(Tiff|Jpeg)ImagePlugin")

Decoded = Image.Image | NDArray[np.uint8]  # An array is upright RGB already.
Header = tuple[tuple[int, int], Callable[[], Decoded]]


class ImageTooLarge(ImageError):
    """An image's header gives a size over the limit."""


def open_header(data: bytes) -> Header:
    """Return an image's width and height, and the call that decodes it, by its contents alone."""
    if not data:
        raise ImageError("the file is empty")
    if data[128:132] == b"DICM":
        raise ImageError(f"it is a DICOM file, not a patch. {USE_SLIDE_SCORING}")
    check_file_size(len(data))
    if data.startswith(b"\xff\xd8\xff"):
        return _jpeg_header(data)
    if data.startswith(b"\x89PNG\r\n\x1a\n") and data[12:16] == b"IHDR":
        return struct.unpack(">II", data[16:24]), partial(_decode_png, data)
    if data.startswith(tuple(TIFF_PREFIXES)):
        return _tiff_header(data)
    return _pillow_header(data, f"not a {FORMAT_NAMES} image")


def check_file_size(length: int) -> None:
    """Refuse a file of more bytes than any patch has."""
    if length > 256 * 2**20:
        raise ImageError(f"the file is over the limit of 256 MiB. {USE_SLIDE_SCORING}")


def significant_bits(recorded: int | None, peak: int) -> int:
    """Return the depth by which 16-bit samples are scaled, or refuse them if it is not known.

    `recorded` is the depth that the file states, and samples that exceed it were stretched to 16
    bits afterwards. `peak` never sets the scale, which would then differ from patch to patch.
    """
    if recorded and 8 <= recorded < 16 and peak < 2**recorded:
        return recorded
    if peak < _DARKEST_PEAK:
        raise ImageError(
            "its 16-bit samples use 14 bits or fewer, and the file does not record how many, so "
            "their scale would be a guess. Save it with 8 bits a channel, or as OME-TIFF with "
            "SignificantBits"
        )
    return 16


class _Metered(io.BytesIO):
    """A file that stops Pillow's parsers, which have no limit of their own, after so many reads."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._reads_left = MAX_READS
        self._bytes_left = 4 * len(data) + 2**24  # Tags may point at the same data.

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        self._reads_left -= 1
        self._bytes_left -= len(data)
        if min(self._reads_left, self._bytes_left) < 0:
            raise ImageError("the file has more markers, chunks, tags or strips than the limit")
        return data


def _pillow_header(data: bytes, unidentified: str) -> Header:
    try:
        image = Image.open(_Metered(data), formats=("JPEG", "WEBP", "BMP", "JPEG2000"))
    except UnidentifiedImageError:
        raise ImageError(unidentified) from None
    except Image.DecompressionBombError:
        raise ImageTooLarge(f"the image has far too many pixels. {USE_SLIDE_SCORING}") from None
    return image.size, partial(_checked, image, data)


def _checked(image: Image.Image, data: bytes) -> Image.Image:
    # The first frame may be one channel or one focal plane. A JPEG's further ones are previews.
    if getattr(image, "is_animated", False) and image.format != "MPO":
        raise ImageError(_SEVERAL)
    if image.format == "JPEG2000":
        _check_jpeg2000(data, math.prod(image.size))
    return image


def _jpeg_header(jpeg: bytes) -> Header:
    """Use simplejpeg where it gives Pillow's pixels: it takes 40% less time on a small patch."""
    _, markers = _JPEG_SCAN_OR_NOTE.subn(b"", jpeg)
    if markers > MAX_JPEG_SCANS and _JPEG_SCAN.subn(b"", jpeg)[1] > MAX_JPEG_SCANS:
        raise ImageError(f"the JPEG has over {MAX_JPEG_SCANS} scans, the limit. Save it anew")
    cause = "the JPEG is truncated, or of an unsupported kind such as 12-bit"

    def decode() -> Decoded:
        try:
            return cast("NDArray[np.uint8]", simplejpeg.decode_jpeg(jpeg))
        except ValueError:  # It stops at blemishes that Pillow reads past, such as stray bytes.
            return _pillow_header(jpeg, cause)[1]()

    with suppress(ValueError, KeyError):
        height, width, colours, _ = simplejpeg.decode_jpeg_header(jpeg)
        may_turn = markers > 1 and (b"Exif\0\0" in jpeg or b":Orientation" in jpeg)
        if colours == "YCbCr" and not may_turn:
            return (width, height), decode
    return _pillow_header(jpeg, cause)


def _decode_png(png: bytes) -> Image.Image:
    # Pillow limits what each of these chunks may unpack to, but not how many there are.
    if sum(map(png.count, (b"iCCP", b"zTXt", b"iTXt"))) > MAX_PNG_NOTES:
        raise ImageError(f"the PNG has over {MAX_PNG_NOTES} profiles and notes, the limit")
    file = _Metered(png)
    PngImageFile(file).verify()  # Decoding alone does not look at the pixels' checksums.
    file.seek(0)
    image = _checked(PngImageFile(file), png)
    return _check_depth(image) if png[24] == 16 else image


def _check_depth(image: Image.Image) -> Image.Image:
    """Refuse 16-bit colour that has few bits. Pillow gives only its high bytes."""
    if image.mode in ("RGB", "RGBA"):
        significant_bits(None, int(np.asarray(image)[..., :3].max()) << 8)
    return image


def _tiff_header(data: bytes) -> Header:
    """Find the largest page, since previews may come before it or after."""
    sizes, tiled = [], 0
    try:
        image = TiffImageFile(_Metered(data))  # `Image.open` would swallow the cause of a failure.
        with suppress(EOFError):
            for page in range(_MAX_PAGES):
                image.seek(page)
                sizes.append(image.size)
                tiled += Tag.TileWidth in image.tag_v2
    except (SyntaxError, OSError, KeyError, TypeError) as error:
        # After growing previews, the page that cannot be read may be the picture itself.
        if len(sizes) < 2 or max(sizes, key=math.prod) != sizes[0]:
            raise ImageError(
                f"the TIFF is truncated or of an unsupported kind ({error}). {USE_SLIDE_SCORING}"
            ) from error
    size = max(sizes, key=math.prod)

    def decode() -> Image.Image:
        image.seek(number := sizes.index(size))
        tags = image.tag_v2
        # Some writers put the full picture in a SubIFD, whose tag Pillow drops from a BigTIFF.
        levels = (Tag.SubIFDs in tags or data[2] == 43) and _tiff_page(data, number).pages
        level_width = levels[0].shaped[3] if levels else 0
        if max(size) > 512 and tiled + bool(level_width) > 1:
            raise ImageError(f"the TIFF is a tiled slide, not a patch. {USE_SLIDE_SCORING}")
        if level_width > size[0]:
            raise ImageError("the TIFF's page is only a preview. Save the full picture on its own")
        if sizes.count(size) > 1 or len(sizes) == _MAX_PAGES or tags.get(_IMAGE_DEPTH, 1) > 1:
            raise ImageError(_SEVERAL)
        _check_tiff(image)
        if 16 not in tags.get(Tag.BitsPerSample, ()):
            return image
        ome = re.search(r'SignificantBits="(\d\d?)"', str(tags.get(Tag.ImageDescription)))
        bits = int(ome[1]) if ome else int(np.max(tags.get(Tag.MaxSampleValue, 0))).bit_length()
        if not 8 <= bits < 16 or tags.get(Tag.PhotometricInterpretation) not in (1, 2):
            return _check_depth(image)
        samples = _tiff_page(data, number).asarray(squeeze=False, maxworkers=1)
        samples >>= significant_bits(bits, int(samples.max())) - 8
        return Image.fromarray(np.moveaxis(samples[:, 0], 0, -1).squeeze().astype(np.uint8))

    return size, decode


def _tiff_page(data: bytes, number: int) -> Any:
    """Open a page with tifffile, for what Pillow does not read."""
    import tifffile  # Few patches need it, and its import is slow.

    return tifffile.TiffFile(io.BytesIO(data)).pages[number]


def _check_tiff(image: TiffImageFile) -> None:
    """Refuse the kinds of TIFF that Pillow opens and then decodes wrongly without a word."""
    tags = image.tag_v2
    if 2 in tags.get(Tag.SampleFormat, ()):
        raise ImageError("the TIFF's pixels are signed, so their scale would be a guess")
    if max(tags.get(Tag.TileWidth, 0), tags.get(Tag.TileLength, 0)) > max(4096, *image.size):
        raise ImageError("the TIFF's tiles are over the limit of 4,096 pixels a side")
    if tags.get(Tag.PlanarConfiguration) == 2 and tags.get(Tag.SamplesPerPixel, 1) > 1:
        grey = tags.get(Tag.PhotometricInterpretation, 0) in {0, 1}
        raw_and_deep = tags.get(Tag.Compression, 1) == 1 and 16 in tags[Tag.BitsPerSample]
        if grey or raw_and_deep:
            kind = "grey" if grey else "uncompressed 16-bit"
            raise ImageError(f"the TIFF holds separate {kind} planes. Save it as RGB or as PNG")


def _check_jpeg2000(data: bytes, area: int) -> None:
    """Refuse tiny tiles, precincts and code blocks: the decoder allocates for all of them first."""
    if grid := re.search(rb"(?s)\xff\x4f\xff\x51.{4}(.{8}).{8}(.{8})", data):
        width, height, tile_width, tile_height = struct.unpack(">4I", grid[1] + grid[2])
        if width * height > MAX_JPEG2000_TILES * tile_width * tile_height:
            raise ImageError(f"the JPEG 2000 has over {MAX_JPEG2000_TILES:,} tiles, the limit")
    for number, coding in enumerate(_JPEG2000_CODING.finditer(data)):
        sizes = data[coding.end() : coding.start() + 2 + coding[0][3]]  # One byte a resolution.
        is_marker = len(sizes) in (0, coding[1][0] + 1)  # Coded pixels may look like its start.
        # Sizes are powers of two, and each resolution has a quarter of the area of the next.
        precincts = sum(
            area >> (2 * level + (size & 15) + (size >> 4))
            for level, size in enumerate(sizes[::-1])
        )
        blocks = area >> (sum(coding[2]) + 4)
        if max(is_marker * max(precincts, blocks), number) > MAX_JPEG2000_BLOCKS:
            raise ImageError(f"the JPEG 2000 has over {MAX_JPEG2000_BLOCKS:,} precincts or blocks")
