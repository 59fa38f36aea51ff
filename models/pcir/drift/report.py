"""What drift monitoring says about one site."""

from dataclasses import dataclass, field
from typing import Literal

State = Literal["warming_up", "stable", "elevated", "drift", "unavailable"]
Basis = Literal["slides", "patches"]
SIGNALS = ("acquisition", "features", "anomaly_rate")


@dataclass(frozen=True)
class Signal:
    """A statistic and its alarm level. `moved` says what set `acquisition` off, largest first."""

    value: float
    threshold: float
    moved: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class DriftReport:
    """One site's drift.

    Attributes:
        state: `elevated` is `anomaly_rate` alone: real traffic holds tumour, and that is no fault.
        causes: The signals over their thresholds; none while warming up.
        basis: On `slides`, thresholds allow for how slides differ. On `patches` they rest on a
            floor of effect size, and no false-alarm rate is promised.
        slides: Slides in the window, or units of consecutive patches that came without an id.
        message: Why the state is `unavailable`.
    """

    site: str
    state: State
    causes: list[str] = field(default_factory=list)
    basis: Basis = "patches"
    slides: int = 0
    patches: int = 0
    signals: dict[str, Signal] = field(default_factory=dict)
    message: str | None = None
