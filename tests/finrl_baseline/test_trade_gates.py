import pytest

import tradeground
from tradeground_base.artifacts import read_result

DQN_CONFIG = {"updates": 150, "envs": 64, "batch_size": 64, "hidden_size": 32, "learning_rate": 0.01}
TINY_CONFIGS = {
    "dqn": DQN_CONFIG,
    "finrl": DQN_CONFIG
    | {"horizons": (1, 2), "factor_hidden_size": 8, "factor_layers": 1, "factor_epochs": 2, "factor_batch_size": 16}
    | {"factor_window": 8, "factor_warm_up": 2, "factor_validations": 1},
    "archetype": {"horizon": 8, "demonstrations": 640, "epochs": 8, "selector_steps": 1024, "refine": False},
    "ppo": {"rollouts": 2, "envs": 16, "episode_steps": 16},
}


@pytest.mark.parametrize("learner", TINY_CONFIGS)
def test_learner_pays_no_costs_on_null_market(tmp_path, learner):
    config = {"market": "sim:null,fee=0.0001", "simulated_bars": 500, "validations": 1, **TINY_CONFIGS[learner]}
    directory = tradeground.train(learner, tmp_path / "agent", **config)
    costs = {
        gate: tradeground.run("sim:null,bars=400", directory, tmp_path / gate, episodes=8, gate=gate).result[
            "costs_paid"
        ]
        for gate in ("auto", "open")
    }
    assert read_result(directory)["gate_is_open"] is False
    assert costs["auto"] == 0 < costs["open"]


def test_agent_trained_without_gate_trades_unless_run_closes_it(tmp_path):
    config = {"market": "sim:null,fee=0.0001", "simulated_bars": 500, "validations": 1, **DQN_CONFIG}
    directory = tradeground.train("dqn", tmp_path / "agent", trade_gate=False, **config)
    trade_counts = {
        gate: tradeground.run("sim:null,bars=400", directory, tmp_path / gate, gate=gate).result["trades"]
        for gate in ("auto", "closed")
    }
    assert trade_counts["closed"] == 0 < trade_counts["auto"]


def test_gate_is_refused_for_a_rule(cli):
    assert "is for a trained agent" in cli("run --market sim:easy --agent macd --gate open").error
