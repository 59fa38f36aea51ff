"""Outlines from QuPath, ASAP or ImageScope, which label tiles, limit a slide or exclude a part."""

import gzip
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any, cast

from pcir.data.files import open_zip
from pcir.errors import InputError
from pcir.slides.annotations.outlines import Annotations
from pcir.slides.readers import Slide
from pcir.storage import file_digest

MAX_BYTES = 2**31  # Once unpacked.
_FORMATS = (".geojson", ".json", ".xml")
SUFFIXES = (*(form + packing for packing in (".gz", ".zip", "") for form in _FORMATS), ".zip")


def read_annotations(path: Path | None, slide: Slide) -> Annotations:
    """Read a slide's annotation file, which may be packed. With None, there are no outlines."""
    if path is None:
        return Annotations()
    import shapely

    from pcir.slides.annotations import formats

    x, y, width, height = slide.bounds
    try:
        with _unpacked(path) as (name, file):
            is_xml = name.casefold().endswith(".xml")
            outlines = list(formats.read_xml(file, x, y) if is_xml else formats.read_geojson(file))
    except Exception as error:  # The parsers and shapely meet damage with many types of error.
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise InputError(
            f"{path} cannot be read as annotations: {cause[:200]}. Give QuPath's GeoJSON in UTF-8 "
            "(File > Export objects as GeoJSON), or the XML of ASAP or ImageScope."
        ) from error
    if outlines and len(slide.regions) > 1:
        raise InputError(
            f"{slide.path} has {len(slide.regions)} scanned regions, and {path} does not say which "
            "it outlines. Export each region to a file of its own."
        )
    areas = [outline.area for outline in outlines if outline.area]
    if outside := int((~shapely.intersects(shapely.box(0, 0, width, height), areas)).sum()):
        raise InputError(
            f"{path} has {outside} of its {len(areas)} annotations outside the {width}×{height} "
            f"pixels of {slide.path}. Are they another slide's?"
        )
    return Annotations(path, outlines, file_digest(path))


def holds_annotations(path: Path) -> bool:
    """Tell annotations from the XML and JSON files that scanners leave beside their slides."""
    # An archive may be damaged in many ways, or hold the slide itself.
    with suppress(Exception), _unpacked(path) as (_, file):
        start = file.read(4096).replace(b"\0", b"")  # XML may be in UTF-16.
        if re.search(rb'<(ASAP_)?Annotations\b|"Feature(Collection)?"', start):
            return True
    return ".geojson" in path.name.casefold()


@contextmanager
def _unpacked(path: Path) -> Iterator[tuple[str, IO[bytes]]]:
    """Yield the name and contents of the file, or of the one that is packed in it."""
    if path.stat().st_size > MAX_BYTES or not path.is_file():
        raise ValueError(f"it is not a file of at most {MAX_BYTES:,} bytes")
    with ExitStack() as stack:
        file: Any = stack.enter_context(path.open("rb"))
        name, packing = path.name, path.suffix.casefold()
        if packing == ".gz":
            name, file = path.stem, gzip.GzipFile(fileobj=file)
        elif packing == ".zip":
            archive = stack.enter_context(open_zip(file))
            names = [one for one in archive.namelist() if one.casefold().endswith(_FORMATS)]
            if len(names := [one for one in names if not Path(one).name.startswith(".")]) != 1:
                raise ValueError(f"it packs {len(names)} such files, and one is wanted")
            name, file = names[0], stack.enter_context(archive.open(names[0]))

        def read(size: int) -> bytes:
            if file.tell() > MAX_BYTES:  # A small archive may unpack without end.
                raise ValueError(f"it unpacks to over {MAX_BYTES:,} bytes, the limit")
            return bytes(file.read(size))

        yield name, cast(IO[bytes], SimpleNamespace(read=read))
