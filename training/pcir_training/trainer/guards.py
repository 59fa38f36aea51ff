"""Stops a run that can no longer give a useful model, and says why."""

import math
from dataclasses import dataclass, field

from torch import Tensor, nn
from torch.nn.functional import normalize

from pcir.errors import PcirError

# A random network starts with representations that are much alike, so collapse is judged against
# the largest variance of the run: patches a thousand times closer together than they once were.
# A healthy Reverse Distillation passes 1e-4 while its decoder learns the mean map.
COLLAPSED_SHARE = 1e-6
IDENTICAL = 1e-10  # Rounding alone.
PATIENCE = 10  # Steps in a row.

_NOT_FINITE = "Lower --learning-rate or --pcir-weight, or use --precision fp32."


class TrainingFailed(PcirError):
    """The run diverged or collapsed."""


def total_variance(representations: Tensor) -> Tensor:
    """Return the variance of the rows at unit length: 0 when they are alike, and at most 1."""
    z = normalize(representations.detach().flatten(1).float())
    return (z - z.mean(dim=0)).square().sum(dim=1).mean()


def check_finite(step: int, **terms: float) -> None:
    """Stop the run if a term of the loss is NaN or infinite."""
    for name, value in terms.items():
        if not math.isfinite(value):
            raise TrainingFailed(
                f"Training diverged at step {step}: the {name} is {value}. {_NOT_FINITE}"
            )


def check_weights(detector: nn.Module) -> None:
    """Stop the run if a weight is not finite, which after the last step no loss would show."""
    for name, weights in detector.named_parameters():
        if not weights.isfinite().all():
            raise TrainingFailed(f"Training diverged: {name} is not finite. {_NOT_FINITE}")


@dataclass
class CollapseGuard:
    """Follows the variance of each regularised representation. Its fields go into checkpoints."""

    widest: list[float] = field(default_factory=list)
    strikes: int = 0

    def check(self, step: int, variances: list[float]) -> None:
        """Stop the run once a variance has been far below its largest for `PATIENCE` steps."""
        self.widest = list(map(max, self.widest or variances, variances))
        collapsed = [
            (now, widest)
            for now, widest in zip(variances, self.widest, strict=True)
            if now < max(COLLAPSED_SHARE * widest, IDENTICAL)
        ]
        self.strikes = self.strikes + 1 if collapsed else 0
        if self.strikes >= PATIENCE:
            now, widest = collapsed[0]
            raise TrainingFailed(
                f"The representation collapsed by step {step}: all patches look alike to the "
                f"detector (variance {now:.2g}, down from {widest:.2g}). Lower --pcir-weight or "
                "--learning-rate, or train for fewer --epochs."
            )
