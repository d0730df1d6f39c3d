"""Run an agent on suite tasks, and build the suite's leaderboard and static site."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tradeground.evaluation.board import build_boards
from tradeground.evaluation.config import ReportConfig
from tradeground.evaluation.exports import list_report_paths, validate_report_paths, write_report
from tradeground.evaluation.integrity import scan_verified_runs
from tradeground.evaluation.report import LeaderboardReport
from tradeground.evaluation.suite.config import SuiteRunConfig
from tradeground.evaluation.suite.task_data import find_task_market, prepare_task
from tradeground.evaluation.suite.tasks import SuiteTask, resolve_tasks, select_task_runs
from tradeground.evaluation.suite.verification import SUBMISSIONS_DIRECTORY, store_reference_runs
from tradeground.studies.config import StudyAgentConfig, StudyConfig
from tradeground.studies.runner import run_study
from tradeground_base.errors import UserError
from tradeground_base.progress import log_info
from trajectories.runs import Run


@dataclass(frozen=True)
class SuiteResult:
    task_runs: list[tuple[SuiteTask, Run]]
    failures: Sequence[dict[str, str]]


def run_suite(config: SuiteRunConfig, suite_directory: Path) -> SuiteResult:
    """Train the agent if it is a learner, and score it on each task. Finished jobs are skipped."""
    tasks = _select_tasks(config)
    study_values = {
        "agents": [StudyAgentConfig.from_config(config)],
        "markets": [prepare_task(task, config.data, suite_directory).values for task in tasks],
        "seeds": config.seeds,
        "jobs": config.jobs,
    }
    study_result = run_study(StudyConfig.parse_values(study_values), suite_directory / "local")
    runs = [run for board in study_result.boards for entry in board.entries for run in entry.runs]
    task_runs = select_task_runs(runs, tasks)
    for run in runs:
        if not any(run is task_run for _, task_run in task_runs):
            log_info(f"{run.folder} has other bars or costs than its task, so it cannot be packed.")
    return SuiteResult(task_runs, study_result.failures)


def _select_tasks(config: SuiteRunConfig) -> list[SuiteTask]:
    tasks = resolve_tasks(config.tasks)
    if config.tasks:
        return tasks
    selected_tasks = []
    for task in tasks:
        if config.tier == "quick" and task.tier != "quick":
            continue
        if find_task_market(task, config.data):
            selected_tasks.append(task)
        else:
            log_info(f"Skipping {task.id}, as {config.data / task.settings.market} does not exist.")
    return selected_tasks


def build_suite_report(tasks: Sequence[SuiteTask], suite_directory: Path) -> LeaderboardReport:
    """Rank the local runs, verified submissions and reference results of `tasks`."""
    suite_directory.mkdir(parents=True, exist_ok=True)
    for task in tasks:
        store_reference_runs(task, suite_directory)
    scan = scan_verified_runs([suite_directory])
    boards = [
        board
        for task in tasks
        for board in build_boards([run for _, run in select_task_runs(scan.runs, [task])], ReportConfig(), scan.runs)
    ]
    if not boards:
        raise UserError(f"No run under {suite_directory} was scored on {', '.join(task.id for task in tasks)}.")
    return LeaderboardReport(boards, unreadable=scan.unreadable)


def publish_site(tasks: Sequence[SuiteTask], suite_directory: Path, site_directory: Path) -> Path:
    """Write the leaderboard and the submissions on it as static files, and return the path of the page."""
    page_path = site_directory / "index.html"
    paths = [page_path, *list_report_paths(site_directory)[1:]]
    validate_report_paths(paths)
    report = build_suite_report(tasks, suite_directory)
    write_report(report, paths)
    runs = [run for board in report.boards for entry in board.entries for run in entry.runs]
    for directory in {run.folder.parent for run in runs if run.submission}:
        for path in directory.parent.glob(f"{directory.name}.json*"):
            (site_directory / SUBMISSIONS_DIRECTORY).mkdir(exist_ok=True)
            shutil.copyfile(path, site_directory / SUBMISSIONS_DIRECTORY / path.name)
    return page_path
