"""Results as tables, the same in a terminal, a notebook and a report."""

import html
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from rich.cells import cell_len

from pcir.errors import require

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

# These are extras, which are imported only when a result is asked for in their form.
Frame: TypeAlias = "DataFrame"
Plot: TypeAlias = "Figure"
TextTable = list[list[str]]  # A header, then rows.


class Tabular(ABC):
    """A result that prints as tables with notes under them, and that a notebook shows so too."""

    @abstractmethod
    def tables(self) -> dict[str, TextTable]:
        """Return the result's figures as text, by title."""

    def notes(self) -> list[str]:
        """Return what a reader of the tables must not miss."""
        return []

    def __str__(self) -> str:
        tables = (
            f"{title}\n{text_table(table)}".lstrip("\n") for title, table in self.tables().items()
        )
        return "\n\n".join([*tables, "\n".join(map(printable, self.notes()))]).rstrip()

    def _repr_html_(self) -> str:
        tables = (as_html(title, table) for title, table in self.tables().items())
        return "\n".join([*tables, f"<ul>{_elements('li', self.notes())}</ul>"])


def number(value: float | None, form: str = ".3f", interval: Sequence[float] | None = None) -> str:
    """Format a figure that may be missing, with any interval in brackets."""
    if value is None:
        return "–"
    ends = f" ({interval[0]:{form}} to {interval[1]:{form}})" if interval else ""
    return f"{value:{form}}{ends}"


def data_frame(records: Iterable[Mapping[str, Any]], index: str | None = None) -> Frame:
    """Make a DataFrame with a row for each record. A nested field becomes a dotted column."""
    require("pandas", extra="pandas", purpose="A DataFrame")
    import pandas

    frame = pandas.json_normalize([dict(record) for record in records])
    return frame.set_index(index) if index and len(frame) else frame


def text_table(table: Sequence[Sequence[str]]) -> str:
    """Lay out a header and its rows for a terminal, with all but the first column to the right."""
    rows = [[printable(cell) for cell in row] for row in table]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        row[:] = row[0] + gaps[0], *map(str.__add__, gaps[1:], row[1:])
    return "\n".join(map("  ".join, rows))


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def as_html(title: str, table: TextTable) -> str:
    """Lay out a header and its rows for a page, with every cell escaped."""
    header, *rows = table
    body = "".join(f"<tr>{_elements('td', row)}</tr>" for row in rows)
    head = f"{_elements('caption', [title])}<thead><tr>{_elements('th', header)}</tr></thead>"
    return f"<table>{head}<tbody>{body}</tbody></table>"


def _elements(tag: str, texts: Iterable[str]) -> str:
    return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)
