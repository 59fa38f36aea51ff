"""Flagged tiles that share an edge, merged into regions with sizes in mm."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pcir.slides.tiling.grid import Grid, Numbers


@dataclass(frozen=True)
class Region:
    """One connected area of flagged tiles.

    Attributes:
        outline: A GeoJSON polygon in full-resolution pixels, which may have holes.
        length_mm: The longest straight line across it, as lesions are measured.
    """

    outline: dict[str, Any]
    tiles: int
    length_mm: float
    area_mm2: float
    max_score: float


def merge_tiles(grid: Grid, numbers: Numbers, scores: NDArray[np.float32]) -> list[Region]:
    """Return the regions that these tiles make, the longest first."""
    import shapely

    if not len(numbers):
        return []
    boxes = shapely.box(*grid.edges(numbers))
    outlines = shapely.get_parts(shapely.simplify(shapely.union_all(boxes), 0))
    owners, members = shapely.STRtree(shapely.centroid(boxes)).query(outlines, "contains")
    highest = np.full(len(outlines), -np.inf)
    np.maximum.at(highest, owners, scores[members])
    mm = np.array(grid.slide.mpp) / 1000

    def measure(outline: Any, tiles: int, score: float) -> Region:
        corners = shapely.get_coordinates(outline.convex_hull) * mm
        length = np.linalg.norm(corners[:, None] - corners, axis=2).max()
        area = outline.area * mm.prod()
        return Region(outline.__geo_interface__, tiles, round(length, 4), round(area, 6), score)

    regions = map(measure, outlines, np.bincount(owners).tolist(), highest.tolist())
    return sorted(regions, key=lambda region: (-region.length_mm, -region.max_score))
