import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tradeground
from playground.agents.llm import LlmAgent, run_text_agent
from playground.agents.python_agent import parse_agent_output
from playground.engine.actions import OrderArrays
from playground.engine.backtest import run_backtest
from playground.envs.text import TextEnv
from tests.builders import REPOSITORY_ROOT, generate_random_walk, make_bars, make_scenario, write_bars
from tests.support.loopback_llm import LoopbackLlmServer, make_completion_response
from tradeground_base.artifacts import ArtifactManifest
from tradeground_base.output_directory import open_artifact
from tradeground_data.market import Market
from tradeground_llm.backend import Completion


def test_start_is_inclusive_and_end_exclusive(cli, tmp_path):
    write_bars(tmp_path / "bars.csv", [50, 100, 120, 90, 7])
    result = cli("run --market bars.csv --agent buy-and-hold --start 2024-01-03 --end=2024-01-05 --fee 0 --json").json
    assert [result[key] for key in ("total_return", "max_drawdown", "steps", "trades")] == pytest.approx(
        [-0.1, 0.25, 2, 1]
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--market nope.csv --agent cash", "nope.csv"),
        ("--market sim:easy --agent macdd", "Did you mean 'macd'"),
        ("--market sim:eazy --agent cash", "Did you mean 'easy'"),
        ("--market sample:sp500 --agent cash --start 2030", "The period is empty"),
        ("--market sample:sp500 --agent cash --start 01/02/2010", "like 2024-03-05"),
        ("--market sample:sp500 --agent oracle", "needs a simulated market"),
        ("--market sim:easy --agent cash --fees 0", "Did you mean '--fee'"),
        ("--market sim:easy --agent cash --fee nan", "fee"),
        ("--market sim:easy --agent cash --fee", "--fee needs a value"),
        ("--market sim:easy --agent cash --episodes 99999", "only 2048 bars"),
        ("--market sim:easy --agent cash --initial-position 50", "from 0 to 1"),
        ("--market sim:easy --agent llm:./missing", "no such directory"),
        ("--market sim:easy --agent runs/missing", "No trained agent"),
        ("--market sim:easy --agent missing.py:Agent", "missing.py"),
        ("--market sim:easy --agent cash --config nope.yaml", "nope.yaml"),
        ("--market sim:easy", "'agent' is missing"),
    ],
)
def test_invalid_option_fails_without_creating_run(cli, tmp_path, options, message):
    assert message in cli(f"run {options}").error
    assert not list(tmp_path.glob("runs/*"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("episodez: 3", "Unknown key 'episodez'. Did you mean 'episodes'?"),
        ("fee: 0\nfee: 1", "set twice"),
        ("- fee", "key: value"),
        ("start: 2024-02-30", "start: write a time"),
        ("fee: [", "not valid YAML"),
    ],
)
def test_invalid_config_error_names_file(cli, tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    error = cli("run --config run.yaml --market sim:easy --agent cash").error
    assert "run.yaml" in error
    assert message in error


def test_output_directory_is_reused_only_for_same_identity(cli, tmp_path):
    write_bars(tmp_path / "bars.csv", generate_random_walk(50))
    first = cli("run --market bars.csv --agent random --out run --json").json
    modification_times = {path: path.stat().st_mtime_ns for path in tmp_path.glob("run/[!.]*")}
    assert cli("run --market ./bars.csv --agent random --fee 0.001 --out run --json").json == first
    assert "seed was 0, is 1" in cli("run --market bars.csv --agent random --seed 1 --out run").error
    write_bars(tmp_path / "bars.csv", generate_random_walk(50, 1))
    assert "'bars.csv' has other content" in cli("run --market bars.csv --agent random --out run").error
    assert "other files" in cli("run --market bars.csv --agent cash --out .").error
    assert modification_times == {path: path.stat().st_mtime_ns for path in tmp_path.glob("run/[!.]*")}


def test_locked_or_newer_format_directory_is_rejected(cli, tmp_path):
    with open_artifact(ArtifactManifest(kind="run", config={}, hashes={}), [], tmp_path / "busy"):
        assert "Another process" in cli("run --market sim:easy --agent cash --out busy").error
    cli("run --market sim:easy --agent cash --out run")
    manifest = tmp_path / "run/manifest.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "format_version": 99}))
    assert "newer tradeground" in cli("leaderboard run").error


def test_agent_identity_includes_sibling_modules(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import sizing\nclass Mine:\n def act(self, observation):\n  print('noise')\n  return 1 / sizing.PARTS\n"
    )

    def run_agent(parts):
        (tmp_path / "sizing.py").write_text(f"PARTS = {parts}")
        arguments = "-B -m tradeground run --market sim:easy,bars=3 --agent mine.py:Mine --json"
        return subprocess.run([sys.executable, *arguments.split()], cwd=tmp_path, capture_output=True, text=True)

    assert run_agent(0).stderr.splitlines()[-1] == "Error: mine.py, line 5: ZeroDivisionError: division by zero"
    assert [round(json.loads(run_agent(parts).stdout)["exposure"], 1) for parts in (1, 2)] == [1, 0.5]


def test_changed_input_file_invalidates_stored_run(cli, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import pathlib\nclass Mine:\n def act(self, _):\n  return pathlib.Path('plan').read_text()"
    )
    command = "run --market sim:easy,bars=3 --agent mine.py:Mine --json"
    results = []
    for plan in ("Hold", "Buy 10%", "Hold"):
        (tmp_path / "plan").write_text(plan)
        results.append(cli(command).json)
    assert [result["trades"] for result in results] == [0, 3, 0]
    assert results[0]["folder"] == results[2]["folder"]
    assert "has changed since" in cli(command, "--out", results[1]["folder"]).error
    assert len(cli("leaderboard --json").json["boards"][0]["agents"]) == 2


def test_agent_file_errors_are_reported(cli, tmp_path):
    (tmp_path / "mine.py").write_text("class Mine:\n def act(self, _):\n  return 'buy'")
    write_bars(tmp_path / "bars.csv", [100, 120, 150])
    command = "run --market bars.csv --fee 0 --agent"
    assert "mine.py:Mine" in cli(command, "mine.py").error
    assert "It has: Mine." in cli(command, "mine.py:mine").error
    stderr = cli(command, "mine.py:Mine").err
    assert stderr.count("act() returned 'buy' at 2024-01-01 00:00") == stderr.count("is invalid") == 1
    assert "Buy-and-hold returned 50.00%" in stderr


def test_run_accepts_in_memory_class(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    class SignalFollower:
        def act(self, observation):
            return observation.features["signal"] > 0

    assert tradeground.run("sim:easy,bars=300", SignalFollower).result["edge_share"] == 1
    SignalFollower.act = lambda self, observation: "Hold"
    assert tradeground.run("sim:easy,bars=300", SignalFollower).result["trades"] == 0


def test_check_passes_causal_agent_and_fails_look_ahead_agent(cli):
    honest_result = cli(
        "check --market sample:sp500 --start 2016 --json --agent", REPOSITORY_ROOT / "examples/breakout.py:Breakout"
    ).json
    assert [(check["check"], check["passed"]) for check in honest_result["checks"]] == [
        ("repeats", True),
        ("future", True),
        ("hindsight", True),
        ("null", True),
    ]
    cheat_result = cli("check --market sample:sp500 --start 2016 --agent", REPOSITORY_ROOT / "examples/cheat.py:Cheat")
    assert (cheat_result.code, "FAIL  hindsight" in cheat_result.out) == (1, True)


def test_help_loads_no_heavy_library():
    code = (
        "import sys, tradeground.cli.main; print(sorted({'numpy', 'pandas', 'torch', 'pydantic'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_help_lists_every_config_field(cli):
    assert all(
        flag in cli("run --help").out for flag in ("--market", "--no-mask", "--stop-loss", "--column", "--dry-run")
    )


def test_version_flag_prints_installed_version(cli):
    assert cli("--version").out == f"tradeground {version('tradeground')}\n"


REBALANCE = "Target A 60%; Target B 40%"


class RebalancingBackend:
    def complete_prompts(self, prompts):
        yield dict.fromkeys(range(len(prompts)), Completion(f"<action>{REBALANCE}</action>"))


def test_text_rebalance_has_same_fills_as_numeric_targets():
    scenario = make_scenario(Market("pair", {"A": make_bars([100, 110, 90]), "B": make_bars([50, 45, 60])}, {}))
    expected = run_backtest(scenario, OrderArrays.from_targets(np.tile([0.6, 0.4], (scenario.step_count, 1))))
    env = TextEnv(scenario)
    rollout = run_text_agent(env, LlmAgent(RebalancingBackend(), env))
    assert len(expected.fills) >= 2
    assert run_backtest(scenario, rollout.orders).fills.tolist() == expected.fills.tolist()
    assert env.episodes.equity[0] == pytest.approx(expected.log.equity[-1])
    assert parse_agent_output(REBALANCE, scenario.action_space) == parse_agent_output(
        {"A": 0.6, "B": 0.4}, scenario.action_space
    )


def test_run_stores_counts_and_prints_invalid_causes(cli):
    write_bars("bars.csv", [100] * 6)
    cut_off = make_completion_response("<thinking>The trend", "length")
    responses = iter([cut_off, "Buy 30%", cut_off, "<action>Buy 300%</action>", "<action>Buy 30% (of cash)</action>"])
    with LoopbackLlmServer(lambda _: next(responses, "<action>Hold.</action>")) as server:
        outcome = cli(f"run --market bars.csv --agent openai:m --base-url {server.url} --out llm --json")
    assert outcome.json["invalid_causes"] == {"cut_off": 2, "no_action_tag": 1, "out_of_range": 1}
    assert outcome.json["trades"] == 1
    assert "cut_off (2): the completion was cut off. Raise --max-new-tokens." in outcome.err
    causes = pd.read_parquet("llm/steps.parquet")["invalid_cause"].fillna("")
    assert causes[:5].tolist() == ["cut_off", "no_action_tag", "cut_off", "out_of_range", ""]


def test_actions_file_names_invalid_rows_and_accepts_rebalance(cli):
    for asset in ("A", "B"):
        write_bars(f"{asset}.csv", [100] * 4)
        assert cli(f"data import {asset}.csv --asset {asset} --out pair").code == 0
    rows = ["time,action", "2024-01-02,Buy A 5%", "2024-01-02,Buy B 150%", f"2024-01-03,{REBALANCE}"]
    Path("actions.csv").write_text("\n".join(rows))
    outcome = cli("run --market pair --agent actions:actions.csv --json")
    assert (outcome.json["trades"], outcome.json["invalid_actions"]) == (2, 1)
    assert "actions.csv, row 3: 'Buy B 150%' is invalid, as a percentage is out of range." in outcome.err


def test_actions_file_names_only_first_invalid_rows(cli):
    write_bars("bars.csv", [100] * 15)
    times = pd.date_range("2024-01-02", periods=13)
    pd.DataFrame({"time": times, "action": "Buy"}).to_csv("actions.csv", index=False)
    outcome = cli("run --market bars.csv --agent actions:actions.csv --json")
    assert outcome.err.count("is invalid") == 10
    assert "has 3 more invalid rows" in outcome.err


def test_run_prints_unfilled_orders(cli):
    write_bars("bars.csv", [100] * 4)
    Path("actions.csv").write_text("time,action\n2024-01-02,Buy 100%\n")
    outcome = cli("run --market bars.csv --agent actions:actions.csv --min-order-value 1e9 --json")
    assert "Orders that did not fill: 1 (" in outcome.err


def test_seed_applies_to_module_level_sampling_and_late_torch_import(tmp_path):
    write_bars(tmp_path / "bars.csv", [100] * 3)
    (tmp_path / "agent.py").write_text(
        "import random\n"
        "MODULE_DRAW = random.random()\n"
        "class Agent:\n"
        "    def act(self, observation):\n"
        "        import torch\n"
        "        print('seeds', torch.initial_seed(), MODULE_DRAW == random.Random(7).random())\n"
        "        return 'Hold'\n"
    )
    command = [sys.executable, "-m", "tradeground", "run", "--market=bars.csv", "--agent=agent.py:Agent", "--seed=7"]
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT)}
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True)
    assert "seeds 7 True" in process.stderr
