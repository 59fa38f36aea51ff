"""A whole-slide image (WSI) in any supported format, as RGB pixels at any scale."""

import hashlib
import io
import logging
import math
import os
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise, product
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

from pcir.errors import InputError, require
from pcir.provenance import library_versions
from pcir.slides.readers import dicom
from pcir.slides.readers.plain import PlainImage
from pcir.slides.readers.pyramid import BAND, Box, Pixels, Pyramid, Size, Unsupported, resample
from pcir.slides.readers.regions import Regions
from pcir.slides.readers.suffixes import UNREAD_FORMATS
from pcir.slides.resolution import Mpp, slide_mpp

__all__ = ["BLOCK_SIDE", "RESAMPLING", "Box", "IccPolicy", "Slide", "open_slide", "require_readers"]

IccPolicy = Literal["ignore", "srgb"]
BLOCK_SIDE = 1024  # Of one read, which bounds memory even where a slide has no small level.

RESAMPLING = 2  # Raised whenever the same tile of the same file would get other pixels.
_READERS = ("openslide-bin", "openslide-python", "tifffile", "imagecodecs")


class Slide:
    """An open slide, safe to read from several threads. `open_slide` makes one.

    Attributes:
        path: Its file. For a DICOM series, that of the largest level.
        stem: Its name: the file's, or for a DICOM series the folder's.
        bounds: The scanned part. Every other box is in full-resolution pixels from its corner,
            as in QuPath.
        regions: Where each scanned region lies. Most files have one.
        downsamples: How many times smaller each level is. Beside those that are stored, JPEG
            tiles give levels by being decoded at a half, a quarter or an eighth of their size.
    """

    def __init__(
        self,
        files: Sequence[Path],
        stem: str,
        mpp: float | None,
        default_mpp: float | None,
        icc: IccPolicy,
    ) -> None:
        self.path, self.stem, self.icc = files[0], stem, icc
        self._stamps = {file: _stamp(file) for file in files}
        self._given_mpp, self._default_mpp = mpp, default_mpp
        scans = _open_scans(files)
        self._pyramid = pyramid = Regions(scans) if len(scans) > 1 else scans[0]
        self.bounds, self.downsamples = pyramid.bounds, pyramid.downsamples
        self.regions, self.level_for = pyramid.regions, pyramid.level_for
        self._to_srgb = _to_srgb(self.path, pyramid.icc_profile) if icc == "srgb" else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the file."""
        self._pyramid.close()

    @cached_property
    def mpp(self) -> Mpp:
        """µm per pixel, across and down. An `InputError` if that is not known."""
        if self._given_mpp:
            return self._given_mpp, self._given_mpp
        return slide_mpp(str(self.path), self._pyramid.mpp, self._default_mpp)

    def check_unchanged(self) -> None:
        """Raise an `InputError` if the file has been written to since it was opened."""
        if any(_stamp(file) != stamp for file, stamp in self._stamps.items()):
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

    def gaps(self, edges: NDArray[np.intp]) -> NDArray[np.bool_]:
        """Say which boxes have lost pixels, and which lie wholly where nothing was stored."""
        return self._pyramid.gaps(edges + np.array(self.bounds[:2] * 2)[:, None])

    def read(self, box: Box, level: int) -> Pixels:
        """Return a box at the level's own scale, as RGB over white."""
        scale = self.downsamples[level]
        x, y = round((self.bounds.x + box.x) / scale), round((self.bounds.y + box.y) / scale)
        size = max(1, round(box.width / scale)), max(1, round(box.height / scale))
        return self._read(Box(x, y, *size), level)

    def read_tile(self, box: Box, side: int) -> Pixels:
        """Return a box as a model sees it, `side` pixels a side."""
        return np.asarray(self.read_tiles(np.array([box[:2]]), (box.width, box.height), side)[0])

    def read_tiles(self, corners: NDArray[np.intp], size: Size, side: int) -> Pixels:
        """Return boxes of one size as a model sees them, N×side×side×3. `corners` is N×2.

        Small boxes that follow one another down a column are read as one. A tile has the same
        pixels whichever others are read with it.
        """
        scale = self.downsamples[level := self.level_for(min(size) / side)]
        extent = np.divide(size, scale)
        # A level may end a fraction of a pixel short of the slide, where it would be white.
        last = np.add(self.bounds[:2], self.bounds[2:]) // scale - extent
        starts = np.minimum((corners + self.bounds[:2]) / scale, last).clip(min=0)
        across, down = np.diff(starts, axis=0, prepend=-1).T
        begins = (across != 0) | (down <= 0) | (down > extent[1] + 1) | (extent[1] > BAND / 8)
        tiles = np.empty((len(corners), side, side, 3), np.uint8)
        for first, end in pairwise([*np.flatnonzero(begins), len(tiles)]):
            corner = starts[first].astype(int)
            reach = np.ceil(starts[end - 1] + extent).astype(int) - corner
            pixels = self._read(Box(*corner.tolist(), *reach.tolist()), level)
            resample(pixels, starts[first:end] - corner, extent, tiles[first:end])
        return tiles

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
            "scanned_regions": [box._asdict() for box in self.regions],
            "icc": self.icc,
            "resampling": RESAMPLING,
            "has_icc_profile": self._pyramid.icc_profile is not None,
            "openslide": openslide.__library_version__,
            "readers": library_versions(_READERS),
        }

    def _read(self, box: Box, level: int) -> Pixels:
        pixels = self._pyramid.read(box, level)
        if self._to_srgb is None:
            return pixels
        return np.asarray(self._to_srgb.apply(Image.fromarray(pixels)))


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
    path = Path(path)
    if unread := UNREAD_FORMATS.get(path.suffix.casefold()):
        raise InputError(
            f"{path} is in the {unread[0]} format, which pcir cannot read. "
            f"Convert it to OME-TIFF with {unread[1]}."
        )
    _check_readable(path)
    if not (series := dicom.series_of(path)):
        return Slide([path], path.stem, mpp, default_mpp, icc)
    if not (levels := [instance.path for instance in series if instance.is_level]):
        raise InputError(f"{path} is a label or an overview, and its scan is not in its folder.")
    # A series' files have names such as "1.dcm", and its folder has the slide's.
    return Slide(levels, path.absolute().parent.name, mpp, default_mpp, icc)


def _open_scans(files: Sequence[Path]) -> Sequence[Pyramid]:
    """Each scanned region, by the reader that suits the file."""
    from pcir.slides.readers import tiff, vendors

    # What it logs of a damaged file is raised here in plain words, and may name a patient.
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)
    vendor = vendors.detect_vendor(path := files[0])
    try:
        if dicom.read_instance(path):
            from pcir.slides.readers import dicom_frames

            return dicom_frames.open_scans(files)
        if tiff.is_ours(path, vendor):
            return tiff.open_scans(path)
    except Unsupported as error:
        raise InputError(f"{path} is unsupported: {error}.") from None
    except InputError:
        raise
    except Exception as error:  # tifffile and pydicom meet damage with many types of error.
        raise InputError(f"{path} is damaged ({error}). Copy or scan it again.") from error
    return [vendors.VendorPyramid(path) if vendor else PlainImage(path)]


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
