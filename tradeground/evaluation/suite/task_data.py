"""The market of a task: find it, cut it to the task's rows, check their checksums, and freeze a new task."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from playground.config import BacktestConfig
from playground.scenario import TradingScenario
from playground.scored_rows import hash_scored_rows
from playground.training_data import find_test_period_start, get_bar_open_time
from tradeground.evaluation.formatting import join_names
from tradeground.evaluation.suite.config import FreezeConfig, TaskSettings
from tradeground.evaluation.suite.tasks import SuiteTask
from tradeground_base.errors import UserError
from tradeground_base.files import write_atomically
from tradeground_data.bars import convert_to_time_array, parse_interval
from tradeground_data.market import Market
from tradeground_data.source import MarketSource
from tradeground_data.store import MARKET_MANIFEST_FILE, store_market

_MARKETS_DIRECTORY = "markets"
_FUNDING_DELAY = np.timedelta64(1, "m")
"""The timestamp of the settlement at the period's last close can be seconds late."""


@dataclass(frozen=True)
class PreparedTask:
    task: SuiteTask
    market: Market
    values: dict[str, Any]
    """The config values of a run on the task. On real data, `market` is the path of the task's own copy."""


def find_task_market(task: SuiteTask, data_path: Path) -> str | None:
    """Return the spec of the task's market, or None if it is a file or directory that does not exist."""
    name = task.settings.market
    if task.settings.is_simulated or name.startswith("sample:"):
        return name
    data_path = data_path.expanduser()
    if data_path.is_file() or (data_path / MARKET_MANIFEST_FILE).exists():
        return str(data_path)
    return next((str(path) for path in (data_path / name, Path(name)) if path.exists()), None)


def find_stored_market(task: SuiteTask, suite_directory: Path) -> Path | None:
    """Return a copy of a real task's rows that `prepare_task` has stored, or None."""
    manifest_paths = sorted((suite_directory / _MARKETS_DIRECTORY).glob(f"{task.id}-*/{MARKET_MANIFEST_FILE}"))
    return manifest_paths[0].parent if manifest_paths else None


def prepare_task(task: SuiteTask, data_path: Path, suite_directory: Path) -> PreparedTask:
    """Load the task's market. Real data is cut and copied, so that every agent gets the same history and streams."""
    settings = task.settings
    if settings.is_simulated:
        return PreparedTask(task, settings.load_market(), settings.explicit_values)
    market_spec = find_task_market(task, data_path)
    if market_spec is None:
        raise UserError(
            f"The task {task.id} needs the market {data_path / settings.market}, which does not exist. "
            f"Pass its location as --data, or see its recipe: tradeground suite list --tasks {task.name}"
        )
    market = _cut_market(TaskSettings.from_config(settings, market=market_spec), task.id, task.checksums.keys())
    scenario = _build_scenario(market, settings)
    checksums = hash_scored_rows(scenario)
    if streams := sorted(
        name for name in checksums | task.checksums if checksums.get(name) != task.checksums.get(name)
    ):
        raise UserError(
            f"{market_spec} is not the data of the task {task.id}: its {join_names(streams)} rows from "
            f"{settings.start:%F %R} to {settings.end:%F %R} are missing or differ from the task's checksums."
        )
    directory = (suite_directory / _MARKETS_DIRECTORY / f"{task.id}-{market.data_hash[:8]}").absolute()
    if not (directory / MARKET_MANIFEST_FILE).exists():
        store_market(market, directory)
    source = MarketSource(market=str(directory), interval=settings.interval)
    run_values = {key: value for key, value in settings.explicit_values.items() if key not in MarketSource.model_fields}
    return PreparedTask(task, source.load_market(), run_values | source.explicit_values)


def _build_scenario(market: Market, settings: TaskSettings) -> TradingScenario:
    if settings.interval:
        market = market.resample_bars(parse_interval(settings.interval))
    return TradingScenario(market, BacktestConfig.from_config(settings))


def _cut_market(settings: TaskSettings, name: str, stream_names: Collection[str] | None) -> Market:
    """Load the rows from `training_start` to the period's last close, before resampling. None keeps every stream."""
    market = MarketSource.from_config(settings, interval=None).load_market()
    scenario = _build_scenario(market, settings)
    start_time = _convert_timestamp(settings.training_start) if settings.training_start else market.clock.time[0]
    end_time = scenario.market.clock.available_at[scenario.end_bar - 1]

    def find_rows(open_times: np.ndarray, close_times: np.ndarray) -> slice:
        return slice(int(np.searchsorted(open_times, start_time)), int(np.searchsorted(close_times, end_time, "right")))

    assets = {asset: bars[find_rows(bars.time, bars.available_at)] for asset, bars in market.assets.items()}
    streams = {}
    for stream_name, rows in market.streams.items():
        times = convert_to_time_array(rows["available_at"])
        is_kept = (times >= start_time) & (times <= end_time + _FUNDING_DELAY * (stream_name == "funding"))
        if is_kept.any() and (stream_names is None or stream_name in stream_names):
            streams[stream_name] = rows[is_kept].reset_index(drop=True)
    planted = market.planted
    if planted:
        bars = find_rows(market.clock.time, market.clock.available_at)
        chain_codes = None if planted.chain_codes is None else planted.chain_codes[bars]
        planted = replace(planted, switches_up=planted.switches_up[bars], chain_codes=chain_codes)
    assets = {asset: bars for asset, bars in assets.items() if len(bars)}
    return replace(market, name=name, assets=assets, streams=streams, planted=planted)


def _convert_timestamp(timestamp: datetime) -> np.datetime64:
    return np.datetime64(timestamp.replace(tzinfo=None), "us")


def freeze_task(config: FreezeConfig, path: Path) -> SuiteTask:
    """Write the task that `config` describes to the YAML file `path`, with its defaults and checksums resolved."""
    if path.suffix not in (".yaml", ".yml"):
        raise UserError(f"The task file must end in .yaml (got {path}).")
    if path.exists():
        raise UserError(f"{path} exists, and a task is never overwritten. Use another --out and --version.")
    settings = TaskSettings.from_config(config)
    market = settings.load_market()
    scenario = TradingScenario(market, BacktestConfig.from_config(settings))
    settings = TaskSettings.from_config(settings, venue=scenario.config.venue, fee=scenario.config.fee)
    checksums = {}
    if not settings.is_simulated:
        start = settings.start or find_test_period_start(market, settings.training_start, settings.end)
        training_start = settings.training_start or min(get_bar_open_time(market, 0), start)
        if training_start > start:
            raise UserError(f"training_start ({training_start}) is after start ({start}).")
        is_snapshot = market.clock.time[-1] == market.clock.available_at[-1]
        end = settings.end or scenario.data_range.end + timedelta(microseconds=int(is_snapshot))
        settings = TaskSettings.from_config(settings, training_start=training_start, start=start, end=end)
        checksums = hash_scored_rows(_build_scenario(_cut_market(settings, config.name, None), settings))
        settings = TaskSettings.from_config(settings, market=Path(settings.market).absolute().name)
    values = {"name": config.name, "version": config.version, "settings": settings, "checksums": checksums}
    task = SuiteTask.parse_values(values)
    with write_atomically(path) as temporary_path:
        text = yaml.safe_dump(task.model_dump(mode="json", exclude_unset=True), sort_keys=False)
        temporary_path.write_text(text, encoding="utf-8")
    return task
