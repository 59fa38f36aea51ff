"""`/v1/worklist`: every slide that the server has scored, and its review."""

import asyncio
from typing import Annotated, Literal

from fastapi import Path, Query, Request
from pydantic import BaseModel, Field

from pcir_serving import errors
from pcir_serving.api.app import route
from pcir_serving.api.slides import add_slide_routes, only_own
from pcir_serving.api.uploads import read_json
from pcir_serving.jobs.slides import ScoredSlide, kept_results, remove_slides
from pcir_serving.state import worklist as stored
from pcir_serving.worker import caller_of, worker_of

RowId = Annotated[str, Path(pattern=stored.ROW_ID)]


class DrawQuery(stored.Selection):
    """Where to draw from."""

    size: int = Field(default=20, ge=1, le=500)


class NewReview(BaseModel, extra="forbid"):
    """A person's diagnosis of a whole slide."""

    diagnosis: stored.Diagnosis
    note: str = Field(default="", max_length=2000)


@route("GET /v1/worklist", "score", raises=[errors.NotFound])
async def worklist(request: Request, query: Annotated[stored.PageQuery, Query()]) -> stored.Page:
    """List the slides that have been scored, with their reviews. A `score` key sees its own."""
    worker = worker_of(request)
    return await worker.store.ask(worker.jobs.worklist.page, query, only_own(request))


@route("GET /v1/worklist/backlog", "score")
async def backlog(request: Request) -> dict[Literal["waiting"], list[stored.Backlog]]:
    """Count the unreviewed slides, by site and verdict."""
    worker = worker_of(request)
    return {"waiting": await worker.store.ask(worker.jobs.worklist.backlog, only_own(request))}


@route("POST /v1/worklist/draw", "review", raises=[errors.Conflict])
async def draw(request: Request, query: Annotated[DrawQuery, Query()]) -> dict[str, list[str]]:
    """Draw slides at random, and give their `ids`. Once all are reviewed, they are unbiased."""
    worker = worker_of(request)
    ids = await worker.store.ask(worker.jobs.worklist.draw, query, query.size)
    await worker.audit.log("draw", caller_of(request).name, rows=ids)
    return {"ids": ids}


@route("POST /v1/worklist/{id}/review", "review", body=NewReview)
async def review(request: Request, id: RowId) -> stored.ListedSlide:
    """Record a slide's diagnosis, in place of any earlier one."""
    given = await read_json(request, NewReview, 2**16)
    return await _reviewed(request, id, given.diagnosis, given.note)


@route("DELETE /v1/worklist/{id}/review", "review")
async def withdraw_review(request: Request, id: RowId) -> stored.ListedSlide:
    """Withdraw a review, so that the slide waits again."""
    return await _reviewed(request, id, None, "")


@route("DELETE /v1/worklist/{id}", "admin", status_code=204, raises=[errors.Conflict])
async def delete_slide(request: Request, id: RowId, force: bool = False) -> None:
    """Delete a slide's row and results. An unreviewed one needs `force`."""
    worker, row = worker_of(request), await _row(request, id)
    if not (row.review or force):
        raise errors.Conflict("Nobody has reviewed this slide. Review it, or send force=true.")
    await worker.store.ask(remove_slides, worker.jobs.worklist, worker.jobs.folder(), [id])
    await _audit(request, "purge", row)


async def worklist_slide(request: Request, id: RowId) -> ScoredSlide:
    """Find a row's results."""
    worker, row = worker_of(request), await _row(request, id)
    job, files = await worker.store.ask(worker.jobs.table.find, row.job), worker.jobs.files(row.job)
    folder = kept_results(files.root, id) if row.folder else None
    return await asyncio.to_thread(
        ScoredSlide, vars(row), folder, job, files, worker.settings.job_roots
    )


add_slide_routes("/v1/worklist/{id}", worklist_slide)


async def _row(request: Request, id: str) -> stored.ListedSlide:
    worker = worker_of(request)
    if row := await worker.store.ask(worker.jobs.worklist.find, id, only_own(request)):
        return row
    raise errors.NotFound("The worklist has no such slide.")


async def _reviewed(
    request: Request, id: str, diagnosis: stored.Diagnosis | None, note: str
) -> stored.ListedSlide:
    worker, by = worker_of(request), caller_of(request).name
    await worker.store.ask(worker.jobs.worklist.review, id, diagnosis, by, note)
    row = await _row(request, id)
    await _audit(request, "review", row, diagnosis=diagnosis)
    return row


async def _audit(request: Request, event: str, row: stored.ListedSlide, **facts: object) -> None:
    names = {name: getattr(row, name) for name in ("id", "site", "patient", "slide", "revision")}
    await worker_of(request).audit.log(event, caller_of(request).name, **names, **facts)
