"""Column name aliases: the names that data vendors use for each field."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

# Aliases in order of priority, after the field's own name. The name `time` is an exception and has a low priority,
# because beside a `date` column it often holds only the time of day.
_ALIASES = {
    "time": "opentime timeopen starttime localtimestamp systemtime snappedat createdat publishedat published "
    "timepublished publishedutc publishedtime fundingratetimestamp transacttime tradetime "
    "pubdate publishtime publisheddate publishdate publishedon createdutc occurrencetime eventtime "
    "blocktimestamp blocktime calctime fundingtime unixtimestamp timestamp timestamputc datetime datetimeutc "
    "unix unixtime epoch gmttime date dateutc day tradedate eventdate observationdate datum time timeutc "
    "ts t 日期 交易日期 时间 日付 날짜 fecha",
    "close_time": "timeclose endtime",
    "available_at": "releasedat releasetime releasedate realtimestart asseteodcompletiontime",
    "collected_at": "fetchedat retrievedat scrapedat",
    "asset": "symbol ticker tic pair instrument coin tokenname stocksymbol tscode 股票代码 证券代码 代码",
    "open": "openprice priceopen openingprice pxopen o 开盘 开盘价 開盤價 始値 시가 "
    "eröffnung eröffn erster apertura ouverture abertura",
    "high": "highprice pricehigh pxhigh h 最高 最高价 最高價 高値 고가 hoch máximo máxima plushaut",
    "low": "lowprice pricelow pxlow l 最低 最低价 最低價 安値 저가 tief mínimo mínima plusbas",
    "close": "closeprice priceclose closingprice closelast price last lastprice priceusd pxlast ltp settle c "
    "收盘 收盘价 收盤價 終値 종가 schluss schlusskurs zuletzt cierre último clôture dernier fechamento",
    "adj_close": "adjustedclose adjcp adjusted closeadj closeadjusted adjustmentclose adjcloseprice "
    "adjustedcloseprice adjustedclosingprice adjustedprice adjprice splitadjustedclose splitadjclose "
    "closesplitadjusted closesplitadj splitadjustedprice adjcl adjustedpx bereinigterschlusskurs 調整後終値",
    "split": "splits splitcoefficient splitfactor splitratio stocksplits stocksplit",
    "adj_factor": "adjustmentfactor adjustfactor cfacpr 复权因子",
    "dividend": "dividends dividendamount divcash exdividend cashdividend",
    "volume": "vol basevolume volumefrom tradingvolume pxvolume v 成交量 出来高 거래량 volumen",
    "buy_volume": "takerbuyvolume takerbuybasevolume takerbuybaseassetvolume",
    "sell_volume": "takersellvolume",
    "trade_size": "size qty quantity amount",
    "trade_id": "aggtradeid trdmatchid",
    "side": "takerside",
    "is_buyer_maker": "buyermaker",
    "midpoint": "mid midprice",
    "bids": "",
    "asks": "",
    "buy_value": "buys",
    "sell_value": "sells",
    "rate": "fundingrate lastfundingrate fundingratepct ratepct",
    "hash": "transactionhash txhash txid txnhash parenttransactionhash",
    "sender": "from fromaddress senderaddress",
    "receiver": "to toaddress receiveraddress recipient",
    "token": "tokensymbol symbol asset currency",
    "contract": "tokenaddress contractaddress",
    "decimals": "tokendecimal tokendecimals",
    "amount": "transactionamount quantity tokenvalue",
    "gas": "",
    "fee": "gasfee gasfees txnfee",
    "gas_used": "receiptgasused",
    "gas_price": "receipteffectivegasprice effectivegasprice",
    "is_error": "",
    "succeeded": "receiptstatus txreceiptstatus",
    "input": "",
    "kind": "transactiontype type",
    "inputs": "vin",
    "outputs": "vout",
    "topics": "",
    "data": "",
    "address": "",
    "block": "blocknumber blockno",
    "log_index": "",
    "pool": "pair address",
    "reserve_base": "reserve0",
    "reserve_quote": "reserve1",
    "name": "metric indicator series",
    "value": "",
    "status": "",
    "sentiment": "",
    "risk": "",
    "title": "headline headlines articletitle newstitle newsheadline news",
    "text": "articletext fulltext tweet tweetcontent tweettext content body article articlebody summary "
    "shortdescription",
    "source": "sourcename publisher outlet domain sourcedomain",
    "url": "link articleurl newsurl",
    "id": "idstr tweetid postid eventid",
    "description": "eventdescription event",
    "tokens": "involvedtokens assets",
    "type": "eventtype category",
    "factors": "influencingfactors",
    "author": "authorid username screenname userid user handle",
    "likes": "likecount likescount favoritecount favorites",
    "reposts": "repostcount retweetcount retweetscount retweets",
    "replies": "replycount repliescount",
}
BOOK_LEVEL_PATTERN = re.compile(
    r"(?:best)?(bid|ask)s?(\d*)(price|px|size|amount|qty|quantity|volume|distance|notional|)(\d*)"
)
BOOK_FLOW_PATTERN = re.compile(r"(bids|asks)(cancel|limit|market)notional(\d+)")


@lru_cache(maxsize=4096)
def normalize_name(name: str) -> str:
    """Return `name` in lower case, without spaces, punctuation or a currency in parentheses."""
    return re.sub(r"\((usd[tc]?|eur|gbp|btc|eth|[$€£])\)|[\W_]", "", name.casefold().replace("%", "pct"))


FIELD_ALIASES = {
    field: tuple(aliases.split()) if field == "time" else (normalize_name(field), *aliases.split())
    for field, aliases in _ALIASES.items()
}
KNOWN_ALIASES = frozenset(alias for aliases in FIELD_ALIASES.values() for alias in aliases)
PRICE_FIELDS = ("open", "high", "low", "close", "adj_close")
_BAR_FIELDS = {alias: field for field in (*PRICE_FIELDS, "volume") for alias in FIELD_ALIASES[field]}
_NESTED_NAME = re.compile(r"[a-z_]\w*(\.\w+)+")
_OTHER_PERIOD = re.compile(r"prev|prior|yesterday|next", re.IGNORECASE)


def get_bar_field(name: str) -> str | None:
    """Return the bar field, such as `close`, of which the whole of `name` is an alias."""
    return _BAR_FIELDS.get(normalize_name(name))


def find_by_alias(names: Sequence[str], aliases: Sequence[str]) -> str | None:
    """Return the column whose whole name matches the earliest alias."""
    index = _index_names(tuple(names))
    return next((index[alias] for alias in aliases if alias in index), None)


@lru_cache(maxsize=256)
def _index_names(names: tuple[str, ...]) -> dict[str, str]:
    """Map normalized names to columns. A nested JSON key, such as `metrics.likes`, is also indexed by its leaf."""
    nested = [name for name in names if _NESTED_NAME.fullmatch(name) and not is_book_column(name)]
    fields_by_parent = defaultdict(set)
    for name in nested:
        parent, _, leaf = name.rpartition(".")
        fields_by_parent[parent].add(get_bar_field(leaf))
    # `quote.close` beside `quote.open` belongs to a bar object. A lone `prev.close` does not.
    bar_parents = [
        parent
        for parent, fields in fields_by_parent.items()
        if {"open", "close"} <= fields and not _OTHER_PERIOD.match(parent)
    ]
    index = {}
    for name in reversed(nested):
        parent, _, leaf = name.rpartition(".")
        if not get_bar_field(leaf) or bar_parents == [parent]:
            index[normalize_name(leaf)] = name
    return index | {normalize_name(name): name for name in reversed(names)}


@lru_cache(maxsize=4096)
def is_book_column(name: str) -> bool:
    """Return whether `name` is the column of an order book's price, size or order flow at some level."""
    return bool(BOOK_LEVEL_PATTERN.fullmatch(normalize_name(name)) or BOOK_FLOW_PATTERN.fullmatch(normalize_name(name)))


def has_timestamp_prefix(cell: str) -> bool:
    """Return whether `cell` starts with a date or a Unix timestamp. It does not validate the value."""
    return bool(
        re.match(
            r"\s*(\d{8,19}\b|\d{8}T\d{4}|\d([,.\s]\d{3}){3,}|\d{1,4}[-/. ]\w{1,9}[-/. ]\d\d?|\w{3,9} \d\d?,? \d{4})",
            cell,
        )
    )
