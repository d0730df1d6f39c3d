"""When an asset is listed, suspended or delisted, inferred from its bars without look-ahead.

A listing is a run of bars that belong to one instrument in one unit. A long gap, or a price jump that only a
redenomination explains, starts a new listing under the same name. No return is computed between two listings.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from tradeground_base.array_types import IndexArray
from tradeground_data.bars import DAY, Bars, BarTimeline, TimeArray

# The status of an asset at each bar of the market. Plain integers, because compiled code compares against them.
TRADING, NO_BAR, SUSPENDED, UNLISTED = range(4)

# Trading days that an asset has missed while other assets traded.
SUSPENSION_DAYS = 2
OWN_CALENDAR_SUSPENSION_DAYS = 10
# A gap of this duration ends a listing. It exceeds holidays, SEC suspensions (10 trading days), and the closures of
# the exchanges of Moscow in 2022 (4 weeks), Athens in 2015 (5 weeks) and Cairo in 2011 (8 weeks).
MIN_LONG_GAP = 60 * DAY
MIN_LONG_GAP_BARS = 3
# Ratios of an open to the previous close, as (lower, upper), at or beyond which the unit has changed.
REDENOMINATION_RATIOS = (1 / 500, 50)
# With closes only, the ratio includes a whole bar's move, and a real crash can be of any size.
REDENOMINATION_RATIOS_OF_CLOSES = (0, 1000)
# After a gap a smaller jump suffices. A halt can also end in a real crash, so a fall must be by a round divisor.
REDENOMINATION_RATIOS_AFTER_GAP = (1 / 500, 4)
REDENOMINATION_DIVISORS = (10, 20, 50, 100)
DIVISOR_TOLERANCE = 0.1

# A new asset's first bar that reaches this multiple of its open began at a reference price, at which no one could buy.
REFERENCE_OPEN_RATIO = 2

_EPOCH_MONDAY = np.datetime64("1970-01-05", "us")
_SATURDAY = 5


@dataclass(frozen=True)
class AssetListings:
    """The listings of one asset name."""

    starts: IndexArray
    """The index, in the asset's own bars, of each listing's first bar. The first is 0."""
    status: NDArray[np.int8] | None
    """The status at each bar of the market, as known at that bar's open. None if it is always TRADING.

    The first bar of a later listing is UNLISTED, because its order was decided before the listing was known.
    """
    is_delisted: NDArray[np.bool_] | None
    """For each decision, whether the asset's latest closed bar is known to belong to a listing that has ended."""

    def split_bars(self, bars: Bars) -> list[Bars]:
        """Return the bars of each listing."""
        if len(self.starts) == 1:
            return [bars]
        return [bars[start:end] for start, end in pairwise([*self.starts, len(bars)])]

    def get_start(self, bar_indices: IndexArray) -> IndexArray:
        """Return the index of the first bar of the listing that holds each of `bar_indices`, or 0 for -1."""
        return self.starts[(np.searchsorted(self.starts, bar_indices, "right") - 1).clip(0)]


def find_listings(bars: Bars, timeline: BarTimeline, known_start_times: TimeArray | None = None) -> AssetListings:
    """Return the listings of one asset on the market's `timeline`.

    `known_start_times` are the open times of bars that are already known to start a listing.
    """
    long_gap_ends = _find_long_gaps(bars)
    starts = np.union1d(long_gap_ends, _find_redenominations(bars))
    if known_start_times is not None:
        starts = np.union1d(starts, np.flatnonzero(np.isin(bars.time, known_start_times)))
    if len(bars) == len(timeline) and not len(starts):
        return AssetListings(np.zeros(1, np.int64), None, None)

    timeline_indices = np.searchsorted(timeline.time, bars.time)
    status, is_delisted = _classify_absences(bars, timeline, timeline_indices)
    is_delisted[timeline_indices[long_gap_ends]] = True
    starts = np.union1d(starts, np.flatnonzero(is_delisted[timeline_indices]))
    status[timeline_indices[starts]] = UNLISTED
    if timeline_indices[0] > 0 and bars.high[0] >= REFERENCE_OPEN_RATIO * bars.open[0]:
        status[timeline_indices[0]] = UNLISTED
    return AssetListings(np.union1d(0, starts).astype(np.int64), status, is_delisted)


def _find_long_gaps(bars: Bars) -> IndexArray:
    """Return the indices of the bars that follow a long gap."""
    gaps = bars.time[1:] - bars.available_at[:-1]
    candidates = np.flatnonzero(gaps >= MIN_LONG_GAP)
    if not len(candidates):
        return candidates
    # The previous step counts too, so that quarterly history before daily bars is not a series of listings.
    previous_steps = bars.time[candidates] - bars.time[(candidates - 1).clip(0)]
    is_long = gaps[candidates] >= MIN_LONG_GAP_BARS * np.maximum(previous_steps, bars.interval)
    return candidates[is_long] + 1


def _find_redenominations(bars: Bars) -> IndexArray:
    """Return the indices of the bars whose open is in another unit than the previous close."""
    ratios = bars.open[1:] / bars.close[:-1]
    largest_fall = (1 + DIVISOR_TOLERANCE) / min(REDENOMINATION_DIVISORS)
    candidates = np.flatnonzero(_is_outside_bounds(ratios, (largest_fall, REDENOMINATION_RATIOS_AFTER_GAP[1]))) + 1
    if not len(candidates):
        return candidates
    ratios = ratios[candidates - 1]
    has_opens = np.logical_or.accumulate(bars.high > bars.low)[candidates - 1]
    is_unit_change = np.where(
        has_opens,
        _is_outside_bounds(ratios, REDENOMINATION_RATIOS),
        _is_outside_bounds(ratios, REDENOMINATION_RATIOS_OF_CLOSES),
    )
    is_round_fall = (abs(np.outer(ratios, REDENOMINATION_DIVISORS) - 1) <= DIVISOR_TOLERANCE).any(axis=1)
    is_unit_change_after_gap = is_round_fall | _is_outside_bounds(ratios, REDENOMINATION_RATIOS_AFTER_GAP)
    return candidates[is_unit_change | (is_unit_change_after_gap & _is_after_gap(bars, candidates))]


def _is_outside_bounds(ratios: np.ndarray, bounds: tuple[float, float]) -> NDArray[np.bool_]:
    return (ratios <= bounds[0]) | (ratios >= bounds[1])


def _is_after_gap(bars: Bars, indices: IndexArray) -> NDArray[np.bool_]:
    """Return whether a day or more is missing before each of `indices`, apart from weekends and one-day holidays."""
    previous_times = bars.time[indices - 1]
    times = bars.time[indices]
    trades_weekends = np.logical_or.accumulate(_get_day_numbers(bars.time) % 7 == _SATURDAY)[indices - 1]
    missed_weekdays = np.busday_count(previous_times.astype("M8[D]") + np.timedelta64(1, "D"), times.astype("M8[D]"))
    is_late = times - previous_times > max(1.5 * bars.interval, DAY)
    return is_late & (trades_weekends | (missed_weekdays >= SUSPENSION_DAYS))


def _classify_absences(
    bars: Bars, timeline: BarTimeline, timeline_indices: IndexArray
) -> tuple[NDArray[np.int8], NDArray[np.bool_]]:
    """Return the status at each bar of `timeline`, and whether the asset is known to be delisted at each decision."""
    # Per-decision arrays have shape (bars + 1,): one row per bar, and one after the last bar.
    decision_days = _get_day_numbers(np.append(timeline.time, timeline.available_at[-1]))
    market_days = np.unique(decision_days[:-1])
    asset_days = decision_days[timeline_indices]
    latest_bars = np.searchsorted(timeline_indices, np.arange(len(decision_days))) - 1
    latest_days = asset_days[latest_bars.clip(0)]

    def count_missed_days(days: IndexArray) -> IndexArray:
        """Count the `days` that lie strictly between the asset's latest bar and each decision."""
        return np.searchsorted(days, decision_days) - np.searchsorted(days, latest_days, "right")

    missed_days = count_missed_days(_select_expected_days(market_days, asset_days))
    # An asset that has resumed after an absence has weekends or holidays that the other assets do not have.
    resumed_after = count_missed_days(market_days)[timeline_indices]
    has_own_calendar = np.logical_or.accumulate(resumed_after >= SUSPENSION_DAYS)[latest_bars.clip(0)]

    time_since_close = timeline.decided_at - bars.available_at[latest_bars.clip(0)]
    is_delisted = (missed_days >= MIN_LONG_GAP_BARS) & (time_since_close >= MIN_LONG_GAP)
    is_suspended = missed_days >= np.where(has_own_calendar, OWN_CALENDAR_SUSPENSION_DAYS, SUSPENSION_DAYS)
    status = np.select([is_delisted | (latest_bars < 0), is_suspended], [UNLISTED, SUSPENDED], NO_BAR)[:-1]
    status[timeline_indices] = TRADING
    return status.astype(np.int8), is_delisted


def _select_expected_days(market_days: IndexArray, asset_days: IndexArray) -> IndexArray:
    """Return the `market_days` that are Monday to Friday, or a weekend day on which the asset has traded before."""
    is_expected = market_days % 7 < _SATURDAY
    for weekday in (_SATURDAY, _SATURDAY + 1):
        traded_days = asset_days[asset_days % 7 == weekday]
        if len(traded_days):
            is_expected |= (market_days % 7 == weekday) & (market_days > traded_days[0])
    return market_days[is_expected]


def _get_day_numbers(times: TimeArray) -> IndexArray:
    """Return the number of whole days since a Monday, so that `% 7` gives the weekday."""
    return (times - _EPOCH_MONDAY) // DAY
