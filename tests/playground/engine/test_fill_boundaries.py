"""Fills at the boundaries of the engine's conditions, and with amounts below 1."""

import numpy as np
import pytest

from playground.engine.actions import OrderArrays
from playground.engine.episodes import EpisodeBatch
from playground.engine.state import INSUFFICIENT_CASH
from tests.builders import backtest_actions, make_bars, make_market, make_scenario
from tradeground_data.market import Market

FLAT_MARKET = make_market([100] * 4)


def create_market_with_suspension():
    """B's bars end after bar 2. It is suspended by bar 6."""
    return Market("test", {"A": make_bars([10] * 8), "B": make_bars([10] * 3)})


def test_position_exactly_at_the_tolerance_of_max_position_is_not_trimmed():
    result = backtest_actions(FLAT_MARKET, ["Sell 1%"], initial_position=0.525, max_position=0.5, fee=0)
    assert result.units_at_close[0, 0] == pytest.approx(5.25 * 0.99)


def test_min_order_value_below_one_applies():
    result = backtest_actions(FLAT_MARKET, ["Buy 0.04%", "Buy 0.06%"], min_order_value=0.5, fee=0)
    np.testing.assert_allclose(result.units_at_close[:2, 0], [0, 0.006])


def test_entry_price_of_a_fractional_position_is_the_average():
    episodes = EpisodeBatch.from_scenario(
        make_scenario(make_market([200, 200], [100, 200]), cash=10, fee=0, stop_loss=0.9)
    )
    episodes.step(OrderArrays.from_targets(np.array([[0.5]])))  # 0.05 units at 100
    episodes.step(OrderArrays.from_targets(np.array([[1.0]])))  # 0.025 units at 200
    assert episodes.positions["entry_price"][0, 0] == pytest.approx(10 / 0.075)


def test_trading_costs_equal_the_loss_on_a_flat_market():
    episodes = EpisodeBatch.from_scenario(make_scenario(FLAT_MARKET, fee=0.01, slippage=0.002))
    for target in (0.8, 0.3):
        episodes.step(OrderArrays.from_targets(np.array([[target]])))
        assert episodes.equity[0] < 1000
        assert episodes.accounts["trading_costs"][0] == pytest.approx(1000 - episodes.equity[0])


def test_order_does_not_fill_at_exactly_zero_equity():
    scenario = make_scenario(make_market([100, 200], [100, 200]), venue="perpetual", fee=0, funding_rate=0)
    episodes = EpisodeBatch.from_scenario(scenario.copy_without_stops())  # a margin call would precede the order
    episodes.step(OrderArrays.from_targets(np.array([[-1.0]])))
    episodes.step(OrderArrays.from_targets(np.array([[0.0]])))
    assert episodes.positions["unfilled_cause"][0, 0] == INSUFFICIENT_CASH


@pytest.mark.parametrize(
    ("action", "expected_units"), [("Target A 40%", [40, 50]), ("Target A 80%", [80, 0]), ("Buy A 100%", [100, 0])]
)
def test_suspended_position_is_settled_only_if_an_order_needs_its_capital(action, expected_units):
    result = backtest_actions(create_market_with_suspension(), ["Target B 50%", *["Hold"] * 5, action], fee=0)
    np.testing.assert_allclose(result.units_at_close[6], expected_units)


def test_volatility_spike_trims_the_position_at_the_next_open():
    closes = [100, 100.1] * 20 + [130] * 4  # the spike is at bar 40
    result = backtest_actions(make_market(closes), ["Target 100%"], target_volatility=0.3, fee=0)
    assert result.units_at_close[40, 0] == pytest.approx(10)
    assert result.units_at_close[41, 0] < 5
