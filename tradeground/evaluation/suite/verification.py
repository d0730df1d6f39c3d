"""Verify a submission by settling its orders on local data, and store its runs for the leaderboard.

Nothing that a submission names is imported, opened or fetched.
"""

import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from playground.agents.rollout import RolloutResult
from playground.engine.actions import TARGET, OrderArrays, are_stops_in_range
from playground.engine.backtest import BacktestResult, run_backtest
from playground.metrics import compute_total_return
from playground.scenario import TradingScenario
from playground.skill import compute_skill_returns
from tradeground.agent_specs import ResolvedAgent
from tradeground.config import RunConfig
from tradeground.evaluation.suite.config import SuiteConfig
from tradeground.evaluation.suite.hindsight import describe_hindsight
from tradeground.evaluation.suite.submission import Submission, SubmittedRun, read_submission
from tradeground.evaluation.suite.task_data import PreparedTask, find_stored_market, prepare_task
from tradeground.evaluation.suite.tasks import SuiteTask, load_built_in_tasks, resolve_tasks
from tradeground.run_jobs import RunJob, run_job
from tradeground_base.errors import UserError
from tradeground_base.files import hash_files, hash_json, write_atomically
from tradeground_base.provenance import DataRange
from tradeground_base.versions import RESULTS_VERSION
from trajectories.orders import expand_order_changes
from trajectories.runs import Run

_REFERENCES_DIRECTORY = Path(__file__).parent / "references"
SUBMISSIONS_DIRECTORY = "submissions"
_BASELINE_AGENTS = ("cash", "buy-and-hold")
"""The leaderboard does not flag these agents for behaving like themselves."""


@dataclass(frozen=True)
class VerifiedSubmission:
    digest: str
    task_runs: list[tuple[SuiteTask, Run]]


def verify_submission(path: Path, config: SuiteConfig, suite_directory: Path) -> VerifiedSubmission:
    """Store the submission's runs under `suite_directory`. If any run fails, raise UserError and store none."""
    submission = read_submission(path)
    tasks = [*load_built_in_tasks(), *resolve_tasks(config.tasks)]
    try:
        task_jobs = _build_verified_jobs(submission, tasks, config.data, suite_directory, is_reference=False)
    except UserError as error:
        raise UserError(f"{path} is refused. {error}") from None
    directory = suite_directory / SUBMISSIONS_DIRECTORY / submission.digest[:16]
    task_runs = [(task, run_job(job, root=directory)) for task, job in task_jobs]
    suffix = ".json" if path.suffix == ".json" else ".json.gz"
    with write_atomically(directory.with_suffix(suffix)) as temporary_path:
        shutil.copyfile(path, temporary_path)
    return VerifiedSubmission(submission.digest, task_runs)


def get_reference_path(task: SuiteTask) -> Path:
    """Return the path of the submission that holds the reference results of a built-in task."""
    return _REFERENCES_DIRECTORY / f"{task.id}.json.gz"


def store_reference_runs(task: SuiteTask, suite_directory: Path) -> None:
    """Verify and store the task's reference results, unless they are stored already.

    Those of a real task need its rows, which `suite_directory` has once an agent was run or verified on the task.
    """
    market_path = Path() if task.settings.is_simulated else find_stored_market(task, suite_directory)
    if market_path is None or not get_reference_path(task).exists():
        return
    directory = suite_directory / "reference" / task.id
    marker_path = directory / f".{hash_files([get_reference_path(task)])[:16]}"
    if marker_path.exists():
        return
    reference = read_submission(get_reference_path(task))
    task_jobs = _build_verified_jobs(reference, load_built_in_tasks(), market_path, suite_directory, is_reference=True)
    shutil.rmtree(directory, ignore_errors=True)  # the runs of an earlier release would be listed twice
    for _, job in task_jobs:
        run_job(job, root=directory)
    marker_path.touch()


def _build_verified_jobs(
    submission: Submission, tasks: Sequence[SuiteTask], data_path: Path, suite_directory: Path, is_reference: bool
) -> list[tuple[SuiteTask, RunJob]]:
    if submission.results_version != RESULTS_VERSION:
        raise UserError(
            f"It has results version {submission.results_version}, and this tradeground computes {RESULTS_VERSION}."
        )
    tasks_by_id = {task.id: task for task in tasks}
    prepared_tasks: dict[str, PreparedTask] = {}
    task_jobs = []
    for index, run in enumerate(submission.runs):
        task = tasks_by_id.get(run.task)
        if task is None:
            raise UserError(f"Its task {run.task!r} is unknown. Pass the task's YAML file as --tasks.")
        if run.task_digest != task.digest:
            raise UserError(f"It was packed for another definition of the task {task.id}.")
        if task.id not in prepared_tasks:
            prepared_tasks[task.id] = prepare_task(task, data_path, suite_directory)
        try:
            job = _build_verified_job(run, prepared_tasks[task.id], hash_json([submission.digest, index]))
        except ValueError as error:
            raise UserError(f"The run of {run.name!r} on {task.id} with seed {run.seed} fails: {error}.") from None
        provenance = run.provenance
        stated_values = provenance.model_dump(
            mode="json", exclude={"variant", "trial", "seeds", "streams", "trained_on"}
        )
        details = {
            # The digest keeps a submission from adding its runs to the row of another's agent.
            "variant": hash_json([submission.digest, provenance.variant]),
            **provenance.model_dump(include={"trial", "seeds", "streams"}),
            "submission": {"digest": submission.digest, "task": task.id, "is_reference": is_reference, **stated_values},
        }
        task_jobs.append((task, replace(job, extra_details=details)))
    return task_jobs


def _build_verified_job(run: SubmittedRun, prepared_task: PreparedTask, content_hash: str) -> RunJob:
    """Return the job that stores `run`. Raise ValueError if its orders are invalid, mispriced or show hindsight."""
    provenance = run.provenance
    values = {
        **{key: value for key, value in prepared_task.values.items() if key in RunConfig.model_fields},
        **dict(run.risk_limits),
        "agent": provenance.agent if provenance.agent in _BASELINE_AGENTS else "submission",
        "name": run.name,
        "seed": run.seed,
        "decide_every": run.decide_every,
        "mask": provenance.is_masked,
    }
    job = RunJob.from_config(
        RunConfig.parse_values(values), prepared_task.market, ResolvedAgent(run.name, content_hash)
    )
    scenario = job.scenario
    orders = expand_order_changes(run.orders.to_table(), scenario)
    _validate_orders(orders, scenario)
    if run.thinking is not None and len(run.thinking) != scenario.step_count:
        raise ValueError(f"it has {len(run.thinking)} texts of thinking for {scenario.step_count} decisions")

    result = run_backtest(scenario, orders)
    _compare_claimed_result(run, result)
    trained_on = tuple(DataRange(**dict(data_range)) for data_range in provenance.trained_on)
    if any(data_range.leaks_into(scenario.data_range) for data_range in trained_on):
        raise ValueError("its agent was trained or tuned on the test period or a later one")
    if evidence := describe_hindsight(result, prepared_task.task.max_information_ratio):
        raise ValueError(f"it shows hindsight, as {evidence}")
    rollout = RolloutResult(orders, thinking=run.thinking)
    return replace(job, resolved_agent=replace(job.resolved_agent, runner=lambda _: rollout), chosen_on=trained_on)


def _validate_orders(orders: OrderArrays, scenario: TradingScenario) -> None:
    """Apply the ranges of the action grammar, which the ledger assumes."""
    is_target = orders.kinds == TARGET
    minimums = np.where(is_target, scenario.action_space.lowest_target, 0.0)
    maximums = np.where(is_target, scenario.action_space.highest_target, 1.0)
    is_out_of_range = (orders.amounts < minimums - 1e-9) | (orders.amounts > maximums + 1e-9)
    if is_out_of_range.any():
        raise ValueError(f"an order's amount is out of range (got {orders.amounts[is_out_of_range][0]:g})")
    for stop_loss, take_profit in np.unique(orders.stops.reshape(-1, 2), axis=0).tolist():
        if not are_stops_in_range(stop_loss, take_profit):
            raise ValueError(f"an order's stops are out of range (got {stop_loss:g} and {take_profit:g})")


def _compare_claimed_result(run: SubmittedRun, result: BacktestResult) -> None:
    computed_values = {
        "total_return": compute_total_return(result.returns),
        "skill": float(compute_skill_returns(result).sum()),
        "trades": int(np.count_nonzero(result.fills["quantity"])),
    }
    for key, claimed in run.result:
        computed = computed_values[key]
        if claimed is None or not math.isclose(claimed, computed, rel_tol=1e-6, abs_tol=1e-9):
            raise ValueError(f"it claims a {key} of {claimed}, but its orders give {computed:.9g}")
