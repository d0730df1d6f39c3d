import json
import os
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress

import pandas as pd
import pytest

from finrl_baseline.news.llm_scorer import parse_scores
from tests.builders import REPOSITORY_ROOT
from tests.support.loopback_llm import LoopbackLlmServer
from tradeground_llm.backend import Completion

SCORES = json.dumps(
    {
        "sentiment_score": 4,
        "confidence_score_sentiment": 0.9,
        "reasoning_sentiment": "Demand grows.",
        "risk_score": 2,
        "confidence_score_risk": 0.5,
        "reasoning_risk": "No danger is named.",
    }
)
ANSWERED_COUNT = 30
PENDING_COUNT = 2


def count_cached_scores():
    with suppress(sqlite3.OperationalError), closing(sqlite3.connect("cache.sqlite")) as database:
        return database.execute("SELECT count(*) FROM verdicts_1").fetchone()[0]
    return 0


def wait_until(condition, timeout_seconds):
    deadline = time.monotonic() + timeout_seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_scored_articles_stay_cached_after_signal(cli, signal_number):
    titles = [f"Answered {index}" for index in range(ANSWERED_COUNT)]
    titles += [f"Pending {index}" for index in range(PENDING_COUNT)]
    times = pd.date_range("2024-01-01", periods=len(titles), freq="h")
    pd.DataFrame({"time": times, "title": titles}).to_csv("news.csv", index=False)
    is_released = threading.Event()

    def score_article(request):
        if "Pending" in request.prompt:
            is_released.wait()
        return SCORES

    with LoopbackLlmServer(score_article) as server:
        command = (
            "data score-news news.csv --out scored.csv --cache cache.sqlite --no-mask --json "
            f"--scorer openai:m --base-url {server.url}"
        )
        environment = os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT)}
        with subprocess.Popen([sys.executable, "-m", "tradeground", *command.split()], env=environment) as process:
            try:
                wait_until(lambda: len(server.requests) >= len(titles) or process.poll() is not None, 300)
                wait_until(lambda: count_cached_scores() == ANSWERED_COUNT, 30)
            finally:
                process.send_signal(signal_number)
                process.wait()
                is_released.set()
        assert count_cached_scores() == ANSWERED_COUNT
        assert cli(command).json["with_sentiment"] == len(titles)
        assert len(server.requests) == len(titles) + PENDING_COUNT


def test_scores_inside_open_thinking_are_ignored():
    assert parse_scores(Completion(f"<think>A draft: {SCORES}")) is None
    assert parse_scores(Completion(f"<thinking>{{a draft}}</thinking>{SCORES}"))["risk"].value == 2
