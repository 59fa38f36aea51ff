"""The manifest of a folder of tiles. It is only ever added to, so the user's edits are kept."""

import csv
import json
import logging
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path, PureWindowsPath

from pcir.data.labels import quoted
from pcir.data.manifest import open_manifest
from pcir.data.open import MANIFEST
from pcir.data.scale import TILES_RECORD
from pcir.errors import InputError
from pcir.slides.sources.source import SlideSource
from pcir.storage import atomic_file, writer_lock

log = logging.getLogger(__name__)

TILE_LABELS = "labels.json"  # In a slide's folder: 0 or 1 for each labelled tile.
_COLUMNS = ["path", "site", "slide", "x", "y", "mpp"]


def listed_sites(manifest: Path) -> dict[str, str]:
    """Return the site of each folder that has a row. By path, as slides may have been renamed."""
    if not manifest.exists() or not _has_rows(manifest):
        return {}
    # A Windows path takes either slash, as the manifest's reader does.
    rows = open_manifest(manifest, labels=None)
    return {PureWindowsPath(row.path).parent.name: row.site for row in rows}


def check_addition(out: Path, sources: Sequence[SlideSource]) -> None:
    """Try rows on a copy, so that a site or a manifest is refused before any slide is cut."""
    sites = dict(enumerate(dict.fromkeys(source.site for source in sources)))
    rows = [{"path": f"probe{n}/probe.png", "site": s, "slide": "probe"} for n, s in sites.items()]
    with tempfile.TemporaryDirectory(prefix=".pcir-", dir=out) as folder:
        _extend(out / MANIFEST, Path(folder, MANIFEST), rows, _optional_columns(sources))
        try:
            read_back = listed_sites(Path(folder, MANIFEST))
        except InputError as error:
            raise InputError(str(error).replace(folder, str(out))) from None
    for number, site in sites.items():
        if (found := read_back[f"probe{number}"]) != site:
            raise InputError(f'In a manifest, site "{site}" is read as "{found}". Choose another.')


def add_slides(out: Path, folders: Mapping[str, SlideSource]) -> None:
    """Add the tiles in each of these folders, unless the manifest has rows for it already."""
    manifest = out / MANIFEST
    with writer_lock(manifest):
        listed = listed_sites(manifest)
        new = {n: source for n, source in folders.items() if n not in listed and tiles_in(out / n)}
        if not new:
            return
        rows = (row for name, source in new.items() for row in _rows(out / name, source))
        with atomic_file(manifest) as temporary:
            _extend(manifest, temporary, rows, _optional_columns(list(new.values())))
        if "split" in _header(manifest) and not all(source.split for source in new.values()):
            log.warning(
                "The new rows of %s have no split, so `pcir train` may leave them out. "
                'Fill in "split".',
                manifest,
            )


def tiles_in(folder: Path) -> list[tuple[int, int]]:
    """Return the x and y of each tile in a slide's folder, row by row."""
    corners = (tile.stem.partition("_") for tile in folder.glob("*_*.png"))
    found = [(int(x), int(y)) for x, _, y in corners if x.isdecimal() and y.isdecimal()]
    return sorted(found, key=lambda corner: corner[::-1])


def tile_name(x: int, y: int) -> str:
    """Return the name of the file of the tile whose corner is at (x, y)."""
    return f"{x}_{y}.png"


def _optional_columns(sources: Sequence[SlideSource]) -> list[str]:
    """The columns without which something that SLIDES says would be lost."""
    is_needed = {
        "patient": any(source.patient for source in sources),
        "label": any(source.diagnosis or source.annotations for source in sources),
        "split": any(source.split for source in sources),
    }
    return [column for column, needed in is_needed.items() if needed]


def _rows(folder: Path, source: SlideSource) -> Iterable[Mapping[str, object]]:
    record = json.loads((folder / TILES_RECORD).read_bytes())
    has_labels = (folder / TILE_LABELS).exists()
    labels = json.loads((folder / TILE_LABELS).read_bytes()) if has_labels else {}
    known = {"site": source.site, "patient": source.patient, "split": source.split}
    known |= {"slide": source.slide or folder.name, "mpp": record["mpp"]}
    for x, y in tiles_in(folder):
        name = tile_name(x, y)
        yield {"path": f"{folder.name}/{name}", "x": x, "y": y, "label": labels.get(name), **known}


def _extend(
    manifest: Path, copy: Path, rows: Iterable[Mapping[str, object]], needed: Sequence[str]
) -> None:
    """Write the manifest's bytes and then the rows to `copy`."""
    if manifest.exists():
        columns = _header(manifest)
        if missing := [column for column in needed if column not in columns]:
            raise InputError(
                f"{manifest} has no column {quoted(missing)}, which these slides need. "
                "Add it to the header, or choose another --out."
            )
        shutil.copy(manifest, copy)
        with copy.open("rb") as old:
            old.seek(-1, 2)
            opening = "" if old.read() in b"\r\n" else "\r\n"
    else:
        columns = [*_COLUMNS, *needed]
        opening = ",".join(columns) + "\r\n"
    with copy.open("a", encoding="utf-8", newline="") as file:
        file.write(opening)
        csv.DictWriter(file, columns, extrasaction="ignore").writerows(rows)


def _has_rows(manifest: Path) -> bool:
    """A spreadsheet leaves commas where rows were deleted."""
    with manifest.open(encoding="utf-8", errors="replace") as lines:
        return any(line.strip(', \t\n"') for line in islice(lines, 1, None))


def _header(manifest: Path) -> list[str]:
    try:
        with manifest.open(encoding="utf-8-sig", newline="") as file:
            header = next(csv.reader([file.readline()]))
            while file.read(1 << 20):  # Rows in UTF-8 must not be added to another encoding.
                pass
    except (UnicodeDecodeError, csv.Error):
        header = []
    columns = [heading.strip().casefold() for heading in header]
    if not {"path", "site", "slide"} <= set(columns):
        raise InputError(
            f"{manifest} cannot be added to. Save it as UTF-8 with commas and the columns path, "
            "site and slide, or choose another --out."
        )
    return columns
