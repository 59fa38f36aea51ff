"""Results as CSV or Parquet. The same rows always give the same bytes."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from pcir.data.conventions import NEEDS_APOSTROPHE
from pcir.errors import require
from pcir.parallel import batched

if TYPE_CHECKING:
    from pandas import DataFrame

Cell = str | float | bool | None

_TYPES = {"score": "double", "p_value": "double", "is_anomaly": "bool", "calibrated": "bool"}
_TEXT = ("path", "site", "slide", "patient", "message", "heatmap", "model", "revision")
_CSV_GROUP = 256
_ROW_GROUP = 8192


def csv_text(columns: Sequence[str], rows: Iterable[Sequence[Cell]]) -> Iterator[str]:
    """Yield a CSV file in pieces, with no cell that a spreadsheet would run as a formula."""
    for group in batched(chain([columns], rows), _CSV_GROUP):
        text = io.StringIO()
        csv.writer(text).writerows(map(_as_text, group))
        yield text.getvalue()


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    """Write `csv_text` to a file, in UTF-8."""
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        file.writelines(csv_text(columns, rows))


def write_parquet(path: Path, columns: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    """Write rows to a Parquet file, a row group at a time."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema = pa.schema([(name, _TYPES.get(name, "string")) for name in columns])
    with path.open("wb") as file, pq.ParquetWriter(file, schema) as writer:
        for group in batched(rows, _ROW_GROUP):
            writer.write_table(pa.table(list(map(list, zip(*group, strict=True))), schema=schema))


WRITERS = {".csv": write_csv, ".parquet": write_parquet}


def read_table(file: BinaryIO, suffix: str) -> "DataFrame":
    """Read what one of `WRITERS` wrote. Both give the same frame, in which a slide 007 is text."""
    require("pandas", extra="pandas", purpose="A DataFrame")
    from pyarrow import compute, parquet
    from pyarrow.csv import ConvertOptions, ParseOptions, read_csv

    if suffix.casefold() == ".parquet":
        return parquet.read_table(file).to_pandas()
    types = dict.fromkeys(_TEXT, "string") | _TYPES
    cells = ConvertOptions(column_types=types, null_values=[""], strings_can_be_null=True)
    table = read_csv(file, None, ParseOptions(newlines_in_values=True), cells)
    for index, name in enumerate(table.column_names):
        if name in _TEXT:
            text = compute.replace_substring_regex(table[name], "^'", "")
            table = table.set_column(index, name, text)
    return table.to_pandas()


def _as_text(row: Sequence[Cell]) -> list[Cell]:
    cells = [f"'{c}" if isinstance(c, str) and NEEDS_APOSTROPHE.match(c) else c for c in row]
    return ["true" if cell is True else "false" if cell is False else cell for cell in cells]
