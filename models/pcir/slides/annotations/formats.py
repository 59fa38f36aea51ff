"""A reader for each format: QuPath's GeoJSON of any release, and ASAP's and ImageScope's XML."""

import codecs
import re
from collections.abc import Iterator
from typing import IO, Any
from xml.etree.ElementTree import Element

import numpy as np
import rapidjson
import shapely
from defusedxml.ElementTree import iterparse

from pcir.slides.annotations.outlines import ARTEFACT, VERDICTS, Geometry, Outline

_MAX_COORDINATE = 2**31
_NO_OUTLINES = frozenset(
    {"cell", "detection", "root", "PathCellObject", "PathDetectionObject", "PathRootObject"}
)
_READ = object()  # It stands in for a feature that has been dealt with.
# Camelyon16 has tumour in two groups, and in the third the normal tissue that they enclose.
_ASAP_GROUPS = {"_0": "Tumor", "_1": "Tumor", "_2": "Normal", "None": ""}
# ImageScope numbers its kinds of region. Its marks are arrows, rulers and counters.
_RECTANGLE, _ELLIPSE, _MARKS = "1", "2", ("Dot", "PointSet", "Measurement", "3", "4", "5")
_NO_CLASS = re.compile(r"(?i)(layer\s*)?\d*")


def read_geojson(file: IO[bytes]) -> list[Outline]:
    """Read annotations and tiles at any depth. Each detection is dropped once it is parsed."""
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
    name = properties.get("classification") or ""
    if isinstance(name, dict):
        name = name.get("name") or ": ".join(name.get("names", []))
    area = _enclosed(shapely.geometry.shape(geometry) if geometry else shapely.Polygon())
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


def read_xml(file: IO[bytes], x: int, y: int) -> Iterator[Outline]:
    """Read ASAP's or ImageScope's outlines, into bounds at `x` and `y`. Entities are refused."""
    _, root = next(events := iterparse(file, ("start", "end")))
    if not (read := {"ASAP_Annotations": _asap, "Annotations": _imagescope}.get(root.tag)):
        raise ValueError(f"its XML begins with <{root.tag}>")
    for event, element in events:
        if event == "end" and element.tag == "Annotation":
            for outline in read(element):  # Unlike QuPath, both count from the image's corner.
                yield outline._replace(area=shapely.affinity.translate(outline.area, -x, -y))
            element.clear()


def _asap(annotation: Element) -> Iterator[Outline]:
    group = annotation.get("PartOfGroup", "").strip()
    yield Outline(_ASAP_GROUPS.get(group, group), _area(annotation, "Coordinates/*"))


def _imagescope(layer: Element) -> Iterator[Outline]:
    """A region's class is its own text, or else its layer's name or description."""
    regions = [(region, _area(region, "Vertices/*")) for region in layer.iterfind("Regions/Region")]
    holes = [area for region, area in regions if region.get("NegativeROA") == "1"]
    drawn = [(region, area) for region, area in regions if region.get("NegativeROA") != "1"]
    described = layer.iterfind("Attributes/*[@Name='Description']")
    names = [layer.get("Name", ""), *(attribute.get("Value", "") for attribute in described)]
    for region, area in drawn:
        for hole in [hole for hole in holes if not hole.covers(area)]:  # An island in a hole stays.
            area = area.difference(hole)
        texts = map(str.strip, [region.get("Text", ""), *names])
        yield Outline(next((t for t in texts if not _NO_CLASS.fullmatch(t)), ""), _enclosed(area))
    # A negative region that is a hole in nothing excludes its tissue from analysis.
    lone = (hole for hole in holes if not any(hole.intersects(area) for _, area in drawn))
    yield from (Outline("Ignore*", hole) for hole in lone)


def _area(shape: Element, path: str) -> Geometry:
    vertices = sorted(shape.iterfind(path), key=lambda vertex: int(vertex.get("Order", 0)))
    # Both programs write a decimal comma in some locales.
    points = [[float(one.attrib[axis].replace(",", ".")) for axis in "XY"] for one in vertices]
    if (kind := shape.get("Type")) in (_RECTANGLE, _ELLIPSE) and len(points) == 2:
        corner, size = points[0], np.subtract(points[1], points[0])
        circle = shapely.Point(0.5, 0.5).buffer(0.5)
        unit = circle if kind == _ELLIPSE else circle.envelope
        return _enclosed(shapely.transform(unit, lambda point: corner + point * size))
    return _enclosed(shapely.Polygon(points if len(points) > 2 and kind not in _MARKS else None))


def _enclosed(geometry: Geometry) -> Geometry:
    """Return what a geometry encloses. Outlines that are drawn by hand often cross themselves."""
    if not (np.abs(shapely.get_coordinates(geometry)) < _MAX_COORDINATE).all():
        raise ValueError("a coordinate is not a number of pixels")
    pieces = shapely.get_parts(shapely.get_parts(shapely.make_valid(geometry)))
    area = shapely.MultiPolygon([piece for piece in pieces if piece.area > 0])
    return area if area.is_valid else shapely.union_all(area.geoms)
