"""Arguments and options that mean the same in several commands."""

from collections.abc import Callable
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

Bundle = Annotated[Path, Argument(metavar="BUNDLE", help="A folder, or a stored tag or revision.")]
Data = Annotated[
    str,
    Argument(metavar="DATA", help="A manifest, a folder, an image, an array file or a data set."),
]
OutBundle = Annotated[Path, Option(metavar="BUNDLE", help="Where to write the bundle.")]
Runtime = Annotated[str, Option(help="auto, cpu, cuda or tensorrt.")]
FalseAlarmRate = Annotated[
    float | None, Option(help="The share of normal patches to flag. Default: the bundle's.")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Site = Annotated[str | None, Option(help="The site of every row, whatever DATA says.")]
Force = Annotated[bool, Option("--force", help="Go past a refusal that is there to protect you.")]

_DATA_PANEL = "Reading DATA"


def _data(metavar: str, text: str) -> Any:
    return Option(metavar=metavar, help=text, rich_help_panel=_DATA_PANEL)


Layout = Annotated[
    str | None, _data("LEVELS", "A folder's levels, such as site/slide/label. _ skips one.")
]
_COLUMNS = (
    "A table's columns, as in label=mets. The roles are path, site, label, slide, slide_label, "
    "patient, split, mpp, sampling and annotations. For slides, label=TABLE#HEADING takes each "
    "patient's label from a second table."
)
Columns = Annotated[str | None, _data("ROLE=HEADING[,...]", _COLUMNS)]
Encoding = Annotated[str | None, _data("NAME", "A table's encoding if not UTF-8, such as cp1250.")]
Normal = Annotated[
    str | None, _data("CLASS[,CLASS]", "DATA's normal classes or folders. The rest are anomalous.")
]
AllNormal = Annotated[
    bool, Option("--all-normal", help="All of DATA is normal tissue.", rich_help_panel=_DATA_PANEL)
]
Split = Annotated[str | None, _data("NAME[,NAME]", "Which splits of DATA to take: names, or all.")]
SlideFolder = Annotated[
    Path | None, _data("FOLDER", "Where a table's slides are found by id. Default: beside it.")
]
Annotations = Annotated[
    Path | None, _data("FOLDER", "Where annotations are found by name. Default: beside each slide.")
]
_ModelMpp = Annotated[
    float | None, _data("MPP", "For slides: µm per pixel of a model that does not record it.")
]


def reads_data(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the options for labelled DATA, which the command's last parameter collects."""
    kinds: dict[str, Any] = {"layout": Layout, "columns": Columns, "encoding": Encoding}
    kinds |= {"normal": Normal, "all_normal": AllNormal, "split": Split}
    kinds |= {"slide_folder": SlideFolder, "annotations": Annotations}
    *parameters, _ = signature(command).parameters.values()
    if all(one.name != "mpp" for one in parameters):  # With --mpp, a command makes a new model.
        kinds["model_mpp"] = _ModelMpp
    for name, kind in kinds.items():
        default = False if name == "all_normal" else None
        parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=kind))
    command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    return command
