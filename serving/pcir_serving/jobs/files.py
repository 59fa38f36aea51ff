"""A job's files, in the folder that replicas share."""

import csv
import os
import re
import shutil
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from pcir.batch.tables import Cell, write_parquet
from pcir.slides.results.folder import HEATMAP
from pcir.storage import Busy, atomic_file, writer_lock
from pcir_serving.jobs.schemas import Job

JOB_ID = re.compile(r"[0-9a-f]{32}")
_PREFIX = "job-"
_ABANDONED_SECONDS = 600


class JobFiles:
    """One job's folder. Each method blocks, and leaves what it cannot delete to `sweep`."""

    def __init__(self, root: Path, job: str) -> None:
        self.root = root
        self.folder = root / f"{_PREFIX}{job}"
        self.slides = self.folder / "slides"  # What `pcir slide` writes in --out.
        # What was uploaded, and all that is of no use once the job has ended.
        self.scratch = self.folder / "scratch"
        self.upload = self.scratch / "upload"
        self.unpacked = self.scratch / "unpacked"
        self.work = self.scratch / "work"
        self._discarded = self.folder / "discarded"

    def results(self, suffix: str) -> Path:
        """Return the path of the table of results."""
        return self.folder / f"results.{suffix}"

    def make_parquet(self) -> None:
        """Convert the table of results, unless that has been done."""
        source, target = self.results("csv"), self.results("parquet")
        if not target.exists():
            with atomic_file(target) as new, source.open(encoding="utf-8", newline="") as file:
                columns = next(rows := csv.reader(file))
                write_parquet(new, columns, (list(map(_value, columns, row)) for row in rows))

    def lock(self) -> AbstractContextManager[None]:
        """Return the lock that a running job holds, since its worker may have lost the lease."""
        return writer_lock(self.scratch, wait=False)

    def as_uploaded(self, text: str) -> str:
        """Put the names that files had in the upload in place of their paths on the server."""
        unpacked = str(self.unpacked.resolve())
        named = text.replace(f"{unpacked}{os.sep}", "").replace(unpacked, "The archive")
        return named.encode(errors="replace").decode()  # A file's name may not be UTF-8.

    def discard(self) -> None:
        """Delete a job whose record was deleted on purpose, now or as soon as it has stopped."""
        with suppress(OSError):
            self._discarded.touch()
        self._delete(self.folder)

    def tidy(self, job: Job | None) -> None:
        """Delete what a job no longer needs.

        None is a job that the state does not know. Its results stay, as the state may be lost.
        """
        if job and job.needs_upload:
            return
        has_results = job.state == "done" if job else self.results("csv").exists()
        if self._discarded.exists() or not has_results:
            self._delete(self.folder)
        elif self.unpacked.exists():
            for thumbnail in self.slides.rglob(HEATMAP):  # Also in a killed worker's leftovers.
                with suppress(OSError):
                    thumbnail.unlink()
        self._delete(self.scratch)

    def may_be_arriving(self) -> bool:
        """Tell whether this may be an upload, which has no record until it is whole."""
        with suppress(OSError):
            if self._discarded.exists():
                return False
            newest = self.upload if self.upload.exists() else self.folder
            return time.time() - newest.stat().st_mtime < _ABANDONED_SECONDS
        return True

    def _delete(self, folder: Path) -> None:
        with suppress(OSError, Busy):
            if folder.exists():
                with self.lock():
                    shutil.rmtree(folder)


def sweep(root: Path, jobs: Mapping[str, Job]) -> None:
    """Delete expired uploads, and what dead workers left."""
    for folder in root.glob(f"{_PREFIX}*"):
        if JOB_ID.fullmatch(job := folder.name.removeprefix(_PREFIX)):
            files = JobFiles(root, job)
            if job in jobs or not files.may_be_arriving():
                files.tidy(jobs.get(job))


def _value(column: str, text: str) -> Cell:
    if not text:
        return None
    if column in ("score", "p_value"):
        return float(text)
    if column in ("is_anomaly", "calibrated"):
        return text == "true"
    return text.removeprefix("'")  # It kept a spreadsheet from running the text.
