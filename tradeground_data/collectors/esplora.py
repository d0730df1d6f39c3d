"""Bitcoin transactions from an Esplora server, of every block or of every n-th block."""

from bisect import bisect_left
from collections.abc import Iterator
from typing import Any

import httpx

from tradeground_data.collectors.collector import (
    HOUR,
    CollectorSpec,
    FetchRequest,
    FetchResult,
    convert_to_seconds,
    convert_to_timestamp,
    select_fields,
)
from tradeground_data.collectors.http_client import HttpClient
from tradeground_data.collectors.service import DataService, RetryableError

ESPLORA = DataService("esplora", "https://blockstream.info/api", 700 / 3600)
_TRANSACTIONS_PER_PAGE = 25
_BLOCKS_PER_PAGE = 10
_BLOCKS_PER_DAY = 144
_CALLS_PER_BLOCK = 120
_MEDIAN_TIME_BLOCKS = 11
_MAX_TIMESTAMP_LEAD = 3 * HOUR
_BLOCK_FIELDS = ("id", "height", "timestamp", "mediantime", "tx_count")

BlockHeader = dict[str, Any]


def collect_transactions(request: FetchRequest) -> FetchResult:
    """Find the blocks of the period by binary search on their median time past, and fetch their transactions.

    Block timestamps are not monotonic. The median of the last 11 is, and no later block's timestamp precedes it.
    """
    client = request.client
    tip_height = client.request_path(
        ESPLORA, "/blocks/tip/height", lambda response: int(ESPLORA.read_content(response))
    )

    def fetch_median_time(height: int) -> int:
        return int(_fetch_block_page(client, height)[0]["mediantime"])

    # Ending at the tip's median time also gives the last included block about six confirmations.
    result = FetchResult(request.start, min(request.end, convert_to_timestamp(fetch_median_time(tip_height))))
    if result.end <= result.start:
        return result
    start_seconds = convert_to_seconds(result.start)
    end_seconds = convert_to_seconds(result.end)
    heights = range(tip_height)
    min_height = bisect_left(heights, convert_to_seconds(result.start - _MAX_TIMESTAMP_LEAD), key=fetch_median_time)
    max_height = bisect_left(heights, end_seconds, key=fetch_median_time)
    min_height = max(min_height - _MEDIAN_TIME_BLOCKS, 0)
    for block in _fetch_blocks(client, min_height, max_height, _parse_stride(request.subject)):
        if start_seconds <= block["timestamp"] < end_seconds:
            transactions = []
            for offset in range(0, block["tx_count"], _TRANSACTIONS_PER_PAGE):
                transactions += _fetch_transaction_page(client, block, offset)
            result.add_records(ESPLORA, transactions, stream="transactions")
            request.report_progress(convert_to_timestamp(block["timestamp"]))
    return result


def _parse_stride(subject: str) -> int:
    return int(subject or 1)


def _fetch_blocks(client: HttpClient, min_height: int, max_height: int, stride: int) -> Iterator[BlockHeader]:
    """Yield the blocks whose height is a multiple of `stride`, so that the sample is independent of `min_height`."""
    blocks_by_height: dict[int, BlockHeader] = {}
    first_height = min_height + -min_height % stride
    for height in range(first_height, max_height + 1, stride):
        if height not in blocks_by_height:
            page = _fetch_block_page(client, min(height + _BLOCKS_PER_PAGE - 1, max_height))
            blocks_by_height = {block["height"]: block for block in page}
        yield blocks_by_height.get(height) or _fetch_block_page(client, height)[0]


def _fetch_block_page(client: HttpClient, height: int) -> list[BlockHeader]:
    """Return the block at `height` and its predecessors on the same page, in descending order."""

    def parse_page(response: httpx.Response) -> list[BlockHeader]:
        blocks = [{name: block[name] for name in _BLOCK_FIELDS} for block in ESPLORA.parse_json(response)]
        if not blocks:
            raise RetryableError(f"does not have block {height}")
        return blocks

    return list(client.request_path(ESPLORA, f"/blocks/{height}", parse_page))


def _fetch_transaction_page(client: HttpClient, block: BlockHeader, offset: int) -> list[dict[str, Any]]:
    def parse_output(output: dict[str, Any] | None) -> dict[str, Any]:
        return select_fields(output or {}, ("scriptpubkey_address", "value"))

    def parse_page(response: httpx.Response) -> list[dict[str, Any]]:
        page = ESPLORA.parse_json(response)
        expected_count = min(_TRANSACTIONS_PER_PAGE, block["tx_count"] - offset)
        if len(page) != expected_count:
            raise RetryableError(f"sent {len(page)} transactions of block {block['height']}, expected {expected_count}")
        return [
            {
                "txid": transaction["txid"],
                "block_time": block["timestamp"],
                "vin": [parse_output(spend["prevout"]) for spend in transaction["vin"] if not spend.get("is_coinbase")],
                "vout": [parse_output(output) for output in transaction["vout"]],
            }
            for transaction in page
        ]

    return list(client.request_path(ESPLORA, f"/block/{block['id']}/txs/{offset}", parse_page))


COLLECTOR = CollectorSpec(
    collect_transactions,
    ESPLORA,
    "esplora, or esplora:100 for every 100th block",
    r"([1-9]\d{0,5})?",
    estimate_calls_per_day=lambda subject: _BLOCKS_PER_DAY * _CALLS_PER_BLOCK / _parse_stride(subject),
    call_reduction_advice="Use the daily totals of coinmetrics:btc, a sample of blocks such as esplora:1000, or your "
    f"own node in {ESPLORA.url_variable} with --rate esplora=100",
)
