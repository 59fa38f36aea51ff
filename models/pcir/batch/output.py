"""Where results go: checked before any scoring, and written whole, on a disk or in a store."""

import os
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from pcir.batch.chunks import REMOTE_THREADS
from pcir.batch.tables import WRITERS
from pcir.batch.work import Entry
from pcir.data import MANIFEST, Dataset, Row
from pcir.data.sources.table import PROVENANCE
from pcir.data.urls import Location, Url, locate
from pcir.errors import InputError
from pcir.parallel import map_ahead
from pcir.storage import atomic_file

# In these, an upload is invisible until it is complete.
_OBJECT_STORES = ("s3://", "s3a://", "gs://", "gcs://", "az://", "abfs://")
_PICTURE = re.compile(r"\d{7,}-[A-Za-z0-9_-]*\.png")


def record_of(out: Location) -> Location:
    """Name a table's provenance record."""
    return out.parent / f"{out.name}{PROVENANCE}"


def check_output(out: Location, dataset: Dataset) -> None:
    """Refuse a table that cannot be written, or that would take the place of an input."""
    if out.suffix.casefold() not in WRITERS:
        raise InputError(f"--out {out} is neither a .csv nor a .parquet file. Name it as one.")
    if out.is_dir():
        raise InputError(f"--out {out} is a folder. Name a file.")
    if out.resolve().suffix.casefold() != out.suffix.casefold():
        raise InputError(f"--out {out} is a link to {out.resolve()}, which would be lost.")
    for target in (out, record_of(out)):
        if any(_is_same(target, source) for source in dataset.files):
            raise InputError(f"{target} is DATA itself, which would be lost. Choose another --out.")
    if out.name.casefold() == MANIFEST and dataset.root and _is_same(out.parent, dataset.root):
        raise InputError(f"--out {out} is where DATA's folder keeps its labels. Choose another.")
    check_folder(out.parent)


def check_folder(folder: Location) -> None:
    """Make a folder, and try writing to it."""
    probe = folder / f".pcir-{uuid.uuid4().hex}"
    try:
        if isinstance(folder, Path):
            folder.mkdir(parents=True, exist_ok=True)
        elif not folder.address.startswith(_OBJECT_STORES):  # There it would make a bucket.
            with folder.store() as (store, path):
                store.makedirs(path, exist_ok=True)
        probe.write_bytes(b"")
        probe.unlink(missing_ok=True)
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror or error
        raise InputError(f"{folder} cannot be written to: {cause}.") from error


def check_pictures(folder: Location, rows: Iterable[Row]) -> None:
    """Refuse a folder of heat maps in which a picture could overwrite one of these patches."""
    for row in rows:
        image = locate(row.image) if isinstance(row.image, str | Path | Url) else None
        if image and _PICTURE.fullmatch(image.name) and _is_same(image.parent, folder):
            raise InputError(f"--heatmaps {folder} holds {row.path}: a picture could overwrite it.")


def picture_name(row: int, entry: Entry) -> str | None:
    """Name a heat map by its row's number, with nothing that any system reads as a path."""
    stem = PurePosixPath(entry.path.replace("\\", "/")).stem
    return f"{row:07d}-{re.sub(r'[^A-Za-z0-9_-]+', '_', stem)[:80]}.png" if entry.picture else None


def write_pictures(folder: Location, entries: Iterable[Entry]) -> None:
    """Write the heat maps of a whole run. One that a kill cuts short is written again."""

    def write(numbered: tuple[int, Entry]) -> None:
        if name := picture_name(*numbered):
            if isinstance(folder, Path):  # A link of this name would lead out of the folder.
                (folder / name).unlink(missing_ok=True)
            (folder / name).write_bytes(numbered[1].picture or b"")

    for _ in map_ahead(write, enumerate(entries, 1), REMOTE_THREADS):
        pass


@contextmanager
def atomic_output(target: Location, work: Path) -> Iterator[Path]:
    """Yield a local path, whose file replaces `target` if the block succeeds."""
    if isinstance(target, Path):
        with atomic_file(target) as temporary:
            yield temporary
        return
    temporary = work / "pcir-upload"
    try:
        yield temporary
        with target.store() as (store, path):
            if target.address.startswith(_OBJECT_STORES):
                store.put_file(str(temporary), path)
            else:
                store.put_file(str(temporary), partial := f"{path}.{os.getpid()}.tmp")
                store.mv(partial, path)
    finally:
        temporary.unlink(missing_ok=True)


def _is_same(one: Location, other: Location) -> bool:
    if isinstance(one, Path) and isinstance(other, Path):
        return one.exists() and other.exists() and one.samefile(other)
    return str(one).rstrip("/") == str(other).rstrip("/")
