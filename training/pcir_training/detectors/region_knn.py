"""Region-kNN: how far each region of a patch lies from the nearest normal regions."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, normalize

from pcir_training.backbones import Backbone
from pcir_training.bank import Bank, sample_rows
from pcir_training.detectors.base import Detector, Scores, Step
from pcir_training.stain import jitter_stain

GRID = 3
NEIGHBOURS = 5
RIDGE = 3.0  # Times the mean eigenvalue, so that whitening only damps the strongest directions.


class RegionKnn(Detector):
    has_closed_form = True
    simulates_sites = True

    pooling: Tensor
    initial_centre: Tensor
    initial_projection: Tensor

    def __init__(self, backbone: Backbone, site_count: int) -> None:
        super().__init__(backbone, site_count)
        self.trunk = backbone.trunk([2]).requires_grad_(False).eval()
        _, channels, side, _ = self.trunk(torch.zeros(1, 3, backbone.side, backbone.side))[0].shape
        # Adaptive pooling as a matrix, which exports for any size of map.
        cells = torch.eye(side * side).view(-1, side, side)
        self.register_buffer("pooling", adaptive_avg_pool2d(cells, GRID).flatten(1))
        self.register_buffer("initial_centre", torch.zeros(channels))
        self.register_buffer("initial_projection", torch.eye(channels))
        self.centre = nn.Parameter(torch.zeros(channels))
        self.projection = nn.Parameter(torch.eye(channels))
        self.normals = Bank(4096)

    def regions(self, images: Tensor) -> Tensor:  # N × 9 × C
        return normalize((self.trunk(images)[0].flatten(2) @ self.pooling).mT, dim=-1)

    def project(self, regions: Tensor) -> Tensor:
        return normalize((regions - self.centre) @ self.projection, dim=-1)

    def begin(self, normals: Iterable[Tensor]) -> None:
        """Centre the regions, and damp the directions along which stain moves them."""
        pairs = (
            torch.stack([self.regions(x), self.regions(jitter_stain(x))], dim=2).flatten(0, 1)
            for x in normals
        )
        regions, restained = sample_rows(pairs, 16384).unbind(dim=1)
        shifts = regions - restained
        values, vectors = torch.linalg.eigh(shifts.T @ shifts)
        scales = (1 + values / (RIDGE * values.mean()).clamp(min=1e-12)).rsqrt()
        self.initial_centre = self.centre.copy_(regions.mean(dim=0)).clone()
        self.initial_projection = self.projection.copy_(vectors * scales @ vectors.T).clone()

    def step(self, images: Tensor, sites: Tensor) -> Step:
        """The penalty alone is minimised by collapse, so the loss holds each site's geometry."""
        images = torch.cat([images, jitter_stain(images, alike=True)])
        sites = torch.cat([sites, sites + self.site_count]).repeat_interleave(GRID * GRID)
        regions = self.regions(images).flatten(0, 1)
        z = self.project(regions)
        start = normalize((regions - self.initial_centre) @ self.initial_projection, dim=-1)
        distortion = (z @ z.T - start @ start.T)[sites[:, None] == sites]
        return Step(distortion.square().mean(), [z], sites)

    def finish(self, normals: Iterable[Tensor], anomalies: Iterable[Tensor]) -> None:
        self.normals.fill(self.project(self.regions(x)).flatten(0, 1) for x in normals)

    def forward(self, images: Tensor) -> Scores:
        z = self.project(self.regions(images))
        distances = self.normals(z, NEIGHBOURS).mean(dim=-1)
        return Scores(distances.mean(dim=1), z.mean(dim=1), distances.unflatten(1, (GRID, GRID)))
