"""The server's answers as Python values."""

import io
import os
from collections.abc import Callable
from dataclasses import dataclass, field, is_dataclass
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, get_args, get_origin, get_type_hints

from pcir.batch.tables import read_table
from pcir.storage import write_file

if TYPE_CHECKING:
    from pandas import DataFrame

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


def from_json(kind: Any, given: Any) -> Any:
    """Build dataclasses, also in lists, dictionaries and one another.

    Nothing is validated, as pydantic would: a newer server may send more fields and states.
    """
    if isinstance(kind, type) and is_dataclass(kind):
        types = _field_types(kind)
        return kind(**{name: from_json(types[name], given[name]) for name in types.keys() & given})
    if get_origin(kind) is list:
        return [from_json(get_args(kind)[0], each) for each in given]
    if get_origin(kind) is dict:
        return {name: from_json(get_args(kind)[1], each) for name, each in given.items()}
    return given
