"""Dense-kNN, the default detector: how far each spot of a patch is from the nearest normal one.

docs/detectors.md explains each step, and docs/results.md shows what each is worth.
"""

from collections.abc import Iterable, Iterator
from itertools import islice

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, max_pool2d

from pcir_training.data.stain import random_view, simulate_site
from pcir_training.detectors.base import Step
from pcir_training.detectors.dense import SUMMARISED_BATCHES, DenseDetector, morphology
from pcir_training.nn.backbones import Backbone
from pcir_training.nn.features import similarity_distortion, unit_length
from pcir_training.nn.memory_bank import Bank, sample_rows

CONTRAST = 0.75  # Of the grey input, in the standard deviations that the trunk was pretrained on.
REGULARISED_WINDOWS = 12  # Of each patch in a step, since the penalty's cost is quadratic.


class DenseKnn(DenseDetector):
    """A frozen trunk, a projection that trains under PCIR, and a memory bank of normal spots."""

    has_closed_form = True
    simulates_sites = True

    grey = True
    stages = (1, 2)
    descriptor_size = 48
    bank_size = 1024

    centre: Tensor
    initial_projection: Tensor

    def __init__(self, backbone: Backbone, site_count: int) -> None:
        trunk = backbone.trunk(self.stages).eval()
        channels = sum(trunk.channels)
        super().__init__(backbone, site_count, channels)
        self.grey = self.grey and not backbone.wants_colour
        if self.grey:
            trunk.take_grey()
        self.trunk = trunk.requires_grad_(False)
        self.register_buffer("centre", torch.zeros(channels))
        self.register_buffer("initial_projection", torch.zeros(4 * channels, self.descriptor_size))
        self.projection = nn.Parameter(self.initial_projection.clone())
        self.normals = Bank(self.bank_size)

    def features(self, images: Tensor) -> Tensor:
        """Join the two stages on the coarser one's grid, less the mean normal feature."""
        fine, coarse = self.trunk(CONTRAST * morphology(images) if self.grey else images)
        side = coarse.shape[-1]
        fine = max_pool2d(fine, round(fine.shape[-1] / side), ceil_mode=True)[..., :side, :side]
        stages = [unit_length(stage.permute(0, 2, 3, 1)) for stage in (fine, coarse)]
        return torch.cat(stages, dim=-1) - self.centre

    def windows(self, features: Tensor) -> Tensor:
        """Join each 2×2 neighbouring positions, so that their arrangement counts as well."""
        f = self.less_own_mean(features)
        return torch.cat([f[:, :-1, :-1], f[:, :-1, 1:], f[:, 1:, :-1], f[:, 1:, 1:]], dim=-1)

    def novelty(self, features: Tensor) -> Tensor:
        """Find each window's squared distance to the bank, back on the features' grid."""
        distances = self.normals.nearest_unit(unit_length(self.windows(features) @ self.projection))
        return interpolate(distances[:, None], features.shape[1:3], mode="bilinear")[:, 0]

    def embed(self, features: Tensor) -> Tensor:
        """Pool the features as the trunk gave them, so that a typical patch is not near zero."""
        return super().embed(features.mean(dim=(1, 2), keepdim=True) + self.centre)

    def begin(self, normals: Iterable[Tensor]) -> None:
        """Find the mean normal feature, and start the projection at the principal components."""
        windows = sample_rows(self._normal_windows(normals), 8192)
        self.centre += windows.unflatten(1, (4, -1)).mean(dim=(0, 1)) / (1 - self.own_mean_share)
        rank = min(2 * self.descriptor_size, *windows.shape)
        components = torch.pca_lowrank(windows, rank, niter=4)[2][:, : self.descriptor_size]
        self.initial_projection[:, : components.shape[1]] = components
        self.projection.copy_(self.initial_projection)

    def step(self, images: Tensor, sites: Tensor) -> Step:
        """Keep the similarities within each site, since PCIR alone is minimised by collapse."""
        features = self.features(torch.cat([images, simulate_site(images, alike=True)]))
        windows = self.windows(features).flatten(1, 2)
        windows = windows[:, torch.randperm(windows.shape[1])[:REGULARISED_WINDOWS]]
        sites = torch.cat([sites, sites + self.site_count]).repeat_interleave(windows.shape[1])
        z, initial = (
            unit_length(windows.flatten(0, 1) @ projection)
            for projection in (self.projection, self.initial_projection)
        )
        return Step(similarity_distortion(z, initial, sites), [z], sites)

    def finish(self, normals: Iterable[Tensor], anomalies: Iterable[Tensor]) -> None:
        """Fill the bank with the trained projection's descriptors, and then fit the score."""
        self.normals.fill(unit_length(w @ self.projection) for w in self._normal_windows(normals))
        super().finish(normals, anomalies)

    def _normal_windows(self, normals: Iterable[Tensor]) -> Iterator[Tensor]:
        for images in islice(normals, SUMMARISED_BATCHES):
            yield self.windows(self.features(random_view(images))).flatten(0, 2)
