"""The trade gate: a trained policy trades only where held-out data show an edge above its cost and its uncertainty.

A policy has a margin, by which a trade's estimated gain must exceed that of keeping the position. Training selects the
smallest margin whose skill after costs is significant. If there is none, the gate is closed, and the agent stays at
its benchmark position. An LLM has no action scores, and so has the single margin 0.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import Field

from playground.agents.rollout import RolloutResult
from playground.engine.actions import OrderArrays
from playground.engine.backtest import BacktestResult, run_backtest
from playground.scenario import TradingScenario
from playground.splits import split_into_short_episodes
from playground.training_data import TrainingDataConfig
from tradeground_base.artifacts import read_result
from tradeground_base.config import BaseConfig
from tradeground_base.errors import UserError
from tradeground_base.progress import log_info

MarginPolicy = Callable[[float], RolloutResult]
"""Runs a policy over one scenario, with the given margin."""
PolicyBinder = Callable[[TradingScenario], MarginPolicy]
"""Prepares a policy's inputs for a scenario once, for runs with any number of margins."""

# A simulated validation path that is too short to show a weak edge is extended to this multiple of the training path.
_EXTENDED_PATH_MULTIPLE = 10
_MAX_EXTENDED_PATH_ROWS = 400_000
_MIN_STANDARD_ERROR = 1e-14


class TradeGateConfig(BaseConfig):
    heading = "The trade gate"

    trade_gate: bool = True
    """Trade only if the validation period shows significant skill after costs, and otherwise hold the benchmark."""
    min_edge_t: float = Field(3.0, ge=0, le=100)
    """The number of standard errors by which the edge must exceed the cost on the validation period."""


class GatedTrainingConfig(TradeGateConfig, TrainingDataConfig):
    heading = "The trade gate"

    benchmark_position: float | None = Field(None, ge=0, le=1)
    """The fraction of equity that a closed gate buys and holds, split evenly. The default is the initial portfolio."""

    def build_extended_validation(self, asset_count: int) -> TradingScenario:
        """Return a simulated market's validation path, continued to more bars."""
        bar_count = min(_EXTENDED_PATH_MULTIPLE * self.simulated_bars, _MAX_EXTENDED_PATH_ROWS // asset_count)
        return self._build_simulated_scenario(2 * self.seed + 1, bar_count)


class EdgeEstimate(NamedTuple):
    """Means per bar, as fractions of equity."""

    edge: float
    """The return before costs, minus that of holding each asset at its mean exposure: timing and selection."""
    cost: float
    standard_error: float
    """Of `edge - cost`."""
    bar_count: int

    @property
    def t_statistic(self) -> float:
        """0 for a policy whose excess return is constant, such as one that never trades."""
        return (self.edge - self.cost) / self.standard_error if self.standard_error > _MIN_STANDARD_ERROR else 0.0

    def is_significant(self, config: TradeGateConfig) -> bool:
        return self.t_statistic > config.min_edge_t


def estimate_edge(result: BacktestResult) -> EdgeEstimate:
    """Estimate a backtest's edge. Subtracting the mean exposure keeps a rising market from counting as skill."""
    scenario = result.scenario
    period = slice(scenario.first_bar, scenario.end_bar)
    closes = scenario.adjusted_close[period]  # (bars, assets)
    previous_closes = np.vstack([scenario.adjusted_open[scenario.first_bar], closes[:-1]])
    is_holdable = scenario.is_eligible[period] | (result.mean_exposure != 0)  # (bars, assets)
    mean_exposure = result.mean_exposure.sum(axis=0) / is_holdable.sum(axis=0).clip(1)  # (assets,)
    excess_returns = result.returns - ((closes / previous_closes - 1) * is_holdable) @ mean_exposure
    bar_count = len(excess_returns)
    standard_error = float(excess_returns.std(ddof=1)) / math.sqrt(bar_count) if bar_count > 1 else 0.0
    cost = float(result.costs.mean())
    return EdgeEstimate(float(excess_returns.mean()) + cost, cost, standard_error, bar_count)


def fit_trade_gate(
    bind_policy: PolicyBinder, margins: Sequence[float], validation: TradingScenario, config: GatedTrainingConfig
) -> dict[str, Any]:
    """Test the ascending `margins` on `validation`. Return the `gate_*` items of the learner's result."""
    if not config.trade_gate:
        return {}

    def search_margins(scenario: TradingScenario, candidates: Sequence[float]) -> tuple[float, EdgeEstimate]:
        """Return the first significant margin, or else the first margin, with its estimate."""
        scenario = split_into_short_episodes(scenario)
        run_policy = bind_policy(scenario)
        estimates = []
        for candidate in candidates:
            estimates.append(estimate_edge(run_backtest(scenario, run_policy(candidate).orders)))
            if estimates[-1].is_significant(config):
                return candidate, estimates[-1]
        return candidates[0], estimates[0]

    margin, estimate = search_margins(validation, margins[:1] if config.is_simulated else margins)
    if config.is_simulated and not estimate.is_significant(config):
        margin, estimate = search_margins(config.build_extended_validation(validation.asset_count), margins)
    return _report_gate(margin, estimate, config)


def fit_sequential_gate(block_results: Iterable[BacktestResult], config: TradeGateConfig) -> dict[str, Any]:
    """Like `fit_trade_gate`, for a policy whose decisions are expensive. `block_results` is consumed lazily.

    The test stops at the first block after which the pooled edge after costs is significant, or is not positive.
    """
    if not config.trade_gate:
        return {}
    estimates = []
    for result in block_results:
        estimates.append(estimate_edge(result))
        pooled_estimate = _pool_estimates(estimates)
        if pooled_estimate.is_significant(config) or not pooled_estimate.t_statistic > 0:
            break
    return _report_gate(0.0, pooled_estimate, config)


def _pool_estimates(estimates: Sequence[EdgeEstimate]) -> EdgeEstimate:
    """Combine the estimates of disjoint periods."""
    edges, costs, standard_errors, bar_counts = np.array(estimates).T
    weights = bar_counts / bar_counts.sum()
    standard_error = float(np.linalg.norm(weights * standard_errors))
    return EdgeEstimate(float(weights @ edges), float(weights @ costs), standard_error, int(bar_counts.sum()))


def _report_gate(margin: float, estimate: EdgeEstimate, config: TradeGateConfig) -> dict[str, Any]:
    is_open = estimate.is_significant(config)
    if not is_open:
        log_info(
            f"The trade gate is closed: on {estimate.bar_count:,} validation bars, the edge after costs has "
            f"t = {estimate.t_statistic:.1f}, and min_edge_t is {config.min_edge_t:g}. The agent holds its benchmark "
            "position. Run it with --gate open to let it trade regardless."
        )
    return {
        "gate_is_open": is_open,
        "gate_margin": margin,
        "gate_edge": estimate.edge,
        "gate_cost": estimate.cost,
        "gate_t": estimate.t_statistic,
        "gate_bars": estimate.bar_count,
    }


@dataclass(frozen=True)
class TradeGate:
    is_open: bool = True
    margin: float = 0.0
    benchmark_position: float | None = None

    @classmethod
    def from_directory(cls, directory: Path, config: GatedTrainingConfig | None = None) -> "TradeGate":
        """Read the gate of a trained agent. It is open if the agent was trained without one."""
        result = read_result(directory) or {}
        is_open = result.get("gate_is_open", True)
        margin = result.get("gate_margin", 0.0)
        if not isinstance(is_open, bool) or not isinstance(margin, int | float) or not 0 <= margin < math.inf:
            raise UserError(
                f"In the result of {directory}, gate_is_open must be true or false (got {is_open!r}), "
                f"and gate_margin a number of at least 0 (got {margin!r})."
            )
        return cls(is_open, margin, config.benchmark_position if config else None)

    def run_agent(self, bind_policy: PolicyBinder, scenario: TradingScenario) -> RolloutResult:
        """Run the policy if the gate is open, and otherwise hold the benchmark position."""
        run_policy = bind_policy(scenario)  # It validates the market, whatever the state of the gate.
        if self.is_open:
            return run_policy(self.margin)
        if self.benchmark_position is None:
            return RolloutResult(OrderArrays.create_holds(scenario.step_count, scenario.asset_count))
        # Repeating a target that has been reached places no order.
        shape = (scenario.step_count, scenario.asset_count)
        targets = np.full(shape, self.benchmark_position / scenario.universe_size)
        return RolloutResult(OrderArrays.from_targets(scenario.mask_targets(targets)))
