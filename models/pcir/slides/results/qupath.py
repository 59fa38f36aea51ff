"""Tiles and regions as the GeoJSON that QuPath imports."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pcir.slides.readers import Box
from pcir.slides.results.regions import Region

FORMAT_VERSION = 2
FLAGGED, NOT_FLAGGED, ARTEFACT = "Flagged", "Not flagged", "Artefact"
ARTEFACT_COLOUR = (70, 110, 150)
_COLOURS = {FLAGGED: (255, 140, 0), NOT_FLAGGED: (160, 160, 160), ARTEFACT: ARTEFACT_COLOUR}

Feature = dict[str, Any]


def write_features(path: Path, features: Iterable[Feature]) -> None:
    """Write a FeatureCollection, a feature at a time."""
    encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
    with path.open("w", encoding="utf-8") as file:
        file.write(f'{{"type":"FeatureCollection","format_version":{FORMAT_VERSION},"features":[')
        for number, feature in enumerate(features):
            file.write((",\n" if number else "\n") + encode(feature))
        file.write("\n]}\n")


def tile_feature(box: Box, name: str, score: float, p_value: float) -> Feature:
    """Return a QuPath tile of the class `name`."""
    left, top, right, bottom = box.x, box.y, box.x + box.width, box.y + box.height
    ring = [(left, top), (right, top), (right, bottom), (left, bottom), (left, top)]
    outline = {"type": "Polygon", "coordinates": [ring]}
    return _feature("tile", outline, name, {"score": score, "p_value": p_value})


def region_feature(region: Region) -> Feature:
    """Return a QuPath annotation around a region."""
    sizes = {name: value for name, value in vars(region).items() if name != "outline"}
    return _feature("annotation", region.outline, FLAGGED, sizes)


def _feature(
    kind: str, outline: Mapping[str, Any], name: str, measurements: Mapping[str, float]
) -> Feature:
    # QuPath takes only numbers. These two later show which classes were corrected.
    verdict = {"is_anomaly": int(name == FLAGGED)} | (
        {"is_artefact": 1} if name == ARTEFACT else {}
    )
    return {
        "type": "Feature",
        "geometry": outline,
        "properties": {
            "objectType": kind,
            "classification": {"name": name, "color": _COLOURS[name]},
            "measurements": {**measurements, **verdict},
        },
    }
