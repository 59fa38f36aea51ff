"""What scoring says about one patch, with the same names in Python, JSON and tables."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["ok", "background", "rejected"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Result:
    """One patch's result.

    Attributes:
        name: The file's name, or the patch's index in the call.
        site: The site as the caller gave it, case-folded.
        slide: The slide as the caller gave it.
        status: `background` is bare glass, scored but kept out of calibration and drift.
            A `rejected` patch could not be read, and has no score, p-value or verdict.
        score: Raw and unclamped; higher is more anomalous.
        p_value: (1 + calibration scores at least this high) / (n + 1).
        is_anomaly: The status is `ok` and the p-value is at most the false-alarm rate.
        calibrated: Whether the site has calibration scores of its own.
        message: Why the patch was rejected, or what was done to it.
        heatmap: Rows of raw scores, on request and if the detector has a map.
    """

    name: str
    site: str
    slide: str | None = None
    status: Status
    score: float | None = None
    p_value: float | None = None
    is_anomaly: bool | None = None
    calibrated: bool
    message: str | None = None
    heatmap: list[list[float]] | None = None
