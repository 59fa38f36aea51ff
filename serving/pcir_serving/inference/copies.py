"""The server's own copies of its bundle.

Workers load from a copy, so that one started later gets the model in service, whatever has been
put at the served path since.
"""

import os
import shutil
import uuid
from pathlib import Path

from pcir.bundle import INDEX, open_bundle
from pcir_serving.monitoring.metric_files import server_folder

# `pcir serve` has its own folder in memory, of which a container may get less than a bundle takes.
FOLDER_VARIABLE = "PCIR_BUNDLE_COPIES"


def make(source: Path) -> Path:
    """Each file is checked as it is read, so a bundle that changes meanwhile is refused."""
    bundle = open_bundle(source)
    copy = _folder() / f"bundle-{uuid.uuid4().hex}"
    copy.mkdir(mode=0o700, parents=True)
    try:
        for name in bundle.metadata.files:
            (copy / name).write_bytes(bundle.read(name))
        (copy / INDEX).write_bytes(bundle.metadata.model_dump_json().encode())
    except BaseException:
        shutil.rmtree(copy, ignore_errors=True)
        raise
    return copy


def keep_only(kept: Path) -> None:
    for copy in _folder().glob("bundle-*"):
        if copy != kept:
            shutil.rmtree(copy, ignore_errors=True)


def _folder() -> Path:
    return Path(os.environ.get(FOLDER_VARIABLE) or server_folder())
