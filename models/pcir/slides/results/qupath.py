"""Tiles and regions as the GeoJSON that QuPath imports."""

import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from pcir.slides.annotations.outlines import ARTEFACT, FLAGGED, NOT_FLAGGED
from pcir.slides.score import TileScores, TileState

FORMAT_VERSION = 2
ARTEFACT_COLOUR = (70, 110, 150)

# QuPath's measurements are only numbers. These later show which classes were corrected.
_CLASSES = {
    FLAGGED: ((255, 140, 0), '"is_anomaly":1'),
    NOT_FLAGGED: ((160, 160, 160), '"is_anomaly":0'),
    ARTEFACT: (ARTEFACT_COLOUR, '"is_anomaly":0,"is_artefact":1'),
}


def write_features(path: Path, features: Iterable[str]) -> None:
    """Write a FeatureCollection, a feature at a time."""
    with path.open("w", encoding="utf-8") as file:
        file.write(f'{{"type":"FeatureCollection","format_version":{FORMAT_VERSION},"features":[')
        file.writelines((",\n" if at else "\n") + feature for at, feature in enumerate(features))
        file.write("\n]}\n")


def tile_feature(edges: Iterable[int], name: str, score: float, p_value: float) -> str:
    """Return a QuPath tile of the class `name`, given its left, top, right and bottom."""
    left, top, right, bottom = edges
    ring = f"[{left},{top}],[{right},{top}],[{right},{bottom}],[{left},{bottom}],[{left},{top}]"
    outline = f'{{"type":"Polygon","coordinates":[[{ring}]]}}'
    return _feature("tile", outline, name, f'"score":{score},"p_value":{p_value}')


def region_features(tiles: TileScores) -> list[tuple[float, float, str]]:
    """Merge flagged tiles that share an edge: each region's length, top score and annotation."""
    import shapely

    flagged, mm = tiles.numbers(TileState.FLAGGED), np.array(tiles.grid.slide.mpp) / 1000
    boxes = shapely.box(*tiles.grid.edges(flagged))
    centres, regions = shapely.STRtree(shapely.centroid(boxes)), []
    for outline in shapely.get_parts(shapely.simplify(shapely.union_all(boxes), 0)):
        scores = tiles.scores.flat[flagged[centres.query(outline, "contains")]].tolist()
        corners = shapely.get_coordinates(outline.convex_hull) * mm
        # Lesions are measured by the longest straight line across them.
        length = round(float(np.linalg.norm(corners[:, None] - corners, axis=2).max()), 4)
        sizes = {"length_mm": length, "area_mm2": round(outline.area * mm.prod(), 6)}
        measured = json.dumps({"tiles": len(scores), **sizes, "max_score": max(scores)}).strip("{}")
        feature = _feature("annotation", shapely.to_geojson(outline), FLAGGED, measured)
        regions.append((length, max(scores), feature))
    return sorted(regions, reverse=True)


def _feature(kind: str, outline: str, name: str, measurements: str) -> str:
    """The text is put together here, as `json` would take as long as the model does for a tile."""
    (red, green, blue), verdict = _CLASSES[name]
    return (
        f'{{"type":"Feature","geometry":{outline},"properties":{{"objectType":"{kind}",'
        f'"classification":{{"name":"{name}","color":[{red},{green},{blue}]}},'
        f'"measurements":{{{measurements},{verdict}}}}}}}'
    )
