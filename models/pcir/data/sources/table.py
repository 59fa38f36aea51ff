"""A manifest of patches, as a file or a data frame."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path

from pcir.data.conventions import heading_key
from pcir.data.dataset import Dataset, Row, describe_skipped
from pcir.data.declared import Declared
from pcir.data.files import Limits, image_in, is_file, read_json
from pcir.data.labels import Labels
from pcir.data.listing import ARRAY_SUFFIXES
from pcir.data.manifest import Entry, Manifest
from pcir.data.scale import TileRecords
from pcir.data.sources.arrays import ArrayFile
from pcir.data.tables import DataFrame
from pcir.data.urls import Location, locate
from pcir.errors import InputError
from pcir.imaging.decode import IMAGE_SUFFIXES, ImageSource

PROVENANCE = ".provenance.json"  # After the name of a table that `pcir score` wrote.

_IN_ARRAY_FILE = re.compile(rf"(?i)(.+(?:{'|'.join(map(re.escape, ARRAY_SUFFIXES))}))(?:#(.*))?")
_IMAGE_ENDINGS = tuple(sorted(IMAGE_SUFFIXES))


def open_patch_table(
    source: Location | DataFrame, declared: Declared, labels: Labels | None, limits: Limits
) -> Dataset:
    """Open a manifest and check every row, so that no run stops for a mistake near the end."""
    manifest = Manifest(source, declared, labels, limits)
    patches = _Patches(manifest, limits)
    notes = []
    if isinstance(source, DataFrame):
        patches.held = list(source[list(source.columns)[manifest.columns["path"]]])
    elif {"pvalue", "isanomaly", "status"} <= set(map(heading_key, manifest.header)):
        manifest.folder = _scored_folder(source, manifest, limits)
        notes.append(f"its patches are in {manifest.folder}")
    if not (count := sum(1 for _ in patches)):
        raise InputError(f"{manifest.name} has a header and no rows. Add a row for each patch.")
    if labels:
        labels.check_found(manifest.classes, manifest.name)
    columns, *rest = manifest.describe()
    title = f"{manifest.name}: a manifest of {count:,} {'row' if count == 1 else 'rows'} {columns}"
    return Dataset(
        "; ".join([title, *notes, *rest, *describe_skipped(manifest.skipped())]),
        patches.__iter__,
        dict(manifest.skipped()),
        manifest.folder,
        files=() if isinstance(source, DataFrame) else (source,),
        size=count,
        doubt=manifest.doubt(),
    )


class _Patches:
    """Turns a manifest's entries into rows.

    Attributes:
        held: A data frame's column of paths, which may hold the images themselves.
    """

    def __init__(self, manifest: Manifest, limits: Limits) -> None:
        self.held: list[ImageSource] | None = None
        self._manifest, self._limits = manifest, limits
        self._tiles = TileRecords(limits)
        self._arrays = lru_cache(maxsize=256)(partial(ArrayFile, limits=limits))
        self._diagnoses: dict[tuple[str, str | None, str | None], bool | None] = {}

    def __iter__(self) -> Iterator[Row]:
        for entry in self._manifest:
            try:
                path, image = self._image(entry)
                if entry.slide_label is not None:
                    self._check_diagnosis(entry)
            except InputError as error:
                raise InputError(f"{self._manifest.place(entry.number)}: {error}") from None
            cut_at = self._tiles.mpp_of(image)
            yield Row(
                path,
                image,
                entry.site,
                # Every patch of a normal slide is normal.
                False if entry.label is None and entry.slide_label is False else entry.label,
                entry.slide or entry.patient,
                entry.patient,
                entry.split,
                entry.mpp or cut_at,
                slide_label=entry.slide_label,
                is_tile=cut_at is not None,
                is_selected=entry.is_selected,
            )

    def _image(self, entry: Entry) -> tuple[str, ImageSource]:
        path, folder = entry.path, self._manifest.folder
        if self.held is not None and not isinstance(self.held[entry.number], str | os.PathLike):
            return str(entry.number), self.held[entry.number]
        if not path.endswith(_IMAGE_ENDINGS) and (match := _IN_ARRAY_FILE.fullmatch(path)):
            file = locate(image_in(folder, match[1]))
            if self._limits.is_allowed(file) and is_file(file):
                return path, self._arrays(file).image(match[2] or "")
        return path, image_in(folder, path)

    def _check_diagnosis(self, entry: Entry) -> None:
        if not (slide := entry.slide or entry.patient):
            raise InputError("there is a slide_label, but no slide. Say which slide it is of.")
        key = entry.site, entry.patient, entry.slide
        if self._diagnoses.setdefault(key, entry.slide_label) != entry.slide_label:
            raise InputError(
                f'slide "{slide}" has another slide_label above. Give each slide one diagnosis.'
            )


def _scored_folder(table: Location, manifest: Manifest, limits: Limits) -> Location:
    """Return the folder from which the paths in a table of results start.

    The run's provenance record names it. Labelling a table often renames it, so the other records
    beside it count too. With no record, the paths start from the table's folder or the current one.
    """
    here = manifest.folder
    paths = [entry.path.partition("#")[0] for entry in islice(manifest, 20)]

    def has_patches(folder: Location) -> bool:
        return limits.is_allowed(folder) and any(is_file(image_in(folder, p)) for p in paths)

    records: Sequence[Location] = [here / f"{table.name}{PROVENANCE}"]
    if not is_file(records[0]) and isinstance(here, Path):
        records = sorted(here.glob(f"*{PROVENANCE}"))
    roots = dict.fromkeys(str(read_json(record, limits).get("root") or here) for record in records)
    found = list(filter(has_patches, map(locate, roots)))
    if any(image_in(found[0], path) != image_in(other, path) for other in found for path in paths):
        raise InputError(
            f"{table} is a table of results whose patches could be in {found[0]} or {found[1]}. "
            f"Copy the provenance record of the run that wrote it to {table}{PROVENANCE}."
        )
    if folder := next(filter(has_patches, [*found, here, Path.cwd()]), None):
        return folder
    if limits.allows or not paths:
        return here
    raise InputError(
        f'{table} is a table of results, and its patches, such as "{paths[0]}", are not beside it. '
        f"Keep it beside the {PROVENANCE} file that `pcir score` wrote with it, or run this "
        "command in the folder that was scored."
    )
