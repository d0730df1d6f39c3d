"""Atomic updates of the market directory, and the summary of a stored market."""

import json
import subprocess
import sys
from dataclasses import fields

import numpy as np
import pandas as pd
import pytest

from tradeground_base.errors import UserError
from tradeground_data.event_bars import find_event_bars
from tradeground_data.info import describe_market
from tradeground_data.readers.config import ImportConfig
from tradeground_data.simulator.config import PRESETS
from tradeground_data.source import MarketSource
from tradeground_data.store import MARKET_MANIFEST_FILE, import_files, store_market


def make_daily_csv(*closes, first_day=1):
    return "date,close\n" + "".join(f"2024-01-{day:02},{close}\n" for day, close in enumerate(closes, first_day))


@pytest.fixture
def market_directory(tmp_path):
    return tmp_path / "market"


@pytest.fixture
def csv_importer(tmp_path, market_directory):
    def import_texts(*texts, **options):
        paths = [tmp_path / f"part{number}.csv" for number in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text)
        return import_files(paths, market_directory, ImportConfig(**options))

    return import_texts


def load_market(path):
    return MarketSource(market=str(path)).load_market()


def read_file_contents(market_directory):
    return {path.name: path.read_bytes() for path in market_directory.iterdir()}


def test_incremental_imports_match_single_import(csv_importer, market_directory, tmp_path):
    csv_importer(make_daily_csv(110, 121, first_day=2))
    bars = csv_importer(make_daily_csv(100, 110), make_daily_csv(133.1, first_day=4)).streams["bars"]
    assert bars["change_24h"].tolist()[1:] == pytest.approx([0.1] * 3)
    (tmp_path / "whole.csv").write_text(make_daily_csv(100, 110, 121, 133.1))
    assert load_market(market_directory).content_hash == load_market(tmp_path / "whole.csv").content_hash
    assert json.loads((market_directory / MARKET_MANIFEST_FILE).read_text())["duplicates"] == {"bars": 1}
    assert len(list(market_directory.glob("*.parquet"))) == 1


def test_failed_import_leaves_directory_unchanged(csv_importer, market_directory):
    with pytest.raises(UserError, match="row 3"):
        csv_importer(make_daily_csv(1, 0))
    assert not market_directory.exists()
    csv_importer(make_daily_csv(*range(1, 13)))
    original_files = read_file_contents(market_directory)
    with pytest.raises(UserError, match=r"part1\.csv, row 3 conflicts with the rows already in the market"):
        csv_importer("date,title\n2024-01-01,News\n", make_daily_csv(1, 5))
    with pytest.raises(UserError, match="one interval"):
        csv_importer("time,close\n" + "".join(f"2025-01-01 {hour}:00,1\n" for hour in range(10, 22)))
    assert read_file_contents(market_directory) == original_files


def test_killed_import_leaves_market_unchanged(csv_importer, market_directory, tmp_path):
    csv_importer(make_daily_csv(1, 2))
    (tmp_path / "more.csv").write_text(make_daily_csv(3, 4, first_day=3))
    script = (
        "import os, sys, pathlib, tradeground_data.readers.config, tradeground_data.store as store\n"
        "write_json = store.write_json\n"
        "store.write_json = lambda path, data: os._exit(9) if path.name == 'market.json' else write_json(path, data)\n"
        "config = tradeground_data.readers.config.ImportConfig()\n"
        "store.import_files([pathlib.Path(sys.argv[1])], pathlib.Path(sys.argv[2]), config)"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "more.csv", market_directory]).returncode == 9
    assert load_market(market_directory).clock.close.tolist() == [1, 2]
    csv_importer(make_daily_csv(5, first_day=3))
    assert load_market(market_directory).clock.close.tolist() == [1, 2, 5]
    assert len(list(market_directory.glob("*.parquet"))) == 1


def test_invalid_market_directories_raise_user_error(csv_importer, market_directory):
    market_directory.mkdir()
    (market_directory / "notes.txt").touch()
    with pytest.raises(UserError, match="other files"):
        csv_importer(make_daily_csv(1, 2))
    (market_directory / "notes.txt").unlink()
    csv_importer("date,title\n2024-01-01,News\n")
    with pytest.raises(UserError, match="no prices"):
        load_market(market_directory)
    next(market_directory.glob("news.*")).write_text("cut off")
    with pytest.raises(UserError, match="damaged"):
        load_market(market_directory)
    (market_directory / MARKET_MANIFEST_FILE).write_text('{"format_version": 2}')
    with pytest.raises(UserError, match="newer"):
        csv_importer(make_daily_csv(1, 2))


@pytest.mark.parametrize("preset", PRESETS)
def test_simulated_market_round_trips_through_store(csv_importer, market_directory, preset):
    market = MarketSource(market=f"sim:{preset},bars=120,seed=3").load_market()
    store_market(market, market_directory)
    stored = load_market(market_directory)
    assert (stored.name, stored.fee, stored.content_hash) == (market.name, market.fee, market.content_hash)
    assert list(stored.assets) == list(market.assets)
    assert list(stored.streams) == list(market.streams)
    for name, rows in market.streams.items():
        pd.testing.assert_frame_equal(stored.streams[name], rows)
    for field in fields(market.planted):
        np.testing.assert_equal(getattr(stored.planted, field.name), getattr(market.planted, field.name))
    with pytest.raises(UserError, match="simulated"):
        csv_importer(make_daily_csv(1, 2))
    with pytest.raises(UserError, match="never overwritten"):
        store_market(MarketSource(market="sim:easy,bars=9").load_market(), market_directory)


def test_summary_reports_gaps_volatile_bars_and_event_reactions(csv_importer, market_directory):
    close = 100 * np.cumprod(np.where(np.arange(100) == 60, 0.8, 1 + 0.01 * (-1) ** np.arange(100)))
    bars = pd.DataFrame({"time": pd.date_range("2024-01-01", periods=100, freq="h"), "close": close, "volume": 1})
    bars.loc[80, "volume"] = 50
    events = "time,event\n2023-01-01 10:00,Before the bars\n2024-01-03 12:30,Crash\n"
    csv_importer(bars.drop([90, 91]).to_csv(index=False), events)
    market = load_market(market_directory)
    assert find_event_bars(market, "volatile").tolist() == [60, 80]
    assert find_event_bars(market, "events").tolist() == [61]
    summary = describe_market(market, {})
    asset = summary["assets"]["ASSET"]
    (event,) = summary["events"]
    assert asset["largest_gaps"] == [
        {"after": "2024-01-04T17:00:00Z", "until": "2024-01-04T20:00:00Z", "missing_bars": 2}
    ]
    assert asset["most_volatile"][0]["change"] == pytest.approx(-0.2)
    quiet_return = 0.9999**12 - 1
    assert event["reaction"]["ASSET"] == pytest.approx({"before": quiet_return, "during": -0.2, "after": quiet_return})


def test_volatile_bar_detection_has_no_look_ahead():
    short_market, long_market = (MarketSource(market=f"sim:hard,bars={bars}").load_market() for bars in (1500, 3000))
    volatile_bars = find_event_bars(long_market, "volatile")
    assert find_event_bars(short_market, "volatile").tolist() == volatile_bars[volatile_bars < 1500].tolist() != []


def test_weekends_are_not_gaps_for_stocks():
    summary = describe_market(*MarketSource(market="sample:sp500").load_with_duplicate_counts({}))["assets"]["SP500"]
    assert summary["largest_gaps"][0] == {
        "after": "2001-09-10T00:00:00Z",
        "until": "2001-09-17T00:00:00Z",
        "missing_bars": 4,
    }
