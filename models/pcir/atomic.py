"""Replaces a file so that neither a kill nor a power cut leaves half of one."""

import os
from pathlib import Path


def put_in_place(draft: Path, target: Path) -> None:
    """Both must be on one disk."""
    sync(draft)
    draft.replace(target)


def sync(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
