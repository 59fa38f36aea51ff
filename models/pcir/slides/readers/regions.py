"""Several scanned regions of one file as one slide, laid one below the other."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pcir.slides.readers.pyramid import WHITE, Box, Pixels, Pyramid, paste

# Regions start at a multiple of this, and so at a whole pixel of every level. They are at least as
# far apart, so that no cluster of tiles spans two.
_SPACING = 2048


class Regions(Pyramid):
    """The scans of one file, in the pixels of the finest."""

    def __init__(self, scans: Sequence[Pyramid]) -> None:
        finest = min(scans, key=lambda scan: round(scan.mpp[0], 3))
        self.mpp, self.downsamples = finest.mpp, finest.downsamples
        self.icc_profile = finest.icc_profile
        self._scans = scans
        self._zooms = [round((scan.mpp[0] or 1) / (finest.mpp[0] or 1), 3) for scan in scans]
        self._boxes: list[Box] = []
        top = 0
        for scan, zoom in zip(scans, self._zooms, strict=True):
            self._boxes.append(Box(0, top, *(round(side * zoom) for side in scan.bounds[2:])))
            top += (self._boxes[-1].height // _SPACING + 2) * _SPACING
        last = self._boxes[-1]
        self.bounds = Box(0, 0, max(box.width for box in self._boxes), last.y + last.height)

    @property
    def regions(self) -> list[Box]:
        """Where each scanned region lies."""
        return self._boxes

    def read(self, box: Box, level: int) -> Pixels:
        """Return a box of a level's own pixels as RGB, white between the regions."""
        scale = self.downsamples[level]
        pixels = np.full((box.height, box.width, 3), WHITE, np.uint8)
        for scan, zoom, place in zip(self._scans, self._zooms, self._boxes, strict=True):
            start = round(place.y / scale)
            top, end = max(box.y, start), start + round(place.height / scale)
            if (height := min(box.y + box.height, end) - top) > 0:
                own = scan.level_for(scale / zoom)
                ratio = scale / zoom / scan.downsamples[own]
                size = (max(1, round(side * ratio)) for side in (box.width, height))
                part = scan.read(
                    Box(round(box.x * ratio), round((top - start) * ratio), *size), own
                )
                resized = Image.fromarray(part).resize(
                    (box.width, height), Image.Resampling.LANCZOS
                )
                paste(pixels, box, np.asarray(resized), box.x, top)
        return pixels

    def close(self) -> None:
        """Release the file."""
        for scan in self._scans:
            scan.close()

    def gaps(self, edges: NDArray[np.intp]) -> NDArray[np.bool_]:
        """Say which boxes have lost pixels, and which lie wholly where nothing was stored."""
        found = super().gaps(edges)
        for scan, zoom, place in zip(self._scans, self._zooms, self._boxes, strict=True):
            inside = (edges[1] >= place.y) & (edges[1] < place.y + place.height)
            own = (edges[:, inside] - np.array([[0], [place.y]] * 2)) / zoom
            found[:, inside] = scan.gaps(own.astype(np.intp))
        return found
