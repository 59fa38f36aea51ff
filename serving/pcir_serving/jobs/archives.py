"""Unpacks an uploaded zip or tar, within limits and without trusting its headers."""

import errno
import gzip
import io
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from pcir.errors import InputError
from pcir.storage import atomic_folder
from pcir_serving.settings import MIB, Settings

MAX_RATIO = 100  # Tissue shrinks to a half or so. Only bare glass and bombs come near this.
_ALWAYS_ALLOWED = 16 * MIB
_MAX_DEPTH = 32
_INDEX_BYTES = 200  # For each member of a zip.
_ZIP_ENTRY = b"PK\x01\x02"
_PIECE = 2**16

# Each member's name, size and contents. A folder has no contents.
Members = Iterator[tuple[str, int, IO[bytes] | None]]


def is_archive(start: bytes) -> bool:
    """Tell a zip, tar or gzip file by its first 512 bytes."""
    return start.startswith((b"PK\x03\x04", b"\x1f\x8b")) or start[257:262] == b"ustar"


def unpack(archive: Path, folder: Path, settings: Settings, pause: Callable[[], None]) -> None:
    """Unpack into `folder`, whole or not at all. `pause` is called often, and may wait or raise."""
    budget = _Budget(archive.stat().st_size, settings)
    try:
        with archive.open("rb") as file, atomic_folder(folder, durable=False) as new:
            # Neither library gives more of a member than its header declares.
            for name, size, _ in _members(file, budget, pause):
                pause()
                budget.count(_parts(name), size)
            for name, _, contents in _members(file, budget, pause):
                pause()
                if contents is not None:
                    _write(new.joinpath(*_parts(name)), name, contents, pause)
    except InputError:
        raise
    except (
        zipfile.BadZipFile,
        tarfile.TarError,
        gzip.BadGzipFile,
        zlib.error,
        EOFError,
        ValueError,
        OverflowError,
        RuntimeError,
    ) as error:
        raise InputError(f"The archive is truncated or damaged ({error}). Pack it again.") from None


class _Budget:
    def __init__(self, packed: int, settings: Settings) -> None:
        self.max_members = settings.max_job_files
        by_ratio = max(_ALWAYS_ALLOWED, MAX_RATIO * packed)
        self.max_bytes = min(settings.max_job_bytes, by_ratio)
        self._limit = (
            f"{MAX_RATIO} times its own size. Pack it without compression"
            if by_ratio < settings.max_job_bytes
            else f"the limit of {settings.max_job_mib:g} MiB. Split it into several jobs"
        )
        self._members = self._bytes = 0
        self._folders: set[int] = set()

    def count(self, parts: list[str], size: int) -> None:
        """Folders count too, named or only implied: each takes room on the disk."""
        self._members += 1
        self._bytes += size
        self.check_size(self._bytes)
        self._folders.update(hash(tuple(parts[:depth])) for depth in range(1, len(parts)))
        self.check_members(max(self._members, len(self._folders)))

    def check_members(self, count: int) -> None:
        if count > self.max_members:
            raise InputError(
                f"The archive has over {self.max_members:,} members. Split it into several jobs."
            )

    def check_size(self, size: int) -> None:
        if size > self.max_bytes:
            raise InputError(f"The archive unpacks to over {self._limit}.")


class _Metered(io.BufferedIOBase):
    """Both libraries read an index or a header into memory, at whatever size it claims."""

    def __init__(self, file: Any, max_read: int, budget: _Budget) -> None:
        self._file, self._max_read, self._budget = file, max_read, budget
        self.is_in_zip_index = False
        self.last_read = b""

    def read(self, size: int | None = -1) -> bytes:
        if size is None or size < 0:
            size = self._max_read
        if size > self._max_read:
            raise InputError(
                "The archive's list of members is too large. Split it into several jobs."
            )
        self._budget.check_size(self._file.tell())
        data = self.last_read = bytes(self._file.read(size))
        if self.is_in_zip_index:  # Counting its entries takes a thousandth of parsing them.
            self._budget.check_members(data.count(_ZIP_ENTRY))
        return data

    def seek(self, offset: int, whence: int = 0) -> int:
        self._budget.check_size(offset)
        if whence == 0 and offset < 0:
            raise ValueError("it points to before its start")
        return int(self._file.seek(offset, whence))

    def seekable(self) -> bool:
        return True


def _members(file: IO[bytes], budget: _Budget, pause: Callable[[], None]) -> Members:
    file.seek(0)
    start = file.read(2)
    file.seek(0)
    if start == b"PK":
        return _zip_members(_Metered(file, MIB + _INDEX_BYTES * budget.max_members, budget), budget)
    stream = gzip.GzipFile(fileobj=file) if start == b"\x1f\x8b" else file
    return _tar_members(_Metered(stream, 2 * _PIECE, budget), pause)


def _zip_members(file: Any, budget: _Budget) -> Members:
    file.is_in_zip_index = True
    with zipfile.ZipFile(file) as archive:
        file.is_in_zip_index = False
        _check_complete(file, len(archive.infolist()))
        budget.check_size(sum(member.file_size for member in archive.infolist()))
        for member in archive.infolist():
            _check_zip_member(member)
            is_folder = member.filename.endswith(("/", "\\"))
            with archive.open(member) as contents:
                yield member.filename, member.file_size, None if is_folder else contents


def _check_zip_member(member: zipfile.ZipInfo) -> None:
    if stat.S_ISLNK(member.external_attr >> 16):
        raise _not_a_file(member.filename)
    # zipfile unpacks the other methods with no limit on memory.
    is_plain = member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
    if member.flag_bits & 1 or not is_plain:
        raise InputError(
            f"{member.filename!r} is encrypted, or compressed by another method than deflate. "
            "Pack a plain zip."
        )


def _check_complete(file: IO[bytes], found: int) -> None:
    """zipfile stops at a damaged entry without a word, so compare with the end record's count."""
    file.seek(max(0, file.seek(0, io.SEEK_END) - 2 * _PIECE))
    tail = file.read(2 * _PIECE)
    end, end64 = tail.rfind(b"PK\x05\x06", 0, -18), tail.rfind(b"PK\x06\x06")
    is_zip64 = end64 >= 0 and tail[end - 20 : end - 16] == b"PK\x06\x07"
    declared = tail[end64 + 32 : end64 + 40] if is_zip64 else tail[end + 10 : end + 12]
    if (int.from_bytes(declared, "little") - found) % 2**16:  # Old writers count in 16 bits.
        raise zipfile.BadZipFile("its list of members is incomplete")


def _tar_members(file: Any, pause: Callable[[], None]) -> Members:
    with tarfile.open(fileobj=file, mode="r:") as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # It would keep them all.
            if not (member.isfile() or member.isdir()):
                raise _not_a_file(member.name)
            yield member.name, member.size, archive.extractfile(member)
            for offset in range(file.tell() + MIB, archive.offset, MIB):
                pause()  # To pass over a member, gzip reads it all.
                file.seek(offset)
        # tarfile takes a damaged or missing header for the end, and would drop the rest unsaid.
        if any(file.last_read) or not (rest := file.read(_PIECE)) or any(rest):
            raise tarfile.ReadError("it has no end")
        while file.read(_PIECE):  # gzip's checksum comes last.
            pass


def _not_a_file(name: str) -> InputError:
    return InputError(f"{name!r} is a link or a device. Pack plain files and folders.")


def _parts(name: str) -> list[str]:
    portable = name.replace("\\", "/")
    parts = [part for part in portable.split("/") if part not in ("", ".")]
    if portable.startswith("/") or portable[1:2] == ":" or ".." in parts:
        raise InputError(f"{name[:200]!r} leads out of the archive. Pack relative paths.")
    if len(parts) > _MAX_DEPTH:
        raise InputError(f"{name[:200]!r} is over {_MAX_DEPTH} folders deep.")
    return parts


def _write(target: Path, name: str, contents: IO[bytes], pause: Callable[[], None]) -> None:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        file = target.open("xb")
    except (FileExistsError, NotADirectoryError):
        raise InputError(f"{name!r} is in the archive twice. Pack it again.") from None
    except OSError as error:
        if error.errno == errno.ENAMETOOLONG:
            raise InputError(f"{name[:200]!r} is too long a name.") from None
        raise
    with file:
        while piece := contents.read(_PIECE):
            file.write(piece)
            pause()
