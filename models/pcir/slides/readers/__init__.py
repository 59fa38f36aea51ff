"""A whole-slide image (WSI) in any supported format, as RGB pixels at any scale."""

import hashlib
import io
import logging
import math
import os
import re
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

from pcir.errors import InputError, require
from pcir.provenance import library_versions
from pcir.slides.readers import dicom
from pcir.slides.readers.plain import PlainImage
from pcir.slides.readers.pyramid import Box, Pyramid, Size
from pcir.slides.readers.suffixes import UNREAD_FORMATS
from pcir.slides.resolution import slide_mpp

__all__ = ["BLOCK_SIDE", "Box", "IccPolicy", "Slide", "open_slide", "require_readers"]

IccPolicy = Literal["ignore", "srgb"]
BLOCK_SIDE = 1024  # Of one read, which bounds memory even where a slide has no small level.
RESAMPLING = 2  # Raised whenever the same tile of the same file would get other pixels.

# Levels are rarely exact: one that is 4.002 times smaller must serve where 4 is wanted.
_LEVEL_TOLERANCE = 1.02
_READERS = ("openslide-bin", "openslide-python", "tifffile", "imagecodecs")


class Slide:
    """An open slide, safe to read from several threads. `open_slide` makes one.

    Attributes:
        path: Its file. For a DICOM series, that of the largest level.
        bounds: The scanned part. Every other box is in full-resolution pixels from its corner,
            as in QuPath.
        downsamples: How many times smaller each level is.
    """

    def __init__(
        self,
        path: Path,
        pyramid: Pyramid,
        stem: str,
        mpp: float | None,
        default_mpp: float | None,
        icc: IccPolicy,
    ) -> None:
        self.path = path
        self.bounds = pyramid.bounds
        self.downsamples = pyramid.downsamples
        self.icc = icc
        self._pyramid = pyramid
        self._given_mpp, self._default_mpp = mpp, default_mpp
        self.stem = stem
        self.regions = [Box(0, 0, *pyramid.bounds[2:])]
        self._stamp = _stamp(path)
        self._to_srgb = _to_srgb(path, pyramid.icc_profile) if icc == "srgb" else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the file."""
        self._pyramid.close()

    @cached_property
    def mpp(self) -> tuple[float, float]:
        """µm per pixel, across and down. An `InputError` if that is not known."""
        if self._given_mpp:
            return self._given_mpp, self._given_mpp
        return slide_mpp(str(self.path), self._pyramid.mpp, self._default_mpp)

    def check_unchanged(self) -> None:
        """Raise an `InputError` if the file has been written to since it was opened."""
        if _stamp(self.path) != self._stamp:
            raise InputError(f"{self.path} changed while it was read. Run again once it is whole.")

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the contents, which stays the same when the file is moved."""
        from pcir.slides.readers.vendors import quickhash

        size = self.path.stat().st_size
        # OpenSlide's hash covers formats of many files, but some slides have none.
        digest = hashlib.sha256(f"{quickhash(self.path)} {size}".encode())
        with self.path.open("rb") as file:
            for part in range(64):  # Samples, since reading gigabytes would outlast the scoring.
                file.seek(size * part // 64)
                digest.update(file.read(16384))
        return digest.hexdigest()[:12]

    def folder_name(self, slide_id: str | None = None) -> str:
        """Return the id or the file's name, made unique and safe for a folder and a spreadsheet."""
        stem = re.sub(r"[^\w.-]+", "_", slide_id or self.stem).lstrip(".-")[:56]
        return f"{stem or 'slide'}-{self.fingerprint}"

    def level_for(self, downsample: float) -> int:
        """Return the smallest level that still has the detail."""
        finer = sum(scale <= downsample * _LEVEL_TOLERANCE for scale in self.downsamples)
        return max(0, finer - 1)

    def read(self, box: Box, level: int) -> NDArray[np.uint8]:
        """Return a box at the level's own scale, as RGB over white."""
        scale = self.downsamples[level]
        x, y = round((self.bounds.x + box.x) / scale), round((self.bounds.y + box.y) / scale)
        size = max(1, round(box.width / scale)), max(1, round(box.height / scale))
        pixels = self._pyramid.read(Box(x, y, *size), level)
        if self._to_srgb is None:
            return pixels
        return np.asarray(self._to_srgb.apply(Image.fromarray(pixels)))

    def read_tile(self, box: Box, side: int) -> NDArray[np.uint8]:
        """Return a box as a model sees it, `side` pixels a side."""
        pixels = self.read(box, self.level_for(min(box.width, box.height) / side))
        if pixels.shape[:2] == (side, side):
            return pixels
        # About as sharp as a pyramid's own levels. Bilinear is softer, so scores would depend on
        # which levels a slide happens to have.
        return np.asarray(Image.fromarray(pixels).resize((side, side), Image.Resampling.HAMMING))

    def read_scaled(self, box: Box, size: Size) -> Image.Image:
        """Return a box of any extent as a picture of `size`, reading it in bounded blocks."""
        across, down = box.width / size[0], box.height / size[1]
        level = self.level_for(min(across, down))
        step = max(1, math.floor(BLOCK_SIDE * self.downsamples[level] / max(across, down)))
        picture = Image.new("RGB", size)
        for top, left in product(range(0, size[1], step), range(0, size[0], step)):
            part = min(step, size[0] - left), min(step, size[1] - top)
            corner = box.x + round(left * across), box.y + round(top * down)
            pixels = self.read(Box(*corner, round(part[0] * across), round(part[1] * down)), level)
            picture.paste(Image.fromarray(pixels).resize(part, Image.Resampling.BOX), (left, top))
        return picture

    def describe(self) -> dict[str, Any]:
        """Return what a stored record says of the slide and of how it was read."""
        import openslide

        return {
            "path": str(self.path.absolute()),
            "slide_mpp": list(self.mpp),
            "bounds": self.bounds._asdict(),
            "icc": self.icc,
            "resampling": RESAMPLING,
            "has_icc_profile": self._pyramid.icc_profile is not None,
            "openslide": openslide.__library_version__,
            "readers": library_versions(_READERS),
        }


def require_readers() -> None:
    """Stop with the install command unless the libraries that read slides are installed."""
    for module in ("openslide", "tifffile", "imagecodecs", "pydicom", "shapely"):
        require(module, extra="slides", purpose="Reading whole slides")


def open_slide(
    path: str | os.PathLike[str],
    mpp: float | None = None,
    icc: IccPolicy = "ignore",
    *,
    default_mpp: float | None = None,
) -> Slide:
    """Open a slide. Use it in a `with` block, which closes it.

    Args:
        path: The slide's file, or any file of a DICOM series.
        mpp: µm per pixel, in place of what the file records.
        icc: "srgb" converts the pixels by the slide's ICC profile, if it has one.
        default_mpp: µm per pixel, if the file records none that is credible.

    Raises:
        InputError: Naming the slide and the cause. So do its methods.
    """
    require_readers()
    from pcir.slides.readers import tiff, vendors

    # What it logs of a damaged file is raised here in plain words, and may name a patient.
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)
    path = Path(path)
    if unread := UNREAD_FORMATS.get(path.suffix.casefold()):
        raise InputError(
            f"{path} is in the {unread[0]} format, which pcir cannot read. "
            f"Convert it to OME-TIFF with {unread[1]}."
        )
    _check_readable(path)
    vendor = vendors.detect_vendor(path)
    stem = path.stem
    pyramid: Pyramid
    if (series := dicom.series_of(path)) and series[0].is_level:
        # A series' files have names such as "1.dcm", and its folder has the slide's.
        path, stem = series[0].path, path.absolute().parent.name
        pyramid = vendors.VendorPyramid(path, series)
    elif (vendor in (None, "generic-tiff") and tiff.holds_colour(path)) or (
        vendor == "aperio" and tiff.is_plain_aperio(path)
    ):
        pyramid = tiff.TiffPyramid(path)
    elif vendor:
        pyramid = vendors.VendorPyramid(path, [])
    else:
        pyramid = PlainImage(path)
    return Slide(path, pyramid, stem, mpp, default_mpp, icc)


def _check_readable(path: Path) -> None:
    """The readers say "unsupported" of a file that is missing or forbidden, too."""
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a file, nor a folder that holds slides.")
        path.open("rb").close()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        return (status := path.stat()).st_size, status.st_mtime_ns
    except OSError:
        return None


def _to_srgb(path: Path, profile: bytes | None) -> ImageCms.ImageCmsTransform | None:
    if profile is None:
        return None
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        intent = ImageCms.Intent(ImageCms.getDefaultIntent(source))
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), "RGB", "RGB", intent)
    except (OSError, ImageCms.PyCMSError) as error:
        raise InputError(
            f"{path} has an ICC profile that cannot be applied ({error}) for --icc srgb."
        ) from error
