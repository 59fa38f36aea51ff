"""Puts finished files in place, whole or not at all, on a disk or in a store."""

import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from pcir.batch.checkpoint import short_hash
from pcir.batch.tables import WRITERS
from pcir.data.urls import Location, Url
from pcir.errors import InputError
from pcir.storage import atomic_file

# In these, an upload is invisible until it is complete.
_OBJECT_STORES = ("s3://", "s3a://", "gs://", "gcs://", "az://", "abfs://")


def record_of(out: Location) -> Location:
    return out.parent / f"{out.name}.provenance.json"


def check_output(out: Location) -> None:
    """Refuse an output that cannot be written, before any time is spent on scoring."""
    if out.suffix.casefold() not in WRITERS:
        raise InputError(f"--out {out} is neither a .csv nor a .parquet file. Name it as one.")
    if out.is_dir():
        raise InputError(f"--out {out} is a folder. Name a file.")
    check_folder(out.parent)


def check_folder(folder: Location) -> None:
    """Make the folder, and try writing to it."""
    probe = folder / f".pcir-{uuid.uuid4().hex}"
    try:
        if isinstance(folder, Path):
            folder.mkdir(parents=True, exist_ok=True)
        elif not folder.address.startswith(_OBJECT_STORES):  # There it would make a bucket.
            with folder.store() as (store, path):
                store.makedirs(path, exist_ok=True)
        write_picture(probe, b"")
        _remove(probe)
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror or error
        raise InputError(f"{folder} cannot be written to: {cause}.") from error


def picture_name(row: int, path: str) -> str:
    """Unique by its row's number, and with nothing in it that any system reads as a path."""
    stem = PurePosixPath(path.replace("\\", "/")).stem
    return f"{row:07d}-{re.sub(r'[^A-Za-z0-9_-]+', '_', stem)[:80]}.png"


def write_picture(target: Location, data: bytes) -> None:
    if isinstance(target, Url):
        with target.store() as (store, path):
            store.pipe_file(path, data)
    else:
        target.unlink(missing_ok=True)  # A link of this name would lead out of the folder.
        target.write_bytes(data)


@contextmanager
def publishing(out: Location, work: Path) -> Iterator[tuple[Path, Path]]:
    """Drafts of the table and its record, which take their places if the block succeeds."""
    # A rename needs the same disk. Named after the work folder, whose lock then covers them,
    # and whose next run overwrites any that a kill left behind.
    folder = out.parent if isinstance(out, Path) else work
    stem = f".pcir-{short_hash(str(work.resolve()))}"
    table, record = folder / f"{stem}-table.draft", folder / f"{stem}-record.draft"
    try:
        yield table, record
        _remove(record_of(out))  # The old record must never stand beside the new table.
        _move(table, out)
        _move(record, record_of(out))
    finally:
        table.unlink(missing_ok=True)
        record.unlink(missing_ok=True)


def _move(draft: Path, target: Location) -> None:
    if isinstance(target, Path):
        with atomic_file(target) as temporary:
            draft.rename(temporary)
        return
    with target.store() as (store, path):
        if target.address.startswith(_OBJECT_STORES):
            store.put_file(str(draft), path)
        else:
            store.put_file(str(draft), partial := f"{path}{draft.name}")
            store.mv(partial, path)


def _remove(target: Location) -> None:
    with suppress(FileNotFoundError):
        if isinstance(target, Path):
            target.unlink()
        else:
            with target.store() as (store, path):
                store.rm_file(path)
