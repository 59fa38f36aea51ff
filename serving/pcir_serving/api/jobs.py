"""`/v1/jobs`: submit, follow and cancel jobs, and fetch their results, slides and pixels."""

import asyncio
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Path, Query, Request, Response
from fastapi.responses import FileResponse
from pydantic import BaseModel

from pcir_serving import errors
from pcir_serving.access import needs
from pcir_serving.api.job_intake import JobPath, submit
from pcir_serving.api.slides import add_slide_routes, file_answer, only_own
from pcir_serving.api.uploads import json_body
from pcir_serving.errors import documented
from pcir_serving.jobs import parquet
from pcir_serving.jobs.files import JOB_ID, JobFiles
from pcir_serving.jobs.schemas import Job, JobList, JobOptions
from pcir_serving.jobs.slides import ScoredSlide, job_rows
from pcir_serving.worker import caller_of, worker_of

router = APIRouter(prefix="/v1/jobs", responses=documented(errors.StateUnavailable))

SlideIndex = Annotated[int, Path(ge=0, description="The slide's place in the job, from 0.")]

_TABLE_TYPES = {"csv": "text/csv", "parquet": "application/vnd.apache.parquet"}


class CancelQuery(BaseModel, extra="forbid"):
    """The query of `DELETE /v1/jobs/{id}`."""

    purge: bool = False


class ResultsQuery(BaseModel, extra="forbid"):
    """The query for a job's table."""

    format: Literal["csv", "parquet"] = "csv"


@router.post(
    "",
    status_code=202,
    openapi_extra=json_body(JobPath, or_binary=True),
    responses=documented(errors.TooManyJobs, errors.NoRoom),
)
@needs("score")
async def submit_job(
    request: Request, response: Response, options: Annotated[JobOptions, Query()]
) -> Job:
    """Queue a job for a zip or tar of patches or slides, one slide, or a path on the server."""
    added = await submit(request, options, worker_of(request))
    response.headers["Location"] = f"/v1/jobs/{added.id}"
    return added


@router.get("")
@needs("score")
async def jobs(request: Request) -> JobList:
    """List the jobs that are kept, newest first. A `score` key sees only its own."""
    worker, owner = worker_of(request), only_own(request)
    found = reversed(await worker.store.ask(worker.jobs.table.oldest_first))
    return JobList(
        jobs=[_explained(request, each) for each in found if owner in (None, each.owner)],
        keep_pixels_hours=worker.settings.keep_pixels_hours,
    )


@router.get("/{id}")
@needs("score")
async def job(request: Request, id: str) -> Job:
    """Give one job's progress and, once it is done, its summary."""
    worker = worker_of(request)
    found = await worker.store.ask(worker.jobs.table.find, id) if JOB_ID.fullmatch(id) else None
    if found is None or only_own(request) not in (None, found.owner):
        raise errors.NotFound("No such job is kept.")
    return _explained(request, found)


@router.delete("/{id}")
@needs("score")
async def cancel_job(request: Request, id: str, query: Annotated[CancelQuery, Query()]) -> Job:
    """Cancel one's own job. With `purge`, an admin deletes a job and all but its worklist rows."""
    worker, caller, found = worker_of(request), caller_of(request), await job(request, id)
    if (query.purge or found.owner != caller.name) and not caller.may("admin"):
        raise errors.Forbidden("Only an admin may delete a job, or cancel someone else's.")
    ended = await worker.jobs.cancel(found.id, purge=query.purge)
    await worker.audit.log("purge" if query.purge else "cancel", caller.name, job=found.id)
    return ended or found


@router.get(
    "/{id}/results",
    response_class=FileResponse,
    responses=file_answer(*_TABLE_TYPES.values()) | documented(errors.Conflict, errors.NoRoom),
)
@needs("score")
async def job_results(
    request: Request, id: str, query: Annotated[ResultsQuery, Query()]
) -> FileResponse:
    """Give a row for each patch, as `pcir score` writes them, or the worklist of the slides."""
    done, files = await _done(request, id)
    table = files.results(query.format)
    if query.format == "parquet":
        if done.kind == "slides":
            raise errors.InvalidParameter("A worklist comes as CSV, or as JSON from ../slides.")
        try:
            await asyncio.to_thread(parquet.ensure, files.results("csv"), table)
        except OSError as error:
            raise errors.NoRoom(f"No Parquet file can be written: {error.strerror}.") from None
    return FileResponse(
        table, media_type=_TABLE_TYPES[query.format], filename=f"{id}{table.suffix}"
    )


@router.get("/{id}/slides", responses=documented(errors.Conflict))
@needs("score")
async def job_worklist(request: Request, id: str) -> dict[Literal["slides"], list[dict[str, Any]]]:
    """List the rows of a job's worklist.csv, each with its `index`."""
    _, files = await _done(request, id)
    rows = await asyncio.to_thread(job_rows, files)
    return {"slides": [{"index": at, **row} for at, row in enumerate(rows)]}


async def job_slide(request: Request, id: str, index: SlideIndex) -> ScoredSlide:
    """Find the results of one of a job's slides."""
    done, files = await _done(request, id)
    if index >= len(rows := await asyncio.to_thread(job_rows, files)):
        raise errors.NotFound(f"No such slide. The job has {len(rows)}, from index 0.")
    row, roots = {"index": index, **rows[index]}, worker_of(request).settings.job_roots
    folder = files.slides / row["folder"] if row["folder"] else None
    return await asyncio.to_thread(ScoredSlide.read, row, folder, done, files, roots)


add_slide_routes(router, "/{id}/slides/{index}", job_slide)


async def _done(request: Request, id: str) -> tuple[Job, JobFiles]:
    found = await job(request, id)
    if found.state != "done":
        raise errors.Conflict(f"The job is {found.state}. Only one that is done has results.")
    files = worker_of(request).jobs.files(id)
    if not await asyncio.to_thread(files.results("csv").is_file):
        raise errors.NotFound("The results are gone. All replicas need the same --job-folder.")
    return found, files


def _explained(request: Request, job: Job) -> Job:
    served = worker_of(request).deployments.current.revision
    if job.state == "queued" and job.revision not in (None, served):
        job.message = f"It waits for a server of revision {job.revision}. This one has {served}."
    return job
