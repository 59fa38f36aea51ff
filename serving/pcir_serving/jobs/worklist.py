"""Puts a job's slides in the lab's worklist, with a copy of their results that outlives the job."""

import shutil
from collections.abc import Collection
from pathlib import Path

from pcir.slides import WorklistEntry
from pcir.slides.results.folder import HEATMAP, read_summary
from pcir.slides.results.worklist import read_worklist
from pcir.storage import atomic_folder
from pcir_serving.jobs.files import JobFiles
from pcir_serving.jobs.schemas import Job
from pcir_serving.jobs.slides import as_uploaded
from pcir_serving.state.worklist import ListedSlide, WorklistTable, digest


def list_slide(table: WorklistTable, job: Job, files: JobFiles, entry: WorklistEntry) -> bool:
    """Give a slide its row, and tell whether it is new. Doing so again changes nothing."""
    id = _row_id(entry)
    earlier = table.find(id)
    # An upload is soon deleted, so it does not take the place of a file that stays in view.
    if earlier and (earlier.job == job.id or (job.is_upload and not earlier.is_upload)):
        return False
    facts = vars(entry) | {"id": id, "job": job.id, "is_upload": job.is_upload}
    if entry.folder and (summary := read_summary(results := files.slides / entry.folder)):
        with atomic_folder(kept_results(files.root, id)) as new:
            shows_tissue = shutil.ignore_patterns(HEATMAP)
            shutil.copytree(results, new, ignore=shows_tissue, dirs_exist_ok=True)
        facts |= vars(WorklistEntry.from_json(summary))
        facts |= {"slide_mpp": summary["slide_mpp"][0], "annotations": summary.get("annotations")}
    facts["scored_at"] = facts["scored_at"] or job.created.isoformat()
    facts["patient"] = facts["patient"] or (earlier and earlier.patient)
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
    if entry.folder is None:
        return _failure_id(entry)
    return digest(entry.folder, entry.revision)


def _failure_id(entry: WorklistEntry) -> str:
    """The contents of a slide that failed are unknown, so its row belongs to its file."""
    is_named_by_file = entry.slide in (entry.folder, Path(entry.file).stem)
    return digest(entry.file, None if is_named_by_file else entry.slide)
