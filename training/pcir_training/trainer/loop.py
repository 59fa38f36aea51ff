"""The training loop: a detector's own loss plus the weighted PCIR penalty, on Lightning Fabric."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.strategies.ddp import DDPStrategy
from torch import Tensor, nn
from torch.utils.data import DataLoader

from pcir.data import Row
from pcir.errors import PcirError
from pcir.parallel import available_cores
from pcir_training.data.loaders import Patches, ResumableBatches, SiteBalancedBatches, as_images
from pcir_training.detectors.base import Detector, Step
from pcir_training.options import Options
from pcir_training.penalty import pcir_penalty
from pcir_training.trainer.checkpoints import RunFolder
from pcir_training.trainer.devices import choose_precision
from pcir_training.trainer.distributed import broadcast, gather, is_rank_zero, rank_and_size
from pcir_training.trainer.guards import DIVERGED, Monitor, TrainingFailed

log = logging.getLogger(__name__)

MAX_WORKERS = 8
WARM_UP_SHARE = 0.05

_PRECISIONS: dict[str, Any] = {"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}


def run_loop(
    detector: Detector,
    rows: Sequence[Row],
    side: int,
    options: Options,
    device: torch.device,
    run: RunFolder | None = None,
    validate: Callable[[], float] | None = None,
) -> None:
    """Train `detector` in place, from `run`'s checkpoint if it has one.

    `validate` gives the AUROC that is logged `options.auroc_checks` times. It decides nothing.
    """
    epochs, epoch_steps = run_length(len(rows), options)
    steps, checks = epochs * epoch_steps, options.auroc_checks if validate else 0
    validated = {math.ceil(steps * (number + 1) / checks) for number in range(checks)}

    fabric = _launch(options, device)
    # The images are channels last, and weights in another layout would be converted at each step.
    nn.utils.convert_conv2d_weight_memory_format(detector, torch.channels_last)
    model = fabric.setup_module(_TrainingStep(detector).train())
    optimizer: Any = fabric.setup_optimizers(make_optimizer(detector, options))
    rates = [group["lr"] for group in optimizer.param_groups]
    stateful = {"detector": detector, "optimizer": optimizer}
    if choose_precision(options.precision, device) == "fp16":
        stateful["loss_scaler"] = fabric.strategy.precision
    saved = (broadcast(run.load) if run else None) or {}
    if start := saved.get("done", 0):
        log.info("Resuming after step %d of %d.", start, steps)
    for name, part in stateful.items():
        if saved.get(name):  # A run that began without fp16 has no loss scale.
            part.load_state_dict(saved.pop(name))
    run, curves = (run, run.tensorboard) if run and is_rank_zero() else (None, None)
    saved_at, has_saved = time.monotonic(), start > 0
    patches = Patches(rows, side)
    sampler = SiteBalancedBatches(patches.sites.tolist(), options.batch_size, options.seed)
    gpus = torch.cuda.device_count() * (device.type == "cuda")
    # On a CPU, workers would take their cores from the network.
    workers = gpus and min(available_cores() // gpus, MAX_WORKERS)
    batches = DataLoader(
        patches,
        batch_sampler=ResumableBatches(sampler, epochs, start, *rank_and_size()),
        num_workers=workers if options.workers is None else options.workers,
        pin_memory=device.type == "cuda",
    )

    with _explained(device), Monitor(start, epochs, epoch_steps, curves) as monitor:
        vars(monitor).update(saved.get("guard", {}))
        for step, batch in enumerate(batches, start + 1):
            # A seed for each step lets a run resume at any, and all processes simulate one site.
            torch.manual_seed(np.random.default_rng([options.seed, step - 1, 1]).integers(2**32))
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate * rate_factor(options.schedule, step, steps)
            result = model(*(part.to(device, non_blocking=True) for part in batch))
            loss, metrics = _objective(result, float(options.pcir_weight))
            fabric.backward(loss)
            optimizer.step()
            optimizer.zero_grad()

            # Saving goes by the clock, so that a short run writes nothing.
            is_due = time.monotonic() - saved_at >= 60 * options.checkpoint_minutes
            # The metrics are read first, so that a run that has diverged is not saved.
            monitor.record(step, metrics, now=is_due or step == steps or step in validated)
            if validate and step in validated and is_rank_zero():
                monitor.plot(step, auroc=(auroc := validate()))
                log.info("Step %d of %d: validation AUROC %.3f.", step, steps, auroc)
            if run and (is_due or (has_saved and step == steps)):
                state = {name: part.state_dict() for name, part in stateful.items()}
                guard = {"widest": monitor.widest, "strikes": monitor.strikes}
                run.save(state | {"done": step, "guard": guard})
                saved_at, has_saved = time.monotonic(), True
    for name, weights in detector.named_parameters():  # No loss shows what the last step did.
        if not weights.isfinite().all():
            raise TrainingFailed(DIVERGED.format(f"at its end: {name} is not finite"))


def run_length(patches: int, options: Options) -> tuple[int, int]:
    """Return the number of epochs, and of steps in each."""
    epoch_steps = math.ceil(patches / options.batch_size)
    return max(options.epochs, math.ceil(options.min_steps / epoch_steps)), epoch_steps


def make_optimizer(detector: Detector, options: Options) -> torch.optim.Optimizer:
    """Return the detector's optimiser, with a rate of their own for batch norms if that is asked.

    A student must move its batch norms' scales by whole units to match its teacher's channels,
    which takes thousands of steps at a rate that suits its convolutions.
    """
    optimizer = detector.optimizer(options.optimizer, options.learning_rate, options.batch_size)
    if options.norm_rate_factor != 1:
        layers = (module for module in detector.modules() if isinstance(module, nn.BatchNorm2d))
        norms = {weight for layer in layers for weight in layer.parameters()}
        for group in list(optimizer.param_groups):
            if own := [weight for weight in group["params"] if weight in norms]:
                group["params"] = [weight for weight in group["params"] if weight not in norms]
                rate = options.norm_rate_factor * group["lr"]
                optimizer.add_param_group(group | {"params": own, "lr": rate})
    return optimizer


def rate_factor(schedule: str, step: int, steps: int) -> float:
    """Return the share of the learning rate for this step, of 1 to `steps`."""
    if schedule == "constant":
        return 1.0
    warm_up = min(step / (WARM_UP_SHARE * steps), 1)
    return warm_up * (1 + math.cos(math.pi * (step - 1) / steps)) / 2


def _objective(step: Step, weight: float) -> tuple[Tensor, Tensor]:
    """Return what is minimised, and the metrics in `Monitor`'s order."""
    sites = gather(step.sites)
    representations = [gather(z.float()) for z in step.representations]
    with torch.set_grad_enabled(weight > 0):  # The baseline only logs it.
        penalty = torch.stack([pcir_penalty(z, sites) for z in representations]).sum()
    loss = gather(step.loss.detach().float().view(1)).mean()
    units = (nn.functional.normalize(z.detach().flatten(1)) for z in representations)
    variances = ((z - z.mean(dim=0)).square().sum(dim=1).mean() for z in units)
    metrics = torch.stack([loss, penalty.detach(), *variances])
    # DDP averages gradients, and each process has only its own rows' part of the penalty's. A
    # detector's scale is over its own share of the batch, which makes up for that already.
    scale = rank_and_size()[1] if step.penalty_scale == 1 else step.penalty_scale
    return step.loss + weight * scale * penalty, metrics


class _TrainingStep(nn.Module):
    """Makes `step` the forward pass, which is what autocast and DDP wrap."""

    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, pixels: Tensor, sites: Tensor) -> Step:
        return self.detector.step(as_images(pixels), sites)


class _RunningProcesses(LightningEnvironment):
    """Tells Fabric to start nothing, and to count each process as a node with one device."""

    creates_processes_externally = True

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return rank_and_size()[0]


def _launch(options: Options, device: torch.device) -> Fabric:
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    fabric = Fabric(
        accelerator=device.type,
        devices=[device.index or 0] if device.type == "cuda" else 1,
        num_nodes=(size := rank_and_size()[1]),
        # A static graph allows parameters that the loss never reaches, as a backbone may have.
        strategy=DDPStrategy(static_graph=True) if size > 1 else "auto",
        precision=_PRECISIONS[choose_precision(options.precision, device)],
        plugins=_RunningProcesses(),
    )
    fabric.launch()
    return fabric


@contextmanager
def _explained(device: torch.device) -> Iterator[None]:
    try:
        yield
    except PcirError as error:
        if not str(error).startswith("Caught "):
            raise
        # From a loader's worker, the message ends a traceback.
        message = str(error).rpartition(f"{type(error).__name__}: ")[2].strip()
        raise type(error)(message) from error
    except torch.OutOfMemoryError as error:
        raise PcirError(
            f"{device} ran out of memory. Lower --batch-size or --input-size, or share the batch "
            "between GPUs with --processes."
        ) from error
