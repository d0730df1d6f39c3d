"""The bar invariant, adjustments, jumps, period-end dates and conflicts between files."""

import numpy as np
import pandas as pd
import pytest

from tests.tradeground_data.readers.price_builders import (
    format_flat_bars,
    import_bars,
    import_texts,
    make_candles,
    parse_hint,
)
from tradeground_base.errors import UserError
from tradeground_data.readers.config import ImportConfig
from tradeground_data.source import MarketSource
from tradeground_data.store import import_files

HEADER = "date,open,high,low,close\n2024-03-04,20,21,19,20\n"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("20,21,19,22", "row 3: close '22' is above the row's high of 21"),
        ("20,21,19,18", "row 3: close '18' is below the row's low of 19"),
        ("21.05,21,19,20", "row 3: open '21.05' is above"),
        ("18,21,19,20", "row 3: open '18' is below"),
    ],
)
def test_price_outside_bar_range_is_rejected(tmp_path, row, message):
    with pytest.raises(UserError, match=message):
        import_bars(tmp_path, f"{HEADER}2024-03-05,{row}\n")


def test_rounding_error_widens_bar_range(tmp_path):
    bars = import_bars(tmp_path, f"{HEADER}2024-03-05,18.9999999,21.01,19,21.014\n")
    assert bars.loc[1, ["low", "high"]].tolist() == [18.9999999, 21.014]


def test_ignored_bounds_default_to_open_and_close(tmp_path):
    text = f"{HEADER}2024-03-05,20,21,19,21.2\n"
    with pytest.raises(UserError, match="--column high=none --column low=none"):
        import_bars(tmp_path, text)
    bars = import_bars(tmp_path, text, columns={"high": "none", "low": "none"})
    assert bars.loc[1, ["low", "high"]].tolist() == [20, 21.2]


def test_hint_selects_adjusted_close(tmp_path):
    text = "Date,Open,High,Low,Close,Adj Close\n2024-03-04,40,41,39,50,40\n2024-03-05,40,41,39,50,40\n"
    with pytest.raises(UserError, match="row 2: Close '50' is above") as error:
        import_bars(tmp_path, text)
    assert import_bars(tmp_path, text, **parse_hint(error)).loc[0, ["open", "close"]].tolist() == [40, 40]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("adjusted", [30, 30, 30]),
        ("close_adj", [30, 30, 30]),
        ("split_coefficient", [1, 3, 1]),
        ("splitFactor", [1, 1 / 3, 1]),
        ("Split Ratio", ["", "3:1", ""]),
        ("Stock Splits", [0, 3, 0]),
        ("adj_factor", [2, 6, 6]),
        ("adj_factor", [1 / 3, 1, 1]),
        ("cfacpr", [3, 1, 1]),
    ],
)
@pytest.mark.parametrize("step", [1, -1])
def test_split_is_applied(tmp_path, name, values, step):
    table = pd.DataFrame({"date": pd.date_range("2024-03-04", periods=3), "open": [90, 30, 30], "volume": [1, 3, 3]})
    table = table.assign(close=table["open"], **{name: values})
    bars = import_bars(tmp_path, table.iloc[::step].to_csv(index=False))
    np.testing.assert_allclose(bars[["open", "low", "close", "volume"]], [[30, 30, 30, 3]] * 3)


def test_split_is_applied_once_per_asset(tmp_path):
    rows = ["04,AA,90,1", "05,AA,30,3", "05,AA,30,3", "04,BB,8,1", "05,BB,8,1"]
    bars = import_bars(tmp_path, "date,symbol,close,split\n" + "".join(f"2024-03-{row}\n" for row in rows))
    assert bars["close"].tolist() == pytest.approx([30, 8, 30, 8])


def test_yfinance_actions_are_not_applied_to_adjusted_prices(tmp_path):
    text = "Date,Close,Dividends,Stock Splits\n2024-03-04,30,0,0\n2024-03-05,30,0,3\n2024-03-06,30,1,0\n"
    assert import_bars(tmp_path, text)["close"].tolist() == [30, 30, 30]


def test_close_override_disables_dividend_adjustment(tmp_path):
    text = "date,close,dividend_amount\n2024-03-04,50,0\n2024-03-05,48,2\n"
    assert import_bars(tmp_path, text)["close"].tolist() == pytest.approx([48, 48])
    assert import_bars(tmp_path, text, columns={"close": "close"})["close"].tolist() == [50, 48]


@pytest.mark.parametrize(("later_price", "ratio"), [(30, "4:1"), (61, "1.97:1"), (80, "1.5:1"), (12_000, "1:100")])
def test_split_at_file_boundary_is_rejected(tmp_path, later_price, ratio):
    earlier = {"XY_1.csv": format_flat_bars([120, 120])}
    later = {"XY_2.csv": format_flat_bars([later_price] * 2, start="2024-01-03")}
    message = rf"XY_2.csv, row 2 .* after .*XY_1.csv, row 3: .* {ratio} jump"
    with pytest.raises(UserError, match=message) as error:
        import_texts(tmp_path, later | earlier)
    with pytest.raises(UserError, match=ratio):
        import_texts(tmp_path, earlier, stored=import_texts(tmp_path, later))
    accepted = import_texts(tmp_path, earlier | later, **parse_hint(error))
    assert accepted["bars"]["close"].tolist() == [120, 120, later_price, later_price]
    extension = {"XY_3.csv": format_flat_bars([later_price] * 2, start="2024-01-05")}
    assert len(import_texts(tmp_path, later | extension, stored=accepted)["bars"]) == 6


def test_inconsistent_dividend_adjustments_are_rejected(tmp_path):
    texts = {
        "XY_1.csv": "date,close,adj close\n2023-12-28,50,50\n2023-12-29,50,50\n",
        "XY_2.csv": "date,close,adj close\n2024-01-02,50,48\n2024-01-03,48,48\n",
    }
    with pytest.raises(UserError, match="adjusted on different dates"):
        import_texts(tmp_path, texts)


def test_unit_change_is_rejected_across_weekend_but_not_across_halt(tmp_path):
    candles = make_candles(freq="B")
    candles.loc[20:, ["open", "high", "low", "close"]] *= 100
    with pytest.raises(UserError, match=r"row 22 .* change of unit"):
        import_bars(tmp_path, candles.to_csv(index=False))
    candles["time"] = pd.date_range("2024-03-04", periods=43).delete([20, 21, 22])
    assert len(import_bars(tmp_path, candles.to_csv(index=False))) == 40


def test_relisting_in_later_file_is_accepted(tmp_path):
    texts = {"XY_1.csv": format_flat_bars([2, 2]), "XY_2.csv": format_flat_bars([200, 200], start="2024-03-01")}
    assert len(import_texts(tmp_path, texts)["bars"]) == 4


@pytest.mark.parametrize(
    ("rows", "columns", "factor"),
    [
        ([20], ["open", "high", "low", "close"], 0.01),
        ([20], ["open", "high", "low", "close"], 10),
        ([20], ["open", "high", "low", "close"], 0.25),
        (range(20, 30), ["open", "high", "low", "close"], 100),
        ([20], ["open", "low"], 0.01),
        ([20], ["close", "low"], 0.01),
        ([0], ["open", "high", "low", "close"], 100),
        (range(20, 40), ["open", "high", "low", "close"], 0.01),
        (range(38, 40), ["open", "high", "low", "close"], 1000),
        ([20], ["low"], 0.01),
        ([20], ["high"], 100),
        ([39], ["open", "high", "low", "close"], 0.01),
    ],
)
def test_spike_is_rejected_with_row_number(tmp_path, rows, columns, factor):
    candles = make_candles(freq="D")
    candles.loc[list(rows), columns] *= factor
    text = candles.to_csv(index=False)
    with pytest.raises(UserError, match=rf"prices.csv, row {rows[0] + 2} .* change of unit") as error:
        import_bars(tmp_path, text)
    np.testing.assert_allclose(import_bars(tmp_path, text, **parse_hint(error))["close"], candles["close"])


@pytest.mark.parametrize("tail", [[2, 2, 2.4], [6, 0.002, 0.0003], [50, 99, 100], [20, 30, 45], [600, 400, 300]])
def test_persistent_price_move_is_accepted(tmp_path, tail):
    assert import_bars(tmp_path, format_flat_bars([100, 101] * 6 + tail))["close"].tolist()[-3:] == tail


@pytest.mark.parametrize("freq", ["W-FRI", "2W-FRI", "ME", "BME", "QE", "BQE", "YE"])
@pytest.mark.parametrize("date_format", ["%Y-%m-%d", "%Y-%m-%d %H:%M:%S"])
def test_period_end_dates_mark_closes(tmp_path, freq, date_format):
    candles = make_candles(8, freq=freq)
    bars = import_bars(tmp_path, candles.to_csv(index=False, date_format=date_format))
    assert bars["available_at"].dt.tz_localize(None).tolist() == (candles["time"] + pd.Timedelta(days=1)).tolist()
    assert bars["time"].tolist()[1:] == bars["available_at"].tolist()[:-1]


@pytest.mark.parametrize("freq", ["W-MON", "MS", "BMS", "QS"])
@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
def test_period_start_dates_mark_opens(tmp_path, freq, zone):
    candles = make_candles(8, freq=freq)
    candles["time"] = candles["time"].dt.tz_localize(zone or "UTC").dt.tz_convert("UTC")
    assert import_bars(tmp_path, candles.to_csv(index=False))["time"].tolist() == candles["time"].tolist()


@pytest.mark.parametrize("freq", ["W-SUN", "W-THU"])
def test_ambiguous_weekday_requires_stamps_option(tmp_path, freq):
    candles = make_candles(4, freq=freq)
    text = candles.to_csv(index=False, date_format="%Y-%m-%d %H:%M")
    with pytest.raises(UserError, match=r"row 2: .* --stamps open .* --stamps close"):
        import_bars(tmp_path, text)
    first_date = candles["time"][0].tz_localize("UTC")
    assert import_bars(tmp_path, text, stamps="open")["time"][0] == first_date
    assert import_bars(tmp_path, text, stamps="close")["available_at"][0] == first_date + pd.Timedelta(days=1)


def test_afternoon_daily_timestamps_mark_closes(tmp_path):
    candles = make_candles(10, start="2024-03-04 16:00", freq="B")
    bars = import_bars(tmp_path, candles.to_csv(index=False))
    assert bars["available_at"].dt.tz_localize(None).tolist() == candles["time"].tolist()


def test_month_end_value_is_available_at_month_end(tmp_path):
    text = "date,level\n2024-01-31,1\n2024-02-29,2\n2024-03-31,3\n"
    indices = import_texts(tmp_path, {"levels.csv": text}, stream="indices")["indices"]
    assert indices["available_at"].dt.strftime("%m-%d").tolist() == ["02-01", "03-01", "04-01"]


def test_interleaved_daily_bars_are_rejected(tmp_path):
    texts = {
        "XY_utc.csv": make_candles(5, freq="D").to_csv(index=False),
        "XY_local.csv": make_candles(5, start="2024-03-04 05:00", freq="D").to_csv(index=False),
    }
    with pytest.raises(UserError, match=r"XY_local.csv, row 2 overlaps .*XY_utc.csv, row 2"):
        import_texts(tmp_path, texts)


def test_duplicate_news_scores_conflict_unless_missing(tmp_path):
    template = "time,title,sentiment_score\n2024-03-04 10:00,Merger,{}\n"
    with pytest.raises(UserError, match=r"b.csv, row 2 conflicts with .*a.csv, row 2: .* sentiment_score is 4"):
        import_texts(tmp_path, {"a.csv": template.format(2), "b.csv": template.format(4)})
    unscored = "time,title\n2024-03-04 10:00,Merger\n"
    news = import_texts(tmp_path, {"a.csv": unscored, "b.csv": template.format(4)})["news"]
    assert news["sentiment_score"].tolist() == [4]


def test_asset_selection_excludes_other_assets_funding(tmp_path):
    texts = {
        "SOLUSDT.csv": format_flat_bars([5, 5]),
        "ETHUSDT.csv": format_flat_bars([9, 9]),
        "funding.csv": "time,symbol,funding_rate\n2024-01-01 08:00,ETH/USDT:USDT,0.01\n",
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    import_files([tmp_path / name for name in texts], tmp_path / "market", ImportConfig())
    assert "funding" not in MarketSource(market=str(tmp_path / "market"), assets="SOLUSDT").load_market().streams
    assert "funding" in MarketSource(market=str(tmp_path / "market"), assets="ETHUSDT").load_market().streams
