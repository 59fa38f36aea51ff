"""`/v1/jobs`: submit, follow and cancel jobs, and fetch their results, slides and pixels."""

import asyncio
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Path, Query, Request, Response
from fastapi.responses import FileResponse
from pydantic import BaseModel, ConfigDict, Field

from pcir.errors import InputError, PcirError
from pcir.slides import Box
from pcir_serving import errors
from pcir_serving.api.job_intake import JobPath, submit
from pcir_serving.errors import documented
from pcir_serving.jobs import parquet
from pcir_serving.jobs.files import JOB_ID, JobFiles
from pcir_serving.jobs.schemas import Job, JobList, JobOptions
from pcir_serving.jobs.slides import ScoredSlide, read_worklist
from pcir_serving.schemas import BINARY
from pcir_serving.worker import worker_of

router = APIRouter(prefix="/v1/jobs", responses=documented(errors.StateUnavailable))

SlideIndex = Annotated[int, Path(ge=0, description="The slide's place in the worklist, from 0.")]
SlideFile = Literal["tiles.csv", "tiles.geojson", "regions.geojson", "overlay.png", "heatmap.png"]

_TABLE_TYPES = {"csv": "text/csv", "parquet": "application/vnd.apache.parquet"}
_FILE_TYPES = {"csv": "text/csv", "geojson": "application/geo+json", "png": "image/png"}
_NOT_STORED = {"Cache-Control": "no-store"}  # Deleted pixels must not live on in a browser.
_ONE_JOB = (errors.NotFound, errors.InvalidParameter)
_DONE_JOB = (*_ONE_JOB, errors.Conflict)
_BODY = {
    "required": True,
    "description": "A zip, tar or tar.gz of patches or slides, one slide, or a path on the server.",
    "content": {
        "application/octet-stream": {"schema": BINARY},
        "application/json": {"schema": JobPath.model_json_schema()},
    },
}


class _Query(BaseModel):
    model_config = ConfigDict(extra="forbid")


class CancelQuery(_Query):
    """The query of `DELETE /v1/jobs/{id}`."""

    purge: bool = False


class ResultsQuery(_Query):
    """The query for a job's table."""

    format: Literal["csv", "parquet"] = "csv"


class RegionQuery(_Query):
    """A box in full-resolution pixels from the corner of the slide's bounds."""

    x: int = Field(ge=0)
    y: int = Field(ge=0)
    width: int = Field(gt=0)
    height: int = Field(gt=0)
    size: int = Field(default=256, gt=0, le=1024, description="The picture's longer side.")


class WorklistAnswer(BaseModel):
    """A job's slides, the most suspicious first."""

    slides: list[dict[str, Any]] = Field(description="The columns of worklist.csv, and `index`.")


def _files(*media_types: str) -> dict[int | str, dict[str, Any]]:
    return {200: {"content": {media_type: {"schema": BINARY} for media_type in media_types}}}


@router.post(
    "",
    status_code=202,
    openapi_extra={"requestBody": _BODY},
    responses=documented(
        errors.MalformedBody,
        errors.Forbidden,
        errors.SlowUpload,
        errors.TooManyBytes,
        errors.UnsupportedEncoding,
        errors.InvalidParameter,
        errors.TooManyJobs,
        errors.NoRoom,
    ),
)
async def submit_job(
    request: Request, response: Response, options: Annotated[JobOptions, Query()]
) -> Job:
    """Queue a job. What is wrong inside its data shows later, as a `failed` job's message."""
    added = await submit(request, options, worker_of(request))
    response.headers["Location"] = f"/v1/jobs/{added.id}"
    return added


@router.get("")
async def jobs(request: Request) -> JobList:
    """List the jobs that are kept, newest first."""
    worker = worker_of(request)
    found = await worker.store.ask(worker.jobs.table.newest_first)
    return JobList(jobs=[_explained(request, each) for each in found])


@router.get("/{id}", responses=documented(*_ONE_JOB))
async def job(request: Request, id: str) -> Job:
    """Give one job's progress and, once it is done, its summary."""
    worker = worker_of(request)
    found = await worker.store.ask(worker.jobs.table.find, id) if JOB_ID.fullmatch(id) else None
    return _explained(request, _found(found))


@router.delete("/{id}", responses=documented(*_ONE_JOB))
async def cancel_job(request: Request, id: str, query: Annotated[CancelQuery, Query()]) -> Job:
    """Cancel a job that has not ended. `purge` also deletes any job's record and results."""
    found = await job(request, id)
    return _found(await worker_of(request).jobs.cancel(found.id, purge=query.purge))


@router.get(
    "/{id}/results",
    response_class=FileResponse,
    responses=_files(*_TABLE_TYPES.values()) | documented(*_DONE_JOB, errors.NoRoom),
)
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
        except PcirError as error:
            raise errors.NoRoom(str(error)) from None
    return FileResponse(
        table, media_type=_TABLE_TYPES[query.format], filename=f"{id}{table.suffix}"
    )


@router.get("/{id}/slides", responses=documented(*_DONE_JOB))
async def job_worklist(request: Request, id: str) -> WorklistAnswer:
    """List a job's slides, the most suspicious first. A job of patches has none."""
    _, files = await _done(request, id)
    entries = await asyncio.to_thread(read_worklist, files)
    return WorklistAnswer(slides=[{"index": at, **entry} for at, entry in enumerate(entries)])


@router.get("/{id}/slides/{index}", responses=documented(*_DONE_JOB))
async def job_slide(request: Request, id: str, index: SlideIndex) -> dict[str, Any]:
    """Give a slide's summary.json, with `has_pixels` and, if it has none, `pixels_message`."""
    slide = await _slide(request, id, index)
    return {"index": index, **await asyncio.to_thread(slide.describe)}


@router.get(
    "/{id}/slides/{index}/files/{name}",
    response_class=FileResponse,
    responses=_files(*_FILE_TYPES.values()) | documented(*_DONE_JOB),
)
async def job_slide_file(
    request: Request, id: str, index: SlideIndex, name: SlideFile
) -> FileResponse:
    """Give a file of a slide's results. heatmap.png shows tissue, so it goes with an upload."""
    slide = await _slide(request, id, index)
    if slide.folder is None or (name == "heatmap.png" and slide.job.are_slides_deleted):
        raise errors.NotFound(slide.why_no_pixels())
    if not await asyncio.to_thread((slide.folder / name).is_file):
        raise errors.NotFound(f"The slide's {name} is gone.")
    media_type = _FILE_TYPES[name.rpartition(".")[2]]
    return FileResponse(slide.folder / name, headers=_NOT_STORED, media_type=media_type)


@router.get(
    "/{id}/slides/{index}/region",
    response_class=Response,
    responses=_files("image/jpeg") | documented(*_DONE_JOB, errors.UnreadableImage),
)
async def job_slide_region(
    request: Request, id: str, index: SlideIndex, query: Annotated[RegionQuery, Query()]
) -> Response:
    """Give a part of a slide as a JPEG, for as long as the server has its pixels."""
    worker, slide = worker_of(request), await _slide(request, id, index)
    box = Box(query.x, query.y, query.width, query.height)

    def read() -> bytes:
        worker.deployments.current.batcher.give_way()
        if reason := slide.why_no_pixels():
            raise errors.NotFound(reason)
        width, height = slide.summary["bounds"]["width"], slide.summary["bounds"]["height"]
        if box.x + box.width > width or box.y + box.height > height:
            raise errors.InvalidParameter(f"The box leaves the slide, which is {width}×{height}.")
        try:
            return worker.jobs.viewer.region(slide, box, query.size)
        except InputError as error:
            raise errors.UnreadableImage(slide.files.as_uploaded(str(error))) from None

    picture = await asyncio.wrap_future(worker.jobs.viewer_threads.submit(read))
    return Response(picture, headers=_NOT_STORED, media_type="image/jpeg")


async def _done(request: Request, id: str) -> tuple[Job, JobFiles]:
    found = await job(request, id)
    if found.state != "done":
        raise errors.Conflict(f"The job is {found.state}. Only one that is done has results.")
    files = worker_of(request).jobs.files(id)
    if not await asyncio.to_thread(files.results("csv").is_file):
        raise errors.NotFound("The results are gone. All replicas need the same --job-folder.")
    return found, files


async def _slide(request: Request, id: str, index: int) -> ScoredSlide:
    done, files = await _done(request, id)
    roots = worker_of(request).settings.job_roots
    return await asyncio.to_thread(ScoredSlide.read, done, files, index, roots)


def _found(job: Job | None) -> Job:
    if job is None:
        raise errors.NotFound("No such job. GET /v1/jobs lists those that are kept.")
    return job


def _explained(request: Request, job: Job) -> Job:
    served = worker_of(request).deployments.current.revision
    if job.state == "queued" and job.revision not in (None, served):
        job.message = f"It waits for a server of revision {job.revision}. This one has {served}."
    return job
