"""A job's results as Parquet, made from its CSV when they are first asked for.

That is done in a process of its own: once imported, Arrow would hold 80 MB of a worker for good.
"""

import csv
import subprocess
import sys
import threading
from pathlib import Path

from pcir.batch.tables import Cell, write_parquet
from pcir.errors import PcirError
from pcir.storage import atomic_file

_ONE_AT_A_TIME = threading.Lock()


def ensure(source: Path, target: Path) -> None:
    """Convert the CSV file `source` unless `target` is there already. It blocks."""
    with _ONE_AT_A_TIME:
        if not target.exists():
            command = [sys.executable, "-m", __name__, str(source), str(target)]
            done = subprocess.run(command, capture_output=True, text=True, check=False)
            if done.returncode:
                cause = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
                raise PcirError(f"The Parquet file cannot be written ({cause}). Ask for CSV.")


def _convert(source: Path, target: Path) -> None:
    with atomic_file(target) as new, source.open(encoding="utf-8", newline="") as file:
        rows = csv.reader(file)
        columns = next(rows)
        write_parquet(new, columns, (list(map(_value, columns, row)) for row in rows))


def _value(column: str, text: str) -> Cell:
    if not text:
        return None
    if column in ("score", "p_value"):
        return float(text)
    if column in ("is_anomaly", "calibrated"):
        return text == "true"
    return text.removeprefix("'")  # It kept a spreadsheet from running the text.


if __name__ == "__main__":
    csv.field_size_limit(2**31 - 1)
    _convert(*map(Path, sys.argv[1:]))
