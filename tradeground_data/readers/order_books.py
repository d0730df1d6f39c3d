"""Read order book snapshots into the `book` stream. Files are processed in chunks to limit memory use."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from math import isfinite

import numpy as np
import pandas as pd

from tradeground_base.array_types import Float64Array
from tradeground_base.errors import UserError
from tradeground_base.progress import log_info
from tradeground_data.readers.assets import read_asset_names
from tradeground_data.readers.columns import BOOK_FLOW_PATTERN, BOOK_LEVEL_PATTERN, normalize_name
from tradeground_data.readers.table import RawTable, concat_chunks

_SIDES = ("bid", "ask")
_QUANTITY_ALIASES = {"": "price", "px": "price"} | dict.fromkeys(("amount", "qty", "quantity", "volume"), "size")
_MAX_LISTED_LEVELS = 50
LevelColumns = dict[tuple[str, int], dict[str, str]]


def find_levels(table: RawTable) -> LevelColumns:
    """Map (side, depth) to the column name of each quantity. Depth starts at 0, even if the file counts from 1."""
    matches = [
        (name, match) for name in table.column_names if (match := BOOK_LEVEL_PATTERN.fullmatch(normalize_name(name)))
    ]
    depths = sorted({int(match[2] + match[4] or 0) for _, match in matches})
    levels: LevelColumns = defaultdict(dict)
    for name, match in matches:
        depth = depths.index(int(match[2] + match[4] or 0))
        levels[match[1], depth][_QUANTITY_ALIASES.get(match[3], match[3])] = name
    return {(side, depth): levels[side, depth] for depth in range(len(depths)) for side in _SIDES}


class _ColumnBuffer:
    """Columns that grow one chunk at a time. Concatenating all chunks at the end would double the peak memory."""

    def __init__(self) -> None:
        self._columns: dict[str, np.ndarray] = {}
        self._row_count = 0

    def append_rows(self, values: dict[str, np.ndarray], estimated_total_rows: int) -> None:
        start = self._row_count
        self._row_count += len(next(iter(values.values())))
        # Capacity that is never written takes no physical memory.
        capacity = 2 * max(self._row_count, estimated_total_rows)
        for name, cells in values.items():
            column = self._columns.get(name, cells[:0])
            if len(column) < self._row_count:
                previous = column
                column = np.empty(capacity, cells.dtype)
                column[:start] = previous[:start]
            column[start : self._row_count] = cells
            self._columns[name] = column

    def get_columns(self) -> dict[str, np.ndarray]:
        return {name: column[: self._row_count] for name, column in self._columns.items()}


def read_book(chunks: Iterable[RawTable]) -> pd.DataFrame:
    """Return the snapshots in the `chunks` of one file, without those that lack a best bid or a best ask."""
    buffer = _ColumnBuffer()
    key_tables = []
    one_sided_count = 0
    for chunk in chunks:
        values = _read_level_lists(chunk) if _has_level_lists(chunk) else _read_level_columns(chunk)
        values |= _read_order_flows(chunk)
        best_bid = values["bid_price_0"]
        best_ask = values["ask_price_0"]
        chunk.raise_if_invalid(best_bid > best_ask, chunk.time_column, "has a best bid above the best ask.")
        has_both_sides = ~np.isnan(best_bid + best_ask)
        selection = slice(None) if has_both_sides.all() else has_both_sides
        buffer.append_rows({name: column[selection] for name, column in values.items()}, chunk.estimated_file_rows)
        one_sided_count += len(chunk) - int(has_both_sides.sum())
        key_names = {
            chunk.time_column,
            chunk.time_of_day_column,
            chunk.find_column("asset"),
            chunk.find_column("available_at"),
        }
        key_table = replace(chunk, data=chunk.data.select([name for name in chunk.column_names if name in key_names]))
        key_tables.append(key_table.filter_rows(has_both_sides))
    table = concat_chunks(key_tables)
    if one_sided_count:
        log_info(f"{table.file}: {one_sided_count:,} rows without a best bid or a best ask are dropped.")
    values = buffer.get_columns()
    _drop_empty_levels(values)
    _zero_repeated_flows(values, table)
    rows = table.build_stream_rows(table.timestamps.utc, table.timestamps.utc, asset=read_asset_names(table), **values)
    if normalize_name(table.time_column) == "localtimestamp":  # one message can change the book several times
        rows = rows.drop_duplicates(["time", "asset"], keep="last")
    return rows


def _read_level_columns(table: RawTable) -> dict[str, Float64Array]:
    """Return the price and size of each level from a table with one column per level and quantity."""
    levels = find_levels(table)
    if not levels or not all({"price", "distance"} & set(names) for names in levels.values()):
        raise UserError(
            f"{table.file} needs price columns such as bid_price_0 and ask_price_0 for each level. "
            f"{table.column_listing}"
        )
    has_distances = any("price" not in names for names in levels.values())
    midpoint = table.read_numbers(table.require_column("midpoint") if has_distances else None)
    table.raise_if_invalid(midpoint <= 0, table.find_column("midpoint") or "", "is not a positive price.")
    # Distances are stored in single precision. Rounding to eight significant digits restores the tick size.
    rounding_scale = 10 ** (7 - np.floor(np.log10(midpoint)))
    values = {}
    for (side, depth), names in levels.items():
        name = names.get("price") or names["distance"]
        price = table.read_numbers(name)
        if "price" not in names:
            # A distance is a fraction of the midpoint, although the dataset's documentation says percent.
            signed_distance = np.abs(price) * (1 if side == "ask" else -1)
            price = np.round(midpoint * (1 + signed_distance) * rounding_scale) / rounding_scale
        table.raise_if_invalid(price < 0 if depth else price <= 0, name, "does not give a positive price.")
        price = np.where(price == 0, np.nan, price)
        name = names.get("size") or names.get("notional", "")
        size = table.read_numbers(name or None)
        table.raise_if_invalid(size < 0, name, "is negative.")
        values[f"{side}_price_{depth}"] = price
        values[f"{side}_size_{depth}"] = size if "size" in names else size / price
    return values


def _has_level_lists(table: RawTable) -> bool:
    return table.has_fields("bids", "asks") and table.read_texts(table.find_column("bids")).str.startswith("[").any()


def _read_level_lists(table: RawTable) -> dict[str, Float64Array]:
    """Return the price and size of each level from `bids` and `asks` cells: [price, size] lists in any order."""
    values = {}
    for side in _SIDES:
        name = table.require_column(f"{side}s")
        levels = np.full((len(table), _MAX_LISTED_LEVELS, 2), np.nan)  # (rows, levels, price and size)
        for row_index, cell in enumerate(table.read_texts(name).fillna("[]")):
            try:
                pairs = np.array([_parse_level(level) for level in json.loads(cell)], float).reshape(-1, 2)
                best_first = np.argsort(pairs[:, 0] * (1 if side == "ask" else -1), kind="stable")
                levels[row_index, : len(pairs)] = pairs[best_first[:_MAX_LISTED_LEVELS]]
            except (ValueError, TypeError, LookupError, OverflowError, RecursionError):
                table.raise_if_invalid(np.arange(len(table)) == row_index, name, "is not a list of [price, size].")
        is_invalid = ((levels[..., 0] <= 0) | (levels[..., 1] < 0)).any(axis=1)
        table.raise_if_invalid(is_invalid, name, "has a price that is not positive or a negative size.")
        for depth in range(_MAX_LISTED_LEVELS):
            values[f"{side}_price_{depth}"] = levels[:, depth, 0]
            values[f"{side}_size_{depth}"] = levels[:, depth, 1]
    return values


def _parse_level(level: object) -> tuple[float, float]:
    if not isinstance(level, list):
        raise TypeError(f"expected a list (got {type(level).__name__})")
    price, size = map(float, level[:2])
    if not (isfinite(price) and isfinite(size)):
        raise ValueError(f"price and size must be finite (got {price} and {size})")
    return price, size


def _read_order_flows(table: RawTable) -> dict[str, np.ndarray]:
    """Return the notional that was traded, placed and canceled since the previous snapshot, in the quote currency."""
    level_flows = {
        "{}_{}_notional_{}".format(*match.groups()): table.read_numbers(name).astype(np.float32)
        for name in table.column_names
        if (match := BOOK_FLOW_PATTERN.fullmatch(normalize_name(name)))
    }
    total_flows = {field: table.read_numbers(table.find_column(field)) for field in ("buy_value", "sell_value")}
    return total_flows | dict(sorted(level_flows.items()))


def _drop_empty_levels(values: dict[str, np.ndarray]) -> None:
    """Delete from `values` the deepest levels that have no price in any row."""
    level_count = sum(name.startswith("bid_price") for name in values)
    for depth in range(level_count - 1, 0, -1):
        if not all(np.isnan(values[f"{side}_price_{depth}"]).all() for side in _SIDES):
            return
        for side in _SIDES:
            del values[f"{side}_price_{depth}"], values[f"{side}_size_{depth}"]


def _zero_repeated_flows(values: dict[str, np.ndarray], table: RawTable) -> None:
    """Zero the flows of rows that equal the previous row, which a recorder writes when it receives no update."""
    time = table.timestamps.utc
    order = np.argsort(time, kind="stable")
    previous_indices = order[:-1]
    current_indices = order[1:]
    for column in values.values():
        is_same = (column[previous_indices] == column[current_indices]) | np.isnan(column[current_indices])
        previous_indices = previous_indices[is_same]
        current_indices = current_indices[is_same]
    if not len(current_indices):
        return
    has_later_time = time[current_indices] > time[previous_indices]
    is_repeated = np.isin(time, time[current_indices[has_later_time]])
    for name, column in values.items():
        if not name.startswith(("bid_", "ask_")):
            column[is_repeated] *= 0
