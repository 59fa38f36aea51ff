"""Text for the terminal, in which users' names can never act as escape codes."""

import typer


def echo(text: str, *, err: bool = False) -> None:
    """Print lines of text, with their control characters spelt out, such as \\x1b."""
    from pcir.display import printable

    typer.echo("\n".join(map(printable, text.split("\n"))), err=err)
