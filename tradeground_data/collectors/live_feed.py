"""The live feed of paper trading: it appends to a market directory as the exchanges close their candles."""

from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pandas as pd

from tradeground_base.errors import UserError
from tradeground_base.progress import log_info
from tradeground_data.bars import Bars, parse_interval
from tradeground_data.collectors.collector import SECOND
from tradeground_data.collectors.fetching import FetchConfig, collect_missing_rows
from tradeground_data.collectors.http_client import HttpClient
from tradeground_data.collectors.sources import DataSource
from tradeground_data.market import Market
from tradeground_data.store import read_fetch_records, read_market_tables, store_fetched_rows

_STREAM_UPDATE_INTERVAL = pd.Timedelta(minutes=15)


class LiveFeed:
    def __init__(self, sources: Sequence[DataSource], config: FetchConfig) -> None:
        self.config = config
        self.bar_duration = pd.Timedelta(parse_interval(str(config.interval)))
        self.candle_sources = [source for source in sources if source.collector.get_exchange_time]
        self.stream_sources = [source for source in sources if not source.collector.get_exchange_time]
        self._next_stream_update: pd.Timestamp | None = None
        for source in self.stream_sources:
            if source.collector.intervals or source.collector.is_paid:
                problem = "charges for each post" if source.collector.is_paid else "has no live candles"
                raise UserError(f"{source.kind} {problem}, so it cannot be in a feed.")
        if not self.candle_sources:
            raise UserError("A feed needs candles, such as binance:BTCUSDT or ccxt:kraken:BTC/USD.")

    def get_exchange_time(self) -> pd.Timestamp:
        """Return the current time at the first exchange, which determines whether a candle has closed."""
        source = self.candle_sources[0]
        assert source.collector.get_exchange_time
        return source.collector.get_exchange_time(HttpClient(self.config), source.subject)

    def update_market(
        self,
        directory: Path,
        start: pd.Timestamp,
        end: pd.Timestamp | None,
        now: pd.Timestamp,
        last_decision_time: pd.Timestamp | None,
    ) -> tuple[Market, pd.Timestamp]:
        """Fetch new rows into `directory`. Return the market, and the time up to which all candles are complete."""
        self._fetch_and_store(directory, self.candle_sources, start, end, now)
        if not self._next_stream_update or now >= self._next_stream_update:
            self._next_stream_update = now + _STREAM_UPDATE_INTERVAL
            # A row that arrives late must not become available before a decision that has already been made.
            min_available_at = last_decision_time + SECOND if last_decision_time else None
            for source in self.stream_sources:
                try:
                    self._fetch_and_store(directory, [source], start, end, now, min_available_at)
                except UserError as error:
                    if source.name not in read_fetch_records(directory):
                        raise
                    log_info(f"Trading continues without new rows of {source.name}: {error}")
        market = read_market_tables(directory).to_market()
        fetch_records = read_fetch_records(directory)
        if len(market.assets) < len(self.candle_sources):
            raise UserError(
                f"The feed has {len(self.candle_sources)} candle sources but {len(market.assets)} assets with bars. "
                "Each source must provide a pair of its own that has traded recently."
            )
        complete_end = min(pd.Timestamp(fetch_records[source.name].periods[-1][1]) for source in self.candle_sources)
        return market, complete_end.floor(self.bar_duration)

    def _fetch_and_store(
        self,
        directory: Path,
        sources: Sequence[DataSource],
        start: pd.Timestamp,
        end: pd.Timestamp | None,
        now: pd.Timestamp,
        min_available_at: pd.Timestamp | None = None,
    ) -> None:
        is_first_fetch = sources[0].name not in read_fetch_records(directory)
        client = HttpClient(self.config)
        batch = collect_missing_rows(
            sources, directory, start, end, now, client, self.config, is_quiet=not is_first_fetch
        )
        if min_available_at:
            for frames in batch.rows.values():
                frames[:] = [
                    rows.assign(available_at=rows["available_at"].clip(lower=min_available_at)) for rows in frames
                ]
        store_fetched_rows(directory, batch.rows, batch.fetch_records)


def append_placeholder_bar(market: Market, open_time: pd.Timestamp, bar_duration: pd.Timedelta) -> Market:
    """Return the bars before `open_time`, followed by a flat placeholder bar, so that `open_time` has a decision."""
    time = open_time.tz_convert(None).to_datetime64().astype("M8[us]")
    available_at = time + bar_duration.as_unit("us").to_timedelta64()

    def append_bar(bars: Bars) -> Bars:
        past_bars = bars[: int(np.searchsorted(bars.time, time))]
        price = past_bars.close[-1]
        placeholder = (time, available_at, price, price, price, price, np.nan, np.nan)  # in the field order of Bars
        columns = (getattr(past_bars, column.name) for column in fields(past_bars))
        return Bars(*(np.append(column, value) for column, value in zip(columns, placeholder, strict=True)))

    return replace(market, assets={asset: append_bar(bars) for asset, bars in market.assets.items()})
