"""Telling SLIDES from DATA that holds patches, by a look at the first files or rows."""

import os
import warnings
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from PIL import Image
from PIL.TiffImagePlugin import IMAGEDESCRIPTION, TILEWIDTH

from pcir.data.scale import TILES_RECORD
from pcir.data.tables import DataFrame
from pcir.errors import InputError
from pcir.imaging.decode import IMAGE_SUFFIXES, MAX_SIDE
from pcir.slides.readers import dicom
from pcir.slides.sources import SLIDE_SUFFIXES, TIFF_SUFFIXES, Slides, anywhere, manifest_at, walk
from pcir.slides.sources.manifest import read_manifest
from pcir.slides.sources.source import CheckPath

_PEEKED_FILES = 64
_REGION_TILES = 5  # An image of no more tiles than this a side is a patch.
_LARGEST_PATCH = 1024  # So is a square of up to this many pixels a side.
_MICROSCOPE_DPI = 2540  # 10 µm per pixel.


def is_slides(data: Slides, tile_size: int = 256, check_path: CheckPath | None = None) -> bool:
    """Tell whether `data` holds slides for a model of `tile_size` pixels, and not patches.

    A file that `check_path` refuses is not opened, and is judged by its name.
    """
    check = check_path or anywhere
    if not isinstance(data, str | os.PathLike | DataFrame):
        return isinstance(data, Sequence) and any(is_slides(one, tile_size, check) for one in data)
    with suppress(InputError, OSError):  # Whoever opens it as patches then says what is wrong.
        if isinstance(data, DataFrame):
            return _lists_slides(data, tile_size, check)
        check(path := Path(data))
        if manifest := manifest_at(path, None):
            return _lists_slides(manifest, tile_size, check)
        files = set(islice(walk(path, check), _PEEKED_FILES) if path.is_dir() else [path])
        slides = {file for file in files if _is_slide(file, tile_size, check)}
        # A slide may have a thumbnail and a label beside it, but those are seldom square.
        return bool(slides) and len(slides) >= sum(_is_square(f, check) for f in files - slides)
    return False


def _lists_slides(manifest: Path | DataFrame, tile_size: int, check: CheckPath) -> bool:
    kinds = [
        source.box is not None
        or str(source.annotations).casefold().endswith(".geojson")
        or _is_slide(source.file, tile_size, check, has_mpp=source.mpp is not None)
        for source in islice(read_manifest(manifest, None, check), _PEEKED_FILES)
    ]
    return 2 * sum(kinds) >= max(1, len(kinds))


def _is_slide(path: Path, tile_size: int, check: CheckPath, *, has_mpp: bool = False) -> bool:
    suffix = path.suffix.casefold()
    if suffix in SLIDE_SUFFIXES - IMAGE_SUFFIXES:
        return True
    try:
        check(path)
    except InputError:
        return False
    if suffix not in IMAGE_SUFFIXES:
        return any(map(dicom.is_dicom, islice(path.iterdir(), 8) if path.is_dir() else [path]))
    # Photographs are large too, and without a resolution nothing can be tiled.
    may_be_scan = (has_mpp or suffix in TIFF_SUFFIXES) and path.is_file()
    if not may_be_scan or path.with_name(TILES_RECORD).exists():
        return False
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
    try:
        with Image.open(path) as image:
            return _is_scan(image, tile_size, has_mpp=has_mpp)
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError, SyntaxError):  # Pillow does not know every slide's compression.
        return suffix in TIFF_SUFFIXES and path.stat().st_size > 2**16


def _is_square(path: Path, check: CheckPath) -> bool:
    with suppress(OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        check(path)
        if path.suffix.casefold() in IMAGE_SUFFIXES and path.is_file():
            with Image.open(path) as image:
                return image.width == image.height
    return False


def _is_scan(image: Image.Image, tile_size: int, *, has_mpp: bool) -> bool:
    side, tags = max(image.size), getattr(image, "tag_v2", {})
    if side > MAX_SIDE or side <= _REGION_TILES * tile_size:
        return side > MAX_SIDE
    if TILEWIDTH in tags or "<OME" in str(tags.get(IMAGEDESCRIPTION, "")):
        return True
    has_resolution = has_mpp or image.info.get("dpi", (0,))[0] >= _MICROSCOPE_DPI
    return has_resolution and (side > _LARGEST_PATCH or image.width != image.height)
