"""Red PANDA (Cohen et al., 2023): a code that holds an image's content and nothing of its site."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, l1_loss, normalize

from pcir_training.data.augment import blur, contrast, crop, one_of, saturation
from pcir_training.detectors.base import Detector, Scores, Step
from pcir_training.nn.backbones import Backbone
from pcir_training.nn.features import root
from pcir_training.nn.generator import SIDE, Generator
from pcir_training.nn.losses import nt_xent
from pcir_training.nn.memory_bank import Bank

CODE_WIDTH = 128
TEMPERATURE = 0.2
RECONSTRUCTION_WEIGHT = 0.3
POSITIVES = (
    partial(blur, sigma=(0.5 / SIDE, 1.5 / SIDE)),
    partial(contrast, factor=(0.6, 1.8)),
    partial(crop, area=(0.5, 1)),
    partial(saturation, factor=(0.6, 1.8)),
)


class RedPanda(Detector):
    keeps_batch_statistics = True

    def __init__(self, backbone: Backbone, site_count: int) -> None:
        super().__init__(backbone, site_count)
        self.trunk = backbone.trunk([4]).eval()
        self.head = nn.Linear(self.trunk.channels[0], CODE_WIDTH)
        self.generator = Generator(CODE_WIDTH, site_count)
        self.perceive = backbone.trunk([1, 2, 3]).requires_grad_(False).eval()
        self.normals = Bank(4096)

    def encode(self, images: Tensor) -> Tensor:  # N × 128, unit
        return normalize(self.head(self.trunk(images)[0].mean(dim=(2, 3))))

    def step(self, images: Tensor, sites: Tensor) -> Step:
        # With negatives from its own site only, a code gains nothing by telling sites apart.
        views = self.encode(torch.cat([images, one_of(images, POSITIVES)]))
        contrastive = nt_xent(views, TEMPERATURE, groups=sites.repeat(2))

        # The generator is told the site, so the code need only carry the rest.
        codes = views[: len(images)]
        drawn = self.generator(codes, sites).float()
        wanted = interpolate(images, (SIDE, SIDE), mode="bilinear", antialias=True)
        stages = zip(self.perceive(drawn), self.perceive(wanted), strict=True)
        perceptual = torch.stack([l1_loss(d.float(), w.float()) for d, w in stages]).mean()
        reconstruction = l1_loss(drawn, wanted) + perceptual
        return Step(contrastive + RECONSTRUCTION_WEIGHT * reconstruction, [codes], sites)

    def finish(self, normals: Iterable[Tensor], anomalies: Iterable[Tensor]) -> None:
        self.normals.fill(self.encode(x) for x in normals)

    def forward(self, images: Tensor) -> Scores:
        codes = self.encode(images)
        return Scores(root(self.normals(codes, 1))[:, 0], codes)
