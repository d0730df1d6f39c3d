"""Posts from X's search API. X charges per post, so each call's maximum cost is reserved from `max_cost` first."""

from functools import partial
from typing import Any

import pandas as pd

from tradeground_base.progress import log_info
from tradeground_data.collectors.collector import DAY, SECOND, CollectorSpec, FetchRequest, FetchResult, select_fields
from tradeground_data.collectors.service import ConnectError, DataService

X_API = DataService("x", "https://api.x.com", 0.5, "X_BEARER_TOKEN")
DOLLARS_PER_POST = 0.005
_MIN_PAGE_SIZE = 10
_MAX_PAGE_SIZE = 100
_RECENT_SEARCH_MAX_AGE = 7 * DAY - 600 * SECOND
_INDEXING_DELAY = 30 * SECOND
_BILLED_COUNT_CACHE_KEY = "posts paid for"


class _CostLimitError(Exception):
    """The remainder of `max_cost` does not cover the minimum page size."""


def collect_posts(request: FetchRequest) -> FetchResult:
    """Fetch posts, newest first. At `max_cost`, return those so far and leave the older period for a later fetch."""
    result = FetchResult(request.start.ceil("s"), min(request.end, request.now - _INDEXING_DELAY).floor("s"))
    params = {
        "query": request.subject,
        "tweet.fields": "created_at,public_metrics,author_id",
        "start_time": f"{result.start:%Y-%m-%dT%H:%M:%SZ}",
        "end_time": f"{result.end:%Y-%m-%dT%H:%M:%SZ}",
    }
    posts: list[dict[str, Any]] = []
    has_next_page = result.start < result.end
    while has_next_page:
        try:
            page = request.client.call_with_cache(X_API, params, partial(_fetch_page, request, result.start, params))
        except _CostLimitError:
            result.start = pd.Timestamp(posts[-1]["created_at"]).floor("s") + SECOND if posts else result.end
            log_info(f"x reached --max-cost {request.max_cost:g}. Its posts before {result.start} are not fetched.")
            break
        posts += page["posts"]
        params = params | {"next_token": page["next"]}
        has_next_page = bool(page["next"])
    result.add_records(X_API, posts, stream="posts")
    return result


def _fetch_page(request: FetchRequest, start: pd.Timestamp, params: dict[str, str]) -> dict[str, Any]:
    client = request.client
    record_billed_count = partial(client.response_cache.set_value, _BILLED_COUNT_CACHE_KEY)
    billed_count = client.response_cache.get_value(_BILLED_COUNT_CACHE_KEY, 0)
    max_post_count = int(round((request.max_cost or 0) / DOLLARS_PER_POST, 6))
    page_size = min(_MAX_PAGE_SIZE, max_post_count - billed_count)
    if page_size < _MIN_PAGE_SIZE:
        raise _CostLimitError
    endpoint = "recent" if start > client.get_current_time() - _RECENT_SEARCH_MAX_AGE else "all"
    url = f"{X_API.url}/2/tweets/search/{endpoint}"

    # Reserve a full page first: if the response is lost or the process is killed, X may still charge for it.
    record_billed_count(billed_count + page_size)
    try:
        headers = {"Authorization": f"Bearer {X_API.api_key}"}
        response = client.send_request(X_API, url, params | {"max_results": page_size}, headers)
    except ConnectError:
        record_billed_count(billed_count)
        raise
    if not response.is_success:
        record_billed_count(billed_count)
    if response.status_code == 429 and b"usage-capped" in response.content:
        raise X_API.make_error("reached the plan's post limit", "Raise that limit, or wait for the next month.")
    body = X_API.parse_json(response)
    if "meta" not in body:
        raise X_API.make_error("rejected the request", "Check the query.", body["errors"])
    posts = body.get("data", [])
    record_billed_count(billed_count + len(posts))

    # Engagement counts are as of the download time, not the posting time.
    collected_at = client.get_current_time().isoformat(timespec="microseconds")
    records = [_flatten_post(post) | {"collected_at": collected_at} for post in posts]
    return {"posts": records, "next": body["meta"].get("next_token")}


def _flatten_post(post: dict[str, Any]) -> dict[str, Any]:
    counts = post.get("public_metrics", {})
    return {
        "created_at": post["created_at"],
        **select_fields(post, ("id", "text", "author_id")),
        **select_fields(counts, ("like_count", "reply_count")),
        "repost_count": counts.get("repost_count", counts.get("retweet_count")),
    }


COLLECTOR = CollectorSpec(collect_posts, X_API, "x:QUERY", r"\S.{0,1023}", is_paid=True)
