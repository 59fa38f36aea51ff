"""What a caller asks of a job, and what is answered and stored."""

import re
from datetime import UTC, datetime
from typing import Literal

from pydantic import BaseModel, Field

from pcir.batch import BatchSummary
from pcir.data import Declared
from pcir.drift import DriftReport
from pcir_serving.schemas import JobState, SiteName, SlideName

Kind = Literal["patches", "slides"]
UNFINISHED = ("queued", "running")
SETTLING_MINUTES = 10


class JobOptions(BaseModel, extra="forbid", allow_inf_nan=False):
    """The query of `POST /v1/jobs`."""

    site: SiteName = Field(default="", description="For all of the data, whatever it says.")
    layout: SlideName = Field(default="", description="A folder's levels, as in `site/slide`.")
    columns: SlideName = Field(default="", description="A table's headings, as in `site=lab`.")
    encoding: SlideName = Field(default="", description="A table's, if it is not UTF-8.")
    all_normal: bool = Field(default=False, description="Changes nothing: jobs read no labels.")
    kind: Literal["auto", Kind] = Field(default="auto", description="What the data holds.")
    name: SlideName = Field(default="", description="The uploaded file's name, to show.")
    slide_mpp: float | None = Field(
        default=None, gt=0, description="The µm per pixel of slides that record none."
    )
    model_mpp: float | None = Field(
        default=None, gt=0, description="The model's µm per pixel, in place of the bundle's."
    )
    only_new: bool = Field(default=False, description="Skip slide files that were scored before.")
    min_age: float | None = Field(
        default=None,
        ge=0,
        description="Skip slides written within so many minutes. "
        f"Default: {SETTLING_MINUTES} with `only_new`, and otherwise 0.",
    )

    def declared(self) -> Declared:
        """Return how the data is to be read, or raise an `InputError`."""
        given = {name: getattr(self, name) or None for name in ("layout", "columns", "encoding")}
        return Declared(**given, all_normal=self.all_normal)


def in_job_terms(message: str) -> str:
    """Reword a message for the command line, so that it names a job's options."""
    options = "|".join(JobOptions.model_fields).replace("_", "-")
    return re.sub(rf"--({options})\b", lambda m: f"the option {m[1].replace('-', '_')}", message)


class JobRequest(JobOptions):
    """What was asked for, as it is stored."""

    path: str | None = None  # The data on the server. With none, the data is the upload.
    slide_file: str | None = None  # The name for an upload that is one slide, and no archive.
    keep_pixels_hours: float = 0  # The setting of the server that took the upload.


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
    owner: str | None = Field(description="The name of the key that submitted it.")
    is_upload: bool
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


class JobList(BaseModel):
    """Jobs, newest first."""

    jobs: list[Job]
    keep_pixels_hours: float = Field(description="How long this server keeps uploaded slides.")
