"""A dataset of prompts and its reward function, in the format of TRL's `GRPOTrainer`.

A row stores only the index of its state. The reward function samples the same states again from the stored config.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import Field, field_validator

from playground.engine.episodes import EpisodeBatch
from playground.envs.text import TextEnv
from playground.protocol.config import PromptConfig, PromptFileConfig
from playground.protocol.model_fit import hash_renderer_file, read_prompt_file
from playground.scenario import TradingScenario
from playground.splits import VALIDATION_FRACTION
from playground.training_data import TrainingDataConfig
from reward_models.outcomes import OutcomeSimulator, RewardHorizonConfig, Step
from reward_models.reward import CompositeReward, RewardWeightsConfig
from rl_finetune.config import RlConfig
from rl_finetune.start_states import StartStateSampler
from tradeground_base.artifacts import ArtifactManifest, read_finished_manifest, write_result
from tradeground_base.errors import UserError
from tradeground_base.files import hash_json, write_atomically
from tradeground_base.hub_cards import build_dataset_metadata, format_data_ranges, format_table, write_card
from tradeground_base.output_directory import open_artifact

PROMPTS_KIND = "prompts"
_USAGE_EXAMPLE = """```python
import tradeground
from datasets import load_dataset
from trl import GRPOTrainer

dataset = load_dataset(DIRECTORY, split="train")
reward_function = tradeground.load_reward_function(DIRECTORY)
GRPOTrainer(MODEL, reward_funcs=reward_function, train_dataset=dataset).train()
```"""

Completion = str | Sequence[Mapping[str, Any]]


class PromptDatasetConfig(RewardHorizonConfig, RewardWeightsConfig, PromptFileConfig, TrainingDataConfig):
    count: int = Field(4096, ge=1, le=1_000_000)
    """The number of prompts in the train split. The validation split has 15% as many."""

    @field_validator("history")
    @classmethod
    def _reject_history(cls, history: int) -> int:
        if history:
            raise ValueError("a prompt dataset has single turns. For conversations, use the chat environment")
        return history


@dataclass(frozen=True)
class _PromptSplit:
    name: str
    env: TextEnv
    states: EpisodeBatch
    state_ids: range

    @classmethod
    def sample_states(
        cls, name: str, scenario: TradingScenario, config: PromptDatasetConfig, state_ids: range
    ) -> "_PromptSplit":
        # Another trainer applies no importance weights, so the start bars are uniform.
        focus = config.focus if name == "train" else None
        sampler = StartStateSampler(
            scenario, RlConfig.from_config(config, prioritise=False, episode_steps=1, focus=focus)
        )
        states, _ = sampler.sample_states(len(state_ids), np.random.default_rng([config.seed, state_ids.start]))
        return cls(name, TextEnv(scenario, PromptConfig.from_config(config)), states, state_ids)


def _sample_splits(config: PromptDatasetConfig) -> list[_PromptSplit]:
    split = config.build_split()
    validation_ids = range(config.count, config.count + max(int(config.count * VALIDATION_FRACTION), 1))
    return [
        _PromptSplit.sample_states("train", split.training, config, range(config.count)),
        _PromptSplit.sample_states("validation", split.validation, config, validation_ids),
    ]


def _hash_inputs(config: PromptDatasetConfig, splits: Sequence[_PromptSplit]) -> dict[str, str]:
    market = splits[0].env.scenario.market
    states = [
        [split.states.bars.tolist(), np.sign(split.states.exposure.round(2)).astype(int).tolist()] for split in splits
    ]
    return {"market": market.content_hash, "states": hash_json(states), **hash_renderer_file(config)}


def write_prompt_dataset(config: PromptDatasetConfig, output_directory: Path) -> Path:
    """Write the dataset, unless `output_directory` already holds it, and return that directory."""
    config = read_prompt_file(config)
    splits = _sample_splits(config)
    data_ranges = [split.env.scenario.data_range for split in splits]
    manifest = ArtifactManifest.from_inputs(PROMPTS_KIND, config, _hash_inputs(config, splits), data_ranges)
    with open_artifact(manifest, [PROMPTS_KIND], output_directory) as artifact:
        if not artifact.is_finished:
            for split in splits:
                observations = split.env.renderer.render_episodes(split.states)
                prompts = [split.env.instructions.conversation(text) for text in observations]
                with write_atomically(output_directory / f"{split.name}.parquet") as temporary_path:
                    pq.write_table(pa.table({"prompt": prompts, "state_id": split.state_ids}), temporary_path)
            _write_dataset_card(config, manifest, output_directory)
            write_result(output_directory, {split.name: len(split.state_ids) for split in splits})
    return output_directory


def _write_dataset_card(config: PromptDatasetConfig, manifest: ArtifactManifest, output_directory: Path) -> None:
    weights = [(Path(name).name, weight) for name, weight in config.weights.items() if weight]
    blocks = [
        "# Trading prompts",
        "Each row has a chat `prompt` of one trading decision, and the `state_id` from which tradeground's reward "
        "function simulates a completion. The splits `train` and `validation` come from these periods, in this order.",
        format_data_ranges(manifest.trained_on),
        f"The reward covers {config.horizon} decisions. An invalid completion loses {config.format_penalty:g}.",
        format_table(["Reward term", "Weight"], weights),
        _USAGE_EXAMPLE,
    ]
    metadata = build_dataset_metadata({name: f"{name}.parquet" for name in ("train", "validation")})
    write_card(output_directory, metadata, blocks)


class PromptReward:
    """The reward of `train rl` for the rows of a prompt dataset, with the signature of a TRL reward function."""

    def __init__(self, dataset_directory: Path, market: str | None = None) -> None:
        self.__name__ = "trading_reward"  # TRL's name for the metric
        manifest = read_finished_manifest(dataset_directory)
        if manifest.kind != PROMPTS_KIND:
            raise UserError(f"{dataset_directory} is not from `export prompts` (its kind is {manifest.kind!r}).")
        # The machine that reads a dataset may lack the device of the one that wrote it.
        overrides = {"prompt": None, "env_device": None} | ({"market": market} if market else {})
        config = PromptDatasetConfig.parse_values(manifest.config | overrides)
        self._splits = _sample_splits(config)
        hashes = _hash_inputs(config, self._splits)
        if hashes["market"] != manifest.hashes["market"]:
            raise UserError(f"{config.market} is not the data of {dataset_directory}. Pass that data as market.")
        if hashes != manifest.hashes:
            raise UserError(f"The prompts of {dataset_directory} are outdated. Export them again to a new directory.")
        horizon_config = RewardHorizonConfig.from_config(config)
        self._simulators = [OutcomeSimulator(split.env.renderer, horizon_config) for split in self._splits]
        self._reward = CompositeReward(RewardWeightsConfig.from_config(config), self._splits[0].env.action_space)

    def __call__(
        self,
        completions: Sequence[Completion],
        state_id: Sequence[int],
        log_metric: Callable[[str, float], None] | None = None,
        **_: Any,
    ) -> list[float]:
        """Return one reward per completion. `state_id` is the dataset's column, and `log_metric` is TRL's."""
        state_count = self._splits[-1].state_ids.stop
        if len(completions) != len(state_id) or not all(index in range(state_count) for index in state_id):
            raise UserError(
                f"state_id must hold one integer from 0 to {state_count - 1} for each of the {len(completions)} "
                f"completions (got {state_id!r:.80})."
            )
        texts = [text if isinstance(text, str) else text[-1].get("content") or "" for text in completions]
        steps_by_row: dict[int, Step] = {}
        for split, simulator in zip(self._splits, self._simulators, strict=True):
            if rows := [row for row, index in enumerate(state_id) if int(index) in split.state_ids]:
                states = split.states.fork([int(state_id[row]) - split.state_ids.start for row in rows])
                groups = simulator.simulate_completions(states, [[texts[row]] for row in rows])
                steps_by_row |= {row: step for row, (step,) in zip(rows, groups, strict=True)}
        rewards = self._reward([steps_by_row[row] for row in range(len(texts))])
        if log_metric and rewards:
            for name in rewards[0].terms:
                log_metric(f"reward_terms/{name}", float(np.mean([reward.terms[name] for reward in rewards])))
        return [float(reward.total) for reward in rewards]
