"""4,096 environments under random actions on the CPU, against a plain eager-torch environment."""

from typing import Any

import numpy as np
import torch

from benchmarks.eager_env import EagerEnv
from benchmarks.timing import require_agreement, time_against_peer
from playground.envs.vector import VectorEnv
from playground.scenario import TradingScenario
from tradeground_data.source import MarketSource

ENV_COUNT = 4096
STEP_COUNT = 1000
BAR_COUNT = 75_000  # about nine years of hourly bars


def run_benchmark() -> dict[str, Any]:
    scenario = TradingScenario(MarketSource(market=f"sim:easy,bars={BAR_COUNT}").load_market())
    actions = np.random.default_rng(0).integers(0, 2, (STEP_COUNT, ENV_COUNT))
    env = VectorEnv(scenario, ENV_COUNT, STEP_COUNT)
    opens = torch.tensor(scenario.market_arrays.open[:, 0])  # (bars,)
    closes = torch.tensor(scenario.market_arrays.close[:, 0])  # (bars,)
    peer_env = EagerEnv(opens, closes, torch.tensor(scenario.feature_matrix), scenario.kernel_params.fee)

    def run_ours() -> tuple[Any, Any]:
        env.reset(seed=0)
        for step_actions in actions:
            observations, rewards, *_ = env.step(step_actions)
        return observations, rewards

    def run_peer() -> tuple[Any, Any]:
        peer_env.reset(torch.tensor(env.first_bars), scenario.config.cash)
        for step_actions in torch.from_numpy(actions):
            observations, rewards = peer_env.step(step_actions)
        return observations.numpy(), rewards.numpy()

    run_ours()  # JIT warm-up
    result = time_against_peer(run_ours, run_peer, round_count=21)
    for our_values, peer_values in zip(result.our_output, result.peer_output, strict=True):
        require_agreement(np.allclose(our_values, peer_values, atol=1e-5), "the last observations or rewards")
    return result.build_report("eager torch", "steps/s", ENV_COUNT * STEP_COUNT)
