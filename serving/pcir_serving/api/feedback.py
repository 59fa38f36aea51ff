"""`/v1/feedback`: patches' labels in; measured error rates, or a manifest of all reviews, out."""

import asyncio
from typing import Annotated, Any, Literal, get_args

from fastapi import Path, Query, Request, Response
from pydantic import BaseModel, Field

from pcir_serving import errors
from pcir_serving.api.app import route
from pcir_serving.api.uploads import read_json
from pcir_serving.jobs.export import export
from pcir_serving.monitoring.feedback import SiteFeedback, summarise
from pcir_serving.schemas import SlideName
from pcir_serving.state import feedback as stored
from pcir_serving.state.worklist import Selection
from pcir_serving.worker import caller_of, worker_of

MAX_LABELS = 10_000
_MAX_BYTES = 8 * 2**20
_EXPORT_SECONDS = 120


class Feedback(BaseModel, extra="forbid"):
    """The body of POST /v1/feedback."""

    labels: list[stored.Label] = Field(min_length=1, max_length=MAX_LABELS)


class FeedbackReceipt(BaseModel):
    """How many labels were stored."""

    received: int
    replaced: int = Field(description="How many corrected an earlier label.")
    ids: list[str] = Field(description="One for each label, by which it can be withdrawn.")


class FeedbackQuery(Selection):
    """Which reviews to take, and in what form. A period is of a slide's scoring, or of a label."""

    sampling: stored.Sampling | None = Field(default=None, description="`random` takes `complete`.")
    format: Literal["json", "csv"] = Field(default="json", description="`csv` gives a manifest.")


class LabelsQuery(Selection):
    """Which labels to list."""

    slide: SlideName | None = None


class FeedbackAnswer(BaseModel):
    """An entry for each site, revision and kind of sampling."""

    sites: list[SiteFeedback] = Field(description="From the labels of patches and tiles.")
    slides: list[SiteFeedback] = Field(description="From the reviews of slides with a verdict.")


@route("POST /v1/feedback", "review", body=Feedback)
async def add_feedback(request: Request) -> FeedbackReceipt:
    """Store patches' labels, all or none. A second label for a patch replaces the first."""
    worker, labels = worker_of(request), (await read_json(request, Feedback, _MAX_BYTES)).labels
    scorer, store = worker.deployments.current.scorer, worker.store
    replaced = await store.ask(stored.add_labels, store, labels, scorer, worker.settings.max_sites)
    await worker.audit.log("label", caller_of(request).name, map(_audited, labels))
    return FeedbackReceipt(received=len(labels), replaced=replaced, ids=[one.id for one in labels])


@route("GET /v1/feedback", "review", response_model=FeedbackAnswer, gives=["text/csv"])
async def feedback(request: Request, query: Annotated[FeedbackQuery, Query()]) -> Any:
    """Give measured error rates, or all diagnoses and labels as a manifest."""
    worker, store = worker_of(request), worker_of(request).store
    kinds = [query.sampling] if query.sampling else [*get_args(stored.Sampling)]
    kinds += ["complete"] if "random" in kinds else []  # Neither was chosen by score.
    if query.format == "csv":
        folder = worker.settings.job_files
        text = await store.ask(export, store, folder, query, kinds, seconds=_EXPORT_SECONDS)
        await worker.audit.log("export", caller_of(request).name, **query.model_dump(mode="json"))
        return Response(text, media_type="text/csv")
    measured = []
    for count, unit in (stored.count_labels, "patches"), (stored.count_diagnoses, "slides"):
        counts = [one for one in await store.ask(count, store, query) if one.sampling in kinds]
        measured.append(await asyncio.to_thread(summarise, counts, unit))
    return FeedbackAnswer(sites=measured[0], slides=measured[1])


@route("GET /v1/feedback/labels", "review")
async def labels(request: Request, query: Annotated[LabelsQuery, Query()]) -> list[dict[str, Any]]:
    """List patches' labels, oldest first, each with its `id`."""
    store = worker_of(request).store
    found = await store.ask(stored.read_labels, store, query, query.slide)
    return [{"id": label.id, **dict(label)} for label in found]


@route("DELETE /v1/feedback/{id}", "review", status_code=204)
async def withdraw_label(
    request: Request, id: Annotated[str, Path(pattern="^[0-9a-f]{64}$")]
) -> None:
    """Withdraw a label."""
    worker = worker_of(request)
    if not (label := await worker.store.ask(stored.withdraw_label, worker.store, id)):
        raise errors.NotFound("No such label is stored.")
    await worker.audit.log("withdraw", caller_of(request).name, **_audited(label))


def _audited(label: stored.Label) -> dict[str, Any]:
    names = "id", "site", "patient", "slide", "revision", "label", "sampling"
    return {name: getattr(label, name) for name in names}
