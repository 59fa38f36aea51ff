"""Dense-kNN, the default detector: how far each spot of a patch is from the nearest normal one.

docs/detectors.md explains each step, and docs/results.md shows what each is worth.
"""

from collections.abc import Iterable, Iterator
from itertools import cycle, islice

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, max_pool2d

from pcir_training.data.stain import random_view, simulate_site
from pcir_training.detectors.base import Detector, Scores, Step
from pcir_training.nn.anomaly_head import AnomalyHead
from pcir_training.nn.backbones import Backbone
from pcir_training.nn.features import RandomProjection, unit_length
from pcir_training.nn.memory_bank import Bank, sample_rows

SUMMARISED_BATCHES = 16  # Of normal patches, for the projection, the bank and the score's scale.
HEAD_VIEWS = 640  # Augmented views of each class that the head learns from.


class DenseKnn(Detector):
    """Nearest-neighbour distances of local descriptors, and a head for any known anomalies."""

    has_closed_form = True
    simulates_sites = True
    uses_known_anomalies = True

    grey = True
    stages = (1, 2)
    own_mean_share = 0.35  # Of a patch's mean feature, which holds both its lab and its diagnosis.
    descriptor_size = 48
    bank_size = 1024
    term_weights = (1.0, 0.2, 1.5)  # Of novelty, solidity and the head, in standard deviations.

    centre: Tensor
    initial_projection: Tensor
    term_means: Tensor
    term_scales: Tensor

    def __init__(self, backbone: Backbone, site_count: int) -> None:
        super().__init__(backbone, site_count)
        self.grey = self.grey and not backbone.wants_colour
        self.trunk = backbone.trunk(self.stages).eval()
        if self.grey:
            self.trunk.take_grey()
        self.trunk.requires_grad_(False)
        channels = sum(self.trunk.channels)
        self.register_buffer("centre", torch.zeros(channels))
        self.register_buffer("initial_projection", torch.zeros(4 * channels, self.descriptor_size))
        self.projection = nn.Parameter(self.initial_projection.clone())
        self.normals = Bank(self.bank_size)
        self.head = AnomalyHead(channels + 2)
        self.embedder = RandomProjection(channels)
        self.register_buffer("term_means", torch.zeros(3))
        self.register_buffer("term_scales", torch.zeros(3))

    def features(self, images: Tensor) -> Tensor:
        """Join the two stages on the coarser one's grid, less the mean normal feature: N×h×w×C."""
        fine, coarse = self.trunk(0.75 * morphology(images) if self.grey else images)
        side = coarse.shape[-1]
        fine = max_pool2d(fine, round(fine.shape[-1] / side), ceil_mode=True)[..., :side, :side]
        stages = [unit_length(stage.permute(0, 2, 3, 1)) for stage in (fine, coarse)]
        return torch.cat(stages, dim=-1) - self.centre

    def windows(self, features: Tensor) -> Tensor:
        """Join each 2×2 neighbouring positions, so that their arrangement counts as well."""
        f = features - self.own_mean_share * features.mean(dim=(1, 2), keepdim=True)
        return torch.cat([f[:, :-1, :-1], f[:, :-1, 1:], f[:, 1:, :-1], f[:, 1:, 1:]], dim=-1)

    def descriptors(self, features: Tensor) -> Tensor:
        """Project the windows to the unit vectors that the bank holds and PCIR regularises."""
        return unit_length(self.windows(features) @ self.projection)

    def begin(self, normals: Iterable[Tensor]) -> None:
        """Find the mean normal feature, and start the projection at the principal components."""
        windows = sample_rows(_rows(self.windows(self.features(x)) for x in _views(normals)), 8192)
        mean = windows.unflatten(1, (4, -1)).mean(dim=(0, 1))
        self.centre += mean / (1 - self.own_mean_share)
        _, _, components = torch.pca_lowrank(
            windows, min(2 * self.descriptor_size, len(windows)), niter=4
        )
        components = components[:, : self.descriptor_size]
        self.initial_projection[:, : components.shape[1]] = components
        self.projection.copy_(self.initial_projection)

    def step(self, images: Tensor, sites: Tensor) -> Step:
        """Keep the similarities within each site, since PCIR alone is minimised by collapse."""
        windows = self.windows(
            self.features(torch.cat([images, simulate_site(images, alike=True)]))
        ).flatten(1, 2)
        windows = windows[:, torch.randperm(windows.shape[1])[:12]]
        sites = torch.cat([sites, sites + self.site_count]).repeat_interleave(windows.shape[1])
        z, initial = (
            unit_length(windows.flatten(0, 1) @ projection)
            for projection in (self.projection, self.initial_projection)
        )
        same_site = sites[:, None] == sites
        distortion = (z @ z.T - initial @ initial.T).square()
        return Step((distortion * same_site).sum() / same_site.sum(), [z], sites)

    def finish(self, normals: Iterable[Tensor], anomalies: Iterable[Tensor]) -> None:
        """Fill the bank, train the head, and put each term on the scale of its normal values."""
        self.normals.fill(_rows(self.descriptors(self.features(x)) for x in _views(normals)))
        has_anomalies = any(len(batch) for batch in anomalies)
        if has_anomalies:
            self.head.fit(self._head_examples(normals), self._head_examples(anomalies))
        normal = self._patch_terms(normals)
        weights = normal.new_tensor(self.term_weights)
        if has_anomalies:
            # Novelty finds what the known anomalies don't show, so it keeps its weight unless it
            # ranks those at about chance, and keeps a quarter even then.
            auroc = (self._patch_terms(anomalies)[:, :1] > normal[:, 0]).float().mean()
            weights[0] *= (5 * (auroc - 0.5)).clamp(0.25, 1)
        else:
            weights[-1] = 0
        deviations, self.term_means = torch.std_mean(normal, dim=0, correction=0)
        self.term_scales = weights / weights.norm() / deviations.clamp(min=1e-3)

    def terms(self, images: Tensor, features: Tensor) -> Tensor:
        """Map novelty, solidity and the head's logit over the patch: N×h×w×3."""
        novelty = self.normals.nearest_unit(self.descriptors(features))
        novelty = interpolate(novelty[:, None], features.shape[1:3], mode="bilinear")[:, 0]
        evidence = self.head(_head_inputs(images, features))
        return torch.stack([novelty, solidity(images).expand_as(novelty), evidence], dim=-1)

    def forward(self, images: Tensor) -> Scores:
        features = self.features(images)
        heat = (self.terms(images, features) - self.term_means) @ self.term_scales
        embedding = self.embedder(features.mean(dim=(1, 2)) + self.centre)
        return Scores(heat.mean(dim=(1, 2)), embedding, heat)

    def _patch_terms(self, batches: Iterable[Tensor]) -> Tensor:
        maps = (self.terms(x, self.features(x)) for x in islice(batches, SUMMARISED_BATCHES))
        return torch.cat([terms.mean(dim=(1, 2)) for terms in maps])

    def _head_examples(self, batches: Iterable[Tensor]) -> Iterator[Tensor]:
        """Both classes get the same augmentation, so that it cannot tell them apart."""
        taken = 0
        for images in cycle(batches):
            view = random_view(images, restained_share=0.7)
            yield _head_inputs(view, self.features(view))
            if (taken := taken + len(images)) >= HEAD_VIEWS:
                return


def morphology(images: Tensor) -> Tensor:
    """Reduce to one channel of optical density, negated, at one brightness and contrast.

    A lab's stain multiplies the density and its lamp shifts it, so this removes most of both.
    """
    grey = torch.log(images + 0.05).mean(dim=1, keepdim=True)
    grey = grey - grey[..., :1, :1]  # So that a flat patch is exactly zero, in any runtime.
    grey = grey - grey.mean(dim=(2, 3), keepdim=True)
    return grey / (grey.square().mean(dim=(2, 3), keepdim=True).sqrt() + 0.05)


def solidity(images: Tensor) -> Tensor:
    """Measure the share of a patch that is denser than its mean: N×1×1.

    It rises when crowded cells replace pale lumen and mucin, whatever the stain's strength.
    """
    return torch.sigmoid(-2 * morphology(images)).mean(dim=(2, 3), keepdim=True)[:, 0]


def _head_inputs(images: Tensor, features: Tensor) -> Tensor:
    """Add the shares of pixels that absorb red and that are dark, which grey input has lost."""
    pixels = images[..., ::2, ::2]
    absorbed = torch.stack([0.9 - pixels[:, 0], 0.85 - pixels.mean(dim=1)], dim=-1)
    shares = (absorbed / 0.16).clamp(0, 1).mean(dim=(1, 2), keepdim=True) - 0.6
    return 5 * torch.cat([features, shares.expand(*features.shape[:3], -1)], dim=-1)


def _views(normals: Iterable[Tensor]) -> Iterator[Tensor]:
    return map(random_view, islice(normals, SUMMARISED_BATCHES))


def _rows(maps: Iterable[Tensor]) -> Iterator[Tensor]:
    return (batch.flatten(0, 2) for batch in maps)
