"""Files and folders behind fsspec URLs.

`universal_pathlib` would do much of this, but it cuts a key at "::" and prints signatures.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, Literal, Self, cast

from pcir.errors import InputError, PcirError, require
from pcir.imaging.decode import ReadFailure
from pcir.imaging.formats import check_file_size

_SCHEME = re.compile(r"[a-z][a-z0-9+.-]+://")
_PASSWORD = re.compile(r"(://[^/:@]*):[^/]*@")
_VERSION_FIELDS = ("size", "ETag", "etag", "generation", "LastModified", "mtime", "created")


@dataclass(frozen=True, slots=True, repr=False)
class Url:
    """As much of a `Path` as DATA needs. It is also an image that `read_image` takes."""

    address: str

    def __str__(self) -> str:
        """Leave out a password or a signature, as this goes into messages and records."""
        shown = _PASSWORD.sub(r"\1@", self.address)
        return shown.partition("?")[0] if shown.startswith("http") else shown

    __repr__ = __str__

    def joinpath(self, *names: str) -> Self:
        """Append names, resolving ".." here, since an object store would take it as a key."""
        joined = self
        for name in "/".join(names).split("/"):
            if name == "..":
                joined = joined.parent
            elif name not in ("", "."):
                joined = type(self)(f"{joined.address.removesuffix('/')}/{name}")
        return joined

    __truediv__ = joinpath

    @property
    def parent(self) -> Self:
        """The folder above."""
        scheme, _, path = self.address.partition("://")
        return type(self)(f"{scheme}://{path.rstrip('/').rsplit('/', 1)[0]}")

    @property
    def name(self) -> str:
        """The last part of the path."""
        return PurePosixPath(str(self)).name

    @property
    def suffix(self) -> str:
        """The name's extension, with its dot."""
        return PurePosixPath(self.name).suffix

    def absolute(self) -> Self:
        """Return the URL, which is always absolute."""
        return self

    resolve = absolute

    def exists(self) -> bool:
        """Tell whether a file or a folder is there."""
        return bool(self._info())

    def is_dir(self) -> bool:
        """Tell whether a folder is there."""
        return self._info().get("type") == "directory"

    def is_file(self) -> bool:
        """Tell whether a file is there."""
        return self._info().get("type") == "file"

    def entries(self) -> list[tuple[str, bool, bool]]:
        """List each name in the folder, whether it is a folder, and that it is no link."""
        with self.store() as (store, path):
            found = {one["name"].rstrip("/"): one["type"] for one in store.ls(path, detail=True)}
        found.pop(path.rstrip("/"), None)  # Consoles mark a folder by an object.
        return [(key.rpartition("/")[2], kind == "directory", False) for key, kind in found.items()]

    def write_bytes(self, data: bytes) -> None:
        """Upload a file."""
        with self.store() as (store, path):
            store.pipe_file(path, data)

    def unlink(self, missing_ok: Literal[True]) -> None:
        """Remove the file, if it is there."""
        with suppress(FileNotFoundError), self.store() as (store, path):
            store.rm_file(path)

    @contextmanager
    def open(self, mode: str) -> Iterator[BinaryIO]:
        """Open the file to stream it."""
        with self.store() as (store, path), store.open(path, mode, block_size=5 << 20) as file:
            yield file

    def read(self) -> bytes:
        """Download an image. A slide is refused first, at the cost of a request for its size."""
        if self.suffix.casefold() not in (".png", ".jpg", ".jpeg"):
            check_file_size(self._info().get("size") or 0)
        with self.store() as (store, path):
            return cast(bytes, store.cat_file(path))

    def fingerprint(self) -> str:
        """Return text that changes when the file does."""
        info = self._info()
        return " ".join([str(self), *(str(info[key]) for key in _VERSION_FIELDS if key in info)])

    @contextmanager
    def store(self) -> Iterator[tuple[Any, str]]:
        """Yield the file system and the path in it. Only a missing file is not its failure."""
        from fsspec.core import url_to_fs  # Local DATA should not pay for the import.

        if self.address.startswith(("s3://", "s3a://")):
            require("s3fs", extra="s3", purpose="An s3:// URL")
        # fsspec takes "::" for a chain of file systems, which only an archive's URL begins.
        is_chain = self.address.startswith(("zip://", "tar://"))
        escaped = self.address if is_chain else self.address.replace("::", "\0")
        store = None
        try:
            # A remembered listing would hide changes, and grow with the data.
            store, path = url_to_fs(escaped, use_listings_cache=False)
            yield store, path.replace("\0", "::")
        except (FileNotFoundError, PcirError):
            raise
        except Exception as error:  # Each store's client has errors of its own.
            cause = str(error).replace(self.address, str(self)) or type(error).__name__
            if store is None and isinstance(error, ValueError | ImportError):
                raise InputError(f"{self} cannot be opened: {cause}.") from error
            raise ReadFailure(f"{self}: {cause}. Check the connection and credentials.") from error

    def _info(self) -> dict[str, Any]:
        with suppress(FileNotFoundError), self.store() as (store, path):
            return cast(dict[str, Any], store.info(path))
        return {}


Location = Path | Url


def is_url(text: str) -> bool:
    """Tell whether `text` begins with a scheme, such as s3://."""
    return "://" in text and _SCHEME.match(text) is not None


def locate(given: str | Location) -> Location:
    """Turn what the user typed into a path or a URL. Only text can be a URL."""
    if isinstance(given, str) and is_url(given := given.removeprefix("file://")):
        return Url(given)
    # Path's own method raises for an unknown user.
    return given if isinstance(given, Url) else Path(os.path.expanduser(given))  # noqa: PTH111
