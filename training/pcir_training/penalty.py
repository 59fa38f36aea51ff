"""Partial conditional invariant regularisation (Carvalho et al., NeurIPS 2023)."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

BANDWIDTHS = (0.5, 1.5, 5.0)


def pcir_penalty(representations: Tensor, sites: Tensor) -> Tensor:
    """Return half the sum, over pairs of sites and over bandwidths, of the biased MMD².

    Each row of `representations` is flattened and scaled to unit length. One site gives zero.
    """
    # The kernel's values lie close together, and half precision would lose their differences.
    with torch.autocast(representations.device.type, enabled=False):
        z = normalize(representations.flatten(1).float(), dim=1)
        gram = z @ z.T
        squared_distances = gram.diagonal()[:, None] + gram.diagonal() - 2 * gram
        kernel = torch.stack([torch.exp(-squared_distances / (2 * s)) for s in BANDWIDTHS]).sum(0)

        # Over all pairs of S sites, the mean kernel within a site is added S − 1 times, and that
        # between two sites is subtracted. Listing the sites instead would wait for the GPU.
        same_site = sites[:, None] == sites
        shares = 1 / same_site.sum(dim=1)
        signs = same_site * shares.sum().round() - 1
        return shares @ (signs * kernel) @ shares / 2
