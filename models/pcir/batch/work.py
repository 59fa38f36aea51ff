"""The work folder: a shard for each scored chunk, kept until the output is in place.

A shard's name holds a hash of everything that it depends on, so one that is found is the right one.
It is an .npz file, for the checksums that this brings.
"""

import io
import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from platformdirs import user_cache_path

from pcir import storage
from pcir.data.urls import Location
from pcir.errors import InputError
from pcir.parallel import retry_npy
from pcir.results import Status

log = logging.getLogger(__name__)

FORMAT_VERSION = 2

_RECIPE = "pcir-recipe.json"
_SHARD = ".pcir-part"


class Entry(NamedTuple):
    """All that is kept of one patch: the table's `COLUMNS`, then what drift and heat maps need."""

    path: str
    site: str
    slide: str | None
    status: Status
    score: float | None
    p_value: float | None
    is_anomaly: bool | None
    calibrated: bool
    message: str | None
    patient: str | None
    observation: NDArray[np.floating] | None
    picture: bytes | None


COLUMNS = Entry._fields[:-3]


def pack(entries: Sequence[Entry]) -> bytes:
    """Turn a chunk's entries into a shard."""
    rows = [(*entry[:-2], entry.observation is not None) for entry in entries]
    observed = [entry.observation for entry in entries if entry.observation is not None]
    # A name that is not UTF-8 could not go into the table.
    files = {"rows": json.dumps(rows, ensure_ascii=False).encode(errors="replace")}
    files |= {str(number): entry.picture for number, entry in enumerate(entries) if entry.picture}
    arrays: dict[str, Any] = {name: np.frombuffer(data, np.uint8) for name, data in files.items()}
    np.savez(packed := io.BytesIO(), observed=np.array(observed), **arrays)
    return packed.getvalue()


class Work:
    """The shards of one recipe (the model and the options). `open_work` makes one."""

    def __init__(self, folder: Path, recipe: Mapping[str, object], out: str) -> None:
        self.folder = folder
        self._record = {"format_version": FORMAT_VERSION, **recipe, "out": out}
        self._key = storage.inputs_key(self._record)
        self._is_recorded = False  # A run that saves nothing leaves nothing.
        earlier = storage.read_record(folder / _RECIPE, FORMAT_VERSION)
        if earlier.get("out", out) != out:
            raise InputError(
                f"{folder} holds the unfinished work of {earlier['out']}, which would be lost. "
                "Finish that run, or choose another --work."
            )
        if earlier and (changed := storage.changed_inputs(earlier, recipe)):
            names = ", ".join(changed).replace("_", " ")
            log.warning("Changed since the interrupted run: %s. None of its rows are used.", names)

    def load(self, chunk: str) -> list[Entry]:
        """Read a chunk's entries, in order."""
        with self._shard(chunk).open("rb") as file, np.load(file) as archive:
            arrays = {name: retry_npy(partial(archive.get, name)) for name in archive}
        observed = iter(arrays.pop("observed"))
        files = {name: array.tobytes() for name, array in arrays.items()}
        return [
            Entry._make([*cells, next(observed) if is_observed else None, files.get(str(number))])
            for number, (*cells, is_observed) in enumerate(json.loads(files["rows"]))
        ]

    def has(self, chunk: str) -> bool:
        """Say whether an interrupted run left this chunk's shard, and it passes its checksums."""
        with suppress(Exception):  # Damage makes numpy and zipfile raise many types of error.
            return bool(self.load(chunk))
        return False

    def save(self, chunk: str, shard: bytes) -> None:
        """Keep a shard. One that a power cut tears fails its checksums, and is scored again."""
        if not self._is_recorded:
            storage.write_record(self.folder / _RECIPE, self._record, durable=False)
            self._is_recorded = True
        storage.write_file(self._shard(chunk), shard, durable=False)

    def clear(self) -> None:
        """Remove our own files and no others, since the folder may be the user's."""
        # The second and third are what releases 0.1.0 and 0.2.0 kept here.
        for pattern in (f"*{_SHARD}*", "pcir-draft", "pcir-lock", _RECIPE):
            for path in self.folder.glob(pattern):
                path.unlink(missing_ok=True)

    def _shard(self, chunk: str) -> Path:
        return self.folder / f"{chunk}-{self._key}{_SHARD}"


def default_work(out: Location) -> Path:
    """Name a folder beside a local output, or in the cache for a store, which has no locks."""
    if isinstance(out, Path):
        return out.with_name(f".{out.name}.work")
    return user_cache_path("pcir") / "batch" / storage.inputs_key({"out": str(out)})


@contextmanager
def open_work(folder: Path, recipe: Mapping[str, object], out: Location) -> Iterator[Work]:
    """Hold the folder against other runs, and remove it afterwards if it is empty."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError):
        raise InputError(f"--work {folder} cannot be made: a file is in its way.") from None
    # A relative name stays true if the output and its work are moved together.
    name = os.path.relpath(out, folder) if isinstance(out, Path) else str(out)
    try:
        with storage.writer_lock(folder / _RECIPE, wait=False):
            yield Work(folder, recipe, name)
    finally:
        with suppress(OSError):
            folder.rmdir()
