"""The numeric learners and the news scorer. With few updates and a tiny encoder, data processing dominates."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml

from benchmarks.scaling import ScalingCase, build_run_case, build_training_case
from tests.support.tiny_model import save_tiny_model
from tradeground_base.config import PRESETS_DIRECTORY
from tradeground_data.source import MarketSource
from tradeground_data.store import store_market

_SHORT_TRAINING_CONFIGS: dict[str, dict[str, Any]] = {
    "dqn": {"updates": 50, "validations": 1},
    "finrl": yaml.safe_load((PRESETS_DIRECTORY / "finrl/cpu.yaml").read_text())
    | {"horizons": [1, 5, 20], "factor_epochs": 1, "factor_validations": 1, "updates": 50, "validations": 1},
    "archetype": {"demonstrations": 500, "epochs": 1, "selector_steps": 5000, "refiner_steps": 5000, "validations": 1},
    "ppo": {"rollouts": 2, "validations": 1},
}


def generate_cases(input_directory: Path, is_large: bool) -> Iterator[ScalingCase]:
    yield from _generate_agent_cases(input_directory, bar_count=790_000 if is_large else 2000)
    yield from _generate_news_cases(
        input_directory, label_count=30_000 if is_large else 200, article_count=100_000 if is_large else 200
    )


def _generate_agent_cases(input_directory: Path, bar_count: int) -> Iterator[ScalingCase]:
    market = MarketSource(market=f"sim:null,bars={bar_count},noise=0.002").load_market()
    store_market(market, input_directory / "market")
    start = np.datetime_as_string(market.clock.time[bar_count * 9 // 10], "s")
    for learner, learner_config in _SHORT_TRAINING_CONFIGS.items():
        yield build_training_case(
            input_directory,
            learner,
            f"{bar_count * 9 // 10:,} bars",
            learner,
            **learner_config,
            market="../market",
            end=str(start),
        )
        yield build_run_case(
            f"run {learner}", f"{bar_count // 10:,} decisions in one window", "../market", learner, start=str(start)
        )


def _generate_news_cases(input_directory: Path, label_count: int, article_count: int) -> Iterator[ScalingCase]:
    encoder = save_tiny_model(input_directory / "encoder", num_hidden_layers=1)
    rng = np.random.default_rng(0)
    words = np.array(["The", "signal", "is", "long", "in", "cash", "Buy", "Sell", "Hold", "Target"])
    word_indices = rng.integers(len(words), size=(article_count, 10))
    timestamps = pd.date_range("2015-01-01", periods=article_count, freq="13min")
    news = pd.DataFrame({"date_time": timestamps, "title": list(map(" ".join, words[word_indices].tolist()))})
    news.to_csv(input_directory / "news.csv", index=False)
    labeled_news = news.assign(sentiment_score=word_indices[:, 0] // 2 + 1, risk_score=word_indices[:, 1] // 2 + 1)
    labeled_news[:label_count].to_csv(input_directory / "labels.csv", index=False)
    command = f"train scorer --labels ../labels.csv --encoder {encoder} --out scorer"
    python = f"tradeground.train('scorer', 'scorer', labels=['../labels.csv'], encoder='{encoder}')"
    yield ScalingCase("train scorer", f"{label_count:,} labels", command, python)
    for feature, output_name in (("data score-news", "scored.csv"), ("data score-news, cached", "again.csv")):
        yield ScalingCase(
            feature, f"{article_count:,} articles", f"data score-news ../news.csv --scorer scorer --out {output_name}"
        )
