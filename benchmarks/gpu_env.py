"""The device environment, checked against the CPU's kernels and then timed. `device="cpu"` runs without a GPU."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import tradeground
from benchmarks.eager_env import EagerEnv
from benchmarks.timing import require_agreement, time_against_peer
from playground.envs.device import DeviceEnv
from playground.protocol.completion import format_completion
from reward_models.outcomes import OutcomeSimulator, RewardHorizonConfig

MARKET = "sim:easy,bars=75000"
STEP_COUNT = 200
CHECK_ENV_COUNT = 1000  # not a multiple of the block size
CHECK_EPISODE_STEPS = 16
SCENARIOS: dict[str, dict[str, Any]] = {
    "exchange": {"market": "sim:easy", "volume_cap": 0.004, "slippage": 0.001, "decide_every": 3},
    "book": {"market": "sim:book", "lot_size": 0.001, "min_order_value": 10},
    "perpetual_portfolio": {
        "market": "sim:portfolio",
        "venue": "perpetual",
        "leverage": 10,
        "targets": [-5, 0, 5],
        "stops": [(0.02, 0.03), (None, None), (None, 0.01)],
        "trailing_stop": 0.04,
        "max_position": 4,
        "max_holding": 5,
        "drawdown_halt": 0.5,
    },
}


def measure_environment(env_count: int, device: str = "cuda") -> dict[str, Any]:
    """Time one asset on an exchange against eager torch. Resets from the host are outside both timings."""
    round_count = 5
    # No episode ends, because the peer cannot reset one.
    episode_steps = (round_count + 1) * STEP_COUNT + 1
    check_against_cpu(device, env_count=env_count, step_count=4, market=MARKET, episode_steps=3)
    env = tradeground.make_device_env(MARKET, env_count, episode_steps, device=device)
    env.reset(seed=0)
    scenario = env.scenario
    tables = (scenario.market_arrays.open[:, 0], scenario.market_arrays.close[:, 0], scenario.feature_matrix)
    opens, closes, features = (torch.tensor(table, device=device) for table in tables)
    peer_env = EagerEnv(opens, closes, features, scenario.kernel_params.fee)
    peer_env.reset(env.bars, scenario.config.cash)
    actions = sample_actions(env, STEP_COUNT).squeeze(2).unbind()

    def run_ours() -> torch.Tensor:
        for step_actions in actions:
            step = env.step(step_actions)
        wait_for_device(env.device)
        return step.rewards

    def run_peer() -> torch.Tensor:
        for step_actions in actions:
            _, rewards = peer_env.step(step_actions)
        wait_for_device(env.device)
        return rewards

    run_ours()
    run_peer()
    result = time_against_peer(run_ours, run_peer, round_count)
    require_agreement(torch.allclose(result.our_output.float(), result.peer_output, atol=1e-5), "the last rewards")
    return result.build_report("eager torch", "steps/s", env_count * STEP_COUNT)


def measure_scenarios(env_count: int, device: str = "cuda") -> dict[str, Any]:
    """Return the steps per second of each of `SCENARIOS`, automatic resets included. They have no peer."""
    rates = {}
    for name, settings in SCENARIOS.items():
        check_against_cpu(
            device, CHECK_ENV_COUNT, 3 * CHECK_EPISODE_STEPS, episode_steps=CHECK_EPISODE_STEPS, **settings
        )
        env = tradeground.make_device_env(num_envs=env_count, episode_steps=64, device=device, **settings)
        actions = sample_actions(env, STEP_COUNT).unbind()
        wait_for_device(env.device)
        start_time = time.perf_counter()
        for step_actions in actions:
            env.step(step_actions)
        wait_for_device(env.device)
        rates[name] = round(env_count * STEP_COUNT / (time.perf_counter() - start_time))
    return {"unit": "steps/s", **rates}


def measure_scoring(state_count: int, device: str = "cuda") -> dict[str, Any]:
    """Return the seconds in which completions are parsed and scored, with the ledger on the host and on `device`."""
    env = tradeground.make_text_env(MARKET, device, episodes=state_count)
    env.step([format_completion("", "Buy 50%")] * state_count)
    completions = [[format_completion("", f"Target {percent}%") for percent in range(0, 101, 10)]] * state_count

    def build_scorer(env_device: str | None) -> Callable[[], np.ndarray]:
        simulator = OutcomeSimulator(env.renderer, RewardHorizonConfig(env_device=env_device))
        return lambda: np.array(
            [step.returns for group in simulator.simulate_completions(env.episodes, completions) for step in group]
        )

    # The first of three rounds compiles the kernels, and does not affect the median.
    result = time_against_peer(build_scorer(device), build_scorer(None), 3)
    outputs_agree = np.allclose(result.our_output, result.peer_output, rtol=1e-12, atol=1e-12)
    require_agreement(outputs_agree, f"the returns of completions on {device} and on the host")
    return {"device_seconds": round(result.our_seconds, 4), "host_seconds": round(result.peer_seconds, 4)}


def check_against_cpu(device: str, env_count: int, step_count: int, **settings: Any) -> None:
    """Exit unless every output of every step on `device` equals the CPU's."""
    env = tradeground.make_device_env(num_envs=env_count, device=device, **settings)
    cpu_env = tradeground.make_device_env(num_envs=env_count, device="cpu", **settings)
    env.reset(seed=0)
    cpu_env.reset(seed=0)
    for actions in sample_actions(env, step_count):
        for output, expected in zip(env.step(actions), cpu_env.step(actions.cpu()), strict=True):
            outputs_agree = np.allclose(output.cpu(), expected, rtol=1e-12, atol=1e-12)
            require_agreement(outputs_agree, f"the steps on {device} and on the CPU, with {settings}")


def sample_actions(env: DeviceEnv, step_count: int) -> torch.Tensor:
    generator = torch.Generator(env.device).manual_seed(0)
    shape = (step_count, env.num_envs, env.scenario.asset_count)
    return torch.randint(len(env.targets), shape, generator=generator, device=env.device)


def wait_for_device(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
