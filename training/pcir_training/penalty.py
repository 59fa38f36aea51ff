"""Partial conditional invariant regularisation (Carvalho et al., NeurIPS 2023)."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

BANDWIDTHS = (0.5, 1.5, 5.0)


def pcir_penalty(representations: Tensor, sites: Tensor) -> Tensor:
    """Half the sum, over pairs of sites and over bandwidths, of the biased MMD².

    Each row of `representations` is flattened and scaled to unit length. One site gives zero.
    """
    # The kernel's values lie close together, and half precision would lose their differences.
    with torch.autocast(representations.device.type, enabled=False):
        z = normalize(representations.flatten(1).float(), dim=1)
        gram = z @ z.T
        squared_distances = gram.diagonal()[:, None] + gram.diagonal() - 2 * gram
        kernel = torch.stack([torch.exp(-squared_distances / (2 * s)) for s in BANDWIDTHS]).sum(0)

        members = (sites.unique()[:, None] == sites).float()  # sites × N
        members = members / members.sum(dim=1, keepdim=True)
        means = members @ kernel @ members.T  # The mean kernel between each two sites.
        mmd = means.diagonal()[:, None] + means.diagonal() - 2 * means
        return torch.triu(mmd, diagonal=1).sum() / 2
