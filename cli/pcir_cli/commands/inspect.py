import json

import typer

from pcir_cli.arguments import Bundle, Json


def inspect(bundle: Bundle, as_json: Json = False) -> None:
    """Check a bundle and say what it holds."""
    from pcir.bundle import CARD, open_bundle

    opened = open_bundle(bundle)
    if as_json:
        typer.echo(json.dumps(opened.describe(), indent=2))
    else:
        typer.echo(f"{opened.read(CARD).decode()}\nModel: {opened.model}")
