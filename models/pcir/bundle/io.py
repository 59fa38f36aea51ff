"""Reads and writes bundles. They are written atomically, and checked by hash when read."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from safetensors import SafetensorError

from pcir.bundle.metadata import FORMAT_VERSION, Metadata
from pcir.bundle.model_card import model_card
from pcir.calibration.conformal import Calibration
from pcir.errors import BundleError, InputError
from pcir.provenance import check_format_version
from pcir.storage import atomic_folder, recover_folder

INDEX = "bundle.json"
GRAPH = "scorer.onnx"
WEIGHTS = "weights.safetensors"
CALIBRATION = "calibration.safetensors"
CARD = "MODEL_CARD.md"

_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini"}
_CURE = "Copy the bundle again, or train a new one."


@dataclass(frozen=True)
class Bundle:
    path: Path
    metadata: Metadata
    calibration: Calibration

    @property
    def model(self) -> str:
        """The graph's hash, which names the model in answers, records and metrics."""
        return self.metadata.files[GRAPH]

    @property
    def revision(self) -> str:
        """A short hash of all that decides a verdict: graph, calibration and false-alarm rate."""
        parts = f"{self.model} {self.metadata.files[CALIBRATION]} {self.metadata.false_alarm_rate}"
        return hashlib.sha256(parts.encode()).hexdigest()[:12]

    def read(self, name: str) -> bytes:
        """One file, checked again in case the folder has been replaced since it was opened."""
        return _read_checked(self.path, name, self.metadata)

    def contents(self) -> dict[str, bytes]:
        """The files to carry into a bundle that is derived from this one."""
        return {name: self.read(name) for name in self.metadata.files.keys() - {CALIBRATION, CARD}}

    def describe(self) -> dict[str, Any]:
        """What `pcir inspect` prints and `/v1/model` answers."""
        rate = self.metadata.false_alarm_rate
        sites = {
            name: {
                "patches": len(profile.scores),
                "slides": profile.slide_count,
                "threshold": profile.threshold(rate),
            }
            for name, profile in self.calibration.sites.items()
        }
        return {
            "model": self.model,
            "revision": self.revision,
            **self.metadata.model_dump(mode="json"),
            "threshold": self.calibration.pooled.threshold(rate),
            "sites": sites,
        }


def open_bundle(path: str | os.PathLike[str]) -> Bundle:
    folder = Path(path)
    recover_folder(folder)
    metadata = _read_index(folder)
    for name in metadata.files.keys() | {GRAPH}:
        _read_checked(folder, name, metadata)
    try:
        calibration = Calibration.from_bytes(_read_checked(folder, CALIBRATION, metadata))
    except (SafetensorError, KeyError, ValueError) as error:
        raise BundleError(f"{folder / CALIBRATION} is not a calibration. {_CURE}") from error
    return Bundle(folder, metadata, calibration)


def check_destination(path: str | os.PathLike[str]) -> Path:
    """Refuse a place that cannot take a bundle, before any time is spent on making one."""
    folder = Path(os.path.realpath(path))
    if folder == Path.cwd() or os.path.ismount(folder):
        raise InputError(
            f"{path} is the working folder or a mount point, which a bundle cannot take the place "
            f"of. Name a folder inside it, such as {Path(path, 'model')}."
        )
    if os.path.lexists(folder):
        _refuse_to_lose_files(folder)
    parent = next(parent for parent in folder.parents if parent.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"{path} cannot be written: {parent} is not a writable folder.")
    return folder


def write_bundle(
    path: str | os.PathLike[str],
    metadata: Metadata,
    calibration: Calibration,
    contents: Mapping[str, bytes],
) -> Bundle:
    """Write a bundle with `contents` (the graph, the weights), in place of any that is there."""
    folder = check_destination(path)
    files = {**contents, CALIBRATION: calibration.to_bytes()}
    files[CARD] = model_card(metadata, calibration).encode()
    hashes = {name: hashlib.sha256(data).hexdigest() for name, data in sorted(files.items())}
    metadata = metadata.model_copy(update={"files": hashes, "format_version": FORMAT_VERSION})
    files[INDEX] = metadata.model_dump_json(indent=2).encode()

    with atomic_folder(folder) as temporary:
        for name, data in files.items():
            (temporary / name).write_bytes(data)
    return Bundle(Path(path), metadata, calibration)


def _refuse_to_lose_files(folder: Path) -> None:
    """Replacing a bundle deletes its folder, which must not take the user's own files along."""
    if not folder.is_dir():
        raise InputError(f"{folder} exists and is not a bundle. Choose another --out.")
    names = {f.name for f in folder.iterdir() if not f.name.startswith("._")} - _LITTER
    try:
        ours = {INDEX, *_read_index(folder).files}
    except BundleError:  # A damaged bundle may be replaced.
        if names and not names >= {INDEX, GRAPH}:
            raise InputError(
                f"{folder} exists and is not a bundle. Choose another --out."
            ) from None
        ours = {INDEX, GRAPH, WEIGHTS, CALIBRATION, CARD}
    if foreign := sorted(names - ours):
        raise InputError(
            f"{folder} holds {foreign[0]}, which is no part of the bundle and would be lost. "
            "Move it, or choose another --out."
        )


def _read_index(folder: Path) -> Metadata:
    index = folder / INDEX
    try:
        stored = json.loads(index.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        found = f"it has no {INDEX}" if folder.is_dir() else "there is no such folder"
        raise BundleError(f"{folder} is not a bundle: {found}. `pcir train` makes one.") from None
    except (OSError, ValueError, RecursionError) as error:
        raise BundleError(f"{index} cannot be read: {error}. {_CURE}") from error
    version = stored.get("format_version") if isinstance(stored, dict) else None
    check_format_version(folder, version, FORMAT_VERSION, BundleError)
    try:
        return Metadata.model_validate(stored)
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"]))
        raise BundleError(f"{index} is damaged at {where!r}: {fault['msg']}. {_CURE}") from None


def _read_checked(folder: Path, name: str, metadata: Metadata) -> bytes:
    try:
        data = (folder / name).read_bytes()
    except OSError as error:
        raise BundleError(f"{folder / name} cannot be read: {error.strerror}. {_CURE}") from error
    if hashlib.sha256(data).hexdigest() != metadata.files.get(name):
        raise BundleError(f"{folder / name} is damaged: its SHA-256 is not {INDEX}'s. {_CURE}")
    return data
