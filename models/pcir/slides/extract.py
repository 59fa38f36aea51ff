"""Extracting slides' tiles into a folder of patches to train on."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from PIL import Image

from pcir import storage
from pcir.batch.output import check_folder
from pcir.batch.tables import Cell
from pcir.data import MANIFEST, TILES_RECORD, Declared, Labels, Manifest, site_name
from pcir.data.conventions import parse_name
from pcir.data.manifest import check_spelling
from pcir.display import data_frame
from pcir.errors import InputError
from pcir.imaging.decode import MAX_SIDE
from pcir.provenance import library_versions
from pcir.slides.readers import RESAMPLING, IccPolicy
from pcir.slides.resolution import check_mpp
from pcir.slides.results.records import ANY_SLIDE, Record, folder_name, write_table
from pcir.slides.selection import TileSelection
from pcir.slides.sources import Slides, SlideSource, list_slides
from pcir.slides.tiling.grid import Grid
from pcir.storage import atomic_folder, changed_inputs, read_record, write_record, writer_lock

log = logging.getLogger(__name__)

MIN_TILE_SIZE = 16
FORMAT_VERSION = 3
LABELS = "labels.json"  # In a slide's folder, it has 0 or 1 for each labelled tile.
_COLUMNS = ["path", "site", "slide", "x", "y", "mpp", "patient", "label", "slide_label", "split"]


@dataclass(frozen=True)
class TiledSlide:
    """What `tile` did with one slide. If it failed, it has no `folder`, and `message` says why."""

    path: str
    folder: str | None = None
    tiles: int = 0
    is_new: bool = False
    message: str | None = None


class TiledSlides(list[TiledSlide]):
    """What `tile` did with each slide."""

    def to_pandas(self) -> Any:
        """Return a DataFrame with a row for each slide."""
        return data_frame(map(vars, self))


def tile(
    slides: Slides,
    out: str | os.PathLike[str],
    *,
    mpp: float,
    site: str | None = None,
    tile_size: int = 96,
    max_tiles: int | None = None,
    slide_mpp: float | None = None,
    icc: IccPolicy = "ignore",
    **reading: Any,
) -> TiledSlides:
    """Cut slides into PNG tiles, and list all the tiles in `out` in its `manifest.csv`.

    A slide that cannot be read stops no other, and one that is there already is not cut again.
    The keywords are the options of `pcir tile`. `reading` has those that say how to read `slides`:
    `normal`, `all_normal`, `layout`, `columns`, `encoding`, `slide_folder` and `annotations`.
    """
    check_mpp(mpp, "--mpp")
    check_mpp(slide_mpp, "--slide-mpp")
    if not MIN_TILE_SIZE <= tile_size <= MAX_SIDE or (max_tiles is not None and max_tiles < 1):
        raise InputError(
            f"Give a --tile-size from {MIN_TILE_SIZE} to {MAX_SIDE}, and a --max-tiles from 1."
        )
    out, declared = Path(out), Declared(**reading)
    labels = Labels(declared.normal, keeps_words=True)
    listed = list_slides(slides, declared, site=site, mpp=slide_mpp, labels=labels)
    diagnoses = {s: s.whole_label(declared.all_normal) for s in [*listed.slides, *listed.unlisted]}
    check_folder(out)
    storage.refuse_overwrite(out / MANIFEST, listed.files)
    _migrate(out)
    scale: Record = {"mpp": mpp, "tile_size": tile_size, "icc": icc}
    _check_fit(out, scale, {source.site for source in listed.slides})
    done = TiledSlides()
    try:
        for source, diagnosis in diagnoses.items():
            inputs = {**scale, "max_tiles": max_tiles, "site": source.site, "diagnosis": diagnosis}
            try:
                done.append(_extract(source, inputs, labels, out))
            except InputError as error:
                done.append(TiledSlide(source.path, message=str(error)))
    finally:
        _check_fit(out, scale, set())  # Another run may have begun at the same time.
        _write_manifest(out)
    return done


def _extract(source: SlideSource, inputs: Record, labels: Labels, out: Path) -> TiledSlide:
    """Make the slide's folder, whole or not at all, unless the same inputs have made it before."""
    with source.open_whole(inputs["icc"]) as (slide, drawn), writer_lock(out / slide.fingerprint):
        inputs |= {"annotations_sha256": drawn.digest, "normal": sorted(labels.normal) or None}
        record = {"format_version": FORMAT_VERSION, **slide.describe(), **inputs}
        record |= {"slide": source.slide or folder_name(slide), "patient": None, "split": None}
        listing = {key: value for key in ("patient", "split") if (value := getattr(source, key))}
        for folder, earlier in _slide_records(out, f"[!.]*-{slide.fingerprint}").items():
            changed = changed_inputs(earlier := record | earlier, inputs)
            # A copy is the same slide, and must not be on both sides of a split. Only with an id
            # and annotations of its own is it another, as where a file holds several.
            if "annotations_sha256" in changed and source.slide not in (None, earlier["slide"]):
                continue
            # Readers differ in the last digits of a resolution.
            changed += ["slide_mpp"] * (not np.allclose(earlier["slide_mpp"], slide.mpp, 1e-5))
            if changed:
                raise InputError(
                    f"{source.path} was cut before with another {' and '.join(changed)}. To cut it "
                    f"again, delete {folder}, or choose another --out."
                )
            write_record(folder / TILES_RECORD, earlier | listing)
            return TiledSlide(source.path, folder.name, len(_tiles_in(folder)))
        grid = Grid.over(slide, inputs["tile_size"], inputs["mpp"])
        selection = TileSelection(grid, drawn, inputs["diagnosis"], labels)
        folder = out / folder_name(slide, source.slide)
        _write_tiles(folder, selection, record | listing)
        return TiledSlide(source.path, folder.name, len(_tiles_in(folder)), is_new=True)


def _write_tiles(folder: Path, selection: TileSelection, record: Record) -> None:
    labels, limit = dict[str, int](), record["max_tiles"]
    with atomic_folder(folder, durable=False) as new, closing(selection.tiles(limit)) as tiles:
        for tile, label in tiles:
            x, y, *_ = selection.grid.box(tile.number)
            labels |= {} if label is None else {f"{x}_{y}.png": int(label)}
            # It is lossless, so that a model trains on the very pixels that it will be shown.
            Image.fromarray(tile.pixels).save(new / f"{x}_{y}.png", compress_level=1)
        write_record(new / LABELS, labels)
        found = {"slide_label": selection.diagnosis, "skipped": +selection.skipped}
        write_record(new / TILES_RECORD, record | found | {"versions": library_versions()})


def _check_fit(out: Path, scale: Record, sites: set[str]) -> None:
    """A model is trained at one scale and under one ICC policy, so a folder holds one."""
    spellings: dict[str, str] = {}
    records = _slide_records(out).values()
    if sites and any(record.get("resampling") != RESAMPLING for record in records):
        log.warning("%s has tiles that an earlier release resampled a little differently.", out)
    for record in records:
        if changed_inputs(record := {"icc": "ignore"} | record, scale):
            raise InputError(
                f"{out} holds tiles cut with --mpp {record['mpp']} --tile-size "
                f"{record['tile_size']} --icc {record['icc']}. Use the same, or another --out."
            )
        check_spelling(record.get("site", ""), spellings)
    for site in sorted(sites):
        check_spelling(site, spellings)
        if (read := site_name(parse_name(site, "site"))) != site:
            raise InputError(f'In a manifest, site "{site}" is read as "{read}". Choose another.')


def _slide_records(out: Path, folders: str = ANY_SLIDE) -> dict[Path, Record]:
    """Return the record of how each slide was cut, by its folder."""
    records = {f: read_record(f / TILES_RECORD, FORMAT_VERSION) for f in sorted(out.glob(folders))}
    for folder, record in records.items():
        if "tile_size" not in record:
            raise InputError(
                f"{folder / TILES_RECORD} is missing or damaged. If the folder has results of "
                "`pcir slide`, choose another --out. Otherwise delete it, and cut the slide again."
            )
    return records


def _migrate(out: Path) -> None:
    """Move into the records what formats 1 and 2 kept only in the manifest."""
    old = {f.name: record for f, record in _slide_records(out).items() if "site" not in record}
    for entry in Manifest(out / MANIFEST) if old and (out / MANIFEST).exists() else ():
        # A Windows path takes either slash, as the manifest's reader does.
        if record := old.pop(name := PureWindowsPath(entry.path).parent.name, None):
            record |= {key: getattr(entry, key) for key in ("site", "patient", "split")}
            record |= {"slide": entry.slide or name, "format_version": FORMAT_VERSION}
            write_record(out / name / TILES_RECORD, record)


def _write_manifest(out: Path) -> None:
    """List the tiles of every slide in the folder. A manifest that was edited is kept aside."""
    with writer_lock(out / MANIFEST):
        # An earlier format's slide that had no rows has no site, and waits to be given again.
        if records := {f: record for f, record in _slide_records(out).items() if "site" in record}:
            rows = (row for folder, record in records.items() for row in _rows(folder, record))
            write_table(out / MANIFEST, _COLUMNS, rows, {"format_version": FORMAT_VERSION})


def _rows(folder: Path, record: Record) -> Iterator[list[Cell]]:
    labels = read_record(folder / LABELS, FORMAT_VERSION)
    diagnosis = record.get("slide_label", record.get("diagnosis"))
    record = record | {"slide_label": None if diagnosis is None else int(diagnosis)}
    for y, x, name in _tiles_in(folder):
        tile = {"path": f"{folder.name}/{name}", "x": x, "y": y, "label": labels.get(name)}
        yield [tile.get(column, record.get(column)) for column in _COLUMNS]


def _tiles_in(folder: Path) -> list[tuple[int, int, str]]:
    """Each tile's y, x and name."""
    names = filter(None, (re.fullmatch(r"(\d+)_(\d+)\.png", f.name) for f in folder.iterdir()))
    return sorted((int(name[2]), int(name[1]), name[0]) for name in names)
