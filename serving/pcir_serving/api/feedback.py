"""`/v1/feedback`: reviewers' labels in; measured error rates, or a manifest of the labels, out."""

import asyncio
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field, StringConstraints, field_validator

from pcir.batch.tables import csv_text
from pcir.data import meaning, site_name
from pcir_serving import errors
from pcir_serving.access import needs
from pcir_serving.api.uploads import read_json
from pcir_serving.monitoring.feedback import SiteFeedback, summarise
from pcir_serving.schemas import SiteName, SlideName
from pcir_serving.state.feedback import (
    Review,
    ReviewFilter,
    Sampling,
    add_reviews,
    count_reviews,
    read_reviews,
)
from pcir_serving.worker import worker_of

MAX_LABELS = 10_000
_MAX_BYTES = 8 * 2**20
_BODY = {
    "required": True,
    "content": {"application/json": {"schema": {"$ref": "#/components/schemas/Feedback"}}},
}

Revision = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{12}$")]

router = APIRouter(responses=errors.documented(errors.InvalidParameter, errors.StateUnavailable))


class Label(BaseModel):
    """A reviewer's label for a patch that the server has scored."""

    model_config = ConfigDict(extra="forbid")

    path: Annotated[str, StringConstraints(pattern=r"^[^\x00-\x1f\x7f]{1,4096}$")] = Field(
        description="Your own path or URL for the patch, since the server keeps no pixels."
    )
    label: bool = Field(description="True for anomalous. A manifest's label words also work.")
    is_anomaly: bool = Field(description="The verdict that the patch was given.")
    site: SiteName = ""
    slide: SlideName | None = None
    patient: SlideName | None = None
    revision: Revision | None = Field(default=None, description="Default: the one being served.")
    sampling: Sampling = Field(
        default="selected", description="`random` if it was drawn without regard to its verdict."
    )

    @field_validator("label", mode="before")
    @classmethod
    def _read_label_word(cls, label: Any) -> Any:
        if not isinstance(label, str):
            return label
        if (is_anomalous := meaning(label)) is None:
            raise ValueError("it is neither normal nor anomalous. Use true/false or normal/tumor")
        return is_anomalous


class Feedback(BaseModel):
    """The body of POST /v1/feedback."""

    model_config = ConfigDict(extra="forbid")

    labels: list[Label] = Field(min_length=1, max_length=MAX_LABELS)


class FeedbackReceipt(BaseModel):
    """How many labels were stored."""

    received: int
    replaced: int = Field(description="How many corrected an earlier label.")


class FeedbackQuery(BaseModel):
    """Which labels to take, and in what form."""

    model_config = ConfigDict(extra="forbid")

    site: SiteName | None = None
    revision: Revision | None = None
    sampling: Sampling | None = None
    format: Literal["json", "csv"] = Field(default="json", description="`csv` gives a manifest.")


class FeedbackAnswer(BaseModel):
    """An entry for each site, revision and kind of sampling that has labels."""

    sites: list[SiteFeedback]


@router.post(
    "/v1/feedback",
    openapi_extra={"requestBody": _BODY},
    responses=errors.documented(errors.MalformedBody, errors.SlowUpload, errors.TooManyBytes),
)
@needs("review")
async def add_feedback(request: Request) -> FeedbackReceipt:
    """Store reviewers' labels, all or none. A second label for a patch replaces the first."""
    worker = worker_of(request)
    labels = (await read_json(request, Feedback, _MAX_BYTES)).labels
    scorer = worker.deployments.current.scorer
    served = scorer.bundle.revision
    reviews = [
        Review(
            revision=label.revision or served,
            site=site_name(label.site),
            path=label.path,
            slide=label.slide or None,
            patient=label.patient or None,
            label=label.label,
            is_anomaly=label.is_anomaly,
            sampling=label.sampling,
            promised_rate=scorer.false_alarm_rate if label.revision in (None, served) else None,
        )
        for label in labels
    ]
    replaced = await worker.store.ask(add_reviews, worker.store, reviews)
    return FeedbackReceipt(received=len(reviews), replaced=replaced)


@router.get(
    "/v1/feedback", response_model=FeedbackAnswer, responses={200: {"content": {"text/csv": {}}}}
)
@needs("review")
async def feedback(
    request: Request, query: Annotated[FeedbackQuery, Query()]
) -> FeedbackAnswer | Response:
    """Measured error rates by site and revision, or the labels as a manifest."""
    store = worker_of(request).store
    wanted = ReviewFilter(query.site and site_name(query.site), query.revision, query.sampling)
    if query.format == "csv":
        reviews = await store.ask(read_reviews, store, wanted)
        return Response(await asyncio.to_thread(_manifest, reviews), media_type="text/csv")
    counts = await store.ask(count_reviews, store, wanted)
    return FeedbackAnswer(sites=await asyncio.to_thread(summarise, counts))


def _manifest(reviews: Iterable[Review]) -> str:
    """List each patch once, with its newest label under any revision."""
    newest = {(r.site, r.patient, r.slide, r.path): r for r in reviews}.values()
    rows = sorted(
        [r.path, r.site, r.slide or "", r.patient or "", str(int(r.label)), r.sampling]
        for r in newest
    )
    return "".join(csv_text(["path", "site", "slide", "patient", "label", "sampling"], rows))
