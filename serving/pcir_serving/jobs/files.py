"""A job's files, in the folder that replicas share."""

import os
import re
import shutil
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock

from pcir_serving.state.jobs import UNFINISHED

JOB_ID = re.compile(r"[0-9a-f]{32}")
_PREFIX = "job-"
_ABANDONED_SECONDS = 600


class JobFiles:
    """Each method blocks. What cannot be deleted now is left for the next `sweep`."""

    def __init__(self, root: Path, job: str) -> None:
        self.folder = root / f"{_PREFIX}{job}"
        # All that holds pixels, or is of no use once the job has ended.
        self.scratch = self.folder / "scratch"
        self.upload = self.scratch / "upload"
        self.unpacked = self.scratch / "unpacked"
        self.work = self.scratch / "work"

    def create(self) -> None:
        self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.scratch.mkdir(parents=True)

    def results(self, kind: str) -> Path:
        return self.folder / f"results.{kind}"

    def lock(self) -> BaseFileLock:
        """Held while the job runs, since a worker that has lost its lease may not yet know."""
        return FileLock(self.folder / "lock", blocking=False)

    def remove(self) -> None:
        """For a job that was never queued. It takes no lock, which a full disk might refuse."""
        shutil.rmtree(self.folder, ignore_errors=True)

    def tidy(self, state: str | None) -> None:
        """Keep what a job in this state needs. None is a job that the store does not have."""
        if state in UNFINISHED:
            return
        unwanted = self.scratch if state == "done" else self.folder
        with suppress(OSError):  # A held lock is one too.
            if unwanted.exists():
                with self.lock():
                    shutil.rmtree(unwanted)

    def is_abandoned(self) -> bool:
        """An upload has no row in the store until it is whole, but it keeps growing."""
        with suppress(OSError):
            newest = self.upload if self.upload.exists() else self.folder
            return time.time() - newest.stat().st_mtime > _ABANDONED_SECONDS
        return False


def sweep(root: Path, states: Mapping[str, str]) -> None:
    """Delete what dead workers left, and the results of jobs that are no longer kept."""
    with suppress(OSError), os.scandir(root) as entries:
        for entry in entries:
            job = entry.name.removeprefix(_PREFIX)
            if entry.name.startswith(_PREFIX) and JOB_ID.fullmatch(job):
                files = JobFiles(root, job)
                if job in states or files.is_abandoned():
                    files.tidy(states.get(job))
