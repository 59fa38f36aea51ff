"""Flagged tiles that share an edge, merged into regions with sizes in mm."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pcir.slides.tiling.grid import Grid, Numbers

# A GeoJSON polygon, which may have holes, and its measurements.
Region = tuple[dict[str, Any], dict[str, float]]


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
        # Lesions are measured by the longest straight line across them.
        length = round(np.linalg.norm(corners[:, None] - corners, axis=2).max(), 4)
        sizes = {"length_mm": length, "area_mm2": round(outline.area * mm.prod(), 6)}
        return outline.__geo_interface__, {"tiles": tiles, **sizes, "max_score": score}

    regions = map(measure, outlines, np.bincount(owners).tolist(), highest.tolist())
    return sorted(regions, key=lambda region: (-region[1]["length_mm"], -region[1]["max_score"]))
