"""Back-adjustment of prices for splits and dividends.

A reader attaches each file's corporate actions to its bars, and merging applies them across all files of an asset.
The actions and the applied scales are stored with the bars, so that a later import can extend the adjustment.
"""

import shlex

import numpy as np
import pandas as pd

from tradeground_base.array_types import Float64Array
from tradeground_base.errors import UserError
from tradeground_base.progress import log_info
from tradeground_data.bars import DAY, TimeArray, compute_median_interval, convert_to_time_array
from tradeground_data.readers.columns import normalize_name
from tradeground_data.readers.table import RawTable, format_source

# A split of at least this ratio is visible in the prices, which then show whether it was already applied.
_MIN_VISIBLE_SPLIT = 1.2
# A ratio's documented meaning is overridden only by one whose residual price move is this many times smaller.
_MIN_RESIDUAL_RATIO = 3
_RATIO_PATTERN = r"^(\d+\.?\d*) ?(?:[:/]|-?for-?) ?(\d+\.?\d*)$"
# The exponent of each ratio column, unless the prices contradict it. 0 means that the prices reflect the split.
_DEFAULT_EXPONENTS = {"split_ratio": 1, "adjustment_factor": 1, "reflected_split_ratio": 0}
_SCALE_COLUMNS = ["split_scale", "dividend_scale"]
_MIN_ROWS_FOR_RATE = 12
_MAX_ANNUAL_YIELD = 0.15
_MIN_PAYMENT_INTERVAL = 6 * DAY


def read_corporate_actions(table: RawTable, assets: pd.Series, close: Float64Array) -> dict[str, Float64Array]:
    """Return the bar columns for the splits and dividends of `table`, or none if it has neither."""
    factor_column = table.find_column("adj_factor")
    ratio_column = factor_column or table.find_column("split")
    if not ratio_column:
        return read_dividends(table, assets, close)
    ratios = _read_ratios(table, ratio_column)
    scales = dict.fromkeys(_SCALE_COLUMNS, np.ones(len(table)))
    # An adjustment factor includes dividends. So do the prices of yfinance, which has a `Stock Splits` column.
    if factor_column:
        return scales | {"adjustment_factor": 1 / ratios if normalize_name(factor_column) == "cfacpr" else ratios}
    if normalize_name(ratio_column) == "stocksplits":
        return scales | {"reflected_split_ratio": ratios}
    return scales | {"split_ratio": ratios} | read_dividends(table, assets, close)


def read_dividends(
    table: RawTable, assets: pd.Series, close: Float64Array, scale: Float64Array | float = 1.0
) -> dict[str, Float64Array]:
    """Return the bar columns for the dividends of `table`, multiplied by `scale`, or none if it has no dividends."""
    name = table.find_column("dividend")
    if not name:
        return {}
    dividends = table.read_numbers(name)
    table.raise_if_invalid(dividends < 0, name, "is negative.")
    if "dividend" not in table.config.columns:
        for indices in assets.groupby(assets).indices.values():
            times = np.sort(table.timestamps.utc[indices])
            is_rate = _is_annual_dividend_rate(times, dividends[indices] / close[indices])
            if is_rate and compute_median_interval(times) >= _MIN_PAYMENT_INTERVAL:
                raise UserError(
                    f"{table.file}: {name!r} has a value on most rows, which yields over {_MAX_ANNUAL_YIELD:.0%} a "
                    f"year. If each value is a payment, add --column {shlex.quote(f'dividend={name}')}. "
                    "If it is an annual rate, add --column dividend=none."
                )
    return dict.fromkeys(_SCALE_COLUMNS, np.ones(len(table))) | {"dividend": dividends * scale}


def _is_annual_dividend_rate(times: TimeArray, yields: Float64Array) -> bool:
    """Return whether most of the rows at the sorted `times` have a dividend, with an implausible annual total."""
    if len(times) < _MIN_ROWS_FOR_RATE or np.mean(yields > 0) < 0.5:
        return False
    years = (times[-1] - times[0] + compute_median_interval(times)) / (365 * DAY)
    return bool(np.nansum(yields) > _MAX_ANNUAL_YIELD * years)


def apply_corporate_actions(bars: pd.DataFrame) -> None:
    """Back-adjust the stored and the new rows of `bars` in place. Its index must be a `RangeIndex`."""
    if "split_scale" not in bars:
        return
    scales = bars[_SCALE_COLUMNS].to_numpy(float, copy=True)  # (rows, 2), NaN in rows without corporate actions
    changes = np.ones_like(scales)
    for _, rows in bars.groupby("asset"):
        if rows["split_scale"].isna().all():
            continue
        previous_scales = np.nan_to_num(scales[rows.index], nan=1.0)
        change = _compute_row_scales(rows) / previous_scales
        # Rounding error must not alter the stored bars when a file is imported again.
        is_changed = ~np.isclose(change, 1, rtol=1e-12, atol=0).all(axis=1)
        changes[rows.index[is_changed]] = change[is_changed]
        scales[rows.index[is_changed]] = (previous_scales * change)[is_changed]
    bars[_SCALE_COLUMNS] = scales
    for name in ("open", "high", "low", "close"):
        bars[name] *= changes.prod(axis=1)
    for name in ("volume", "buy_volume"):
        bars[name] /= changes[:, 0]


def validate_adjusted_bars(bars: pd.DataFrame) -> None:
    """Raise if an adjustment overflowed a price or a volume, or underflowed a price to 0."""
    for name in ("close", "open", "high", "low", "volume", "buy_volume"):
        values = bars[name]
        is_invalid = np.isinf(values) if name.endswith("volume") else ~(np.isfinite(values) & (values > 0))
        if is_invalid.any():
            index = is_invalid.idxmax()
            raise UserError(
                f"{format_source(bars, index)}: {name} is {values[index]:g} after adjustment, which is out of range. "
                "Check the adjusted close, the split ratios and the adjustment factors."
            )


def _compute_row_scales(rows: pd.DataFrame) -> Float64Array:
    """Return the split scale and the dividend scale, of shape (rows, 2), for the unsorted `rows` of one asset."""
    applied_scale = rows[_SCALE_COLUMNS].prod(axis=1)
    raw_rows = rows.assign(open=rows["open"] / applied_scale, close=rows["close"] / applied_scale)
    # Among duplicates, whose corporate action counts once, a row with corporate actions takes precedence.
    history = raw_rows.sort_values("split_scale", kind="stable").groupby("time").first()
    scales = _compute_scales(history)
    # A file without corporate actions may be adjusted up to its last row, so only later actions apply to it.
    has_no_actions = rows["split_scale"].isna()
    last_times = rows["time"].where(has_no_actions).groupby(rows["_file"]).transform("max")
    return scales[history.index.get_indexer(pd.Index(rows["time"].mask(has_no_actions, last_times)))]


def _compute_scales(history: pd.DataFrame) -> Float64Array:
    """Return the scales, of shape (bars, 2), for one asset's raw bars indexed by time. The last row is 1."""
    close = history["close"].to_numpy()
    gaps = close[:-1] / history["open"].to_numpy()[1:]
    ratios = np.ones(len(gaps))
    for name, default_exponent in _DEFAULT_EXPONENTS.items():
        if name in history and history[name].notna().any():
            column_ratios = _compute_split_ratios(history[name].to_numpy(), is_factor=name == "adjustment_factor")
            column_ratios = _orient_ratios(column_ratios, gaps, default_exponent)
            ratios = np.where(ratios == 1, column_ratios, ratios)
    if "adjustment_factor" in history:
        _validate_factor_joins(history)
    dividends = history["dividend"].fillna(0).to_numpy() if "dividend" in history else np.zeros(len(history))
    times = convert_to_time_array(history.index.to_series())
    if _is_annual_dividend_rate(times, dividends / close) and compute_median_interval(times) < _MIN_PAYMENT_INTERVAL:
        log_info(f"{history['asset'].iloc[0]}: the dividend on most rows is an annual rate and is not applied.")
        dividends = np.zeros(len(history))
    yields = dividends[1:] * ratios / close[:-1]
    for index in np.flatnonzero(yields >= 1) + 1:
        location = format_source(history, history.index[index])
        raise UserError(f"{location}: dividend {dividends[index]:g} is not less than the previous close.")
    return np.column_stack([_compute_reverse_cumprod(1 / ratios), _compute_reverse_cumprod(1 - yields)])


def _validate_factor_joins(history: pd.DataFrame) -> None:
    """Raise if consecutive files each normalize a cumulative factor to 1 on their own last row."""
    factors = history["adjustment_factor"]
    last_factors = factors.groupby(history["_file"]).transform("last")
    is_join = history["_file"] != history["_file"].shift()
    is_reset = is_join & (factors.shift() == 1) & (factors != 1) & (factors == factors.shift(-1)) & (last_factors == 1)
    if is_reset.any():
        time = is_reset.idxmax()
        raise UserError(
            f"{format_source(history, time)}: the adjustment factor changes from 1 to {factors[time]:.4g} and returns "
            "to 1, so the files were adjusted on different dates. Export the whole period as one file."
        )


def _read_ratios(table: RawTable, name: str | None) -> Float64Array:
    """Return the numbers of column `name`, with `4:1` read as 4. Empty cells and zeros are NaN."""
    parts = table.read_texts(name).str.extract(_RATIO_PATTERN).astype(float)
    is_fraction = parts[0].notna().to_numpy()
    values = (parts[0] / parts[1]).to_numpy(float, copy=True)
    values[~is_fraction] = table.filter_rows(~is_fraction).read_numbers(name)
    table.raise_if_invalid((values < 0) | np.isinf(values), name or "", "is not a positive ratio.")
    return np.where(values == 0, np.nan, values)


def _compute_split_ratios(values: Float64Array, is_factor: bool) -> Float64Array:
    """Return the ratio between each row and the previous one, from per-event or cumulative `values`."""
    events = np.nan_to_num(values, nan=1.0)
    has_runs = ((events[1:] == events[:-1]) & (events[1:] != 1)).any()
    is_isolated = events[0] == events[-1] == 1 and not has_runs
    if has_runs or (is_factor and not is_isolated):
        cumulative = pd.Series(values).ffill().bfill().to_numpy()
        return cumulative[1:] / cumulative[:-1]
    return events[1:]


def _orient_ratios(ratios: Float64Array, gaps: Float64Array, default_exponent: int) -> Float64Array:
    """Raise each ratio to the power 1, -1 or 0: `default_exponent` unless the gap to the open clearly implies another.

    Vendors write a 4-for-1 split as 4 or as 0.25, and some list it beside prices that are already adjusted.
    """
    log_ratios = np.log(ratios)
    is_visible = np.abs(log_ratios) >= np.log(_MIN_VISIBLE_SPLIT)
    exponents = np.full(len(ratios), float(default_exponent))
    if is_visible.any():
        implied = np.clip(np.log(gaps[is_visible]) / log_ratios[is_visible], -1, 1)
        nearest = np.round(implied)
        is_decisive = _MIN_RESIDUAL_RATIO * np.abs(implied - nearest) < np.abs(implied - default_exponent)
        observed = np.where(is_decisive, nearest, default_exponent)
        exponents[:] = observed[np.abs(log_ratios[is_visible]).argmax()]
        exponents[is_visible] = observed
    return ratios**exponents


def _compute_reverse_cumprod(multipliers: Float64Array) -> Float64Array:
    """Return, for each of n + 1 rows, the product of the n `multipliers` that come after it."""
    return np.append(np.cumprod(multipliers[::-1])[::-1], 1.0)
