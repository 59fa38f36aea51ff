"""CSV, TSV, Parquet, xlsx and data frames as one thing: a header, and numbered records of text."""

import codecs
import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, Protocol, runtime_checkable

from charset_normalizer import from_bytes

from pcir.data.files import DEFAULT_LIMITS, MIB, Limits, open_file
from pcir.data.urls import Location
from pcir.errors import InputError

Record = tuple[int, Sequence[str]]
# How many of the wanted columns these cells name. Zero means that they are not the header.
HeaderScore = Callable[[Sequence[str]], int]

MAX_RECORD_CHARACTERS = MIB
MAX_COLUMNS = 16_384  # As in a spreadsheet.
_HEADER_WITHIN = 200
_DELIMITERS = "\t,;|"
_WIDE_ENCODINGS = ["utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]
# No Western word looks so, but another code page's do in Windows-1252: "£ódŸ", "Wroc³aw", "Ìîñêâà".
_MOJIBAKE = re.compile(
    r"[£¥³¹¿¯¼¾±¶¡¦¬¢¤¨\xb8÷\u0192\u2039\u203a\u201e\u02c6\u02dc†‡‰][^\W\d_]"
    r"|[^\W\d_][£¥¹¿¯¼¾¶¦¬¢¤¨\xb8]|Ÿ|ñ[b-df-hj-np-tv-z]|eò\b|ì[jnkv]|ø[eií]b|[^\0-\x7f]{4}"
)


@runtime_checkable
class DataFrame(Protocol):
    """A data frame of pandas, or of another library that has these two members."""

    @property
    def columns(self) -> Any:
        """The headings."""

    def __getitem__(self, heading: Any, /) -> Any: ...


@dataclass(frozen=True)
class Table:
    """A table that can be iterated any number of times.

    Attributes:
        place: What goes before a record's number in a message, such as "train.csv line".
        records: Starts a pass below the header, given the positions of the columns that matter.
            Other columns may come back empty.
        note: A choice made in reading that the user should hear of.
    """

    place: str
    header: Sequence[str]
    records: Callable[[Sequence[int]], Iterator[Record]]
    note: str | None = None


def open_table(path: Location, score: HeaderScore, limits: Limits = DEFAULT_LIMITS) -> Table:
    """Open a table, telling its format from its contents and finding the header below any title.

    If nothing scores as a header, the first record stands in, for the caller's message to show.
    """
    limits.check_path(path)
    with open_file(path) as file:
        start = file.read(4)
    if start == b"PAR1":
        return _parquet_table(path, limits)
    if start == b"PK\x03\x04":
        return _workbook_table(path, score, limits)
    if start == b"\xd0\xcf\x11\xe0":
        raise InputError(f"{path} is an old or encrypted Excel file. Save it as xlsx or CSV.")
    return _text_table(path, score, limits)


def frame_table(frame: DataFrame) -> Table:
    """View a data frame as a table whose records are numbered from 0, as `iloc` numbers them."""
    header = [str(heading) for heading in frame.columns]

    def records(columns: Sequence[int]) -> Iterator[Record]:
        headings = list(frame.columns)
        for number, values in enumerate(zip(*(frame[headings[c]] for c in columns), strict=True)):
            cells = [""] * len(header)
            for column, value in zip(columns, values, strict=True):
                # A cell may hold a whole image, which would be slow to print.
                is_image = isinstance(value, bytes) or int(getattr(value, "ndim", 0)) > 0
                cells[column] = "" if value is None else "image" if is_image else str(value)
            yield number, cells

    return Table("the DataFrame's row", header, records)


def _find_header(path: Location, records: Iterable[Record], score: HeaderScore) -> Record:
    top: list[Record] = []
    # A wrong delimiter upsets the quoting. Real damage is met again on reading the records.
    with suppress(_BadQuoting):
        for record in islice(records, _HEADER_WITHIN):
            if len(record[1]) > MAX_COLUMNS:
                raise InputError(f"{path} has over {MAX_COLUMNS:,} columns, the limit.")
            if any(record[1]):
                top.append(record)
                if len(record[1]) > 1000:  # No title is so wide, and scoring many such is slow.
                    break
    return max(top, key=lambda record: score(record[1]), default=(0, []))


def _text_table(path: Location, score: HeaderScore, limits: Limits) -> Table:
    encoding = _encoding(path, limits)
    read = partial(_text_records, path, encoding)
    headers = {mark: _find_header(path, read(mark), score) for mark in _DELIMITERS}
    # A table of one column ties, and gets the tab, which no path holds.
    delimiter = max(headers, key=lambda mark: (score(headers[mark][1]), len(headers[mark][1])))
    header_line, header = headers[delimiter]

    def records(columns: Sequence[int]) -> Iterator[Record]:
        for line, cells in read(delimiter):
            if line > header_line:
                if encoding == "cp1252":
                    _check_western(f"{path} line {line}", cells, columns)
                yield line, cells

    note = "not UTF-8, so read as Windows-1252" if encoding == "cp1252" else None
    return Table(f"{path} line", header, records, note)


def _encoding(path: Location, limits: Limits) -> str:
    """Name the file's encoding, in one pass that also refuses too many lines."""
    sample, lines = b"", 0  # The first block that is not UTF-8 text.
    utf8 = codecs.getincrementaldecoder("utf-8")()
    with open_file(path) as file:
        for block in iter(partial(file.read, 1 << 16), b""):
            lines += block.count(b"\n") or block.count(b"\r")
            limits.check_count(lines - 1, "lines", path)
            try:
                sample = sample or (block if "\0" in utf8.decode(block) else b"")
            except UnicodeError:
                sample = block
    if not sample:
        return "cp1252" if utf8.getstate()[0] else "utf-8-sig"  # It may end in half a character.
    # Offered other code pages too, the detector reads "São Paulo" as "Săo Paulo".
    candidates = _WIDE_ENCODINGS if sample.count(0) > len(sample) / 20 else ["cp1252"]
    match = from_bytes(sample, cp_isolation=candidates, threshold=10).best()
    if match is None or "\0" in str(match):
        raise _not_text(path)
    return match.encoding


def _not_text(path: Location) -> InputError:
    return InputError(
        f"{path} is not a manifest or an image that pcir reads: it holds NUL or other bytes "
        "that are no text in UTF-8, UTF-16 or Windows-1252. Save a manifest as CSV in UTF-8."
    )


def _check_western(place: str, cells: Sequence[str], columns: Sequence[int]) -> None:
    for cell in (cells[column] for column in columns if column < len(cells)):
        if not cell.isascii() and _MOJIBAKE.search(cell):
            raise InputError(
                f'{place}: "{cell[:80]}" is not text in Windows-1252, and the file is not UTF-8, '
                "so its encoding would be a guess. Save it as CSV in UTF-8."
            )


class _BadQuoting(InputError):
    """The text does not parse as CSV with this delimiter."""


def _text_records(path: Location, encoding: str, delimiter: str) -> Iterator[Record]:
    line, length = 1, 0

    def lines(text: io.TextIOWrapper) -> Iterator[str]:
        nonlocal length
        while piece := text.readline(MAX_RECORD_CHARACTERS + 1):
            if (length := length + len(piece)) > MAX_RECORD_CHARACTERS:
                raise InputError(
                    f"{path} line {line} is over the limit of {MAX_RECORD_CHARACTERS:,} "
                    "characters. A manifest has a line for each patch."
                )
            yield piece

    with io.TextIOWrapper(open_file(path), encoding, newline="") as text:
        reader = csv.reader(lines(text), delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                yield line, cells
                line, length = reader.line_num + 1, 0
        except UnicodeError as error:
            raise _not_text(path) from error
        except csv.Error as error:
            raise _BadQuoting(
                f"{path} line {line}: a quotation mark is unclosed or out of place, or a value is "
                f"too long ({error}). Quote whole values, and double any quotation mark inside one."
            ) from error


def _parquet_table(path: Location, limits: Limits) -> Table:
    from pcir.data import parquet  # Importing Arrow takes longer than reading most manifests.

    header = parquet.column_names(path, limits)
    return Table(f"{path} row", header, partial(parquet.records, path, header))


def _workbook_table(path: Location, score: HeaderScore, limits: Limits) -> Table:
    from pcir.data import workbooks

    sheets = workbooks.read_sheets(path, limits)
    headers = {name: _find_header(path, records, score) for name, records in sheets.items()}
    names = [name for name, (_, header) in headers.items() if score(header)] or list(sheets)[:1]
    if len(names) != 1:
        raise InputError(
            f"{path} has {len(names)} sheets that could be the manifest ({', '.join(names)}). "
            "Save the one that you mean as a file of its own."
        )
    name = names[0]
    header_row, header = headers[name]
    below = [record for record in sheets[name] if record[0] > header_row]
    note = f'sheet "{name}"' if len(sheets) > 1 else None
    return Table(f'{path} sheet "{name}" row', header, lambda _: iter(below), note)
