"""What scoring says about patches, with the same names in Python, JSON and tables."""

from dataclasses import dataclass, fields
from typing import Literal

from pcir.display import Frame, as_html

Status = Literal["ok", "background", "artefact", "rejected"]

_SHOWN_ROWS = 50


@dataclass(frozen=True, slots=True, kw_only=True)
class Result:
    """One patch's result.

    Attributes:
        name: The file's name, or the patch's index in the call.
        site: The site as the caller gave it, case-folded.
        slide: The slide as the caller gave it.
        status: `background` is bare glass, which is scored but never flagged. So is an `artefact`,
            a slide's tile that is inked or out of focus. A `rejected` patch could not be scored,
            and has no score, p-value or verdict.
        score: Raw and unclamped; higher is more anomalous.
        p_value: The split conformal p-value: (1 + calibration scores at least this high) / (n + 1).
        is_anomaly: The status is `ok` and the p-value is at most the false-positive rate.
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


_COLUMNS = [field.name for field in fields(Result) if field.name != "heatmap"]


class Results(list[Result]):
    """A list of results that goes straight into pandas, and shows as a table in a notebook."""

    def to_pandas(self) -> Frame:
        """Return a row for each result. A rejected patch's score and verdict are missing values."""
        import pandas as pd

        has_heatmaps = any(result.heatmap for result in self)
        names = [*_COLUMNS, "heatmap"] if has_heatmaps else _COLUMNS
        frame = pd.DataFrame({name: [getattr(result, name) for result in self] for name in names})
        return frame.astype({"score": float, "p_value": float, "is_anomaly": "boolean"})

    def _repr_html_(self) -> str:
        rows = [[_cell(getattr(one, name)) for name in _COLUMNS] for one in self[:_SHOWN_ROWS]]
        said = f"{sum(bool(one.is_anomaly) for one in self):,} of {len(self):,} patches are flagged"
        shown = f"; the first {_SHOWN_ROWS} are shown" if len(self) > _SHOWN_ROWS else ""
        return as_html(f"{said}{shown}.", [_COLUMNS, *rows])


def _cell(value: object) -> str:
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
