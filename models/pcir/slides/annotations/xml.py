"""The XML of ASAP, in which the Camelyon challenges give their outlines, and of ImageScope."""

import re
from collections.abc import Iterator
from typing import IO
from xml.etree.ElementTree import Element

import numpy as np

from pcir.slides.annotations.outlines import Geometry, Outline, area_of

# Camelyon16 has tumour in two groups, and in the third the normal tissue that they enclose.
_ASAP_GROUPS = {"_0": "Tumor", "_1": "Tumor", "_2": "Normal", "None": ""}
# ImageScope numbers its kinds of region. Its marks are arrows, rulers and counters.
_RECTANGLE, _ELLIPSE, _MARKS = "1", "2", ("Dot", "PointSet", "Measurement", "3", "4", "5")
_NO_CLASS = re.compile(r"(?i)(layer\s*)?\d*")


def read_outlines(file: IO[bytes]) -> Iterator[Outline]:
    """Read either program's annotations, one at a time. Entities are refused."""
    from defusedxml.ElementTree import iterparse

    _, root = next(events := iterparse(file, ("start", "end")))
    if not (read := {"ASAP_Annotations": _asap, "Annotations": _imagescope}.get(root.tag)):
        raise ValueError(f"its XML begins with <{root.tag}>")
    for event, element in events:
        if event == "end" and element.tag == "Annotation":
            yield from read(element)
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
        yield Outline(next((t for t in texts if not _NO_CLASS.fullmatch(t)), ""), area_of(area))
    # A negative region that is a hole in nothing excludes its tissue from analysis.
    lone = (hole for hole in holes if not any(hole.intersects(area) for _, area in drawn))
    yield from (Outline("Ignore*", hole) for hole in lone)


def _area(shape: Element, path: str) -> Geometry:
    import shapely

    vertices = sorted(shape.iterfind(path), key=lambda vertex: int(vertex.get("Order", 0)))
    # Both programs write a decimal comma in some locales.
    points = [[float(one.attrib[axis].replace(",", ".")) for axis in "XY"] for one in vertices]
    if (kind := shape.get("Type")) in (_RECTANGLE, _ELLIPSE) and len(points) == 2:
        corner, size = points[0], np.subtract(points[1], points[0])
        circle = shapely.Point(0.5, 0.5).buffer(0.5)
        unit = circle if kind == _ELLIPSE else circle.envelope
        return area_of(shapely.transform(unit, lambda point: corner + point * size))
    return area_of(shapely.Polygon(points if len(points) > 2 and kind not in _MARKS else None))
