"""Simulate alternative completions from the same state, and record the outcome of each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal

import numpy as np
import pandas as pd
from pydantic import Field

from playground.engine.actions import OrderArrays, TradeAction
from playground.engine.episodes import EpisodeBatch, safe_divide
from playground.engine.stepping import run_steps
from playground.protocol.completion import parse_completion, split_completion
from playground.protocol.renderer import ObservationRenderer
from tradeground_base.array_types import Float64Array
from tradeground_base.config import OPERATIONAL, BaseConfig
from tradeground_data.indicators import compute_moving_average
from tradeground_data.price_features import align_to_decisions

_VOLATILITY_BASELINE_BARS = 500
_DEFAULT_VOLATILITY = 0.01
"""Per bar, until the market has enough history to measure it."""
_MIN_VOLATILITY = 1e-6
_VOLUME_WINDOW_BARS = 20


class RewardHorizonConfig(BaseConfig):
    env_device: Annotated[str | None, OPERATIONAL] = None
    """Step the ledger in tensors on this device: cuda, cuda:N or cpu. By default it runs on the host."""
    horizon: int = Field(2, ge=1, le=10_000)
    """The number of decisions that an action's reward covers."""
    continuation: Literal["hold", "cash"] = "hold"
    """What follows the action within the horizon: hold the position, or close it."""


@dataclass(frozen=True)
class Step:
    """One decision and its outcome: the input of a reward term."""

    observations: str
    thinking: str
    action: TradeAction
    """The first of `orders`."""
    exposure_before: Float64Array
    """Each asset's fraction of equity before the action, shape (assets,)."""
    exposure: Float64Array
    """Each asset's fraction of equity just after the fill, shape (assets,)."""
    returns: Float64Array
    """Returns on equity after costs, shape (horizon,)."""
    cost: float
    """The action's cost as a fraction of equity."""
    volume_share: float
    """The units traded, divided by the recent mean volume per bar. Zero where volume is unknown."""
    volatility: float
    """The standard deviation of the market's return over the horizon, as estimated at the decision."""
    relative_volatility: float
    """`volatility` divided by its rolling mean."""
    later_orders: tuple[TradeAction, ...] = ()
    """The orders after the first, if the action is a rebalance of several assets."""

    @property
    def orders(self) -> tuple[TradeAction, ...]:
        """All orders of the action."""
        return (self.action, *self.later_orders)


class OutcomeSimulator:
    def __init__(self, renderer: ObservationRenderer, config: RewardHorizonConfig) -> None:
        scenario = renderer.scenario
        market = scenario.market
        self.renderer = renderer
        self.config = config
        self.horizon_bars = config.horizon * scenario.config.decide_every
        self._single_bar_scenario = scenario.replace_config(decide_every=1).copy_without_stops()

        asset_volatilities = [feature.values for feature in scenario.features if feature.label == "volatility"]
        volatility = pd.DataFrame(np.column_stack(asset_volatilities)).mean(axis=1)  # (bars,)
        bar_volatility = volatility.fillna(_DEFAULT_VOLATILITY).clip(_MIN_VOLATILITY).to_numpy()
        baseline = volatility.rolling(_VOLATILITY_BASELINE_BARS, min_periods=1).mean()
        self._horizon_volatility = bar_volatility * np.sqrt(self.horizon_bars)
        self._relative_volatility = (volatility / baseline).fillna(1.0).to_numpy()
        self._mean_volume = np.column_stack(  # (bars, assets)
            [
                align_to_decisions(market, bars, compute_moving_average(bars.volume, _VOLUME_WINDOW_BARS))
                for bars in market.assets.values()
            ]
        )

    def simulate_completions(self, states: EpisodeBatch, completions: Sequence[Sequence[str]]) -> list[list[Step]]:
        """`completions[i]` holds the alternatives for state i. The horizon is truncated at the scenario's end."""
        state_indices = np.repeat(np.arange(len(states)), [len(group) for group in completions])
        texts = [text for group in completions for text in group]
        parsed_orders = [parse_completion(text, self.renderer.action_space).orders for text in texts]
        observations = self.renderer.render_episodes(states)

        forks = states.fork(state_indices)
        bars = forks.bars  # (completions,)
        exposure_before = forks.exposure  # (completions, assets)
        forks.accounts["end"] = np.minimum(bars + self.horizon_bars, states.scenario.end_bar)
        orders = OrderArrays.create_holds(*forks.positions.shape)
        for row, row_orders in enumerate(parsed_orders):
            orders.place_orders(row, row_orders)
        exposure, costs, volume_fractions = self._simulate_fills(forks, orders)

        continuation_target = 0.0 if self.config.continuation == "cash" else np.nan
        continuation_orders = OrderArrays.from_targets(np.full(forks.positions.shape, continuation_target))
        orders_by_step = [orders, *[continuation_orders] * (self.config.horizon - 1)]
        returns = run_steps(forks, orders_by_step, self.config.env_device)  # (completions, horizon)

        steps: list[list[Step]] = [[] for _ in completions]
        for row, state_index in enumerate(state_indices):
            steps[state_index].append(
                Step(
                    observations=observations[state_index],
                    thinking=split_completion(texts[row]).thinking,
                    action=parsed_orders[row][0],
                    exposure_before=exposure_before[row],
                    exposure=exposure[row],
                    returns=returns[row],
                    cost=float(costs[row]),
                    volume_share=float(volume_fractions[row]),
                    volatility=float(self._horizon_volatility[bars[row]]),
                    relative_volatility=float(self._relative_volatility[bars[row]]),
                    later_orders=parsed_orders[row][1:],
                )
            )
        return steps

    def _simulate_fills(
        self, forks: EpisodeBatch, orders: OrderArrays
    ) -> tuple[Float64Array, Float64Array, Float64Array]:
        """Return exposures, costs and volume fractions, from one bar without stops so that only `orders` trade."""
        filled = replace(forks.fork(), scenario=self._single_bar_scenario)
        run_steps(filled, [orders], self.config.env_device)
        market_arrays = forks.scenario.market_arrays
        opens = market_arrays.open[forks.bars]  # (completions, assets)
        units = filled.positions["units"]  # (completions, assets)
        traded_units = units - forks.positions["units"]
        costs = filled.accounts["trading_costs"] - forks.accounts["trading_costs"]  # (completions,)
        if len(market_arrays.funding):
            costs += (units * market_arrays.close[forks.bars] * market_arrays.funding[forks.bars]).sum(axis=1)
        equity = filled.accounts["cash"] + (units * opens).sum(axis=1)
        volume_fractions = safe_divide(np.abs(traded_units), self._mean_volume[forks.bars]).max(axis=1)
        return safe_divide(units * opens, equity[:, None]), safe_divide(costs, forks.equity), volume_fractions
