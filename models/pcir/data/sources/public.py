"""Public data sets in their published layouts. Each reader gives None for any other path.

- Camelyon17-WILDS (Koh et al. 2021; Bandi et al. 2018), as a folder or as Parquet shards.
- PatchCamelyon (Veeling et al. 2018): HDF5 files of patches and labels, and a CSV of slides.
- Waterbirds (Sagawa et al. 2020): the background is the site, and a waterbird is anomalous.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pcir.data.conventions import DEFAULT_SITE
from pcir.data.dataset import Dataset, Row
from pcir.data.files import image_in
from pcir.data.labels import Labels
from pcir.data.sources.arrays import ArrayImage, read_array
from pcir.data.tables import open_table
from pcir.errors import InputError

# The official number of patches in each split.
CAMELYON17 = {"train": 302_436, "id_val": 33_560, "val": 34_904, "test": 85_054}
PATCH_CAMELYON = {"train": 262_144, "valid": 32_768, "test": 32_768}
WATERBIRDS = {"train": 4_795, "val": 1_199, "test": 5_794}

_PLACE = ("center", "patient", "node", "x_coord", "y_coord")
# Centres count from 0, as the files do. The WILDS paper counts its hospitals differently.
_CENTRES = {str(centre): f"centre-{centre}" for centre in range(5)}
_LABELS = {"0": False, "1": True}
_PCAM = "camelyonpatch_level_2_split_"
# Camelyon16 numbers each kind of training slide from Radboud first, then from Utrecht.
_LAST_FROM_RADBOUD = {"normal": 100, "tumor": 70}


def open_published(path: Path, labels: Labels | None) -> Dataset | None:
    """Open the data set whose folder `path` is, or of which it is a file."""
    dataset = _with_metadata(path) or _camelyon17_shards(path) or _patch_camelyon(path)
    if dataset is None or not (labels and labels.normal):
        return dataset
    labels.check_found(_LABELS, path)
    new = {None: None, False: labels.parse("0"), True: labels.parse("1")}
    return replace(dataset, rows=lambda: (replace(row, label=new[row.label]) for row in dataset))


def _with_metadata(path: Path) -> Dataset | None:
    file, header = (path / "metadata.csv" if path.is_dir() else path).absolute(), set[str]()
    if file.suffix == ".csv" and file.is_file():
        with suppress(InputError):  # Anyone's folder of images may hold a file of that name.
            header = set(open_table(file, {"split"}.issubset).header)
    for name, columns, parse, official in (
        ("Camelyon17-WILDS", ["split", "tumor", *_PLACE], _camelyon17_row, CAMELYON17),
        ("Waterbirds", ["img_filename", "y", "place", "split"], _bird_row, WATERBIRDS),
    ):
        if header.issuperset(columns) and "path" not in header:
            rows = partial(_parsed, file, columns, partial(parse, file.parent))
            return _counted(f"{path}: {name}", rows, official, [file])
    return None


def _camelyon17_row(
    root: Path, split: str, tumor: str, centre: str, patient: str, node: str, x: str, y: str
) -> Row:
    patient = f"{int(patient):03d}"  # A copy that went through pandas has lost the zeros.
    slide = f"patient_{patient}_node_{int(node)}"
    path = f"patches/{slide}/patch_{slide}_x_{int(x)}_y_{int(y)}.png"
    # The file marks rows of the held-out centres 0 and 1 too. WILDS overrides that on loading.
    split = {"1": "val", "2": "test"}.get(centre) or {"0": "train", "1": "id_val"}[split]
    return Row(path, image_in(root, path), _CENTRES[centre], _LABELS[tumor], slide, patient, split)


def _bird_row(root: Path, path: str, bird: str, place: str, split: str) -> Row:
    site, name = {"0": "land", "1": "water"}[place], {"0": "train", "1": "val", "2": "test"}[split]
    return Row(path, image_in(root, path), site, _LABELS[bird], split=name, any_shape=True)


def _camelyon17_shards(path: Path) -> Dataset | None:
    found = sorted([*path.glob("[!.]*-of-*.parquet"), *path.glob("data/[!.]*-of-*.parquet")])
    files = [file.absolute() for file in found or [path] if file.match("*.parquet")]
    wanted = {"image", "label", *_PLACE}
    shards = [f for f in files if f.is_file() and wanted <= set(open_table(f, len).header)]

    def parse(split: str, tumor: str, patient: str, *place: str) -> Row:
        # Here `center` is a class code that differs by split. Each centre gave 20 patients in turn.
        return _camelyon17_row(path, split, tumor, str(int(patient) // 20), patient, *place)

    def rows() -> Iterator[Row]:
        from pcir.data.tables import parquet

        for file in shards:
            # Only its name tells a shard's split. "validation" holds both id_val and val.
            split = {"train": "0", "validation": "1", "test": "1"}.get(file.stem.partition("-")[0])
            if split is None:
                raise InputError(f"{file}: the name does not say which split it is. Keep its own.")
            image = partial(ArrayImage, file, file.stat().st_mtime_ns)
            parsed = _parsed(file, ["label", *_PLACE[1:]], partial(parse, split))
            for group, size in enumerate(parquet.group_sizes(file)):
                for index, row in zip(range(size), parsed, strict=False):
                    yield replace(row, image=image(str(group), index))

    title = f"{path}: Camelyon17-WILDS in Parquet"
    return _counted(title, rows, CAMELYON17, shards) if shards else None


def _patch_camelyon(path: Path) -> Dataset | None:
    found = list(path.glob(f"{_PCAM}*.h5*")) if path.is_dir() else [path]
    splits = [s for s in PATCH_CAMELYON if any(f.name.startswith(f"{_PCAM}{s}_") for f in found)]
    if not splits:
        return None
    folder = found[0].absolute().parent

    def rows() -> Iterator[Row]:
        return (row for split in splits for row in _patch_camelyon_rows(folder, split))

    official = {split: n for split, n in PATCH_CAMELYON.items() if split in splits or path.is_dir()}
    dataset = _counted(f"{path}: PatchCamelyon", rows, official, list(folder.glob(f"{_PCAM}*")))
    return replace(dataset, doubt="Half of PatchCamelyon is tumour. Add each split's _y.h5.")


def _patch_camelyon_rows(folder: Path, split: str) -> Iterator[Row]:
    x, y, meta = (folder / f"{_PCAM}{split}_{part}" for part in ("x.h5", "y.h5", "meta.csv"))
    for file in (x, y):
        if not file.exists() and (file is x or Path(f"{file}.gz").exists()):
            raise InputError(f"{file} is missing, or is still compressed. Run: gunzip {file}.gz")
    count, image = len(read_array(x, "x")), partial(ArrayImage, x, x.stat().st_mtime_ns, "x")
    labels = np.ravel(read_array(y, "y")).astype(bool).tolist() if y.exists() else [None] * count
    slides = list(_parsed(meta, ["wsi"], str)) if meta.exists() else [None] * count
    for file, found in ((y, len(labels)), (meta, len(slides))):
        if found != count:
            raise InputError(f"{file} has {found:,} rows for {count:,} patches. Copy it again.")
    for index, (label, slide) in enumerate(zip(labels, slides, strict=True)):
        site = DEFAULT_SITE  # A training slide's number gives its hospital, and a test slide's not.
        if match := re.fullmatch(r"camelyon16_train_(normal|tumor)_(\d+)", slide or ""):
            site = "radboud" if int(match[2]) <= _LAST_FROM_RADBOUD[match[1]] else "utrecht"
        yield Row(f"{x.name}#{index}", image(index), site, label, slide, None, split)


def _parsed(file: Path, columns: Sequence[str], parse: Callable[..., Any]) -> Iterator[Any]:
    """Call `parse` with each record's cells in the given columns."""
    table = open_table(file, set(columns).issubset)
    if not set(columns) <= set(table.header):
        raise InputError(f"{file} lacks some of the columns {', '.join(columns)}. Copy it again.")
    positions = [table.header.index(column) for column in columns]
    for number, cells in table.records(positions):
        try:
            if any(cells):
                yield parse(*[cells[position] for position in positions])
        except (ValueError, LookupError):
            raise InputError(
                f'{table.place} {number}: "{",".join(cells)[:200]}" is not a row of this data set, '
                f"whose columns are {','.join(table.header)}. Copy the file again."
            ) from None


def _counted(
    title: str, rows: Callable[[], Iterator[Row]], official: Mapping[str, int], files: list[Path]
) -> Dataset:
    """Check every row, and describe each split by its sites and beside its official count."""
    counts = Counter((row.split, row.site) for row in rows())
    if not counts:
        raise InputError(f"{title} has no rows. Copy it again.")
    parts = [f"{title}, {counts.total():,} rows"]
    for split, expected in official.items():
        sites = {site: count for (name, site), count in counts.items() if name == split}
        listed = ", ".join(f"{site} {sites[site]:,}" for site in sorted(sites)) or "none"
        differs = f" (the official set has {expected:,})" * (sum(sites.values()) != expected)
        parts.append(f"{split}: {listed}{differs}")
    return Dataset("; ".join(parts), rows, {}, files[0].parent, tuple(files), counts.total())
