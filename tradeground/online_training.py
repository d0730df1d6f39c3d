"""Connect the online loop to the backtest runner, which collects its trajectories."""

from pathlib import Path
from typing import Any

from rl_finetune.online import run_online_loop
from rl_finetune.online_config import OnlineConfig
from tradeground.config import RunConfig
from tradeground.run_jobs import RunJob, run_job
from tradeground_base.artifacts import RUNS_DIRECTORY
from tradeground_data.market import Market


def train_online(config: OnlineConfig, out: Path | None = None, root: Path = RUNS_DIRECTORY) -> Path:
    return run_online_loop(config, _collect_run, out, root)


def _collect_run(run_values: dict[str, Any], market: Market, output_directory: Path) -> Path:
    job = RunJob.from_config(RunConfig.parse_values(run_values), market)
    return run_job(job, output_directory).folder
