"""`tradeground train dqn`, and the steps that it shares with the ensemble: train, fit the trade gate, and store."""

from pathlib import Path
from typing import Any

import torch

from finrl_baseline.checkpoints import RESUME_FILENAME, WEIGHTS_FILENAME, schedule_checkpoints, train_with_checkpoints
from finrl_baseline.dqn.agent import DqnAgent, compute_dqn_features
from finrl_baseline.dqn.config import DQN_KIND, DqnConfig, QLearningConfig
from finrl_baseline.dqn.learner import select_thread_count
from finrl_baseline.dqn.network import QNetwork
from finrl_baseline.dqn.rollout import Q_MARGINS
from finrl_baseline.dqn.trainer import DqnTask, DqnTrainer
from playground.allocation import PortfolioAllocator
from playground.asset_inputs import AssetInputBuilder
from playground.policies import compute_step_return_std, save_weights
from playground.scenario import TradingScenario
from playground.splits import TrainValidationSplit
from playground.trade_gate import PolicyBinder, fit_trade_gate
from tradeground_base.artifacts import RUNS_DIRECTORY, ArtifactManifest, write_result
from tradeground_base.hardware import limit_threads
from tradeground_base.output_directory import open_artifact
from tradeground_base.training_log import LogDestination


def train_network(
    network: QNetwork,
    task: DqnTask,
    bind_policy: PolicyBinder,
    config: QLearningConfig,
    directory: Path,
    **extra_results: Any,
) -> None:
    """Train or resume `network`, and write the selected checkpoint and the result to `directory`."""
    resume_path = directory / RESUME_FILENAME
    with limit_threads(select_thread_count(network, config.batch_size)):
        trainer = DqnTrainer(network, task, config)
        checkpoint_updates = schedule_checkpoints(config.updates, config.validations)
        destination = LogDestination(directory, config.report_to)
        result = train_with_checkpoints(trainer, "the DQN", checkpoint_updates, config.seed, resume_path, destination)
        result |= fit_trade_gate(bind_policy, Q_MARGINS, task.split.validation, config)
    save_weights(network, directory / WEIGHTS_FILENAME)
    write_result(directory, result | extra_results)
    resume_path.unlink()


def describe_agent(config: DqnConfig, scenario: TradingScenario) -> dict[str, Any]:
    """Return the manifest's `details` for a DQN that trains on `scenario`."""
    return {
        **AssetInputBuilder(scenario, compute_dqn_features(scenario)).build_details(),
        **PortfolioAllocator.from_config(config, scenario).build_details(),
        "step_deviation": compute_step_return_std(scenario),
    }


def build_task(agent: DqnAgent, split: TrainValidationSplit) -> DqnTask:
    training_inputs = agent.build_inputs(split.training)
    is_same_market = split.validation.market is split.training.market
    return DqnTask(
        split,
        training_inputs,
        validation_inputs=training_inputs if is_same_market else agent.build_inputs(split.validation),
        training_model=agent.build_account_model(agent.allocator.count_positions(split.training.asset_count)),
        validation_model=agent.build_account_model(),
    )


def train_dqn(config: DqnConfig, out: Path | None = None, root: Path = RUNS_DIRECTORY) -> Path:
    """Train a DQN, resume it or reuse a finished one, and return its directory."""
    split = config.build_split()
    scenario = split.training
    manifest = ArtifactManifest.from_inputs(
        DQN_KIND,
        config,
        hashes={"market": scenario.market.content_hash},
        trained_on=(scenario.data_range, split.validation.data_range),
        details=describe_agent(config, scenario),
    )
    with open_artifact(manifest, [DQN_KIND, scenario.market.name], out, root) as artifact:
        if not artifact.is_finished:
            torch.manual_seed(config.seed)
            agent = DqnAgent.create_untrained(config, manifest.details)
            train_network(agent.network, build_task(agent, split), agent.bind_policy, config, artifact.directory)
    return artifact.directory
