"""Waterbirds (Sagawa et al. 2020): the background is the site, and a waterbird is anomalous."""

from functools import partial
from pathlib import Path

from pcir.data.dataset import Dataset, Row
from pcir.data.files import image_in
from pcir.data.public.metadata import checked_copy, find_metadata, parse_records

OFFICIAL_COUNTS = {"train": 4_795, "val": 1_199, "test": 5_794}

_COLUMNS = ("img_filename", "y", "place", "split")
_SITES = {"0": "land", "1": "water"}
_LABELS = {"0": False, "1": True}
_SPLITS = {"0": "train", "1": "val", "2": "test"}


def open_folder(path: Path) -> Dataset | None:
    """Open the data set, if `path` is its folder or its metadata.csv."""
    found = find_metadata(path, _COLUMNS)
    if found is None:
        return None
    table, root = found
    rows = partial(parse_records, table, _COLUMNS, partial(_row, root))
    return checked_copy(f"{path}: Waterbirds", rows, OFFICIAL_COUNTS)


def _row(root: Path, path: str, bird: str, place: str, split: str) -> Row:
    image = image_in(root, path)
    return Row(path, image, _SITES[place], _LABELS[bird], split=_SPLITS[split], any_shape=True)
