"""The server's answers as Python values."""

import io
import os
from collections.abc import Callable
from dataclasses import dataclass, field, is_dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, get_args, get_origin, get_type_hints

from pcir.batch.tables import read_table
from pcir.storage import write_file

if TYPE_CHECKING:
    from pandas import DataFrame

T = TypeVar("T")

_field_types: Callable[[Any], dict[str, Any]] = cache(get_type_hints)


@dataclass(frozen=True, kw_only=True)
class Job:
    """A job, as it was when the server answered.

    Attributes:
        state: `queued`, `running`, `done`, `failed` or `cancelled`.
        kind: `patches` or `slides`, which `done` and `total` count. None until the data is read.
        description, skipped: How the data was read, and the files passed over, by reason.
        summary: Counts and drift by site, once it is done.
        message: Why it failed.
    """

    id: str
    state: str
    model: str
    revision: str | None = None
    name: str | None = None
    kind: str | None = None
    created: str
    ended: str | None = None
    pixels_kept_until: str | None = None
    done: int
    total: int | None
    description: str | None = None
    skipped: dict[str, int] = field(default_factory=dict)
    summary: dict[str, Any] | None
    message: str | None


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
