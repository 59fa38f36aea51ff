"""What the readers of published data sets share: their metadata tables and the check of a copy."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from pcir.data.dataset import Dataset, Row
from pcir.data.tables import Table, open_table
from pcir.errors import InputError


def table_with(path: Path, columns: Sequence[str]) -> Table | None:
    """Open the table in this file, if there is one and it has all these columns."""
    if not path.is_file():
        return None
    table = open_table(path, lambda cells: set(columns) <= set(cells))
    return table if set(columns) <= set(table.header) else None


def find_metadata(path: Path, columns: Sequence[str]) -> tuple[Table, Path] | None:
    """Open the metadata table that `path` is or holds, and give the folder of its images."""
    file = path / "metadata.csv" if path.is_dir() else path
    try:
        table = table_with(file, columns) if file.suffix == ".csv" else None
    except InputError:  # Anyone's folder of images may hold a file of that name.
        return None
    return (table, file.absolute().parent) if table and "path" not in table.header else None


def parse_records(table: Table, columns: Sequence[str], parse: Callable[..., Row]) -> Iterator[Row]:
    """Call `parse` with each record's cells in the given columns."""
    positions = [table.header.index(column) for column in columns]
    for number, cells in table.records(positions):
        if not any(cells):
            continue
        try:
            row = parse(*[cells[position] for position in positions])
        except (ValueError, LookupError):
            raise InputError(
                f'{table.place} {number}: "{",".join(cells)[:200]}" is not a row of this data set, '
                f"whose columns are {','.join(table.header)}. Copy the file again."
            ) from None
        yield row


def checked_copy(
    title: str,
    rows: Callable[[], Iterator[Row]],
    official: Mapping[str, int]
) -> Dataset:
    """Check every row, count by split and site, and say where the copy is not the official set."""
    counts = Counter((row.split, row.site) for row in rows())
    if not counts:
        raise InputError(f"{title} has no rows. Copy it again.")
    parts = [f"{title}, {counts.total():,} rows"]
    differences = []
    for split, expected in official.items():
        sites = {site: count for (name, site), count in counts.items() if name == split}
        if sites:
            parts.append(f"{split}: " + ", ".join(f"{s} {sites[s]:,}" for s in sorted(sites)))
        if (found := sum(sites.values())) != expected:
            differences.append(f"{split} has {found:,} of {expected:,}")
    if differences:
        parts.append(f"differs from the official set: {', '.join(differences)}")
    else:
        parts.append("each split has the official count")
    return Dataset("; ".join(parts), rows, size=counts.total())
