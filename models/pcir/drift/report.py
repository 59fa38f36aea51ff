"""What drift monitoring says about a site and about a slide."""

from dataclasses import dataclass, field
from typing import Literal

State = Literal["warming_up", "stable", "elevated", "drift", "unavailable"]
Quality = Literal["ok", "warning", "unusable"]
Basis = Literal["slides", "patches"]
CAUSES = ("acquisition", "features", "background", "anomaly_rate")


@dataclass(frozen=True)
class Signal:
    """A statistic and its alarm level."""

    value: float
    threshold: float

    @property
    def is_over(self) -> bool:
        """Whether the value is past the threshold."""
        return self.value > self.threshold


@dataclass(frozen=True)
class Change:
    """One thing that has moved from the calibration.

    Attributes:
        name: `haematoxylin`, `eosin`, `brightness`, `sharpness`, `colour`, `tissue` or
            `background`.
        amount: The relative change, such as -0.35 for 35% less. For `background` it is the share
            of bare glass, and `colour` and `tissue` have none.
        text: The same in words, such as "haematoxylin 35% paler".
    """

    name: str
    amount: float | None
    text: str


@dataclass(frozen=True, kw_only=True)
class SlideCheck:
    """One slide's quality, judged against its site's normal slides.

    Attributes:
        quality: An `unusable` slide puts its site in `drift`, and a `warning` does not.
        causes: `acquisition`, `features` or `background`; none if the slide is `ok`.
        changes: What is wrong, the best lead first.
        distance: How far out the slide is, where more than 1 is `unusable`. None if it has too
            few patches to be judged.
        message: The changes as a sentence, or why the slide was not judged.
    """

    quality: Quality = "ok"
    causes: list[str] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    distance: float | None = None
    message: str | None = None


@dataclass(frozen=True, kw_only=True)
class SlideReport(SlideCheck):
    """A slide of a site's traffic, and its check.

    Attributes:
        slide, patient: The ids as given. A server keeps them only with `--keep-slide-ids`.
        hash: The keyed hash of the slide's id. None for a run of patches that had no id.
        first_patch: In a batch, the name of the slide's first patch.
        first_seen, last_seen: On a server, when its patches came, in ISO 8601.
        patches, background: How many of its patches were tissue, and how many bare glass.
        site_in_drift: Whether it carried a shift of its site's window, and so is a `warning`.
    """

    slide: str | None = None
    patient: str | None = None
    hash: str | None = None
    first_patch: str | None = None
    first_seen: str | None = None
    last_seen: str | None = None
    patches: int = 0
    background: int = 0
    site_in_drift: bool = False


@dataclass(frozen=True, kw_only=True)
class DriftReport:
    """One site's drift.

    Attributes:
        state: `elevated` is `anomaly_rate` alone: either tumour, or a threshold that does not fit.
        causes: What raises the alarm, in the window as a whole or in a single slide.
        basis: On `slides`, thresholds allow for how slides differ. On `patches` they rest on a
            floor of effect size, and no rate of false alarms is promised.
        slides: Slides in the window, or runs of consecutive patches that came without an id.
        patches: Their tissue patches.
        calibrated: Whether the site has a reference of its own.
        since: On a server, when the first slide of the present alarm came, in ISO 8601.
        changes: What has moved, which way and how far, the best lead first. Outside `drift`, it is
            a move that tumour would also explain.
        bad_slides: The unusable slides, or those that carry a shift of the whole window.
        resembles: In `drift`, another of the model's sites that the bad slides look like.
        message: What is wrong and what to do, or what `warming_up` still needs.
    """

    site: str
    state: State
    causes: list[str] = field(default_factory=list)
    basis: Basis = "patches"
    slides: int = 0
    patches: int = 0
    signals: dict[str, Signal] = field(default_factory=dict)
    calibrated: bool | None = None
    since: str | None = None
    changes: list[Change] = field(default_factory=list)
    bad_slides: list[SlideReport] = field(default_factory=list)
    resembles: str | None = None
    message: str | None = None
