"""Each slide's record, which is the truth, and the tables that are written afresh from records."""

import hashlib
import logging
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from pcir.batch.tables import Cell, write_csv
from pcir.slides.readers import Slide
from pcir.storage import atomic_file, file_digest, read_record, write_file, write_record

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
    earlier = read_record(beside, record["format_version"])
    with atomic_file(table) as new:
        write_csv(new, columns, rows)
        keep_if_edited(table, earlier.get("table_sha256", []), table.parent)
    write_record(beside, record | {"table_sha256": [file_digest(table)]})


def keep_if_edited(path: Path, written: Sequence[str | None], folder: Path) -> None:
    """Copy a file into `folder` under another name, unless it is as pcir wrote it."""
    if path.is_file() and (digest := file_digest(path)) not in written:
        kept = f"{path.stem}.edited-{digest[:8]}{path.suffix}"
        write_file(folder / kept, path.read_bytes())
        log.warning("%s is written afresh. It may have been edited, and is kept as %s.", path, kept)
