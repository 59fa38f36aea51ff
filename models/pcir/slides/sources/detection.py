"""Telling slides from patches, by their names and by a look at the first files."""

import os
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Literal

from PIL import Image
from PIL.TiffImagePlugin import IMAGEDESCRIPTION, TILEWIDTH

from pcir.data import (
    MANIFEST,
    TILES_RECORD,
    UNDECLARED,
    Data,
    DataFrame,
    Declared,
    Limits,
    Manifest,
    image_in,
)
from pcir.errors import InputError
from pcir.imaging.decode import IMAGE_SUFFIXES, MAX_SIDE
from pcir.slides.readers import dicom
from pcir.slides.readers.suffixes import TIFF_SUFFIXES
from pcir.slides.sources.files import PICTURE_SUFFIXES, SLIDE_SUFFIXES, files_in
from pcir.slides.sources.source import CheckPath, SlideSource

Slides = Data | Sequence[str | os.PathLike[str]]

_TABLE_SUFFIXES = frozenset({".csv", ".tsv", ".txt", ".tab", ".xlsx", ".xls", ".parquet"})
_SCAN_ENDINGS = tuple(SLIDE_SUFFIXES - IMAGE_SUFFIXES)
_PEEKED_FILES = 64
_REGION_TILES = 5  # An image of no more tiles than this a side is a patch.
_LARGEST_PATCH = 1024  # So is a square of up to this many pixels a side.
_MICROSCOPE_DPI = 2540  # It is 10 µm per pixel.


def is_slides(
    data: Slides,
    tile_size: int = 256,
    check_path: CheckPath | None = None,
    *,
    declared: Declared = UNDECLARED,
    mostly: bool = False,
) -> bool:
    """Tell whether `data` holds slides for a model of `tile_size` pixels, and not only patches.

    Args:
        data: Slides or patches.
        tile_size: The model's input size.
        check_path: A file that it refuses is not opened, and is judged by its name.
        declared: How to read a table. One that names a folder of slides or annotations has slides.
        mostly: A table must begin with as many slides as patches. Otherwise one slide will do.
    """
    if declared.slide_folder or declared.annotations:
        return True
    if not isinstance(data, str | os.PathLike | DataFrame):
        each = data if isinstance(data, Sequence) else []
        return any(is_slides(one, tile_size, check_path, declared=declared) for one in each)
    limits = limits_of(check_path)
    with suppress(InputError, OSError):  # Whoever opens it as patches then says what is wrong.
        if isinstance(data, DataFrame):
            table: Path | DataFrame | None = data
        else:
            limits.check_path(path := Path(data))
            table = manifest_at(path, declared.layout)
        if table is not None:
            kinds = _row_kinds(
                Manifest(table, declared, None, limits, of_slides=True), tile_size, limits
            )
            if not mostly:
                return any(kinds)
            return 2 * sum(first := list(islice(kinds, _PEEKED_FILES))) >= max(1, len(first))
        is_folder = path.is_dir() and path.suffix.casefold() not in SLIDE_SUFFIXES
        files = islice(files_in(path, limits), _PEEKED_FILES) if is_folder else [path]
        found = Counter(_kind(file, tile_size, limits) for file in files)
        return found["slide"] >= max(1, found["patch"])
    return False


def is_patch(source: SlideSource, tile_size: int) -> bool:
    """Tell whether a manifest's row is a patch, although others of its rows are slides."""
    if not source.place or source.box or source.annotations or source.problem:
        return False
    if not source.file.exists():
        return source.file.suffix.casefold() in PICTURE_SUFFIXES
    return _kind(source.file, tile_size, Limits(), source.mpp) == "patch"


def manifest_at(path: Path, layout: str | None) -> Path | None:
    """Return the manifest that a path is, or that speaks for a folder."""
    if path.suffix.casefold() in _TABLE_SUFFIXES and not path.is_dir():
        return path
    return path / MANIFEST if layout is None and (path / MANIFEST).is_file() else None


def limits_of(check_path: CheckPath | None) -> Limits:
    """Return limits that allow the paths that `check_path` does not refuse."""
    if check_path is None:
        return Limits()

    def allows(path: str) -> bool:
        with suppress(InputError):
            check_path(Path(path))
            return True
        return False

    return Limits(allows=allows)


def _row_kinds(manifest: Manifest, tile_size: int, limits: Limits) -> Iterator[bool]:
    """Tell of each row whether it is a slide. Only the first files of each suffix are opened."""
    if "path" not in manifest.columns:  # A published set of patches may have such a table too.
        files = islice(files_in(Path(str(manifest.folder)), limits), _PEEKED_FILES)
        yield any(file.suffix.casefold() in SLIDE_SUFFIXES - PICTURE_SUFFIXES for file in files)
        return
    opened: Counter[str] = Counter()
    for entry in manifest:
        name, outlines = entry.path.casefold(), (entry.annotations or "").casefold()
        opened[suffix := name[name.rfind(".") :].partition("#")[0]] += 1
        is_outlined = ".geojson" in outlines or (".xml" in outlines and suffix in TIFF_SUFFIXES)
        if is_outlined or "#xywh=" in name or name.endswith(_SCAN_ENDINGS):
            yield True
        elif opened[suffix] > _PEEKED_FILES or len(opened) > _PEEKED_FILES or "://" in name:
            yield False
        else:
            file = Path(str(image_in(manifest.folder, entry.path)))
            yield _kind(file, tile_size, limits, entry.mpp) == "slide"


def _kind(
    path: Path, tile_size: int, limits: Limits, mpp: float | None = None
) -> Literal["slide", "patch"] | None:
    """A picture that is not square is neither, as it may be a slide's thumbnail or label."""
    suffix = path.suffix.casefold()
    if suffix in SLIDE_SUFFIXES - IMAGE_SUFFIXES:
        return "slide"
    if not limits.is_allowed(path):
        return None
    if suffix not in IMAGE_SUFFIXES or not path.is_file():
        files = islice(path.iterdir(), 8) if path.is_dir() else [path]
        return "slide" if any(map(dicom.is_dicom, files)) else None
    # Photographs are large too, and without a resolution nothing can be tiled.
    may_be_scan = (mpp or suffix in TIFF_SUFFIXES) and not path.with_name(TILES_RECORD).exists()
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
    try:
        with Image.open(path) as image:
            if may_be_scan and _is_scan(image, tile_size, mpp):
                return "slide"
            return "patch" if image.width == image.height else None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        # Pillow does not take every slide's size or compression.
        return "slide" if may_be_scan and path.stat().st_size > 2**16 else None


def _is_scan(image: Image.Image, tile_size: int, mpp: float | None) -> bool:
    side, tags = max(image.size), getattr(image, "tag_v2", {})
    if side > MAX_SIDE or side <= _REGION_TILES * tile_size:
        return side > MAX_SIDE
    if TILEWIDTH in tags or "<OME" in str(tags.get(IMAGEDESCRIPTION, "")):
        return True
    has_resolution = mpp is not None or image.info.get("dpi", (0,))[0] >= _MICROSCOPE_DPI
    return has_resolution and (side > _LARGEST_PATCH or image.width != image.height)
