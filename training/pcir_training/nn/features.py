"""From feature maps to the distances, heat maps and embeddings that detectors return."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, normalize

EMBEDDING_WIDTH = 128
_ROUNDING = 1e-5  # A bank's squared distances below this are noise, which a root would magnify.


def cosine_distance(first: Tensor, second: Tensor) -> Tensor:
    """Compute 1 − cos along dimension 1, in FP32: half overflows on the norm of a whole map."""
    return 1 - (normalize(first.float()) * normalize(second.float())).sum(dim=1)


def unit_length(vectors: Tensor) -> Tensor:
    """Scale along the last dimension, with an epsilon that half precision can hold."""
    return normalize(vectors, dim=-1, eps=1e-4)


def similarity_distortion(vectors: Tensor, initial: Tensor, sites: Tensor) -> Tensor:
    """Measure the mean squared change in the dot products between rows of the same site."""
    same_site = sites[:, None] == sites
    change = vectors @ vectors.T - initial @ initial.T
    return (change.square() * same_site).sum() / same_site.sum()


def root(squared_distances: Tensor) -> Tensor:
    """Take the square root of a bank's distances, with a floor under their rounding noise."""
    return squared_distances.clamp(min=_ROUNDING).sqrt()


def stack_stages(maps: Sequence[Tensor]) -> Tensor:
    """Upsample N×C×h×w maps to the size of the first, and join them along their channels."""
    first, *coarser = maps
    upsampled = [interpolate(stage, first.shape[2:], mode="bilinear") for stage in coarser]
    return torch.cat([first, *upsampled], dim=1)


def sum_stages(distances: Sequence[Tensor]) -> Tensor:
    """Add each stage's N×h×w distances into one heat map."""
    return stack_stages([stage[:, None] for stage in distances]).sum(dim=1)


class RandomProjection(nn.Module):
    """A fixed random projection to a unit vector, so that wide backbones keep drift cheap."""

    directions: Tensor

    def __init__(self, channels: int, *, min_length: float = 1e-12) -> None:
        super().__init__()
        self.min_length = min_length
        directions = torch.empty(channels, min(channels, EMBEDDING_WIDTH))
        self.register_buffer("directions", nn.init.orthogonal_(directions))

    def forward(self, vectors: Tensor) -> Tensor:
        """Project the vectors, and scale them to unit length."""
        return normalize((vectors @ self.directions).float(), eps=self.min_length)
