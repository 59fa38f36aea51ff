"""Red PANDA (Cohen et al., 2023): a code that holds an image's content and nothing of its site."""

from collections.abc import Iterable
from itertools import pairwise

import torch
from kornia.augmentation import ColorJitter
from torch import Tensor, nn
from torch.nn.functional import group_norm, interpolate, l1_loss, leaky_relu, normalize

from pcir_training.data.augment import blur, crop, one_of
from pcir_training.detectors.base import Detector, Scores, Step
from pcir_training.nn.backbones import Backbone
from pcir_training.nn.features import root
from pcir_training.nn.losses import nt_xent
from pcir_training.nn.memory_bank import Bank

CODE_WIDTH = 128
TEMPERATURE = 0.2
RECONSTRUCTION_WEIGHT = 0.3
SIDE = 64  # Of the generator's images.

_WIDTHS = (128, 128, 64, 32, 16)  # The generator's, at 4 px and after each doubling.
_STYLE = 64
_SLOPE = 0.2


class RedPanda(Detector):
    """Scores a patch by the distance from its code to the nearest normal one."""

    keeps_batch_statistics = True

    def __init__(self, backbone: Backbone, site_count: int) -> None:
        super().__init__(backbone, site_count)
        self.trunk = backbone.trunk([4]).eval()
        self.head = nn.Linear(self.trunk.channels[0], CODE_WIDTH)
        self.generator = Generator(CODE_WIDTH, site_count)
        self.perceive = backbone.trunk([1, 2, 3]).requires_grad_(False).eval()
        self.normals = Bank(4096)

    def encode(self, images: Tensor) -> Tensor:  # N × 128, unit
        """Return each image's code."""
        return normalize(self.head(self.trunk(images)[0].mean(dim=(2, 3))))

    def step(self, images: Tensor, sites: Tensor) -> Step:
        """Contrast views within each site, and rebuild each image from its code."""
        side = images.shape[-1]
        jitters = ColorJitter(contrast=(0.6, 1.8)), ColorJitter(saturation=(0.6, 1.8))
        changes = [blur((0.5 * side / SIDE, 1.5 * side / SIDE)), *jitters, crop(side, (0.5, 1))]
        # With negatives from its own site only, a code gains nothing by telling sites apart.
        views = self.encode(torch.cat([images, one_of(changes)(images)]))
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
        """Fill the bank with the codes of normal images."""
        self.normals.fill(self.encode(x) for x in normals)

    def forward(self, images: Tensor) -> Scores:
        """Score by the distance to the nearest normal code."""
        codes = self.encode(images)
        return Scores(root(self.normals(codes, 1))[:, 0], codes)


class _UpsamplingBlock(nn.Module):
    """Upsample, convolve, then AdaIN: the style sets each channel's scale and offset."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
        self.modulation = nn.Linear(_STYLE, 2 * outputs)

    def forward(self, maps: Tensor, style: Tensor) -> Tensor:
        maps = leaky_relu(self.convolution(interpolate(maps, scale_factor=2)), _SLOPE)
        scale, offset = self.modulation(style)[..., None, None].chunk(2, dim=1)
        adapted: Tensor = group_norm(maps, maps.shape[1]) * (1 + scale) + offset
        return adapted


class Generator(nn.Module):
    """Draws an image from a code, in the style of a site."""

    def __init__(self, code_width: int, site_count: int) -> None:
        super().__init__()
        self.styles = nn.Embedding(site_count, _STYLE)
        self.expand = nn.Sequential(
            nn.Linear(code_width, 256),
            nn.LeakyReLU(_SLOPE),
            nn.Linear(256, _WIDTHS[0] * 4 * 4),
            nn.LeakyReLU(_SLOPE),
            nn.Unflatten(1, (_WIDTHS[0], 4, 4)),
        )
        self.blocks = nn.ModuleList(_UpsamplingBlock(*widths) for widths in pairwise(_WIDTHS))
        self.colour = nn.Sequential(nn.Conv2d(_WIDTHS[-1], 3, 3, padding=1), nn.Sigmoid())

    def forward(self, codes: Tensor, sites: Tensor) -> Tensor:  # N × 3 × 64 × 64
        """Draw each code in its site's style."""
        maps, style = self.expand(codes), self.styles(sites)
        for block in self.blocks:
            maps = block(maps, style)
        images: Tensor = self.colour(maps)
        return images
