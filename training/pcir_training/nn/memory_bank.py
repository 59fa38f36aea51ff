"""A bounded store of vectors that is searched inside the exported graph."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn


def sample_rows(chunks: Iterable[Tensor], size: int) -> Tensor:
    """Sample at most `size` rows uniformly from a stream, in constant memory."""
    rows, tickets = torch.empty(0), torch.empty(0)
    for chunk in chunks:
        rows = torch.cat([rows.to(chunk), chunk])
        tickets = torch.cat([tickets, torch.rand(len(chunk))])
        if len(rows) > 2 * size:
            tickets, kept = tickets.topk(size)
            rows = rows[kept]
    return rows[tickets.topk(min(size, len(rows))).indices]


class Bank(nn.Module):
    """A memory bank: a uniform sample of normal vectors, and its nearest-neighbour search."""

    vectors: Tensor  # M × D

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity = capacity
        self.register_buffer("vectors", torch.empty(0, 0))

    def __len__(self) -> int:
        return self.vectors.shape[0]

    def fill(self, chunks: Iterable[Tensor]) -> None:
        """Replace the vectors with a sample of these rows."""
        self.vectors = sample_rows(chunks, self.capacity).contiguous()

    def forward(self, queries: Tensor, k: int) -> Tensor:
        """Find each query's (… × D) squared distances to its k nearest, ascending (… × k)."""
        # Expanding the square keeps a queries × bank × channels tensor from ever existing.
        closeness = queries @ (2 * self.vectors).T - self.vectors.square().sum(dim=1)
        nearest = closeness.topk(min(k, len(self)), dim=-1).values
        return (queries.square().sum(dim=-1, keepdim=True) - nearest).clamp(min=0)

    def nearest_unit(self, queries: Tensor) -> Tensor:
        """Find the squared distance to the nearest vector, where all have unit length.

        A maximum is several times quicker than a top-k in ONNX Runtime.
        """
        return 2 - 2 * (queries @ self.vectors.T).amax(dim=-1)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        self.vectors = self.vectors.new_empty(state_dict[f"{prefix}vectors"].shape)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
