"""Unpacks an uploaded zip or tar, within limits and without trusting its headers."""

import errno
import gzip
import io
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from pcir.data import site_name
from pcir.errors import InputError
from pcir.storage import atomic_folder
from pcir_serving.settings import MIB, Settings

MAX_RATIO = 100  # Tissue shrinks to a half or so. Only bare glass and bombs come near this.
_ALWAYS_ALLOWED = 16 * MIB
_MAX_DEPTH = 32
_INDEX_BYTES = 200  # For each member of a zip.
_MANIFESTS = ("manifest.csv", "manifest.tsv")
_MAX_MANIFEST_MIB = 64
_DAMAGE = zipfile.BadZipFile, tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError
_PIECE = 2**16

# Each member's name, size and contents. A folder has no contents.
Members = Iterator[tuple[str, int, IO[bytes] | None]]


def is_archive(start: bytes) -> bool:
    """Tell a zip, tar or gzip file by its first 512 bytes."""
    return start.startswith((b"PK\x03\x04", b"\x1f\x8b")) or start[257:262] == b"ustar"


def unpack(archive: Path, folder: Path, settings: Settings, pause: Callable[[], None]) -> None:
    """Unpack into `folder`, whole or not at all. `pause` is called often, and may wait or raise."""
    try:
        with atomic_folder(folder, durable=False) as new:
            # Neither library gives more of a member than its header declares.
            limits, total, folders = _Limits(archive, settings), 0, set[int]()
            for count, (name, size, _) in enumerate(_members(archive, limits, pause), 1):
                pause()
                parts, total = _parts(name), total + size
                # Folders count too, named or only implied: each takes room on the disk.
                folders.update(hash(tuple(parts[:depth])) for depth in range(1, len(parts)))
                limits.check(total, max(count, len(folders)))
            for name, _, contents in _members(archive, limits, pause):
                pause()
                if contents is not None:
                    _write(new.joinpath(*_parts(name)), name, contents, pause)
    except InputError:
        raise
    except (*_DAMAGE, ValueError, OverflowError, RuntimeError) as error:
        raise InputError(f"The archive is truncated or damaged ({error}). Pack it again.") from None


def data_in(unpacked: Path, known_sites: Collection[str]) -> Path:
    """Return an archive's manifest, or else its folder."""
    entries = [p for p in unpacked.iterdir() if not p.name.startswith((".", "__MACOSX"))]
    # Packing a folder leaves its own name around everything. That is no site, unless it is known.
    top = entries[0] if len(entries) == 1 and entries[0].is_dir() else unpacked
    manifests = [p for p in top.iterdir() if p.name.casefold() in _MANIFESTS and p.is_file()]
    if manifest := min(manifests, default=None):
        if manifest.stat().st_size > _MAX_MANIFEST_MIB * MIB:
            raise InputError(f"{manifest} is over {_MAX_MANIFEST_MIB} MiB. Split it up.")
        return manifest
    with suppress(InputError):  # The folder's name could be no site's.
        return unpacked if site_name(top.name) in known_sites else top
    return top


class _Limits:
    def __init__(self, archive: Path, settings: Settings) -> None:
        self.max_members, self._mib = settings.max_job_files, settings.max_job_mib
        by_ratio = max(_ALWAYS_ALLOWED, MAX_RATIO * archive.stat().st_size)
        self._max_bytes = min(self._mib * MIB, by_ratio)

    def check(self, size: int, members: int = 0) -> None:
        if size > self._max_bytes:
            raise InputError(
                f"The archive unpacks to over {MAX_RATIO} times its own size, or the limit of "
                f"{self._mib:g} MiB. Pack it without compression, or split it into several jobs."
            )
        if members > self.max_members:
            raise InputError(f"The archive has over {self.max_members:,} members. Split it up.")


class _Metered(io.BufferedIOBase):
    """Both libraries read an index or a header into memory, at whatever size it claims."""

    def __init__(self, file: Any, max_read: int, limits: _Limits) -> None:
        self._file, self._max_read, self._limits = file, max_read, limits
        self.is_in_zip_index = False
        self.last_read = b""

    def read(self, size: int | None = -1) -> bytes:
        size = self._max_read if size is None or size < 0 else size
        if size > self._max_read:
            raise InputError("The archive's list of members is too large. Split it up.")
        data = self.last_read = bytes(self._file.read(size))
        # Counting a zip's entries takes a thousandth of parsing them.
        entries = data.count(b"PK\x01\x02") if self.is_in_zip_index else 0
        self._limits.check(self._file.tell() - len(data), entries)
        return data

    def seek(self, offset: int, whence: int = 0) -> int:
        self._limits.check(offset)
        if whence == 0 and offset < 0:
            raise ValueError("it points to before its start")
        return int(self._file.seek(offset, whence))

    def seekable(self) -> bool:
        return True


def _members(archive: Path, limits: _Limits, pause: Callable[[], None]) -> Members:
    with archive.open("rb") as file:
        if (start := file.peek()[:2]) == b"PK":
            max_index = MIB + _INDEX_BYTES * limits.max_members
            yield from _zip_members(_Metered(file, max_index, limits), limits)
        else:
            stream = gzip.GzipFile(fileobj=file) if start == b"\x1f\x8b" else file
            yield from _tar_members(_Metered(stream, 2 * _PIECE, limits), pause)


def _zip_members(file: Any, limits: _Limits) -> Members:
    file.is_in_zip_index = True
    with zipfile.ZipFile(file) as archive:
        file.is_in_zip_index = False
        _check_complete(file, len(archive.infolist()))
        limits.check(sum(member.file_size for member in archive.infolist()))
        for member in archive.infolist():
            name = member.filename
            # zipfile unpacks the other methods with no limit on memory.
            is_plain = member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
            if member.flag_bits & 1 or not is_plain or stat.S_ISLNK(member.external_attr >> 16):
                raise InputError(f"{name!r} is a link, encrypted or not deflate. Pack a plain zip.")
            with archive.open(member) as contents:
                yield name, member.file_size, None if name.endswith(("/", "\\")) else contents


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
                raise InputError(f"{member.name!r} is a link or a device. Pack plain files.")
            yield member.name, member.size, archive.extractfile(member)
            for offset in range(file.tell() + MIB, archive.offset, MIB):
                pause()  # To pass over a member, gzip reads it all.
                file.seek(offset)
        # tarfile takes a damaged or missing header for the end, and would drop the rest unsaid.
        if any(file.last_read) or not (rest := file.read(_PIECE)) or any(rest):
            raise tarfile.ReadError("it has no end")
        while file.read(_PIECE):  # gzip's checksum comes last.
            pass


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
