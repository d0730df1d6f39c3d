"""What makes two commands the same work: results versions, defaults and operational fields."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import tradeground
from playground.agents.rules import SignalRule
from playground.config import BacktestConfig, ExecutionConfig
from tests.builders import REPOSITORY_ROOT
from tests.support.loopback_llm import LoopbackLlmServer
from tradeground import agent_specs
from tradeground.config import RunConfig
from tradeground.learners import LEARNERS
from tradeground_base.artifacts import ArtifactManifest, read_manifest, write_result
from tradeground_base.config import dump_identity_values, get_operational_keys
from tradeground_base.errors import UserError
from tradeground_base.output_directory import open_artifact
from tradeground_base.versions import RESULTS_VERSION

RUN = "run --market sim:easy,bars=60 --json"
FIXTURES = REPOSITORY_ROOT / "tests/fixtures/format_1"
OPERATIONAL_VALUES = {
    "device": "cpu",
    "env_device": "cpu",
    "save_every": 3,
    "report_to": ["tensorboard"],
    "activation_checkpointing": True,
    "prompt": "prompt.txt",
    "vllm_gpu_memory_utilization": 0.5,
    "vllm_server_url": "http://127.0.0.1:8000",
    "max_cost": 1.0,
}
TEACHER_OPERATIONAL_KEYS = {"api_key_env", "concurrency", "context_length", "teacher_cache", "timeout"}


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("[!.]*") if path.is_file()}


def edit_manifest(directory, edit):
    path = Path(directory, "manifest.json")
    values = json.loads(path.read_text())
    edit(values)
    path.write_text(json.dumps(values))


def downgrade_results_version(directory):
    edit_manifest(directory, lambda values: values.update(results_version=RESULTS_VERSION - 1))


def finish_artifact(config, root, out=None):
    with open_artifact(ArtifactManifest.from_inputs("test", config, {}), ["test"], out, root) as artifact:
        write_result(artifact.directory, {})
    return artifact


def test_manifest_records_versions(cli):
    manifest = json.loads(Path(cli(f"{RUN} --agent cash").json["folder"], "manifest.json").read_text())
    assert manifest["results_version"] == RESULTS_VERSION
    assert manifest["library_versions"]["numpy"] == np.__version__


def test_edited_rule_is_rerun(cli, monkeypatch):
    before = cli(f"{RUN} --agent ma-cross").json
    assert "finished already" in cli(f"{RUN} --agent ma-cross").err
    monkeypatch.setitem(agent_specs.DETERMINISTIC_AGENTS, "ma-cross", SignalRule("MA gap", lambda gap: -np.sign(gap)))
    after = cli(f"{RUN} --agent ma-cross").json
    assert after["folder"] != before["folder"]
    assert after["total_return"] != before["total_return"]
    assert "decisions changed" in cli(f"{RUN} --agent ma-cross --out {before['folder']}").error


def test_older_results_version_is_labeled_and_isolated(cli):
    older = cli(f"{RUN} --agent macd").json["folder"]
    downgrade_results_version(older)
    stored_files = read_files(older)

    assert f"results version {RESULTS_VERSION - 1}" in cli(f"{RUN} --agent macd --out {older}").error
    newer = cli(f"{RUN} --agent macd").json["folder"]
    assert newer != older
    assert cli(f"{RUN} --agent macd").json["folder"] == newer
    assert read_files(older) == stored_files

    listed = {row["run"]: row["is_current"] for row in cli("trajectories list --json").json["rows"]}
    assert listed == {older: False, newer: True}
    boards = cli("leaderboard --json").json["boards"]
    assert [board["results_version"] for board in boards] == [RESULTS_VERSION, RESULTS_VERSION - 1]
    label = f"results version {RESULTS_VERSION - 1}, outdated"
    assert label in cli("leaderboard --out report.html").out
    assert label in Path("report.html").read_text()


def test_released_agent_is_labeled_and_not_resumed(cli):
    shutil.copytree(FIXTURES, ".", dirs_exist_ok=True)
    cli("run --market markets/recorded --start 2024-01-27 --agent agents/dqn --out new")
    assert "trained under results version 1" in json.dumps(cli("leaderboard new --json").json)
    assert "results version 1" in cli("train dqn --market markets/recorded --out agents/dqn").error


def test_released_and_current_runs_are_queried_and_exported_together(cli):
    shutil.copytree(FIXTURES / "runs/macd", "runs/a-released")
    cli(f"{RUN} --agent macd")
    query = "SELECT results_version, count(invalid_cause) FROM steps JOIN runs USING (run) GROUP BY ALL ORDER BY 1"
    rows = cli("trajectories sql --json", query).json["rows"]
    assert [row["results_version"] for row in rows] == [1, RESULTS_VERSION]
    cli("trajectories export --out dataset")
    shards = list(Path("dataset/data").iterdir())
    assert {shard.stem[-1] for shard in shards} == {"0", "1"}
    assert all(pq.read_schema(shard) == pq.read_schema(shards[0]) for shard in shards)


def test_paid_completions_of_an_older_run_are_reused(cli):
    with LoopbackLlmServer() as server:
        command = f"run --market sim:easy,bars=6 --agent openai:m --base-url {server.url} --json"
        older = cli(command).json["folder"]
        downgrade_results_version(older)
        newer = cli(command).json["folder"]
        assert newer != older
        assert len(server.requests) == 6
        cli(f"{command} --temperature 0.5")
        assert len(server.requests) == 12
    shutil.rmtree(older)
    assert cli("trajectories replay", newer).code == 0


def test_new_field_changes_neither_directory_nor_identity(tmp_path):
    class ExtendedTerms(BacktestConfig):
        new_setting: tuple[float, ...] = (0.5,)

    stored = finish_artifact(BacktestConfig(fee=0.002), tmp_path)
    reopened = finish_artifact(ExtendedTerms(fee=0.002), tmp_path)
    assert reopened.directory == stored.directory
    assert reopened.is_finished
    assert finish_artifact(ExtendedTerms(fee=0.002, new_setting=(1,)), tmp_path).directory != stored.directory
    with pytest.raises(UserError, match=r"new_setting was \[0.5\], is \[1.0\]"):
        finish_artifact(ExtendedTerms(fee=0.002, new_setting=(1,)), tmp_path, stored.directory)


def test_changed_default_does_not_reuse_stored_artifact(tmp_path):
    class ChangedTerms(BacktestConfig):
        slippage: float = 0.01

    assert not finish_artifact(BacktestConfig(), tmp_path).is_finished
    assert not finish_artifact(ChangedTerms(), tmp_path).is_finished
    assert finish_artifact(ChangedTerms(), tmp_path).is_finished


def test_missing_manifest_key_uses_default(cli):
    def remove_keys(values):
        for key in ("slippage", "stop_loss", "episodes", "cash", "mask", "best_of"):
            del values["config"][key]

    directory = cli(f"{RUN} --agent macd").json["folder"]
    edit_manifest(directory, remove_keys)
    assert "finished already" in cli(f"{RUN} --agent macd --out {directory}").err
    assert "slippage was 0.0, is 0.01" in cli(f"{RUN} --agent macd --slippage 0.01 --out {directory}").error
    cli(f"{RUN} --agent cash")
    (board,) = cli("leaderboard --json").json["boards"]
    assert len(board["agents"]) == 2


def test_board_and_variant_hash_only_non_default_values(cli, monkeypatch):
    class ExtendedTrading(ExecutionConfig):
        new_setting: float = 0.0

    before = read_manifest(Path(cli(f"{RUN} --agent macd --out before").json["folder"]))
    monkeypatch.setattr("trajectories.runs.ExecutionConfig", ExtendedTrading)
    after = read_manifest(Path(cli(f"{RUN} --agent macd --out after --device cpu").json["folder"]))
    assert after.details["board"] == before.details["board"]
    assert after.details["variant"] == before.details["variant"]
    assert set(after.identity_config) == {"market", "agent", "name", "venue", "fee"}


@pytest.mark.parametrize("name", LEARNERS)
def test_learner_identity_excludes_operational_fields(name):
    config_class = LEARNERS[name].config_class
    required = {"scorer": {"labels": ["labels.csv"]}, "rl": {"vllm": True}, "online": {"vllm": True}}.get(name, {})
    changes = {key: value for key, value in OPERATIONAL_VALUES.items() if key in config_class.model_fields}
    assert set(changes) == get_operational_keys(config_class) - TEACHER_OPERATIONAL_KEYS
    expected = dump_identity_values(config_class.parse_values(required))
    assert dump_identity_values(config_class.parse_values(required | changes)) == expected


def test_run_config_marks_operational_fields():
    expected = {"max_cost", "concurrency", "timeout", "api_key_env", "context_length", "batch_size", "device", "prompt"}
    assert get_operational_keys(RunConfig) >= expected


def test_training_device_does_not_split_leaderboard_entry(cli):
    for seed, device in enumerate(["auto", "cpu"]):
        settings = {"simulated_bars": 400, "updates": 4, "envs": 8, "batch_size": 8, "validations": 1}
        directory = tradeground.train("dqn", seed=seed, device=device, **settings)
        assert tradeground.train("dqn", seed=seed, device="cpu:0", **settings) == directory
        cli(f"{RUN} --agent {directory} --name dqn")
    (board,) = cli("leaderboard --json").json["boards"]
    assert [agent["name"] for agent in board["agents"]] == ["dqn"]
