"""The configs of `data fetch`, `data extract-events` and `paper`."""

import re
from typing import Annotated

from pydantic import BeforeValidator, Field

from playground.config import ExecutionConfig, PeriodConfig, UtcTimestamp
from tradeground.config import AgentConfig
from tradeground_base.config import OPERATIONAL, BaseConfig
from tradeground_data.collectors.fetching import FetchConfig, SourceConfig
from tradeground_llm.backend import GenerationConfig
from tradeground_llm.endpoint_config import EndpointConfig


class FetchCommandConfig(FetchConfig, PeriodConfig):
    start: UtcTimestamp | None = None
    """Inclusive. The default is where the source's earlier fetches began, or else 30 days before the end."""
    end: UtcTimestamp | None = None
    """Exclusive. The default is now."""


class _EventModelConfig(BaseConfig):
    model: str
    """llm:MODEL, vllm:MODEL, or openai:MODEL with --base-url."""
    period: str = "6h"
    """The period whose headlines share one prompt. A shorter one makes events available sooner, in more calls."""
    max_cost: float | None = Field(None, gt=0)
    """The cost limit of this command's model calls. The command stops before exceeding it, and can be resumed."""


class EventExtractionConfig(EndpointConfig, GenerationConfig, _EventModelConfig):
    pass


def _split_feed(feed: object) -> object:
    """Split `feed` at commas, except before a capital letter, where a comma separates Coin Metrics metrics."""
    return re.split(r",(?![A-Z])", feed) if isinstance(feed, str) else feed


class _PaperFeedConfig(SourceConfig, PeriodConfig):
    feed: Annotated[tuple[str, ...], BeforeValidator(_split_feed)]
    """Sources as in `data fetch`, separated by commas: binance:BTCUSDT, ccxt:kraken:BTC/USD, or btc with its news."""
    agent: str = Field(min_length=1)
    """A rule, llm:MODEL, vllm:MODEL, openai:MODEL, a trained agent's directory or FILE.py:CLASS."""
    seed: int = Field(0, ge=0, lt=2**31)
    """The agent's random seed."""
    interval: str | None = None
    """The bar interval. The default is the --interval that the agent was trained with, or else 1h."""
    start: UtcTimestamp | None = None
    """The open time of the first traded bar. The default is the next bar's."""
    end: Annotated[UtcTimestamp | None, OPERATIONAL] = None
    """The time at which to stop and store a run for the leaderboard. The default is to run until interrupted."""
    warm_up: int = Field(720, ge=2, le=1_000_000)
    """The number of bars of history to fetch before the start."""
    once: Annotated[bool, OPERATIONAL] = False
    """Process the bars up to the current time and exit. Use it with a scheduler such as cron."""
    poll: Annotated[float, OPERATIONAL] = Field(10.0, gt=0)
    """The maximum number of seconds between requests for the exchange's time."""


class PaperConfig(AgentConfig, ExecutionConfig, _PaperFeedConfig):
    pass
