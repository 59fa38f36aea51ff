"""A shard is a scored chunk as bytes: a zip file, for the checksums that it brings."""

import io
import json
import zipfile
from collections.abc import Iterator, Sequence
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pcir.results import Status

FORMAT_VERSION = 1


class Cells(NamedTuple):
    """A `Result` as a row of the table, which is far cheaper to make."""

    name: str
    site: str
    slide: str | None
    status: Status
    score: float | None
    p_value: float | None
    is_anomaly: bool | None
    calibrated: bool
    message: str | None


FIELDS = Cells._fields
cells_of = attrgetter(*FIELDS)


class Entry(NamedTuple):
    """All that is kept of one patch. `picture` is its heat map as a PNG file."""

    result: Cells
    observation: NDArray[np.floating] | None
    picture: bytes | None


def pack(entries: Sequence[Entry]) -> bytes:
    """Turn a chunk's entries into a shard."""
    results = [entry.result for entry in entries]
    observed = {i: e.observation for i, e in enumerate(entries) if e.observation is not None}
    index = json.dumps({"results": results, "observed": list(observed)}, ensure_ascii=False)
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr("index.json", index.encode(errors="replace"))  # Names may not be UTF-8.
        with archive.open("observations.npy", "w") as file:
            np.save(file, np.array(list(observed.values())), allow_pickle=False)
        for number, entry in enumerate(entries):
            if entry.picture:
                archive.writestr(f"{number}.png", entry.picture)
    return packed.getvalue()


def unpack(shard: Path) -> Iterator[Entry]:
    """Read a shard's entries, in order."""
    with zipfile.ZipFile(shard) as archive:
        index = json.loads(archive.read("index.json"))
        observations = np.load(io.BytesIO(archive.read("observations.npy")))
        observed = dict(zip(index["observed"], observations, strict=True))
        members = set(archive.namelist())
        for number, values in enumerate(index["results"]):
            picture = archive.read(name) if (name := f"{number}.png") in members else None
            yield Entry(Cells(*values), observed.get(number), picture)


def is_intact(shard: Path) -> bool:
    """Say whether a shard is there, and passes its checksums."""
    try:
        with zipfile.ZipFile(shard) as archive:
            return archive.testzip() is None and "index.json" in archive.namelist()
    except (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile):
        return False
