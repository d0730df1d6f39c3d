"""Runs, checks and environments. The typical input is nine years of hourly bars, or 40,000 book snapshots."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.scaling import ScalingCase, build_run_case

NINE_YEAR_BAR_COUNT = 9 * 8766
_AGENT_SOURCE = """
class TrendAgent:
    def act(self, observation):
        closes = observation.bars.close
        return float(len(closes) > 50 and closes[-1] > closes[-50:].mean())
"""
_SINGLE_ENV_SOURCE = """
env = tradeground.make_env({market!r})
env.reset(seed=0)
for step in range(env.episode_steps):
    env.step(step % 2)
"""
_VECTOR_ENV_SOURCE = """
envs = tradeground.make_vector_env({market!r}, {env_count}, **{config})
envs.reset(seed=0)
actions = envs.action_space.sample()
for step in range(1000):
    envs.step(actions ^ step % 2)
"""
_TEXT_ENV_SOURCE = """
env = tradeground.make_text_env({market!r}, episodes={episode_count})
observations = env.reset()
while observations:
    observations, _ = env.step(["<action>Buy 10%</action>"] * len(observations))
"""


def generate_cases(input_directory: Path, is_large: bool) -> Iterator[ScalingCase]:
    bar_count = 10 * NINE_YEAR_BAR_COUNT if is_large else 2000
    snapshot_count = 400_000 if is_large else 2000
    env_count = 40_960 if is_large else 64
    market = _write_bars(input_directory / "bars.csv", bar_count)
    size = f"{bar_count:,} bars"
    timestamps = pd.date_range("1990", periods=bar_count, freq="h")
    actions = np.random.default_rng(0).choice(["Buy 10%", "Sell 25%", "Target 50%", "Hold"], bar_count)
    pd.DataFrame({"time": timestamps, "action": actions}).to_csv(input_directory / "actions.csv", index=False)
    (input_directory / "trend.py").write_text(_AGENT_SOURCE)
    agent_spec = f"{input_directory / 'trend.py'}:TrendAgent"

    if not is_large:
        yield ScalingCase("help", "", command="--help")
        yield build_run_case(
            "rule",
            f"{NINE_YEAR_BAR_COUNT:,} bars",
            _write_bars(input_directory / "nine_years.csv", NINE_YEAR_BAR_COUNT),
            "macd",
        )
    yield build_run_case("rule", size, market, "macd")
    yield build_run_case("rule on perpetuals, with a stop", size, market, "macd", venue="perpetual", stop_loss=0.02)
    yield build_run_case("actions file", size, market, f"actions:{input_directory / 'actions.csv'}")
    yield build_run_case("Python agent", size, market, agent_spec)
    yield build_run_case(
        "rule on a book", f"{snapshot_count:,} snapshots", f"sim:book,bars={snapshot_count}", "imbalance"
    )
    yield build_run_case("rule in a pool", size, f"sim:null,streams=pool,bars={bar_count}", "macd", venue="pool")
    yield build_run_case("rule on three assets", size, f"sim:portfolio,bars={bar_count}", "macd", episodes=40)
    yield ScalingCase(
        "check", size, f"check --market {market} --agent {agent_spec}", f"tradeground.check({market!r}, {agent_spec!r})"
    )
    yield ScalingCase("Gymnasium environment", size, python=_SINGLE_ENV_SOURCE.format(market=market))
    for feature, config in (("vector environment", {}), ("vector environment, with a stop", {"stop_loss": 0.02})):
        program = _VECTOR_ENV_SOURCE.format(market=market, env_count=env_count, config=config)
        yield ScalingCase(feature, f"{size}, {env_count:,} episodes", python=program)
    episode_count = 640 if is_large else 8
    yield ScalingCase(
        "text environment",
        f"{size}, {episode_count} episodes",
        python=_TEXT_ENV_SOURCE.format(market=market, episode_count=episode_count),
    )


def _write_bars(path: Path, bar_count: int) -> str:
    rng = np.random.default_rng(bar_count)
    prices = (5000 * np.exp(rng.normal(0, 0.003, bar_count + 1).cumsum())).round(2)
    opens = prices[:-1]
    closes = prices[1:]
    columns = {"open": opens, "high": np.maximum(opens, closes), "low": np.minimum(opens, closes), "close": closes}
    timestamps = pd.date_range("1990", periods=bar_count, freq="h")
    volume = rng.lognormal(6, 1, bar_count).round(5)
    pd.DataFrame({"time": timestamps, **columns, "volume": volume}).to_csv(path, index=False)
    return str(path)
