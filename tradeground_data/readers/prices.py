"""Read candles, price samples and trade ticks into the `bars` stream."""

import re
import shlex
from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tradeground_base.array_types import Float64Array
from tradeground_base.errors import UserError
from tradeground_data.bars import DAY, compute_median_interval, floor_times, parse_interval
from tradeground_data.readers.adjustments import read_corporate_actions, read_dividends
from tradeground_data.readers.assets import find_value_columns, read_asset_names, split_table_by_asset
from tradeground_data.readers.columns import FIELD_ALIASES, PRICE_FIELDS, find_by_alias, normalize_name
from tradeground_data.readers.periods import compute_bar_times
from tradeground_data.readers.table import RawTable


def is_tick_table(table: RawTable) -> bool:
    """Return whether each row is one trade: a single price with a taker side, or at irregular times."""
    price_name = table.find_column("close")
    if not price_name or any(map(table.has_fields, ("open", "high", "low", "adj_close"))):
        return False
    if table.has_fields("side") or table.has_fields("is_buyer_maker"):
        return True
    if normalize_name(price_name).startswith("clos") or normalize_name(table.time_column) == "snappedat":
        return False
    assets = read_asset_names(table)
    times = np.sort(table.timestamps.utc[(assets == assets.iloc[0]).to_numpy()])
    if len(times) < 2 or times[-1] == times[0] or table.timestamps.is_midnight.all():
        return False
    steps = np.diff(times)
    median_step = compute_median_interval(times)
    is_regular = median_step > np.timedelta64(0, "us") and np.mean(steps == median_step) > 0.5
    has_duplicate_times = table.has_fields("volume") and bool((steps == np.timedelta64(0, "us")).any())
    is_requested = bool(table.config.interval)
    return (
        median_step < DAY / 2
        and not is_regular
        and (is_requested or has_duplicate_times or table.has_fields("trade_size"))
    )


def read_ticks(table: RawTable) -> pd.DataFrame:
    """Return one bar for each asset and --interval that has a trade. An interval without trades is a gap."""
    if not table.config.interval:
        raise UserError(f"{table.file} holds trades, not bars. Give the bar length, such as --interval 1m.")
    interval = parse_interval(table.config.interval)
    price_name = table.require_column("close")
    price = table.read_numbers(price_name)
    table.raise_if_invalid(~(price > 0), price_name, "is not a positive price.")
    size = table.read_numbers(table.find_column("trade_size") or table.find_column("volume"))
    ticks = pd.DataFrame(
        {
            "asset": read_asset_names(table),
            "time": table.timestamps.utc,
            "price": price,
            "size": np.abs(size),
            "buy_size": np.abs(size) * _read_taker_buys(table, size),
            "row_index": np.arange(len(table)),
        }
    )
    if id_name := table.find_column("trade_id") or table.find_column("id"):
        ticks["id"] = table.read_texts(id_name)
        ticks = ticks[ticks["id"].isna() | ~ticks.duplicated(["asset", "id", "time", "price", "size"])]
    # Trades with equal timestamps keep their order in the file, which may list the newest first.
    steps = np.diff(table.timestamps.utc).astype(np.int64)
    if np.count_nonzero(steps < 0) > np.count_nonzero(steps > 0):
        ticks = ticks.iloc[::-1]
    ticks = ticks.sort_values("time", kind="stable")
    groups = ticks.groupby([ticks["asset"], floor_times(ticks["time"].to_numpy(), interval)])
    bars = groups["price"].ohlc()
    bars["volume"] = groups["size"].sum(skipna=False)
    bars["buy_volume"] = groups["buy_size"].sum(skipna=False)
    bars["row_index"] = groups["row_index"].first()
    bars = bars.rename_axis(["asset", "time"]).reset_index().sort_values("row_index", ignore_index=True)
    first_trades = table.filter_rows(np.isin(np.arange(len(table)), bars.pop("row_index")))
    opens = bars.pop("time").to_numpy("M8[us]")
    return first_trades.build_stream_rows(opens, opens + interval, **{str(name): bars[name] for name in bars})


def _read_taker_buys(table: RawTable, size: Float64Array) -> Float64Array:
    """Return 1 where the taker bought, 0 where the taker sold, and NaN where the side is unknown."""
    if name := table.find_column("is_buyer_maker"):
        field = "is_buyer_maker"
        codes = {"false": 1.0, "0": 1.0, "true": 0.0, "1": 0.0}
    elif name := table.find_column("side"):
        field = "side"
        codes = {"buy": 1.0, "b": 1.0, "sell": 0.0, "s": 0.0}
    else:  # Bitfinex gives a sale a negative size
        return (size > 0).astype(float) if (size < 0).any() else np.full(len(table), np.nan)
    sides = table.read_texts(name).str.lower().fillna("unknown")
    table.raise_if_invalid(
        ~sides.isin([*codes, "unknown"]),
        name,
        f"is not one of {', '.join(codes)}. To ignore the column, add --column {field}=none.",
    )
    return sides.map(codes).to_numpy(float)


ADJUSTMENT_COLUMN = "_adjustment"
"""The column of each bar's adjusted close over its raw close, which merging compares across files."""
# The rounding tolerance of the bar invariant, as fractions of the price.
_MIN_TOLERANCE = 1e-4
_MAX_TOLERANCE = 5e-3
_ADJUSTED_CLOSE_NAME = re.compile(r"(?!.*(unadj|nonadj|prev|open|high|low))(?=.*(adj|ajust))(?=.*(clos|price|cierre))")


def read_bars(table: RawTable) -> pd.DataFrame:
    """Return the bars of every asset in `table`, with the splits and dividends that merging applies."""
    frames = []
    for asset_table in split_table_by_asset(table):
        frames.append(read_ticks(asset_table) if is_tick_table(asset_table) else _read_candles(asset_table))
        table.used_columns.update(asset_table.used_columns)
    return pd.concat(frames, ignore_index=True)


def _read_candles(table: RawTable) -> pd.DataFrame:
    names = _find_price_columns(table)
    has_opens_only = list(names) == ["open"]
    close_name = (
        names.get("close") or names.get("adj_close") or table.require_column("open" if has_opens_only else "close")
    )
    prices = {name: table.read_numbers(name) for name in names.values()}
    # A row without any price, such as a holiday, is a gap.
    is_priced = ~np.isnan(list(prices.values())).all(axis=0)
    table = table.filter_rows(is_priced)
    prices = {name: price[is_priced] for name, price in prices.items()}
    for name, price in prices.items():
        table.raise_if_invalid(np.isnan(price), name, "is empty, though the row has other prices.")
        table.raise_if_invalid(price <= 0, name, "is not a positive price.")
    close = prices[close_name]
    open_ = prices[names.get("open", close_name)]
    _validate_range(table, names, prices)
    high = np.max([open_, close, prices[names.get("high", close_name)]], axis=0)
    low = np.min([open_, close, prices[names.get("low", close_name)]], axis=0)

    assets = read_asset_names(table)
    _validate_asset_column(table)
    scale = prices[names.get("adj_close", close_name)] / close
    actions = {}
    if "adj_close" in names:
        adjusted_name = normalize_name(names["adj_close"])
        if "split" in adjusted_name and "div" not in adjusted_name:  # such a close excludes dividends
            actions = read_dividends(table, assets, close, scale)
    elif not _is_adjustment_disabled(table):
        actions = read_corporate_actions(table, assets, close)
        if not actions:
            _raise_if_adjusted_close_unused(table, close_name)
    volume, buy_volume = _read_volumes(table, assets)
    is_sample = has_opens_only or normalize_name(table.time_column) == "snappedat"
    time, available_at = compute_bar_times(table, assets, table.config.stamps or ("sample" if is_sample else None))
    return table.build_stream_rows(
        time,
        available_at,
        asset=assets,
        open=open_ * scale,
        high=high * scale,
        low=low * scale,
        close=close * scale,
        volume=volume / scale,
        buy_volume=buy_volume / scale,
        **actions,
        **{ADJUSTMENT_COLUMN: scale},
    )


def _raise_if_adjusted_close_unused(table: RawTable, close_name: str) -> None:
    """Raise if an unrecognized column name suggests an adjusted close, since ignoring it would misprice splits."""
    if "close" in table.config.columns:
        return
    for name in table.get_unused_columns():
        if _ADJUSTED_CLOSE_NAME.match(normalize_name(name)):
            raise UserError(
                f"{table.file}: {name!r} may be an adjusted close. To keep the prices of {close_name!r}, add --column "
                f"{shlex.quote(f'close={close_name}')}. "
                f"To adjust them, add --column {shlex.quote(f'adj_close={name}')}."
            )


def _find_price_columns(table: RawTable) -> dict[str, str]:
    """Return the column name of each price field that `table` has."""
    names = {field: name for field in PRICE_FIELDS if (name := table.find_column(field))}
    overrides = table.config.columns
    if list(names) == ["adj_close"]:  # the whole bar may be given in adjusted prices alone
        for field in ("open", "high", "low"):
            if name := find_by_alias(table.column_names, [f"adj{field}", f"adjusted{field}", f"{field}adj"]):
                names[field] = name
    if "close" in overrides and "adj_close" not in overrides:
        adjusted_name = names.pop("adj_close", None)
        raw_name = find_by_alias(table.column_names, FIELD_ALIASES["close"])
        # Beside a raw open, high and low, the adjusted close has to scale the whole bar.
        if raw_name and adjusted_name == names["close"] and _is_nearer_to_range(table, raw_name, adjusted_name):
            names |= {"close": raw_name, "adj_close": adjusted_name}
    elif normalize_name(names.get("adj_close", "")) == "adjusted":
        is_flag = table.read_texts(names["adj_close"]).str.lower().isin(["true", "false"]).any()
        if is_flag:
            table.used_columns.discard(names.pop("adj_close"))
    return names


def _is_nearer_to_range(table: RawTable, name: str, other_name: str) -> bool:
    """Return whether column `name` is closer than `other_name` to the bars' open, high and low."""
    references = [
        table.read_numbers(table.find_column(field)) for field in ("open", "high", "low") if table.has_fields(field)
    ]
    if not references:
        return False
    center = np.mean(references, axis=0)
    return bool(
        np.nansum(np.abs(table.read_numbers(name) - center))
        < np.nansum(np.abs(table.read_numbers(other_name) - center))
    )


def _is_adjustment_disabled(table: RawTable) -> bool:
    """Return whether --column names the default close column, which is the way to turn adjustments off."""
    overrides = table.config.columns
    if "close" not in overrides or overrides.keys() & {"split", "adj_factor", "dividend"}:
        return False
    return table.find_column("close") in (
        find_by_alias(table.column_names, FIELD_ALIASES["close"]),
        find_by_alias(table.column_names, FIELD_ALIASES["adj_close"]),
    )


def _validate_range(table: RawTable, names: dict[str, str], prices: dict[str, Float64Array]) -> None:
    """Raise for the first row that breaks low <= open, close <= high by more than rounding."""
    if "high" in names and "low" in names:
        table.raise_if_invalid(
            _exceeds_bound(prices[names["low"]], prices[names["high"]]), names["high"], "is below the row's low."
        )
    close_field = "close" if "close" in names else "adj_close"
    for field in ("open", close_field):
        for bound in ("high", "low"):
            if field not in names or bound not in names:
                continue
            price = prices[names[field]]
            bound_price = prices[names[bound]]
            is_outside = _exceeds_bound(price, bound_price) if bound == "high" else _exceeds_bound(bound_price, price)
            if is_outside.any():
                relation = "above" if bound == "high" else "below"
                problem = f"is {relation} the row's {bound} of {bound_price[is_outside][0]:.10g}."
                hint = _suggest_range_fix(table, names, prices, np.abs(price / bound_price - 1)[is_outside].max())
                table.raise_if_invalid(is_outside, names[field], f"{problem} {hint}")


def _suggest_range_fix(
    table: RawTable, names: dict[str, str], prices: dict[str, Float64Array], max_excess: float
) -> str:
    if names.keys() >= {"high", "low", "close", "adj_close"}:
        adjusted = prices[names["adj_close"]]
        is_outside = _exceeds_bound(adjusted, prices[names["high"]]) | _exceeds_bound(prices[names["low"]], adjusted)
        if not is_outside.any() and "open" in names and (adjusted != prices[names["close"]]).mean() > 0.5:
            option = shlex.quote(f"close={names['adj_close']}")
            return f"Open, high and low match the adjusted close. Add --column {option}."
    if max_excess < 0.02 and "close" in names:
        return "Correct the row, or ignore both bounds with --column high=none --column low=none."
    return "Correct the row, or check that open, high, low and close are all adjusted or all unadjusted."


def _exceeds_bound(price: Float64Array, limit: Float64Array) -> NDArray[np.bool_]:
    """Return where `price` is above `limit` by more than one unit in their last decimal place."""
    is_above = price > limit * (1 + _MIN_TOLERANCE)
    rows = np.flatnonzero(is_above & (price <= limit * (1 + _MAX_TOLERANCE)))
    for decimals in range(2, 11):
        # A value with this many decimals can be that far from the unrounded one.
        has_few_decimals = (price[rows].round(decimals) == price[rows]) | (limit[rows].round(decimals) == limit[rows])
        is_within_unit = price[rows] - limit[rows] <= 1.001 * 10.0**-decimals
        is_above[rows[has_few_decimals & is_within_unit]] = False
    return is_above


def _validate_asset_column(table: RawTable) -> None:
    """Raise if repeated timestamps are distinguished by a column that was not recognized as the asset."""
    times = pd.Series(table.timestamps.utc)
    if table.has_fields("asset") or not times.duplicated().any():
        return
    untracked_table = replace(table, used_columns=set())
    for name in find_value_columns(table):
        if name in table.used_columns or untracked_table.data.field(table.column_names.index(name)).type.num_fields:
            continue
        labels = untracked_table.read_texts(name)
        is_label = 1 < labels.nunique() <= len(labels) / 2 and times.duplicated().mean() > 0.3
        if is_label and not pd.DataFrame({"time": times, "label": labels}).duplicated().any():
            raise UserError(
                f"{table.file} has several rows for one time, which differ in {name!r}. "
                f"If that column names the asset, add --column {shlex.quote(f'asset={name}')}."
            )


def _read_volumes(table: RawTable, assets: pd.Series) -> tuple[Float64Array, Float64Array]:
    """Return the volume and the taker buy volume, NaN where unknown."""
    # Beside `Volume USDT`, the volume of BTCUSDT is `Volume BTC`.
    asset = normalize_name(next(iter(assets), ""))
    base_aliases = [f"volume{asset[:length]}" for length in range(2, len(asset) + 1)]
    base_names = [name for name in table.column_names if normalize_name(name.replace("(", "")) in base_aliases]
    volume_name = table.find_column("volume")
    if base_names and "volume" not in table.config.columns and (not volume_name or "(" in volume_name):
        volume_name = base_names[0]
    names = (volume_name, table.find_column("buy_volume"), table.find_column("sell_volume"))
    amounts = [table.read_numbers(name) for name in names]
    for name, amount in zip(names, amounts, strict=True):
        table.raise_if_invalid(amount < 0, name or "", "is negative.")
    volume, buy_volume, sell_volume = amounts
    if not np.any(volume > 0):  # currencies and indices report 0 for "unknown", which would fill no order
        volume = buy_volume + sell_volume
    return volume, np.where(np.isnan(buy_volume), volume - sell_volume, buy_volume)
