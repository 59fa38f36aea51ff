"""The one road from an image, however it is stored, to the uint8 RGB pixels that a model sees."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, ImageOps, TiffImagePlugin

from pcir.errors import ImageError
from pcir.imaging import formats

MAX_SIDE = 4096
IMAGE_SUFFIXES = frozenset({".png", ".jpg", ".jpeg", ".tif", ".tiff", ".webp", ".bmp"})
# Most tile extractors drop a slide's profile, so honouring it would give one slide two looks.
COLOUR_POLICY: str = "ICC profiles are ignored, except to turn CMYK into sRGB"

_FILTER = Image.Resampling.BILINEAR
_STRIP_PIXELS = 2**20


class Stored(Protocol):
    """An image inside a container. Small, picklable, and safe to read from several threads."""

    def read(self) -> bytes | NDArray[np.uint8]:
        """The encoded file, or its pixels."""


_Opened = Image.Image | NDArray[np.uint8]  # Upright and 8-bit. An array is RGB already.
ImageSource = str | os.PathLike[str] | bytes | Image.Image | NDArray[np.uint8] | Stored


class ImageTooLarge(ImageError):
    """An image's header gives a side over the limit."""


def read_image(source: ImageSource, *, max_side: int = MAX_SIDE) -> NDArray[np.uint8]:
    """The image as H×W×3 RGB: upright, 8 bits a channel, and laid over white if it has alpha.

    Raises:
        ImageError: For any failure, with the cause as its message.
    """
    with _failures_as_causes():
        return _pixels(_open(source, max_side))


def read_resized(
    source: ImageSource, side: int, *, max_side: int = MAX_SIDE
) -> tuple[NDArray[np.uint8], tuple[int, int]]:
    """What `resize` makes of `read_image`, and the width and height before, in far less memory."""
    with _failures_as_causes():
        image = _open(source, max_side)
        width, height = image.size if isinstance(image, Image.Image) else image.shape[1::-1]
        if width * height <= _STRIP_PIXELS or (width, height) == (side, side):
            return resize(_pixels(image), side), (width, height)
        # Pillow resizes across and then down, so going across strip by strip changes no pixel.
        narrow = Image.new("RGB", (side, height))
        rows = max(1, _STRIP_PIXELS // width)
        for top in range(0, height, rows):
            strip = _strip(image, top, min(top + rows, height))
            narrow.paste(strip.resize((side, strip.height), _FILTER), (0, top))
        return np.array(narrow.resize((side, side), _FILTER)), (width, height)


def image_size(data: bytes) -> tuple[int, int]:
    """The width and height that an encoded image declares. Nothing is decoded."""
    with _failures_as_causes():
        return formats.open_header(io.BytesIO(data)).size


def resize(pixels: NDArray[np.uint8], side: int) -> NDArray[np.uint8]:
    """The pixels at side×side, by antialiased bilinear interpolation."""
    if pixels.shape[:2] == (side, side):
        return pixels
    return np.array(Image.fromarray(pixels).resize((side, side), _FILTER))


@contextmanager
def _failures_as_causes() -> Iterator[None]:
    try:
        yield
    except ImageError:
        raise
    except (FileNotFoundError, NotADirectoryError) as error:
        raise ImageError("no such file") from error
    except IsADirectoryError as error:
        raise ImageError("it is a folder, not an image") from error
    except Exception as error:
        # Decoders meet damage with a dozen types of error, and one bad image must not end a run.
        if isinstance(error, OSError) and error.strerror:
            raise ImageError(f"the file cannot be read: {error.strerror.lower()}") from error
        raise ImageError(f"the image is truncated or damaged ({error})") from error


def _check_size(size: tuple[int, int], max_side: int) -> None:
    width, height = size
    if min(size) < 1:
        raise ImageError(f"the image is empty: {width}×{height} pixels")
    if max(size) > max_side:
        raise ImageTooLarge(
            f"the image is {width}×{height} pixels, over the limit of {max_side} a side. "
            "Cut it into patches"
        )


def _open(source: ImageSource, max_side: int) -> _Opened:
    if isinstance(source, bytes | bytearray | memoryview):
        return _decode(io.BytesIO(source), max_side)
    if isinstance(source, str | os.PathLike):
        if "\0" in os.fspath(source):
            raise FileNotFoundError
        with Path(source).open("rb") as file:
            return _decode(file, max_side)
    if isinstance(source, np.ndarray):
        return _from_array(source, max_side)
    if isinstance(source, Image.Image):
        _check_size(source.size, max_side)
        return _loaded(source)
    if not hasattr(source, "read"):
        raise ImageError(
            f"a {type(source).__name__} is not an image. "
            "Give a path, bytes, a PIL image or a uint8 array"
        )
    return _open(source.read(), max_side)


def _decode(file: BinaryIO, max_side: int) -> Image.Image:
    header = formats.open_header(file)
    _check_size(header.size, max_side)
    return _loaded(header.decode())


def _from_array(array: NDArray[np.uint8], max_side: int) -> _Opened:
    if array.dtype != np.uint8:
        raise ImageError(
            f"the array is {array.dtype}, whose scale would be a guess. Give uint8, from 0 to 255"
        )
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.ndim < 2 or array.shape[2:] not in {(), (3,), (4,)}:
        raise ImageError(
            f"the array has shape {array.shape}. Give height × width × 3 (RGB), "
            "× 4 (RGBA), or height × width (grey)"
        )
    _check_size((array.shape[1], array.shape[0]), max_side)
    return array if array.shape[2:] == (3,) else Image.fromarray(array)


def _pixels(image: _Opened) -> NDArray[np.uint8]:
    return np.ascontiguousarray(image) if isinstance(image, np.ndarray) else np.array(_rgb(image))


def _strip(image: _Opened, top: int, bottom: int) -> Image.Image:
    if isinstance(image, np.ndarray):
        return Image.fromarray(image[top:bottom])
    return _rgb(image.crop((0, top, image.width, bottom)))


def _loaded(image: Image.Image) -> Image.Image:
    if image.mode in {"F", "I"}:
        kind = "floating-point numbers" if image.mode == "F" else "signed or 32-bit integers"
        raise ImageError(
            f"the pixels are {kind}, whose scale would be a guess. Save with 8 or 16 bits a channel"
        )
    image.load()
    if image.mode.startswith("I;16"):
        image = _grey_in_8_bits(image)
    return _upright(image)


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        image = _ink_to_srgb(image)
    if image.has_transparency_data:
        image = _over_white(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _grey_in_8_bits(image: Image.Image) -> Image.Image:
    """Keep the high byte, as Pillow does for colour. For grey it would clip at 255."""
    tags = image.tag_v2 if isinstance(image, TiffImagePlugin.TiffImageFile) else {}
    bits = tags.get(TiffImagePlugin.BITSPERSAMPLE, (16,))[0]
    samples = np.asarray(image)
    grey = (samples >> (bits - 8)).astype(np.uint8)
    if tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0:  # Zero is white.
        grey = 255 - grey
    narrow = image.info.copy()
    if (transparent := narrow.pop("transparency", None)) is not None:
        grey[samples == transparent] = 255
    result = Image.fromarray(grey)
    result.info = narrow
    return result


def _upright(image: Image.Image) -> Image.Image:
    try:
        if image.getexif().get(ExifTags.Base.Orientation, 1) == 1:
            return image
        return ImageOps.exif_transpose(image)
    except Exception:  # noqa: BLE001 - Damaged metadata is no reason to lose sound pixels.
        return image


def _ink_to_srgb(image: Image.Image) -> Image.Image:
    try:
        transform = ImageCms.buildTransform(
            io.BytesIO(image.info["icc_profile"]), ImageCms.createProfile("sRGB"), "CMYK", "RGB"
        )
    except ImageCms.PyCMSError:
        # Programs that convert by formula often leave the RGB profile in. It says nothing of ink.
        return image
    return transform.apply(image)


def _over_white(image: Image.Image) -> Image.Image:
    if image.mode == "La":  # Pillow has no direct way from premultiplied grey to RGBA.
        image = image.convert("LA")
    glass = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(glass, image.convert("RGBA"))
