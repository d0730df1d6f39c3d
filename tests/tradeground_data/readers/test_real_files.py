"""Imports of real data files, which the project does not ship. Row counts are from pandas and dataset documentation."""

import json
import lzma
import tarfile

import pytest

from tradeground_data.info import describe_market
from tradeground_data.readers.config import ImportConfig
from tradeground_data.readers.importer import read_files
from tradeground_data.tables import MarketTables


@pytest.fixture
def data_directory(pytestconfig):
    path = pytestconfig.rootpath.parent / "shared" / "data"
    if not path.is_dir():
        pytest.skip(f"{path} does not exist")
    return path


def read_tables(*paths):
    return MarketTables("real").merge_rows(read_files(paths, ImportConfig()))


@pytest.mark.parametrize(
    ("path", "stream", "expected_row_count"),
    [
        ("api_samples/binance_klines_BTCUSDT_1h_2024-08.json", "bars", 744),
        ("api_samples/etherscan_tokentx.json", "transactions", 100),
        ("api_samples/etherscan_txlist.json", "transactions", 10),
        ("api_samples/x_api_v2_user_timeline.json", "posts", 5),
        ("binance_5m/BTCUSDT_5m_2021.csv.gz", "bars", 104_923),
        ("binance_raw_dumps/BTCUSDT-1h-2021-11.csv", "bars", 30 * 24),
        ("binance_raw_dumps/BTCUSDT-5m-2025-04.csv.gz", "bars", 30 * 288),
        ("btc_transactions/transactions.jsonl", "transactions", 4),
        ("cryptodatadownload", "bars", 2805),
        ("cryptotrade/bitcoin_daily_price.csv", "bars", 397),
        ("cryptotrade/eth_daily.csv", "bars", 3121),
        ("cryptotrade/eth_more_transaction_statistics.csv", "metrics", 396 * 6),
        ("eth_blocks_17173049_17173050/transactions.jsonl.gz", "transactions", 298),
        ("events", "events", 223),
        ("fear_greed", "indices", 3000),
        ("finrl_news_deepseek", "news", 279),
        ("freqtrade_feather", "bars", 73_265 + 50_304),
        ("funding_rates", "funding", 6959 + 7323 + 7089),
        ("lob_coinbase_kaggle_1min", "book", 600),
        ("news_btc_2021_2024", "news", 11_295 - 2),
        ("stocks_daily/dj30_test.csv.gz", "bars", 29 * 252),
        ("stocks_daily/sp500_dataset.csv.gz", "bars", 20 * 8313),
        ("tweets", "posts", 12_562),
    ],
)
def test_real_files_import_with_default_options(data_directory, path, stream, expected_row_count):
    assert len(read_tables(data_directory / path).streams[stream]) == expected_row_count


def test_binance_gaps_are_counted(data_directory):
    market = read_tables(data_directory / "binance_1h/BTCUSDT_1h.csv.gz").to_market()
    summary = describe_market(market, {})["assets"]["BTCUSDT"]
    assert summary["rows"] == 73_285
    assert summary["interval"] == "1h"
    assert summary["gaps"] == 28


def test_ethereum_logs_deduplicate_transfers_and_give_pool_prices(data_directory):
    block_directory = data_directory / "eth_blocks_17173049_17173050"
    streams = read_tables(block_directory / "logs.jsonl.gz", block_directory / "token_transfers.jsonl.gz").streams
    assert len(streams["transactions"]) == 291
    pool = streams["pool"].query("base == 'WETH' and quote == 'USDT'")
    assert (pool["reserve_quote"] / pool["reserve_base"]).between(1800, 1900).tolist() == [True] * 3


def test_placeholder_news_times_are_delayed_one_day(data_directory, tmp_path):
    with tarfile.open(data_directory / "cryptotrade/news.tar.xz") as archive:
        member = next(member for member in archive if member.size > 1000 and member.name.endswith(".json"))
        (tmp_path / "news.json").write_bytes(archive.extractfile(member).read())
    news = read_tables(tmp_path / "news.json").streams["news"]
    placeholders = news[news["time"].dt.strftime("%H:%M:%S").isin(["07:00:00", "08:00:00"])]
    assert set((placeholders["available_at"] - placeholders["time"]).dt.days) == {1}


def test_bitstamp_json_lines_book_is_parsed(data_directory, tmp_path):
    with lzma.open(data_directory / "lob_bitstamp_2015/2015-05-01.log.xz", "rt") as log:
        events = [line.split(" ", 2) for line in log.readlines(1 << 20)]
    books = [json.loads(body) | {"local_timestamp": time} for time, kind, body in events if kind == "order_book"]
    (tmp_path / "book.jsonl").write_text("\n".join(map(json.dumps, books)))
    book = read_tables(tmp_path / "book.jsonl").streams["book"]
    assert book.loc[0, ["bid_price_0", "bid_size_0", "bid_price_1"]].tolist() == [236.47, 1.78855669, 236.2]
    assert "ask_price_19" in book
    assert "ask_price_20" not in book
