"""The five file formats that pcir decodes, and the checks on them that Pillow leaves out."""

import io
import struct
import warnings
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO

from PIL import Image
from PIL.BmpImagePlugin import BmpImageFile
from PIL.ExifTags import Base as Tag
from PIL.ImageFile import ImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import TiffImageFile
from PIL.WebPImagePlugin import WebPImageFile

from pcir.errors import ImageError

# Pillow warns of damaged metadata, which is passed over here. The filter is permanent because
# `warnings.catch_warnings` is not thread-safe.
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.(Tiff|Jpeg)ImagePlugin")

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_CHUNKS_USED = frozenset({b"IHDR", b"PLTE", b"tRNS", b"eXIf", b"acTL", b"IDAT", b"IEND"})
_HEAD_BYTES = 1024
_JPEG_TABLES = frozenset({0xFFE0, 0xFFDB, 0xFFC4, 0xFFDD})  # JFIF, quantisers, codes, restarts.
_JPEG_FRAME, _JPEG_SCAN = 0xFFC0, 0xFFDA


@dataclass(frozen=True, slots=True)
class Header:
    """An image whose width and height are known, and whose pixels are not yet decoded."""

    size: tuple[int, int]
    decode: Callable[[], Image.Image]


def open_header(file: BinaryIO) -> Header:
    """Tell the format from the first bytes, whatever the file is called, and read its header."""
    start = file.read(_HEAD_BYTES)
    if size := _plain_jpeg_size(start):
        return Header(size, lambda: _decode_plain_jpeg(start + file.read(), size))
    file.seek(0)
    if start.startswith(_PNG_SIGNATURE):
        if len(start) < 24 or start[12:16] != b"IHDR":
            raise ImageError("the PNG is truncated or damaged: it has no header")
        return Header(struct.unpack(">II", start[16:24]), partial(_decode_png, file))
    image = _open(_decoder_for(start), file)
    if isinstance(image, TiffImageFile):
        _check_tiff(image)
    return Header(image.size, partial(_only_picture, image))


def _plain_jpeg_size(start: bytes) -> tuple[int, int] | None:
    """None unless it is a baseline colour JPEG with no metadata, as tile extractors write them.

    For a small patch, Pillow's way to its decoder takes nearly as long as the decoding.
    """
    at, size = 2, None
    while start.startswith(b"\xff\xd8") and at + 10 <= len(start):
        marker, length, bits, height, width, channels = struct.unpack_from(">HHBHHB", start, at)
        if marker == _JPEG_SCAN:
            return size
        if (marker, bits, channels, size) == (_JPEG_FRAME, 8, 3, None):
            size = width, height
        elif marker not in _JPEG_TABLES:
            return None
        at += 2 + length
    return None


def _decode_plain_jpeg(jpeg: bytes, size: tuple[int, int]) -> Image.Image:
    return Image.frombytes("RGB", size, jpeg, "jpeg", "RGB", "")


def _decoder_for(start: bytes) -> type[ImageFile]:
    if start.startswith(b"\xff\xd8\xff"):
        return JpegImageFile
    if start.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")):
        return TiffImageFile
    if start.startswith(b"RIFF") and start[8:12] == b"WEBP":
        return WebPImageFile
    if start.startswith(b"BM"):
        return BmpImageFile
    if not start:
        raise ImageError("the file is empty")
    raise ImageError("not a PNG, JPEG, TIFF, WebP or BMP image")


def _open(decoder: type[ImageFile], file: BinaryIO) -> ImageFile:
    # `Image.open` would swallow the reason, and warn of sizes that the caller is about to refuse.
    try:
        return decoder(file)
    except (SyntaxError, OSError) as error:
        raise ImageError(
            f"the {decoder.format} is truncated, damaged or of an unsupported kind ({error})"
        ) from error


def _check_tiff(image: TiffImageFile) -> None:
    """Refuse the kinds of TIFF that Pillow opens and then decodes wrongly without a word."""
    tags = image.tag_v2
    if 2 in tags.get(Tag.SampleFormat, ()):
        raise ImageError("the TIFF's pixels are signed, so their scale would be a guess")
    if tags.get(Tag.PlanarConfiguration) == 2 and tags.get(Tag.SamplesPerPixel, 1) > 1:
        grey = tags.get(Tag.PhotometricInterpretation, 0) in {0, 1}
        raw_and_deep = tags.get(Tag.Compression, 1) == 1 and 16 in tags[Tag.BitsPerSample]
        if grey or raw_and_deep:
            raise ImageError(
                f"the TIFF holds separate {'grey' if grey else 'uncompressed 16-bit'} planes, "
                "which are not supported. Save it as interleaved RGB, or as PNG"
            )


def _only_picture(image: ImageFile) -> Image.Image:
    """Refuse stacks and animations, whose first frame may be one channel or one focal plane."""
    size = image.size
    if getattr(image, "is_animated", False):
        # A TIFF's smaller pages are previews of its first.
        if isinstance(image, TiffImageFile):
            image.seek(1)
        if image.size == size:
            raise ImageError(
                f"the {image.format} holds several pages or frames. Save one picture a file"
            )
        image.seek(0)
    return image


def _decode_png(file: BinaryIO) -> Image.Image:
    return _only_picture(_open(PngImageFile, io.BytesIO(_essential_chunks(file.read()))))


def _essential_chunks(png: bytes) -> bytes:
    """The PNG with only the chunks that decide its pixels, each checked against its checksum.

    Pillow refuses a profile or a comment over 1 MB, as scanners' profiles are, and does not look at
    the checksums of the pixel data.
    """
    view = memoryview(png)
    kept = [view[: len(_PNG_SIGNATURE)]]
    start, name = len(_PNG_SIGNATURE), b""
    while name != b"IEND":
        # A chunk is its data's length, its name, the data, and a checksum of the name and data.
        end = start + 12 + int.from_bytes(view[start : start + 4])
        if end > len(png):
            raise ImageError("the PNG is truncated")
        name = png[start + 4 : start + 8]
        if name in _PNG_CHUNKS_USED:
            if zlib.crc32(view[start + 4 : end - 4]) != int.from_bytes(view[end - 4 : end]):
                raise ImageError(f"the PNG is damaged: its {name.decode()} checksum is wrong")
            kept.append(view[start:end])
        start = end
    return b"".join(kept)
