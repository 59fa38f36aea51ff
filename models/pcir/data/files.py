"""Opening and listing the files of DATA within limits, and finding the image that a path names."""

import json
import os
import unicodedata
import zipfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import IO, Any, cast

from pcir.data.urls import Location, Url, is_url, locate
from pcir.errors import InputError
from pcir.imaging.decode import IMAGE_SUFFIXES, SLIDE_SUFFIXES

Parts = tuple[str, ...]
# A folder's sorted names, under "folders", "images" (TIFF too), "arrays", "slides" and "others".
Listing = defaultdict[str, list[str]]

MIB = 2**20
MAX_CELL_CHARACTERS = 4096
MAX_DEPTH = 64
MAX_LINKS = 100  # The ways by which links may lead to one folder.
ARRAY_SUFFIXES = (".h5", ".hdf5", ".npy", ".npz")
_KINDS = {"images": IMAGE_SUFFIXES, "arrays": ARRAY_SUFFIXES, "slides": SLIDE_SUFFIXES}
_KIND_OF = {suffix: kind for kind, suffixes in _KINDS.items() for suffix in suffixes}
_SYSTEM_NAMES = frozenset({"thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin"})


@dataclass(frozen=True)
class Limits:
    """How much DATA may hold, where it may be, and when to stop reading it."""

    max_rows: int = 20_000_000  # Of lines in a table, files in folders, or patches in arrays.
    # Whether a local path may be opened or listed. None allows all, and URLs too. The images that
    # rows name are not checked, as they are read later.
    allows: Callable[[str], bool] | None = None
    check_cancelled: Callable[[], None] = lambda: None  # Called often. It may wait, or raise.

    def is_allowed(self, path: str | Location) -> bool:
        """Tell whether `path` may be opened."""
        return self.allows is None or (not isinstance(path, Url) and self.allows(str(path)))

    def has_file(self, path: str | Location) -> bool:
        """Tell whether a file is there and may be opened. An impossible name is no error."""
        is_file = path.is_file if isinstance(path, Url) else lambda: os.path.isfile(path)  # noqa: PTH113
        return self.is_allowed(path) and is_file()

    def check_path(self, path: Location) -> None:
        """Refuse a path that may not be opened."""
        if not self.is_allowed(path):
            raise InputError(f"{path} is outside the folders that this job may read, or leads out.")

    def check_count(self, count: int, what: str, data: object) -> None:
        """Refuse `data` if it has more of `what` than the limit, and stop if cancelled."""
        self.check_cancelled()
        if count > self.max_rows:
            raise InputError(f"{data} has over {self.max_rows:,} {what}, the limit. Split it up.")


DEFAULT_LIMITS = Limits()


@contextmanager
def reading(path: Location) -> Iterator[None]:
    """Say why a file or a folder cannot be read."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or "there is no such file"
        raise InputError(f"{path} cannot be read: {cause}.") from error


def read_json(path: Location, limits: Limits = DEFAULT_LIMITS) -> dict[str, Any]:
    """Read a small record beside DATA. It is empty if it is missing, or is another program's."""
    if limits.has_file(path):
        malformed = suppress(ValueError, TypeError, RecursionError)
        with reading(path), path.open("rb") as file, malformed:
            return dict(json.loads(file.read(MIB)))
    return {}


def open_zip(file: IO[bytes], max_index_bytes: int = 4 * MIB) -> zipfile.ZipFile:
    """Open a zip archive, unless its list of members, which `zipfile` parses whole, is too long."""

    def read(size: int = -1) -> bytes:
        if size > max_index_bytes:
            raise InputError(f"its list of members is over the limit of {max_index_bytes:,} bytes")
        return file.read(size)

    zipfile.ZipFile(cast(IO[bytes], SimpleNamespace(read=read, seek=file.seek, tell=file.tell)))
    archive = zipfile.ZipFile(file)
    # zipfile unpacks the other methods with no limit on memory.
    plain = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
    if any(member.compress_type not in plain for member in archive.infolist()):
        raise InputError("it is compressed by another method than deflate")
    return archive


def walk(root: Location, limits: Limits = DEFAULT_LIMITS) -> Iterator[tuple[Parts, Listing]]:
    """List every folder in sorted order, following links but not in a circle.

    To stay out of a subfolder, remove it from the "folders" of the listing that was yielded.
    """
    waiting: list[tuple[Parts, tuple[Location, ...]]] = [((), ())]
    visits, entries = Counter[Location](), 0
    while waiting:
        parts, above = waiting.pop()
        if (real := root.joinpath(*parts).resolve()) in above:
            continue
        visits[real] += 1
        if len(parts) > MAX_DEPTH or visits[real] > MAX_LINKS:
            raise InputError(
                f"{root} has folders nested over the limit of {MAX_DEPTH} deep, or links that lead "
                f"to one folder by over {MAX_LINKS} ways. That was found at {real}."
            )
        listing = list_folder(root.joinpath(*parts), limits)
        entries += sum(map(len, listing.values()))
        limits.check_count(entries // 2, "files", root)  # Each patch may have a mask or a folder.
        yield parts, listing
        waiting += [((*parts, name), (*above, real)) for name in listing["folders"][::-1]]


def list_folder(folder: Location, limits: Limits) -> Listing:
    """List one folder, without hidden files and the systems' own."""
    limits.check_path(folder)
    listing = Listing(list)
    with reading(folder):
        if isinstance(folder, Url):
            entries = folder.entries()
        else:
            entries = [(one.name, one.is_dir(), one.is_symlink()) for one in os.scandir(folder)]
    for name, is_folder, is_link in sorted(entries):
        if not (name.startswith(".") or (folded := name.casefold()) in _SYSTEM_NAMES):
            if is_link and limits.allows:
                limits.check_path(folder / name)
            kind = _KIND_OF.get(folded[folded.rfind(".") :], "others")
            listing["folders" if is_folder else kind].append(name)
    return listing


def image_in(folder: Location, path: str) -> str | Location:
    """Locate the image at a URL, or at a path that is absolute or relative to `folder`."""
    if is_url(path):
        return locate(path)
    if isinstance(folder, Url):
        return path if path.startswith("/") else folder / path.replace("\\", "/")
    if path.isascii() and "\\" not in path:  # A Path would cost more than the rest of a row.
        return path if path.startswith("/") else f"{folder}/{path}"
    # Windows writes backslashes, and macOS may spell an accent differently from the manifest.
    portable = path.replace("\\", "/")
    accents = [unicodedata.normalize(form, portable) for form in ("NFC", "NFD")]
    locations = [os.path.join(folder, one) for one in (portable, *accents, path)]  # noqa: PTH118
    return next(filter(os.path.exists, locations), locations[0])


def as_utf8(name: str) -> str:
    """Escape a file's name that is not UTF-8, which every table of results must be."""
    return os.fsencode(name).decode(errors="backslashreplace")
