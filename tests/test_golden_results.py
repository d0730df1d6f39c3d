"""Results cannot change unless RESULTS_VERSION does, because stored work of the same version is reused.

After an intended change, increment RESULTS_VERSION and run `python -m tests.test_golden_results`.
Add `--force` to record new results under a version that has not been released.
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import pytest

import tradeground
from tradeground.config import RunConfig
from tradeground.learners import LEARNERS
from tradeground_base.config import get_default_values, get_operational_keys
from tradeground_base.files import hash_json, write_json
from tradeground_base.versions import RESULTS_VERSION

GOLDEN_PATH = Path(__file__).with_suffix(".json")
BARS = "bars.csv"
CASES = {
    "ma-cross": {"market": BARS, "agent": "ma-cross", "slippage": 0.001},
    "macd-episodes": {"market": BARS, "agent": "macd", "episodes": 3, "decide_every": 2},
    "mean-reversion-resampled": {"market": BARS, "agent": "mean-reversion", "interval": "2h"},
    "buy-and-hold": {"market": BARS, "agent": "buy-and-hold"},
    "stops": {"market": BARS, "agent": "random", "stop_loss": 0.02, "trailing_stop": 0.03, "max_holding": 9},
    "order-limits": {"market": BARS, "agent": "random", "volume_cap": 0.02, "lot_size": 0.5, "min_order_value": 500},
    "position-limits": {"market": BARS, "agent": "macd", "max_position": 0.4, "target_volatility": 0.3},
    "perpetual": {"market": BARS, "agent": "random", "venue": "perpetual", "leverage": 10},
    "book": {"market": "sim:book,bars=200", "agent": "imbalance"},
    "oracle": {"market": "sim:easy,bars=200", "agent": "oracle"},
}
METRICS = ("total_return", "sharpe", "max_drawdown", "costs_paid", "steps", "trades", "interventions")
HINT = "Results changed. If that is intended, increment RESULTS_VERSION and run: python -m tests.test_golden_results"


def write_market(path):
    """Two assets with wicks and opening gaps. The second stops trading."""
    rng = np.random.default_rng(0)
    frames = []
    for symbol, bar_count in (("AAA", 400), ("BBB", 150)):
        closes = 100 * np.exp(rng.normal(0, 0.01, bar_count).cumsum())
        opens = np.append(100, closes[:-1]) * np.exp(rng.normal(0, 0.003, bar_count))
        wicks = np.exp(rng.exponential(0.01, (2, bar_count)))
        columns = {
            "time": pd.date_range("2024-01-01", periods=bar_count, freq="h"),
            "symbol": symbol,
            "open": opens,
            "high": np.maximum(opens, closes) * wicks[0],
            "low": np.minimum(opens, closes) / wicks[1],
            "close": closes,
            "volume": rng.integers(500, 2000, bar_count),
        }
        frames.append(pd.DataFrame(columns))
    pd.concat(frames).to_csv(path, index=False, float_format="%.4f")


def compute_case(name, directory):
    settings = dict(CASES[name])
    if settings["market"] == BARS:
        settings["market"] = directory / BARS
        write_market(settings["market"])
    run = tradeground.run(out=directory / name, **settings)
    prompts = [run.manifest.details["instructions"], *run.steps(["observations"])["observations"]]
    return {key: run.result[key] for key in METRICS} | {"prompt_hash": hash_json(prompts)}


def collect_defaults():
    config_classes = {"run": RunConfig} | {name: learner.config_class for name, learner in LEARNERS.items()}
    defaults = {}
    for name, config_class in config_classes.items():
        operational_keys = get_operational_keys(config_class)
        for key, value in get_default_values(config_class).items():
            if key not in operational_keys:
                defaults[f"{name}.{key}"] = value
    return defaults


def find_changed_defaults(golden):
    """A new or removed field is no change."""
    return [key for key, value in collect_defaults().items() if golden["defaults"].get(key, value) != value]


def read_golden():
    return json.loads(GOLDEN_PATH.read_text())


def test_golden_results_have_current_version():
    assert read_golden()["results_version"] == RESULTS_VERSION, "Run: python -m tests.test_golden_results"


@pytest.mark.parametrize("name", CASES)
def test_results_are_unchanged(name, tmp_path):
    assert compute_case(name, tmp_path) == pytest.approx(read_golden()["cases"][name]), HINT


def test_defaults_are_unchanged():
    assert find_changed_defaults(read_golden()) == [], HINT


def regenerate_golden(force):
    with TemporaryDirectory() as directory:
        cases = {name: compute_case(name, Path(directory)) for name in CASES}
    if not force and (golden := read_golden())["results_version"] == RESULTS_VERSION:
        changed = [name for name, case in cases.items() if case != pytest.approx(golden["cases"].get(name, case))]
        changed += find_changed_defaults(golden)
        if changed:
            sys.exit(f"{', '.join(changed)} changed, but RESULTS_VERSION is still {RESULTS_VERSION}. Increment it.")
    write_json(GOLDEN_PATH, {"results_version": RESULTS_VERSION, "cases": cases, "defaults": collect_defaults()})


if __name__ == "__main__":
    regenerate_golden(force="--force" in sys.argv)
