"""Bars and order books in vendor layouts and user-edited layouts."""

import gzip
import json
import time
import zipfile

import numpy as np
import pandas as pd
import pytest

from tests.support.order_book import write_order_book
from tradeground_base.errors import UserError
from tradeground_data.readers import csv_files, files
from tradeground_data.source import MarketSource

HEADER = "date,open,high,low,close,volume\n"
ROWS = ["2024-01-12,1000.5,1200,900,1100.25,10\n", "2024-01-13,1100,1300,1000,1250,1500\n"]
REFERENCE_CSV = HEADER + "".join(ROWS)
TIMES_MS = (1705017600000, 1705104000000)


@pytest.fixture
def market_loader(tmp_path):
    def load_market_file(content, name="prices.csv", **options):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return MarketSource(market=str(tmp_path / name), **options).load_market()

    return load_market_file


def format_minutes(times):
    return [str(timestamp)[5:16] for timestamp in times]


def assert_expected_bars(market):
    (bars,) = market.assets.values()
    assert format_minutes(bars.time) == ["01-12T00:00", "01-13T00:00"]
    assert format_minutes(bars.available_at) == ["01-13T00:00", "01-14T00:00"]
    values = np.array([bars.open, bars.high, bars.low, bars.close, bars.volume]).T
    assert values.tolist() == [[1000.5, 1200, 900, 1100.25, 10], [1100, 1300, 1000, 1250, 1500]]


CSV_LAYOUTS = {
    "reference": REFERENCE_CSV,
    "european": "\ufeff" + REFERENCE_CSV.upper().replace(",", ";").replace(".", ",").replace("\n", "\r\n"),
    "title, empty rows, newest first": f"Close prices,,,,,\n\n{HEADER}{ROWS[1]},,,,,\n  \n{ROWS[0]}\n",
    "concatenated": HEADER + ROWS[0] + REFERENCE_CSV,
    "tabs": REFERENCE_CSV.replace(",", "\t"),
    "trailing commas": HEADER + "".join(row.replace("\n", ",\n") for row in ROWS),
    "unnamed index": REFERENCE_CSV.removeprefix("date"),
    "holiday": REFERENCE_CSV + "2024-01-14,null,null,null,null,null\n",
    "binance": f"{TIMES_MS[0]},1000.5,1200,900,1100.25,10,{TIMES_MS[1] - 1},1,1,4,1,0\n"
    f"{TIMES_MS[1]}000,1100,1300,1000,1250,1500,1705190399999999,1,1,4,1,0\n",
    "cryptodatadownload": "https://www.CryptoDataDownload.com\n"
    "Unix,Date,Symbol,Open,High,Low,Close,Volume USDT,Volume BTC\n"
    f"{TIMES_MS[1]},2024-01-13,BTC/USDT,1100,1300,1000,1250,9,1500\n"
    f"{TIMES_MS[0] // 1000},x,BTC/USDT,1000.5,1200,900,1100.25,9,10\n",
    "coinmarketcap": "timeOpen;timeClose;name;open;high;low;close;volume;timestamp\n"
    + "".join(
        f'"{row[:10]}T00:00:00.000Z";"{row[:10]}T23:59:59.999Z";2781;{row[11:-1].replace(",", ";")};x\n' for row in ROWS
    ),
    "investing": '"Date","Price","Open","High","Low","Vol.","Change %"\n'
    '"01/13/2024","1,250.0","1,100.0","1,300.0","1,000.0","1.5K","2.88%"\n'
    '"01/12/2024","1,100.25","1,000.5","1,200.0","900.0","0.01K","-1%"\n',
    "yfinance": "Price,Open,High,Low,Close,Volume\nTicker,SPY,SPY,SPY,SPY,SPY\nDate,,,,,\n" + "".join(ROWS),
    "tradingview": f"time,open,high,low,close,Volume,Volume MA\n{TIMES_MS[0] // 1000}{ROWS[0][10:-1]},NaN\n"
    f"{TIMES_MS[1] // 1000}{ROWS[1][10:-1]},755\n",
    "date beside time": "Date,Time,Open,High,Low,Close,Volume\n"
    + "".join(f"{row[:10].replace('-', '.')},00:00{row[10:]}" for row in ROWS),
    "timestamped at the last tick": HEADER + "".join(f"{row[:10]} 23:59:59.999{row[10:]}" for row in ROWS),
    "timestamped at the last minute": HEADER + "".join(f"{row[:10]} 23:59{row[10:]}" for row in ROWS),
    "timestamped at the close": f"close_time{HEADER[4:]}{TIMES_MS[1]}{ROWS[0][10:]}1705190400000{ROWS[1][10:]}",
}


@pytest.mark.parametrize("layout", CSV_LAYOUTS)
def test_csv_layout_matches_reference_bars(market_loader, layout):
    assert_expected_bars(market_loader(CSV_LAYOUTS[layout]))


def test_file_formats_match_reference_bars(market_loader, tmp_path):
    assert_expected_bars(market_loader(gzip.compress(REFERENCE_CSV.encode()), "a.csv.gz"))
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("BTCUSDT-1d.csv", REFERENCE_CSV)
        archive.writestr("__MACOSX/._BTCUSDT-1d.csv", b"\xff")
    frame = pd.read_csv(tmp_path / "a.csv.gz", parse_dates=["date"])
    frame.set_index("date").rename_axis(None).to_parquet(tmp_path / "a.parquet")
    frame.assign(date=frame["date"].dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")).to_feather(
        tmp_path / "a.feather"
    )
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True, date_format="iso")
    (tmp_path / "a.json").write_text(json.dumps(frame.assign(date=TIMES_MS).to_numpy().tolist()))
    for suffix in ("zip", "parquet", "feather", "jsonl", "json"):
        assert_expected_bars(market_loader(None, f"a.{suffix}"))
    frame.assign(date=TIMES_MS).to_json(tmp_path / "columns.json", date_format="iso")
    pd.concat({"SPY": frame.set_index("date").rename(columns=str.title)}, axis=1).swaplevel(axis=1).to_parquet(
        tmp_path / "yahoo.parquet"
    )
    for name in ("columns.json", "yahoo.parquet"):
        assert_expected_bars(market_loader(None, name))
    assert list(market_loader(None, "a.zip").assets) == ["BTCUSDT"]


def test_system_timezone_is_ignored(market_loader, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "Pacific/Auckland")
        time.tzset()
        for layout in ("reference", "binance", "investing"):
            assert_expected_bars(market_loader(CSV_LAYOUTS[layout]))
    time.tzset()


def test_parse_options_resolve_ambiguous_file(market_loader):
    text = "When;Kurs\n01/02/2024 10:00;1.234\n01/02/2024 11:00;2\n"
    parse_options = {"columns": {"close": "kurs"}, "timezone": "Europe/Berlin", "stamps": "close"}
    bars = market_loader(text, date_order="dmy", decimal="comma", **parse_options).clock
    assert bars.close.tolist() == bars.open.tolist() == [1234, 2]
    assert format_minutes(bars.available_at) == ["02-01T09:00", "02-01T10:00"]
    with pytest.raises(UserError, match=r"row 2: Kurs '1\.234' can be read two ways\. Add --decimal"):
        market_loader(text, date_order="dmy", **parse_options)


def test_adjusted_close_scales_prices_and_volume(market_loader):
    text = "Date,Open,High,Low,Close,Adj Close,Volume\n"
    text += "2024-01-02,396,404,392,400,100,5\n2024-01-03,100,102,99,101,101,20\n"
    bars = market_loader(text).clock
    assert bars.open.tolist() == [99, 100]
    assert bars.close.tolist() == [100, 101]
    assert bars.volume.tolist() == [20, 20]
    assert market_loader(text, columns={"close": "Close"}).clock.close.tolist() == [400, 101]


def test_wide_and_long_tables_match(market_loader):
    wide = market_loader(
        "Date,V,LOW,KO,T\n2024-01-02,1,3,5,7\n2024-01-03,2,4,N/A,8\n2024-01-04,2,4,6,8\n", assets="ko,V"
    )
    long = "date,tic,close\n2024-01-02,V,1\n2024-01-03,V,2\n2024-01-04,V,2\n2024-01-02,KO,5\n2024-01-04,KO,6\n"
    assert {name: bars.close.tolist() for name, bars in wide.assets.items()} == {"KO": [5, 6], "V": [1, 2, 2]}
    assert market_loader(long).assets["V"].close.tolist() == [1, 2, 2]
    grouped = market_loader(
        "Ticker,A,A,B,B\nPrice,Open,Close,Open,Close\nDate,,,,\n2024-01-02,1,2,3,4\n2024-01-03,5,6,7,8\n"
    )
    assert grouped.assets["A"].close.tolist() == [2, 6]
    assert grouped.assets["B"].open.tolist() == [3, 7]


def test_price_samples_have_no_delay_or_volume(market_loader):
    chart = {"prices": [[TIMES_MS[0], 5], [TIMES_MS[1], 6]], "total_volumes": [[TIMES_MS[0], 9], [TIMES_MS[1], 9]]}
    bars = market_loader(json.dumps(chart), "chart.json").clock
    assert format_minutes(bars.available_at) == format_minutes(bars.time) == ["01-12T00:00", "01-13T00:00"]
    assert np.isnan(bars.volume).all()


def test_monthly_bars_close_at_month_end(market_loader):
    opened = market_loader("date,close\n2023-01-01,1\n2023-02-01,2\n2023-03-01,3\n2023-04-01,3\n").clock
    closed = market_loader("date,close\n2023-01-31,1\n2023-02-28,2\n2023-03-31,3\n", stamps="close").clock
    assert (
        format_minutes(opened.available_at[:3])
        == format_minutes(closed.available_at)
        == [f"0{month}-01T00:00" for month in (2, 3, 4)]
    )


def test_gaps_are_preserved_and_resampled(market_loader):
    text = "time,close\n" + "".join(f"2024-01-01 0{hour}:00,{hour + 1}\n" for hour in (0, 1, 2, 7))
    assert format_minutes(market_loader(text).clock.available_at) == [f"01-01T0{hour}:00" for hour in (1, 2, 3, 8)]
    assert market_loader(text, interval="4h").clock.close.tolist() == [3, 8]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "title\n\n" + REFERENCE_CSV + "\n2024-01-14,1,1,1,0,1\n",
            "prices.csv, row 7: close '0' is not a positive price",
        ),
        (REFERENCE_CSV + "2024-01-13,1100,1300,1000,1251,1500\n", r"row 4 conflicts with .*row 3.*close is 1251"),
        (REFERENCE_CSV + "2024-01-14,1,1,1,oops,1\n", "row 4: close 'oops' is not a number"),
        (REFERENCE_CSV + "2024-01-14,1,1,1,,1\n", "row 4: close is empty"),
        (REFERENCE_CSV + "2024-01-14,1,1,2,1,1\n", "row 4: high '1' is below"),
        (REFERENCE_CSV + ",1,1,1,1,1\n", "row 4: date is empty"),
        (REFERENCE_CSV + "2024-01-14,1,1,1,1", "row 4: it has 5 cells where the header has 6"),
        (REFERENCE_CSV + '2024-01-14,1,1,1,1,"1\n2024-01-15,1,1,1,1,1\n', "row 4: a quote is not closed"),
        ("date,close\n01/01/2024,1\n01/02/2024,2\n", "row 3: date '01/02/2024' can be read two ways"),
        ("date,A,B\n2024-01-01,1,2\n2024-01-02,2,-1\n", "row 3: B '-1' is not a positive price"),
        ("date,close,close\n2024-01-01,1,2\n", "two columns named 'close'"),
        ("date,open,high,low,volume\n2024-01-01,1,1,1,1\n", "has no close column"),
        ("Datum,Maks,Min,Kurs\n2024-01-01,3,1,2\n", "if each column is an asset"),
        ("date,headline\n2024-01-01,Hello\n", "holds news, not prices"),
        (HEADER + ROWS[0], "only one bar"),
        (HEADER, "has no rows"),
        ("", "holds no table"),
        (REFERENCE_CSV.encode("utf-16"), "--encoding"),
        ("time,bid,ask\n2024-01-01 10:00,3,2\n", "row 2: .* best bid above the best ask"),
    ],
)
def test_invalid_file_error_reports_location(market_loader, text, message):
    with pytest.raises(UserError, match=message):
        market_loader(text)


@pytest.mark.parametrize("name", ["a.csv.gz", "a.zip", "a.parquet", "a.feather", "a.json", "a.tar.xz"])
def test_corrupt_file_error_reports_file_name(market_loader, name):
    with pytest.raises(UserError, match=name):
        market_loader(gzip.compress(REFERENCE_CSV.encode())[:-12], name)


def test_oversized_file_is_rejected(market_loader, tmp_path, monkeypatch):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(files.MAX_BYTES + 1)
    with pytest.raises(UserError, match="over the limit of 4,096 MiB"):
        market_loader(None, "huge.csv")
    monkeypatch.setattr(files, "MAX_BYTES", 1000)
    with pytest.raises(UserError, match="over the limit"):
        market_loader(gzip.compress((REFERENCE_CSV * 100).encode()), "small.csv.gz")


def test_finrl_book_layout_is_parsed(market_loader):
    market = market_loader(
        ",system_time,midpoint,buys,sells,bids_distance_0,bids_notional_0,bids_limit_notional_0,"
        "asks_distance_0,asks_notional_0\n"
        + "".join(
            f"0,2021-04-07 11:32:4{second}.1+00:00,56035.995,7,8,-8.9228358e-08,112071.98,5,8.9228358e-08,28018\n"
            for second in (2, 3)
        )
    )
    book = market.streams["book"]
    bars = market.clock
    assert book.loc[0, "bid_price_0":"sell_value"].tolist() == pytest.approx([56035.99, 2, 56036, 0.5, 7, 8], 1e-12)
    # The second row repeats the first, so its flows are zero.
    assert book["buy_value"].tolist() == [7, 0]
    assert book["bids_limit_notional_0"].tolist() == [5, 0]
    assert bars.open.tolist() == bars.close.tolist() == pytest.approx([56035.995] * 2)
    assert (bars.time == bars.available_at).all()
    assert np.isnan(bars.volume).all()


def test_tardis_book_is_available_at_local_timestamp(market_loader):
    levels = ",".join(
        f"{side}[{depth}].{quantity}"
        for depth in range(3)
        for side in ("asks", "bids")
        for quantity in ("price", "amount")
    )
    rows = [(1000, 101), (1000, 102), (9000, 103)]
    text = "".join(
        f"x,btcusdt,{TIMES_MS[0]}000,{TIMES_MS[0] * 1000 + delay},{ask},1,99,2,110,3,,,,,,\n" for delay, ask in rows
    )
    book = market_loader(f"exchange,symbol,timestamp,local_timestamp,{levels}\n{text}").streams["book"]
    assert book["available_at"].dt.microsecond.tolist() == [1000, 9000]
    assert book["ask_price_0"].tolist() == [102, 103]
    assert book["ask_size_1"].tolist() == [3, 3]
    assert book["bid_price_1"].isna().all()
    assert "bid_price_2" not in book


def test_chunked_book_preserves_content_and_row_numbers(market_loader, tmp_path, monkeypatch):
    write_order_book(tmp_path / "book.csv", 200)
    expected = market_loader(None, "book.csv")
    monkeypatch.setattr(csv_files, "CHUNK_BYTES", 70_000)
    assert market_loader(None, "book.csv").content_hash == expected.content_hash
    lines = (tmp_path / "book.csv").read_text().splitlines(keepends=True)
    assert (
        market_loader("".join([*lines[:90], "\n", *lines[:89:-1]])).clock.close.tolist()
        == expected.clock.close.tolist()
    )
    lines[150] = lines[150].rpartition(",")[0] + ",oops\n"
    with pytest.raises(UserError, match="row 151: asks_market_notional_14 'oops'"):
        market_loader("".join(lines))


def test_sp500_sample_loads():
    sp500 = MarketSource(market="sample:sp500").load_market().assets["SP500"]
    assert len(sp500) == 5031
    assert str(sp500.time[0])[:10] == "1999-01-04"
    assert sp500.close[0] == 1228.099976


def test_simulated_market_supports_asset_selection_but_not_resampling():
    full_market = MarketSource(market="sim:portfolio,bars=50").load_market()
    last_asset = list(full_market.assets)[-1]
    single_asset_market = MarketSource(market="sim:portfolio,bars=50", assets=last_asset).load_market()
    np.testing.assert_array_equal(single_asset_market.planted.returns, full_market.planted.returns[:, -1:])
    with pytest.raises(UserError, match="simulated"):
        MarketSource(market="sim:easy", interval="4h").load_market()
