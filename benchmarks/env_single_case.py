"""One environment under random actions through the Gymnasium API, against gym-trading-env."""

import warnings
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.timing import require_agreement, time_against_peer
from playground.envs.single import TradingEnv
from playground.scenario import TradingScenario
from tradeground_data.source import MarketSource

with warnings.catch_warnings():  # importing it turns every warning into an error
    from gym_trading_env.environments import TradingEnv as PeerEnv

STEP_COUNT = 50_000


def run_benchmark() -> dict[str, Any]:
    scenario = TradingScenario(MarketSource(market=f"sim:null,bars={STEP_COUNT}").load_market())
    actions = np.random.default_rng(0).integers(0, 2, STEP_COUNT).tolist()
    # The peer fills at the close it has just observed, which on this market equals the next open.
    peer_data = pd.DataFrame(scenario.feature_matrix).add_prefix("feature_")
    peer_data["close"] = np.append(scenario.market_arrays.open[0], scenario.market_arrays.close)
    fee = scenario.kernel_params.fee
    our_env = TradingEnv(scenario)
    peer_env = PeerEnv(
        peer_data, trading_fees=fee, portfolio_initial_value=scenario.config.cash, initial_position=0, verbose=0
    )

    def run_episode(env: Any) -> Any:
        env.reset(seed=0)
        for action in actions:
            *_, info = env.step(action)
        return info

    run_episode(our_env)  # JIT warm-up
    result = time_against_peer(lambda: run_episode(our_env), lambda: run_episode(peer_env), round_count=5)
    # A buy converts 1 / (1 + fee) of the cash into the asset in our ledger, and 1 - fee in the peer.
    buy_count = int((np.diff(actions, prepend=0) > 0).sum())
    expected_equity = result.peer_output["portfolio_valuation"] / (1 - fee**2) ** buy_count
    require_agreement(
        np.isclose(our_env.equity, expected_equity, rtol=1e-8, atol=0),
        f"final equity {our_env.equity} and {expected_equity}",
    )
    return result.build_report("gym-trading-env", "steps/s", STEP_COUNT)
