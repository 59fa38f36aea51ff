"""Extracting slides' tiles into a folder of patches to train on."""

import logging
import os
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import numpy as np
from PIL import Image

from pcir.batch.output import check_folder
from pcir.data import MANIFEST, TILES_RECORD, Declared, Labels, Normal, site_name
from pcir.data.conventions import parse_name
from pcir.data.manifest import check_spelling
from pcir.display import data_frame
from pcir.errors import InputError
from pcir.imaging.decode import MAX_SIDE
from pcir.provenance import library_versions
from pcir.slides import tile_folder
from pcir.slides.annotations import read_annotations
from pcir.slides.readers import IccPolicy, Slide
from pcir.slides.resolution import check_mpp
from pcir.slides.results.records import Record, folder_name
from pcir.slides.selection import TileSelection
from pcir.slides.sources import Reading, Slides, SlideSource, list_slides
from pcir.slides.tiling.grid import Grid
from pcir.storage import atomic_folder, refuse_overwrite, write_record, writer_lock

if TYPE_CHECKING:
    from pandas import DataFrame

log = logging.getLogger(__name__)

MIN_TILE_SIZE = 16

# What must be the same for a slide's earlier tiles to stand, and what a user calls it.
_SETTINGS = {
    "site": "another site",
    "slide_mpp": "another µm per pixel",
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
    all_normal: bool = False,
    **reading: Unpack[Reading],
) -> TiledSlides:
    """Cut slides into PNG tiles, and list all the tiles in `out` in its `manifest.csv`.

    Artefacts are left out, and so is the rest of a slide whose lesions are outlined. A slide that
    cannot be read stops no other, and one that is there already is not cut again.

    Args:
        slides: Files, folders and slide manifests, or a data frame with a manifest's columns.
        out: The folder for the tiles.
        mpp: µm per pixel of the tiles.
        site: Every slide's, whatever a manifest says.
        tile_size: A tile's side in pixels.
        max_tiles: At most this many tiles of each label from a slide, spread evenly.
        slide_mpp: The µm per pixel of the slides whose files do not record it.
        normal: The normal classes, among diagnoses and annotations.
        icc: "srgb" converts slides by their ICC profiles.
        all_normal: Every slide is normal. Otherwise one with no diagnosis is unknown.
        **reading: `layout`, `columns`, `encoding`, `slide_folder` and `annotations`.
    """
    check_mpp(mpp, "--mpp")
    check_mpp(slide_mpp, "--slide-mpp")
    if not MIN_TILE_SIZE <= tile_size <= MAX_SIDE or (max_tiles is not None and max_tiles < 1):
        raise InputError(
            f"Give a --tile-size from {MIN_TILE_SIZE} to {MAX_SIDE}, and a --max-tiles from 1."
        )
    out, tiling = Path(out), _Tiling(mpp, tile_size, max_tiles, icc)
    labels = Labels(normal, keeps_words=True)
    listed = list_slides(slides, Declared(**reading), site=site, mpp=slide_mpp, labels=labels)
    diagnoses = [source.whole_label(all_normal=all_normal) for source in listed.slides]
    check_folder(out)
    refuse_overwrite(out / MANIFEST, listed.files)
    tile_folder.migrate(out)
    _check_fit(out, tiling, {source.site for source in listed.slides})
    done = TiledSlides()
    try:
        for source, diagnosis in zip(listed.slides, diagnoses, strict=True):
            try:
                done.append(_extract(source, diagnosis, labels, out, tiling))
            except InputError as error:
                done.append(TiledSlide(source.path, message=str(error)))
    finally:
        _check_fit(out, tiling, set())  # Another run may have begun at the same time.
        tile_folder.write_manifest(out)
    done += [TiledSlide(source.path, message=source.problem) for source in listed.unlisted]
    return done


def _extract(
    source: SlideSource, diagnosis: bool | None, labels: Labels, out: Path, tiling: _Tiling
) -> TiledSlide:
    """Make the slide's folder, whole or not at all, unless the same call has made it before."""
    if source.box is not None:
        raise InputError(
            f"{source.path} names one tile. Give this manifest to `pcir train` itself."
        )
    with source.open(tiling.icc) as slide, writer_lock(out / slide.fingerprint):
        annotations = read_annotations(source.annotations, slide)
        record = {
            "format_version": tile_folder.FORMAT_VERSION,
            "slide": source.slide or folder_name(slide),
            **{"site": source.site, "patient": source.patient, "split": source.split},
            **slide.describe(),
            **vars(tiling),
            "diagnosis": diagnosis,
            "annotations_sha256": annotations.digest,
            "normal": sorted(labels.normal) or None,
        }
        folder = _folder_of(slide, source, annotations.digest, out)
        if is_new := not folder.exists():
            grid = Grid.over(slide, tiling.tile_size, tiling.mpp)
            selection = TileSelection(grid, annotations, diagnosis, labels)
            _write_tiles(folder, selection, tiling.max_tiles, record)
        else:
            _update(folder, source, record)
    if not (tiles := len(tile_folder.tiles_in(folder))):
        log.warning("%s has no usable tissue, so it gives no tiles.", source.path)
    return TiledSlide(source.path, folder.name, tiles, is_new)


def _folder_of(slide: Slide, source: SlideSource, annotations: str | None, out: Path) -> Path:
    """A copy is the same slide, and must not be on both sides of a split.

    Only with an id and annotations of its own is it another, as where a file holds several.
    """
    for folder in sorted(out.glob(f"[!.]*-{slide.fingerprint}")):
        record = tile_folder.slide_record(folder)
        is_same_part = record.get("annotations_sha256") == annotations
        if is_same_part or source.slide in (None, record.get("slide")):
            return folder
    return out / folder_name(slide, source.slide)


def _write_tiles(folder: Path, selection: TileSelection, limit: int | None, record: Record) -> None:
    labels = {}
    with atomic_folder(folder, durable=False) as new, closing(selection.tiles(limit)) as tiles:
        for tile, label in tiles:
            name = tile_folder.tile_name(*selection.grid.box(tile.number)[:2])
            # It is lossless, so that a model trains on the very pixels that it will be shown.
            Image.fromarray(tile.pixels).save(new / name, compress_level=1)
            if label is not None:
                labels[name] = int(label)
        if labels:
            write_record(new / tile_folder.TILE_LABELS, labels)
        found = {"slide_label": selection.is_anomalous, "skipped": +selection.skipped}
        write_record(new / TILES_RECORD, record | found | {"versions": library_versions()})


def _update(folder: Path, source: SlideSource, wanted: Record) -> None:
    """Take a slide's first diagnosis, patient or split, and refuse what would change its tiles."""
    earlier = tile_folder.slide_record(folder)
    kept = ("slide", "site", "patient", "split")
    record = {key: wanted[key] for key in kept} | {"slide_label": wanted["diagnosis"]} | earlier
    if record.get("diagnosis") is None and not record.get("annotations_sha256"):
        record |= dict.fromkeys(["diagnosis", "slide_label"], wanted["diagnosis"])
    # Readers differ in the last digits of a resolution.
    if np.allclose(record.get("slide_mpp", 0), wanted["slide_mpp"], rtol=1e-5):
        wanted["slide_mpp"] = record["slide_mpp"]
    for key, words in _SETTINGS.items():
        if record.get(key) != wanted[key]:
            raise InputError(
                f"{source.path} was cut before with {words}. To cut it again, delete {folder}, or "
                "choose another --out."
            )
    record |= {key: wanted[key] for key in ("format_version", "patient", "split") if wanted[key]}
    if record != earlier:
        write_record(folder / TILES_RECORD, record)


def _check_fit(out: Path, tiling: _Tiling, sites: set[str]) -> None:
    """A model is trained at one scale and under one ICC policy, so a folder holds one."""
    spellings: dict[str, str] = {}
    for record in tile_folder.slide_records(out).values():
        found = record["mpp"], record["tile_size"], record.get("icc", "ignore")
        if found != (tiling.mpp, tiling.tile_size, tiling.icc):
            raise InputError(
                f"{out} holds tiles cut with --mpp {found[0]} --tile-size {found[1]} "
                f"--icc {found[2]}. Use the same, or choose another --out."
            )
        check_spelling(record.get("site", ""), spellings)
    for site in sorted(sites):
        check_spelling(site, spellings)
        if (read := site_name(parse_name(site, "site"))) != site:
            raise InputError(f'In a manifest, site "{site}" is read as "{read}". Choose another.')
