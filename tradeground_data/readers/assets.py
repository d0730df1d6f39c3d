"""Identify assets from columns, headers and file names, and split wide tables into one table per asset."""

import re
import shlex
from collections import defaultdict
from dataclasses import replace
from pathlib import PurePath

import pandas as pd

from tradeground_base.errors import UserError
from tradeground_data.readers.columns import FIELD_ALIASES, PRICE_FIELDS, get_bar_field, normalize_name
from tradeground_data.readers.table import RawTable

UNNAMED_ASSET = "ASSET"
_COINS = {"bitcoin": "BTC", "btc": "BTC", "ethereum": "ETH", "eth": "ETH", "solana": "SOL", "sol": "SOL"}
_QUOTE_CURRENCIES = "USDT|USDC|BUSD|FDUSD|USD|EUR|BTC|GBP|JPY|CHF|CAD|AUD|NZD"
_EQUITY_INDICES = "SP500|SPX|GSPC|NDX|IXIC|NASDAQ|NASDAQ100|NASDAQCOM|DJIA?|DAX|FTSE|FTSE100|N225|NIKKEI225|NIFTY50"
_EXCHANGES = re.compile(
    "NASDAQ|NYSE|AMEX|ARCA|BATS|OTC|CBOE|CME|CBOT|COMEX|NYMEX|ICEUS|EUREX|EURONEXT|XETR|LSE|TSX|TSE|ASX|NSE|BSE|"
    "HKEX|SSE|SZSE|KRX|MOEX|BIST|TADAWUL|BINANCE|BINANCEUS|COINBASE|KRAKEN|BYBIT|BITSTAMP|BITFINEX|BITMEX|BITGET|"
    "OKX|KUCOIN|GEMINI|DERIBIT|MEXC|OANDA|FXCM|FOREXCOM|TVC"
)
_GENERIC_WORDS = re.compile(
    r"OHLCV?|CSV|UTC|LOB|DATA|DAT|ASCII|MT[45]?|FX|EQ|DAILY|WEEKLY|MONTHLY|HOURLY|PRICES?|HISTORY|HISTORICAL|EXPORT|"
    r"SPOT|PERP|FUTURES|STOCK|CRYPTO|INDEX|RAW|ADJ|FINAL|TRADES|TICKS|YAHOO|[A-Z]\d+|\d+(MIN|MO)|FY\d+|MN1"
)
_FILE_SUFFIXES = re.compile(
    r"(\.(csv|tsv|txt|jsonl?|ndjson|parquet|pq|feather|arrow|xlsx|gz|bz2|xz|zip))+$", re.IGNORECASE
)
# EXCHANGE_SYMBOL, interval. A perpetual's symbol ends in .P.
_TRADINGVIEW_NAME = re.compile(r"(?:[A-Z\d]+_)+(?P<symbol>[A-Z\d.!]+?)(?:\.P)?, ?\d*[A-Z]?\b.*")
# A share class or an exchange suffix, as in BRK.B and 7203.T, or a one-letter ticker.
_QUALIFIED_TICKER = re.compile(r"[A-Z]|[A-Z]{1,5}-[A-C]|([A-Z]{1,10}|\d{4,6})\.[A-Z]{1,2}")
_STOOQ_NAME = re.compile(r"(?P<symbol>[a-z]{1,5})(\.us|_us_[dwmqy])")
_METATRADER_NAME = re.compile(rf"(?P<symbol>[A-Z]{{3}}({_QUOTE_CURRENCIES}))(1|5|15|30|60|240|1440|10080|43200)")
_PAIR_OR_INDEX = re.compile(
    rf"[A-Z\d]{{2,12}}[-/_]?({_QUOTE_CURRENCIES})(:[A-Z]+)?|{_EQUITY_INDICES}|\^[A-Z\d]+|[A-Z]+=[XF]"
)
_STOCK_TICKER = re.compile(r"[A-Z]{1,5}([-./][A-Z]{1,2})?|[A-Z\d&-]{1,12}\.[A-Z]{1,3}|[A-Z]{1,5} US")
_ECONOMIC_SERIES = re.compile(
    r"CPI|PPI|PCE|PCEPI|PMI|ISM|GDP|GNP|NFP|ICSA|HOUST|WALCL|DFF|SOFR|EFFR|SONIA|LIBOR|RATE|YIELD|"
    r"SMB|HML|RMW|UMD|DAAA|DBAA|MORTGAGE\d+US|\^(MOVE|SKEW)|\^?(V?VIX|VIX\d[DM]|VXN|OVX|GVZ)|"
    r"\^?(TNX|TYX|FVX|IRX)|CPIAUCSL|UNRATE|FEDFUNDS|VIXCLS|(DGS|GS|DTB|DFII)\d+(MO)?|T\d+Y\w+|US\d+Y"
)


def is_economic_series(name: str) -> bool:
    """Return whether `name` is the code of a rate, yield or statistic, which cannot be bought."""
    return bool(_ECONOMIC_SERIES.fullmatch(name.strip()))


def is_known_asset(name: str) -> bool:
    """Return whether `name` can only be an asset: a major coin, a trading pair or an equity index."""
    name = name.strip()
    return not is_economic_series(name) and (name.lower() in _COINS or bool(_PAIR_OR_INDEX.fullmatch(name)))


def is_ticker(name: str) -> bool:
    """Return whether `name` has the format of a ticker."""
    return is_known_asset(name) or (bool(_STOCK_TICKER.fullmatch(name.strip())) and not is_economic_series(name))


def parse_asset_name(stem: str) -> str | None:
    """Return BTCUSDT for `BTC_USDT-1h`, AAPL for `NASDAQ_AAPL, 1D` and BTC for `bitcoin_daily`."""
    for pattern in (_TRADINGVIEW_NAME, _STOOQ_NAME, _METATRADER_NAME):
        if match := pattern.fullmatch(stem):
            return match["symbol"].upper()
    first_token = re.split(r"[_\s,]", stem)[0]
    if _QUALIFIED_TICKER.fullmatch(first_token) and (len(first_token) > 1 or first_token == stem):
        return first_token
    # An exchange's name counts only when it is the whole file name, as in NASDAQ.csv.
    words = [word for word in re.findall(r"[A-Za-z0-9]+", stem) if word == stem or not _EXCHANGES.fullmatch(word)]
    for word, next_word in zip(words, [*words[1:], ""], strict=False):
        is_symbol = re.fullmatch(r"\d*[A-Z]{2}[A-Z\d]*|[a-z]{2,6}usd[tc]?", word)
        if word.lower() in _COINS or (is_symbol and not _GENERIC_WORDS.fullmatch(word)):
            quote = next_word.upper() if re.fullmatch(_QUOTE_CURRENCIES, next_word.upper()) else ""
            return _COINS.get(word.lower(), word.upper()) + quote
    return None


def find_file_asset(table: RawTable) -> str | None:
    """Return the asset that --asset or the file name gives."""
    return table.config.asset or parse_asset_name(_FILE_SUFFIXES.sub("", PurePath(table.file).name))


def read_asset_names(table: RawTable) -> pd.Series:
    """Return each row's asset: from --asset, else a column, else the file name."""
    name = table.find_column("asset")
    names = table.read_texts(name).str.upper()
    if name and names.nunique() > 1:
        if table.config.asset:
            raise UserError(f"{table.file} holds several assets in {name!r}, so --asset cannot name them.")
        table.raise_if_invalid(names.isna(), name, "is empty.")
        return names
    asset = table.config.asset or next(iter(names.dropna()), None) or find_file_asset(table)
    return pd.Series(asset or UNNAMED_ASSET, index=names.index)


def has_series_name(table: RawTable) -> bool:
    """Return whether the asset column or the file name identifies only rates, yields or volatility indices."""
    if table.config.asset:
        return False
    if name := table.find_column("asset"):
        names = table.read_texts(name).dropna().unique()
        return len(names) > 0 and all(is_economic_series(name.upper()) for name in names)
    return is_economic_series(find_file_asset(table) or "") or "bondyield" in normalize_name(table.file_stem)


ColumnGroups = dict[str, dict[str, str]]
"""For each asset, the file's column for each field."""

_TIME_ALIASES = {
    alias for field in ("time", "close_time", "available_at", "collected_at") for alias in FIELD_ALIASES[field]
}
_FIELD_WORDS = r"(?i:adj[ ._]?close|adjusted|open|high|low|close|volume)"
_TICKER_AND_FIELD = (
    re.compile(rf"(?P<ticker>.+?)[ ._](?P<field>{_FIELD_WORDS})"),
    re.compile(rf"(?P<field>{_FIELD_WORDS})[ ._](?P<ticker>.+)"),
)
_QUALIFIERS = {"PREV", "PRE", "PRIOR", "LAST", "NEXT", "ADJ", "RAW", "AVG", "BID", "ASK", "MID", "DAY", "YTD", "PCT"}
# These aliases of bar fields are also tickers.
_AMBIGUOUS_TICKERS = {"O", "H", "L", "C", "V", "LOW", "OPEN"}
# One of these can be a ticker. Two of them show that the columns are fields or indicators.
_FIELD_ABBREVIATION = re.compile("OPN?|HI|LO|CLS|MAX|MIN|BID|ASK|MID|CHG|NAV|PNL|EPS|VWAP|RSI|MACD|SMA|EMA|ATR|ADX|OBV")


def is_row_counter(name: str) -> bool:
    """Return whether `name` is that of an unnamed column or a pandas index."""
    return bool(re.fullmatch(r"column \d+|Unnamed: \d+|index|__index_level_\d+__", name))


def find_value_columns(table: RawTable) -> list[str]:
    """Return the columns that are neither times nor a row counter."""
    return [
        name
        for name in table.column_names
        if name not in (table.time_column, table.time_of_day_column)
        and (normalize_name(name) not in _TIME_ALIASES or name in ("T", "TS", "DAY"))
        and not is_row_counter(name)
    ]


def has_ticker_columns(table: RawTable) -> bool:
    """Return whether the header alone shows that each numeric column is the price of one asset."""
    names = [name for name in find_value_columns(table) if is_ticker(name)]
    other_names = [name for name in find_value_columns(table) if not is_ticker(name)]
    if table.config.columns.keys() & {*PRICE_FIELDS, "asset"} or len(names) <= len(other_names):
        return False
    untracked_table = replace(table, used_columns=set())
    # A column of remarks can accompany the prices. A column of other numbers, of assets or of articles cannot.
    if untracked_table.read_numeric_columns(other_names) or any(
        table.find_column(field) in other_names for field in ("asset", "title")
    ):
        return False
    if len(names) == 1:
        return is_known_asset(names[0])
    field_names = {name for name in names if get_bar_field(name)}
    is_bar = len(field_names - {"V"}) > 2 or field_names - _AMBIGUOUS_TICKERS
    has_abbreviations = len(list(filter(_FIELD_ABBREVIATION.fullmatch, names))) > max(1, len(names) // 5)
    is_fred = normalize_name(table.time_column) == "observationdate" or table.file_stem.startswith("fredgraph")
    if is_bar or has_abbreviations or is_fred:
        return False
    return len(untracked_table.read_numeric_columns(names)) >= len(names) / 2


def find_column_groups(table: RawTable) -> ColumnGroups:
    """Return the columns of each asset in a header of tickers and fields, such as `AAPL.Close` or yfinance's."""
    groups: ColumnGroups = defaultdict(dict)
    if table.has_fields("close"):
        return {}
    for name in table.column_names:
        if "\n" in name:
            ticker, _, field = name.partition("\n")
            groups[ticker][field] = name
    if groups:
        return groups
    for name in table.column_names:
        match = next(filter(None, (pattern.fullmatch(name) for pattern in _TICKER_AND_FIELD)), None)
        if match and is_ticker(match["ticker"]) and match["ticker"] not in _QUALIFIERS:
            groups[match["ticker"]][match["field"]] = name
    has_unqualified_prices = any(map(table.has_fields, PRICE_FIELDS))
    has_closes = all({"close", "adj_close"} & set(map(get_bar_field, fields)) for fields in groups.values())
    return groups if has_closes and not has_unqualified_prices else {}


def split_table_by_asset(table: RawTable) -> list[RawTable]:
    """Return one table for each asset with columns of its own, or `[table]` if its columns are bar fields."""
    groups = find_column_groups(table)
    if not groups:
        if not has_ticker_columns(table) and any(map(table.has_fields, (*PRICE_FIELDS, "asset", "volume"))):
            return [table]
        groups = _group_price_columns(table)
    time_names = [name for name in (table.time_column, table.time_of_day_column) if name]
    tables = []
    for asset, fields in groups.items():
        for name in fields.values():
            table.get_cells(name)  # raises if two different columns have this name
        indices = [table.column_names.index(name) for name in (*time_names, *fields.values())]
        asset_name = (len(groups) == 1 and table.config.asset) or asset.strip().upper()
        tables.append(
            replace(
                table,
                data=table.data.select(indices).rename_columns([*time_names, *fields]),
                config=table.config.model_copy(update={"asset": asset_name}),
                display_names={field: name.replace("\n", " ") for field, name in fields.items()},
                used_columns=set(),
            )
        )
    return tables


def _group_price_columns(table: RawTable) -> ColumnGroups:
    """Return one group for each numeric column, if the header or the options show that they are prices."""
    names = list(replace(table, used_columns=set()).read_numeric_columns(find_value_columns(table)))
    if not names:
        table.require_column("close")
    is_confirmed = table.config.stream == "bars" or has_ticker_columns(table)
    if not is_confirmed and (len(names) > 1 or is_economic_series(names[0])):
        raise UserError(
            f"{table.file} has no close column. Name it with --column close=NAME or, if each column is an asset, "
            f"run `tradeground data import {shlex.quote(table.file)} --stream bars --out DIRECTORY`. "
            f"{table.column_listing}"
        )
    if len(names) == 1 and not is_ticker(names[0]):
        return {find_file_asset(table) or names[0]: {"close": names[0]}}
    return {name: {"close": name} for name in names}
