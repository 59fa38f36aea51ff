"""A manifest: a table with a row for each patch or slide, read by the conventions."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from operator import itemgetter
from pathlib import Path
from string import digits
from typing import Any, NamedTuple

from pcir.data.conventions import (
    HEADINGS,
    MARKS_NORMAL,
    NO_LABELS,
    clean,
    find_columns,
    heading_key,
    is_missing,
    parse_mpp,
    parse_name,
    quoted,
    roles_named,
    site_name,
    split_name,
)
from pcir.data.declared import UNDECLARED, Declared
from pcir.data.files import DEFAULT_LIMITS, MAX_CELL_CHARACTERS, Limits, image_in, is_file
from pcir.data.labels import Labels, is_diagnosis
from pcir.data.tables import DataFrame, frame_table, open_table
from pcir.data.urls import Location, locate
from pcir.errors import InputError
from pcir.imaging.decode import IMAGE_SUFFIXES, SLIDE_SUFFIXES

MANIFEST = "manifest.csv"  # At the top of a folder, it speaks for the folder.

_FACTS = [role for role in HEADINGS if role != "path"]
_LABEL_ROLES = ("label", "slide_label", "sampling")
_TOTALS = ("total", "total:", "totals", "sum", "grand total")
_FILE_ENDINGS = (*IMAGE_SUFFIXES, *SLIDE_SUFFIXES)
# Nearly every row has such a path, which needs none of the checks that the others get.
_PLAIN_PATH = re.compile(r"[\w./][^\r\n]{0,999}\.(?:png|jpe?g|tiff?|svs)")
_BROKEN_CELL = re.compile(r"=|#(REF!|VALUE!|NAME\?|DIV/0!|NUM!|NULL!|SPILL!)$")
# pcir's own tables put an apostrophe before whatever a spreadsheet would run as a formula.
_GUARDED = re.compile(r"'(?=['\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20])")


class Entry(NamedTuple):
    """What one row of a manifest says. The fields that `Row` also has mean the same here.

    Attributes:
        number: Its line or row, for `Manifest.place`.
        path: As it was written. It is empty for a slide that has only an id.
        annotations: The path of a slide's outlines, as it was written.
        diagnosis: A slide's `slide_label`, or else its `label`, as it was written.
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
        self.folder: Location
        if isinstance(source, DataFrame):
            self.name, self.folder = "the DataFrame", Path.cwd()
            self.table = frame_table(source, limits)
        else:
            self.name, self.folder = str(source), source.absolute().parent
            self.table = open_table(source, self._header_score, limits, declared.codec())
        # A data frame's results must line up with its rows, so none of them is passed over.
        self._keeps_all = isinstance(source, DataFrame) and not of_slides
        self.header = [clean(heading) for heading in self.table.header]
        left_out = [] if of_slides else ["annotations", *(() if labels else _LABEL_ROLES)]
        self.columns = self._find_columns([role for role in HEADINGS if role not in left_out])
        self.classes: set[str] = set()
        self._skipped: dict[int, str] = {}
        self._unnamed: set[int] = set()  # The columns that have values and no heading.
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
                path = path if is_plain else self._path(path)
                entry = Entry._make((number, path, *self._facts(facts_in(cells))))
                if not (path or ("slide" in self._keys and entry.slide)):
                    empty = "path" if "path" in self.columns else "slide"
                    raise InputError(f"the {empty} is empty. Fill it in, or delete the row.")
            except InputError as error:
                raise InputError(f"{self.place(number)}: {error}") from None
            if unnamed:
                self._unnamed.update(at for at in unnamed if clean(cells[at]))
            yield entry

    def place(self, number: int) -> str:
        """Name an entry's line, for a message."""
        return f"{self.table.place} {number}"

    def skipped(self) -> Counter[str]:
        """Count the comments and totals met so far."""
        return Counter(self._skipped.values())

    def describe(self) -> list[str]:
        """Say which columns are used and which are not, in phrases of a description."""
        used = [
            role if heading_key(self.header[at]) == heading_key(role)
            else f'{role} (from "{self.header[at]}")'
            for role, at in self.columns.items()
        ]  # fmt: skip
        unused = [f"not used: {quoted(self._unused())}"] if self._unused() else []
        return [f"with {', '.join(used)}", *unused, *filter(None, [self.table.note])]

    def doubt(self) -> str | None:
        """After a pass, say what could be labels that were not read. See `Dataset.doubt`."""
        if words := sorted(word for word in self.classes if not is_missing(word)):
            return f"{self.name} gives its rows only {quoted(words)}. Give the known ones a label."
        unread = [heading for heading in self._unused() if heading_key(heading) not in NO_LABELS]
        unread += [f"column {at + 1}" for at in sorted(self._unnamed)]
        # A "case" is usually a patient, but it may be the opposite of a control.
        if "patient" not in self._declared:
            unread += [heading for heading in self.header if heading_key(heading) == "case"]
        if not unread or "label" in self._declared:
            return None
        return (
            f"The meaning of {quoted(dict.fromkeys(unread))} in {self.name} is not known, and that "
            "could be the label. Name it with --columns label=HEADING, or say that there is none "
            "with --columns label=."
        )

    def _unused(self) -> list[str]:
        taken = self.columns.values()
        return [heading for at, heading in enumerate(self.header) if heading and at not in taken]

    def _header_score(self, cells: Sequence[str]) -> int:
        roles = roles_named(cells, self._declared)
        return len(roles) if roles.intersection(self._keys) else 0

    def _find_columns(self, roles: Sequence[str]) -> dict[str, int]:
        wanted = " or ".join(f'"{key}"' for key in self._keys)
        if not any(self.header):
            raise InputError(f"{self.name} is empty. A manifest has a header with {wanted}.")
        try:
            columns = find_columns(self.header, roles, self._declared)
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from None
        if not columns.keys() & self._keys:
            by_id = " If its rows are slides, give their folder with --slide-folder."
            raise InputError(
                f"{self.name} has no column {wanted}. Found: {quoted(self.header)}. Add a header, "
                "or name the column of files with --columns path=HEADING."
                + by_id
                * ("slide" in columns)
            )
        return columns

    def _is_passed_over(self, number: int, cells: Sequence[str]) -> bool:
        key_at = next(self.columns[key] for key in self._keys if key in self.columns)
        first, key = clean(cells[0]), clean(cells[key_at])
        if key == self.header[key_at] or not any(clean(cells[at]) for at in self.columns.values()):
            return True  # It is the header of a file that was joined on, or a blank row.
        if key.casefold() in _TOTALS or (first.casefold() in _TOTALS and not key.strip(digits)):
            self._skipped[number] = "totals"
        elif first.startswith(("# ", "```")) and not self._is_file(key, key_at):
            self._skipped[number] = "comment lines"
        return number in self._skipped

    def _is_file(self, key: str, key_at: int) -> bool:
        """A row's first cell, or its file's name, may begin as a comment does."""
        if not key.casefold().endswith(_FILE_ENDINGS):
            return False
        file = locate(image_in(self.folder, key))
        return key_at > 0 or (self._limits.is_allowed(file) and is_file(file))

    def _path(self, cell: str) -> str:
        path = self._text(cell, may_be_formula=not clean(cell).casefold().endswith(_FILE_ENDINGS))
        if "\n" in path or "\r" in path:
            raise InputError(
                f"path {path[:80]!r} runs over several lines. Check its quotation marks."
            )
        return "" if is_missing(path) else path

    def _text(self, cell: str, *, may_be_formula: bool = True) -> str:
        text = clean(cell)
        if len(text) > MAX_CELL_CHARACTERS:
            raise InputError(
                f'"{text[:40]}…" is over the limit of {MAX_CELL_CHARACTERS:,} characters.'
            )
        if not self.table.is_spreadsheet:
            return text
        if may_be_formula and _BROKEN_CELL.match(text):
            raise InputError(
                f'"{text}" is a formula that failed or was never calculated. '
                "Open the file in a spreadsheet, fix the cell and save it again."
            )
        return text[1:] if _GUARDED.match(text) else text

    def _parse_facts(self, cells: Sequence[str]) -> tuple[Any, ...]:
        """Return an entry's fields after its path."""
        text = dict(zip(_FACTS, map(self._text, cells), strict=True))
        site = site_name(parse_name(text["site"], "site"))
        check_spelling(site, self._sites)
        return (
            site,
            self._label(text["label"], "label"),
            parse_name(text["slide"], "slide"),
            parse_name(text["patient"], "patient"),
            split_name(parse_name(text["split"], "split")),
            parse_mpp(text["mpp"]),
            self._label(text["slide_label"], "slide_label"),
            text["sampling"].casefold() == "selected",
            None if is_missing(text["annotations"]) else text["annotations"],
            text["slide_label"] or text["label"],
        )

    def _label(self, text: str, role: str) -> bool | None:
        if not (self._labels and text):
            return None
        self.classes.add(text)
        label = self._labels.parse(text)
        marks_normal = heading_key(self.header[self.columns[role]]) in MARKS_NORMAL
        if marks_normal and not (label is None or self._labels.normal or is_diagnosis(text)):
            return not label
        return label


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
