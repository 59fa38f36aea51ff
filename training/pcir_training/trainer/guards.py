"""Stops a run that can no longer give a useful model, and says why."""

import math
from dataclasses import dataclass, field

from torch import Tensor, nn
from torch.nn.functional import normalize

from pcir.errors import PcirError

# A random network starts with representations that are much alike, so collapse is judged against
# the widest spread of the run: patches a thousand times closer together than they once were.
# A healthy Reverse Distillation passes 1e-4 while its decoder learns the mean map.
COLLAPSED_SHARE = 1e-6
IDENTICAL = 1e-10  # Rounding alone.
PATIENCE = 10  # Steps in a row.

_NOT_FINITE = "Lower --learning-rate or --pcir-weight, or use --precision fp32."


class TrainingFailed(PcirError):
    """The run diverged or collapsed."""


def spread(representations: Tensor) -> float:
    """The total variance of the rows at unit length: 0 when they are alike, and at most 1."""
    z = normalize(representations.detach().flatten(1).float())
    return float((z - z.mean(dim=0)).square().sum(dim=1).mean())


def check_finite(step: int, **terms: float) -> None:
    for name, value in terms.items():
        if not math.isfinite(value):
            raise TrainingFailed(
                f"Training diverged at step {step}: the {name} is {value}. {_NOT_FINITE}"
            )


def check_weights(detector: nn.Module) -> None:
    """No loss follows the last step to show what that step did."""
    for name, weights in detector.named_parameters():
        if not weights.isfinite().all():
            raise TrainingFailed(f"Training diverged: {name} is not finite. {_NOT_FINITE}")


@dataclass
class CollapseGuard:
    """Follows the spread of each regularised representation. Its state goes into checkpoints."""

    widest: list[float] = field(default_factory=list)
    strikes: int = 0

    def check(self, step: int, spreads: list[float]) -> None:
        self.widest = list(map(max, self.widest or spreads, spreads))
        collapsed = [
            (now, widest)
            for now, widest in zip(spreads, self.widest, strict=True)
            if now < max(COLLAPSED_SHARE * widest, IDENTICAL)
        ]
        self.strikes = self.strikes + 1 if collapsed else 0
        if self.strikes >= PATIENCE:
            now, widest = collapsed[0]
            raise TrainingFailed(
                f"The representation collapsed by step {step}: all patches look alike to the "
                f"detector (spread {now:.2g}, and {widest:.2g} at its widest). Lower --pcir-weight "
                "or --learning-rate, or train for fewer --epochs."
            )
