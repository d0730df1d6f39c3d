"""Bars of stocks, indices and currencies from Yahoo Finance, through yfinance."""

from functools import partial
from typing import Any

import pandas as pd

from tradeground_base.errors import UserError
from tradeground_data.collectors.collector import DAY, HOUR, CollectorSpec, FetchRequest, FetchResult, set_close_times
from tradeground_data.collectors.http_client import HttpClient
from tradeground_data.collectors.service import DataService, RetryableError

YAHOO = DataService("yahoo", "https://query2.finance.yahoo.com", 1)
_INTRADAY_RETENTION_DAYS = {"1h": 729, "30m": 59, "15m": 59, "5m": 59}
_DAILY_RETENTION_DAYS = 36_500
# Quotes are delayed by up to half an hour, and a US trading day can run past midnight UTC.
_INTRADAY_DELAY = HOUR / 2
_DAILY_DELAY = 3 * HOUR
_PRICE_COLUMNS = ["open", "high", "low", "close"]


def collect_bars(request: FetchRequest) -> FetchResult:
    ticker = request.subject.upper()
    retention_days = _INTRADAY_RETENTION_DAYS.get(request.interval, _DAILY_RETENTION_DAYS)
    earliest_time = request.now - retention_days * DAY
    if request.start < earliest_time:
        advice = f"Set --start to {earliest_time + DAY:%Y-%m-%d} or later, or use --interval 1d."
        raise YAHOO.make_error(f"keeps {request.interval} bars for {retention_days} days", advice)
    delay = _DAILY_DELAY if request.interval == "1d" else _INTRADAY_DELAY
    result = FetchResult(request.start, min(request.end, request.now - request.bar_duration - delay))

    start = request.start
    end = request.end
    stored_closes = _read_stored_closes(request, ticker)
    if stored_closes is not None:  # Overlap the nearest stored bar, which `_rescale_to_stored_bars` requires.
        start = max(min(start, stored_closes.index[-1]), earliest_time)
        end = max(end, stored_closes.index[0] + request.bar_duration)
    fetch_records = partial(
        _fetch_history, request.client, ticker, request.interval, max(start - DAY, earliest_time), end + DAY
    )
    records = request.client.call_with_cache(YAHOO, [ticker, request.interval, start, end], fetch_records)
    for bars in result.add_records(YAHOO, records, stream="bars", asset=ticker).get("bars", ()):
        set_close_times([bars], request)
        if stored_closes is not None:
            _rescale_to_stored_bars(bars, stored_closes, ticker)
    return result


def _read_stored_closes(request: FetchRequest, ticker: str) -> pd.Series | None:
    """Return the market's closes of `ticker`, indexed by time, or None if it has none."""
    stored_bars = request.read_stored_stream("bars")
    if stored_bars is None:
        return None
    closes = stored_bars[stored_bars["asset"] == ticker].set_index("time")["close"]
    return closes if len(closes) else None


def _rescale_to_stored_bars(bars: pd.DataFrame, stored_closes: pd.Series, ticker: str) -> None:
    """Yahoo readjusts all history at each split or dividend. Without rescaling, a split would appear as a return."""
    ratios = (stored_closes / bars.set_index("time")["close"]).dropna()
    if ratios.empty:
        raise YAHOO.make_error(f"no longer serves the stored bars of {ticker}", "Fetch into a new directory.")
    bars[_PRICE_COLUMNS] *= ratios.iloc[-1]
    bars["volume"] /= ratios.iloc[-1]


def _fetch_history(
    client: HttpClient, ticker: str, interval: str, start: pd.Timestamp, end: pd.Timestamp
) -> list[dict[str, Any]]:
    try:
        import yfinance
        from curl_cffi.requests import Session
    except ImportError:
        raise UserError("Yahoo Finance needs yfinance: pip install 'tradeground[stocks]'.") from None

    class StatusCheckingSession(Session):
        def request(self, method: Any, url: str, **options: Any) -> Any:  # type: ignore[override]
            response: Any = super().request(method, YAHOO.apply_override_url(url), **options)
            # yfinance reports the excluded statuses itself, and its cookie requests fail in normal operation.
            if "/chart/" in url and response.status_code not in (400, 401, 404, 422):
                YAHOO.raise_for_status(response.status_code, response.headers, response.text)
            return response

    yfinance.config.debug.hide_exceptions = False  # Otherwise a failure is indistinguishable from an empty period.
    try:
        bars = yfinance.Ticker(ticker, StatusCheckingSession(impersonate="chrome")).history(
            start=start,
            end=end,
            interval=interval,
            actions=False,
            auto_adjust=False,
            timeout=client.wait_for_rate_limit(YAHOO),
        )
    except (OSError, yfinance.exceptions.YFRateLimitError) as error:
        if getattr(getattr(error, "response", None), "status_code", 0) != 404:
            raise RetryableError(str(error)) from None
        raise YAHOO.make_error(f"has no ticker {ticker}", "Use a spec such as yahoo:SPY or yahoo:EURUSD=X.") from None
    except yfinance.exceptions.YFException as error:
        if isinstance(error, yfinance.exceptions.YFPricesMissingError) and not error.yahoo_reason:
            return []
        advice = "Check the period and the ticker, as in yahoo:EURUSD=X."
        raise YAHOO.make_error("rejected the request", advice, error) from None
    # For currencies and futures, Yahoo samples the open and close separately, so they can lie outside [low, high].
    bars["High"] = bars[["Open", "High", "Close"]].max(axis=1, skipna=False)
    bars["Low"] = bars[["Open", "Low", "Close"]].min(axis=1, skipna=False)
    # A daily bar is labeled with its exchange's local date, as in Yahoo's CSV downloads.
    times = bars.index.strftime("%Y-%m-%d" if interval == "1d" else "%Y-%m-%dT%H:%M:%S%z")
    return list(bars.assign(time=times).dropna().to_dict("records"))


COLLECTOR = CollectorSpec(collect_bars, YAHOO, "yahoo:SPY", r"\^?\w[\w.=&-]{0,19}", ("1d", *_INTRADAY_RETENTION_DAYS))
