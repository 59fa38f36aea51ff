"""What a caller asks of a job, and what is answered and stored."""

from datetime import UTC, datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from pcir.batch import BatchSummary
from pcir.drift import DriftReport
from pcir_serving.schemas import JobState, SiteName, SlideName
from pcir_serving.settings import flag

Kind = Literal["patches", "slides"]
UNFINISHED = ("queued", "running")


class JobOptions(BaseModel):
    """The query of `POST /v1/jobs`."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    site: SiteName = Field(default="", description="For all of the data, whatever it says.")
    layout: SlideName = Field(default="", description="A folder's levels, as in `site/slide`.")
    kind: Literal["auto", Kind] = Field(default="auto", description="What the data holds.")
    name: SlideName = Field(default="", description="The uploaded file's name, to show.")
    slide_mpp: float | None = Field(
        default=None, gt=0, description="The slides' µm per pixel, in place of their files'."
    )
    model_mpp: float | None = Field(
        default=None, gt=0, description="The model's µm per pixel, in place of the bundle's."
    )


def in_job_terms(message: str) -> str:
    """Reword a message for the command line, so that it names a job's parameters."""
    for name in ("layout", "slide_mpp", "model_mpp"):
        message = message.replace(flag(name), f"the parameter {name}")
    return message


class JobRequest(JobOptions):
    """What was asked for, as it is stored.

    Attributes:
        path: The data on the server. With none, the data is the upload.
        slide_file: The name to give an upload that is one slide, and no archive.
        keep_pixels_hours: The setting of the server that took the upload.
    """

    path: str | None = None
    slide_file: str | None = None
    keep_pixels_hours: float = 0


class DataReport(BaseModel):
    """How a job's data was read."""

    kind: Kind | None = Field(default=None, description="Null until the data has been opened.")
    description: str | None = Field(default=None, description="How the data was read.")
    skipped: dict[str, int] = Field(default={}, description="Files passed over, by reason.")


class SlidesSummary(BaseModel):
    """What a job of slides comes to."""

    slides: int
    resumed: int = Field(description="Slides that an interrupted attempt had already scored.")
    quality: dict[str, int] = Field(description="How many slides have each quality verdict.")
    drift: dict[str, DriftReport] = Field(description="By site, over these slides alone.")


class Job(DataReport):
    """A job and its progress."""

    id: str
    state: JobState
    name: str | None = Field(description="The upload's name, or the path on the server.")
    model: str = Field(description="The SHA-256 of the graph that scores all of it.")
    revision: str | None = Field(description="Null if it ended before revisions were recorded.")
    created: datetime
    ended: datetime | None
    total: int | None = Field(description="Its patches or slides; null until they are counted.")
    done: int = Field(description="Those that are scored and saved.")
    summary: BatchSummary | SlidesSummary | None = Field(description="Once it is done.")
    message: str | None = Field(description="Why it failed, or what it is waiting for.")
    pixels_kept_until: datetime | None = Field(
        description="When the uploaded slides of a job that is done are, or were, deleted."
    )

    @property
    def needs_upload(self) -> bool:
        """Whether what was uploaded must still be kept."""
        until = self.pixels_kept_until
        return self.state in UNFINISHED or (until is not None and until > datetime.now(UTC))

    @property
    def are_slides_deleted(self) -> bool:
        """Whether its slides were uploaded, and their time is up."""
        return self.pixels_kept_until is not None and not self.needs_upload


class JobList(BaseModel):
    """Jobs, newest first."""

    jobs: list[Job]
