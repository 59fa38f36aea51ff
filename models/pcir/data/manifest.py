"""A manifest: a table with a row for each patch."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial

from pcir.data.dataset import Dataset, Row
from pcir.data.files import image_in
from pcir.data.sites import site_name
from pcir.data.spellings import parse_label, parse_name, parse_split
from pcir.data.tables import Table, open_table
from pcir.data.urls import Location
from pcir.errors import InputError
from pcir.imaging.decode import IMAGE_SUFFIXES

# A column under a field's own name wins over one under another of its names.
_NAMES = {
    "path": ("path", "filepath", "imagepath", "imgpath", "filename", "file", "image"),
    "site": ("site", "siteid", "environment", "hospital", "center", "centre"),
    "label": ("label", "labels"),
    "slide": ("slide", "slideid"),
    "patient": ("patient", "patientid"),
    "split": ("split",),
}
_FIELDS = {name: field for field, names in _NAMES.items() for name in names}
_BROKEN_CELL = re.compile(r"=|#(REF!|VALUE!|NAME\?|DIV/0!|NUM!|NULL!|SPILL!)$")


def open_manifest(path: Location) -> Dataset:
    """Check every row now, so that no run stops halfway for a mistake near the end."""
    table = open_table(path, _header_score)
    columns = _columns(path, table.header)
    rows = partial(_rows, table, columns, path.absolute().parent)
    count = sum(1 for _ in rows())
    if not count:
        raise InputError(f"{path} has a header and no rows. Add a row for each patch.")
    return Dataset(_describe(path, table, columns, count), rows)


def _clean(cell: str) -> str:
    # Pasting and joining files leave zero-width spaces and byte-order marks behind.
    return cell.strip() if cell.isascii() else cell.strip().strip("\ufeff\u200b").strip()


def _key(heading: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", heading).casefold())


def _header_score(cells: Sequence[str]) -> int:
    fields = {_FIELDS.get(_key(cell)) for cell in cells} - {None}
    return len(fields) if "path" in fields else 0


def _columns(path: Location, header: Sequence[str]) -> dict[str, int]:
    if not any(header):
        raise InputError(f'{path} is empty. A manifest has a header with a column "path".')
    keys = [_key(heading) for heading in header]
    columns = {}
    for field, names in _NAMES.items():
        found = [index for index, key in enumerate(keys) if key == field]
        found = found or [index for index, key in enumerate(keys) if key in names]
        if len(found) > 1:
            raise InputError(
                f"{path}: columns {_quoted([header[index] for index in found])} could each be "
                f'the {field}. Name one of them "{field}", and the others something else.'
            )
        if found:
            columns[field] = found[0]
    if "path" not in columns:
        raise InputError(
            f'{path} has no column "path". Found: {_quoted(header)[:200]}. '
            'Add a header that calls the column of image files "path".'
        )
    return columns


def _rows(table: Table, columns: dict[str, int], folder: Location) -> Iterator[Row]:
    width = len(table.header)
    path_at = columns["path"]
    path_heading = _clean(table.header[path_at])
    # Position -1 is the empty cell that is added to every record.
    facts_at = [columns.get(field, -1) for field in ("site", "label", "slide", "patient", "split")]
    sites: dict[str, str] = {}
    for number, record in table.records(list(columns.values())):
        cells = [*record, *[""] * (width - len(record)), ""]
        path = _clean(cells[path_at])
        facts = [cells[index] for index in facts_at]
        if not path and not any(map(_clean, facts)):
            continue
        if path == path_heading or _is_comment(cells, path_at):
            continue  # The header of a file joined on, or a comment.
        try:
            if len(record) > width and any(map(_clean, record[width:])):
                raise InputError(
                    f"{len(record)} values under {width} headings ({_quoted(record)[:200]}). "
                    "Name every column, and quote any value that holds the delimiter."
                )
            _check_path(path)
            row = Row(path, image_in(folder, path), *_parse_facts(*facts))
            _check_spelling(row.site, sites)
        except InputError as error:
            raise InputError(f"{table.place} {number}: {error}") from None
        yield row


def _is_comment(cells: Sequence[str], path_at: int) -> bool:
    """A comment may hold the delimiter, but a "# 3" beside an image's path is a cell of its row."""
    names_image = path_at > 0 and _clean(cells[path_at]).casefold().endswith(tuple(IMAGE_SUFFIXES))
    return cells[0].startswith(("# ", "```")) and not names_image


def _check_path(path: str) -> None:
    if not path:
        raise InputError("the path is empty. Fill it in, or delete the row.")
    if "\n" in path or "\r" in path:
        raise InputError(f"path {path[:80]!r} runs over several lines. Check its quotation marks.")
    _check_calculated(path)


def _check_spelling(site: str, sites: dict[str, str]) -> None:
    """A slip of punctuation would make a second hospital, and the penalty would believe it."""
    if (first := sites.setdefault(_unpunctuated(site), site)) != site:
        raise InputError(
            f'site "{site}" is spelled almost like "{first}" above. '
            "Spell them alike if they are one site, and further apart if they are two."
        )


@lru_cache(maxsize=1024)
def _unpunctuated(site: str) -> str:
    mark = r"[ ._'\u2019-]"
    # Marks between digits stay, as "1-11" and "11-1" are not one place.
    return re.sub(rf"(?<!\d){mark}|{mark}(?!\d)", "", unicodedata.normalize("NFKC", site))


def _check_calculated(cell: str) -> None:
    if _BROKEN_CELL.match(cell):
        raise InputError(
            f'"{cell}" is a formula that failed or was never calculated. '
            "Open the file in a spreadsheet, mend the cell and save it again."
        )


@lru_cache(maxsize=4096)  # Neighbouring rows mostly say the same.
def _parse_facts(*cells: str) -> tuple[str, bool | None, str | None, str | None, str | None]:
    site, label, slide, patient, split = cleaned = [_clean(cell) for cell in cells]
    for cell in cleaned:
        _check_calculated(cell)
    patient_id = parse_name(patient, "patient")
    return (
        site_name(parse_name(site, "site")),
        parse_label(label),
        parse_name(slide, "slide") or patient_id,
        patient_id,
        parse_split(split),
    )


def _describe(path: Location, table: Table, columns: dict[str, int], count: int) -> str:
    headings = [_clean(heading) for heading in table.header]
    used = [
        field if _key(headings[index]) == field else f'{field} (from "{headings[index]}")'
        for field, index in columns.items()
    ]
    unused = [name for index, name in enumerate(headings) if name and index not in columns.values()]
    parts = [
        f"{path}: a manifest of {count:,} {'row' if count == 1 else 'rows'} with {', '.join(used)}",
        unused and f"not used: {_quoted(unused)}",
        table.note,
    ]
    return "; ".join(str(part) for part in parts if part)


def _quoted(cells: Sequence[str]) -> str:
    return ", ".join(f'"{cell}"' for cell in cells)
