"""Keeps a job inside the folders that it may read."""

import hashlib
import os
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pcir.batch.chunks import fingerprint
from pcir.errors import ImageError, InputError
from pcir_serving.settings import MIB

_MAX_INDEX_BYTES = 4 * MIB  # More than OpenSlide reads of a Slidedat.ini or a .vms file.
_HAMAMATSU = re.compile(rb"\[(Uncompressed )?Virtual Microscope Specimen\]")
_ESCAPES = {"s": " ", "t": "\t", "n": "\n", "r": "\r"}


class AllowedRoots:
    """The folders that a job may read. A path is judged after its links and `..` are followed."""

    def __init__(self, roots: Sequence[Path]) -> None:
        self._roots = tuple(os.path.join(os.path.realpath(root), "") for root in roots)  # noqa: PTH118

    def real_path(self, path: object) -> str | None:
        """Return the real path, if it is inside. A URL never is."""
        if not isinstance(path, str | Path):
            return None
        try:
            real = os.path.realpath(path)
        except (OSError, ValueError):
            return None
        return real if f"{real}{os.sep}".startswith(self._roots) else None

    def allows(self, path: object) -> bool:
        """Tell whether a path is inside."""
        return self.real_path(path) is not None

    def check_slide(self, path: Path) -> None:
        """Refuse a file or folder of slides if it, or a file that is read with it, is outside."""
        if not self.allows(path):
            raise InputError(
                f"{path} is outside the folders that this job may read, or is a link out of them."
            )
        with suppress(OSError):  # The slide's reader says why it cannot be read.
            for companion in _companions(path):
                if not self.allows(companion):
                    raise InputError(
                        f"{path} is read together with {companion!s:.300}, which leads outside the "
                        "folders that this job may read."
                    )


@dataclass
class ConfinedImage:
    """An image that is checked when it is read, as it may have become a link meanwhile."""

    source: object
    roots: AllowedRoots
    max_bytes: int
    sha256: str | None = None  # Of what was read.

    def read(self) -> bytes:
        """Return the file's contents."""
        if (real := self.roots.real_path(self.source)) is None:
            raise ImageError("it is outside the folders that this job may read")
        # Opening a pipe would otherwise wait for ever.
        with open(real, "rb", opener=lambda at, flags: os.open(at, flags | os.O_NONBLOCK)) as file:
            opened = os.fstat(file.fileno())
            if self.roots.real_path(real) != real or not os.path.samestat(opened, os.lstat(real)):
                raise ImageError("it was moved while it was being opened")
            if not stat.S_ISREG(opened.st_mode):
                raise ImageError("it is a pipe or a device, not an image")
            if opened.st_size > self.max_bytes:
                raise ImageError(
                    f"the file is over the limit of {self.max_bytes:,} bytes for a patch. If it is "
                    "a slide or a large region, score it with `pcir slide` or a job of slides"
                )
            data = file.read(opened.st_size)
        self.sha256 = hashlib.sha256(data).hexdigest()
        return data

    def fingerprint(self) -> str:
        """Return text that changes when the file does."""
        real = self.roots.real_path(self.source)
        return "outside" if real is None else fingerprint(real)


def _companions(path: Path) -> Iterator[Path | str]:
    """What a slide reader may open besides `path`. Each is yielded before it is looked into."""
    if path.is_dir():
        yield from _links_in(path)
    elif path.is_file():
        if path.suffix.casefold() == ".mrxs":
            yield (index := path.with_suffix("") / "Slidedat.ini")
            yield from _named_in(index)
        with path.open("rb") as file:  # OpenSlide tells these formats by their contents.
            start = file.read(2**16)
        if start[128:132] == b"DICM":
            yield from _links_in(path.parent)
        if _HAMAMATSU.search(start):
            yield from _named_in(path)


def _links_in(folder: Path) -> list[str]:
    with os.scandir(folder) as entries:
        return [entry.path for entry in entries if entry.is_symlink()]


def _named_in(index: Path) -> Iterator[str]:
    """Take every value of an INI file for a file's name, joined to its folder as GLib would."""
    if not index.is_file():
        return
    with index.open("rb") as file:
        text = os.fsdecode(file.read(_MAX_INDEX_BYTES)).replace("\r\n", "\n")
    for value in set(re.findall(r"=[ \t\r\f]*([^\n\0]+)", text)):
        name = re.sub(r"\\([stnr\\])", lambda escape: _ESCAPES.get(escape[1], "\\"), value)
        yield from (f"{index.parent}/{spelling}" for spelling in {value, name, name.strip()})
