"""What a site's normal tissue looks like, and how much its slides differ, for drift to judge by.

A patch's *drift features* are its stain and focus statistics, and random Fourier features of its
embedding. A tissue patch's *observation* is those, and then whether it was flagged.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from pcir.imaging.tissue import COARSE_GRID, FINE_GRID, STATISTICS

Floats = NDArray[np.floating]

_FREQUENCIES = 64
_FIRST_STATISTICS = 8

# Stored windows and references of format 1 end with the Fourier features, so the statistics that
# came later follow those.
FOURIER = slice(_FIRST_STATISTICS, _FIRST_STATISTICS + 2 * _FREQUENCIES)

_MIN_OWN_PATCHES = 100


def statistics_in(width: int) -> NDArray[np.intp]:
    """Return the positions of the stain and focus statistics among `width` drift features."""
    return np.concatenate([np.arange(FOURIER.start), np.arange(FOURIER.stop, width)])


@dataclass(frozen=True)
class FourierFeatures:
    """Random Fourier features of a Gaussian kernel (Rahimi and Recht, 2007).

    The squared distance between two means of them is the MMD², so sums are all that is stored.
    `frequencies` is D × F, and `statistics` how many of stain and focus the bundle was made with.
    """

    frequencies: Floats
    statistics: int = _FIRST_STATISTICS

    @classmethod
    def fit(cls, embeddings: Floats) -> Self:
        """Draw frequencies for a kernel as wide as the typical distance between embeddings."""
        typical_distance = max(float(np.sqrt(2 * embeddings.var(axis=0).sum())), 1e-6)
        draws = np.random.default_rng(0).standard_normal((embeddings.shape[1], _FREQUENCIES))
        return cls((draws / typical_distance).astype(np.float32), STATISTICS)

    @property
    def grid(self) -> int:
        """The grid on which the bundle's stain and focus statistics are sampled."""
        return COARSE_GRID if self.statistics == STATISTICS else FINE_GRID

    def drift_features(self, statistics: Floats, embeddings: Floats) -> Floats:
        """Join each patch's stain and focus statistics with its embedding's Fourier features."""
        # Unlike a matrix product, einsum starts no BLAS threads to spin beside the runtime's.
        phases = np.einsum("nd,df->nf", embeddings, self.frequencies)
        scale = _FREQUENCIES**-0.5
        first = statistics[:, :_FIRST_STATISTICS]
        later = statistics[:, _FIRST_STATISTICS : self.statistics]
        return np.concatenate([first, scale * np.cos(phases), scale * np.sin(phases), later], 1)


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

    MIN_SLIDES = 20  # With fewer, a site takes the pooled prior's covariance between slides.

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
        if 0 < self.slides < min(self.MIN_SLIDES, pooled.covariance_slides):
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
