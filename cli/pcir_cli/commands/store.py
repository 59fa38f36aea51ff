"""`pcir store`."""

from typing import Annotated

import typer

import pcir_serving
from pcir_cli.arguments import Bundle
from pcir_cli.tables import echo


def store(
    bundle: Bundle,
    name: Annotated[
        str, typer.Option("--name", metavar="NAME", help="The model's name in the store.")
    ] = "pcir",
) -> None:
    """Put a bundle into BentoML's model store.

    It prints the model's tag, whose version is the bundle's revision, and makes it the latest.

    \b
    Example:
      pcir store model
      pcir serve pcir:latest
    """
    echo(pcir_serving.store(bundle, name))
