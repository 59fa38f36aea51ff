"""A slide's pixels, through OpenSlide."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import openslide
from PIL import Image

from pcir.errors import InputError
from pcir.imaging.decode import IMAGE_SUFFIXES, read_image
from pcir.slides.resolution import slide_mpp

# Levels are rarely exact: one that is 4.002 times smaller must serve where 4 is wanted.
_LEVEL_TOLERANCE = 1.02


class Box(NamedTuple):
    """In full-resolution pixels."""

    x: int
    y: int
    width: int
    height: int


class Slide:
    """An open slide, safe to read from several threads. `open_slide` makes one.

    Attributes:
        bounds: The scanned part. Every other box is measured from its corner, as in QuPath.
        mpp: µm a pixel, across and down.
        fingerprint: Of the contents, so that it stays the same when the file is moved.
        name: Unlike any other slide's, and safe as a file's name and in a spreadsheet.
    """

    def __init__(self, path: Path, handle: openslide.OpenSlide, mpp: float | None) -> None:
        properties = handle.properties
        recorded = properties.get("openslide.mpp-x"), properties.get("openslide.mpp-y")
        whole = Box(0, 0, *handle.dimensions)._asdict()
        self.path = path
        self.mpp = slide_mpp(str(path), recorded, mpp)
        self.bounds = Box(*(int(properties.get(f"openslide.bounds-{k}", whole[k])) for k in whole))
        self.downsamples = handle.level_downsamples
        self.fingerprint = _fingerprint(path, properties.get("openslide.quickhash-1", ""))
        stem = re.sub(r"[^\w.-]+", "_", path.stem).lstrip(".-")[:56]
        self.name = f"{stem or 'slide'}-{self.fingerprint}"
        self._handle = handle

    def level_for(self, downsample: float) -> int:
        """The smallest level that still has the detail."""
        return self._handle.get_best_level_for_downsample(downsample * _LEVEL_TOLERANCE)

    def read(self, box: Box, level: int) -> Image.Image:
        """The box at the level's own scale, as RGB over white."""
        scale = self.downsamples[level]
        # OpenSlide interpolates for a corner between the level's pixels, which blurs the tile.
        x = round(round((self.bounds.x + box.x) / scale) * scale)
        y = round(round((self.bounds.y + box.y) / scale) * scale)
        size = max(1, round(box.width / scale)), max(1, round(box.height / scale))
        return Image.fromarray(read_image(self._handle.read_region((x, y), level, size)))

    def describe(self) -> dict[str, Any]:
        return {
            "slide": self.name,
            "path": str(self.path.absolute()),
            "slide_mpp": list(self.mpp),
            "bounds": self.bounds._asdict(),
            "openslide": openslide.__library_version__,
        }


@contextmanager
def open_slide(path: Path, mpp: float | None = None) -> Iterator[Slide]:
    """Open a slide, with `mpp` in place of the resolution that it records.

    Raises:
        InputError: Naming the slide, also for damage that is only met inside the block.
    """
    _check_readable(path)
    try:
        with openslide.OpenSlide(path) as handle:
            yield Slide(path, handle, mpp)
    except openslide.OpenSlideUnsupportedFormatError:
        is_image = path.suffix.casefold() in IMAGE_SUFFIXES
        hint = " A TIFF must be tiled; for patches, use `pcir score`." if is_image else ""
        raise InputError(
            f"{path} is not a slide that OpenSlide reads, or it is cut short.{hint}"
        ) from None
    except openslide.OpenSlideError as error:
        raise InputError(f"{path} is damaged ({error}). Copy or scan it again.") from error


def _check_readable(path: Path) -> None:
    """OpenSlide says "unsupported" of a file that is missing or forbidden, too."""
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a file. For a folder's slides, give {path}/*.svs.")
        path.open("rb").close()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error


def _fingerprint(path: Path, quickhash: str) -> str:
    """OpenSlide's hash covers formats of many files, but some slides have none."""
    size = path.stat().st_size
    digest = hashlib.sha256(f"{quickhash} {size}".encode())
    with path.open("rb") as file:
        for part in range(64):  # Samples, since reading gigabytes would outlast the scoring.
            file.seek(size * part // 64)
            digest.update(file.read(16384))
    return digest.hexdigest()[:12]
