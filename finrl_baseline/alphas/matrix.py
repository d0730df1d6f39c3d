"""Compute the 101 alphas of one asset at each decision, from six input series derived from its bars or its book."""

from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd

from finrl_baseline.alphas.formulas import build_formulas
from finrl_baseline.alphas.operators import create_input
from finrl_baseline.alphas.program import AlphaProgram
from tradeground_base.array_types import Float32Array, Float64Array
from tradeground_base.errors import UserError, make_unknown_name_error
from tradeground_data.bars import Bars, convert_to_time_array
from tradeground_data.market import Market


class AlphaInputs(NamedTuple):
    """Each series has shape (bars,)."""

    open: Float64Array
    high: Float64Array
    low: Float64Array
    close: Float64Array
    vwap: Float64Array
    volume: Float64Array


def read_inputs(market: Market, asset: str, bars: Bars | None = None) -> AlphaInputs:
    """Return one row for each of `bars`, available at that bar's close. The default is all the asset's bars."""
    bars = market.assets[asset] if bars is None else bars
    book = market.streams.get("book")
    if book is not None and bars.time[0] == bars.available_at[0]:
        asset_rows = np.flatnonzero(book["asset"] == asset)
        available_counts = np.searchsorted(
            convert_to_time_array(book["available_at"])[asset_rows], bars.available_at, "right"
        )
        if available_counts[0]:
            return _convert_book(book, asset_rows[available_counts - 1])
    return _convert_bars(bars)


def _convert_bars(bars: Bars) -> AlphaInputs:
    """A bar with a single price, as in a file of closes, opens at the previous close. Unknown volume becomes 0."""
    opens = np.where(bars.high > bars.low, bars.open, _shift_one_row(bars.close))
    highs = np.maximum(bars.high, opens)
    lows = np.minimum(bars.low, opens)
    typical_prices = bars.close + ((highs - bars.close) + (lows - bars.close)) / 3
    return AlphaInputs(opens, highs, lows, bars.close, typical_prices, np.fmax(bars.volume, 0))


def _convert_book(book: pd.DataFrame, rows: np.ndarray) -> AlphaInputs:
    """Treat two consecutive snapshots as a bar of the mid price, whose range covers the best quotes of both."""

    def read_column(name: str) -> Float64Array:
        return book[name].to_numpy(np.float64, na_value=np.nan)[rows]

    def compute_depth(side: str) -> Float64Array:
        size_columns = book.columns[book.columns.str.fullmatch(rf"{side}_size_\d+")]
        return sum((np.nan_to_num(read_column(name)) for name in size_columns), np.zeros(len(rows)))

    bid = read_column("bid_price_0")
    ask = read_column("ask_price_0")
    mid = (bid + ask) / 2
    buy_value = read_column("buy_value")
    sell_value = read_column("sell_value")
    traded_value = buy_value + sell_value
    bid_depth = compute_depth("bid")
    ask_depth = compute_depth("ask")
    # Both taker buys and resting bids move the estimated trade price toward the ask.
    imbalance = (_compute_imbalance(buy_value, sell_value) + _compute_imbalance(bid_depth, ask_depth)) / 2
    return AlphaInputs(
        open=_shift_one_row(mid),
        high=np.maximum(ask, _shift_one_row(ask)),
        low=np.minimum(bid, _shift_one_row(bid)),
        close=mid,
        vwap=mid + imbalance * (ask - bid) / 2,
        volume=np.where(np.isnan(traded_value), (bid_depth + ask_depth) * mid, traded_value),
    )


def _compute_imbalance(buy_side: Float64Array, sell_side: Float64Array) -> Float64Array:
    total = buy_side + sell_side
    return np.divide(buy_side - sell_side, total, out=np.zeros(len(total)), where=total > 0)


def _shift_one_row(values: Float64Array) -> Float64Array:
    return np.append(values[0], values[:-1])


MAX_ALPHA_MAGNITUDE = 10.0


def alpha_matrix(market: Market, asset: str | None = None) -> Float32Array:
    """Return the alphas, with shape (bars + 1, 101).

    Row i is available when deciding the order that bar i fills. Rows before the asset's first bar are 0.
    """
    asset = _resolve_asset(market, asset)
    bars = market.assets[asset]
    # Each listing is computed separately, so that no rolling window spans a reused ticker or a redenomination.
    first_listing, *later_listings = (
        compute_alphas(read_inputs(market, asset, listing)) for listing in market.listings[asset].split_bars(bars)
    )
    alphas = first_listing
    if later_listings:
        alphas = np.concatenate([first_listing, *(rows[1:] for rows in later_listings)])
    if bars is market.clock:
        return alphas
    return alphas[np.searchsorted(bars.available_at, market.clock.decided_at, "right")]


def compute_alphas(inputs: AlphaInputs) -> Float32Array:
    """Return shape (rows + 1, 101). Row i depends on the first i rows of `inputs`, padded with their first row."""
    return _build_program().compute_outputs(inputs, MAX_ALPHA_MAGNITUDE, np.float32).T


@cache
def _build_program() -> AlphaProgram:
    inputs = [create_input(index) for index in range(len(AlphaInputs._fields))]
    return AlphaProgram([alpha for _, alpha in build_formulas(inputs)])


def _resolve_asset(market: Market, asset: str | None) -> str:
    if asset is None and len(market.assets) > 1:
        raise UserError(f"{market.name} has several assets. Select one with --assets.")
    if asset is not None and asset not in market.assets:
        raise make_unknown_name_error("asset", asset, market.assets)
    return asset or next(iter(market.assets))
