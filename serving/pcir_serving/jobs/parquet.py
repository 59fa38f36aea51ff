"""A job's results as Parquet, made from its CSV when they are first asked for."""

import csv
from pathlib import Path

from pcir.batch.tables import Cell, write_parquet
from pcir.storage import atomic_file


def ensure(source: Path, target: Path) -> None:
    """Convert the CSV file `source` unless `target` is there already. It blocks."""
    if not target.exists():
        with atomic_file(target) as new, source.open(encoding="utf-8", newline="") as file:
            columns = next(rows := csv.reader(file))
            write_parquet(new, columns, (list(map(_value, columns, row)) for row in rows))


def _value(column: str, text: str) -> Cell:
    if not text:
        return None
    if column in ("score", "p_value"):
        return float(text)
    if column in ("is_anomaly", "calibrated"):
        return text == "true"
    return text.removeprefix("'")  # It kept a spreadsheet from running the text.
