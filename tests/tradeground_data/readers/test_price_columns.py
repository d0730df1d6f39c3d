"""Column identification: headerless layouts, aliases, asset names, mixed files and trade ticks."""

import json

import numpy as np
import pandas as pd
import pytest

from tests.tradeground_data.readers.price_builders import import_bars, import_texts, make_candles, parse_hint
from tradeground_base.errors import UserError
from tradeground_data.source import MarketSource

OHLCV = ["open", "high", "low", "close", "volume"]
HEADERLESS_LAYOUTS = {
    "coinbase": "seconds low high open close volume",
    "kraken": "seconds open high low close volume count",
    "kraken_with_vwap": "seconds open high low close vwap volume count",
    "bybit": "milliseconds open high low close volume turnover",
    "okx": "milliseconds open high low close volume turnover turnover count",
    "kucoin": "seconds open close high low volume turnover",
    "metatrader": "date time_of_day open high low close volume",
    "histdata": "packed open high low close volume",
    "close_first": "seconds close high low open volume",
}


def add_vendor_columns(candles):
    seconds = (candles["time"] - pd.Timestamp(0)) // pd.Timedelta(seconds=1)
    return candles.assign(
        seconds=seconds,
        milliseconds=seconds * 1000,
        date=candles["time"].dt.strftime("%Y.%m.%d"),
        time_of_day=candles["time"].dt.strftime("%H:%M"),
        packed=candles["time"].dt.strftime("%Y%m%d %H%M%S"),
        vwap=(candles["open"] + candles["close"]) / 2,
        turnover=candles["volume"] * candles["close"],
        count=7,
    )


@pytest.mark.parametrize("layout", HEADERLESS_LAYOUTS)
@pytest.mark.parametrize("suffix", ["csv", "json"])
def test_headerless_layout_is_inferred(tmp_path, layout, suffix):
    candles = make_candles()
    newest_first = add_vendor_columns(candles)[HEADERLESS_LAYOUTS[layout].split()].iloc[::-1]
    text = newest_first.to_csv(header=False, index=False) if suffix == "csv" else newest_first.to_json(orient="values")
    bars = import_bars(tmp_path, text, f"prices.{suffix}")
    np.testing.assert_allclose(bars[OHLCV], candles[OHLCV])
    assert bars["time"].dt.tz_localize(None).tolist() == candles["time"].tolist()


def test_coinbase_order_is_inferred_from_constant_bars(tmp_path):
    rows = [[1709510400 + 3600 * hour, 48, 52, 50, 50, 3] for hour in range(4)]
    assert import_bars(tmp_path, json.dumps(rows), "candles.json").loc[0, OHLCV].tolist() == [50, 52, 48, 50, 3]


def test_headerless_adjusted_close_is_not_volume(tmp_path):
    candles = make_candles(freq="D")
    candles.insert(5, "adjusted", candles["close"] / 2)
    bars = import_bars(tmp_path, candles.to_csv(header=False, index=False))
    np.testing.assert_allclose(bars[["open", "volume"]], candles[["open", "volume"]] * [0.5, 2])


def test_column_positions_preserve_matching_layout(tmp_path):
    text = "1709510400,20,23,19,22,5,9\n1709514000,22,27,21,26,5,9\n"
    assert import_bars(tmp_path, text, columns={"time": "1", "close": "5"})["open"].tolist() == [20, 22]
    assert import_bars(tmp_path, text, columns={"time": "1", "close": "3"})["close"].tolist() == [23, 27]


def test_three_column_hint_selects_price_and_volume(tmp_path):
    text = "2024-03-04,20,5\n2024-03-05,22,6\n"
    with pytest.raises(UserError, match="no header") as error:
        import_bars(tmp_path, text)
    bars = import_bars(tmp_path, text, **parse_hint(error))
    assert bars[["close", "volume"]].to_numpy().tolist() == [[20, 5], [22, 6]]


def test_unknown_headerless_layout_is_rejected(tmp_path):
    with pytest.raises(UserError, match="fit no known layout"):
        import_bars(tmp_path, "1709510400,90000,21,23,19,20,5\n1709514000,80000,22,24,20,21,5\n")


@pytest.mark.parametrize(
    "header",
    [
        "日期,开盘,收盘,最高,最低,成交量",
        "日付,始値,終値,高値,安値,出来高",
        "Datum,Eröffnung,Schluss,Hoch,Tief,Volumen",
        "DATE,OPEN,LTP,HIGH,LOW,VOLUME",
        "T,O,C,H,L,V",
        "date,adj_open,adj_close,adj_high,adj_low,volume",
        "Index,AAA.Open,AAA.Close,AAA.High,AAA.Low,AAA.Volume",
        "date,quote.open,quote.close,quote.high,quote.low,quote.volume",
    ],
)
def test_header_aliases_map_to_ohlcv(tmp_path, header):
    bars = import_bars(tmp_path, f"{header}\n2024-03-04,20,21,23,19,500\n2024-03-05,21,22,24,18,600\n")
    assert bars[OHLCV].to_numpy().tolist() == [[20, 23, 19, 21, 500], [21, 24, 18, 22, 600]]


@pytest.mark.parametrize("name", ["PREV. CLOSE", "Prev.Close", "prev.close", "PREV_CLOSE", "Close %", "52W Close"])
def test_partial_name_does_not_match_close(tmp_path, name, capsys):
    text = f"Date,OPEN,HIGH,LOW,{name},FINAL\n2024-03-04,20,23,19,20,22\n2024-03-05,22,25,21,22,24\n"
    with pytest.raises(UserError, match="--column close=NAME"):
        import_bars(tmp_path, text)
    assert import_bars(tmp_path, text.replace("FINAL", "LTP"))["close"].tolist() == [22, 24]
    assert f"columns not used: {name}." in capsys.readouterr().err


@pytest.mark.parametrize("header", ["AAPL,C", "COIN,LOW", "C,V", "AAPL_Close,KO_Close", "Close AAPL,Close KO"])
def test_wide_table_keeps_every_asset(tmp_path, header):
    bars = import_bars(tmp_path, f"Date,{header}\n2024-03-04,20,70\n2024-03-05,21,71\n")
    expected = header.replace("_Close", "").replace("Close ", "").split(",")
    assert bars.groupby("asset")["close"].last().to_dict() == dict(zip(expected, [21, 71], strict=True))


@pytest.mark.parametrize(
    "header", ["observation_date,DGS10", "DATE,UNRATE", "date,XYZ", "date,CPI,GDP", "date,DGS2,DGS10", "date,甲,乙"]
)
def test_economic_series_import_requires_stream(tmp_path, header):
    values = ",3.5" * header.count(",")
    text = f"{header}\n2024-03-04{values}\n2024-03-05{values}\n"
    with pytest.raises(UserError, match=r"separately .* --stream"):
        import_texts(tmp_path, {"series.csv": text})
    assert set(import_texts(tmp_path, {"series.csv": text}, stream="indices")) == {"indices"}


@pytest.mark.parametrize("header", ["observation_date,DGS10", "date,甲,乙", "date,max,min", "DATE,OP,HI,LO,CL"])
def test_economic_series_is_rejected_as_market(tmp_path, header):
    values = ",3.5" * header.count(",")
    (tmp_path / "series.csv").write_text(f"{header}\n2024-03-04{values}\n2024-03-05{values}\n", encoding="utf-8")
    with pytest.raises(UserError, match="--column close=NAME"):
        MarketSource(market=str(tmp_path / "series.csv")).load_market()


def test_wide_table_with_remarks_loads(tmp_path, capsys):
    bars = import_bars(tmp_path, "Date,KO,PG,Remarks\n2024-03-04,20,70,checked\n2024-03-05,21,71,\n")
    assert set(bars["asset"]) == {"KO", "PG"}
    assert "columns not used: Remarks." in capsys.readouterr().err


def test_hint_suggests_asset_column(tmp_path):
    text = "date,close,Name\n2024-03-04,1,AA\n2024-03-05,2,AA\n2024-03-04,7,BB\n2024-03-05,8,BB\n"
    with pytest.raises(UserError, match="differ in 'Name'") as error:
        import_bars(tmp_path, text)
    bars = import_bars(tmp_path, text, **parse_hint(error))
    assert bars.groupby("asset")["close"].last().to_dict() == {"AA": 2, "BB": 8}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("NASDAQ_MSFT, 1D.csv", "MSFT"),
        ("NYSE_BRK.B, 1W_3f2a1.csv", "BRK.B"),
        ("NYSE_F, 60 (1).csv", "F"),
        ("BINANCE_ETHUSDT.P, 240.csv", "ETHUSDT"),
        ("KRAKEN_BTC_USD_daily.csv", "BTCUSD"),
        ("NSE-TCS.csv", "TCS"),
        ("NASDAQ.csv", "NASDAQ"),
        ("EURUSD1440.csv", "EURUSD"),
        ("DAT_ASCII_GBPJPY_M1_2023.csv", "GBPJPY"),
        ("DAILY_KO.csv", "KO"),
        ("BRK-A.csv", "BRK-A"),
        ("7203.T.csv", "7203.T"),
        ("msft.us.txt", "MSFT"),
        ("prices_2024.csv", "ASSET"),
    ],
)
def test_asset_is_parsed_from_file_name(tmp_path, name, expected):
    assert set(import_bars(tmp_path, "date,close\n2024-03-04,1\n2024-03-05,2\n", name)["asset"]) == {expected}


def test_headlines_in_bar_file_are_available_at_close(tmp_path):
    candles = make_candles(3, start="2024-03-04 10:00").assign(headline=["Rally", None, "Slump"])
    streams = import_texts(tmp_path, {"ETH.csv": candles.to_csv(index=False)})
    assert streams["bars"]["close"].tolist() == candles["close"].tolist()
    assert streams["news"]["title"].tolist() == ["Rally", "Slump"]
    assert streams["news"]["available_at"].dt.hour.tolist() == [11, 13]


def test_events_in_bar_file_are_imported(tmp_path):
    candles = make_candles(3, freq="D").assign(event=[None, "Upgrade", None])
    streams = import_texts(tmp_path, {"ETH.csv": candles.to_csv(index=False)})
    assert len(streams["bars"]) == 3
    assert streams["events"]["description"].tolist() == ["Upgrade"]


def test_daily_prices_with_headlines_are_bars(tmp_path):
    streams = import_texts(tmp_path, {"ETH.csv": "date,price,news\n2024-03-04,20,Rally\n2024-03-05,21,\n"})
    assert streams["bars"]["close"].tolist() == [20, 21]
    assert streams["news"]["title"].tolist() == ["Rally"]


def test_prices_in_irregular_news_rows_are_not_bars(tmp_path, capsys):
    rows = [f"2024-03-04 {time},Story {time},20,22\n" for time in ("09:03", "09:41", "13:10", "13:15")]
    assert set(import_texts(tmp_path, {"news.csv": "time,title,open,close\n" + "".join(rows)})) == {"news"}
    assert "columns not used: open, close." in capsys.readouterr().err


def test_metrics_in_bar_file_are_imported(tmp_path, capsys):
    candles = make_candles(3, freq="D").assign(hash_rate=[5, 6, 7], mvrv=2, quote_volume=9)
    streams = import_texts(tmp_path, {"ETH.csv": candles.to_csv(index=False)})
    assert len(streams["bars"]) == 3
    assert streams["metrics"].groupby("name")["value"].last().to_dict() == {"ETH hash_rate": 7, "ETH mvrv": 2}
    assert "columns not used: quote_volume." in capsys.readouterr().err


def test_unused_bar_columns_are_reported_and_importable(tmp_path, capsys):
    texts = {"ETH.csv": make_candles(3, freq="D").assign(open_interest=4).to_csv(index=False)}
    assert set(import_texts(tmp_path, texts)) == {"bars"}
    assert "columns not used: open_interest." in capsys.readouterr().err
    assert set(import_texts(tmp_path, texts, stream="metrics")["metrics"]["name"]) == {"ETH open_interest"}


def test_percent_funding_rate_is_converted_to_fraction(tmp_path):
    text = "time,Funding Rate (%)\n2024-03-04 00:00,0.01\n2024-03-04 08:00,0.02%\n"
    assert import_texts(tmp_path, {"BTCUSDT.csv": text})["funding"]["rate"].tolist() == pytest.approx([1e-4, 2e-4])


TRADES = [(0, 50.0, 1.0, "buy"), (0, 52.0, 2.0, "buy"), (30, 49.0, 4.0, "sell"), (185, 51.0, 8.0, "sell")]


@pytest.mark.parametrize("layout", ["named", "newest_first", "binance"])
def test_trades_are_aggregated_into_bars(tmp_path, layout):
    rows = [f"{1709510400 + second},{side},{size},{price}\n" for second, price, size, side in TRADES]
    text = "timestamp,side,size,price\n" + "".join(rows[::-1] if layout == "newest_first" else rows)
    if layout == "binance":
        text = "".join(
            f"{index},{price},{size},{price * size},{(1709510400 + second) * 1000},{side == 'sell'},True\n"
            for index, (second, price, size, side) in enumerate(TRADES)
        )
    with pytest.raises(UserError, match="--interval 1m"):
        import_bars(tmp_path, text)
    bars = import_bars(tmp_path, text, interval="1m")
    assert bars[[*OHLCV, "buy_volume"]].to_numpy().tolist() == [[50, 52, 49, 49, 7, 3], [51, 51, 51, 51, 8, 0]]
    assert bars["available_at"].dt.minute.tolist() == [1, 4]
    market = MarketSource(market=str(tmp_path / "prices.csv"), interval="1m").load_market()
    assert market.clock.close.tolist() == [49, 51]


def test_unrecognized_trade_side_is_rejected(tmp_path):
    text = "time,side,size,price\n1709510400,buy,1,50\n1709510400,bid,2,51\n1709510470,sell,4,52\n"
    with pytest.raises(UserError, match="row 3: side 'bid' is not one of") as error:
        import_bars(tmp_path, text, interval="1m")
    assert import_bars(tmp_path, text, interval="1m", **parse_hint(error))["volume"].tolist() == [3, 4]


def test_import_interval_must_match_bar_length(tmp_path):
    with pytest.raises(UserError, match="holds 1h bars, and --interval 4h"):
        import_bars(tmp_path, make_candles().to_csv(index=False), interval="4h")
