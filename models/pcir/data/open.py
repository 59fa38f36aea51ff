"""Tell what kind of DATA a path is."""

import os
from pathlib import Path

from pcir.data.dataset import Dataset, Row
from pcir.data.folders import open_folder
from pcir.data.manifest import open_manifest
from pcir.data.public import camelyon17, patch_camelyon, waterbirds
from pcir.data.urls import Location, locate
from pcir.errors import InputError
from pcir.imaging.decode import IMAGE_SUFFIXES

# Each gives None for a path that is not its data set.
_PUBLISHED = (
    camelyon17.open_folder,
    camelyon17.open_shards,
    patch_camelyon.open_files,
    waterbirds.open_folder,
)
MANIFEST = "manifest.csv"  # At the top of a folder, it speaks for the folder.
_SLIDE_SUFFIXES = frozenset({".svs", ".ndpi", ".mrxs", ".scn", ".vms", ".vmu", ".bif", ".svslide"})


def open_data(data: str | os.PathLike[str], *, layout: str | None = None) -> Dataset:
    """Open a manifest, a folder, a single image or a known data set.

    Everything but the images is checked here. A row whose image is missing is still a row.

    Args:
        data: Its path, or as text an fsspec URL. A known data set must be local.
        layout: What each level of a folder means, such as "site/slide/label".

    Raises:
        InputError: With the file, the line, the value and the cure.
    """
    if not os.fspath(data):
        raise InputError("DATA is empty. Give a manifest, a folder or an image.")
    path = locate(data if isinstance(data, str) else Path(data))
    try:
        return _open(path, layout)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}.") from error


def _open(path: Location, layout: str | None) -> Dataset:
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a manifest, a folder or an image.")
    if layout is not None:
        if not path.is_dir():
            raise InputError(f"--layout describes a folder, and {path} is a file. Leave it out.")
        return open_folder(path, layout)
    for open_published in _PUBLISHED:
        if isinstance(path, Path) and (dataset := open_published(path)):
            return dataset
    if path.is_dir():
        manifest = path / MANIFEST
        return open_manifest(manifest) if manifest.is_file() else open_folder(path, None)
    if not path.is_file():
        raise InputError(
            f"{path} is a pipe or a device, and DATA is read twice. Save it to a file."
        )
    if path.suffix.casefold() in _SLIDE_SUFFIXES:
        raise InputError(f"{path} is a whole slide. Use `pcir slide`, or `pcir tile` first.")
    if path.suffix.casefold() in IMAGE_SUFFIXES:
        row = Row(str(path), str(path.absolute()) if isinstance(path, Path) else path)
        return Dataset(f"{path}: a single image", lambda: iter([row]))
    return open_manifest(path)
