"""Parse timestamps in common formats to UTC, independently of the system time zone."""

import re
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from tradeground_data.bars import DAY, TimeArray, convert_to_time_column
from tradeground_data.readers.cells import MISSING_VALUES, raise_if_invalid_cells
from tradeground_data.readers.config import DateOrder, ParseConfig

# UTC offsets of the unambiguous time zone abbreviations. CST, IST and BST are ambiguous.
_UTC_OFFSET_HOURS = {
    **{"Z": 0, "UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "MSK": 3},
    **{"HKT": 8, "SGT": 8, "JST": 9, "KST": 9, "AEST": 10, "AEDT": 11},
    **{"EDT": -4, "EST": -5, "CDT": -5, "MDT": -6, "MST": -7, "PDT": -7, "PST": -8},
}
_TIME_OF_DAY = r"\d{1,2}:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[AaPp][Mm])?"
_ZONE = r"(?:UTC|GMT)?[-+]\d\d?(?::?\d\d)?|[Zz]|[A-Z]{2,5}"
_TIMESTAMP_PATTERN = rf"^(?P<date>.*?)(?:[T ,]+(?P<time>{_TIME_OF_DAY}) ?(?P<zone>{_ZONE})?(?P<year> \d{{4}})?)?$"
_NUMERIC_DATE = r"^(\d{1,4})([-/.]) ?(\d\d?)[-/.] ?(\d{1,4})$"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY = r"\d\d?(?:st|nd|rd|th|\.)?"
_MONTH_NAME_DATE = rf"(?:[a-z]+,? )?(?:{_DAY}[- /]{_MONTH}|{_MONTH}[- /]{_DAY}),?[- /](?:\d\d|\d{{4}})"
_INVALID_TIME_MESSAGE = "is not a time. Write it like 2024-03-05 14:30."
_SPREADSHEET_EPOCH = np.datetime64("1899-12-30", "us")
_NAT = np.datetime64("NaT", "us")


@dataclass(frozen=True)
class ParsedTimestamps:
    """A parsed column of timestamps. Each array has shape (rows,)."""

    utc: TimeArray
    """NaT where a cell is empty."""
    is_midnight: NDArray[np.bool_]
    """True where the time of day is 00:00 or absent."""
    is_date_only: NDArray[np.bool_]
    local: TimeArray
    """The wall-clock time as written. Unix and UTC timestamps are converted to --timezone."""

    @property
    def latest_utc(self) -> TimeArray:
        """The latest UTC time that each cell can denote. For a date without a time, it is the end of that day."""
        return self.utc + self.is_date_only * DAY


def parse_times(cells: pa.ChunkedArray, config: ParseConfig) -> ParsedTimestamps:
    """Parse `cells`. A timestamp without a UTC offset is interpreted in `config.timezone`."""
    naive_times, offsets, is_date_only = _parse_naive_times(cells, config)
    utc = naive_times - offsets
    is_local = np.isnat(offsets)
    utc[is_local] = _convert_to_utc(np.where(is_local, naive_times, _NAT), config.timezone)[is_local]
    local = naive_times
    if config.timezone:
        zoned = convert_to_time_column(utc).tz_convert(config.timezone).tz_localize(None).to_numpy("M8[us]")
        local = np.where(offsets == np.timedelta64(0, "us"), zoned, naive_times)
    return ParsedTimestamps(
        utc, naive_times == naive_times.astype("M8[D]"), np.broadcast_to(is_date_only, len(utc)), local
    )


def _parse_naive_times(
    cells: pa.ChunkedArray, config: ParseConfig
) -> tuple[TimeArray, NDArray, NDArray[np.bool_] | bool]:
    """Return each time as written, its UTC offset (NaT if absent), and whether it is a date without a time."""
    missing_offsets = np.full(len(cells), "NaT", "m8[us]")
    if pa.types.is_timestamp(cells.type) and cells.type.tz:
        naive_times = cells.to_pandas().dt.tz_localize(None).to_numpy("M8[us]")
        return naive_times, naive_times - cells.to_numpy().astype("M8[us]"), False
    strings = cells.cast(pa.string())
    text = strings.to_pandas().fillna("").str.strip()
    if (naive_times := _parse_iso_times(strings, None)) is not None:
        return naive_times, missing_offsets, text.str.len().to_numpy() <= len("2024-03-05")
    if text.str.endswith(("Z", "+00:00")).all() and (naive_times := _parse_iso_times(strings, "UTC")) is not None:
        return naive_times, np.zeros_like(missing_offsets), False
    is_number = text.str.fullmatch("[0-9]+").to_numpy()
    if not is_number.all():
        text, is_number = _normalize_time_text(text, is_typed=cells.type != pa.string())
    naive_times = np.full(len(text), _NAT)
    offsets = missing_offsets
    is_date_only = np.zeros(len(text), bool)
    if not is_number.all():
        naive_times, offsets, is_date_only = _parse_text_times(text.mask(is_number, ""), config)
    if is_number.any():
        numeric_times, is_epoch = _parse_numeric_times(text.where(is_number))
        naive_times = np.where(is_number, numeric_times, naive_times)
        offsets[is_epoch] = np.timedelta64(0, "us")
        is_date_only = np.where(is_number, ~is_epoch & (numeric_times == numeric_times.astype("M8[D]")), is_date_only)
    raise_if_invalid_cells(np.isnat(naive_times) & (text != ""), _INVALID_TIME_MESSAGE)
    return naive_times, offsets, is_date_only


def _normalize_time_text(text: pd.Series, is_typed: bool) -> tuple[pd.Series, NDArray[np.bool_]]:
    """Return the cells in NFKC form without digit grouping, and the mask of those that are numbers."""
    text = text.mask(text.str.lower().isin(MISSING_VALUES), "").str.normalize("NFKC")
    is_grouped = text.str.fullmatch(r"\d{1,3}([,.' ]\d{3}){3,}")
    text = text.mask(is_grouped, text[is_grouped].str.replace(r"\D", "", regex=True))
    is_number = text.str.fullmatch(r"[0-9]+([.,][0-9]+)?([eE]\+?[0-9]+)?|0x[0-9a-f]{1,13}").to_numpy()
    if not is_typed:
        is_rounded = text.str.fullmatch(r"\d[.,]\d{0,6}[eE]\+?\d+")
        raise_if_invalid_cells(
            is_rounded, "has lost digits, as spreadsheets round long numbers. Use the original file."
        )
    return text, is_number


def _parse_iso_times(strings: pa.ChunkedArray, zone: str | None) -> TimeArray | None:
    """Return the times cast by Arrow, which is the fast path, or None if a cell is not in ISO 8601 format."""
    with suppress(pa.ArrowInvalid):
        strings[:1].cast(pa.timestamp("us", zone))  # Arrow is slow to fail on a whole column
        return strings.cast(pa.timestamp("us", zone)).to_numpy()
    return None


def _parse_numeric_times(text: pd.Series) -> tuple[TimeArray, NDArray[np.bool_]]:
    """Return the times that numeric cells denote, and the mask of Unix timestamps.

    The magnitude distinguishes Unix time in s, ms, us or ns, spreadsheet serial days, and dates such as 20240305.
    """
    if (is_hex := text.str.startswith("0x")).any():
        text = text.mask(is_hex, text[is_hex].map(lambda cell: str(int(cell, 16))))
    values = np.array(pa.array(text.str.replace(",", ".")).cast(pa.float64()))
    # Each unit's range covers the years 1973 to 2103, and the ranges do not overlap.
    units = (1, 1e3, 1e6, 1e9)
    units_per_second = np.select([(values >= 1e8 * unit) & (values < 4.2e9 * unit) for unit in units], units, np.nan)
    is_epoch = ~np.isnan(units_per_second)
    times = np.round(values * (1e6 / units_per_second)).astype("m8[us]") + np.datetime64(0, "us")
    is_serial_day = (values > 20_000) & (values < 80_000)
    times[is_serial_day] = _SPREADSHEET_EPOCH + np.round(values[is_serial_day] * 86400).astype("m8[s]")
    for digit_count, time_format in ((8, "%Y%m%d"), (12, "%Y%m%d%H%M"), (14, "%Y%m%d%H%M%S")):
        is_packed = (values >= 19 * 10 ** (digit_count - 2)) & (values < 21 * 10 ** (digit_count - 2))
        packed = pd.to_datetime(text[is_packed], format=time_format, errors="coerce")
        times[is_packed] = packed.to_numpy("M8[us]")
        is_epoch[is_packed] = False
    return times, is_epoch


def _parse_text_times(text: pd.Series, config: ParseConfig) -> tuple[TimeArray, NDArray, NDArray[np.bool_]]:
    """Parse non-numeric cells. The result has the same form as that of `_parse_naive_times`."""
    text = text.str.replace(" +", " ", regex=True).str.replace(r"( \d\d)-([AP]M)$", r"\1:00 \2", regex=True)
    text = text.str.replace(r"^(\d{8})[T ](\d\d)(\d\d)(\d\d)(\D|$)", r"\1 \2:\3:\4\5", regex=True)
    text = text.str.replace(r"^(\d{8})[T ](\d\d)(\d\d)([^:\d]|$)", r"\1 \2:\3\4", regex=True)
    parts = text.astype(pd.ArrowDtype(pa.string())).str.extract(_TIMESTAMP_PATTERN).fillna("").astype(str)
    date = parts["date"] + parts["year"]
    time_of_day = parts["time"]
    zone = parts["zone"].str.upper()

    offsets = pd.to_timedelta(zone.map({name: _parse_utc_offset(name) for name in zone.unique()}), unit="min")
    if not config.timezone:
        raise_if_invalid_cells(
            offsets.isna() & (zone != ""), "has an ambiguous time zone. Add --timezone, such as Asia/Kolkata."
        )
    naive_times = _parse_dates(date, config.date_order) + _parse_times_of_day(time_of_day)
    return naive_times, offsets.to_numpy("m8[us]", copy=True), (time_of_day == "").to_numpy()


def _parse_utc_offset(zone: str) -> float:
    """Return the UTC offset of `zone` in minutes, or NaN if the zone is unknown or ambiguous."""
    if match := re.search(r"([-+])(\d\d?):?(\d\d)?$", zone):
        sign = 1 if match[1] == "+" else -1
        return sign * (60 * int(match[2]) + int(match[3] or 0))
    return 60 * _UTC_OFFSET_HOURS.get(zone, np.nan)


def _parse_times_of_day(text: pd.Series) -> NDArray[np.timedelta64]:
    """Return each time of day as the duration since midnight."""
    pattern = r"(?P<hour>\d+):(?P<minute>\d+):?(?P<second>[\d.]*) ?(?P<meridiem>[AP]?)"
    parts = text.str.upper().str.replace(",", ".").astype(pd.ArrowDtype(pa.string())).str.extract(pattern)
    parts = parts.fillna("")
    hour, minute, second = (
        ("0" + parts[name]).astype("double[pyarrow]").to_numpy(float) for name in ("hour", "minute", "second")
    )
    meridiem = parts["meridiem"].to_numpy(str)
    hour = np.where(meridiem == "", hour, hour % 12 + 12 * (meridiem == "P"))
    raise_if_invalid_cells((hour > 23) | (minute > 59) | (second >= 61), _INVALID_TIME_MESSAGE)
    return np.round((hour * 3600 + minute * 60 + second) * 1e6).astype("m8[us]")


def _parse_dates(text: pd.Series, order: DateOrder | None) -> TimeArray:
    """Return the dates, NaT where invalid. One order of day, month and year applies to the whole column."""
    codes, distinct = pd.factorize(text)
    month_name_dates = distinct.where(distinct.str.fullmatch(_MONTH_NAME_DATE + r"|\d{8}|\d{4}-\d\d", case=False))
    parts = distinct.str.extract(_NUMERIC_DATE)
    first, second, third = (parts[group].astype(float) for group in (0, 2, 3))
    unambiguous_dates = np.where(
        first > 31,
        _build_dates(first, second, third),
        pd.to_datetime(month_name_dates, format="mixed", errors="coerce").to_numpy("M8[us]"),
    )
    is_ambiguous = (first <= 31).to_numpy()
    if not is_ambiguous.any():
        return unambiguous_dates[codes]
    dates_by_order = {
        name: np.where(is_ambiguous, _build_dates(*fields), unambiguous_dates)
        for name, fields in (
            ("dmy", (third, second, first)),
            ("mdy", (third, first, second)),
            ("ymd", (first, second, third)),
        )
    }
    if order:
        return dates_by_order[order][codes]
    if (parts[1][is_ambiguous] == ".").all():  # month.day.year is not a format in use
        del dates_by_order["mdy"]
    min_invalid_count = min(np.isnat(dates).sum() for dates in dates_by_order.values())
    best_orders = [name for name, dates in dates_by_order.items() if np.isnat(dates).sum() == min_invalid_count]
    best_order, *tied_orders = best_orders
    best_dates = dates_by_order[best_order]
    for name in tied_orders:
        dates = dates_by_order[name]
        # Most dates such as 24/01/05 are also valid as ymd, so that order counts only if it gives a shorter range.
        if name != "ymd" or _compute_range_days(dates) < _compute_range_days(best_dates):
            raise_if_invalid_cells(
                ((dates != best_dates) & ~np.isnat(dates))[codes],
                f"can be read two ways. Add --date-order {best_order} or --date-order {name}.",
            )
    return best_dates[codes]


def _compute_range_days(dates: TimeArray) -> float:
    dates = dates[~np.isnat(dates)]
    return float(np.ptp(dates) / DAY) if len(dates) else 0.0


def _build_dates(year: pd.Series, month: pd.Series, day: pd.Series) -> TimeArray:
    """Return the dates, NaT where invalid. Two-digit years are mapped to the range 1969 to 2068."""
    year = year.where(year >= 100, year + np.where(year < 69, 2000, 1900))
    packed = (year * 10_000 + month * 100 + day).where((day <= 31) & (year >= 1000)).astype("Int64")
    return pd.to_datetime(packed.astype(str), format="%Y%m%d", errors="coerce").to_numpy("M8[us]")


def _convert_to_utc(naive_times: TimeArray, zone: str | None) -> TimeArray:
    """Convert `naive_times`, which are wall-clock times in `zone`, to UTC."""
    if not zone:
        return naive_times
    rows = np.flatnonzero(~np.isnat(naive_times))
    if len(rows) and naive_times[rows[0]] > naive_times[rows[-1]]:
        rows = rows[::-1]
    local = pd.DatetimeIndex(naive_times[rows])
    try:  # the row order disambiguates the hour that repeats when daylight saving time ends
        zoned = local.tz_localize(zone, ambiguous="infer", nonexistent="NaT")
    except ValueError:
        zoned = local.tz_localize(zone, ambiguous="NaT", nonexistent="NaT")
    utc = naive_times.copy()
    utc[rows] = zoned.tz_convert(None).to_numpy("M8[us]")
    raise_if_invalid_cells(
        np.isnat(utc) & ~np.isnat(naive_times),
        f"is skipped or repeated by daylight saving time in {zone}. Check --timezone, or write its UTC offset.",
    )
    return utc
