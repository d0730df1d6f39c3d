"""Sample the states from which a round's episodes start."""

import numpy as np

from playground.engine.actions import OrderArrays
from playground.engine.episodes import EpisodeBatch
from playground.engine.stepping import run_steps
from playground.envs.numeric import resolve_targets
from playground.scenario import TradingScenario
from playground.training_data import EPISODE_STEPS
from rl_finetune.config import RlConfig
from tradeground_base.array_types import Float64Array, IndexArray
from tradeground_base.errors import UserError

# A fraction of the mean move size, added to every priority. It bounds the importance weights at 5.
_PRIORITY_OFFSET = 0.25


class StartStateSampler:
    """Importance-samples start bars by the size of the next price move, stratified by its direction.

    Small moves give little gradient, and a batch of mostly rising prices teaches only to buy. The importance weights
    make a weighted mean unbiased for uniform starts. docs/rl.md has the equations.
    """

    def __init__(self, scenario: TradingScenario, config: RlConfig) -> None:
        decide_every = scenario.config.decide_every
        self.scenario = scenario
        self.device = config.env_device
        self.episode_bars = config.turn_count * decide_every
        horizon_bars = config.reward_horizon.horizon * decide_every
        focus_bars = config.find_episode_start_bars(scenario)
        bars = np.arange(scenario.first_bar, scenario.end_bar) if focus_bars is None else focus_bars
        required_bars = self.episode_bars - decide_every + horizon_bars
        bars = bars[bars + required_bars <= scenario.end_bar]
        if not len(bars):
            raise UserError(
                f"The training period is too short: no start is followed by the {required_bars} bars that an episode "
                f"needs. Lower episode_steps ({config.episode_steps}) or horizon ({config.horizon})."
            )

        move_sizes = np.zeros(len(bars))
        net_moves = np.zeros(len(bars))
        for offset in range(0, self.episode_bars, decide_every):
            closes = scenario.adjusted_close[bars + offset + horizon_bars - 1]
            returns = np.nan_to_num(closes / scenario.adjusted_open[bars + offset] - 1)  # (bars, assets)
            move_sizes += np.abs(returns).sum(axis=1)
            net_moves += returns.sum(axis=1)
        self.is_prioritized = config.prioritise and bool(move_sizes.any())
        priorities = move_sizes + _PRIORITY_OFFSET * move_sizes.mean() if self.is_prioritized else np.ones(len(bars))
        order = np.argsort(net_moves / priorities, kind="stable")
        self.bars = bars[order]
        self.weights = priorities.mean() / priorities[order]
        self._cumulative_probabilities = np.cumsum(priorities[order]) / priorities.sum()

    def sample_states(self, count: int, rng: np.random.Generator) -> tuple[EpisodeBatch, Float64Array]:
        """Return `count` episodes at their first decision, and their importance weights, shape (count,)."""
        quantiles = (np.arange(count) + rng.random(count)) / count if self.is_prioritized else rng.random(count)
        indices = np.searchsorted(self._cumulative_probabilities, quantiles).clip(max=len(self.bars) - 1)
        return self._run_burn_in(self.bars[indices], rng), self.weights[indices]

    def _run_burn_in(self, bars: IndexArray, rng: np.random.Generator) -> EpisodeBatch:
        """Trade random targets up to `bars`, so that prompts show profits and positions as in a long episode."""
        scenario = self.scenario
        targets = resolve_targets(scenario)
        decide_every = scenario.config.decide_every
        burn_in_steps = np.minimum(
            rng.integers(EPISODE_STEPS, size=len(bars)), (bars - scenario.first_bar) // decide_every
        )
        episodes = EpisodeBatch.from_scenario(scenario, bars - burn_in_steps * decide_every, bars + self.episode_bars)
        # Adjacent strata have similar moves, so they get different final targets. Shape (episodes, assets).
        final_indices = np.arange(len(bars))[:, None] + rng.integers(len(targets), size=scenario.asset_count)
        episodes.accounts["end"] = bars
        for step in range(burn_in_steps.max()):
            remaining_steps = (burn_in_steps - step)[:, None]
            random_indices = rng.integers(len(targets), size=final_indices.shape)
            target_indices = np.where(remaining_steps == 1, final_indices, random_indices) % len(targets)
            orders = OrderArrays.from_targets(np.where(remaining_steps > 0, targets[target_indices], np.nan))
            run_steps(episodes, [orders], self.device)
        episodes.accounts["end"] = bars + self.episode_bars
        return episodes
