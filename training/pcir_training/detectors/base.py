"""The one interface that every detector has. Images are N×3×H×W floats from 0 to 1."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from pcir_training.nn.backbones import Backbone
from pcir_training.options import Options


class Step(NamedTuple):
    """What a detector makes of one training batch.

    Attributes:
        loss: The detector's own, as a mean over the batch.
        representations: What PCIR regularises. Each has a row for each entry of `sites`.
        penalty_scale: Converts the paper's weight where the paper's loss is a sum over the batch.
            It is 1, or proportional to 1 / len(images): distributed runs rely on that.
    """

    loss: Tensor
    representations: list[Tensor]
    sites: Tensor
    penalty_scale: float = 1.0


class Scores(NamedTuple):
    score: Tensor  # N
    embedding: Tensor  # N × D, for drift and plots
    heatmap: Tensor | None = None  # N × h × w


class Detector(nn.Module, ABC):
    """Training calls `begin`, `step` on each batch, then `finish`. `forward` is exported."""

    side_multiple: ClassVar[int] = 1
    has_closed_form: ClassVar[bool] = False  # Without the penalty, `begin` is all the training.
    keeps_batch_statistics: ClassVar[bool] = False  # `trunk` trains, but in eval mode.
    simulates_sites: ClassVar[bool] = False
    uses_known_anomalies: ClassVar[bool] = False

    def __init__(self, backbone: Backbone, site_count: int) -> None:
        super().__init__()
        self.site_count = site_count

    def begin(self, normals: Iterable[Tensor]) -> None:
        """Set what training starts from. `normals` is a bounded sample, and can be gone through
        more than once."""

    @abstractmethod
    def step(self, images: Tensor, sites: Tensor) -> Step: ...

    def finish(self, normals: Iterable[Tensor], anomalies: Iterable[Tensor]) -> None:
        """Build what scoring needs from the trained weights, such as a bank."""

    @abstractmethod
    def forward(self, images: Tensor) -> Scores: ...

    def optimizer(self, options: Options) -> torch.optim.Optimizer:
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        if options.optimizer == "sgd":
            return torch.optim.SGD(trained, options.learning_rate, momentum=0.9, weight_decay=1e-4)
        kind = torch.optim.Adam if options.optimizer == "adam" else torch.optim.AdamW
        return kind(trained, options.learning_rate)

    def train(self, mode: bool = True) -> Self:
        """Frozen parts stay in eval mode, so that their batch norms learn nothing either."""
        super().train(mode)
        for module in self.modules():
            parameters = list(module.parameters())
            if module is not self and parameters and not any(p.requires_grad for p in parameters):
                module.eval()
        if self.keeps_batch_statistics:
            self.get_submodule("trunk").eval()
        return self
