"""The one way to write atomically, to lock and to resume.

A writer locks its target, builds the replacement under a temporary name beside it, and renames it
into place. So after a kill or a power cut, a path holds its old contents or its new ones. The
temporary name is fixed, so the next writer removes what a killed one left.

A long run resumes by writing each finished piece atomically, marked with all the inputs that it
depends on: in its name (`inputs_key`), or in a record (`changed_inputs`). The next run takes over
the pieces that have its own inputs, and makes the others again.
"""

import ctypes
import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from pcir.errors import InputError, PcirError
from pcir.provenance import check_format_version

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class Busy(PcirError):
    """Another thread or process holds the lock that was asked for."""


@contextmanager
def writer_lock(target: Path, *, wait: bool = True) -> Iterator[None]:
    """Keep other writers of `target` out, for instance from reading it until writing it back.

    The lock is re-entrant within a thread, and the system releases it if the process dies.
    Without `wait`, a lock that is held raises `Busy`.
    """
    lock = FileLock(_beside(target, "lock"), is_singleton=True)
    try:
        lock.acquire(blocking=wait)
    except Timeout:
        raise Busy(f"Another run is writing {target}. Wait, or choose another output.") from None
    try:
        yield
    finally:
        if lock.lock_counter == 1:
            Path(lock.lock_file).unlink(missing_ok=True)
        lock.release()


@contextmanager
def atomic_file(target: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path, whose file replaces `target` if the block succeeds.

    If `target` is a symbolic link, the file that it names is replaced. A file that is cheap to
    check and make again need not be `durable`, which is to say flushed to disk.
    """
    target, temporary = target.resolve(), _beside(target, "tmp")
    with writer_lock(target):
        _remove(temporary)
        try:
            yield temporary
            if durable:
                _flush([*temporary.rglob("*"), temporary])
            if target.exists():
                shutil.copymode(target, temporary)
            if temporary.is_dir() and target.exists():
                _swap(temporary, target)
            else:
                temporary.replace(target)
            if durable:
                _flush([target.parent])
        finally:
            _remove(temporary)


def write_file(target: Path, data: bytes, *, durable: bool = True) -> None:
    """Replace `target` with `data` atomically."""
    with atomic_file(target, durable=durable) as temporary:
        temporary.write_bytes(data)


@contextmanager
def atomic_folder(target: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield an empty folder, which replaces `target` and all in it if the block succeeds."""
    with atomic_file(target, durable=durable) as temporary:
        recover_folder(target)
        temporary.mkdir()
        yield temporary


def recover_folder(target: Path) -> None:
    """Put back a folder whose replacement was killed between its two renames."""
    target = target.resolve()
    if target.name and (previous := _beside(target, "previous")).exists():
        with writer_lock(target):
            if previous.exists() and not target.exists():
                previous.rename(target)


def refuse_overwrite(target: Path, inputs: Iterable[Path]) -> None:
    """Raise an `InputError` if writing `target` would destroy one of `inputs`."""
    if not target.exists():
        return
    for source in filter(Path.exists, inputs):
        if any(map(target.samefile, [source, *source.resolve().parents])):
            raise InputError(f"Writing {target} would destroy the input {source}. Write elsewhere.")


def inputs_key(inputs: Mapping[str, object]) -> str:
    """Return a short name that only these inputs have."""
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:16]


def changed_inputs(record: Mapping[str, object], inputs: Mapping[str, object]) -> list[str]:
    """Name the inputs that a stored record lacks or differs in. If none, its work is done."""
    stored = json.loads(json.dumps(inputs))  # A tuple comes back as a list.
    return [name for name, value in stored.items() if name not in record or record[name] != value]


def read_record(path: Path, supported: int) -> dict[str, Any]:
    """Read a record of a format up to `supported`. It is empty if it is missing or damaged."""
    try:
        record = dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError):
        return {}
    check_format_version(path, record.get("format_version"), supported)
    return record


def write_record(path: Path, record: Mapping[str, object], *, durable: bool = True) -> None:
    """Write a record as JSON, atomically."""
    write_file(path, (json.dumps(record, indent=2) + "\n").encode(), durable=durable)


def file_digest(path: Path) -> str:
    """Return a file's SHA-256."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _beside(target: Path, role: str) -> Path:
    target = target.resolve()
    return target.with_name(f".{target.name}.{role}")


def _swap(new: Path, target: Path) -> None:
    """Put `new` at `target`, in one step where Linux and the file system can (NFS cannot)."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    previous = _beside(target, "previous")
    _remove(previous)
    if rename is None or rename(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(target), _RENAME_EXCHANGE):
        target.rename(previous)
        try:
            new.rename(target)
        finally:
            recover_folder(target)
        _remove(previous)


def _flush(paths: Iterable[Path]) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
