"""Decoding a stored tile to RGB, in the colour space that its codestream or its file declares."""

import imagecodecs
import numpy as np
import simplejpeg
from PIL import Image

from pcir.slides.readers.pyramid import Pixels

_ADOBE_RGB = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"
_J2K_START, _J2K_CODING_STYLE = b"\xff\x4f", b"\xff\x52"
_J2K_CHROMA_STEP = 46  # The byte that gives the second component's subsampling.


def decode_jpeg(data: bytes, shrink: int, *, is_rgb: bool, tables: bytes | None = None) -> Pixels:
    """Decode at 1/`shrink` of the size. The tile's own JFIF or Adobe marker overrules `is_rgb`."""
    start, stream = data[:2], (tables or b"")[2:-2] + data[2:]
    height, width, _, sampling = simplejpeg.decode_jpeg_header(start + stream)
    # Without a marker libjpeg assumes YCbCr. Only that is ever subsampled.
    marker = _ADOBE_RGB if is_rgb and sampling == "444" else b""
    smallest = {"min_height": height // shrink, "min_width": width // shrink}
    return np.asarray(simplejpeg.decode_jpeg(start + marker + stream, **smallest))


def decode_jpeg2000(data: bytes, *, is_ycbcr: bool) -> Pixels:
    """Return a JPEG 2000 tile's pixels. `is_ycbcr` is whether its file declares those colours."""
    pixels: Pixels = imagecodecs.jpeg2k_decode(data)
    # The decoder has converted them if the codestream has a colour transform, or is subsampled.
    is_plain = data.startswith(_J2K_START) and data[_J2K_CHROMA_STEP] == 1
    has_transform = data[data.find(_J2K_CODING_STYLE, _J2K_CHROMA_STEP) + 8]
    return from_ycbcr(pixels) if is_ycbcr and is_plain and not has_transform else pixels


def from_ycbcr(pixels: Pixels) -> Pixels:
    """Convert full-range, 8-bit YCbCr to RGB."""
    return np.asarray(
        Image.frombytes("YCbCr", pixels.shape[1::-1], pixels.tobytes()).convert("RGB")
    )
