"""Splitting a period into episodes drops no price move."""

import numpy as np
import pytest

from playground.agents.rules import run_buy_and_hold_agent
from playground.engine.backtest import run_backtest
from playground.envs.text import TextEnv
from playground.metrics import compute_total_return
from tests.builders import backtest_actions, generate_random_walk, make_bars, make_market, make_scenario
from tradeground_data.market import Market

CLOSES = [100, 110, 121, 133.1]


def backtest_buy_and_hold(market, **config):
    scenario = make_scenario(market, fee=0, **config)
    return run_backtest(scenario, run_buy_and_hold_agent(scenario).orders)


@pytest.mark.parametrize("episodes", [1, 2, 4])
def test_close_only_return_is_independent_of_episode_count(episodes):
    run = backtest_buy_and_hold(make_market(CLOSES, CLOSES), episodes=episodes)
    assert compute_total_return(run.returns) == pytest.approx(0.331)
    assert compute_total_return(run.rewards) == pytest.approx(0.331)


@pytest.mark.parametrize("config", [{}, {"decide_every": 4}, {"initial_position": 1}])
@pytest.mark.parametrize("episodes", [2, 7, 30])
def test_buy_and_hold_bar_returns_are_independent_of_episode_count(episodes, config):
    market = make_market(generate_random_walk(30), generate_random_walk(30, seed=1))
    expected = backtest_buy_and_hold(market, **config).returns
    np.testing.assert_allclose(backtest_buy_and_hold(market, episodes=episodes, **config).returns, expected, atol=1e-12)


def test_boundary_return_includes_move_across_missing_bar():
    closes = [100, 100, 100, 100, 150, 150]
    market = Market("test", {"A": make_bars([10] * 6), "B": make_bars(closes, closes, skip=[3])})
    assert compute_total_return(backtest_buy_and_hold(market, episodes=2).returns) == pytest.approx(0.25)


def test_boundary_return_is_zero_at_redenomination():
    closes = [1, 1, 5000, 5000]
    assert compute_total_return(backtest_buy_and_hold(make_market(closes, closes), episodes=2).returns) == 0


def test_boundary_loss_is_capped_at_equity():
    closes = [100, 100, 300, 300]
    run = backtest_actions(make_market(closes, closes), ["Target -100%"], venue="perpetual", episodes=2)
    assert (compute_total_return(run.returns), compute_total_return(run.rewards)) == (-1, -1)


def test_text_env_final_reward_includes_boundary_return():
    env = TextEnv(make_scenario(make_market(CLOSES, CLOSES), fee=0, episodes=4))
    env.reset()
    _, rewards = env.step(["<action>Buy 100%</action>"] * 4)
    np.testing.assert_allclose(rewards, [0.1, 0.1, 0.1, 0])
