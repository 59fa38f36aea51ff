"""MeanShift (Reiss and Hoshen, 2021): contrastive fine-tuning about the centre of normal tissue."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pcir_training.data.augment import blur, crop, flip, grey, jitter_colour, sometimes
from pcir_training.detectors.base import Detector, Scores, Step
from pcir_training.nn.backbones import Backbone
from pcir_training.nn.features import RandomProjection, root
from pcir_training.nn.losses import nt_xent
from pcir_training.nn.memory_bank import Bank

TEMPERATURE = 0.25
NEIGHBOURS = 2


class MeanShift(Detector):
    keeps_batch_statistics = True  # Those that the centre was found with.

    centre: Tensor

    def __init__(self, backbone: Backbone, site_count: int) -> None:
        super().__init__(backbone, site_count)
        self.trunk = backbone.trunk([4]).eval()
        self.register_buffer("centre", torch.zeros(self.trunk.channels))
        self.normals = Bank(4096)
        self.sketch = RandomProjection(*self.trunk.channels)

    def encode(self, images: Tensor) -> Tensor:  # N × C, unit
        return normalize(self.trunk(images)[0].mean(dim=(2, 3)))

    def begin(self, normals: Iterable[Tensor]) -> None:
        self.centre = torch.cat([self.encode(x) for x in normals]).mean(dim=0)

    def step(self, images: Tensor, sites: Tensor) -> Step:
        z = self.encode(_view(torch.cat([images, images]))).float()
        angular = (z - normalize(self.centre, dim=0)).square().sum(dim=1).mean()
        return Step(nt_xent(z - self.centre, TEMPERATURE) + angular, [z], sites.repeat(2))

    def finish(self, normals: Iterable[Tensor], anomalies: Iterable[Tensor]) -> None:
        self.normals.fill(self.encode(x) for x in normals)

    def forward(self, images: Tensor) -> Scores:
        z = self.encode(images)
        return Scores(root(self.normals(z, NEIGHBOURS)).mean(dim=1), self.sketch(z))


def _view(images: Tensor) -> Tensor:
    images = sometimes(crop(images, area=(0.2, 1)), jitter_colour, 0.8)
    images = sometimes(images, grey, 0.2)
    images = sometimes(images, partial(blur, sigma=(0.1 / 224, 2 / 224)), 0.5)
    return sometimes(images, flip, 0.5)
