"""The server's answers as Python values."""

import io
import os
from collections.abc import Callable
from dataclasses import dataclass, field, is_dataclass
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeVar, get_args, get_origin, get_type_hints

from pcir.batch.tables import read_table
from pcir.storage import write_file

if TYPE_CHECKING:
    from pandas import DataFrame

T = TypeVar("T")

_field_types: Callable[[Any], dict[str, Any]] = cache(get_type_hints)


class Job(SimpleNamespace):
    """A job as it was when the server answered, with the fields of `GET /v1/jobs/ID`."""

    id: str
    state: str


@dataclass(frozen=True)
class TableFile:
    """A table that the server sent, in the `format` "csv" or "parquet"."""

    data: bytes = field(repr=False)
    format: str

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the file atomically, and return its path."""
        write_file(Path(path), self.data)
        return Path(path)

    def to_pandas(self) -> "DataFrame":
        """Read the table, with names exactly as they were given."""
        return read_table(io.BytesIO(self.data), f".{self.format}")


def from_json(kind: type[T], given: dict[str, Any]) -> T:
    """Build a dataclass and those in it.

    Nothing is validated, as pydantic would: a newer server may send more fields and states.
    """
    types = _field_types(kind)
    return kind(**{name: _value(types[name], given[name]) for name in types.keys() & given})


def _value(kind: Any, given: Any) -> Any:
    container, item = get_origin(kind), (get_args(kind) or [None])[-1]
    if isinstance(item, type) and is_dataclass(item):
        if container is list:
            return [from_json(item, each) for each in given]
        if container is dict:
            return {name: from_json(item, each) for name, each in given.items()}
    return given
