"""What a TIFF says of its resolution and its channels, in its description or in its tags."""

import re
from typing import Any
from xml.etree import ElementTree

import tifffile
from tifffile import RESUNIT

_MICRONS = {
    **dict.fromkeys(["µm", "\u03bcm", "um", "micron", "microns", "\\u00B5m"], 1.0),
    **{"pm": 1e-6, "Å": 1e-4, "nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6, "in": 25_400},
}
_TAG_MICRONS = {RESUNIT.INCH: 25_400, RESUNIT.CENTIMETER: 1e4, RESUNIT.MILLIMETER: 1e3}
_TAG_MICRONS[RESUNIT.MICROMETER] = 1
_COLOURS = {"r": 0, "red": 0, "g": 1, "green": 1, "b": 2, "blue": 2}
# What programs call a channel that has no name.
_PLACEHOLDER = re.compile(r"(c|ch|channel)?[\W\d_]*|rgb|(tl )?bright ?field")


class Unsupported(Exception):
    """A sound file that holds no single brightfield scan. The message says why."""


def check_single_file(tiff: tifffile.TiffFile) -> None:
    """Refuse an OME-TIFF that is spread over files, before tifffile opens those that it names."""
    if tiff.ome_metadata:
        root = ElementTree.fromstring(tiff.ome_metadata)
        own = root.get("UUID")
        for uuid in root.iterfind(".//{*}UUID"):
            if uuid.text != own if own else uuid.get("FileName") != tiff.filename:
                raise Unsupported("its XML puts planes in another file. Save it as one")


def recorded_mpp(tiff: tifffile.TiffFile, series: int) -> tuple[float | None, float | None]:
    """Return a series' µm per pixel, across and down.

    Raises:
        Unsupported: If the file has several scans, of which only one would be scored.
    """
    sizes = [_physical_size(pixels) for pixels in _ome_pixels(tiff)]
    if series < len(sizes) and all(size := sizes[series]):
        if (scans := sizes.count(size)) > 1:
            raise Unsupported(f"it holds {scans} scanned regions. Export each to a file of its own")
        return size
    page: Any = tiff.series[series].keyframe
    if aperio := re.match(r"(?s)Aperio.*\|\s*MPP\s*=\s*(\d+[.,]?\d*)", page.description):
        return (mpp := float(aperio[1].replace(",", "."))), mpp
    unit = _TAG_MICRONS.get(page.resolutionunit)
    unit = _MICRONS.get((tiff.imagej_metadata or {}).get("unit", ""), unit)
    if unit is None or "XResolution" not in page.tags or not all(page.resolution):
        return None, None
    return unit / page.resolution[0], unit / page.resolution[1]


def colour_order(tiff: tifffile.TiffFile, series: int) -> list[int]:
    """Return which of three separate planes is red, which green and which blue.

    Raises:
        Unsupported: If their names are those of other channels.
    """
    images = _ome_pixels(tiff)
    channels = images[series].findall("{*}Channel") if series < len(images) else []
    names = [channel.get("Name", "").strip() for channel in channels]
    if len(names) != 3 or all(_PLACEHOLDER.fullmatch(name.casefold()) for name in names):
        return [0, 1, 2]
    colours = [_COLOURS.get(name.casefold()) for name in names]
    if set(colours) != {0, 1, 2}:
        raise Unsupported(
            f"its channels are {', '.join(names)}, not red, green and blue. "
            "Only brightfield scans are read"
        )
    return [colours.index(colour) for colour in range(3)]


def _ome_pixels(tiff: tifffile.TiffFile) -> list[ElementTree.Element]:
    if not tiff.ome_metadata:
        return []
    return ElementTree.fromstring(tiff.ome_metadata).findall("{*}Image/{*}Pixels")


def _physical_size(pixels: ElementTree.Element) -> tuple[float | None, float | None]:
    def along(axis: str) -> float | None:
        size = pixels.get(f"PhysicalSize{axis}")
        unit = _MICRONS.get(pixels.get(f"PhysicalSize{axis}Unit", "µm"))
        return float(size) * unit if size and unit else None

    return along("X"), along("Y") or along("X")
