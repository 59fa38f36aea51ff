"""`pcir train`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from pcir_cli import arguments as shared

_SLIDES, _DETECTOR, _LOOP, _HARDWARE = "Tiling slides", "The detector", "Optimisation", "Hardware"
_OWN = "Default: the detector's."


def _option(metavar: str, text: str, panel: str | None = None) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel=panel)


def train(
    context: typer.Context,
    data: shared.Data,
    out: shared.OutBundle,
    name: Annotated[
        str | None, _option("TEXT", "What to call the model. Default: the name of its folder.")
    ] = None,
    tissue: Annotated[
        str | None, _option("TEXT", "The tissue and stain that it is for, for the model card.")
    ] = None,
    intended_use: Annotated[
        str | None, _option("TEXT", "What it is to be used for, for the model card.")
    ] = None,
    preset: Annotated[
        str | None,
        _option("NAME", "fast for a small distilled model, or the paper's, as camelyon17-stfpm."),
    ] = None,
    known_anomalies: Annotated[
        int | None,
        _option("N", "Learn from up to N anomalous rows. Default: all. 0 fits on normals alone."),
    ] = None,
    max_patches: Annotated[
        int | None,
        _option("N", "Normal patches to use, calibration included, spread over sites and slides."),
    ] = None,
    keep_patches: Annotated[
        int | None, _option("N", "Keep pictures of N normal patches, to show beside flagged ones.")
    ] = None,
    false_alarm_rate: Annotated[
        float | None, _option("X", "The share of normal patches to flag. Default: 0.05.")
    ] = None,
    seed: Annotated[int | None, _option("N", "On one CPU, a seed gives the same model.")] = None,
    config: Annotated[
        Path | None, _option("FILE", "Options as YAML or JSON. Flags override it.")
    ] = None,
    force: shared.Force = False,
    layout: shared.Layout = None,
    columns: shared.Columns = None,
    encoding: shared.Encoding = None,
    normal: shared.Normal = None,
    all_normal: shared.AllNormal = False,
    split: shared.Split = None,
    slide_folder: shared.SlideFolder = None,
    annotations: shared.Annotations = None,
    mpp: Annotated[
        float | None,
        _option("X", "µm per pixel. Default: as DATA records, and 1 for slides.", _SLIDES),
    ] = None,
    tile_size: Annotated[int | None, _option("PX", "A tile's side. Default: 96.", _SLIDES)] = None,
    icc: Annotated[
        str | None,
        _option("ignore|srgb", "srgb applies slides' colour profiles. Default: ignore.", _SLIDES),
    ] = None,
    detector: Annotated[
        str | None,
        _option(
            "NAME",
            "dense-knn (the default), region-knn, the paper's stfpm, reverse-distillation, cfa, "
            "mean-shift, csi or red-panda, or your own class as module:Class.",
            _DETECTOR,
        ),
    ] = None,
    backbone: Annotated[
        str | None,
        _option("NAME", f"A timm model, a pathology encoder or its folder. {_OWN}", _DETECTOR),
    ] = None,
    weights: Annotated[
        Path | None, _option("PATH", "The backbone's file, in place of a download.", _DETECTOR)
    ] = None,
    input_size: Annotated[
        int | None, _option("PX", "Default: the detector's, or the patches' up to 224.", _DETECTOR)
    ] = None,
    pcir_weight: Annotated[
        str | None,
        _option("W|auto", f"Of the penalty. 0 turns it off, and auto tries six. {_OWN}", _DETECTOR),
    ] = None,
    epochs: Annotated[int | None, _option("N", _OWN, _LOOP)] = None,
    min_steps: Annotated[
        int | None, _option("N", f"Add epochs up to N steps. {_OWN} 0 with --epochs.", _LOOP)
    ] = None,
    batch_size: Annotated[
        int | None, _option("N", f"Over all processes, with 4 or more for each. {_OWN}", _LOOP)
    ] = None,
    optimizer: Annotated[str | None, _option("sgd|adam|adamw", _OWN, _LOOP)] = None,
    learning_rate: Annotated[float | None, _option("X", _OWN, _LOOP)] = None,
    norm_rate_factor: Annotated[
        float | None, _option("X", f"Batch norms learn X times as fast. {_OWN}", _LOOP)
    ] = None,
    schedule: Annotated[
        str | None, _option("constant|cosine", f"Of the learning rate. {_OWN}", _LOOP)
    ] = None,
    auroc_checks: Annotated[
        int | None, _option("N", f"Log a validation AUROC N times. {_OWN}", _LOOP)
    ] = None,
    device: Annotated[
        str | None, _option("auto|cpu|cuda[:N]", "auto takes a GPU if there is one.", _HARDWARE)
    ] = None,
    precision: Annotated[
        str | None,
        _option("fp32|bf16|fp16", "Default: mixed where the hardware has it.", _HARDWARE),
    ] = None,
    processes: Annotated[
        int | None, _option("N", "Train in N processes, with a GPU each on CUDA.", _HARDWARE)
    ] = None,
    workers: Annotated[
        int | None, _option("N", "Image readers. Default: up to 8 on CUDA, else 0.", _HARDWARE)
    ] = None,
    checkpoint_minutes: Annotated[
        float | None, _option("X", "How often to save for resuming. Default: 2.", _HARDWARE)
    ] = None,
) -> None:
    """Train a detector on slides or patches, and on their diagnoses, outlines and labels.

    If a run is killed, the same command resumes it.

    \b
    Example:
      pcir train diagnoses.csv --slide-folder slides --out model
      pcir train patches.csv --out model --max-patches 2000 --preset fast
    """
    import pcir_training

    pcir_training.train(**context.params)
