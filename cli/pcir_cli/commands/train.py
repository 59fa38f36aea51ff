from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from pcir_cli.arguments import Data, Layout, OutBundle, Split


def train(
    context: typer.Context,
    data: Data,
    out: OutBundle,
    detector: Annotated[
        str | None,
        Option(
            help="region-knn (the default), stfpm, reverse-distillation, cfa, mean-shift, csi or "
            "red-panda."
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
    epochs: Annotated[int | None, Option(metavar="N", help="Default: the detector's.")] = None,
    batch_size: Annotated[
        int | None, Option(metavar="N", help="Over all processes. Default: the detector's.")
    ] = None,
    optimizer: Annotated[str | None, Option(help="sgd, adam or adamw.")] = None,
    learning_rate: Annotated[float | None, Option(help="Default: the detector's.")] = None,
    backbone: Annotated[str | None, Option(help="A timm model. Default: resnet18.")] = None,
    weights: Annotated[
        Path | None, Option(metavar="FILE", help="The backbone's weights, instead of a download.")
    ] = None,
    input_size: Annotated[
        int | None, Option(metavar="PX", help="Default: the patches' own, up to 224.")
    ] = None,
    mpp: Annotated[float | None, Option(help="µm a pixel of DATA's patches.")] = None,
    false_alarm_rate: Annotated[
        float | None, Option(help="The share of normal patches to flag. Default: 0.05.")
    ] = None,
    seed: Annotated[int | None, Option(help="The same seed gives the same model.")] = None,
    device: Annotated[str | None, Option(help="auto, cpu, cuda or cuda:N.")] = None,
    precision: Annotated[
        str | None, Option(help="fp32, bf16 or fp16. Default: mixed on CUDA, fp32 on the CPU.")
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
    preset: Annotated[
        str | None, Option(metavar="NAME", help="The paper's options, such as camelyon17-stfpm.")
    ] = None,
    config: Annotated[
        Path | None, Option(metavar="FILE", help="Options as YAML or JSON; flags override it.")
    ] = None,
    layout: Layout = None,
    split: Split = None,
) -> None:
    """Train a detector on DATA's normal patches and write its bundle.

    If a run is killed, the same command resumes it.
    """
    import pcir_training

    pcir_training.train(**context.params)
