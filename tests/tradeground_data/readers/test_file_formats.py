"""Workbooks, encodings, JSON envelopes, two-level headers and order books."""

import json
from datetime import date, datetime

import openpyxl
import pandas as pd
import pytest

from tests.support.order_book import write_order_book
from tradeground_base.errors import UserError
from tradeground_data.readers import csv_files, json_files, workbooks
from tradeground_data.readers.config import ImportConfig
from tradeground_data.readers.importer import read_files
from tradeground_data.tables import MarketTables

START_SECONDS = 1717372800  # 2024-06-03 00:00 UTC
FIELDS = ["open", "high", "low", "close", "volume"]
BARS = [[20, 23, 19, 22, 7], [22, 25, 21, 24, 8]]
TIMED_BARS = [[START_SECONDS + 60 * index, *bar] for index, bar in enumerate(BARS)]


def read_streams(path, **options):
    return MarketTables("test").merge_rows(read_files([path], ImportConfig(**options))).streams


def read_json_bars(directory, value):
    path = directory / "response.json"
    path.write_text(json.dumps(value))
    return read_streams(path)["bars"]


def write_workbook(path, **rows_by_sheet):
    workbook = openpyxl.Workbook()
    for name, rows in rows_by_sheet.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


def format_times(times):
    return times.dt.strftime("%m-%d %H:%M").tolist()


def make_alpha_vantage_response(series_name, times):
    keys = ["1. open", "2. high", "3. low", "4. close", "5. volume"]
    series = {time: dict(zip(keys, map(str, bar), strict=True)) for time, bar in zip(times, BARS, strict=True)}
    return {"Meta Data": {"2. Symbol": "ACME", "6. Time Zone": "US/Eastern"}, series_name: series}


BAR_COLUMNS = dict(zip(FIELDS, zip(*BARS, strict=True), strict=True))
BAR_RECORDS = [dict(zip(FIELDS, bar, strict=True)) for bar in BARS]
RESPONSES = {
    "kraken": {
        "error": [],
        "result": {"ACME": [[*row[:5], 21.5, row[5], 3] for row in TIMED_BARS], "last": START_SECONDS},
    },
    "bybit": {"retCode": 0, "result": {"symbol": "ACME", "list": [[*row, 150] for row in TIMED_BARS[::-1]]}},
    "alpha_vantage": make_alpha_vantage_response("Time Series (1min)", ["2024-06-02 20:00:00", "2024-06-02 20:01:00"]),
    "polygon": {"ticker": "ACME", "results": [dict(zip("tohlcv", row, strict=True)) for row in TIMED_BARS]},
    "twelve_data": {
        "meta": {"symbol": "ACME", "exchange_timezone": "Asia/Tokyo"},
        "values": [{"datetime": f"2024-06-03 09:0{index}:00"} | record for index, record in enumerate(BAR_RECORDS)],
    },
    "yahoo": {
        "chart": {
            "result": [
                {
                    "meta": {"symbol": "ACME"},
                    "timestamp": [START_SECONDS, START_SECONDS + 60],
                    "indicators": {"quote": [BAR_COLUMNS]},
                }
            ]
        }
    },
    "parallel_arrays": {"symbol": "ACME", "status": "ok", "t": [START_SECONDS, START_SECONDS + 60], **BAR_COLUMNS},
}


@pytest.mark.parametrize("vendor", RESPONSES)
def test_json_envelope_gives_bars_with_symbol_and_utc_times(tmp_path, vendor):
    bars = read_json_bars(tmp_path, RESPONSES[vendor])
    assert bars[FIELDS].to_numpy().tolist() == BARS
    assert bars["asset"].tolist() == ["ACME", "ACME"]
    assert format_times(bars["time"]) == ["06-03 00:00", "06-03 00:01"]


def test_alpha_vantage_weekly_dates_mark_closes(tmp_path):
    bars = read_json_bars(tmp_path, make_alpha_vantage_response("Weekly Time Series", ["2024-06-07", "2024-06-14"]))
    assert format_times(bars["available_at"]) == ["06-08 00:00", "06-15 00:00"]


@pytest.mark.parametrize("orient", ["split", "index", "columns"])
def test_pandas_json_keeps_column_names(tmp_path, orient):
    frame = pd.DataFrame(BARS, pd.date_range("2024-06-03", periods=2), FIELDS).iloc[:, ::-1]
    bars = read_json_bars(tmp_path, json.loads(frame.to_json(orient=orient, date_format="iso")))
    assert bars[FIELDS].to_numpy().tolist() == BARS


def test_json_with_too_many_keys_is_rejected(tmp_path):
    with pytest.raises(UserError, match="distinct keys"):
        read_json_bars(tmp_path, [dict.fromkeys(map(str, range(json_files.MAX_COLUMNS + 1)), 1)])


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
@pytest.mark.parametrize("level_names", [[None, None], ["Price", "Ticker"], ["Attributes", "Symbols"]])
@pytest.mark.parametrize("tickers_first", [False, True])
def test_two_level_header_gives_one_asset_per_ticker(tmp_path, suffix, level_names, tickers_first):
    columns = pd.MultiIndex.from_product([["Close", "Open"], ["AAA", "7203.T"]], names=level_names)
    index = pd.date_range("2024-06-03", periods=2, name="Date")
    frame = pd.DataFrame([[11, 51, 10, 50], [12, 52, 11, 51]], index, columns)
    if tickers_first:
        frame = frame.swaplevel(axis=1).sort_index(axis=1)
    path = tmp_path / f"prices.{suffix}"
    (frame.to_csv if suffix == "csv" else frame.to_excel)(path)
    bars = read_streams(path)["bars"]
    assert bars.groupby("asset")["close"].agg(list).to_dict() == {"AAA": [11, 12], "7203.T": [51, 52]}
    assert bars.groupby("asset")["open"].agg(list).to_dict() == {"AAA": [10, 11], "7203.T": [50, 51]}


def test_workbook_reads_typed_cells_below_title(tmp_path):
    rows = [[], [None, "Funding of one contract"], [None, "time", "funding_rate"]]
    rows += [[None, datetime(2024, 6, 3, 0), 1e-05], [], [None, datetime(2024, 6, 3, 8), -0.002]]
    funding = read_streams(write_workbook(tmp_path / "BTCUSDT.xlsx", Rates=rows))["funding"]
    assert funding["rate"].tolist() == [1e-05, -0.002]
    assert format_times(funding["available_at"]) == ["06-03 00:00", "06-03 08:00"]


def test_workbook_typed_numbers_ignore_decimal_mark(tmp_path):
    rows = [["date", "close"], [date(2024, 6, 3), 1.234], [date(2024, 6, 4), "1,25"]]
    bars = read_streams(write_workbook(tmp_path / "prices.xlsx", Prices=rows))["bars"]
    assert bars["close"].tolist() == [1.234, 1.25]


def test_workbook_error_reports_row_number(tmp_path):
    rows = [[], ["date", "close"], [date(2024, 6, 3), 1], [date(2024, 6, 4), "#DIV/0!"]]
    with pytest.raises(UserError, match="row 4: close '#DIV/0!' is not a number"):
        read_streams(write_workbook(tmp_path / "prices.xlsx", Prices=rows))


def test_workbook_with_several_worksheets_requires_sheet(tmp_path):
    rows = [["date", "close"], [date(2024, 6, 3), 1], [date(2024, 6, 4), 2]]
    path = write_workbook(tmp_path / "prices.xlsx", Draft=rows[:2], Prices=rows)
    with pytest.raises(UserError, match=r"'Draft', 'Prices'.*--sheet"):
        read_streams(path)
    with pytest.raises(UserError, match="Did you mean 'Prices'"):
        read_streams(path, sheet="Price")
    assert read_streams(path, sheet="Prices")["bars"]["close"].tolist() == [1, 2]


def test_undated_worksheet_is_skipped_and_reported(tmp_path, capsys):
    rows = [["date", "close"], [date(2024, 6, 3), 1], [date(2024, 6, 4), 2]]
    path = write_workbook(tmp_path / "prices.xlsx", Notes=[["Source", "An exchange"]], Prices=rows)
    assert read_streams(path)["bars"]["close"].tolist() == [1, 2]
    assert "not used: 'Notes'" in capsys.readouterr().err


def test_oversized_or_corrupt_workbook_is_rejected(tmp_path, monkeypatch):
    path = write_workbook(tmp_path / "prices.xlsx", Prices=[["date", "close"]] * 3)
    monkeypatch.setattr(workbooks, "MAX_SHEET_CELLS", 5)
    with pytest.raises(UserError, match="limit of 5 cells"):
        read_streams(path)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UserError, match=r"prices\.xlsx cannot be read"):
        read_streams(path)


@pytest.mark.parametrize("suffix", ["csv", "json", "jsonl"])
@pytest.mark.parametrize(("encoding", "title"), [("cp1252", "Café €"), ("gb18030", "市场走高"), ("utf-16", "Café")])
def test_non_utf8_file_requires_encoding_option(tmp_path, suffix, encoding, title):
    news = pd.DataFrame({"time": ["2024-06-03 10:00", "2024-06-04 10:00"], "title": title})
    text = news.to_csv(index=False)
    if suffix != "csv":
        text = news.to_json(orient="records", lines=suffix == "jsonl", force_ascii=False)
    path = tmp_path / f"news.{suffix}"
    path.write_bytes(text.encode(encoding))
    with pytest.raises(UserError, match=f"--encoding.*{encoding}"):
        read_streams(path)
    assert read_streams(path, encoding=encoding)["news"]["title"].tolist() == [title, title]


def test_column_position_is_not_matched_as_header(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text(f"{START_SECONDS},20,2\n{START_SECONDS + 60},21,2\n")
    assert read_streams(path, columns={"time": "1", "close": "2"})["bars"]["close"].tolist() == [20, 21]


def test_full_width_row_with_hash_prefix_is_not_comment(tmp_path):
    path = tmp_path / "news.csv"
    path.write_text("title,time\n#1 fund closes,2024-06-03 10:00\n# end of export\n")
    assert read_streams(path)["news"]["title"].tolist() == ["#1 fund closes"]


def test_listed_book_levels_are_sorted_best_first(tmp_path):
    path = tmp_path / "book.json"
    path.write_text(
        json.dumps([{"time": START_SECONDS, "bids": [[97, 1], [99, 2]], "asks": [["104", "3"], ["101", "4"]]}])
    )
    book = read_streams(path)["book"]
    assert book.loc[0, "bid_price_0":"ask_size_0"].tolist() == [99, 2, 101, 4]
    assert book.loc[0, ["bid_price_1", "ask_price_1"]].tolist() == [97, 104]


def test_one_sided_book_rows_are_reported(tmp_path, capsys):
    path = tmp_path / "book.csv"
    path.write_text(f"time,bid,ask\n{START_SECONDS},99,101\n{START_SECONDS + 1},,101\n")
    assert len(read_streams(path)["book"]) == 1
    assert "1 rows without a best bid or a best ask" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "options"),
    [("book.csv.gz", {}), ("book.csv", {"quoting": 1}), ("book.csv", {"sep": ";", "decimal": ","})],
)
def test_chunked_book_matches_unchunked_across_csv_dialects(tmp_path, monkeypatch, name, options):
    source = tmp_path / "source.csv"
    write_order_book(source, 100)
    expected = read_streams(source)["book"]
    pd.read_csv(source).to_csv(tmp_path / name, index=False, **options)
    monkeypatch.setattr(csv_files, "CHUNK_BYTES", 80_000)
    pd.testing.assert_frame_equal(read_streams(tmp_path / name)["book"], expected, check_exact=True)


def test_parquet_nested_and_binary_cells_are_converted(tmp_path):
    path = tmp_path / "rows.parquet"
    pd.DataFrame({"time": [START_SECONDS], "bids": [[[99.0, 2.0]]], "asks": [[[101.0, 4.0]]]}).to_parquet(path)
    assert read_streams(path)["book"].loc[0, "bid_price_0":"ask_size_0"].tolist() == [99, 2, 101, 4]
    pd.DataFrame({"time": [START_SECONDS], "hash": [b"\xff\x01"], "sender": ["a"], "amount": [1]}).to_parquet(path)
    assert read_streams(path, asset="ETH")["transactions"]["hash"].tolist() == ["0xff01"]
    pd.DataFrame({"time": [START_SECONDS], "bid": [{"price": 99}], "ask": [101]}).to_parquet(path)
    with pytest.raises(UserError, match=r"row 1: bid .* is not a number"):
        read_streams(path)
