"""Scored slides as a caller sees them: their rows and summaries, and their pixels for a viewer."""

import io
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pcir.errors import InputError
from pcir.slides import Box, open_slide
from pcir.slides.readers import Slide
from pcir.slides.results.folder import read_summary
from pcir.slides.results.worklist import read_worklist
from pcir_serving.jobs.confinement import AllowedRoots
from pcir_serving.jobs.files import JobFiles
from pcir_serving.jobs.schemas import Job, in_job_terms

Record = dict[str, Any]

_MAX_IDLE_SLIDES = 4
_JPEG_QUALITY = 90


def as_uploaded(record: Record, files: JobFiles) -> Record:
    """Give a row or a summary with uploaded files under the names that they came with."""
    named = [key for key in ("slide", "path", "file", "annotations", "message") if record.get(key)]
    record = record | {key: files.as_uploaded(record[key]) for key in named}
    return record | {"message": record["message"] and in_job_terms(record["message"])}


def job_rows(files: JobFiles) -> list[Record]:
    """Return a job's own worklist."""
    return [as_uploaded(vars(entry), files) for entry in read_worklist(files.slides)]


@dataclass(frozen=True)
class ScoredSlide:
    """A row of a worklist, with its results. `folder` is None if the slide failed."""

    row: Record
    folder: Path | None
    summary: Record
    files: JobFiles
    roots: AllowedRoots
    is_deleted: bool

    @classmethod
    def read(
        cls,
        row: Record,
        folder: Path | None,
        job: Job | None,
        files: JobFiles,
        roots: Sequence[Path],
    ) -> "ScoredSlide":
        """Read a row's results. Its `job` may be gone. `roots` are the server's."""
        is_upload = job.is_upload if job else row["is_upload"]
        allowed = AllowedRoots([files.unpacked] if is_upload else roots)
        is_deleted = is_upload and not (job and job.needs_upload)
        return cls(row, folder, read_summary(folder) if folder else {}, files, allowed, is_deleted)

    def describe(self) -> Record:
        """Return the summary for a caller, saying whether the pixels can be shown."""
        reason = self.why_no_pixels()
        public = as_uploaded({"message": None} | self.summary, self.files)
        public = public | self.row | {"slide_mpp": public.get("slide_mpp")}
        public.pop("drift_sums", None)
        return public | {"has_pixels": reason is None, "pixels_message": reason}

    def why_no_pixels(self) -> str | None:
        """Return the reason why the tissue cannot be shown, if there is one."""
        if self.folder is None:
            return "The slide could not be read."
        if not self.summary:
            return "The slide's results are gone. All replicas need the same --job-folder."
        if self.is_deleted:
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

    def region(self, summary: Record, box: Box, size: int) -> bytes:
        """Return a box as a JPEG whose longer side is `size` pixels."""
        scale = size / max(box.width, box.height)
        shape = max(1, round(box.width * scale)), max(1, round(box.height * scale))
        with self._opened(summary) as slide:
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
    def _opened(self, summary: Record) -> Iterator[Slide]:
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
