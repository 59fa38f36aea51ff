"""What a site's normal tissue looks like, and how much its slides differ."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from pcir.drift.features import FOURIER, Floats, statistics_in

MIN_OWN_SLIDES = 20  # With fewer, a site takes the pooled prior's covariance between slides.
_MIN_OWN_PATCHES = 100

# The main ways in which the stain and focus statistics vary between the 120 training patients of
# the IDC data (Cruz-Roa et al. 2014), a standard deviation each, in thousandths. The small ones
# matter too: patches of one slide hardly vary in those directions, so a slide stands out there.
_MODES = np.array(
    [
        [244, 146, 115, 302, 253, -1, -12, 6, -103, -121, -60],
        [-41, 36, 74, -31, 120, 2, -9, -17, 226, 20, -14],
        [14, 79, 58, -16, -24, -2, 6, -11, -29, 114, -3],
        [-34, -29, -43, 36, 47, 7, -4, -6, -14, 57, -7],
        [34, -3, -20, -17, 8, -1, -5, 9, 6, 10, 7],
        [-13, 24, -14, -14, 13, -2, 5, 5, -9, -9, -2],
        [-1, -1, 3, 2, 2, 5, 9, 8, 0, 1, 10],
        [2, -1, -2, 0, -1, 1, 10, -1, 2, 0, -8],
        [0, 3, -3, 3, -3, 4, -2, 3, 2, 0, -1],
        [0, -1, 2, -1, 1, 0, -1, 4, -1, 0, -2],
    ]
)
BETWEEN_SLIDES = _MODES.T @ _MODES / 1000**2  # For traffic with no slide ids to show it.


@dataclass(frozen=True)
class AnomalyShift:
    """Anomalous tissue's mean drift features less normal tissue's, and from how many patches.

    `is_guess` says that no anomalies were known, so the highest-scoring normals stand in for them.
    """

    gap: Floats
    patches: int
    is_guess: bool = False


@dataclass(frozen=True)
class Reference:
    """A random-effects model: the mean of n patches of a slide varies by between + within / n.

    Attributes:
        patches, slides: What the mean rests on. `slides` is 0 when they were not known.
        slide_size: The harmonic mean of the slides' patch counts.
        covariance_slides: What `between` rests on, which may be the pooled prior's slides.
        background: The share of bare glass among the patches that were given.
    """

    mean: Floats
    between: Floats
    within: Floats
    patches: int
    slides: int = 0
    slide_size: float = 1.0
    covariance_slides: int = 0
    background: float = 0.0

    @classmethod
    def fit(cls, features: Floats, slides: NDArray[np.integer], sites: int = 1) -> Self:
        """Estimate the model from each patch's drift features and slide number (-1 if unknown).

        `sites` is how many sites' means have been made equal. Each costs a degree of freedom.
        """
        features = features.astype(np.float64)
        if (slides < 0).mean() > 0.5:
            total = _covariance(features - features.mean(axis=0), len(features) - 1)
            return cls(features.mean(axis=0), np.zeros_like(total), total, len(features))
        features, slides = features[slides >= 0], slides[slides >= 0]
        _, members, counts = np.unique(slides, return_inverse=True, return_counts=True)
        means = np.stack([features[members == slide].mean(axis=0) for slide in range(len(counts))])
        within = _covariance(features - means[members], len(features) - len(counts))
        dof = max(len(counts) - sites, 0)
        observed = _covariance(means - means.mean(axis=0), dof)
        size = float(1 / np.mean(1 / counts))
        between = _positive_part(observed - within / size)
        return cls(means.mean(axis=0), between, within, len(features), len(counts), size, dof + 1)

    @property
    def total(self) -> Floats:
        """The covariance of one patch from a new slide."""
        return self.between + self.within

    def with_prior(self, pooled: Self) -> Self:
        """Keep this mean, and take the pooled covariances where there is too little data."""
        result = self
        if 0 < self.slides < min(MIN_OWN_SLIDES, pooled.covariance_slides):
            slides = pooled.covariance_slides
            result = replace(result, between=pooled.between, covariance_slides=slides)
        if self.patches < min(_MIN_OWN_PATCHES, pooled.patches):
            result = replace(result, within=pooled.within if self.slides else pooled.total)
        return result


def _covariance(residuals: Floats, dof: int) -> Floats:
    return (residuals.T @ residuals / max(dof, 1)).astype(np.float32)


def _positive_part(matrix: Floats) -> Floats:
    """Each signal's block, without the negative variances that sampling noise leaves in it."""
    result = np.zeros_like(matrix)
    for part in (statistics_in(len(matrix)), np.arange(len(matrix))[FOURIER]):
        block = np.ix_(part, part)
        values, vectors = np.linalg.eigh(matrix[block])
        result[block] = (vectors * values.clip(min=0)) @ vectors.T
    return result
