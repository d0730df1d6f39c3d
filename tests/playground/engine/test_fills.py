"""Orders that do not fill, the venue's order limits, and unknown volume."""

import numpy as np
import pytest

from playground.agents.rollout import RolloutResult
from playground.agents.rules import run_buy_and_hold_agent
from playground.engine.backtest import run_backtest
from playground.protocol.config import PromptConfig
from playground.protocol.renderer import ObservationRenderer
from tests.builders import (
    add_depth_streams,
    backtest_actions,
    generate_random_walk,
    make_bars,
    make_market,
    make_scenario,
)
from tradeground_data.counterfactual import resample_future
from tradeground_data.market import Market
from trajectories.tables import build_steps_table, summarize_run

FLAT_MARKET = make_market([100] * 4)
POOL_MARKET = Market("test", FLAT_MARKET.assets, {"pool": add_depth_streams(FLAT_MARKET).streams["pool"]})
TWO_ASSET_MARKET = Market("test", {"A": make_bars([100] * 6), "B": make_bars([10] * 6, skip=[0, 2])})


def summarize_backtest(run):
    return summarize_run(run, RolloutResult(run.orders), None)


@pytest.mark.parametrize(
    ("market", "actions", "config", "cause"),
    [
        (TWO_ASSET_MARKET, ["Buy B 50%"], {}, "not_listed"),
        (TWO_ASSET_MARKET, ["Hold", "Hold", "Buy B 50%"], {}, "no_bar"),
        (TWO_ASSET_MARKET, ["Buy A 100%", "Target B 50%"], {}, "insufficient_cash"),
        (make_market([100] * 3, volume=[5, 0, 5]), ["Hold", "Target 50%"], {}, "no_volume"),
        (FLAT_MARKET, ["Sell 50%"], {}, "no_position"),
        (FLAT_MARKET, ["Buy 100%", "Buy 100%"], {}, "insufficient_cash"),
        (POOL_MARKET, ["Buy 100%"], {"venue": "pool", "gas": 1001}, "insufficient_cash"),
        (FLAT_MARKET, ["Target 50%", "Target 90%"], {"max_position": 0.5}, "risk_limit"),
        (FLAT_MARKET, ["Buy 50%", "Buy 50%"], {"max_holding": 1}, "risk_limit"),
        (make_market([100, 50, 50]), ["Buy 100%", "Hold", "Buy 100%"], {"drawdown_halt": 0.2}, "risk_limit"),
        (make_market([100, 50], [100, 50]), ["Buy 50%", "Buy 50%"], {"stop_loss": 0.1}, "risk_limit"),
        (FLAT_MARKET, ["Buy 5%"], {"lot_size": 1}, "lot_size"),
        (FLAT_MARKET, ["Buy 5%"], {"min_order_value": 60}, "min_order_value"),
    ],
)
def test_unfilled_order_is_counted_and_stored_with_its_cause(market, actions, config, cause):
    run = backtest_actions(market, actions, **config)
    result = summarize_backtest(run)
    assert (result["unfilled_orders"], result["unfilled_causes"], result["partial_orders"]) == (1, {cause: 1}, 0)
    stored = build_steps_table(run, RolloutResult(run.orders), ObservationRenderer(run.scenario, PromptConfig()))[
        "unfilled"
    ].to_pylist()
    assert [(step, row["cause"]) for step, rows in enumerate(stored) for row in rows] == [(len(actions) - 1, cause)]


@pytest.mark.parametrize(
    ("market", "actions", "config", "cause"),
    [
        (make_market([100] * 2, volume=40), ["Target 100%"], {"volume_cap": 0.1}, "no_liquidity"),
        (add_depth_streams(FLAT_MARKET), ["Buy 100%"], {"venue": "book"}, "no_liquidity"),
        (FLAT_MARKET, ["Target 100%"], {"max_position": 0.5}, "risk_limit"),
        (TWO_ASSET_MARKET, ["Target A 80%", "Target B 80%"], {}, "insufficient_cash"),
    ],
)
def test_partial_fill_is_counted_separately(market, actions, config, cause):
    result = summarize_backtest(backtest_actions(market, actions, **config))
    assert (result["unfilled_orders"], result["partial_causes"]) == (0, {cause: 1})


def test_noop_orders_are_not_counted_as_unfilled():
    run = backtest_actions(FLAT_MARKET, ["Target 0%", "Buy 100%", "Target 100%", "Sell 0%"])
    assert not run.log.unfilled_causes.any()


@pytest.mark.parametrize("venue", ["exchange", "book", "pool", "perpetual"])
def test_quantities_are_rounded_down_to_whole_lots(venue):
    run = backtest_actions(
        add_depth_streams(FLAT_MARKET), ["Target 57%", "Target 57%", "Sell 50%", "Sell 100%"], venue=venue, lot_size=1
    )
    np.testing.assert_allclose(run.fills["quantity"], [5, -2, -3])
    assert not run.log.unfilled_causes.any()


def test_exact_number_of_lots_is_not_rounded_down():
    assert backtest_actions(FLAT_MARKET, ["Buy 3%"], fee=0, lot_size=0.1).fills["quantity"] == pytest.approx([0.3])


def test_closing_order_is_exempt_from_the_order_limits():
    run = backtest_actions(FLAT_MARKET, ["Sell 100%"], initial_position=0.05, lot_size=1, min_order_value=100)
    assert run.fills["quantity"].tolist() == [-0.5]


@pytest.mark.parametrize("volume", [[0] * 6, [0, 0, 0, 0, 9, 9], [0, 0, 0, 0, np.nan, np.nan]])
def test_feed_without_volume_fills_orders(volume):
    market = Market(
        "test", {"SPY": make_bars([100] * 6), "FX": make_bars([100, 110, 120, 130, 140, 150], volume=volume)}
    )
    assert backtest_actions(market, ["Target FX 100%"], fee=0).log.equity[-1] == pytest.approx(1500)


def test_halt_blocks_fills_after_future_is_resampled():
    closes = np.concatenate([generate_random_walk(5), np.full(20, 100), generate_random_walk(5)])
    market = make_market(closes, closes, volume=[9] * 5 + [0] * 20 + [9] * 5)
    for variant in (market, resample_future(market, market.clock.time[8], seed=0)):
        scenario = make_scenario(variant, start="2024-01-07")
        assert run_backtest(scenario, run_buy_and_hold_agent(scenario).orders).fills["bar"].tolist() == [25]
