"""A manifest: a table with a row for each patch or slide, read by the conventions."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from operator import itemgetter
from pathlib import Path
from string import digits
from typing import cast

from pcir.data import conventions
from pcir.data.conventions import UNDECLARED, Declared, clean, heading_key, is_missing, quoted
from pcir.data.dataset import Facts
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


class Manifest:
    """Gives each row's number, path and facts, on every pass. A mistake raises, naming its line.

    Blank rows, repeated headers, comments and totals are passed over. With `labels` None, no label
    is parsed, so none is refused. With `of_slides`, a slide's id may stand in for its path,
    and the facts also have `annotations`, and `diagnosis`, which is the label as it was written.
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
        self._labels, self._limits, named = labels, limits, declared.headings()
        self._keys = ("path", "slide") if of_slides else ("path",)
        self.name, self.folder = "the DataFrame", cast(Location, Path.cwd())  # Where paths start.
        if isinstance(source, DataFrame):
            self.table = frame_table(source, limits)
        else:
            self.name, self.folder = str(source), source.absolute().parent
            score = partial(conventions.header_score, declared=named, needed=self._keys)
            self.table = open_table(source, score, limits, declared.codec)
        # A data frame's results must line up with its rows, so none of them is passed over.
        self._keeps_all = isinstance(source, DataFrame) and not of_slides
        self.header = [clean(heading) for heading in self.table.header]
        left_out = [] if of_slides else ["annotations", *(() if labels else _LABEL_ROLES)]
        roles = [role for role in conventions.HEADINGS if role not in left_out]
        try:
            found = {role: conventions.find_column(self.header, role, named) for role in roles}
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from None
        self.columns = {role: at for role, at in found.items() if at is not None}
        if self.columns.keys().isdisjoint(self._keys):
            raise InputError(
                f'{self.name} has no column "path". Found: {quoted(self.header) or "it is empty"}. '
                "Add a header, or name the column of files with --columns path=HEADING. For a "
                'column "slide" of ids, give --slide-folder.'
            )
        self.classes: set[str] = set()  # The labels and diagnoses met so far, as they were written.
        self.unnamed: set[int] = set()  # The columns met so far that have values and no heading.
        self.skipped: dict[int, str] = {}  # The comments and totals met so far, by their line.
        self._sites: dict[str, str] = {}
        self._facts = lru_cache(maxsize=4096)(self._parse_facts)  # Neighbours mostly say the same.

    def __iter__(self) -> Iterator[tuple[int, str, Facts]]:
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
                facts = self._facts(facts_in(cells))
                if not (path or ("slide" in self._keys and facts["slide"])):
                    empty = "path" if "path" in self.columns else "slide"
                    raise InputError(f"the {empty} is empty. Fill it in, or delete the row.")
            except InputError as error:
                raise InputError(f"{self.place(number)}: {error}") from None
            if unnamed:
                self.unnamed.update(at for at in unnamed if clean(cells[at]))
            yield number, path, facts

    def place(self, number: int) -> str:
        """Name a row's line, for a message."""
        return f"{self.table.place} {number}"

    def _is_passed_over(self, number: int, cells: Sequence[str]) -> bool:
        key_at = next(self.columns[key] for key in self._keys if key in self.columns)
        first, key = clean(cells[0]), clean(cells[key_at])
        if key == self.header[key_at] or not any(clean(cells[at]) for at in self.columns.values()):
            return True  # It is the header of a file that was joined on, or a blank row.
        if key.casefold() in _TOTALS or (first.casefold() in _TOTALS and not key.strip(digits)):
            self.skipped[number] = "totals"
        elif first.startswith(("# ", "```")):
            # A row's first cell, or its file's name, may begin as a comment does.
            is_named = key.casefold().endswith(_FILE_ENDINGS)
            if not (is_named and (key_at or self._limits.has_file(image_in(self.folder, key)))):
                self.skipped[number] = "comment lines"
        return number in self.skipped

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

    def _parse_facts(self, cells: Sequence[str]) -> Facts:
        text = dict(zip(_FACTS, map(self._text, _FACTS, cells), strict=True))
        facts: Facts = {role: conventions.parse_name(text[role], role) for role in _NAME_ROLES}
        facts["site"] = conventions.site_name(facts["site"])
        check_spelling(facts["site"], self._sites)
        facts["split"] = conventions.split_name(facts["split"])
        facts["mpp"] = _mpp(text["mpp"]) if text["mpp"] else None
        facts["is_selected"] = text["sampling"].casefold() == "selected"
        if "slide" in self._keys:
            facts["annotations"] = text["annotations"]
            facts["diagnosis"] = text["slide_label"] or text["label"]
        # A patch that was reviewed on its own has no diagnosis, and withdraws none.
        roles = _LABEL_ROLES[: 1 if text["sampling"] and not text["slide_label"] else 2]
        return facts | {r: self._label(text[r], r) for r in roles if r in self.columns}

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
