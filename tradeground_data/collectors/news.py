"""Headlines from GDELT's search API and from RSS feeds."""

import calendar
import html
import io
import json
import re
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import feedparser
import httpx
import pandas as pd

from tradeground_base.progress import log_info
from tradeground_data.collectors.collector import (
    DAY,
    HOUR,
    CollectorSpec,
    FetchRequest,
    FetchResult,
    convert_to_seconds,
    convert_to_timestamp,
    fetch_in_ranges,
)
from tradeground_data.collectors.http_client import HttpClient
from tradeground_data.collectors.service import DataService, RetryableError

GDELT = DataService("gdelt", "https://api.gdeltproject.org/api/v2", 1 / 5.5)
RSS = DataService("rss", "https://any-feed", 2)
DEFAULT_RSS_URLS = (
    "https://www.coindesk.com/arc/outboundfeeds/rss",
    "https://cointelegraph.com/rss",
    "https://decrypt.co/feed",
)
_MAX_ARTICLES_PER_CALL = 250
# GDELT ingests articles in 15-minute batches, and gives each article the timestamp of its batch.
_BATCH_DURATION = pd.Timedelta(minutes=15)
_BATCH_SECONDS = _BATCH_DURATION.seconds
# GDELT responds "Timespan is too short." to a range under an hour.
_MIN_RANGE_BATCHES = 4
_INITIAL_RANGE_BATCHES = 16
_MAX_RANGE_BATCHES = 7 * 96


def collect_gdelt(request: FetchRequest) -> FetchResult:
    result = FetchResult(request.start, min(request.end, request.now - HOUR))
    if result.end <= result.start:
        return result
    query = request.subject if "sourcelang:" in request.subject else f"{request.subject} sourcelang:english"
    start_batch = convert_to_seconds(result.start.floor(_BATCH_DURATION)) // _BATCH_SECONDS
    end_batch = convert_to_seconds(result.end.ceil(_BATCH_DURATION)) // _BATCH_SECONDS
    fetch_range = partial(_search_articles, request, query)
    ranges = fetch_in_ranges(start_batch, end_batch, _INITIAL_RANGE_BATCHES, _MAX_RANGE_BATCHES, fetch_range)
    records = []
    for range_end, articles in ranges:
        records += articles
        request.report_progress(convert_to_timestamp(range_end * _BATCH_SECONDS))
    _add_articles(result, GDELT, records)
    return result


def _search_articles(
    request: FetchRequest, query: str, start_batch: int, end_batch: int
) -> list[dict[str, Any]] | None:
    """Return the articles of the batches in [`start_batch`, `end_batch`), or None if they exceed one response."""
    # A short range is extended forward, so its own articles sort first. `start_batch` is at least an hour old.
    query_end_batch = max(end_batch, start_batch + _MIN_RANGE_BATCHES)
    # Both bounds are one second early, so that it does not matter whether GDELT treats them as inclusive.
    query_start = convert_to_timestamp(start_batch * _BATCH_SECONDS - 1)
    query_end = convert_to_timestamp(query_end_batch * _BATCH_SECONDS - 1)
    params = {
        "query": query,
        "mode": "artlist",
        "format": "json",
        "maxrecords": _MAX_ARTICLES_PER_CALL,
        "sort": "dateasc",
        "startdatetime": f"{query_start:%Y%m%d%H%M%S}",
        "enddatetime": f"{query_end:%Y%m%d%H%M%S}",
    }
    articles = request.client.request_path(GDELT, "/doc/doc", _parse_articles, params=params)
    times = [article["time"] for article in articles]
    end_seconds = end_batch * _BATCH_SECONDS
    is_complete = len(articles) < _MAX_ARTICLES_PER_CALL or (times == sorted(times) and times[-1] >= end_seconds)
    if not is_complete:
        if end_batch - start_batch > 1:
            return None
        log_info(
            f"gdelt has over {_MAX_ARTICLES_PER_CALL} articles for the 15 minutes to "
            f"{convert_to_timestamp(end_seconds):%Y-%m-%d %H:%M}. Some are lost: narrow the query."
        )
    return [article for article in articles if article["time"] < end_seconds]


def _parse_articles(response: httpx.Response) -> list[dict[str, Any]]:
    text = GDELT.read_content(response).decode(errors="replace").strip()
    if not text.startswith("{"):  # Errors arrive as plain text with HTTP 200.
        if not text or "limit requests" in text or text.startswith("<"):
            raise RetryableError(text or "the response is empty")
        raise GDELT.make_error("rejected the query", "Use a spec such as 'gdelt:(bitcoin OR ethereum)'.", text)
    try:  # Titles can contain control characters and invalid backslash escapes.
        body = json.loads(re.sub(r'(\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})|\\', r"\1", text), strict=False)
    except ValueError:
        raise RetryableError("the response is not JSON") from None
    return [
        {
            "time": convert_to_seconds(pd.Timestamp(article["seendate"])),
            "title": article["title"],
            "url": article["url"],
            "source": article.get("domain"),
        }
        for article in body.get("articles", ())
    ]


def collect_rss(request: FetchRequest) -> FetchResult:
    """Fetch a feed's current items. `available_at` is the fetch time, because feeds edit and backdate their items."""
    service = replace(RSS, default_url=request.subject)
    items = request.client.call_with_cache(service, request.subject, partial(_fetch_feed, request.client, service))
    now_seconds = convert_to_seconds(request.now.floor("s"))
    # An item with a missing or future date gets the last second of the period.
    last_second = now_seconds - 1
    records = [
        item | {"time": min(item["time"] or last_second, last_second), "available_at": now_seconds} for item in items
    ]
    result = FetchResult(request.start, request.end)
    _add_articles(result, RSS, records)
    return result


def _fetch_feed(client: HttpClient, service: DataService) -> list[dict[str, Any]]:
    host = urlsplit(service.default_url).hostname
    content = service.read_content(client.send_request(service, service.apply_override_url(service.default_url)))
    feed = feedparser.parse(io.BytesIO(content))  # feedparser may interpret bytes or a string as a URL or a path.
    if not feed.get("version"):
        raise service.make_error(
            f"found no feed at {host}", "Check the URL. The site may also block automated clients."
        )
    return [_parse_feed_entry(entry, host) for entry in feed.entries]


def _parse_feed_entry(entry: Any, host: str | None) -> dict[str, Any]:
    published_time = entry.get("published_parsed") or dict(entry).get("updated_parsed")
    return {
        "time": published_time and calendar.timegm(published_time),
        "title": _strip_html(entry.get("title", "")),
        "text": _strip_html(entry.get("summary", "")),
        "url": entry.get("link") or entry.get("id"),
        "source": host,
    }


def _strip_html(markup: str) -> str:
    return " ".join(html.unescape(re.sub(r"</?[A-Za-z][^<>]*>", " ", markup)).split())


def _add_articles(result: FetchResult, service: DataService, records: list[dict[str, Any]]) -> None:
    titled_records = [record for record in records if record["title"].strip()]
    # An explicit column stops the reader from treating midnight, or a widely shared time, as a placeholder.
    availability_column = "available_at" if service is RSS else "time"
    result.add_records(service, titled_records, stream="news", columns={"available_at": availability_column})


GDELT_COLLECTOR = CollectorSpec(
    collect_gdelt, GDELT, "gdelt:bitcoin", r"\S.{2,499}", max_history=90 * DAY, estimate_calls_per_day=lambda _: 8
)
RSS_COLLECTOR = CollectorSpec(collect_rss, RSS, "rss:https://ADDRESS", r"https?://[\w.-]+(:\d+)?([/?][!-~]*)?")
