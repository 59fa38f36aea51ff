"""A small classifier that learns known anomalies from patch labels, position by position."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from pcir_training.nn.memory_bank import sample_rows

HIDDEN = 64
STEPS = 250
PATCHES = 32  # Of each class in a step.
POSITIONS = 48  # Of each patch, so that memory does not grow with the input size.
MAX_VIEWS = 2048  # Of each class.


class AnomalyHead(nn.Module):
    """Gives each position a logit, whose mean over a patch says whether the patch is anomalous."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(channels, HIDDEN), nn.ReLU(), nn.Dropout(0.2), nn.Linear(HIDDEN, 1)
        )
        self.requires_grad_(False)  # `fit` trains it, and the detector's optimiser does not.

    def forward(self, features: Tensor) -> Tensor:  # … × C to …
        """Give a logit for each feature vector."""
        logits: Tensor = self.layers(features)
        return logits.squeeze(-1)

    def fit(self, normal: Iterable[Tensor], anomalous: Iterable[Tensor]) -> None:
        """Train on batches of N×h×w×C features of each class."""
        classes = [sample_rows(map(_some_positions, c), MAX_VIEWS) for c in (normal, anomalous)]
        labels = classes[0].new_tensor([0, 1]).repeat_interleave(PATCHES)
        self.train().requires_grad_()
        # A few dozen anomalies are soon learnt by heart, hence the heavy weight decay.
        optimizer = torch.optim.AdamW(self.parameters(), 3e-3, weight_decay=3)
        with torch.enable_grad():
            for _ in range(STEPS):
                batch = torch.cat([c[torch.randint(len(c), (PATCHES,))] for c in classes])
                loss = binary_cross_entropy_with_logits(self(batch).mean(dim=1), labels)
                torch.autograd.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
        self.eval().requires_grad_(False)


def _some_positions(features: Tensor) -> Tensor:
    features = features.flatten(1, 2)
    return features[:, torch.randperm(features.shape[1])[:POSITIONS]]
