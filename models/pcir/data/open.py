"""The one dispatcher: from whatever a caller gives as DATA or as images, to rows."""

import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from itertools import repeat
from pathlib import Path
from typing import Any

from PIL.Image import Image

from pcir.data.conventions import parse_name, site_name
from pcir.data.dataset import Dataset, Row
from pcir.data.declared import UNDECLARED, Declared
from pcir.data.files import DEFAULT_LIMITS, Limits
from pcir.data.labels import Labels, Normal
from pcir.data.listing import ARRAY_SUFFIXES
from pcir.data.manifest import MANIFEST
from pcir.data.public import camelyon17, patch_camelyon, waterbirds
from pcir.data.scale import TileRecords
from pcir.data.sources.folders import open_array_file, open_folder
from pcir.data.sources.table import open_patch_table
from pcir.data.tables import DataFrame
from pcir.data.urls import Location, locate
from pcir.errors import InputError
from pcir.imaging.decode import IMAGE_SUFFIXES, SLIDE_SUFFIXES, ImageSource

Data = str | os.PathLike[str] | DataFrame
Images = Iterable[ImageSource] | DataFrame
OneOrEach = str | Iterable[str | None] | None

# Each gives None for a path that is not its data set.
_PUBLISHED = (
    camelyon17.open_folder,
    camelyon17.open_shards,
    patch_camelyon.open_files,
    waterbirds.open_folder,
)


def open_data(
    data: Data,
    declared: Declared = UNDECLARED,
    *,
    labels: bool = True,
    sites: Collection[str] = (),
    limits: Limits = DEFAULT_LIMITS,
    layout: str | None = None,
    normal: Normal = None,
) -> Dataset:
    """Open a manifest, a data frame, a folder, an image, an array file or a published data set.

    Everything but the images is checked here. A row whose image is missing is still a row.

    Args:
        data: A path, an fsspec URL as text, or a data frame with a manifest's columns.
        declared: How to read it. Its `split` and `all_normal` are left to those who select rows.
        labels: False leaves labels unread, so that none is refused.
        sites: A bundle's sites. A folder that bears one of these names is that site.
        limits: How much may be read, and where.

    Raises:
        InputError: With the file, the line, the value and what to do.
    """
    if layout is not None or normal is not None:
        declared = Declared(layout=layout, normal=normal)
    reader = Labels(declared.normal) if labels else None
    if not isinstance(data, str | os.PathLike):
        if not isinstance(data, DataFrame) or declared.layout is not None:
            raise InputError(
                f"DATA is a {type(data).__name__}. Give a path or a URL, or a DataFrame with a "
                'column "path" and no layout.'
            )
        return open_patch_table(data, declared, reader, limits)
    if not os.fspath(data):
        raise InputError("DATA is empty. Give a manifest, a folder or an image.")
    path = locate(data if isinstance(data, str) else Path(data))
    try:
        return _open(path, declared, reader, sites, limits)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}.") from error


def _open(
    path: Location,
    declared: Declared,
    labels: Labels | None,
    sites: Collection[str],
    limits: Limits,
) -> Dataset:
    limits.check_path(path)
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a manifest, a folder or an image.")
    if declared.layout is not None:
        if not path.is_dir():
            raise InputError(f"--layout describes a folder, and {path} is a file. Leave it out.")
        return open_folder(path, declared.layout, labels, sites, limits)
    # A published set's files name further files, which its reader does not check.
    if isinstance(path, Path) and limits.allows is None and not declared.columns:
        for open_published in _PUBLISHED:
            if dataset := open_published(path):
                return _published(dataset, labels, path)
    if path.is_dir() and limits.is_allowed(path / MANIFEST) and (path / MANIFEST).is_file():
        path /= MANIFEST
    suffix = path.suffix.casefold()
    if path.is_file() and suffix not in {*SLIDE_SUFFIXES, *ARRAY_SUFFIXES, *IMAGE_SUFFIXES}:
        return open_patch_table(path, declared, labels, limits)
    if declared.columns:
        raise InputError(f"--columns describes a table, and {path} is none. Leave it out.")
    if path.is_dir():
        return open_folder(path, None, labels, sites, limits)
    if not path.is_file():
        raise InputError(
            f"{path} is a pipe or a device, and DATA is read twice. Save it to a file."
        )
    if suffix in SLIDE_SUFFIXES:
        raise InputError(f"{path} is a whole slide. Use `pcir slide`, or `pcir tile` first.")
    if suffix in ARRAY_SUFFIXES:
        return open_array_file(path, labels, limits)
    if labels:
        labels.check_found((), path)
    image = str(path.absolute()) if isinstance(path, Path) else path
    mpp = TileRecords(limits).mpp_of(image)
    row = Row(str(path), image, mpp=mpp, is_tile=mpp is not None)
    return Dataset(f"{path}: a single image", lambda: iter([row]), root=Path.cwd())


def _published(dataset: Dataset, labels: Labels | None, path: Path) -> Dataset:
    """Say where a published data set is, and apply --normal to its classes, 0 and 1."""
    root = path.absolute() if path.is_dir() else path.absolute().parent
    patterns = ("metadata.csv", "camelyonpatch_*", "*-of-*.parquet", "data/*-of-*.parquet")
    files = [path] * path.is_file() + [file for name in patterns for file in root.glob(name)]
    dataset = replace(dataset, root=root, files=tuple(files))
    if not (labels and labels.normal):
        return dataset
    labels.check_found(("0", "1"), path)
    new = {None: None, False: labels.parse("0"), True: labels.parse("1")}
    return replace(dataset, rows=lambda: (replace(row, label=new[row.label]) for row in dataset))


def rows_of(images: Images, site: OneOrEach = None, slide: OneOrEach = None) -> Iterator[Row]:
    """Turn what `score` is given into rows, named by their file or else by their index.

    Args:
        images: Paths, encoded files, PIL images, uint8 arrays or tensors with channels first or
            last, a stack of those, or a data frame with a manifest's columns.
        site: One for all images, or one for each. It overrides a data frame's.
        slide: The same.
    """
    if isinstance(images, DataFrame):
        is_empty = not any(len(images[heading]) for heading in images.columns)
        rows: Iterable[Row] = [] if is_empty else open_data(images, labels=False)
    else:
        rows = _image_rows(images)
    if all(given is None or isinstance(given, str) for given in (site, slide)):
        count = None
    else:
        rows = list(rows)
        count = len(rows)
    if site is None and slide is None:
        return iter(rows)
    return (
        replace(
            row,
            site=row.site if one_site is None else site_name(one_site),
            slide=row.slide if one_slide is None else one_slide,
        )
        for row, one_site, one_slide in zip(
            rows, _each(site, count, "site"), _each(slide, count, "slide"), strict=False
        )
    )


def _image_rows(images: Iterable[ImageSource]) -> Iterator[Row]:
    # One image would otherwise be scored row by row, or channel by channel.
    shape = tuple(getattr(images, "shape", ()))
    is_one = len(shape) == 2 or (len(shape) == 3 and (shape[2] <= 4 or shape[0] in (3, 4)))
    if is_one or isinstance(images, str | bytes | os.PathLike | Image):
        raise InputError("score() takes a sequence of images. For one, use score([image]).")
    if not isinstance(images, Iterable):
        raise InputError(f"score() takes a sequence of images, not a {type(images).__name__}.")
    tiles = TileRecords()
    return (
        Row(Path(image).name, image, mpp=tiles.mpp_of(os.fspath(image)))
        if isinstance(image, str | os.PathLike)
        else Row(str(index), image)
        for index, image in enumerate(images)
    )


def _each(given: Any, count: int | None, what: str) -> Iterable[str | None]:
    if given is None or isinstance(given, str):
        return repeat(given)
    if not isinstance(given, Iterable) or isinstance(given, bytes):
        return repeat(str(given))
    values = given.tolist() if hasattr(given, "tolist") else given  # A tensor's items are tensors.
    names = [parse_name(str(value), what) for value in values]
    if len(names) != count:
        raise InputError(
            f"{what} has {len(names):,} values for {count:,} images. Give one for all the images, "
            "or one for each."
        )
    return names
