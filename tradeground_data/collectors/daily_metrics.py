"""Daily series: on-chain metrics from Coin Metrics, and the Crypto Fear & Greed Index."""

from typing import Any

import httpx
import pandas as pd

from tradeground_data.collectors.collector import (
    DAY,
    CollectorSpec,
    FetchRequest,
    FetchResult,
    convert_to_timestamp,
    select_fields,
)
from tradeground_data.collectors.service import DataService, RetryableError

COIN_METRICS = DataService("coinmetrics", "https://community-api.coinmetrics.io/v4", 1.5)
FEAR_GREED = DataService("fear-greed", "https://api.alternative.me", 1)
_DEFAULT_METRICS = "TxCnt,AdrActCnt,FeeTotNtv,HashRate,CapMVRVCur"
_COMPLETION_TIME_METRIC = "AssetEODCompletionTime"
_MAX_PUBLICATION_LAG = 5 * DAY


def collect_metrics(request: FetchRequest) -> FetchResult:
    asset, _, metrics = request.subject.partition(":")
    metrics = metrics or _DEFAULT_METRICS
    first_day = request.start.ceil("D")
    last_day = request.end.ceil("D") - DAY
    params = {
        "assets": asset.lower(),
        "metrics": f"{metrics},{_COMPLETION_TIME_METRIC}",
        "frequency": "1d",
        "start_time": f"{first_day:%Y-%m-%d}",
        "end_time": f"{last_day:%Y-%m-%d}",
        "page_size": "10000",
        "paging_from": "start",
    }
    records: list[dict[str, Any]] = []
    while first_day <= last_day and params:
        page, params = request.client.request_path(
            COIN_METRICS, "/timeseries/asset-metrics", _parse_metrics_page, params=params
        )
        records += page
    # The metrics of the newest day are published one by one, and its completion time last.
    complete_days = [pd.Timestamp(record["time"]) for record in records if record.get(_COMPLETION_TIME_METRIC)]
    newest_time = max(complete_days) + DAY if complete_days else None
    result = FetchResult(request.start, request.compute_complete_end(newest_time, _MAX_PUBLICATION_LAG))
    if any(record.get(metric) for record in records for metric in metrics.split(",")):
        result.add_records(COIN_METRICS, records, stream="metrics", asset=asset.upper())
    return result


def _parse_metrics_page(response: httpx.Response) -> tuple[list[Any], dict[str, str]]:
    """Return the rows and the next page's query parameters. Following its full URL would bypass `override_url`."""
    if response.status_code in (400, 403) and response.content.startswith(b"{"):
        error = response.json()["error"]
        problem = "restricts a metric to paid plans" if error["type"] == "forbidden" else "rejected the request"
        advice = "Name a coin and free metrics, as in coinmetrics:btc:TxCnt,AdrActCnt."
        raise COIN_METRICS.make_error(problem, advice, error.get("message", ""))
    body = COIN_METRICS.parse_json(response)
    return list(body["data"]), dict(httpx.URL(body.get("next_page_url") or "").params)


def collect_fear_greed(request: FetchRequest) -> FetchResult:
    records = request.client.request_path(FEAR_GREED, "/fng/", _parse_fear_greed, params={"limit": 0, "format": "json"})
    newest_time = max((convert_to_timestamp(int(record["timestamp"])) + DAY for record in records), default=None)
    result = FetchResult(request.start, request.compute_complete_end(newest_time, _MAX_PUBLICATION_LAG))
    result.add_records(FEAR_GREED, records, stream="indices")
    return result


def _parse_fear_greed(response: httpx.Response) -> list[dict[str, Any]]:
    body = FEAR_GREED.parse_json(response)
    if error := body["metadata"]["error"]:
        raise RetryableError(str(error))
    return [select_fields(record, ("timestamp", "value", "value_classification")) for record in body["data"]]


COIN_METRICS_COLLECTOR = CollectorSpec(collect_metrics, COIN_METRICS, "coinmetrics:btc", r"\w{1,20}(:\w+(,\w+)*)?")
FEAR_GREED_COLLECTOR = CollectorSpec(collect_fear_greed, FEAR_GREED, "fear-greed", "")
