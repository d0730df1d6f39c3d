"""Stops and liquidation at the open and within the bar."""

from dataclasses import replace

import numpy as np
import pytest

from playground.agents.oracle import compute_edge_shares, run_oracle_agent
from playground.agents.rules import run_buy_and_hold_agent
from playground.engine.backtest import run_backtest
from playground.engine.state import FILL_CAUSES
from tests.builders import add_depth_streams, backtest_actions, make_bars, make_market, make_scenario
from tradeground_data.market import Market

PERPETUAL_CONFIG = {"venue": "perpetual", "fee": 0, "funding_rate": 0}
NARROW_BAR = (100, 101, 99, 100)


def build_bars(*rows, volume=1e9):
    """Each row holds the open, high, low and close."""
    opens, highs, lows, closes = np.array(rows, float).T.copy()
    return replace(make_bars(closes, opens, volume), high=highs, low=lows)


def build_market(*rows, volume=1e9):
    return Market("test", {"X": build_bars(*rows, volume=volume)})


def list_exits(run):
    fills = [fill for fill in run.fills if FILL_CAUSES[fill["cause"]] != "agent" and fill["quantity"]]
    return [(fill["bar"], FILL_CAUSES[fill["cause"]], round(fill["value"] / fill["quantity"], 6)) for fill in fills]


@pytest.mark.parametrize(
    ("action", "wick", "price"),
    [("Target 1000%", (100, 101, 80, 100), 90 / 0.995), ("Target -1000%", (100, 120, 99, 100), 110 / 1.005)],
)
def test_wick_liquidates_at_the_maintenance_margin(action, wick, price):
    run = backtest_actions(
        build_market(NARROW_BAR, wick, (100, 106, 99, 105)), [action], leverage=10, **PERPETUAL_CONFIG
    )
    assert list_exits(run) == [(1, "liquidation", pytest.approx(price))]
    assert run.log.equity[-1] == pytest.approx(0.005 * 100 * price)


def test_liquidation_ignores_the_volume_cap():
    market = build_market(NARROW_BAR, (100, 101, 80, 100), volume=[1e9, 1])
    assert (
        backtest_actions(market, ["Target 1000%"], leverage=10, volume_cap=0.1, **PERPETUAL_CONFIG).units_at_close[
            -1, 0
        ]
        == 0
    )


@pytest.mark.parametrize(
    ("action", "bar", "price"),
    [
        ("Target 100%", (100, 101, 80, 100), 95),
        ("Target 100%", (90, 101, 80, 100), 90),
        ("Target -100%", (100, 120, 99, 100), 105),
        ("Target -100%", (110, 120, 99, 100), 110),
    ],
)
def test_stop_fills_at_level_or_at_gap_open(action, bar, price):
    run = backtest_actions(
        build_market(NARROW_BAR, bar, (100, 106, 99, 105)), [action], stop_loss=0.05, **PERPETUAL_CONFIG
    )
    assert list_exits(run) == [(1, "stop_loss", price)]
    assert run.log.equity[-1] == pytest.approx(1000 - 10 * abs(price - 100))


def test_stop_triggers_in_entry_bar_without_cost():
    run = backtest_actions(build_market((100, 101, 80, 100)), ["Target 100%"], stop_loss=0.05, fee=0)
    assert (run.log.equity[0], run.exposure[0, 0], run.exposure_at_close[0, 0], run.costs[0]) == (950, 1, 0, 0)


def test_nearer_of_stop_and_margin_call_triggers_first():
    market = build_market(NARROW_BAR, (100, 101, 80, 100))
    assert (
        list_exits(backtest_actions(market, ["Target 1000%"], leverage=10, stop_loss=0.05, **PERPETUAL_CONFIG))[0][1]
        == "stop_loss"
    )
    assert (
        list_exits(backtest_actions(market, ["Target 1000%"], leverage=10, stop_loss=0.15, **PERPETUAL_CONFIG))[0][1]
        == "liquidation"
    )


@pytest.mark.parametrize(
    ("bar", "exits"),
    [
        ((100, 150, 85, 140), [(1, "trailing_stop", 90.9)]),  # the low comes before the high
        ((100, 150, 95, 140), []),
        ((100, 150, 95, 120), [(1, "trailing_stop", 120)]),  # a level set by this high fills at the close
        ((130, 131, 110, 130), [(1, "trailing_stop", 117)]),  # the open raises the level
    ],
)
def test_trailing_stop_checks_adverse_extreme_first(bar, exits):
    assert (
        list_exits(backtest_actions(build_market(NARROW_BAR, bar), ["Target 100%"], trailing_stop=0.1, fee=0)) == exits
    )


def test_trailing_stop_has_no_profit_on_random_walk():
    bar_count = 3000
    ticks_per_bar = 400
    tick_returns = np.random.default_rng(0).normal(0, 0.0005, bar_count * ticks_per_bar)
    ticks = 100 * np.cumprod(1 + tick_returns).reshape(bar_count, ticks_per_bar)
    bars = zip(ticks[:, 0], ticks.max(axis=1), ticks.min(axis=1), ticks[:, -1], strict=True)
    returns = backtest_actions(build_market(*bars), ["Target 100%"] * bar_count, trailing_stop=0.005, fee=0).returns
    assert returns.mean() / returns.std() * np.sqrt(bar_count) < 3


def test_margin_is_shared_across_asset_wicks():
    wick = build_bars(NARROW_BAR, (100, 101, 88, 100))
    actions = ["Target A 500%; Target B 500%"]
    one_wick = backtest_actions(
        Market("test", {"A": wick, "B": build_bars(NARROW_BAR, NARROW_BAR)}), actions, leverage=10, **PERPETUAL_CONFIG
    )
    two_wicks = backtest_actions(Market("test", {"A": wick, "B": wick}), actions, leverage=10, **PERPETUAL_CONFIG)
    assert list_exits(one_wick) == []
    assert list_exits(two_wicks) == [(1, "liquidation", pytest.approx(90 / 0.995))] * 2


def test_stop_on_close_only_data_fills_at_first_breaching_close():
    closes = [100, 97, 90, 120]
    assert list_exits(backtest_actions(make_market(closes, closes), ["Target 100%"], stop_loss=0.05)) == [
        (2, "stop_loss", 90)
    ]


def test_volume_cap_spreads_a_stop_over_later_opens():
    market = build_market(NARROW_BAR, (100, 101, 80, 100), (99, 101, 98, 100), volume=[1e9, 40, 1e9])
    run = backtest_actions(market, ["Target 100%"], stop_loss=0.05, volume_cap=0.1, fee=0)
    assert run.log.equity[-1] == pytest.approx(4 * 95 + 6 * 99)


@pytest.mark.parametrize("venue", ["book", "pool"])
def test_stop_fill_includes_venue_price_impact(venue):
    run = backtest_actions(
        add_depth_streams(build_market(NARROW_BAR, (100, 101, 80, 100))), ["Buy 20%"], venue=venue, stop_loss=0.1, fee=0
    )
    level = 0.9 * run.fills["value"][0] / run.fills["quantity"][0]
    assert run.fills["market_price"][1] == pytest.approx(level)
    assert 0.97 * level < list_exits(run)[0][2] < level


def test_tight_stop_reduces_edge_share():
    scenario = make_scenario("sim:easy,bars=500", stop_loss=1e-6, fee=0)
    assert 0 < compute_edge_shares(run_backtest(scenario, run_oracle_agent(scenario).orders)).sum() < 0.05


def test_scenario_without_stops_ignores_wick():
    scenario = make_scenario(build_market(NARROW_BAR, (100, 101, 80, 100)), stop_loss=0.05, fee=0)
    orders = run_buy_and_hold_agent(scenario).orders
    assert run_backtest(scenario.copy_without_stops(), orders).log.equity[-1] == 1000
    assert run_backtest(scenario, orders).log.equity[-1] == 950
