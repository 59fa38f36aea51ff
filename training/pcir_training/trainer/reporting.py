"""What the loop reports: a progress bar, lines in the log, and curves for TensorBoard."""

import logging
import math
from collections import deque
from contextlib import ExitStack
from statistics import fmean
from typing import Self

import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from pcir.progress import progress_bar
from pcir_training.trainer.checkpoints import RunFolder
from pcir_training.trainer.guards import CollapseGuard, check_finite

log = logging.getLogger(__name__)

MAX_EPOCH_LINES = 10


class TrainingLog(ExitStack):
    """Reports each step's metrics, and stops the run if they show divergence or collapse.

    On a GPU the metrics are copied in the background and read a few steps later, so that the loop
    never waits for them.
    """

    def __init__(
        self, start: int, epoch_steps: int, epochs: int, guard: CollapseGuard, run: RunFolder | None
    ) -> None:
        super().__init__()
        self.start, self.epoch_steps, self.epochs = start, epoch_steps, epochs
        self.guard, self.run = guard, run
        self.in_flight: deque[tuple[int, Tensor, torch.cuda.Event | None]] = deque()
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
        copy = metrics.to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream().record_event() if metrics.is_cuda else None
        self.in_flight.append((step, copy, copied))
        self.flush(wait=False)

    def flush(self, *, wait: bool = True) -> None:
        """Report the steps that are recorded or, without `wait`, those that the GPU has done."""
        while self.in_flight:
            step, metrics, copied = self.in_flight[0]
            if copied and not copied.query():
                if not wait:
                    return
                copied.synchronize()
            self.in_flight.popleft()
            self._report(step, *metrics.tolist())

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
