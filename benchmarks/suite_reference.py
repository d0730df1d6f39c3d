"""Regenerate the suite's reference results: `python -m benchmarks.suite_reference [--tasks A,B] [--data DIR]`.

Finished jobs under `--out` are reused. A real task whose market is not under `--data` keeps its file.
"""

from pathlib import Path
from typing import Any

import typer

from playground.agents.rules import SIGNAL_RULES
from playground.config import BacktestConfig
from playground.scenario import TradingScenario
from playground.trade_gate import TradeGate
from tradeground.agent_specs import DETERMINISTIC_AGENTS
from tradeground.evaluation.suite.config import PackConfig, SuiteRunConfig
from tradeground.evaluation.suite.packing import pack_runs
from tradeground.evaluation.suite.runner import run_suite
from tradeground.evaluation.suite.task_data import find_task_market, prepare_task
from tradeground.evaluation.suite.tasks import SuiteTask, resolve_tasks
from tradeground.evaluation.suite.verification import get_reference_path
from tradeground_base.config import read_yaml
from trajectories.runs import Run

AGENTS_PATH = Path(__file__).parent / "suite_reference.yaml"


def list_rules(task: SuiteTask, data: Path, out: Path) -> list[dict[str, Any]]:
    """Return the built-in rules that apply to `task`."""
    scenario = TradingScenario(prepare_task(task, data, out).market, BacktestConfig.from_config(task.settings))
    unsupported_names = {name for name, rule in SIGNAL_RULES.items() if not rule.supports_scenario(scenario)}
    if not task.settings.is_simulated:
        unsupported_names.add("oracle")
    return [{"agent": name} for name in (*DETERMINISTIC_AGENTS, "random") if name not in unsupported_names]


def score_agent(agent_values: dict[str, Any], task: SuiteTask, data: Path, out: Path) -> Run:
    result = run_suite(SuiteRunConfig.parse_values(agent_values | {"tasks": [task.id], "data": data, "jobs": 1}), out)
    if result.failures:
        raise SystemExit(f"{task.id} failed: {result.failures}")
    ((_, run),) = result.task_runs
    print(f"{task.id} {run.name}: return {run.result['total_return']:+.2%}, t {run.result['skill_t']:.1f}", flush=True)
    return run


def write_references(tasks: str = "", data: Path = Path("markets"), out: Path = Path("runs/suite-reference")) -> None:
    learners = read_yaml(AGENTS_PATH)["learners"]
    for task in resolve_tasks(list(filter(None, tasks.split(",")))):
        if not find_task_market(task, data):
            continue
        task_directory = out / task.id
        task_learners = [learner["agent"] for learner in learners if task.name in learner["tasks"]]
        for agent_values in list_rules(task, data, task_directory):
            score_agent(agent_values, task, data, task_directory)
        for agent_values in task_learners:
            run = score_agent(agent_values, task, data, task_directory)
            if not TradeGate.from_directory(Path(run.manifest.config["agent"])).is_open:
                score_agent(agent_values | {"name": f"{run.name}-ungated", "gate": "open"}, task, data, task_directory)
        path = get_reference_path(task)
        submission = pack_runs([task_directory], PackConfig(tasks=(task.id,)), path)
        print(f"{path.name}: {len(submission.runs)} runs, {path.stat().st_size:,} bytes")


if __name__ == "__main__":
    typer.run(write_references)
