"""The configuration of a leaderboard report. It does not affect stored runs."""

from typing import Annotated

from pydantic import Field, field_validator

from playground.config import parse_utc_timestamp
from tradeground_base.config import COMMA_SEPARATED, BaseConfig


class ReportConfig(BaseConfig):
    heading = "The report"

    risk_free: float = Field(0.0, gt=-0.5, lt=1)
    """The annual risk-free rate of the Sharpe and Sortino ratios, as a fraction."""
    trials: int | None = Field(None, ge=1, le=10**12)
    """The number of trials in the deflated Sharpe ratio. The default counts the stored runs of the period."""
    fee_sweep: Annotated[tuple[Annotated[float, Field(ge=0, lt=0.5)], ...], COMMA_SEPARATED] = Field(
        (0, 0.0002, 0.0005, 0.001, 0.002, 0.005), max_length=20
    )
    """The fee rates at which each agent's return is recomputed."""
    cutoffs: dict[str, str] = Field({})
    """NAME=DATE: the training data cutoff of an agent or model; repeatable. A date alone applies to every model."""

    @field_validator("cutoffs", mode="before")
    @classmethod
    def _normalize_cutoff_dates(cls, value: object) -> object:
        if not isinstance(value, dict):
            return value
        return {name: f"{parse_utc_timestamp(timestamp):%Y-%m-%d}" for name, timestamp in value.items()}
