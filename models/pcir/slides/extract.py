"""Extracting slides' tiles into a folder of patches to train on."""

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from PIL import Image

from pcir import data, storage
from pcir.batch.output import check_folder
from pcir.data import MANIFEST, TILES_RECORD, Labels
from pcir.data.conventions import parse_name
from pcir.display import data_frame
from pcir.errors import InputError
from pcir.imaging.decode import MAX_SIDE
from pcir.provenance import library_versions
from pcir.slides.patches import select_tiles
from pcir.slides.readers import RESAMPLING, IccPolicy
from pcir.slides.resolution import check_mpp
from pcir.slides.results.records import ANY_SLIDE, Record, folder_name, write_table
from pcir.slides.sources import Slides, SlideSource, list_slides
from pcir.storage import atomic_folder, changed_inputs, read_record, write_record, writer_lock

FORMAT_VERSION = 3
LABELS = "labels.json"  # In a slide's folder, it has each tile's label as it was cut.
EDITS = "edits.json"  # It has the cells that the user changed for each tile, or null for no row.
_EDITABLE = ["site", "slide", "patient", "label", "slide_label", "split"]
_COLUMNS = ["path", *_EDITABLE[:2], "x", "y", "mpp", *_EDITABLE[2:]]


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
    force: bool = False,
    **reading: Any,
) -> TiledSlides:
    """Cut slides into PNG tiles, and list all the tiles in `out` in its `manifest.csv`.

    A slide that cannot be read stops no other, and one that is there already is not cut again.
    The keywords are the options of `pcir tile`. `reading` has those that say how to read `slides`:
    `normal`, `all_normal`, `layout`, `columns`, `encoding`, `slide_folder` and `annotations`.
    """
    check_mpp(mpp, "--mpp")
    check_mpp(slide_mpp, "--slide-mpp")
    if not 16 <= tile_size <= MAX_SIDE or (max_tiles is not None and max_tiles < 1):
        raise InputError(f"Give a --tile-size from 16 to {MAX_SIDE}, and a --max-tiles from 1.")
    out, declared = Path(out), data.Declared(**reading)
    labels = Labels(declared.normal, keeps_words=True)
    listed = list_slides(slides, declared, site=site, mpp=slide_mpp, labels=labels)
    diagnoses = {s: s.whole_label(declared.all_normal) for s in [*listed.slides, *listed.unlisted]}
    check_folder(out)
    storage.refuse_overwrite(out / MANIFEST, listed.files)
    scale: Record = {"mpp": mpp, "tile_size": tile_size, "icc": icc}
    earlier, spellings = _write_manifest(out, scale), dict[str, str]()
    if not force and any(map(_has_other_pixels, earlier)):
        raise InputError(
            f"An earlier release resampled the tiles in {out} differently, and a model could learn "
            "that in place of the lesion. Cut all slides into another --out, or add --force."
        )
    for name in [*(record["site"] for record in earlier), *(s.site for s in listed.slides)]:
        data.check_spelling(name, spellings)
        if (read := data.site_name(parse_name(name, "site"))) != name:
            raise InputError(f'In a manifest, site "{name}" is read as "{read}". Choose another.')
    done = TiledSlides()
    try:
        for source, diagnosis in diagnoses.items():
            inputs = {**scale, "max_tiles": max_tiles, "site": source.site, "diagnosis": diagnosis}
            try:
                folder, is_new = _extract(source, inputs, labels, out)
                count = len(list(_rows(folder, {})))
                done.append(TiledSlide(source.path, folder.name, count, is_new))
            except InputError as error:
                done.append(TiledSlide(source.path, message=str(error)))
    finally:
        _write_manifest(out, scale)
    return done


def _extract(source: SlideSource, inputs: Record, labels: Labels, out: Path) -> tuple[Path, bool]:
    """Make the slide's folder, whole or not at all, unless the same inputs have made it before."""
    opened = source.open(inputs["icc"], inputs["tile_size"], inputs["mpp"])
    with opened as (grid, drawn), writer_lock(out / (slide := grid.slide).fingerprint):
        inputs |= {"annotations_sha256": drawn.digest, "normal": sorted(labels.normal) or None}
        listing = {key: value for key in ("patient", "split") if (value := getattr(source, key))}
        for folder in sorted(out.glob(f"[!.]*-{slide.fingerprint}")):
            earlier: Record = {**dict.fromkeys(inputs), "site": source.site}
            earlier |= _read_record(folder, {})
            changed = changed_inputs(earlier, inputs)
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
            return folder, False
        folder, known, skipped = out / folder_name(slide, source.slide), {}, Counter[str]()
        labelled, diagnosis = drawn.label_tiles(grid, inputs["diagnosis"], labels, skipped)
        tiles = select_tiles(grid, labelled, skipped, inputs["max_tiles"])
        with atomic_folder(folder, durable=False) as new, closing(tiles):
            for tile, label in tiles:
                x, y, *_ = grid.box(tile.number)
                known[name := f"{x}_{y}.png"] = label
                # It is lossless, so that a model trains on the very pixels that it will be shown.
                Image.fromarray(tile.pixels).save(new / name, compress_level=1)
            write_record(new / LABELS, known)
            record = {"format_version": FORMAT_VERSION, "slide": source.slide or folder.name}
            record |= {**slide.describe(), **inputs, **listing, "slide_label": diagnosis}
            record |= {"skipped": +skipped, "versions": library_versions()}
            write_record(new / TILES_RECORD, record)
        return folder, True


def _read_record(folder: Path, scale: Record) -> Record:
    """A model is trained at one scale and under one ICC policy, so all slides must have `scale`."""
    record = {"icc": "ignore"} | read_record(folder / TILES_RECORD, FORMAT_VERSION)
    if "tile_size" not in record:
        raise InputError(
            f"{folder / TILES_RECORD} is missing or damaged. If the folder has results of "
            "`pcir slide`, choose another --out. Otherwise delete it, and cut the slide again."
        )
    if changed_inputs(record, scale):
        raise InputError(
            f"{folder.parent} holds tiles cut with --mpp {record['mpp']} --tile-size "
            f"{record['tile_size']} --icc {record['icc']}. Use the same, or another --out."
        )
    return record


def _has_other_pixels(record: Record) -> bool:
    """Every release reads a tile alike if it spans its side times a power of two on the slide."""
    side, mpp = record["tile_size"], record["mpp"]
    octaves = [math.log2(round(side * mpp / own) / side) for own in record["slide_mpp"]]
    return record.get("resampling") != RESAMPLING and any(n % 1 or n < 0 for n in octaves)


def _write_manifest(out: Path, scale: Record) -> list[Record]:
    """List the tiles of every slide in the folder, and return those slides' records."""
    with writer_lock(manifest := out / MANIFEST):
        records = {folder: _read_record(folder, scale) for folder in sorted(out.glob(ANY_SLIDE))}
        written = read_record(manifest.with_suffix(".json"), FORMAT_VERSION)
        digest = manifest.is_file() and storage.file_digest(manifest)
        if records and digest and digest not in written.get("table_sha256", []):
            _record_edits(manifest, records, written.get("slides", []))
        # An earlier format's slide that had no rows has no site, and waits to be given again.
        records = {folder: record for folder, record in records.items() if "site" in record}
        if records or written:
            rows = (row for folder, record in records.items() for row in _rows(folder, record))
            listed = {"format_version": FORMAT_VERSION, "slides": [f.name for f in records]}
            write_table(manifest, _COLUMNS, rows, listed)
        return list(records.values())


def _record_edits(manifest: Path, records: dict[Path, Record], listed: list[str]) -> None:
    """Move into the slides' folders what only the manifest says, so that no old label returns."""
    said: dict[str, dict[str, Record]] = defaultdict(dict)
    try:
        for _, written, facts in data.Manifest(manifest, labels=Labels()):
            path = PureWindowsPath(written)  # It takes either slash, as the reader does.
            said[path.parent.name][path.name] = {key: facts.get(key) for key in _EDITABLE}
    except InputError as error:
        raise InputError(
            f"{manifest} was edited, and the edits cannot be kept. Save it in UTF-8 with the usual "
            f"headings and labels, or move it away to drop them. The cause: {error}"
        ) from None
    for folder, record in records.items():
        if (rows := said.get(folder.name, {})) or (said and folder.name in listed):
            edits = {
                name: rows.get(name) and dict(rows[name].items() - row.items())
                for name, row in _rows_as_cut(folder, record)
            }
            write_record(folder / EDITS, edits)
        if rows and "site" not in record:  # Formats 1 and 2 had it only in the manifest.
            record |= {"site": rows.popitem()[1]["site"], "format_version": FORMAT_VERSION}
            write_record(folder / TILES_RECORD, record)


def _rows(folder: Path, record: Record) -> Iterator[list[Any]]:
    edits = read_record(folder / EDITS, FORMAT_VERSION)
    for name, row in _rows_as_cut(folder, record):
        if (cells := edits.get(name, {})) is not None:
            yield [int(cell) if isinstance(cell, bool) else cell for cell in (row | cells).values()]


def _rows_as_cut(folder: Path, record: Record) -> Iterator[tuple[str, Record]]:
    labels = read_record(folder / LABELS, FORMAT_VERSION)
    names = filter(None, (re.fullmatch(r"(\d+)_(\d+)\.png", f.name) for f in folder.iterdir()))
    for y, x, name in sorted((int(name[2]), int(name[1]), name[0]) for name in names):
        tile = {"path": f"{folder.name}/{name}", "x": x, "y": y, "label": labels.get(name)}
        yield name, {column: tile.get(column, record.get(column)) for column in _COLUMNS}
