"""What a site's normal traffic looks like, and how much its slides differ."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from pcir.imaging.tissue import LOOK_SIZE

Floats = NDArray[np.floating]

# The parts of a view. An observation, which a tissue patch adds to its slide's sum, is its view
# and then whether it was flagged.
ACQUISITION = slice(0, LOOK_SIZE)
FEATURES = slice(LOOK_SIZE, None)

MIN_OWN_SPREAD = 20  # Slides. With fewer, a site borrows the training sites' spread.
_MIN_OWN_PATCHES = 100
_FREQUENCIES = 64


@dataclass(frozen=True)
class FourierFeatures:
    """Turns a patch's look and embedding into a view: numbers whose means can be compared.

    The embedding becomes random Fourier features (Rahimi and Recht, 2007). The squared distance
    between two means of those is the MMD² under a Gaussian kernel, so sums are all that is stored.
    """

    frequencies: Floats  # D × F

    @classmethod
    def fit(cls, embeddings: Floats) -> Self:
        typical_distance = max(float(np.sqrt(2 * embeddings.var(axis=0).sum())), 1e-6)
        draws = np.random.default_rng(0).standard_normal((embeddings.shape[1], _FREQUENCIES))
        return cls((draws / typical_distance).astype(np.float32))

    def view(self, looks: Floats, embeddings: Floats) -> Floats:
        # Unlike a matrix product, einsum starts no BLAS threads to spin beside the runtime's.
        phases = np.einsum("nd,df->nf", embeddings, self.frequencies)
        scale = _FREQUENCIES**-0.5
        return np.hstack([looks, scale * np.cos(phases), scale * np.sin(phases)])


@dataclass(frozen=True)
class AnomalyShift:
    """How anomalous tissue's mean view differs from normal tissue's, and from how many patches."""

    gap: Floats
    patches: int


@dataclass(frozen=True)
class Reference:
    """A random-effects model: the mean of n patches of a slide varies by between + within / n.

    Attributes:
        patches, slides: What the mean rests on. `slides` is 0 when they were not known.
        slide_size: The harmonic mean of the slides' patch counts.
        spread_slides: What `between` rests on, which may be borrowed.
    """

    mean: Floats
    between: Floats
    within: Floats
    patches: int
    slides: int = 0
    slide_size: float = 1.0
    spread_slides: int = 0

    @classmethod
    def fit(cls, views: Floats, slides: NDArray[np.integer], sites: int = 1) -> Self:
        """`slides` numbers each view's slide, or is -1 where that is unknown.

        `sites` says how many sites' means have been made equal, each at the cost of a slide.
        """
        views = views.astype(np.float64)
        if (slides < 0).mean() > 0.5:
            total = _covariance(views - views.mean(axis=0), len(views) - 1)
            return cls(views.mean(axis=0), np.zeros_like(total), total, len(views))
        views, slides = views[slides >= 0], slides[slides >= 0]
        _, members, counts = np.unique(slides, return_inverse=True, return_counts=True)
        means = np.stack([views[members == slide].mean(axis=0) for slide in range(len(counts))])
        within = _covariance(views - means[members], len(views) - len(counts))
        freedom = max(len(counts) - sites, 0)
        observed = _covariance(means - means.mean(axis=0), freedom)
        size = float(1 / np.mean(1 / counts))
        between = _positive_part(observed - within / size)
        return cls(means.mean(axis=0), between, within, len(views), len(counts), size, freedom + 1)

    def borrowing(self, lender: Self) -> Self:
        """This mean, with the lender's spreads where there is too little data to judge them."""
        spread = self
        if 0 < self.slides < min(MIN_OWN_SPREAD, lender.spread_slides):
            spread = replace(spread, between=lender.between, spread_slides=lender.spread_slides)
        if self.patches < min(_MIN_OWN_PATCHES, lender.patches):
            total = lender.between + lender.within
            spread = replace(spread, within=lender.within if self.slides else total)
        return spread


def _covariance(residuals: Floats, freedom: int) -> Floats:
    return (residuals.T @ residuals / max(freedom, 1)).astype(np.float32)


def _positive_part(matrix: Floats) -> Floats:
    """Each signal's block, without the negative variances that sampling noise leaves in it."""
    result = np.zeros_like(matrix)
    for block in (ACQUISITION, FEATURES):
        values, vectors = np.linalg.eigh(matrix[block, block])
        result[block, block] = (vectors * values.clip(min=0)) @ vectors.T
    return result
