"""The small files that say how slides' results and tiles were made."""

import hashlib
import json
import logging
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pcir.provenance import check_format_version
from pcir.storage import atomic_file, write_file

log = logging.getLogger(__name__)


def keep_if_edited(path: Path, written: Sequence[str | None], folder: Path) -> None:
    """Copy a file into `folder` under another name, unless it is as pcir wrote it."""
    if path.is_file() and (digest := file_digest(path)) not in written:
        kept = f"{path.stem}.edited-{digest[:8]}{path.suffix}"
        with atomic_file(folder / kept) as temporary:
            shutil.copyfile(path, temporary)
        log.warning("%s may have been edited, so it is kept as %s.", path, kept)


def file_digest(path: Path) -> str:
    """Return a file's SHA-256."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_json(path: Path, supported: int) -> dict[str, Any]:
    """Return a record that pcir wrote, or an empty one if it is missing or damaged."""
    try:
        record = dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError):
        return {}
    check_format_version(path, record.get("format_version"), supported)
    return record


def write_json(path: Path, record: Mapping[str, object]) -> None:
    """Write a record atomically."""
    write_file(path, (json.dumps(record, indent=2) + "\n").encode())
