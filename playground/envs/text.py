"""A batched environment whose observations and actions are text."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from playground.engine.actions import OrderArrays
from playground.engine.episodes import EpisodeBatch, compute_boundary_returns
from playground.engine.stepping import run_steps, validate_env_device
from playground.protocol.completion import build_completion_pattern, parse_completion
from playground.protocol.config import PROMPT_VERSION, PromptConfig
from playground.protocol.instructions import PromptInstructions
from playground.protocol.observation_fields import StructuredObservation
from playground.protocol.renderer import ObservationRenderer
from playground.protocol.version_1_grammar import build_version_1_pattern
from playground.scenario import TradingScenario
from tradeground_base.array_types import Float64Array, IndexArray


@dataclass(frozen=True)
class TextObservation:
    """The input of a text agent for one decision."""

    episode: int
    step: int
    """The number of decisions made so far in the episode."""
    observation: StructuredObservation
    features: NDArray[np.float32]
    """Shape (features,)."""
    closes: Float64Array
    """Shape (assets,): the last close, or NaN before an asset's first close."""
    exposure: Float64Array
    """Shape (assets,)."""
    equity: float
    feature_labels: tuple[str, ...] = ()
    """The label in the prompt of each of `features`."""
    prompt_version: int = PROMPT_VERSION

    @property
    def observations(self) -> str:
        """The text of `observation`, as it appears in the prompt."""
        return self.observation.text


class TextEnv:
    """Steps a batch of episodes in lock step, with one completion per running episode.

    With a `device`, the ledger runs there. The state returns to the host after each step, to be rendered as text.
    """

    def __init__(self, scenario: TradingScenario, style: PromptConfig | None = None, device: Any = None) -> None:
        validate_env_device(device)
        self.scenario = scenario
        self.device = device
        self.renderer = ObservationRenderer(scenario, style or PromptConfig())
        self.instructions = PromptInstructions.from_renderer(self.renderer)
        self.action_space = self.renderer.action_space
        self.episodes = EpisodeBatch.from_scenario(scenario)
        self._uses_scenario_episodes = True

    @property
    def completion_pattern(self) -> str:
        """The grammar of a completion. It is part of a cached completion's key, so version 1 keeps its own."""
        if self.renderer.prompt_config.prompt_version == 1:
            return build_version_1_pattern(self.action_space)
        return build_completion_pattern(self.action_space)

    def reset(self, episodes: EpisodeBatch | None = None) -> list[TextObservation]:
        """Start `episodes`, by default those of the scenario, and return their first observations."""
        self.episodes = EpisodeBatch.from_scenario(self.scenario) if episodes is None else episodes
        self._uses_scenario_episodes = episodes is None
        return self.build_observations()

    def step(self, completions: Sequence[str | None]) -> tuple[list[TextObservation], Float64Array]:
        """Take one completion per running episode. None stands for a truncated completion.

        Return the observations of the episodes that continue, and each completion's return on equity. The last step
        of one of the scenario's episodes also earns the boundary return, up to the next episode's first open.
        """
        running_ids = np.flatnonzero(self.episodes.is_running)
        if isinstance(completions, str) or len(completions) != len(running_ids):
            raise ValueError(f"Expected a list of {len(running_ids)} completions, got {completions!r:.80}.")
        orders = OrderArrays.create_holds(len(self.episodes), self.scenario.asset_count)
        for episode, completion in zip(running_ids.tolist(), completions, strict=True):
            orders.place_orders(episode, parse_completion(completion, self.action_space).orders)
        rewards = run_steps(self.episodes, [orders], self.device)[:, 0]
        ended_ids = running_ids[~self.episodes.is_running[running_ids]]
        if self._uses_scenario_episodes and len(ended_ids):
            final_states = self.episodes.fork(ended_ids)
            units = final_states.positions["units"]
            boundary_returns = compute_boundary_returns(self.scenario, final_states.bars, units, final_states.equity)
            rewards[ended_ids] += (1 + rewards[ended_ids]) * boundary_returns
        return self.build_observations(), rewards[running_ids]

    def fork(self, episodes: Sequence[int] | IndexArray | None = None) -> Self:
        """Return an environment with independent copies of `episodes`, to branch from the current state."""
        clone = copy.copy(self)
        clone.episodes = self.episodes.fork(episodes)
        return clone

    def build_observations(self) -> list[TextObservation]:
        """Return the observation of each running episode."""
        running_ids = np.flatnonzero(self.episodes.is_running)
        if not len(running_ids):
            return []
        batch = self.episodes.fork(running_ids)
        columns = (
            running_ids.tolist(),
            self.scenario.count_steps(batch.bars - batch.first_bars).tolist(),
            self.renderer.build_observations(batch),
            self.scenario.feature_matrix[batch.bars],
            self.renderer.price_scale.get_closes(batch.bars),
            batch.exposure,
            batch.equity.tolist(),
        )
        constants = (self.renderer.feature_labels, self.renderer.prompt_config.prompt_version)
        return [TextObservation(*values + constants) for values in zip(*columns, strict=True)]
