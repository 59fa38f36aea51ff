"""Scanner vendors' formats, through OpenSlide."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import openslide

from pcir.errors import InputError
from pcir.imaging.decode import read_image
from pcir.slides.readers.pyramid import Box, Pixels, Pyramid

_CACHE_BYTES = 64 * 2**20
_MAX_ALIGNMENT = 32  # Pixels that a read may start early.
# How OpenSlide and its codecs say that they lack a feature, rather than that the file is broken.
_UNSUPPORTED = re.compile(r"support|not configured|not implemented|unrecognized", re.IGNORECASE)


def detect_vendor(path: Path) -> str | None:
    """Return OpenSlide's name for the format, or None if it knows none."""
    return openslide.OpenSlide.detect_format(path)


def quickhash(path: Path) -> str:
    """Return OpenSlide's hash of a slide, which is empty for some."""
    with suppress(openslide.OpenSlideError), openslide.OpenSlide(path) as handle:
        return handle.properties.get("openslide.quickhash-1", "")
    return ""


class VendorPyramid(Pyramid):
    """A `Pyramid` that OpenSlide reads."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._handle = handle = openslide.OpenSlide(path)
        except openslide.OpenSlideError as error:
            raise self._explain(error) from error
        handle.set_cache(_shared_cache())
        properties = handle.properties
        whole = Box(0, 0, *handle.dimensions)._asdict()
        self.bounds = Box(*(int(properties.get(f"openslide.bounds-{k}", whole[k])) for k in whole))
        self.mpp = _mpp(properties, "x"), _mpp(properties, "y")
        self.icc_profile = profile.tobytes() if (profile := handle.color_profile) else None
        self.downsamples = handle.level_downsamples

    def read(self, box: Box, level: int) -> Pixels:
        """Return a box of a level's own pixels as RGB, white where nothing was scanned."""
        (x, left), (y, top) = (_aligned(start, self.downsamples[level]) for start in box[:2])
        try:
            region = self._handle.read_region((x, y), level, (left + box.width, top + box.height))
        except openslide.OpenSlideError as error:
            raise self._explain(error) from error
        pixels = np.asarray(region)[top:, left:]
        if pixels[..., 3].min() == 255:
            return np.asarray(region.convert("RGB"))[top:, left:]
        return read_image(pixels, max_side=max(pixels.shape))

    def close(self) -> None:
        """Release the file."""
        self._handle.close()

    def _explain(self, error: Exception) -> InputError:
        if _UNSUPPORTED.search(str(error)):
            return InputError(
                f'{self._path} is an unsupported variant of its format: OpenSlide says "{error}". '
                "Convert it to OME-TIFF, for instance with QuPath."
            )
        return InputError(
            f'{self._path} cannot be decoded: OpenSlide says "{error}". If the scanner\'s own '
            "viewer opens it, this variant is unsupported: convert it to OME-TIFF. "
            "Otherwise copy or scan it again."
        )


@cache
def _shared_cache() -> openslide.OpenSlideCache:
    """One for all slides, since training keeps many open."""
    return openslide.OpenSlideCache(_CACHE_BYTES)


def _aligned(start: int, downsample: float) -> tuple[int, int]:
    """Return the full-resolution coordinate to ask for, and the level's pixels to cut off again.

    OpenSlide interpolates for a corner between a level's pixels, which blurs the tile. Starting
    a few pixels early finds a corner that is whole at both scales.
    """
    if downsample.is_integer():
        return start * int(downsample), 0
    corners = (start - np.arange(min(start + 1, _MAX_ALIGNMENT))) * downsample
    early = int((np.abs(corners - corners.round()) / downsample).round(2).argmin())
    return round(corners[early]), early


def _mpp(properties: Mapping[str, str], axis: str) -> float:
    try:
        return float(properties[f"openslide.mpp-{axis}"])
    except (KeyError, ValueError):
        return 0
