"""What goes over the wire. Results and drift reports are the library's own records."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, field_validator

from pcir.drift.report import DriftReport
from pcir.metadata import Metadata
from pcir.results import Result

# Names reach logs, metric labels and the database, none of which takes control characters well.
_PRINTABLE = r"^[^\x00-\x1f\x7f]*$"
SiteName = Annotated[str, StringConstraints(max_length=100, pattern=_PRINTABLE)]
SlideName = Annotated[str, StringConstraints(max_length=256, pattern=_PRINTABLE)]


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


class SiteCalibration(BaseModel):
    model_config = ConfigDict(extra="allow")

    patches: int
    slides: int
    threshold: float


class ModelDescription(Metadata):
    """What `pcir inspect --json` prints."""

    model_config = ConfigDict(extra="allow")

    model: str
    threshold: float
    sites: dict[str, SiteCalibration]


class ProblemDetails(BaseModel):
    """An error, after RFC 9457."""

    type: str = "about:blank"
    title: str
    status: int
    code: str = Field(description="The kind of error, for programs. More may be added.")
    detail: str = Field(description="What was found and what to do, for people.")
