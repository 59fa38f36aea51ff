"""Tiles and regions as the GeoJSON that QuPath imports."""

import json
from collections.abc import Iterable
from pathlib import Path

from pcir.slides.annotations.outlines import ARTEFACT, FLAGGED, NOT_FLAGGED
from pcir.slides.results.regions import Region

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


def region_feature(region: Region) -> str:
    """Return a QuPath annotation around a region."""
    outline, sizes = map(json.dumps, region)
    return _feature("annotation", outline, FLAGGED, sizes.strip("{}"))


def _feature(kind: str, outline: str, name: str, measurements: str) -> str:
    """The text is put together here, as `json` would take as long as the model does for a tile."""
    (red, green, blue), verdict = _CLASSES[name]
    return (
        f'{{"type":"Feature","geometry":{outline},"properties":{{"objectType":"{kind}",'
        f'"classification":{{"name":"{name}","color":[{red},{green},{blue}]}},'
        f'"measurements":{{{measurements},{verdict}}}}}}}'
    )
