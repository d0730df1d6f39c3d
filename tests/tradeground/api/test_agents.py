import pytest

import tradeground


class FixedTargetAgent:
    def __init__(self, target):
        self.target = target

    def act(self, observation):
        return self.target


def test_every_public_name_loads():
    assert all(getattr(tradeground, name).__name__ == name for name in dir(tradeground))


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (FixedTargetAgent(1), "not an instance"),
        (FixedTargetAgent, "calling FixedTargetAgent.*'target'"),
        (lambda observation: "Hold", "'observation'.*a class with act"),
        (dict, "no method act"),
    ],
)
def test_invalid_agent_factory_raises(agent, message):
    with pytest.raises(tradeground.UserError, match=message):
        tradeground.run("sim:easy", agent)


def test_factory_function_creates_agent(tmp_path):
    run = tradeground.run("sim:easy,bars=50", lambda: FixedTargetAgent(1), tmp_path, name="all-in")
    assert (run.name, run.result["trades"]) == ("all-in", 1)
