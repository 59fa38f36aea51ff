"""The work folder: finished shards, kept until the output is in place.

A shard's name holds a hash of everything that it depends on, so a shard made from anything else is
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

from pcir.batch.shards import FORMAT_VERSION, is_intact
from pcir.data.urls import Location
from pcir.errors import InputError, PcirError
from pcir.provenance import check_format_version
from pcir.storage import write_file

log = logging.getLogger(__name__)

_RECIPE = "pcir-recipe.json"
_LOCK = "pcir-lock"
_SHARD = ".pcir-part"


def default_work(out: Location) -> Path:
    """Name a folder beside a local output, or in the cache for a store, which has no locks."""
    if isinstance(out, Path):
        return out.with_name(f".{out.name}.work")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "pcir" / "batch" / _short_hash(str(out))


class Checkpoint:
    """The shards of one recipe (the model and the options). `open_checkpoint` makes one."""

    def __init__(self, folder: Path, recipe: Mapping[str, object]) -> None:
        self.folder = folder
        stored = {"format_version": FORMAT_VERSION, **recipe}
        self._key = _short_hash(json.dumps(stored, sort_keys=True))
        self._warn_of_changes(stored)
        self._unwritten = json.dumps(stored).encode()  # A run that saves nothing leaves nothing.
        self._earlier = {path.name.partition("-")[0] for path in folder.glob(self.shard("*").name)}
        self._has_warned = False

    def shard(self, chunk: str) -> Path:
        """Return where a chunk's shard is kept."""
        return self.folder / f"{chunk}-{self._key}{_SHARD}"

    def has(self, chunk: str) -> bool:
        """Say whether an interrupted run left this chunk's shard intact."""
        if chunk.partition("-")[0] not in self._earlier:
            return False
        if is_intact(self.shard(chunk)):
            return True
        if not self._has_warned:
            log.warning(
                "Some of DATA has changed since the interrupted run, or its saved work is "
                "damaged. Those rows are scored again."
            )
        self._has_warned = True
        return False

    def save(self, chunk: str, shard: bytes) -> None:
        """Keep a shard. One that a power cut tears fails its checksums, and is scored again."""
        if self._unwritten:
            write_file(self.folder / _RECIPE, self._unwritten, durable=False)
            self._unwritten = b""
        write_file(self.shard(chunk), shard, durable=False)

    def clear(self) -> None:
        """Remove our own files and no others, since the folder may be the user's."""
        for pattern in (f"*{_SHARD}*", "pcir-draft", _RECIPE):  # The second is release 0.1.0's.
            for path in self.folder.glob(pattern):
                path.unlink(missing_ok=True)

    def _warn_of_changes(self, recipe: Mapping[str, object]) -> None:
        try:
            earlier = dict(json.loads((self.folder / _RECIPE).read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            return
        check_format_version(self.folder, earlier.get("format_version"), FORMAT_VERSION)
        if changed := [key for key, value in recipe.items() if earlier.get(key) != value]:
            log.warning(
                "Changed since the interrupted run: %s. None of that run's rows are used.",
                ", ".join(changed).replace("_", " "),
            )


@contextmanager
def open_checkpoint(folder: Path, recipe: Mapping[str, object]) -> Iterator[Checkpoint]:
    """Hold the folder against other runs. The system lets go of it if this process dies."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError):
        raise InputError(
            f"The work folder {folder} cannot be made: a file is in its way. Choose another --work."
        ) from None
    # Not `writer_lock`: a --work folder's parent need not be writable.
    lock = FileLock(folder / _LOCK, thread_local=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise PcirError(
            f"Another run is writing this output (it holds {folder}). "
            "Wait for it, or choose another --out."
        ) from None
    try:
        yield Checkpoint(folder, recipe)
    finally:
        with suppress(OSError):
            if not (folder / _RECIPE).exists():
                (folder / _LOCK).unlink()
                folder.rmdir()
        lock.release()


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
