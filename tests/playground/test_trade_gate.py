import numpy as np
import pytest

from playground.agents.rollout import RolloutResult
from playground.engine.actions import OrderArrays
from playground.engine.backtest import run_backtest
from playground.trade_gate import GatedTrainingConfig, TradeGate, estimate_edge, fit_sequential_gate, fit_trade_gate
from tests.builders import generate_random_walk, make_market, make_scenario

REAL_MARKET_CONFIG = GatedTrainingConfig(market="recorded")


def bind_feature_policy(label):
    """Return a policy that is long while a feature is positive. A feature within the margin of 0 keeps the position."""

    def bind_policy(scenario):
        (feature,) = (feature for feature in scenario.features if feature.label == label)
        values = feature.values[scenario.decision_bars, None]
        return lambda margin: RolloutResult(
            OrderArrays.from_targets(np.where(np.abs(values) > margin, values > 0, np.nan))
        )

    return bind_policy


def test_edge_is_timing_and_excludes_drift():
    # The returns are 10%, 0, 10% and 0. Timing them earns 5% a bar, and half an exposure earns 2.5%.
    scenario = make_scenario(make_market([110, 110, 121, 121], opens=[100, 110, 110, 121]), fee=0)
    timed = estimate_edge(run_backtest(scenario, OrderArrays.from_targets(np.array([[1.0], [0], [1], [0]]))))
    assert (timed.edge, timed.cost, timed.bar_count) == pytest.approx((0.025, 0, 4))
    held = estimate_edge(run_backtest(scenario, OrderArrays.from_targets(np.ones((4, 1)))))
    assert (held.edge, held.t_statistic) == pytest.approx((0, 0))


@pytest.mark.parametrize(("fee", "is_open"), [(0.001, True), (0.02, False)])
def test_gate_opens_only_if_edge_exceeds_cost(fee, is_open):
    result = fit_trade_gate(bind_feature_policy("signal"), [0], make_scenario("sim:easy", fee=fee), REAL_MARKET_CONFIG)
    assert result["gate_edge"] == pytest.approx(0.0025, rel=0.2)
    assert result["gate_is_open"] is is_open


def test_gate_stays_closed_in_rising_markets_without_signal():
    for seed in range(20):
        market = make_market(generate_random_walk(500, seed) * 1.003 ** np.arange(500))
        scenario = make_scenario(market, fee=0)
        assert not fit_trade_gate(bind_feature_policy("last bar"), [0], scenario, REAL_MARKET_CONFIG)["gate_is_open"]


def test_gate_selects_smallest_significant_margin():
    # Only a return beyond 2% predicts the next one, and trading on the others costs more than that earns.
    returns = np.tile([0.001, -0.001] * 10 + [0.03] * 3 + [-0.03] * 3, 60)
    scenario = make_scenario(make_market(100 * np.cumprod(1 + returns)), fee=0.005)
    result = fit_trade_gate(bind_feature_policy("last bar"), [0, 0.01, 0.02], scenario, REAL_MARKET_CONFIG)
    assert (result["gate_is_open"], result["gate_margin"]) == (True, 0.01)


def test_weak_simulated_edge_is_tested_on_longer_path():
    config = GatedTrainingConfig(market="sim:easy,edge=0.0008,fee=0", simulated_bars=2000)
    result = fit_trade_gate(bind_feature_policy("signal"), [0], config.build_split().validation, config)
    assert (result["gate_is_open"], result["gate_bars"]) == (True, 20_000)


@pytest.mark.parametrize(
    ("benchmark_position", "initial_position", "fill_count"), [(None, 0, 0), (None, 0.5, 0), (1, 0, 1)]
)
def test_closed_gate_holds_benchmark(benchmark_position, initial_position, fill_count):
    scenario = make_scenario("sim:easy,bars=50", initial_position=initial_position)
    gate = TradeGate(is_open=False, benchmark_position=benchmark_position)
    result = run_backtest(scenario, gate.run_agent(bind_feature_policy("signal"), scenario).orders)
    assert len(result.fills) == fill_count
    assert result.exposure[0, 0] == pytest.approx(benchmark_position or initial_position)


def backtest_signal_blocks(market, block_bars):
    """Yield 10 backtests of the policy that follows the signal, each on another path."""
    for seed in range(10):
        scenario = make_scenario(f"{market},bars={block_bars},seed={seed}")
        yield run_backtest(scenario, bind_feature_policy("signal")(scenario)(0).orders)


def test_sequential_gate_adds_blocks_until_edge_is_significant():
    result = fit_sequential_gate(backtest_signal_blocks("sim:easy", 40), REAL_MARKET_CONFIG)
    assert result["gate_is_open"]
    assert 40 < result["gate_bars"] < 400


def test_sequential_gate_stops_at_first_block_that_loses_after_costs():
    result = fit_sequential_gate(backtest_signal_blocks("sim:easy,fee=0.02", 40), REAL_MARKET_CONFIG)
    assert (result["gate_is_open"], result["gate_bars"]) == (False, 40)
