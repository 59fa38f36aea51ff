"""Which images of a TIFF are scans, and what the file says of their resolution and channels."""

import math
import re
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
import tifffile
from tifffile import RESUNIT

from pcir.slides.readers.pyramid import Size, Unsupported, possible_downsamples
from pcir.slides.resolution import Mpp, is_credible

_MICRONS = {
    **dict.fromkeys(["µm", "\u03bcm", "um", "micron", "microns", "\\u00B5m"], 1.0),
    **{"pm": 1e-6, "Å": 1e-4, "nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6, "in": 25_400},
}
_TAG_MICRONS = {RESUNIT.INCH: 25_400, RESUNIT.CENTIMETER: 1e4, RESUNIT.MILLIMETER: 1e3}
_TAG_MICRONS[RESUNIT.MICROMETER] = 1
_COLOURS = {"r": 0, "red": 0, "g": 1, "green": 1, "b": 2, "blue": 2}
# What programs call a channel that has no name.
_PLACEHOLDER = re.compile(r"(c|ch|channel)?[\W\d_]*|rgb|(tl )?bright ?field")
_NOT_TISSUE = re.compile(r"(?<![a-z])(overview|label|macro|thumbnail|preview)(?![a-z])", re.I)
_COARSEST_REGION = 1.2  # µm per pixel, of a 10× objective.


class Scan(NamedTuple):
    """One image of the file.

    Attributes:
        series: tifffile's.
        bits: How many of a deep sample's bits are in use.
        colours: Which of three separate planes is red, green and blue, if their names say.
    """

    series: Any
    mpp: Mpp
    bits: int
    colours: list[int] | None = None


def size(series: Any) -> Size:
    """Return an image's width and height."""
    return series.keyframe.imagewidth, series.keyframe.imagelength


def padding(series: Any) -> Size:
    """Return the multiples to which a scanner may have padded an image's size."""
    return series.keyframe.tilewidth or 1, series.keyframe.tilelength or 1


def scans(tiff: tifffile.TiffFile) -> list[Scan]:
    """Return the scanned regions, without the overviews, labels and other pictures beside them."""
    images = []
    if tiff.ome_metadata:
        root = ElementTree.fromstring(tiff.ome_metadata)
        _check_single_file(tiff, root)
        images = root.findall("{*}Image/{*}Pixels")
    ome = dict(zip(tiff.series, images, strict=False))
    every = [_describe(tiff, series, ome.get(series)) for series in tiff.series]
    found = [one for one in every if not _is_named_aside(tiff, one.series)] or every
    found = [one for one in found if is_credible(one.mpp)] or found
    found = [one for one in found if not any(_is_overview(one, other) for other in found)]
    main = max(found, key=lambda one: math.prod(size(one.series)))
    return [
        one._replace(colours=_colour_order(ome.get(one.series)))
        for one in found
        if one is main or _is_another_region(tiff, one, main)
    ]


def _check_single_file(tiff: tifffile.TiffFile, root: ElementTree.Element) -> None:
    """Refuse an OME-TIFF that is spread over files, before tifffile opens those that it names."""
    own = root.get("UUID")
    for uuid in root.iterfind(".//{*}UUID"):
        if uuid.text != own if own else uuid.get("FileName") != tiff.filename:
            raise Unsupported("its XML puts planes in another file. Save it as one")


def _is_named_aside(tiff: tifffile.TiffFile, series: Any) -> bool:
    # After a bar, a description has fields such as the name of the slide's file.
    description = "" if tiff.is_ome else series.keyframe.description.partition("|")[0]
    return bool(_NOT_TISSUE.search(f"{series.name} {description}"))


def _is_overview(one: Scan, other: Scan) -> bool:
    """It is much coarser than `other`, and shows the same field or has a low magnification."""
    if not is_credible(one.mpp) or (zoom := one.mpp[0] / other.mpp[0]) < 1.5:
        return False
    sides = zip(size(one.series), size(other.series), strict=True)
    is_same_field = all(math.isclose(own * zoom, full, rel_tol=0.02) for own, full in sides)
    return is_same_field or one.mpp[0] > _COARSEST_REGION


def _is_another_region(tiff: tifffile.TiffFile, one: Scan, main: Scan) -> bool:
    has_resolution = is_credible(one.mpp)
    if tiff.is_ome and has_resolution:
        return True
    # Programs copy the first page's resolution to its levels and pictures, or record none at all.
    page, first = one.series.keyframe, main.series.keyframe
    is_level = possible_downsamples(size(main.series), size(one.series), padding(one.series))
    is_alike = page.is_tiled == first.is_tiled and not page.is_reduced and not is_level
    return is_alike and (has_resolution or (tiff.is_ome and page.is_tiled))


def _describe(tiff: tifffile.TiffFile, series: Any, ome: ElementTree.Element | None) -> Scan:
    page = series.keyframe
    recorded = {} if ome is None else ome.attrib
    highest = max(np.ravel(page.tags.valueof("MaxSampleValue", 2**16 - 1)))
    bits = int(recorded.get("SignificantBits") or int(highest).bit_length())
    across, down = (
        float(recorded.get(key) or 0) * _MICRONS.get(recorded.get(f"{key}Unit", "µm"), 0)
        for key in ("PhysicalSizeX", "PhysicalSizeY")
    )
    # Aperio's description, which Motic and others imitate.
    if not across and (field := re.search(r"\|\s*MPP\s*=\s*(\d+[.,]?\d*)", page.description)):
        across = float(field[1].replace(",", "."))
    unit = _TAG_MICRONS.get(page.resolutionunit)
    unit = _MICRONS.get((tiff.imagej_metadata or {}).get("unit", ""), unit)
    if not across and unit and "XResolution" in page.tags and all(page.resolution):
        across, down = (unit / pixels for pixels in page.resolution)
    return Scan(series, (across, down or across), bits)


def _colour_order(ome: ElementTree.Element | None) -> list[int] | None:
    channels = [] if ome is None else ome.findall("{*}Channel")
    names = [channel.get("Name", "").strip() for channel in channels]
    if len(names) != 3 or all(_PLACEHOLDER.fullmatch(name.casefold()) for name in names):
        return None
    colours = [_COLOURS.get(name.casefold()) for name in names]
    if set(colours) != {0, 1, 2}:
        raise Unsupported(
            f"its channels are {', '.join(names)}, not red, green and blue. "
            "Only brightfield scans are read"
        )
    return [colours.index(colour) for colour in range(3)]
