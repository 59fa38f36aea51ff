"""Parquet files: their columns as text, and the images that a Hugging Face data set keeps there."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from pcir.data.files import open_file
from pcir.data.urls import Location
from pcir.errors import ImageError, InputError


@dataclass(frozen=True, slots=True)
class ParquetImage:
    """One cell of the column `image`. `modified_ns` keeps a rewritten file out of the cache."""

    path: Path
    modified_ns: int
    row_group: int
    index: int

    def read(self) -> bytes:
        try:
            cell = _image_column(self.path, self.modified_ns, self.row_group)[self.index].as_py()
        except InputError as error:
            raise ImageError(str(error)) from error
        return (cell or {}).get("bytes") or b""

    def stamp(self) -> str:
        return repr(self)


def column_names(path: Location) -> list[str]:
    with _open(path) as file:
        return list(file.schema_arrow.names)


def records(
    path: Location, header: Sequence[str], columns: Sequence[int]
) -> Iterator[tuple[int, Sequence[str]]]:
    """Numbered rows of text, in which only the given columns are read and filled."""
    with _open(path) as file:
        first = 1
        names = [header[column] for column in columns]
        for batch in file.iter_batches(4096, columns=names, use_threads=False):
            cells = [[""] * len(batch)] * len(header)
            for column, name in zip(columns, names, strict=True):
                cells[column] = _as_text(batch[name], f'{path}: column "{name}"')
            yield from enumerate(zip(*cells, strict=True), first)
            first += len(batch)


def images(path: Path) -> Iterator[ParquetImage]:
    """Where each row's image is, in the order of `records`."""
    with _open(path) as file:
        sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
    path, modified_ns = path.absolute(), path.stat().st_mtime_ns
    for group, size in enumerate(sizes):
        for index in range(size):
            yield ParquetImage(path, modified_ns, group, index)


@contextmanager
def _open(path: Location) -> Iterator[pq.ParquetFile]:
    with open_file(path) as file:
        try:
            # Without a buffer, Arrow holds a whole row group's column at once.
            yield pq.ParquetFile(file, buffer_size=1 << 16, pre_buffer=False)
        except (pa.ArrowException, OSError, UnicodeError, KeyError) as error:
            raise InputError(
                f"{path} is a truncated or damaged Parquet file ({error}). Copy it again."
            ) from error


def _as_text(values: pa.Array, place: str) -> list[str]:
    try:
        if pa.types.is_floating(values.type):  # Arrow would write a long id with an exponent.
            return ["" if value is None else str(value) for value in values.to_pylist()]
        return [value or "" for value in values.cast(pa.string()).to_pylist()]
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid) as error:
        raise InputError(f"{place} holds {values.type}. Store it as text or numbers.") from error


@lru_cache(maxsize=4)
def _image_column(path: Path, modified_ns: int, row_group: int) -> pa.ChunkedArray:
    # Parquet cannot read less than a row group, and neighbouring rows are usually wanted next.
    with _open(path) as file:
        return file.read_row_group(row_group, columns=["image"], use_threads=False)["image"]
