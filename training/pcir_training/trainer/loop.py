"""The Lightning loop: a detector's own loss plus the weighted PCIR penalty."""

import logging
import signal
import time
import warnings
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import lightning
import numpy as np
import torch
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor
from torch.utils.data import DataLoader

from pcir.data import Row
from pcir.errors import InputError, PcirError
from pcir.parallel import available_cores
from pcir_training.data.loaders import Patches, Schedule, SiteBalancedBatches, as_images
from pcir_training.detectors.base import Detector
from pcir_training.options import Options
from pcir_training.penalty import pcir_penalty
from pcir_training.trainer.checkpoints import RunFolder
from pcir_training.trainer.distributed import ALONE, World
from pcir_training.trainer.guards import CollapseGuard, check_finite, check_weights, spread
from pcir_training.trainer.reporting import Report, reporting

log = logging.getLogger(__name__)

MAX_WORKERS = 8

_PRECISIONS: dict[str, Any] = {"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}


class Regularised(lightning.LightningModule):
    def __init__(self, detector: Detector, options: Options, world: World, report: Report) -> None:
        super().__init__()
        self.detector = detector
        self.options = options
        self.world = world
        self.report = report
        self.guard = CollapseGuard()
        self.done = 0  # Steps, those before a resumption among them.

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        # Seeding each step lets a run resume at any, and has all processes simulate the same site.
        torch.manual_seed(np.random.default_rng([self.options.seed, self.done, 1]).integers(2**32))
        pixels, sites = batch
        step = self.detector.step(as_images(pixels), sites)
        sites = self.world.gather(step.sites)
        representations = [self.world.gather(z.float()) for z in step.representations]
        penalty = torch.stack([pcir_penalty(z, sites) for z in representations]).sum()

        self.done += 1
        loss = self.world.gather(step.loss.detach().float().view(1)).mean()
        figures = {"loss": loss.item(), "penalty": penalty.item()}
        check_finite(self.done, **figures)
        spreads = list(map(spread, representations))
        self.guard.check(self.done, spreads)
        self.report(self.done, figures | {f"spread/{n}": s for n, s in enumerate(spreads)})

        # DDP averages gradients, and each process has only its own rows' part of the penalty's. A
        # detector's scale is over its own share of the batch, which makes up for that already.
        scale = self.world.size if step.penalty_scale == 1 else step.penalty_scale
        return step.loss + float(self.options.pcir_weight) * scale * penalty

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.detector.optimizer(self.options)


class _Resumable(lightning.Callback):
    """Saves by the clock, so a short run writes nothing. Lightning resumes only whole epochs."""

    def __init__(
        self, module: Regularised, run: RunFolder | None, saved: dict[str, Any] | None
    ) -> None:
        self.module = module
        self.run = run
        self.saved = saved
        self.is_long = saved is not None
        self.saved_at = time.monotonic()
        self.on_sigterm = signal.getsignal(signal.SIGTERM)
        if saved:
            module.detector.load_state_dict(saved["detector"])
            module.done, module.guard = saved["done"], CollapseGuard(**saved["guard"])

    def on_train_start(self, trainer: lightning.Trainer, *_: Any) -> None:
        # Lightning's handler exits with status 0, which a scheduler would take for success.
        if signal.getsignal(signal.SIGTERM) != self.on_sigterm:
            signal.signal(signal.SIGTERM, self.on_sigterm)
        if self.saved:
            trainer.optimizers[0].load_state_dict(self.saved["optimizer"])
            if scaler := self.saved["loss_scaler"]:  # Empty if the run began without fp16.
                trainer.precision_plugin.load_state_dict(scaler)
            self.saved = None

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any, **__: Any) -> None:
        due = time.monotonic() - self.saved_at >= 60 * self.module.options.checkpoint_minutes
        self.is_long |= due
        if self.run and (due or (self.is_long and trainer.is_last_batch)):
            state = {
                "done": self.module.done,
                "detector": self.module.detector.state_dict(),
                "optimizer": trainer.optimizers[0].state_dict(),
                "loss_scaler": trainer.precision_plugin.state_dict(),
                "guard": asdict(self.module.guard),
            }
            self.run.save(state)
            self.saved_at = time.monotonic()


class _Started(LightningEnvironment):
    """Processes that are running already. Each counts as a node with one device."""

    def __init__(self, world: World) -> None:
        super().__init__()
        self.world = world

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return self.world.rank

    def teardown(self) -> None:
        """Leaves torchrun's variables for the next fit."""


def run_loop(
    detector: Detector,
    rows: Sequence[Row],
    side: int,
    options: Options,
    device: torch.device,
    run: RunFolder | None = None,
    world: World = ALONE,
) -> None:
    patches = Patches(rows, side)
    batches = SiteBalancedBatches(patches.sites.tolist(), options.batch_size, options.seed)
    saved = world.from_leader(run.load) if run else None
    start = saved["done"] if saved else 0
    if saved:
        log.info("Resuming after step %d of %d.", start, options.epochs * len(batches))
    schedule = Schedule(batches, options.epochs, start, world.rank, world.size)
    loader = DataLoader(
        patches,
        batch_sampler=schedule,
        num_workers=_count_workers(options, device),
        pin_memory=device.type == "cuda",
    )
    written = run if world.leads else None
    logs = written.tensorboard if written else None
    with reporting(start, len(batches), options.epochs, logs) as report:
        module = Regularised(detector, options, world, report).train()
        resumable = _Resumable(module, written, saved)
        if len(schedule):
            _fit(module, loader, device, resumable)
    check_weights(detector)


def choose_precision(name: str, device: torch.device) -> str:
    if device.type == "cpu":
        if name == "fp16":
            raise InputError("--precision fp16 needs a CUDA device. Use bf16 or fp32.")
        return "fp32" if name == "auto" else name
    has_bf16 = torch.cuda.get_device_capability(device) >= (8, 0)
    if name == "bf16" and not has_bf16:
        raise InputError(f"{torch.cuda.get_device_name(device)} has no bf16. Use --precision fp16.")
    return ("bf16" if has_bf16 else "fp16") if name == "auto" else name


def _count_workers(options: Options, device: torch.device) -> int:
    if options.workers is not None:
        return options.workers
    if device.type == "cpu":
        return 0  # They would take their cores from the network.
    return min(available_cores() // torch.cuda.device_count(), MAX_WORKERS)


def _fit(
    module: Regularised, loader: DataLoader[Any], device: torch.device, resumable: _Resumable
) -> None:
    world = module.world
    # A static graph allows parameters that the loss never reaches, as a backbone may have.
    strategy = DDPStrategy(static_graph=True) if world.size > 1 else "auto"
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="lightning")  # Advice on workers and modes.
            warnings.filterwarnings("ignore", "Grad strides")  # Of 1×1 kernels, where it is moot.
            lightning.Trainer(
                accelerator=device.type,
                devices=[device.index or 0] if device.type == "cuda" else 1,
                num_nodes=world.size,
                strategy=strategy,
                plugins=[_Started(world)],
                precision=_PRECISIONS[choose_precision(module.options.precision, device)],
                max_epochs=1,  # The schedule holds every epoch.
                use_distributed_sampler=False,
                callbacks=[resumable],
                logger=False,
                enable_checkpointing=False,
                enable_model_summary=False,
                enable_progress_bar=False,
            ).fit(module, loader)
    except SystemExit as error:
        if isinstance(error.__context__, KeyboardInterrupt):  # Lightning would end the caller.
            raise error.__context__ from None
        raise
    except InputError as error:  # From a loader's worker, it has a traceback in its message.
        raise InputError(str(error).rpartition("InputError: ")[2].strip()) from error
    except torch.OutOfMemoryError as error:
        raise PcirError(
            f"{device} ran out of memory. Lower --batch-size or --input-size, or share the batch "
            "between GPUs with --processes."
        ) from error
