"""A manifest: a table with a row for each patch or slide, read by the conventions."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from operator import itemgetter
from pathlib import Path
from string import digits
from typing import Any, NamedTuple, cast

from pcir.data import conventions
from pcir.data.conventions import UNDECLARED, Declared, clean, heading_key, is_missing, quoted
from pcir.data.files import DEFAULT_LIMITS, MAX_CELL_CHARACTERS, Limits, image_in
from pcir.data.labels import Labels, is_diagnosis
from pcir.data.tables import DataFrame, frame_table, open_table
from pcir.data.urls import Location
from pcir.errors import InputError
from pcir.imaging.decode import IMAGE_SUFFIXES, SLIDE_SUFFIXES

MANIFEST = "manifest.csv"  # At the top of a folder, it speaks for the folder.

_FACTS = [role for role in conventions.HEADINGS if role != "path"]
_LABEL_ROLES = ("label", "slide_label", "sampling")
_NAME_ROLES = ("site", "slide", "patient", "split")
_TOTALS = ("total", "total:", "totals", "sum", "grand total")
_FILE_ENDINGS = (*IMAGE_SUFFIXES, *SLIDE_SUFFIXES)
# Nearly every row has such a path, which needs none of the checks that the others get.
_PLAIN_PATH = re.compile(r"[\w./][^\r\n]{0,999}\.(?:png|jpe?g|tiff?|svs)")
_BROKEN_CELL = re.compile(r"=|#(REF!|VALUE!|NAME\?|DIV/0!|NUM!|NULL!|SPILL!)$")


class Entry(NamedTuple):
    """What one row says, with the meanings of `Row`. A slide that has only an id has no path.

    `diagnosis` is the `slide_label`, or else the `label`, as it was written.
    """

    number: int
    path: str
    site: str
    label: bool | None
    slide: str | None
    patient: str | None
    split: str | None
    mpp: float | None
    slide_label: bool | None
    is_selected: bool
    annotations: str | None
    diagnosis: str


class Manifest:
    """Gives a table's entries, as often as it is iterated. A mistake raises, naming its line.

    Blank rows, repeated headers, comments and totals are passed over. With `labels` None, no label
    is parsed, so none is refused. With `of_slides`, a slide's id may stand in for its path.

    Attributes:
        folder: Where relative paths start.
        columns: The position of each role's column.
        classes: The labels and diagnoses met so far, as they were written.
        unnamed: The columns met so far that have values and no heading.
    """

    def __init__(
        self,
        source: Location | DataFrame,
        declared: Declared = UNDECLARED,
        labels: Labels | None = None,
        limits: Limits = DEFAULT_LIMITS,
        *,
        of_slides: bool = False,
    ) -> None:
        self._labels, self._limits, self._declared = labels, limits, declared.headings()
        self._keys = ("path", "slide") if of_slides else ("path",)
        self.name, self.folder = "the DataFrame", cast(Location, Path.cwd())
        if isinstance(source, DataFrame):
            self.table = frame_table(source, limits)
        else:
            self.name, self.folder = str(source), source.absolute().parent
            self.table = open_table(source, self._header_score, limits, declared.codec())
        # A data frame's results must line up with its rows, so none of them is passed over.
        self._keeps_all = isinstance(source, DataFrame) and not of_slides
        self.header = [clean(heading) for heading in self.table.header]
        left_out = [] if of_slides else ["annotations", *(() if labels else _LABEL_ROLES)]
        try:
            self.columns = self._find_columns([r for r in ("path", *_FACTS) if r not in left_out])
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from None
        self.classes: set[str] = set()
        self._skipped: dict[int, str] = {}
        self.unnamed: set[int] = set()
        self._sites: dict[str, str] = {}
        self._facts = lru_cache(maxsize=4096)(self._parse_facts)  # Neighbours mostly say the same.

    def __iter__(self) -> Iterator[Entry]:
        width, used = len(self.header), list(self.columns.values())
        # Each record gets an empty last cell, which stands for the columns that are absent.
        path_at = self.columns.get("path", -1)
        facts_in = itemgetter(*(self.columns.get(role, -1) for role in _FACTS))
        # A first column with no heading is the index that pandas and R write.
        unnamed = [at for at in range(1, width) if not self.header[at]]
        for number, record in self.table.records(used):
            if not number % 1024:
                self._limits.check_cancelled()
            cells = [*record, *[""] * (width - len(record)), ""]
            is_plain = _PLAIN_PATH.fullmatch(path := cells[path_at])
            if not (is_plain or self._keeps_all) and self._is_passed_over(number, cells):
                continue
            try:
                if len(record) > width and any(map(clean, record[width:])):
                    raise InputError(
                        f"{len(record)} values under {width} headings ({quoted(record)}). Name "
                        "every column, and quote any value that holds the delimiter."
                    )
                path = path if is_plain else self._text("path", path)
                entry = Entry._make((number, path, *self._facts(facts_in(cells))))
                if not (path or ("slide" in self._keys and entry.slide)):
                    empty = "path" if "path" in self.columns else "slide"
                    raise InputError(f"the {empty} is empty. Fill it in, or delete the row.")
            except InputError as error:
                raise InputError(f"{self.place(number)}: {error}") from None
            if unnamed:
                self.unnamed.update(at for at in unnamed if clean(cells[at]))
            yield entry

    def place(self, number: int) -> str:
        """Name an entry's line, for a message."""
        return f"{self.table.place} {number}"

    def skipped(self) -> Counter[str]:
        """Count the comments and totals met so far."""
        return Counter(self._skipped.values())

    def _header_score(self, cells: Sequence[str]) -> int:
        roles = conventions.roles_named(cells, self._declared)
        return len(roles) if roles.intersection(self._keys) else 0

    def _find_columns(self, roles: Sequence[str]) -> dict[str, int]:
        found = {role: conventions.find_column(self.header, role, self._declared) for role in roles}
        if all(found[key] is None for key in self._keys):
            raise InputError(
                f"it has no column {' or '.join(quoted([key]) for key in self._keys)}. Found: "
                f"{quoted(self.header) or 'that it is empty'}. Add a header, or name the column of "
                "files with --columns path=HEADING. For slides' ids, give --slide-folder."
            )
        return {role: at for role, at in found.items() if at is not None}

    def _is_passed_over(self, number: int, cells: Sequence[str]) -> bool:
        key_at = next(self.columns[key] for key in self._keys if key in self.columns)
        first, key = clean(cells[0]), clean(cells[key_at])
        if key == self.header[key_at] or not any(clean(cells[at]) for at in self.columns.values()):
            return True  # It is the header of a file that was joined on, or a blank row.
        if key.casefold() in _TOTALS or (first.casefold() in _TOTALS and not key.strip(digits)):
            self._skipped[number] = "totals"
        elif first.startswith(("# ", "```")):
            # A row's first cell, or its file's name, may begin as a comment does.
            is_named = key.casefold().endswith(_FILE_ENDINGS)
            if not (is_named and (key_at or self._limits.has_file(image_in(self.folder, key)))):
                self._skipped[number] = "comment lines"
        return number in self._skipped

    def _text(self, role: str, cell: str) -> str:
        if len(text := clean(cell)) > MAX_CELL_CHARACTERS:
            raise InputError(f"the {role} is over the limit of {MAX_CELL_CHARACTERS:,} characters.")
        if self.table.is_spreadsheet:
            if _BROKEN_CELL.match(text) and not text.casefold().endswith(_FILE_ENDINGS):
                raise InputError(
                    f'"{text}" is a formula that failed or was never calculated. '
                    "Open the file in a spreadsheet, fix the cell and save it again."
                )
            text = text.removeprefix("'") if conventions.NEEDS_APOSTROPHE.match(text, 1) else text
        if role in _LABEL_ROLES:
            return text
        if "\n" in text or "\r" in text:
            raise InputError(f"{role} {text[:80]!r} runs over several lines. Check its quoting.")
        return "" if is_missing(text) else text

    def _parse_facts(self, cells: Sequence[str]) -> tuple[Any, ...]:
        """Return an entry's fields after its path."""
        text = dict(zip(_FACTS, map(self._text, _FACTS, cells), strict=True))
        site, slide, patient, split = (conventions.parse_name(text[r], r) for r in _NAME_ROLES)
        check_spelling(site := conventions.site_name(site), self._sites)
        return (
            site,
            self._label(text["label"], "label"),
            slide,
            patient,
            conventions.split_name(split),
            _mpp(text["mpp"]) if text["mpp"] else None,
            self._label(text["slide_label"], "slide_label"),
            text["sampling"].casefold() == "selected",
            text["annotations"] or None,
            text["slide_label"] or text["label"],
        )

    def _label(self, text: str, role: str) -> bool | None:
        if not (self._labels and text):
            return None
        self.classes.add(text)
        label = self._labels.parse(text)
        marks_normal = heading_key(self.header[self.columns[role]]) in conventions.MARKS_NORMAL
        if marks_normal and not (label is None or self._labels.normal or is_diagnosis(text)):
            return not label
        return label


def _mpp(text: str) -> float:
    """Read µm per pixel, which may have a decimal comma or the unit."""
    number = re.sub(r"[uμ]m.*", "", unicodedata.normalize("NFKC", text)).replace(",", ".")
    with suppress(ValueError):
        if 0.01 <= (mpp := float(number)) <= 100:
            return mpp
    raise InputError(f'mpp "{text}" is not µm per pixel, such as 0.5. Correct it, or empty it.')


def check_spelling(site: str, sites: dict[str, str]) -> None:
    """Refuse a slip of punctuation, which would make a second hospital."""
    mark = r"[ ._'\u2019-]"
    # Marks between digits stay, as "1-11" and "11-1" are not one place.
    bare = re.sub(rf"(?<!\d){mark}|{mark}(?!\d)", "", unicodedata.normalize("NFKC", site))
    if (first := sites.setdefault(bare, site)) != site:
        raise InputError(
            f'site "{site}" is spelled almost like "{first}" above. '
            "Spell them alike if they are one site, and further apart if they are two."
        )
