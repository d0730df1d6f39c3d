"""Streams other than bars, and the `available_at` time of their rows."""

import json

import numpy as np
import pandas as pd
import pytest

from tradeground_base.errors import UserError
from tradeground_data import streams as flows
from tradeground_data.readers.config import ImportConfig
from tradeground_data.readers.importer import read_files
from tradeground_data.readers.on_chain import SYNC_TOPIC, TRANSFER_TOPIC
from tradeground_data.streams import STREAM_COLUMNS, TIME_COLUMNS
from tradeground_data.tables import MarketTables

NOON_SECONDS = 1705060800  # 2024-01-12
USDT = "0xdac17f958d2ee523a2206206994597c13d831ec7"
WETH = "0xc02aaa39b223fe8d0a0e5c4f27ead9083c756cc2"


@pytest.fixture
def streams_reader(tmp_path):
    def read_streams(content, name="rows.csv", stored=None, **options):
        path = tmp_path / (name if isinstance(content, str) else "rows.json")
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        streams = MarketTables("test", stored or {}).merge_rows(read_files([path], ImportConfig(**options))).streams
        for stream, rows in streams.items():
            assert {*TIME_COLUMNS, *STREAM_COLUMNS[stream]} <= set(rows)
            assert all(rows[name].dtype == "datetime64[us, UTC]" for name in TIME_COLUMNS)
            assert rows["available_at"].is_monotonic_increasing
        return streams

    return read_streams


def format_available_at(rows):
    return rows["available_at"].dt.strftime("%m-%d %H:%M").tolist()


def test_article_without_time_of_day_is_delayed_one_day(streams_reader):
    news = streams_reader(
        "published,headline,url,sentiment_score\n"
        "2024-01-12 09:30,Timed,,4\n2024-01-12,Dated,,\n2024-01-13 00:00:00,Midnight,,2\n"
        '"Sun, 14 Jan 2024 08:00:00 GMT",Google,https://news.google.com/rss/x,1\n2024-01-12 09:30,Timed,,4\n'
    )["news"]
    assert format_available_at(news) == ["01-12 09:30", "01-13 00:00", "01-14 00:00", "01-15 08:00"]
    np.testing.assert_array_equal(news["sentiment_score"], [4, np.nan, 2, 1])
    with pytest.raises(UserError, match=r"rows\.csv, row 3: date is empty"):
        streams_reader('date,title,text\n2024-01-12,A,"two\nlines"\n,B,x\n')


def test_majority_time_of_day_is_treated_as_placeholder(streams_reader):
    text = "date,title\n" + "".join(f"2024-01-{day:02} 12:00,Story\n" for day in range(1, 30))
    assert format_available_at(streams_reader(text)["news"])[0] == "01-02 12:00"
    assert format_available_at(streams_reader(text, columns={"available_at": "date"})["news"])[0] == "01-01 12:00"


def test_engagement_is_available_at_collection_time(streams_reader, capsys):
    counts = {"like_count": 4, "retweet_count": 1, "reply_count": 0}
    post = {
        "id": 1770000000000000001,
        "text": "gm",
        "created_at": "2024-01-12T10:00:00Z",
        "public_metrics": counts,
    }
    assert set(streams_reader({"data": [post]})) == {"posts"}
    assert "--collected-at" in capsys.readouterr().err
    streams = streams_reader({"data": [post]}, collected_at="2024-03-01")
    assert streams["posts"]["id"].tolist() == ["1770000000000000001"]
    assert "likes" not in streams["posts"]
    assert format_available_at(streams["posts"]) == ["01-12 10:00"]
    assert format_available_at(streams["engagement"]) == ["03-02 00:00"]
    assert streams["engagement"].loc[0, ["likes", "reposts", "replies"]].tolist() == [4, 1, 0]
    with pytest.raises(UserError, match="later than the post was collected"):
        streams_reader({"data": [post]}, collected_at="2023-01-01")


def test_event_tables_and_date_lists_are_imported(streams_reader):
    header = "Event ID,Event Description,Occurrence Time,Involved Tokens,Event Type,Influencing Factors\n"
    events = streams_reader(header + "7,The merge,2022-09-15 06:42,ETH,upgrade,supply\n")["events"]
    assert events.iloc[0, 2:].tolist() == ["7", "The merge", "ETH", "upgrade", "supply"]
    dates = streams_reader("date\n2024-01-31\n", "fomc_dates.csv")["events"]
    assert dates["description"].tolist() == ["fomc dates"]
    assert format_available_at(dates) == ["02-01 00:00"]


def test_metric_availability_follows_period_end_and_revision_time(streams_reader):
    first = streams_reader("time,asset,TxCnt\n2024-01-12,btc,5\n2024-01-13,btc,6\n")
    assert format_available_at(first["metrics"]) == ["01-13 03:00", "01-14 03:00"]
    revised = "time,asset,TxCnt\n2024-01-12,btc,7\n"
    with pytest.raises(UserError, match="--collected-at"):
        streams_reader(revised, stored=first)
    metrics = streams_reader(revised, stored=first, collected_at="2024-02-01 09:00")["metrics"]
    assert metrics["value"].tolist() == [5, 6, 7]
    assert format_available_at(metrics)[-1] == "02-01 09:00"
    assert set(metrics["name"]) == {"BTC txcnt"}
    late = streams_reader(f"time,TxCnt,AssetEODCompletionTime\n2024-01-10,5,{NOON_SECONDS}\n")["metrics"]
    assert format_available_at(late) == ["01-12 12:00"]


def test_index_is_available_after_period_and_lag(streams_reader):
    text = "date,cpi\n2024-01-01,3.1\n2024-02-01,3.2\n2024-03-01,3.5\n2024-04-01,3.4\n"
    with pytest.raises(UserError, match="--stream"):
        streams_reader(text)
    assert format_available_at(streams_reader(text, stream="indices", lag="14d")["indices"])[0] == "02-15 00:00"
    fear_greed = streams_reader({"data": [{"value": "31", "value_classification": "Fear", "timestamp": "1705017600"}]})[
        "indices"
    ]
    assert fear_greed.iloc[0, 2:].tolist() == ["fear_greed", 31]
    assert format_available_at(fear_greed) == ["01-13 00:00"]


def test_binance_funding_is_available_at_settlement(streams_reader):
    text = f"calc_time,funding_interval_hours,last_funding_rate\n{NOON_SECONDS}003,8,-0.0001\n"
    funding = streams_reader(text, "BTCUSDT-fundingRate-2024-01.csv")["funding"]
    assert funding.iloc[0, 2:].tolist() == ["BTCUSDT", -0.0001]
    assert format_available_at(funding) == ["01-12 12:00"]


def test_ethereum_transactions_are_aggregated_into_flows(streams_reader):
    common_fields = {
        "timeStamp": NOON_SECONDS,
        "from": "0xA",
        "to": "0xb",
        "gasUsed": "21000",
        "gasPrice": "1000000000",
    }
    rows = [
        common_fields | {"hash": "0x1", "value": str(2000 * 10**18), "isError": "0", "input": "0x"},
        common_fields | {"hash": "0x2", "value": str(10**18), "isError": "1", "input": "0xa9059cbb"},
    ]
    streams = streams_reader({"status": "1", "result": rows})
    assert streams["transactions"][["sender", "amount", "kind", "large"]].to_numpy().tolist() == [
        ["0xa", 2000, "regular", True],
        ["0xa", 0, "contract", False],
    ]
    assert streams["flows"].iloc[0, 2:].tolist() == ["ETH", 2, 2000, pytest.approx(42e-6), 1, 2000]
    assert format_available_at(streams["flows"]) == ["01-12 13:00"]


def test_identical_token_transfers_survive_deduplication(streams_reader):
    common_fields = {
        "timeStamp": NOON_SECONDS,
        "hash": "0x1",
        "from": "a",
        "to": "b",
        "value": "2500000",
        "tokenSymbol": "USDT",
    }
    rows = [common_fields | {"contractAddress": address, "tokenDecimal": "6"} for address in (USDT, USDT, "0xbad")]
    transfers = streams_reader(rows, stored=streams_reader(rows))["transactions"]
    assert transfers[["token", "amount"]].to_numpy().tolist() == [
        ["0xbad", 2.5],
        ["USDT", 2.5],
        ["USDT", 2.5],
    ]


def test_whole_token_transactions_require_asset(streams_reader):
    header = "timestamp,transaction hash,sender address,receiver address,transaction amount,transaction type\n"
    text = header + "2024-01-12 10:00,h,A,B,1.5,contract transaction\n"
    with pytest.raises(UserError, match="--asset"):
        streams_reader(text)
    row = streams_reader(text, asset="SOL")["transactions"].iloc[0]
    assert row[["token", "amount", "kind"]].tolist() == ["SOL", 1.5, "contract"]


def test_bitcoin_inputs_and_outputs_are_parsed(streams_reader):
    def make_utxo(address, value):
        return {"scriptpubkey_address": address, "value": value}

    utxo_fields = {"vin": [{"prevout": make_utxo("A", 5300)}], "vout": [make_utxo("B", 1000), make_utxo("C", 4000)]}
    rows = streams_reader([{"txid": "ab", "status": {"block_time": NOON_SECONDS}} | utxo_fields])["transactions"]
    assert rows.loc[0, "sender":"gas"].tolist() == ["A", "C", "BTC", 5e-5, 3e-6]
    assert json.loads(rows["outputs"][0]) == [["B", 1000], ["C", 4000]]


def test_sync_logs_give_end_of_block_reserves(streams_reader):
    pool = "0x" + "77" * 20

    def make_log(address, index, topics, *words, seconds=0):
        data = "0x" + "".join(f"{word:064x}" for word in words)
        location_fields = {
            "blockTimestamp": hex(NOON_SECONDS + seconds),
            "logIndex": hex(index),
            "transactionHash": "0x1",
        }
        return {"address": address, "topics": topics, "data": data} | location_fields

    transfer_topics = [TRANSFER_TOPIC, "0x" + "0" * 64, "0x" + pool[2:].zfill(64)]
    streams = streams_reader(
        [
            make_log(WETH, 0, transfer_topics, 10**18),
            make_log(USDT, 1, transfer_topics, 10**6),
            make_log(pool, 17, [SYNC_TOPIC], 100 * 10**18, 250_000 * 10**6),
            make_log(pool, 2, [SYNC_TOPIC], 1, 1),
            make_log(pool, 0, [SYNC_TOPIC], 100 * 10**18, 260_000 * 10**6, seconds=12),
        ]
    )
    assert streams["pool"].iloc[0, 3:].tolist() == [100, 250_000, "WETH", "USDT"]
    assert MarketTables("pool", streams).to_market().clock.close.tolist() == [2500, 2600]


def test_large_transfer_flag_has_no_lookahead():
    amount = np.random.default_rng(0).lognormal(0, 2, 3000)
    transfers = pd.DataFrame({"token": "X", "amount": amount})
    large = flows.mark_large_transfers(transfers)["large"]
    assert 15 < large.sum() < 50
    assert not large[:100].any()
    transfers.loc[1500:, "amount"] *= 1000
    assert flows.mark_large_transfers(transfers)["large"][:1500].equals(large[:1500])


def test_json_lines_result_is_independent_of_batch_size(streams_reader, monkeypatch):
    posts = [
        {"id": 2**70, "created_at": NOON_SECONDS, "text": "a", "public_metrics": None},
        {"id": 2, "created_at": NOON_SECONDS + 1, "text": "b", "author_id": "ann"},
        {"id": 3, "created_at": NOON_SECONDS + 2, "text": "c", "public_metrics": {"like_count": 7}},
    ]
    for batch_size in (1, 2, 3):
        monkeypatch.setattr("tradeground_data.readers.json_files._BATCH_ROWS", batch_size)
        streams = streams_reader("\n".join(map(json.dumps, posts)), "posts.jsonl", collected_at="2024-02-01")
        assert streams["posts"]["id"].tolist() == [str(2**70), "2", "3"]
        assert streams["posts"]["author"].fillna("").tolist() == ["", "ann", ""]
        assert streams["engagement"][["id", "likes"]].to_numpy().tolist() == [["3", 7]]
        with pytest.raises(UserError, match="row 4: expected a record"):
            streams_reader("\n".join(map(json.dumps, [*posts, [1]])), "posts.jsonl")
