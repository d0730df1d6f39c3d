"""Properties that an import infers: sentiment scales, streams, settlement times and vendor layouts."""

import json

import pandas as pd
import pytest

from tests.tradeground_data.readers.price_builders import format_flat_bars, import_bars, import_texts, make_candles
from tradeground_base.errors import UserError


def format_article(day, score):
    return f"time,title,sentiment_score\n2022-05-{day:02} 09:30,Article {day},{score}\n"


def test_sentiment_scale_is_inferred_over_all_files(tmp_path):
    texts = {f"news{day}.csv": format_article(day, score) for day, score in enumerate([1, -0.5, 0], 1)}
    news = import_texts(tmp_path, texts)["news"]
    assert news["sentiment_score"].tolist() == [5, 2, 3]
    assert not news.columns.str.startswith("_").any()


@pytest.mark.parametrize("scores", [[1], [-1, 4]])
def test_ambiguous_sentiment_scale_is_rejected(tmp_path, scores):
    texts = {f"news{day}.csv": format_article(day, score) for day, score in enumerate(scores, 1)}
    with pytest.raises(UserError, match="--sentiment-scale"):
        import_texts(tmp_path, texts)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("^TYX.csv", format_flat_bars([4, 5])),
        ("VIX_daily.csv", format_flat_bars([14, 15])),
        ("Japan 5-Year Bond Yield.csv", format_flat_bars([1, 2])),
        ("quotes.csv", "date,symbol,close\n2022-05-02,^VIX,20\n2022-05-03,^VIX,21\n"),
        ("fredgraph (2).csv", "DATE,TCU,PAYEM\n2022-05-02,78,150\n2022-05-03,79,151\n"),
        ("factors.csv", "date,HML,RMW,CMA\n2022-05-02,1,2,3\n2022-05-03,2,1,1\n"),
    ],
)
def test_series_is_not_inferred_to_be_an_asset(tmp_path, name, text):
    with pytest.raises(UserError, match="--stream"):
        import_texts(tmp_path, {name: text})
    assert list(import_texts(tmp_path, {name: text}, stream="indices")) == ["indices"]


def test_equity_index_is_an_asset(tmp_path):
    assert import_bars(tmp_path, format_flat_bars([40, 41]), name="^GSPC.csv")["asset"].tolist() == ["GSPC"] * 2


@pytest.mark.parametrize("name", ["funding_timestamp", "next_funding_time"])
def test_sampled_funding_has_one_row_per_settlement(tmp_path, name):
    times = pd.date_range("2022-05-02 00:30", periods=16, freq="h")
    samples = pd.DataFrame({"timestamp": times, name: times.ceil("8h"), "funding_rate": range(16)})
    samples.loc[8, name] = samples.loc[7, name]  # a sample that arrives after its settlement
    texts = {"ETHUSDT_2.csv": samples[4:].to_csv(index=False), "ETHUSDT_1.csv": samples[:4].to_csv(index=False)}
    funding = import_texts(tmp_path, texts)["funding"]
    assert funding["rate"].tolist() == [8, 15]
    assert funding["time"].dt.strftime("%H:%M").tolist() == ["08:00", "16:00"]
    assert funding["available_at"].dt.strftime("%H:%M").tolist() == ["08:30", "16:00"]


def test_afternoon_timestamps_mark_closes_without_a_monday(tmp_path):
    candles = make_candles(3, start="2022-05-04 16:00", freq="D")
    bars = import_bars(tmp_path, candles.to_csv(index=False))
    assert bars["available_at"].dt.tz_localize(None).tolist() == candles["time"].tolist()


def test_sunday_to_thursday_afternoons_require_stamps_unless_in_utc(tmp_path):
    candles = make_candles(5, start="2022-05-01 15:00", freq="D")
    with pytest.raises(UserError, match="--stamps close"):
        import_bars(tmp_path, candles.to_csv(index=False))
    candles["time"] = candles["time"].dt.tz_localize("UTC")
    assert import_bars(tmp_path, candles.to_csv(index=False))["time"].tolist() == candles["time"].tolist()


def test_friday_midnight_in_utc_requires_timezone(tmp_path):
    text = make_candles(4, start="2022-05-05 15:00Z", freq="7D").to_csv(index=False)
    with pytest.raises(UserError, match="--timezone Asia/Tokyo"):
        import_bars(tmp_path, text)
    assert import_bars(tmp_path, text, timezone="Asia/Tokyo")["available_at"][0] == pd.Timestamp("2022-05-06 15:00Z")


def test_alpaca_response_with_several_symbols_is_read(tmp_path):
    bars_by_symbol = {
        symbol: [{"t": f"2022-05-0{day}T04:00:00Z", "o": price, "c": price} for day in (2, 3)]
        for symbol, price in (("AA", 10), ("BB", 20))
    }
    bars = import_bars(tmp_path, json.dumps({"bars": bars_by_symbol, "next_page_token": None}), name="bars.json")
    assert bars[["asset", "close"]].to_numpy().tolist() == [["AA", 10], ["BB", 20]] * 2


def test_gate_candles_are_read(tmp_path):
    rows = [[str(1651449600 + 60 * minute), "770", "11", "12", "9", "10", "70", "true"] for minute in range(3)]
    bars = import_bars(tmp_path, json.dumps(rows), name="candles.json")
    assert bars.loc[0, ["open", "high", "low", "close", "volume"]].tolist() == [10, 12, 9, 11, 70]
