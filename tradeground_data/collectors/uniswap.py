"""A Uniswap v2 pool's reserves, from the Sync logs of an Ethereum JSON-RPC node."""

import re
from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import Any

import httpx
import pandas as pd

from tradeground_data.collectors.collector import (
    CollectorSpec,
    FetchRequest,
    FetchResult,
    convert_to_seconds,
    convert_to_timestamp,
    fetch_in_ranges,
    select_fields,
)
from tradeground_data.collectors.etherscan import ADDRESS_PATTERN
from tradeground_data.collectors.http_client import HttpClient
from tradeground_data.collectors.service import DataService, RetryableError
from tradeground_data.readers.on_chain import KNOWN_POOLS, KNOWN_TOKENS, QUOTE_PREFERENCE, SYNC_TOPIC

ETHEREUM_NODE = DataService("ethereum", "", 10)
_INITIAL_RANGE_BLOCKS = 2000
_MAX_RANGE_BLOCKS = 10_000
_PRUNED_HISTORY_CODE = 4444
_TOKEN_SELECTORS = ("0x0dfe1681", "0xd21220a7")  # token0() and token1()
_DECIMALS_SELECTOR = "0x313ce567"
_LOG_FIELDS = ("address", "topics", "data", "blockNumber", "logIndex", "transactionHash", "blockTimestamp")
_POOLS_BY_NAME = {
    "WETH-" + next(KNOWN_TOKENS[token].symbol for token in pair if KNOWN_TOKENS[token].symbol != "WETH"): pool
    for pool, pair in KNOWN_POOLS.items()
}
_NODE_ADVICE = f"Check {ETHEREUM_NODE.url_variable}, the key in it, and the plan."


def collect_reserves(request: FetchRequest) -> FetchResult:
    client = request.client
    pool = _POOLS_BY_NAME.get(request.subject, request.subject.lower())
    tokens = [] if pool in KNOWN_POOLS else [_fetch_token(client, pool, selector) for selector in _TOKEN_SELECTORS]
    finalized_block, finalized_time = _fetch_block(client, "finalized")  # Later blocks can still be reorganized.
    result = FetchResult(request.start, min(request.end, convert_to_timestamp(finalized_time)))
    if result.end <= result.start:
        return result

    def fetch_block_time(block_number: int) -> int:
        return _fetch_block(client, hex(block_number))[1]

    start_block = bisect_left(range(finalized_block), convert_to_seconds(result.start), key=fetch_block_time)
    end_block = bisect_left(range(finalized_block), convert_to_seconds(result.end), key=fetch_block_time)
    fetch_range = partial(_fetch_sync_logs, client, pool)
    records = []
    for range_end, logs in fetch_in_ranges(
        start_block, end_block, _INITIAL_RANGE_BLOCKS, _MAX_RANGE_BLOCKS, fetch_range
    ):
        for log in logs:
            block_time = log["blockTimestamp"] or _fetch_block(client, log["blockNumber"])[1]
            records.append(log | {"blockTimestamp": block_time})
        completed_fraction = (range_end - start_block) / (end_block - start_block)
        request.report_progress(result.start + (result.end - result.start) * completed_fraction)
    for reserves in result.add_records(ETHEREUM_NODE, records, stream="pool").get("pool", ()):
        if tokens:
            _convert_raw_reserves(reserves, tokens)
    return result


def _fetch_sync_logs(client: HttpClient, pool: str, start_block: int, end_block: int) -> list[dict[str, Any]] | None:
    """Return the last Sync log of each block in [`start_block`, `end_block`), or None if the range is too wide."""

    def parse_logs(response: httpx.Response) -> list[dict[str, Any]] | None:
        logs = _parse_rpc_result(response, may_be_too_wide=end_block - start_block > 1)
        if logs is None:
            return None
        sorted_logs = sorted((log for log in logs if not log.get("removed")), key=lambda log: int(log["logIndex"], 16))
        return list({log["blockNumber"]: select_fields(log, _LOG_FIELDS) for log in sorted_logs}.values())

    log_filter = {"fromBlock": hex(start_block), "toBlock": hex(end_block - 1), "address": pool, "topics": [SYNC_TOPIC]}
    return _call_rpc(client, "eth_getLogs", [log_filter], parse_logs)


def _fetch_block(client: HttpClient, tag: str) -> tuple[int, int]:
    """Return the number and Unix time of the block `tag`."""

    def parse_block(response: httpx.Response) -> tuple[int, int]:
        block = _parse_rpc_result(response)
        if block is None:
            raise RetryableError(f"does not have block {tag}")
        return int(block["number"], 16), int(block["timestamp"], 16)

    return _call_rpc(client, "eth_getBlockByNumber", [tag, False], parse_block)


def _fetch_token(client: HttpClient, pool: str, selector: str) -> tuple[str, int]:
    """Return the symbol (or the address, for an unknown token) and the decimals of one token of `pool`."""

    def call_contract(contract: str, data: str) -> int:
        value = _call_rpc(client, "eth_call", [{"to": contract, "data": data}, "latest"], _parse_rpc_result)
        if value in (None, "0x"):
            raise ETHEREUM_NODE.make_error(
                f"finds no Uniswap v2 pool at {pool}", "Use the pair's address, not a token's."
            )
        return int(value, 16)

    address = f"0x{call_contract(pool, selector):040x}"
    return KNOWN_TOKENS.get(address) or (address, call_contract(address, _DECIMALS_SELECTOR))


def _convert_raw_reserves(reserves: pd.DataFrame, tokens: list[tuple[str, int]]) -> None:
    """Scale `reserves` by the tokens' decimals and assign base and quote, in place.

    For a pool that is not in `POOLS`, the reader returns raw integer reserves in (token0, token1) order.
    """
    amounts = reserves[["reserve_base", "reserve_quote"]].to_numpy() / [10.0**decimals for _, decimals in tokens]
    quote_ranks = [[*QUOTE_PREFERENCE, symbol].index(symbol) for symbol, _ in tokens]
    roles = ("quote", "base") if quote_ranks[0] < quote_ranks[1] else ("base", "quote")
    for token_index, role in enumerate(roles):
        reserves[f"reserve_{role}"] = amounts[:, token_index]
        reserves[role] = tokens[token_index][0]


def _call_rpc(
    client: HttpClient, method: str, params: list[Any], parse_response: Callable[[httpx.Response], Any]
) -> Any:
    body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    return client.request_path(ETHEREUM_NODE, "", parse_response, body=body)


def _parse_rpc_result(response: httpx.Response, may_be_too_wide: bool = False) -> Any:
    """Return the `result` field, or None for a reverted call. The body can hold an error under any HTTP status.

    Providers reject a wide block range with different codes, so with `may_be_too_wide` any unrecognized error is None.
    """
    if response.status_code in (401, 402, 403):
        raise ETHEREUM_NODE.make_error(f"returned HTTP {response.status_code}", _NODE_ADVICE, response.text)
    has_json_body = response.status_code != 429 and response.content.lstrip().startswith(b"{")
    body = response.json() if has_json_body and not response.is_success else ETHEREUM_NODE.parse_json(response)
    error = body.get("error")
    if not error:
        return body["result"]
    message = str(error.get("message"))
    if error.get("code") == _PRUNED_HISTORY_CODE:
        raise ETHEREUM_NODE.make_error(
            "has pruned those blocks", "Set a later --start, or use an archive node.", message
        )
    if re.search(r"\brate\b|too many requests|per second", message, re.IGNORECASE):
        raise RetryableError(message)
    if may_be_too_wide or "revert" in message:
        return None
    raise ETHEREUM_NODE.make_error("rejected the request", _NODE_ADVICE, message)


COLLECTOR = CollectorSpec(
    collect_reserves, ETHEREUM_NODE, "uniswap:WETH-USDC", "|".join([ADDRESS_PATTERN, *_POOLS_BY_NAME])
)
