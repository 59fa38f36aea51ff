"""Telling slides from patches, by their names and by a look at the first files."""

import os
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from PIL import Image
from PIL.TiffImagePlugin import IMAGEDESCRIPTION, TILEWIDTH

from pcir import data
from pcir.data import Limits
from pcir.errors import InputError
from pcir.imaging.decode import IMAGE_SUFFIXES, MAX_SIDE
from pcir.slides.readers import dicom
from pcir.slides.readers.suffixes import SCANNER_SUFFIXES, TIFF_SUFFIXES
from pcir.slides.sources.source import CheckPath, SlideSource

Slides = data.Data | Sequence[str | os.PathLike[str]]

SLIDE_SUFFIXES = SCANNER_SUFFIXES | TIFF_SUFFIXES | IMAGE_SUFFIXES | {".dcm"}
PICTURE_SUFFIXES = IMAGE_SUFFIXES - TIFF_SUFFIXES
TABLE_SUFFIXES = frozenset({".csv", ".tsv", ".txt", ".tab", ".xlsx", ".xls", ".parquet"})
_SCAN_ENDINGS = tuple(SLIDE_SUFFIXES - IMAGE_SUFFIXES)
_PEEKED_FILES = 64
_REGION_TILES = 5  # An image of no more tiles than this a side is a patch.
_LARGEST_PATCH = 1024  # So is a square of up to this many pixels a side.
_MICROSCOPE_DPI = 2540  # It is 10 µm per pixel.


def is_slides(
    slides: Slides,
    tile_size: int = 256,
    check_path: CheckPath | None = None,
    *,
    declared: data.Declared = data.UNDECLARED,
    mostly: bool = False,
) -> bool:
    """Tell whether `slides` holds slides for a model of `tile_size` pixels, and not only patches.

    One slide in a table will do, unless it must be `mostly` slides. A file that `check_path`
    refuses is not opened, and is judged by its name.
    """
    if declared.slide_folder or declared.annotations:
        return True
    if not isinstance(slides, str | os.PathLike | data.DataFrame):
        each = slides if isinstance(slides, Sequence) else []
        return any(is_slides(one, tile_size, check_path, declared=declared) for one in each)
    limits = limits_of(check_path)
    with suppress(InputError, OSError):  # Whoever opens it as patches then says what is wrong.
        table: Any = slides
        if not isinstance(slides, data.DataFrame):
            limits.check_path(path := Path(slides))
            table = manifest_at(path, declared.layout)
        if table is not None:
            manifest = data.Manifest(table, declared, None, limits, of_slides=True)
            kinds = _row_kinds(manifest, tile_size, limits)
            first = list(islice(kinds, _PEEKED_FILES))
            return 2 * sum(first) >= max(1, len(first)) if mostly else any(first) or any(kinds)
        is_folder = path.is_dir() and path.suffix.casefold() not in SLIDE_SUFFIXES
        files = islice(files_in(path, limits), _PEEKED_FILES) if is_folder else [path]
        found = Counter(_kind(file, tile_size, limits) for file in files)
        return found["slide"] >= max(1, found["patch"])
    return False


def is_patch(source: SlideSource, tile_size: int) -> bool:
    """Tell whether a manifest's row is a patch or one tile, although other rows are slides."""
    if source.box or source.annotations or not source.place:
        return source.box is not None
    return _kind(source.file, tile_size, Limits(), source.mpp) == "patch"


def manifest_at(path: Path, layout: str | None) -> Path | None:
    """Return the manifest that a path is, or that speaks for a folder."""
    if path.suffix.casefold() in TABLE_SUFFIXES and not path.is_dir():
        return path
    return path / data.MANIFEST if layout is None and (path / data.MANIFEST).is_file() else None


def files_in(folder: Path, limits: Limits) -> Iterator[Path]:
    """Yield the files in and below a folder, but for pcir's own results. A Zarr is one file."""
    for parts, listing in data.walk(folder, limits):
        if "summary.json" in listing["others"] and "heatmap.png" in listing["images"]:
            listing.clear()
        stores = [name for name in listing["folders"] if name.casefold().endswith(".zarr")]
        listing["folders"] = [name for name in listing["folders"] if name not in stores]
        names = sorted([*stores, *listing["slides"], *listing["images"], *listing["others"]])
        yield from map(folder.joinpath(*parts).joinpath, names)


def limits_of(check_path: CheckPath | None) -> Limits:
    """Return limits that allow the paths that `check_path` does not refuse."""

    def allows(path: str) -> bool:
        with suppress(InputError):
            return check_path is None or check_path(Path(path)) is None
        return False

    return Limits(allows=check_path and allows)


def _row_kinds(manifest: data.Manifest, tile_size: int, limits: Limits) -> Iterator[bool]:
    """Tell of each row whether it is a slide. Only the first files of each suffix are opened."""
    if "path" not in manifest.columns:  # A published set of patches may have such a table too.
        files = islice(files_in(Path(str(manifest.folder)), limits), _PEEKED_FILES)
        yield any(file.suffix.casefold() in SLIDE_SUFFIXES - PICTURE_SUFFIXES for file in files)
        return
    opened: Counter[str] = Counter()
    for _, path, facts in manifest:
        name, outlines = path.casefold(), facts["annotations"].casefold()
        opened[suffix := name[name.rfind(".") :].partition("#")[0]] += 1
        is_outlined = ".geojson" in outlines or (".xml" in outlines and suffix in TIFF_SUFFIXES)
        if is_outlined or "#xywh=" in name or name.endswith(_SCAN_ENDINGS):
            yield True
        elif opened[suffix] > _PEEKED_FILES or len(opened) > _PEEKED_FILES or "://" in name:
            yield False
        else:
            file = Path(str(manifest.folder), path.replace("\\", "/"))
            yield _kind(file, tile_size, limits, facts["mpp"]) == "slide"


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
    is_cut = path.with_name(data.TILES_RECORD).exists()
    may_be_scan = (mpp or suffix in TIFF_SUFFIXES) and not is_cut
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
    if not _REGION_TILES * tile_size < side <= MAX_SIDE:
        return side > MAX_SIDE
    if TILEWIDTH in tags or "<OME" in str(tags.get(IMAGEDESCRIPTION, "")):
        return True
    has_resolution = mpp is not None or image.info.get("dpi", (0,))[0] >= _MICROSCOPE_DPI
    return has_resolution and (side > _LARGEST_PATCH or image.width != image.height)
