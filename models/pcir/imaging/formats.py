"""The file formats that pcir decodes, and the checks and limits that Pillow leaves out."""

import io
import math
import re
import struct
import warnings
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import IO, BinaryIO, NamedTuple, cast

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import PREFIXES as TIFF_PREFIXES
from PIL.TiffImagePlugin import ImageFileDirectory_v2, TiffImageFile

from pcir.errors import ImageError

FORMAT_NAMES = "PNG, JPEG, TIFF, WebP, BMP or JPEG 2000"
USE_SLIDE_SCORING = "Score a slide or a region with `pcir slide`, or cut it with `pcir tile`"

MAX_FILE_BYTES = 2**28
MAX_JPEG_SCANS = 100  # Encoders write about ten, and each costs a pass over the whole image.
MAX_PNG_CHUNKS = 50_000
MAX_JPEG2000_TILES = 1024
MAX_JPEG2000_BLOCKS = 2**16  # Of precincts, and of code blocks.
MAX_SEGMENTS = 200_000  # Of markers, tags, strips and the like, which Pillow parses in Python.
_MAX_PAGES = 32

_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "JPEG2000")
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_CHUNKS_USED = frozenset({b"IHDR", b"PLTE", b"tRNS", b"eXIf", b"acTL", b"IDAT", b"IEND"})
_JPEG_SCAN = re.compile(rb"\xff\xda\x00[\x08\x0a\x0c\x0e]")
# The start of a COD or a COC marker, then the levels and the size of a code block.
_JPEG2000_CODING = re.compile(
    rb"(?s)\xff(?:\x52\0.[\0-\7][\0-\4]..[\0\1]|\x53\0.[\0-\3][\0\1])([\0-\x20])([\0-\x08]{2}).."
)

Decoded = Image.Image | NDArray[np.uint8]  # An array is upright RGB already.


class ImageTooLarge(ImageError):
    """An image's header gives a size over the limit."""


class Header(NamedTuple):
    """An image whose width and height are known, and whose pixels are not yet decoded."""

    size: tuple[int, int]
    decode: Callable[[], Decoded]


def open_header(file: BinaryIO) -> Header:
    """Read an image's header, telling the format from the contents and not the name."""
    _ignore_metadata_warnings()
    start = file.read(132)
    length = file.seek(0, io.SEEK_END)
    file.seek(0)
    if not length:
        raise ImageError("the file is empty")
    if start[128:] == b"DICM":
        raise ImageError(f"it is a DICOM file, not a patch. {USE_SLIDE_SCORING}")
    check_file_size(length)
    if start.startswith(b"\xff\xd8\xff"):
        return _jpeg_header(file.read())
    if start.startswith(_PNG_SIGNATURE):
        if len(start) < 24 or start[12:16] != b"IHDR":
            raise ImageError("the PNG is truncated or damaged: it has no header")
        size = cast(tuple[int, int], struct.unpack(">II", start[16:24]))
        return Header(size, lambda: _decode_png(file.read(), size))
    if start.startswith(tuple(TIFF_PREFIXES)):
        return _tiff_header(_Metered.of(file))
    image = _open(file, f"not a {FORMAT_NAMES} image")
    return Header(image.size, partial(_decode, image))


def check_file_size(length: int) -> None:
    """Refuse a file of more bytes than any patch has."""
    if length > MAX_FILE_BYTES:
        raise ImageError(
            f"the file is over the limit of {MAX_FILE_BYTES >> 20} MiB. {USE_SLIDE_SCORING}"
        )


@cache
def _ignore_metadata_warnings() -> None:
    """The filter is permanent because `warnings.catch_warnings` is not thread-safe."""
    warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.(Tiff|Jpeg)ImagePlugin")


class _Metered(io.RawIOBase):
    """A file that stops Pillow's parsers, which have no limit of their own, after so many reads."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._reads_left = MAX_SEGMENTS
        self._bytes_left = 4 * file.seek(0, io.SEEK_END) + 2**24  # Tags may point at the same data.
        file.seek(0)

    @classmethod
    def of(cls, file: IO[bytes]) -> IO[bytes]:
        return cast(IO[bytes], cls(file))

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._file.seek(offset, whence)

    def read(self, size: int = -1) -> bytes:
        data = self._file.read(size)
        self._reads_left -= 1
        self._bytes_left -= len(data)
        if min(self._reads_left, self._bytes_left) < 0:
            raise ImageError(
                "the file has more markers, tags or strips than the limit. Save it anew"
            )
        return data


def _open(file: IO[bytes], unidentified: str) -> Image.Image:
    try:
        return Image.open(_Metered.of(file), formats=_FORMATS)
    except UnidentifiedImageError:
        raise ImageError(unidentified) from None
    except Image.DecompressionBombError:
        raise ImageTooLarge(f"the image has far too many pixels. {USE_SLIDE_SCORING}") from None


def _decode(image: Image.Image) -> Image.Image:
    # The first frame may be one channel or one focal plane. A JPEG's further ones are previews.
    if getattr(image, "is_animated", False) and image.format != "MPO":
        raise _several_pictures(image)
    if image.format == "JPEG2000":
        _check_jpeg2000(image)
    return image


def _several_pictures(image: Image.Image) -> ImageError:
    return ImageError(f"the {image.format} holds several pages or frames. Save one picture a file")


def _jpeg_header(jpeg: bytes) -> Header:
    """Use simplejpeg where it gives Pillow's pixels: it takes 40% less time on a small patch."""
    if jpeg.count(b"\xff\xda") > MAX_JPEG_SCANS and _JPEG_SCAN.subn(b"", jpeg)[1] > MAX_JPEG_SCANS:
        raise ImageError(f"the JPEG has over {MAX_JPEG_SCANS} scans, the limit. Save it anew")

    def with_pillow() -> Image.Image:
        cause = "the JPEG is truncated, or of an unsupported kind such as 12-bit"
        return _open(io.BytesIO(jpeg), cause)

    def decode() -> Decoded:
        try:
            return cast("NDArray[np.uint8]", simplejpeg.decode_jpeg(jpeg))
        except ValueError:  # It stops at blemishes that Pillow reads past, such as stray bytes.
            return with_pillow()

    with suppress(ValueError, KeyError):
        height, width, colours, _ = simplejpeg.decode_jpeg_header(jpeg)
        may_turn = b"\xff\xe1" in jpeg and (b"Exif\0\0" in jpeg or b":Orientation" in jpeg)
        if colours == "YCbCr" and not may_turn:
            return Header((width, height), decode)
    image = with_pillow()
    return Header(image.size, partial(_decode, image))


def _decode_png(png: bytes, size: tuple[int, int]) -> Image.Image:
    """Decode the chunks that decide the pixels, each checked against its checksum.

    `Image.verify` would refuse a profile or a comment over 1 MB, as scanners' profiles are.
    """
    view = memoryview(png)
    names, chunks = set(), []
    start = len(_PNG_SIGNATURE)
    for _ in range(MAX_PNG_CHUNKS):
        # A chunk is its data's length, its name, the data, and a checksum of the name and data.
        end = start + 12 + int.from_bytes(view[start : start + 4])
        if end > len(png):
            raise ImageError("the PNG is truncated")
        if (name := png[start + 4 : start + 8]) in _PNG_CHUNKS_USED:
            if zlib.crc32(view[start + 4 : end - 4]) != int.from_bytes(view[end - 4 : end]):
                raise ImageError(f"the PNG is damaged: its {name.decode()} checksum is wrong")
            names.add(name)
            chunks.append(view[start:end])
        if name == b"IEND":
            break
        start = end
    else:
        raise ImageError(f"the PNG has over {MAX_PNG_CHUNKS:,} chunks, the limit. Save it anew")
    if png[24:29] == b"\x08\x02\0\0\0" and names == {b"IHDR", b"IDAT", b"IEND"}:
        # Plain 8-bit RGB, as tile extractors write it, goes straight to Pillow's decoder.
        data = b"".join(chunk[8:-4] for chunk in chunks[1:-1])
        return Image.frombytes("RGB", size, data, "zip", "RGB")
    kept = io.BytesIO(b"".join([_PNG_SIGNATURE, *chunks]))
    return _decode(_open(kept, "the PNG is damaged: its header is not valid"))


def _tiff_header(file: IO[bytes]) -> Header:
    """Find the largest page, since previews may come before it or after."""
    sizes, tiled = [], 0
    try:
        image = TiffImageFile(file)  # `Image.open` would swallow the cause of a failure.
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
        image.seek(sizes.index(size))
        level_width = _first_level_width(image, file)
        if max(size) > 512 and tiled + bool(level_width) > 1:
            raise ImageError(f"the TIFF is a tiled slide, not a patch. {USE_SLIDE_SCORING}")
        if level_width > size[0]:
            raise ImageError("the TIFF's page is only a preview. Save the full picture on its own")
        if sizes.count(size) > 1 or len(sizes) == _MAX_PAGES:
            raise _several_pictures(image)
        _check_tiff(image)
        return image

    return Header(size, decode)


def _first_level_width(image: TiffImageFile, file: IO[bytes]) -> int:
    """Read the width of a page's first SubIFD, where some writers put the full picture, or 0."""
    file.seek(0)
    start = file.read(16)
    is_big = start[2] == 43
    offset = int(np.ravel(image.tag_v2.get(Tag.SubIFDs, 0))[0])
    if is_big and not offset:
        offset = _big_subifd(file, image.tag_v2.offset)
    if not offset:
        return 0
    tags = ImageFileDirectory_v2(start if is_big else start[:8])
    file.seek(offset)
    tags.load(file)
    return int(tags.get(Tag.ImageWidth, 0))


def _big_subifd(file: IO[bytes], page: int) -> int:
    """Find the offset of a BigTIFF page's first SubIFD, or 0. Pillow drops tags of its type."""

    def number_at(offset: int) -> int:
        file.seek(offset)
        return int.from_bytes(file.read(8), "little")

    entries = file.read(20 * min(number_at(page), MAX_SEGMENTS))
    for tag, _, count, value in struct.iter_unpack("<HHQQ", entries):
        if tag == Tag.SubIFDs:
            return int(value) if count == 1 else number_at(value)
    return 0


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
            raise ImageError(
                f"the TIFF holds separate {'grey' if grey else 'uncompressed 16-bit'} planes, "
                "which are not supported. Save it as interleaved RGB, or as PNG"
            )


def _check_jpeg2000(image: Image.Image) -> None:
    """Refuse tiny tiles, precincts and code blocks: the decoder allocates for all of them first."""
    file = cast(IO[bytes], getattr(image, "fp", None))
    file.seek(0)
    data = file.read()
    if grid := re.search(rb"(?s)\xff\x4f\xff\x51.{4}(.{8}).{8}(.{8})", data):
        width, height, tile_width, tile_height = struct.unpack(">4I", grid[1] + grid[2])
        if width * height > MAX_JPEG2000_TILES * tile_width * tile_height:
            raise ImageError(f"the JPEG 2000 has over {MAX_JPEG2000_TILES:,} tiles, the limit")
    area = math.prod(image.size)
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
            raise ImageError(
                f"the JPEG 2000 is over the limit of {MAX_JPEG2000_BLOCKS:,} precincts or blocks"
            )
