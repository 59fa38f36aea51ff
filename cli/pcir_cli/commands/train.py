"""`pcir train`."""

from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from pcir_cli import arguments as shared

_TYPES = {"N": int, "PX": int, "X": float, "FILE": Path, "PATH": Path}
_OWN = "Default: the detector's."
_DETECTORS = (
    "dense-knn (the default), region-knn, the paper's stfpm, reverse-distillation, cfa, "
    "mean-shift, csi or red-panda, or your own class as module:Class."
)


def _panel(title: str | None, **options: tuple[str, str]) -> dict[str, Any]:
    """Declare options by their metavar, which gives the type, and their help."""
    return {
        name: Annotated[_TYPES.get(of, str), Option(metavar=of, help=text, rich_help_panel=title)]
        for name, (of, text) in options.items()
    }


_OPTIONS = _panel(
    None,
    name=("TEXT", "What to call the model. Default: the name of its folder."),
    tissue=("TEXT", "The tissue and stain that it is for, for the model card."),
    intended_use=("TEXT", "What it is to be used for, for the model card."),
    preset=("NAME", "fast for a small distilled model, or the paper's, as camelyon17-stfpm."),
    known_anomalies=("N", "Learn from up to N anomalies. Default: all. 0 fits on normals alone."),
    max_patches=("N", "Normal patches to use, calibration included, spread over sites and slides."),
    keep_patches=("N", "Keep pictures of N normal patches, to show beside flagged ones."),
    false_alarm_rate=("X", "The share of normal patches to flag. Default: 0.05."),
    seed=("N", "On one CPU, a seed gives the same model."),
    config=("FILE", "Options as YAML or JSON. Flags override it."),
)
_OPTIONS |= _panel(
    "Tiling slides",
    mpp=("X", "µm per pixel. Default: as DATA records, and 1 for slides."),
    tile_size=("PX", "A tile's side. Default: 96."),
    icc=("ignore|srgb", "srgb applies slides' colour profiles. Default: ignore."),
)
_OPTIONS |= _panel(
    "The detector",
    detector=("NAME", _DETECTORS),
    backbone=("NAME", f"A timm model, a pathology encoder or its folder. {_OWN}"),
    weights=("PATH", "The backbone's file, in place of a download."),
    input_size=("PX", "Default: the detector's, or the patches' up to 224."),
    pcir_weight=("W|auto", f"Of the penalty. 0 turns it off, and auto tries six. {_OWN}"),
)
_OPTIONS |= _panel(
    "Optimisation",
    epochs=("N", _OWN),
    min_steps=("N", f"Add epochs up to N steps. {_OWN} 0 with --epochs."),
    batch_size=("N", f"Over all processes, with 4 or more for each. {_OWN}"),
    optimizer=("sgd|adam|adamw", _OWN),
    learning_rate=("X", _OWN),
    norm_rate_factor=("X", f"Batch norms learn X times as fast. {_OWN}"),
    schedule=("constant|cosine", f"Of the learning rate. {_OWN}"),
    auroc_checks=("N", f"Log a validation AUROC N times. {_OWN}"),
)
_OPTIONS |= _panel(
    "Hardware",
    device=("auto|cpu|cuda[:N]", "auto takes a GPU if there is one."),
    precision=("fp32|bf16|fp16", "Default: mixed where the hardware has it."),
    processes=("N", "Train in N processes, with a GPU each on CUDA."),
    workers=("N", "Image readers. Default: up to 8 on CUDA, else 0."),
    checkpoint_minutes=("X", "How often to save for resuming. Default: 2."),
)


def train(
    data: shared.Data, out: shared.OutBundle, force: shared.Force = False, **options: Any
) -> None:
    """Train a detector on slides or patches, and on their diagnoses, outlines and labels.

    If a run is killed, the same command resumes it.

    \b
    Example:
      pcir train diagnoses.csv --slide-folder slides --out model
      pcir train patches.csv --out model --max-patches 2000 --preset fast
    """
    import pcir_training

    pcir_training.train(data, out, force=force, **options)


# typer sees the options for reading DATA, and the table, in place of **options.
_OWN_PARAMETERS = (
    Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=kind)
    for name, kind in _OPTIONS.items()
)
_SHARED = [
    p for p in signature(shared.reads_data(train)).parameters.values() if p.name != "model_mpp"
]
vars(train)["__signature__"] = Signature([*_SHARED, *_OWN_PARAMETERS])
