"""PatchCamelyon (Veeling et al. 2018): HDF5 files of patches and labels, and a CSV of slides."""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from pcir.data.conventions import DEFAULT_SITE
from pcir.data.dataset import Dataset, Row
from pcir.data.public.metadata import checked_copy, table_with
from pcir.data.sources.arrays import ArrayImage, read_array
from pcir.errors import InputError

OFFICIAL_COUNTS = {"train": 262_144, "valid": 32_768, "test": 32_768}

_PREFIX = "camelyonpatch_level_2_split_"
# Camelyon16 numbers each kind of training slide from Radboud first, then from Utrecht.
_LAST_FROM_RADBOUD = {"normal": 100, "tumor": 70}


@dataclass(frozen=True)
class _Split:
    name: str
    path: Path
    labels: list[bool | None]
    slides: list[str | None]

    def rows(self) -> Iterator[Row]:
        modified_ns = self.path.stat().st_mtime_ns
        for index, (label, slide) in enumerate(zip(self.labels, self.slides, strict=True)):
            image = ArrayImage(self.path, modified_ns, "x", index)
            yield Row(
                f"{self.path.name}#{index}", image, _site(slide), label, slide, None, self.name
            )


def open_files(path: Path) -> Dataset | None:
    """Open every split in the folder `path`, or the one split that the file `path` belongs to."""
    if path.is_dir():
        folder, names = path, [file.name for file in path.glob(f"{_PREFIX}*.h5*")]
    else:
        folder, names = path.parent, [path.name]
    wanted = [s for s in OFFICIAL_COUNTS if any(n.startswith(f"{_PREFIX}{s}_") for n in names)]
    if not wanted:
        return None
    splits = [_open_split(folder, name) for name in wanted]
    dataset = checked_copy(
        f"{path}: PatchCamelyon",
        lambda: (row for split in splits for row in split.rows()),
        OFFICIAL_COUNTS if path.is_dir() else {name: OFFICIAL_COUNTS[name] for name in wanted},
    )
    gaps = [f"{s.name} has no _y.h5, so no labels" for s in splits if None in s.labels]
    gaps += [
        f"{s.name} has no _meta.csv, so no slides or sites" for s in splits if None in s.slides
    ]
    doubt = "Half of PatchCamelyon is tumour. Put each split's _y.h5 beside its _x.h5."
    return replace(dataset, description="; ".join([dataset.description, *gaps]), doubt=doubt)


def _open_split(folder: Path, name: str) -> _Split:
    x, y, meta = (folder / f"{_PREFIX}{name}_{part}" for part in ("x.h5", "y.h5", "meta.csv"))
    for file in (x, y):
        if not file.exists() and Path(f"{file}.gz").exists():
            raise InputError(f"{file}.gz is still compressed. Run: gunzip {file}.gz")
    if not x.exists():
        raise InputError(f"{x} is missing. Put the split's patches beside its other files.")
    count = len(read_array(x, "x"))
    labels: list[bool | None] = [None] * count
    slides: list[str | None] = [None] * count
    if y.exists():
        labels = np.ravel(read_array(y, "y")).astype(bool).tolist()
    if meta.exists():
        slides = list(_slides(meta))
    for file, found in ((y, len(labels)), (meta, len(slides))):
        if found != count:
            raise InputError(f"{file} has {found:,} rows for {count:,} patches. Copy it again.")
    return _Split(name, x.absolute(), labels, slides)


def _slides(meta: Path) -> Iterator[str]:
    table = table_with(meta, ["wsi"])
    if table is None:
        raise InputError(f'{meta} has no column "wsi". Copy it again.')
    column = table.header.index("wsi")
    return (sys.intern(cells[column]) for _, cells in table.records([column]) if cells[column:])


@lru_cache(maxsize=1024)
def _site(slide: str | None) -> str:
    """Infer the hospital, which a training slide's number gives and a test slide's does not."""
    match = re.fullmatch(r"camelyon16_train_(normal|tumor)_(\d+)", slide or "")
    if match is None:
        return DEFAULT_SITE
    return "radboud" if int(match[2]) <= _LAST_FROM_RADBOUD[match[1]] else "utrecht"
