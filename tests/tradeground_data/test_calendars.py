import numpy as np
import pandas as pd
import pytest

from tradeground_data.bars import BarTimeline
from tradeground_data.calendars import count_missing_bars

WEEKDAYS = "Mon Tue Wed Thu Fri"
SUNDAY_TO_THURSDAY = "Sun Mon Tue Wed Thu"
EVERY_DAY = "Mon Tue Wed Thu Fri Sat Sun"


def make_timeline(start, day_count, weekmask, hours, zone):
    days = pd.bdate_range(start, periods=day_count, freq="C", weekmask=weekmask)
    local = pd.DatetimeIndex([day + pd.Timedelta(hours=hour) for day in days for hour in hours])
    times = local.tz_localize(zone).tz_convert(None).to_numpy("M8[us]")
    return BarTimeline(times, times)


@pytest.mark.parametrize("zone", ["UTC", "America/New_York", "Asia/Riyadh", "Australia/Sydney"])
@pytest.mark.parametrize("day_count", [8, 300])
@pytest.mark.parametrize(("weekmask", "expected"), [(WEEKDAYS, 252), (SUNDAY_TO_THURSDAY, 252), (EVERY_DAY, 365)])
@pytest.mark.parametrize("hours", [[0], range(10, 16)])
def test_bars_per_year_matches_trading_week(zone, day_count, weekmask, expected, hours):
    timeline = make_timeline("2024-01-08", day_count, weekmask, hours, zone)
    assert timeline.bars_per_year == expected * len(hours)
    if len(hours) == 1:
        assert count_missing_bars(timeline.time, timeline.interval).sum() == 0


@pytest.mark.parametrize("day_count", [2, 5])
@pytest.mark.parametrize("zone", ["America/New_York", "Australia/Sydney"])
def test_partial_week_of_sessions_gives_252_days(day_count, zone):
    assert make_timeline("2024-01-08", day_count, WEEKDAYS, range(9, 16), zone).bars_per_year == 252 * 7


@pytest.mark.parametrize("day_count", [1, 3, 30])
def test_continuous_trading_gives_365_days(day_count):
    assert make_timeline("2024-01-08", day_count, EVERY_DAY, range(24), "UTC").bars_per_year == 365 * 24


@pytest.mark.parametrize(
    ("start", "zone", "minutes", "bar_count"),
    [
        ("2024-01-08 09:30", "America/New_York", 5, 78),
        ("2024-07-08 09:30", "America/New_York", 1, 390),
        ("2024-07-08 09:30", "America/New_York", 60, 7),
        ("2024-07-08 09:35", "America/New_York", 5, 78),
        ("2024-07-08 09:30", "UTC", 5, 78),
        ("2024-07-08 08:00", "Europe/London", 15, 34),
        ("2024-07-08 09:15", "Asia/Kolkata", 5, 75),
    ],
)
def test_single_exchange_session_gives_252_days(start, zone, minutes, bar_count):
    times = pd.date_range(start, periods=bar_count, freq=f"{minutes}min", tz=zone).tz_convert(None).to_numpy("M8[us]")
    assert BarTimeline(times, times).bars_per_year == 252 * bar_count


@pytest.mark.parametrize("minutes", [5, 60])
def test_whole_hours_of_crypto_bars_give_365_days(minutes):
    for start in pd.date_range("2024-01-08", periods=24, freq="h"):
        for hour_count in range(2, 13):
            times = pd.date_range(start, periods=hour_count * 60 // minutes, freq=f"{minutes}min").to_numpy("M8[us]")
            assert BarTimeline(times, times).bars_per_year == pytest.approx(365 * 1440 / minutes)


@pytest.mark.parametrize("start", ["2024-01-06 14:30", "2024-01-08 00:00", "2024-01-08 13:30"])
def test_session_length_outside_exchange_hours_gives_365_days(start):
    times = pd.date_range(start, periods=78, freq="5min").to_numpy("M8[us]")
    assert BarTimeline(times, times).bars_per_year == pytest.approx(365 * 288)


def test_sunday_evening_session_is_not_counted_as_trading_day():
    assert make_timeline("2024-01-08", 30, WEEKDAYS, range(24), "Europe/Athens").bars_per_year == 252 * 24


@pytest.mark.parametrize(("freq", "expected"), [("MS", 12), ("QS", 4), ("YS", 1)])
def test_calendar_periods_per_year(freq, expected):
    times = pd.date_range("2020-01-01", periods=9, freq=freq).to_numpy("M8[us]")
    assert BarTimeline(times, times).bars_per_year == expected


def test_holiday_counts_as_gap_in_sunday_to_thursday_market():
    times = np.delete(make_timeline("2024-01-07", 30, SUNDAY_TO_THURSDAY, [0], "UTC").time, 10)
    assert np.flatnonzero(count_missing_bars(times, np.timedelta64(1, "D"))).tolist() == [9]
