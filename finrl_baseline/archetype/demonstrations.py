"""Demonstrations: the best single trade of each horizon in hindsight. They are used only as training targets."""

import numpy as np

from finrl_baseline.archetype.horizons import SideArray
from playground.engine.actions import BUY, SELL
from playground.engine.ledger import build_order_constraint
from playground.engine.market_arrays import KernelParams, MarketArrays
from playground.engine.venues import quote_order
from playground.scenario import TradingScenario
from tradeground_base.array_types import Float64Array, IndexArray
from tradeground_base.jit import jit_kernel


def find_best_single_trades(scenario: TradingScenario, start_bars: IndexArray, step_count: int) -> SideArray:
    """Return sides of shape (horizons, steps). Each position is closed at the first decision after its horizon.

    A demonstration starts flat and trades at most once, so the paper's dynamic program has no decision after the
    entry. It therefore reduces to one argmax over entry steps.
    """
    bars_per_step = scenario.config.decide_every
    last_exit_bar = start_bars.max() + step_count * bars_per_step
    if start_bars.min() < 0 or last_exit_bar >= scenario.end_bar:
        raise ValueError(
            f"Horizons must lie in the bars [0, {scenario.end_bar}) (got {start_bars.min()} to {last_exit_bar})."
        )
    buy_prices, sell_prices = np.full((2, scenario.end_bar), np.nan)
    _quote_bars(scenario.market_arrays, scenario.kernel_params, float(scenario.config.cash), buy_prices, sell_prices)
    if len(scenario.market_arrays.status):  # A change of price unit between two listings is not a return.
        buy_prices *= scenario.unit_factors[: scenario.end_bar, 0]
        sell_prices *= scenario.unit_factors[: scenario.end_bar, 0]
    sides = np.zeros((len(start_bars), step_count), np.int8)
    _fill_best_entries(buy_prices, sell_prices, start_bars, bars_per_step, scenario.allows_shorts, sides)
    return sides


@jit_kernel
def _quote_bars(
    market_arrays: MarketArrays, params: KernelParams, cash: float, buy_prices: Float64Array, sell_prices: Float64Array
) -> None:
    """Write each bar's unit prices after costs, for an order worth `cash`. A bar without a fill keeps its NaN."""
    for bar in range(len(buy_prices)):
        price = market_arrays.open[bar, 0]
        for kind, unit_prices in ((BUY, buy_prices), (SELL, sell_prices)):
            constraint = build_order_constraint(kind, 1.0, cash, cash / price, price, 0.0)
            quote = quote_order(constraint, market_arrays, params, bar, 0)
            if quote.quantity != 0:
                unit_prices[bar] = (quote.value + quote.fee + quote.gas) / quote.quantity


@jit_kernel
def _fill_best_entries(
    buy_prices: Float64Array,
    sell_prices: Float64Array,
    start_bars: IndexArray,
    bars_per_step: int,
    allows_shorts: bool,
    sides: SideArray,
) -> None:
    step_count = sides.shape[1]
    for row in range(len(start_bars)):
        start_bar = start_bars[row]
        exit_bar = start_bar + step_count * bars_per_step
        # The closing order waits for a bar that fills.
        while np.isnan(buy_prices[exit_bar] + sell_prices[exit_bar]) and exit_bar + 1 < len(buy_prices):
            exit_bar += 1
        min_buy_price = np.inf
        max_sell_price = -np.inf
        long_step = 0
        short_step = 0
        for step in range(step_count):
            bar = np.uint64(start_bar + step * bars_per_step)
            if buy_prices[bar] < min_buy_price:
                min_buy_price = buy_prices[bar]
                long_step = step
            if sell_prices[bar] > max_sell_price:
                max_sell_price = sell_prices[bar]
                short_step = step
        long_return = sell_prices[exit_bar] / min_buy_price - 1
        short_return = 0.0
        if allows_shorts:
            short_return = (max_sell_price - buy_prices[exit_bar]) / buy_prices[start_bar + short_step * bars_per_step]
        if short_return > 0 and not long_return >= short_return:
            sides[row, short_step:] = -1
        elif long_return > 0:
            sides[row, long_step:] = 1
