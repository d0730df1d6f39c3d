"""Horizons, which are blocks of h decisions: their states, and their returns through the ledger.

A side is the direction of a position: -1 is short, 0 is flat and 1 is long. A plan is one side per step.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from playground.engine.actions import TARGET, OrderArrays
from playground.engine.episodes import EpisodeBatch, safe_divide
from playground.policies import FeatureScaler, compute_step_return_std, find_observation_columns
from playground.scenario import TradingScenario
from tradeground_base.array_types import Float64Array, IndexArray

PATH_INPUT_COUNT = 4
"""A state is the market's features followed by this many statistics of the horizon so far."""
_CHUNK_STEP_COUNT = 20_000


class HorizonScaler(FeatureScaler):
    """A feature scaler that also stores the standard deviation of a step's return in the training period."""

    step_deviation: Tensor

    def __init__(self, input_size: int) -> None:
        super().__init__(input_size)
        self.register_buffer("step_deviation", torch.ones((), dtype=torch.float64))

    def fit_scenario(self, scenario: TradingScenario) -> None:
        super().fit_scenario(scenario)
        self.step_deviation.fill_(compute_step_return_std(scenario))


@dataclass(frozen=True)
class HorizonBatch:
    """Row i of `scaled_features` and `log_prices` is available when deciding the order that bar i fills."""

    scenario: TradingScenario
    start_bars: IndexArray
    """The bar that fills each horizon's first decision, with shape (horizons,)."""
    step_count: int
    scaled_features: Tensor
    """Shape (bars + 1, features)."""
    log_prices: Tensor
    """Shape (bars + 1,), in units of `step_return_std`."""
    step_return_std: float

    @classmethod
    def from_scenario(
        cls,
        scenario: TradingScenario,
        start_bars: IndexArray,
        step_count: int,
        input_names: Sequence[str],
        scaler: HorizonScaler,
    ) -> Self:
        columns = find_observation_columns(scenario, input_names, "ArchetypeTrader")
        scaled_features = scaler(torch.from_numpy(scenario.feature_matrix[:, columns]))
        # No close precedes the first bar, so its open is used. That value enters only states after the first bar.
        prices = np.append(scenario.adjusted_open[0], scenario.adjusted_close)
        step_return_std = float(scaler.step_deviation)
        log_prices = torch.from_numpy(np.log(prices) / step_return_std)
        return cls(scenario, start_bars, step_count, scaled_features, log_prices, step_return_std)

    def __len__(self) -> int:
        return len(self.start_bars)

    def __getitem__(self, rows: slice | IndexArray) -> Self:
        return replace(self, start_bars=self.start_bars[rows])

    def iterate_chunks(self) -> Iterator[Self]:
        """Yield batches that fit in the CPU cache."""
        chunk_size = _CHUNK_STEP_COUNT // self.step_count
        return (self[offset : offset + chunk_size] for offset in range(0, len(self), chunk_size))

    @property
    def decision_bars(self) -> IndexArray:
        """The bar of each decision and of the first one after the horizon, with shape (horizons, steps + 1)."""
        bars = self.start_bars[:, None] + np.arange(self.step_count + 1) * self.scenario.config.decide_every
        return bars.clip(max=self.scenario.end_bar)

    @property
    def initial_features(self) -> Tensor:
        return self.scaled_features[self.start_bars]

    @property
    def price_paths(self) -> Tensor:
        """Log returns from the first of `decision_bars` to each, in standard deviations of a horizon's return."""
        log_prices = self.log_prices[self.decision_bars]  # (horizons, steps + 1)
        return (log_prices - log_prices[:, :1]).float() / self.step_count**0.5

    def build_states(self) -> Tensor:
        """Return states of shape (horizons, steps, features + PATH_INPUT_COUNT). None depends on a later step."""
        paths = self.price_paths[:, :-1]
        elapsed_time = torch.linspace(-2, 2, self.step_count).expand_as(paths)
        run_up = paths - paths.cummin(1).values
        drawdown = paths - paths.cummax(1).values
        path_inputs = torch.stack([elapsed_time, paths, run_up, drawdown], dim=2)
        return torch.cat([self.scaled_features[self.decision_bars[:, :-1]], path_inputs], dim=2)

    def compute_step_gains(self, sides: Tensor) -> Tensor:
        """Return the close-to-close gains of `sides`, before costs. A step's gain is available one step later."""
        return sides * self.price_paths.diff(dim=1)


def find_last_start_bar(scenario: TradingScenario, step_count: int) -> int:
    """Return the last start bar for which a horizon and its closing order lie within the period."""
    return scenario.end_bar - step_count * scenario.config.decide_every - 1


SideArray = NDArray[np.int8]
# This many episodes fit in the CPU cache.
_CHUNK_EPISODE_COUNT = 4096


def execute_sides(episodes: EpisodeBatch, sides: SideArray, position_limit: float | None) -> Float64Array:
    """Step `episodes` through `sides`, of shape (steps, episodes), and return the targets, of the same shape."""
    targets = sides.astype(np.float64, order="C")
    kinds = np.full((len(episodes), 1), TARGET, np.int8)
    for step, step_targets in enumerate(targets):
        if position_limit is not None:
            previous_targets = targets[step - 1] if step else np.zeros(len(episodes))
            changed_rows = np.flatnonzero(np.sign(previous_targets) != step_targets)
            new_targets = step_targets[changed_rows] * _compute_position_size(episodes, changed_rows, position_limit)
            step_targets[:] = previous_targets  # A repeated target places no order.
            step_targets[changed_rows] = new_targets
        episodes.step(OrderArrays(kinds, step_targets[:, None]))
    return targets


def compute_horizon_returns(horizons: HorizonBatch, sides: SideArray, position_limit: float | None) -> Float64Array:
    """Return the returns, of shape (horizons, plans), of `sides`, of shape (horizons, plans, steps).

    Each plan starts from cash, and is closed at the first open after its horizon.
    """
    scenario = horizons.scenario
    plans = sides.reshape(-1, horizons.step_count)
    start_bars = np.repeat(horizons.start_bars, sides.shape[1])
    end_bars = start_bars + horizons.step_count * scenario.config.decide_every + 1
    returns = []
    for offset in range(0, len(plans), _CHUNK_EPISODE_COUNT):
        rows = slice(offset, offset + _CHUNK_EPISODE_COUNT)
        episodes = EpisodeBatch.from_scenario(scenario, start_bars[rows], end_bars[rows])
        sides_with_exit = np.pad(plans[rows].T, [(0, 1), (0, 0)])  # (steps + 1, episodes)
        execute_sides(episodes, sides_with_exit, position_limit)
        returns.append(episodes.equity / scenario.config.cash - 1)
    return np.concatenate(returns).reshape(sides.shape[:2])


def _compute_position_size(episodes: EpisodeBatch, rows: NDArray[np.intp], position_limit: float) -> Float64Array:
    """Return `position_limit` units as a fraction of equity at the last close, at most 1. It is 0 at bar 0."""
    bars = episodes.accounts["bar"][rows]
    equity = episodes.accounts["equity"][rows]
    prices = np.where(bars > 0, episodes.scenario.market_arrays.close[bars - 1, 0], 0.0)
    return safe_divide(position_limit * prices, equity).clip(max=1)
