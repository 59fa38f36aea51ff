"""The Lightning loop: a detector's own loss plus the weighted PCIR penalty."""

import logging
import warnings
from collections.abc import Sequence

import lightning
import torch
from lightning.pytorch.callbacks import RichProgressBar
from torch import Tensor
from torch.utils.data import DataLoader

from pcir.data import Row
from pcir.progress import console
from pcir_training.batches import Patches, SiteBalancedBatches, as_images
from pcir_training.detectors.base import Detector
from pcir_training.options import Options
from pcir_training.penalty import pcir_penalty


class Regularised(lightning.LightningModule):
    def __init__(self, detector: Detector, options: Options) -> None:
        super().__init__()
        self.detector = detector
        self.options = options

    def on_train_epoch_start(self) -> None:
        self.trainer.train_dataloader.batch_sampler.set_epoch(self.current_epoch)  # type: ignore[union-attr]

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        pixels, sites = batch
        step = self.detector.step(as_images(pixels), sites)
        penalty = torch.stack([pcir_penalty(z, step.sites) for z in step.representations]).sum()
        self.log_dict({"loss": step.loss, "penalty": penalty}, prog_bar=True)
        return step.loss + self.options.pcir_weight * step.penalty_scale * penalty

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.detector.optimizer(self.options)


def run_loop(
    detector: Detector, rows: Sequence[Row], side: int, options: Options, device: torch.device
) -> None:
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    patches = Patches(rows, side)
    batches = SiteBalancedBatches(patches.sites.tolist(), options.batch_size, options.seed)
    trainer = lightning.Trainer(
        accelerator=device.type,
        devices=[device.index or 0] if device.type == "cuda" else 1,
        max_epochs=options.epochs,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=console.is_terminal,
        callbacks=[RichProgressBar(console_kwargs={"stderr": True})] if console.is_terminal else [],
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")  # Advice on workers and eval mode.
        module = Regularised(detector, options).train()
        trainer.fit(module, DataLoader(patches, batch_sampler=batches))
