"""The one interface that every detector has. Images are N×3×H×W floats from 0 to 1."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from pcir_training.nn.backbones import Backbone


class Step(NamedTuple):
    """A detector's loss on one training batch, and the representations that PCIR regularises."""

    loss: Tensor  # A mean over the batch.
    representations: list[Tensor]  # Each has one row for each entry of `sites`.
    sites: Tensor
    # Converts the paper's weight where the paper's loss is a sum over the batch. It is 1, or
    # proportional to 1 / len(images): distributed runs rely on that.
    penalty_scale: float = 1.0


class Scores(NamedTuple):
    """The outputs of the exported graph. A higher score is more anomalous."""

    score: Tensor  # N
    embedding: Tensor  # N × D, for drift and plots
    heatmap: Tensor | None = None  # N × h × w


class Detector(nn.Module, ABC):
    """An anomaly detector. Training calls `begin`, `step` on each batch, and then `finish`.

    Subclass it to train your own with `--detector module:Class`.
    """

    defaults: ClassVar[dict[str, Any]] = {}  # Of your own class's training options.
    side_multiple: ClassVar[int] = 1
    has_closed_form: ClassVar[bool] = False  # Without the penalty, `step` is not needed.
    keeps_batch_statistics: ClassVar[bool] = False  # `trunk` trains, but in eval mode.
    simulates_sites: ClassVar[bool] = False
    uses_known_anomalies: ClassVar[bool] = False

    def __init__(self, backbone: Backbone, site_count: int) -> None:
        super().__init__()
        self.site_count = site_count

    def begin(self, normals: Iterable[Tensor]) -> None:
        """Initialise from a bounded sample of normal batches, which can be iterated repeatedly."""

    @abstractmethod
    def step(self, images: Tensor, sites: Tensor) -> Step:
        """Compute the loss on one batch of normal images."""

    def finish(self, normals: Iterable[Tensor], anomalies: Iterable[Tensor]) -> None:
        """Build what scoring needs from the trained weights, such as a memory bank."""

    @abstractmethod
    def forward(self, images: Tensor) -> Scores:
        """Score a batch. This is what is exported."""

    def optimizer(self, name: str, rate: float, batch_size: int) -> torch.optim.Optimizer:
        """Build the optimiser of the parameters that are not frozen."""
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        if name == "sgd":
            return torch.optim.SGD(trained, rate, momentum=0.9, weight_decay=1e-4)
        kind = torch.optim.Adam if name == "adam" else torch.optim.AdamW
        return kind(trained, rate, fused=True)

    def train(self, mode: bool = True) -> Self:
        """Set the mode, but leave frozen parts in eval mode so their batch norms stay fixed too."""
        super().train(mode)
        for module in self.modules():
            parameters = list(module.parameters())
            if module is not self and parameters and not any(p.requires_grad for p in parameters):
                module.eval()
        if self.keeps_batch_statistics:
            self.get_submodule("trunk").eval()
        return self
