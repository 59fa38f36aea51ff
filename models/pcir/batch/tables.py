"""Results as CSV or Parquet. The same rows always give the same bytes."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

from pcir.parallel import batched

Cell = str | float | bool | None
Writer = Callable[[Path, Sequence[str], Iterable[Sequence[Cell]]], None]

# What a spreadsheet would run, full-width forms too. A leading apostrophe also gets one more,
# so that taking one off always gives the name back.
_NEEDS_APOSTROPHE = re.compile(r"['\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_TYPES = {"score": "double", "p_value": "double", "is_anomaly": "bool", "calibrated": "bool"}
_CSV_GROUP = 256
_ROW_GROUP = 8192


def csv_text(columns: Sequence[str], rows: Iterable[Sequence[Cell]]) -> Iterator[str]:
    """Yield a CSV file in pieces, with no cell that a spreadsheet would run as a formula."""
    for group in batched(chain([columns], rows), _CSV_GROUP):
        text = io.StringIO()
        csv.writer(text).writerows(map(_as_text, row) for row in group)
        yield text.getvalue()


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    """Write `csv_text` to a file, in UTF-8."""
    with path.open("w", encoding="utf-8", newline="") as file:
        file.writelines(csv_text(columns, rows))


def write_parquet(path: Path, columns: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    """Write rows to a Parquet file, a row group at a time."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema = pa.schema([(name, _TYPES.get(name, "string")) for name in columns])
    with path.open("wb") as file, pq.ParquetWriter(file, schema) as writer:
        for group in batched(rows, _ROW_GROUP):
            writer.write_table(pa.table(list(map(list, zip(*group, strict=True))), schema=schema))


WRITERS: dict[str, Writer] = {".csv": write_csv, ".parquet": write_parquet}


def _as_text(cell: Cell) -> Cell:
    if isinstance(cell, bool):
        return "true" if cell else "false"
    return f"'{cell}" if isinstance(cell, str) and _NEEDS_APOSTROPHE.match(cell) else cell
