import math
from itertools import combinations
from statistics import fmean

import numpy as np
import pytest
import torch

from pcir_training.data.loaders import as_images
from pcir_training.penalty import pcir_penalty
from tests.training import tiny


def by_the_formula(representations, sites):
    unit = [z.ravel() / np.linalg.norm(z) for z in representations]
    groups = [[z for z, s in zip(unit, sites, strict=True) if s == site] for site in set(sites)]

    def mean_kernel(a, b, s):
        return fmean(math.exp(-(math.dist(u, v) ** 2) / (2 * s)) for u in a for v in b)

    return 0.5 * sum(
        mean_kernel(a, a, s) + mean_kernel(b, b, s) - 2 * mean_kernel(a, b, s)
        for a, b in combinations(groups, 2)
        for s in (0.5, 1.5, 5)
    )


@pytest.mark.parametrize("sites", [[0, 0, 1, 1], [7, 2, 7, 7, 2], [0, 1, 2, 0, 1, 2, 3], [4, 4, 4]])
@pytest.mark.parametrize("shape", [(5,), (3, 4, 4)])
def test_the_penalty_is_the_papers_formula(sites, shape):
    z = np.random.default_rng(0).normal(0.5, 1, (len(sites), *shape))
    found = pcir_penalty(torch.tensor(z), torch.tensor(sites))
    assert found.item() == pytest.approx(by_the_formula(z, sites), abs=2e-6)


def test_mixed_precision_does_not_reach_the_penalty():
    z = 1 + 0.05 * torch.randn(8, 64, generator=torch.Generator().manual_seed(0))
    sites = torch.arange(8) % 2
    with torch.autocast("cpu", torch.bfloat16):
        mixed = pcir_penalty(z, sites)
    assert mixed == pcir_penalty(z, sites)


def test_training_under_the_penalty_pulls_unseen_patches_of_two_sites_together():
    unseen = tiny.rows(slides=16)[32:96]
    images = as_images(torch.tensor(np.stack([row.image for row in unseen])))

    def separation(weight):
        """Against the spread within the sites, so that shrinking everything does not count."""
        z = tiny.fit(tiny.seeded(), pcir_weight=weight, epochs=10)(images).embedding
        a, b = z.detach().chunk(2)
        return (a.mean(dim=0) - b.mean(dim=0)).norm() / (a.var(dim=0) + b.var(dim=0)).sum().sqrt()

    assert separation(1) < 0.5 * separation(0)
