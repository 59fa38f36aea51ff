"""Copies of bundles: those in the model store, and the server's own, with a record of their use.

Workers load from the server's copies, so one that is restarted gets the model in service, whatever
is at the served path by then. They are in the state folder, so a rollback outlasts a restart.
"""

import logging
import shutil
from pathlib import Path

from pydantic import BaseModel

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
    """What a server serves. `source` is the revision that it last read at its path or tag."""

    format_version: int = FORMAT_VERSION
    live: Copy
    source: str
    previous: Copy | None = None
    shadow: Copy | None = None

    def folders(self) -> set[Path]:
        """Give the folders that are in use."""
        return {copy.folder for copy in (self.live, self.previous, self.shadow) if copy}


def first_bundle(settings: Settings) -> tuple[Bundle, str]:
    """Open the bundle that a server starts with, and give the revision at its path or tag.

    They differ after a rollback or a switch, until another bundle is put at that path.
    """
    live = named = open_bundle(settings.bundle)
    last = _read(folder) if (folder := _lasting_folder(settings)) else None
    if last and last.source == named.revision != last.live.revision:
        live = open_bundle(last.live.folder)
    if not settings.force:
        refuse_chance(live, settings.bundle if live is named else None)
    return live, named.revision


class Revisions:
    """Keeps the copies, and the record that all of one server's workers follow. It blocks."""

    def __init__(self, settings: Settings, scratch: Path) -> None:
        self._settings, self._scratch = settings, scratch
        self._copies = _lasting_folder(settings) or scratch / "bundles"

    def read(self) -> InService | None:
        """Give what the server is to serve now."""
        return _read(self._scratch)

    def start(self) -> InService:
        """Give the same, and decide it if this is the server's first worker."""
        with storage.writer_lock(self._scratch / _RECORD):
            if found := self.read():
                return found
            live, source = first_bundle(self._settings)
            shadow = open_bundle(self._settings.shadow) if self._settings.shadow else None
            if live.revision != source:
                logger.warning("Revision %s was chosen, and stays until a reload.", live.revision)
            try:
                last, kept = _read(self._copies), self.copy(shadow) if shadow else None
                return self.publish(last, self.copy(live), source, kept)
            except OSError as error:
                logger.warning("No copy of the bundle can be kept: %s.", error.strerror)
                kept = _copy_of(shadow, shadow.path) if shadow else None
                return InService(live=_copy_of(live, live.path), source=source, shadow=kept)

    def copy(self, bundle: Bundle) -> Copy:
        """Keep a copy of a bundle."""
        self._copies.mkdir(mode=0o700, exist_ok=True)
        folder = self._copies / storage.inputs_key(bundle.metadata.model_dump(mode="json"))
        with storage.atomic_folder(folder) as temporary:
            _copy_files(bundle, temporary)
        return _copy_of(bundle, folder)

    def publish(
        self, old: InService | None, live: Copy, source: str, shadow: Copy | None
    ) -> InService:
        """Put a copy in service, and keep the revision that it replaces for a rollback."""
        previous = old and old.previous
        if old and old.live.revision != live.revision and old.live.folder.parent == self._copies:
            previous = old.live
        new = InService(live=live, source=source, previous=previous, shadow=shadow)
        for folder in (self._copies, self._scratch):
            storage.write_record(folder / _RECORD, new.model_dump(mode="json"))
        self.discard(old.folders() if old else set())
        return new

    def discard(self, folders: set[Path]) -> None:
        """Delete those of these copies that are no longer in use."""
        for folder in folders - (record.folders() if (record := self.read()) else set()):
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


def _lasting_folder(settings: Settings) -> Path | None:
    """Servers on one machine may share a state folder, and are told apart by their ports."""
    return None if "://" in settings.state else Path(settings.state, f"served-{settings.port}")


def _read(folder: Path) -> InService | None:
    record = storage.read_record(folder / _RECORD, FORMAT_VERSION)
    for copy in record.values():  # The state folder may have been moved, or restored elsewhere.
        if isinstance(copy, dict) and (beside := folder / Path(copy["folder"]).name).exists():
            copy["folder"] = beside
    return InService.model_validate(record) if record else None


def _copy_of(bundle: Bundle, folder: Path) -> Copy:
    return Copy(folder=folder, name=bundle.metadata.name, revision=bundle.revision)
