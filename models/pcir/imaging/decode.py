"""Decoding an image, however it is stored, to the uint8 RGB pixels that a model sees."""

import errno
import io
import os
import stat
from collections.abc import Callable
from typing import Any, BinaryIO, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, ImageOps, TiffImagePlugin

from pcir.errors import ImageError, PcirError
from pcir.imaging.depth import significant_bits
from pcir.imaging.formats import USE_SLIDE_SCORING, Decoded, ImageTooLarge, open_header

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


class Tensor(Protocol):
    """A torch tensor of uint8."""

    def cpu(self) -> Any:
        """Return it in main memory."""


ImageSource = str | os.PathLike[str] | bytes | Image.Image | NDArray[np.uint8] | Tensor | Stored
SizeCheck = Callable[[int, int], None]  # Raises an ImageError for a width and height.


class ReadFailure(PcirError):
    """A store or a disk failed. That says nothing of the image, so it stops the run."""


def read_image(source: ImageSource, *, max_side: int = MAX_SIDE) -> NDArray[np.uint8]:
    """Read an image as H×W×3 RGB: upright, 8 bits a channel, and over white if it has alpha.

    Raises:
        ImageError: For any fault of the image's, with the cause as its message.
        ReadFailure: If its store failed.
    """
    try:
        return _pixels(_open(source, max_side, None))
    except Exception as error:  # noqa: BLE001 - Decoders raise a dozen types of error.
        raise _explained(error, source) from error.__cause__


def read_resized(
    source: ImageSource, side: int, *, max_side: int = MAX_SIDE, check: SizeCheck | None = None
) -> tuple[NDArray[np.uint8], tuple[int, int]]:
    """Return `resize(read_image(source), side)` and the size before, using far less memory."""
    try:
        image = _open(source, max_side, check)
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
    except Exception as error:  # noqa: BLE001
        raise _explained(error, source) from error.__cause__


def image_size(data: bytes) -> tuple[int, int]:
    """Return the width and height that an encoded image declares. Nothing is decoded."""
    try:
        return open_header(io.BytesIO(data)).size
    except Exception as error:  # noqa: BLE001
        raise _explained(error, data) from error.__cause__


def resize(pixels: NDArray[np.uint8], side: int) -> NDArray[np.uint8]:
    """Resize to side×side, by antialiased bilinear interpolation."""
    if pixels.shape[:2] == (side, side):
        return pixels
    return np.array(Image.fromarray(pixels).resize((side, side), _FILTER))


def _explained(error: Exception, source: ImageSource) -> Exception:
    if isinstance(error, PcirError):
        return error
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return ImageError(NO_SUCH_FILE)
    if isinstance(error, IsADirectoryError):
        return ImageError("it is a folder, not an image")
    if isinstance(error, MemoryError):
        return ImageError("there is not enough memory to decode it")
    if isinstance(error, OSError) and error.errno in _SYSTEM_FAILURES:
        name = source if isinstance(source, str | os.PathLike) else error.filename or "An image"
        return ReadFailure(f"{name} cannot be read: {error.strerror}. Check the disk or the mount.")
    if isinstance(error, OSError) and error.strerror and error.errno != errno.EINVAL:
        return ImageError(f"the file cannot be read: {error.strerror.lower()}")
    return ImageError(f"the image is truncated, damaged or of an unsupported kind ({error})")


def _check_size(size: tuple[int, int], max_side: int, check: SizeCheck | None) -> None:
    width, height = size
    if min(size) < 1:
        raise ImageError(f"the image is empty: {width}×{height} pixels")
    if max(size) > max_side:
        raise ImageTooLarge(
            f"the image is {width}×{height} pixels, over the limit of {max_side} a side. "
            + USE_SLIDE_SCORING
        )
    if check:
        check(width, height)


def _open(source: ImageSource, max_side: int, check: SizeCheck | None) -> Decoded:
    """Decode any source to an upright image of 8 bits a channel."""
    if isinstance(source, (bytes, bytearray, memoryview)):
        return _decode(io.BytesIO(source), max_side, check)
    if isinstance(source, (str, os.PathLike)):
        with _open_file(path := os.fspath(source)) as file:
            if path.endswith(".npy"):
                return _from_array(np.asarray(np.load(path, mmap_mode="r")), max_side, check)
            return _decode(file, max_side, check)
    if isinstance(source, np.ndarray):
        return _from_array(source, max_side, check)
    if isinstance(source, Image.Image):
        _check_size(source.size, max_side, check)
        return _loaded(source)
    if hasattr(source, "read"):
        return _open(source.read(), max_side, check)
    if hasattr(source, "cpu"):
        _check_dtype(str(getattr(source, "dtype", "")).removeprefix("torch."))
        return _from_array(np.asarray(source.cpu()), max_side, check)
    raise ImageError(
        f"a {type(source).__name__} is not an image. "
        "Give a path, bytes, a PIL image, or a uint8 array or tensor"
    )


def _open_file(path: str) -> BinaryIO:
    if "\0" in path:
        raise FileNotFoundError
    status = os.stat(path)  # noqa: PTH116 - A Path costs more than the call.
    if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):  # A pipe would block.
        raise ImageError("it is a pipe or a device, not an image file")
    if path[path.rfind(".") :].casefold() in SLIDE_SUFFIXES:
        raise ImageError(f"it is a whole slide, not a patch. {USE_SLIDE_SCORING}")
    if path.endswith((".npz", ".h5", ".hdf5")):
        raise ImageError("it is an array file, not one image. Give it as DATA")
    if status.st_size > 2**20:  # Perhaps a slide, of which only the header will be read.
        return open(path, "rb")  # noqa: PTH123
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return io.BytesIO(os.read(descriptor, status.st_size))
    finally:
        os.close(descriptor)


def _decode(file: BinaryIO, max_side: int, check: SizeCheck | None) -> Decoded:
    header = open_header(file)
    _check_size(header.size, max_side, check)
    image = header.decode()
    return image if isinstance(image, np.ndarray) else _loaded(image)


def _check_dtype(name: str) -> None:
    if name != "uint8":
        raise ImageError(
            f"the array is {name}, whose scale would be a guess. Give uint8, from 0 to 255"
        )


def _from_array(array: NDArray[np.uint8], max_side: int, check: SizeCheck | None) -> Decoded:
    if array.dtype != np.uint8:
        _check_dtype(str(array.dtype))
    if array.ndim == 3 and array.shape[2] not in _CHANNELS and array.shape[0] in _CHANNELS:
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.ndim < 2 or array.shape[2:] not in {(), (3,), (4,)}:
        raise ImageError(
            f"the array has shape {array.shape}. Give height × width with 1 (grey), 3 (RGB) or "
            "4 (RGBA) channels, first or last"
        )
    _check_size((array.shape[1], array.shape[0]), max_side, check)
    return array if array.shape[2:] == (3,) else Image.fromarray(array)


def _pixels(image: Decoded) -> NDArray[np.uint8]:
    return np.ascontiguousarray(image) if isinstance(image, np.ndarray) else np.array(_rgb(image))


def _strip(image: Decoded, top: int, bottom: int) -> Image.Image:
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
    stored = tags.get(TiffImagePlugin.BITSPERSAMPLE, (16,))[0]
    samples = np.asarray(image)
    if tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0:  # Zero is white.
        samples = 2**stored - 1 - samples
    grey = (samples >> (significant_bits(stored, int(samples.max())) - 8)).astype(np.uint8)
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
