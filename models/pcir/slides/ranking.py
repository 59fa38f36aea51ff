"""A slide's flagged share among those of normal slides, which have flagged tiles too."""

from dataclasses import dataclass

import numpy as np

from pcir.calibration.conformal import SiteCalibration


@dataclass(frozen=True)
class Rank:
    """Against the calibration slides.

    Attributes:
        as_high: How many of the `slides` have at least this share flagged.
        p_value: (1 + as_high) / (slides + 1).
        median_patches: A calibration slide's. The fewer, the noisier their shares.
    """

    slides: int
    as_high: int
    p_value: float
    median_share: float
    highest_share: float
    median_patches: float


def rank(share: float, profile: SiteCalibration, false_alarm_rate: float) -> Rank | None:
    """None if the calibration patches came without slides."""
    known = profile.slides >= 0
    if not known.any():
        return None
    _, slides, patches = np.unique(profile.slides[known], return_inverse=True, return_counts=True)
    flagged = profile.scores[known] > profile.threshold(false_alarm_rate)
    shares = np.bincount(slides, flagged) / patches
    as_high = int(np.count_nonzero(shares >= share))
    return Rank(
        slides=len(shares),
        as_high=as_high,
        p_value=(1 + as_high) / (len(shares) + 1),
        median_share=float(np.median(shares)),
        highest_share=float(shares.max()),
        median_patches=float(np.median(patches)),
    )
