"""Scored slides: their rows in the worklist, results that outlive their job, and their pixels."""

import io
import shutil
import weakref
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from pcir.errors import InputError
from pcir.slides import Box, WorklistEntry, open_slide
from pcir.slides.results.folder import HEATMAP, read_summary
from pcir.slides.results.worklist import read_worklist
from pcir.storage import atomic_folder
from pcir_serving.errors import InvalidParameter, NotFound, UnreadableImage
from pcir_serving.jobs.confinement import AllowedRoots
from pcir_serving.jobs.files import JobFiles
from pcir_serving.jobs.schemas import Job, in_job_terms
from pcir_serving.state.worklist import ListedSlide, WorklistTable, digest

Record = dict[str, Any]
Roots = Sequence[Path]


def as_uploaded(record: Record, files: JobFiles) -> Record:
    """Give a row or a summary with uploaded files under the names that they came with."""
    named = [key for key in ("slide", "path", "file", "annotations", "message") if record.get(key)]
    record = record | {key: files.as_uploaded(record[key]) for key in named}
    return record | {"message": record["message"] and in_job_terms(record["message"])}


def job_rows(files: JobFiles) -> list[Record]:
    """Return a job's own worklist."""
    return [as_uploaded(vars(entry), files) for entry in read_worklist(files.slides)]


def list_slide(table: WorklistTable, job: Job, files: JobFiles, entry: WorklistEntry) -> bool:
    """Give a slide its row, and tell whether it is new. Doing so again changes nothing."""
    id = _row_id(entry)
    earlier = table.find(id)
    # An upload is soon deleted, so it does not take the place of a file that stays in view.
    if earlier and (earlier.job == job.id or (job.is_upload and not earlier.is_upload)):
        if entry.patient not in (None, earlier.patient):
            table.put(replace(earlier, patient=entry.patient), job.owner)
        return False
    facts = vars(entry) | {"id": id, "job": job.id, "is_upload": job.is_upload}
    if entry.folder and (summary := read_summary(results := files.slides / entry.folder)):
        with atomic_folder(kept_results(files.root, id)) as new:
            shows_tissue = shutil.ignore_patterns(HEATMAP)
            shutil.copytree(results, new, ignore=shows_tissue, dirs_exist_ok=True)
        facts |= vars(WorklistEntry.from_json(summary))
        facts |= {"slide_mpp": summary["slide_mpp"][0], "annotations": summary.get("annotations")}
    facts["scored_at"] = facts["scored_at"] or job.created.isoformat()
    table.put(ListedSlide(**as_uploaded(facts, files)), job.owner)
    if entry.folder and (failure := table.find(_failure_id(entry))) and not failure.review:
        table.delete([failure.id])
    return earlier is None or earlier.site != entry.site


def list_missing(table: WorklistTable, job: Job, files: JobFiles) -> None:
    """List the slides of a job that ran before schema 4, or while the state was out of reach."""
    for entry in read_worklist(files.slides):
        if table.find(_row_id(entry)) is None:
            list_slide(table, job, files, entry)


def remove_slides(table: WorklistTable, root: Path, ids: Collection[str]) -> None:
    """Delete rows and their results."""
    for id in ids:
        shutil.rmtree(kept_results(root, id), ignore_errors=True)
    table.delete(ids)


def kept_results(root: Path, id: str) -> Path:
    """Return the folder of a row's results."""
    return root / "worklist" / id


def _row_id(entry: WorklistEntry) -> str:
    """A result belongs to its slide's id and contents, which name its folder."""
    return digest(entry.folder, entry.revision) if entry.folder else _failure_id(entry)


def _failure_id(entry: WorklistEntry) -> str:
    """The contents of a slide that failed are unknown, so its row belongs to its file."""
    is_named_by_file = entry.slide in (entry.folder, Path(entry.file).stem)
    return digest(entry.file, None if is_named_by_file else entry.slide)


class ScoredSlide:
    """A row with its results. `folder` is None if the slide failed, and `job` once that is gone."""

    def __init__(
        self, row: Record, folder: Path | None, job: Job | None, files: JobFiles, roots: Roots
    ) -> None:
        is_upload = job.is_upload if job else row["is_upload"]
        self.row, self.folder, self.files = row, folder, files
        self.summary = read_summary(folder) if folder else {}
        self.roots = AllowedRoots([files.unpacked] if is_upload else roots)
        self.is_deleted = is_upload and not (job and job.needs_upload)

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

    def region(self, box: Box, size: int) -> bytes:
        """Return a box as a JPEG whose longer side is `size` pixels."""
        if reason := self.why_no_pixels():
            raise NotFound(reason)
        scale, summary = size / max(box.width, box.height), self.summary
        width, height = summary["bounds"]["width"], summary["bounds"]["height"]
        if box.x + box.width > width or box.y + box.height > height:
            raise InvalidParameter(f"The box leaves the slide, which is {width}×{height}.")
        shape = max(1, round(box.width * scale)), max(1, round(box.height * scale))
        source = summary["file"], summary["slide_mpp"][0], summary["icc"]
        try:
            opened = open_slides(source, summary["modified_ns"])
            picture = opened.slide.read_scaled(box, shape)
        except InputError as error:
            open_slides.cache_clear()  # After one error, OpenSlide fails every read.
            raise UnreadableImage(self.files.as_uploaded(str(error))) from None
        picture.save(file := io.BytesIO(), "JPEG", quality=90, subsampling=0)
        return file.getvalue()


class _OpenSlide:
    """A version of a slide, which closes once neither the cache nor a reader holds it."""

    def __init__(self, source: tuple[Any, ...], modified_ns: int) -> None:
        self.slide = open_slide(*source)
        weakref.finalize(self, self.slide.close)


open_slides = lru_cache(maxsize=4)(_OpenSlide)  # Opening a slide is slow.
