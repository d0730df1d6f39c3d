"""Spot candles from any exchange that ccxt supports."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import pandas as pd

from tradeground_base.errors import UserError, make_unknown_name_error
from tradeground_base.progress import log_info
from tradeground_data.collectors.collector import (
    CANDLE_INTERVALS,
    CollectorSpec,
    FetchRequest,
    FetchResult,
    convert_to_milliseconds,
    convert_to_timestamp,
    finalize_candles,
)
from tradeground_data.collectors.http_client import HttpClient
from tradeground_data.collectors.service import DataService, RetryableError

# ccxt also enforces each exchange's own rate limit.
CCXT = DataService("ccxt", "https://any-exchange", 20)
_MIN_PAGE_SIZE = 100
_MIN_CCXT_MAJOR_VERSION = 4


def collect_candles(request: FetchRequest) -> FetchResult:
    """Request one page at a time, because ccxt's built-in pagination silently keeps only the latest pages."""
    name, _, symbol = request.subject.partition(":")
    symbol = symbol.upper()
    exchange = _get_exchange(name)
    client = request.client
    timeframes = exchange.timeframes or {}
    if request.interval not in timeframes:
        raise make_unknown_name_error(f"interval for {name}", request.interval, set(CANDLE_INTERVALS) & set(timeframes))
    page_size = _get_page_size(exchange)
    bar_ms = request.bar_duration // pd.Timedelta(milliseconds=1)
    start_ms = convert_to_milliseconds(request.start.ceil(request.bar_duration))
    end_ms = convert_to_milliseconds(request.end)
    exchange_time_ms = client.call_with_cache(CCXT, [name, "time"], partial(_fetch_time_ms, client, exchange))

    candles: list[list[Any]] = []
    since_ms = start_ms
    while since_ms < end_ms:
        fetch_page = partial(exchange.fetch_ohlcv, symbol, request.interval, since_ms, page_size)
        cache_key = [name, symbol, request.interval, since_ms]
        page = client.call_with_cache(CCXT, cache_key, partial(_call_exchange, client, exchange, fetch_page))
        new_candles = [candle[:6] for candle in page if candle[0] >= since_ms]
        candles += new_candles
        if new_candles:
            since_ms = new_candles[-1][0] + bar_ms
        else:  # Some exchanges return a fixed time range, so an empty page may be a gap rather than the end.
            since_ms += min(page_size, _MIN_PAGE_SIZE) * bar_ms
        request.report_progress(convert_to_timestamp(since_ms, "ms"))
    if candles and candles[0][0] > start_ms + bar_ms:
        log_info(
            f"{name} serves no {symbol} candles before {convert_to_timestamp(candles[0][0], 'ms'):%Y-%m-%d %H:%M}."
        )

    result = FetchResult(request.start, request.end)
    result.add_records(CCXT, candles, stream="bars", asset=symbol.replace("/", ""))
    has_volume = all(candle[5] is not None for candle in candles)
    return finalize_candles(result, request, convert_to_timestamp(exchange_time_ms, "ms"), has_volume)


def _get_page_size(exchange: Any) -> int:
    spot_features = (exchange.features or {}).get("spot") or {}
    return (spot_features.get("fetchOHLCV") or {}).get("limit") or _MIN_PAGE_SIZE


@cache
def _get_exchange(name: str) -> Any:
    try:
        import ccxt
    except ImportError:
        raise UserError("Other exchanges need ccxt: pip install 'tradeground[exchanges]'.") from None
    if int(ccxt.__version__.partition(".")[0]) < _MIN_CCXT_MAJOR_VERSION:
        raise UserError(f"ccxt {ccxt.__version__} is too old: pip install --upgrade 'tradeground[exchanges]'.")
    if name not in ccxt.exchanges:
        raise make_unknown_name_error("exchange", name, ccxt.exchanges)

    class StatusCheckingExchange(getattr(ccxt, name)):  # type: ignore[misc]
        def fetch(self, url: str, *args: Any) -> Any:
            return super().fetch(CCXT.apply_override_url(url), *args)

        def on_rest_response(self, status: int, reason: str, url: str, method: str, headers: Any, *args: Any) -> Any:
            # ccxt raises the same exception class for a rate limit, a ban and a blocked region.
            if status not in (400, 404):
                CCXT.raise_for_status(status, headers, body=args[0])
            return super().on_rest_response(status, reason, url, method, headers, *args)

    exchange = StatusCheckingExchange({"requests_trust_env": True})
    market_options = exchange.options.get("fetchMarkets")
    if isinstance(market_options, dict) and isinstance(market_options.get("types"), list):
        market_options["types"] = ["spot"]  # Skip the futures hosts, which are available in fewer regions.
    return exchange


def _call_exchange(client: HttpClient, exchange: Any, function: Callable[[], Any]) -> Any:
    """Call `function` within the rate limit, and translate ccxt's exceptions."""
    import ccxt

    exchange.timeout = 1000 * client.wait_for_rate_limit(CCXT)
    try:
        return function()
    except ccxt.OperationFailed as error:
        raise RetryableError(str(error)) from None
    except ccxt.BaseError as error:
        advice = "Check the pair, as in ccxt:kraken:BTC/USD, and the period."
        raise CCXT.make_error("rejected the request", advice, error) from None


def _fetch_time_ms(client: HttpClient, exchange: Any) -> int:
    """Return the exchange's Unix time in milliseconds, or the local time if it has no such endpoint."""
    if exchange.has.get("fetchTime"):
        return int(_call_exchange(client, exchange, exchange.fetch_time))
    return int(exchange.milliseconds())


def _get_exchange_time(client: HttpClient, subject: str) -> pd.Timestamp:
    exchange = _get_exchange(subject.partition(":")[0])
    return convert_to_timestamp(client.call_with_retries(CCXT, partial(_fetch_time_ms, client, exchange)), "ms")


COLLECTOR = CollectorSpec(
    collect_candles,
    CCXT,
    "ccxt:kraken:BTC/USD",
    r"[a-z0-9]+:[\w.]+/[\w.]+",
    CANDLE_INTERVALS,
    get_exchange_time=_get_exchange_time,
)
