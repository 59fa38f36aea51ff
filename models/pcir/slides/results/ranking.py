"""A slide among the normal calibration slides, which have flagged tiles too."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from pcir.calibration.conformal import SiteCalibration
from pcir.calibration.slide_score import normal_deviates, scan

_MAX_RESAMPLED = 199


@dataclass(frozen=True)
class ShareRank:
    """A slide's flagged share among the calibration slides'.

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


def rank_share(share: float, calibration: SiteCalibration, rate: float) -> ShareRank | None:
    """Rank a flagged share, or return None if the calibration patches came without slides."""
    known = calibration.slides >= 0
    if not known.any():
        return None
    _, slides = np.unique(calibration.slides[known], return_inverse=True)
    patches = np.bincount(slides)
    flagged = calibration.scores[known] > calibration.threshold(rate)
    shares = np.bincount(slides, flagged) / patches
    as_high = int(np.count_nonzero(shares >= share))
    return ShareRank(
        slides=len(shares),
        as_high=as_high,
        p_value=(1 + as_high) / (len(shares) + 1),
        median_share=float(np.median(shares)),
        highest_share=float(shares.max()),
        median_patches=float(np.median(patches)),
    )


@dataclass(frozen=True)
class ScoreRank:
    """A slide score among the calibration slides'.

    Attributes:
        as_high: How many of the `slides` score at least as high.
        p_value: (1 + as_high) / (slides + 1).
        basis: Whether those were scored whole, or made up from their calibration patches.
    """

    slides: int
    as_high: int
    p_value: float
    basis: Literal["whole slides", "resampled patches"]


def rank_score(
    score: float, positions: NDArray[np.intp], calibration: SiteCalibration
) -> ScoreRank | None:
    """Rank a slide score, or return None if the calibration patches came without slides.

    Without scores of whole slides, each calibration slide's patches are dealt at random over this
    slide's tiles. That keeps how slides differ, but not how neighbouring tiles resemble each other.
    """
    normal = calibration.slide_scores
    if not (is_whole := len(normal) > 0):
        rng = np.random.default_rng(0)
        deviates = normal_deviates(calibration.scores, calibration)
        slides = np.unique(calibration.slides[calibration.slides >= 0])
        dealt = (
            rng.choice(deviates[calibration.slides == slide], len(positions))
            for slide in rng.permutation(slides)[:_MAX_RESAMPLED]
        )
        normal = np.array([scan(tiles, positions) for tiles in dealt], np.float32)
    if not len(normal):
        return None
    as_high = int(np.count_nonzero(normal >= np.float32(score)))
    p_value = (1 + as_high) / (len(normal) + 1)
    return ScoreRank(
        len(normal), as_high, p_value, "whole slides" if is_whole else "resampled patches"
    )
