"""The options with which a command reads labelled patches or slides for an existing model."""

import inspect
from collections.abc import Callable
from typing import Annotated

from typer import Option

from pcir_cli import arguments

_ModelMpp = Annotated[
    float | None,
    Option(
        metavar="MPP",
        help="For slides: µm per pixel of a model that does not record it.",
        rich_help_panel=arguments.DATA_PANEL,
    ),
]
_OPTIONS = {
    "layout": (arguments.Layout, None),
    "columns": (arguments.Columns, None),
    "encoding": (arguments.Encoding, None),
    "normal": (arguments.Normal, None),
    "all_normal": (arguments.AllNormal, False),
    "split": (arguments.Split, None),
    "slide_folder": (arguments.SlideFolder, None),
    "annotations": (arguments.Annotations, None),
    "model_mpp": (_ModelMpp, None),
}


def reads_data(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer these options in place of the command's last parameter, which collects them."""
    *own, _ = inspect.signature(command).parameters.values()
    shared = (
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind)
        for name, (kind, default) in _OPTIONS.items()
    )
    command.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
    return command
