"""The check: a bundle's validation on held-out slides, and what follows from failing it."""

import re
from typing import Literal

import numpy as np
from pydantic import BaseModel, computed_field

Z_95 = 1.959964
# Formats 1 and 2 give the size of their check only in its message.
_COUNTS = re.compile(r"(\d{1,9}) normal and (\d{1,9}) anomalous patches")


class Check(BaseModel, frozen=True, allow_inf_nan=False):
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
