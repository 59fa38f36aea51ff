"""MeanShift (Reiss and Hoshen, 2021): contrastive fine-tuning about the centre of normal tissue."""

from collections.abc import Iterable

import torch
from kornia.augmentation import RandomHorizontalFlip
from torch import Tensor
from torch.nn.functional import normalize

from pcir_training.data.augment import blur, colour_distortion, crop, in_turn
from pcir_training.detectors.base import Detector, Scores, Step
from pcir_training.nn.backbones import Backbone
from pcir_training.nn.features import RandomProjection, root
from pcir_training.nn.losses import nt_xent
from pcir_training.nn.memory_bank import Bank

TEMPERATURE = 0.25
NEIGHBOURS = 2


class MeanShift(Detector):
    """Scores a patch by the distance from its pooled feature to the nearest normal ones."""

    keeps_batch_statistics = True  # Those that the centre was found with.

    centre: Tensor

    def __init__(self, backbone: Backbone, site_count: int) -> None:
        super().__init__(backbone, site_count)
        self.trunk = backbone.trunk([4]).eval()
        self.register_buffer("centre", torch.zeros(self.trunk.channels))
        self.normals = Bank(4096)
        self.sketch = RandomProjection(*self.trunk.channels)

    def encode(self, images: Tensor) -> Tensor:  # N × C, unit
        """Return each image's pooled feature."""
        return normalize(self.trunk(images)[0].mean(dim=(2, 3)))

    def begin(self, normals: Iterable[Tensor]) -> None:
        """Find the centre of normal features under the initial weights."""
        self.centre = torch.cat([self.encode(x) for x in normals]).mean(dim=0)

    def step(self, images: Tensor, sites: Tensor) -> Step:
        """Contrast two views about the centre, and add the angular term."""
        side = images.shape[-1]
        soften = blur((0.1 * side / 224, 2 * side / 224), probability=0.5)
        view = in_turn(crop(side, (0.2, 1)), *colour_distortion(), soften, RandomHorizontalFlip())
        z = self.encode(view(torch.cat([images, images]))).float()
        shifted = z - normalize(self.centre, dim=0)
        angular = shifted.square().sum() / len(images)  # Both views' terms are added.
        return Step(nt_xent(shifted, TEMPERATURE) + angular, [z], sites.repeat(2))

    def finish(self, normals: Iterable[Tensor], anomalies: Iterable[Tensor]) -> None:
        """Fill the bank with the trained features of normal images."""
        self.normals.fill(self.encode(x) for x in normals)

    def forward(self, images: Tensor) -> Scores:
        """Score by the mean distance to the nearest normal features."""
        z = self.encode(images)
        return Scores(root(self.normals(z, NEIGHBOURS)).mean(dim=1), self.sketch(z))
