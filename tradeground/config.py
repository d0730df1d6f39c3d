"""The config of a run. Each field is a flag of `tradeground run`, a key of a study and a Python keyword argument."""

from typing import Annotated, Literal

from pydantic import Field

from playground.agents.memory import MemoryConfig
from playground.config import BacktestConfig, RiskLimitsConfig
from playground.protocol.config import PromptFileConfig
from playground.tools.config import ToolConfig
from reward_models.best_of_n import BestOfNConfig
from tradeground_base.config import OPERATIONAL
from tradeground_data.feature_config import FeatureConfig
from tradeground_data.source import MarketSource
from tradeground_llm.backend import GenerationConfig
from tradeground_llm.endpoint_config import EndpointConfig


class AgentConfig(
    EndpointConfig,
    BestOfNConfig,
    ToolConfig,
    MemoryConfig,
    GenerationConfig,
    PromptFileConfig,
    FeatureConfig,
    RiskLimitsConfig,
):
    """The fields that can differ between the agents of one leaderboard."""

    llm: str | None = Field(None, min_length=1)
    """The model that a Python agent calls: llm:MODEL, vllm:MODEL, openai:MODEL or a fine-tuned model's directory."""
    gate: Literal["auto", "open", "closed"] = "auto"
    """A trained agent's trade gate: auto (as its training decided), open, or closed, with which it places no order."""
    merge_windows: bool = False
    """Request one decision for each look-back window of --windows, and merge them."""
    max_cost: Annotated[float | None, OPERATIONAL] = Field(None, gt=0)
    """The cost limit of the run's model calls. The run stops before exceeding it, and can be resumed."""
    name: str | None = Field(None, min_length=1, max_length=100)
    """The agent's name on the leaderboard."""


class _RunTargetConfig(MarketSource):
    market: str = Field(min_length=1)
    """A file of bars or book snapshots, a market directory, sim:PRESET or sample:NAME."""
    agent: str = Field(min_length=1)
    """A rule, oracle, actions:FILE, llm:MODEL, vllm:MODEL, openai:MODEL, a trained agent's path or FILE.py:CLASS."""
    seed: int = Field(0, ge=0, lt=2**31)
    """The agent's random seed. It also seeds a simulated market whose spec has no seed."""


class RunConfig(AgentConfig, BacktestConfig, _RunTargetConfig):
    pass
