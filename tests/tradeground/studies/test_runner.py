import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pandas as pd
import pytest

from tests.builders import REPOSITORY_ROOT, generate_random_walk, write_bars
from tradeground.studies.config import StudyConfig
from tradeground.studies.workers import count_usable_cores
from tradeground_base.artifacts import read_manifest
from trajectories.runs import Run, require_finished_runs

STUDY_YAML = """
market: sim:easy,bars=512
episodes: 4
jobs: 1
seeds: [0, 1]
agents:
  - {train: dqn, training: {updates: 200, simulated_bars: 4000}}
  - random
  - {agent: macd, name: stopped-macd, stop_loss: 0.02}
"""


def test_study_ranks_agents_and_skips_finished_jobs_on_restart(cli, tmp_path):
    (tmp_path / "study.yaml").write_text(STUDY_YAML)
    result = cli("study study.yaml --json").json
    agents = {agent["name"]: agent for agent in result["agents"]}
    assert {name: len(agent["runs"]) for name, agent in agents.items()} == {
        "dqn": 2,
        "random": 2,
        "stopped-macd": 1,
    }
    assert (agents["dqn"]["rank"], agents["dqn"]["edge_share"] > 0.7) == (1, True)
    assert [
        pair["low"] > 0 for pair in result["differences"] if pair["second"] == "random" and pair["first"] == "dqn"
    ] == [True]
    assert Path(result["page"]).is_file()
    assert [entry["seed"] for entry in agents["dqn"]["seeds"]] == [0, 1]
    assert sum(entry["edge_share"] for entry in agents["dqn"]["seeds"]) / 2 == pytest.approx(
        agents["dqn"]["edge_share"]
    )

    modification_times = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("result.json")}
    (tmp_path / "study.yaml").write_text(STUDY_YAML + "  - cash\n")
    assert len(cli("study study.yaml --json").json["agents"]) == 4
    assert len(modification_times) == 7
    assert all(path.stat().st_mtime_ns == modification_time for path, modification_time in modification_times.items())


def test_agent_decide_every_applies_to_training_and_backtest(cli, tmp_path):
    (tmp_path / "study.yaml").write_text(STUDY_YAML.replace("{train: dqn,", "{train: dqn, decide_every: 4,"))
    agents = cli("study study.yaml --seeds 0 --json").json["agents"]
    assert {agent["name"]: agent["steps"] for agent in agents} == {"dqn": 128, "random": 512, "stopped-macd": 512}
    assert [read_manifest(directory).config["decide_every"] for directory in tmp_path.glob("runs/*/agents/*")] == [4]


def test_study_splits_real_market_by_time(cli, tmp_path, tiny_model):
    write_bars(tmp_path / "bars.csv", generate_random_walk(500))
    llm = f"  - {{train: sft, max_new_tokens: 48, training: {{model: {tiny_model}, steps: 1}}}}\n"
    (tmp_path / "study.yaml").write_text(STUDY_YAML + llm)
    result = cli("study --market bars.csv study.yaml --seeds 3 --max-decisions 20 --json").json
    assert all(agent["rank"] and agent["steps"] == 20 for agent in result["agents"])
    ends = [read_manifest(directory).trained_on[-1].end for directory in tmp_path.glob("runs/*/agents/*")]
    assert ends == [datetime(2025, 2, 4, tzinfo=UTC)] * 2  # day 400


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        ("{train: dqn, name: b, training: {updatez: 1}}", "Did you mean 'updates'"),
        ("{agent: cash, stoploss: 0.1}", "'agents.3.stoploss'"),
        ("{train: sac}", "Unknown learner 'sac'"),
        ("macdd", "Unknown agent"),
        ("random", "listed twice"),
        ("{train: dqn, name: b, training: {end: 2018-01-01}}", "must end by the start of the test period"),
    ],
)
def test_invalid_agent_config_fails_before_training(cli, tmp_path, agent, message):
    (tmp_path / "study.yaml").write_text(f"{STUDY_YAML}  - {agent}\n")
    assert message in cli("study study.yaml --market sample:sp500").error
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    "path", sorted((REPOSITORY_ROOT / "configs/studies").glob("*.yaml")), ids=lambda path: path.name
)
def test_study_preset_loads_from_any_directory(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert StudyConfig.load_file(path.relative_to(REPOSITORY_ROOT)) == StudyConfig.load_file(path)


WALK_FORWARD_YAML = """
markets: [a.csv, {market: b.csv, fee: 0.002}]
start: 2024-10-27
folds: 2
training_span: 200d
seeds: [0, 1]
agents: [{train: dqn, training: {updates: 8, validations: 1}}, random, macd]
"""


def test_walk_forward_folds_are_concatenated_for_each_market(cli, tmp_path):
    write_bars(tmp_path / "a.csv", generate_random_walk(400))
    write_bars(tmp_path / "b.csv", generate_random_walk(400, seed=1))
    (tmp_path / "study.yaml").write_text(WALK_FORWARD_YAML)
    result = cli("study study.yaml --jobs 1 --json").json
    assert [len(board["agents"]) for board in result["boards"]] == [3, 3]
    for agent in result["agents"]:
        runs = [Run.open(directory) for directory in agent["runs"]]
        assert (agent["steps"], len(runs)) == (100, 2 if agent["name"] == "macd" else 4)
        assert runs[0].span.end == runs[1].span.start
        assert runs[0].manifest.config["fee"] == (0.001 if agent["market"].startswith("a") else 0.002)
        first, second = (1 + run.result["total_return"] for run in runs[:2])
        assert agent["seeds"][0]["total_return"] == pytest.approx(first * second - 1)
        for run in runs if agent["name"] == "dqn" else ():
            training_ranges = run.manifest.trained_on
            assert (training_ranges[0].start, training_ranges[-1].end) == (
                run.span.start - timedelta(200),
                run.span.start,
            )
    assert len(cli("study study.yaml --market a.csv --jobs 1 --json").json["boards"]) == 1


def test_hyperparameters_are_selected_on_validation_period(cli, tmp_path):
    # Prices rise up to the test period and fall in it.
    write_bars(tmp_path / "bars.csv", [*range(100, 300), *range(300, 250, -1)])
    agent = "{agent: buy-and-hold, tune: {max_position: [0.1, 1, 0.5]}}"
    (tmp_path / "study.yaml").write_text(f"market: bars.csv\nagents: [{agent}]")
    result = cli("study study.yaml --jobs 1 --json").json
    assert [choice["chosen"] for choice in result["choices"]] == [{"max_position": 1}]
    (run,) = require_finished_runs(tmp_path.glob("runs/*/runs"))
    assert run.result["total_return"] < -0.15
    assert [(span.end - span.start, span.end) for span in run.manifest.trained_on] == [(timedelta(30), run.span.start)]


def test_simulated_tuning_uses_separate_validation_seed(cli, tmp_path):
    agent = "{train: dqn, training: {simulated_bars: 2000, validations: 1}, tune: {training.updates: [1, 150]}}"
    (tmp_path / "study.yaml").write_text(f"market: sim:easy,bars=400,seed=3\nfolds: 2\nagents: [{agent}]")
    result = cli("study study.yaml --jobs 1 --json").json
    assert [choice["chosen"] for choice in result["choices"]] == [{"training.updates": 150}] * 2
    assert {run.span.simulator_seed for run in require_finished_runs(tmp_path.glob("runs/*/validation"))} == {2_000_000}
    assert {run.span.simulator_seed for run in require_finished_runs(tmp_path.glob("runs/*/runs"))} == {3}
    assert len(list(tmp_path.glob("runs/*/agents/*"))) == 2


FAILING_AGENTS_SOURCE = """
import os, pathlib

class RaisingAgent:
    def __init__(self, seed):
        self.seed = seed

    def act(self, observation):
        return 1 / self.seed

class CrashOnceAgent:
    def act(self, observation):
        if not os.path.exists("died"):
            pathlib.Path("died").touch()
            os._exit(1)
        return 0.5
"""


def test_job_failures_are_isolated_for_any_process_count(cli, tmp_path):
    (tmp_path / "failing.py").write_text(FAILING_AGENTS_SOURCE)
    agents = "[failing.py:CrashOnceAgent, failing.py:RaisingAgent, random, macd]"
    (tmp_path / "study.yaml").write_text(f"market: sim:easy,bars=100\nseeds: [0, 1]\nagents: {agents}")
    returns_by_job_count = []
    for jobs in (2, 1):
        outcome = cli(f"study study.yaml --jobs {jobs} --out out-{jobs} --json")
        result = json.loads(outcome.out)
        assert outcome.code == 1
        assert [(entry["job"], "ZeroDivisionError" in entry["error"]) for entry in result["failures"]] == [
            ("failing.py:RaisingAgent on sim:easy, seed 0", True)
        ]
        returns_by_job_count.append(
            {agent["name"]: [seed["total_return"] for seed in agent["seeds"]] for agent in result["agents"]}
        )
    assert {name: len(seeds) for name, seeds in returns_by_job_count[0].items()} == {
        "CrashOnceAgent": 2,
        "RaisingAgent": 1,
        "random": 2,
        "macd": 1,
    }
    assert returns_by_job_count[0] == returns_by_job_count[1]


def test_core_count_respects_omp_num_threads(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert count_usable_cores() == 1


def test_study_logs_reader_message_once(cli, tmp_path):
    path = tmp_path / "bars.csv"
    write_bars(path, generate_random_walk(300))
    pd.read_csv(path).assign(quote_volume=1.0).to_csv(path, index=False)
    agents = "[{train: dqn, training: {updates: 2, validations: 1}}, macd]"
    (tmp_path / "study.yaml").write_text(f"market: bars.csv\nagents: {agents}")
    outcome = cli("study study.yaml --jobs 1")
    assert outcome.code == 0
    assert outcome.err.count("quote_volume") == 1
