"""An xlsx workbook's cells as the text that a spreadsheet shows."""

import re
import warnings
from collections.abc import Iterator, Sequence

from openpyxl import Workbook, load_workbook
from openpyxl.cell.cell import Cell, MergedCell
from openpyxl.worksheet.worksheet import Worksheet

from pcir.data.files import open_file
from pcir.data.urls import Location
from pcir.errors import InputError


def read_sheets(path: Location) -> dict[str, list[tuple[int, Sequence[str]]]]:
    """Each visible sheet's numbered rows. A formula with no saved result is left as "=…"."""
    book = _load(path, results=False)
    sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    formulas = [
        (sheet.title, cell) for sheet in sheets for cell in _cells(sheet) if cell.data_type == "f"
    ]
    if formulas:
        results = _load(path, results=True)
        for title, cell in formulas:
            result = results[title][cell.coordinate]
            if result.value is not None or result.data_type == "str":
                cell.value = result.value
    return {sheet.title: _rows(sheet) for sheet in sheets}


def _load(path: Location, *, results: bool) -> Workbook:
    with open_file(path) as file, warnings.catch_warnings(action="ignore"):
        try:
            # The streaming mode knows nothing of merged cells, and would leave them empty.
            return load_workbook(file, data_only=results, keep_links=False)
        except Exception as error:
            # openpyxl passes on whatever its zip and XML readers raise.
            raise InputError(
                f"{path} is not an xlsx workbook, or it is damaged ({error}). "
                "Save it again as xlsx or CSV."
            ) from error


def _cells(sheet: Worksheet) -> Iterator[Cell | MergedCell]:
    # `iter_rows` would create every cell up to the furthest that was ever formatted.
    return (cell for cell in sheet._cells.values() if cell.value is not None)


def _rows(sheet: Worksheet) -> list[tuple[int, Sequence[str]]]:
    rows: dict[int, dict[int, str]] = {}
    for cell in _cells(sheet):
        rows.setdefault(cell.row or 0, {})[cell.column or 0] = _shown(cell)
    for merged in sheet.merged_cells.ranges:
        value = rows.get(merged.min_row, {}).get(merged.min_col, "")
        for row in range(merged.min_row + 1, merged.max_row + 1):
            if row in rows:
                rows[row][merged.min_col] = value
    return [
        (row, [cells.get(column, "") for column in range(1, max(cells) + 1)])
        for row, cells in sorted(rows.items())
    ]


def _shown(cell: Cell | MergedCell) -> str:
    if type(cell.value) is int and re.fullmatch("00+", cell.number_format):
        return str(cell.value).zfill(len(cell.number_format))
    return str(cell.value)
