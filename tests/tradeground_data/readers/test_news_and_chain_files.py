"""Sentiment scales, news vendors' layouts, failed transfers and spoofed token symbols."""

import json

import pytest

from tradeground_base.errors import UserError
from tradeground_data.readers.config import ImportConfig
from tradeground_data.readers.importer import read_files
from tradeground_data.tables import MarketTables

USDT = "0xdAC17F958D2ee523a2206206994597C13D831ec7"
SPOOF_CONTRACT = "0x" + "5" * 40
TRANSFER_HEADER = "Txhash,UnixTimestamp,From,To"


@pytest.fixture
def stream_reader(tmp_path):
    def read_stream(stream, text, name="rows.csv", **options):
        path = tmp_path / name
        path.write_text(text)
        return MarketTables("test").merge_rows(read_files([path], ImportConfig(**options))).streams[stream]

    return read_stream


def format_news(header, *cells):
    rows = [f"2024-06-0{day} 10:00,Story {day},{cell}" for day, cell in enumerate(cells, 1)]
    return "\n".join([f"time,title,{header}", *rows])


def format_transfers(header, *cells):
    rows = [f"0x{index},{1717372800 + index},0xa,0xb,{cell}" for index, cell in enumerate(cells)]
    return "\n".join([f"{TRANSFER_HEADER},{header}", *rows])


@pytest.mark.parametrize(
    ("name", "cells", "scale", "expected"),
    [
        ("sentiment_score", [0.9, -0.9, 0], None, [4.8, 1.2, 3]),
        ("sentiment_score", [1, 2, 3], None, [1, 2, 3]),
        ("Sentiment", [-1, 0, 1], None, [1, 3, 5]),
        ("compound", [0.5, 0], None, [4, 3]),
        ("sentiment", ["Positive", "neutral", "Very Bearish"], None, [4, 3, 1]),
        ("sentiment_score", [0.25, 1], "0..1", [2, 5]),
        ("sentiment_score", [0.25, 1], "-1..1", [3.5, 5]),
        ("sentiment_score", [-50, 100], "-100..100", [2, 5]),
        ("sentiment_score", [1, 4], "5..1", [5, 2]),
    ],
)
def test_sentiment_is_converted_to_one_to_five(stream_reader, name, cells, scale, expected):
    news = stream_reader("news", format_news(name, *cells), sentiment_scale=scale)
    assert news["sentiment_score"].tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "cells", "scale", "message"),
    [
        ("sentiment_score", [0.2, 0.9], None, r"0\.2 to 0\.9.*--sentiment-scale.*0\.\.1 or -1\.\.1"),
        ("sentiment_score", [20, 90], None, r"--sentiment-scale.*0\.\.100"),
        ("sentiment", [1, 3], None, "--sentiment-scale"),
        ("sentiment_score", [0.5, 2], "0..1", r"row 3: sentiment_score '2' is outside --sentiment-scale 0\.\.1"),
        ("sentiment_score", [1, 2], "1-5", "got '1-5'"),
        ("sentiment", ["positive", "angry"], None, "row 3: sentiment 'angry'"),
        ("risk_score", [1, 0.3], None, "row 3: risk_score '0.3'"),
    ],
)
def test_ambiguous_or_invalid_scores_are_rejected(stream_reader, name, cells, scale, message):
    with pytest.raises(UserError, match=message):
        stream_reader("news", format_news(name, *cells), sentiment_scale=scale)


def test_label_confidence_is_not_read_as_sentiment(stream_reader):
    text = format_news("sentiment_label,sentiment_score", "negative,0.97", "positive,0.6")
    with pytest.raises(UserError, match="--column 'sentiment=sentiment_label'"):
        stream_reader("news", text)
    assert stream_reader("news", text, columns={"sentiment": "sentiment_label"})["sentiment_score"].tolist() == [2, 4]


def test_partly_matching_news_columns_are_reported_as_unused(stream_reader, capsys):
    news = stream_reader("news", format_news("asterisk,relevance_score", "1,0.4"))
    assert list(news.columns) == ["time", "available_at", "title", "text", "source", "url"]
    assert "asterisk, relevance_score" in capsys.readouterr().err


def test_fnspid_layout_is_recognized(stream_reader):
    text = "Date,Article_title,Stock_symbol,Url,Publisher,Article\n"
    text += "2024-06-03 09:30:00 UTC,Acme raises prices,ACME,https://example.test/a,Gazette,Full story\n"
    (article,) = stream_reader("news", text).itertuples()
    assert article.title == "Acme raises prices"
    assert article.text == "Full story"
    assert article.source == "Gazette"


def test_alpha_vantage_news_layout_is_recognized(stream_reader):
    item = {
        "title": "Acme raises prices",
        "time_published": "20240603T093000",
        "overall_sentiment_score": 0.25,
        "overall_sentiment_label": "Somewhat-Bullish",
        "topics": [{"topic": "Earnings"}],
    }
    (article,) = stream_reader("news", json.dumps({"items": "1", "feed": [item]}), "feed.json").itertuples()
    assert str(article.available_at) == "2024-06-03 09:30:00+00:00"
    assert article.sentiment_score == 3.5


@pytest.mark.parametrize(
    ("header", "succeeded", "failed"),
    [
        ("Status,ErrCode", ",", "Error(0),out of gas"),
        ("Status,ErrCode", "0,", "1,"),
        ("Status", "Success", "Failed"),
        ("status", "1", "0"),
        ("receipt_status", "0x1", "0x0"),
        ("isError", "0", "1"),
        ("success", "TRUE", "FALSE"),
    ],
)
def test_failed_transfer_has_zero_amount_and_nonzero_gas(stream_reader, header, succeeded, failed):
    header = f"Value_IN(ETH),Value_OUT(ETH),TxnFee(USD),TxnFee(ETH),{header}"
    rows = stream_reader(
        "transactions", format_transfers(header, f"0,4000,6,0.002,{succeeded}", f"0,4000,6,0.002,{failed}")
    )
    assert rows[["amount", "gas", "large"]].to_numpy().tolist() == [[4000, 0.002, True], [0, 0.002, False]]
    assert (rows["available_at"] - rows["time"]).dt.seconds.tolist() == [12, 12]


def test_unknown_transaction_status_is_rejected(stream_reader):
    with pytest.raises(UserError, match="row 2: status 'odd'"):
        stream_reader("transactions", format_transfers("amount,token,status", "1,ETH,odd"))


def test_spoofed_symbol_is_identified_by_contract(stream_reader):
    header = "TokenValue,ContractAddress,TokenSymbol"
    rows = stream_reader(
        "transactions", format_transfers(header, f"2000000,{USDT},USDT", f"2000000,{SPOOF_CONTRACT},USDT")
    )
    assert rows[["token", "large"]].to_numpy().tolist() == [["USDT", True], [SPOOF_CONTRACT, False]]


def test_self_transfer_counts_once_in_native_coin(stream_reader):
    rows = stream_reader("transactions", format_transfers("Value_IN(BNB),Value_OUT(BNB),TxnFee(BNB)", "3,3,0.01"))
    assert rows.loc[0, ["token", "amount", "gas"]].tolist() == ["BNB", 3, 0.01]


def test_internal_transaction_value_is_in_wei(stream_reader):
    assert stream_reader("transactions", format_transfers("value,isError", f"{2 * 10**18},0"))["amount"].tolist() == [2]


@pytest.mark.parametrize(("header", "cells"), [("value,gasPrice", "1.5,30"), ("value", "1.5")])
def test_amount_column_override_reads_whole_tokens(stream_reader, header, cells):
    text = format_transfers(header, cells)
    with pytest.raises(UserError, match="--column 'amount=value'"):
        stream_reader("transactions", text)
    assert stream_reader("transactions", text, columns={"amount": "value"}, asset="ETH")["amount"].tolist() == [1.5]
