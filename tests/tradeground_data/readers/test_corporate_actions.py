"""Splits and dividends across files and imports."""

from itertools import permutations

import pandas as pd
import pytest

from tests.tradeground_data.readers.price_builders import import_bars, import_texts, parse_hint
from tradeground_base.errors import UserError
from tradeground_data.readers.config import ImportConfig
from tradeground_data.store import import_files, read_stream


def format_daily_files(name, closes, values, rows_per_file=2):
    table = pd.DataFrame({"date": pd.date_range("2022-05-02", periods=len(closes)), "close": closes, name: values})
    starts = range(0, len(table), rows_per_file)
    return {f"XY_{start}.csv": table[start : start + rows_per_file].to_csv(index=False) for start in starts}


ACTIONS = [
    ("split", [90, 90, 30, 30, 30, 15], [1, 1, 3, 1, 1, 2]),
    ("adj_factor", [60, 60, 50, 50, 48, 48], [1, 1, 1.2, 1.2, 1.25, 1.25]),
    ("dividend", [50, 50, 48, 48, 48, 47], [0, 0, 2, 0, 0, 1]),
]


@pytest.mark.parametrize(("name", "closes", "values"), ACTIONS)
@pytest.mark.parametrize("rows_per_file", [1, 2, 3])
def test_actions_apply_across_files(tmp_path, name, closes, values, rows_per_file):
    bars = import_texts(tmp_path, format_daily_files(name, closes, values, rows_per_file))["bars"]
    assert bars["close"].tolist() == pytest.approx([closes[-1]] * 6)


@pytest.mark.parametrize(("name", "closes", "values"), ACTIONS)
def test_actions_apply_across_imports_in_any_order(tmp_path, name, closes, values):
    texts = format_daily_files(name, closes, values, rows_per_file=3)
    for file_name, text in texts.items():
        (tmp_path / file_name).write_text(text)
    for index, file_names in enumerate(permutations(texts)):
        directory = tmp_path / f"market{index}"
        for file_name in file_names:
            import_files([tmp_path / file_name], directory, ImportConfig())
        bars = read_stream(directory, "bars")
        assert bars["close"].tolist() == pytest.approx([closes[-1]] * 6)
        for file_name in file_names:
            import_files([tmp_path / file_name], directory, ImportConfig())
            pd.testing.assert_frame_equal(read_stream(directory, "bars"), bars, check_exact=True)


def test_later_split_rescales_bars_stored_without_actions(tmp_path):
    stored = import_texts(tmp_path, {"XY_1.csv": "date,close,volume\n2022-05-02,90,1\n2022-05-03,90,1\n"})
    later = {"XY_2.csv": "date,close,volume,split\n2022-05-04,90,1,1\n2022-05-05,30,3,3\n"}
    bars = import_texts(tmp_path, later, stored=stored)["bars"]
    assert bars["close"].tolist() == pytest.approx([30] * 4)
    assert bars["volume"].tolist() == pytest.approx([3] * 4)


def test_bars_stored_already_adjusted_are_not_adjusted_again(tmp_path):
    stored = import_texts(tmp_path, {"XY_1.csv": "date,close\n2022-05-02,30\n2022-05-03,30\n"})
    texts = format_daily_files("split", [90, 30], [1, 3])
    assert import_texts(tmp_path, texts, stored=stored)["bars"]["close"].tolist() == pytest.approx([30, 30])


def test_factors_normalized_per_file_are_rejected(tmp_path):
    texts = format_daily_files("adj_factor", [50, 50, 50, 50, 50, 49], [1, 1, 1, 0.98, 0.98, 1], rows_per_file=3)
    with pytest.raises(UserError, match=r"XY_3.csv, row 2: .* adjusted on different dates"):
        import_texts(tmp_path, texts)


@pytest.mark.parametrize(
    ("closes", "ratio", "expected_close"), [([2, 4], 0.2, 10), ([150, 130], 1.5, 100), ([30, 29], 3, 30)]
)
def test_split_ratio_applies_when_price_also_moves(tmp_path, closes, ratio, expected_close):
    bars = import_texts(tmp_path, format_daily_files("split", closes, [1, ratio]))["bars"]
    assert bars["close"][0] == pytest.approx(expected_close)


@pytest.mark.parametrize("name", ["Split Adj Close", "close_split_adjusted"])
def test_split_adjusted_close_is_combined_with_dividends(tmp_path, name):
    text = f"date,close,{name},dividend\n2022-05-02,100,50,0\n2022-05-03,96,48,4\n2022-05-04,48,48,0\n"
    assert import_bars(tmp_path, text)["close"].tolist() == pytest.approx([48] * 3)


def test_unrecognized_adjusted_close_requires_column_option(tmp_path):
    text = "date,close,Vendor Adj Closing\n2022-05-02,100,50\n2022-05-03,50,50\n"
    with pytest.raises(UserError, match="may be an adjusted close") as error:
        import_bars(tmp_path, text)
    assert import_bars(tmp_path, text, **parse_hint(error))["close"].tolist() == [50, 50]


def format_constant_dividends(freq, dividend):
    dates = pd.date_range("2020-01-01", periods=20, freq=freq)
    return pd.DataFrame({"date": dates, "close": 200, "dividend": dividend}).to_csv(index=False)


def test_monthly_dividends_are_applied(tmp_path):
    assert import_bars(tmp_path, format_constant_dividends("MS", 1))["close"][0] == pytest.approx(200 * 0.995**19)


def test_annual_dividend_rate_is_not_applied(tmp_path):
    assert import_bars(tmp_path, format_constant_dividends("B", 8))["close"][0] == 200
    text = format_constant_dividends("MS", 8)
    with pytest.raises(UserError, match="annual rate") as error:
        import_bars(tmp_path, text)
    assert import_bars(tmp_path, text, **parse_hint(error))["close"][0] == 200
    assert import_bars(tmp_path, text, columns={"dividend": "dividend"})["close"][0] == pytest.approx(200 * 0.96**19)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("header", "rows", "expected_message"),
    [
        ("close,adj_close", ["1e-320,10", "10,10"], "close is inf"),
        ("close,adj_close", ["1e308,1e-320", "10,10"], "close is 0"),
        ("close,volume,split", ["40,1e308,1", "10,1,4"], "volume is inf"),
    ],
)
def test_adjustment_outside_float_range_is_rejected(tmp_path, header, rows, expected_message):
    text = f"date,{header}\n2022-05-02,{rows[0]}\n2022-05-03,{rows[1]}\n"
    with pytest.raises(UserError, match=f"prices.csv, row 2: {expected_message} after adjustment"):
        import_bars(tmp_path, text)
