"""The real tasks' definitions. No agent is run on them here: their reference orders are only priced again."""

import shlex
import subprocess
import sys

import pytest

from tests.builders import REAL_DATA_DIRECTORY, requires_real_data
from tradeground.evaluation.integrity import scan_verified_runs
from tradeground.evaluation.suite.task_data import prepare_task
from tradeground.evaluation.suite.tasks import load_built_in_tasks
from tradeground.evaluation.suite.verification import store_reference_runs

DATA_SUBDIRECTORIES = {
    "btc": ("binance_1h", "coinbase_btc_book_1min", "news_btc_2025", "onchain_daily"),
    "perpetuals": ("binance_perps",),
    "spot": ("binance_spot_all",),
}


def find_data_file(task, name):
    (path,) = (
        path
        for pattern in DATA_SUBDIRECTORIES[task.name.partition("-")[0]]
        for path in REAL_DATA_DIRECTORY.glob(f"{pattern}/{name}")
    )
    return path


def test_definitions_are_frozen():
    """A changed definition needs a new version, and so a new file."""
    assert {task.id: task.digest for task in load_built_in_tasks()} == {
        "sim-book-v1": "4bf874c00a55f097",
        "sim-cross-section-v1": "c88e6e005c3a3622",
        "sim-news-onchain-v1": "a2726cab6bc3a281",
        "sim-reasoning-v1": "1114b101909936b4",
        "sim-null-v1": "4e6ebf412c4556d2",
        "btc-book-v1": "49ece307e19bfb0a",
        "btc-book-no-delay-v1": "19b369f573ec820b",
        "btc-hourly-v1": "5d529c245a6751d6",
        "btc-news-v1": "2affef86d97be0c5",
        "perpetuals-daily-v1": "220dfc7173e6e29e",
        "spot-daily-v1": "12b29ac6e67ef430",
        "perpetuals-4h-v1": "da3222dad1640ea1",
        "spot-4h-v1": "6e9e8d4b639a1470",
    }


@pytest.mark.slow
@requires_real_data
@pytest.mark.parametrize("task", [task for task in load_built_in_tasks() if task.checksums], ids=lambda task: task.id)
def test_recipe_gives_the_checksums(cli, tmp_path, task):
    for command in task.recipe:
        program, *arguments = shlex.split(command, comments=True)
        if arguments[1] == "fetch":  # a file holds the same candles
            arguments = ["data", "import", "BTCUSDT_1h.csv.gz", *arguments[-2:]]
        paths = [
            find_data_file(task, name)
            if name.endswith((".gz", ".parquet")) and not (tmp_path / name).exists()
            else name
            for name in arguments
        ]
        if program == "python":
            subprocess.run([sys.executable, *paths], cwd=tmp_path, check=True)
        else:
            assert cli("", *paths).code == 0
    market = prepare_task(task, tmp_path / "markets", tmp_path).market
    assert market.get_data_range(0, len(market.clock)).end <= task.settings.end
    store_reference_runs(task, tmp_path)
    assert {"buy-and-hold", "dqn"} <= {run.name for run in scan_verified_runs([tmp_path / "reference"]).runs}
