"""Build an LLM agent from a run config, estimate its token usage, and report its invalid completions."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from playground.agents.llm import (
    TYPICAL_COMPLETION_TOKENS,
    LlmAgent,
    PromptSizes,
    TextAgent,
    estimate_prompt_sizes,
    locate_observations,
    run_text_agent,
)
from playground.agents.memory import MEMORY_BANK_FILE, MemoryAgent, MemoryBank, MemoryConfig, estimate_memory_tokens
from playground.agents.rollout import AgentRunner, RolloutResult
from playground.agents.scaffold import ScaffoldAgent
from playground.agents.time_scales import MultiTimeScaleAgent
from playground.engine.action_parser import CAUSE_DESCRIPTIONS, InvalidCause
from playground.envs.text import TextEnv
from playground.protocol.completion import format_completion
from playground.protocol.config import PromptConfig
from playground.scenario import TradingScenario
from playground.tools.results import MAX_RESULT_CHARS
from playground.tools.toolbox import Toolbox
from reward_models.best_of_n import BestOfNBackend
from tradeground.agent_code import AgentCode
from tradeground.config import RunConfig
from tradeground_base.errors import UserError
from tradeground_llm.backend import (
    ChatPrompt,
    Completion,
    CompletionBackend,
    ContextGuardBackend,
    CostLimitedBackend,
    GenerationConfig,
    ModelBackend,
    ToolSchema,
    check_context_length,
)
from tradeground_llm.completion_cache import CompletionCache, read_cached_completions
from tradeground_llm.deduplication import DeduplicatingBackend
from tradeground_llm.endpoint_config import EndpointConfig
from tradeground_llm.model_spec import ModelSpec, validate_max_cost


def create_backend(model: ModelSpec, config: RunConfig) -> ModelBackend:
    validate_max_cost(config.max_cost, model, config)
    return model.open_backend(GenerationConfig.from_config(config), EndpointConfig.from_config(config))


def run_llm_agent(
    env: TextEnv, backend: CompletionBackend, config: RunConfig, code: AgentCode, run_directory: Path | None = None
) -> RolloutResult:
    cache_path = backend.path if isinstance(backend, CompletionCache) else None
    rollout = run_text_agent(env, build_text_agent(env, backend, config, code, cache_path, run_directory))
    return replace(rollout, file_hashes=dict(code.file_hashes), tool_schemas=build_tool_schemas(env, code))


def build_tool_schemas(env: TextEnv, code: AgentCode) -> list[ToolSchema]:
    return [tool.build_schema(_get_schema_assets(env), env.renderer.labeler.mask_description) for tool in code.tools]


def _get_schema_assets(env: TextEnv) -> Sequence[str]:
    """The rows of a table change between decisions, so a tool's schema does not list them."""
    return () if env.renderer.asset_table else env.action_space.assets


def build_text_agent(
    env: TextEnv,
    backend: CompletionBackend,
    config: RunConfig,
    code: AgentCode,
    cache_path: Path | None = None,
    run_directory: Path | None = None,
) -> TextAgent:
    """Build the agent. A replay passes `run_directory`, which holds a copy of the model's memory bank."""
    toolbox = None
    if code.tools:
        toolbox = Toolbox(
            code.tools,
            _get_schema_assets(env),
            config.max_tool_calls,
            code.file_hashes,
            cache_path,
            env.renderer.labeler.mask_description,
        )
    llm_agent = LlmAgent(backend, env, config.seed, config.grammar, toolbox, allows_orders=config.gate != "closed")
    scaffold_source = code.build_scaffold_source(config.seed)
    agent: TextAgent = ScaffoldAgent(scaffold_source, llm_agent) if scaffold_source else llm_agent
    if config.merge_windows:
        if len(config.windows) < 2:
            raise UserError("--merge-windows needs at least two look-back windows, such as --windows 1h,1d,1w.")
        agent = MultiTimeScaleAgent(agent, config.windows, env.action_space)
    if config.memory:
        bank = _load_memory_bank(config, run_directory)
        agent = MemoryAgent(agent, MemoryConfig.from_config(config), env.action_space, bank.get_available_entries(env))
    return agent


def store_memory_bank(config: RunConfig, run_directory: Path) -> None:
    """Copy the model's memory bank, so that the run can be replayed after the model is moved or deleted."""
    if config.memory:
        _load_memory_bank(config).save_to_directory(run_directory)


def _load_memory_bank(config: RunConfig, run_directory: Path | None = None) -> MemoryBank:
    if run_directory and (run_directory / MEMORY_BANK_FILE).exists():
        return MemoryBank.load_from_model(str(run_directory))
    spec = config.llm or config.agent
    model = ModelSpec.parse_spec(spec)
    return MemoryBank.load_from_model(model.name if model and not model.is_remote else spec)


def build_llm_runner(
    backend: ModelBackend,
    config: RunConfig,
    code: AgentCode,
    cache_path: Path | None,
    older_cache_paths: Sequence[Path] = (),
) -> AgentRunner:
    backend_factory = build_backend_factory(backend, config, code, cache_path, older_cache_paths)

    def run_agent(scenario: TradingScenario) -> RolloutResult:
        env = TextEnv(scenario, PromptConfig.from_config(config))
        return run_llm_agent(env, backend_factory(env), config, code)

    return run_agent


def build_backend_factory(
    backend: ModelBackend,
    config: RunConfig,
    code: AgentCode,
    cache_path: Path | None,
    older_cache_paths: Sequence[Path] = (),
) -> Callable[[TextEnv], CompletionBackend]:
    """Return a function that wraps `backend` for one environment: in a budget, best-of-N and a completion cache.

    All environments share the budget. The cache is outermost, so a replay needs neither the model nor the PRM.
    """
    cached_completions = read_cached_completions(cache_path) if cache_path else {}
    budgeted_backend: CompletionBackend = backend
    if config.max_cost:
        previous_costs = (completion.cost for completion in cached_completions.values())
        budgeted_backend = CostLimitedBackend(backend, config.max_cost, previous_costs)
    if code.tools:
        budgeted_backend = ContextGuardBackend(budgeted_backend, backend)
    elif config.temperature == 0 and not _is_remote(config):
        budgeted_backend = DeduplicatingBackend(budgeted_backend)

    def wrap_backend(env: TextEnv) -> CompletionBackend:
        wrapped_backend = budgeted_backend
        if config.prm:
            from reward_models.prm import ProcessRewardModel

            prm = ProcessRewardModel(config.prm, config.device)
            wrapped_backend = BestOfNBackend(
                wrapped_backend, prm, config.best_of, env.action_space, config.search_rounds
            )
        if not cached_completions:
            max_prompt_tokens = _measure_prompts(env, backend, config, code).max_tokens
            check_context_length(max_prompt_tokens, backend.max_new_tokens, backend.get_context_length())
        return CompletionCache(cache_path, wrapped_backend, older_cache_paths) if cache_path else wrapped_backend

    return wrap_backend


def _is_remote(config: RunConfig) -> bool:
    """A server need not repeat its completion at temperature 0, and a reasoning model ignores the temperature."""
    model = ModelSpec.parse_spec(config.llm or config.agent)
    return model is not None and model.is_remote


def estimate_usage(
    scenario: TradingScenario, backend: ModelBackend, config: RunConfig, code: AgentCode
) -> dict[str, Any]:
    """Estimate the calls, tokens and cost of a run, without calling the model."""
    env = TextEnv(scenario, PromptConfig.from_config(config))
    sizes = _measure_prompts(env, backend, config, code)
    max_candidate_count = config.best_of * (config.search_rounds + 1)
    calls_per_decision = max_candidate_count * (len(config.windows) if config.merge_windows else 1)
    if code.load_scaffold:
        sizes, calls_per_decision = _measure_scaffold(env, backend, config, code)
    call_count = scenario.step_count * calls_per_decision
    prompt_tokens = call_count * sizes.mean_tokens
    max_call_count = call_count
    max_prompt_tokens = sizes.max_tokens
    if code.tools:  # each tool call may take a request of its own, and an invalid answer is requested again
        max_call_count = 2 * call_count + scenario.step_count * config.max_tool_calls
        max_prompt_tokens += config.max_tool_calls * (MAX_RESULT_CHARS + backend.max_new_tokens)
        max_prompt_tokens = min(max_prompt_tokens, backend.get_context_length() or max_prompt_tokens)
    completion_tokens = call_count * min(TYPICAL_COMPLETION_TOKENS, backend.max_new_tokens)
    return {
        "first_prompt": sizes.first_messages,
        "calls": call_count,
        **({"max_calls": max_call_count} if code.tools else {}),
        "longest_prompt_tokens": sizes.max_tokens,
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "cost": config.compute_cost(prompt_tokens, completion_tokens),
        "highest_cost": config.compute_cost(
            max_call_count * max_prompt_tokens, max_call_count * backend.max_new_tokens
        ),
    }


def _measure_prompts(env: TextEnv, backend: ModelBackend, config: RunConfig, code: AgentCode) -> PromptSizes:
    memory_tokens = estimate_memory_tokens(config.memory, config.prompt_version)
    return estimate_prompt_sizes(env, backend, memory_tokens, build_tool_schemas(env, code))


class _PlaceholderBackend:
    """Records prompts, and answers each with `Hold` after a thinking of `token_count` words."""

    def __init__(self, token_count: int) -> None:
        self.prompts: list[ChatPrompt] = []
        self._completion = Completion(format_completion(" word" * token_count, "Hold"))

    def complete_prompts(self, prompts: Sequence[ChatPrompt]) -> Iterator[dict[int, Completion]]:
        self.prompts += prompts
        yield dict.fromkeys(range(len(prompts)), self._completion)


def _measure_scaffold(
    env: TextEnv, backend: ModelBackend, config: RunConfig, code: AgentCode
) -> tuple[PromptSizes, int]:
    """Return the prompt sizes and the call count of a scaffold's first decision, with placeholder answers."""
    placeholder_backend = _PlaceholderBackend(min(TYPICAL_COMPLETION_TOKENS, backend.max_new_tokens))
    agent = build_text_agent(env, placeholder_backend, config, code)
    agent.generate_turns(locate_observations(env, env.reset()[:1]))
    prompts = placeholder_backend.prompts
    if not prompts:
        raise UserError(f"--dry-run has no prompt to show: {config.name} calls no model at its first decision.")
    token_counts = [backend.count_tokens(prompt) for prompt in prompts]
    return PromptSizes(list(prompts[0].messages), round(fmean(token_counts)), max(token_counts)), len(prompts)


def describe_invalid_completions(cause_counts: Mapping[str, int], step_count: int, config: RunConfig) -> str:
    cause = InvalidCause(max(cause_counts, key=lambda name: cause_counts[name]))
    return (
        f"{sum(cause_counts.values()):,} of {step_count:,} completions were invalid and traded nothing. "
        f"The most frequent cause is {cause} ({cause_counts[cause]:,}): {CAUSE_DESCRIPTIONS[cause]}. "
        f"{_suggest_flag(cause, config)}"
    )


def _suggest_flag(cause: InvalidCause, config: RunConfig) -> str:
    if cause == InvalidCause.CUT_OFF:
        return "Raise --max-new-tokens."
    if cause == InvalidCause.EMPTY:
        return "Raise --max-new-tokens if reasoning uses up the limit, or state the format with --prompt FILE."
    if not config.grammar:
        return "Pass --grammar, which allows only valid completions on back ends that enforce it."
    if cause == InvalidCause.OUT_OF_RANGE:
        return "State the range with --prompt FILE, or allow other targets with --venue perpetual and --leverage."
    if cause == InvalidCause.UNKNOWN_ASSET and config.mask:
        return "State the asset names with --prompt FILE, or show the tickers with --no-mask."
    return "This back end did not enforce --grammar, so state the format, with an example, in --prompt FILE."
