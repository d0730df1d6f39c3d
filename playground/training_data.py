"""The config that selects a learner's training data. By default that data excludes the test period."""

from datetime import datetime
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from playground.config import BacktestConfig, ExecutionConfig, PeriodConfig, RiskLimitsConfig, UtcTimestamp
from playground.scenario import TradingScenario, find_bar_range
from playground.splits import VALIDATION_FRACTION, TrainValidationSplit, split_train_validation
from tradeground_base.array_types import IndexArray
from tradeground_base.errors import UserError
from tradeground_base.progress import log_info
from tradeground_data.event_bars import find_event_bars
from tradeground_data.market import Market
from tradeground_data.simulator.config import MIN_TRAINING_SEED
from tradeground_data.source import MarketSource

TEST_FRACTION = 0.2
# Short episodes keep the rebased price and the profit in the range that occurs in evaluation.
EPISODE_STEPS = 48
_MIN_TRAINING_STEPS = 40


class TrainingDataConfig(MarketSource, ExecutionConfig, PeriodConfig, RiskLimitsConfig):
    """A simulated market trains on separate paths. On any other, the last 20% is held out unless `end` is set."""

    seed: int = Field(0, ge=0, lt=2**31)
    """Seeds the learner and its simulated paths."""
    simulated_bars: int = Field(40_000, ge=200)
    """The number of bars in a simulated training path."""
    validation_start: UtcTimestamp | None = None
    """The start of the validation period. The default is the last 15% of the training period."""

    focus: Literal["volatile", "events"] | None = None
    """Train only on episodes that begin just after a volatile bar, or as an event becomes known."""

    def find_episode_start_bars(self, scenario: TradingScenario) -> IndexArray | None:
        """Return the bars at which `focus` allows an episode to start, or None if it allows any bar."""
        if self.focus is None:
            return None
        # Start after the volatile bar: including it would select episodes by their own first return.
        bars = find_event_bars(scenario.market, self.focus) + (self.focus == "volatile")
        bars = bars[(bars >= scenario.first_bar) & (bars < scenario.end_bar)]
        if not len(bars):
            raise UserError(
                f"focus is {self.focus}, but the training period of {scenario.market.name} has no matching bar."
            )
        return bars

    def compute_focus_mask(self, scenario: TradingScenario) -> NDArray[np.bool_]:
        """Return, with shape (steps,), whether each decision lies in an episode that `focus` allows."""
        start_bars = self.find_episode_start_bars(scenario)
        if start_bars is None:
            return np.ones(scenario.step_count, bool)
        start_indices = np.searchsorted(start_bars, scenario.decision_bars, "right") - 1
        steps_since_start = scenario.count_steps(scenario.decision_bars - start_bars[start_indices])
        return (start_indices >= 0) & (steps_since_start < EPISODE_STEPS)

    def build_training_scenario(self) -> TradingScenario:
        """Return the scenario of the whole training period, including the part that is used for validation."""
        if self.is_simulated:
            return self._build_simulated_scenario(2 * self.seed, self.simulated_bars)
        market = self.load_market()
        end = self.end or find_test_period_start(market, self.start, None)
        scenario = TradingScenario(
            market, BacktestConfig.from_config(self, end=end), RiskLimitsConfig.from_config(self)
        )
        if scenario.step_count < _MIN_TRAINING_STEPS:
            raise UserError(
                f"The training period has {scenario.step_count} decisions. It needs at least {_MIN_TRAINING_STEPS}."
            )
        if self.end is None:
            log_info(f"Training on bars before {end:%Y-%m-%d %H:%M} UTC. Score with --start {end:%Y-%m-%dT%H:%M:%S}.")
        return scenario

    def build_split(self) -> TrainValidationSplit:
        """Return the training and validation periods. A simulated market validates on a second path."""
        if self.is_simulated and self.validation_start:
            raise UserError("validation_start does not apply to a simulated market, which validates on a second path.")
        scenario = self.build_training_scenario()
        if self.is_simulated:
            validation_bar_count = int(self.simulated_bars * VALIDATION_FRACTION)
            return TrainValidationSplit(
                scenario, self._build_simulated_scenario(2 * self.seed + 1, validation_bar_count)
            )
        # The gap is the horizon of one reward.
        training_bars, validation_bars = split_train_validation(
            range(scenario.first_bar, scenario.end_bar),
            scenario.market.clock.time,
            self.validation_start,
            gap=self.decide_every,
        )
        return TrainValidationSplit(
            scenario.replace_config(end=get_bar_open_time(scenario.market, training_bars.stop)),
            scenario.replace_config(start=get_bar_open_time(scenario.market, validation_bars.start)),
        )

    def _build_simulated_scenario(self, path_index: int, bar_count: int) -> TradingScenario:
        if self.start or self.end:
            raise UserError("start and end do not apply to a simulated training path. Set simulated_bars.")
        source = MarketSource.from_config(
            self, market=f"{self.market},seed={MIN_TRAINING_SEED + path_index},bars={bar_count}"
        )
        return TradingScenario(
            source.load_market(), BacktestConfig.from_config(self), RiskLimitsConfig.from_config(self)
        )


def find_test_period_start(market: Market, start: datetime | None, end: datetime | None) -> datetime:
    """Return the time at which the last 20% of the bars from `start` to `end` begin."""
    first_bar, end_bar = find_bar_range(market, start, end)
    test_bar_count = max(int((end_bar - first_bar) * TEST_FRACTION), 1)
    return get_bar_open_time(market, end_bar - test_bar_count)


def get_bar_open_time(market: Market, bar: int) -> datetime:
    return market.get_data_range(bar, bar + 1).start
