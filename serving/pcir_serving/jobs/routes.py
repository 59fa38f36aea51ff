"""The routes under /v1/jobs."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import FileResponse

from pcir.errors import PcirError
from pcir_serving import errors
from pcir_serving.errors import documented
from pcir_serving.jobs import intake, parquet
from pcir_serving.jobs.files import JOB_ID
from pcir_serving.schemas import (
    BINARY,
    CancelOptions,
    Job,
    JobList,
    JobOptions,
    JobPath,
    ResultsOptions,
)
from pcir_serving.worker import worker_of

router = APIRouter(prefix="/v1/jobs", responses=documented(errors.StateUnavailable))

_MEDIA_TYPES = {"csv": "text/csv", "parquet": "application/vnd.apache.parquet"}
_ONE_JOB = (errors.NotFound, errors.InvalidParameter)
_BODY = {
    "required": True,
    "description": "A zip, tar or tar.gz of patches, or a path on the server.",
    "content": {
        "application/octet-stream": {"schema": BINARY},
        "application/json": {"schema": JobPath.model_json_schema()},
    },
}


@router.post(
    "",
    status_code=202,
    openapi_extra={"requestBody": _BODY},
    responses=documented(
        errors.MalformedBody,
        errors.Forbidden,
        errors.SlowUpload,
        errors.TooManyBytes,
        errors.InvalidParameter,
        errors.TooManyJobs,
        errors.NoRoom,
    ),
)
async def submit_job(
    request: Request, response: Response, options: Annotated[JobOptions, Query()]
) -> Job:
    """Queue a job. What is wrong inside its data shows later, as a `failed` job's message."""
    added = await intake.submit(request, options, worker_of(request))
    response.headers["Location"] = f"/v1/jobs/{added.id}"
    return added


@router.get("")
async def jobs(request: Request) -> JobList:
    """Every job that is kept, newest first."""
    queue = worker_of(request).jobs
    return JobList(jobs=await queue.ask(queue.table.newest_first))


@router.get("/{id}", responses=documented(*_ONE_JOB))
async def job(request: Request, id: str) -> Job:
    """One job's progress and, once it is done, its summary."""
    queue = worker_of(request).jobs
    return _found(await queue.ask(queue.table.find, id) if JOB_ID.fullmatch(id) else None)


@router.delete("/{id}", responses=documented(*_ONE_JOB))
async def cancel_job(request: Request, id: str, options: Annotated[CancelOptions, Query()]) -> Job:
    """Cancel a job that has not ended. `purge` also deletes any job's record and results."""
    queue = worker_of(request).jobs
    files = queue.files((await job(request, id)).id)
    ended = _found(await queue.ask(queue.table.cancel, id, purge=options.purge))
    await asyncio.to_thread(files.tidy, None if options.purge else ended.state)
    return ended


@router.get(
    "/{id}/results",
    response_class=FileResponse,
    responses={
        200: {"content": {kind: {"schema": BINARY} for kind in _MEDIA_TYPES.values()}},
        **documented(*_ONE_JOB, errors.Conflict, errors.NoRoom),
    },
)
async def job_results(
    request: Request, id: str, options: Annotated[ResultsOptions, Query()]
) -> FileResponse:
    """A row for each patch, as `pcir score` writes them."""
    found = await job(request, id)
    if found.state != "done":
        raise errors.Conflict(f"The job is {found.state}. Only one that is done has results.")
    files = worker_of(request).jobs.files(id)
    if not await asyncio.to_thread(files.results("csv").is_file):
        raise errors.NotFound("The results are gone. All replicas need the same --job-folder.")
    table = files.results(options.format)
    if options.format == "parquet":
        try:
            await asyncio.to_thread(parquet.ensure, files.results("csv"), table)
        except PcirError as error:
            raise errors.NoRoom(str(error)) from None
    return FileResponse(
        table, media_type=_MEDIA_TYPES[options.format], filename=f"{id}{table.suffix}"
    )


def _found(job: Job | None) -> Job:
    if job is None:
        raise errors.NotFound("No such job. GET /v1/jobs lists those that are kept.")
    return job
