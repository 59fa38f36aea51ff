"""ASAP's XML, in which the Camelyon challenges give their outlines."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

from pcir.slides.annotations.outlines import Outline, xml_polygon

ROOT = "ASAP_Annotations"

# Camelyon16 has tumour in two groups, and in the third the normal tissue that they enclose.
_GROUPS = {"_0": "Tumor", "_1": "Tumor", "_2": "Normal", "None": ""}
_MARKS = ("Dot", "PointSet", "Measurement")


def read_outlines(annotation: Element) -> Iterator[Outline]:
    """Read one annotation, whose group is its class."""
    group = annotation.get("PartOfGroup", "").strip()
    vertices = annotation.findall("Coordinates/Coordinate")
    vertices.sort(key=lambda vertex: int(vertex.get("Order", 0)))
    is_mark = annotation.get("Type") in _MARKS
    yield Outline(_GROUPS.get(group, group), xml_polygon([] if is_mark else vertices))
