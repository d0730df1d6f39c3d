"""The config of `tradeground train finrl`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from finrl_baseline.dqn.config import QLearningConfig
from finrl_baseline.news.signals import MergeMethod
from tradeground_base.config import COMMA_SEPARATED, BaseConfig

FINRL_KIND = "finrl"
DEFAULT_MAX_HOLDING_BARS = 1800


class FactorConfig(BaseConfig):
    """The defaults are those of the FinRL task, and are sized for a GPU."""

    heading = "The factor network"

    horizons: Annotated[tuple[Annotated[int, Field(ge=1)], ...], COMMA_SEPARATED] = Field(
        (10, 30, 60, 120, 200, 300, 500, 900), min_length=1, max_length=64
    )
    """The forecast horizons in bars. Each factor predicts the return over one of them."""
    factor_inputs: Literal["alphas", "all"] = "all"
    """alphas, or all: the alphas and the market's features, except those of news."""
    factor_share: float = Field(0.5, gt=0, lt=1)
    """The leading fraction of the training period that the factor network uses. The DQNs train on the rest."""
    factor_hidden_size: int = Field(128, ge=1, le=1024)
    """The number of units in each layer of the factor network."""
    factor_layers: int = Field(4, ge=1, le=16)
    """The number of layers in the LSTM, and in the GRU."""
    factor_epochs: int = Field(256, ge=1)
    """The number of epochs. Each samples as many bars as the factor network's training split has."""
    factor_batch_size: int = Field(256, ge=1, le=65_536)
    """The number of sequences in one update."""
    factor_window: int = Field(256, ge=1, le=4096)
    """The length of a sequence, in bars."""
    factor_warm_up: int = Field(64, ge=0)
    """The number of leading bars of a sequence that only initialize the recurrent state."""
    factor_learning_rate: float = Field(1e-3, gt=0)
    """The factor network's initial learning rate. It decays linearly to 0."""
    factor_weight_decay: float = Field(1e-4, ge=0)
    """The weight decay of the factor network's AdamW."""
    factor_largest_gradient: float = Field(2.0, gt=0)
    """The maximum gradient norm. Larger gradients are clipped."""
    factor_validations: int = Field(16, ge=1)
    """The number of checkpoints of the factor network. The best on its validation split is stored."""

    @model_validator(mode="after")
    def _validate_warmup_length(self) -> Self:
        if self.factor_warm_up >= self.factor_window:
            raise ValueError(
                f"factor_warm_up ({self.factor_warm_up}) must be less than factor_window ({self.factor_window})."
            )
        return self


class FinrlConfig(FactorConfig, QLearningConfig):
    members: Annotated[tuple[Literal["double", "d3qn", "twin"], ...], COMMA_SEPARATED] = Field(
        ("double", "d3qn", "twin"), min_length=1, max_length=32
    )
    """The DQNs that vote: any of double, d3qn and twin, repeats allowed."""
    position_size: float = Field(1.0, gt=0)
    """The size of a position, as a fraction of equity."""
    news: bool = True
    """Add the sentiment and risk signals of the news to the DQNs' inputs."""
    scorer: str | None = None
    """The scorer for unscored news, in training and in runs. It takes the values of `data score-news --scorer`."""
    merge: MergeMethod = "mean"
    """How simultaneous articles are averaged: mean, or confidence for a confidence-weighted mean."""

    hidden_size: int = Field(128, ge=1, le=4096)
    """The number of units in each dense layer."""
    hidden_layers: int = Field(3, ge=1, le=16)
    """The number of dense layers before the output layer."""
    updates: int = Field(2000, ge=1)
    """The number of gradient steps of the DQNs."""
    updates_per_step: int = Field(4, ge=1)
    """The number of updates per step of the environments."""
    episode_steps: int = Field(2370, ge=1)
    """The maximum number of decisions in a training episode."""
    batch_size: int = Field(512, ge=1, le=65_536)
    """The number of transitions per network in one update."""
    replay: Literal["none", "uniform", "prioritized"] = "uniform"
    """none, uniform or prioritized."""
    buffer_size: int = Field(500_000, ge=1, le=20_000_000)
    """The capacity of the replay buffer, in transitions."""
    learning_rate: float = Field(1e-3, gt=0)
    """The initial learning rate. It decays linearly to 0."""
    gamma: float = Field(0.995, ge=0, lt=1)
    """The discount factor per step."""
    target_update_every: int = Field(20, ge=1)
    """The number of updates between synchronizations of the target network."""

    @model_validator(mode="before")
    @classmethod
    def _set_default_max_holding(cls, values: Any) -> Any:
        """Set the default explicitly, because runs inherit only the risk limits that are set explicitly."""
        return {"max_holding": DEFAULT_MAX_HOLDING_BARS, **values}
