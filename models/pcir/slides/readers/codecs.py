"""Decoding a stored tile to RGB, in the colour space that its codestream or its file declares."""

from dataclasses import dataclass

import imagecodecs
import numpy as np
import simplejpeg
from PIL import Image

from pcir.slides.readers.pyramid import Pixels

_START = b"\xff\xd8"
_ADOBE_RGB = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"
_J2K_START, _J2K_CODING_STYLE = b"\xff\x4f", b"\xff\x52"
_J2K_CHROMA_STEP = 46  # The byte that gives the second component's subsampling.


@dataclass(frozen=True)
class Jpeg:
    """Decodes 8-bit JPEG tiles, at full size or, for much less work, at 1/2, 1/4 or 1/8.

    Attributes:
        tables: The quantisation and Huffman tables, if the file keeps them apart from its tiles.
        is_rgb: Whether the file declares RGB. A tile's own JFIF or Adobe marker overrules it.
    """

    tables: bytes | None
    is_rgb: bool
    shrink: int = 1

    def __call__(self, data: bytes) -> Pixels:
        """Return a tile's pixels. Damage that libjpeg would only warn of is a `ValueError`."""
        stream = (self.tables or b"")[2:-2] + data[2:]
        height, width, _, sampling = simplejpeg.decode_jpeg_header(data[:2] + stream)
        # Without a marker libjpeg assumes YCbCr. Only that is ever subsampled.
        marker = _ADOBE_RGB if self.is_rgb and sampling == "444" else b""
        smallest = {"min_height": height // self.shrink, "min_width": width // self.shrink}
        pixels: Pixels = simplejpeg.decode_jpeg(_START + marker + stream, **smallest)
        return pixels


def decode_jpeg2000(data: bytes, *, is_ycbcr: bool) -> Pixels:
    """Return a JPEG 2000 tile's pixels. `is_ycbcr` is whether its file declares those colours."""
    pixels: Pixels = imagecodecs.jpeg2k_decode(data)
    # The decoder has converted them if the codestream has a colour transform, or is subsampled.
    is_plain = data.startswith(_J2K_START) and data[_J2K_CHROMA_STEP] == 1
    has_transform = data[data.find(_J2K_CODING_STYLE, _J2K_CHROMA_STEP) + 8]
    return from_ycbcr(pixels) if is_ycbcr and is_plain and not has_transform else pixels


def from_ycbcr(pixels: Pixels) -> Pixels:
    """Convert full-range, 8-bit YCbCr to RGB."""
    image = Image.frombytes("YCbCr", (pixels.shape[1], pixels.shape[0]), pixels.tobytes())
    return np.asarray(image.convert("RGB"))
