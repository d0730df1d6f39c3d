"""Risk limits: stops, position caps, holding time and the drawdown halt."""

import numpy as np
import pytest

from playground.agents.rules import run_buy_and_hold_agent
from playground.engine.backtest import run_backtest
from playground.engine.state import FILL_CAUSES
from tests.builders import backtest_actions, generate_random_walk, make_market, make_scenario


def list_fill_causes(run):
    return [(int(fill["bar"]), FILL_CAUSES[fill["cause"]]) for fill in run.fills]


def test_stop_loss_fills_at_level_between_decisions():
    market = make_market([100, 96, 95, 130, 140], opens=[100, 100, 96, 90, 130])
    run = backtest_actions(market, ["Buy 100%"], fee=0, stop_loss=0.05, decide_every=5)
    assert (list_fill_causes(run), run.log.equity[-1]) == ([(0, "agent"), (2, "stop_loss")], 950)


def test_stop_loss_uses_average_entry_price():
    run = backtest_actions(
        make_market([100, 150, 115, 107, 107]), ["Buy 50%", "Hold", "Buy 100%"], fee=0, stop_loss=0.1
    )
    assert list_fill_causes(run)[-1] == (3, "stop_loss")  # the average entry price is 120


def test_stop_overrides_agent_order_and_waits_for_volume():
    run = backtest_actions(
        make_market([100, 100, 120, 120], opens=[100, 100, 80, 120], volume=[99, 99, 0, 99]),
        ["Buy 50%", "Hold", "Buy 100%", "Buy 100%"],
        stop_loss=0.1,
    )
    assert list_fill_causes(run) == [(0, "agent"), (2, "stop_loss"), (3, "stop_loss")]
    assert (run.fills["quantity"][1], run.units[-1, 0]) == (0, 0)


@pytest.mark.parametrize(
    ("action", "closes"),
    [("Target 100%", [100, 150, 140, 134, 134]), ("Target -100%", [100, 50, 54, 56, 56])],
)
def test_trailing_stop_tracks_best_price(action, closes):
    assert list_fill_causes(backtest_actions(make_market(closes), [action], venue="perpetual", trailing_stop=0.1))[
        1:
    ] == [(3, "trailing_stop")]


def test_max_holding_closes_position():
    run = backtest_actions(make_market([100] * 6), ["Target 100%"] * 4, max_holding=2)
    assert list_fill_causes(run) == [(0, "agent"), (2, "max_holding"), (3, "agent"), (5, "max_holding")]


@pytest.mark.parametrize("actions", [["Buy 100%"], ["Target 100%"] * 3, ["Buy 100%", "Hold", "Sell 1%"]])
def test_max_position_clips_orders_and_trims_drift(actions):
    run = backtest_actions(make_market([100, 200, 200]), actions, max_position=0.3)
    np.testing.assert_allclose(run.exposure[:, 0], 0.3)
    assert list_fill_causes(run) == [(0, "max_position"), (2, "max_position")]


def test_volatility_target_uses_only_past_returns():
    closes = generate_random_walk(60)
    run = backtest_actions(make_market(closes), ["Hold"] * 40 + ["Target 100%"], target_volatility=0.05)
    past_volatility = np.std(closes[20:40] / closes[19:39] - 1, ddof=1) * np.sqrt(365)
    assert run.exposure[40, 0] == pytest.approx(0.05 / past_volatility)
    assert list_fill_causes(run)[0] == (40, "target_volatility")


@pytest.mark.parametrize("limit", [{"max_position": 0.5}, {"target_volatility": 0.05}])
def test_repeated_full_target_stays_within_position_cap(limit):
    scenario = make_scenario(make_market(generate_random_walk(2000) * 1.002 ** np.arange(2000)), **limit)
    run = run_backtest(scenario, run_buy_and_hold_agent(scenario).orders)
    assert np.abs(run.exposure / scenario.market_arrays.position_cap[:-1] - 1)[30:].max() <= 0.0501


def test_drawdown_halt_applies_per_episode():
    run = backtest_actions(
        make_market([100, 120, 90, 200] * 2), ["Target 100%"] * 8, fee=0, drawdown_halt=0.25, episodes=2
    )
    assert list_fill_causes(run)[:3] == [(0, "agent"), (3, "drawdown_halt"), (4, "agent")]
    assert run.log.equity[3] == 900


def test_buy_and_hold_does_not_reenter_after_stop():
    scenario = make_scenario(make_market([100, 100, 80, 80, 90, 99], volume=[0, 9, 9, 9, 9, 9]), stop_loss=0.1)
    assert list_fill_causes(run_backtest(scenario, run_buy_and_hold_agent(scenario).orders)) == [
        (1, "agent"),
        (2, "stop_loss"),
    ]
