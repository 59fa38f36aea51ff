"""Where output is made before it is put in place. Several runs may share one output folder."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock


@contextmanager
def drafting(out: Path, key: str) -> Iterator[Path]:
    """An empty folder on the disk of `out`. Another run that asks for the same key waits."""
    draft = out / ".pcir" / key
    draft.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(draft.with_suffix(".lock")):
        shutil.rmtree(draft, ignore_errors=True)  # A run that was killed leaves its own.
        draft.mkdir()
        try:
            yield draft
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def write_json(path: Path, record: Mapping[str, object]) -> None:
    path.write_text(json.dumps(record, indent=2) + "\n")
