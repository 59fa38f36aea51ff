"""Dense-kNN, the default detector: how far each spot of a patch is from the nearest normal one.

Labels and diagnoses add a linear head, which also sees colour. docs/training.md explains each step.
"""

from collections.abc import Iterable, Iterator
from copy import deepcopy
from itertools import islice

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, interpolate, max_pool2d

from pcir.imaging.colour import COLOUR_STATISTICS
from pcir_training.data.loaders import ImageBatches
from pcir_training.data.stain import random_view, simulate_site
from pcir_training.detectors import dense_terms
from pcir_training.detectors.base import Step
from pcir_training.detectors.dense import (
    SUMMARISED_BATCHES,
    DenseDetector,
    colour_statistic,
    morphology,
)
from pcir_training.nn.backbones import Backbone
from pcir_training.nn.features import similarity_distortion, sum_stages, unit_length
from pcir_training.nn.memory_bank import Bank, sample_rows

CONTRAST = 0.75  # Of the grey input, in the standard deviations that the trunk was pretrained on.
SIDE = 96  # Smaller patches are enlarged towards this, or their nuclei are too small for the trunk.
KEPT_WINDOWS = 128  # Of each view in `learn`, so that memory does not grow with the input size.
REGULARISED_WINDOWS = 12  # Of each patch in a step, since the penalty's cost is quadratic.


class DenseKnn(DenseDetector):
    """A frozen trunk, a projection that trains under PCIR, and a memory bank of normal spots."""

    has_closed_form = True
    simulates_sites = True

    stages = (1, 2)
    descriptor_size = 48
    bank_size = 1024

    centre: Tensor
    initial_projection: Tensor
    direction: Tensor  # The head's weights.

    def __init__(self, backbone: Backbone, site_count: int) -> None:
        trunk = backbone.trunk(self.stages).eval()
        channels = sum(trunk.channels)
        super().__init__(backbone, site_count, channels)
        self.side = max(backbone.side, min(2 * backbone.side, SIDE))
        # Novelty and drift need a trunk that is blind to stain, and the head gains from colour.
        self.colour_trunk = None if backbone.wants_colour else deepcopy(trunk).requires_grad_(False)
        if self.colour_trunk:
            trunk.take_grey()
        self.trunk = trunk.requires_grad_(False)
        self.register_buffer("direction", torch.zeros(channels * (2 if self.colour_trunk else 1)))
        self.register_buffer("centre", torch.zeros(channels))
        self.register_buffer("initial_projection", torch.zeros(4 * channels, self.descriptor_size))
        self.projection = nn.Parameter(self.initial_projection.clone())
        self.normals = Bank(self.bank_size)

    def features(self, images: Tensor) -> Tensor:
        """Join the two stages on the coarser one's grid, less the mean normal feature."""
        images = images if self.head else self._enlarged(images)
        fine, coarse = self.trunk(CONTRAST * morphology(images) if self.colour_trunk else images)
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

    def head_inputs(self, images: Tensor, features: Tensor) -> list[Tensor]:
        """Add the colour trunk's maps. It sees half the resolution, for a quarter of the work."""
        if not self.colour_trunk:
            return [features]
        side = self.side // 4 * 4  # The INT8 export folds the stem, which needs an even side.
        stages = self.colour_trunk(avg_pool2d(self._enlarged(images)[..., :side, :side], 2))
        return [features, *(unit_length(stage.permute(0, 2, 3, 1)) for stage in stages)]

    def evidence(self, images: Tensor, features: Tensor) -> Tensor:
        """Apply the linear head at each position of each map, and add up on the features' grid."""
        maps = self.head_inputs(images, features)
        logits, start = [], 0
        for stage in maps:
            end = start + stage.shape[-1]
            logits.append((stage @ self.direction[start:end, None])[..., 0])
            start = end
        return sum_stages(logits)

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

    def learn(self, examples: ImageBatches) -> None:
        """Fit the head, and weigh the terms by cross-validation."""
        batches = ([self._measure(x), self._measure(random_view(x, 0.7))] for x in examples)
        columns = ([torch.stack(v, dim=1).cpu() for v in zip(*b, strict=True)] for b in batches)
        pooled, colours, descriptors = map(torch.cat, zip(*columns, strict=True))
        kinds, sites, slides, folds = dense_terms.describe_rows(examples.rows)
        novelty, normal = torch.zeros(len(kinds), 2), kinds == dense_terms.NORMAL
        for fold in folds.unique():
            bank = Bank(self.bank_size)
            bank.fill([descriptors[(folds != fold) & normal, 1].flatten(0, 1).float()])
            for some in (folds == fold).nonzero()[:, 0].split(32):
                novelty[some] = bank.nearest_unit(descriptors[some].float()).mean(dim=-1)
        measured = dense_terms.Examples(pooled, novelty, colours, kinds, sites, slides, folds)
        self.direction.copy_(dense_terms.fit_head(measured))
        weights, self.unseen_scores = dense_terms.choose_weights(measured)
        self.weigh(weights)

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

    def _measure(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Give each patch's mean input of the head, its colour statistics and its descriptors."""
        features = self.features(images)
        pooled = [stage.mean(dim=(1, 2)) for stage in self.head_inputs(images, features)]
        colours = [colour_statistic(images, n) for n in range(len(COLOUR_STATISTICS))]
        windows = self.windows(features).flatten(1, 2)
        windows = windows[:, torch.randperm(windows.shape[1])[:KEPT_WINDOWS]]
        descriptors = unit_length(windows @ self.projection).half()
        return torch.cat(pooled, dim=1), torch.stack(colours, dim=1), descriptors

    def _enlarged(self, images: Tensor) -> Tensor:
        is_small = images.shape[-1] < self.side
        return interpolate(images, self.side, mode="bilinear") if is_small else images

    def _normal_windows(self, normals: Iterable[Tensor]) -> Iterator[Tensor]:
        for images in islice(normals, SUMMARISED_BATCHES):
            yield self.windows(self.features(random_view(images))).flatten(0, 2)
