"""The command that is suggested after training works when pasted."""

import shlex

import pandas as pd
import pytest

import tradeground
from tests.builders import generate_random_walk, write_bars

DQN = "train dqn --updates 2 --envs 4 --batch-size 4 --validations 1"


def run_suggested_command(cli, training_outcome):
    assert training_outcome.code == 0, training_outcome.err
    program, *arguments = shlex.split(training_outcome.out.splitlines()[-1])
    assert program == "tradeground"
    return tradeground.Run.open(cli("", *arguments, "--json").json["folder"])


def test_command_keeps_data_venue_and_cost_flags(cli):
    times = pd.date_range("2024-01-01", periods=1200, freq="h").strftime("%Y-%m-%d %H:%M")
    frames = [
        pd.DataFrame({"time": times, "symbol": symbol, "my quote": generate_random_walk(len(times), seed)})
        for seed, symbol in enumerate(["AAA", "BBB", "CCC"])
    ]
    pd.concat(frames).to_csv("my bars.csv", index=False)
    flags = "--assets AAA,CCC --interval 4h --timezone Asia/Tokyo --venue perpetual --leverage 2 --fee 0"
    flags += " --slippage 0.00001 --funding-rate -0.0002 --decide-every 2 --stop-loss 0.1 --out cash"
    run = run_suggested_command(cli, cli(f"{DQN} {flags}", "--market", "my bars.csv", "--column", "close=my quote"))
    expected = {
        "name": "cash",
        "agent": "./cash",
        "assets": "AAA,CCC",
        "interval": "4h",
        "timezone": "Asia/Tokyo",
        "columns": {"close": "my quote"},
        "venue": "perpetual",
        "leverage": 2,
        "fee": 0,
        "slippage": 0.00001,
        "funding_rate": -0.0002,
        "decide_every": 2,
        "stop_loss": 0.1,
    }
    assert run.manifest.config.items() >= expected.items()
    assert not run.result["trained_on_period"]


@pytest.mark.parametrize("market", ["sim:easy", "sim:easy,seed=3,bars=50"])
def test_command_scores_a_simulated_test_path(cli, market):
    run = run_suggested_command(cli, cli(f"{DQN} --market {market} --simulated-bars 400 --fee 0.002"))
    assert run.manifest.config["fee"] == 0.002
    assert not run.result["trained_on_period"]


def test_command_skips_the_training_period_of_a_stored_simulation(cli):
    assert cli("data simulate sim:easy,bars=600 --out market").code == 0
    run = run_suggested_command(cli, cli(f"{DQN} --market market"))
    assert run.result["steps"] == 120
    assert not run.result["trained_on_period"]


def test_hint_reports_missing_test_data(cli):
    write_bars("bars.csv", generate_random_walk(300))
    assert "Add later data" in cli(f"{DQN} --market bars.csv --end 2030").out
