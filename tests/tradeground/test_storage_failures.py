"""Full disks, damaged files and moved models."""

import os
import resource
import shutil
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pytest
from transformers import Trainer

import tradeground
from finrl_baseline import checkpoints
from tests.builders import REPOSITORY_ROOT
from tests.support.loopback_llm import LoopbackLlmServer

DQN = "train dqn --simulated-bars 400 --updates 6 --envs 8 --batch-size 8 --validations 3"
COMPLETION = f"<thinking>{'Flat. ' * 300}</thinking><action>Target 50%</action>"


@contextmanager
def limit_file_size(byte_count):
    """A write past the limit fails in the kernel, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def assert_write_error(outcome):
    assert "Free disk space" in outcome.error
    assert not list(Path().rglob("*.partial"))


def read_weights(directory):
    weights = {path.name: path.read_bytes() for path in Path(directory).glob("*.safetensors")}
    assert weights
    return weights


def truncate_file(path):
    os.truncate(path, path.stat().st_size // 2)


def flip_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 4] ^= 0xFF
    path.write_bytes(content)


@pytest.mark.parametrize("byte_count", [10_000, 40_000, 60_000])
def test_llm_run_resumes_after_full_disk_without_duplicate_requests(cli, byte_count):
    with LoopbackLlmServer(lambda _: COMPLETION) as server:
        command = f"run --market sim:easy,bars=48 --episodes 4 --agent openai:m --base-url {server.url} --json"
        expected = cli(f"{command} --out uninterrupted").json
        with limit_file_size(byte_count):
            outcome = cli(f"{command} --out resumed")
        assert_write_error(outcome)
        resumed = cli(f"{command} --out resumed").json
        assert len(server.requests) == 2 * 48
    assert resumed["total_return"] == expected["total_return"]
    assert resumed["prompt_tokens"] == expected["prompt_tokens"]
    assert not list(Path().rglob("*.spill"))


def test_full_disk_while_writing_steps_leaves_the_run_unfinished(cli):
    command = "run --market sim:easy,bars=2000 --agent macd --json"
    expected = cli(f"{command} --out uninterrupted").json
    with limit_file_size(10_000):
        outcome = cli(f"{command} --out resumed")
    assert_write_error(outcome)
    assert cli(f"{command} --out resumed").json["total_return"] == expected["total_return"]


def test_dqn_resumes_on_another_device_after_a_full_disk(cli, monkeypatch):
    cli(f"{DQN} --out uninterrupted")
    save = checkpoints.torch.save

    def save_first_checkpoint_only(state, path):
        with limit_file_size(4096 if len(state["curve"]) > 1 else resource.RLIM_INFINITY):
            save(state, path)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints.torch, "save", save_first_checkpoint_only)
        assert_write_error(cli(f"{DQN} --out resumed"))
    assert "Resuming the DQN from update 2" in cli(f"{DQN} --out resumed --device cpu").err
    assert read_weights("resumed") == read_weights("uninterrupted")


@pytest.mark.parametrize(
    "command",
    [
        "train ppo --simulated-bars 400 --rollouts 1 --envs 2",
        "train finrl --config configs/finrl/cpu.yaml --simulated-bars 2000 --horizons 2 --updates 2",
    ],
)
def test_other_learners_report_a_full_disk(cli, command):
    if "ppo" in command:
        pytest.importorskip("stable_baselines3")
    assert cli(f"{command} --out warm/agent").code == 0
    with limit_file_size(8000):
        outcome = cli(f"{command} --out agent")
    assert_write_error(outcome)
    assert cli(f"{command} --out agent").code == 0
    assert read_weights("agent") == read_weights("warm/agent")


def test_sft_resumes_with_another_save_interval_after_a_full_disk(cli, tiny_model, monkeypatch):
    command = f"train sft --model {tiny_model} --simulated-bars 400 --steps 6 --batch-size 1 --dtype float32"
    assert cli(f"{command} --out uninterrupted").code == 0
    save_checkpoint = Trainer._save_checkpoint
    saved_steps = []

    def fill_disk_at_step_four(trainer, *arguments, **options):
        saved_steps.append(trainer.state.global_step)
        with limit_file_size(2000 if saved_steps == [2, 4] else resource.RLIM_INFINITY):
            save_checkpoint(trainer, *arguments, **options)

    monkeypatch.setattr(Trainer, "_save_checkpoint", fill_disk_at_step_four)
    assert_write_error(cli(f"{command} --out resumed --save-every 2"))
    Path("resumed/checkpoints/checkpoint-4/trainer_state.json").write_text('{"global_')
    assert cli(f"{command} --out resumed --save-every 3").code == 0
    assert saved_steps == [2, 4, 3, 6]
    assert read_weights("resumed") == read_weights("uninterrupted")


def test_rl_resumes_with_another_save_interval_after_a_full_disk(cli, monkeypatch):
    shutil.copytree(REPOSITORY_ROOT / "tests/fixtures/format_1/agents", "agents")
    command = "train rl --model agents/sft --simulated-bars 400 --steps 3 --batch-size 1 --accumulation 1"
    command += " --validation-decisions 2 --max-new-tokens 48 --dtype float32 --json"
    save_checkpoint = Trainer._save_checkpoint
    saved_steps = []

    def fill_disk_at_step_two(trainer, *arguments, **options):
        saved_steps.append(trainer.state.global_step)
        with limit_file_size(2000 if saved_steps == [1, 2] else resource.RLIM_INFINITY):
            save_checkpoint(trainer, *arguments, **options)

    monkeypatch.setattr(Trainer, "_save_checkpoint", fill_disk_at_step_two)
    assert_write_error(cli(f"{command} --save-every 1"))
    (directory,) = Path("runs").iterdir()
    assert (directory / "checkpoints/checkpoint-1/trainer_state.json").exists()
    assert cli(f"{command} --save-every 3").json["folder"] == str(directory)
    assert saved_steps == [1, 2, 3]


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("steps.parquet", truncate_file),
        ("steps.parquet", flip_byte),
        ("steps.parquet", Path.unlink),
        ("equity.parquet", truncate_file),
        ("equity.parquet", flip_byte),
        ("result.json", truncate_file),
        ("manifest.json", truncate_file),
    ],
)
def test_damaged_run_is_listed_and_rebuilt_from_cache(cli, name, damage):
    cli("run --market sim:easy,bars=8 --agent cash")
    with LoopbackLlmServer(lambda _: COMPLETION) as server:
        command = f"run --market sim:easy,bars=8 --agent openai:m --base-url {server.url} --json"
        expected = cli(command).json
        expected_steps = tradeground.Run.open(expected["folder"]).steps()
        damage(Path(expected["folder"], name))

        report = cli("leaderboard --json").json
        assert [agent["name"] for agent in report["boards"][0]["agents"]] == ["cash"]
        (unreadable,) = report["unreadable"]
        assert unreadable["run"] == expected["folder"]
        assert f"{name} is damaged" in unreadable["error"]
        assert "Unreadable runs" in cli("leaderboard").out
        assert "Skipping" in cli("trajectories list").err

        assert cli(command).json == expected
        assert len(server.requests) == 8
    pd.testing.assert_frame_equal(tradeground.Run.open(expected["folder"]).steps(), expected_steps)
    assert cli("leaderboard --json").json["unreadable"] == []


def test_damaged_weights_trigger_retraining(cli):
    cli(f"{DQN} --out agent")
    expected = read_weights("agent")
    truncate_file(Path("agent/model.safetensors"))
    assert "is damaged, and will be rebuilt" in cli(f"{DQN} --out agent").err
    assert read_weights("agent") == expected
    assert Path("agent/model.safetensors.damaged").exists()


def test_run_with_a_memory_bank_replays_after_the_model_is_deleted(cli):
    shutil.copytree(REPOSITORY_ROOT / "tests/fixtures/format_1/agents", "agents")
    metrics = cli("run --market sim:easy,bars=4 --agent agents/rl --dtype float32 --out run --json").json
    assert "in the past" in tradeground.Run.open("run").steps()["observations"][0]
    shutil.rmtree("agents")
    assert cli("trajectories replay run --json").json["total_return"] == metrics["total_return"]
