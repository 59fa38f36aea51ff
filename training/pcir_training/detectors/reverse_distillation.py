"""Reverse Distillation (Deng and Li, 2022): rebuild a frozen encoder's maps from a bottleneck."""

import torch
from anomalib.models.components.backbone import get_decoder
from anomalib.models.image.reverse_distillation.components import get_bottleneck_layer
from torch import Tensor

from pcir.errors import InputError
from pcir_training.detectors.base import Detector, Scores, Step
from pcir_training.nn.backbones import Backbone
from pcir_training.nn.features import RandomProjection, cosine_distance, sum_stages

MIRRORED = ("resnet18", "resnet34", "resnet50", "resnet101", "wide_resnet50_2", "wide_resnet101_2")


class ReverseDistillation(Detector):
    """Scores a patch by how badly the decoder rebuilds the encoder's feature maps."""

    side_multiple = 32

    def __init__(self, backbone: Backbone, site_count: int) -> None:
        super().__init__(backbone, site_count)
        architecture = backbone.encoder.architecture.partition(".")[0]
        if architecture not in MIRRORED:
            raise InputError(
                f"reverse-distillation has no decoder that mirrors the backbone {backbone.name}. "
                f"Choose from: {', '.join(MIRRORED)}."
            )
        self.encoder = backbone.trunk([1, 2, 3]).requires_grad_(False).eval()
        self.bottleneck = get_bottleneck_layer(architecture)
        del self.bottleneck.conv4, self.bottleneck.bn4  # Never called, which would stall DDP.
        self.decoder = get_decoder(architecture)
        self.sketch = RandomProjection(self.encoder.channels[-1])

    def rebuild(self, images: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Return the encoder's maps and the decoder's (N×C×h×w), for each stage."""
        encoded = self.encoder(images)
        return encoded, self.decoder(self.bottleneck(encoded))

    def step(self, images: Tensor, sites: Tensor) -> Step:
        """Train the bottleneck and the decoder to rebuild the encoder's maps."""
        encoded, decoded = self.rebuild(images)
        loss = _mismatch(encoded, decoded).mean()
        return Step(loss, decoded, sites, penalty_scale=1 / (2 * len(images)))

    def forward(self, images: Tensor) -> Scores:
        """Score by how badly the encoder's maps are rebuilt."""
        encoded, decoded = self.rebuild(images)
        heatmap = sum_stages([cosine_distance(e, d) for e, d in zip(encoded, decoded, strict=True)])
        embedding = self.sketch(decoded[-1].mean(dim=(2, 3)))
        return Scores(_mismatch(encoded, decoded), embedding, heatmap)

    def optimizer(self, name: str, rate: float, batch_size: int) -> torch.optim.Optimizer:
        """Give Adam the authors' β."""
        optimizer = super().optimizer(name, rate, batch_size)
        if name != "sgd":
            for group in optimizer.param_groups:
                group["betas"] = (0.5, 0.99)
        return optimizer


def _mismatch(encoded: list[Tensor], decoded: list[Tensor]) -> Tensor:
    """For each image, the sum over stages of 1 − cos between the whole flattened maps."""
    pairs = zip(encoded, decoded, strict=True)
    return torch.stack([cosine_distance(e.flatten(1), d.flatten(1)) for e, d in pairs]).sum(dim=0)
