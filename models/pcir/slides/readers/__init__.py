"""A whole-slide image (WSI) in any supported format, as RGB pixels at any scale."""

import hashlib
import io
import logging
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import pairwise, product
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

from pcir.errors import ImageError, InputError, require
from pcir.provenance import library_versions
from pcir.slides.readers import dicom
from pcir.slides.readers.plain import PlainImage
from pcir.slides.readers.pyramid import BAND, WHITE, Box, Pixels, Pyramid, Size, paste, resample
from pcir.slides.readers.suffixes import CONVERTERS
from pcir.slides.resolution import Mpp, is_credible, slide_mpp

__all__ = ["BLOCK_SIDE", "RESAMPLING", "Box", "IccPolicy", "Slide", "open_slide", "require_readers"]

IccPolicy = Literal["ignore", "srgb"]
BLOCK_SIDE = 1024  # Of one read, which bounds memory even where a slide has no small level.
RESAMPLING = 2  # Raised whenever the same tile of the same file would get other pixels.
_READERS = ("openslide-bin", "openslide-python", "tifffile", "imagecodecs")
# How OpenSlide and its codecs say that they lack a feature, rather than that the file is broken.
_UNSUPPORTED = re.compile(r"support|not configured|not implemented|unrecognized", re.IGNORECASE)
# Scanned regions start at a multiple of this, and so at a whole pixel of every level. They are at
# least as far apart, so that no cluster of tiles spans two.
_SPACING = 2048


class Slide:
    """An open slide, safe to read from several threads. Use it in a `with` block, which closes it.

    Whatever is wrong with the file is an `InputError` that names it and the cause.

    Args:
        path: The slide's file, or any file of a DICOM series.
        mpp: µm per pixel, in place of what the file records.
        icc: "srgb" converts the pixels by the slide's ICC profile, if it has one.
        default_mpp: µm per pixel, if the file records none that is credible.

    Attributes:
        bounds: The scanned part. Every other box is in full-resolution pixels from its corner,
            as in QuPath.
        regions: Where the scanned regions lie, one below the other, in the pixels of the finest.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        mpp: float | None = None,
        icc: IccPolicy = "ignore",
        *,
        default_mpp: float | None = None,
    ) -> None:
        require_readers()
        self.path, self.icc, self._mpps = Path(path), icc, (mpp, default_mpp)
        with _explaining(self.path):
            self._scans = self._open()
        self._finest = finest = min(self._scans, key=lambda scan: round(scan.mpp[0], 3))
        is_known = all(is_credible(scan.mpp) for scan in self._scans)
        self._zooms = [round(s.mpp[0] / finest.mpp[0], 3) if is_known else 1 for s in self._scans]
        self.downsamples, self.level_for = finest.downsamples, finest.level_for
        self.regions, top = list[Box](), 0
        for scan, zoom in zip(self._scans, self._zooms, strict=True):
            self.regions.append(last := Box(0, top, *(round(n * zoom) for n in scan.bounds[2:])))
            top += (last.height // _SPACING + 2) * _SPACING
        width = max(region.width for region in self.regions)
        self.bounds = finest.bounds._replace(width=width, height=last.y + last.height)
        self._to_srgb = _to_srgb(self.path, finest.icc_profile) if icc == "srgb" else None

    def _open(self) -> list[Pyramid]:
        """Open each scanned region, by the reader that suits the file."""
        import openslide

        from pcir.slides.readers import tiff, vendors

        if converter := CONVERTERS.get((path := self.path).suffix.casefold()):
            raise InputError(
                f"{path} is in a format that pcir cannot read. Convert it to OME-TIFF with "
                f"{converter}."
            )
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a file, nor a folder that holds slides.")
        path.open("rb").close()  # Readers say "unsupported" of a missing or forbidden file, too.
        levels = [one.path for one in dicom.series_of(path) if one.is_level]
        self._stamps = {file: _stamp(file) for file in levels or [path]}
        # A series' files have names such as "1.dcm", and its folder has the slide's.
        self.stem = path.absolute().parent.name if levels else path.stem
        if levels:
            from pcir.slides.readers import dicom_frames

            self.path = levels[0]
            return [*dicom_frames.open_scans(levels)]
        if dicom.series_of(path):
            raise InputError(f"{path} is a label or an overview, and its scan is not beside it.")
        # What it logs of a damaged file is raised here in plain words, and may name a patient.
        logging.getLogger("tifffile").setLevel(logging.CRITICAL)
        if tiff.is_ours(path, vendor := openslide.OpenSlide.detect_format(path)):
            return [*tiff.open_scans(path)]
        return [vendors.VendorPyramid(path) if vendor else PlainImage(path)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the file."""
        for scan in self._scans:
            scan.close()

    @cached_property
    def mpp(self) -> Mpp:
        """µm per pixel, across and down. An `InputError` if that is not known."""
        return slide_mpp(str(self.path), self._finest.mpp, *self._mpps)

    def check_unchanged(self) -> None:
        """Raise an `InputError` if the file has been written to since it was opened."""
        if any(_stamp(file) != stamp for file, stamp in self._stamps.items()):
            raise InputError(f"{self.path} changed while it was read. Run again once it is whole.")

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the contents, which stays the same when the file is moved."""
        import openslide

        quickhash = ""
        # OpenSlide's hash covers formats of many files, but some slides have none.
        with suppress(openslide.OpenSlideError), openslide.OpenSlide(self.path) as handle:
            quickhash = handle.properties.get("openslide.quickhash-1", "")
        with _explaining(self.path), self.path.open("rb") as file:
            digest = hashlib.sha256(f"{quickhash} {(size := file.seek(0, 2))}".encode())
            for part in range(64):  # Samples, since reading gigabytes would outlast the scoring.
                file.seek(size * part // 64)
                digest.update(file.read(16384))
        return digest.hexdigest()[:12]

    def gaps(self, edges: NDArray[np.intp]) -> NDArray[np.bool_]:
        """Say, as 2×N, which boxes have lost pixels, and which lie where nothing was stored."""
        found = np.zeros((2, edges.shape[1]), bool)
        for scan, zoom, place in zip(self._scans, self._zooms, self.regions, strict=True):
            inside = (edges[1] >= place.y) & (edges[1] < place.y + place.height)
            own = (edges[:, inside].T - place[:2] * 2) // zoom + scan.bounds[:2] * 2
            with _explaining(self.path):
                found[:, inside] = scan.gaps(own.T)
        return found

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
            "has_icc_profile": self._finest.icc_profile is not None,
            "openslide": openslide.__library_version__,
            "readers": library_versions(_READERS),
        }

    def _read(self, box: Box, level: int) -> Pixels:
        read = self._finest.read if len(self._scans) == 1 else self._read_regions
        with _explaining(self.path):
            pixels = read(box, level)
        if self._to_srgb is None:
            return pixels
        return np.asarray(self._to_srgb.apply(Image.fromarray(pixels)))

    def _read_regions(self, box: Box, level: int) -> Pixels:
        scale, pixels = self.downsamples[level], np.full((box.height, box.width, 3), WHITE, "u1")
        for scan, zoom, place in zip(self._scans, self._zooms, self.regions, strict=True):
            start = round(place.y / scale)
            top, end = max(box.y, start), start + round(place.height / scale)
            if (height := min(box.y + box.height, end) - top) > 0:
                ratio = scale / zoom / scan.downsamples[own := scan.level_for(scale / zoom)]
                corner = round(box.x * ratio), round((top - start) * ratio)
                size = (max(1, round(side * ratio)) for side in (box.width, height))
                part = Image.fromarray(scan.read(Box(*corner, *size), own))
                part = part.resize((box.width, height), Image.Resampling.LANCZOS)
                paste(pixels, box, np.asarray(part), box.x, top)
        return pixels


open_slide = Slide  # The public name.


def require_readers() -> None:
    """Stop with the install command unless the libraries that read slides are installed."""
    for module in ("openslide", "tifffile", "imagecodecs", "pydicom", "shapely"):
        require(module, extra="slides", purpose="Reading whole slides")


@contextmanager
def _explaining(path: Path) -> Iterator[None]:
    """Say in a user's words what a reader's error means."""
    from openslide import OpenSlideError

    try:
        yield
    except ImageError as error:
        raise InputError(f"{path} cannot be read: {error}.") from error
    except InputError:
        raise
    except NotImplementedError as error:
        raise InputError(f"{path} is unsupported: {error}.") from error
    except OpenSlideError as error:
        if _UNSUPPORTED.search(said := f'OpenSlide says "{error}".'):
            cause = f"is an unsupported variant of its format: {said} Convert it to OME-TIFF"
        else:
            cause = f"cannot be decoded: {said} Copy or scan it again, or convert it to OME-TIFF"
        raise InputError(f"{path} {cause}, for instance with QuPath.") from error
    except Exception as error:  # Readers and codecs meet damage with many types of error.
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"{path} cannot be read: {error.strerror}.") from error
        raise InputError(f"{path} is damaged ({error}). Copy or scan it again.") from error


def _stamp(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        return (status := path.stat()).st_size, status.st_mtime_ns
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
