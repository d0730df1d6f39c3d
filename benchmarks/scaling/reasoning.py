"""Tools, scaffolds, teachers, the scoring of thinking, and exports. The models are tiny or scripted.

The scorer of thinking is the real one, so its two NLI models are downloaded on first use.
"""

import json
from collections.abc import Iterator
from pathlib import Path

import tradeground
from benchmarks.scaling import ScalingCase, build_run_case, build_training_case
from playground.protocol.observation_fields import parse_observation
from tests.builders import REPOSITORY_ROOT
from tests.sft.test_llm_teacher import write_grounded_completion
from tests.support.loopback_llm import LoopbackLlmServer
from tests.support.tiny_model import run_format_warmup, save_tiny_model
from tests.support.tool_calls import call_then_answer

_RENDERER_SOURCE = """
def render_observation(state):
    return "news: " + " | ".join(state.observation.get_news_texts())
"""
_CHAT_ENV_SOURCE = """
env = tradeground.make_chat_env("sim:easy,bars={step_count}", episode_steps={step_count})
env.reset(seed=0)
for _ in range({step_count}):
    env.step("<thinking>Rising.</thinking><action>Buy 30%</action>")
"""


def generate_cases(input_directory: Path, is_large: bool) -> Iterator[ScalingCase]:
    decision_count = 2560 if is_large else 32
    yield from _generate_endpoint_cases(input_directory, decision_count)
    yield from _generate_training_cases(input_directory, is_large)
    yield from _generate_scoring_cases(input_directory, decision_count)
    size = f"{decision_count:,} decisions"
    yield ScalingCase("chat environment", size, python=_CHAT_ENV_SOURCE.format(step_count=decision_count))
    yield ScalingCase(
        "export prompts",
        f"{16 * decision_count:,} prompts",
        f"export prompts --market sim:easy --count {16 * decision_count} --out prompts",
        f"tradeground.export_prompts('sim:easy', 'prompts', count={16 * decision_count})",
    )


def _generate_endpoint_cases(input_directory: Path, decision_count: int) -> Iterator[ScalingCase]:
    market = f"sim:text,bars={decision_count}"
    size = f"{decision_count:,} decisions"
    (input_directory / "renderer.py").write_text(_RENDERER_SOURCE)
    with LoopbackLlmServer(call_then_answer([("get_bars", {"count": 50})])) as server:
        config = {"episodes": 32, "base_url": server.url, "tools": "get_bars"}
        yield build_run_case("run with a tool call", size, market, "openai:scripted", **config)
    with LoopbackLlmServer() as server:
        config = {"episodes": 32, "base_url": server.url}
        yield build_run_case(
            "run with a renderer", size, market, "openai:scripted", renderer="../renderer.py", **config
        )
        debate = f"{REPOSITORY_ROOT / 'examples/debate.py'}:Debate"
        debate_market = f"sim:text,bars={max(decision_count // 4, 32)}"
        debate_size = f"{max(decision_count // 4, 32):,} decisions"
        yield build_run_case("run a debate", debate_size, debate_market, debate, llm="openai:scripted", **config)
    with LoopbackLlmServer(lambda _: "Asset: 1\nDate: 1") as server:
        sample_count = max(decision_count // 4, 10)
        endpoint_flags = f"--base-url {server.url}"
        yield ScalingCase(
            "check-masking",
            f"{sample_count:,} samples",
            f"check-masking --market sample:sp500 --agent openai:scripted --samples {sample_count} {endpoint_flags}",
        )


def _generate_training_cases(input_directory: Path, is_large: bool) -> Iterator[ScalingCase]:
    base_model = save_tiny_model(input_directory / "base")
    model = run_format_warmup(base_model, input_directory / "model")
    bar_count = 400_000 if is_large else 2000
    for market, teacher in (("sim:reasoning", "rationale"), ("sim:text", "ridge")):
        config = {"market": market, "simulated_bars": bar_count, "teacher": teacher, "model": base_model, "steps": 4}
        yield build_training_case(input_directory, "sft", f"{teacher}, {bar_count:,} bars", teacher, **config)

    decision_count = 5000 if is_large else 32
    with LoopbackLlmServer(write_grounded_completion) as server:
        flags = f"--market sim:easy --model {base_model} --base-url {server.url} --teacher-decisions {decision_count}"
        yield ScalingCase(
            "LLM teacher, dry run", f"{decision_count:,} decisions", f"train sft {flags} --teacher openai:m --dry-run"
        )
    round_count = 20 if is_large else 2
    config = {"market": "sim:easy", "model": model, "algorithm": "rejection", "steps": round_count}
    config["rationality_weight"] = 0
    size = f"rejection sampling, {round_count} rounds"
    yield build_training_case(input_directory, "rl", size, "rejection", **config)
    yield build_training_case(input_directory, "rl", f"{size}, env_device", "env-device", **config, env_device="cpu")
    yield ScalingCase(
        "export model",
        "",
        "export model rejection --out exported --base-model owner/tiny",
        "tradeground.export_model('rejection', 'exported', base_model='owner/tiny')",
    )

    decision_count = 1000 if is_large else 32
    run = tradeground.run(f"sim:easy,bars={decision_count}", model, input_directory / "llm-run", episodes=32)
    size = f"{decision_count:,} decisions"
    yield ScalingCase("faithfulness", size, f"trajectories faithfulness {run.folder} --samples {decision_count}")
    python = f"tradeground.export_trajectories('{run.folder}', out='dataset')"
    yield ScalingCase("export a dataset", size, f"trajectories export {run.folder} --out dataset", python)


def _generate_scoring_cases(input_directory: Path, decision_count: int) -> Iterator[ScalingCase]:
    run = tradeground.run(f"sim:easy,bars={decision_count // 4}", "macd", input_directory / "rule-run")
    rows = []
    for observations in run.steps(["observations"])["observations"]:
        claims = " ".join(f"The {label} is {value}." for label, value in parse_observation(observations).lines[2:5])
        thinking = f"{claims} Momentum favours a rise."
        rows.append(json.dumps({"observations": observations, "thinking": thinking, "action": "Target 100%"}))
    (input_directory / "thinking.jsonl").write_text("\n".join(rows))
    yield ScalingCase("score-thinking", f"{len(rows):,} rows", "trajectories score-thinking ../thinking.jsonl --json")
