"""Each slide's record, which is the truth, and the tables that are written afresh from records."""

import hashlib
import logging
import re
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from pcir.batch.tables import Cell, write_csv
from pcir.slides.readers import Slide
from pcir.storage import atomic_file, file_digest, read_record, write_record

log = logging.getLogger(__name__)

Record = dict[str, Any]

ANY_SLIDE = "[!.]*-" + "[0-9a-f]" * 12  # Matches what `folder_name` returns.


def folder_name(slide: Slide, slide_id: str | None = None) -> str:
    """Name a slide by its id, or else its file, and its contents. It is safe as a folder's name."""
    stem = re.sub(r"[^\w.-]+", "_", slide_id or slide.stem).lstrip(".-")[:56] or "slide"
    if slide_id not in (None, stem):  # Ids that were shortened or cleaned must still differ.
        stem = f"{stem[:47]}-{hashlib.sha256(ascii(slide_id).encode()).hexdigest()[:8]}"
    return f"{stem}-{slide.fingerprint}"


def write_table(
    table: Path, columns: Sequence[str], rows: Iterable[Sequence[Cell]], record: Record
) -> None:
    """Replace a CSV file, and the JSON file of its name. A table that was edited is kept aside."""
    beside = table.with_suffix(".json")
    earlier = read_record(beside, record["format_version"]).get("table_sha256", [])
    with atomic_file(table) as new:
        write_csv(new, columns, rows)
        # The earlier digests stay, since a kill may leave an earlier table beside this record.
        digests = [file_digest(new), *earlier[:3]]
        keep_if_edited(table, digests, table.parent)
        write_record(beside, record | {"table_sha256": digests})


def is_edited(path: Path, written: Sequence[str | None]) -> bool:
    """Tell whether a file is there, and has none of the digests with which pcir wrote it."""
    return path.is_file() and file_digest(path) not in written


def keep_if_edited(path: Path, written: Sequence[str | None], folder: Path) -> None:
    """Copy a file into `folder` under another name, unless it is as pcir wrote it."""
    if is_edited(path, written):
        kept = f"{path.stem}.edited-{file_digest(path)[:8]}{path.suffix}"
        with atomic_file(folder / kept) as temporary:
            shutil.copyfile(path, temporary)
        log.warning("%s is written afresh. It may have been edited, and is kept as %s.", path, kept)
