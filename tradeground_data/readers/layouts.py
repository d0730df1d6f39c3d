"""Infer the column names of price tables without a header, from the invariant low <= open, close <= high."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from tradeground_base.array_types import Float64Array
from tradeground_base.errors import UserError
from tradeground_data.readers.columns import find_by_alias
from tradeground_data.readers.table import RawTable

# In order of preference: most vendors; Coinbase; KuCoin and Bitfinex; then two spreadsheet orders.
_PRICE_ORDERS = (
    ("open", "high", "low", "close"),
    ("low", "high", "open", "close"),
    ("open", "close", "high", "low"),
    ("open", "low", "high", "close"),
    ("high", "low", "open", "close"),
)
_KLINE_TRAILING_FIELDS = ("volume", "close_time", "quote_volume", "count", "buy_volume", "buy_quote_volume", "ignore")
# Binance's trades and aggregated trades, and Gate's candles, by the index of their first boolean column.
_BOOLEAN_LAYOUTS = {
    5: ("trade_id", "price", "trade_size", "quote_size", "time", "is_buyer_maker"),
    6: ("trade_id", "price", "trade_size", "first_id", "last_id", "time", "is_buyer_maker"),
    7: ("time", "quote_volume", "close", "high", "low", "open", "volume", "is_complete"),
}
_SAMPLE_ROWS = 5000
_IGNORED = "none"


def prepare_columns(table: RawTable) -> RawTable:
    """Return `table` with names for headerless columns, and without the fields that `--column FIELD=none` ignores."""
    overrides = {
        field: name for field, name in table.config.columns.items() if name != _IGNORED or name in table.column_names
    }
    ignored_fields = table.config.columns.keys() - overrides.keys()
    table = replace(table, config=table.config.model_copy(update={"columns": overrides}))
    if not table.has_header:
        table = _name_columns(table)
    for field in ignored_fields:
        while name := table.find_column(field):
            kept_indices = [index for index, other_name in enumerate(table.column_names) if other_name != name]
            table = replace(table, data=table.data.select(kept_indices))
    return _expand_packed_time_of_day(table)


def _expand_packed_time_of_day(table: RawTable) -> RawTable:
    """Rewrite a time-of-day column such as Stooq's 153000 as 15:30:00."""
    name = find_by_alias(table.column_names, ["time"])
    if not name or not find_by_alias(table.column_names, ["date"]):
        return table
    time_of_day = replace(table, used_columns=set()).read_texts(name)
    if not time_of_day.str.fullmatch(r"\d{6}").all():
        return table
    time_of_day = time_of_day.str.replace(r"(\d\d)(\d\d)(\d\d)", r"\1:\2:\3", regex=True)
    return replace(
        table, data=table.data.set_column(table.column_names.index(name), name, pa.array(time_of_day, pa.string()))
    )


def _name_columns(table: RawTable) -> RawTable:
    """Name the columns by the inferred layout, unless the positions given by --column contradict it."""
    positions = [str(position) for position in range(1, len(table.column_names) + 1)]
    table = replace(table, data=table.data.rename_columns(positions))
    overrides = table.config.columns
    try:
        fields = _infer_fields(replace(table.filter_rows(np.arange(len(table)) < _SAMPLE_ROWS), used_columns=set()))
    except UserError:
        if overrides:
            return table
        raise
    names = [*fields, *(f"field {position}" for position in positions[len(fields) :])]
    named_positions = dict(zip(names, positions, strict=True))
    if any(named_positions.get(field) != position for field, position in overrides.items()):
        return table
    if "time_of_day" in names:
        names[:2] = ["date", "time"]
    config = table.config.model_copy(update={"columns": {}})
    display_names = {name: f"column {position} ({name})" for name, position in zip(names, positions, strict=True)}
    return replace(table.rename_columns(names), config=config, display_names=display_names, has_header=False)


def _infer_fields(table: RawTable) -> list[str]:
    """Return the field of each leading column."""
    texts = [table.read_texts(name).dropna() for name in table.column_names]
    is_boolean = [len(text) > 0 and text.str.lower().isin(["true", "false"]).all() for text in texts]
    if any(is_boolean) and is_boolean.index(True) in _BOOLEAN_LAYOUTS:
        return list(_BOOLEAN_LAYOUTS[is_boolean.index(True)])
    fields = ["time"]
    if len(texts) > 1 and texts[1].str.match(r"\d\d?:\d\d").any():
        fields.append("time_of_day")
    value_names = table.column_names[len(fields) :]
    if len(value_names) == 1:
        return [*fields, "close"]
    if len(value_names) == 2:
        raise UserError(
            f"{table.file} has no header. If its columns are time, price and volume, add --column time=1 "
            f"--column close={value_names[0]} --column volume={value_names[1]}. Otherwise add a header."
        )
    if len(value_names) < 4:
        raise _make_layout_error(table)
    table_without_overrides = replace(table, config=table.config.model_copy(update={"columns": {}}))
    time_names = ["date", "time"] if "time_of_day" in fields else fields
    time_order = np.argsort(
        table_without_overrides.rename_columns([*time_names, *value_names]).timestamps.utc, kind="stable"
    )
    values = [table.read_numbers(name)[time_order] for name in value_names[:4]]
    price_fields = _infer_price_order(table, values)
    if len(value_names) == 4 and ".json" in table.file.lower() and not table.config.stamps:
        raise UserError(
            f"{table.file} has candles without volume. Add --stamps close if they come from CoinGecko, "
            "which timestamps a candle at its close, or else --stamps open."
        )
    prices = dict(zip(price_fields, values, strict=True))
    return [*fields, *price_fields, *_infer_trailing_fields(table, value_names[4:], prices, time_order)]


def _infer_price_order(table: RawTable, values: list[Float64Array]) -> list[str]:
    """Return the order of open, high, low and close under which the fewest rows break the bar invariant."""
    highest = np.max(values, axis=0)
    lowest = np.min(values, axis=0)
    violation_counts = [
        np.count_nonzero((values[order.index("high")] < highest) | (values[order.index("low")] > lowest))
        for order in _PRICE_ORDERS
    ]
    if min(violation_counts) > len(highest) / 2 or (highest > 100 * lowest).mean() > 0.5:
        raise _make_layout_error(table)
    fields = list(_PRICE_ORDERS[int(np.argmin(violation_counts))])
    # The invariant is symmetric in open and close. Each open is near the previous close, which distinguishes them.
    open_index = fields.index("open")
    close_index = fields.index("close")
    gap = np.nansum(np.abs(values[open_index][1:] - values[close_index][:-1]))
    swapped_gap = np.nansum(np.abs(values[close_index][1:] - values[open_index][:-1]))
    if len(highest) > 2 and swapped_gap < gap * (0.7 if len(highest) >= 100 else 0.1):
        fields[open_index] = "close"
        fields[close_index] = "open"
    return fields


def _infer_trailing_fields(
    table: RawTable, names: list[str], prices: dict[str, Float64Array], time_order: np.ndarray
) -> list[str]:
    """Return the fields after the four prices: volume, which an adjusted close or a VWAP may precede."""
    if len(names) == len(_KLINE_TRAILING_FIELDS):
        return list(_KLINE_TRAILING_FIELDS)
    if len(names) < 2:
        return ["volume"] * len(names)
    fifth_column = table.read_numbers(names[0])[time_order]
    is_price = fifth_column > 0  # Kraken's VWAP is 0 in a bar without trades
    if is_price.sum() < 2 or np.ptp(fifth_column[is_price]) == 0:
        return ["volume"]
    ratio_changes = np.abs(np.diff(np.log(fifth_column[is_price] / prices["close"][is_price])))
    price_changes = np.abs(np.diff(np.log(prices["close"][is_price])))
    if np.median(ratio_changes) < 0.05 * np.median(price_changes):
        return ["adj_close", "volume"]
    is_in_range = (fifth_column >= prices["low"] * 0.999) & (fifth_column <= prices["high"] * 1.001)
    return ["vwap", "volume"] if is_in_range[is_price].all() else ["volume"]


def _make_layout_error(table: RawTable) -> UserError:
    return UserError(
        f"{table.file} has no header, and its {len(table.column_names)} columns fit no known layout. "
        "Add a header, or give the position N of each field that it has: --column time=N --column open=N "
        "--column high=N --column low=N --column close=N --column volume=N."
    )
