import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file

import tradeground
from playground.agents.memory import MemoryBank, MemoryConfig
from playground.engine.episodes import EpisodeBatch
from playground.envs.text import TextEnv
from rl_finetune.config import RlConfig
from rl_finetune.finetune import train_rl
from rl_finetune.rollouts import RolloutCollector
from rl_finetune.trainer import PlaygroundTrainer
from tests.builders import REPOSITORY_ROOT, make_market, make_scenario
from tests.support.cpu_fsdp import run_on_two_ranks
from tradeground_base.artifacts import read_manifest, read_result
from tradeground_base.errors import UserError

ADAPTER_FILE = "adapter_model.safetensors"
NO_BUILT_IN_TERMS = {"profit_weight": 0, "rationality_weight": 0, "risk_weight": 0}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_config(directory, values):
    (directory / "job.yaml").write_text(yaml.safe_dump(values))
    return directory / "job.yaml"


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_presets_train_adapter_with_stored_prompt_style(algorithm, quick_values, cli):
    flags = [text for key, value in quick_values.items() for text in (f"--{key.replace('_', '-')}", value)]
    result = cli(f"train rl --config configs/{algorithm}.yaml --out rl --stop-loss 0.1 --json", *flags).json
    logged = {"reward", "rewards/profit", "entropy", "actions/long", "invalid", "groups_without_variance"}
    assert logged <= result["curve"][-1].keys()
    assert result["validation_return"] == result["curve"][result["kept_round"]]["eval_return"]
    config = tradeground.run("sim:easy,bars=4", "llm:rl").manifest.config
    assert (config["windows"], config["indicators"], config["stop_loss"]) == (["1h"], False, 0.1)


def test_time_limit_stops_after_one_round_and_saves_samples(quick_values):
    directory = tradeground.train("rl", max_minutes=1e-6, **quick_values)
    result = read_result(directory)
    assert (result["rounds"], result["diagnosis"]) == (1, None)
    assert "eval_return" in result["curve"][1]
    samples = [json.loads(line) for line in (directory / "samples.jsonl").read_text().splitlines()]
    assert len(samples) == 8  # 4 start states x 2 decisions
    assert all(sample["thinking"] in sample["completion"] and "signal" in sample["observations"] for sample in samples)


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_env_device_replaces_the_host_ledger_and_trains_the_same_adapter(algorithm, quick_values, monkeypatch):
    expected_directory = tradeground.train("rl", algorithm=algorithm, out="host", **quick_values)
    monkeypatch.delattr(EpisodeBatch, "step")
    directory = tradeground.train("rl", algorithm=algorithm, env_device="cpu", out="device", **quick_values)
    weights, expected_weights = (load_file(path / ADAPTER_FILE) for path in (directory, expected_directory))
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0)
    assert read_result(directory)["validation_return"] == read_result(expected_directory)["validation_return"]


@pytest.mark.parametrize("learner", ["rl", "prm", "online"])
def test_missing_env_device_is_rejected_before_any_work(learner, tiny_model, cli, tmp_path):
    result = cli(f"train {learner} --model {tiny_model} --env-device cuda:99 --out trained")
    assert (result.code, "cuda:99" in result.err, (tmp_path / "trained").exists()) == (1, True, False)


def test_checkpoint_selection_takes_latest_within_margin(quick_values, monkeypatch):
    # Against the first, the second loses with t = -0.5 and the third with t = -5.
    noise = np.resize([0.01, -0.01], 100)
    weights = []
    checkpoint_returns = iter([np.zeros(100), noise - 0.0005, noise - 0.005])

    def evaluate_policy(validator):
        weights.append(
            {name: weight.clone() for name, weight in validator.backend._inference_copy._adapter_weights.items()}
        )
        return {"eval_return": 0.0}, next(checkpoint_returns)

    monkeypatch.setattr("rl_finetune.validation.CheckpointValidator.evaluate_policy", evaluate_policy)
    directory = tradeground.train("rl", validate_every=2, **quick_values)
    assert read_result(directory)["kept_round"] == 2
    torch.testing.assert_close(
        load_file(directory / ADAPTER_FILE),
        {name.replace(".default", ""): weight for name, weight in weights[1].items()},
    )


def test_format_warmup_runs_for_base_model(tiny_model, quick_values, tmp_path):
    directory = tmp_path / "rl"
    values = quick_values | {"model": tiny_model, "format_steps": 2, "steps": 1, "max_new_tokens": 48}
    with pytest.raises(UserError, match="is unusable"):  # two steps do not teach the format
        tradeground.train("rl", directory, **values)
    assert read_result(directory / "format")["teacher"] == "random"
    assert tradeground.run("sim:easy,bars=2", f"llm:{directory}", max_new_tokens=48).result["steps"] == 2


def test_curriculum_and_history_apply_to_prompts(quick_values, monkeypatch, allow_invalid_completions):
    prompts = []
    collect_groups = RolloutCollector.collect_groups

    def collect_and_record(rollouts, *arguments):
        groups = collect_groups(rollouts, *arguments)
        prompts.append(rollouts.backend.tokenizer.decode(groups[0].decisions[-1].prompt))
        return groups

    monkeypatch.setattr(RolloutCollector, "collect_groups", collect_and_record)
    tradeground.train(
        "rl", windows="1h,1d", curriculum=True, history=1, **quick_values | {"steps": 3, "max_new_tokens": 48}
    )
    assert [(text.count("last 1h"), text.count("last 1d")) for text in prompts[:2]] == [(2, 0), (2, 2)]


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_training_on_csv_excludes_test_period(algorithm, quick_values, tmp_path, allow_invalid_completions):
    bars = make_scenario("sim:easy,bars=500").market.clock
    rows = (f"{time},{close}" for time, close in zip(bars.time[-500:], bars.close[-500:], strict=True))
    (tmp_path / "bars.csv").write_text("\n".join(["time,close", *rows]))
    directory = tradeground.train("rl", market="bars.csv", algorithm=algorithm, venue="perpetual", **quick_values)
    ends = [span.end for span in read_manifest(directory).trained_on if span.simulator_seed is None]
    assert max(ends).replace(tzinfo=None) <= bars.time[-100].item()


def test_zero_reward_variance_stops_training(quick_values, tmp_path, capsys):
    (tmp_path / "flat.py").write_text("def compute_reward(step):\n    return 1\n")
    values = (
        quick_values
        | NO_BUILT_IN_TERMS
        | {"reward_terms": {"flat.py:compute_reward": 1}, "format_penalty": 0, "steps": 20}
    )
    result = read_result(tradeground.train("rl", patience=2, **values))
    assert result["rounds"] == 2
    assert result["diagnosis"].startswith("The reward has no variance")
    assert result["diagnosis"] in capsys.readouterr().err


def test_policy_and_format_collapse_stop_training(quick_values, tiny_model, tmp_path):
    (tmp_path / "long.py").write_text("def compute_reward(step):\n    return step.exposure[0]\n")
    values = (
        quick_values
        | NO_BUILT_IN_TERMS
        | {"reward_terms": {"long.py:compute_reward": 1}, "exploration": 0, "steps": 80}
    )
    assert "it chose long" in read_result(tradeground.train("rl", patience=3, **values))["diagnosis"]
    base_model_values = quick_values | {"model": tiny_model, "format_steps": 0, "patience": 1, "max_new_tokens": 48}
    with pytest.raises(UserError, match="is unusable"):
        tradeground.train("rl", tmp_path / "base", **base_model_values)
    assert "The format has collapsed" in read_result(tmp_path / "base")["diagnosis"]


@pytest.mark.parametrize("fault", ["reward", "loss"])
def test_non_finite_value_raises_and_preserves_checkpoint(fault, quick_values, tmp_path, monkeypatch):
    (tmp_path / "own.py").write_text("import os\ndef compute_reward(step):\n    return float(os.getenv('REWARD', 1))\n")
    config = RlConfig.parse_values(quick_values | {"reward_terms": {"own.py:compute_reward": 1}, "save_every": 1})
    collect_groups = RolloutCollector.collect_groups

    def collect_and_inject_fault(rollouts, round_index, rank):
        if round_index == 2 and fault == "reward":
            patch.setenv("REWARD", "nan")
        elif round_index == 2:
            patch.setattr(
                PlaygroundTrainer, "_compute_clipped_loss", lambda *_: torch.tensor(torch.nan, requires_grad=True)
            )
        return collect_groups(rollouts, round_index, rank)

    with monkeypatch.context() as patch:
        patch.setattr(RolloutCollector, "collect_groups", collect_and_inject_fault)
        with pytest.raises(UserError, match="finite"):
            train_rl(config, tmp_path / "broken")
    assert (tmp_path / "broken/checkpoints/checkpoint-2").is_dir()
    resumed, uninterrupted = (
        read_result(train_rl(config, tmp_path / name))["curve"] for name in ("broken", "uninterrupted")
    )
    assert [entry.get("loss") for entry in resumed] == [entry.get("loss") for entry in uninterrupted]


@pytest.mark.skipif(sys.platform == "win32", reason="it has no SIGKILL")
@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
@pytest.mark.slow
def test_resume_after_sigkill_matches_uninterrupted_job(algorithm, quick_values, tmp_path):
    values = {"algorithm": algorithm, "steps": 10, "save_every": 2, "validate_every": 2, "episode_steps": 2}
    job = write_config(tmp_path, quick_values | values)
    out = tmp_path / "killed"
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", "1"]
    command = [*launcher, REPOSITORY_ROOT / "rl_finetune/train.py", "--config", job, "--out", out]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
        while len(list(out.glob("checkpoints/checkpoint-*"))) < 2:
            assert process.poll() is None
            time.sleep(0.005)
        os.killpg(process.pid, signal.SIGKILL)
        process.communicate()
    assert read_result(out) is None
    # A mark in the saved log shows that those rounds are not repeated.
    for state in out.glob("checkpoints/*/trainer_state.json"):
        state.write_text(state.read_text().replace('"turnover": ', '"mark": 1, "turnover": ', 1))
    resumed, uninterrupted = (
        train_rl(RlConfig.load_file(job), directory) for directory in (out, tmp_path / "uninterrupted")
    )
    curves = [read_result(directory)["curve"] for directory in (resumed, uninterrupted)]
    assert curves[0][1].pop("mark") == 1
    for entry in (*curves[0], *curves[1]):
        entry.pop("minutes", None)
    assert curves[0] == [pytest.approx(entry, abs=1e-3) for entry in curves[1]]
    torch.testing.assert_close(
        load_file(resumed / ADAPTER_FILE), load_file(uninterrupted / ADAPTER_FILE), rtol=0, atol=1e-4
    )


@pytest.mark.slow
def test_fsdp_trains_resumes_and_saves_same_adapter_as_data_parallelism(quick_values, tmp_path):
    values = quick_values | {"steps": 3, "save_every": 2, "kl": 0.01, "learning_rate": 0.001, "rationality_weight": 0}
    values["validation_decisions"] = 1  # too few to reject the last checkpoint
    run_on_two_ranks("tests.rl_finetune.train_on_ranks", [write_config(tmp_path, values)], tmp_path)
    for algorithm in ("grpo", "ppo"):
        expected, weights = (load_file(tmp_path / name / algorithm / ADAPTER_FILE) for name in ("ddp", "fsdp"))
        torch.testing.assert_close(weights, expected, rtol=0, atol=1e-5)
        assert all(weight.any() for weight in weights.values())
        expected_curve, curve = (read_result(tmp_path / name / algorithm)["curve"] for name in ("ddp", "fsdp"))
        for key in ("reward", "kl", "grad_norm"):
            assert [row[key] for row in curve[1:]] == pytest.approx([row[key] for row in expected_curve[1:]], abs=1e-3)


@pytest.mark.slow
def test_online_loop_passes_results_to_next_cycle(quick_values, tmp_path, allow_invalid_completions):
    small = {"steps": 2, "held_out": 4, "batch_size": 2}
    loop = {"cycles": 2, "collect": 128, "prm_training": small | {"states": 16}, "orm_training": small}
    values = (
        quick_values
        | loop
        | {"steps": 1, "rejection_steps": 1, "layer_ranges": 2, "search": "risk,prm", "max_new_tokens": 48}
    )
    directory = tradeground.train("online", tmp_path / "loop", **values)
    result = read_result(directory)
    last = directory / "cycle-2/candidate-1"
    first, second = result["trials"][:2]
    assert {name for name in first["weights"] if first["weights"][name] != second["weights"][name]} == {"risk", "prm"}
    first_cycle = result["trials"][:4]
    assert [trial["layers"] for trial in first_cycle] == [[], [], [0], [1]]
    best = max(first_cycle, key=lambda trial: trial["validation_return"])
    assert (result["trials"][4]["weights"], result["trials"][4]["layers"]) == (best["weights"], best["layers"])
    self_trained = directory / "cycle-2/rejection"
    assert read_manifest(self_trained).config["algorithm"] == "rejection"
    assert read_manifest(last).config["model"] == str(self_trained)
    assert (last / "memory.json").read_bytes() == (self_trained / "memory.json").read_bytes()
    assert {"rewards/prm", "rewards/orm"} <= read_result(last)["curve"][1].keys()
    assert len(read_manifest(directory / "cycle-2/prm").config["runs"]) == 4
    assert {*read_manifest(last).trained_on} <= {*read_manifest(directory).trained_on}
    steps = tradeground.run("sim:easy,bars=2", str(directory), max_new_tokens=48).steps()
    assert steps["observations"][0].count("memory: in the past") == 2
    scores = directory.read_metrics()["validation_score"].tolist()
    assert scores == [trial["validation_return"] for trial in result["trials"]]
    assert directory.read_samples()["step"].tolist() == list(range(1, 7))
    assert "learned reward models" in (directory / "README.md").read_text()
    assert json.loads((directory / "memory.json").read_text())["format_version"] == 1


def test_study_shares_sft_adapter_across_rl_seeds(quick_values, tmp_path, allow_invalid_completions):
    parent = {"model": quick_values.pop("model"), "teacher": "random", "steps": 1, "simulated_bars": 500, "seed": 7}
    agent = {"train": "rl", "sft_training": parent, "training": quick_values | {"steps": 1}, "most_seeds": 2}
    study = {"market": "sim:easy,bars=8", "seeds": [0, 1, 2], "agents": [agent | {"max_new_tokens": 48}]}
    tradeground.study(write_config(tmp_path, study), tmp_path / "study")
    *trained, adapter = sorted((tmp_path / "study/agents").iterdir())
    configs = [read_manifest(directory).config for directory in trained]
    assert sorted((config["seed"], config["model"]) for config in configs) == [(0, str(adapter)), (1, str(adapter))]


def test_memory_excludes_outcomes_after_episode_start():
    market = make_market(list(range(10, 22)))
    completions = ["<action>Target 100%</action>"] * 12
    memory_config = MemoryConfig(memory=1, memory_horizon=2)
    bank = MemoryBank().add_rollout(TextEnv(make_scenario(market)), completions, memory_config)
    # The decision at bar 0 has no price to compare with, and that at bar 1 has a known outcome when bar 3 opens.
    assert [len(known) for known in bank.get_available_entries(TextEnv(make_scenario(market, episodes=4)))] == [
        0,
        1,
        4,
        7,
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--prm-weight 1", "prm_weight needs prm"),
        ("--level episode --group-size 1", "group_size must be at least 2"),
        ("--algorithm rejection --group-size 1", "at least 2 for rejection sampling"),
        ("--vllm-gpu-memory-utilization 0.5", "needs vllm"),
        ("--full-weights", "RL trains an adapter"),
        ("--curriculum --windows 1h", "several windows"),
        ("--episode-steps 900 --simulated-bars 200", "too short"),
        ("--prm nowhere", "nowhere"),
        ("--report-to nobody", "nobody"),
    ],
)
def test_invalid_flags_raise_user_error(flags, message, format_adapter, cli, tmp_path):
    assert message in cli(f"train rl --model {format_adapter} --out rl {flags}").error
    assert not (tmp_path / "rl").exists()
