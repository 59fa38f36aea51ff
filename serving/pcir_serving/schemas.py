"""What goes over the wire. Results and drift reports are the library's own records."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

from pcir.data import site_name
from pcir.drift.report import DriftReport
from pcir.results import Result


def _valid_site(site: str) -> str:
    site_name(site)
    return site  # An empty one stays empty, which a filter takes for every site.


SiteName = Annotated[str, Field(json_schema_extra={"maxLength": 100}), AfterValidator(_valid_site)]
_PRINTABLE = r"^[^\x00-\x1f\x7f]*$"  # PostgreSQL and tables take control characters badly.
SlideName = Annotated[str, Field(max_length=256, pattern=_PRINTABLE)]
_Switch = Annotated[bool, BeforeValidator(lambda given: given or False)]  # Forms send it empty.
JobState = Literal["queued", "running", "done", "failed", "cancelled"]


class ScoreQuery(BaseModel, extra="forbid", frozen=True, coerce_numbers_to_str=True):
    """What a caller says and asks for. A misspelt `site` is refused, and not passed over."""

    site: SiteName = Field(default="", description="The hospital or scanner; `default` if empty.")
    slide: SlideName = Field(default="", description="The slide that the patches were cut from.")
    patient: SlideName = Field(default="", description="Tells apart slides that share a name.")
    heatmap: _Switch = Field(default=False, description="Add each patch's map of raw scores.")
    monitor: bool = Field(default=True, description="False keeps trial patches out of drift.")


class EncodedImages(BaseModel, extra="forbid"):
    """Patches as JSON. The site and the slide go in the query string."""

    images: list[str] = Field(min_length=1, description="Image files in base64, or data URLs.")


class BentoScoreRequest(EncodedImages):
    """The arguments of the BentoML API."""

    site: SiteName | None = ""
    slide: SlideName | None = ""
    patient: SlideName | None = ""


class ScoreAnswer(BaseModel):
    """The patches' results, and their site's drift."""

    model: str = Field(description="The SHA-256 of the graph.")
    revision: str = Field(description="A hash of the graph, its calibration and the promised rate.")
    results: list[Result] = Field(description="One for each patch, in the order sent.")
    drift: DriftReport
