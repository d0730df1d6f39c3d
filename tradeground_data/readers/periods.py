"""The period that each row of a price table or series covers, inferred from its timestamp."""

import re

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tradeground_data.bars import DAY, TimeArray, compute_median_interval
from tradeground_data.readers.columns import normalize_name
from tradeground_data.readers.table import RawTable
from tradeground_data.readers.timestamps import ParsedTimestamps

_SECOND = np.timedelta64(1, "s")
_MINUTE = np.timedelta64(1, "m")
_HOUR = np.timedelta64(1, "h")
_MONDAY, _TUESDAY, _WEDNESDAY, _THURSDAY, _FRIDAY, _SATURDAY, _SUNDAY = range(7)
# Weekends and holidays move a month's last trading day up to this many days before its last calendar day.
_MONTH_END_DAYS = 5
_FIRST_CLOSING_HOUR = 15
_LAST_CLOSING_HOUR = 16
_FIRST_EASTERN_MIDNIGHT_HOUR = 11
_AMBIGUOUS_TIME_MESSAGE = (
    "can be the open or the close of its bar. Add --stamps open if it is the open, "
    "or --stamps close if it is the close."
)
_AMBIGUOUS_THURSDAY_MESSAGE = (
    "can be either end of its week. If it is Friday's midnight at the exchange, give that time zone, such as "
    "--timezone Asia/Tokyo. Otherwise add --stamps close if the bar closes at that time, or --stamps open."
)
# Investing.com and MetaTrader date a week by the Sunday on which it starts.
_SUNDAY_START_COLUMNS = {"changepct", "tickvol"}


def infer_period_length(times: TimeArray) -> np.timedelta64:
    """Return the median step between distinct times; for months, quarters and years, the longest regular step."""
    times = np.sort(times)
    steps = np.diff(times)
    is_distinct = steps > np.timedelta64(0, "us")
    if not is_distinct.any():
        return np.timedelta64("NaT", "us")
    median = compute_median_interval(times[np.append(True, is_distinct)])
    return steps[steps < median * 1.15].max() if median >= 28 * DAY else median


def has_regular_steps(times: TimeArray) -> bool:
    """Return whether most steps between the distinct `times` are equal, as they are for bars."""
    times = np.unique(times)
    return len(times) < 3 or bool(np.mean(np.diff(times) == compute_median_interval(times)) > 0.5)


def is_period_end(local_times: TimeArray, length: np.timedelta64) -> bool:
    """Return whether the wall-clock `local_times` fall on the last day of weeks, months, quarters or years."""
    if not length >= 6.5 * DAY:
        return False
    dates = pd.DatetimeIndex(local_times)
    is_midnight = dates == dates.normalize()
    if length < 27 * DAY:
        return bool(np.mean((dates.day_of_week == _FRIDAY) | ((dates.day_of_week == _SATURDAY) & is_midnight)) > 0.5)
    # East of Greenwich a month starts on the last UTC day of the previous month, also on weekends.
    is_utc_month_start = (
        (dates.day_of_week >= _SATURDAY) & (dates.hour >= _FIRST_EASTERN_MIDNIGHT_HOUR) & (dates.minute % 30 == 0)
    ).any()
    return bool(np.mean(dates.days_in_month - dates.day <= _MONTH_END_DAYS) > 0.5 and not is_utc_month_start)


def compute_period_ends(timestamps: ParsedTimestamps, length: NDArray[np.timedelta64]) -> TimeArray:
    """Return the instants that closing timestamps denote. Midnight on a period's last day means the end of that day."""
    dates = pd.DatetimeIndex(timestamps.local)
    is_first_day = np.where(length < 27 * DAY, dates.day_of_week == _MONDAY, dates.day == 1)
    is_last_day = (dates == dates.normalize()) & (length >= 6.5 * DAY) & ~is_first_day
    return timestamps.utc + (timestamps.is_date_only | is_last_day) * DAY


def compute_bar_times(table: RawTable, assets: pd.Series, stamps: str | None) -> tuple[TimeArray, TimeArray]:
    """Return each bar's open and close time. The close is NaT for an asset with one row.

    `stamps` is the value of --stamps, or None to infer it.
    """
    timestamps = table.timestamps.utc
    if stamps == "sample" or not len(timestamps):
        return timestamps, timestamps
    length = np.full(len(timestamps), "NaT", "m8[us]")
    rows_by_asset = list(assets.groupby(assets).indices.values())
    for rows in rows_by_asset:
        length[rows] = infer_period_length(timestamps[rows])
    # A close is often timestamped one tick before the next open: 23:59:59.999, or 23:59.
    next_minute = (timestamps.astype("M8[m]") + _MINUTE).astype("M8[us]")
    ends_hour = (next_minute == next_minute.astype("M8[h]")) & (length >= _HOUR)
    is_last_tick = bool(((next_minute - timestamps <= _SECOND) | ends_hour).all())
    close_name = table.find_column("close_time")
    if stamps is None:
        is_close = is_last_tick or table.time_column == close_name
        is_close = is_close or (not close_name and _has_period_end_dates(table, length))
        stamps = "close" if is_close else "open"
    if stamps == "open":
        if close_name:
            stated_length = table.read_timestamps(close_name).utc.astype("M8[s]") + _SECOND - timestamps
            length = np.where(np.isnat(length), stated_length, length)
        return timestamps, timestamps + length
    table.raise_if_invalid(np.isnat(length), table.time_column, "is the only close, so the bar's open is unknown.")
    closes = next_minute if is_last_tick else compute_period_ends(table.timestamps, length)
    opens = closes - length
    for rows in rows_by_asset:  # a short bar, such as February, opens no sooner than the previous bar closes
        sorted_closes = np.append(np.datetime64("NaT", "us"), np.sort(closes[rows]))
        opens[rows] = np.fmax(opens[rows], sorted_closes[np.searchsorted(sorted_closes[1:], closes[rows])])
    return opens, closes


def _has_naive_times(table: RawTable) -> bool:
    """Return whether the timestamps are wall-clock times, with neither a UTC offset nor a Unix epoch."""
    first_cell = table.read_texts(table.time_of_day_column or table.time_column).iloc[0]
    return bool(re.search(r"(^|[T ])\d\d?:[\d:.]+( ?[AP]M)?$", first_cell, re.IGNORECASE))


def _has_period_end_dates(table: RawTable, lengths: NDArray[np.timedelta64]) -> bool:
    """Return whether the dates end their periods. Raise for a weekday that vendors use for either end of a week."""
    known_lengths = np.sort(lengths[~np.isnat(lengths)])
    if not len(known_lengths):
        return False
    length = known_lengths[len(known_lengths) // 2]
    if normalize_name(table.time_column) in ("opentime", "timeopen", "starttime"):
        return False
    if normalize_name(table.time_column) in ("weekending", "weekend") or is_period_end(table.timestamps.local, length):
        return True
    dates = pd.DatetimeIndex(table.timestamps.local)
    if length == DAY:
        # Sessions that open this late in UTC, such as Asian and currency sessions, are dated Sunday to Thursday.
        weekdays = set(dates.day_of_week)
        is_late = bool(np.mean(dates.hour >= _FIRST_CLOSING_HOUR) > 0.9)
        if is_late and max(weekdays) == _FRIDAY:
            return _MONDAY in weekdays or _has_naive_times(table)
        if is_late and not weekdays & {_FRIDAY, _SATURDAY} and _has_naive_times(table):
            table.raise_if_invalid(dates.hour <= _LAST_CLOSING_HOUR, table.time_column, _AMBIGUOUS_TIME_MESSAGE)
        return False
    is_weekly = length == 7 * DAY and dates.nunique() > 2
    if is_weekly and (dates != dates.normalize()).any():
        # A late Thursday in UTC is a close, or Friday's midnight in Asia, which only --timezone distinguishes.
        is_ambiguous = (dates.day_of_week == _THURSDAY) & (dates.hour >= _FIRST_EASTERN_MIDNIGHT_HOUR)
        table.raise_if_invalid(is_ambiguous, table.time_column, _AMBIGUOUS_THURSDAY_MESSAGE)
        return False
    is_exchange_candle = not table.has_header and not table.timestamps.is_date_only.any()
    if (
        is_weekly
        and not is_exchange_candle
        and not _SUNDAY_START_COLUMNS & set(map(normalize_name, table.column_names))
    ):
        weekday = np.bincount(dates.day_of_week).argmax()
        table.raise_if_invalid(
            (dates.day_of_week == weekday) & (weekday in (_TUESDAY, _WEDNESDAY, _THURSDAY, _SUNDAY)),
            table.time_column,
            "can be the first or the last day of its week. Add --stamps open if it is the first, "
            "or --stamps close if it is the last.",
        )
    return False
