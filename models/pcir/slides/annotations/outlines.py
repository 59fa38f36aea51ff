"""The one record that every format of annotations is read into."""

from typing import Any, NamedTuple

import numpy as np

# The classes that `pcir slide` gives its tiles and regions.
FLAGGED, NOT_FLAGGED, ARTEFACT = "Flagged", "Not flagged", "Artefact"
VERDICTS = {FLAGGED.casefold(): True, NOT_FLAGGED.casefold(): False}

_REGION = frozenset({"region", "roi", "region of interest", "include", "tissue"})
_EXCLUDED = frozenset(
    {"ignore", "exclude", "excluded", "exclusion", "artefact", "artifact", "ink", "fold", "blur"}
)
_MAX_COORDINATE = 2**31

Geometry = Any  # One of shapely's, which is imported when it is first needed.


class Outline(NamedTuple):
    """A labelled polygon, in full-resolution pixels.

    Attributes:
        name: Its class, with colons between the parts of a derived one. It may be empty.
        area: A valid multipolygon. It is empty for a point or a line, which labels no tile.
        is_prediction: `pcir slide` gave it this class, and nobody has changed that.
    """

    name: str
    area: Geometry
    is_prediction: bool = False

    @property
    def parts(self) -> list[str]:
        """The parts of its class, such as "Stroma" and "Tumor"."""
        return [part.strip() for part in self.name.split(":")]

    @property
    def is_region(self) -> bool:
        """Whether only the tiles inside count."""
        return self.name.casefold().removesuffix("*") in _REGION

    @property
    def is_exclusion(self) -> bool:
        """Whether the tiles inside are left out. QuPath ignores classes that end in an asterisk."""
        is_ignored = any(part.endswith("*") or part.casefold() in _EXCLUDED for part in self.parts)
        return is_ignored and not self.is_region and not self.is_prediction


def area_of(geometry: Geometry) -> Geometry:
    """Return what a geometry encloses. Outlines that are drawn by hand often cross themselves."""
    import shapely

    if not (np.abs(shapely.get_coordinates(geometry)) < _MAX_COORDINATE).all():
        raise ValueError("a coordinate is not a number of pixels")
    pieces = shapely.get_parts(shapely.get_parts(shapely.make_valid(geometry)))
    area = shapely.MultiPolygon([piece for piece in pieces if piece.area > 0])
    return area if area.is_valid else shapely.union_all(area.geoms)
