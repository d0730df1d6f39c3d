"""Parsing of numbers and timestamps, checked against Python's own formatting."""

from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tradeground_data.readers.cells import InvalidCellError, infer_decimal_mark, parse_numbers
from tradeground_data.readers.config import ParseConfig
from tradeground_data.readers.timestamps import parse_times

FAST_SETTINGS = settings(derandomize=True, deadline=None, max_examples=30, database=None)
DATETIME_LISTS = st.lists(st.datetimes(datetime(1980, 1, 1), datetime(2060, 1, 1)), min_size=1, max_size=20)


def make_cells(*texts):
    return pa.chunked_array([list(texts)], pa.string())


def parse_utc_minutes(*texts, **options):
    return [str(time)[:16] for time in parse_times(make_cells(*texts), ParseConfig(**options)).utc]


@FAST_SETTINGS
@given(st.lists(st.floats(-1e12, 1e12), min_size=1), st.sampled_from([",.", ".,", " ,", "'.", "\u202f,"]))
def test_grouped_numbers_round_trip(values, marks):
    cells = make_cells(*(f"{value:,.2f}".translate(str.maketrans(",.", marks)) for value in values))
    mark = infer_decimal_mark(pa.table({"x": cells}), None)
    assert parse_numbers(cells, mark).tolist() == [float(f"{value:.2f}") for value in values]


def test_numbers_with_currency_or_suffix_are_parsed():
    numbers = parse_numbers(make_cells("15.2K", "$1,234.50", "2.88%", "(3)", "\u22121", "1.1B", "-", "N/A", None), ".")
    np.testing.assert_array_equal(numbers, [15200, 1234.5, 0.0288, -3, -1, 1.1e9, np.nan, np.nan, np.nan])


@pytest.mark.parametrize(("text", "mark"), [("1,234", None), ("1.234", None), ("1,5", "."), ("inf", "."), ("x", ",")])
def test_ambiguous_or_invalid_numbers_are_rejected(text, mark):
    with pytest.raises(InvalidCellError) as error:
        parse_numbers(make_cells("7", text), mark)
    assert error.value.index == 1


@FAST_SETTINGS
@given(st.text(max_size=25), st.text("0123456789-/:., eETZ+", max_size=25))
def test_arbitrary_text_raises_only_invalid_cell_error(text, digits):
    for cell in (text, digits):
        for parse in (
            lambda column: parse_numbers(column, ","),
            lambda column: parse_times(column, ParseConfig()),
        ):
            try:
                parse(make_cells(cell))
            except InvalidCellError as error:
                assert error.index == 0


@FAST_SETTINGS
@given(
    DATETIME_LISTS,
    st.sampled_from(
        [
            ("%Y-%m-%d %H:%M:%S", None),
            ("%Y/%m/%d %H:%M:%S UTC", None),
            ("%d.%m.%Y %H:%M:%S", None),
            ("%d/%m/%Y %H:%M:%S", "dmy"),
            ("%m/%d/%y %I:%M:%S %p", "mdy"),
            ("%a, %d %b %Y %H:%M:%S GMT", None),
            ("%B %d, %Y, %I:%M:%S %p", None),
            ("%a %b %d %H:%M:%S +0000 %Y", None),
            ("%Y%m%d %H:%M:%S", None),
        ]
    ),
)
def test_formatted_times_round_trip(times, format_and_order):
    time_format, order = format_and_order
    parsed = parse_times(make_cells(*(time.strftime(time_format) for time in times)), ParseConfig(date_order=order))
    assert parsed.utc.tolist() == [time.replace(microsecond=0) for time in times]


@FAST_SETTINGS
@given(DATETIME_LISTS, st.integers(-48, 56), st.sampled_from([1, 10**3, 10**6, 10**9]))
def test_offsets_and_unix_times_ignore_timezone_option(times, quarter_hours, units_per_second):
    times = [time.replace(microsecond=0, tzinfo=UTC) for time in times]
    iso_times = [time.astimezone(timezone(timedelta(minutes=15 * quarter_hours))).isoformat() for time in times]
    unix_times = [str(int(time.timestamp()) * units_per_second) for time in times]
    parsed = parse_times(make_cells(*iso_times, *unix_times), ParseConfig(timezone="Asia/Tokyo"))
    assert parsed.utc.tolist() == [time.replace(tzinfo=None) for time in times] * 2


def test_date_order_is_inferred_per_column():
    assert parse_utc_minutes("1/2/23", "13/2/23") == ["2023-02-01T00:00", "2023-02-13T00:00"]
    assert parse_utc_minutes("1/2/2023", "1/13/2023") == ["2023-01-02T00:00", "2023-01-13T00:00"]
    assert parse_utc_minutes("45356.5", "20240305") == ["2024-03-05T12:00", "2024-03-05T00:00"]


@pytest.mark.parametrize(
    ("texts", "problem"),
    [
        (["01/01/2024", "01/02/2024"], "--date-order"),
        (["24/01/24", "24/01/25", "24/01/26"], "ymd"),
        (["2024-01-01", "2024-02-30"], "not a time"),
        (["2024-01-01", "Jan 5"], "not a time"),
        (["2024-01-01", "10:30"], "not a time"),
        (["1704067200000", "1.70407E+12"], "lost digits"),
        (["2024-01-01 10:00 EET", "2024-01-01 10:00 IST"], "--timezone"),
    ],
)
def test_ambiguous_or_invalid_times_are_rejected(texts, problem):
    with pytest.raises(InvalidCellError) as error:
        parse_utc_minutes(*texts)
    assert error.value.index == 1
    assert problem in error.value.problem


def test_daylight_saving_transitions_are_resolved():
    repeated_hour_times = [f"2023-11-05 0{hour}:00" for hour in (0, 1, 1, 2)]
    expected = [f"2023-11-05T0{hour}:00" for hour in (4, 5, 6, 7)]
    assert parse_utc_minutes(*repeated_hour_times, timezone="America/New_York") == expected
    assert parse_utc_minutes(*repeated_hour_times[::-1], timezone="America/New_York") == expected[::-1]
    assert parse_utc_minutes("2021-04-11 18:50:33 EEST", "2021-01-11 18:50:33 EET") == [
        "2021-04-11T15:50",
        "2021-01-11T16:50",
    ]
    with pytest.raises(InvalidCellError):
        parse_utc_minutes("2024-03-10 02:30", timezone="America/New_York")
