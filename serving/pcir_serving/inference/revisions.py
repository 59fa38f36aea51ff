"""Copies of bundles: those in the model store, and the server's own, with a record of their use.

Workers load from the server's copies, so one that is restarted gets the model in service, whatever
is at the served path by then. The copies outlast a restart, and replicas share them.
"""

import logging
import os
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from platformdirs import user_state_dir
from pydantic import BaseModel, ValidationError

from pcir import storage
from pcir.bundle import CARD, INDEX, Bundle, open_bundle, refuse_chance
from pcir.errors import InputError
from pcir_serving.settings import Settings

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_RECORD = "in-service.json"


class Copy(BaseModel):
    """A bundle that the server keeps."""

    folder: Path
    name: str | None
    revision: str


class InService(BaseModel):
    """What a server serves. It has `left` some revisions by choice, since it last reloaded."""

    format_version: int = FORMAT_VERSION
    path: str  # Or the tag that the server was started with.
    live: Copy
    left: set[str]
    previous: Copy | None = None
    shadow: Copy | None = None

    def folders(self) -> set[Path]:
        """Give the folders that are in use."""
        return {copy.folder for copy in (self.live, self.previous, self.shadow) if copy}


def first_bundle(settings: Settings) -> tuple[Bundle, set[str]]:
    """Open the bundle that a server starts with, and give the revisions that it has left.

    It is the one at the path, unless a rollback or a switch left that. The server's own record
    speaks first, and then the newest of a server that has stopped, as it may have had another port.
    """
    named, own = open_bundle(settings.bundle), _copies_folder(settings)
    if os.access(own / _RECORD, os.R_OK) and not _read(own):
        raise InputError(
            f"{own / _RECORD} is damaged, so a rollback may be forgotten. Restore it, or delete it "
            f"to serve {settings.bundle}."
        )
    others = sorted(own.parent.glob("served-*"), key=lambda folder: -folder.stat().st_mtime)
    found = map(_read, [own, *filter(_has_stopped, others)])
    records = (record for record in found if record and record.path == settings.bundle)
    last = next((r for r in records if named.revision in {r.live.revision, *r.left}), None)
    live, left = named, set[str]()
    if last and named.revision in last.left:
        live, left = open_bundle(last.live.folder), last.left
    if not settings.force:
        refuse_chance(live, None if left else settings.bundle)
    return live, left


class Revisions:
    """Keeps the copies, and the record that workers and replicas follow. It blocks."""

    def __init__(self, settings: Settings, scratch: Path) -> None:
        self._settings, self._scratch, self._copies = settings, scratch, _copies_folder(settings)
        self._followed = self._copies if _shared_folder(settings) else scratch

    def read(self) -> InService | None:
        """Give what is to be served now."""
        return _read(self._followed)

    def lock(self, *, wait: bool) -> AbstractContextManager[None]:
        """Give the lock for changing that."""
        return storage.writer_lock(self._followed / "change", wait=wait)

    def start(self) -> InService:
        """Give what is to be served, and decide it if this is the server's first worker."""
        if found := self._decided():  # That takes no lock, which a full disk might refuse.
            return found
        try:
            for folder in (self._copies.parent, self._copies):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with self.lock(wait=True):
                return self._decided() or self.publish(_read(self._copies), *self._first(self.copy))
        except OSError as error:
            logger.warning("No copy of the bundle can be kept: %s.", error.strerror)
        self._followed = self._scratch  # The shared record is not this start's.
        live, left, shadow = self._first(lambda bundle: _copy_of(bundle, bundle.path))
        return InService(path=self._settings.bundle, live=live, left=left, shadow=shadow)

    def _decided(self) -> InService | None:
        return _read(self._scratch) and self.read()

    def _first(self, keep: Callable[[Bundle], Copy]) -> tuple[Copy, set[str], Copy | None]:
        (live, left), shadow = first_bundle(self._settings), self._settings.shadow
        if left:
            logger.warning("Revision %s was chosen, and stays until a reload.", live.revision)
        return keep(live), left, keep(open_bundle(shadow)) if shadow else None

    def copy(self, bundle: Bundle) -> Copy:
        """Keep a copy of a bundle."""
        self._copies.mkdir(mode=0o700, exist_ok=True)
        folder = self._copies / storage.inputs_key(bundle.metadata.model_dump(mode="json"))
        with storage.atomic_folder(folder) as temporary:
            _copy_files(bundle, temporary)
        return _copy_of(bundle, folder)

    def publish(
        self, old: InService | None, live: Copy, left: set[str], shadow: Copy | None
    ) -> InService:
        """Put a copy in service, and keep the revision that it replaces for a rollback."""
        previous = old and old.previous
        if old and old.live.revision != live.revision and old.live.folder.parent == self._copies:
            previous = old.live
        if old and self._followed == self._copies:
            shadow = shadow or old.shadow  # Another replica may have it.
        path = self._settings.bundle
        new = InService(path=path, live=live, left=left, previous=previous, shadow=shadow)
        record = new.model_dump(mode="json") | {"scratch": str(self._scratch)}
        for folder in (self._copies, self._scratch):
            storage.write_record(folder / _RECORD, record)
        self.discard(old.folders() if old else set())
        return new

    def discard(self, folders: set[Path]) -> None:
        """Delete those of these copies that are no longer in use."""
        if not (record := self.read()):  # Any of them may be in use.
            return
        for folder in folders - record.folders():
            if folder.parent == self._copies:
                shutil.rmtree(folder, ignore_errors=True)


def save_bundle(bundle: str, name: str) -> str:
    """Copy a bundle into BentoML's store if it is new, make it the latest, and give its tag."""
    import bentoml  # Only here, since it is slow, and makes its home folder.

    opened = open_bundle(bundle)
    try:
        tag = bentoml.Tag(name, opened.revision)
    except ValueError:
        raise InputError(
            f'"{name}" cannot name a model. Use up to 63 of a-z, 0-9, "_", "-" and ".".'
        ) from None
    try:
        stored = open_bundle(bentoml.models.get(tag).path)
    except bentoml.exceptions.NotFound:
        labels = {"precision": opened.metadata.precision}
        metadata = {"model": opened.model, "detector": opened.metadata.detector}
        with bentoml.models.create(tag, labels=labels, metadata=metadata) as model:
            _copy_files(opened, Path(model.path))
        return str(tag)
    # A TensorRT engine, for one, is added to a bundle without changing its revision.
    files = opened.metadata.files.items() - stored.metadata.files.items()
    if missing := sorted({name for name, _ in files} - {CARD}):
        raise InputError(
            f"{tag} is in the store already, without this bundle's {', '.join(missing)}. Choose "
            f"another --name, or run: bentoml models delete {tag}"
        )
    storage.write_file(stored.path.parents[1] / tag.latest_path(), opened.revision.encode())
    return str(tag)


def _copy_files(bundle: Bundle, folder: Path) -> None:
    """Write a bundle's files into a folder. One that changed since it was opened is refused."""
    for name in bundle.metadata.files:
        (folder / name).write_bytes(bundle.read(name))
    (folder / INDEX).write_bytes(bundle.metadata.model_dump_json().encode())


def _shared_folder(settings: Settings) -> Path | None:
    """Give the folder that replicas have in common, if the server is one."""
    return settings.job_folder if "://" in settings.state else None


def _copies_folder(settings: Settings) -> Path:
    """Replicas have one path and are alike in keys. Other servers are told apart by their ports."""
    if shared := _shared_folder(settings):
        key = storage.inputs_key({"bundle": settings.bundle, "has_keys": settings.has_keys})
        return shared / f"served-{key}"
    state = user_state_dir("pcir") if "://" in settings.state else settings.state
    return Path(state, f"served-{settings.port}")


def _has_stopped(folder: Path) -> bool:
    scratch = storage.read_record(folder / _RECORD, FORMAT_VERSION).get("scratch")
    return not (scratch and Path(str(scratch), _RECORD).exists())


def _read(folder: Path) -> InService | None:
    """Give a folder's record, unless it is missing or damaged."""
    try:
        record = InService.model_validate(storage.read_record(folder / _RECORD, FORMAT_VERSION))
    except ValidationError:
        return None
    for copy in filter(None, (record.live, record.previous, record.shadow)):
        # The state folder may have been moved, or restored elsewhere.
        if (beside := folder / copy.folder.name).exists():
            copy.folder = beside
    return record


def _copy_of(bundle: Bundle, folder: Path) -> Copy:
    return Copy(folder=folder, name=bundle.metadata.name, revision=bundle.revision)
