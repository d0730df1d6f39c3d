"""Evaluate the policy on the validation period, and select a checkpoint."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import load_file, save_file
from torch import Tensor

from playground.agents.llm import run_text_agent
from playground.agents.memory import MemoryBank
from playground.agents.oracle import compute_edge_shares
from playground.agents.rollout import RolloutResult
from playground.checkpoint_selection import select_checkpoint
from playground.engine.actions import INVALID
from playground.engine.backtest import BacktestResult, run_backtest
from playground.envs.text import TextEnv
from playground.metrics import compute_sharpe, compute_total_return
from playground.protocol.model_fit import fit_to_local_model
from playground.rationale_metrics import compute_rationale_metrics
from playground.scenario import TradingScenario
from playground.training_data import get_bar_open_time
from rl_finetune.config import RlConfig
from rl_finetune.rollouts import build_policy_agent
from tradeground_base.array_types import Float64Array
from tradeground_base.files import write_atomically
from tradeground_llm.backend import GenerationConfig
from tradeground_llm.in_process_backend import InProcessBackend

RETURN_KEY = "eval_return"
SELECTED_KEY = "eval_kept"
_CRITICAL_T_STATISTIC = -1.645  # one-sided, at 5%
_MAX_GATE_BLOCKS = 10
_MIN_BLOCK_DECISIONS = 8


class CheckpointValidator:
    def __init__(
        self,
        period: TradingScenario,
        backend: InProcessBackend,
        memory_bank: MemoryBank,
        config: RlConfig,
        directory: Path,
    ) -> None:
        self.period = period
        self.backend = backend
        self.memory_bank = memory_bank
        self.config = config
        self.directory = directory
        self.env = self._create_env(period)

    def _create_env(self, period: TradingScenario) -> TextEnv:
        """Return an environment for the last `validation_decisions` of `period`."""
        config = self.config
        decision_count = min(config.validation_decisions, period.step_count)
        first_bar = max(period.end_bar - decision_count * period.config.decide_every, period.first_bar)
        episode_count = max(decision_count // config.validation_episode_steps, 1)
        scenario = period.replace_config(start=get_bar_open_time(period.market, first_bar), episodes=episode_count)
        return TextEnv(scenario, fit_to_local_model(config, config.model, config.max_new_tokens), config.env_device)

    def _run_greedy_policy(self, env: TextEnv) -> RolloutResult:
        sampling_config = self.backend.generation_config
        self.backend.generation_config = GenerationConfig.from_config(sampling_config, temperature=0)
        env.reset()
        agent = build_policy_agent(self.backend, env, self.config, self.memory_bank, 0, grammar=True)
        rollout = run_text_agent(env, agent)
        self.backend.generation_config = sampling_config
        return rollout

    def backtest_blocks(self) -> Iterator[BacktestResult]:
        """Yield the greedy policy's results on consecutive blocks of the validation period, latest first."""
        env = self.env
        for _ in range(_MAX_GATE_BLOCKS):
            block = env.scenario
            yield run_backtest(block, self._run_greedy_policy(env).orders)
            if block.first_bar - self.period.first_bar < _MIN_BLOCK_DECISIONS * block.config.decide_every:
                return
            env = self._create_env(self.period.replace_config(end=get_bar_open_time(block.market, block.first_bar)))

    def evaluate_policy(self) -> tuple[dict[str, float], Float64Array]:
        """Run the policy greedily, and return its metrics and its returns, shape (bars,)."""
        rollout = self._run_greedy_policy(self.env)
        result = run_backtest(self.env.scenario, rollout.orders)
        metrics = {
            RETURN_KEY: compute_total_return(result.returns),
            "eval_invalid": float((rollout.orders.kinds == INVALID).mean()),
            "eval_trades": len(result.fills) / result.scenario.step_count,
        }
        # Only logged: selecting by these would leak the simulator's planted returns and hidden rationales.
        bar_edge_shares = compute_edge_shares(result)
        if bar_edge_shares is not None:
            metrics["eval_edge_share"] = float(bar_edge_shares.sum())
        correct_step_share = compute_rationale_metrics(result, rollout).get("correct_step_share")
        if correct_step_share is not None:
            metrics["eval_correct_step_share"] = correct_step_share
        return metrics, result.returns

    def record_checkpoint(
        self,
        weights: dict[str, Tensor],
        step: int,
        returns: Float64Array,
        history: Sequence[Mapping[str, Any]],
        is_healthy: bool,
    ) -> bool:
        """Store `weights` if they are the selected checkpoint so far, and return whether they are.

        A short period's return is noisy, so a checkpoint ties with the best unless it is significantly worse.
        A collapsed one, for which `is_healthy` is false, is selected only if it is the best.
        """
        checkpoint_returns = [np.load(self._get_path(entry["step"], "npy")) for entry in history if RETURN_KEY in entry]
        checkpoint_returns.append(returns)

        def is_within_margin(index: int, best_index: int) -> bool:
            differences = checkpoint_returns[index] - checkpoint_returns[best_index]
            t_statistic = compute_sharpe(differences, len(differences)) or 0.0
            return is_healthy and t_statistic > _CRITICAL_T_STATISTIC

        scores = [compute_total_return(bar_returns) for bar_returns in checkpoint_returns]
        is_selected = select_checkpoint(scores, is_within_margin) == len(scores) - 1
        with write_atomically(self._get_path(step, "npy")) as temporary_path, temporary_path.open("wb") as file:
            np.save(file, returns)
        if is_selected:
            with write_atomically(self._get_path(step, "safetensors")) as temporary_path:
                save_file(weights, temporary_path)
        return is_selected

    def load_selected_weights(self, history: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
        return load_file(self._get_path(find_selected_entry(history)["step"], "safetensors"))

    def _get_path(self, step: int, extension: str) -> Path:
        return self.directory / f"validated-{step}.{extension}"


def find_selected_entry(history: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
    return next(entry for entry in reversed(history) if entry.get(SELECTED_KEY))
