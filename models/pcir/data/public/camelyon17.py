"""Camelyon17-WILDS (Koh et al. 2021; Bandi et al. 2018), as a folder or as Parquet shards."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from pcir.data.dataset import Dataset, Row
from pcir.data.files import image_in
from pcir.data.public.metadata import checked_copy, find_metadata, parse_records, table_with
from pcir.data.tables import Table
from pcir.errors import InputError

OFFICIAL_COUNTS = {"train": 302_436, "id_val": 33_560, "val": 34_904, "test": 85_054}

_PLACE = ("center", "patient", "node", "x_coord", "y_coord")
_CSV_COLUMNS = ("split", "tumor", *_PLACE)
_SHARD_COLUMNS = ("label", *_PLACE)
_SHARD_NAME = "*-of-*.parquet"
# Centres count from 0, as the files do. The WILDS paper counts its hospitals differently.
_SITES = {str(centre): f"centre-{centre}" for centre in range(5)}
_HELD_OUT = {"1": "val", "2": "test"}
_LABELS = {"0": False, "1": True}


def open_folder(path: Path) -> Dataset | None:
    """Open the official download, if `path` is its folder or its metadata.csv."""
    found = find_metadata(path, _CSV_COLUMNS)
    if found is None:
        return None
    table, root = found
    rows = partial(parse_records, table, _CSV_COLUMNS, partial(_row, root))
    return checked_copy(f"{path}: Camelyon17-WILDS", rows, OFFICIAL_COUNTS)


def open_shards(path: Path) -> Dataset | None:
    """Open the Hugging Face form, if `path` is its folder, its `data` folder, or one shard."""
    files = sorted([*path.glob(_SHARD_NAME), *path.glob(f"data/{_SHARD_NAME}")]) or [path]
    files = [file for file in files if file.suffix == ".parquet" and file.name[0] != "."]
    tables = {file: table_with(file, ("image", *_SHARD_COLUMNS)) for file in files}
    shards = {file: table for file, table in tables.items() if table}
    if not shards:
        return None
    rows = partial(_shard_rows, shards)
    return checked_copy(f"{path}: Camelyon17-WILDS in Parquet", rows, OFFICIAL_COUNTS)


def _shard_rows(shards: dict[Path, Table]) -> Iterator[Row]:
    from pcir.data.tables import parquet

    for file, table in shards.items():
        # Only its name tells a shard's split. "validation" holds both id_val and val.
        split = {"train": "0", "validation": "1", "test": "1"}.get(file.stem.partition("-")[0])
        if split is None:
            raise InputError(
                f"{file}: the name does not say which split this is. "
                'Keep the shards\' own names, which begin "train-", "validation-" or "test-".'
            )
        rows = parse_records(table, _SHARD_COLUMNS, partial(_shard_row, file.parent, split))
        for row, image in zip(rows, parquet.images(file), strict=False):
            yield replace(row, image=image)


def _shard_row(root: Path, split: str, tumor: str, code: str, patient: str, *place: str) -> Row:
    # Here `center` is a class code that differs by split. Each centre gave 20 patients, in order.
    return _row(root, split, tumor, str(int(patient) // 20), patient, *place)


def _row(
    root: Path, split: str, tumor: str, centre: str, patient: str, node: str, x: str, y: str
) -> Row:
    patient = f"{int(patient):03d}"  # A copy that went through pandas has lost the zeros.
    slide = f"patient_{patient}_node_{int(node)}"
    path = f"patches/{slide}/patch_{slide}_x_{int(x)}_y_{int(y)}.png"
    # The file marks rows of the held-out centres 0 and 1 too. WILDS overrides that on loading.
    split = _HELD_OUT.get(centre) or {"0": "train", "1": "id_val"}[split]
    return Row(path, image_in(root, path), _SITES[centre], _LABELS[tumor], slide, patient, split)
