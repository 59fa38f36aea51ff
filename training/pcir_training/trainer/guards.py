"""Watches a run's metrics: it reports them, and stops a run that can give no useful model."""

import logging
import math
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from pcir.errors import PcirError
from pcir.progress import progress_bar

log = logging.getLogger(__name__)

# A random network starts with representations that are much alike, so collapse is judged against
# the largest variance of the run: patches a thousand times closer together than they once were.
# A healthy Reverse Distillation passes 1e-4 while its decoder learns the mean map.
COLLAPSED_SHARE = 1e-6
IDENTICAL = 1e-10  # Rounding alone.
PATIENCE = 10  # Steps in a row.
LOG_LINES = 10
GPU_STEPS_AHEAD = 10  # Reading metrics makes the loop wait for the GPU, so they are read together.
DIVERGED = "Training diverged {}. Lower --learning-rate or --pcir-weight, or use --precision fp32."


class TrainingFailed(PcirError):
    """The run diverged or collapsed."""


class Monitor(ExitStack):
    """Shows progress, writes `curves` for TensorBoard, and raises `TrainingFailed`."""

    def __init__(self, start: int, epochs: int, epoch_steps: int, curves: Path | None) -> None:
        super().__init__()
        self.epochs, self.epoch_steps, self.steps = epochs, epoch_steps, epochs * epoch_steps
        self.advance = self.enter_context(progress_bar("Training"))
        # Purging hides the steps that a killed run logged after its last checkpoint.
        self.board = curves and self.enter_context(
            SummaryWriter(str(curves), purge_step=start + 1, flush_secs=10)
        )
        self.unread: dict[int, Tensor] = {}
        self.unlogged: list[tuple[float, float]] = []
        self.widest: list[float] = []  # Each representation's largest variance so far.
        self.strikes = 0

    def record(self, step: int, metrics: Tensor, *, now: bool = False) -> None:
        """Take a step's loss, its penalty and each representation's variance, in that order."""
        self.unread[step] = metrics
        if now or metrics.is_cpu or len(self.unread) >= GPU_STEPS_AHEAD:
            for number in list(self.unread):
                self._check(number, *self.unread.pop(number).tolist())

    def plot(self, step: int, **values: float) -> None:
        """Add a point to each of these curves."""
        for name, value in values.items():
            if self.board:
                self.board.add_scalar(name, value, step)

    def _check(self, step: int, loss: float, penalty: float, *variances: float) -> None:
        if not math.isfinite(loss + penalty):
            cause = f"at step {step}: the loss is {loss:.4g}, and the penalty {penalty:.4g}"
            raise TrainingFailed(DIVERGED.format(cause))
        self.widest = list(map(max, self.widest or variances, variances))
        floors = np.maximum(COLLAPSED_SHARE * np.array(self.widest), IDENTICAL)
        self.strikes = self.strikes + 1 if (floors > variances).any() else 0
        if self.strikes >= PATIENCE:
            raise TrainingFailed(
                f"The representation collapsed by step {step}: all patches look alike to the "
                "detector. Lower --pcir-weight or --learning-rate, or train for fewer --epochs."
            )
        self.advance(step, self.steps)
        spreads = {f"spread/{number}": value for number, value in enumerate(variances)}
        self.plot(step, loss=loss, penalty=penalty, **spreads)
        self.unlogged.append((loss, penalty))
        epoch, rest = divmod(step, self.epoch_steps)
        if step == self.steps or not (rest or epoch % math.ceil(self.epochs / LOG_LINES)):
            means = np.mean(self.unlogged, axis=0)
            log.info("Epoch %d of %d: loss %.4g, penalty %.4g.", epoch, self.epochs, *means)
            self.unlogged.clear()
