"""A failed or interrupted import must not change or delete stored files."""

import errno
import json
import subprocess
import sys

import pytest

from tradeground_base.errors import UserError
from tradeground_base.migrations import StoredFormat
from tradeground_data import store
from tradeground_data.readers.config import ImportConfig
from tradeground_data.store import MARKET_MANIFEST_FILE, import_files, read_market_tables

EXIT_BEFORE_COMMIT_SCRIPT = """
import os, sys
from pathlib import Path

import tradeground_data.store
import tradeground_data.readers.config

replace_file = os.replace


def exit_before_manifest(source, destination):
    if Path(destination).name == "market.json":
        os._exit(9)
    replace_file(source, destination)


os.replace = exit_before_manifest
config = tradeground_data.readers.config.ImportConfig()
tradeground_data.store.import_files([Path(sys.argv[1])], Path(sys.argv[2]), config)
"""


def write_prices(directory, month):
    path = directory / f"{month}.csv"
    path.write_text(f"date,close\n2024-0{month}-01,10\n2024-0{month}-02,11\n")
    return path


def read_directory_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.fixture
def market_directory(tmp_path):
    import_files([write_prices(tmp_path, 1)], tmp_path / "market", ImportConfig())
    return tmp_path / "market"


@pytest.mark.parametrize("source_exists", [False, True])
def test_import_without_manifest_keeps_parquet_files(tmp_path, market_directory, source_exists):
    (market_directory / MARKET_MANIFEST_FILE).unlink()
    expected = read_directory_files(market_directory)
    source = write_prices(tmp_path, 2) if source_exists else tmp_path / "missing.csv"
    with pytest.raises(UserError, match=r"no market\.json"):
        import_files([source], market_directory, ImportConfig())
    assert read_directory_files(market_directory) == expected


def test_import_keeps_unlisted_stream_files(tmp_path, market_directory):
    unlisted = market_directory / "news.0123456789ab.parquet"
    unlisted.write_bytes(b"rows")
    import_files([write_prices(tmp_path, 2)], market_directory, ImportConfig())
    assert unlisted.read_bytes() == b"rows"
    assert len(list(market_directory.glob("bars.*"))) == 1


@pytest.mark.parametrize(
    ("error", "expected_type"),
    [(OSError(errno.ENOSPC, "No space left on device"), UserError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_interrupted_write_leaves_market_unchanged(tmp_path, market_directory, monkeypatch, error, expected_type):
    def write_partial_file(table, path, **options):
        path.write_bytes(b"PAR1")
        raise error

    expected = read_directory_files(market_directory)
    monkeypatch.setattr("pyarrow.parquet.write_table", write_partial_file)
    with pytest.raises(expected_type):
        import_files([write_prices(tmp_path, 2)], market_directory, ImportConfig())
    assert read_directory_files(market_directory) == expected


def test_killed_first_import_can_be_repeated(tmp_path):
    source = write_prices(tmp_path, 1)
    directory = tmp_path / "market"
    assert subprocess.run([sys.executable, "-c", EXIT_BEFORE_COMMIT_SCRIPT, source, directory]).returncode == 9
    import_files([source], directory, ImportConfig())
    assert read_market_tables(directory).streams["bars"]["close"].tolist() == [10, 11]
    assert len(list(directory.glob("*.parquet"))) == 1


def test_old_manifest_is_migrated_in_memory(market_directory, monkeypatch):
    monkeypatch.setattr(store, "MARKET_FORMAT", StoredFormat([lambda values: values | {"fee": 0.5}]))
    assert read_market_tables(market_directory).fee == 0.5
    assert json.loads((market_directory / MARKET_MANIFEST_FILE).read_text())["format_version"] == 1
