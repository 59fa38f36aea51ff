"""Patches kept in array files: HDF5, as CLAM and PatchCamelyon write it, `.npy` and `.npz`."""

import math
import os
import re
import threading
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from pcir.data.conventions import split_name
from pcir.data.files import MIB, Limits, open_zip
from pcir.data.urls import Location
from pcir.errors import ImageError, InputError
from pcir.imaging.decode import MAX_SIDE

MAX_UNPACKED_MIB = 256  # Of an .npz's array or an HDF5 chunk, which are read whole.
MAX_ARRAYS = 50_000
_NOT_TISSUE = re.compile(
    r"(?i)mask(?!ed)|label(?!l?ed)|annot(?!ated)|thumbnail|(^|[_/])(gt|seg|y)($|[_/])"
)
_PATCHES = re.compile(r"imgs?|images?|patches|tiles|data|(?<![a-z])x(?![a-z])", re.IGNORECASE)
_loading = threading.Lock()

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True, slots=True)
class ArrayImage:
    """One patch of an array file. `modified_ns` keeps a rewritten file out of the cache."""

    path: Path
    modified_ns: int
    array: str
    index: int | None  # None where the array is itself one patch.

    def read(self) -> NDArray[np.uint8]:
        """Return the pixels."""
        try:
            with _loading:
                array = _cached_array(self.path, self.modified_ns, self.array, os.getpid())
        except InputError as error:
            raise ImageError(str(error).rstrip(".")) from error
        return np.array(array[() if self.index is None else self.index])

    def fingerprint(self) -> str:
        """Return text that changes when the file does."""
        return repr(self)


@dataclass(frozen=True)
class ArrayFile:
    """The arrays of colour patches in one file.

    Attributes:
        counts: The patches in each array, or None for an array that is one patch.
        classes: For each array that has them, its patches' labels as text.
        is_slide: The file has coordinates, so its patches come from one slide.
        unread: Its other arrays with a value for each patch.
    """

    path: Path
    modified_ns: int
    counts: Mapping[str, int | None]
    classes: Mapping[str, Sequence[str]]
    is_slide: bool
    unread: Sequence[str]

    def __len__(self) -> int:
        return sum(1 if count is None else count for count in self.counts.values())

    def patches(self) -> Iterator[tuple[str, ArrayImage, str, str | None]]:
        """Yield each patch's suffix to the file's name, its image, its class and its split."""
        for array, count in self.counts.items():
            prefix = [array] if len(self.counts) > 1 else []
            match = re.search(r"(?<![a-z])(train|valid|val(?!u)|test(?!i[sc]))", array.casefold())
            split = split_name(match[1]) if match else None
            classes = self.classes.get(array)
            for index in [None] if count is None else range(count):
                name = "/".join([*prefix, *([] if index is None else [str(index)])])
                image = ArrayImage(self.path, self.modified_ns, array, index)
                yield name and f"#{name}", image, classes[index or 0] if classes else "", split

    def image(self, name: str) -> ArrayImage | None:
        """Find the patch that `patches` names by "#" and `name`, if there is one."""
        if self.counts.get(name, 0) is None or (not name and [*self.counts.values()] == [None]):
            return ArrayImage(self.path, self.modified_ns, name or next(iter(self.counts)), None)
        array, _, index = name.rpartition("/")
        array = array or next(iter(self.counts))
        if index.isdecimal() and int(index) < (self.counts.get(array) or 0):
            return ArrayImage(self.path, self.modified_ns, array, int(index))
        return None


def open_arrays(path: Location, limits: Limits, *, labels: bool = False) -> ArrayFile:
    """Find an array file's patches, and with `labels` their classes, or say what it holds."""
    limits.check_path(path)
    if not isinstance(path, Path):
        raise InputError(f"{path} is an array file, which must be local. Download it first.")
    if not path.is_file():
        raise InputError(f"{path} is not a file.")
    shapes = _shapes(path)
    counts = {
        name: shape[0] if len(shape) == 4 else None
        for name, shape in shapes.items()
        if len(shape) in (3, 4) and _is_colour(shape[-3:]) and not _NOT_TISSUE.search(name)
    }
    if not any(count != 0 for count in counts.values()):
        raise InputError(f"{path} {_without_patches(shapes)}")
    limits.check_count(sum(count or 1 for count in counts.values()), "patches", path)
    for name in counts:
        if (side := max(shapes[name][-3:])) > MAX_SIDE:
            raise InputError(
                f"{path} holds images of {side:,} pixels a side, over the limit of {MAX_SIDE:,}. "
                "Cut them into patches."
            )
    classes = {
        name: _classes(path, name, shapes, limits) for name in counts if labels and counts[name]
    }
    lengths, is_placed = set(counts.values()), len(shapes.get("x", ())) == 1
    unread = [name for name, shape in shapes.items() if math.prod(shape[:2]) in lengths]
    unread = [name for name in unread if not (is_placed and name in ("x", "y"))]
    modified_ns = path.stat().st_mtime_ns
    return ArrayFile(path.absolute(), modified_ns, counts, classes, "coords" in shapes, unread)


def read_array(path: Path, name: str) -> Any:
    """Open one array of a file for indexing. Only an .npz's is read into memory."""
    with _damage_explained(path):
        if path.suffix.casefold() == ".npy":
            return np.load(path, mmap_mode="r")
        if path.suffix.casefold() == ".npz":
            with zipfile.ZipFile(path) as archive, archive.open(f"{name}.npy") as member:
                return npy.read_array(member)
        return _hdf5(path)[name]


@lru_cache(maxsize=3)
def _cached_array(path: Path, modified_ns: int, name: str, process: int) -> Any:
    # h5py takes turns between threads, but a forked process needs a handle of its own.
    return read_array(path, name)


def _hdf5(path: Path) -> Any:
    import h5py  # Most DATA should not pay for the import.

    # The file closes with its last array. Locks would fail on many network file systems.
    return h5py.File(path, locking=False, rdcc_nbytes=32 * MIB)


def _shapes(path: Path) -> Shapes:
    """Read each array's shape from its header, refusing any that could not be read safely."""
    shapes: dict[str, tuple[int, ...]] = {}

    def add(name: str, shape: tuple[int, ...], bytes_at_once: int) -> None:
        shapes[name] = shape
        if len(shapes) > MAX_ARRAYS:
            raise InputError(f"it has over the limit of {MAX_ARRAYS:,} arrays")
        if bytes_at_once > MAX_UNPACKED_MIB * MIB:
            raise InputError(
                f'"{name}" would be unpacked at once, and is over the limit of {MAX_UNPACKED_MIB} '
                "MiB. Save it as .npy, or as HDF5 in small chunks"
            )

    def add_hdf5(name: str, item: Any) -> None:
        if getattr(item, "shape", None) is not None:
            if item.external or item.is_virtual:
                raise InputError(f'"{name}" is kept in other files. Give those')
            add(name, item.shape, math.prod(item.chunks or ()) * item.dtype.itemsize)

    with _damage_explained(path):
        if path.suffix.casefold() == ".npy":
            add("", read_array(path, "").shape, 0)
        elif path.suffix.casefold() == ".npz":
            with path.open("rb") as file, open_zip(file) as archive:
                for member in archive.infolist():
                    with archive.open(member) as stream:
                        is_first = npy.read_magic(stream) == (1, 0)
                        read = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
                        shape, _, dtype = read(stream)
                    name = member.filename.removesuffix(".npy")
                    add(name, shape, math.prod(shape) * dtype.itemsize)
        else:
            _hdf5(path).visititems(add_hdf5)
    return shapes


def _is_colour(shape: Sequence[int]) -> bool:
    return (shape[2] in (3, 4) and min(shape[:2]) > 4) or (shape[0] == 3 and min(shape[1:]) > 4)


def _without_patches(shapes: Shapes) -> str:
    if "coords" in shapes:
        kind = "coordinates and features" if "features" in shapes else "coordinates alone"
        return (
            f"holds {kind}, and no pixels. Give the slide itself to `pcir slide` or `pcir tile`, "
            "or save the patches with their images."
        )
    found = ", ".join(f"{name} {shape}".strip() for name, shape in list(shapes.items())[:8])
    return f"holds no colour patches, which are uint8 of N×H×W×3. Found: {found or 'no arrays'}."


def _classes(path: Path, name: str, shapes: Shapes, limits: Limits) -> list[str]:
    """Read the labels beside an array: `labels` or `y` for `imgs`, `train_labels` and the like."""
    count = shapes[name][0]
    words = ["labels", "label", "targets", "target", "classes", "class", "diagnosis"]
    words += [] if len(shapes.get("x", ())) == 1 else ["y"]  # Beside such an x, it is a coordinate.
    if name:
        keys = [*(_PATCHES.sub(word, name) for word in words), *words]
        places = [(path, other) for key in keys for other in (key, key.title()) if other in shapes]
    else:  # An .npy file holds one array, so the labels of images.npy are in labels.npy.
        files = [path.with_stem(_PATCHES.sub(word, path.stem)) for word in words]
        places = [(file, "") for file in files if limits.is_allowed(file) and file.is_file()]
    for file, key in places:
        shape = (shapes if name else _shapes(file))[key]
        if shape[:1] == (count,) and math.prod(shape) == count:
            with _damage_explained(file):
                values = np.ravel(read_array(file, key)).tolist()
            return [v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in values]
    return []


@contextmanager
def _damage_explained(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if str(error).startswith(str(path)):
            raise
        raise InputError(f"{path}: {error}.") from None
    except (OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile) as error:
        if re.search("pickle|Python objects", str(error)):
            raise InputError(
                f"{path} is not a plain array, and pickled objects are never loaded. "
                "Save patches as one uint8 array, and labels as numbers or with `.astype(str)`."
            ) from None
        raise InputError(
            f"{path} is truncated, or is not the array file that its name says ({error}). "
            "Copy it again."
        ) from error
