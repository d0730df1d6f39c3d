"""Update a market directory: fetch the missing periods of each source, then store all rows in one transaction."""

import math
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Annotated

import pandas as pd
from pydantic import Field

from tradeground_base.config import COMMA_SEPARATED
from tradeground_base.errors import UserError, make_unknown_name_error
from tradeground_base.files import lock_directory
from tradeground_base.progress import log_info, track_progress
from tradeground_data.bars import format_interval, parse_interval
from tradeground_data.collectors.collector import DAY, FetchRequest, FetchResult, FramesByStream
from tradeground_data.collectors.http_client import HttpClient, HttpConfig, ResponseCache
from tradeground_data.collectors.sources import SERVICES, DataSource
from tradeground_data.store import FetchRecord, read_fetch_records, read_stream, store_fetched_rows
from tradeground_data.tables import MarketTables

MAX_FETCHED_BARS = 20_000_000
_DEFAULT_DURATION = 30 * DAY
_MAX_RSS_ITEM_AGE = 7 * DAY
_START_TIME_CACHE_KEY = "began at"

TimeRange = tuple[pd.Timestamp, pd.Timestamp]
"""An inclusive start and an exclusive end."""


class SourceConfig(HttpConfig):
    interval: str | None = None
    """The bar interval, such as 5m or 1d. The default is that of earlier fetches, or else 1h (Yahoo: 1d)."""
    skip: Annotated[tuple[str, ...], COMMA_SEPARATED] = ()
    """Sources to exclude from the btc or eth bundle, such as gdelt,rss."""


class FetchConfig(SourceConfig):
    max_cost: float | None = Field(None, ge=0.05, le=15_000)
    """The maximum cost in dollars of one fetch of X posts. The x source requires it."""


@dataclass
class FetchBatch:
    """The new rows of all sources, and each source's updated fetch record."""

    rows: FramesByStream = field(default_factory=dict)
    fetch_records: dict[str, FetchRecord] = field(default_factory=dict)


def fetch_sources(
    sources: Sequence[DataSource],
    directory: Path,
    start: pd.Timestamp | None,
    end: pd.Timestamp | None,
    config: FetchConfig,
) -> MarketTables:
    """Fetch `sources` into the market in `directory`. Return the streams that changed."""
    is_first_fetch = not read_fetch_records(directory)
    with _open_response_cache(directory) as (response_cache, now):
        batch = collect_missing_rows(sources, directory, start, end, now, HttpClient(config, response_cache), config)
        if is_first_fetch and not batch.rows:
            raise UserError("The sources have no rows for this period. Check their names, --start and --end.")
        return store_fetched_rows(directory, batch.rows, batch.fetch_records)


def collect_missing_rows(
    sources: Sequence[DataSource],
    directory: Path,
    start: pd.Timestamp | None,
    end: pd.Timestamp | None,
    now: pd.Timestamp,
    client: HttpClient,
    config: FetchConfig,
    is_quiet: bool = False,
) -> FetchBatch:
    """Download the periods that `directory` lacks, without writing to it. Validation precedes the first call."""
    if start and start >= now:
        raise UserError(f"--start is not before {now:%Y-%m-%d %H:%M} UTC, when this fetch began (got {start}).")
    end = min(end or now, now)
    previous_records = read_fetch_records(directory)
    read_stored_stream = cache(partial(read_stream, directory))
    interval = _resolve_interval(sources, previous_records, config.interval)
    periods_by_source = {
        source: _find_missing_periods(source, previous_records.get(source.name), start, end, now, is_quiet)
        for source in sources
    }
    _validate_fetch_plan(periods_by_source, interval, config)

    batch = FetchBatch()
    for source, periods in periods_by_source.items():
        complete_periods = list(previous_records[source.name].periods) if source.name in previous_records else []
        row_count = 0
        for period_start, period_end in periods:
            with _track_source_progress(source, period_start, period_end, is_quiet) as report_progress:
                request = FetchRequest(
                    client=client,
                    subject=source.subject,
                    start=period_start,
                    end=period_end,
                    now=now,
                    interval=interval,
                    max_cost=config.max_cost,
                    read_stored_stream=read_stored_stream,
                    report_progress=report_progress,
                )
                result = source.collector.collect_rows(request)
            row_count += _append_result_rows(result, batch.rows)
            if not source.is_rss:
                complete_periods.append((result.start, result.end))
        batch.fetch_records[source.name] = FetchRecord(
            periods=_merge_periods(complete_periods),
            interval=interval if source.collector.intervals else None,
            updated_at=now,
        )
        if not is_quiet:
            log_info(f"{source.name}: {row_count:,} rows" if periods else f"{source.name}: nothing to fetch")

    if "news" in batch.rows:
        articles = pd.concat(batch.rows.pop("news"), ignore_index=True)
        new_articles = _drop_duplicate_articles(articles, read_stored_stream("news"))
        if len(new_articles):
            batch.rows["news"] = [new_articles]
    return batch


@contextmanager
def _open_response_cache(directory: Path) -> Iterator[tuple[ResponseCache, pd.Timestamp]]:
    """Yield the response cache and the start time of the fetch that created it.

    The cache is a sibling of `directory`, so a failed fetch leaves the market unchanged. It is deleted on success.
    """
    cache_directory = directory.resolve().with_name(f".{directory.resolve().name}.downloads")
    should_keep_cache = True
    try:
        with (
            lock_directory(cache_directory),
            closing(ResponseCache(cache_directory / "answers.sqlite")) as response_cache,
        ):
            start_time = response_cache.get_value(_START_TIME_CACHE_KEY)
            if start_time:
                log_info(
                    f"Resuming the fetch of {start_time[:16]} UTC. To get data after that time, fetch again afterward."
                )
            else:
                start_time = str(HttpClient.get_current_time().floor("s"))
                response_cache.set_value(_START_TIME_CACHE_KEY, start_time)
            try:
                yield response_cache, pd.Timestamp(start_time)
            except BaseException:
                should_keep_cache = len(response_cache) > 1  # One entry is the start time.
                if should_keep_cache:
                    log_info(
                        f"The downloads so far are cached for the next fetch. To restart, delete {cache_directory}."
                    )
                raise
            should_keep_cache = False
    finally:
        if not should_keep_cache:
            shutil.rmtree(cache_directory)


def _resolve_interval(
    sources: Sequence[DataSource], previous_records: dict[str, FetchRecord], requested_interval: str | None
) -> str:
    stored_interval = next((record.interval for record in previous_records.values() if record.interval), None)
    if requested_interval:
        interval = format_interval(parse_interval(requested_interval))
    else:
        default_interval = "1d" if any(source.kind == "yahoo" for source in sources) else "1h"
        interval = stored_interval or default_interval
    for source in sources:
        supported_intervals = source.collector.intervals
        if not supported_intervals:
            continue
        if interval not in supported_intervals:
            raise UserError(f"{source.kind} has no {interval} bars, only {', '.join(supported_intervals)}.")
        if stored_interval and stored_interval != interval:
            raise UserError(
                f"The market has {stored_interval} bars, but --interval is {interval}. "
                "A market has one interval, so use another --out."
            )
    return interval


def _find_missing_periods(
    source: DataSource,
    previous_record: FetchRecord | None,
    start: pd.Timestamp | None,
    end: pd.Timestamp,
    now: pd.Timestamp,
    is_quiet: bool,
) -> list[TimeRange]:
    """Return the parts of [`start`, `end`) that `previous_record` does not cover, within the source's history limit."""
    if source.is_rss and end < now - _MAX_RSS_ITEM_AGE:
        return []
    stored_periods = previous_record.periods if previous_record else ()
    covered_periods = [(pd.Timestamp(period[0]), pd.Timestamp(period[1])) for period in stored_periods]
    default_start = covered_periods[0][0] if covered_periods else (end - _DEFAULT_DURATION).floor("D")
    gap_start = start or default_start
    periods = []
    for covered_start, covered_end in [*covered_periods, (end, end)]:
        gap_end = min(covered_start, end)
        if gap_start < gap_end:
            periods.append((gap_start, gap_end))
        gap_start = max(gap_start, covered_end)

    max_history = source.collector.max_history
    if not (max_history and periods):
        return periods
    earliest_time = (now - max_history).ceil("D")
    if periods[0][0] >= earliest_time:
        return periods
    message = f"{source.kind} serves only the last {max_history.days} days, from {earliest_time:%Y-%m-%d}."
    if start and not source.is_bundled:
        raise UserError(f"{message} Set a later --start, and import older rows from files.")
    if not is_quiet:
        log_info(message)
    return [(max(gap_start, earliest_time), gap_end) for gap_start, gap_end in periods if gap_end > earliest_time]


def _validate_fetch_plan(
    periods_by_source: dict[DataSource, list[TimeRange]], interval: str, config: FetchConfig
) -> None:
    """Raise for an unknown service, missing credentials, or a fetch that would exceed a limit."""
    for name in config.rates.keys() - SERVICES.keys():
        raise make_unknown_name_error("service in --rate", name, SERVICES)
    for source, periods in periods_by_source.items():
        collector = source.collector
        duration = sum((end - start for start, end in periods), pd.Timedelta(0))
        if periods:
            collector.service.validate_access()
        if periods and collector.is_paid and not config.max_cost:
            raise UserError(f"{source.kind} charges for each post. Set a limit in dollars, such as --max-cost 5.")
        if collector.intervals and (bar_count := duration / parse_interval(interval)) > MAX_FETCHED_BARS:
            raise UserError(
                f"{source.name} would have {bar_count:,.0f} bars of {interval}, over the limit of "
                f"{MAX_FETCHED_BARS:,}. Use a longer --interval."
            )
        call_count = duration / DAY * collector.estimate_calls_per_day(source.subject)
        if call_count > config.max_calls:
            hours = call_count / config.get_rate(collector.service) / 3600
            time_estimate = f"{hours:,.1f} hours" if hours < 48 else f"{hours / 24:,.0f} days"
            raise UserError(
                f"{source.name} would take about {call_count:,.0f} calls and {time_estimate} for this period, and "
                f"--max-calls is {config.max_calls:,}. {collector.call_reduction_advice}, or raise --max-calls."
            )


@contextmanager
def _track_source_progress(
    source: DataSource, start: pd.Timestamp, end: pd.Timestamp, is_quiet: bool
) -> Iterator[Callable[[pd.Timestamp], None]]:
    """Yield a callback that advances a progress bar. Add a `--skip` hint to the errors of a bundled source."""
    with track_progress(f"{source.name}, hours", math.ceil((end - start) / DAY * 24), not is_quiet) as advance:
        reported_hours = 0

        def report_progress(timestamp: pd.Timestamp) -> None:
            nonlocal reported_hours
            hours = max(reported_hours, int((min(timestamp, end) - start) / DAY * 24))
            advance(hours - reported_hours)
            reported_hours = hours

        try:
            yield report_progress
        except UserError as error:
            if source.is_bundled:
                error.args = (f"{error} To continue without it, add --skip {source.kind}.",)
            raise


def _append_result_rows(result: FetchResult, destination: FramesByStream) -> int:
    """Append the rows within the period of `result` to `destination`. Return their number."""
    row_count = 0
    for stream, frames in result.rows.items():
        for frame in frames:
            rows = frame[frame["time"].between(result.start, result.end, "left")]
            if len(rows):
                destination.setdefault(stream, []).append(rows)
                row_count += len(rows)
    return row_count


def _merge_periods(periods: Sequence[TimeRange]) -> tuple[TimeRange, ...]:
    """Return the union of `periods` as sorted, disjoint, non-empty periods."""
    merged_periods: list[TimeRange] = []
    for start, end in sorted(period for period in periods if period[0] < period[1]):
        if merged_periods and start <= merged_periods[-1][1]:
            start, previous_end = merged_periods.pop()
            end = max(end, previous_end)
        merged_periods.append((start, end))
    return tuple(merged_periods)


def _drop_duplicate_articles(articles: pd.DataFrame, stored_articles: pd.DataFrame | None) -> pd.DataFrame:
    """Keep only the first version of each article, identified by its URL or by its time and title."""
    combined = pd.concat([stored_articles, articles.sort_values("available_at", kind="stable")], keys=["old", "new"])
    is_duplicate = combined["url"].fillna(combined["title"]).duplicated() | combined.duplicated(["time", "title"])
    return articles.loc[is_duplicate["new"].index[~is_duplicate["new"]]]
