"""The score that dense-kNN and its distilled student share: novelty, colour and a head."""

from abc import abstractmethod
from collections.abc import Iterable
from functools import reduce
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from pcir.imaging.colour import COLOUR_STATISTICS
from pcir_training.data.loaders import ImageBatches
from pcir_training.detectors.base import Detector, Scores
from pcir_training.detectors.dense_terms import NOVELTY_ALLOWANCE, Weights
from pcir_training.nn.backbones import Backbone
from pcir_training.nn.features import RandomProjection

SUMMARISED_BATCHES = 16  # Of normal patches, for the projection, the bank and the score's scale.
MIN_DEVIATION = 0.01  # A term that hardly varies on the training data must not swamp the others.


class DenseDetector(Detector):
    """Scores each position of a feature map, in standard deviations of normal patches' scores.

    Where there are labels or diagnoses, training calls `learn` after `begin`.
    """

    uses_known_anomalies = True

    own_mean_share = 0.35

    term_means: Tensor  # Of novelty, colour and the head, as are the scales.
    term_scales: Tensor
    term_weights: Tensor  # `weights`, in the form that is stored.

    def __init__(self, backbone: Backbone, site_count: int, channels: int) -> None:
        super().__init__(backbone, site_count)
        self.weights = Weights()
        self.head: Format2Head | None = None
        # Each site's scores of normal patches under cross-validation, if `learn` ran.
        self.unseen_scores: list[Tensor] = []
        # A flat patch can have no features, and its rounding errors must not be scaled up.
        self.embedder = RandomProjection(channels, min_length=0.01)
        for name in ("term_means", "term_scales", "term_weights"):
            self.register_buffer(name, torch.zeros(3))
        self.register_load_state_dict_pre_hook(DenseDetector._before_loading)  # type: ignore[no-untyped-call]

    @abstractmethod
    def features(self, images: Tensor) -> Tensor:
        """Describe each position by a vector that averages zero on normal tissue: N×h×w×C."""

    @abstractmethod
    def novelty(self, features: Tensor) -> Tensor:
        """Map how unlike normal tissue each position is: N×h×w."""

    @abstractmethod
    def evidence(self, images: Tensor, features: Tensor) -> Tensor:
        """Map how like the known anomalies each position is, which is the head's term: N×h×w."""

    @abstractmethod
    def learn(self, examples: ImageBatches) -> None:
        """Fit the head and the terms' weights to normal, anomalous and diagnosed rows."""

    def embed(self, features: Tensor) -> Tensor:
        """Pool the features into the embedding that drift is measured on."""
        embedding: Tensor = self.embedder(features.mean(dim=(1, 2)))
        return embedding

    def forward(self, images: Tensor) -> Scores:
        """Add the weighted terms into a heat map, whose mean is the score."""
        features = self.features(images)
        terms = self.standard_terms(images, features)
        heat = terms[0]
        if self.head:
            heat = heat + terms[1] + terms[2]
        elif len(terms) > 1:
            heat = reduce(torch.add, (self.weights.shares()[n] * t for n, t in terms.items()))
            # A lesion unlike the known ones may look very normal to the head.
            shortfall = (terms[0] - heat).mean(dim=(1, 2), keepdim=True) - NOVELTY_ALLOWANCE
            heat = heat + shortfall.relu()
        return Scores(heat.mean(dim=(1, 2)), self.embed(features), heat)

    def terms(self, images: Tensor, features: Tensor) -> dict[int, Tensor]:
        """Map each term that has a weight, on its own scale and under its number: N×h×w."""
        terms = {0: (novelty := self.novelty(features))}
        if self.head:
            return terms | dict(enumerate(self.head(images, features), 1))
        if self.weights.colour:
            colour = colour_statistic(images, self.weights.statistic)
            terms[1] = colour[:, None, None].expand_as(novelty)
        if self.weights.head:
            terms[2] = self.evidence(images, features)
        return terms

    def standard_terms(self, images: Tensor, features: Tensor) -> dict[int, Tensor]:
        """Give `terms` in standard deviations of normal patches' means."""
        terms = self.terms(images, features).items()
        return {n: (term - self.term_means[n]) * self.term_scales[n] for n, term in terms}

    def finish(self, normals: Iterable[Tensor], anomalies: Iterable[Tensor]) -> None:
        """Standardise each term on normal patches. It is `learn` that takes the anomalies."""
        self.head = None  # A resumed checkpoint may have brought one, untrained.
        batches = [self.terms(x, self.features(x)) for x in islice(normals, SUMMARISED_BATCHES)]
        for n in batches[0]:
            means = torch.cat([terms[n].mean(dim=(1, 2)) for terms in batches])
            deviation, self.term_means[n] = torch.std_mean(means, correction=0)
            self.term_scales[n] = 1 / deviation.clamp(min=MIN_DEVIATION)

    def weigh(self, weights: Weights) -> None:
        """Set the terms' weights. As plain numbers, they keep unused terms out of the graph."""
        self.weights = weights
        self.term_weights.copy_(torch.tensor(weights))

    def named_weights(self) -> dict[str, float]:
        """Name the share of each term that counts, for the bundle to record."""
        names = "novelty", COLOUR_STATISTICS[self.weights.statistic], "head"
        return {
            name: round(w, 2) for name, w in zip(names, self.weights.shares(), strict=True) if w
        }

    def less_own_mean(self, features: Tensor) -> Tensor:
        """Subtract part of the patch's mean feature, which tells of its lab and of its tissue."""
        return features - self.own_mean_share * features.mean(dim=(1, 2), keepdim=True)

    def _before_loading(self, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        """Take the shape of the weights that are about to be loaded."""
        if (first := state.get(f"{prefix}head.layers.0.weight")) is not None:
            self.head = Format2Head(first.shape[1]).to(self.term_means.device)
            for name, unused in self.state_dict(prefix=prefix).items():
                state.setdefault(name, unused)
        head, colour, statistic = state[f"{prefix}term_weights"].tolist()
        self.weigh(Weights(head, colour, round(statistic)))


class Format2Head(nn.Module):
    """The two terms beside novelty in the weights of a bundle of format 2."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        layers = nn.Linear(channels, 64), nn.ReLU(), nn.Identity(), nn.Linear(64, 1)
        self.layers = nn.Sequential(*layers).requires_grad_(False)

    def forward(self, images: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        """Give the share of the patch that is denser than its mean, and each position's logit."""
        solidity = torch.sigmoid(-2 * morphology(images)).mean(dim=(2, 3), keepdim=True)[:, 0]
        red, green, blue = images.split(1, dim=1)
        absorbed = torch.cat([0.9 - red, 0.85 - (red + green + blue) / 3], dim=1)
        shares = absorbed.clamp(0.0, 0.16).mean(dim=(2, 3))[:, None, None] / 0.16 - 0.6
        inputs = torch.cat([features, shares.expand(*features.shape[:3], -1)], dim=-1)
        return solidity, self.layers(5 * inputs)[..., 0]


def morphology(images: Tensor) -> Tensor:
    """Reduce to one channel of optical density, negated, at one brightness and contrast.

    A lab's stain multiplies the density and its lamp shifts it, so this removes most of both.
    """
    red, green, blue = (channel + 0.05 for channel in images.split(1, dim=1))
    grey = torch.log(red * green * blue)
    grey = grey - grey[..., :1, :1]  # So that a flat patch is exactly zero, in any runtime.
    grey = grey - grey.mean(dim=(2, 3), keepdim=True)
    return grey / ((grey * grey).mean(dim=(2, 3), keepdim=True).sqrt() + 0.15)


def colour_statistic(images: Tensor, number: int) -> Tensor:
    """Measure one of the baseline's `COLOUR_STATISTICS` inside the graph, for each patch."""
    images = images[..., ::2, ::2]
    red, green, blue = images.unbind(dim=1)
    match COLOUR_STATISTICS[number]:
        case "share of dark pixels":
            values = (600 - 255 * (red + green + blue)).clamp(0.0, 1.0)
        case "share of red-absorbing pixels":
            values = ((230 - 255 * red) / 40).clamp(0.0, 1.0)
        case "mean saturation":
            values = 4 * (images.amax(dim=1) - images.amin(dim=1))
        case _:
            values = 4 * (blue - red)
    return values.mean(dim=(1, 2))
