import pytest

import tradeground
from tradeground_base.artifacts import read_result

NULL_MARKET = "sim:null,bars=32"


@pytest.fixture
def null_adapter(cli, quick_values):
    return tradeground.train("rl", "adapter", market="sim:null", **quick_values | {"validation_decisions": 32})


def test_closed_gate_keeps_thinking_and_places_no_order(cli, null_adapter):
    assert read_result(null_adapter)["gate_is_open"] is False
    run = tradeground.run(NULL_MARKET, null_adapter, "gated", episodes=8, initial_position=0.5, grammar=False)
    steps = run.steps(["reply", "thinking"])
    assert run.result["trades"] == run.result["invalid_actions"] == 0
    assert steps["reply"].str.endswith("<action>Hold</action>").all()
    assert steps["thinking"].str.len().min() > 0
    assert (
        tradeground.run(NULL_MARKET, null_adapter, episodes=8, initial_position=0.5, gate="open").result["trades"] > 0
    )

    assert "--gate open" in cli("trajectories faithfulness gated").error
    assert "--gate open" in cli(f"run --market {NULL_MARKET} --agent adapter --tools get_bars").error
    null_adapter.rename("moved")
    assert cli("trajectories replay gated --json").json["trades"] == 0
