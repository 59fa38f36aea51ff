"""A slide's verdict, at a stated false-positive rate by slide."""

from dataclasses import dataclass

import numpy as np

from pcir.calibration.conformal import Calibration, conformal_p_values, scores_needed


@dataclass(frozen=True, kw_only=True)
class SlideVerdict:
    """A slide's score among those of its site's normal slides.

    Attributes:
        p_value: The split conformal p-value. None if the site has no normal slide.
        is_anomaly: Whether the p-value is at most the rate. None if the normal slides are too few
            for any p-value to be that low.
        normal_slides: How many the slide was ranked among.
        message: Why there is no verdict, and how to get one. It is the same for all of a site.
    """

    p_value: float | None
    is_anomaly: bool | None
    normal_slides: int
    message: str | None


def slide_verdict(
    score: float, calibration: Calibration, site: str, false_alarm_rate: float
) -> SlideVerdict:
    """Judge a `slide_score`. Only the site's own normal slides can promise a rate there."""
    own = calibration.sites.get(site)
    normal = own.slide_scores if own else np.zeros(0, np.float32)
    p_value = float(conformal_p_values(normal, np.array(score))) if len(normal) else None
    message = too_few_slides(site, len(normal), false_alarm_rate)
    return SlideVerdict(
        p_value=p_value,
        is_anomaly=None if message or p_value is None else p_value <= false_alarm_rate,
        normal_slides=len(normal),
        message=message,
    )


def too_few_slides(site: str, normal_slides: int, false_alarm_rate: float) -> str | None:
    """Say why a site with so many normal slides gets no verdict by slide, or None if it does."""
    if normal_slides >= (needed := scores_needed(false_alarm_rate)):
        return None
    return (
        f"{site} has no verdict by slide: a false-positive rate of {100 * false_alarm_rate:g}% by "
        f"slide needs {needed} of its normal slides, and the model is calibrated on "
        f"{normal_slides}. Run `pcir calibrate` on whole slides that are diagnosed as normal."
    )
