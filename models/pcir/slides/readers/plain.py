"""A region exported as an ordinary image, such as a PNG or a JPEG. It is decoded whole."""

import warnings
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image, UnidentifiedImageError

from pcir.errors import InputError
from pcir.imaging.decode import read_image
from pcir.slides.readers.pyramid import WHITE, Box, Pixels, Pyramid, paste

_MAX_PIXELS = 13_000**2  # Just under Pillow's own limit.


class PlainImage(Pyramid):
    """A `Pyramid` of one level."""

    downsamples = (1,)

    def __init__(self, path: Path) -> None:
        warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
        try:
            with Image.open(path) as image:
                self._key, info = (path, path.stat().st_mtime_ns, max(image.size)), image.info
            if image.width * image.height > _MAX_PIXELS:
                raise Image.DecompressionBombError
        except Image.DecompressionBombError:
            raise InputError(
                f"{path} has over {_MAX_PIXELS:,} pixels, and its format can only be decoded "
                "whole. Export it as a tiled TIFF or an OME-TIFF."
            ) from None
        except UnidentifiedImageError:
            raise InputError(
                f"{path} is not a slide in a supported format, or its header is cut short. pcir "
                "reads OpenSlide's formats, DICOM, OME-TIFF, TIFF, PNG and JPEG."
            ) from None
        height, width, _ = _decoded(*self._key).shape  # Upright, which may swap the two.
        across, down = (25_400 / dpi if dpi else 0 for dpi in info.get("dpi", (0, 0)))
        self.bounds, self.mpp = Box(0, 0, width, height), (across, down)
        self.icc_profile = info.get("icc_profile")

    def read(self, box: Box, level: int) -> Pixels:
        """Return a box of pixels as RGB, white beyond the image."""
        region = np.full((box.height, box.width, 3), WHITE, np.uint8)
        paste(region, box, _decoded(*self._key), 0, 0)
        return region

    def close(self) -> None:
        """Release the pixels."""
        _decoded.cache_clear()


@lru_cache(maxsize=2)  # Shared, so that memory is bounded however many images are open.
def _decoded(path: Path, _modified: int, side: int) -> Pixels:
    return read_image(path, max_side=side)
