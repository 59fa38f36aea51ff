"""From a request to a queued job."""

import asyncio
import os
import uuid
from pathlib import Path

from fastapi import Request
from pydantic import ValidationError

from pcir_serving import errors
from pcir_serving.api.uploads import arriving
from pcir_serving.jobs.archives import is_archive
from pcir_serving.jobs.sources import AllowedRoots
from pcir_serving.schemas import Job, JobOptions, JobPath, JobRequest
from pcir_serving.settings import MIB, Settings
from pcir_serving.worker import Worker

_MAX_UPLOADS = 4  # At once, to one worker. They are not yet jobs, so nothing else bounds them.
_MAX_JSON_BYTES = MIB // 16
_BODIES = 'Send a zip, tar or tar.gz as the whole body, or {"path": ...} as application/json.'


async def submit(request: Request, options: JobOptions, worker: Worker) -> Job:
    queue, job = worker.jobs, uuid.uuid4().hex
    files = queue.files(job)
    is_json = request.headers.get("content-type", "").lower().startswith("application/json")
    path = await _read_path(request, worker.settings) if is_json else None
    await queue.ask(queue.table.check_room)
    try:
        try:
            await asyncio.to_thread(files.create)
            if path is None:
                await _receive_archive(request, files.upload, worker)
        except OSError as error:
            raise errors.NoRoom(f"The job cannot be stored: {error.strerror}.") from None
        order = JobRequest(path=path, **options.model_dump())
        model = worker.deployments.current.scorer.bundle.model
        added = await queue.ask(queue.table.add, job, order, model)
    except BaseException:
        await asyncio.to_thread(files.remove)
        raise
    queue.wake()
    return added


async def _read_path(request: Request, settings: Settings) -> str:
    body = b"".join([chunk async for chunk in arriving(request, _MAX_JSON_BYTES, settings)])
    try:
        given = JobPath.model_validate_json(body).path
    except ValidationError as error:
        fault = error.errors()[0]
        where = "".join(f"{str(name)[:50]}: " for name in fault["loc"])
        raise errors.MalformedBody(f"{where}{fault['msg']}. {_BODIES}") from None
    return await asyncio.to_thread(_allowed, given, settings)


def _allowed(given: str, settings: Settings) -> str:
    if not settings.job_roots:
        raise errors.Forbidden("This server has no --job-roots to read. Upload an archive.")
    path = settings.job_roots[0] / given
    # The answer is the same whether or not there is anything at a path outside.
    if "://" in given or AllowedRoots(settings.job_roots).admit(path) is None:
        raise errors.Forbidden(f"{given[:200]!r} is outside this server's --job-roots.")
    if not os.path.exists(path):  # noqa: PTH110 - Path's own raises for too long a name.
        raise errors.InvalidParameter(f"{given[:200]!r} does not exist on the server.")
    return str(path)


async def _receive_archive(request: Request, target: Path, worker: Worker) -> None:
    queue, settings = worker.jobs, worker.settings
    if queue.uploads >= _MAX_UPLOADS:
        raise errors.TooManyJobs(f"{queue.uploads} archives are arriving already. Try later.")
    queue.uploads += 1
    try:
        start = b""
        with await asyncio.to_thread(target.open, "xb") as file:
            async for chunk in arriving(request, settings.max_job_bytes, settings):
                start += chunk[: 512 - len(start)]
                if len(start) == 512 and not is_archive(start):
                    break
                await asyncio.to_thread(file.write, chunk)
            if not is_archive(start):
                raise errors.MalformedBody(f"The body is not an archive. {_BODIES}")
            await asyncio.to_thread(file.flush)
            await asyncio.to_thread(os.fsync, file.fileno())
    finally:
        queue.uploads -= 1
