"""Listing a tree of folders within limits, without hidden files and the systems' own."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pcir.data.files import DEFAULT_LIMITS, Limits
from pcir.data.urls import Location, Url
from pcir.errors import InputError
from pcir.imaging.decode import IMAGE_SUFFIXES, SLIDE_SUFFIXES

Parts = tuple[str, ...]

ARRAY_SUFFIXES = (".h5", ".hdf5", ".npy", ".npz")
MAX_DEPTH = 64
MAX_LINKS_TO_A_FOLDER = 100
_SYSTEM_NAMES = frozenset({"thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin"})


@dataclass
class Listing:
    """The names in one folder, sorted, by their kind. TIFF files are among the images."""

    folders: list[str] = field(default_factory=list)
    images: list[str] = field(default_factory=list)
    arrays: list[str] = field(default_factory=list)
    slides: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)


def walk(root: Location, limits: Limits = DEFAULT_LIMITS) -> Iterator[tuple[Parts, Listing]]:
    """List every folder in sorted order, following links but not in a circle.

    To stay out of a subfolder, remove it from the `folders` of the listing that was yielded.
    """
    waiting: list[tuple[Parts, tuple[Location, ...]]] = [((), ())]
    visits: Counter[Location] = Counter()
    entries = 0
    while waiting:
        parts, above = waiting.pop()
        folder = root.joinpath(*parts)
        if (real := folder.resolve()) in above:
            continue
        visits[real] += 1
        if len(parts) > MAX_DEPTH:
            raise InputError(f"{root} has folders nested over the limit of {MAX_DEPTH} deep.")
        if visits[real] > MAX_LINKS_TO_A_FOLDER:
            raise InputError(
                f"{root}: links lead to {real} by over the limit of {MAX_LINKS_TO_A_FOLDER:,} ways."
            )
        listing = list_folder(folder, limits)
        entries += sum(map(len, vars(listing).values()))
        limits.check_count(entries // 2, "files", root)  # Each patch may have a mask or a folder.
        yield parts, listing
        waiting += [((*parts, name), (*above, real)) for name in reversed(listing.folders)]


def list_folder(folder: Location, limits: Limits) -> Listing:
    """List one folder."""
    listing = Listing()
    try:
        for name, is_folder in sorted(_entries(folder, limits)):
            folded = name.casefold()
            suffix = folded[folded.rfind(".") :]
            if folded.startswith(".") or folded in _SYSTEM_NAMES:
                continue
            if is_folder:
                listing.folders.append(name)
            elif suffix in IMAGE_SUFFIXES:
                listing.images.append(name)
            elif suffix in ARRAY_SUFFIXES:
                listing.arrays.append(name)
            else:
                (listing.slides if suffix in SLIDE_SUFFIXES else listing.others).append(name)
    except OSError as error:
        raise InputError(f"{folder} cannot be listed: {error.strerror or error}.") from error
    return listing


def _entries(folder: Location, limits: Limits) -> Iterator[tuple[str, bool]]:
    limits.check_path(folder)
    if isinstance(folder, Url):
        yield from folder.entries()
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if limits.allows and entry.is_symlink() and not entry.name.startswith("."):
                limits.check_path(Path(entry.path))
            yield entry.name, entry.is_dir()
