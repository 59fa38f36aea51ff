"""What a site's normal traffic looks like, and how much its slides differ."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from pcir.tissue import LOOK

Floats = NDArray[np.floating]

# The parts of an observation, the vector that each tissue patch adds to its slide's sum.
ACQUISITION = slice(0, len(LOOK))
FEATURES = slice(len(LOOK), -1)
FLAGGED = -1

MIN_OWN_SPREAD = 20  # Slides. With fewer, a site borrows the training sites' spread.
_FREQUENCIES = 64


@dataclass(frozen=True)
class Lens:
    """Turns a patch's look and embedding into numbers whose means can be compared.

    The embedding becomes random Fourier features (Rahimi and Recht, 2007): the squared distance
    between two means of those is the MMD² under a Gaussian kernel, so sums are all that is stored.
    """

    frequencies: Floats  # D × F

    @classmethod
    def fit(cls, embeddings: Floats) -> Self:
        bandwidth = max(float(np.sqrt(2 * embeddings.var(axis=0).sum())), 1e-6)
        draws = np.random.default_rng(0).standard_normal((embeddings.shape[1], _FREQUENCIES))
        return cls((draws / bandwidth).astype(np.float32))

    def view(self, looks: Floats, embeddings: Floats) -> Floats:
        phases = embeddings @ self.frequencies
        waves = np.hstack([np.cos(phases), np.sin(phases)]) / np.sqrt(_FREQUENCIES)
        return np.hstack([looks, waves])


@dataclass(frozen=True)
class Reference:
    """A random-effects model: the mean of n patches of a slide varies by between + within / n.

    Attributes:
        patches, slides: What the mean rests on. `slides` is 0 when they were not known.
        spread_slides: What `between` rests on, which may be borrowed.
    """

    mean: Floats
    between: Floats
    within: Floats
    patches: int
    slides: int
    spread_slides: int

    @classmethod
    def fit(cls, views: Floats, slides: NDArray[np.integer]) -> Self:
        """`slides` numbers each view's slide, or is -1 where that is unknown."""
        views = views.astype(np.float64)
        _, members, counts = np.unique(slides, return_inverse=True, return_counts=True)
        if slides.min() < 0:
            total = _covariance(views - views.mean(axis=0), len(views) - 1)
            return cls(views.mean(axis=0), np.zeros_like(total), total, len(views), 0, 0)
        means = np.stack([views[members == slide].mean(axis=0) for slide in range(len(counts))])
        within = _covariance(views - means[members], len(views) - len(counts))
        observed = _covariance(means - means.mean(axis=0), len(counts) - 1)
        between = _positive_part(observed - within * np.mean(1 / counts))
        return cls(means.mean(axis=0), between, within, len(views), len(counts), len(counts))

    def borrowing(self, lender: Self) -> Self:
        """This mean, with the lender's spread between slides if there are too few to judge it."""
        if not 0 < self.slides < min(MIN_OWN_SPREAD, lender.spread_slides):
            return self
        return replace(self, between=lender.between, spread_slides=lender.spread_slides)


def _covariance(residuals: Floats, freedom: int) -> Floats:
    return (residuals.T @ residuals / max(freedom, 1)).astype(np.float32)


def _positive_part(matrix: Floats) -> Floats:
    """Each signal's block without the negative variances that sampling noise leaves in it."""
    result = np.zeros_like(matrix)
    for block in (ACQUISITION, slice(ACQUISITION.stop, None)):
        values, vectors = np.linalg.eigh(matrix[block, block])
        result[block, block] = (vectors * values.clip(min=0)) @ vectors.T
    return result
