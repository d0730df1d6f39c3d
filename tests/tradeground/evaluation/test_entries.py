import shutil
from itertools import permutations
from pathlib import Path

import pytest

from tests.builders import write_bars
from tests.support.loopback_llm import LoopbackLlmServer

RUN_COMMAND = "run --market bars.csv --fee 0 --json"


def get_only_agent(cli, directories):
    (board,) = cli("leaderboard --json", *directories).json["boards"]
    (agent,) = board["agents"]
    return agent


def test_every_endpoint_rerun_counts_in_any_argument_order(cli):
    write_bars("bars.csv", [100, 100, 130])
    with LoopbackLlmServer() as server:
        for directory, action in [("first", "Target 100%"), ("second", "Hold"), ("third", "Hold")]:
            server.reply = lambda _, action=action: f"<action>{action}</action>"
            assert cli(f"{RUN_COMMAND} --agent openai:m --base-url {server.url} --out {directory}").code == 0
    shutil.copytree("first", "first-copy")
    agents = [get_only_agent(cli, [*order, "first-copy"]) for order in permutations(["first", "second", "third"])]
    assert all(agent == agents[0] for agent in agents)
    assert agents[0]["runs"] == ["first", "second", "third"]
    assert agents[0]["total_return"] == pytest.approx(0.1)


def test_every_rerun_of_nondeterministic_python_agent_counts(cli, monkeypatch):
    write_bars("bars.csv", [100, 100, 130])
    Path("agent.py").write_text("import os\nclass Agent:\n    def act(self, _): return os.environ['ACTION']\n")
    for directory, action in [("first", "Hold"), ("second", "Hold"), ("third", "Target 100%")]:
        monkeypatch.setenv("ACTION", action)
        assert cli(f"{RUN_COMMAND} --agent agent.py:Agent --out {directory}").code == 0
    assert get_only_agent(cli, ["third", "first", "second"])["total_return"] == pytest.approx(0.1)


def test_deterministic_reruns_count_once(cli):
    write_bars("bars.csv", [100, 100, 130])
    for directory in ("first", "second"):
        assert cli(f"{RUN_COMMAND} --agent random --out {directory}").code == 0
    assert get_only_agent(cli, ["second", "first"])["runs"] == ["first"]
