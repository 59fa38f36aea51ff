"""Scanner vendors' formats, through OpenSlide."""

from pathlib import Path

import numpy as np
import openslide

from pcir.imaging.decode import read_image
from pcir.slides.readers.pyramid import Box, Pixels, Pyramid

_CACHE = openslide.OpenSlideCache(64 * 2**20)  # One for all slides, since training opens many.
_MAX_ALIGNMENT = 32  # Pixels that a read may start early.


class VendorPyramid(Pyramid):
    """A `Pyramid` that OpenSlide reads."""

    def __init__(self, path: Path) -> None:
        self._handle = handle = openslide.OpenSlide(path)
        handle.set_cache(_CACHE)
        recorded, whole = handle.properties, Box(0, 0, *handle.dimensions)._asdict()
        self.bounds = Box(*(int(recorded.get(f"openslide.bounds-{k}", whole[k])) for k in whole))
        across, down = (float(recorded.get(f"openslide.mpp-{axis}") or 0) for axis in "xy")
        self.mpp, self.downsamples = (across, down), handle.level_downsamples
        self.icc_profile = profile.tobytes() if (profile := handle.color_profile) else None

    def read(self, box: Box, level: int) -> Pixels:
        """Return a box of a level's own pixels as RGB, white where nothing was scanned."""
        (x, left), (y, top) = (_aligned(start, self.downsamples[level]) for start in box[:2])
        region = self._handle.read_region((x, y), level, (left + box.width, top + box.height))
        pixels = np.asarray(region)[top:, left:]
        if pixels[..., 3].min() == 255:
            return np.asarray(region.convert("RGB"))[top:, left:]
        return read_image(pixels, max_side=max(pixels.shape))

    def close(self) -> None:
        """Release the file."""
        self._handle.close()


def _aligned(start: int, downsample: float) -> tuple[int, int]:
    """Return the full-resolution coordinate to ask for, and the level's pixels to cut off again.

    OpenSlide interpolates for a corner between a level's pixels, which blurs the tile. Starting
    a few pixels early finds a corner that is whole at both scales.
    """
    corners = (start - np.arange(np.clip(start + 1, 1, _MAX_ALIGNMENT))) * downsample
    early = int((np.abs(corners - corners.round()) / downsample).round(2).argmin())
    return round(corners[early]), early
