"""The XML of Aperio's ImageScope, in which an annotation is a layer of regions."""

import re
from collections.abc import Iterator
from xml.etree.ElementTree import Element

import numpy as np

from pcir.slides.annotations.outlines import Geometry, Outline, area_of, xml_points, xml_polygon

ROOT = "Annotations"

_RECTANGLE, _ELLIPSE = "1", "2"
_MARKS = ("3", "4", "5")  # They are arrows, rulers and counters.
_NO_CLASS = re.compile(r"(?i)(layer\s*)?\d*")


def read_outlines(layer: Element) -> Iterator[Outline]:
    """Read one layer. A region's class is its own text, or else the layer's name or description."""
    regions = [(region, _area(region)) for region in layer.iterfind("Regions/Region")]
    holes = [area for region, area in regions if region.get("NegativeROA") == "1"]
    drawn = [(region, area) for region, area in regions if region.get("NegativeROA") != "1"]
    described = [one.get("Value") for one in layer.iterfind("Attributes/*[@Name='Description']")]
    for region, area in drawn:
        texts = (
            (text or "").strip() for text in (region.get("Text"), layer.get("Name"), *described)
        )
        left = area
        for hole in holes:
            if not hole.covers(area):  # An island in a hole stays.
                left = left.difference(hole)
        yield Outline(next((t for t in texts if not _NO_CLASS.fullmatch(t)), ""), area_of(left))
    # A negative region that is a hole in nothing excludes its tissue from analysis.
    lone = (hole for hole in holes if not any(hole.intersects(area) for _, area in drawn))
    yield from (Outline("Ignore*", hole) for hole in lone)


def _area(region: Element) -> Geometry:
    import shapely

    kind, vertices = region.get("Type"), region.findall("Vertices/*")
    if kind not in (_RECTANGLE, _ELLIPSE) or len(vertices) != 2:
        return xml_polygon([] if kind in _MARKS else vertices)
    first, second = np.array(xml_points(vertices))  # They are opposite corners of its bounds.
    if kind == _RECTANGLE:
        return area_of(shapely.box(*first, *second))
    angles = np.linspace(0, 2 * np.pi, 64, endpoint=False)
    circle = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    return area_of(shapely.Polygon((first + second + (second - first) * circle) / 2))
