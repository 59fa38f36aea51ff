"""Finding the patches of a table that `pcir score` wrote, by the run's provenance record."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from math import isclose
from pathlib import Path

from pcir.data.columns import header_score, heading_key
from pcir.data.files import MIB, Limits, image_in, is_file, open_file
from pcir.data.labels import quoted
from pcir.data.tables import Table, open_table
from pcir.data.urls import Location, Url, locate
from pcir.errors import InputError

_RECORD = ".provenance.json"


def scored_folder(path: Location, table: Table, path_column: int, limits: Limits) -> Location:
    """Return the folder from which a results table's paths start.

    Labelling a table often gives it a new name or folder, so the record is sought beside it, and
    then nearby. Tiles' names repeat between data sets, so one nearby must be of the same run.
    With no record, the paths may start from the table's folder or the current one.
    """
    here = path.absolute().parent
    first = [cells for _, cells in islice(table.records([path_column]), 20) if cells[path_column:]]
    paths = [cells[path_column].removeprefix("'").partition("#")[0] for cells in first]

    def has_patches(folder: Location) -> bool:
        return limits.is_allowed(folder) and any(is_file(image_in(folder, p)) for p in paths)

    def root_among(records: Iterable[Location]) -> Location | None:
        found = list(filter(has_patches, dict.fromkeys(_roots(records, limits))))
        if found[1:] and any(image_in(found[0], p) != image_in(found[1], p) for p in paths):
            raise InputError(
                f"{path} is a table of results whose patches could be in {found[0]} or {found[1]}. "
                f"Copy the provenance record of the run that wrote it to {path}{_RECORD}."
            )
        return found[0] if found else None

    if is_file(own := here / f"{path.name}{_RECORD}"):
        beside: Iterable[Location] = [own]
    elif isinstance(here, Url):
        beside = [here / name for name, _ in here.entries() if name.endswith(_RECORD)]
    else:
        beside = sorted(here.glob(f"*{_RECORD}"))
    if root := root_among(beside):
        return root
    if limits.allows or has_patches(here):
        return here
    for folder in (here, here.parent, Path.cwd()) if isinstance(here, Path) else ():
        nearby = sorted([*folder.glob(f"*{_RECORD}"), *folder.glob(f"*/*{_RECORD}")])
        if root := root_among(record for record in nearby if _could_be_of(record, table)):
            return root
    if has_patches(Path.cwd()):
        return Path.cwd()
    raise InputError(
        f"{path} is a table of results, and its patches, such as {quoted(paths[:1])}, are not "
        f"beside it. Keep it beside the {_RECORD} file that `pcir score` wrote with it, "
        "or run this command in the folder that was scored."
    )


def _could_be_of(record: Path, table: Table) -> bool:
    """Tell whether the record's own table has this one's first score, or has been moved away."""
    original = record.with_name(record.name.removesuffix(_RECORD))
    if not original.is_file():
        return True
    with suppress(InputError, ValueError, StopIteration):
        path, score = next(_scores(table))
        scores = _scores(open_table(original, header_score))
        # A spreadsheet may have rounded it.
        return any(name == path and isclose(value, score, rel_tol=1e-4) for name, value in scores)
    return False


def _scores(table: Table) -> Iterator[tuple[str, float]]:
    headings = [heading_key(heading) for heading in table.header]
    path, score = columns = [headings.index("path"), headings.index("score")]
    for _, cells in table.records(columns):
        if len(cells) > max(columns) and cells[score]:
            yield cells[path].removeprefix("'"), float(cells[score].replace(",", "."))


def _roots(records: Iterable[Location], limits: Limits) -> Iterator[Location]:
    for path in records:
        # Another program's file may have such a name.
        with suppress(InputError, ValueError, LookupError, TypeError, RecursionError):
            if limits.is_allowed(path) and is_file(path):
                with open_file(path) as file:
                    yield locate(json.loads(file.read(MIB))["root"])
