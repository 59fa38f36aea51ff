"""CSV, TSV, Parquet, xlsx and data frames as one thing: a header, and numbered records of text."""

import csv
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, Protocol, runtime_checkable

from pcir.data.files import DEFAULT_LIMITS, MIB, Limits, reading
from pcir.data.urls import Location
from pcir.errors import InputError

Record = tuple[int, Sequence[str]]
# How many of the wanted columns these cells name. Zero means that they are not the header.
HeaderScore = Callable[[Sequence[str]], int]

MAX_COLUMNS = 16_384  # As in a spreadsheet.
_HEADER_WITHIN = 200
_DELIMITERS = "\t,;|"
_COMPRESSED = (b"\x1f\x8b", b"BZh91AY", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")  # gzip, bzip2, xz, zstd


@runtime_checkable
class DataFrame(Protocol):
    """A data frame of pandas, or of another library that has these two members."""

    @property
    def columns(self) -> Any:
        """The headings."""

    def __getitem__(self, heading: Any, /) -> Any: ...


@dataclass(frozen=True)
class Table:
    """A table that can be iterated any number of times."""

    place: str  # What goes before a record's number in a message, such as "train.csv line".
    header: Sequence[str]
    # Starts a pass, given the positions of the columns that matter. Others may come back empty.
    records: Callable[[Sequence[int]], Iterator[Record]]
    is_spreadsheet: bool = True  # A cell may be a formula, or have a guard against running as one.


def open_table(
    path: Location, score: HeaderScore, limits: Limits = DEFAULT_LIMITS, encoding: str = "utf-8-sig"
) -> Table:
    """Open a table, telling its format from its contents and finding the header below any title.

    If nothing scores as a header, the first record stands in, for the caller's message to show.
    """
    limits.check_path(path)
    with reading(path), path.open("rb") as file:
        start = file.read(512)
    if start.startswith(b"PAR1"):
        from pcir.data.tables import parquet  # Importing Arrow takes longer than most tables do.

        header = parquet.column_names(path, limits)
        records = partial(parquet.records, path, header)
        return Table(f"{path} row", header, records, is_spreadsheet=False)
    if start.startswith(b"PK\x03\x04"):
        return _workbook_table(path, score, limits)
    if start.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(f"{path} is an old or encrypted Excel file. Save it as xlsx or CSV.")
    if start.startswith(_COMPRESSED) or start[257:262] == b"ustar":
        raise InputError(f"{path} is a tar archive or a compressed file. Unpack it first.")
    return _text_table(path, score, limits, encoding)


def frame_table(frame: DataFrame, limits: Limits = DEFAULT_LIMITS) -> Table:
    """View a data frame as a table whose records are numbered from 0, as `iloc` numbers them."""
    headings = list(frame.columns)
    header = list(map(str, headings))
    limits.check_count(len(frame[headings[0]]) if headings else 0, "rows", "The DataFrame")

    def records(columns: Sequence[int]) -> Iterator[Record]:
        for number, values in enumerate(zip(*(frame[headings[c]] for c in columns), strict=True)):
            cells = [""] * len(header)
            for column, value in zip(columns, values, strict=True):
                # A cell may hold a whole image, which would be slow to print.
                is_image = isinstance(value, bytes) or int(getattr(value, "ndim", 0)) > 0
                cells[column] = "" if value is None else "(pixels)" if is_image else str(value)
            yield number, cells

    return Table("the DataFrame's row", header, records, is_spreadsheet=False)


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


def _text_table(path: Location, score: HeaderScore, limits: Limits, encoding: str) -> Table:
    lines = 0
    with reading(path), path.open("rb") as file:  # Counting lines is far quicker than parsing them.
        for block in iter(partial(file.read, MIB), b""):
            lines += block.count(b"\n") or block.count(b"\r")
            limits.check_count(lines - 1, "lines", path)
    read = partial(_text_records, path, encoding)
    headers = {mark: _find_header(path, read(mark), score) for mark in _DELIMITERS}
    # A table of one column ties, and gets the tab, which no path holds.
    delimiter = max(headers, key=lambda mark: (score(headers[mark][1]), len(headers[mark][1])))
    top, header = headers[delimiter]
    return Table(f"{path} line", header, lambda _: (r for r in read(delimiter) if r[0] > top))


def _not_text(path: Location, line: int, encoding: str) -> InputError:
    name = "UTF-8" if encoding == "utf-8-sig" else encoding
    return InputError(
        f"{path} line {line} is not text in {name}. Save the table as CSV in UTF-8, or name its "
        "encoding, as in --encoding cp1252 for Western Windows or utf-16 for Excel's Unicode text."
    )


class _BadQuoting(InputError):
    """The text does not parse as CSV with this delimiter."""


def _text_records(path: Location, encoding: str, delimiter: str) -> Iterator[Record]:
    line, length = 1, 0

    def lines(text: io.TextIOWrapper) -> Iterator[str]:
        nonlocal length
        while piece := text.readline(MIB + 1):
            if (length := length + len(piece)) > MIB:
                raise InputError(f"{path} line {line} is over the limit of {MIB:,} characters.")
            if "\0" in piece:
                raise _not_text(path, line, encoding)
            yield piece

    with (
        reading(path),
        path.open("rb") as file,
        io.TextIOWrapper(file, encoding, newline="") as text,
    ):
        reader = csv.reader(lines(text), delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                yield line, cells
                line, length = reader.line_num + 1, 0
        except UnicodeError as error:
            # The decoder works on a block of lines ahead of the reader.
            ahead = getattr(error, "object", b"")[: getattr(error, "start", 0)]
            line = reader.line_num + (ahead.count(b"\n") or ahead.count(b"\r")) + 1
            raise _not_text(path, line, encoding) from error
        except csv.Error as error:
            raise _BadQuoting(
                f"{path} line {line}: a quotation mark is unclosed or out of place, or a value is "
                f"too long ({error}). Quote whole values, and double any quotation mark inside one."
            ) from error


def _workbook_table(path: Location, score: HeaderScore, limits: Limits) -> Table:
    from pcir.data.tables import workbooks

    sheets = workbooks.read_sheets(path, limits)
    headers = {name: _find_header(path, records, score) for name, records in sheets.items()}
    names = [name for name, (_, header) in headers.items() if score(header)] or list(sheets)[:1]
    if len(names) != 1:
        raise InputError(
            f"{path} has {len(names)} sheets that could be the manifest ({', '.join(names)}). "
            "Save the one that you mean as a file of its own."
        )
    top, header = headers[name := names[0]]
    below = [record for record in sheets[name] if record[0] > top]
    return Table(f'{path} sheet "{name}" row', header, lambda _: iter(below))
