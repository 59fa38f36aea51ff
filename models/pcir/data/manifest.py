"""A manifest: a table with a row for each patch."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

from pcir.data.arrays import ARRAY_SUFFIXES, open_arrays
from pcir.data.columns import (
    MARKS_NORMAL,
    clean,
    find_columns,
    header_score,
    heading_key,
    parse_mpp,
    parse_name,
)
from pcir.data.dataset import Dataset, Row, describe_skipped, site_name, split_name
from pcir.data.files import DEFAULT_LIMITS, MAX_CELL_CHARACTERS, Limits, image_in, is_file
from pcir.data.labels import MISSING, Labels, is_tissue_class, quoted
from pcir.data.scale import TileRecords
from pcir.data.scored import scored_folder
from pcir.data.tables import DataFrame, Table, frame_table, open_table
from pcir.data.urls import Location, locate
from pcir.errors import InputError
from pcir.imaging.decode import IMAGE_SUFFIXES, SLIDE_SUFFIXES, ImageSource

_FACTS = ("site", "label", "slide", "patient", "split", "mpp")
_BROKEN_CELL = re.compile(r"=|#(REF!|VALUE!|NAME\?|DIV/0!|NUM!|NULL!|SPILL!)$")
_IN_ARRAY_FILE = re.compile(rf"(?i)(.+(?:{'|'.join(map(re.escape, ARRAY_SUFFIXES))}))(?:#(.*))?")
_IMAGE_ENDINGS = tuple(IMAGE_SUFFIXES)
_USUAL_LABELS = Labels()

Facts = tuple[str, bool | None, str | None, str | None, str | None]


def open_manifest(
    path: Location, labels: Labels | None = _USUAL_LABELS, limits: Limits = DEFAULT_LIMITS
) -> Dataset:
    """Open a manifest file. With `labels` None, its labels are not read."""
    table = open_table(path, header_score, limits)
    manifest = _Manifest(path, table, path.absolute().parent, labels, limits)
    if manifest.is_results:
        manifest.folder = scored_folder(path, table, manifest.columns["path"], limits)
    return replace(manifest.checked(), files=(path,))


def open_frame(frame: DataFrame, labels: Labels | None, limits: Limits) -> Dataset:
    """Open a data frame with a manifest's columns. Its paths start from the current folder."""
    table = frame_table(frame)
    manifest = _Manifest("the DataFrame", table, Path.cwd(), labels, limits)
    manifest.held = list(frame[list(frame.columns)[manifest.columns["path"]]])
    return manifest.checked()


class _Manifest:
    """Turns a table's records into rows."""

    def __init__(
        self, name: object, table: Table, folder: Location, labels: Labels | None, limits: Limits
    ) -> None:
        self.name, self.table, self.folder = name, table, folder
        self.labels, self.limits = labels, limits
        self.columns = find_columns(name, table, labels)
        headings = set(map(heading_key, table.header))
        self.is_results = headings >= {"pvalue", "isanomaly", "status"}
        self._is_ours = self.is_results or headings >= {"label", "sampling"}  # Or from feedback.
        # A data frame's column of paths, which may hold the images themselves.
        self.held: list[ImageSource] | None = None
        heading = table.header[self.columns["label"]] if "label" in self.columns else ""
        self._marks_normal = heading_key(heading) in MARKS_NORMAL and not (labels and labels.normal)
        self._classes: set[str] = set()
        self._tiles = TileRecords(limits)
        self._arrays = lru_cache(maxsize=256)(partial(open_arrays, limits=limits))
        self._facts = lru_cache(maxsize=4096)(self._parse_facts)  # Neighbours mostly say the same.

    def checked(self) -> Dataset:
        """Check every row now, so that no run stops halfway for a mistake near the end."""
        skipped: Counter[str] = Counter()
        count, accented = 0, None
        for row in self.rows(skipped):
            count += 1
            if accented is None and not (names := f"{row.site} {row.path}").isascii():
                accented = next(word for word in names.split(" ") if not word.isascii())
        if not count:
            raise InputError(f"{self.name} has a header and no rows. Add a row for each patch.")
        if self.labels:
            self.labels.check_found(self._classes, self.name)
        note = self.table.note
        if accented and note and "1252" in note:
            note += f', which gives "{accented}" (if that is wrong, save it as UTF-8)'
        parts = [*self._describe(count), note, *describe_skipped(skipped)]
        description = "; ".join(filter(None, parts))
        return Dataset(description, self.rows, dict(skipped), self.folder, size=count)

    def _records(self, skipped: Counter[str] | None) -> Iterator[tuple[int, list[str]]]:
        """Yield each row's number and cells, with an empty one last, and count the comments."""
        width, path_at = len(self.table.header), self.columns["path"]
        path_heading = clean(self.table.header[path_at])
        used = list(self.columns.values())
        needed = max(used) + 1
        for number, record in self.table.records(used):
            if not number % 1024:
                self.limits.check_count(number - 1024, "rows", self.name)
            cells = [*record, *[""] * (needed - len(record)), ""]
            if self._is_ours:  # pcir guards cells from spreadsheets with an apostrophe.
                cells = [cell.removeprefix("'") for cell in cells]
            if self.held is None:
                path = clean(cells[path_at])
                if path == path_heading or not (path or any(clean(cells[at]) for at in used)):
                    continue  # The header of a file that was joined on, or a blank row.
                is_total = path.casefold() in ("total", "total:", "sum", "grand total")
                if is_total or (cells[0].startswith(("# ", "```")) and self._is_comment(path)):
                    if skipped is not None:
                        skipped["totals" if is_total else "comment lines"] += 1
                    continue
            if len(record) > width and any(map(clean, record[width:])):
                raise InputError(
                    f"{self.table.place} {number}: {len(record)} values under {width} headings "
                    f"({quoted(record)}). Name every column, and quote any value that holds the "
                    "delimiter."
                )
            yield number, cells

    def rows(self, skipped: Counter[str] | None = None) -> Iterator[Row]:
        """Start a pass over the patches."""
        path_at = self.columns["path"]
        facts_at = [self.columns.get(field, -1) for field in _FACTS]
        sites: dict[str, str] = {}
        for number, cells in self._records(skipped):
            try:
                path, image = self._image(number, clean(cells[path_at]))
                facts, mpp = self._facts(*[cells[at] for at in facts_at])
                row = Row(path, image, *facts, mpp or self._tiles.mpp_of(image))
                check_spelling(row.site, sites)
            except InputError as error:
                raise InputError(f"{self.table.place} {number}: {error}") from None
            yield row

    def _is_comment(self, path: str) -> bool:
        """Tell a comment from a row whose first cell, or whose file's name, begins with "# "."""
        if not path.casefold().endswith((*IMAGE_SUFFIXES, *SLIDE_SUFFIXES)):
            return True
        image = locate(image_in(self.folder, path))
        return self.columns["path"] == 0 and not (self.limits.is_allowed(image) and is_file(image))

    def _image(self, number: int, path: str) -> tuple[str, ImageSource]:
        if self.held is not None:
            if path.casefold() in MISSING:
                path = ""
            elif not isinstance(self.held[number], str | os.PathLike):
                return str(number), self.held[number]
        if not path:
            raise InputError("the path is empty. Fill it in, or delete the row.")
        if "\n" in path or "\r" in path:
            raise InputError(
                f"path {path[:80]!r} runs over several lines. Check its quotation marks."
            )
        if len(path) > MAX_CELL_CHARACTERS or not path.casefold().endswith(_IMAGE_ENDINGS):
            check_cell(path)
            if match := _IN_ARRAY_FILE.fullmatch(path):
                file = locate(image_in(self.folder, match[1]))
                if self.limits.is_allowed(file) and is_file(file):
                    if image := self._arrays(file).image(match[2] or ""):
                        return path, image
                    raise InputError(
                        f'"{path}" names no single patch of that file. Write "{match[1]}#0" for '
                        "its first."
                    )
        return path, image_in(self.folder, path)

    def _parse_facts(self, *cells: str) -> tuple[Facts, float | None]:
        site, label, slide, patient, split, mpp = cleaned = [clean(cell) for cell in cells]
        for cell in cleaned:
            check_cell(cell, is_text=self._is_ours)
        if self.labels and self.labels.normal:
            self._classes.add(label)
        is_anomalous = self.labels.parse(label) if self.labels else None
        if self._marks_normal and is_anomalous is not None and not is_tissue_class(label):
            is_anomalous = not is_anomalous
        patient_id = parse_name(patient, "patient")
        facts = (
            site_name(parse_name(site, "site")),
            is_anomalous,
            parse_name(slide, "slide") or patient_id,
            patient_id,
            split_name(parse_name(split, "split")),
        )
        return facts, parse_mpp(mpp)

    def _describe(self, count: int) -> Iterator[str]:
        headings = [clean(heading) for heading in self.table.header]
        used = [
            field if heading_key(headings[at]) == field else f'{field} (from "{headings[at]}")'
            for field, at in self.columns.items()
        ]
        rows = "row" if count == 1 else "rows"
        yield f"{self.name}: a manifest of {count:,} {rows} with {', '.join(used)}"
        if self.is_results and self.held is None:
            yield f"its patches are in {self.folder}"
        taken = self.columns.values()
        if unused := [name for at, name in enumerate(headings) if name and at not in taken]:
            yield f"not used: {quoted(unused)}"


def check_cell(cell: str, *, is_text: bool = False) -> None:
    """Refuse a cell that is too long, or that holds a formula in place of its result."""
    if len(cell) > MAX_CELL_CHARACTERS:
        raise InputError(f'"{cell[:40]}…" is over the limit of {MAX_CELL_CHARACTERS:,} characters.')
    if not is_text and _BROKEN_CELL.match(cell):
        raise InputError(
            f'"{cell}" is a formula that failed or was never calculated. '
            "Open the file in a spreadsheet, fix the cell and save it again."
        )


def check_spelling(site: str, sites: dict[str, str]) -> None:
    """Refuse a slip of punctuation, which would make a second hospital."""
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
