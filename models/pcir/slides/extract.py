"""Extracting slides' tiles into a folder of patches to train on."""

import logging
import os
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from pcir.batch.output import check_folder
from pcir.data.labels import Labels, Normal
from pcir.data.open import MANIFEST
from pcir.data.scale import TILES_RECORD
from pcir.display import data_frame
from pcir.errors import InputError
from pcir.imaging.decode import MAX_SIDE
from pcir.provenance import library_versions
from pcir.slides.annotations import read_annotations
from pcir.slides.readers import IccPolicy, Slide
from pcir.slides.resolution import check_mpp
from pcir.slides.results.records import read_json, write_json
from pcir.slides.selection import TileSelection, read_diagnosis
from pcir.slides.sources import Slides, list_slides
from pcir.slides.sources.source import SlideSource
from pcir.slides.tile_manifest import (
    TILE_LABELS,
    add_slides,
    check_addition,
    listed_sites,
    tile_name,
    tiles_in,
)
from pcir.slides.tiling.grid import Grid
from pcir.storage import atomic_folder, refuse_overwrite, writer_lock

if TYPE_CHECKING:
    from pandas import DataFrame

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
MIN_TILE_SIZE = 16

# What must be the same for a slide's earlier tiles to stand, and what a user calls it.
_SETTINGS = {
    "slide_mpp": "another --slide-mpp",
    "max_tiles": "another --max-tiles",
    "diagnosis": "another label",
    "annotations_sha256": "other annotations",
    "normal": "another --normal",
}


@dataclass(frozen=True)
class TiledSlide:
    """What `tile` did with one slide.

    Attributes:
        path: As the user gave it.
        folder: The name of its folder of tiles. None if it failed, and `message` says why.
        is_new: Whether this call made the folder.
    """

    path: str
    folder: str | None = None
    tiles: int = 0
    is_new: bool = False
    message: str | None = None


class TiledSlides(list[TiledSlide]):
    """What `tile` did with each slide."""

    def to_pandas(self) -> "DataFrame":
        """Return a row for each slide."""
        return data_frame(map(vars, self))


@dataclass(frozen=True)
class _Tiling:
    mpp: float
    tile_size: int
    max_tiles: int | None
    icc: IccPolicy


def tile(
    slides: Slides,
    out: str | os.PathLike[str],
    *,
    mpp: float,
    site: str | None = None,
    tile_size: int = 96,
    max_tiles: int | None = None,
    slide_mpp: float | None = None,
    normal: Normal = None,
    icc: IccPolicy = "ignore",
) -> TiledSlides:
    """Cut slides into PNG tiles, and add them to `manifest.csv` in `out`.

    Artefacts are left out, and so are the unannotated tiles of anomalous slides. A slide that
    cannot be read stops no other, and one that is there already is not cut again.

    Args:
        slides: Files, folders and slide manifests, or a data frame with a manifest's columns.
        out: The folder for the tiles.
        mpp: µm per pixel of the tiles.
        site: Every slide's, whatever a manifest says.
        tile_size: A tile's side in pixels.
        max_tiles: At most this many normal tiles a slide, spread evenly, and as many anomalous.
        slide_mpp: Every slide's µm per pixel, in place of what its file records.
        normal: The normal classes, among diagnoses and annotations.
        icc: "srgb" converts slides by their ICC profiles.
    """
    check_mpp(mpp, "--mpp")
    check_mpp(slide_mpp, "--slide-mpp")
    if not MIN_TILE_SIZE <= tile_size <= MAX_SIDE or (max_tiles is not None and max_tiles < 1):
        raise InputError(
            f"Give a --tile-size from {MIN_TILE_SIZE} to {MAX_SIDE}, and a --max-tiles from 1."
        )
    out, labels, tiling = Path(out), Labels(normal), _Tiling(mpp, tile_size, max_tiles, icc)
    listed = list_slides(slides, site=site, mpp=slide_mpp, labels=labels)
    diagnoses = [read_diagnosis(source, labels) for source in listed.slides]
    check_folder(out)
    refuse_overwrite(out / MANIFEST, listed.files)
    _check_scale(out, tiling)
    check_addition(out, listed.slides)
    sites = listed_sites(out / MANIFEST)
    done, folders = TiledSlides(), dict[str, SlideSource]()
    try:
        for source, diagnosis in zip(listed.slides, diagnoses, strict=True):
            try:
                done.append(_extract(source, diagnosis, labels, out, tiling, sites))
            except InputError as error:
                done.append(TiledSlide(source.path, message=str(error)))
            if folder := done[-1].folder:
                folders.setdefault(folder, source)
    finally:
        _check_scale(out, tiling)  # Another run may have begun at the same time.
        add_slides(out, folders)
    return done


def _extract(
    source: SlideSource,
    diagnosis: bool | None,
    labels: Labels,
    out: Path,
    tiling: _Tiling,
    sites: dict[str, str],
) -> TiledSlide:
    """Make the slide's folder, whole or not at all, unless the same call has made it before."""
    if source.box is not None:
        raise InputError(
            f"{source.path} names one tile. Give this manifest to `pcir train` itself."
        )
    annotations = read_annotations(source.annotations)
    with source.open(tiling.icc) as slide:
        grid = Grid.over(slide, tiling.tile_size, tiling.mpp)
        record = {
            "format_version": FORMAT_VERSION,
            "slide": source.slide or slide.folder_name(),
            **slide.describe(),
            **vars(tiling),
            "diagnosis": diagnosis,
            "annotations_sha256": annotations.digest,
            "normal": sorted(labels.normal) or None,
        }
        with writer_lock(out / slide.fingerprint):
            # A copy under another name is the same slide, and must not be on both sides of a split.
            folder = next(out.glob(f"*-{slide.fingerprint}"), out / slide.folder_name(source.slide))
            _check_listing(slide, folder, source.site, sites.get(folder.name))
            if is_new := not folder.exists():
                selection = TileSelection(grid, annotations, diagnosis, labels)
                _write_tiles(folder, selection, tiling.max_tiles, record)
            else:
                _check_same_settings(slide, folder, record)
    if not (tiles := len(tiles_in(folder))):
        cause = "is anomalous and has no annotated tissue" if diagnosis else "has no usable tissue"
        log.warning("%s %s, so it gives no tiles.", source.path, cause)
    return TiledSlide(source.path, folder.name, tiles, is_new)


def _write_tiles(
    folder: Path, selection: TileSelection, limit: int | None, record: dict[str, Any]
) -> None:
    labels = {}
    with atomic_folder(folder, durable=False) as new, closing(selection.tiles(limit)) as tiles:
        for (number, pixels, _), label in tiles:
            name = tile_name(*selection.grid.box(number)[:2])
            # Lossless, so that a model trains on the very pixels that `pcir slide` will show it.
            Image.fromarray(pixels).save(new / name, compress_level=1)
            if label is not None:
                labels[name] = int(label)
        if labels:
            write_json(new / TILE_LABELS, labels)
        found = {"skipped": +selection.skipped, "versions": library_versions()}
        write_json(new / TILES_RECORD, record | found)


def _check_scale(out: Path, tiling: _Tiling) -> None:
    """A model is trained at one scale and under one ICC policy, so a folder holds one."""
    for path in out.glob(f"[!.]*/{TILES_RECORD}"):
        record = _read_record(path)
        found = record["mpp"], record["tile_size"], record.get("icc", "ignore")
        if found != (tiling.mpp, tiling.tile_size, tiling.icc):
            raise InputError(
                f"{out} holds tiles cut with --mpp {found[0]} --tile-size {found[1]} "
                f"--icc {found[2]}. Use the same, or choose another --out."
            )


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


def _check_same_settings(slide: Slide, folder: Path, wanted: dict[str, Any]) -> None:
    if not (folder / TILES_RECORD).exists() and not tiles_in(folder):
        raise InputError(
            f"{folder} exists and holds no tiles. If it has results of `pcir slide`, choose "
            "another --out. Otherwise delete it."
        )
    earlier = _read_record(folder / TILES_RECORD)
    # Readers differ in the last digits of a resolution.
    if np.allclose(earlier.get("slide_mpp", 0), wanted["slide_mpp"], rtol=1e-5):
        earlier["slide_mpp"] = wanted["slide_mpp"]
    for key, words in _SETTINGS.items():
        if earlier.get(key) != wanted[key]:
            raise InputError(
                f"{slide.path} was cut before with {words}. To cut it again, delete {folder} and "
                f"its rows in {MANIFEST}, or choose another --out."
            )


def _read_record(path: Path) -> dict[str, Any]:
    record = read_json(path, FORMAT_VERSION)
    if not record.keys() >= {"format_version", "mpp", "tile_size"}:
        raise InputError(f"{path} is missing or damaged. Delete its folder and cut it again.")
    return record
