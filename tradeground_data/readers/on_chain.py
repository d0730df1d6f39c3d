"""Read Ethereum and Bitcoin transactions and logs into the `transactions` and `pool` streams."""

import json
import re
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tradeground_base.array_types import Float64Array
from tradeground_base.errors import UserError
from tradeground_data.bars import DAY
from tradeground_data.readers.cells import MISSING_VALUES
from tradeground_data.readers.columns import find_by_alias, normalize_name
from tradeground_data.readers.table import RawTable


class TokenMetadata(NamedTuple):
    symbol: str
    decimals: int


_WETH = "0xc02aaa39b223fe8d0a0e5c4f27ead9083c756cc2"
_USDT = "0xdac17f958d2ee523a2206206994597c13d831ec7"
_USDC = "0xa0b86991c6218b36c1d19d4a2e9eb0ce3606eb48"

# Ethereum tokens are keyed by contract address, because any contract can copy a symbol.
KNOWN_TOKENS = {
    _WETH: TokenMetadata("WETH", 18),
    _USDT: TokenMetadata("USDT", 6),
    _USDC: TokenMetadata("USDC", 6),
    "0x6b175474e89094c44da98b954eedeac495271d0f": TokenMetadata("DAI", 18),
    "0x2260fac5e5542a773aa44fbcfedf7c193bc2c599": TokenMetadata("WBTC", 8),
}
# The token of a pool that comes first here is its quote currency.
QUOTE_PREFERENCE = ("USDT", "USDC", "DAI", "WETH")
# The addresses of token 0 and token 1 of Uniswap v2 pools.
KNOWN_POOLS = {
    "0xb4e16d0168e52d35cacd2c6185b44281ec28c9dc": (_USDC, _WETH),
    "0x0d4a11d5eeaac28ec3f61d100daf4d40471f1852": (_WETH, _USDT),
}


SYNC_TOPIC = "0x1c411e9a96e071241c2f21f7726b17ae89e3cab4c78be50e062b03a9fffbbad1"
TRANSFER_TOPIC = "0xddf252ad1be2c89b69c2b068fc378daa952ba7f163c4a11628f55a4df523b3ef"
# A block's timestamp precedes its propagation, so its rows become available one mean block time later.
ETHEREUM_DELAY = np.timedelta64(12, "s")
BITCOIN_DELAY = np.timedelta64(10, "m")
_WEI_PER_ETH = 1e18
_SATOSHIS_PER_BTC = 1e8
_WORD_HEX_DIGITS = 64
_FIAT_COLUMN = re.compile(r"[(\uff08](usd|eur|gbp|[$€£])[)\uff09]\s*$", re.IGNORECASE)
# An explorer's export has a column for each direction, named after the chain's coin: Value_IN(ETH).
_DIRECTED_COLUMN = re.compile(r"value[ _]?(?:in|out) ?(?:[(\uff08](\w+)[)\uff09])?", re.IGNORECASE)
_FEE_COLUMN = re.compile(r"txn ?fee ?[(\uff08]\w+[)\uff09]", re.IGNORECASE)
_TRUE_PATTERN = r"1(\.0*)?|0x0*1|true|yes"
_FALSE_PATTERN = r"0(\.0*)?|0x0+|false|no"
_SUCCESS_PATTERN = r"success(ful)?|succeeded|ok|confirmed|completed?|finalized"
_FAILURE_PATTERN = r"(error|fail|revert|dropped|cancel|reject|pending|out of gas).*"

_Utxo = tuple[str | None, int | None]
"""A Bitcoin input or output: its address and its value in satoshis."""


def read_transactions(table: RawTable) -> dict[str, pd.DataFrame]:
    """Return the rows of `table` by stream. Only event logs also produce a `pool` stream."""
    if table.has_fields("topics"):
        return _read_logs(table)
    if table.has_fields("outputs"):
        return {"transactions": _read_bitcoin_transactions(table)}
    table = _drop_fiat_columns(table)
    identifiers = {field: _read_addresses(table, field) for field in ("hash", "sender", "receiver")}
    table.raise_if_invalid(identifiers["hash"].isna(), table.require_column("hash"), "is empty.")
    has_failed = _mark_failures(table)
    is_token = table.has_fields("decimals") or bool(find_by_alias(table.column_names, ["tokenaddress"]))
    is_in_wei = table.has_fields("value") and (table.has_fields("gas_price") or table.has_fields("is_error"))
    if table.has_fields("amount") or not table.has_fields("value") or not (is_token or is_in_wei):
        return {"transactions": _read_whole_token_transfers(table, identifiers, has_failed)}
    value_name = table.require_column("value")
    raw_amount = _read_integers(table, value_name)
    problem = f"is not an integer in the smallest unit. If it counts whole tokens, add --column 'amount={value_name}'."
    table.raise_if_invalid(raw_amount % 1 > 0, value_name, problem)
    table.raise_if_invalid(raw_amount < 0, value_name, "is negative.")
    raw_amount = np.where(has_failed, 0, raw_amount)
    if is_token:
        decimals = table.read_numbers(table.find_column("decimals"))
        is_invalid = (decimals < 0) | (decimals > 255) | (decimals % 1 > 0)
        table.raise_if_invalid(is_invalid, table.find_column("decimals") or "", "is not an integer from 0 to 255.")
        token_columns = _build_token_columns(_read_addresses(table, "contract"), raw_amount, decimals)
        token_columns["token"] = _identify_tokens(table)
        return {"transactions": _build_transaction_rows(table, ETHEREUM_DELAY, **identifiers, **token_columns)}
    is_contract_call = (table.read_texts(table.find_column("input")).fillna("0x") != "0x") | identifiers[
        "receiver"
    ].isna()
    rows = _build_transaction_rows(
        table,
        ETHEREUM_DELAY,
        **identifiers,
        token=table.config.asset or "ETH",
        amount=raw_amount / _WEI_PER_ETH,
        gas=_compute_gas_fees(table),
        kind=np.where(is_contract_call, "contract", "regular"),
    )
    return {"transactions": rows}


def _drop_fiat_columns(table: RawTable) -> RawTable:
    """Drop columns such as `TxnFee(USD)`, which would otherwise match the alias of the same field in tokens."""
    selected_names = table.config.columns.values()
    indices = [
        index
        for index, name in enumerate(table.column_names)
        if name in selected_names or not _FIAT_COLUMN.search(name)
    ]
    return replace(table, data=table.data.select(indices))


def _mark_failures(table: RawTable) -> np.ndarray:
    """Return the mask of failed transactions, according to every status column that `table` has."""
    error_name = find_by_alias(table.column_names, ["errcode", "error"])
    errors = table.read_texts(error_name).str.lower().fillna("0")
    has_failed = ~(errors.str.fullmatch(_FALSE_PATTERN) | errors.isin(MISSING_VALUES)).to_numpy(bool)
    # Beside ErrCode, Etherscan's numeric Status is an error flag. Elsewhere, 1 means success.
    has_error_codes = error_name is not None and normalize_name(error_name) == "errcode"
    for name, is_error_flag in (
        (table.find_column("is_error"), True),
        (table.find_column("succeeded") or find_by_alias(table.column_names, ["success"]), False),
        (find_by_alias(table.column_names, ["status", "txstatus", "transactionstatus"]), has_error_codes),
    ):
        if name is None:
            continue
        status = table.read_texts(name).str.lower().fillna("")
        failure_flag = _TRUE_PATTERN if is_error_flag else _FALSE_PATTERN
        success_flag = _FALSE_PATTERN if is_error_flag else _TRUE_PATTERN
        is_failure = status.str.fullmatch(f"{failure_flag}|{_FAILURE_PATTERN}").to_numpy(bool)
        is_success = (
            status.str.fullmatch(f"{success_flag}|{_SUCCESS_PATTERN}") | status.isin(MISSING_VALUES)
        ).to_numpy(bool)
        table.raise_if_invalid(~is_failure & ~is_success, name, "is not a known status. Write success or failed.")
        has_failed |= is_failure
    return has_failed


def _identify_tokens(table: RawTable) -> pd.Series:
    """Return each row's token. A contract address takes precedence over the symbol, which any contract can copy."""
    symbols = table.read_texts(table.find_column("token")).fillna(table.config.asset or "")
    contracts = _read_addresses(table, "contract")
    tokens = contracts.replace({address: token.symbol for address, token in KNOWN_TOKENS.items()}).fillna(symbols)
    if (tokens == "").any():
        raise UserError(f"{table.file} has a row without a token. Add --asset with the token's symbol, such as ETH.")
    return tokens


def _compute_gas_fees(table: RawTable) -> Float64Array:
    return (
        _read_integers(table, table.find_column("gas_used"))
        * _read_integers(table, table.find_column("gas_price"))
        / _WEI_PER_ETH
    )


def _read_addresses(table: RawTable, field: str) -> pd.Series:
    """Return the addresses in `field`, with hexadecimal ones in lower case. Base58 addresses are case-sensitive."""
    text = table.read_texts(table.find_column(field))
    return text.mask(text.str.startswith(("0x", "0X")), text.str.lower())


def _build_transaction_rows(table: RawTable, delay: np.timedelta64, **values: Any) -> pd.DataFrame:
    """Return `transactions` rows that become available `delay` after their time, or a day after a date."""
    timestamps = table.timestamps
    rows = table.build_stream_rows(
        timestamps.utc, timestamps.utc + np.where(timestamps.is_date_only, DAY, delay), **values
    )
    # A transaction can contain identical transfers. Numbering them keeps each one, and a re-import still adds no rows.
    identical_transfers = rows.groupby(["hash", "sender", "receiver", "token", "amount"], dropna=False)
    return rows.assign(occurrence=identical_transfers.cumcount())


def _build_token_columns(contracts: pd.Series, raw_amount: Float64Array, decimals: Float64Array) -> dict[str, Any]:
    """Return the columns of token transfers. An unknown token is named by its address.

    `amount` is NaN where the token's decimals are unknown.
    """
    known_decimals = contracts.map({address: token.decimals for address, token in KNOWN_TOKENS.items()}).to_numpy(float)
    return {
        "token": contracts.replace({address: token.symbol for address, token in KNOWN_TOKENS.items()}),
        "amount": raw_amount / 10 ** np.where(np.isnan(decimals), known_decimals, decimals),
        "gas": np.nan,  # the fee belongs to the transaction, which can contain many transfers
        "kind": "contract",
        "raw_amount": raw_amount,
    }


def _read_whole_token_transfers(
    table: RawTable, identifiers: dict[str, pd.Series], has_failed: np.ndarray
) -> pd.DataFrame:
    """Read a table whose amounts are in whole tokens, such as a block explorer's CSV export."""
    direction_matches = [match for name in table.column_names if (match := _DIRECTED_COLUMN.fullmatch(name))]
    if direction_matches and "amount" not in table.config.columns:
        # A transfer to oneself fills both columns. The contract of such a row is one that it created, not a token.
        amount = np.fmax.reduce([table.read_numbers(match.string) for match in direction_matches])
        native_coin = (direction_matches[0][1] or "ETH").upper()
        token = table.read_texts(table.find_column("token")).fillna(table.config.asset or native_coin)
    else:
        amount = table.read_numbers(_find_amount_name(table))
        token = _identify_tokens(table)
    fee_name = table.find_column("fee") or next(filter(_FEE_COLUMN.fullmatch, table.column_names), None)
    if fee_name is None and table.has_fields("gas_price"):  # `gas` is then a count of gas units
        gas = _compute_gas_fees(table)
    else:
        gas = table.read_numbers(fee_name or table.find_column("gas"))
    kind = table.read_texts(table.find_column("kind"))
    has_block_times = bool(direction_matches) or table.has_fields("block") or table.has_fields("contract")
    return _build_transaction_rows(
        table,
        ETHEREUM_DELAY if has_block_times else np.timedelta64(0, "s"),
        **identifiers,
        token=token,
        amount=np.where(has_failed, 0, amount),
        gas=gas,
        kind=np.where(kind.str.contains("contract", case=False), "contract", "regular"),
    )


def _find_amount_name(table: RawTable) -> str:
    if not table.has_fields("amount") and (name := table.find_column("value")):
        raise UserError(
            f"{table.file} gives no unit for {name!r}. If it counts whole tokens, add --column 'amount={name}'. "
            "If it counts the smallest unit, such as wei, add a decimals column."
        )
    return table.require_column("amount")


def _read_bitcoin_transactions(table: RawTable) -> pd.DataFrame:
    """Read Bitcoin transactions. The sender is the first input and the receiver is the largest output.

    The amount includes change outputs.
    """
    inputs = _read_utxos(table, table.require_column("inputs"))
    outputs = _read_utxos(table, table.require_column("outputs"))
    input_total = _sum_utxo_values(inputs)
    amount = _sum_utxo_values(outputs)
    # The fee column is not used: exports that omit input values fill it with the negated sum of the outputs.
    fee = np.where([bool(utxos) for utxos in inputs], input_total - amount, 0)
    receivers = [max(utxos, key=lambda utxo: utxo[1] or 0, default=[None])[0] for utxos in outputs]
    return _build_transaction_rows(
        table,
        BITCOIN_DELAY,
        hash=table.read_texts(table.require_column("hash")),
        sender=pd.Series([utxos[0][0] if utxos else None for utxos in inputs], dtype=str),
        receiver=pd.Series(receivers, dtype=str),
        token=table.config.asset or "BTC",
        amount=amount / _SATOSHIS_PER_BTC,
        gas=fee / _SATOSHIS_PER_BTC,
        kind="regular",
        inputs=list(map(json.dumps, inputs)),
        outputs=list(map(json.dumps, outputs)),
    )


def _sum_utxo_values(utxo_lists: list[list[_Utxo]]) -> Float64Array:
    """Return each transaction's total in satoshis, NaN if a value is missing."""
    return np.array([np.array([value for _, value in utxos], float).sum() for utxos in utxo_lists])


def _read_utxos(table: RawTable, name: str) -> list[list[_Utxo]]:
    """Return each transaction's inputs or outputs from column `name`, in bitcoin-etl or Esplora format."""
    utxo_lists = []
    for row_index, cell in enumerate(table.read_texts(name).fillna("[]")):
        try:
            utxo_lists.append([_parse_utxo(entry) for entry in json.loads(cell) if not entry.get("is_coinbase")])
        except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
            table.raise_if_invalid(
                np.arange(len(table)) == row_index, name, "is not a list of addresses and values in satoshis."
            )
    return utxo_lists


def _parse_utxo(entry: dict[str, Any]) -> _Utxo:
    entry = entry.get("prevout") or entry
    address = entry.get("scriptpubkey_address") or next(iter(entry.get("addresses") or []), None)
    value = entry.get("value")
    if not isinstance(address, str | None) or not (value is None or 0 <= float(value) == int(value) < 2**63):
        raise ValueError(f"expected an address and an integer (got {address!r} and {value!r})")
    return address, None if value is None else int(value)


def _read_logs(table: RawTable) -> dict[str, pd.DataFrame]:
    """Read ERC-20 transfers and Uniswap v2 reserves from event logs. Other logs are ignored."""
    removed_flags = table.read_texts(find_by_alias(table.column_names, ["removed"])).str.lower().fillna("")
    table = table.filter_rows(~removed_flags.str.fullmatch(_TRUE_PATTERN).to_numpy(bool))
    topics = table.read_texts(table.find_column("topics")).fillna("").str.lower().str.findall(r"0x[0-9a-f]{64}")
    data = table.read_texts(table.require_column("data")).fillna("")
    # An NFT's transfer has the same first topic and a fourth one.
    is_transfer = np.array([len(log_topics) == 3 and log_topics[0] == TRANSFER_TOPIC for log_topics in topics], bool)
    is_transfer &= data.str.fullmatch(f"0x[0-9a-fA-F]{{{_WORD_HEX_DIGITS}}}").to_numpy()
    is_sync = np.array([log_topics == [SYNC_TOPIC] for log_topics in topics], bool)
    is_sync &= data.str.fullmatch(f"0x[0-9a-fA-F]{{{2 * _WORD_HEX_DIGITS}}}").to_numpy()

    address_name = table.require_column("address")
    table.raise_if_invalid((is_transfer | is_sync) & table.read_texts(address_name).isna(), address_name, "is empty.")

    transfer_logs = table.filter_rows(is_transfer)
    sender = pd.Series(["0x" + log_topics[1][-40:] for log_topics in topics[is_transfer]], dtype=str)
    receiver = pd.Series(["0x" + log_topics[2][-40:] for log_topics in topics[is_transfer]], dtype=str)
    contract = _read_addresses(transfer_logs, "address")
    token_columns = _build_token_columns(
        contract, _decode_words(data[is_transfer], 0), transfer_logs.read_numbers(None)
    )
    transfers = _build_transaction_rows(
        transfer_logs,
        ETHEREUM_DELAY,
        hash=_read_addresses(transfer_logs, "hash"),
        sender=sender,
        receiver=receiver,
        **token_columns,
    )
    # An address that transfers exactly two tokens is assumed to be their pool.
    contracts_by_address = pd.concat([contract, contract]).groupby(pd.concat([sender, receiver]).to_numpy()).unique()
    pairs = {
        pool: tuple(sorted(addresses)) for pool, addresses in contracts_by_address.items() if len(addresses) == 2
    } | KNOWN_POOLS
    return {"transactions": transfers, "pool": _read_sync_logs(table.filter_rows(is_sync), data[is_sync], pairs)}


def _decode_words(data: pd.Series, word_index: int) -> Float64Array:
    """Return the 256-bit unsigned integer at `word_index` in each log's hexadecimal `data`."""
    start = len("0x") + word_index * _WORD_HEX_DIGITS
    return np.array([int(cell[start : start + _WORD_HEX_DIGITS], 16) for cell in data], float)


def _read_integers(table: RawTable, name: str | None) -> Float64Array:
    """Return column `name` as floats. JSON-RPC responses are hexadecimal, and exports are decimal."""
    text = table.read_texts(name)
    if text.str.fullmatch("0x[0-9a-fA-F]{1,64}").all():
        return np.array([int(cell, 16) for cell in text], float)
    return table.read_numbers(name)


def _read_sync_logs(table: RawTable, data: pd.Series, pairs: dict[str, tuple[str, ...]]) -> pd.DataFrame:
    """Return each pool's reserves at the end of each block. `pairs` maps a pool to its two token addresses.

    The reserves of a token with unknown decimals stay in its smallest unit.
    """
    pool = _read_addresses(table, "address")
    reserves = np.column_stack([_decode_words(data, 0), _decode_words(data, 1)])  # (logs, 2)
    symbols = np.full(reserves.shape, None)  # (logs, 2)
    for address, row_indices in pool.groupby(pool).indices.items():
        for token_index, token_address in enumerate(pairs.get(str(address), ())):  # token 0 has the lower address
            symbol, decimals = KNOWN_TOKENS.get(token_address, (token_address, 0))
            symbols[row_indices, token_index] = symbol
            reserves[row_indices, token_index] /= 10**decimals
        quote_ranks = [[*QUOTE_PREFERENCE, symbol].index(symbol) for symbol in symbols[row_indices[0]]]
        if quote_ranks[0] < quote_ranks[1]:
            reserves[row_indices] = reserves[row_indices, ::-1]
            symbols[row_indices] = symbols[row_indices, ::-1]
    time = table.timestamps.utc
    syncs = table.build_stream_rows(
        time,
        time + ETHEREUM_DELAY,
        pool=pool,
        reserve_base=reserves[:, 0],
        reserve_quote=reserves[:, 1],
        base=pd.Series(symbols[:, 0], dtype=str),
        quote=pd.Series(symbols[:, 1], dtype=str),
    )
    block_numbers = _read_integers(table, table.find_column("block"))
    log_indices = _read_integers(table, table.find_column("log_index"))
    last_syncs = syncs.iloc[np.lexsort((log_indices, block_numbers))].drop_duplicates(["time", "pool"], keep="last")
    return last_syncs[(last_syncs["reserve_base"] > 0) & (last_syncs["reserve_quote"] > 0)]
