"""Mock Coin Metrics, Fear & Greed, X, GDELT and RSS services."""

import json
import time
from email.utils import formatdate
from urllib.parse import urlencode

from tests.support.services.prices import DAY, HOUR, parse_epoch_seconds, round_up

DATA_START = parse_epoch_seconds("2024-06-20")


def format_time(second, time_format="%Y-%m-%dT%H:%M:%S.000Z"):
    return time.strftime(time_format, time.gmtime(second))


def list_times(start, end, step):
    return range(round_up(max(start, DATA_START), step), int(end), step)


class MockCoinMetrics:
    """A day is complete 4 hours after its end, and has null metrics before that."""

    def __call__(self, call):
        query = call.query
        if "TxTfrValAdjUSD" in query["metrics"]:
            return 403, {"error": {"type": "forbidden", "message": "Requested metric is not available."}}
        days = list_times(
            parse_epoch_seconds(query["start_time"]),
            min(parse_epoch_seconds(query["end_time"]) + 1, call.now - DAY),
            DAY,
        )
        days = days if query.get("paging_from") == "start" else days[::-1]
        first = int(query.get("next_page_token", 0))
        rows = [self._make_row(query["assets"], day, call.now >= day + 28 * HOUR) for day in days[first : first + 2]]
        next_page_url = "https://community-api.coinmetrics.io/v4/timeseries/asset-metrics?"
        next_page_url += urlencode(query | {"next_page_token": first + 2})
        return {"data": rows} | ({"next_page_url": next_page_url} if first + 2 < len(days) else {})

    def _make_row(self, asset, day, is_complete):
        row = {"asset": asset, "time": format_time(day, "%Y-%m-%dT00:00:00.000000000Z"), "TxCnt": str(day // DAY)}
        delayed_metrics = {"AdrActCnt": "700000.5", "AssetEODCompletionTime": str(day + 28 * HOUR)}
        return row | {"HashRate": None} | (delayed_metrics if is_complete else dict.fromkeys(delayed_metrics))


class MockFearGreed:
    def __call__(self, call):
        days = list_times(0, call.now, DAY)[::-1][: int(call.query.get("limit", 1)) or None]
        rows = [{"value": str(day // DAY % 100), "value_classification": "Fear", "timestamp": str(day)} for day in days]
        rows[0]["time_until_update"] = "3600"
        return {"name": "Fear and Greed Index", "data": rows, "metadata": {"error": None}}


class MockXApi:
    """One post every 20 minutes. `billed_count` is the number of posts served."""

    def __init__(self, token):
        self.token = token
        self.billed_count = 0

    def __call__(self, call):
        query = call.query
        count = int(call.query["max_results"])
        if call.headers.get("authorization") != f"Bearer {self.token}":
            return 401, {"title": "Unauthorized", "detail": call.headers.get("authorization")}
        start = parse_epoch_seconds(query["start_time"][:-1])
        end = parse_epoch_seconds(query["end_time"][:-1])
        if not 10 <= count <= 100 or end > call.now - 10 or ("recent" in call.path and start < call.now - 7 * DAY):
            return 400, {"title": "Invalid Request"}
        remaining_times = list_times(start - 60, int(query.get("next_token", end)) - 60, 1200)[::-1]
        posts = [self._make_post(second + 60) for second in remaining_times[:count]]
        self.billed_count += len(posts)
        pagination = {"next_token": str(remaining_times[count - 1] + 60)} if len(remaining_times) > count else {}
        return ({"data": posts} if posts else {}) | {"meta": {"result_count": len(posts), **pagination}}

    def _make_post(self, second):
        counts = {"retweet_count" if second % 2400 == 60 else "repost_count": 1, "reply_count": 2, "like_count": 4}
        post = {"id": f"177000000{second}", "text": "gm", "author_id": "12"}
        return post | {"created_at": format_time(second), "public_metrics": counts}


class MockGdelt:
    """Articles arrive in batches. Both query bounds are inclusive, and a range must span at least an hour."""

    def __init__(self):
        self.batch_interval = HOUR
        self.batch_size = 1

    def __call__(self, call):
        query = call.query
        if " OR " in query["query"] and "(" not in query["query"]:
            return "Queries containing OR'd terms must be surrounded by ()."
        if parse_epoch_seconds(query["enddatetime"]) - parse_epoch_seconds(query["startdatetime"]) < HOUR:
            return "Timespan is too short."
        if parse_epoch_seconds(query["enddatetime"]) > call.now:
            return "Invalid query end date."
        batch_times = list_times(
            parse_epoch_seconds(query["startdatetime"]),
            parse_epoch_seconds(query["enddatetime"]) + 1,
            self.batch_interval,
        )
        articles = [
            {"url": f"https://n.example/{second}/{index}", "title": f"Story {second} {index} BROKEN"}
            | {"seendate": format_time(second, "%Y%m%dT%H%M%SZ"), "domain": "n.example", "language": "English"}
            for second in (batch_times if query.get("sort") == "dateasc" else reversed(batch_times))
            for index in range(self.batch_size)
        ][: min(int(query.get("maxrecords", 75)), 250)]
        return json.dumps({"articles": articles} if articles else {}).replace("BROKEN", "it\\'s\x0b here")


class MockRssFeeds:
    """Each feed lists its last five items, one every three hours."""

    def __init__(self):
        self.title = "AT&amp;T buys"

    def __call__(self, call):
        items = "".join(
            f"<item><title>{self.title} {second} {len(call.path)}</title><pubDate>{formatdate(second)}</pubDate>"
            f"<link>https://n.example{call.path}/{second}</link>"
            "<description><![CDATA[<p>Up <b>5%</b> &amp; more<script>x()</script></p>]]></description></item>"
            for second in list_times(0, call.now, 3 * HOUR)[-5:]
        )
        return f'<?xml version="1.0"?><rss version="2.0"><channel><title>News</title>{items}</channel></rss>'
