"""From a slide to a folder of patches to train on."""

import json
import logging
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from pcir.data.open import MANIFEST
from pcir.errors import InputError
from pcir.progress import track
from pcir.provenance import library_versions
from pcir.slides.drafts import drafting, write_json
from pcir.slides.manifest import tile_name, tiles_in
from pcir.slides.readers import Slide
from pcir.slides.tiling import Grid
from pcir.slides.tissue_mask import spread, survey

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
RECORD = "slide.json"


@dataclass(frozen=True)
class Tiling:
    """Tiles of `tile_size` pixels at `mpp` µm each, and at most `max_tiles` from a slide."""

    mpp: float
    tile_size: int
    max_tiles: int | None = None


class Cut(NamedTuple):
    """The name of a slide's folder, the tiles in it, and whether this call made it."""

    slide: str
    tiles: int
    is_new: bool


def check_scale(out: Path, tiling: Tiling) -> None:
    """A model is trained at one scale, so a folder holds one."""
    for path in out.glob(f"*/{RECORD}"):
        record = _read_record(path)
        if (record["mpp"], record["tile_size"]) != (tiling.mpp, tiling.tile_size):
            raise InputError(
                f"{out} holds tiles cut with --mpp {record['mpp']} --tile-size "
                f"{record['tile_size']}. Use the same, or choose another --out."
            )


def cut_slide(slide: Slide, out: Path, tiling: Tiling, site: str, listed: dict[str, str]) -> Cut:
    """Make the slide's folder, whole or not at all, unless the same cut has made it before.

    Args:
        listed: The site of each folder that the manifest has rows for.
    """
    grid = Grid.over(slide, tiling.tile_size, tiling.mpp)
    record = {"format_version": FORMAT_VERSION, **slide.describe(), **vars(tiling)}
    with drafting(out, slide.fingerprint) as draft:
        # A copy under another name is the same slide, and must not be on both sides of a split.
        folder = next(out.glob(f"*-{slide.fingerprint}"), out / slide.name)
        is_new = not folder.exists()
        _check_listing(slide, folder, site, listed.get(folder.name))
        if is_new:
            _write_tiles(grid, draft, tiling.max_tiles)
            write_json(draft / RECORD, record | {"versions": library_versions()})
            draft.rename(folder)
        else:
            _check_same_cut(slide, folder, record)
    if not (tiles := len(tiles_in(folder))):
        log.warning("%s has no stained tissue.", slide.path)
    return Cut(folder.name, tiles, is_new)


def _write_tiles(grid: Grid, folder: Path, most: int | None) -> None:
    stained = survey(grid).stained
    numbers = np.flatnonzero(stained) if most is None else spread(stained)
    total = min(len(numbers), most or len(numbers))
    with closing(grid.tissue(numbers)) as tiles:
        for box, patch in track(islice(tiles, most), grid.slide.name, total):
            # Lossless, so that a model trains on the very pixels that `pcir slide` will show it.
            Image.fromarray(patch.pixels).save(folder / tile_name(box.x, box.y), compress_level=1)


def _check_listing(slide: Slide, folder: Path, site: str, listed: str | None) -> None:
    manifest = folder.with_name(MANIFEST)
    if listed is not None and not folder.exists():
        raise InputError(
            f"{slide.path} has rows in {manifest}, but {folder} is gone. "
            "Delete those rows to cut it again."
        )
    if listed not in (None, site):
        raise InputError(
            f'{slide.path} is in {manifest} already, as {folder.name} of site "{listed}". '
            f'If it is from "{site}", change those rows.'
        )


def _check_same_cut(slide: Slide, folder: Path, wanted: dict[str, Any]) -> None:
    if not (folder / RECORD).exists() and not tiles_in(folder):
        raise InputError(
            f"{folder} exists and holds no tiles. If it has results of `pcir slide`, choose "
            "another --out. Otherwise delete it."
        )
    earlier = _read_record(folder / RECORD)
    for key in ("slide_mpp", "max_tiles"):
        if earlier.get(key) != wanted[key]:
            raise InputError(
                f"{slide.path} was cut before with another --{key.replace('_', '-')}. To cut it "
                f"again, delete {folder} and its rows in {MANIFEST}, or choose another --out."
            )


def _read_record(path: Path) -> dict[str, Any]:
    try:
        record = dict(json.loads(path.read_bytes()))
        is_newer = record["format_version"] > FORMAT_VERSION
        is_sound = record.keys() >= {"mpp", "tile_size"}
    except (OSError, ValueError, KeyError, TypeError):
        is_newer = is_sound = False
    if is_newer:
        raise InputError(
            f"{path} has format {record['format_version']}, and this pcir reads up to "
            f"{FORMAT_VERSION}. Upgrade pcir."
        )
    if not is_sound:
        raise InputError(f"{path} is missing or damaged. Delete its folder and cut it again.")
    return record
