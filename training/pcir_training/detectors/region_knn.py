"""Region-kNN: how far each region of a patch lies from the nearest normal regions.

It weighs regions by their stain, which suits one lab and misleads at another. Its attributes' names
are the keys of stored weights.
"""

from collections.abc import Iterable, Iterator

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool1d, normalize

from pcir_training.data.stain import simulate_site
from pcir_training.detectors.base import Detector, Scores, Step
from pcir_training.nn.backbones import Backbone
from pcir_training.nn.features import similarity_distortion
from pcir_training.nn.memory_bank import Bank, sample_rows


class RegionKnn(Detector):
    """Nearest-neighbour distances of 3×3 regions, weighted by their share of haematoxylin."""

    has_closed_form = True
    simulates_sites = True
    uses_known_anomalies = True

    grey = True
    stage = 2
    grid = 3
    neighbours = 10
    ridge = 2.0  # Times the mean eigenvalue, so that whitening damps only the strongest directions.

    pooling: Tensor
    pixel_pooling: Tensor
    initial_centre: Tensor
    initial_projection: Tensor
    evidence_weight: Tensor

    def __init__(self, backbone: Backbone, site_count: int) -> None:
        super().__init__(backbone, site_count)
        self.grey = self.grey and not backbone.wants_colour
        self.trunk = backbone.trunk([self.stage]).eval()
        _, channels, side, _ = self.trunk(torch.zeros(1, 3, backbone.side, backbone.side))[0].shape
        if self.grey:
            self.trunk.take_grey()
        self.trunk.requires_grad_(False)
        self.register_buffer("pooling", _pooling(side, self.grid))
        self.register_buffer("pixel_pooling", _pooling(backbone.side, self.grid))
        self.register_buffer("initial_centre", torch.zeros(channels))
        self.register_buffer("initial_projection", torch.eye(channels))
        self.centre = nn.Parameter(torch.zeros(channels))
        self.projection = nn.Parameter(torch.eye(channels))
        self.normals = Bank(4096)
        self.classifier = nn.Linear(channels, 1).requires_grad_(False)
        self.register_buffer("evidence_weight", torch.tensor(0.0))

    def regions(self, images: Tensor) -> Tensor:  # N × regions × C
        """Average the trunk's features over each region, at unit length."""
        if self.grey:  # At one brightness and contrast, since colour mostly tells of the site.
            grey = images.mean(dim=1, keepdim=True)
            grey = grey - grey.mean(dim=(2, 3), keepdim=True)
            images = grey / (grey.square().mean(dim=(2, 3), keepdim=True).sqrt() + 0.04)
        return normalize((self.trunk(images)[0].flatten(2) @ self.pooling).mT, dim=-1)

    def project(self, regions: Tensor) -> Tensor:
        """Map regions to the unit vectors that the bank holds and PCIR regularises."""
        return normalize((regions - self.centre) @ self.projection, dim=-1)

    def begin(self, normals: Iterable[Tensor]) -> None:
        """Centre the regions, and damp the directions along which a new site moves them."""
        pairs = (
            torch.stack([self.regions(x), self.regions(simulate_site(x))], dim=2).flatten(0, 1)
            for x in normals
        )
        regions, elsewhere = sample_rows(pairs, 16384).unbind(dim=1)
        shifts = regions - elsewhere
        values, vectors = torch.linalg.eigh(shifts.T @ shifts)
        scales = (1 + values / (self.ridge * values.mean()).clamp(min=1e-12)).rsqrt()
        self.initial_centre = self.centre.copy_(regions.mean(dim=0)).clone()
        self.initial_projection = self.projection.copy_(vectors * scales @ vectors.T).clone()

    def step(self, images: Tensor, sites: Tensor) -> Step:
        """Keep the similarities within each site, since PCIR alone is minimised by collapse."""
        regions = self.regions(torch.cat([images, simulate_site(images, alike=True)]))
        sites = torch.cat([sites, sites + self.site_count]).repeat_interleave(regions.shape[1])
        regions = regions.flatten(0, 1)
        z = self.project(regions)
        start = normalize((regions - self.initial_centre) @ self.initial_projection, dim=-1)
        return Step(similarity_distortion(z, start, sites), [z], sites)

    def finish(self, normals: Iterable[Tensor], anomalies: Iterable[Tensor]) -> None:
        """Fill the bank, and fit a logistic regression to any known anomalies."""
        self.normals.fill(self.views(normals, count=2))
        if len(anomalous := sample_rows(self.views(anomalies, count=8), 8192)):
            labels = [0] * len(self.normals) + [1] * len(anomalous)
            fitted = LogisticRegression(C=3000 / len(labels), class_weight="balanced", max_iter=500)
            fitted.fit(torch.cat([self.normals.vectors, anomalous]).cpu().numpy(), labels)
            self.classifier.weight.copy_(torch.from_numpy(fitted.coef_))
            self.classifier.bias.copy_(torch.from_numpy(fitted.intercept_))
            self.evidence_weight.fill_(4)

    def views(self, batches: Iterable[Tensor], count: int) -> Iterator[Tensor]:
        """Yield the patches' projected regions: as they are, then turned and restained."""
        for number, images in enumerate(batches):
            yield self.project(self.regions(images)).flatten(0, 1)
            for view in range(number + 1, number + count):
                turned = (images.mT if view % 2 else images).rot90(view // 2, dims=(2, 3))
                yield self.project(self.regions(simulate_site(turned))).flatten(0, 1)

    def forward(self, images: Tensor) -> Scores:
        """Score by the regions' novelty and evidence, weighted by how much red they absorb."""
        z = self.project(self.regions(images))
        novelty = self.normals(z, self.neighbours).mean(dim=-1)
        evidence = self.evidence_weight * self.classifier(z).squeeze(-1).sigmoid()
        # Empty space and loose stroma vary a lot, and hold no cells that could be anomalous.
        share = 0.05 + ((0.9 - images[:, 0]) / 0.16).clamp(0, 1).flatten(1) @ self.pixel_pooling
        heat = (novelty + evidence) * (share / (share.mean(dim=1, keepdim=True) + 0.2))
        return Scores(heat.mean(dim=1), z.mean(dim=1), heat.unflatten(1, (self.grid, self.grid)))


def _pooling(side: int, grid: int) -> Tensor:
    """Adaptive average pooling as a side² × grid² matrix, which exports for any size of map."""
    along = adaptive_avg_pool1d(torch.eye(side), grid)
    return torch.kron(along, along)
