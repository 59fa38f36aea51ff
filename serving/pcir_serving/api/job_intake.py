"""From a request to a queued job: an archive, one slide, or a path on the server."""

import asyncio
import os
import uuid
from pathlib import Path, PureWindowsPath

from fastapi import Request
from pydantic import BaseModel, ConfigDict, Field

from pcir.errors import InputError
from pcir.slides.sources import SLIDE_SUFFIXES
from pcir_serving import errors
from pcir_serving.api.uploads import arriving, read_json
from pcir_serving.jobs.archives import is_archive
from pcir_serving.jobs.confinement import AllowedRoots
from pcir_serving.jobs.schemas import Job, JobOptions, JobRequest, in_job_terms
from pcir_serving.settings import MIB, Settings
from pcir_serving.worker import Worker, caller_of

_MAX_UPLOADS = 4  # At once, to one worker. They are not yet jobs, so nothing else bounds them.
_MAX_JSON_BYTES = MIB // 16
_START_BYTES = 512
_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_BODIES = (
    'Send a zip, tar or tar.gz, or one slide, as the whole body, or {"path": ...} as '
    "application/json. A region in PNG or JPEG needs the option slide_mpp."
)


class JobPath(BaseModel):
    """A job's data on the server."""

    model_config = ConfigDict(extra="forbid")

    path: str = Field(
        min_length=1,
        max_length=4096,
        pattern=r"^[^\x00-\x1f\x7f]*$",
        description="A folder, manifest, image or slide: absolute, or from the first job root.",
    )


async def submit(request: Request, options: JobOptions, worker: Worker) -> Job:
    """Store a request's data and queue its job. A refusal leaves nothing behind."""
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
            await asyncio.to_thread(files.create)
            if asked.path is None:
                asked.slide_file = await _receive(request, options, files.upload, worker)
        except OSError as error:
            raise errors.NoRoom(f"The job cannot be stored: {error.strerror}.") from None
        if asked.slide_file:
            asked.kind = "slides"
        return await queue.add(job, caller_of(request).name, asked)
    except BaseException:
        await asyncio.to_thread(files.remove)
        raise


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


async def _receive(
    request: Request, options: JobOptions, target: Path, worker: Worker
) -> str | None:
    """Save the body. If it is one slide and no archive, return a name for its file."""
    queue, settings = worker.jobs, worker.settings
    if queue.uploads >= _MAX_UPLOADS:
        raise errors.TooManyJobs(f"{queue.uploads} uploads are arriving already. Try later.")
    queue.uploads += 1
    try:
        start = b""
        with await asyncio.to_thread(target.open, "xb") as file:
            async for chunk in arriving(request, settings.max_job_bytes, settings):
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
