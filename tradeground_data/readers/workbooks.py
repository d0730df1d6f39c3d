"""Read one worksheet of an .xlsx workbook as the text cells that a CSV file would hold."""

import io
import zipfile
from collections.abc import Sequence
from datetime import date, datetime, time, timedelta
from typing import Any

import numpy as np
import pyarrow as pa
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, CellError, SheetTypeEnum, SheetVisibleEnum

from tradeground_base.errors import UserError, make_unknown_name_error
from tradeground_base.progress import log_info
from tradeground_data.readers.cells import choose_decimal_mark
from tradeground_data.readers.columns import has_timestamp_prefix
from tradeground_data.readers.config import ImportConfig
from tradeground_data.readers.headers import HEADER_SEARCH_ROWS, find_header, mark_filler_rows
from tradeground_data.readers.table import RawTable

MAX_UNPACKED_BYTES = 1 << 30
MAX_SHEET_CELLS = 25_000_000


def read_workbook(file: str, content: bytes, config: ImportConfig) -> RawTable:
    rows = _read_rows(file, content, config.sheet)
    head = [[_format_cell(cell, ".", False).strip() for cell in cells] for cells in rows[:HEADER_SEARCH_ROWS]]
    header = find_header({"": head}, file, config)
    body = rows[header.row_count :]
    # Typed numbers have no decimal mark, so they are written with the one that the text cells use.
    text_cells = pa.array([cell for cells in body for cell in cells if isinstance(cell, str) and cell], pa.string())
    mark = choose_decimal_mark(pa.table({"text": text_cells}), config, ".")
    columns = [_format_column([cells[index] for cells in body], mark or ".") for index in range(len(header.names))]
    data = pa.table(columns, names=header.names)
    row_numbers = np.arange(header.row_count + 1, len(rows) + 1)
    table = RawTable(file, data, row_numbers, config, mark, has_header=header.has_names)
    return table.filter_rows(~mark_filler_rows(data))


def _read_rows(file: str, content: bytes, sheet_name: str | None) -> list[list[Any]]:
    """Return the rows from the worksheet's row 1, without the empty columns on the left."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise UserError(f"{file} is over the limit of {MAX_UNPACKED_BYTES >> 20:,} MiB unpacked. Save it as CSV.")
    try:
        sheet = _select_sheet(file, CalamineWorkbook.from_filelike(io.BytesIO(content)), sheet_name)
    except CalamineError as error:
        raise UserError(f"{file} cannot be read: {str(error)[:200]}") from None
    if sheet.start is None:
        return []
    empty_row_count = sheet.start[0]
    if (empty_row_count + sheet.height) * sheet.width > MAX_SHEET_CELLS:
        raise UserError(f"{file}: sheet {sheet.name!r} is over the limit of {MAX_SHEET_CELLS:,} cells. Save it as CSV.")
    return [[""] * sheet.width] * empty_row_count + sheet.to_python(preserve_errors=True)


def _select_sheet(file: str, workbook: CalamineWorkbook, sheet_name: str | None) -> CalamineSheet:
    """Return the sheet `sheet_name`, or else the only visible worksheet with cells, or with dated rows."""
    if sheet_name is not None:
        if sheet_name not in workbook.sheet_names:
            raise UserError(f"{file}: {make_unknown_name_error('--sheet', sheet_name, workbook.sheet_names)}")
        return workbook.get_sheet_by_name(sheet_name, load_merged_cells=False)
    names = [
        metadata.name
        for metadata in workbook.sheets_metadata
        if metadata.typ == SheetTypeEnum.WorkSheet and metadata.visible == SheetVisibleEnum.Visible
    ]
    sheets = (workbook.get_sheet_by_name(name, load_merged_cells=False) for name in names)
    filled_names = []
    dated_sheets = []
    last_filled = None
    for sheet in (sheet for sheet in sheets if sheet.start is not None):
        filled_names.append(sheet.name)
        last_filled = sheet
        if _has_dated_rows(sheet):
            dated_sheets.append(sheet)
        if len(dated_sheets) > 1:
            break
    if last_filled is None:
        raise UserError(f"{file} holds no table.")
    if len(filled_names) == 1:
        return last_filled
    if len(dated_sheets) != 1:
        listing = ", ".join(map(repr, names))[:200]
        raise UserError(f"{file} has several worksheets: {listing}. Select one with --sheet NAME.")
    skipped = ", ".join(repr(name) for name in filled_names if name != dated_sheets[0].name)[:200]
    log_info(f"{file}: worksheets without dated rows are not used: {skipped}.")
    return dated_sheets[0]


def _has_dated_rows(sheet: CalamineSheet) -> bool:
    """Return whether one of the first rows has a time and another value, which a sheet of notes does not."""
    rows = ([str(cell) for cell in cells if cell != ""] for cells in sheet.to_python(nrows=HEADER_SEARCH_ROWS))
    return any(len(cells) > 1 and any(map(has_timestamp_prefix, cells)) for cells in rows)


def _format_column(cells: Sequence[Any], mark: str) -> pa.Array:
    has_times = any(isinstance(cell, datetime) for cell in cells)
    return pa.array([_format_cell(cell, mark, has_times) or None for cell in cells], pa.string())


def _format_cell(cell: Any, mark: str, has_times: bool) -> str:
    """Return `cell` as text. If `has_times`, a date is written as midnight, since a workbook stores both alike."""
    if isinstance(cell, bool):
        return str(cell).lower()
    if isinstance(cell, float):
        return str(int(cell)) if cell.is_integer() else repr(cell).replace(".", mark)
    if isinstance(cell, CellError):
        return cell.value
    if has_times and type(cell) is date:
        return str(datetime.combine(cell, time()))
    if isinstance(cell, timedelta):
        return str(cell).zfill(len("00:00:00"))
    return str(cell)
