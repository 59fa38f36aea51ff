"""Text and tables for the terminal, in which users' names can never act as escape codes."""

import re
from collections.abc import Sequence

import typer

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def echo(text: str, *, err: bool = False) -> None:
    """Print `text`, with its control characters spelt out, such as \\x1b."""
    typer.echo(_printable(text), err=err)


def echo_table(rows: Sequence[Sequence[str]]) -> None:
    """Print a header and its rows, the same in a terminal and in a pipe."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    header, *body = ([Text(_printable(cell)) for cell in row] for row in rows)
    numbers = (Column(name, justify="right") for name in header[1:])
    table = Table(Column(header[0]), *numbers, box=None, pad_edge=False)
    for row in body:
        table.add_row(*row)
    Console(width=10_000, color_system=None).print(table)


def _printable(text: str) -> str:
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
