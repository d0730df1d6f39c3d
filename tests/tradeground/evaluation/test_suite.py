import gzip
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from playground.engine.actions import OrderArrays
from playground.engine.backtest import run_backtest
from playground.skill import compute_forward_returns
from tests.builders import generate_random_walk, make_market, make_scenario, write_bars
from tests.support.loopback_llm import LoopbackLlmServer
from tradeground.evaluation.suite import submission
from tradeground.evaluation.suite.config import SuiteConfig
from tradeground.evaluation.suite.hindsight import describe_hindsight
from tradeground.evaluation.suite.tasks import load_built_in_tasks
from tradeground.evaluation.suite.verification import get_reference_path, verify_submission
from tradeground_base.errors import UserError
from tradeground_base.versions import RESULTS_VERSION

FREEZE = "suite freeze --name mine --market X.csv --start 2024-03-01 --end 2024-09-01"
TASK = "--tasks mine-v1.yaml"


def write_prices(rows):
    write_bars("X.csv", generate_random_walk(400))
    pd.read_csv("X.csv", dtype=str)[rows].to_csv("X.csv", index=False)


@pytest.fixture
def packed_values(cli):
    """The content of submission.json.gz, which holds a run of macd with stops on the task in mine-v1.yaml."""
    write_prices(slice(20, 260))
    assert cli(FREEZE).code == 0
    assert (
        cli("run --market X.csv --start 2024-03-01 --end 2024-09-01 --agent macd,stop_loss=0.01 --name rule").code == 0
    )
    assert cli(f"suite pack {TASK} --json").json["runs"] == 1
    return json.loads(gzip.decompress(Path("submission.json.gz").read_bytes()))


def verify_values(values):
    Path("edited.json").write_text(json.dumps(values))
    return verify_submission(Path("edited.json"), SuiteConfig(tasks=("mine-v1.yaml",)), Path("verified"))


def test_submission_joins_the_board_of_a_clone_with_more_rows(cli, tmp_path, monkeypatch):
    write_prices(slice(20, 260))
    cli(FREEZE)
    with LoopbackLlmServer(lambda _: "<thinking>It rose.</thinking><action>Buy 10%</action>") as server:
        (packed_run,) = cli(
            f"suite run {TASK} --agent openai:model --base-url {server.url} --decide-every 30 --json"
        ).json["runs"]
    digest = cli(f"suite pack {TASK} --cutoff 2024-06-01 --json").json["digest"]
    text = gzip.decompress(Path("submission.json.gz").read_bytes()).decode()
    assert "It rose." in text
    assert str(tmp_path) not in text
    assert server.url not in text

    (tmp_path / "clone").mkdir()
    monkeypatch.chdir(tmp_path / "clone")
    write_prices(slice(0, 400))
    (verified_run,) = cli("suite verify ../submission.json.gz --tasks ../mine-v1.yaml --json").json["runs"]
    assert verified_run | {"folder": None} == packed_run | {"folder": None}
    cli("run --market X.csv --start 2024-03-01 --end 2024-09-01 --agent macd")
    (board,) = cli("leaderboard --json").json["boards"]
    notes = {agent["name"]: agent["notes"] for agent in board["agents"]}
    assert set(notes) == {"macd", "model"}
    assert {f"verified submission {digest[:8]}", "begins before the model's cutoff, 2024-06-01"} <= set(notes["model"])
    assert cli("suite publish --tasks ../mine-v1.yaml").code == 0
    assert Path(f"site/submissions/{digest[:16]}.json.gz").read_bytes() == Path("../submission.json.gz").read_bytes()
    assert Path("site/index.html").is_file()


def test_own_submission_is_not_ranked_twice(cli, packed_values):
    verify_values(packed_values)
    (board,) = cli("leaderboard runs verified --json").json["boards"]
    assert [agent["submission"] for agent in board["agents"]] == [None]
    assert cli("leaderboard verified --json").json["boards"][0]["trials"] == 1


def test_learner_is_trained_before_the_test_period(cli, packed_values):
    Path("dqn.yaml").write_text("{train: dqn, training: {updates: 10}}")
    assert cli(f"suite run {TASK} --config dqn.yaml").code == 0
    assert cli(f"suite pack {TASK} --names dqn").code == 0
    (run,) = submission.read_submission(Path("submission.json.gz")).runs
    assert f"{max(data_range.end for data_range in run.provenance.trained_on):%F}" == "2024-03-01"
    assert cli(f"suite verify submission.json.gz {TASK} --json").json["verified"]


def test_edit_without_a_new_digest_is_refused(packed_values):
    packed_values["runs"][0]["name"] = "other"
    with pytest.raises(UserError, match="was edited after it was packed"):
        verify_values(packed_values)


@pytest.mark.parametrize(
    ("keys", "value", "message"),
    [
        (["result", "total_return"], 9.62, "claims a total_return of 9.62"),
        (["orders", "amount", 3], 0.123, "but its orders give"),
        (["orders", "amount", 0], 50, "amount is out of range"),
        (["orders", "stop_loss", 0], 2, "stops are out of range"),
        (["orders", "step", 0], 10**6, "step must be from 0 to 183"),
        (["orders", "kind"], [], "equal lengths"),
        (["thinking"], ["one"], "1 texts of thinking for 184 decisions"),
        (["task"], "../other", "is unknown"),
        (["task_digest"], "0", "another definition"),
        (["name"], "\x1b[2J", "name"),
        (["risk_limits", "features"], "code.py", "Unknown key"),
        (
            ["provenance", "trained_on"],
            [{"market": "X", "start": "2024-01-01T00:00Z", "end": "2024-04-01T00:00Z"}],
            "trained or tuned on the test period",
        ),
    ],
)
def test_edit_with_a_new_digest_is_refused(packed_values, keys, value, message):
    container = packed_values["runs"][0]
    for key in keys[:-1]:
        container = container[key]
    container[keys[-1]] = value
    with pytest.raises(UserError, match=message):
        verify_values(packed_values | {"digest": submission.compute_digest(packed_values)})
    assert not list(Path("verified").rglob("result.json"))


def test_changed_rows_are_named(packed_values):
    Path("X.csv").write_text(Path("X.csv").read_text().replace("2024-05-01", "2024-12-01"))
    with pytest.raises(UserError, match="its bars rows from 2024-03-01"):
        verify_values(packed_values)


def test_oversized_or_truncated_file_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(submission, "MAX_SUBMISSION_BYTES", 1000)
    for content, message in ((gzip.compress(b" " * 2000), "exceeds the limit"), (gzip.compress(b"{}")[:-9], "damaged")):
        (tmp_path / "file").write_bytes(content)
        with pytest.raises(UserError, match=message):
            submission.read_submission(tmp_path / "file")


def test_paper_trading_after_the_cutoff_is_marked(cli, packed_values):
    packed_values["runs"][0]["provenance"] |= {"is_llm": True, "is_paper_traded": True, "cutoff": "2024-02-01"}
    verify_values(packed_values | {"digest": submission.compute_digest(packed_values)})
    for option, expected in (("", "after_cutoff"), ("--cutoff 2024-04-01", "live")):
        (board,) = cli(f"leaderboard verified --json {option}").json["boards"]
        assert board["agents"][0]["paper_trading"] == expected


@pytest.mark.parametrize(("market", "horizon"), [("sim:easy", 1), (None, 1), (None, 24)])
def test_hindsight_is_detected(market, horizon):
    scenario = make_scenario(market or make_market(generate_random_walk(4800), unit="h"))
    block_returns = compute_forward_returns(scenario).reshape(-1, horizon).sum(axis=1)
    targets = (block_returns > 0).repeat(horizon)[:, None].astype(float)
    assert "predict" in describe_hindsight(run_backtest(scenario, OrderArrays.from_targets(targets)), 0.15)
    stale_targets = np.roll(targets, horizon)
    assert describe_hindsight(run_backtest(scenario, OrderArrays.from_targets(stale_targets)), 0.15) is None


def test_reference_results_join_the_board(cli):
    (run,) = cli("suite run --tasks sim-reasoning --agent macd --json").json["runs"]
    (board,) = cli("leaderboard --json").json["boards"]
    agents = {agent["name"]: agent for agent in board["agents"]}
    assert agents["macd"]["runs"] == [run["folder"]]
    assert "reference" in agents["oracle"]["notes"]
    skill_differences = {(pair["first"], pair["second"]): pair for pair in board["skill_differences"]}
    assert skill_differences["oracle", "macd"]["low"] > 0


@pytest.mark.parametrize(
    "task", [task for task in load_built_in_tasks() if task.settings.is_simulated], ids=lambda task: task.id
)
def test_reference_results_verify(tmp_path, task):
    verified = verify_submission(get_reference_path(task), SuiteConfig(), tmp_path)
    assert {"oracle", "dqn"} <= {run.name for run_task, run in verified.task_runs if run_task == task}


@pytest.mark.parametrize("task", load_built_in_tasks(), ids=lambda task: task.id)
def test_reference_results_are_of_current_task_and_results_version(task):
    reference = submission.read_submission(get_reference_path(task))
    assert reference.results_version == RESULTS_VERSION
    assert {run.task_digest for run in reference.runs} == {task.digest}


def test_missing_data_names_the_recipe(cli):
    assert "suite list --tasks btc-news" in cli("suite run --tasks btc-news --agent cash").error
