"""CSI (Tack et al., 2020): contrast each image with other images and with its shifted copies."""

import logging
from collections.abc import Iterable

import torch
from kornia.augmentation import RandomHorizontalFlip
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from pcir_training.data.augment import colour_distortion, crop, in_turn, permute_tiles
from pcir_training.detectors.base import Detector, Scores, Step
from pcir_training.nn.backbones import Backbone
from pcir_training.nn.losses import nt_xent
from pcir_training.nn.memory_bank import Bank

log = logging.getLogger(__name__)

TEMPERATURE = 0.5
SHIFTS = 4


class Csi(Detector):
    """Scores a patch by its projection's norm, and its cosine to the nearest normal one."""

    def __init__(self, backbone: Backbone, site_count: int) -> None:
        super().__init__(backbone, site_count)
        if backbone.weights:
            log.warning("csi trains from scratch, so --weights %s is not used.", backbone.weights)
        self.trunk = backbone.blank_trunk([4])
        (width,) = self.trunk.channels
        self.head = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 128))
        self.shift_head = nn.Linear(width, SHIFTS)
        self.normals = Bank(4096)

    def pool(self, images: Tensor) -> Tensor:  # N × C
        """Return each image's pooled feature."""
        maps: Tensor = self.trunk(images)[0]
        return maps.mean(dim=(2, 3))

    def step(self, images: Tensor, sites: Tensor) -> Step:
        """Contrast two views of each shifted image, and classify the shift."""
        shifted = permute_tiles(in_turn(RandomHorizontalFlip())(torch.cat([images, images])))
        by_view = shifted.unflatten(0, (SHIFTS, 2, -1)).transpose(0, 1).flatten(0, 2)
        # Crops keep over half of each side, and so the seams that tell the shifts apart.
        augment = in_turn(*colour_distortion(), crop(images.shape[-1], (0.54, 1)))
        features = self.pool(augment(by_view))  # (2 views × 4 shifts × N) × C
        shifts = torch.arange(SHIFTS, device=sites.device).repeat_interleave(len(sites)).repeat(2)
        z = self.head(features)
        loss = nt_xent(z, TEMPERATURE) + cross_entropy(self.shift_head(features).float(), shifts)
        # Shifted copies stand for anomalies, and PCIR asks for invariance among normals only.
        unshifted = z.unflatten(0, (2, SHIFTS, -1))[:, 0].flatten(0, 1)
        return Step(loss, [unshifted], sites.repeat(2))

    def finish(self, normals: Iterable[Tensor], anomalies: Iterable[Tensor]) -> None:
        """Fill the bank with the directions of normal images."""
        self.normals.fill(normalize(self.head(self.pool(x))) for x in normals)

    def forward(self, images: Tensor) -> Scores:
        """Score by the negated product of the nearest cosine and the norm."""
        z = self.head(self.pool(images))
        direction = normalize(z)
        cosine = 1 - self.normals(direction, 1)[:, 0] / 2  # Of the nearest unit vector.
        return Scores(-cosine * z.float().norm(dim=1), direction)
