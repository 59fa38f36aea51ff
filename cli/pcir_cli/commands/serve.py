"""`pcir serve`, whose options are the server's `Settings`, and `pcir store` and `rollback`."""

import os
from functools import cached_property
from inspect import Parameter, Signature
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperCommand

import pcir_serving
from pcir_cli.arguments import Bundle, Force
from pcir_cli.tables import echo

_METAVARS = {"bool": None, "Path": "PATH", "int": "INTEGER", "float": "NUMBER", "": "TEXT"}


def serve() -> None:
    """Score patches and slides over HTTP, and watch each site for drift.

    \b
    Example:
      pcir serve model
      curl --data-binary @patch.png "127.0.0.1:3000/v1/score?site=utrecht"
    """


def store(
    bundle: Bundle,
    name: Annotated[str, Option("--name", metavar="NAME", help="Its name in the store.")] = "pcir",
) -> None:
    """Put a bundle into BentoML's model store.

    It prints the model's tag, whose version is the bundle's revision, and makes it the latest.

    \b
    Example:
      pcir store model
      pcir serve pcir:latest
    """
    echo(pcir_serving.store(bundle, name))


def rollback(
    url: Annotated[str, Argument(metavar="URL", help="The server.")] = "http://127.0.0.1:3000",
    force: Force = False,
    ca_file: Annotated[Path | None, Option(help="The server's certificate, to trust.")] = None,
) -> None:
    """Return a running server to the revision that it served before.

    A server with keys needs an admin key in PCIR_API_KEY.
    """
    from pcir.client import Client

    with Client(url, api_key=os.environ.get("PCIR_API_KEY"), ca_file=ca_file) as client:
        served = client.rollback(force=force)
    echo(f"Now serving revision {served['revision']}, calibrated for {', '.join(served['sites'])}.")


class ServeCommand(TyperCommand):
    """Declares its options only once it is used, since the settings are slow to import."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        del self.params

    @cached_property
    def params(self) -> list[Any]:  # type: ignore[override]
        """A parameter for each setting that is no secret."""
        from pcir_serving.settings import Settings

        def declared() -> None: ...

        names = [name for name, field in Settings.model_fields.items() if field.json_schema_extra]
        vars(declared)["__signature__"] = Signature(list(map(_parameter, names)))
        (app := typer.Typer(add_completion=False)).command()(declared)
        return typer.main.get_command(app).params

    def invoke(self, ctx: Any) -> None:
        """Serve. The options are passed on as text, for `Settings` to validate."""
        pcir_serving.serve(**ctx.params)


def _parameter(name: str) -> Parameter:
    from pcir_serving.settings import Settings, flag, variable

    field: Any = Settings.model_fields[name]
    shared = {"envvar": variable(name), "help": field.description}
    if name == "bundle":
        argument = Argument(metavar="BUNDLE", **shared)
        return Parameter(name, Parameter.KEYWORD_ONLY, annotation=Annotated[str, argument])
    metavar = next(_METAVARS[kind] for kind in _METAVARS if kind in str(field.annotation))
    panel = field.json_schema_extra["group"]
    option = Option(flag(name), metavar=metavar, rich_help_panel=panel, **shared)
    return Parameter(
        name,
        Parameter.KEYWORD_ONLY,
        default=field.default if isinstance(field.default, str | int | float) else None,
        annotation=Annotated[str | None if metavar else bool, option],
    )
