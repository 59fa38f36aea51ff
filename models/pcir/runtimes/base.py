"""The one small interface between the scorer and whatever runs its graph."""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray


class Outputs(NamedTuple):
    """What a scorer graph gives for N patches."""

    score: NDArray[np.float32]  # N
    embedding: NDArray[np.float32]  # N × D
    heatmap: NDArray[np.float32] | None = None  # N × h × w


class Runtime(Protocol):
    """Runs a scorer graph on batches of patches."""

    name: str
    max_batch: int
    side: int  # Of the patches that the graph takes.

    def run(self, pixels: NDArray[np.uint8]) -> Outputs:
        """Score N×H×W×3 patches of the model's size, N at most `max_batch` on TensorRT."""
