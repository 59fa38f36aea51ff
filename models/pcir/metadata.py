"""What `bundle.json` holds."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StringConstraints

FORMAT_VERSION = 1

FileName = Annotated[str, StringConstraints(pattern=r"^\w[\w.-]*$", max_length=100)]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class SiteCounts(Record):
    """How a training site's normal patches were used."""

    fitted: int
    held_out: int
    slides: int


class DataCounts(Record):
    """Of the training rows in DATA. Unlabelled rows count as normal, and are among `normal`."""

    normal: int
    unlabelled: int
    anomalous: int
    known_anomalies: int = 0
    unreadable: int = 0
    sites: dict[str, SiteCounts]


class Check(Record):
    """How the model did on anomalous rows that it had not seen, against the trivial baseline."""

    verdict: Literal["beats_baseline", "fails_baseline", "unchecked"]
    message: str
    auroc: float | None = None
    baseline_auroc: float | None = None


class Metadata(Record):
    format_version: int = Field(ge=1)
    detector: str
    precision: str = "fp32"
    input_size: int = Field(gt=0, le=4096)
    mpp: float | None = Field(default=None, gt=0)
    false_alarm_rate: float = Field(gt=0, lt=1)
    has_heatmap: bool
    colour_policy: str
    seed: int
    options: dict[str, Any]
    data: DataCounts
    check: Check
    versions: dict[str, str]
    files: dict[FileName, str] = {}
