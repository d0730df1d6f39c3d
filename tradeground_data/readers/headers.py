"""Locate the header among the first rows of a CSV file or a worksheet, and derive the column names."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tradeground_base.errors import UserError
from tradeground_data.readers.columns import FIELD_ALIASES, KNOWN_ALIASES, has_timestamp_prefix, normalize_name
from tradeground_data.readers.config import ImportConfig

HEADER_SEARCH_ROWS = 40
_DATA_CELL = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?|true|false|buy|sell", re.IGNORECASE)
_TICKER = re.compile(r"[\w^.=/:&-]{1,24}")
_TICKER_ROW_LABELS = ("ticker", "tickers", "symbol", "symbols")
_PRICE_NAMES = frozenset(
    name for field in ("open", "high", "low", "close", "adj_close") for name in FIELD_ALIASES[field]
)

TextRows = Sequence[Sequence[str]]


@dataclass(frozen=True)
class TableHeader:
    """The column names of a table, and the position at which its data starts."""

    names: list[str]
    delimiter: str
    row_count: int
    """The number of rows above the first row of data."""
    has_names: bool = True


def make_positional_names(width: int) -> list[str]:
    """Return the column names of a table without a header: "1", "2" and so on."""
    return [str(position) for position in range(1, width + 1)]


def find_header(rows_by_delimiter: Mapping[str, TextRows], file: str, config: ImportConfig) -> TableHeader:
    """Choose, above the first row of data, the row with the most known names, else the one with the most cells.

    `rows_by_delimiter` holds the same first rows of the file, split at each candidate delimiter.
    """
    known_names = KNOWN_ALIASES | {normalize_name(name) for name in config.columns.values() if not name.isdigit()}
    candidates = []
    for delimiter, rows in rows_by_delimiter.items():
        widths = [sum(map(bool, cells)) for cells in rows]
        for index, (cells, width) in enumerate(zip(rows, widths, strict=True)):
            known_count = sum(normalize_name(cell) in known_names for cell in cells)
            is_data = width > 1 and not known_count and _is_data_row(cells)
            # A row of data is a candidate only if no row above it has enough cells to be its header.
            if width and not (is_data and max(widths[:index], default=0) > width / 2):
                rank = (known_count * (width > 1), width, known_count, len(cells), -index)
                candidates.append((rank, index, delimiter, is_data))
            if is_data:
                break
    if not candidates:
        raise UserError(f"{file} holds no table.")
    _, index, delimiter, is_data = max(candidates, key=lambda candidate: candidate[0])
    rows = rows_by_delimiter[delimiter]
    names = list(rows[index])
    data_width = max(map(len, rows[index + 1 :]), default=0)
    if is_data:
        data_width = max(_get_filled_width(cells) for cells in rows[index:] if any(cells) and _is_data_row(cells))
        return TableHeader(make_positional_names(data_width), delimiter, index, has_names=False)
    if has_timestamp_prefix(names[0]):
        raise UserError(f"{file} has no header. Add a first line that names the columns.")
    while not names[-1] and len(names) > data_width:
        names.pop()
    names, row_count = _join_ticker_row(rows, index) or (names, index + 1)
    return TableHeader([name or f"column {position}" for position, name in enumerate(names, 1)], delimiter, row_count)


def mark_filler_rows(data: pa.Table) -> NDArray[np.bool_]:
    """Return the mask of empty rows, and of header rows that repeat where files were concatenated."""
    is_filler = np.ones(len(data), bool)
    for name, cells in zip(data.column_names, data.columns, strict=True):
        filler_values = ["", None] if name.isdigit() else ["", None, name]
        is_filler &= pc.is_in(pc.utf8_trim_whitespace(cells), pa.array(filler_values, pa.string())).to_numpy()
        if not is_filler.any():
            break
    return is_filler


def _get_filled_width(cells: Sequence[str]) -> int:
    """Return the number of cells up to and including the last non-empty one."""
    return max(position for position, cell in enumerate(cells, 1) if cell)


def _is_data_row(cells: Sequence[str]) -> bool:
    """Return whether the row starts with a time, or has one after an id or a ticker as in Binance's trade dumps."""
    filled = [cell for cell in cells if cell]
    if has_timestamp_prefix(cells[0]):
        return True
    word_count = sum(not (_DATA_CELL.fullmatch(cell) or has_timestamp_prefix(cell)) for cell in filled)
    return len(filled) > 3 and word_count <= 1 and any(map(has_timestamp_prefix, filled))


def _join_ticker_row(rows: TextRows, field_index: int) -> tuple[list[str], int] | None:
    """Return `TICKER\\nFIELD` names and the header's row count, if the header has two levels as yfinance writes it.

    The tickers are directly above or below the fields. A third row may hold only the name of the index.
    """
    for top_index in (field_index, field_index - 1):
        if (
            top_index < 0
            or top_index + 1 >= len(rows)
            or len(rows[top_index]) != len(rows[top_index + 1])
            or len(rows[top_index]) < 2
        ):
            continue
        third_row = rows[top_index + 2] if top_index + 2 < len(rows) else []
        has_index_row = (
            bool(third_row) and normalize_name(third_row[0]) in FIELD_ALIASES["time"] and not any(third_row[1:])
        )
        upper_cells = list(rows[top_index][1:])
        if has_index_row:  # a worksheet merges equal cells of the upper level
            for index in range(1, len(upper_cells)):
                upper_cells[index] = upper_cells[index] or upper_cells[index - 1]
        lower_cells = list(rows[top_index + 1][1:])
        fields, tickers = (upper_cells, lower_cells) if top_index == field_index else (lower_cells, upper_cells)
        label = normalize_name(rows[top_index + 1 if top_index == field_index else top_index][0])
        if label not in ("", *_TICKER_ROW_LABELS, *FIELD_ALIASES["time"]):
            continue
        is_labeled = has_index_row or label in _TICKER_ROW_LABELS
        are_tickers = all(
            _TICKER.fullmatch(cell) and (is_labeled or not _DATA_CELL.fullmatch(cell)) for cell in tickers
        )
        pairs = list(zip(tickers, fields, strict=True))
        # Each ticker has each field once. A row of units, such as USD and shares, does not.
        is_product = len(set(pairs)) == len(pairs) == len(set(tickers)) * len(set(fields))
        if are_tickers and _PRICE_NAMES & set(map(normalize_name, fields)) and (is_labeled or is_product):
            return ["time", *(f"{ticker}\n{field}" for ticker, field in pairs)], top_index + 2 + has_index_row
    return None
