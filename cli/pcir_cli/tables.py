"""Text and tables for the terminal, in which users' names can never act as escape codes."""

from collections.abc import Sequence

import typer


def echo(text: str, *, err: bool = False) -> None:
    """Print lines of text, with their control characters spelt out, such as \\x1b."""
    from pcir.display import printable

    typer.echo("\n".join(map(printable, text.split("\n"))), err=err)


def echo_table(rows: Sequence[Sequence[str]]) -> None:
    """Print a header and its rows, the same in a terminal and in a pipe."""
    from pcir.display import text_table

    typer.echo(text_table(rows))
