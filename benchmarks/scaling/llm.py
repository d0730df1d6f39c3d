"""LLM agents, fine-tuning, reward models and studies. The model is tiny, so that other costs dominate."""

from collections.abc import Iterator
from pathlib import Path

import yaml

from benchmarks.scaling import ScalingCase, build_run_case, build_training_case
from tests.support.loopback_llm import LoopbackLlmServer
from tests.support.tiny_model import run_format_warmup, save_tiny_model


def generate_cases(input_directory: Path, is_large: bool) -> Iterator[ScalingCase]:
    base_model = save_tiny_model(input_directory / "base")
    model = run_format_warmup(base_model, input_directory / "model")
    bar_count = 400_000 if is_large else 2000
    decision_count = 5120 if is_large else 32
    scale = 10 if is_large else 1
    data_config = {"market": "sim:easy", "simulated_bars": bar_count}
    yield build_training_case(
        input_directory,
        "sft",
        f"{bar_count:,} bars, {4 * scale**2} steps",
        "sft",
        model=base_model,
        steps=4 * scale**2,
        **data_config,
    )
    for algorithm in ("grpo", "ppo"):
        config = {"model": model, "algorithm": algorithm, "steps": 2 * scale, **data_config}
        yield build_training_case(
            input_directory, "rl", f"{algorithm}, {bar_count:,} bars, {2 * scale} rounds", algorithm, **config
        )
    states = 12_000 if is_large else 100
    yield build_training_case(
        input_directory,
        "prm",
        f"{bar_count:,} bars, {states:,} states",
        "prm",
        model=base_model,
        states=states,
        steps=4 * scale,
        **data_config,
    )
    yield build_training_case(
        input_directory,
        "orm",
        f"{bar_count:,} bars, {15 * scale} steps",
        "orm",
        model=base_model,
        steps=15 * scale,
        **data_config,
    )
    online_config = {"cycles": 1, "candidates": 1, "steps": 2, "collect": 640 if is_large else 64}
    reward_models = {f"{kind}_training": {"steps": 2, "held_out": 8} for kind in ("prm", "orm")}
    size = f"{bar_count:,} bars, runs of {online_config['collect']:,}"
    yield build_training_case(
        input_directory, "online", size, "online", model=model, **online_config, **reward_models, **data_config
    )

    market = f"sim:easy,bars={decision_count}"
    size = f"{decision_count:,} decisions"
    yield build_run_case("run llm:", size, market, f"llm:{model}", episodes=32)
    yield build_run_case("run llm: with memory", size, market, f"llm:{model}", episodes=16, memory=2, max_new_tokens=48)
    short_market = f"sim:easy,bars={decision_count // 4}"
    best_of_config = {"best_of": 4, "prm": "prm"}
    yield build_run_case(
        "run llm: as best of 4",
        f"{decision_count:,} replies",
        short_market,
        f"llm:{model}",
        episodes=8,
        **best_of_config,
    )
    with LoopbackLlmServer() as server:
        yield build_run_case("run openai:", size, market, "openai:scripted", episodes=32, base_url=server.url)

    seeds = list(range(scale**2 // 2 + 1))
    study_config = {"market": "sim:hard", "folds": 2, "seeds": seeds, "agents": ["random", "macd"]}
    (input_directory / "study.yaml").write_text(yaml.safe_dump(study_config))
    yield ScalingCase(
        "study", f"{2 * len(seeds) + 2} jobs", "study ../study.yaml", "tradeground.study('../study.yaml')"
    )
