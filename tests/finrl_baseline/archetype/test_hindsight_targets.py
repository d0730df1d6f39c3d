"""Compare demonstrations, horizon returns and overrides with brute force and with backtests."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from finrl_baseline.archetype.agent import OverrideRule
from finrl_baseline.archetype.demonstrations import find_best_single_trades
from finrl_baseline.archetype.horizons import HorizonBatch, HorizonScaler, compute_horizon_returns, execute_sides
from playground.engine.actions import OrderArrays
from playground.engine.backtest import run_backtest
from playground.engine.episodes import EpisodeBatch
from playground.training_data import get_bar_open_time
from tests.builders import make_market, make_scenario


def list_single_trade_plans(steps, sides):
    return [[0] * steps] + [[0] * entry + [side] * (steps - entry) for side in sides for entry in range(steps)]


def backtest_horizon(scenario, start, sides):
    """Backtest one horizon, with a final decision that closes the position."""
    end = start + len(sides) * scenario.config.decide_every + 1
    horizon_scenario = scenario.replace_config(
        start=get_bar_open_time(scenario.market, start), end=get_bar_open_time(scenario.market, end)
    )
    run = run_backtest(horizon_scenario, OrderArrays.from_targets(np.array([*sides, 0], float)[:, None]))
    return run.log.equity[-1] / scenario.config.cash - 1


def find_demonstration(scenario, start, steps):
    return find_best_single_trades(scenario, np.array([start]), steps)[0].tolist()


@pytest.mark.parametrize(
    ("opens", "venue", "expected"),
    [
        ([100, 90, 95, 110], "exchange", [0, 1, 1]),
        ([100, 120, 95, 90], "exchange", [0, 0, 0]),
        ([100, 120, 95, 90], "perpetual", [0, -1, -1]),
        ([100, 100, 100, 100.1], "perpetual", [0, 0, 0]),  # less than the two fees
    ],
)
def test_demonstration_enters_at_best_profitable_price(opens, venue, expected):
    assert find_demonstration(make_scenario(make_market(opens, opens), venue=venue), 0, 3) == expected


@given(
    st.lists(st.integers(90, 110), min_size=4, max_size=8),
    st.sampled_from([0, 0.0002, 0.02]),
    st.sampled_from([{}, {"venue": "perpetual", "funding_rate": 0}]),
)
def test_demonstration_is_optimal_single_trade(opens, fee, options):
    scenario = make_scenario(make_market(opens, opens), fee=fee, **options)
    steps = len(opens) - 2
    best = max(
        backtest_horizon(scenario, 0, plan) for plan in list_single_trade_plans(steps, (1, -1) if options else (1,))
    )
    assert backtest_horizon(scenario, 0, find_demonstration(scenario, 0, steps)) == pytest.approx(best, abs=1e-12)


@pytest.mark.parametrize(
    ("market", "options"), [("sim:book,bars=100", {}), ("sim:hard,bars=100", {"slippage": 0.002, "decide_every": 3})]
)
def test_demonstration_matches_brute_force_with_spread_and_slippage(market, options):
    scenario = make_scenario(market, **options)
    actual = [find_demonstration(scenario, start, 6) for start in range(1, 70, 3)]
    plans = list_single_trade_plans(6, (1,))
    assert actual == [max(plans, key=lambda plan: backtest_horizon(scenario, start, plan)) for start in range(1, 70, 3)]
    assert 0 < sum(map(any, actual)) < len(actual)


def test_demonstration_skips_bars_without_volume():
    opens = [100, 80, 90, 85, 120]
    scenario = make_scenario(make_market(opens, opens, volume=np.array([1, 0, 1, 0, 1]) * 1e9))
    assert find_demonstration(scenario, 0, 3) == [0, 0, 1]


@pytest.mark.parametrize(
    ("market", "options"),
    [
        ("sim:hard,bars=200", {"venue": "perpetual", "stop_loss": 0.01, "slippage": 0.001}),
        ("sim:hard,bars=200", {"venue": "pool", "decide_every": 2}),
        ("sim:book,bars=200", {"cash": 1e6}),
    ],
)
def test_horizon_returns_match_backtests(market, options):
    scenario = make_scenario(market, **options)
    rng = np.random.default_rng(0)
    starts = rng.integers(1, 150, 6)
    plans = rng.integers(-scenario.allows_shorts, 2, (6, 4, 8), np.int8)
    returns = compute_horizon_returns(
        HorizonBatch.from_scenario(scenario, starts, 8, [], HorizonScaler(0)), plans, None
    )
    expected = [
        [backtest_horizon(scenario, start, plan) for plan in horizon_plans]
        for start, horizon_plans in zip(starts, plans, strict=True)
    ]
    assert returns.tolist() == expected
    assert np.count_nonzero(returns) > 20


def test_position_limit_sizes_each_trade_once_in_units():
    # Cash 1,000 and a limit of 4 units. The first bar has no earlier price, and at 400 the limit exceeds equity.
    closes = [100, 100, 150, 150, 400, 400]
    scenario = make_scenario(make_market(closes), fee=0, venue="perpetual", funding_rate=0)
    targets = execute_sides(EpisodeBatch.from_scenario(scenario), np.array([[1], [1], [1], [1], [0], [-1]], np.int8), 4)
    assert targets[:, 0] == pytest.approx([0, 0.4, 0.4, 0.4, 0, -1])
    assert run_backtest(scenario, OrderArrays.from_targets(targets)).units[:, 0] == pytest.approx([0, 4, 4, 4, 0, -3])


@pytest.mark.parametrize(
    ("rule", "signals", "expected"),
    [
        (OverrideRule(-1, 6), [0, 0, 0, 0, 0, 0], [0, 0, 1, 1, 1, 1]),
        (OverrideRule(-1, 6), [-1, 0, 0, 0, -1, 0], [-1, -1, 1, 1, 1, 1]),  # once, and until the archetype trades
        (OverrideRule(-1, 6), [0, 0, -1, 0, -1, 0], [0, 0, 1, 1, -1, -1]),  # not on the step of that trade
        (OverrideRule(-1, 1), [0, 0, 0, -1, -1, 0], [0, 0, 1, -1, 1, 1]),
        (OverrideRule(0, 6), [0, 0, 0, -1, 0, 0], [0, 0, 1, 0, 0, 0]),
    ],
)
def test_first_allowed_signal_overrides_base_sides(rule, signals, expected):
    assert rule.apply_first_signal(torch.tensor([[0, 0, 1, 1, 1, 1]]), torch.tensor([signals])).tolist() == [expected]


def test_enumerated_overrides_match_applied_signals():
    base_sides = torch.tensor(list_single_trade_plans(4, (1, -1)))
    rule = OverrideRule(-1, 2)
    signals = torch.stack([sign * row for row in torch.eye(4, dtype=torch.long) for sign in (-1, 1)])
    expected = torch.stack(
        [rule.apply_first_signal(base_sides, signal.expand_as(base_sides)) for signal in signals], dim=1
    )
    assert torch.equal(rule.enumerate_overrides(base_sides), expected)
