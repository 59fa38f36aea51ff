"""`pcir train`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from pcir_cli.arguments import Data, Layout, Normal, OutBundle, Split

_DETECTORS = (
    "dense-knn (the default), fast, region-knn, or the paper's stfpm, reverse-distillation, cfa, "
    "mean-shift, csi and red-panda."
)
_OWN = "Default: the detector's."


def train(
    context: typer.Context,
    data: Data,
    out: OutBundle,
    name: Annotated[
        str | None, Option(help="What to call the model. Default: the name of its folder.")
    ] = None,
    detector: Annotated[str | None, Option(help=_DETECTORS)] = None,
    preset: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="fast for a small distilled model, or the paper's, such as camelyon17-stfpm.",
        ),
    ] = None,
    pcir_weight: Annotated[
        str | None,
        Option(
            metavar="W|auto",
            help="The penalty's weight. 0 is the baseline; auto tries six and picks one.",
        ),
    ] = None,
    known_anomalies: Annotated[
        int | None, Option(metavar="N", help="Learn from up to N of DATA's anomalous rows.")
    ] = None,
    max_patches: Annotated[
        int | None, Option(metavar="N", help="Use at most N normal patches, calibration included.")
    ] = None,
    keep_patches: Annotated[
        int | None,
        Option(metavar="N", help="Keep pictures of N normal patches, to show beside flagged ones."),
    ] = None,
    epochs: Annotated[int | None, Option(metavar="N", help=_OWN)] = None,
    min_steps: Annotated[
        int | None,
        Option(metavar="N", help=f"Add epochs until there are N steps. {_OWN} 0 with --epochs."),
    ] = None,
    batch_size: Annotated[
        int | None, Option(metavar="N", help=f"Over all processes. {_OWN}")
    ] = None,
    optimizer: Annotated[str | None, Option(help="sgd, adam or adamw.")] = None,
    learning_rate: Annotated[float | None, Option(help=_OWN)] = None,
    norm_rate_factor: Annotated[
        float | None, Option(help=f"Batch norms learn this many times as fast. {_OWN}")
    ] = None,
    schedule: Annotated[
        str | None, Option(help=f"Of the learning rate: constant or cosine. {_OWN}")
    ] = None,
    auroc_checks: Annotated[
        int | None, Option(metavar="N", help=f"Log a validation AUROC N times. {_OWN}")
    ] = None,
    backbone: Annotated[
        str | None,
        Option(help="A timm model, a pathology encoder, or a folder with one. Default: resnet18."),
    ] = None,
    weights: Annotated[
        Path | None,
        Option(metavar="PATH", help="The backbone's file or folder, instead of a download."),
    ] = None,
    input_size: Annotated[
        int | None, Option(metavar="PX", help="Default: the detector's, or the patches' up to 224.")
    ] = None,
    mpp: Annotated[
        float | None,
        Option(help="µm per pixel of the patches, or to tile slides at. Default: as DATA records."),
    ] = None,
    tile_size: Annotated[
        int | None, Option(metavar="PX", help="Of the tiles taken from slides. Default: 96.")
    ] = None,
    icc: Annotated[
        str | None,
        Option(help="What to do with slides' colour profiles: ignore (default) or srgb."),
    ] = None,
    false_alarm_rate: Annotated[
        float | None, Option(help="The share of normal patches to flag. Default: 0.05.")
    ] = None,
    seed: Annotated[int | None, Option(help="The same seed gives the same model.")] = None,
    device: Annotated[str | None, Option(help="auto, cpu, cuda or cuda:N.")] = None,
    precision: Annotated[
        str | None, Option(help="fp32, bf16 or fp16. Default: mixed where the hardware has it.")
    ] = None,
    processes: Annotated[
        int | None, Option(metavar="N", help="Train in N processes, with a GPU each on CUDA.")
    ] = None,
    workers: Annotated[
        int | None, Option(metavar="N", help="Image readers. Default: up to 8 on CUDA, else 0.")
    ] = None,
    checkpoint_minutes: Annotated[
        float | None, Option(help="How often to save for resuming. Default: 2.")
    ] = None,
    config: Annotated[
        Path | None, Option(metavar="FILE", help="Options as YAML or JSON; flags override it.")
    ] = None,
    normal: Normal = None,
    layout: Layout = None,
    split: Split = None,
) -> None:
    """Train a detector on normal patches or slides.

    If a run is killed, the same command resumes it.

    \b
    Example:
      pcir train patches.csv --out model --max-patches 2000
      pcir train slides/ --out model --mpp 1 --preset fast
    """
    import pcir_training

    pcir_training.train(**context.params)
