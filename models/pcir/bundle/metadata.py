"""What `bundle.json` holds, with the check: its validation on held-out slides."""

import re
from datetime import datetime
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, StringConstraints, computed_field

FORMAT_VERSION = 3
Z_95 = 1.959964
# Formats 1 and 2 give the size of their check only in its message.
_COUNTS = re.compile(r"(\d{1,9}) normal and (\d{1,9}) anomalous patches")

FileName = Annotated[str, StringConstraints(pattern=r"^\w[\w.-]*$", max_length=100)]


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Check(_Frozen):
    """How the model did on tissue that it was not fitted on, against chance and the baseline.

    Attributes:
        unit: What was ranked: labelled patches, or diagnosed slides.
        baseline: The colour statistic. In format 1 it is the share of dark pixels, and unnamed.
    """

    verdict: Literal["beats_baseline", "fails_baseline", "unchecked"]
    message: str
    auroc: float | None = None
    auroc_interval: tuple[float, float] | None = None
    unit: Literal["patches", "slides"] = "patches"
    baseline: str | None = None
    baseline_auroc: float | None = None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def at_chance(self) -> bool:
        """Whether the check could not show that the model ranks better than chance."""
        lowest = self.auroc_interval[0] if self.auroc_interval else self.auroc
        return lowest is not None and lowest <= 0.5

    def model_post_init(self, _: object) -> None:
        """Derive the interval that formats 1 and 2 lack."""
        counts = _COUNTS.search(self.message)
        if self.auroc_interval is None and self.auroc is not None and counts:
            interval = auroc_score_interval(self.auroc, *map(int, counts.groups()))
            object.__setattr__(self, "auroc_interval", interval)


def auroc_score_interval(auroc: float, normal: float, anomalous: float) -> tuple[float, float]:
    """Return a 95% interval of an AUROC on so many independent cases. It is never a point.

    It holds each true value that could have given `auroc`, by Hanley and McNeil's variance at that
    value with the two counts averaged, as Wilson's interval does for a proportion.
    """
    true = np.linspace(0, 1, 10_001)
    others = (normal + anomalous) / 2 - 1
    spread = true * (1 - true) * (1 + others * ((1 - true) / (2 - true) + true / (1 + true)))
    fits = true[(true - auroc) ** 2 * normal * anomalous <= Z_95**2 * spread]
    return float(fits.min(initial=auroc)), float(fits.max(initial=auroc))


class SiteCounts(_Frozen):
    """How a training site's normal patches were used."""

    fitted: int
    held_out: int
    slides: int


class DataCounts(_Frozen):
    """Counts of the training rows. The model card lists those that have a title."""

    normal: int = Field(title="Normal patches")
    unlabelled: int = Field(default=0, title="Of those, taken as normal with no label")
    anomalous: int = Field(title="Anomalous patches")
    known_anomalies: int = Field(default=0, title="Of those, fitted on")
    normal_slides: int = Field(default=0, title="Slides diagnosed as normal")
    anomalous_slides: int = Field(default=0, title="Slides diagnosed as anomalous")
    diagnosed_tiles: int = Field(default=0, title="Unlabelled tiles of those that were fitted on")
    unknown: int = Field(default=0, title="Patches left out, with neither label nor diagnosis")
    unreadable: int = 0
    sites: dict[str, SiteCounts]


class Parity(_Frozen):
    """How closely an export followed the FP32 graph, on patches that `source` describes."""

    source: str
    patches: int
    rank_correlation: float
    same_verdicts: float


class Engine(_Frozen):
    """What a TensorRT engine was built for, and so the only place where it may run."""

    gpu: str
    tensorrt: str
    max_batch: int = Field(gt=0)
    parity: Parity | None = None


class Metadata(_Frozen):
    """A bundle's index. Fields that later formats added have defaults, so that every format reads.

    Attributes:
        name: The user's name for the model, which calibrated and exported bundles inherit.
        parent: The revision of the bundle that this one was calibrated or exported from.
        tissue, intended_use: The user's words for the organ and stain, and for the model's purpose.
        learnt_from: What the detector was fitted on, as a sentence for the model card.
        terms: The weight of each term of the score.
        has_embedding: False for an imported graph that gives none of its own.
        patch_size: The side of the training patches, before they were resized to `input_size`.
        mpp: µm per pixel of the model's input.
        icc: Whether slides' ICC profiles are ignored, or applied to convert their pixels to sRGB.
        files: The SHA-256 of each other file.
    """

    format_version: int = Field(ge=1)
    name: str | None = None
    created: datetime | None = None
    parent: str | None = None
    tissue: str | None = None
    intended_use: str | None = None
    learnt_from: str | None = None
    terms: dict[str, float] = {}
    detector: str
    precision: str = "fp32"
    input_size: int = Field(gt=0, le=4096)
    patch_size: int | None = Field(default=None, gt=0)
    mpp: float | None = Field(default=None, gt=0)
    false_alarm_rate: float = Field(gt=0, lt=1)
    has_heatmap: bool
    has_embedding: bool = True
    colour_policy: str
    icc: Literal["ignore", "srgb"] = "ignore"
    seed: int = 0
    options: dict[str, Any]
    data: DataCounts
    check: Check
    versions: dict[str, str]
    parity: Parity | None = None  # Of a quantised graph.
    engine: Engine | None = None
    files: dict[FileName, str] = {}

    def model_post_init(self, _: object) -> None:
        """Recover format 1's `patch_size`: `mpp` is the patches' scale times their shrinking."""
        if self.format_version == 1 and self.patch_size is None and self.mpp:
            given = self.options.get("mpp")
            shrink = self.mpp / given if isinstance(given, int | float) and given > 0 else 1
            object.__setattr__(self, "patch_size", max(1, round(self.input_size * shrink)))
