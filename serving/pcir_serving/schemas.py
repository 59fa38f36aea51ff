"""What goes over the wire. Results and drift reports are the library's own records."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, field_validator

from pcir.batch import BatchSummary
from pcir.bundle.metadata import Metadata
from pcir.drift.report import DriftReport, State
from pcir.results import Result

# Names reach logs, metric labels and the database, none of which takes control characters well.
_PRINTABLE = r"^[^\x00-\x1f\x7f]*$"
SiteName = Annotated[str, StringConstraints(max_length=100, pattern=_PRINTABLE)]
SlideName = Annotated[str, StringConstraints(max_length=256, pattern=_PRINTABLE)]
JobState = Literal["queued", "running", "done", "failed", "cancelled"]

BINARY = {"type": "string", "format": "binary"}


class ScoreQuery(BaseModel):
    # A misspelt `site` would otherwise be scored, without a word, against the wrong calibration.
    model_config = ConfigDict(extra="forbid")

    site: SiteName = Field(default="", description="The hospital or scanner; `default` if empty.")
    slide: SlideName = Field(default="", description="The slide that the patches were cut from.")
    heatmap: bool = Field(default=False, description="Add each patch's map of raw scores.")

    @field_validator("heatmap", mode="before")
    @classmethod
    def _empty_is_false(cls, value: Any) -> Any:
        return value or False


class ScoreAnswer(BaseModel):
    model: str = Field(description="The SHA-256 of the graph that scored these patches.")
    results: list[Result] = Field(description="One for each patch, in the order sent.")
    drift: DriftReport


class DriftAnswer(BaseModel):
    sites: list[DriftReport]


class Reading(BaseModel):
    value: float
    threshold: float


class DriftPoint(BaseModel):
    time: datetime
    state: State
    signals: dict[str, Reading]


class DriftHistory(BaseModel):
    points: list[DriftPoint] = Field(description="Oldest first.")


class JobOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")

    site: SiteName = Field(default="", description="For every patch, whatever the data says.")
    layout: SiteName = Field(default="", description="A folder's levels, as in `site/slide`.")


class CancelOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")

    purge: bool = False


class ResultsOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format: Literal["csv", "parquet"] = "csv"


class JobPath(BaseModel):
    model_config = ConfigDict(extra="forbid")

    path: str = Field(
        min_length=1,
        max_length=4096,
        pattern=_PRINTABLE,
        description="A folder, manifest or image: absolute, or relative to the first job root.",
    )


class JobRequest(JobOptions):
    """What was asked for, as it is stored. With no path, the data is the upload."""

    path: str | None = None


class Job(BaseModel):
    id: str
    state: JobState
    model: str = Field(description="The SHA-256 of the graph that scores all of its rows.")
    created: datetime
    total: int | None = Field(description="Its rows; null until they have been counted.")
    done: int = Field(description="Rows that are scored and saved.")
    summary: BatchSummary | None = Field(description="Counts and drift by site, once it is done.")
    message: str | None = Field(description="Why it failed.")


class JobList(BaseModel):
    jobs: list[Job]


class SiteDescription(BaseModel):
    model_config = ConfigDict(extra="allow")

    patches: int
    slides: int
    threshold: float


class ModelDescription(Metadata):
    """What `pcir inspect --json` prints."""

    model_config = ConfigDict(extra="allow")

    model: str
    threshold: float
    sites: dict[str, SiteDescription]


class ProblemDetails(BaseModel):
    """An error, after RFC 9457."""

    type: str = "about:blank"
    title: str
    status: int
    code: str = Field(description="The kind of error, for programs. More may be added.")
    detail: str = Field(description="What was found and what to do, for people.")
