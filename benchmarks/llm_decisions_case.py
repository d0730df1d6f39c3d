"""Decisions of SmolLM2-135M-Instruct against the fastest installed engine, on the same prompts and weights.

`python -m benchmarks llm-decisions` runs the two headline settings. `python -m benchmarks.llm_decisions_case` runs any
part of the grid.
"""

import argparse
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import tradeground
from benchmarks.generation_peers import Engine, EngineFactory, GenerationTask, list_installed_peers, load_peer_model
from benchmarks.timing import TimingResult, compare_with_fastest_peer, require_agreement, time_indexed_rounds
from playground.protocol.completion import ACTION_END_TAG, build_completion_pattern, format_completion
from playground.protocol.instructions import TEXT_FORMAT
from sft.config import SftConfig
from sft.finetune import train_sft
from tradeground_base.artifacts import RUNS_DIRECTORY, is_artifact, read_manifest
from tradeground_base.hardware import has_bfloat16, select_device
from tradeground_llm.backend import ChatMessage, ChatPrompt, GenerationConfig
from tradeground_llm.loading import encode_texts, render_prompt_text
from tradeground_llm.model_files import resolve_model_directory
from tradeground_llm.transformers_backend import TransformersBackend

LONG_COMPLETION_TOKENS = 256
# A tuned trader stops after about 30 tokens, and can reach this limit only if it is out of its training distribution.
SHORT_COMPLETION_LIMIT = 80
LONG_PROMPT_TOKENS = 4000
_PEER_WARMUP_TOKENS = 8
_START_DATE = "2000-01-03"  # after 48 bars, so that every observation has all its indicators
_HISTORY_COMPLETION = format_completion("No edge.", "Hold")
_UNSTOPPED_FORMAT = replace(TEXT_FORMAT, is_complete=lambda text: False)


@dataclass(frozen=True)
class DecisionSetting:
    episodes: int = 16
    completions: str = "short"
    """short: the fine-tuned trader's own. long: exactly 256 tokens from the base model, whose end token is ignored."""
    temperature: float = 0.0
    prompts: str = "short"
    """short: one observation. long: about 4,000 tokens of history, which the episodes do not share."""
    dtype: str = "auto"

    @property
    def is_long(self) -> bool:
        return self.completions == "long"

    def build_generation_config(self) -> GenerationConfig:
        max_new_tokens = LONG_COMPLETION_TOKENS if self.is_long else SHORT_COMPLETION_LIMIT
        return GenerationConfig.parse_values(
            {"temperature": self.temperature, "max_new_tokens": max_new_tokens, "dtype": self.dtype}
        )


def run_benchmark() -> dict[str, Any]:
    short_report = measure_setting(DecisionSetting(), round_count=2)
    long_report = measure_setting(DecisionSetting(episodes=8, completions="long", temperature=1.0), round_count=1)
    return short_report | {"long_sampled": long_report}


def train_default_trader() -> str:
    """Return the directory of the default SFT adapter, which is trained on the first call."""
    return str(train_sft(SftConfig(), root=RUNS_DIRECTORY / "benchmarks"))


def measure_setting(
    setting: DecisionSetting, round_count: int, trader: str | None = None, peer_name: str | None = None
) -> dict[str, Any]:
    peers = list_installed_peers(select_device())
    if peer_name:
        peers = {peer_name: peers[peer_name]}
    name = SftConfig().model if setting.is_long else trader or train_default_trader()
    backend = TransformersBackend(name, setting.build_generation_config())
    peer_model = load_peer_model(name, backend.model.device, backend.model.dtype)
    return compare_decisions(backend, peer_model, setting, round_count, peers)


def compare_decisions(
    backend: TransformersBackend,
    peer_model: Any,
    setting: DecisionSetting,
    round_count: int,
    peers: Mapping[str, EngineFactory],
) -> dict[str, Any]:
    """Time one decision per episode and round, from chat messages to text. Each round has new observations.

    An untimed first round gives each engine its cached prefix, and gives ours its drafts. Only ours uses a grammar.
    """
    tokenizer = backend.tokenizer
    warmup_round, *rounds = build_conversations(backend, setting, round_count + 1)
    action_space = tradeground.make_text_env("sim:easy,bars=100").action_space
    pattern = None if setting.is_long else build_completion_pattern(action_space)
    text_format = _UNSTOPPED_FORMAT if setting.is_long else TEXT_FORMAT
    if setting.is_long:
        backend.end_tokens = set()
    previous_texts: list[str] = []

    def encode_conversations(conversations: Sequence[list[ChatMessage]]) -> list[list[int]]:
        return encode_texts(tokenizer, [render_prompt_text(tokenizer, messages) for messages in conversations])

    def run_ours(conversations: Sequence[list[ChatMessage]]) -> list[tuple[str, int]]:
        prompts = [
            ChatPrompt(
                messages, len(previous_texts) + index, pattern, previous_texts[index :: setting.episodes], text_format
            )
            for index, messages in enumerate(conversations)
        ]
        outputs = [(backend.decode_completion(output), len(output.tokens)) for output in backend.generate(prompts)]
        previous_texts.extend(text for text, _ in outputs)
        return outputs

    def run_peer(engine: Engine, round_index: int) -> list[tuple[str, int]]:
        token_rows = engine(encode_conversations(rounds[round_index]), backend.max_new_tokens)
        return [(tokenizer.decode(tokens, skip_special_tokens=True), len(tokens)) for tokens in token_rows]

    prompt_lengths = [len(row) for batch in (warmup_round, *rounds) for row in encode_conversations(batch)]
    task = GenerationTask(
        peer_model,
        tokenizer,
        setting.episodes,
        max(prompt_lengths),
        backend.max_new_tokens,
        setting.temperature,
        setting.is_long,
    )
    run_ours(warmup_round)
    warmup_texts = list(previous_texts)

    def time_against_engine(open_engine: EngineFactory) -> TimingResult:
        previous_texts[:] = warmup_texts
        with open_engine(task) as engine:
            engine(encode_conversations(warmup_round), _PEER_WARMUP_TOKENS)
            return time_indexed_rounds(lambda index: run_ours(rounds[index]), partial(run_peer, engine), round_count)

    # Ours is timed beside each engine, because a shared machine's speed drifts during the minutes that they all take.
    results = {name: time_against_engine(open_engine) for name, open_engine in peers.items()}
    agreements = {
        name: check_outputs(result.our_output, result.peer_output, setting, name) for name, result in results.items()
    }
    peer_rates = {name: setting.episodes / result.peer_seconds for name, result in results.items()}
    fastest = min(results.values(), key=lambda result: result.peer_seconds)
    return compare_with_fastest_peer(setting.episodes / fastest.our_seconds, peer_rates, "decisions/s") | {
        "setting": asdict(setting) | {"dtype": str(backend.model.dtype).removeprefix("torch.")},
        "prompt_tokens": round(sum(prompt_lengths) / len(prompt_lengths)),
        "completion_tokens": round(sum(count for _, count in fastest.our_output) / setting.episodes),
        "equal_completions": agreements,
    }


def build_conversations(
    backend: TransformersBackend, setting: DecisionSetting, round_count: int
) -> list[list[list[ChatMessage]]]:
    """Return one conversation per round and episode. No observation occurs twice."""
    tokenizer = backend.tokenizer
    directory = resolve_model_directory(backend.name)
    # The prompt style that the model was trained on.
    style = read_manifest(directory).details.get("style", {}) if is_artifact(directory) else {}
    history_length = 0
    if setting.prompts == "long":
        observation = tradeground.make_text_env("sim:easy,bars=100", start=_START_DATE, **style).reset()[0].observations
        history_length = LONG_PROMPT_TOKENS // (len(tokenizer.encode(observation + _HISTORY_COMPLETION)) + 10) - 2
    count = round_count * setting.episodes * (history_length + 1)
    env = tradeground.make_text_env(f"sim:easy,bars={2 * count + 100}", episodes=count, start=_START_DATE, **style)
    observations = iter(text_observation.observations for text_observation in env.reset())

    def build_conversation() -> list[ChatMessage]:
        history = [(next(observations), _HISTORY_COMPLETION) for _ in range(history_length)]
        return env.instructions.conversation(next(observations), history)

    return [[build_conversation() for _ in range(setting.episodes)] for _ in range(round_count)]


def check_outputs(
    ours: Collection[tuple[str, int]], theirs: Collection[tuple[str, int]], setting: DecisionSetting, peer_name: str
) -> float | None:
    """Exit unless both sides did the same work. Return the fraction of equal completions, if decoding is greedy."""
    if setting.is_long:
        token_counts = {count for _, count in [*ours, *theirs]}
        require_agreement(token_counts == {LONG_COMPLETION_TOKENS}, f"{peer_name}'s lengths {token_counts}")
    if setting.temperature:
        return None
    # Rounding can change a token where two logits are nearly equal, and a long completion has many such chances.
    pairs = [(our_text, text) for (our_text, _), (text, _) in zip(ours, theirs, strict=True)]
    equal_count = sum(
        left.partition(ACTION_END_TAG)[0][:200] == right.partition(ACTION_END_TAG)[0][:200] for left, right in pairs
    )
    # The trader was not trained on long prompts, so the grammar, which only ours has, may change its completions.
    if not setting.is_long and setting.prompts == "short":
        require_agreement(equal_count >= 0.75 * len(pairs), f"{peer_name}'s completions {pairs[:4]}")
    return equal_count / len(pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description="Print one report for each combination of the given values.")
    parser.add_argument("--episodes", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--completions", nargs="+", choices=["short", "long"], default=["short", "long"])
    parser.add_argument("--temperature", nargs="+", type=float, default=[0.0, 1.0])
    parser.add_argument("--prompts", nargs="+", choices=["short", "long"], default=["short", "long"])
    dtypes = ["float32", "bfloat16"] if has_bfloat16(select_device()) else ["float32"]
    parser.add_argument("--dtype", nargs="+", choices=dtypes, default=dtypes)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--trader", help="A fine-tuned adapter, instead of the default one.")
    parser.add_argument("--peer", choices=list_installed_peers(select_device()), help="Time only this engine.")
    options = parser.parse_args()
    for values in product(options.episodes, options.completions, options.temperature, options.prompts, options.dtype):
        report = measure_setting(DecisionSetting(*values), options.rounds, options.trader, options.peer)
        print(json.dumps(report), flush=True)


if __name__ == "__main__":
    main()
