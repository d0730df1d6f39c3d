"""Delistings, relistings and redenominations, and gaps that do not end a listing."""

from dataclasses import fields, replace

import numpy as np
import pytest
import torch

from playground.agents.python_agent import run_python_agent
from playground.agents.rules import run_buy_and_hold_agent
from playground.engine.backtest import run_backtest
from playground.engine.state import FILL_CAUSES
from playground.envs.vector import VectorEnv
from playground.metrics import compute_total_return
from tests.builders import (
    REAL_DATA_DIRECTORY,
    backtest_actions,
    generate_random_walk,
    make_bars,
    make_scenario,
    requires_real_data,
)
from tradeground_data.bars import DAY, Bars
from tradeground_data.features import compute_features
from tradeground_data.market import Market
from tradeground_data.source import MarketSource


def build_bars(closes, unit="D"):
    """NaN stands for a missing bar. Each bar opens at its close, with a range of 1% around it."""
    closes = np.array(closes, float)
    bars = make_bars(closes, closes, unit=unit, skip=np.flatnonzero(np.isnan(closes)))
    return replace(bars, high=bars.high * 1.01, low=bars.low * 0.99)


def build_market(closes, has_peer=True, unit="D"):
    """The asset X, beside a flat PEER that has every bar. The first bar is on a Monday."""
    peer = {"PEER": build_bars([10] * len(closes), unit)} if has_peer else {}
    return Market("test", {"X": build_bars(closes, unit), **peer})


def build_gap(count):
    return [np.nan] * count


def backtest_long_position(market, **config):
    return backtest_actions(market, ["Target X 100%"], fee=0, **config)


def list_delisting_bars(run):
    return [int(fill["bar"]) for fill in run.fills if FILL_CAUSES[fill["cause"]] == "delisting"]


def test_suspended_asset_is_settled_to_fund_purchase():
    market = Market("test", {"A": build_bars([10] * 7 + [20] * 3), "B": build_bars([10] * 3)})
    run = backtest_actions(market, ["Target B 100%", "Hold", "Hold", "Hold", "Sell B 100%", "Target A 100%"], fee=0)
    assert (run.log.equity[-1], list_delisting_bars(run)) == (2000, [5])


@pytest.mark.parametrize(("target", "equity"), [("100", 1200), ("-100", 800)])
def test_delisted_asset_is_settled_at_its_last_close_after_sixty_days(target, equity):
    market = build_market([10] * 6 + [12] + build_gap(65))
    run = backtest_actions(market, [f"Target X {target}%"], venue="perpetual", fee=0, funding_rate=0)
    assert (run.log.equity[-1], list_delisting_bars(run), run.exposure[-1, 0]) == (equity, [67], 0)


@pytest.mark.parametrize("has_peer", [True, False])
@pytest.mark.parametrize(
    ("gap", "factor"), [(17, 20_000), (60, 1.5), (8, 0.093), (3, 100), (3, 0.1), (1, 5), (0, 18_000), (0, 0.001)]
)
def test_no_return_spans_two_listings(gap, factor, has_peer):
    market = build_market([10] * 7 + [11] + build_gap(gap) + [11 * factor] * 3, has_peer)
    scenario = make_scenario(market, fee=0)
    assert backtest_long_position(market).log.equity[-1] == pytest.approx(1100)
    assert run_backtest(scenario, run_buy_and_hold_agent(scenario).orders).log.equity[-1] == pytest.approx(
        1000 + 100 / len(market.assets)
    )
    np.testing.assert_allclose(scenario.adjusted_close[7:, 0], 11)


@pytest.mark.parametrize("has_peer", [True, False])
@pytest.mark.parametrize(
    ("closes", "unit"),
    [
        pytest.param([10] * 5 + build_gap(2) + [4], "D", id="weekend"),
        pytest.param([10] * 5 + build_gap(2) + [1], "D", id="crash over a weekend"),
        pytest.param([10] * 4 + build_gap(4) + [4], "D", id="Easter"),
        pytest.param([10] * 5 + build_gap(2) + [10] * 4 + build_gap(10) + [4], "D", id="Spring Festival"),
        pytest.param([10] * 9 + build_gap(4) + [4], "D", id="trading halt"),
        pytest.param([10] * 10 + build_gap(11) + [12], "D", id="holiday of seven weekdays"),
        pytest.param([10] * 12 + build_gap(16) + [4], "D", id="suspension of ten trading days"),
        pytest.param([10] * 12 + build_gap(59) + [15], "D", id="longest gap within a listing"),
        pytest.param([10] * 400 + build_gap(16 * 24) + [4], "h", id="suspension in hourly bars"),
        pytest.param([10] * 9 + build_gap(4) + [0.7], "D", id="crash after a halt"),
        pytest.param([10] * 30 + build_gap(30) + [4], "h", id="exchange outage"),
        pytest.param([10] * 200 + build_gap(3) + [0.1], "h", id="crash of an illiquid coin"),
        pytest.param([10] * 4 + build_gap(1) + [4], "W", id="missing week"),
    ],
)
def test_short_gap_keeps_position_and_return(closes, unit, has_peer):
    run = backtest_long_position(build_market(closes, has_peer, unit))
    assert (run.log.equity[-1], list_delisting_bars(run)) == (pytest.approx(100 * closes[-1]), [])


def test_asset_with_own_calendar_is_not_settled_during_holiday():
    market = build_market([10] * 5 + build_gap(2) + [10] * 5 + build_gap(9) + [4])
    run = backtest_actions(market, ["Target X 100%"] + ["Hold"] * 17 + ["Target PEER 100%"], fee=0)
    assert run.log.equity[-1] == pytest.approx(400)


@pytest.mark.parametrize("has_peer", [True, False])
@pytest.mark.parametrize("missed_weekdays", [7, 8, 10, 25])
def test_buy_and_hold_earns_return_across_halt(missed_weekdays, has_peer):
    closes = np.array([100] * 10 + build_gap(missed_weekdays) + [40] * 10)
    days = np.busday_offset("2024-01-01", np.arange(len(closes))) - np.datetime64("2024-01-01")
    calendar_closes = np.full((2, days[-1].astype(int) + 1), np.nan)
    calendar_closes[:, days.astype(int)] = closes, np.full(len(closes), 10)
    peer = {"PEER": build_bars(calendar_closes[1])} if has_peer else {}
    scenario = make_scenario(Market("test", {"X": build_bars(calendar_closes[0]), **peer}), fee=0)
    run = run_backtest(scenario, run_buy_and_hold_agent(scenario).orders)
    assert run.log.equity[-1] == pytest.approx(700 if has_peer else 400)


def test_asset_with_own_calendar_is_suspended_after_ten_missed_days():
    market = build_market([10] * 5 + build_gap(2) + [10] * 5 + build_gap(20))
    run = backtest_actions(market, ["Target X 100%"] + ["Hold"] * 25 + ["Target PEER 100%"], fee=0)
    assert (list_delisting_bars(run), run.exposure[-1, 1]) == ([26], 1)


def test_suspended_asset_pays_no_default_funding():
    run = backtest_long_position(build_market([10] * 7 + build_gap(30)), venue="perpetual")
    assert np.flatnonzero(run.log.funding_paid).tolist() == list(range(9))


def test_crash_in_close_only_data_is_a_loss():
    closes = [80, 17, 1, 0.0003]
    assert backtest_long_position(Market("test", {"X": make_bars(closes, closes)})).log.equity[-1] == pytest.approx(
        1000 * 0.0003 / 80
    )


def test_reference_open_of_new_asset_does_not_fill():
    listed = make_bars([1, 20, 20], [1, 0.1, 20], skip=[0])
    scenario = make_scenario(Market("test", {"PEER": build_bars([10] * 3), "X": listed}), fee=0)
    run = run_backtest(scenario, run_buy_and_hold_agent(scenario).orders)
    assert (run.log.equity[-1], run.exposure[-1, 1]) == (1000, 0.5)


@pytest.mark.parametrize("has_peer", [True, False])
def test_features_exclude_previous_listing(has_peer):
    later_closes = list(generate_random_walk(50, seed=1) * 1000)
    market = build_market([*generate_random_walk(40), *build_gap(60), *later_closes], has_peer)
    expected_features = compute_features(build_market(later_closes, has_peer=False))
    for feature, expected in zip(compute_features(market), expected_features, strict=False):
        np.testing.assert_array_equal(feature.values[-51:], expected.values)


def test_python_agent_observes_only_latest_listing():
    histories = []

    class RecordingAgent:
        def act(self, observation):
            histories.append(observation.bars.close.tolist())
            return "Hold"

    run_python_agent(make_scenario(build_market([1, 2, 3, *build_gap(60), 7, 8, 9], has_peer=False)), RecordingAgent)
    assert histories[-2:] == [[7], [7, 8]]


@pytest.mark.parametrize("day", range(14, 21))
def test_resampled_bars_have_no_return_across_redenomination(day):
    market = build_market([10] * day + build_gap(1) + [100] * 30, has_peer=False)
    assert backtest_long_position(market.resample_bars(7 * DAY)).log.equity.tolist()[-1] == 1000


def test_sparse_history_before_daily_bars_starts_no_further_listings():
    bars = build_bars(generate_random_walk(400))
    rows = np.r_[0, 1, 2:300:90, 300:400]
    sparse = Bars(*(getattr(bars, column.name)[rows] for column in fields(bars)))
    assert Market("test", {"X": sparse}).listings["X"].starts.tolist() == [0, 3]


@pytest.mark.parametrize("decide_every", [1, 3])
@pytest.mark.parametrize("config", [{}, {"lot_size": 0.7, "min_order_value": 400}])
def test_torch_environment_matches_the_cpu_across_a_relisting(decide_every, config):
    market = build_market(
        [*generate_random_walk(20), *build_gap(20), *generate_random_walk(20, seed=1) / 50], has_peer=False
    )
    scenario = make_scenario(market, decide_every=decide_every, initial_position=0.5, **config)
    on_cpu, on_device = (VectorEnv(scenario, 64, 8, [0, 0.3, 0.6, 1], device) for device in (None, "cpu"))
    on_cpu.reset(seed=0)
    on_device.reset(seed=0)
    for actions in np.random.default_rng(0).integers(4, size=(8, 64)):
        observations, rewards, *_ = on_cpu.step(actions)
        tensor_observations, tensor_rewards, *_ = on_device.step(torch.tensor(actions))
        np.testing.assert_allclose(tensor_rewards, rewards, atol=1e-12)
        np.testing.assert_allclose(tensor_observations, observations, atol=1e-6)
        assert abs(rewards).max() < 0.1


@requires_real_data
def test_buy_and_hold_on_all_binance_pairs_has_negative_return():
    market = MarketSource(market=str(REAL_DATA_DIRECTORY / "binance_spot_all/bars_1d.parquet")).load_market()
    scenario = make_scenario(market)
    assert compute_total_return(run_backtest(scenario, run_buy_and_hold_agent(scenario).orders).returns) < 0
    for asset in ("LUNAUSDT", "DREPUSDT", "SUNUSDT", "BTCSTUSDT", "VIDTUSDT", "ETHDOWNUSDT"):
        assert len(market.listings[asset].starts) == 2
