"""A slide manifest: a table with a row for each slide."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from pcir.data.columns import clean, find_columns, header_score, heading_key, parse_mpp, parse_name
from pcir.data.dataset import site_name, split_name
from pcir.data.files import image_in
from pcir.data.labels import MISSING, Labels, quoted
from pcir.data.manifest import check_cell, check_spelling
from pcir.data.tables import DataFrame, frame_table, open_table
from pcir.errors import InputError
from pcir.slides.readers import Box
from pcir.slides.sources.source import CheckPath, SlideSource

_ANNOTATIONS = re.compile(r"(annotations?|geojson)(path|file)?")
_TILE = re.compile(r"(.+)#xywh=(\d{1,9}),(\d{1,9}),([1-9]\d{0,4}),([1-9]\d{0,4})")


def read_manifest(
    manifest: Path | DataFrame, labels: Labels | None, check: CheckPath
) -> Iterator[SlideSource]:
    """Yield a manifest's slides. With `labels` None, no column of diagnoses is looked for."""
    if isinstance(manifest, Path):
        check(manifest)
        if not manifest.is_file():
            raise InputError(f"{manifest} does not exist, or is not a file.")
        name, folder = str(manifest), manifest.absolute().parent
        table = open_table(manifest, header_score)
    else:
        name, folder, table = "the DataFrame", Path.cwd(), frame_table(manifest)
    columns = find_columns(name, table, labels)
    for at, heading in enumerate(table.header):
        is_free = at not in columns.values() and _ANNOTATIONS.fullmatch(heading_key(heading))
        if is_free and columns.setdefault("annotations", at) != at:
            raise InputError(f"{name} has two columns of annotations. Keep one.")

    sites: dict[str, str] = {}
    width, path_heading = len(table.header), clean(table.header[columns["path"]])
    for number, record in table.records(list(columns.values())):
        cells = {field: clean(record[at]) for field, at in columns.items() if at < len(record)}
        path = cells.get("path", "")
        if path == path_heading or not any(cells.values()):
            continue  # The header of a file that was joined on, or a blank row.
        if record[0].startswith(("# ", "```")) and not (path and (folder / path).exists()):
            continue
        place = f"{table.place} {number}"
        try:
            if any(map(clean, record[width:])):
                raise InputError(
                    f"{len(record)} values under {width} headings ({quoted(record)}). "
                    "Name every column, and quote any value that holds the delimiter."
                )
            source = _source(cells, folder, place)
            check_spelling(source.site, sites)
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        yield source


def _source(cells: Mapping[str, str], folder: Path, place: str) -> SlideSource:
    def name(field: str) -> str | None:
        return parse_name(cells.get(field, ""), field)

    def file(field: str, path: str) -> Path:
        if "://" in path or re.search(r"[\0\r\n]", path):
            raise InputError(f"{field} {path[:80]!r} is not the path of a local or mounted file.")
        return Path(str(image_in(folder, path)))

    for cell in cells.values():
        check_cell(cell)
    if not (path := cells.get("path", "")):
        raise InputError("the path is empty. Fill it in, or delete the row.")
    tile = _TILE.fullmatch(path)
    annotations = cells.get("annotations", "")
    has_annotations = annotations.casefold() not in MISSING | {"none"}
    return SlideSource(
        path=path,
        file=file("path", tile[1] if tile else path),
        site=site_name(name("site")),
        slide=name("slide"),
        patient=name("patient"),
        diagnosis=cells.get("label", ""),
        split=split_name(name("split")),
        mpp=parse_mpp(cells.get("mpp", "")),
        annotations=file("annotations", annotations) if has_annotations else None,
        box=Box(*map(int, tile.groups()[1:])) if tile else None,
        place=place,
    )
