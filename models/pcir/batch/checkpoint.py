"""The work folder: finished parts, kept until the output is in place.

A part's name holds a hash of everything that it depends on, so a part made from anything else is
never found, and one that is found needs no other record.
"""

import hashlib
import json
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from pcir.batch.shards import FORMAT_VERSION, is_sound
from pcir.data.urls import Location
from pcir.errors import InputError, PcirError

logger = logging.getLogger(__name__)

_RECIPE = "pcir-recipe.json"
_DRAFT = "pcir-draft"
_LOCK = "pcir-lock"
_PART = ".pcir-part"


def default_work(out: Location) -> Path:
    """Beside a local output. Stores have neither locks nor renames, so theirs is in the cache."""
    if isinstance(out, Path):
        return out.with_name(f".{out.name}.work")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "pcir" / "batch" / short_hash(str(out))


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


class Work:
    """The parts that one recipe (the model and the options) has made. `open_work` makes one."""

    def __init__(self, folder: Path, recipe: Mapping[str, object]) -> None:
        self.folder = folder
        stored = {"format_version": FORMAT_VERSION, **recipe}
        self._key = short_hash(json.dumps(stored, sort_keys=True))
        self._compare(stored)
        self._write(folder / _RECIPE, json.dumps(stored).encode())
        self._earlier = {part.name.partition("-")[0] for part in folder.glob(self.part("*").name)}
        self._has_warned = False

    def part(self, chunk: str) -> Path:
        return self.folder / f"{chunk}-{self._key}{_PART}"

    def has(self, chunk: str) -> bool:
        if chunk.partition("-")[0] not in self._earlier:
            return False
        if is_sound(self.part(chunk)):
            return True
        if not self._has_warned:
            logger.warning(
                "Some of DATA has changed since the interrupted run, or its saved work is "
                "damaged. Those rows are scored again."
            )
        self._has_warned = True
        return False

    def save(self, chunk: str, part: bytes) -> None:
        self._write(self.part(chunk), part)

    def clear(self) -> None:
        """Only our own files, since the folder may be the user's."""
        for path in [*self.folder.glob(f"*{_PART}"), self.folder / _RECIPE]:
            path.unlink(missing_ok=True)

    def _compare(self, recipe: Mapping[str, object]) -> None:
        try:
            earlier = dict(json.loads((self.folder / _RECIPE).read_bytes()))
            is_newer = earlier["format_version"] > FORMAT_VERSION
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return
        if is_newer:
            raise InputError(
                f"{self.folder} holds work in format {earlier['format_version']}, and this pcir "
                f"reads up to {FORMAT_VERSION}. Upgrade pcir, or delete the folder to start again."
            )
        if changed := [key for key, value in recipe.items() if earlier.get(key) != value]:
            logger.warning(
                "Changed since the interrupted run: %s. None of that run's rows are used.",
                ", ".join(changed).replace("_", " "),
            )

    def _write(self, path: Path, data: bytes) -> None:
        # No fsync: a part that a power cut tears fails its checksums, and is scored again.
        draft = self.folder / _DRAFT
        try:
            draft.write_bytes(data)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def open_work(folder: Path, recipe: Mapping[str, object]) -> Iterator[Work]:
    """Hold the folder against other runs. The system lets go of it if this process dies."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError):
        raise InputError(
            f"The work folder {folder} cannot be made: a file is in its way. Choose another --work."
        ) from None
    lock = FileLock(folder / _LOCK, thread_local=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise PcirError(
            f"Another run is writing this output (it holds {folder}). "
            "Wait for it, or choose another --out."
        ) from None
    try:
        yield Work(folder, recipe)
    finally:
        with suppress(OSError):
            if not (folder / _RECIPE).exists():
                (folder / _LOCK).unlink()
                folder.rmdir()
        lock.release()
