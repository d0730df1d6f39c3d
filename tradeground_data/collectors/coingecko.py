"""Prices of any coin from CoinGecko, as point samples rather than candles."""

import os
from dataclasses import replace
from functools import partial
from typing import Any

import httpx

from tradeground_data.collectors.collector import (
    DAY,
    HOUR,
    CollectorSpec,
    FetchRequest,
    FetchResult,
    convert_to_milliseconds,
    convert_to_seconds,
)
from tradeground_data.collectors.service import DataService
from tradeground_data.readers.assets import parse_asset_name

KEYLESS_SERVICE = DataService("coingecko", "https://api.coingecko.com/api/v3", 0.1)
_SERVICES_BY_KEY_HEADER = {
    "x-cg-pro-api-key": DataService("coingecko", "https://pro-api.coingecko.com/api/v3", 4, "COINGECKO_PRO_API_KEY"),
    "x-cg-demo-api-key": replace(KEYLESS_SERVICE, calls_per_second=0.5, key_variable="COINGECKO_API_KEY"),
}
# The (minimum, maximum) range of one call. The range selects the sampling: hourly from 1 to 90 days, daily beyond.
_RANGE_LIMITS = {"1h": (2 * DAY, 89 * DAY), "1d": (92 * DAY, 3650 * DAY)}
_DAY_MILLISECONDS = 86_400_000
_KEY_ADVICE = "Set a demo key in COINGECKO_API_KEY, or a paid key in COINGECKO_PRO_API_KEY."
_ADVICE_BY_ERROR_CODE = {
    10012: "The free plan is limited to the last 365 days. Set a later --start, or a key in COINGECKO_PRO_API_KEY.",
    10005: "Your plan does not include this endpoint. " + _KEY_ADVICE,
    **dict.fromkeys((10002, 10010, 10011), _KEY_ADVICE),
}


def collect_prices(request: FetchRequest) -> FetchResult:
    service, credentials = _select_service()
    # The newest sample is the live price, and a daily sample is published about 35 minutes late.
    result = FetchResult(request.start, min(request.end, request.now - HOUR))
    min_range, max_range = _RANGE_LIMITS[request.interval]
    path = f"/coins/{request.subject}/market_chart/range"
    parse_response = partial(_parse_prices, service)
    samples = []
    start = result.start
    while start < result.end:
        end = min(start + max_range, result.end)
        query_start = min(start, request.now - min_range)
        query_end = max(end, query_start + min_range)
        params = {"vs_currency": "usd", "from": convert_to_seconds(query_start), "to": convert_to_seconds(query_end)}
        page = request.client.request_path(service, path, parse_response, params=params, credentials=credentials)
        start_ms = convert_to_milliseconds(start)
        end_ms = convert_to_milliseconds(end)
        samples += [sample for sample in page if start_ms <= sample[0] < end_ms]
        request.report_progress(end)
        start = end
    if request.interval == "1d":
        samples = [sample for sample in samples if sample[0] % _DAY_MILLISECONDS == 0]
    records = [{"snapped_at": time, "price": price} for time, price in samples]
    asset = parse_asset_name(request.subject) if request.subject.isalpha() else None
    result.add_records(service, records, stream="bars", asset=asset or request.subject.upper())
    return result


def _select_service() -> tuple[DataService, dict[str, Any] | None]:
    """Return the service and credentials of the highest plan whose API key is set."""
    for header, service in _SERVICES_BY_KEY_HEADER.items():
        if os.environ.get(str(service.key_variable)):
            return service, {"headers": {header: service.api_key}}
    return KEYLESS_SERVICE, None


def _parse_prices(service: DataService, response: httpx.Response) -> list[Any]:
    """Return [Unix milliseconds, price] pairs."""
    if response.status_code == 404:
        raise service.make_error("has no such coin", "Use the id in the URL of its page, as in coingecko:bitcoin.")
    if response.status_code in (400, 401) and response.content.startswith(b"{"):
        body = response.json()
        error = body["error"] if isinstance(body.get("error"), dict) else body
        status = error["status"] if isinstance(error.get("status"), dict) else error
        if advice := _ADVICE_BY_ERROR_CODE.get(status.get("error_code")):
            raise service.make_error(f"rejected the request with code {status['error_code']}", advice)
    return [[int(time), price] for time, price in service.parse_json(response)["prices"] if price]


COLLECTOR = CollectorSpec(
    collect_prices, KEYLESS_SERVICE, "coingecko:bitcoin", r"[a-z0-9-]{1,80}", tuple(_RANGE_LIMITS)
)
