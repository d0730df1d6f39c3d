"""Order sizing, settlement and episode stepping."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from playground.engine.actions import BUY, HOLD, INVALID, SELL, TARGET, OrderArrays
from playground.engine.backtest import run_backtest
from playground.engine.episodes import EpisodeBatch
from playground.engine.ledger import OrderQuote, build_order_constraint, settle_quote
from playground.engine.venues import quote_bar
from tests.builders import backtest_actions, generate_random_walk, make_market, make_orders, make_scenario


def execute_order(kind, amount, cash, units, price, fee=0.001, slippage=0.0, on_margin=False):
    quote = quote_bar(build_order_constraint(kind, amount, cash, units, price, 0.0), price, np.inf, slippage, fee)
    return settle_quote(cash, units, quote, on_margin)[:2]


def test_buy_fee_is_included_in_amount_spent():
    cash, units = execute_order(BUY, 1.0, 1000.0, 0.0, 100.0)
    assert (cash, units) == (0, pytest.approx(9.99001))
    assert execute_order(SELL, 1.0, cash, units, 100.0) == (pytest.approx(998.002), 0)


def test_buy_covers_short_and_sell_ignores_short():
    assert execute_order(BUY, 0.25, 2000.0, -8.0, 100.0, fee=0.0, on_margin=True) == (1800, -6)
    assert execute_order(SELL, 0.5, 2000.0, -8.0, 100.0, on_margin=True) == (2000, -8)


def test_unaffordable_gas_rejects_order():
    assert settle_quote(1.0, 2.0, OrderQuote(-0.01, -1.0, 0.0, 5.0, True), False) == (1.0, 2.0, False)


@given(
    st.floats(-3, 3),
    st.floats(1, 1e6),
    st.floats(0, 1e4),
    st.floats(0.01, 1e5),
    st.floats(0, 0.02),
    st.floats(0, 0.02),
)
def test_target_exposure_holds_after_costs(target, cash, units, price, fee, slippage):
    cash, units = execute_order(TARGET, target, cash, units, price, fee, slippage, on_margin=True)
    assert units * price / (cash + units * price) == pytest.approx(target, abs=1e-9)


def test_scalar_numba_and_torch_ledgers_agree_on_random_orders():
    rng = np.random.default_rng(0)
    step_count = 300
    episode_count = 16
    scenario = make_scenario(
        make_market(generate_random_walk(step_count), generate_random_walk(step_count, 1)), slippage=0.002
    )
    kinds = rng.choice([HOLD, BUY, SELL, TARGET], (step_count, episode_count)).astype(np.int8)
    amounts = np.where((kinds != TARGET) & (rng.random(kinds.shape) < 0.3), 1.0, rng.random(kinds.shape))
    compiled = EpisodeBatch.from_scenario(scenario).fork([0] * episode_count)
    tensors = torch.full((episode_count,), 1000.0, dtype=torch.float64), torch.zeros(episode_count, dtype=torch.float64)
    scalars = [(1000.0, 0.0)] * episode_count
    for step, price in enumerate(scenario.market_arrays.open[:, 0].tolist()):
        compiled.step(OrderArrays(kinds[step, :, None], amounts[step, :, None]))
        tensors = execute_order(torch.tensor(kinds[step]), torch.tensor(amounts[step]), *tensors, price, slippage=0.002)
        orders = zip(kinds[step].tolist(), amounts[step].tolist(), scalars, strict=True)
        scalars = [execute_order(kind, amount, *state, price, slippage=0.002) for kind, amount, state in orders]
        expected = np.array(scalars).T
        assert (expected >= 0).all()
        np.testing.assert_allclose([compiled.accounts["cash"], compiled.positions["units"][:, 0]], expected, rtol=1e-12)
        np.testing.assert_allclose(torch.stack(tensors), expected, rtol=1e-12)


def test_order_fills_at_open_and_is_marked_at_close():
    run = backtest_actions(make_market([110, 150], opens=[100, 125]), ["Buy 50%", "Sell 100%"], fee=0)
    assert run.log.equity.tolist() == [1050, 1125]


def test_repeated_target_places_no_order():
    assert (
        len(backtest_actions(make_market([100, 200, 50, 80]), ["Target 50%", "Target 50%", "Hold", "Target 50%"]).fills)
        == 1
    )
    assert len(backtest_actions(make_market([100, 200, 50]), ["Target 50%", "Buy 10%", "Target 50%"]).fills) == 3


def test_zero_volume_bar_defers_target():
    run = backtest_actions(make_market([100, 100, 100], volume=[0, np.nan, 5]), ["Target 100%"] * 3)
    assert run.fills["bar"].tolist() == [1]


def test_initial_position_is_free_at_first_open():
    run = backtest_actions(make_market([120, 120], opens=[100, 120]), ["Target 50%"], initial_position=0.5)
    assert (run.log.equity[-1], len(run.fills)) == (1100, 0)


def test_episodes_reset_portfolio_and_end_without_sale():
    run = backtest_actions(
        make_market([110, 121, 121, 60.5], opens=[100, 110, 121, 121]),
        ["Buy 100%", "Hold", "Hold", "Buy 100%"],
        fee=0,
        episodes=2,
    )
    np.testing.assert_allclose(run.log.equity, [1100, 1210, 1000, 500])
    np.testing.assert_allclose(run.returns, [0.1, 0.1, 0, -0.5])


def test_episode_boundaries_are_independent_of_decide_every():
    market = make_market(generate_random_walk(23))
    scenario = make_scenario(market, episodes=3, decide_every=5)
    assert (
        scenario.episode_bar_offsets.tolist()
        == make_scenario(market, episodes=3).episode_bar_offsets.tolist()
        == [0, 7, 15, 23]
    )
    assert scenario.decision_bars.tolist() == [0, 5, 7, 12, 15, 20]


def test_forked_episodes_are_independent():
    scenario = make_scenario(make_market([100, 110, 99]), fee=0)
    episodes = EpisodeBatch.from_scenario(scenario)
    orders = make_orders(scenario, ["Buy 100%", "Sell 100%"])
    episodes.step(OrderArrays(orders.kinds[:1], orders.amounts[:1]))
    rewards = episodes.fork([0, 0]).step(OrderArrays(orders.kinds[1:], orders.amounts[1:]))
    np.testing.assert_allclose(rewards, [0, 0.1])
    assert (episodes.bars.tolist(), episodes.equity.tolist()) == ([1], [1000])


def test_stepping_matches_backtest():
    scenario = make_scenario("sim:portfolio,bars=200", decide_every=3, venue="perpetual", stop_loss=0.01)
    orders = OrderArrays.from_targets(np.random.default_rng(0).uniform(-0.5, 0.5, (scenario.step_count, 3)))
    episodes = EpisodeBatch.from_scenario(scenario)
    for step in range(scenario.step_count):
        episodes.step(OrderArrays(orders.kinds[step : step + 1], orders.amounts[step : step + 1]))
    assert episodes.equity[0] == run_backtest(scenario, orders).log.equity[-1]


@pytest.mark.parametrize("market", ["sim:easy,bars=200", "sim:portfolio,bars=200", "sim:book,bars=200"])
@pytest.mark.parametrize("decide_every", [1, 3])
def test_idle_step_skipping_preserves_equity_and_fills(market, decide_every):
    config = {"decide_every": decide_every, "episodes": 3, "initial_position": 0.3}
    scenario = make_scenario(market, **config)
    rng = np.random.default_rng(0)
    shape = (scenario.step_count, scenario.asset_count)
    kinds = rng.choice([HOLD, INVALID, TARGET, BUY, SELL], shape, p=[0.4, 0.1, 0.4, 0.05, 0.05]).astype(np.int8)
    orders = OrderArrays(kinds, rng.choice([0.3, 0.1], shape, p=[0.9, 0.1]))
    # A risk limit that never triggers disables the skipping of idle steps.
    with_skipping = run_backtest(scenario, orders)
    without_skipping = run_backtest(make_scenario(market, **config, max_holding=999), orders)
    assert with_skipping.log.equity.tolist() == without_skipping.log.equity.tolist()
    assert with_skipping.fills.tolist() == without_skipping.fills.tolist() != []
