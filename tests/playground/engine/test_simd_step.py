import numpy as np
import pytest

from playground.engine import simd_step
from playground.envs.vector import VectorEnv
from tests.builders import make_scenario
from tradeground_base.jit import jit_kernel

EPISODE_COUNT = 293  # more than one block of the SIMD kernel
STEP_COUNT = 20


@jit_kernel
def raise_compilation_error(*arguments):
    return object()


def create_env(**config):
    return VectorEnv(make_scenario("sim:easy,bars=500", **config), EPISODE_COUNT, STEP_COUNT, [0, 0.3, 1])


def create_fallback_env(monkeypatch, **config):
    monkeypatch.setattr(simd_step, "_step_bars", raise_compilation_error)
    with pytest.warns(RuntimeWarning, match="falls back to NumPy"):
        return create_env(**config)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("config", [{}, {"decide_every": 4, "slippage": 0.001, "volume_cap": 0.004}])
def test_simd_step_equals_numpy_fallback(monkeypatch, config):
    simd_env = create_env(**config)
    numpy_env = create_fallback_env(monkeypatch, **config)
    np.testing.assert_equal(simd_env.reset(seed=1), numpy_env.reset(seed=1))
    # The last steps follow an automatic reset.
    for actions in np.random.default_rng(0).integers(0, 3, (STEP_COUNT + 5, EPISODE_COUNT)):
        np.testing.assert_equal(simd_env.step(actions), numpy_env.step(actions))


@pytest.mark.parametrize("action", [-1, 3])
def test_numpy_fallback_rejects_out_of_range_action(monkeypatch, action):
    env = create_fallback_env(monkeypatch)
    env.reset(seed=0)
    with pytest.raises(ValueError, match="from 0 to 2"):
        env.step([*[0] * (EPISODE_COUNT - 1), action])
