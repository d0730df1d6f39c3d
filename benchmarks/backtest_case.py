"""From signals to equity and trade records on a million bars, against vectorbt with its Rust engine."""

from typing import Any

import numpy as np
import vectorbt

from benchmarks.timing import require_agreement, time_against_peer
from playground.engine.actions import OrderArrays
from playground.engine.backtest import run_backtest
from playground.scenario import TradingScenario
from tradeground_data.indicators import compute_moving_average_gap
from tradeground_data.source import MarketSource

BAR_COUNT = 1_000_000


def run_benchmark() -> dict[str, Any]:
    market = MarketSource(market=f"sim:null,bars={BAR_COUNT},noise=0.002,fee=0.0001").load_market()
    (bars,) = market.assets.values()
    backtest_config = TradingScenario(market).config
    is_long = np.append(False, compute_moving_average_gap(bars.close)[:-1] > 0)

    def run_ours() -> tuple[Any, Any]:
        backtest_result = run_backtest(TradingScenario(market), OrderArrays.from_targets(is_long[:, None] * 1.0))
        return backtest_result.log.equity, backtest_result.fills["quantity"]

    def run_peer() -> tuple[Any, Any]:
        portfolio = vectorbt.Portfolio.from_signals(
            bars.close,
            is_long,
            ~is_long,
            price=bars.open,
            fees=backtest_config.fee,
            init_cash=backtest_config.cash,
            min_size=0.0,
            engine="rust",
        )
        return portfolio.value().to_numpy(), portfolio.order_records["size"]

    run_ours()  # JIT warm-up
    run_peer()
    result = time_against_peer(run_ours, run_peer, round_count=25)
    for our_values, peer_values in zip(result.our_output, result.peer_output, strict=True):
        require_agreement(
            len(our_values) == len(peer_values) and np.allclose(np.abs(our_values), peer_values, rtol=1e-8, atol=0),
            "equity or trades",
        )
    return result.build_report("vectorbt (Rust engine)", "bars/s", BAR_COUNT)
