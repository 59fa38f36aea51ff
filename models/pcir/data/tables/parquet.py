"""Parquet files: their columns as text, and the images that a Hugging Face data set keeps there."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pcir.data.files import MAX_CELL_CHARACTERS, MIB, Limits, reading
from pcir.data.urls import Location
from pcir.errors import InputError

MAX_GROUP_MIB = 256  # Of a row group, which may be a single page, in a file that is small.
_MAX_RATIO = 100


def column_names(path: Location, limits: Limits) -> list[str]:
    """Read the headings, and refuse a file of too many rows."""
    with _open(path) as file:
        limits.check_count(sum(group_sizes(path)), "rows", path)
        return list(file.schema_arrow.names)


def records(
    path: Location, header: Sequence[str], columns: Sequence[int]
) -> Iterator[tuple[int, Sequence[str]]]:
    """Yield numbered rows of text, in which only the given columns are read and filled."""
    names = [header[column] for column in columns]
    batch_size = _safe_batch_size(path, names)
    with _open(path) as file:
        first = 1
        for batch in file.iter_batches(batch_size, columns=names, use_threads=False):
            cells = [[""] * len(batch)] * len(header)
            for column, name in zip(columns, names, strict=True):
                cells[column] = list(map(_as_text, batch[name].to_pylist()))
            yield from enumerate(zip(*cells, strict=True), first)
            first += len(batch)


def group_sizes(path: Location) -> list[int]:
    """Return the number of records in each row group."""
    with _open(path) as file:
        return [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]


def images(path: Location, group: int) -> list[bytes]:
    """Read the encoded images of one row group, which is the least that Parquet can read."""
    with _open(path) as file:
        cells = file.read_row_group(group, columns=["image"], use_threads=False)["image"]
    return [(cell or {}).get("bytes") or b"" for cell in cells.to_pylist()]


def _safe_batch_size(path: Location, names: list[str]) -> int:
    """Refuse columns that would unpack to any size, as one long value that repeats does."""
    batch_size = 4096
    with reading(path), path.open("rb") as raw, _open(path) as file:
        most = max(MAX_GROUP_MIB * MIB, _MAX_RATIO * raw.seek(0, io.SEEK_END))
        for name in names:
            kind = file.schema_arrow.field(name).type
            if pa.types.is_nested(kind) or pa.types.is_fixed_size_binary(kind):
                raise InputError(f'{path}: column "{name}" holds {kind}. Store it as text.')
    with _open(path) as file, _open(path, read_dictionary=names) as encoded:
        leaves = {file.schema.column(index).path: index for index in range(len(file.schema))}
        for number in range(file.num_row_groups):
            group = file.metadata.row_group(number)
            if group.total_byte_size > most:
                raise InputError(f"{path}: a row group is over the limit of {most >> 20} MiB.")
            # Read first: on a column's damaged metadata that raises, where `group.column` aborts.
            if next(file.iter_batches(1, [number], names, use_threads=False), None) is None:
                continue
            for name in names:
                chunk = group.column(leaves[name])
                if chunk.physical_type != "BYTE_ARRAY":
                    continue
                if any(encoding.startswith("DELTA") for encoding in chunk.encodings):
                    # Each value may repeat most of the one before, and none is over the total.
                    safe = MAX_GROUP_MIB * MIB // (4 * abs(chunk.total_uncompressed_size) + 1)
                    batch_size = min(batch_size, max(1, safe))
                elif chunk.has_dictionary_page:
                    first = next(encoded.iter_batches(1, [number], [name], use_threads=False))[0]
                    lengths = pc.binary_length(getattr(first, "dictionary", first))
                    if (pc.max(lengths).as_py() or 0) > 4 * MAX_CELL_CHARACTERS:
                        limit = f"the limit of {MAX_CELL_CHARACTERS:,} characters"
                        raise InputError(f'{path}: column "{name}" holds a value over {limit}.')
    return batch_size


@contextmanager
def _open(path: Location, **options: Any) -> Iterator[pq.ParquetFile]:
    with reading(path), path.open("rb") as file:
        try:
            # Without a buffer, Arrow holds a whole row group's column at once.
            yield pq.ParquetFile(file, buffer_size=1 << 16, pre_buffer=False, **options)
        except (pa.ArrowException, OSError, UnicodeError, KeyError, OverflowError) as error:
            raise InputError(f"{path} is a truncated or damaged Parquet file ({error}).") from error


def _as_text(value: object) -> str:
    """Arrow's own cast would give long numbers an exponent, and refuse UUIDs."""
    return value.decode() if isinstance(value, bytes) else "" if value is None else str(value)
