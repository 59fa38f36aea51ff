"""The contrastive loss that MeanShift, CSI and Red PANDA share."""

import math

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize


def nt_xent(views: Tensor, temperature: float, groups: Tensor | None = None) -> Tensor:
    """Return the NT-Xent loss of 2N rows, each of whose other view lies N rows away.

    Every other row is a negative or, given `groups` (2N), every other row of the same group.
    """
    rows = torch.arange(len(views), device=views.device)
    excluded = rows[:, None] == rows
    if groups is not None:
        excluded |= groups[:, None] != groups
    with torch.autocast(views.device.type, enabled=False):
        z = normalize(views.float())
        logits = (z @ z.T / temperature).masked_fill(excluded, -math.inf)
        return cross_entropy(logits, rows.roll(len(views) // 2))
