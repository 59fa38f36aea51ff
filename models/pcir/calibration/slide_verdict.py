"""A slide's verdict, at a stated false-positive rate by slide."""

from typing import NamedTuple

import numpy as np

from pcir.calibration.conformal import Calibration, conformal_p_values, scores_needed


class SlideVerdict(NamedTuple):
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
    normal = calibration.of(site).slide_scores  # The pooled calibration has none.
    p_value = float(conformal_p_values(normal, np.array(score)))
    if len(normal) >= (needed := scores_needed(false_alarm_rate)):
        return SlideVerdict(p_value, p_value <= false_alarm_rate, len(normal), None)
    message = (
        f"{site} has no verdict by slide: a false-positive rate of {100 * false_alarm_rate:g}% by "
        f"slide needs {needed} of its normal slides, and the model is calibrated on "
        f"{len(normal)}. Run `pcir calibrate` on whole slides that are diagnosed as normal."
    )
    return SlideVerdict(p_value if len(normal) else None, None, len(normal), message)
