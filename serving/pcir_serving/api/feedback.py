"""`/v1/feedback`: patches' labels in; measured error rates, or a manifest of all reviews, out."""

import asyncio
from dataclasses import asdict
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Path, Query, Request, Response
from pydantic import BaseModel, Field, field_validator

from pcir.data import meaning, site_name
from pcir_serving import errors
from pcir_serving.access import needs
from pcir_serving.api.uploads import json_body, read_json
from pcir_serving.api.worklist import Revision, Selection
from pcir_serving.errors import documented
from pcir_serving.jobs.export import export
from pcir_serving.monitoring.feedback import SiteFeedback, summarise
from pcir_serving.schemas import SiteName, SlideName
from pcir_serving.state import feedback as stored
from pcir_serving.state.revisions import served_revisions
from pcir_serving.worker import caller_of, worker_of

MAX_LABELS = 10_000
_MAX_BYTES = 8 * 2**20
_EXPORT_SECONDS = 120

router = APIRouter(
    prefix="/v1/feedback", responses=documented(errors.InvalidParameter, errors.StateUnavailable)
)


class Label(BaseModel, extra="forbid", allow_inf_nan=False):
    """A reviewer's label for a patch or a tile. It says nothing of the slide's diagnosis."""

    path: str = Field(
        pattern=r"^[^\x00-\x1f\x7f]{1,4096}$",
        description="Your own path or URL for the patch, or SLIDE#xywh=X,Y,W,H for a tile.",
    )
    label: bool = Field(description="True for anomalous. A manifest's label words also work.")
    is_anomaly: bool = Field(description="The verdict that the patch was given.")
    site: SiteName = ""
    slide: SlideName | None = None
    patient: SlideName | None = None
    revision: Revision | None = Field(
        default=None, description="What gave the verdict. Needed once a second has been served."
    )
    sampling: Literal["selected", "random"] = Field(
        default="selected", description="`random` if it was drawn without regard to its verdict."
    )
    mpp: float | None = Field(
        default=None, gt=0, description="The file's µm per pixel. A patch's default is the model's."
    )
    image_id: SlideName | None = Field(
        default=None, description="Tells apart files of one path. For a tile, its worklist row."
    )

    @field_validator("label", mode="before")
    @classmethod
    def _read_label_word(cls, label: Any) -> Any:
        if not isinstance(label, str):
            return label
        if (is_anomalous := meaning(label)) is None:
            raise ValueError("it is neither normal nor anomalous. Use true/false or normal/tumor")
        return is_anomalous


class Feedback(BaseModel, extra="forbid"):
    """The body of POST /v1/feedback."""

    labels: list[Label] = Field(min_length=1, max_length=MAX_LABELS)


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


@router.post(
    "",
    openapi_extra=json_body(Feedback),
    responses=documented(errors.MalformedBody, errors.SlowUpload, errors.TooManyBytes),
)
@needs("review")
async def add_feedback(request: Request) -> FeedbackReceipt:
    """Store patches' labels, all or none. A second label for a patch replaces the first."""
    worker, given = worker_of(request), (await read_json(request, Feedback, _MAX_BYTES)).labels
    scorer, store = worker.deployments.current.scorer, worker.store
    bundle = scorer.bundle
    served = await store.ask(served_revisions, store, bundle.revision, scorer.false_alarm_rate)
    if len(served) > 1 and not all(label.revision for label in given):
        raise errors.InvalidParameter(
            f"{len(served)} revisions have been served, so each label needs the `revision` that "
            "gave its verdict. It is in the answer that held the verdict."
        )
    labels = []
    for label in given:
        is_patch = "#xywh=" not in label.path and label.revision in (None, bundle.revision)
        defaults = {"revision": bundle.revision, "mpp": bundle.metadata.mpp if is_patch else None}
        facts = {name: value or defaults.get(name) for name, value in label}
        facts |= {"site": site_name(label.site), "label": label.label}
        labels.append(stored.Label(**facts | {"is_anomaly": label.is_anomaly}))
    limits = bundle.calibration.sites, worker.settings.max_sites
    replaced = await store.ask(stored.add_labels, store, labels, *limits)
    await worker.audit.log("label", caller_of(request).name, map(_audited, labels))
    return FeedbackReceipt(received=len(labels), replaced=replaced, ids=[one.id for one in labels])


@router.get("", response_model=FeedbackAnswer, responses={200: {"content": {"text/csv": {}}}})
@needs("review")
async def feedback(
    request: Request, query: Annotated[FeedbackQuery, Query()]
) -> FeedbackAnswer | Response:
    """Give measured error rates, or all diagnoses and labels as a manifest."""
    worker, wanted = worker_of(request), query.wanted()
    store, kinds = worker.store, stored.sampled_as(query.sampling)
    if query.format == "csv":
        folder = worker.settings.job_files
        text = await store.ask(export, store, folder, wanted, kinds, seconds=_EXPORT_SECONDS)
        await worker.audit.log("export", caller_of(request).name, **query.model_dump(mode="json"))
        return Response(text, media_type="text/csv")
    measured = []
    for count, unit in (stored.count_labels, "patches"), (stored.count_diagnoses, "slides"):
        counts = [one for one in await store.ask(count, store, wanted) if one.sampling in kinds]
        measured.append(await asyncio.to_thread(summarise, counts, unit))
    return FeedbackAnswer(sites=measured[0], slides=measured[1])


@router.get("/labels")
@needs("review")
async def labels(request: Request, query: Annotated[LabelsQuery, Query()]) -> list[dict[str, Any]]:
    """List patches' labels, oldest first, each with its `id`."""
    store = worker_of(request).store
    found = await store.ask(stored.read_labels, store, query.wanted(), query.slide)
    return [{"id": label.id, **asdict(label)} for label in found]


@router.delete("/{id}", status_code=204, responses=documented(errors.NotFound))
@needs("review")
async def withdraw_label(request: Request, id: Annotated[str, Path(max_length=64)]) -> None:
    """Withdraw a label."""
    worker = worker_of(request)
    if not (label := await worker.store.ask(stored.withdraw_label, worker.store, id)):
        raise errors.NotFound("No such label is stored.")
    await worker.audit.log("withdraw", caller_of(request).name, **_audited(label))


def _audited(label: stored.Label) -> dict[str, Any]:
    names = "id", "site", "patient", "slide", "revision", "label", "sampling"
    return {name: getattr(label, name) for name in names}
