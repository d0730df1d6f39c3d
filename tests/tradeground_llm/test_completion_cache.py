import json
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
import zlib
from contextlib import closing

import pytest

from tests.support.loopback_llm import LoopbackLlmServer, make_error_response
from tradeground_llm.completion_cache import CompletionCache
from trajectories.runs import Run

RUN_COMMAND = "run --market sim:easy,bars=24 --agent openai:m --json --base-url"


def generate_prompt_dependent_completion(request):
    return f"<thinking>hm</thinking><action>Target {zlib.crc32(request.prompt.encode()) % 100}%</action>"


@pytest.mark.parametrize("requests_before_kill", [0, 9, 23])
def test_killed_run_resumes_without_repeating_requests(cli, tmp_path, requests_before_kill):
    kill_event = threading.Event()

    def handle_request(request):
        if len(server.requests) > requests_before_kill and not kill_event.is_set():
            process.send_signal(signal.SIGKILL)
            kill_event.set()
        return generate_prompt_dependent_completion(request)

    with LoopbackLlmServer(handle_request) as server:
        arguments = [server.url, "--episodes", "3", "--history", "2", "--memory", "1", "--concurrency", "1"]
        process = subprocess.Popen([sys.executable, "-m", "tradeground", *RUN_COMMAND.split(), *arguments])
        assert process.wait(120) == -signal.SIGKILL
        (directory,) = (tmp_path / "runs").iterdir()
        cached_count = len(CompletionCache(directory / "journal.sqlite", None).completions)
        request_count = len(server.requests)
        assert cached_count >= requests_before_kill // 3 * 3  # every completion of the finished steps
        assert "fee was 0.001, is 0.002" in cli(RUN_COMMAND, *arguments, "--out", directory, "--fee", 0.002).error
        resumed = cli(RUN_COMMAND, *arguments).json
        assert len(server.requests) - request_count == 24 - cached_count
        assert resumed["total_return"] == cli(RUN_COMMAND, *arguments, "--out", "uninterrupted").json["total_return"]
    assert cli("trajectories replay --json", directory).json["total_return"] == resumed["total_return"]


def test_resumed_local_model_run_produces_same_completions(cli, tiny_model, tmp_path):
    command = f"run --market sim:easy,bars=18 --agent llm:{tiny_model} --episodes 3 --temperature 1 --max-new-tokens 48"
    cli(command, "--out", "uninterrupted")
    shutil.copytree("uninterrupted", "stopped", ignore=shutil.ignore_patterns("result.json", "*.parquet"))
    with closing(sqlite3.connect("stopped/journal.sqlite")) as connection, connection:
        connection.execute("DELETE FROM replies WHERE rowid > 9")
    cli(command, "--out", "stopped")
    uninterrupted = Run.open("uninterrupted").steps()
    resumed = Run.open("stopped").steps()
    assert resumed["reply"].tolist() == uninterrupted["reply"].tolist()
    assert (resumed["seconds"] == uninterrupted["seconds"]).sum() == 9


def test_retries_produce_one_decision_and_endpoint_failure_is_not_hold(cli, tmp_path):
    responses = iter([make_error_response(429), make_error_response(429), "<action>Buy 100%</action>"])
    with LoopbackLlmServer(lambda _: next(responses, make_error_response(503))) as server:
        assert cli(RUN_COMMAND, server.url, "--out", "run").error
        assert len(CompletionCache(tmp_path / "run/journal.sqlite", None).completions) == 1
        assert "unfinished" in cli("trajectories show run").error
        server.reply = lambda _: "<action>Hold</action>"
        assert cli(RUN_COMMAND, server.url, "--out", "run").json["trades"] == 1
    assert Run.open("run").steps()["action"].tolist() == ["Buy 100%"] + ["Hold"] * 23


def test_max_cost_stops_run_and_higher_limit_resumes_it(cli):
    with LoopbackLlmServer(generate_prompt_dependent_completion) as server:
        arguments = [server.url, "--episodes", 8, "--input-price", 1000, "--output-price", 5000]  # 0.2 per request
        assert "--max-cost" in cli(RUN_COMMAND, *arguments, "--max-cost", 1.1).error
        assert len(server.requests) == 5
        result = cli(RUN_COMMAND, *arguments, "--max-cost", 10).json
        assert len(server.requests) == 24
        assert result["cost"] == pytest.approx(4.8)
        assert result["prompt_tokens"] == 2400
        check_command = RUN_COMMAND.replace("run", "check")
        assert "--max-cost" in cli(check_command, *arguments, "--max-cost", 1.1).error
        assert len(server.requests) == 24 + 5
        assert "prices" in cli(RUN_COMMAND, server.url, "--max-cost", 1).error


def test_dry_run_prints_first_prompt_without_requests(cli, tmp_path):
    (tmp_path / "prompt.txt").write_text("\ufeffBe bold. {actions}")
    with LoopbackLlmServer() as server:
        preview = cli(RUN_COMMAND, server.url, "--dry-run", "--prompt", "prompt.txt", "--input-price", 1e6).json
        assert "do not fit" in cli(RUN_COMMAND, server.url, "--context-length", 600, "--history", 9).error
        assert not server.requests
    assert preview["first_prompt"][0]["content"].startswith("Be bold. Buy N%")
    assert (preview["calls"], preview["cost"]) == (24, preview["prompt_tokens"])
    assert not list((tmp_path / "runs").iterdir())


def test_api_key_is_sent_but_never_stored(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-very-secret")
    with LoopbackLlmServer() as server:
        outcome = cli(RUN_COMMAND, server.url, "--api-key-env", "MY_KEY")
    assert server.requests[0].headers["authorization"] == "Bearer sk-very-secret"
    assert json.loads(outcome.out)["steps"] == 24
    assert not any(b"very-secret" in path.read_bytes() for path in tmp_path.rglob("*.*") if path.is_file())
