"""The bundle: a folder that holds one model whole, written atomically and checked by hash."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import ValidationError
from safetensors import SafetensorError

from pcir.bundle.metadata import FORMAT_VERSION, Metadata
from pcir.bundle.model_card import model_card
from pcir.bundle.store import is_tag, locate
from pcir.calibration.conformal import Calibration
from pcir.display import number
from pcir.errors import BundleError, InputError
from pcir.provenance import check_format_version
from pcir.storage import atomic_folder, recover_folder

T = TypeVar("T")

INDEX = "bundle.json"
GRAPH = "scorer.onnx"
WEIGHTS = "weights.safetensors"
CALIBRATION = "calibration.safetensors"
FITTED = "fitted.hashes"
NEIGHBOURS = "neighbours.safetensors"
CARD = "MODEL_CARD.md"
HASH_SIZE = 8  # Bytes, in FITTED. Two sets of a million patches meet by chance once in 18 million.

_REOPENINGS = 20
_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini"}
_HINT = "Copy the bundle again, or train a new one."


class BundleReplaced(BundleError):
    """Another bundle took this one's place while it was in use. Opening it again reads that one."""


@dataclass(frozen=True)
class Bundle:
    """An opened bundle. Its large files stay on disk until they are read."""

    path: Path
    metadata: Metadata
    calibration: Calibration

    @property
    def model(self) -> str:
        """The graph's hash, which names the model in answers, records and metrics."""
        return self.metadata.files[GRAPH]

    @property
    def revision(self) -> str:
        """A short hash of what decides a verdict: graph, calibration and false-positive rate."""
        parts = f"{self.model} {self.metadata.files[CALIBRATION]} {self.metadata.false_alarm_rate}"
        return _sha256(parts.encode())[:12]

    def read(self, name: str) -> bytes:
        """Read one file, checked again in case the folder has been replaced since it was opened."""
        return _read_checked(self.path, name, self.metadata)

    def fitted_hashes(self) -> set[bytes]:
        """Return the `pixel_hash` of each patch that was fitted, if the bundle records them."""
        hashes = self.read(FITTED) if FITTED in self.metadata.files else b""
        return {hashes[start : start + HASH_SIZE] for start in range(0, len(hashes), HASH_SIZE)}

    def with_metadata(self, **changes: Any) -> Self:
        """Return the bundle with these fields of its index changed, in memory only."""
        return replace(self, metadata=self.metadata.model_copy(update=changes))

    def contents(self) -> dict[str, bytes]:
        """Read the files to carry into a bundle that is derived from this one."""
        return {name: self.read(name) for name in self.metadata.files.keys() - {CALIBRATION, CARD}}

    def describe(self) -> dict[str, Any]:
        """Return what `pcir inspect --json` prints and `/v1/model` answers."""
        rate = self.metadata.false_alarm_rate
        sites = {
            name: {
                "patches": len(own.scores),
                "slides": own.slide_count,
                "whole_slides": len(own.slide_scores),
                "threshold": own.threshold(rate),
                "highest_rate": min(rate + own.excess_rate, 1) if own.slide_count else None,
            }
            for name, own in self.calibration.sites.items()
        }
        return {
            "model": self.model,
            "revision": self.revision,
            **self.metadata.model_dump(mode="json"),
            "threshold": self.calibration.pooled.threshold(rate),
            "sites": sites,
        }


def open_bundle(path: str | os.PathLike[str]) -> Bundle:
    """Check every file of a bundle. One that is being replaced opens as the old or the new."""
    return reopening(path, lambda bundle: bundle)


def reopening(path: str | os.PathLike[str], read: Callable[[Bundle], T]) -> T:
    """Open a bundle and `read` what is needed of it, starting again if it is replaced meanwhile."""
    folder = locate(path)
    for _ in range(_REOPENINGS):
        with suppress(BundleReplaced):
            return read(_open(folder))
    return read(_open(folder))


def _open(folder: Path) -> Bundle:
    metadata = _read_index(folder)
    for name in (metadata.files.keys() | {GRAPH}) - {CALIBRATION}:
        _read_checked(folder, name, metadata)
    stored = _read_checked(folder, CALIBRATION, metadata)
    try:
        calibration = Calibration.from_bytes(stored)
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise BundleError(f"{folder / CALIBRATION} is not a calibration. {_HINT}") from error
    return Bundle(folder, metadata, calibration)


def check_destination(path: str | os.PathLike[str]) -> Path:
    """Refuse a place that cannot take a bundle, before any time is spent on making one."""
    folder = Path(os.path.realpath(path))
    if is_tag(path) and ":" in os.fspath(path):
        raise InputError(f"{path} is a tag. Write to a folder, and give that to `pcir store`.")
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
    *,
    force: bool = False,
) -> Bundle:
    """Write a bundle with `contents` (the graph, the weights), in place of any that is there.

    It is dated now, and named after its folder unless `metadata` has a name. If `metadata` came
    from another bundle, that bundle is recorded as the parent. Without `force`, it never takes the
    place of a bundle that is calibrated for other sites.
    """
    folder = check_destination(path)
    files = {**contents, CALIBRATION: calibration.to_bytes()}
    source = Bundle(Path(path), metadata, calibration)
    bundle = source.with_metadata(
        format_version=FORMAT_VERSION,
        name=metadata.name or os.fsencode(folder.name).decode(errors="replace"),
        created=datetime.now(UTC).replace(microsecond=0),
        files={name: _sha256(data) for name, data in sorted(files.items())},
    )
    if metadata.files and source.revision != bundle.revision:
        bundle = bundle.with_metadata(parent=source.revision)
    card = model_card(bundle.metadata, bundle.describe(), NEIGHBOURS in files).encode()
    bundle = bundle.with_metadata(files={CARD: _sha256(card), **bundle.metadata.files})
    files |= {CARD: card, INDEX: bundle.metadata.model_dump_json(indent=2).encode()}
    with atomic_folder(folder) as temporary:
        if not force:
            refuse_lost_sites(folder, calibration.sites)
        for name, data in files.items():
            (temporary / name).write_bytes(data)
    return bundle


def lost_sites(old: Bundle, sites: Iterable[str]) -> list[str]:
    """Name the sites whose calibration is lost if a bundle with `sites` takes `old`'s place."""
    return sorted(old.calibration.sites.keys() - set(sites))


def refuse_lost_sites(path: str | os.PathLike[str], sites: Iterable[str]) -> None:
    """Refuse to replace any bundle at `path` with one that is calibrated only for `sites`."""
    with suppress(BundleError):  # No bundle, or a damaged one, has nothing to lose.
        if lost := lost_sites(open_bundle(Path(path).absolute()), sites):
            raise InputError(
                f"{path} is calibrated for {', '.join(lost)}, and the bundle that would replace it "
                "is not. Choose another --out, or add --force to lose that calibration."
            )


def refuse_chance(bundle: Bundle, name: object = None) -> None:
    """Refuse a model whose check did not beat chance. The message has `name`, or else its path."""
    if (check := bundle.metadata.check).at_chance:
        raise BundleError(
            f"{name or bundle.path} is no better than chance by its check, with an AUROC of "
            f"{number(check.auroc, '.2f', check.auroc_interval)}, so its verdicts may mean "
            "nothing. Train it with more labels or diagnoses, or add --force to use it anyway."
        )


def _refuse_to_lose_files(folder: Path) -> None:
    """Replacing a bundle deletes its folder, which must not take the user's own files along."""
    other = InputError(f"{folder} exists and is not a bundle. Choose another --out.")
    if not folder.is_dir():
        raise other
    names = {f.name for f in folder.iterdir() if not f.name.startswith("._")} - _LITTER
    try:
        ours = {INDEX, *_read_index(folder).files}
    except BundleError:  # A damaged bundle may be replaced.
        if names and not names >= {INDEX, GRAPH}:
            raise other from None
        ours = {INDEX, GRAPH, WEIGHTS, CALIBRATION, FITTED, NEIGHBOURS, CARD}
    if foreign := sorted(names - ours):
        raise InputError(
            f"{folder} holds {foreign[0]}, which is no part of the bundle and would be lost. "
            "Move it, or choose another --out."
        )


def _read_index(folder: Path) -> Metadata:
    index = folder / INDEX
    try:
        stored = json.loads(_read_bytes(folder, INDEX))
    except (FileNotFoundError, NotADirectoryError):
        found = f"it has no {INDEX}" if folder.is_dir() else "there is no such folder"
        raise BundleError(f"{folder} is not a bundle: {found}. `pcir train` makes one.") from None
    except (OSError, ValueError, RecursionError) as error:
        raise BundleError(f"{index} cannot be read: {error}. {_HINT}") from error
    version = stored.get("format_version") if isinstance(stored, dict) else None
    check_format_version(folder, version, FORMAT_VERSION, BundleError)
    try:
        return Metadata.model_validate(stored)
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"]))
        raise BundleError(f"{index} is damaged at {where!r}: {fault['msg']}. {_HINT}") from None


def _read_checked(folder: Path, name: str, metadata: Metadata) -> bytes:
    # Two bundles may take turns at one path, so the same index may by now have the right file.
    for _ in range(2):
        try:
            if _sha256(data := _read_bytes(folder, name)) == metadata.files.get(name):
                return data
            fault = f"is damaged: its SHA-256 is not {INDEX}'s"
        except OSError as error:
            fault = f"cannot be read: {error.strerror}"
        if _read_index(folder).files != metadata.files:
            raise BundleReplaced(f"{folder} was replaced while it was being read. Try again.")
    raise BundleError(f"{folder / name} {fault}. {_HINT}")


def _read_bytes(folder: Path, name: str) -> bytes:
    with suppress(FileNotFoundError):
        return (folder / name).read_bytes()
    recover_folder(folder)  # Waits for a writer that is between two renames, or undoes its kill.
    return (folder / name).read_bytes()


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
