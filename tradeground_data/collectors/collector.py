"""The collector interface: a `FetchRequest` in, a `FetchResult` out, and helpers shared by the collectors.

Responses are converted to rows by the same readers that parse imported files.
"""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from tradeground_base.errors import UserError
from tradeground_data.bars import parse_interval
from tradeground_data.collectors.http_client import HttpClient
from tradeground_data.collectors.service import DataService
from tradeground_data.readers.config import ImportConfig
from tradeground_data.readers.importer import read_files

SECOND = pd.Timedelta(seconds=1)
HOUR = pd.Timedelta(hours=1)
DAY = pd.Timedelta(days=1)
# The time that an exchange may need to add a candle's last trades after it closes.
CANDLE_SETTLE_DELAY = 2 * SECOND
CANDLE_INTERVALS = ("1s", "1m", "3m", "5m", "15m", "30m", "1h", "2h", "4h", "6h", "8h", "12h", "1d")
# A range that is too wide wastes a call, so the width grows only after this many consecutive successes.
_SUCCESSES_BEFORE_WIDENING = 8

FramesByStream = dict[str, list[pd.DataFrame]]


@dataclass(frozen=True)
class FetchRequest:
    """A request for the rows with `start` <= `time` < `end`, where `end` <= `now`."""

    client: HttpClient
    subject: str
    """The part of the source spec after the colon, such as a symbol, an address or a query."""
    start: pd.Timestamp
    end: pd.Timestamp
    now: pd.Timestamp
    interval: str
    max_cost: float | None
    read_stored_stream: Callable[[str], pd.DataFrame | None]
    """Returns the rows of a stream that the market already has."""
    report_progress: Callable[[pd.Timestamp], None]

    @property
    def bar_duration(self) -> pd.Timedelta:
        return pd.Timedelta(parse_interval(self.interval))

    def compute_complete_end(self, newest_time: pd.Timestamp | None, max_publication_lag: pd.Timedelta) -> pd.Timestamp:
        """Return the end of the period that counts as completely fetched.

        The period after `newest_time` is requested again by later fetches, until `max_publication_lag` has passed.
        """
        return min(self.end, max(newest_time or self.start, self.now - max_publication_lag))


@dataclass
class FetchResult:
    """Fetched rows, and the period [`start`, `end`) for which they are complete. Rows outside it are dropped."""

    start: pd.Timestamp
    end: pd.Timestamp
    rows: FramesByStream = field(default_factory=dict)

    def add_file(self, name: str, content: bytes, **import_options: Any) -> FramesByStream:
        """Parse `content` as a file named `name`. Return the new rows, which the caller may modify in place."""
        with TemporaryDirectory() as directory:
            path = Path(directory, name)
            path.write_bytes(content)
            try:
                new_rows = read_files([path], ImportConfig(**import_options), is_download=True)
            except UserError as error:
                raise UserError(str(error).replace(directory + os.sep, "the downloaded ")) from None
        for stream, frames in new_rows.items():
            for frame in frames:
                frame["_file"] = f"the downloaded {name}"
            self.rows.setdefault(stream, []).extend(frames)
        return new_rows

    def add_records(self, service: DataService, records: Sequence[Any], **import_options: Any) -> FramesByStream:
        if not records:
            return {}
        return self.add_file(f"{service.name}.json", json.dumps(records).encode(), **import_options)


@dataclass(frozen=True)
class CollectorSpec:
    """One kind of source. `sources.COLLECTORS` registers each spec under its name."""

    collect_rows: Callable[[FetchRequest], FetchResult]
    service: DataService
    usage: str
    """An example source spec, for error messages."""
    subject_pattern: str
    """The regular expression that `FetchRequest.subject` must match."""
    intervals: Sequence[str] = ()
    """The supported bar intervals. Empty if the source provides no bars."""
    max_history: pd.Timedelta | None = None
    """The age of the oldest data that the service provides, if limited."""
    estimate_calls_per_day: Callable[[str], float] = lambda subject: 0.0
    """Returns the approximate number of calls per day of data for a subject, or 0 if it is negligible."""
    call_reduction_advice: str = "Shorten the period"
    is_paid: bool = False
    get_exchange_time: Callable[[HttpClient, str], pd.Timestamp] | None = None
    """Returns the exchange's current time. Set only for sources whose candles support paper trading."""


def convert_to_seconds(timestamp: pd.Timestamp) -> int:
    """Return Unix time in seconds, rounded up."""
    return int(timestamp.ceil("s").timestamp())


def convert_to_milliseconds(timestamp: pd.Timestamp) -> int:
    """Return Unix time in milliseconds, rounded up."""
    return int(timestamp.ceil("ms").value // 10**6)


def convert_to_timestamp(unix_time: float, unit: str = "s") -> pd.Timestamp:
    return pd.Timestamp(unix_time, unit=unit, tz="UTC")


def fetch_in_ranges(
    start: int, end: int, width: int, max_width: int, fetch_range: Callable[[int, int], Any]
) -> Iterator[tuple[int, Any]]:
    """Cover [`start`, `end`) with calls to `fetch_range`, for a service without pagination.

    Yield each range's end and result. A result of None means that the range was too wide, and halves the width.
    """
    success_count = 0
    while start < end:
        range_end = min(start + width, end)
        result = fetch_range(start, range_end)
        if result is None:
            width = max((range_end - start) // 2, 1)
            success_count = 0
            continue
        yield range_end, result
        start = range_end
        success_count += 1
        if success_count % _SUCCESSES_BEFORE_WIDENING == 0:
            width = min(2 * width, max_width)


def select_fields(record: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """Keep only the fields `names`, so that a field added by the service cannot affect column detection."""
    return {name: record.get(name) for name in names}


def set_close_times(frames: Iterable[pd.DataFrame], request: FetchRequest) -> None:
    """Set `available_at` from the requested interval, which a reader cannot infer from a download of one bar."""
    for bars in frames:
        bars["available_at"] = bars["time"] + request.bar_duration


def finalize_candles(
    result: FetchResult, request: FetchRequest, exchange_time: pd.Timestamp, has_volume: bool = True
) -> FetchResult:
    """Set the close times, and end `result` before the unfinished candle, which exchanges send without marking it."""
    frames = result.rows.get("bars", [])
    set_close_times(frames, request)
    if has_volume:
        for bars in frames:
            bars["volume"] = bars["volume"].fillna(0.0)  # Readers convert an all-zero volume column to NaN.
    newest_time = max((bars["available_at"].max() for bars in frames), default=None)
    unfinished_open_time = (min(exchange_time, request.now) - CANDLE_SETTLE_DELAY).floor(request.bar_duration)
    result.end = min(request.compute_complete_end(newest_time, DAY + request.bar_duration), unfinished_open_time)
    return result
