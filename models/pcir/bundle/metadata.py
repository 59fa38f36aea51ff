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


class Parity(Record):
    """How closely an export followed the FP32 graph, on patches that `source` describes."""

    source: str
    patches: int
    rank_correlation: float
    same_verdicts: float


class Engine(Record):
    """What a TensorRT engine was built for, and so the only place where it may run."""

    gpu: str
    tensorrt: str
    max_batch: int = Field(gt=0)
    parity: Parity | None = None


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
    parity: Parity | None = None  # Of a quantised graph.
    engine: Engine | None = None
    files: dict[FileName, str] = {}
