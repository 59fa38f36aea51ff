"""The one dispatcher: from whatever a caller gives as DATA or as images, to rows."""

import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from itertools import repeat
from pathlib import Path
from typing import Any

from pcir.data.conventions import UNDECLARED, Declared, parse_name, site_name
from pcir.data.dataset import Dataset, Row
from pcir.data.files import ARRAY_SUFFIXES, DEFAULT_LIMITS, Limits, reading
from pcir.data.labels import Labels
from pcir.data.manifest import MANIFEST
from pcir.data.scale import row_maker
from pcir.data.sources.folders import open_files
from pcir.data.sources.public import open_published
from pcir.data.sources.table import open_patch_table
from pcir.data.tables import DataFrame
from pcir.data.urls import locate
from pcir.errors import InputError
from pcir.imaging.decode import IMAGE_SUFFIXES, SLIDE_SUFFIXES, ImageSource

Data = str | os.PathLike[str] | DataFrame
Images = Iterable[ImageSource] | DataFrame
OneOrEach = str | Iterable[str | None] | None


def open_data(
    data: Data,
    declared: Declared = UNDECLARED,
    *,
    labels: bool = True,
    sites: Collection[str] = (),
    limits: Limits = DEFAULT_LIMITS,
) -> Dataset:
    """Open a manifest, a data frame, a folder, an image, an array file or a published data set.

    Everything but the images is checked here. A row whose image is missing is still a row.
    `labels=False` leaves labels unread, so that none is refused. A folder that is named as one of
    `sites`, which are a bundle's, is that site.
    """
    reader = Labels(declared.normal) if labels else None
    if isinstance(data, DataFrame) and declared.layout is None:
        return open_patch_table(data, declared, reader, limits)
    if not (isinstance(data, str | os.PathLike) and os.fspath(data)):
        raise InputError("DATA must be a path or a URL, or else a DataFrame with no layout.")
    path = locate(data if isinstance(data, str) else Path(data))
    limits.check_path(path)
    with reading(path):
        if not (path.is_dir() or path.is_file()):  # DATA is read twice, which a pipe cannot be.
            raise InputError(f"{path} does not exist, or is a pipe. Give a file or a folder.")
        if declared.layout is not None:
            if not path.is_dir():
                raise InputError(f"--layout describes a folder, and {path} is a file.")
            return open_files(path, declared.layout, reader, sites, limits)
        # A published set's files name further files, which its reader does not check.
        is_free = limits.allows is None and not declared.columns
        if is_free and isinstance(path, Path) and (published := open_published(path, reader)):
            return published
        if path.is_dir() and limits.has_file(path / MANIFEST):
            path /= MANIFEST
        suffix = path.suffix.casefold()
        if path.is_file() and suffix not in {*SLIDE_SUFFIXES, *ARRAY_SUFFIXES, *IMAGE_SUFFIXES}:
            return open_patch_table(path, declared, reader, limits)
        if declared.columns:
            raise InputError(f"--columns describes a table, and {path} is none. Leave it out.")
        if path.is_dir() or suffix in ARRAY_SUFFIXES:
            return open_files(path, None, reader, sites, limits)
    if suffix in SLIDE_SUFFIXES:
        raise InputError(f"{path} is a whole slide. Use `pcir slide`, or `pcir tile` first.")
    if reader:
        reader.check_found((), path)
    image = str(path.absolute()) if isinstance(path, Path) else path
    row = row_maker(limits)(str(path), image, {})
    return Dataset(f"{path}: a single image", lambda: iter([row]), root=Path.cwd())


def rows_of(images: Images, site: OneOrEach = None, slide: OneOrEach = None) -> Iterator[Row]:
    """Turn what `Scorer.score` takes into rows, named by their file or else by their index."""
    # One image would otherwise be scored row by row, or channel by channel.
    shape, make = tuple(getattr(images, "shape", ())), row_maker()
    is_one = len(shape) == 2 or (len(shape) == 3 and (shape[2] <= 4 or shape[0] in (3, 4)))
    if isinstance(images, DataFrame):
        is_empty = not any(len(images[heading]) for heading in images.columns)
        rows: Iterable[Row] = [] if is_empty else open_data(images, labels=False)
    elif is_one or isinstance(images, str | bytes) or not isinstance(images, Iterable):
        raise InputError("score() takes a sequence of images. For one, use score([image]).")
    else:
        rows = (
            make(Path(image).name, os.fspath(image), {})
            if isinstance(image, str | os.PathLike)
            else Row(str(index), image)
            for index, image in enumerate(images)
        )
    return _with_names(_with_names(rows, "site", site), "slide", slide)


def _with_names(rows: Iterable[Row], role: str, given: Any) -> Iterator[Row]:
    """Give each row its own site or slide, or the one that is given for all."""
    names: Iterable[Any] = repeat(None if given is None else str(given))
    if isinstance(given, Iterable) and not isinstance(given, str | bytes):
        values = given.tolist() if hasattr(given, "tolist") else given  # A tensor holds tensors.
        rows, names = list(rows), [parse_name(str(value), role) for value in values]
        if len(names) != len(rows):
            raise InputError(f"{role} has {len(names):,} values for {len(rows):,} images.")
    spelling: Any = site_name if role == "site" else str
    pairs = zip(rows, names, strict=False)
    return (row if name is None else replace(row, **{role: spelling(name)}) for row, name in pairs)
