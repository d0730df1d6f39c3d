"""Train stable-baselines3's PPO on the playground's vector environment, and select a checkpoint on validation."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import numpy as np
import stable_baselines3
import torch
from numpy.typing import NDArray
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecEnv

from finrl_baseline.checkpoints import (
    RESUME_FILENAME,
    WEIGHTS_FILENAME,
    Metrics,
    omit_curve_losses,
    schedule_checkpoints,
    train_with_checkpoints,
)
from finrl_baseline.ppo.agent import (
    LOGIT_MARGINS,
    PpoAgent,
    ScaledFeaturesExtractor,
    build_action_space,
    build_policy_kwargs,
)
from finrl_baseline.ppo.config import PPO_KIND, PpoConfig
from playground.allocation import PortfolioAllocator
from playground.asset_inputs import AssetInputBuilder
from playground.engine.backtest import run_backtest
from playground.envs.numeric import ObservationArray
from playground.envs.vector import VectorEnv
from playground.policies import compute_step_return_std, save_weights
from playground.splits import TrainValidationSplit, split_into_short_episodes
from playground.stacked_assets import StackedAssetScenario
from playground.trade_gate import fit_trade_gate
from tradeground_base.artifacts import RUNS_DIRECTORY, ArtifactManifest, write_result
from tradeground_base.hardware import limit_threads
from tradeground_base.output_directory import open_artifact
from tradeground_base.training_log import LogDestination


class Sb3VecEnv(VecEnv):
    """Resets in the step that ends an episode, and multiplies rewards by `reward_scale`."""

    def __init__(self, env: VectorEnv, reward_scale: float) -> None:
        self.env = env
        self.reward_scale = reward_scale
        action_space = build_action_space(env.scenario.asset_count, len(env.targets))
        super().__init__(env.num_envs, env.single_observation_space, action_space)

    def reset(self) -> ObservationArray:
        self.rng_state_at_reset = self.env.np_random.bit_generator.state
        observations, _ = self.env.reset(seed=self._seeds[0])
        self._reset_seeds()
        return observations

    def restore_rng_state(self, state: dict[str, Any]) -> None:
        """Make the next reset repeat the unseeded reset that recorded `state` as `rng_state_at_reset`."""
        self._reset_seeds()
        self.env.np_random.bit_generator.state = state

    def step_async(self, actions: NDArray[np.int64]) -> None:
        self._actions = actions

    def step_wait(self) -> tuple[ObservationArray, NDArray[np.float32], NDArray[np.bool_], list[dict[str, Any]]]:
        observations, rewards, _, truncated, _ = self.env.step(self._actions)
        infos: list[dict[str, Any]] = [{}] * self.num_envs
        # The episodes are truncated, not terminated, so PPO must bootstrap from their last observations.
        if truncated[0]:
            infos = [{"terminal_observation": row, "TimeLimit.truncated": True} for row in observations]
            observations = self.reset()
        return observations, (rewards * self.reward_scale).astype(np.float32), truncated, infos

    def close(self) -> None:
        self.env.close()

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [getattr(self.env, attr_name) for _ in self._get_indices(indices)]

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]

    def set_attr(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError("set_attr and env_method are unsupported: all episodes share one VectorEnv.")

    env_method = set_attr


def train_ppo(config: PpoConfig, out: Path | None = None, root: Path = RUNS_DIRECTORY) -> Path:
    """Train a PPO agent, resume it or reuse a finished one, and return its directory."""
    split = config.build_split()
    scenario = split.training
    manifest = ArtifactManifest.from_inputs(
        PPO_KIND,
        config,
        hashes={"market": scenario.market.content_hash},
        trained_on=(scenario.data_range, split.validation.data_range),
        details={
            **AssetInputBuilder(scenario, scenario.features).build_details(),
            **PortfolioAllocator.from_config(config, scenario).build_details(),
        },
    )
    # The network is too small to benefit from several threads.
    with open_artifact(manifest, [PPO_KIND, scenario.market.name], out, root) as artifact, limit_threads(1):
        if not artifact.is_finished:
            trainer = PpoTrainer(config, split)
            resume_path = artifact.directory / RESUME_FILENAME
            checkpoint_updates = schedule_checkpoints(config.rollouts, config.validations, np.round)
            destination = LogDestination(artifact.directory, config.report_to)
            result = train_with_checkpoints(trainer, "PPO", checkpoint_updates, config.seed, resume_path, destination)
            result |= fit_trade_gate(trainer.agent.bind_policy, LOGIT_MARGINS, split.validation, config)
            save_weights(trainer.network, artifact.directory / WEIGHTS_FILENAME)
            write_result(artifact.directory, omit_curve_losses(result))
            resume_path.unlink()
    return artifact.directory


class PpoTrainer:
    """One update is one rollout, in which every environment runs one episode of one asset, and PPO's epochs over it."""

    score_name = "validation_return"

    def __init__(self, config: PpoConfig, split: TrainValidationSplit) -> None:
        scenario = split.training
        episode_steps = max(min(config.episode_steps, scenario.step_count // 2), 1)
        allocator = PortfolioAllocator.from_config(config, scenario)
        input_builder = AssetInputBuilder(scenario, scenario.features)
        input_names = input_builder.list_input_names()
        stacked_scenario = StackedAssetScenario(scenario)
        stacked_scenario.set_inputs(input_names, input_builder.build_inputs(input_names, "PPO agent"))
        start_rows = stacked_scenario.find_start_rows(episode_steps, config.find_episode_start_bars(scenario))
        vector_env = VectorEnv(
            stacked_scenario, config.envs, episode_steps, allocator.targets, starts=start_rows, stops=allocator.stops
        )
        position_count = allocator.count_positions(scenario.asset_count)
        self.config = config
        self.env = Sb3VecEnv(vector_env, reward_scale=position_count / compute_step_return_std(scenario))
        self.learning_rate = config.learning_rate
        self.model = stable_baselines3.PPO(
            "MlpPolicy",
            self.env,
            learning_rate=lambda _: self.learning_rate,
            n_steps=episode_steps,
            batch_size=max(config.envs * episode_steps // config.minibatches, 2),
            n_epochs=config.epochs,
            gamma=config.gamma,
            gae_lambda=config.gae_lambda,
            clip_range=config.clip_range,
            ent_coef=config.entropy_weight,
            policy_kwargs=build_policy_kwargs(config),
            seed=config.seed,
            device="cpu",
        )
        self.model.set_logger(Logger(None, []))  # The default logger creates a directory.
        self.network = self.model.policy
        scaler = cast(ScaledFeaturesExtractor, self.network.features_extractor).scaler
        scaler.fit_rows(stacked_scenario.feature_matrix[stacked_scenario.find_start_rows(episode_steps=1)])
        scaler.scale[-1] = position_count  # A full-size position is then about 1.
        self.agent = PpoAgent(self.network, input_names, allocator)
        self.validation = split_into_short_episodes(split.validation)
        self.run_validation_policy = self.agent.bind_policy(self.validation)

    def run_updates(self, updates: range, rng: np.random.Generator) -> Iterator[float]:
        config = self.config
        for update in updates:
            remaining_fraction = 1 - (update + 1) / config.rollouts
            self.learning_rate = config.learning_rate * (remaining_fraction + 1 / config.rollouts)
            step_count = config.envs * self.model.n_steps
            # stable-baselines3 accepts log_interval=None, which turns logging off, but annotates it as int.
            self.model.learn(step_count, log_interval=None, reset_num_timesteps=False)  # type: ignore[arg-type]
            yield float(self.model.logger.name_to_value["train/loss"])

    def evaluate_checkpoint(self) -> Metrics:
        orders = self.run_validation_policy(0.0).orders
        return {self.score_name: float(run_backtest(self.validation, orders).returns.mean())}

    def state_dict(self) -> dict[str, Any]:
        """stable-baselines3 samples actions from torch's global generator, and minibatches from NumPy's."""
        numpy_state: Any = np.random.get_state(legacy=False)  # noqa: NPY002
        numpy_state["state"]["key"] = numpy_state["state"]["key"].tolist()
        return {
            "parameters": self.model.get_parameters(),
            "torch_rng": torch.get_rng_state(),
            "numpy_rng": numpy_state,
            "env_rng": self.env.rng_state_at_reset,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.set_parameters(state["parameters"])
        torch.set_rng_state(state["torch_rng"])
        np.random.set_state(state["numpy_rng"])  # noqa: NPY002
        self.env.restore_rng_state(state["env_rng"])
