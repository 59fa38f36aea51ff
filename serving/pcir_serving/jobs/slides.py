"""A finished job's slides: its worklist, each slide's summary, and their pixels for a viewer."""

import io
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from pcir.batch.tables import write_csv
from pcir.errors import InputError
from pcir.slides import Box, WorklistEntry, open_slide
from pcir.slides.readers import Slide
from pcir.slides.results.folder import read_summary
from pcir.slides.results.worklist import read_record
from pcir.storage import atomic_file
from pcir_serving.errors import NotFound
from pcir_serving.jobs.confinement import AllowedRoots
from pcir_serving.jobs.files import JobFiles
from pcir_serving.jobs.schemas import Job, in_job_terms

_MAX_IDLE_SLIDES = 4
_JPEG_QUALITY = 90


def read_worklist(files: JobFiles) -> list[dict[str, Any]]:
    """Return a job's worklist, with uploaded slides under the names that they came with."""
    return [_as_uploaded(vars(entry), files) for entry in read_record(files.slides)[0]]


def write_table(files: JobFiles) -> None:
    """Write the worklist as the job's table of results."""
    with atomic_file(files.results("csv")) as table:
        rows = (list(entry.values()) for entry in read_worklist(files))
        write_csv(table, [field.name for field in fields(WorklistEntry)], rows)


@dataclass(frozen=True)
class ScoredSlide:
    """One row of a job's worklist, with its results. `folder` is None if the slide failed."""

    job: Job
    files: JobFiles
    roots: AllowedRoots
    folder: Path | None
    summary: dict[str, Any]

    @classmethod
    def read(cls, job: Job, files: JobFiles, index: int, roots: Sequence[Path]) -> "ScoredSlide":
        """Read the slide at an index of the worklist. `roots` are the server's."""
        entries, _ = read_record(files.slides)
        if index >= len(entries):
            raise NotFound(f"No such slide. The job's worklist has {len(entries)}, from index 0.")
        entry = entries[index]
        folder = files.slides / entry.folder if entry.folder else None
        summary = (read_summary(folder) if folder else {}) | vars(entry)
        allowed = AllowedRoots([files.unpacked] if job.pixels_kept_until else roots)
        return cls(job, files, allowed, folder, summary)

    def describe(self) -> dict[str, Any]:
        """Return the summary for a caller, saying whether the pixels can be shown."""
        reason = self.why_no_pixels()
        public = _as_uploaded(self.summary, self.files)
        public.pop("drift_sums", None)
        return public | {"has_pixels": reason is None, "pixels_message": reason}

    def why_no_pixels(self) -> str | None:
        """Return the reason why the tissue cannot be shown, if there is one."""
        if self.folder is None:
            return "The slide could not be read."
        if self.job.are_slides_deleted:
            return (
                "The uploaded slide has been deleted. To keep uploads for review, start the "
                "server with --keep-pixels-hours."
            )
        try:
            self.roots.check_slide(file := Path(self.summary["file"]))
            is_same = file.stat().st_mtime_ns == self.summary["modified_ns"]
        except (InputError, OSError):
            return "The slide's file has been moved, or this server may no longer read it."
        return None if is_same else "The slide's file has changed since it was scored."


class SlideViewer:
    """Reads regions of slides from any thread. Opening a slide is slow, so a few stay open."""

    def __init__(self) -> None:
        self._idle: list[tuple[object, Slide]] = []
        self._lock = threading.Lock()
        self._was_used = False

    def region(self, scored: ScoredSlide, box: Box, size: int) -> bytes:
        """Return a box as a JPEG whose longer side is `size` pixels."""
        scale = size / max(box.width, box.height)
        shape = max(1, round(box.width * scale)), max(1, round(box.height * scale))
        with self._opened(scored.summary) as slide:
            picture = slide.read_scaled(box, shape)
        picture.save(file := io.BytesIO(), "JPEG", quality=_JPEG_QUALITY, subsampling=0)
        return file.getvalue()

    def close_if_idle(self) -> None:
        """Close the slides if none was read since the last call, which frees deleted files."""
        with self._lock:
            while self._idle and not self._was_used:
                self._idle.pop()[1].close()
            self._was_used = False

    @contextmanager
    def _opened(self, summary: dict[str, Any]) -> Iterator[Slide]:
        key = summary["file"], summary["modified_ns"], summary["icc"]
        with self._lock:
            place = next((at for at, (each, _) in enumerate(self._idle) if each == key), None)
            slide = None if place is None else self._idle.pop(place)[1]
        slide = slide or open_slide(summary["file"], summary["slide_mpp"][0], summary["icc"])
        try:
            yield slide
        except BaseException:
            slide.close()  # After one error, OpenSlide fails every read.
            raise
        with self._lock:
            self._was_used = True
            self._idle.append((key, slide))
            if len(self._idle) > _MAX_IDLE_SLIDES:
                self._idle.pop(0)[1].close()


def _as_uploaded(record: dict[str, Any], files: JobFiles) -> dict[str, Any]:
    message = record["message"] and files.as_uploaded(in_job_terms(record["message"]))
    paths = {key: files.as_uploaded(record[key]) for key in ("path", "file")}
    return record | paths | {"message": message}
