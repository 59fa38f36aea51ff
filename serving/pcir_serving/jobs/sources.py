"""A job's DATA, kept inside the folders that it may read.

Only folders, manifests and images are opened. The files of known data sets can name other files
in ways that could not be checked here.
"""

import hashlib
import os
import stat
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pcir.batch.chunks import fingerprint
from pcir.data import Dataset, Row
from pcir.data.folders import open_folder
from pcir.data.manifest import open_manifest
from pcir.data.open import MANIFEST
from pcir.data.sites import site_name
from pcir.errors import ImageError, InputError
from pcir.imaging.decode import IMAGE_SUFFIXES
from pcir_serving.schemas import JobRequest
from pcir_serving.settings import MIB, Settings

_MANIFESTS = ("manifest.csv", "manifest.tsv")
_MAX_MANIFEST_MIB = 64
_MAX_LINE_BYTES = 2**16


class AllowedRoots:
    """Some folders. Paths are judged after every link and `..` in them has been followed."""

    def __init__(self, roots: Sequence[Path]) -> None:
        self._roots = tuple(os.path.join(os.path.realpath(root), "") for root in roots)  # noqa: PTH118

    def admit(self, path: object) -> str | None:
        """The real path, if it is inside. A URL never is."""
        if not isinstance(path, str | Path):
            return None
        try:
            real = os.path.realpath(path)
        except (OSError, ValueError):
            return None
        return real if f"{real}{os.sep}".startswith(self._roots) else None


@dataclass
class FencedImage:
    """Checked when it is read, as a file may have become a link since it was listed."""

    source: object
    fence: AllowedRoots
    max_bytes: int
    sha256: str | None = None  # Of what was read.

    def read(self) -> bytes:
        if (real := self.fence.admit(self.source)) is None:
            raise ImageError("it is outside the folders that this job may read")
        with open(real, "rb", opener=_without_waiting) as file:
            opened = os.fstat(file.fileno())
            if self.fence.admit(real) != real or not os.path.samestat(opened, os.lstat(real)):
                raise ImageError("it was moved while it was being opened")
            if not stat.S_ISREG(opened.st_mode):
                raise ImageError("it is a pipe or a device, not an image")
            if opened.st_size > self.max_bytes:
                raise ImageError(f"the file is over the limit of {self.max_bytes:,} bytes")
            data = file.read(opened.st_size)
        self.sha256 = hashlib.sha256(data).hexdigest()
        return data

    def fingerprint(self) -> str:
        real = self.fence.admit(self.source)
        return "outside" if real is None else fingerprint(real)


def open_fenced(path: Path, fence: AllowedRoots, order: JobRequest, settings: Settings) -> Dataset:
    if (real := fence.admit(path)) is None:
        raise InputError(f"{path} is outside the folders that this job may read.")
    dataset = _open(Path(real), fence, order.layout or None)

    def rows() -> Iterator[Row]:
        sites: set[str] = set()
        for row in dataset:
            site = site_name(order.site) if order.site else row.site
            sites.add(site)
            if len(sites) > settings.max_sites:  # Each has its place in the stored summary.
                raise InputError(
                    f"The data names over {settings.max_sites} sites. If they are slides, say so "
                    "with the parameter layout, or give one site for all."
                )
            image = FencedImage(row.image, fence, settings.max_request_bytes)
            yield replace(row, image=image, site=site)

    return Dataset(dataset.description, rows)


def data_in(unpacked: Path, order: JobRequest, known_sites: Collection[str]) -> Path:
    """An archive's manifest, or else its folder of images."""
    if order.layout:
        return unpacked
    entries = [p for p in unpacked.iterdir() if not p.name.startswith((".", "__MACOSX"))]
    # Packing a folder leaves its own name around everything. That is no site, unless it is known.
    top = entries[0] if len(entries) == 1 and entries[0].is_dir() else unpacked
    manifests = [p for p in top.iterdir() if p.name.casefold() in _MANIFESTS and p.is_file()]
    if manifest := min(manifests, default=None):
        _check_uploaded(manifest)
        return manifest
    return unpacked if site_name(top.name) in known_sites else top


def _check_uploaded(manifest: Path) -> None:
    """A workbook or a Parquet file could unpack to any size, and a line is read into memory."""
    if manifest.stat().st_size > _MAX_MANIFEST_MIB * MIB:
        raise InputError(f"{manifest} is over {_MAX_MANIFEST_MIB} MiB. Split it into several jobs.")
    with manifest.open("rb") as file:
        if file.read(4) in (b"PK\x03\x04", b"PAR1"):
            raise InputError(f"{manifest} is not text. Save it as CSV.")
        while len(piece := file.read(_MAX_LINE_BYTES)) == _MAX_LINE_BYTES:
            if b"\n" not in piece and b"\r" not in piece:
                raise InputError(f"{manifest} has a line of over {_MAX_LINE_BYTES:,} bytes.")


def _open(path: Path, fence: AllowedRoots, layout: str | None) -> Dataset:
    if path.is_dir():
        if not layout and (manifest := path / MANIFEST).is_file() and fence.admit(manifest):
            return open_manifest(manifest)
        _check_links(path, fence)
        return open_folder(path, layout)
    if layout or not path.is_file():
        wanted = "a folder, which a layout needs" if layout else "a file or a folder"
        raise InputError(f"{path} is not {wanted}.")
    if path.suffix.casefold() in IMAGE_SUFFIXES:
        return Dataset(f"{path}: a single image", lambda: iter([Row(path.name, path)]))
    return open_manifest(path)


def _check_links(folder: Path, fence: AllowedRoots) -> None:
    """Listing a folder follows its links, and the names of files outside must not get out."""
    waiting, seen = [str(folder)], {str(folder)}
    while waiting:
        with os.scandir(waiting.pop()) as entries:
            for entry in entries:
                if entry.name.startswith("."):  # Never listed.
                    continue
                real = fence.admit(entry.path) if entry.is_symlink() else entry.path
                if real is None:
                    raise InputError(
                        f"{entry.path} is a link out of the folders that this job may read. "
                        "Remove it, or list the patches in a manifest."
                    )
                if entry.is_dir() and real not in seen:
                    seen.add(real)
                    waiting.append(real)


def _without_waiting(path: str, flags: int) -> int:
    """Opening a pipe would wait for ever."""
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))
