"""`/v1/jobs`: submit, follow and cancel jobs, and fetch their results, slides and pixels."""

import asyncio
import os
import shutil
import uuid
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any, Literal

from fastapi import Query, Request, Response
from fastapi.responses import FileResponse
from pydantic import BaseModel, Field, NonNegativeInt

from pcir.errors import InputError
from pcir.slides.sources import SLIDE_SUFFIXES
from pcir_serving import errors
from pcir_serving.api.app import OCTETS, route
from pcir_serving.api.slides import add_slide_routes, only_own
from pcir_serving.api.uploads import arriving, read_json
from pcir_serving.jobs.archives import is_archive
from pcir_serving.jobs.confinement import AllowedRoots
from pcir_serving.jobs.files import JOB_ID, JobFiles
from pcir_serving.jobs.schemas import Job, JobList, JobOptions, JobRequest, in_job_terms
from pcir_serving.jobs.slides import ScoredSlide, job_rows
from pcir_serving.settings import MIB, Settings
from pcir_serving.worker import caller_of, worker_of

_Format = Literal["csv", "parquet"]
_TABLE_TYPES = {"csv": "text/csv", "parquet": "application/vnd.apache.parquet"}
_MAX_UPLOADS = 4  # At once, to one worker. They are not yet jobs, so nothing else bounds them.
_MAX_JSON_BYTES = MIB // 16
_START_BYTES = 512
_FULL, _NOT_DONE = (errors.TooManyJobs, errors.NoRoom), (errors.Conflict, errors.NoRoom)
_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_BODIES = (
    'Send a zip, tar or tar.gz, or one slide, as the whole body, or {"path": ...} as '
    "application/json. A region in PNG or JPEG needs the option slide_mpp."
)


class JobPath(BaseModel, extra="forbid"):
    """A job's data on the server."""

    path: str = Field(
        min_length=1,
        max_length=4096,
        pattern=r"^[^\x00-\x1f\x7f]*$",
        description="A folder, manifest, image or slide: absolute, or from the first job root.",
    )


@route("POST /v1/jobs", "score", status_code=202, body=JobPath, takes=OCTETS, raises=_FULL)
async def submit_job(
    request: Request, response: Response, options: Annotated[JobOptions, Query()]
) -> Job:
    """Queue a job for a zip or tar of patches or slides, one slide, or a path on the server."""
    worker = worker_of(request)
    queue, settings, job = worker.jobs, worker.settings, uuid.uuid4().hex
    files = queue.files(job)
    try:
        options.declared()
    except InputError as error:
        raise errors.InvalidParameter(in_job_terms(str(error))) from None
    asked = JobRequest(**dict(options), keep_pixels_hours=settings.keep_pixels_hours)
    if request.headers.get("content-type", "").lower().startswith("application/json"):
        try:
            given = (await read_json(request, JobPath, _MAX_JSON_BYTES)).path
        except errors.InvalidParameter as error:
            raise errors.MalformedBody(f"{error} {_BODIES}") from None
        asked.path = await asyncio.to_thread(_allowed, given, settings)
    await worker.store.ask(queue.table.check_room)
    try:
        try:
            await asyncio.to_thread(files.root.mkdir, mode=0o700, parents=True, exist_ok=True)
            await asyncio.to_thread(files.scratch.mkdir, parents=True)
            if asked.path is None:
                asked.slide_file = await _receive(request, options, files.upload)
        except OSError as error:
            raise errors.NoRoom(f"The job cannot be stored: {error.strerror}.") from None
        if asked.slide_file:
            asked.kind = "slides"
        response.headers["Location"] = f"/v1/jobs/{job}"
        return await queue.add(job, caller_of(request).name, asked)
    except BaseException:
        # This takes no lock, which a full disk might refuse.
        await asyncio.to_thread(shutil.rmtree, files.folder, ignore_errors=True)
        raise


@route("GET /v1/jobs", "score")
async def jobs(request: Request) -> JobList:
    """List the jobs that are kept, newest first. A `score` key sees only its own."""
    worker, owner = worker_of(request), only_own(request)
    found = reversed(await worker.store.ask(worker.jobs.table.oldest_first))
    return JobList(
        jobs=[_explained(request, each) for each in found if owner in (None, each.owner)],
        keep_pixels_hours=worker.settings.keep_pixels_hours,
    )


@route("GET /v1/jobs/{id}", "score")
async def job(request: Request, id: str) -> Job:
    """Give one job's progress and, once it is done, its summary."""
    worker = worker_of(request)
    found = await worker.store.ask(worker.jobs.table.find, id) if JOB_ID.fullmatch(id) else None
    if found is None or only_own(request) not in (None, found.owner):
        raise errors.NotFound("No such job is kept.")
    return _explained(request, found)


@route("DELETE /v1/jobs/{id}", "score")
async def cancel_job(request: Request, id: str, purge: bool = False) -> Job:
    """Cancel one's own job. With `purge`, an admin deletes a job and all but its worklist rows."""
    worker, caller, found = worker_of(request), caller_of(request), await job(request, id)
    if (purge or found.owner != caller.name) and not caller.may("admin"):
        raise errors.Forbidden("Only an admin may delete a job, or cancel someone else's.")
    ended = await worker.jobs.cancel(found.id, purge=purge)
    await worker.audit.log("purge" if purge else "cancel", caller.name, job=found.id)
    return ended or found


@route("GET /v1/jobs/{id}/results", "score", gives=[*_TABLE_TYPES.values()], raises=_NOT_DONE)
async def job_results(request: Request, id: str, format: _Format = "csv") -> FileResponse:
    """Give a row for each patch, as `pcir score` writes them, or the worklist of the slides."""
    done, files = await _done(request, id)
    table = files.results(format)
    if format == "parquet":
        if done.kind == "slides":
            raise errors.InvalidParameter("A worklist comes as CSV, or as JSON from ../slides.")
        try:
            await asyncio.to_thread(files.make_parquet)
        except OSError as error:
            raise errors.NoRoom(f"No Parquet file can be written: {error.strerror}.") from None
    return FileResponse(table, media_type=_TABLE_TYPES[format], filename=f"{id}.{format}")


@route("GET /v1/jobs/{id}/slides", "score", raises=[errors.Conflict])
async def job_worklist(request: Request, id: str) -> dict[Literal["slides"], list[dict[str, Any]]]:
    """List the rows of a job's worklist.csv, each with its `index`."""
    _, files = await _done(request, id)
    rows = await asyncio.to_thread(job_rows, files)
    return {"slides": [{"index": at, **row} for at, row in enumerate(rows)]}


async def job_slide(request: Request, id: str, index: NonNegativeInt) -> ScoredSlide:
    """Find the results of one of a job's slides."""
    done, files = await _done(request, id)
    if index >= len(rows := await asyncio.to_thread(job_rows, files)):
        raise errors.NotFound(f"No such slide. The job has {len(rows)}, from index 0.")
    row, roots = {"index": index, **rows[index]}, worker_of(request).settings.job_roots
    folder = files.slides / row["folder"] if row["folder"] else None
    return await asyncio.to_thread(ScoredSlide, row, folder, done, files, roots)


add_slide_routes("/v1/jobs/{id}/slides/{index}", job_slide)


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


def _allowed(given: str, settings: Settings) -> str:
    if not settings.job_roots:
        raise errors.Forbidden("This server has no --job-roots to read. Upload the files.")
    path = settings.job_roots[0] / given
    # The answer is the same whether or not there is anything at a path outside.
    if "://" in given or not AllowedRoots(settings.job_roots).allows(path):
        raise errors.Forbidden(f"{given[:200]!r} is outside this server's --job-roots.")
    if not os.path.exists(path):  # noqa: PTH110 - Path's own raises for too long a name.
        raise errors.InvalidParameter(f"{given[:200]!r} does not exist on the server.")
    return str(path)


async def _receive(request: Request, options: JobOptions, target: Path) -> str | None:
    """Save the body. If it is one slide and no archive, return a name for its file."""
    queue, settings = worker_of(request).jobs, worker_of(request).settings
    if queue.uploads >= _MAX_UPLOADS:
        raise errors.TooManyJobs(f"{queue.uploads} uploads are arriving already. Try later.")
    queue.uploads += 1
    try:
        start = b""
        with await asyncio.to_thread(target.open, "xb") as file:
            async for chunk in arriving(request, int(settings.max_job_mib * MIB), settings):
                if len(start) < _START_BYTES:
                    start += chunk[: _START_BYTES - len(start)]
                    if len(start) == _START_BYTES:
                        _slide_file(start, options)  # Refuse a wrong body before all is sent.
                await asyncio.to_thread(file.write, chunk)
            await asyncio.to_thread(file.flush)
            await asyncio.to_thread(os.fsync, file.fileno())
        return _slide_file(start, options)
    finally:
        queue.uploads -= 1


def _slide_file(start: bytes, options: JobOptions) -> str | None:
    """Name a body that is one slide, return None for an archive, and refuse any other."""
    if is_archive(start):
        return None
    suffix = ".dcm" if start[128:132] == b"DICM" else ".tiff" if start.startswith(_TIFF) else None
    is_slide = suffix or (start and (options.kind == "slides" or options.slide_mpp))
    if options.kind == "patches" or not is_slide:
        raise errors.MalformedBody(f"The body is not an archive or a slide. {_BODIES}")
    # A relative name keeps its folders, which may be all that tells one case's HE.tif from another.
    given = PureWindowsPath(options.name)
    parts = [given.name] if given.anchor else given.parts[-4:]
    safe = (part.encode()[-200:].decode(errors="ignore").lstrip(".") for part in parts)
    name = "/".join(filter(None, safe))
    has_suffix = Path(name).suffix.casefold() in SLIDE_SUFFIXES
    return name if has_suffix else f"{name or 'slide'}{suffix or '.png'}"
