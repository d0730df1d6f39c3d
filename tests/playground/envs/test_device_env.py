"""The device environment against the CPU engine: on CPU tensors, through a fake CUDA driver, and on a GPU."""

import gc
import re
import subprocess
import weakref
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from playground.engine import device_episodes
from playground.engine.actions import OrderArrays
from playground.engine.device_episodes import DeviceEpisodeBatch
from playground.engine.episodes import EpisodeBatch
from playground.engine.kernels import step_orders
from playground.engine.resets import step_with_resets
from playground.envs import device as device_module
from playground.envs import numeric
from playground.envs.device import DeviceEnv
from playground.envs.text import TextEnv
from playground.envs.vector import VectorEnv
from playground.protocol.completion import format_completion
from reward_models.outcomes import OutcomeSimulator, RewardHorizonConfig
from tests.builders import add_depth_streams, generate_random_walk, make_bars, make_market, make_scenario
from tests.playground.engine.test_reference_ledger import build_bars, sample_scenario_inputs, sample_stops
from tests.support.fake_cuda_driver import FakeCudaDriver
from tradeground_base.errors import UserError
from tradeground_base.ptx import compile_ptx
from tradeground_base.tensor_kernel import CudaLauncher, KernelArray, map_arrays
from tradeground_data.market import Market

ENV_COUNT = 70  # more than one block of threads
EPISODE_STEPS = 6
SEEDS = range(8)
requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.fixture
def fake_driver(monkeypatch):
    driver = FakeCudaDriver()
    driver.patch_cuda(monkeypatch)
    for module in (device_module, device_episodes):
        monkeypatch.setattr(module, "bind_tensor_kernel", lambda *arguments: CudaLauncher(*arguments).launch_kernel)
    return driver


@pytest.fixture(params=["cpu", "fake_driver", pytest.param("cuda", marks=requires_gpu)])
def device(request):
    if request.param == "fake_driver":
        request.getfixturevalue("fake_driver")
        return "cpu"
    return request.param


def sample_scenario(seed):
    """Return a scenario with random limits. The seed cycles through the four venues."""
    config, days, _ = sample_scenario_inputs(seed)
    venue = ("exchange", "perpetual", "book", "pool")[seed % 4]
    rng = np.random.default_rng(seed)
    options = {"max_position": 0.6, "max_holding": 3, "drawdown_halt": 0.2, "target_volatility": 0.5, "lot_size": 0.1}
    options |= {"decide_every": 2, "initial_position": 0.5, "min_order_value": 20}
    settings = {key: value for key, value in options.items() if rng.random() < 0.4}
    settings |= {key: config[key] for key in ("fee", "stop_loss", "trailing_stop")}
    if venue in ("book", "pool"):
        assets = {name: make_bars(generate_random_walk(40, seed + index)) for index, name in enumerate("AB")}
        market = add_depth_streams(Market("test", assets))
        market.streams["book"][["buy_value", "sell_value"]] = 1.0
        del market.streams["pool" if venue == "book" else "book"]
    else:
        market = Market("test", {f"A{index}": build_bars(bars) for index, bars in enumerate(days)})
    return make_scenario(market, venue=venue, leverage=10 if venue == "perpetual" else 1, **settings)


def create_env(seed, device):
    scenario = sample_scenario(seed)
    targets = [-8, 0, 9] if scenario.allows_shorts else [0.3, 0, 1]
    stops = [(0.02, None), (None, None), (0.05, 0.01)] if seed % 3 else None
    return DeviceEnv(scenario, ENV_COUNT, EPISODE_STEPS, targets, device, stops=stops)


def sample_actions(env, step_count):
    return np.random.default_rng(0).integers(
        len(env.targets), size=(step_count, env.num_envs, env.scenario.asset_count)
    )


def start_episodes(env):
    """Return new CPU episodes that start at the current bars of `env`."""
    first_bars = env.bars.cpu().numpy().copy()
    end_bars = first_bars + EPISODE_STEPS * env.scenario.config.decide_every
    return EpisodeBatch.from_scenario(env.scenario, first_bars, end_bars)


@pytest.mark.parametrize("seed", SEEDS)
def test_steps_and_resets_equal_the_cpu_engine(device, seed):
    env = create_env(seed, device)
    env.reset(seed)
    reference = start_episodes(env)
    reset_count = 0
    for actions in sample_actions(env, 3 * EPISODE_STEPS):
        step = env.step(torch.tensor(actions, device=device))
        equity_before = reference.equity
        costs_before = reference.accounts["trading_costs"].copy()
        observations, rewards = numeric.step_episodes(reference, env.targets, actions, env.stop_table)
        costs = (reference.accounts["trading_costs"] - costs_before) / equity_before
        expected_outputs = (observations, rewards, costs, reference.equity == 0, ~reference.is_running)
        for output, expected in zip(step, expected_outputs, strict=False):
            np.testing.assert_array_equal(output.cpu(), expected)

        has_ended = (step.terminated | step.truncated).cpu().numpy()
        if has_ended.any():
            first_bars = env.bars.cpu().numpy()[has_ended]
            end_bars = first_bars + EPISODE_STEPS * env.scenario.config.decide_every
            new_episodes = EpisodeBatch.from_scenario(env.scenario, first_bars, end_bars)
            reference.accounts[has_ended] = new_episodes.accounts
            reference.positions[has_ended] = new_episodes.positions
            observations[has_ended] = numeric.build_observations(new_episodes)
        np.testing.assert_array_equal(step.observations.cpu(), observations)
        reset_count += has_ended.sum()
    assert reset_count >= 3 * ENV_COUNT


@pytest.mark.parametrize("seed", [1, 2])
def test_forked_device_episodes_equal_the_cpu_engine(device, seed):
    reference = EpisodeBatch.from_scenario(sample_scenario(seed))
    episodes = DeviceEpisodeBatch(reference, device)
    rng = np.random.default_rng(seed)
    for rows in ([0] * 5, [4, 1, 1, 0, 3, 2], [5, 0]):
        reference = reference.fork(rows)
        episodes = episodes.fork(rows)
        shape = reference.positions.shape
        for step in range(4):
            orders = OrderArrays(rng.integers(5, size=shape, dtype=np.int8), rng.random(shape))
            orders = orders._replace(stops=sample_stops(step, shape)) if step % 2 else orders
            np.testing.assert_array_equal(episodes.step(orders).cpu(), reference.step(orders))
    assert episodes.equity.tolist() == reference.equity.tolist() != [1000] * 2


def sample_completions(env, count, rng):
    symbols = env.action_space.asset_symbols
    actions = [
        f"{verb} {symbol if len(symbols) > 1 else ''} {percent}%{stops}"
        for verb in ("Buy", "Sell", "Target")
        for symbol in symbols
        for percent, stops in ((30, ""), (90, ", stop-loss 1%, take-profit 2%"))
    ]
    return [format_completion("A guess.", action) for action in rng.choice([*actions, "Hold", "invalid"], count)]


@pytest.mark.parametrize("seed", range(4))
def test_text_env_on_a_device_equals_the_cpu_engine(device, seed, monkeypatch):
    scenario = sample_scenario(seed).replace_config(episodes=3)
    rng = np.random.default_rng(seed)
    reference = TextEnv(scenario)
    text_observations = reference.reset()
    expected_steps = []
    while text_observations:
        completions = sample_completions(reference, len(text_observations), rng)
        text_observations, rewards = reference.step(completions)
        expected_steps.append((completions, [item.observations for item in text_observations], rewards.tolist()))
    assert any(any(rewards) for *_, rewards in expected_steps)

    monkeypatch.delattr(EpisodeBatch, "step")
    env = TextEnv(scenario, device=device)
    for completions, *expected in expected_steps:
        env = env.fork()
        text_observations, rewards = env.step(completions)
        assert [[item.observations for item in text_observations], rewards.tolist()] == expected


@pytest.mark.parametrize(("seed", "continuation"), [(1, "hold"), (2, "cash")])
def test_outcomes_on_a_device_equal_the_cpu_engine(device, seed, continuation, monkeypatch):
    env = TextEnv(sample_scenario(seed).replace_config(episodes=3))
    rng = np.random.default_rng(seed)
    env.step(sample_completions(env, 3, rng))
    completions = [sample_completions(env, count, rng) for count in (ENV_COUNT, 0, 1)]

    def simulate_outcomes(env_device):
        config = RewardHorizonConfig(horizon=3, continuation=continuation, env_device=env_device)
        groups = OutcomeSimulator(env.renderer, config).simulate_completions(env.episodes, completions)
        return [[asdict(step) for step in group] for group in groups]

    expected = simulate_outcomes(None)
    assert any(step["cost"] and step["returns"][1] for step in expected[0])
    monkeypatch.delattr(EpisodeBatch, "step")
    np.testing.assert_equal(simulate_outcomes(device), expected)


def test_batches_share_the_market_until_the_scenario_is_freed():
    episodes = EpisodeBatch.from_scenario(make_scenario("sim:easy,bars=20"))
    closes = [DeviceEpisodeBatch(episodes, "cpu").kernel_arguments[0].close.tensor for _ in range(2)]
    assert closes[0] is closes[1]
    reference = weakref.ref(closes[0])
    del episodes, closes
    gc.collect()
    assert reference() is None


def test_bankrupt_episode_restarts(device):
    scenario = make_scenario(make_market([100, 50, 50]), venue="perpetual", leverage=10, maintenance_margin=0)
    env = DeviceEnv(scenario, 2, 3, [0, 10], device)
    actions = torch.tensor([0, 1], device=device)
    env.step(actions)
    assert env.step(actions).terminated.tolist() == [False, True]
    assert env.bars.tolist() == [2, 0]
    assert env.episodes.equity.tolist() == [1000, 1000]


@pytest.mark.parametrize(("starts", "expected_bars"), [(None, range(9)), (np.array([2, 5, 9]), [2, 5, 8])])
def test_resets_are_uniform_over_the_start_bars(starts, expected_bars):
    env = DeviceEnv(make_scenario(make_market([100] * 10)), 9000, 2, device="cpu", starts=starts)
    env.reset(0)
    for _ in range(2):
        env.step(torch.zeros(9000, dtype=torch.int64))
    bars, counts = env.bars.unique(return_counts=True)
    assert bars.tolist() == list(expected_bars)
    np.testing.assert_allclose(counts, 9000 / len(bars), rtol=0.12)


def test_state_dict_restores_later_resets():
    env, restored_env = (create_env(1, "cpu") for _ in range(2))
    first_actions, *later_actions = torch.tensor(sample_actions(env, 2 * EPISODE_STEPS))
    env.step(first_actions)
    restored_env.load_state_dict(env.state_dict())
    for actions in later_actions:
        assert all(map(torch.equal, env.step(actions), restored_env.step(actions)))


def test_invalid_actions_change_no_state(device):
    env = DeviceEnv(make_scenario("sim:easy"), 3, device=device)
    first_bars = env.bars.clone()
    for actions in (
        torch.zeros(3),
        torch.zeros(2, dtype=torch.int64),
        torch.zeros(3, dtype=torch.int64, device="meta"),
    ):
        with pytest.raises(ValueError, match="must hold 3"):
            env.step(actions)
    assert env.step(torch.tensor([-1, 1, 2], device=device)).rewards.isnan().tolist() == [True, False, True]
    assert (env.bars - first_bars).tolist() == [0, 1, 0]


@pytest.mark.parametrize("name", ["mps", "cuda:99", "gpu"])
def test_unsupported_device_is_rejected(name):
    with pytest.raises(UserError, match=name):
        VectorEnv(make_scenario("sim:easy"), 2, device=name)
    with pytest.raises(UserError, match=name):
        TextEnv(make_scenario("sim:easy"), device=name)


def test_step_is_one_launch_and_no_tensor_operation(fake_driver):
    operations = set()

    class OperationRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            operations.add(str(function))
            return function(*args, **kwargs or {})

    env = create_env(1, "cpu")
    actions = torch.tensor(sample_actions(env, 2 * EPISODE_STEPS)).unbind()
    with OperationRecorder():
        for step_actions in actions:
            env.step(step_actions)
    assert operations <= {"aten.view.default"}
    assert fake_driver.launch_count == len(actions)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kernel", [step_with_resets, step_orders])
def test_ptxas_assembles_the_kernel(seed, kernel, tmp_path, monkeypatch):
    assembler = Path(pytest.importorskip("triton").__file__).parent / "backends/nvidia/bin/ptxas"
    arguments_by_kernel = {}

    def record_arguments(kernel, arguments):
        arguments_by_kernel[kernel] = map_arrays(KernelArray.get_layout, arguments)
        return lambda tensor: None

    for module in (device_module, device_episodes):
        monkeypatch.setattr(module, "bind_tensor_kernel", record_arguments)
    TextEnv(create_env(seed, "cpu").scenario, device="cpu").step([None])
    source = compile_ptx(kernel, arguments_by_kernel[kernel])
    (tmp_path / "step.ptx").write_text(source)
    subprocess.run([assembler, "-arch=sm_90", "step.ptx"], cwd=tmp_path, check=True)
    # A fused multiply-add would round differently from the CPU, and byte loads would mean unaligned records.
    assert not re.search(r"\bfma\.|\.extern|\bcall\b", source)
    assert len(re.findall(r"ld\.global\.[bu]8", source)) == 0


@requires_gpu
def test_cuda_graph_replays_steps_without_synchronization():
    env, cpu_env = (create_env(1, device) for device in ("cuda", "cpu"))
    env.load_state_dict(cpu_env.state_dict())
    cpu_actions = torch.tensor(sample_actions(env, 1)[0])
    actions = cpu_actions.cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        env.step(actions)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    cpu_env.step(cpu_actions)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step = env.step(actions)
    for _ in range(2 * EPISODE_STEPS):
        graph.replay()
        assert torch.equal(step.rewards.cpu(), cpu_env.step(cpu_actions).rewards)
