"""Backtest one agent on one market, and store, preview or replay the run."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from playground.agents.llm import run_text_agent
from playground.agents.oracle import compute_edge_shares
from playground.agents.rollout import AgentRunner, RolloutResult
from playground.agents.rules import SIGNAL_RULES
from playground.config import BacktestConfig, RiskLimitsConfig
from playground.engine.actions import OrderArrays
from playground.engine.backtest import run_backtest
from playground.envs.text import TextEnv
from playground.protocol.config import PromptConfig
from playground.protocol.model_fit import hash_renderer_file, read_prompt_file
from playground.protocol.renderer import ObservationRenderer
from playground.scenario import TradingScenario
from tradeground.agent_specs import ResolvedAgent, load_agent_code, resolve_agent
from tradeground.config import AgentConfig, RunConfig
from tradeground.evaluation.integrity import BoardRepricer
from tradeground.llm_agents import (
    build_llm_runner,
    build_text_agent,
    create_backend,
    estimate_usage,
    run_llm_agent,
    store_memory_bank,
)
from tradeground.paper.trader import MARKET_DIRECTORY, ORDERS_FILE, PaperTrader
from tradeground.prompt_budget import fit_run_config, load_stored_prompt_config
from tradeground_base.artifacts import RESULT_FILENAME, RUNS_DIRECTORY, ArtifactManifest, read_result
from tradeground_base.config import get_operational_keys, select_identity_values
from tradeground_base.errors import DamagedFileError, UserError
from tradeground_base.files import hash_json
from tradeground_base.output_directory import find_older_directories, open_artifact
from tradeground_base.progress import log_info
from tradeground_base.provenance import DataRange, merge_data_ranges
from tradeground_base.user_code import find_changed_file
from tradeground_base.versions import RESULTS_VERSION
from tradeground_data.feature_config import apply_feature_config
from tradeground_data.features import get_feature_names
from tradeground_data.market import Market
from tradeground_data.source import MarketSource
from tradeground_llm.completion_cache import COMPLETION_CACHE_FILE, CompletionCache
from trajectories.runs import RUN_KIND, Run, build_run_details, load_read_file_hashes, store_run
from trajectories.tables import summarize_run


@dataclass(frozen=True)
class RunJob:
    """A run config with all defaults resolved, and the scenario and the agent that it specifies."""

    config: RunConfig
    scenario: TradingScenario
    resolved_agent: ResolvedAgent
    chosen_on: tuple[DataRange, ...] = ()
    """The data on which a study selected the agent's hyperparameters."""
    variant_hash: str | None = None
    """Overrides the resolved agent's `variant_hash`, for an in-memory class."""
    extra_details: Mapping[str, Any] = field(default_factory=dict)
    """Replaces or extends the manifest's `details`, for a run of a submission."""

    @classmethod
    def from_config(
        cls, config: RunConfig, market: Market | None = None, resolved_agent: ResolvedAgent | None = None
    ) -> "RunJob":
        resolved_agent = resolved_agent or resolve_agent(config)
        sampling_defaults = {"temperature": 1.0} if config.best_of > 1 else {}
        values = {
            **resolved_agent.inherited_settings,
            **sampling_defaults,
            **config.explicit_values,
            **resolved_agent.gate_overrides,
            "name": config.name or resolved_agent.name,
        }
        values["interval"] = config.interval if config.is_simulated else values.get("interval")
        config = read_prompt_file(RunConfig.parse_values(values))
        scenario = TradingScenario(
            apply_feature_config(market, config) if market else config.load_market(seed=config.seed),
            BacktestConfig.from_config(config),
            RiskLimitsConfig.from_config(config),
        )
        return cls(
            RunConfig.from_config(config, venue=scenario.config.venue, fee=scenario.config.fee),
            scenario,
            resolved_agent,
        )

    def fit_prompt(self) -> "RunJob":
        """Return the job with its prompt fitted to its model, which may query a server."""
        model = self.resolved_agent.model
        return replace(self, config=fit_run_config(self.config, model)) if model else self

    def build_renderer(self) -> ObservationRenderer:
        renderer = ObservationRenderer(self.scenario, PromptConfig.from_config(self.config))
        # A trained model's series settings may name series that only its training market has.
        if not self.resolved_agent.training_manifest:
            renderer.labeler.validate_names()
        return renderer

    def build_runner(self, cache_path: Path | None = None, older_cache_paths: Sequence[Path] = ()) -> AgentRunner:
        if self.resolved_agent.runner:
            return self.resolved_agent.runner
        assert self.resolved_agent.model
        backend = create_backend(self.resolved_agent.model, self.config)
        config = self.fit_prompt().config
        return build_llm_runner(backend, config, self.resolved_agent.code, cache_path, older_cache_paths)


def run_job(
    job: RunJob,
    out: Path | None = None,
    root: Path = RUNS_DIRECTORY,
    store_inputs: Callable[[Path], None] | None = None,
) -> Run:
    """Resume an unfinished or damaged run, and return a finished one as it is.

    `store_inputs` adds to the run's directory the files that a replay needs.
    """
    renderer = job.build_renderer()
    # A built-in rule is cheap to run, and its decisions reveal any change to its code or to the features it reads.
    rollout = job.build_runner()(job.scenario) if job.resolved_agent.is_built_in else None
    manifest = _build_manifest(job, renderer, rollout)
    labels = [job.scenario.market.name, str(job.config.name)]

    def find_conflict(directory: Path) -> str | None:
        return _describe_changed_budget(job, directory) or _describe_changed_input(job, directory)

    with open_artifact(manifest, labels, out, root, find_conflict=find_conflict) as artifact:
        directory = artifact.directory
        if artifact.is_finished and _verify_finished_run(directory, job.scenario.market):
            log_info(f"{directory} is finished already.")
            return Run.open(directory)
        if job.resolved_agent.model:
            job = job.fit_prompt()
            renderer = job.build_renderer()
        if job.resolved_agent.runner:
            rollout = rollout or job.resolved_agent.runner(job.scenario)
        else:
            older_runs = find_older_directories(manifest, {*root.glob("*"), *directory.parent.glob("*")})
            rollout = job.build_runner(
                directory / COMPLETION_CACHE_FILE, [run / COMPLETION_CACHE_FILE for run in older_runs]
            )(job.scenario)
            store_memory_bank(job.config, directory)
        if store_inputs:
            store_inputs(directory)
        store_run(directory, rollout, renderer, manifest.trained_on)
    return Run.open(directory)


def _verify_finished_run(directory: Path, market: Market) -> bool:
    """Return whether the run is unedited. Otherwise mark it unfinished, so that it is rebuilt."""
    try:
        run = Run.open(directory)
        BoardRepricer([run], market).verify_run(run)
    except UserError as error:
        log_info(f"{error} The run will be rebuilt.")
        (directory / RESULT_FILENAME).unlink()
        return False
    return True


def hash_orders(orders: OrderArrays) -> str:
    stop_bytes = orders.stops.tobytes() if orders.has_stops else b""
    return hashlib.sha256(orders.kinds.tobytes() + orders.amounts.tobytes() + stop_bytes).hexdigest()


def _has_changed_code(job: RunJob, run_directory: Path) -> bool:
    """Return whether the in-memory code of `job` no longer reproduces the finished run from its cached completions."""
    code = job.resolved_agent.code
    if not (code.is_in_memory and (run_directory / RESULT_FILENAME).exists()):
        return False
    try:
        run = Run.open(run_directory)
        stored_texts = run.steps(["reply"])["reply"].tolist()
    except DamagedFileError:  # the run is rebuilt with the current code
        return False
    env = TextEnv(job.scenario, load_stored_prompt_config(run))
    cache = CompletionCache(run_directory / COMPLETION_CACHE_FILE, None)
    try:
        rollout = run_text_agent(env, build_text_agent(env, cache, job.config, code, run_directory=run_directory))
    except UserError:
        return True
    return [turn.reply.text for turn in rollout.turns or ()] != stored_texts


def _describe_changed_input(job: RunJob, run_directory: Path) -> str | None:
    if _has_changed_code(job, run_directory):
        return "its agent or tools now give other prompts or decisions"
    changed_path = find_changed_file(load_read_file_hashes(run_directory))
    return changed_path and f"its agent read {changed_path}, which has changed since"


def _describe_changed_budget(job: RunJob, run_directory: Path) -> str | None:
    """`context_length` is not part of a run's identity, unless it changes which lines fit in the prompt."""
    if not (job.config.context_length and job.resolved_agent.model):
        return None
    try:
        stored_omissions = (read_result(run_directory) or {}).get("omitted")
    except DamagedFileError:  # the run is rebuilt
        return None
    if (
        not stored_omissions
        or stored_omissions["lines"] == job.fit_prompt().build_renderer().count_omissions()["lines"]
    ):
        return None
    return f"its prompts had other lines than fit context_length={job.config.context_length}"


def _build_manifest(job: RunJob, renderer: ObservationRenderer, rollout: RolloutResult | None) -> ArtifactManifest:
    config = job.config
    resolved_agent = job.resolved_agent
    overrides: dict[str, Any] = {}
    if resolved_agent.model and resolved_agent.model.is_remote and "max_new_tokens" not in config.model_fields_set:
        overrides["max_new_tokens"] = None  # an endpoint's default depends on the server
    hashes = {"market": job.scenario.market.content_hash, "agent": resolved_agent.content_hash}
    hashes |= hash_renderer_file(config)
    if resolved_agent.prm_hash:
        hashes["prm"] = resolved_agent.prm_hash
    if rollout:
        hashes["decisions"] = hash_orders(rollout.orders)

    agent_keys = {*AgentConfig.model_fields, "decide_every"} - {"prm"}
    agent_values = select_identity_values(RunConfig, config.model_dump(mode="json", include=agent_keys) | overrides)
    training_manifests = [
        training for training in (resolved_agent.training_manifest, resolved_agent.prm_manifest) if training
    ]
    trial = [resolved_agent.content_hash, resolved_agent.prm_hash, resolved_agent.is_seeded and config.seed]
    details = {
        **build_run_details(renderer),
        # Runs with the same variant hash form one leaderboard entry, in which each trial hash counts once.
        "variant": hash_json([job.variant_hash or resolved_agent.variant_hash, agent_values]),
        "trial": hash_json([*trial, hashes.get("decisions")]),
        "seeds": [*(training.config.get("seed", 0) for training in training_manifests), config.seed],
        "streams": _list_observed_streams(job),
        "operation": config.model_dump(mode="json", include=get_operational_keys(RunConfig)),
        "training_results_version": resolved_agent.training_manifest.results_version
        if resolved_agent.training_manifest
        else None,
        **job.extra_details,
    }
    trained_on = merge_data_ranges(resolved_agent.trained_on, job.chosen_on)
    return ArtifactManifest.from_inputs(
        RUN_KIND, config, hashes, trained_on, details, overrides=overrides, store_operational=False
    )


def _list_observed_streams(job: RunJob) -> list[str] | None:
    """Return the streams other than bars that the agent observes, or None if it does not observe the market."""
    market = job.scenario.market
    features = job.scenario.features
    all_streams = {*market.streams, *(feature.stream for feature in features)}
    training_manifest = job.resolved_agent.training_manifest
    if job.resolved_agent.model:
        streams = all_streams if job.config.stream_tokens != 0 or job.config.tools or job.config.llm else set()
    elif rule := SIGNAL_RULES.get(job.config.agent):
        streams = {feature.stream for feature in features if feature.label == rule.feature_label}
    elif training_manifest:
        input_names = training_manifest.details.get("inputs")
        named_features = zip(get_feature_names(market, features), features, strict=True)
        streams = {feature.stream for name, feature in named_features if input_names is None or name in input_names}
        # A learner's own inputs begin with the name of their stream, as in `news risk`.
        streams |= market.streams.keys() & {name.split()[0] for name in input_names or ()}
    elif job.resolved_agent.is_seeded and job.config.agent != "random":  # a user's class receives every stream
        streams = all_streams
    else:
        return None
    return sorted(streams - {"bars"})


def preview_job(job: RunJob) -> dict[str, Any]:
    if not job.resolved_agent.model:
        raise UserError(f"--dry-run is for LLM agents, and {job.config.agent} is not one.")
    backend = create_backend(job.resolved_agent.model, job.config)
    job = job.fit_prompt()
    omissions = job.build_renderer().count_omissions()
    return estimate_usage(job.scenario, backend, job.config, job.resolved_agent.code) | {"omitted": omissions}


def replay_run(run: Run, market_path: str | None = None) -> dict[str, Any]:
    """Repeat `run`, taking an LLM's completions from its cache, and verify that every bar's return is the same."""
    try:
        return _verify_replay(run, market_path)
    except UserError as error:
        if run.manifest.is_current:
            raise
        raise UserError(
            f"{error} The run has results version {run.manifest.results_version}, and this tradeground computes "
            f"results version {RESULTS_VERSION}, which can account for the difference."
        ) from None


def _find_paper_session(run: Run) -> Path | None:
    """Return the directory with the orders and market of a paper run. Format 1 kept them only in the session's."""
    if (run.folder / ORDERS_FILE).exists():
        return run.folder
    parent = run.folder.resolve().parent
    is_session_run = not run.manifest.is_current and (parent / ORDERS_FILE).exists()
    return parent if is_session_run and Path(run.manifest.config["market"]).name == MARKET_DIRECTORY else None


def _verify_replay(run: Run, market_path: str | None) -> dict[str, Any]:
    stored_values = {key: value for key, value in run.manifest.config.items() if value is not None}
    session_directory = _find_paper_session(run)
    stored_market_path = str(session_directory / MARKET_DIRECTORY) if session_directory else stored_values["market"]
    config = RunConfig.parse_values({**stored_values, "market": market_path or stored_market_path})
    market = MarketSource.from_config(config).load_market(seed=config.seed)
    if market.content_hash != run.manifest.hashes["market"]:  # an older run ignored the extra columns of its file
        market = replace(market, streams={name: rows for name, rows in market.streams.items() if name != "columns"})
    if market.content_hash != run.manifest.hashes["market"]:
        raise UserError(f"{config.market} is not the data that {run.folder} ran on. Pass that data as --market.")
    scenario = TradingScenario(market, BacktestConfig.from_config(config), RiskLimitsConfig.from_config(config))
    if session_directory:  # live decisions are final, and the prompt of one before a gap cannot be rebuilt
        rollout = PaperTrader(session_directory).build_rollout(scenario)
    elif run.is_llm:
        env = TextEnv(scenario, load_stored_prompt_config(run))
        cache = CompletionCache(run.folder / COMPLETION_CACHE_FILE, None)
        rollout = run_llm_agent(env, cache, config, load_agent_code(config), run.folder)
    else:
        rollout = RunJob.from_config(config, market).build_runner()(scenario)
    backtest_result = run_backtest(scenario, rollout.orders)
    stored_returns = run.equity(["return"])["return"]
    returns = backtest_result.returns
    if len(returns) != len(stored_returns) or not np.allclose(returns, stored_returns, rtol=0, atol=1e-12):
        raise UserError(f"The replay differs from {run.folder}: the agent has changed, or is not deterministic.")
    return summarize_run(backtest_result, rollout, compute_edge_shares(backtest_result))
