"""Fills on each venue, and invariants that hold on all of them."""

import gzip
import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from playground.engine.actions import BUY, HOLD, SELL, TARGET, OrderArrays
from playground.engine.backtest import run_backtest
from playground.engine.ledger import build_order_constraint
from playground.engine.state import FILL_CAUSES
from playground.engine.venues import quote_pool
from tests.builders import (
    REAL_DATA_DIRECTORY,
    START_TIME,
    add_depth_streams,
    backtest_actions,
    make_bars,
    make_market,
    make_scenario,
    make_stream,
    requires_real_data,
)
from tradeground_base.errors import UserError
from tradeground_data.market import Market
from tradeground_data.source import MarketSource

HOUR = np.timedelta64(1, "h")


def test_slippage_is_adverse_on_both_sides():
    run = backtest_actions(make_market([100, 100]), ["Buy 100%", "Sell 100%"], fee=0, slippage=0.01)
    np.testing.assert_allclose(run.fills["value"] / run.fills["quantity"], [101, 99])


def test_volume_cap_spreads_target_over_bars():
    run = backtest_actions(make_market([100] * 4, volume=40), ["Target 100%"] * 4, fee=0, volume_cap=0.1)
    np.testing.assert_allclose(run.fills["quantity"], [4, 4, 2])


def test_order_walks_book_and_fills_partially():
    market = add_depth_streams(make_market([100, 100]))
    assert backtest_actions(market, ["Buy 50.7%"], venue="book", fee=0).fills["quantity"] == pytest.approx(
        [5]
    )  # 303 + 204
    whole_book = backtest_actions(market, ["Buy 100%", "Sell 50%"], venue="book", fee=0).fills
    np.testing.assert_allclose(whole_book["value"], [303 + 306, -297])


def test_pool_swap_matches_uniswap_formula():
    quote = quote_pool(build_order_constraint(BUY, 1.0, 10_000.0, 0.0, 0.5, 0.0), 2_000_000.0, 1_000_000.0, 0.003, 0.0)
    assert (int(quote.quantity), quote.fee) == (19_743, pytest.approx(30))


@pytest.mark.parametrize("initial_position", [0.0, 1.0])
def test_pool_target_holds_after_impact_and_gas(initial_position):
    run = backtest_actions(
        add_depth_streams(make_market([100, 100])),
        ["Target 40%"],
        venue="pool",
        gas=7,
        initial_position=initial_position,
    )
    assert (run.exposure[0, 0], run.fills["gas"][0]) == (pytest.approx(0.4), 7)


def test_gas_above_cash_rejects_swap():
    assert (
        len(backtest_actions(add_depth_streams(make_market([100, 100])), ["Buy 100%"], venue="pool", gas=1001).fills)
        == 0
    )


@requires_real_data
def test_pool_matches_recorded_uniswap_swaps():
    logs = [
        json.loads(line)
        for line in gzip.decompress(
            (REAL_DATA_DIRECTORY / "eth_blocks_17173049_17173050/logs.jsonl.gz").read_bytes()
        ).splitlines()
    ]

    def decode_abi_words(log):
        return [int(log["data"][start : start + 64], 16) for start in range(2, len(log["data"]), 64)]

    exact_swap_count = 0
    matched_count = 0
    for sync, swap in zip(logs, logs[1:], strict=False):  # noqa: RUF007
        if [log["topics"][0][:10] for log in (sync, swap) if log["topics"]] != ["0x1c411e9a", "0xd78ad95f"]:
            continue
        reserves_after = decode_abi_words(sync)
        (in_0, in_1, out_0, out_1) = decode_abi_words(swap)
        reserves_before = reserves_after[0] - in_0 + out_0, reserves_after[1] - in_1 + out_1
        amount_in, amount_out, (reserve_in, reserve_out) = (
            (in_0, out_1, reserves_before) if out_1 else (in_1, out_0, reserves_before[::-1])
        )
        if 997 * amount_in * reserve_out // (1000 * reserve_in + 997 * amount_in) != amount_out:
            continue  # the swap output was below the maximum
        exact_swap_count += 1
        buy_quote = quote_pool(
            build_order_constraint(BUY, 1.0, float(amount_in), 0.0, 1.0, 0.0),
            float(reserve_out),
            float(reserve_in),
            0.003,
            0.0,
        )
        sell_quote = quote_pool(
            build_order_constraint(SELL, 1.0, 0.0, float(amount_in), 1.0, 0.0),
            float(reserve_in),
            float(reserve_out),
            0.003,
            0.0,
        )
        matched_count += [buy_quote.quantity, -sell_quote.value - sell_quote.fee] == pytest.approx(
            [amount_out, amount_out], rel=1e-13, abs=1
        )
    assert matched_count == exact_swap_count == 65


@requires_real_data
def test_book_fills_match_reference_on_recorded_snapshots():
    path = REAL_DATA_DIRECTORY / "lob_coinbase_kaggle_1min/BTC_1min_slice.csv.gz"
    raw = pd.read_csv(path)
    market = MarketSource(market=str(path)).load_market()
    run = backtest_actions(market, ["Buy 100%"] * len(raw), cash=30_000, episodes=len(raw))
    expected = np.zeros(len(raw))
    for index, row in raw.iterrows():
        budget = 30_000 / 1.001
        for level in range(15):
            spent = min(budget, row[f"asks_notional_{level}"])
            expected[index] += spent / (row["midpoint"] * (1 + row[f"asks_distance_{level}"]))
            budget -= spent
    np.testing.assert_allclose(run.fills["quantity"], expected, rtol=1e-7)
    assert 0 < (run.exposure < 0.999).mean() < 1  # some books are too thin


def test_short_profits_from_decline_only_on_perpetuals():
    assert (
        backtest_actions(make_market([100, 80]), ["Target -100%"], venue="perpetual", fee=0, funding_rate=0).log.equity[
            -1
        ]
        == 1200
    )
    assert len(backtest_actions(make_market([100, 80]), ["Target -100%"]).fills) == 0


def test_recorded_funding_is_paid_at_settlement_close():
    funding = make_stream(
        [START_TIME + 2 * HOUR + np.timedelta64(3, "ms"), START_TIME + 3 * HOUR], asset="X", rate=[0.01, -0.02]
    )
    market = make_market([100] * 4, unit="h", streams={"funding": funding})
    np.testing.assert_allclose(
        backtest_actions(market, ["Target 100%"], venue="perpetual", fee=0).log.equity, [1000, 990, 1010, 1010]
    )
    np.testing.assert_allclose(
        backtest_actions(market, ["Target -50%"], venue="perpetual", fee=0).log.equity, [1000, 1005, 995, 995]
    )


def test_default_funding_rate_applies_without_stream():
    assert backtest_actions(make_market([100]), ["Target 100%"], venue="perpetual", fee=0).log.equity[
        0
    ] == pytest.approx(999.7)


def test_liquidation_fills_at_the_maintenance_margin_between_decisions():
    market = make_market([100, 82, 90, 120], opens=[100, 100, 81, 90])
    run = backtest_actions(
        market,
        ["Target 500%"],
        venue="perpetual",
        leverage=5,
        maintenance_margin=0.05,
        fee=0,
        funding_rate=0,
        decide_every=4,
    )
    margin = 0.05 * 50 * 4000 / (50 * 0.95)  # 50 units, bought with a loan of 4,000
    np.testing.assert_allclose(run.log.equity, [1000, margin, margin, margin])
    assert FILL_CAUSES[run.fills["cause"][-1]] == "liquidation"


@pytest.mark.parametrize("opens", [[100, 201, 300, 50], [100, 300, 300, 50]])
def test_bankrupt_account_stays_at_zero_equity(opens):
    run = backtest_actions(
        make_market([100, 300, 50, 20], opens),
        ["Target -100%", "Buy 1%", "Target 100%", "Target -50%"],
        venue="perpetual",
    )
    assert run.log.equity[1:].tolist() == [0, 0, 0]
    assert run.returns[1:].tolist() == [-1, 0, 0]


def test_leverage_bounds_gross_exposure():
    market = Market("test", {"A": make_bars([100, 100]), "B": make_bars([10, 10])})
    run = backtest_actions(market, ["Target A -80%; Target B 80%"], venue="perpetual", fee=0, funding_rate=0)
    np.testing.assert_allclose(run.exposure[0], [-0.8, 0.2])


def test_sale_funds_purchase_in_same_decision():
    market = Market("test", {"A": make_bars([100, 100]), "B": make_bars([10, 10])})
    run = backtest_actions(market, ["Target B 100%", "Target A 100%; Target B 0%"])
    np.testing.assert_allclose(run.exposure, [[0, 1], [1, 0]])


def test_asset_without_bar_is_untradable_and_marked_at_last_close():
    market = Market(
        "test", {"A": make_bars([1, 1, 1, 1]), "B": make_bars([5, 10, 99, 20], [5, 10, 99, 20], skip=[0, 2])}
    )
    run = backtest_actions(market, ["Target B 100%", "Target B 100%", "Sell B 100%"], fee=0)
    assert run.log.equity.tolist() == [1000, 1000, 1000, 2000]


def test_misaligned_asset_bars_are_rejected():
    early = make_bars([1, 2, 3])
    late = replace(early, time=early.time + 5 * HOUR, available_at=early.available_at + 5 * HOUR)
    with pytest.raises(UserError, match="open at different times"):
        backtest_actions(Market("test", {"A": early, "B": late}), [])


def test_unused_venue_key_and_missing_stream_are_rejected():
    with pytest.raises(UserError, match="leverage has no effect on the exchange venue"):
        make_scenario(make_market([1, 2]), leverage=3)
    with pytest.raises(UserError, match="needs a book stream"):
        backtest_actions(make_market([1, 2]), [], venue="book")


VENUE_CONFIGS = [
    {"venue": "exchange", "slippage": 0.002, "volume_cap": 0.5},
    {"venue": "book"},
    {"venue": "pool"},
    {"venue": "perpetual", "leverage": 2},
]
ORDER_STRATEGY = st.tuples(st.sampled_from([HOLD, BUY, SELL, TARGET]), st.floats(0, 1) | st.just(1.0), st.booleans())


def backtest_generated_orders(config, orders, prices, asset_count):
    bars = {
        name: make_bars(np.array(prices) * scale, volume=12)
        for name, scale in list({"A": 1, "B": 0.3}.items())[:asset_count]
    }
    scenario = make_scenario(add_depth_streams(Market("test", bars)), **config)
    kinds, amounts, is_short = (
        np.array(column).reshape(-1, 2)[:, :asset_count].copy() for column in zip(*orders, strict=True)
    )
    amounts = np.where(is_short & (kinds == TARGET) & scenario.allows_shorts, -amounts, amounts)
    return run_backtest(scenario, OrderArrays(kinds.astype(np.int8), amounts))


@pytest.mark.parametrize("config", VENUE_CONFIGS, ids=lambda config: config["venue"])
@given(
    st.lists(ORDER_STRATEGY, min_size=16, max_size=16),
    st.lists(st.floats(90, 110), min_size=8, max_size=8),
    st.integers(1, 2),
)
def test_value_is_conserved_up_to_costs(config, orders, prices, asset_count):
    run = backtest_generated_orders(config, orders, prices, asset_count)
    market_arrays = run.scenario.market_arrays
    units = run.units
    gains = (units * (market_arrays.close - market_arrays.open)).sum(axis=1)
    np.testing.assert_allclose(run.log.equity, run.equity_before * (1 - run.costs) + gains, rtol=1e-9)
    if not run.scenario.allows_shorts:
        assert (units >= 0).all()
        assert (run.log.equity - (units * market_arrays.close).sum(axis=1) >= -1e-9).all()


@pytest.mark.parametrize("config", VENUE_CONFIGS, ids=lambda config: config["venue"])
@given(st.lists(ORDER_STRATEGY, min_size=16, max_size=16), st.sampled_from([0, 0.001]), st.integers(1, 2))
def test_trading_at_constant_price_never_profits(config, orders, fee, asset_count):
    run = backtest_generated_orders(
        {**config, "fee": fee} | ({"funding_rate": 0} if "leverage" in config else {}),
        orders,
        [100] * 8,
        asset_count,
    )
    assert (run.returns <= 1e-12).all()


def test_asset_selection_filters_pool_stream():
    spec = "sim:hard,assets=2,bars=50"
    selected_asset, _ = MarketSource(market=spec).load_market().assets
    assert set(MarketSource(market=spec, assets=selected_asset).load_market().streams["pool"]["pool"]) == {
        selected_asset
    }
