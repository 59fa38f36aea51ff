"""Plain tables for standard output, the same in a terminal and in a pipe."""

from collections.abc import Sequence

import typer


def echo_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for first, *others in rows:
        cells = [first.ljust(widths[0]), *map(str.rjust, others, widths[1:])]
        typer.echo("  ".join(cells))
