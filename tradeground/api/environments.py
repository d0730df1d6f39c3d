"""Load markets and create environments."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import gymnasium

from playground.config import BacktestConfig, RiskLimitsConfig
from playground.envs.chat import ChatEnv
from playground.envs.numeric import StopPairs
from playground.envs.single import TradingEnv
from playground.envs.text import TextEnv
from playground.envs.vector import VectorEnv
from playground.protocol.config import PromptConfig
from playground.protocol.model_fit import read_prompt_file
from playground.scenario import TradingScenario
from tradeground.api.dataframes import MarketInput, convert_dataframes
from tradeground.env_config import ChatEnvConfig, EnvConfig, TextEnvConfig
from tradeground.env_registry import CHAT_ENV_ID
from tradeground_base.errors import UserError
from tradeground_data.market import Market
from tradeground_data.source import MarketSource

if TYPE_CHECKING:
    from playground.envs.device import DeviceEnv


def load_market(market: MarketInput, **settings: Any) -> Market:
    with convert_dataframes({"market": market, **settings}) as values:
        return MarketSource.parse_values(values).load_market()


def make_env(
    market: MarketInput,
    episode_steps: int | None = None,
    targets: Sequence[float] | None = None,
    stops: StopPairs | None = None,
    **settings: Any,
) -> TradingEnv:
    _, scenario = _load_scenario(EnvConfig, market, settings)
    return TradingEnv(scenario, episode_steps, targets, stops)


def make_vector_env(
    market: MarketInput,
    num_envs: int,
    episode_steps: int | None = None,
    targets: Sequence[float] | None = None,
    device: Any = None,
    stops: StopPairs | None = None,
    **settings: Any,
) -> VectorEnv:
    _, scenario = _load_scenario(EnvConfig, market, settings)
    return VectorEnv(scenario, num_envs, episode_steps, targets, device, stops=stops)


def make_device_env(
    market: MarketInput,
    num_envs: int,
    episode_steps: int | None = None,
    targets: Sequence[float] | None = None,
    device: Any = "cuda",
    stops: StopPairs | None = None,
    **settings: Any,
) -> "DeviceEnv":
    from playground.envs.device import DeviceEnv

    _, scenario = _load_scenario(EnvConfig, market, settings)
    return DeviceEnv(scenario, num_envs, episode_steps, targets, device, stops=stops)


def make_text_env(market: MarketInput, device: Any = None, **settings: Any) -> TextEnv:
    config, scenario = _load_scenario(TextEnvConfig, market, settings)
    return TextEnv(scenario, PromptConfig.from_config(config), device)


def make_chat_env(market: MarketInput, episode_steps: int | None = None, **settings: Any) -> ChatEnv:
    """Return the Gymnasium environment `tradeground/Chat-v0`, with its spec and without wrappers."""
    return cast(ChatEnv, gymnasium.make(CHAT_ENV_ID, market=market, episode_steps=episode_steps, **settings).unwrapped)


def build_chat_env(market: MarketInput = "sim:easy", **settings: Any) -> ChatEnv:
    """The entry point that `gymnasium.make` calls."""
    config, scenario = _load_scenario(ChatEnvConfig, market, settings)
    if config.episodes != 1:
        raise UserError(f"episodes does not apply to a chat environment (got {config.episodes}). Set episode_steps.")
    return ChatEnv(TextEnv(scenario, PromptConfig.from_config(read_prompt_file(config))), config.episode_steps)


def _load_scenario[ConfigT: EnvConfig](
    config_class: type[ConfigT], market: MarketInput, settings: dict[str, Any]
) -> tuple[ConfigT, TradingScenario]:
    with convert_dataframes({"market": market, **settings}) as values:
        config = config_class.parse_values(values)
        backtest_config = BacktestConfig.from_config(config)
        return config, TradingScenario(config.load_market(), backtest_config, RiskLimitsConfig.from_config(config))
