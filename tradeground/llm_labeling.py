"""Label data with an LLM: extract key events from a market's news, and rate the thinking of stored runs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
from pydantic import Field

from playground.protocol.event_extraction import extract_key_events, merge_extracted_events
from tradeground.agent_specs import resolve_agent
from tradeground.config import RunConfig
from tradeground.evaluation.reasoning_metrics import judge_runs
from tradeground.live_config import EventExtractionConfig
from tradeground.llm_agents import create_backend
from tradeground_base.config import OPERATIONAL, dump_identity_values
from tradeground_base.errors import UserError
from tradeground_base.files import hash_json
from tradeground_data.bars import parse_interval
from tradeground_data.store import read_stream, rewrite_stream
from tradeground_llm.backend import CostLimitedBackend, GenerationConfig
from tradeground_llm.completion_cache import CompletionCache
from tradeground_llm.endpoint_config import EndpointConfig
from tradeground_llm.model_spec import describe_spec_formats
from trajectories.runs import Run


def add_extracted_events(directory: Path, config: EventExtractionConfig) -> dict[str, Any]:
    """Add model-labelled events to the market in `directory`, and return their counts.

    Completions are cached in `directory`, so a repeated call sends only new headlines.
    """
    run_config = RunConfig.from_config(config, market=str(directory), agent=config.model)
    resolved_agent = resolve_agent(run_config)
    if not resolved_agent.model:
        raise UserError(f"--model {config.model} is not an LLM. Use {describe_spec_formats()}.")
    if (news := read_stream(directory, "news")) is None:
        raise UserError(
            f"{directory} is not a market directory with news. Add news with `data fetch` or `data import`."
        )
    period = pd.Timedelta(parse_interval(config.period))
    backend = create_backend(resolved_agent.model, run_config)
    identity = [resolved_agent.content_hash, config.temperature, config.max_new_tokens, config.extra_body]
    identity += resolved_agent.model.get_server_identity(config)
    budgeted_backend = CostLimitedBackend(backend, config.max_cost) if config.max_cost else backend
    cache = CompletionCache(directory / f".events-{hash_json(identity)[:12]}.sqlite", budgeted_backend)
    extraction = extract_key_events(news, cache, config.model, period)
    if extraction.unparsable_count == extraction.prompt_count:
        raise UserError(f"None of the model's {extraction.prompt_count} completions can be parsed. Try a larger model.")
    rewrite_stream(directory, "events", lambda stored_events: merge_extracted_events(stored_events, extraction.events))
    return {
        "model_labelled_events": len(extraction.events),
        "prompts": extraction.prompt_count,
        "unreadable_replies": extraction.unparsable_count,
    }


# The name of a judge's completion cache is a hash of its config. It includes these keys even at their defaults.
_ALWAYS_HASHED_KEYS = {
    "temperature",
    "max_new_tokens",
    "grammar",
    "dtype",
    "base_url",
    "input_price",
    "cached_input_price",
    "output_price",
    "extra_body",
}


class JudgeConfig(EndpointConfig, GenerationConfig):
    judge: str = Field(min_length=1)
    """llm:MODEL, vllm:MODEL or openai:MODEL."""
    samples: int = Field(50, ge=1, le=100_000)
    """The number of decisions to rate in each run."""
    max_cost: Annotated[float | None, OPERATIONAL] = Field(None, gt=0)
    """The cost limit of this command's model calls. The command stops before exceeding it, and can be resumed."""


def judge_thinking(runs: Sequence[Run], config: JudgeConfig) -> list[dict[str, Any]]:
    run_config = RunConfig.from_config(config, market="none", agent=config.judge)
    judge = resolve_agent(run_config)
    if not judge.model:
        raise UserError(f"The judge must be an LLM, such as openai:MODEL, and {config.judge} is not one.")
    backend = create_backend(judge.model, run_config)
    identity_values = dump_identity_values(config) | config.model_dump(mode="json", include=_ALWAYS_HASHED_KEYS)
    identity_values.pop("samples", None)
    identity_values.pop("judge")
    budgeted_backend = CostLimitedBackend(backend, config.max_cost) if config.max_cost else backend
    return judge_runs(runs, budgeted_backend, judge.name, [judge.content_hash, identity_values], config.samples)
