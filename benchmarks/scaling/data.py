"""Importing, simulating and fetching markets, inspecting runs, and the leaderboard."""

import hashlib
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import numpy as np
import pandas as pd

from benchmarks.scaling import ScalingCase
from playground.agents.rollout import AgentTurn, RolloutResult
from playground.agents.rules import run_random_agent
from playground.protocol.completion import format_completion
from playground.protocol.observation_fields import parse_observation
from playground.scenario import TradingScenario
from tests.support.order_book import write_order_book
from tradeground.agent_specs import ResolvedAgent
from tradeground.config import RunConfig
from tradeground.run_jobs import RunJob, run_job
from tradeground_data.collectors import binance
from tradeground_llm.backend import Completion

_START = pd.Timestamp("2015-01-01")


def generate_cases(input_directory: Path, is_large: bool) -> Iterator[ScalingCase]:
    yield from _generate_market_cases(input_directory, is_large)
    yield from _generate_fetch_cases(input_directory / "served", months=120 if is_large else 1)
    yield from _generate_trajectory_cases(input_directory / "llm", step_count=100_000 if is_large else 500)
    board_sizes = ((140, 8760), (5, 790_000)) if is_large else ((4, 500),)
    for run_count, bar_count in board_sizes:
        _store_runs(input_directory / f"board-{run_count}", run_count, bar_count)
        runs_directory = f"../board-{run_count}"
        python = f"tradeground.leaderboard('{runs_directory}', out='board.html')"
        yield ScalingCase(
            "leaderboard", f"{run_count} runs of {bar_count:,} bars", f"leaderboard {runs_directory}", python
        )


def _generate_market_cases(input_directory: Path, is_large: bool) -> Iterator[ScalingCase]:
    for name, write_file, large_row_count in (
        ("BTC_bars.csv", _write_bars, 790_000),
        ("news.csv", _write_news, 300_000),
        ("transactions.jsonl", _write_transactions, 300_000),
        ("events.csv", _write_events, 20_000),
    ):
        row_count = large_row_count if is_large else 1000
        write_file(input_directory / name, row_count)
        python = f"tradeground.load_market('../{name}')" if write_file is _write_bars else None
        yield ScalingCase(f"data import {name}", f"{row_count:,} rows", f"data import ../{name} --out market", python)
    yield ScalingCase("data info", "those four", "data info market")
    row_count = 864_000 if is_large else 1000
    write_order_book(input_directory / "book.csv", row_count)
    python = "tradeground.load_market('../book.csv')"
    yield ScalingCase("data import book.csv", f"{row_count:,} rows", "data import ../book.csv --out book", python)
    yield ScalingCase("data info", "that book", "data info book")
    spec = f"sim:hard,streams=all,bars={790_000 if is_large else 1000}"
    yield ScalingCase(
        "data simulate", spec, f"data simulate {spec} --out simulated", f"tradeground.load_market('{spec}')"
    )


def _make_timestamps(row_count: int, frequency: str) -> pd.DatetimeIndex:
    return pd.date_range(_START, periods=row_count, freq=frequency)


def _simulate_bars(row_count: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    close = (30_000 * np.exp(rng.normal(0, 0.001, row_count).cumsum())).round(2)
    prices = {"open": close, "high": np.ceil(close + 9), "low": np.floor(close - 9), "close": close}
    return pd.DataFrame(
        {"time": _make_timestamps(row_count, "5min"), **prices, "volume": rng.lognormal(3, 1, row_count).round(5)}
    )


def _write_bars(path: Path, row_count: int) -> None:
    _simulate_bars(row_count).to_csv(path, index=False)


def _sample_sentences(row_count: int, word_count: int) -> list[str]:
    vocabulary = np.array([f"w{number:x}," if number % 9 == 0 else f"w{number:x}" for number in range(5000)], object)
    return list(map(" ".join, np.random.default_rng(word_count).choice(vocabulary, (row_count, word_count))))


def _write_news(path: Path, row_count: int) -> None:
    urls = [f"https://example.com/{number}" for number in range(row_count)]
    columns = {"title": _sample_sentences(row_count, 10), "text": _sample_sentences(row_count, 60), "url": urls}
    pd.DataFrame(
        {"published": _make_timestamps(row_count, "787s").strftime("%a, %d %b %Y %H:%M:%S GMT"), **columns}
    ).to_csv(path)


def _write_events(path: Path, row_count: int) -> None:
    pd.DataFrame({"time": _make_timestamps(row_count, "197min"), "event": _sample_sentences(row_count, 8)}).to_csv(
        path, index=False
    )


def _write_transactions(path: Path, row_count: int) -> None:
    """Write transactions in the format of Etherscan's API."""
    rng = np.random.default_rng(0)
    columns = {
        "timeStamp": _make_timestamps(row_count, "12s").as_unit("s").astype(int),
        "value": rng.integers(10**18, size=row_count),
    }
    texts = {
        name: [f"0x{rng.bytes(size).hex()}" for _ in range(row_count)]
        for name, size in {"hash": 32, "from": 20, "to": 20}.items()
    }
    rows = pd.DataFrame({**columns, **texts, "gasUsed": 21_000, "gasPrice": 10**10, "isError": 0, "input": "0x"})
    rows.astype(str).to_json(path, orient="records", lines=True)


def _generate_fetch_cases(served_directory: Path, months: int) -> Iterator[ScalingCase]:
    end = _START + pd.DateOffset(months=months)
    bars = _simulate_bars((end - _START).days * 288)
    archive_directory = served_directory / "spot/monthly/klines/BTCUSDT/5m"
    archive_directory.mkdir(parents=True)
    for month, rows in bars.groupby(bars["time"].dt.to_period("M")):
        open_times = rows["time"].dt.as_unit("ms").astype(int)
        path = archive_directory / f"BTCUSDT-5m-{month}.zip"
        klines = rows.assign(
            time=open_times,
            close_time=open_times + 299_999,
            quote_volume=1,
            trade_count=1,
            taker_buy_volume=0,
            taker_buy_quote_volume=0,
            ignore=0,
        )
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.writestr(f"{path.stem}.csv", klines.to_csv(header=False, index=False))
        Path(f"{path}.CHECKSUM").write_text(hashlib.sha256(path.read_bytes()).hexdigest())
    period = f"--start {_START:%F} --end {end:%F} --interval 5m --rate binance-files=10000"
    with _serve_mock_binance(served_directory):
        yield ScalingCase("data fetch", f"{len(bars):,} bars", f"data fetch binance:BTCUSDT {period} --out btc")


@contextmanager
def _serve_mock_binance(served_directory: Path) -> Iterator[None]:
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_QuietFileHandler, directory=served_directory)) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        for service in (binance.FILES, binance.REST):
            os.environ[service.url_variable] = f"http://127.0.0.1:{server.server_port}"
        yield
        server.shutdown()


class _QuietFileHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_: object) -> None:
        pass


def _generate_trajectory_cases(directory: Path, step_count: int) -> Iterator[ScalingCase]:
    """Yield cases on a run with scripted completions, which a real model would take days to generate."""
    config = RunConfig(market=f"sim:easy,seed=0,bars={step_count}", agent="macd", decide_every=1)
    rule_run = run_job(RunJob.from_config(config), directory / "rule")
    turns = [
        AgentTurn(observation, _build_scripted_completion(observation))
        for observation in rule_run.steps(["observations"])["observations"].tolist()
    ]

    def run_scripted_agent(scenario: TradingScenario) -> RolloutResult:
        return replace(run_random_agent(scenario, 0), turns=turns)

    run_job(
        RunJob.from_config(config, resolved_agent=ResolvedAgent("llm", "llm", run_scripted_agent)), directory / "llm"
    )
    for name, arguments in {
        "list": "../llm",
        "show": f"../llm/llm --step {step_count // 2}",
        "analyse": "../llm/llm",
        "sql": "'SELECT run, action, avg(reward) FROM steps GROUP BY ALL' ../llm",
        "replay": "../llm/rule",
        "export": "../llm --out steps.jsonl",
        "sheet": "../llm --out sheet.csv",
    }.items():
        yield ScalingCase(f"trajectories {name}", f"{step_count:,} steps", f"trajectories {name} {arguments}")
    yield ScalingCase("leaderboard", f"an LLM and a rule, {step_count:,} steps", "leaderboard ../llm")


def _build_scripted_completion(observation: str) -> Completion:
    field_summary = ", the ".join(f"{label} is {value}" for label, value in parse_observation(observation).lines[1:7])
    return Completion(
        format_completion(f"The {field_summary}. The evidence favours a rise, so I want to be long.", "Target 100%")
    )


def _store_runs(directory: Path, run_count: int, bar_count: int) -> None:
    config = RunConfig(
        market=f"sim:easy,seed=0,bars={bar_count},edge=0.0001,noise=0.002", agent="random", decide_every=24
    )
    market = config.load_market()
    for seed in range(run_count):
        run_job(
            RunJob.from_config(RunConfig.from_config(config, seed=seed, name=f"agent-{seed}"), market), root=directory
        )
