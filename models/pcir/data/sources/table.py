"""A manifest of patches, as a file or a data frame."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from itertools import chain, islice, product
from pathlib import Path

from pcir.data.conventions import NO_LABELS, Declared, heading_key, is_missing, quoted
from pcir.data.dataset import Dataset, Row, describe_skipped
from pcir.data.files import ARRAY_SUFFIXES, Limits, image_in, read_json
from pcir.data.labels import Labels
from pcir.data.manifest import Manifest
from pcir.data.scale import row_maker
from pcir.data.sources.arrays import ArrayFile
from pcir.data.tables import DataFrame
from pcir.data.urls import Location, locate
from pcir.errors import InputError
from pcir.imaging.decode import IMAGE_SUFFIXES, ImageSource

PROVENANCE = ".provenance.json"  # After the name of a table that `pcir score` wrote.

_IN_ARRAY_FILE = re.compile(rf"(?i)(.+(?:{'|'.join(map(re.escape, ARRAY_SUFFIXES))}))(?:#(.*))?")
_IMAGE_ENDINGS = tuple(IMAGE_SUFFIXES)


def open_patch_table(
    source: Location | DataFrame, declared: Declared, labels: Labels | None, limits: Limits
) -> Dataset:
    """Open a manifest and check every row, so that no run stops for a mistake near the end."""
    manifest = Manifest(source, declared, labels, limits)
    header, notes, held = manifest.header, [], []
    if isinstance(source, DataFrame):  # Its column of paths may hold the images themselves.
        held = list(source[list(source.columns)[manifest.columns["path"]]])
    elif {"pvalue", "isanomaly", "status"} <= set(map(heading_key, header)):
        manifest.folder = _scored_folder(source, manifest, limits)
        notes.append(f"its patches are in {manifest.folder}")
    rows = partial(_rows, manifest, held, limits)
    if not (count := sum(1 for _ in rows())):
        raise InputError(f"{manifest.name} has a header and no rows. Add a row for each patch.")
    if labels:
        labels.check_found(manifest.classes, manifest.name)
    used = ", ".join(
        role + f' (from "{header[at]}")' * (heading_key(header[at]) != heading_key(role))
        for role, at in manifest.columns.items()
    )
    unused = [one for at, one in enumerate(header) if one and at not in manifest.columns.values()]
    title = f"{manifest.name}: a manifest of {count:,} row{'s' * (count != 1)} with {used}"
    skipped = dict(Counter(manifest.skipped.values()))
    notes += [f"not used: {quoted(unused)}" * bool(unused), *describe_skipped(skipped)]
    files = () if isinstance(source, DataFrame) else (source,)
    description = "; ".join(filter(None, [title, *notes]))
    doubt = _doubt(manifest, unused, declared)
    return Dataset(description, rows, skipped, manifest.folder, files, count, doubt)


def _rows(manifest: Manifest, held: list[ImageSource], limits: Limits) -> Iterator[Row]:
    make, arrays = row_maker(limits), lru_cache(256)(partial(ArrayFile, limits=limits))
    diagnoses: dict[object, bool] = {}
    for number, path, facts in manifest:
        match = not path.endswith(_IMAGE_ENDINGS) and _IN_ARRAY_FILE.fullmatch(path)
        try:
            if held and not isinstance(held[number], str | os.PathLike):
                row = make(str(number), held[number], facts)
            elif match and limits.has_file(name := image_in(manifest.folder, match[1])):
                file = arrays(locate(name))
                row = make(path, file.image(match[2] or ""), facts | {"is_tile": file.is_slide})
            else:
                row = make(path, image_in(manifest.folder, path), facts)
            if (diagnosis := row.slide_label) is not None:
                if not (slide := row.slide):
                    raise InputError("there is a slide_label, but no slide. Say which it is of.")
                if diagnoses.setdefault((row.site, row.patient, slide), diagnosis) != diagnosis:
                    raise InputError(f'slide "{slide}" has another slide_label above. Give it one.')
        except InputError as error:
            raise InputError(f"{manifest.place(number)}: {error}") from None
        yield row


def _doubt(manifest: Manifest, unused: list[str], declared: Declared) -> str | None:
    if words := sorted(word for word in manifest.classes if not is_missing(word)):
        return f"{manifest.name} gives its rows only {quoted(words)}. Give the known ones a label."
    unread = [heading for heading in unused if heading_key(heading) not in NO_LABELS]
    unread += [f"column {at + 1}" for at in sorted(manifest.unnamed)]
    # A "case" is usually a patient, but it may be the opposite of a control.
    if "patient" not in declared.headings():
        unread += [heading for heading in manifest.header if heading_key(heading) == "case"]
    if not unread or "label" in declared.headings():
        return None
    return (
        f"The meaning of {quoted(dict.fromkeys(unread))} in {manifest.name} is not known. Name the "
        "label with --columns label=HEADING, or say that there is none with --columns label=."
    )


def _scored_folder(table: Location, manifest: Manifest, limits: Limits) -> Location:
    """Return the folder from which the paths in a table of results start.

    The run's provenance record names it. Labelling a table often renames or moves it, so next come
    the records beside it, its own folder, the current one, and the records near those.
    """
    here, paths = manifest.folder, [path.partition("#")[0] for _, path, _ in islice(manifest, 20)]
    own, groups = here / f"{table.name}{PROVENANCE}", list[Iterable[Location]]()
    if limits.has_file(own):
        groups.append([own])
    elif isinstance(here, Path):
        near = filter(limits.is_allowed, (here, here.parent, Path.cwd()))
        groups += [one.glob(f"{n}{PROVENANCE}") for n, one in product(("*", "*/*"), near)]
    recorded = ({str(read_json(r, limits).get("root") or r.parent) for r in one} for one in groups)
    for roots in chain(islice(recorded, 1), [{str(here)}, {str(Path.cwd())}], recorded):
        files = {image_in(root, p): root for root in map(locate, sorted(roots)) for p in paths}
        found = [root for file, root in files.items() if limits.has_file(file)]
        if len(choices := list(dict.fromkeys(found))) == 1:
            return choices[0]
        if choices:
            raise InputError(
                f"{table} is a table of results whose patches could be in {choices[0]} or "
                f"{choices[1]}. Copy the record of the run that wrote it to {table}{PROVENANCE}."
            )
    if limits.allows or not paths:
        return here
    raise InputError(
        f'{table} is a table of results, and its patches, such as "{paths[0]}", are not beside it. '
        f"Keep it beside its {PROVENANCE} file, or run this command in the folder that was scored."
    )
