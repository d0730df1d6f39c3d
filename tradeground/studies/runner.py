"""Plan and run a study's jobs, and rank the results. Each job has its own directory, and is resumable."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tradeground.evaluation.board import Leaderboard
from tradeground.evaluation.config import ReportConfig
from tradeground.evaluation.entries import LeaderboardEntry
from tradeground.evaluation.exports import list_report_paths, validate_report_paths, write_report
from tradeground.evaluation.report import LeaderboardReport
from tradeground.learners import LEARNERS
from tradeground.studies.config import StudyAgentConfig, StudyConfig, StudyMarketConfig
from tradeground.studies.jobs import StudyJob, StudyPeriod, build_validation_period, split_into_folds
from tradeground.studies.workers import JobExecutor, JobFailure, count_usable_cores, run_in_processes
from tradeground_base.artifacts import RUNS_DIRECTORY
from tradeground_base.errors import UserError
from tradeground_base.progress import record_messages
from tradeground_data.source import MarketSource
from trajectories.runs import Run, load_finished_runs

_MAX_DEFAULT_PROCESSES = 8


@dataclass(frozen=True, kw_only=True)
class StudyResult(LeaderboardReport):
    """A report with one leaderboard for each market, on which the folds are concatenated."""

    page: Path

    @property
    def board(self) -> Leaderboard:
        if len(self.boards) > 1:
            raise UserError(f"This study has {len(self.boards)} boards, one for each market. Use `boards`.")
        return self.boards[0]

    def to_json(self) -> dict[str, Any]:
        report = super().to_json()
        boards = report["boards"]
        agents = [{**agent, "market": board["market"]} for board in boards for agent in board["agents"]]
        single_board = boards[0] if len(boards) == 1 else {}
        return {**report, **single_board, "agents": agents, "page": str(self.page)}


@dataclass(frozen=True)
class _JobGroup:
    """The jobs of one agent with one hyperparameter combination on one period: one job for each seed."""

    hyperparameters: dict[str, Any]
    jobs: list[StudyJob]
    runs: dict[int, Run] = field(default_factory=dict)
    """The successful runs, by seed."""


@dataclass
class _FoldPlan:
    """The jobs of one agent on one fold."""

    test_groups: list[_JobGroup]
    """One group for each hyperparameter combination. Only the selected group is run."""
    validation_groups: list[_JobGroup]
    selected_group: _JobGroup | None = None


_MarketPlan = list[list[_FoldPlan]]
"""Indexed by agent and fold."""


def run_study(study: StudyConfig, output_directory: Path) -> StudyResult:
    report_paths = list_report_paths(output_directory)
    validate_report_paths(report_paths)
    # Planning validates every config, so an error in the last agent is reported before the first is trained.
    planner = _StudyPlanner(study, output_directory)
    market_plans = [planner.plan_market(market_config) for market_config in study.market_configs]
    # Order by fold, then by agent: an agent's folds can share a training, and adjacent jobs would wait for its lock.
    fold_plans: list[_FoldPlan] = []
    for market_plan in market_plans:
        for plans_of_fold in zip(*market_plan, strict=True):
            fold_plans += plans_of_fold

    with _open_executor(study, planner.has_llm) as executor:
        output_directory.mkdir(parents=True, exist_ok=True)
        failures = _run_job_groups([group for plan in fold_plans for group in plan.validation_groups], executor)
        choices = [choice for plan in fold_plans if (choice := _select_hyperparameters(plan, study.choose_by))]
        failures += _run_job_groups([plan.selected_group for plan in fold_plans if plan.selected_group], executor)

    all_runs = load_finished_runs([output_directory])
    boards = []
    for market_plan in market_plans:
        if entries := _build_entries(study, market_plan):
            boards.append(Leaderboard.from_entries(entries, ReportConfig.from_config(study), all_runs))
    if not boards:
        raise UserError(f"No agent finished. {failures[0]['job']}: {failures[0]['error']}")
    result = StudyResult(boards, choices, failures, page=report_paths[0])
    write_report(result, report_paths)
    return result


def build_default_directory(study_name: str, study: StudyConfig) -> Path:
    first_market, *other_markets = study.market_configs
    stem = Path(first_market.market).name.split(".")[0].split(",")[0]
    market_label = "".join(character if character.isalnum() else "-" for character in stem)
    suffix = "-and-others" if other_markets else ""
    return RUNS_DIRECTORY / f"{study_name}-{market_label}{suffix}"


class _StudyPlanner:
    def __init__(self, study: StudyConfig, output_directory: Path) -> None:
        self.study = study
        self.output_directory = output_directory
        self.has_llm = False
        self._reader_messages: tuple[str, ...] = ()

    def plan_market(self, config: StudyMarketConfig) -> _MarketPlan:
        with record_messages() as messages:
            market = config.load_market()
        self._reader_messages = tuple(messages)
        agents = self.study.agents
        has_tuning = any(agent.tune for agent in agents)
        has_training = any(agent.training_values_by_learner for agent in agents)
        folds = split_into_folds(config, market, has_tuning or has_training)
        validation_periods = [build_validation_period(fold, market) for fold in folds] if has_tuning else []
        validation_hash = market.content_hash
        if validation_periods and config.is_simulated:
            validation_source = MarketSource.from_config(config, market=validation_periods[0].market_spec)
            validation_hash = validation_source.load_market().content_hash

        market_plan = []
        for agent in agents:
            test_groups = self._build_job_groups(agent, folds, market.content_hash, "runs")
            validation_groups: list[list[_JobGroup]] = [[] for _ in folds]
            if agent.tune:
                validation_groups = self._build_job_groups(agent, validation_periods, validation_hash, "validation")
            market_plan.append(list(map(_FoldPlan, test_groups, validation_groups)))
        return market_plan

    def _build_job_groups(
        self, agent: StudyAgentConfig, periods: Sequence[StudyPeriod], market_hash: str, runs_subdirectory: str
    ) -> list[list[_JobGroup]]:
        """Return the groups, indexed by period and hyperparameter combination."""
        templates = []
        is_seeded = False
        for hyperparameters in agent.hyperparameter_grid:
            candidate = agent.apply_hyperparameters(hyperparameters)
            job = StudyJob(
                agent=candidate,
                period=periods[0],
                seed=self.study.seeds[0],
                market_hash=market_hash,
                directory=self.output_directory,
                runs_subdirectory=runs_subdirectory,
                cpus=candidate.cpus,
                reader_messages=self._reader_messages,
            )
            resolved_agent = job.validate_configs()
            has_training = bool(candidate.training_values_by_learner)
            is_seeded |= resolved_agent is None or resolved_agent.is_seeded or has_training
            self.has_llm |= (
                bool(resolved_agent.model) if resolved_agent else not LEARNERS[str(candidate.train)].load_name
            )
            has_local_model = bool(resolved_agent and resolved_agent.model and not resolved_agent.model.is_remote)
            default_gpus = self.study.gpus if has_training or has_local_model else 0.0
            gpus = default_gpus if candidate.gpus is None else candidate.gpus
            templates.append((hyperparameters, replace(job, gpus=gpus)))

        seeds = self.study.seeds[: agent.most_seeds if is_seeded else 1]
        return [
            [
                _JobGroup(hyperparameters, [replace(job, period=period, seed=seed) for seed in seeds])
                for hyperparameters, job in templates
            ]
            for period in periods
        ]


@contextmanager
def _open_executor(study: StudyConfig, has_llm: bool) -> Iterator[JobExecutor]:
    if study.ray:
        from tradeground.studies.ray_workers import connect_to_cluster, run_on_cluster

        with connect_to_cluster(study.ray):
            yield run_on_cluster
    else:
        # A local language model uses every core, and an endpoint's concurrency limit applies to each job.
        default_process_count = 1 if has_llm else min(count_usable_cores(), _MAX_DEFAULT_PROCESSES)
        yield partial(run_in_processes, process_count=study.jobs or default_process_count)


def _run_job_groups(groups: Sequence[_JobGroup], executor: JobExecutor) -> list[dict[str, str]]:
    """Run the jobs, store the successful runs in their groups, and return the failures."""
    # The folds of a simulated market share validation jobs, and two processes must not open one directory.
    unique_jobs = {repr(job): job for group in groups for job in group.jobs}
    outcomes = dict(zip(unique_jobs, executor(list(unique_jobs.values())), strict=True))
    for group in groups:
        for job in group.jobs:
            outcome = outcomes[repr(job)]
            if isinstance(outcome, Path):
                group.runs[job.seed] = Run.open(outcome)
    return [
        {"job": unique_jobs[key].label, "error": outcome.error}
        for key, outcome in outcomes.items()
        if isinstance(outcome, JobFailure)
    ]


def _select_hyperparameters(plan: _FoldPlan, metric: str) -> dict[str, Any] | None:
    """Set `plan.selected_group`, and return a record of the selection if there was tuning.

    The highest mean validation `metric` wins, and the first group wins a tie. A group with a failed seed is excluded.
    """
    if not plan.validation_groups:
        plan.selected_group = plan.test_groups[0]
        return None
    scores = {
        index: float(np.mean([run.result[metric] or 0.0 for run in group.runs.values()]))
        for index, group in enumerate(plan.validation_groups)
        if len(group.runs) == len(group.jobs)
    }
    if not scores:
        return None
    best_index = max(scores, key=scores.__getitem__)
    validation_run = next(iter(plan.validation_groups[best_index].runs.values()))
    test_group = plan.test_groups[best_index]
    test_jobs = [replace(job, chosen_on=(validation_run.span,)) for job in test_group.jobs]
    plan.selected_group = _JobGroup(test_group.hyperparameters, test_jobs)
    return {
        "agent": test_jobs[0].agent.label,
        "period": test_jobs[0].period.label,
        "chosen": test_group.hyperparameters,
        "validation": [
            {"settings": plan.validation_groups[index].hyperparameters, metric: score}
            for index, score in scores.items()
        ],
    }


def _build_entries(study: StudyConfig, market_plan: _MarketPlan) -> list[LeaderboardEntry]:
    """Return each agent's leaderboard entry, from the seeds that finished every fold."""
    finished_agents = []
    for agent, fold_plans in zip(study.agents, market_plan, strict=True):
        runs_by_fold = [plan.selected_group.runs if plan.selected_group else {} for plan in fold_plans]
        finished_seeds = [seed for seed in study.seeds if all(seed in runs for runs in runs_by_fold)]
        runs_by_seed = [[runs[seed] for runs in runs_by_fold] for seed in finished_seeds]
        if runs_by_seed:
            finished_agents.append((agent.label, runs_by_seed[0][0].name, runs_by_seed))
    name_counts = Counter(name for _, name, _ in finished_agents)
    return [LeaderboardEntry(name if name_counts[name] == 1 else label, runs) for label, name, runs in finished_agents]
