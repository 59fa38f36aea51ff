"""Outlines over `make_slide`'s tissue, and the labels that they give as a picture."""

from pcir.data import Declared
from pcir.slides import open_patches


def ring(column, row, columns=1, rows=1):
    """A rectangle in tiles, from the corner of the tissue."""
    left, top = 96 + 48 * column, 48 + 48 * row
    right, bottom = left + 48 * columns, top + 48 * rows
    return [(left, top), (right, top), (right, bottom), (left, bottom), (left, top)]


def feature(name, *place, hole=None, **properties):
    return {
        "type": "Feature",
        "geometry": {"type": "Polygon", "coordinates": [ring(*place), *([hole] if hole else [])]},
        "properties": {**({"classification": {"name": name}} if name else {}), **properties},
    }


def rows_of(data, *, whole=False, icc="ignore", **declared):
    return list(open_patches(data, Declared(**declared), mpp=1, tile_size=48, whole=whole, icc=icc))


def drawn(rows):
    """The labels as a picture of the tissue: N, T, ? for none, and . for a tile left out."""
    found = {row.position: {False: "N", True: "T", None: "?"}[row.label] for row in rows}
    return " ".join("".join(found.get((c, r), ".") for c in range(2, 8)) for r in range(1, 5))
