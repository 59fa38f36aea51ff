"""A folder of tiles: each slide's record, and the manifest that is written afresh from them."""

from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

from pcir.batch.tables import Cell
from pcir.data import MANIFEST, TILES_RECORD, Manifest
from pcir.errors import InputError
from pcir.slides.results.records import ANY_SLIDE, Record, write_table
from pcir.storage import read_record, write_record, writer_lock

FORMAT_VERSION = 3
TILE_LABELS = "labels.json"  # In a slide's folder, it has 0 or 1 for each labelled tile.
_COLUMNS = ["path", "site", "slide", "x", "y", "mpp", "patient", "label", "slide_label", "split"]


def tile_name(x: int, y: int) -> str:
    """Return the name of the file of the tile whose corner is at (x, y)."""
    return f"{x}_{y}.png"


def tiles_in(folder: Path) -> list[tuple[int, int]]:
    """Return the x and y of each tile in a slide's folder, row by row."""
    corners = (tile.stem.partition("_") for tile in folder.glob("*_*.png"))
    found = [(int(x), int(y)) for x, _, y in corners if x.isdecimal() and y.isdecimal()]
    return sorted(found, key=lambda corner: corner[::-1])


def slide_record(folder: Path) -> Record:
    """Return the record of how a slide was cut."""
    record = read_record(folder / TILES_RECORD, FORMAT_VERSION)
    if not record.keys() >= {"format_version", "mpp", "tile_size"}:
        raise InputError(
            f"{folder / TILES_RECORD} is missing or damaged. If the folder has results of "
            "`pcir slide`, choose another --out. Otherwise delete it, and cut the slide again."
        )
    return record


def slide_records(out: Path) -> dict[Path, Record]:
    """Return the record in each slide's folder."""
    folders = (path.parent for path in sorted(out.glob(f"{ANY_SLIDE}/{TILES_RECORD}")))
    return {folder: slide_record(folder) for folder in folders}


def migrate(out: Path) -> None:
    """Move into the records what formats 1 and 2 kept only in the manifest."""
    with writer_lock(out / MANIFEST):
        old = {f.name: r for f, r in slide_records(out).items() if r["format_version"] < 3}
        if not old or not (out / MANIFEST).exists():
            return
        for entry in Manifest(out / MANIFEST):
            # A Windows path takes either slash, as the manifest's reader does.
            if record := old.pop(name := PureWindowsPath(entry.path).parent.name, None):
                record |= {key: getattr(entry, key) for key in ("site", "patient", "split")}
                record |= {"slide": entry.slide or name, "slide_label": record.get("diagnosis")}
                write_record(out / name / TILES_RECORD, record | {"format_version": FORMAT_VERSION})


def write_manifest(out: Path) -> None:
    """List the tiles of every slide in the folder. A manifest that was edited is kept aside."""
    with writer_lock(out / MANIFEST):
        # An earlier format's slide that had no rows has no site, and waits to be given again.
        if records := {f: record for f, record in slide_records(out).items() if "site" in record}:
            rows = (row for folder, record in records.items() for row in _rows(folder, record))
            write_table(out / MANIFEST, _COLUMNS, rows, {"format_version": FORMAT_VERSION})


def _rows(folder: Path, record: Record) -> Iterator[list[Cell]]:
    labels = read_record(folder / TILE_LABELS, FORMAT_VERSION)
    diagnosis = None if record["slide_label"] is None else int(record["slide_label"])
    for x, y in tiles_in(folder):
        name = tile_name(x, y)
        tile = {"path": f"{folder.name}/{name}", "x": x, "y": y, "label": labels.get(name)}
        cells = record | tile | {"slide_label": diagnosis}
        yield [cells[column] for column in _COLUMNS]
