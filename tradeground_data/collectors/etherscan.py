"""An Ethereum address's transactions, or a token's transfers, from Etherscan."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import httpx
import pandas as pd

from tradeground_data.collectors.collector import (
    SECOND,
    CollectorSpec,
    FetchRequest,
    FetchResult,
    convert_to_seconds,
    convert_to_timestamp,
)
from tradeground_data.collectors.http_client import HttpClient
from tradeground_data.collectors.service import DataService, RetryableError
from tradeground_data.readers.on_chain import KNOWN_TOKENS

ETHERSCAN = DataService("etherscan", "https://api.etherscan.io/v2", 2.5, "ETHERSCAN_API_KEY")
ADDRESS_PATTERN = r"0x[0-9a-fA-F]{40}"
_FINALITY_DELAY = pd.Timedelta(minutes=20)
_PAGE_SIZE = 1000
_CONTRACTS_BY_SYMBOL = {token.symbol: address for address, token in KNOWN_TOKENS.items()}
# Each of these tokens has some hundred thousand transfers per day.
_HIGH_VOLUME_CONTRACTS = [_CONTRACTS_BY_SYMBOL[symbol] for symbol in ("USDT", "USDC", "WETH")]
_HIGH_VOLUME_CALLS_PER_DAY = 200

TransferRecords = list[dict[str, str]]


def collect_transfers(action: str, address_parameter: str, request: FetchRequest) -> FetchResult:
    """List the rows of the API's `action`, with the subject's address in the query parameter `address_parameter`."""
    result = FetchResult(request.start, min(request.end, request.now - _FINALITY_DELAY))
    if result.end <= result.start:
        return result
    first_block = _find_block(request.client, result.start, "after")
    last_block = _find_block(request.client, result.end - SECOND, "before")
    address_filter = {address_parameter: _resolve_address(request.subject)}
    fetch_page = partial(
        _call_api, request.client, _parse_result, module="account", action=action, sort="asc", **address_filter
    )
    for rows in _fetch_complete_blocks(fetch_page, first_block, last_block):
        # A contract call's input can be megabytes long, and the reader only tests whether it is empty.
        trimmed_rows = [row | {"input": row.get("input", "")[:10]} for row in rows]
        result.add_records(ETHERSCAN, trimmed_rows, stream="transactions")
        request.report_progress(convert_to_timestamp(int(rows[-1]["timeStamp"])))
    return result


def _resolve_address(subject: str) -> str:
    return _CONTRACTS_BY_SYMBOL.get(subject, subject.lower())


def _find_block(client: HttpClient, timestamp: pd.Timestamp, closest: str) -> Any:
    """Return the number of the nearest block on the side `closest` of `timestamp`, which is "before" or "after"."""
    seconds = convert_to_seconds(timestamp)
    return _call_api(
        client, _parse_block_number, module="block", action="getblocknobytime", timestamp=seconds, closest=closest
    )


def _fetch_complete_blocks(
    fetch_page: Callable[..., Any], first_block: int, last_block: int
) -> Iterator[TransferRecords]:
    """Yield the rows of the blocks from `first_block` to `last_block` inclusive, in batches of complete blocks.

    Etherscan truncates a page silently, so the last block of each page is discarded and requested again. Overlapping
    pages cannot be deduplicated instead, because distinct transfers can have equal rows.
    """
    end_block = last_block
    while first_block <= last_block:
        rows = fetch_page(startblock=first_block, endblock=end_block, page=1, offset=_PAGE_SIZE)
        if rows is None:
            if end_block == first_block:
                raise ETHERSCAN.make_error(f"cannot list block {first_block}", "Try again later.")
            end_block = (first_block + end_block) // 2
        elif not rows:
            first_block = end_block + 1
            end_block = last_block
        elif complete_rows := [row for row in rows if row["blockNumber"] != rows[-1]["blockNumber"]]:
            yield complete_rows
            first_block = int(rows[-1]["blockNumber"])
        else:
            block = int(rows[0]["blockNumber"])
            yield _fetch_remaining_pages(fetch_page, block, rows)
            first_block = block + 1
            if end_block <= block:
                end_block = last_block


def _fetch_remaining_pages(fetch_page: Callable[..., Any], block: int, first_page: TransferRecords) -> TransferRecords:
    """Return all rows of `block`, whose rows fill `first_page`."""
    page_size = len(first_page)
    rows = list(first_page)
    while True:
        page = fetch_page(startblock=block, endblock=block, page=len(rows) // page_size + 1, offset=page_size)
        if page is None:
            raise ETHERSCAN.make_error(f"cannot list block {block}", "Try again later.")
        rows += page
        if len(page) != page_size:
            return rows


def _call_api(client: HttpClient, parse_response: Callable[[httpx.Response], Any], **params: object) -> Any:
    credentials = {"params": {"apikey": ETHERSCAN.api_key}}
    return client.request_path(
        ETHERSCAN, "/api", parse_response, params={"chainid": 1, **params}, credentials=credentials
    )


def _parse_block_number(response: httpx.Response) -> int:
    block_number = _parse_result(response)
    if block_number is None:
        raise RetryableError("the block lookup timed out")
    return int(block_number)


def _parse_result(response: httpx.Response) -> Any:
    """Return the `result` field, or None if the query timed out. Errors arrive as HTTP 200, with varying text."""
    body = ETHERSCAN.parse_json(response)
    if body["status"] == "1" or body["result"] == []:
        return body["result"]
    message = f"{body['message']}: {body['result']}"
    lowercase_message = message.lower()
    if "timeout" in lowercase_message:
        return None
    if "daily" in lowercase_message:
        raise ETHERSCAN.make_error("reached the plan's daily call limit", "Repeat the command tomorrow.", message)
    if "rate limit" in lowercase_message:
        raise RetryableError(message)
    advice = "Check the period and the plan."
    if "key" in lowercase_message:
        advice = f"Check the key in {ETHERSCAN.key_variable}."
    raise ETHERSCAN.make_error("rejected the request", advice, message)


def _estimate_token_calls_per_day(subject: str) -> float:
    return _HIGH_VOLUME_CALLS_PER_DAY if _resolve_address(subject) in _HIGH_VOLUME_CONTRACTS else 0


ADDRESS_COLLECTOR = CollectorSpec(
    partial(collect_transfers, "txlist", "address"), ETHERSCAN, "etherscan:0xADDRESS", ADDRESS_PATTERN
)
TOKEN_COLLECTOR = CollectorSpec(
    partial(collect_transfers, "tokentx", "contractaddress"),
    ETHERSCAN,
    "etherscan-token:USDT",
    "|".join([ADDRESS_PATTERN, *_CONTRACTS_BY_SYMBOL]),
    estimate_calls_per_day=_estimate_token_calls_per_day,
)
