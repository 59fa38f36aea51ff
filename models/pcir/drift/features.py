"""A patch's drift features: numbers whose means over slides can be compared.

They are its stain and focus statistics, and random Fourier features of its embedding. A tissue
patch's *observation* is its drift features and then whether it was flagged.
"""

from dataclasses import dataclass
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
        return np.concatenate(
            [first, scale * np.cos(phases), scale * np.sin(phases), later], axis=1
        )
