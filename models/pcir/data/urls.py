"""Files and folders behind fsspec URLs."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, Self, cast

from pcir.errors import ImageError, InputError, PcirError, require

_SCHEME = re.compile(r"[a-z][a-z0-9+.-]+://")
_PASSWORD = re.compile(r"(://[^/:@]*):[^/]*@")
_VERSION_FIELDS = ("size", "ETag", "etag", "generation", "LastModified", "mtime", "created")


class RemoteStoreError(PcirError):
    """A remote store failed, which says nothing about the file that was asked for."""


@dataclass(frozen=True, slots=True, repr=False)
class Url:
    """As much of a `Path` as DATA needs. It is also an image that `read_image` takes."""

    address: str

    def __str__(self) -> str:
        """Without a password or a signature, as it goes into messages and records."""
        shown = _PASSWORD.sub(r"\1@", self.address)
        return shown.partition("?")[0] if shown.startswith("http") else shown

    __repr__ = __str__

    def __truediv__(self, name: str) -> Self:
        return self.joinpath(*name.split("/"))

    def joinpath(self, *names: str) -> Self:
        joined = self
        for name in names:
            if name == "..":  # An object store would take it as part of the key.
                joined = joined.parent
            elif name not in ("", "."):
                joined = type(self)(f"{joined.address.removesuffix('/')}/{name}")
        return joined

    @property
    def parent(self) -> Self:
        scheme, _, path = self.address.partition("://")
        return type(self)(f"{scheme}://{path.rstrip('/').rsplit('/', 1)[0]}")

    @property
    def name(self) -> str:
        return PurePosixPath(str(self)).name

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    def absolute(self) -> Self:
        return self

    resolve = absolute

    def exists(self) -> bool:
        return self._info() is not None

    def is_dir(self) -> bool:
        return (self._info() or {}).get("type") == "directory"

    def is_file(self) -> bool:
        return (self._info() or {}).get("type") == "file"

    def entries(self) -> list[tuple[str, bool]]:
        """Each name in the folder, and whether it is a folder."""
        with self.store() as (store, path):
            found = store.ls(path, detail=True)
        return [
            (PurePosixPath(entry["name"]).name, entry["type"] == "directory")
            for entry in found
            if entry["name"].rstrip("/") != path.rstrip("/")  # Consoles mark a folder by an object.
        ]

    def open(self, mode: str) -> BinaryIO:
        with self.store() as (store, path):
            return cast(BinaryIO, store.open(path, mode, block_size=5 << 20))

    def read(self) -> bytes:
        try:
            with self.store() as (store, path):
                return cast(bytes, store.cat_file(path))
        except FileNotFoundError as error:
            raise ImageError("no such file") from error
        except PcirError as error:
            raise ImageError(str(error)) from error

    def stamp(self) -> str:
        """Changes when the file does."""
        info = self._info() or {}
        return " ".join([str(self), *(str(info[key]) for key in _VERSION_FIELDS if key in info)])

    @contextmanager
    def store(self) -> Iterator[tuple[Any, str]]:
        """The file system and the path within it. All failures but a missing file get a message."""
        from fsspec.core import url_to_fs  # Local DATA should not pay for the import.

        if self.address.startswith(("s3://", "s3a://")):
            require("s3fs", extra="s3", purpose="An s3:// URL")
        try:
            # A remembered listing would hide changes, and grow with the data.
            opened = url_to_fs(self.address, use_listings_cache=False)
        except (ValueError, ImportError) as error:
            raise InputError(f"{self} cannot be opened: {error}.") from error
        except Exception as error:
            raise self._failure(error) from error
        try:
            yield opened
        except FileNotFoundError:
            raise
        except Exception as error:  # Each store's client has errors of its own.
            raise self._failure(error) from error

    def _failure(self, error: Exception) -> RemoteStoreError:
        cause = str(error).replace(self.address, str(self)) or type(error).__name__
        return RemoteStoreError(f"{self}: {cause}. Check the connection and the credentials.")

    def _info(self) -> dict[str, Any] | None:
        try:
            with self.store() as (store, path):
                return cast(dict[str, Any], store.info(path))
        except FileNotFoundError:
            return None


Location = Path | Url


def is_url(text: str) -> bool:
    return _SCHEME.match(text) is not None


def locate(given: str | Location) -> Location:
    """What the user typed, as a path or a URL. Only text can be a URL."""
    if isinstance(given, str):
        given = given.removeprefix("file://")
        if is_url(given):
            return Url(given)
    if isinstance(given, Url):
        return given
    return Path(os.path.expanduser(given))  # noqa: PTH111 - Path's own raises for an unknown user.
