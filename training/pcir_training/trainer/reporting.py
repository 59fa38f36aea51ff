"""What the loop reports: a progress bar, lines in the log, and curves for TensorBoard."""

import logging
import math
from contextlib import ExitStack
from statistics import fmean
from typing import Self

from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from pcir.progress import progress_bar
from pcir_training.trainer.checkpoints import RunFolder
from pcir_training.trainer.guards import CollapseGuard, check_finite

log = logging.getLogger(__name__)

MAX_EPOCH_LINES = 10
GPU_STEPS_AHEAD = 10  # Reading metrics makes the loop wait for the GPU, so they are read together.


class TrainingLog(ExitStack):
    """Reports each step's metrics, and stops the run if they show divergence or collapse."""

    def __init__(
        self, start: int, epoch_steps: int, epochs: int, guard: CollapseGuard, run: RunFolder | None
    ) -> None:
        super().__init__()
        self.start, self.epoch_steps, self.epochs = start, epoch_steps, epochs
        self.guard, self.run = guard, run
        self.unread: dict[int, Tensor] = {}
        self.since_last_line: list[tuple[float, float]] = []

    def __enter__(self) -> Self:
        self.advance = self.enter_context(progress_bar("Training"))
        # Purging hides the steps that a killed run logged after its last checkpoint.
        self.board = self.run and self.enter_context(
            SummaryWriter(str(self.run.tensorboard), purge_step=self.start + 1, flush_secs=10)
        )
        return self

    def record(self, step: int, metrics: Tensor) -> None:
        """Take a step's loss, its penalty and each representation's variance, in that order."""
        self.unread[step] = metrics
        if metrics.is_cpu or len(self.unread) >= GPU_STEPS_AHEAD:
            self.flush()

    def flush(self) -> None:
        """Report the steps that are recorded."""
        for step in list(self.unread):
            self._report(step, *self.unread.pop(step).tolist())

    def record_auroc(self, step: int, auroc: float) -> None:
        """Report the AUROC on the validation rows."""
        self.flush()
        log.info("Step %d of %d: validation AUROC %.3f.", step, self._steps, auroc)
        if self.board:
            self.board.add_scalar("auroc", auroc, step)

    @property
    def _steps(self) -> int:
        return self.epochs * self.epoch_steps

    def _report(self, step: int, loss: float, penalty: float, *variances: float) -> None:
        check_finite(step, loss=loss, penalty=penalty)
        self.guard.check(step, list(variances))
        self.advance(step, self._steps)
        if self.board:
            curves = {f"spread/{number}": value for number, value in enumerate(variances)}
            for name, value in ({"loss": loss, "penalty": penalty} | curves).items():
                self.board.add_scalar(name, value, step)
        self.since_last_line.append((loss, penalty))
        line_steps = self.epoch_steps * math.ceil(self.epochs / MAX_EPOCH_LINES)
        if step % line_steps == 0 or step == self._steps:
            means = map(fmean, zip(*self.since_last_line, strict=True))
            epoch = step // self.epoch_steps
            log.info("Epoch %d of %d: loss %.4g, penalty %.4g.", epoch, self.epochs, *means)
            self.since_last_line.clear()
