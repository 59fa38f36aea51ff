"""The manifest of a folder of tiles. It is only ever added to, so the user's edits are kept."""

import csv
import logging
import shutil
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path, PureWindowsPath

from pcir.data.manifest import open_manifest
from pcir.data.open import MANIFEST
from pcir.errors import InputError
from pcir.slides.drafts import drafting
from pcir.storage import atomic_file

log = logging.getLogger(__name__)

_COLUMNS = ["path", "site", "slide", "x", "y"]


def listed_sites(manifest: Path) -> dict[str, str]:
    """The site of each folder that has a row. By path, since the user may have renamed slides."""
    if not manifest.exists() or not _has_rows(manifest):
        return {}
    # A Windows path takes either slash, as the manifest's reader does.
    return {PureWindowsPath(row.path).parent.name: row.site for row in open_manifest(manifest)}


def check_addition(out: Path, site: str) -> None:
    """Try a row on a copy, so that a site or a manifest is refused before any slide is cut."""
    with drafting(out, "manifest") as draft:
        row = {"path": "probe/probe.png", "site": site, "slide": "probe"}
        _extend(out / MANIFEST, draft / MANIFEST, [row])
        try:
            read_back = listed_sites(draft / MANIFEST)["probe"]
        except InputError as error:
            raise InputError(str(error).replace(str(draft), str(out))) from None
    if read_back != site:
        raise InputError(f'In a manifest, site "{site}" is read as "{read_back}". Choose another.')


def add_slides(out: Path, names: Iterable[str], site: str) -> None:
    """Add the tiles in each of these folders, unless the manifest has rows for it already."""
    with drafting(out, "manifest") as draft:
        listed = listed_sites(out / MANIFEST)
        new = [name for name in dict.fromkeys(names) if name not in listed]
        rows = (row for name in new for row in _rows(out / name, site))
        if not _extend(out / MANIFEST, draft / MANIFEST, rows):
            return
        with atomic_file(out / MANIFEST) as temporary:
            (draft / MANIFEST).rename(temporary)
        if "split" in _header(out / MANIFEST):
            log.warning(
                "The new rows of %s have no split, so `pcir train` may leave them out. "
                'Fill in "split".',
                out / MANIFEST,
            )


def tiles_in(folder: Path) -> list[tuple[int, int]]:
    """The x and y of each, row by row."""
    corners = (tile.stem.partition("_") for tile in folder.glob("*_*.png"))
    found = [(int(x), int(y)) for x, _, y in corners if x.isdecimal() and y.isdecimal()]
    return sorted(found, key=lambda corner: corner[::-1])


def tile_name(x: int, y: int) -> str:
    return f"{x}_{y}.png"


def _rows(folder: Path, site: str) -> Iterable[Mapping[str, object]]:
    for x, y in tiles_in(folder):
        path = f"{folder.name}/{tile_name(x, y)}"
        yield {"path": path, "site": site, "slide": folder.name, "x": x, "y": y}


def _extend(manifest: Path, copy: Path, rows: Iterable[Mapping[str, object]]) -> int:
    """Write the manifest's bytes and then the rows to `copy`, and count the rows."""
    if manifest.exists():
        columns = _header(manifest)
        shutil.copy(manifest, copy)
        with copy.open("rb") as old:
            old.seek(-1, 2)
            opening = "" if old.read() in b"\r\n" else "\r\n"
    else:
        columns, opening = _COLUMNS, ",".join(_COLUMNS) + "\r\n"
    added = 0
    with copy.open("a", encoding="utf-8", newline="") as file:
        file.write(opening)
        writer = csv.DictWriter(file, columns, extrasaction="ignore")
        for row in rows:
            writer.writerow(row)
            added += 1
    return added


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
