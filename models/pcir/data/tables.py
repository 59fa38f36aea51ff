"""CSV, TSV, Parquet and xlsx files as one thing: a header, and numbered records of text."""

import codecs
import csv
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice

from pcir.data.files import open_file
from pcir.data.urls import Location
from pcir.errors import InputError

Record = tuple[int, Sequence[str]]
# How many of the wanted columns these cells name. Zero means that they are not the header.
HeaderScore = Callable[[Sequence[str]], int]

_HEADER_WITHIN = 50
_DELIMITERS = "\t,;|"
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@dataclass(frozen=True)
class Table:
    """A table that can be gone through any number of times.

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


def open_table(path: Location, score: HeaderScore) -> Table:
    """Tell the format from the contents, and find the header below any title.

    If nothing scores as a header, the first record stands in, for the caller's message to show.
    """
    with open_file(path) as file:
        start = file.read(4)
    if start == b"PAR1":
        return _parquet_table(path)
    if start == b"PK\x03\x04":
        return _workbook_table(path, score)
    if start == b"\xd0\xcf\x11\xe0":
        raise InputError(f"{path} is an old or encrypted Excel file. Save it as xlsx or CSV.")
    return _text_table(path, score)


def _find_header(records: Iterable[Record], score: HeaderScore) -> Record:
    top: list[Record] = []
    # A wrong delimiter upsets the quoting. Real damage is met again on reading the records.
    with suppress(InputError):
        for record in islice((r for r in records if any(r[1])), _HEADER_WITHIN):
            top.append(record)
    return max(top, key=lambda record: score(record[1]), default=(0, []))


def _below(header: int, records: Iterable[Record]) -> Iterator[Record]:
    return (record for record in records if record[0] > header)


def _text_table(path: Location, score: HeaderScore) -> Table:
    encoding = _encoding(path)
    read = partial(_text_records, path, encoding)
    headers = {mark: _find_header(read(mark), score) for mark in _DELIMITERS}
    # A table of one column ties, and gets the tab, which no path holds.
    delimiter = max(headers, key=lambda mark: (score(headers[mark][1]), len(headers[mark][1])))
    line, header = headers[delimiter]
    note = "not UTF-8, so read as Windows-1252" if encoding == "cp1252" else None
    return Table(f"{path} line", header, lambda _: _below(line, read(delimiter)), note)


def _encoding(path: Location) -> str:
    with open_file(path) as file:
        start = file.read(4)
        encodings = [name for mark, name in _BYTE_ORDER_MARKS.items() if start.startswith(mark)][:1]
        if not encodings and b"\0" in start[:2]:
            encodings = ["utf-16-be" if start[0] == 0 else "utf-16-le"]
        for encoding in encodings or ["utf-8-sig", "cp1252"]:
            file.seek(0)
            with suppress(UnicodeError):
                text = codecs.iterdecode(iter(partial(file.read, 1 << 16), b""), encoding)
                if not any("\0" in piece for piece in text):
                    return encoding
    raise InputError(
        f"{path} is not a manifest or an image that pcir reads, or it is damaged. "
        "Save a manifest as CSV in UTF-8, TSV, Parquet or xlsx."
    )


def _text_records(path: Location, encoding: str, delimiter: str) -> Iterator[Record]:
    with io.TextIOWrapper(open_file(path), encoding, newline="") as text:
        reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True)
        line = 1
        try:
            for cells in reader:
                yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{path} line {line}: a quotation mark is unclosed or out of place ({error}). "
                "Quote whole values, and double any quotation mark inside one."
            ) from error


def _parquet_table(path: Location) -> Table:
    from pcir.data import parquet  # Importing Arrow takes longer than reading most manifests.

    header = parquet.column_names(path)
    return Table(f"{path} row", header, partial(parquet.records, path, header))


def _workbook_table(path: Location, score: HeaderScore) -> Table:
    from pcir.data import workbooks

    sheets = workbooks.read_sheets(path)
    headers = {name: _find_header(records, score) for name, records in sheets.items()}
    names = [name for name, (_, header) in headers.items() if score(header)] or list(sheets)[:1]
    if len(names) != 1:
        raise InputError(
            f"{path} has {len(names)} sheets that could be the manifest ({', '.join(names)}). "
            "Save the one that you mean as a file of its own."
        )
    name = names[0]
    row, header = headers[name]
    note = f'sheet "{name}"' if len(sheets) > 1 else None
    return Table(f'{path} sheet "{name}" row', header, lambda _: _below(row, sheets[name]), note)
