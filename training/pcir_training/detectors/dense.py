"""The score that dense-kNN and its distilled student share: novelty, solidity and a head."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from itertools import cycle, islice

import torch
from torch import Tensor

from pcir_training.data.stain import random_view
from pcir_training.detectors.base import Detector, Scores
from pcir_training.nn.anomaly_head import AnomalyHead
from pcir_training.nn.backbones import Backbone
from pcir_training.nn.features import RandomProjection

SUMMARISED_BATCHES = 16  # Of normal patches, for the projection, the bank and the score's scale.
HEAD_VIEWS = 640  # Augmented views of each class that the head learns from.
MIN_DEVIATION = 0.01  # A term that hardly varies on the training data must not swamp the others.


class DenseDetector(Detector):
    """Scores each position of a feature map, in standard deviations of normal patches' scores."""

    uses_known_anomalies = True

    own_mean_share = 0.35
    term_weights = (1.0, 0.2, 1.5)  # Of novelty, solidity and the head.

    term_means: Tensor
    term_scales: Tensor

    def __init__(self, backbone: Backbone, site_count: int, channels: int) -> None:
        super().__init__(backbone, site_count)
        self.head = AnomalyHead(channels + 2)
        # A flat patch can have no features, and its rounding errors must not be scaled up.
        self.embedder = RandomProjection(channels, min_length=0.01)
        self.register_buffer("term_means", torch.zeros(3))
        self.register_buffer("term_scales", torch.zeros(3))

    @abstractmethod
    def features(self, images: Tensor) -> Tensor:
        """Describe each position by a vector that averages zero on normal tissue: N×h×w×C."""

    @abstractmethod
    def novelty(self, features: Tensor) -> Tensor:
        """Map how unlike normal tissue each position is: N×h×w."""

    def embed(self, features: Tensor) -> Tensor:
        """Pool the features into the embedding that drift is measured on."""
        embedding: Tensor = self.embedder(features.mean(dim=(1, 2)))
        return embedding

    def forward(self, images: Tensor) -> Scores:
        """Add the standardised terms into a heat map, whose mean is the score."""
        features = self.features(images)
        terms = zip(self.terms(images, features), self.term_means, self.term_scales, strict=True)
        novelty, solid, evidence = ((term - mean) * scale for term, mean, scale in terms)
        heat = novelty + solid + evidence
        return Scores(heat.mean(dim=(1, 2)), self.embed(features), heat)

    def terms(self, images: Tensor, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Compute the novelty map, the patch's solidity and the head's map, on their own scales."""
        return self.novelty(features), solidity(images), self.head(_head_inputs(images, features))

    def finish(self, normals: Iterable[Tensor], anomalies: Iterable[Tensor]) -> None:
        """Train the head on any known anomalies, and standardise each term on normal patches."""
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
        self.term_scales = weights / weights.norm() / deviations.clamp(min=MIN_DEVIATION)

    def less_own_mean(self, features: Tensor) -> Tensor:
        """Subtract part of the patch's mean feature, which tells of its lab and of its tissue."""
        return features - self.own_mean_share * features.mean(dim=(1, 2), keepdim=True)

    def _patch_terms(self, batches: Iterable[Tensor]) -> Tensor:  # patches × 3
        maps = (self.terms(x, self.features(x)) for x in islice(batches, SUMMARISED_BATCHES))
        return torch.cat([torch.stack([t.mean(dim=(1, 2)) for t in terms], 1) for terms in maps])

    def _head_examples(self, batches: Iterable[Tensor]) -> Iterator[Tensor]:
        """Augment both classes alike, so that the augmentation cannot tell them apart."""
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
    red, green, blue = (channel + 0.05 for channel in images.split(1, dim=1))
    grey = torch.log(red * green * blue)
    grey = grey - grey[..., :1, :1]  # So that a flat patch is exactly zero, in any runtime.
    grey = grey - grey.mean(dim=(2, 3), keepdim=True)
    return grey / ((grey * grey).mean(dim=(2, 3), keepdim=True).sqrt() + 0.15)


def solidity(images: Tensor) -> Tensor:
    """Measure the share of a patch that is denser than its mean: N×1×1.

    It rises when crowded cells replace pale lumen and mucin, whatever the stain's strength.
    """
    return torch.sigmoid(-2 * morphology(images)).mean(dim=(2, 3), keepdim=True)[:, 0]


def _head_inputs(images: Tensor, features: Tensor) -> Tensor:
    """Add the shares of pixels that absorb red and that are dark, which grey input has lost."""
    red, green, blue = images.split(1, dim=1)
    absorbed = torch.cat([0.9 - red, 0.85 - (red + green + blue) / 3], dim=1)
    shares = absorbed.clamp(0.0, 0.16).mean(dim=(2, 3))[:, None, None] / 0.16 - 0.6
    return 5 * torch.cat([features, shares.expand(*features.shape[:3], -1)], dim=-1)
