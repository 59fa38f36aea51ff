"""What the loop tells people: a progress bar, a line for each epoch, and TensorBoard's logs."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import fmean

from rich.progress import MofNCompleteColumn, Progress, TextColumn
from torch.utils.tensorboard import SummaryWriter

from pcir.progress import console

log = logging.getLogger(__name__)

Report = Callable[[int, dict[str, float]], None]  # Steps done, and the last one's figures.


@contextmanager
def reporting(start: int, epoch_steps: int, epochs: int, logs: Path | None) -> Iterator[Report]:
    columns = (
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[f]}"),
    )
    progress = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task = progress.add_task("Training", total=epochs * epoch_steps, completed=start, f="")
    epoch: list[dict[str, float]] = []

    def report(done: int, figures: dict[str, float]) -> None:
        if board:
            for name, value in figures.items():
                board.add_scalar(name, value, done)
        progress.update(task, completed=done, f=_means([figures]))
        epoch.append(figures)
        if done % epoch_steps == 0:
            log.info("Epoch %d of %d: %s.", done // epoch_steps, epochs, _means(epoch))
            epoch.clear()

    with progress, ExitStack() as stack:
        # Purging hides the steps that a killed run logged after its last checkpoint.
        board = logs and stack.enter_context(
            SummaryWriter(str(logs), purge_step=start + 1, flush_secs=10)
        )
        yield report


def _means(steps: list[dict[str, float]]) -> str:
    return ", ".join(f"{name} {fmean(s[name] for s in steps):.4g}" for name in ("loss", "penalty"))
