"""Infer the trading calendar from bar times, in any time zone and for any weekend."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

_DAY = np.timedelta64(1, "D").astype("m8[us]")
_MINUTE = np.timedelta64(1, "m")
_MINUTES_PER_DAY = 1440
_EPOCH_MONDAY = np.datetime64("1970-01-05", "us")
_FRIDAY = 4
_SATURDAY = 5
_SUNDAY = 6
_DAYS_PER_YEAR = {7: 365, 6: 312, 5: 252}
"""By the number of trading days in a week."""
_DAYS_PER_MONTH = 365.25 / 12
_MIN_WEEKS_FOR_MEDIAN = 3


class _ExchangeSession(NamedTuple):
    time_zone: str
    open_time: str
    close_time: str


# Each session opens or closes off the hour, and none opens at midnight UTC, unlike a typical sample of crypto bars.
_EXCHANGE_SESSIONS = (
    _ExchangeSession("America/New_York", "09:30", "16:00"),
    _ExchangeSession("Europe/London", "08:00", "16:30"),
    _ExchangeSession("Europe/Berlin", "09:00", "17:30"),
    _ExchangeSession("Asia/Kolkata", "09:15", "15:30"),
    _ExchangeSession("Asia/Shanghai", "09:30", "15:00"),
    _ExchangeSession("Asia/Hong_Kong", "09:30", "16:00"),
)


def count_bars_per_year(times: NDArray[np.datetime64], interval: np.timedelta64) -> float:
    """Return the trading days in a year times the bars in a trading day. Without any closure, trading is continuous."""
    interval_days = float(interval / _DAY)
    if interval_days == 0:  # a single snapshot
        return _DAYS_PER_YEAR[7]
    if interval_days >= 28:
        return 12 / round(interval_days / _DAYS_PER_MONTH)
    if interval_days > 1:
        return 365 / interval_days
    if _is_single_session(times, interval):
        return _DAYS_PER_YEAR[5] * len(times)
    break_minute = _find_daily_break(times, interval)
    days, bar_counts = np.unique(_assign_days(times, interval, break_minute), return_counts=True)
    bars_per_day = float(np.quantile(bar_counts, 0.5, method="higher"))
    # In UTC, currencies open on Sunday evening. Those few bars are not a trading day.
    days = days[bar_counts > bars_per_day / 4]
    days_per_week = _count_days_per_week(days, has_daily_break=break_minute is not None)
    if days_per_week == 7 and break_minute is None:
        return 365 / interval_days
    return _DAYS_PER_YEAR[days_per_week] * bars_per_day


def count_missing_bars(times: NDArray[np.datetime64], interval: np.timedelta64) -> NDArray[np.int64]:
    """Return the number of absent bars after each bar. For daily bars, a market's weekend is not counted."""
    missing_counts = np.round(np.diff(times) / interval).astype(int) - 1
    if interval == _DAY:
        days = _assign_days(times, interval, None)
        days_per_week = _count_days_per_week(np.unique(days), has_daily_break=False)
        # Ties resolve to a weekend of Saturday and Sunday.
        weekdays = np.argsort(-np.bincount(days % 7, minlength=7), kind="stable")[:days_per_week]
        dates = _EPOCH_MONDAY.astype("M8[D]") + days.astype("m8[D]")
        missing_counts = np.busday_count(dates[:-1], dates[1:], weekmask=np.isin(np.arange(7), weekdays).tolist()) - 1
    return np.maximum(missing_counts, 0)


def _is_single_session(times: NDArray[np.datetime64], interval: np.timedelta64) -> bool:
    """Return whether `times` span exactly one weekday session of an exchange in `_EXCHANGE_SESSIONS`."""
    if len(times) < 2 or times[-1] - times[0] >= _DAY:
        return False
    for session in _EXCHANGE_SESSIONS:
        # Local times without a time zone are read as UTC.
        for time_zone in (session.time_zone, "UTC"):
            first_time, last_time = pd.DatetimeIndex(times[[0, -1]], tz="UTC").tz_convert(time_zone).tz_localize(None)
            open_time = pd.Timestamp(f"{first_time.date()} {session.open_time}")
            close_time = pd.Timestamp(f"{first_time.date()} {session.close_time}")
            # Hourly bars on the hour cannot confirm a close on the half hour.
            is_conclusive = first_time.minute != 0 or interval < 60 * _MINUTE
            # A feed can label each bar with its close time, or add a bar for the closing auction.
            starts_at_open = first_time in (open_time, open_time + interval)
            ends_at_close = close_time - interval <= last_time <= close_time
            if first_time.weekday() <= _FRIDAY and is_conclusive and starts_at_open and ends_at_close:
                return True
    return False


def _find_daily_break(times: NDArray[np.datetime64], interval: np.timedelta64) -> int | None:
    """Return a UTC minute of the day in the middle of the overnight closure, or None if there is no such closure."""
    if interval >= _DAY:
        return None
    minutes = (times - _EPOCH_MONDAY) // _MINUTE
    traded = np.flatnonzero(np.bincount(minutes % _MINUTES_PER_DAY))
    gaps = np.diff(traded, append=traded[0] + _MINUTES_PER_DAY)
    closed_minutes = gaps.max() - max(interval / _MINUTE, 1)
    break_minute = int(traded[gaps.argmax()] + gaps.max() // 2) % _MINUTES_PER_DAY
    crossing_count = np.count_nonzero(np.diff((minutes - break_minute) // _MINUTES_PER_DAY))
    # A short closure has to recur to be distinguished from an outage.
    is_break = (closed_minutes >= 240 and crossing_count >= 1) or (closed_minutes >= 60 and crossing_count >= 3)
    return break_minute if is_break else None


def _assign_days(
    times: NDArray[np.datetime64], interval: np.timedelta64, break_minute: int | None
) -> NDArray[np.int64]:
    """Return each bar's trading day, counted from a Monday."""
    elapsed = times - _EPOCH_MONDAY
    if interval >= _DAY:
        # Count from the first bar, as daylight saving time moves a daily bar's UTC time. An evening open is the
        # next day's session.
        first_day = (elapsed[0] + 9 * 60 * _MINUTE) // _DAY
        return first_day + np.round((times - times[0]) / _DAY).astype(np.int64)
    if break_minute is None:
        return elapsed // _DAY
    return (elapsed - break_minute * _MINUTE) // _DAY + (break_minute >= _MINUTES_PER_DAY // 2)


def _count_days_per_week(days: NDArray[np.int64], has_daily_break: bool) -> int:
    """Return 5, 6 or 7, for the distinct sorted trading `days`."""
    days_by_week = np.bincount((days - days[0]) // 7)[:-1]
    days_by_week = days_by_week[days_by_week > 0]
    weekday_counts = np.bincount(days % 7, minlength=7)
    if len(days_by_week) >= _MIN_WEEKS_FOR_MEDIAN:
        # Outages lower the weekly count too, but they do not recur on the same weekday.
        has_weekend = weekday_counts.min() < 0.6 * weekday_counts.max()
        return max(5, int(np.quantile(days_by_week, 0.5, method="higher"))) if has_weekend else 7
    traded = set(np.flatnonzero(weekday_counts))
    closed = set(np.arange(days[0], days[-1])[:7] % 7) - traded
    if _SATURDAY in closed:
        return 6 if len(traded) == 6 else 5
    if len(closed) > 1 and closed & {_FRIDAY, _SUNDAY}:
        return 5
    return 5 if has_daily_break and not traded >= {_SATURDAY, _SUNDAY} else 7
