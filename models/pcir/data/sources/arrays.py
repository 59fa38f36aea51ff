"""Patches kept in array files: HDF5, as CLAM and PatchCamelyon write it, `.npy` and `.npz`."""

import math
import os
import re
import threading
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pcir.data.dataset import Facts, Row
from pcir.data.files import MIB, Limits, as_utf8, open_zip
from pcir.data.labels import Labels
from pcir.data.urls import Location
from pcir.errors import ImageError, InputError
from pcir.imaging.decode import MAX_SIDE, npy_header
from pcir.parallel import retry_npy

MAX_UNPACKED_MIB = 256  # Of an .npz's array or an HDF5 chunk, which are read whole.
MAX_ARRAYS = 50_000
_MARKS = re.compile(r"(?i)mask(?!ed)|label(?!l?ed)|annot(?!ated)|(^|[_/])(gt|seg|y)($|[_/])")
_NOT_TISSUE = re.compile(f"{_MARKS.pattern}|thumbnail")
_PATCHES = re.compile(r"imgs?|images?|patches|tiles|data|(?<![a-z])x(?![a-z])", re.IGNORECASE)
_SPLIT = re.compile(r"(?<![a-z])(train|valid|val(?!u)|test(?!i[sc]))")
_PICKLED = "holds pickled objects, which are never loaded. Save numbers, or `.astype(str)` text"
_loading = threading.Lock()

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True, slots=True)
class ArrayImage:
    """One patch of an array file. `modified_ns` keeps a rewritten file out of the cache."""

    path: Path
    modified_ns: int
    array: str  # In a Parquet file of images, the number of a row group.
    index: int | None  # None where the array is itself one patch.

    def read(self) -> bytes | NDArray[np.uint8]:
        """Return the pixels, or the encoded image."""
        try:
            with _loading:
                array = _cached_array(self.path, self.array, self.modified_ns, os.getpid())
        except InputError as error:
            raise ImageError(str(error).rstrip(".")) from error
        image = array[() if self.index is None else self.index]
        return image if isinstance(image, bytes) else np.array(image)

    def fingerprint(self) -> str:
        """Return text that changes when the file does."""
        return repr(self)


class ArrayFile:
    """The arrays of colour patches in one file. One with none is refused, with what it holds."""

    def __init__(self, path: Location, limits: Limits, *, labels: bool = False) -> None:
        limits.check_path(path)
        if not isinstance(path, Path) or not path.is_file():
            raise InputError(f"{path} is no local file, as an array file must be. Download it.")
        self.path = path.absolute()
        self._image = partial(ArrayImage, self.path, path.stat().st_mtime_ns)
        shapes = _shapes(path)
        self.is_slide = "coords" in shapes  # CLAM writes one for the tiles of a slide.
        # The number of patches in each array, or None for an array that is one patch.
        self._counts = counts = {
            name: shape[0] if len(shape) == 4 else None
            for name, shape in shapes.items()
            if len(shape) in (3, 4) and _is_colour(shape[-3:]) and not _NOT_TISSUE.search(name)
        }
        if not len(self):
            found = ", ".join(f"{name} {shape}".strip() for name, shape in list(shapes.items())[:8])
            raise InputError(
                f"{path} holds no colour patches, which are uint8 of N×H×W×3. Found: {found}. "
                "If it has only coordinates or features, give its slide to `pcir slide`."
            )
        limits.check_count(len(self), "patches", path)
        if max(max(shapes[name][-3:]) for name in counts) > MAX_SIDE:
            raise InputError(f"{path} holds images over the limit of {MAX_SIDE:,} pixels a side.")
        places = ("x", "y") if len(shapes.get("x", ())) == 1 else ()  # Then y is no label.
        self._others = {name: shape for name, shape in shapes.items() if name not in places}
        others, lengths = self._others.items(), set(counts.values())
        # Arrays that have a value for each patch, or are named as masks are, could be its labels.
        self.unread = [n for n, shape in others if math.prod(shape) in lengths or _MARKS.search(n)]
        self.classes = {n: self._classes(n, limits) for n in counts if labels and counts[n]}

    def __len__(self) -> int:
        return sum(1 if count is None else count for count in self._counts.values())

    def rows(self, name: str, folder: Facts, labels: Labels | None) -> Iterator[Row]:
        """Yield the patches as "name#index". The file's own labels come before its folder's."""
        own = as_utf8(self.path.stem) if self.is_slide else folder.get("patient")
        facts: Facts = folder | {"slide": folder.get("slide") or own, "is_tile": self.is_slide}
        usual = facts.pop("label", None)
        for array, count in self._counts.items():
            whole, mark = (f"{name}#{array}", "/") if len(self._counts) > 1 else (name, "#")
            facts["split"] = folder.get("split") or next(iter(_SPLIT.findall(array.lower())), None)
            classes = self.classes.get(array)
            for index in [None] if count is None else range(count):
                label = labels.parse(classes[index or 0]) if labels and classes else usual
                path = whole if index is None else f"{whole}{mark}{index}"
                yield Row(path, self._image(array, index), label=label, **facts)

    def image(self, within: str) -> ArrayImage:
        """Find the patch that `rows` names by `within`, after the "#"."""
        first = next(iter(self._counts))
        if self._counts.get(within or first, 0) is None and (within or len(self._counts) == 1):
            return self._image(within or first, None)
        array, _, index = within.rpartition("/")
        if index.isdecimal() and int(index) < (self._counts.get(array or first) or 0):
            return self._image(array or first, int(index))
        example = next(self.rows(self.path.name, {}, None)).path
        raise InputError(f'the path names no single patch of that file. Its first is "{example}".')

    def _classes(self, name: str, limits: Limits) -> list[str]:
        """Read as text `labels` or `y` beside `imgs`, `train_labels` beside `train_images`, etc."""
        for word in ("labels", "label", "targets", "target", "classes", "class", "diagnosis", "y"):
            file, shapes = self.path, self._others
            if not name:  # An .npy file holds one array, so images.npy has labels.npy beside it.
                file = self.path.with_stem(_PATCHES.sub(word, self.path.stem))
                shapes = _shapes(file) if limits.has_file(file) else {}
            for key in (own := _PATCHES.sub(word, name), own.title(), word, word.title()):
                if key in shapes and math.prod(shapes[key]) == self._counts[name]:
                    array = read_array(file, key)
                    with _damage_explained(file):
                        return list(np.ravel(array).astype(np.dtypes.StringDType()))
        return []


def read_array(path: Path, name: str) -> Any:
    """Open one array of a file for indexing. Only HDF5 and .npy are read lazily."""
    if path.suffix == ".parquet":
        from pcir.data.tables import parquet

        return parquet.images(path, int(name))
    with _damage_explained(path):
        if path.suffix.casefold() == ".npy":
            return retry_npy(lambda: np.load(path, mmap_mode="r"))
        if path.suffix.casefold() == ".npz":
            with np.load(path) as archive:
                return retry_npy(lambda: archive[name])
        import h5py  # Most DATA should not pay for the import.

        # The file closes with its last array. Locks would fail on many network file systems.
        return h5py.File(path, locking=False, rdcc_nbytes=32 * MIB)[name]


# h5py takes turns between threads, but a forked process needs a handle of its own.
_cached_array = lru_cache(3)(lambda path, name, modified_ns, process: read_array(path, name))


def _shapes(path: Path) -> Shapes:
    """Read each array's shape from its header, refusing any that could not be read safely."""
    if path.suffix.casefold() == ".npy":
        return {"": read_array(path, "").shape}
    shapes: Shapes = {}

    def add(name: str, shape: tuple[int, ...], bytes_at_once: int) -> None:
        shapes[name] = shape
        if len(shapes) > MAX_ARRAYS or bytes_at_once > MAX_UNPACKED_MIB * MIB:
            raise InputError(
                f'"{name}" is past the limit of {MAX_ARRAYS:,} arrays, or of {MAX_UNPACKED_MIB} '
                "MiB unpacked at once. Save it as .npy, or in small chunks"
            )

    def add_hdf5(name: str, item: Any) -> None:
        if getattr(item, "shape", None) is not None:
            if item.external or item.is_virtual:
                raise InputError(f'"{name}" is kept in other files. Give those')
            add(name, item.shape, math.prod(item.chunks or ()) * item.dtype.itemsize)

    hdf5 = None if path.suffix.casefold() == ".npz" else read_array(path, "/")
    with _damage_explained(path):
        if hdf5 is not None:
            hdf5.visititems(add_hdf5)
            return shapes
        with path.open("rb") as file, open_zip(file) as archive:
            for member in archive.infolist():
                with archive.open(member) as stream:
                    shape, _, dtype = retry_npy(lambda: npy_header(stream))
                add(member.filename.removesuffix(".npy"), shape, math.prod(shape) * dtype.itemsize)
    return shapes


def _is_colour(shape: Sequence[int]) -> bool:
    return (shape[2] in (3, 4) and min(shape[:2]) > 4) or (shape[0] == 3 and min(shape[1:]) > 4)


@contextmanager
def _damage_explained(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}.") from None
    except (OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile) as error:
        cause = f"is truncated, or is not the array file that its name says ({error})"
        cause = _PICKLED if re.search("pickle|objects", cause) else cause
        raise InputError(f"{path} {cause}.") from error
