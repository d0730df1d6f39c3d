"""Universes, forecasts, the suite, and users' own inputs. The typical panel is 100 assets over 2,000 days."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.scaling import ScalingCase, build_run_case, build_training_case
from tests.support.panels import make_panel
from tradeground_data.store import store_market

_FEATURES_SOURCE = """
def compute_features(bars, streams):
    return {"gap to 50-bar high": bars.close / bars.high.rolling(50).max() - 1}
"""
_DEVICE_ENV_SOURCE = """
import torch
env = tradeground.make_device_env("sim:portfolio", {env_count}, device="cpu", venue="perpetual")
env.reset(seed=0)
for step in range(1000):
    env.step(torch.full(({env_count}, 3), step % 2))
"""
_DATAFRAME_SOURCE = """
import pandas
run = tradeground.run(pandas.read_parquet("../bars.parquet"), "macd")
run.plot().to_html()
"""


def generate_cases(input_directory: Path, is_large: bool) -> Iterator[ScalingCase]:
    yield from _generate_panel_cases(input_directory, *((1000, 2000) if is_large else (20, 400)))
    yield from _generate_input_cases(input_directory, is_large)
    env_count = 40_960 if is_large else 64
    program = _DEVICE_ENV_SOURCE.format(env_count=env_count)
    yield ScalingCase("device environment", f"1,000 steps of {env_count:,} episodes", python=program)


def _generate_panel_cases(input_directory: Path, asset_count: int, bar_count: int) -> Iterator[ScalingCase]:
    panel = make_panel(asset_count, bar_count, reversal=0.05)
    store_market(panel, input_directory / "panel")
    start = str(np.datetime_as_string(panel.clock.time[bar_count * 4 // 5], "D"))
    size = f"{asset_count:,} assets, {bar_count:,} bars"
    universe = asset_count // 10 + 5
    yield build_run_case("blend in a universe", size, "../panel", "blend", universe=universe, start=start)
    for learner in ("ridge", "trees"):
        yield build_training_case(
            input_directory, learner, size, learner, market="../panel", universe=universe, end=start
        )
        yield build_run_case(f"run {learner}", size, "../panel", learner, universe=universe, start=start, gate="open")

    task = "--tasks task-v1.yaml --data ../panel"
    for command, arguments in {
        "freeze": f"--name task --market ../panel --universe {universe} --start {start}",
        "run": f"{task} --agent trend",
        "pack": "runs/suite --tasks task-v1.yaml --out submission.json.gz",
        "verify": f"submission.json.gz {task}",
        "publish": "--tasks task-v1.yaml --out site",
    }.items():
        yield ScalingCase(f"suite {command}", size, f"suite {command} {arguments}")


def _generate_input_cases(input_directory: Path, is_large: bool) -> Iterator[ScalingCase]:
    bar_count = 790_000 if is_large else 2000
    size = f"{bar_count:,} bars"
    rng = np.random.default_rng(0)
    closes = (30_000 * np.exp(rng.normal(0, 0.001, bar_count).cumsum())).round(2)
    prices = {"open": closes, "high": closes + 9, "low": closes - 9, "close": closes}
    bars = pd.DataFrame({"time": pd.date_range("2015", periods=bar_count, freq="5min"), **prices, "volume": 5.0})
    bars.to_parquet(input_directory / "bars.parquet")
    (input_directory / "features.py").write_text(_FEATURES_SOURCE)
    yield build_run_case("user's features", size, "../bars.parquet", "macd", features="../features.py")
    yield build_run_case("stops on orders, with lots", size, "../bars.parquet", "macd,stop_loss=0.01", lot_size=0.001)
    yield ScalingCase("DataFrame and plot", size, python=_DATAFRAME_SOURCE)

    bars[: bar_count // 10].to_excel(input_directory / "BTC.xlsx", index=False)
    tick_times = pd.date_range("2015", periods=bar_count, freq="300ms")
    ticks = pd.DataFrame({"time": tick_times, "price": closes, "qty": 0.5, "side": "buy"})
    pd.concat([ticks.assign(time=ticks["time"] + pd.Timedelta(days=3 * index)) for index in range(5)]).to_csv(
        input_directory / "BTC-trades.csv", index=False
    )
    for name, row_count, options in (
        ("BTC.xlsx", bar_count // 10, {}),
        ("BTC-trades.csv", 5 * bar_count, {"interval": "1m"}),
    ):
        flags = "".join(f" --{key} {value}" for key, value in options.items())
        yield ScalingCase(
            f"data import {name}",
            f"{row_count:,} rows",
            f"data import ../{name} --out market-{row_count}{flags}",
            f"tradeground.import_data('../{name}', 'market-{row_count}', **{options})",
        )
