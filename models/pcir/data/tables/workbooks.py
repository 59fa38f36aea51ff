"""An xlsx workbook's cells as the text that a spreadsheet shows."""

import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, BinaryIO

from openpyxl import load_workbook
from openpyxl.reader.excel import ExcelReader
from openpyxl.worksheet.cell_range import CellRange

from pcir.data.files import MIB, Limits, open_zip, reading
from pcir.data.urls import Location
from pcir.errors import InputError, PcirError

MAX_UNPACKED_MIB = 128
MAX_CELLS = 5_000_000  # The empty ones before a row's last cell count, and those in merged ranges.
_MAX_PART_MIB = 8  # Of styles and the like, which openpyxl parses whole.
_STREAMED_OR_UNREAD = re.compile(r"xl/(worksheets/|sharedStrings|calcChain|media/|pivotCache/)")
_MERGED = re.compile(rb"""mergeCell\s+ref\s*=\s*["']([^"']+)""")

Records = list[tuple[int, Sequence[str]]]


def read_sheets(path: Location, limits: Limits) -> dict[str, Records]:
    """Read each visible sheet's numbered rows. A formula with no saved result is left as "=…"."""
    with reading(path), path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            _check_size(open_zip(file))
            return dict(_sheets(file, limits))
        except InputError as error:
            raise InputError(f"{path}: {str(error).rstrip('.')}.") from None
        except (PcirError, MemoryError):
            raise
        except Exception as error:  # openpyxl passes on whatever its zip and XML readers raise.
            limits.check_cancelled()
            raise InputError(
                f"{path} is not an xlsx workbook, or it is damaged ({error}). "
                "Save it again as xlsx or CSV."
            ) from error


def _check_size(archive: zipfile.ZipFile) -> None:
    if "[Content_Types].xml" not in archive.namelist():
        raise InputError("it is a zip archive, not a workbook. Unpack it, and give the folder")
    sizes = [(part.file_size / MIB, part.filename) for part in archive.infolist()]
    whole = max(size * (not _STREAMED_OR_UNREAD.match(name)) for size, name in sizes)
    if sum(size for size, _ in sizes) > MAX_UNPACKED_MIB or whole > _MAX_PART_MIB:
        raise InputError(
            f"it unpacks to over the limit of {MAX_UNPACKED_MIB} MiB, or of {_MAX_PART_MIB} MiB "
            "for styles and the like. Save it as CSV"
        )


def _sheets(file: BinaryIO, limits: Limits) -> Iterator[tuple[str, Records]]:
    formulas = ExcelReader(file, read_only=True, keep_links=False)
    formulas.read()
    results = cache(lambda: load_workbook(file, read_only=True, data_only=True, keep_links=False))
    parts = {sheet.name: link.target for sheet, link in formulas.parser.find_sheets()}
    cells = 0

    def count(more: int) -> None:
        nonlocal cells
        if (cells := cells + more) > MAX_CELLS:
            raise InputError(f"it spans over the limit of {MAX_CELLS:,} cells. Save it as CSV")

    for sheet in formulas.wb.worksheets:
        if sheet.sheet_state != "visible":
            continue
        # Only openpyxl's other mode knows of merged ranges, and it makes an object of each cell.
        xml = formulas.archive.read(parts[sheet.title])
        merged = [CellRange(match[1].decode()) for match in _MERGED.finditer(xml)]
        count(sum(area.size["rows"] * area.size["columns"] for area in merged))
        rows: dict[int, list[str]] = {}
        # Where it has formulas, a second pass reads their saved results.
        passes = [sheet, results()[sheet.title]] if re.search(rb"<(\w+:)?f[ >]", xml) else [sheet]
        for one in passes:
            one.reset_dimensions()  # Writers often declare them wrongly.
        for number, both in enumerate(zip(*(one.iter_rows() for one in passes), strict=True), 1):
            count(len(both[0]) or 4)  # So a row far below Excel's last is refused too.
            if any(texts := list(map(_shown, both[0], both[-1]))):
                rows[number] = texts
                limits.check_count(len(rows) - 1, "rows", "it")
        _fill_merged(rows, merged)
        yield sheet.title, list(rows.items())


def _fill_merged(rows: dict[int, list[str]], merged: Sequence[CellRange]) -> None:
    """Repeat a merged range's value down its first column."""
    for area in merged:
        value = rows.get(area.min_row, [])[area.min_col - 1 : area.min_col]
        for number in range(area.min_row + 1, area.max_row + 1):
            if value and (row := rows.get(number)):
                row += [""] * (area.min_col - len(row))
                row[area.min_col - 1] = value[0]


def _shown(cell: Any, saved: Any) -> str:
    has_result = saved.value is not None or saved.data_type == "str"
    value = saved.value if has_result else cell.value
    if type(value) is int and re.fullmatch("00+", cell.number_format or ""):
        return str(value).zfill(len(cell.number_format))
    return "" if value is None else str(value)
