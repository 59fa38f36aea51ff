"""QuPath's GeoJSON, as each of its releases has written it."""

import codecs
from typing import IO, Any

from pcir.slides.annotations.outlines import ARTEFACT, VERDICTS, Outline, area_of

_NO_OUTLINES = frozenset(
    {"cell", "detection", "root", "PathCellObject", "PathDetectionObject", "PathRootObject"}
)
_READ = object()  # It stands in for a feature that has been dealt with.


def read_outlines(file: IO[bytes]) -> list[Outline]:
    """Read annotations and tiles at any depth. Each detection is dropped once it is parsed."""
    import rapidjson

    outlines = []

    def take(found: dict[str, Any]) -> object:
        if found.get("type") != "Feature" and "geometry" not in found:
            return found
        properties = found.get("properties") or {}
        # The kind was the id in QuPath 0.2, and has had these names since.
        kinds = found.get("id"), *map(properties.get, ("object_type", "objectType", "type"))
        if _NO_OUTLINES.isdisjoint(kinds):
            outlines.append(_outline(found["geometry"], properties))
        return _READ

    text: Any = codecs.getreader("utf-8-sig")(file)
    contents = rapidjson.load(text, object_hook=take)
    features = contents.get("features") if isinstance(contents, dict) else contents
    if any(one is not _READ for one in (features if isinstance(features, list) else [features])):
        raise ValueError("it holds something other than features")
    return outlines


def _outline(geometry: dict[str, Any] | None, properties: dict[str, Any]) -> Outline:
    import shapely

    name = properties.get("classification") or ""
    if isinstance(name, dict):
        name = name.get("name") or ": ".join(name.get("names", []))
    area = area_of(shapely.geometry.shape(geometry) if geometry else shapely.Polygon())
    is_prediction = _is_prediction(name.casefold(), properties.get("measurements") or {})
    return Outline(name.strip(), area, is_prediction)


def _is_prediction(name: str, measurements: Any) -> bool:
    """Tell by its measurements whether an object still has the class that the model gave it."""
    if isinstance(measurements, list):  # They were a list before QuPath 0.4.
        measurements = {entry["name"]: entry["value"] for entry in measurements}
    if "is_artefact" in measurements:
        return name == ARTEFACT.casefold()
    if "is_anomaly" in measurements:
        return VERDICTS.get(name) == float(measurements["is_anomaly"])
    return name in VERDICTS  # No change can be seen, and a missed tumour must not pass as normal.
