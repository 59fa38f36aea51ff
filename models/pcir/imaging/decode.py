"""Decoding an image, however it is stored, to the uint8 RGB pixels that a model sees."""

import errno
import io
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, Protocol

import numpy as np
from numpy.lib import format as npy
from numpy.typing import ArrayLike, NDArray
from PIL import ExifTags, Image, ImageCms, ImageOps, TiffImagePlugin

from pcir.errors import ImageError, PcirError
from pcir.imaging import formats
from pcir.imaging.formats import USE_SLIDE_SCORING, Decoded, ImageTooLarge, open_header
from pcir.parallel import retry_npy

MAX_SIDE = 4096
NO_SUCH_FILE = "no such file"
IMAGE_SUFFIXES = frozenset(
    {".png", ".jpg", ".jpeg", ".jfif", ".tif", ".tiff", ".webp", ".bmp", ".jp2", ".j2k"}
)
SLIDE_SUFFIXES = frozenset(
    {".svs", ".ndpi", ".mrxs", ".scn", ".vms", ".vmu", ".bif", ".svslide", ".dcm", ".czi"}
)
# Most tile extractors drop a slide's profile, so honouring it would give one slide two looks.
COLOUR_POLICY: str = "ICC profiles are ignored, except to turn CMYK into sRGB"

_FILTER = Image.Resampling.BILINEAR
_STRIP_PIXELS = 2**20
_CHANNELS = (1, 3, 4)
# A disk, a network mount or this process has failed, whatever the file holds.
_SYSTEM_FAILURES = frozenset(
    {errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ETIMEDOUT, errno.EHOSTDOWN, errno.EMFILE}
)


class Stored(Protocol):
    """An image inside a container. Small, picklable, and safe to read from several threads."""

    def read(self) -> bytes | NDArray[np.uint8]:
        """Return the encoded file, or its pixels."""


ImageSource = str | os.PathLike[str] | bytes | Image.Image | Stored | ArrayLike  # Also a tensor.
SizeCheck = Callable[[int, int], None]  # Raises an ImageError for a width and height.


class ReadFailure(PcirError):
    """A store or a disk failed. That says nothing of the image, so it stops the run."""


def read_image(source: ImageSource, *, max_side: int = MAX_SIDE) -> NDArray[np.uint8]:
    """Read an image as H×W×3 RGB: upright, 8 bits a channel, and over white if it has alpha.

    Any fault of the image's raises an `ImageError`, and one of its store a `ReadFailure`.
    """
    with _explained(source):
        return _pixels(_open(source, max_side, None))


def read_resized(
    source: ImageSource, side: int, *, max_side: int = MAX_SIDE, check: SizeCheck | None = None
) -> tuple[NDArray[np.uint8], tuple[int, int]]:
    """Return `resize(read_image(source), side)` and the size before, using far less memory."""
    with _explained(source):
        image = _open(source, max_side, check)
        width, height = image.size if isinstance(image, Image.Image) else image.shape[1::-1]
        if width * height <= _STRIP_PIXELS:
            return resize(_pixels(image), side), (width, height)
        # Pillow resizes across and then down, so going across strip by strip changes no pixel.
        narrow, rows = Image.new("RGB", (side, height)), max(1, _STRIP_PIXELS // width)
        for top in range(0, height, rows):
            if isinstance(image, np.ndarray):
                strip = Image.fromarray(image[top : top + rows])
            else:
                strip = _rgb(image.crop((0, top, width, min(top + rows, height))))
            narrow.paste(strip.resize((side, strip.height), _FILTER), (0, top))
        return np.array(narrow.resize((side, side), _FILTER)), (width, height)


def image_size(data: bytes) -> tuple[int, int]:
    """Return the width and height that an encoded image declares. Nothing is decoded."""
    with _explained(data):
        return open_header(data)[0]


def resize(pixels: NDArray[np.uint8], side: int) -> NDArray[np.uint8]:
    """Resize to side×side, by antialiased bilinear interpolation."""
    if pixels.shape[:2] == (side, side):
        return pixels
    return np.array(Image.fromarray(pixels).resize((side, side), _FILTER))


@contextmanager
def _explained(source: ImageSource) -> Iterator[None]:
    try:
        yield
    except PcirError:
        raise
    except (FileNotFoundError, NotADirectoryError):
        raise ImageError(NO_SUCH_FILE) from None
    except MemoryError:
        raise ImageError("there is not enough memory to decode it") from None
    except Exception as error:
        cause = f"the image is truncated, damaged or of an unsupported kind ({error})"
        if isinstance(error, OSError) and error.errno in _SYSTEM_FAILURES:
            name = source if isinstance(source, str | os.PathLike) else error.filename or "An image"
            raise ReadFailure(f"{name}: {error.strerror}. Check the disk or the mount.") from error
        if isinstance(error, OSError) and error.strerror and error.errno != errno.EINVAL:
            cause = f"the file cannot be read: {error.strerror.lower()}"
        raise ImageError(cause) from None


def _open(source: ImageSource, max_side: int, check: SizeCheck | None) -> Decoded:
    """Decode any source to an upright image of 8 bits a channel, once its size has passed."""
    (width, height), decode = _header(source)
    if min(width, height) < 1:
        raise ImageError(f"the image is empty: {width}×{height} pixels")
    if max(width, height) > max_side:
        found = f"the image is {width}×{height} pixels"
        raise ImageTooLarge(f"{found}, over the limit of {max_side} a side. {USE_SLIDE_SCORING}")
    if check:
        check(width, height)
    return image if isinstance(image := decode(), np.ndarray) else _loaded(image)


def _header(source: ImageSource) -> formats.Header:
    if isinstance(source, (str, os.PathLike)):
        source = _read_file(os.fspath(source))
    if isinstance(source, (bytes, bytearray, memoryview)):
        return open_header(bytes(source))
    if isinstance(source, Image.Image):
        return source.size, lambda: source
    if hasattr(source, "read"):
        return _header(source.read())
    if isinstance(source, np.ndarray) or hasattr(source, "cpu"):
        return _array_header(source)
    raise ImageError(
        f"a {type(source).__name__} is not an image. "
        "Give a path, bytes, a PIL image, or a uint8 array or tensor"
    )


def npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Read an array's shape, whether it is in Fortran's order, and its type."""
    file.seek(0)
    is_first = npy.read_magic(file) == (1, 0)
    return (npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0)(file)


def _read_file(path: str) -> bytes | NDArray[np.uint8]:
    if "\0" in path:
        raise FileNotFoundError
    status = os.stat(path)  # noqa: PTH116 - A Path costs more than the call.
    if not stat.S_ISREG(status.st_mode):  # Opening a pipe would block.
        raise ImageError("it is a folder, a pipe or a device, not an image file")
    if path[path.rfind(".") :].casefold() in SLIDE_SUFFIXES:
        raise ImageError(f"it is a whole slide, not a patch. {USE_SLIDE_SCORING}")
    if path.endswith(".npy"):
        return np.asarray(retry_npy(lambda: np.load(path, mmap_mode="r")))
    formats.check_file_size(status.st_size)
    descriptor = os.open(path, os.O_RDONLY)  # `open` would make four more system calls.
    try:
        return os.read(descriptor, status.st_size)
    finally:
        os.close(descriptor)


def _array_header(given: Any) -> formats.Header:
    if given.dtype != np.uint8 and str(given.dtype) != "torch.uint8":
        raise ImageError(f"the array is {given.dtype}, whose scale would be a guess. Give uint8")
    array = given if isinstance(given, np.ndarray) else np.asarray(given.cpu())
    if array.ndim == 3 and array.shape[2] not in _CHANNELS and array.shape[0] in _CHANNELS:
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.ndim < 2 or array.shape[2:] not in {(), (3,), (4,)}:
        raise ImageError(
            f"the array has shape {array.shape}. Give height × width with 1 (grey), 3 (RGB) or "
            "4 (RGBA) channels, first or last"
        )
    return array.shape[1::-1], lambda: array if array.shape[2:] == (3,) else Image.fromarray(array)


def _pixels(image: Decoded) -> NDArray[np.uint8]:
    return np.ascontiguousarray(image) if isinstance(image, np.ndarray) else np.array(_rgb(image))


def _loaded(image: Image.Image) -> Image.Image:
    if image.mode in {"F", "I"}:
        kind = "floating-point numbers" if image.mode == "F" else "signed or 32-bit integers"
        raise ImageError(f"the pixels are {kind}, whose scale would be a guess. Save with 8 bits")
    image.load()
    if image.mode.startswith("I;16"):
        image = _grey_in_8_bits(image)
    with suppress(Exception):  # Damaged metadata is no reason to lose sound pixels.
        if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            return ImageOps.exif_transpose(image)
    return image


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        # Programs that convert by formula often leave the RGB profile in. It says nothing of ink.
        with suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.buildTransform(io.BytesIO(profile), srgb, "CMYK", "RGB").apply(image)
    if image.has_transparency_data:
        # Pillow has no direct way from premultiplied grey to RGBA.
        rgba = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), rgba)
    return image if image.mode == "RGB" else image.convert("RGB")


def _grey_in_8_bits(image: Image.Image) -> Image.Image:
    """Keep the high byte, as Pillow does for colour. For grey it would clip at 255."""
    tags = image.tag_v2 if isinstance(image, TiffImagePlugin.TiffImageFile) else {}
    stored = tags.get(TiffImagePlugin.BITSPERSAMPLE, (16,))[0]
    samples = np.asarray(image)
    if tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0:  # Zero is white.
        samples = 2**stored - 1 - samples
    grey = (samples >> (formats.significant_bits(stored, int(samples.max())) - 8)).astype(np.uint8)
    if (transparent := image.info.get("transparency")) is not None:
        grey[samples == transparent] = 255
    result = Image.fromarray(grey)
    result.info = {key: value for key, value in image.info.items() if key != "transparency"}
    return result
