"""`/v1/worklist`: every slide that the server has scored, and its review."""

import asyncio
from datetime import date
from typing import Annotated, Literal

from fastapi import APIRouter, Path, Query, Request
from pydantic import BaseModel, Field

from pcir.data import site_name
from pcir_serving import errors
from pcir_serving.access import needs
from pcir_serving.api.slides import add_slide_routes, only_own
from pcir_serving.api.uploads import json_body, read_json
from pcir_serving.errors import documented
from pcir_serving.jobs.slides import ScoredSlide
from pcir_serving.jobs.worklist import kept_results, remove_slides
from pcir_serving.schemas import SiteName, SlideName
from pcir_serving.state.worklist import Backlog, Diagnosis, ListedSlide, WorklistFilter
from pcir_serving.worker import caller_of, worker_of

router = APIRouter(
    prefix="/v1/worklist",
    responses=documented(errors.NotFound, errors.InvalidParameter, errors.StateUnavailable),
)

_ID = r"^[0-9a-f]{32}$"
RowId = Annotated[str, Path(pattern=_ID)]
Revision = Annotated[str, Field(pattern=r"^[0-9a-f]{12}$")]


class Selection(BaseModel, extra="forbid"):
    """A part of the lab's traffic."""

    site: SiteName | None = None
    revision: Revision | None = None
    since: date | None = Field(default=None, description="The first day, in UTC.")
    until: date | None = Field(default=None, description="The last day.")

    def wanted(self) -> WorklistFilter:
        """Return the fields that filter rows."""
        given = self.model_dump(include=set(WorklistFilter._fields))
        return WorklistFilter(**given)._replace(site=self.site and site_name(self.site))


class PageQuery(Selection):
    """Which rows to list."""

    state: Literal["unreviewed", "reviewed", "drawn"] | None = Field(
        default=None, description="`drawn` gives the unreviewed slides of random draws."
    )
    job: SlideName | None = Field(default=None, description="The job that last scored them.")
    find: SlideName | None = Field(default=None, description="Part of an id or of a path.")
    order: Literal["rank", "reverse", "random"] = "rank"
    after: str | None = Field(default=None, pattern=_ID, description="The row to go on from.")
    limit: int = Field(default=100, ge=1, le=1000)


class DrawQuery(Selection):
    """Where to draw from."""

    size: int = Field(default=20, ge=1, le=500)


class Page(BaseModel):
    """Each revision's slides together, the newest revision and the most suspicious slide first."""

    slides: list[ListedSlide]
    next: str | None = Field(description="Give it as `after` for the next page. Null on the last.")


class BacklogAnswer(BaseModel):
    """What remains to be reviewed."""

    waiting: list[Backlog]


class DrawAnswer(BaseModel):
    """The rows that were drawn."""

    ids: list[str]


class NewReview(BaseModel, extra="forbid"):
    """A person's diagnosis of a whole slide."""

    diagnosis: Diagnosis
    note: str = Field(default="", max_length=2000)


@router.get("")
@needs("score")
async def worklist(request: Request, query: Annotated[PageQuery, Query()]) -> Page:
    """List the slides that have been scored, with their reviews. A `score` key sees its own."""
    worker, wanted = worker_of(request), query.wanted()._replace(owner=only_own(request))
    paging = query.limit + 1, query.order, query.after
    rows = await worker.store.ask(worker.jobs.worklist.page, wanted, *paging)
    has_more = len(rows) > query.limit and query.order != "random"
    return Page(slides=rows[: query.limit], next=rows[-2].id if has_more else None)


@router.get("/backlog")
@needs("score")
async def backlog(request: Request) -> BacklogAnswer:
    """Count the unreviewed slides, by site and verdict."""
    worker = worker_of(request)
    waiting = await worker.store.ask(worker.jobs.worklist.backlog, only_own(request))
    return BacklogAnswer(waiting=waiting)


@router.post("/draw", responses=documented(errors.Conflict))
@needs("review")
async def draw(request: Request, query: Annotated[DrawQuery, Query()]) -> DrawAnswer:
    """Draw slides at random. Once all are reviewed, they can set thresholds and measure rates."""
    worker = worker_of(request)
    ids = await worker.store.ask(worker.jobs.worklist.draw, query.wanted(), query.size)
    await worker.audit.log("draw", caller_of(request).name, rows=ids)
    return DrawAnswer(ids=ids)


@router.post(
    "/{id}/review",
    openapi_extra=json_body(NewReview),
    responses=documented(errors.MalformedBody, errors.SlowUpload, errors.TooManyBytes),
)
@needs("review")
async def review(request: Request, id: RowId) -> ListedSlide:
    """Record a slide's diagnosis, in place of any earlier one."""
    given = await read_json(request, NewReview, 2**16)
    return await _reviewed(request, id, given.diagnosis, given.note)


@router.delete("/{id}/review")
@needs("review")
async def withdraw_review(request: Request, id: RowId) -> ListedSlide:
    """Withdraw a review, so that the slide waits again."""
    return await _reviewed(request, id, None, "")


@router.delete("/{id}", status_code=204, responses=documented(errors.Conflict))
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
        ScoredSlide.read, vars(row), folder, job, files, worker.settings.job_roots
    )


add_slide_routes(router, "/{id}", worklist_slide)


async def _row(request: Request, id: str) -> ListedSlide:
    worker = worker_of(request)
    if row := await worker.store.ask(worker.jobs.worklist.find, id, only_own(request)):
        return row
    raise errors.NotFound("The worklist has no such slide.")


async def _reviewed(
    request: Request, id: str, diagnosis: Diagnosis | None, note: str
) -> ListedSlide:
    worker, by = worker_of(request), caller_of(request).name
    await worker.store.ask(worker.jobs.worklist.review, id, diagnosis, by, note)
    row = await _row(request, id)
    await _audit(request, "review", row, diagnosis=diagnosis)
    return row


async def _audit(request: Request, event: str, row: ListedSlide, **facts: object) -> None:
    names = {name: getattr(row, name) for name in ("id", "site", "patient", "slide", "revision")}
    await worker_of(request).audit.log(event, caller_of(request).name, **names, **facts)
