"""CFA (Lee et al., 2022): adapt each position's features towards fixed centres of normal tissue."""

from collections.abc import Iterable

import torch
from anomalib.models.components.cluster.kmeans import KMeans
from anomalib.models.image.cfa.loss import CfaLoss
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d

from pcir_training.detectors.base import Detector, Scores, Step
from pcir_training.nn.backbones import Backbone
from pcir_training.nn.features import RandomProjection, root, stack_stages
from pcir_training.nn.memory_bank import Bank, sample_rows

CENTRES = 256
CLUSTERED = 16384  # Positions that k-means sees.
ATTRACTING, REPELLING = 3, 3  # The nearest centres, and the next nearest.
RADIUS = 1e-5


class Cfa(Detector):
    """Scores a patch by the mean distance from its descriptors to the nearest centres."""

    coordinates: Tensor  # 1 × 2 × h × w

    def __init__(self, backbone: Backbone, site_count: int) -> None:
        super().__init__(backbone, site_count)
        self.trunk = backbone.trunk([1, 2, 3]).requires_grad_(False).eval()
        side = self.trunk(torch.zeros(1, 3, backbone.side, backbone.side))[0].shape[-1]
        axis = torch.linspace(-1, 1, side)
        self.register_buffer(
            "coordinates", torch.stack(torch.meshgrid(axis, axis, indexing="xy"))[None]
        )
        # anomalib's descriptor takes two of the ResNets, in float32 only, and has idle weights.
        channels = sum(self.trunk.channels)
        self.descriptor = nn.Conv2d(channels + 2, channels, kernel_size=1)
        self.centres = Bank(CENTRES)
        self.loss = CfaLoss(ATTRACTING, REPELLING, RADIUS)
        self.loss.radius = self.loss.radius.detach()  # Else all steps share one autograd graph.
        self.sketch = RandomProjection(channels)

    def describe(self, images: Tensor) -> Tensor:  # N × h × w × C
        """Return a descriptor for each position."""
        features = stack_stages([avg_pool2d(stage, 3, 1, 1) for stage in self.trunk(images)])
        coordinates = self.coordinates.expand(images.shape[0], -1, -1, -1)
        descriptors: Tensor = self.descriptor(torch.cat([features, coordinates], dim=1))
        return descriptors.permute(0, 2, 3, 1)

    def begin(self, normals: Iterable[Tensor]) -> None:
        """Place the centres by k-means on normal descriptors."""
        sample = sample_rows((self.describe(x).flatten(0, 2) for x in normals), CLUSTERED)
        _, centres = KMeans(min(CENTRES, len(sample)), max_iter=10).fit(sample)
        self.centres.fill([centres])

    def step(self, images: Tensor, sites: Tensor) -> Step:
        """Draw each descriptor to its nearest centres, and away from the next ones."""
        descriptors = self.describe(images)
        # A distance is a small difference of large squares, which half precision would lose.
        with torch.autocast(images.device.type, enabled=False):
            squared = self.centres(descriptors.flatten(1, 2).float(), ATTRACTING + REPELLING)
            return Step(self.loss(squared), [descriptors], sites)

    def forward(self, images: Tensor) -> Scores:
        """Score by the mean distance to the nearest centres."""
        descriptors = self.describe(images)
        heatmap = root(self.centres(descriptors, ATTRACTING)).mean(dim=-1)
        return Scores(heatmap.mean(dim=(1, 2)), self.sketch(descriptors.mean(dim=(1, 2))), heatmap)

    def optimizer(self, name: str, rate: float, batch_size: int) -> torch.optim.Optimizer:
        """Use AMSGrad without weight decay, as the PCIR authors' code does."""
        if name != "adamw":
            return super().optimizer(name, rate, batch_size)
        weights = self.descriptor.parameters()
        return torch.optim.AdamW(weights, rate, weight_decay=0, amsgrad=True)
