"""`pcir serve`, whose options are the fields of the server's `Settings`."""

from dataclasses import MISSING, Field, fields
from inspect import Parameter, Signature
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

import pcir_serving
from pcir_serving.settings import Settings, flag, variable


def serve(**options: Any) -> None:
    """Score patches over HTTP, and watch each site for drift.

    \b
    Example:
      pcir serve model
      curl --data-binary @patch.png "127.0.0.1:3000/v1/score?site=utrecht"
    """
    pcir_serving.serve(**options)


class ServeCommand(TyperCommand):
    """The command, whose options are the settings."""


def _parameter(setting: Field[Any]) -> Parameter:
    """Declare a setting to Typer. It passes text on, for `Settings.of` to validate."""
    name, default = setting.name, setting.default
    shared: dict[str, Any] = {"envvar": variable(name), "help": setting.metadata["help"]}
    if name == "bundle":
        argument = typer.Argument(metavar="BUNDLE", **shared)
        return Parameter(name, Parameter.KEYWORD_ONLY, annotation=Annotated[str, argument])
    group = setting.metadata.get("group")
    option = typer.Option(flag(name), metavar=_metavar(setting), rich_help_panel=group, **shared)
    return Parameter(
        name,
        Parameter.KEYWORD_ONLY,
        default=None if default in (MISSING, ()) else default,
        annotation=Annotated[bool if isinstance(default, bool) else str | None, option],
    )


def _metavar(setting: Field[Any]) -> str | None:
    kinds = {"Path": "PATH", "int": "INTEGER", "float": "NUMBER", "bool": None}
    return next((kinds[kind] for kind in kinds if kind in str(setting.type)), "TEXT")


serve.__signature__ = Signature(  # type: ignore[attr-defined]
    [_parameter(setting) for setting in fields(Settings) if setting.metadata]
)
