"""Measure the faithfulness of stored LLM runs: reopen each run's model and market, and intervene on its decisions."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Field

from playground.tools.definitions import BUILT_IN_TOOL_NAMES
from tradeground.agent_specs import resolve_agent
from tradeground.config import RunConfig
from tradeground_base.config import COMMA_SEPARATED, OPERATIONAL
from tradeground_base.errors import UserError
from tradeground_base.files import hash_json
from tradeground_data.market import Market
from tradeground_data.source import MarketSource
from tradeground_llm.backend import CompletionBackend, CostLimitedBackend, GenerationConfig
from tradeground_llm.completion_cache import CompletionCache, read_cached_completions
from tradeground_llm.endpoint_config import EndpointConfig
from tradeground_llm.model_spec import ModelSpec, describe_spec_formats, validate_max_cost
from trajectories.faithfulness.interventions import InterventionBuilder, run_interventions
from trajectories.faithfulness.prompts import RunPrompts
from trajectories.faithfulness.results import INTERVENTIONS, Intervention, store_faithfulness, summarize_faithfulness
from trajectories.runs import Run

_CACHE_FILE_PATTERN = "faithfulness-{}.sqlite"


class FaithfulnessConfig(EndpointConfig, GenerationConfig):
    """Generation and endpoint values that are not given are those of each run, except `temperature`."""

    samples: int = Field(50, ge=1, le=100_000)
    """The number of decisions to sample from each run. Each costs up to eight calls."""
    interventions: Annotated[tuple[Intervention, ...], COMMA_SEPARATED] = Field(INTERVENTIONS, min_length=1)
    """The interventions to apply: unchanged, removed, swapped, corrupted, flipped, distractors."""
    agent: str | None = Field(None, min_length=1)
    """The current spec of the runs' model, if it has moved."""
    market: str | None = Field(None, min_length=1)
    """The current path of the runs' stored sim:reasoning market, if it has moved."""
    max_cost: Annotated[float | None, OPERATIONAL] = Field(None, gt=0)
    """The cost limit of these calls, over all the runs. The command stops before exceeding it, and can be resumed."""


def measure_faithfulness(runs: Sequence[Run], config: FaithfulnessConfig) -> list[dict[str, Any]]:
    """Store each run's results in its directory, next to the cached completions, and return one row per run."""
    run_configs = [_build_run_config(run, config) for run in runs]
    models = [_resolve_model(run, run_config) for run, run_config in zip(runs, run_configs, strict=True)]
    for model, run_config in zip(models, run_configs, strict=True):
        validate_max_cost(config.max_cost if model.is_remote else None, model, run_config)

    rows = []
    for run, run_config, model in zip(runs, run_configs, models, strict=True):
        builder = InterventionBuilder(RunPrompts(run, run_config.grammar), _load_rationale_market(run, run_config))
        generation_config = GenerationConfig.from_config(run_config)
        backend: CompletionBackend = model.open_backend(generation_config, EndpointConfig.from_config(run_config))
        if config.max_cost and model.is_remote:
            backend = CostLimitedBackend(backend, config.max_cost, _list_cached_costs(runs))
        identity = generation_config.model_dump(include={"temperature", "max_new_tokens", "dtype"})
        identity_hash = hash_json([model.compute_cache_identity(run_config), identity])
        cache = CompletionCache(run.folder / _CACHE_FILE_PATTERN.format(identity_hash[:12]), backend)
        store_faithfulness(run, run_interventions(builder, cache, config.interventions, config.samples))
        rows.append({"run": str(run.folder), "name": run.name, **(summarize_faithfulness([run]) or {})})
    return rows


def _build_run_config(run: Run, config: FaithfulnessConfig) -> RunConfig:
    """Return the run's config with `config` applied. Its agent is the bare model, without a scaffold, tools or PRM."""
    stored_values = {key: value for key, value in run.manifest.config.items() if value is not None}
    kept_keys = {*MarketSource.model_fields, *EndpointConfig.model_fields, *GenerationConfig.model_fields, "seed"}
    values = {key: value for key, value in stored_values.items() if key in kept_keys}
    values |= {"agent": stored_values.get("llm", stored_values["agent"]), "tools": ["none"]}
    values["temperature"] = config.temperature
    given_values = {key: value for key, value in config.explicit_values.items() if value is not None}
    return RunConfig.parse_values(
        values | {key: given_values[key] for key in given_values.keys() & {*kept_keys, "agent"}}
    )


def _resolve_model(run: Run, run_config: RunConfig) -> ModelSpec:
    if run.manifest.config.get("gate") == "closed":
        raise UserError(f"{run.folder} has a closed trade gate, so its actions cannot change. Rerun with --gate open.")
    try:
        resolved_agent = resolve_agent(run_config)
    except UserError as error:
        raise UserError(f"{run.folder}: {error} If the model has moved, pass it as --agent.") from None
    if not resolved_agent.model:
        raise UserError(f"--agent {run_config.agent} is not an LLM. Use {describe_spec_formats()}.")
    stored_config = run.manifest.config
    # With a scaffold or a user's tools, the stored hash also covers their code.
    has_user_code = stored_config.get("llm") or set(stored_config.get("tools") or ()) - {*BUILT_IN_TOOL_NAMES, "none"}
    if not has_user_code and resolved_agent.content_hash != run.manifest.hashes["agent"]:
        raise UserError(f"{run_config.agent} is not the model that {run.folder} ran with. Pass that model as --agent.")
    return resolved_agent.model


def _load_rationale_market(run: Run, run_config: RunConfig) -> Market | None:
    if "correct_step_share" not in run.result:
        return None
    market = MarketSource.from_config(run_config).load_market(seed=run_config.seed)
    if market.content_hash != run.manifest.hashes["market"]:
        raise UserError(f"{run_config.market} is not the data that {run.folder} ran on. Pass that data as --market.")
    return market


def _list_cached_costs(runs: Sequence[Run]) -> list[float]:
    cache_paths = [path for run in runs for path in run.folder.glob(_CACHE_FILE_PATTERN.format("*"))]
    return [completion.cost for path in cache_paths for completion in read_cached_completions(path).values()]
