"""What goes over the wire. Results and drift reports are the library's own records."""

from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    StringConstraints,
    field_validator,
)

from pcir.bundle.metadata import Metadata
from pcir.drift.report import DriftReport
from pcir.results import Result


def _addressable(site: str) -> str:
    if site.strip() in (".", ".."):
        raise ValueError("no URL can name a site of only dots. Choose another name")
    return site


# Names reach logs, metric labels and the database, none of which takes control characters well.
_PRINTABLE = r"^[^\x00-\x1f\x7f]*$"
SiteName = Annotated[
    str, StringConstraints(max_length=100, pattern=_PRINTABLE), AfterValidator(_addressable)
]
SlideName = Annotated[str, StringConstraints(max_length=256, pattern=_PRINTABLE)]
JobState = Literal["queued", "running", "done", "failed", "cancelled"]

BINARY = {"type": "string", "format": "binary"}


class ScoreQuery(BaseModel):
    """What a caller says about a request's patches, and asks for."""

    # A misspelt `site` would otherwise be scored, without a word, against the wrong calibration.
    model_config = ConfigDict(extra="forbid", frozen=True)

    site: SiteName = Field(default="", description="The hospital or scanner; `default` if empty.")
    slide: SlideName = Field(default="", description="The slide that the patches were cut from.")
    patient: SlideName = Field(default="", description="Tells apart slides that share a name.")
    heatmap: bool = Field(default=False, description="Add each patch's map of raw scores.")
    monitor: bool = Field(default=True, description="False keeps trial patches out of drift.")

    @field_validator("heatmap", mode="before")
    @classmethod
    def _empty_is_false(cls, value: Any) -> Any:
        return value or False


class EncodedImages(BaseModel):
    """Patches as JSON. The site and the slide go in the query string."""

    model_config = ConfigDict(extra="forbid")

    images: list[str] = Field(min_length=1, description="Image files in base64, or data URLs.")


class BentoScoreRequest(EncodedImages):
    """The arguments of the BentoML API."""

    site: SiteName | None = ""
    slide: SlideName | None = ""
    patient: SlideName | None = ""


class ModelIdentity(BaseModel):
    """Which model answered."""

    model: str = Field(description="The SHA-256 of the graph.")
    revision: str = Field(description="A hash of the graph, calibration and false-alarm rate.")


class ScoreAnswer(ModelIdentity):
    """The patches' results, and their site's drift."""

    results: list[Result] = Field(description="One for each patch, in the order sent.")
    drift: DriftReport


class SiteDescription(BaseModel):
    """A site's calibration."""

    model_config = ConfigDict(extra="allow")

    patches: int
    slides: int
    threshold: float
    heat_scale: dict[str, Any] = Field(description="The scores and colours of its heat maps.")


class ModelDescription(Metadata):
    """What `pcir inspect --json` prints, and the heat scales."""

    model_config = ConfigDict(extra="allow")

    model: str
    revision: str
    threshold: float
    sites: dict[str, SiteDescription]
    heat_scale: dict[str, Any] = Field(description="For sites with no calibration of their own.")


class ReloadQuery(BaseModel):
    """How to reload."""

    model_config = ConfigDict(extra="forbid")

    keep_sites: bool = Field(default=False, description="Refuse to lose a site's calibration.")


class ReloadAnswer(ModelDescription):
    """The model that is now in service, and what the change lost."""

    lost_sites: list[str] = Field(description="Calibrated before the reload, and no longer.")
    warning: str | None


class ShadowSite(BaseModel):
    """How the two models' verdicts compare on one site's sampled tissue patches."""

    site: str
    patches: int
    agreement: float = Field(description="The share with the same verdict from both.")
    flag_rate: float = Field(description="The share that the live model flagged.")
    shadow_flag_rate: float
    live_only: int = Field(description="Patches that only the live model flagged.")
    shadow_only: int
    calibrated: bool
    shadow_calibrated: bool


class ShadowReport(ModelIdentity):
    """The live model beside its shadow."""

    shadow: ModelIdentity
    share: float = Field(description="The share of tissue patches that is sampled.")
    shed: int = Field(description="Sampled patches that were dropped, since live work came first.")
    failed: int = Field(description="Sampled patches that the shadow could not score.")
    sites: list[ShadowSite]


class WhoAmI(BaseModel):
    """The caller. On a keyless server, everyone is `anonymous`, with the role `admin`."""

    name: str
    role: str = Field(description="score, review, monitor or admin.")
    has_key: bool


class InferenceError(BaseModel):
    """An error in the Open Inference Protocol."""

    error: str


class ProblemDetails(BaseModel):
    """An error, after RFC 9457."""

    type: str = "about:blank"
    title: str
    status: int
    code: str = Field(description="The kind of error, for programs. More may be added.")
    detail: str = Field(description="What was found and what to do, for people.")
