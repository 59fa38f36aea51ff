"""Scored tiles as the GeoJSON that QuPath imports, written as they come."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pcir.results import Result
from pcir.slides.readers import Box

FORMAT_VERSION = 1
_FLAGGED = {"name": "Flagged", "color": [255, 240, 0]}
_NOT_FLAGGED = {"name": "Not flagged", "color": [0, 130, 140]}


@contextmanager
def feature_collection(path: Path) -> Iterator[Callable[[Box, Result], None]]:
    """A function that adds a tile. The file is complete when the block ends."""
    with path.open("w", encoding="utf-8") as file:
        file.write(f'{{"type":"FeatureCollection","format_version":{FORMAT_VERSION},"features":[')
        separator = "\n"

        def add(box: Box, result: Result) -> None:
            nonlocal separator
            file.write(separator + json.dumps(_feature(box, result), separators=(",", ":")))
            separator = ",\n"

        yield add
        file.write("\n]}\n")


def _feature(box: Box, result: Result) -> dict[str, object]:
    left, top, right, bottom = box.x, box.y, box.x + box.width, box.y + box.height
    ring = [(left, top), (right, top), (right, bottom), (left, bottom), (left, top)]
    return {
        "type": "Feature",
        "geometry": {"type": "Polygon", "coordinates": [ring]},
        "properties": {
            "objectType": "tile",
            "classification": _FLAGGED if result.is_anomaly else _NOT_FLAGGED,
            "measurements": {  # QuPath takes only numbers here.
                "score": result.score,
                "p_value": result.p_value,
                "is_anomaly": 1 if result.is_anomaly else 0,
            },
        },
    }
