"""Find bars to emphasize in training: those with a large return or a volume spike, and those that follow an event."""

from typing import Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tradeground_base.array_types import Float64Array
from tradeground_data.bars import Bars, convert_to_time_array
from tradeground_data.market import Market

LARGE_MOVE_RATIO = 4.0
VOLUME_SPIKE_RATIO = 5.0
_ROLLING_WINDOW_BARS = 200
_MIN_ROLLING_BARS = 20


def compute_bar_anomalies(bars: Bars) -> pd.DataFrame:
    """Return one row per bar, with these columns.

    `change`: the simple return.
    `move`: the absolute log return, divided by the root mean square of the preceding log returns.
    `volume`: the volume, divided by the mean of the preceding volumes.
    `volatile`: whether either ratio exceeds its threshold.
    """
    log_returns = np.diff(np.log(bars.close), prepend=np.nan)
    move_ratios = np.abs(log_returns) / np.sqrt(_compute_lagged_mean(log_returns**2))
    volume_ratios = bars.volume / _compute_lagged_mean(bars.volume)
    is_volatile = (move_ratios > LARGE_MOVE_RATIO) | (volume_ratios > VOLUME_SPIKE_RATIO)
    return pd.DataFrame(
        {"change": np.expm1(log_returns), "move": move_ratios, "volume": volume_ratios, "volatile": is_volatile}
    )


def _compute_lagged_mean(values: Float64Array) -> Float64Array:
    """Return the rolling mean that excludes the current row, or NaN where it is not positive."""
    means = pd.Series(values).shift().rolling(_ROLLING_WINDOW_BARS, min_periods=_MIN_ROLLING_BARS).mean()
    return means.where(means > 0).to_numpy()


def find_event_bars(market: Market, kind: Literal["volatile", "events"]) -> NDArray[np.int64]:
    """Return sorted indices into `market.clock`: of the volatile bars, or of the first decision after each event."""
    if kind == "volatile":
        times = [bars.time[compute_bar_anomalies(bars)["volatile"]] for bars in market.assets.values()]
        return np.unique(np.searchsorted(market.clock.time, np.concatenate(times)))
    if "events" not in market.streams:
        return np.empty(0, np.int64)
    available_at = convert_to_time_array(market.streams["events"]["available_at"])
    decided_at = market.clock.decided_at[:-1]
    is_in_range = (available_at >= decided_at[0]) & (available_at <= decided_at[-1])
    return np.unique(np.searchsorted(decided_at, available_at[is_in_range]))
