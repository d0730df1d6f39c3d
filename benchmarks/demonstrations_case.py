"""Label 30,000 horizons of 72 bars, against the ArchetypeTrader paper's dynamic program compiled with numba."""

from typing import Any

import numba
import numpy as np

from benchmarks.timing import require_agreement, time_against_peer
from finrl_baseline.archetype.demonstrations import find_best_single_trades
from finrl_baseline.archetype.horizons import SideArray
from playground.config import BacktestConfig
from playground.scenario import TradingScenario
from tradeground_base.array_types import Float64Array, IndexArray
from tradeground_data.source import MarketSource

HORIZON_COUNT = 30_000
HORIZON_STEPS = 72
BAR_COUNT = 105_000


@numba.njit
def run_backward_induction(prices: Float64Array, starts: IndexArray, fee: float) -> SideArray:
    """Algorithm 1 for one unit. The state is the side (0 short, 1 flat, 2 long) and whether the trade was made."""
    sides = np.zeros((len(starts), HORIZON_STEPS), np.int8)  # (horizons, steps)
    policy = np.zeros((HORIZON_STEPS, 3, 2), np.int64)  # (steps, side, has_traded)
    value = np.zeros((HORIZON_STEPS + 1, 3, 2))  # (steps + 1, side, has_traded)
    for horizon, start in enumerate(starts):
        value[HORIZON_STEPS, 0] = value[HORIZON_STEPS, 2] = -fee * prices[start + HORIZON_STEPS]
        for step in range(HORIZON_STEPS - 1, -1, -1):
            price = prices[start + step]
            price_change = prices[start + step + 1] - prices[start + step]
            for side in range(3):
                for has_traded in range(2):
                    best_side = side
                    best_value = (side - 1) * price_change + value[step + 1, side, has_traded]
                    for next_side in range(0 if has_traded else 3):
                        candidate_value = (
                            (next_side - 1) * price_change
                            - fee * price * abs(next_side - side)
                            + value[step + 1, next_side, 1]
                        )
                        if next_side != side and candidate_value > best_value:
                            best_side = next_side
                            best_value = candidate_value
                    policy[step, side, has_traded] = best_side
                    value[step, side, has_traded] = best_value
        side = 1
        for step in range(HORIZON_STEPS):
            side = policy[step, side, int(side != 1)]
            sides[horizon, step] = side - 1
    return sides


def run_benchmark() -> dict[str, Any]:
    market = MarketSource(market=f"sim:null,bars={BAR_COUNT},noise=0.002").load_market()
    scenario = TradingScenario(market, BacktestConfig(venue="perpetual", fee=0.0002))
    starts = np.random.default_rng(0).integers(BAR_COUNT - HORIZON_STEPS, size=HORIZON_COUNT)

    def run_ours() -> SideArray:
        return find_best_single_trades(scenario, starts, HORIZON_STEPS)

    def run_peer() -> SideArray:
        return run_backward_induction(scenario.market_arrays.open[:, 0], starts, scenario.kernel_params.fee)

    run_ours()  # JIT warm-up
    run_peer()
    result = time_against_peer(run_ours, run_peer, round_count=9)
    # The paper maximizes profit per unit and we maximize return on equity, so near ties of long and short can differ.
    is_same_side = result.our_output[:, -1] == result.peer_output[:, -1]
    outputs_agree = is_same_side.mean() > 0.99 and (result.our_output == result.peer_output)[is_same_side].all()
    require_agreement(bool(outputs_agree), "the demonstrations")
    return result.build_report("the paper's Algorithm 1 in numba", "blocks/s", HORIZON_COUNT)
