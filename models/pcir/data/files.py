"""Opening the files of DATA within limits, and finding the image that a path names."""

import io
import json
import os
import unicodedata
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any, BinaryIO, cast

from pcir.data.urls import Location, Url, is_url, locate
from pcir.errors import InputError

MIB = 2**20
MAX_CELL_CHARACTERS = 4096


@dataclass(frozen=True)
class Limits:
    """How much DATA may hold, where it may be, and when to stop reading it.

    Attributes:
        max_rows: The most lines in a table, entries in a tree of folders, or patches in arrays.
        allows: Whether a local path may be opened or listed. None allows all, and URLs too.
            The images that rows name are not checked, as they are read later.
        check_cancelled: Called often while DATA is read. It may wait, or raise.
    """

    max_rows: int = 20_000_000
    allows: Callable[[str], bool] | None = None
    check_cancelled: Callable[[], None] = lambda: None

    def is_allowed(self, path: Location) -> bool:
        """Tell whether `path` may be opened."""
        return self.allows is None or (not isinstance(path, Url) and self.allows(str(path)))

    def check_path(self, path: Location) -> None:
        """Refuse a path that may not be opened."""
        if not self.is_allowed(path):
            raise InputError(
                f"{path} is outside the folders that this job may read, or is a link out of them."
            )

    def check_count(self, count: int, what: str, data: object) -> None:
        """Refuse `data` if it has more of `what` than the limit, and stop if cancelled."""
        self.check_cancelled()
        if count > self.max_rows:
            raise InputError(f"{data} has over {self.max_rows:,} {what}, the limit. Split it up.")


DEFAULT_LIMITS = Limits()


@contextmanager
def open_file(path: Location) -> Iterator[BinaryIO]:
    """Open a file to read its bytes, or say why it cannot be."""
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        cause = error.strerror or "there is no such file"
        raise InputError(f"{path} cannot be read: {cause}.") from error


def read_json(path: Location, limits: Limits = DEFAULT_LIMITS) -> dict[str, Any]:
    """Read a small record beside DATA. It is empty if it is missing, or is another program's."""
    if limits.is_allowed(path) and is_file(path):
        with open_file(path) as file, suppress(ValueError, TypeError, RecursionError):
            return dict(json.loads(file.read(MIB)))
    return {}


def open_zip(file: IO[bytes], max_index_bytes: int = 4 * MIB) -> zipfile.ZipFile:
    """Open a zip archive, unless its list of members, which `zipfile` parses whole, is too long."""
    position = file.tell()
    zipfile.ZipFile(cast(IO[bytes], _BoundedReads(file, max_index_bytes))).close()
    file.seek(position)
    archive = zipfile.ZipFile(file)
    # zipfile unpacks the other methods with no limit on memory.
    plain = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
    if any(member.compress_type not in plain for member in archive.infolist()):
        raise InputError("it is compressed by another method than deflate")
    return archive


class _BoundedReads(io.RawIOBase):
    def __init__(self, file: IO[bytes], limit: int) -> None:
        self._file, self._limit = file, limit

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._file.seek(offset, whence)

    def read(self, size: int = -1) -> bytes:
        if size > self._limit:
            raise InputError(f"its list of members is over the limit of {self._limit:,} bytes")
        return self._file.read(size)


def image_in(folder: Location, path: str) -> str | Location:
    """Locate the image at a URL, or at a path that is absolute or relative to `folder`."""
    if is_url(path):
        return locate(path)
    if isinstance(folder, Url):
        return path if path.startswith("/") else folder / path.replace("\\", "/")
    if (
        path.isascii() and "\\" not in path
    ):  # Joining a Path would cost more than the rest of a row.
        return path if path.startswith("/") else f"{folder}/{path}"
    # Windows writes backslashes, and macOS may spell an accent differently from the manifest.
    portable = path.replace("\\", "/")
    spellings = [
        portable,
        *(unicodedata.normalize(form, portable) for form in ("NFC", "NFD")),
        path,
    ]
    locations = [os.path.join(folder, spelling) for spelling in spellings]  # noqa: PTH118
    return next(filter(os.path.exists, locations), locations[0])


def is_file(path: str | Location) -> bool:
    """Tell whether a regular file is there. A name that no file could have is no error."""
    return path.is_file() if isinstance(path, Url) else os.path.isfile(path)  # noqa: PTH113


def as_utf8(name: str) -> str:
    """Escape a file's name that is not UTF-8, which every table of results must be."""
    return os.fsencode(name).decode(errors="backslashreplace")
