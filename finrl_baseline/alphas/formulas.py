"""The alphas of Kakushadze's "101 Formulaic Alphas" (2016), for one asset.

Fractional windows are rounded down, as the paper says. Industry neutralization is omitted, and market
capitalization is replaced by the close. The paper assumes share prices that change by about one dollar a day. Here
`price_unit`, the asset's recent mean absolute change, replaces the dollar, so no alpha depends on the price scale.
"""

from collections.abc import Iterator, Sequence
from functools import cache

from finrl_baseline.alphas.operators import (
    SymbolicSeries,
    absolute,
    correlation,
    covariance,
    decay_linear,
    delay,
    delta,
    less,
    log,
    maximum,
    minimum,
    power,
    product,
    rank,
    ratio,
    scale,
    sign,
    sqrt,
    stddev,
    ts_argmax,
    ts_argmin,
    ts_max,
    ts_mean,
    ts_min,
    ts_rank,
    ts_sum,
    where,
)

ALPHA_COUNT = 101
MAX_LOOKBACK_ROWS = 288
"""The maximum number of rows on which an alpha depends."""


def build_formulas(inputs: Sequence[SymbolicSeries]) -> Iterator[tuple[int, SymbolicSeries]]:
    """Yield each alpha with its number in the paper."""
    open, high, low, close, vwap, volume = inputs
    adv = cache(lambda window: ts_mean(volume, window))
    change = delta(close, 1)
    midpoint = (high + low) / 2
    returns = change / delay(close, 1)
    price_unit = ratio(ts_sum(absolute(change), 250), ts_sum(absolute(sign(change)), 250))
    relative_volume = ratio(volume, adv(20))
    rank_open, rank_high, rank_low, rank_close, rank_vwap, rank_volume = map(rank, inputs)

    def scale_price(x: SymbolicSeries) -> SymbolicSeries:
        return ratio(x, price_unit)

    def mix_series(x: SymbolicSeries, y: SymbolicSeries, x_weight: float) -> SymbolicSeries:
        return y + (x - y) * x_weight

    def compute_trend_signal(window: int) -> SymbolicSeries:
        return where((ts_min(change, window) > 0) | (ts_max(change, window) < 0), change, -change)

    # Adding 1 keeps the price above the standard deviation of returns, at any price scale.
    yield 1, rank(ts_argmax(where(returns < 0, stddev(returns, 20), 1 + close) ** 2, 5)) - 0.5
    yield 2, -correlation(rank(delta(log(volume), 2)), rank((close - open) / open), 6)
    yield 3, -correlation(rank_open, rank_volume, 10)
    yield 4, -ts_rank(rank_low, 9)
    yield 5, rank(open - ts_mean(vwap, 10)) * -rank(close - vwap)
    yield 6, -(open_with_volume := correlation(open, volume, 10))
    change_7 = delta(close, 7)
    yield 7, where(adv(20) < volume, -ts_rank(absolute(change_7), 60) * sign(change_7), -1.0)
    yield 8, -rank(delta(ts_sum(open, 5) * ts_sum(returns, 5), 10))
    yield 9, scale_price(compute_trend_signal(5))
    yield 10, rank(compute_trend_signal(4))
    yield 11, (rank(ts_max(vwap - close, 3)) + rank(ts_min(vwap - close, 3))) * rank(delta(volume, 3))
    reversal = -scale_price(change)
    yield 12, sign(delta(volume, 1)) * reversal
    yield 13, -rank(covariance(rank_close, rank_volume, 5))
    yield 14, -rank(delta(returns, 3)) * open_with_volume
    yield 15, -ts_sum(rank(correlation(rank_high, rank_volume, 3)), 3)
    yield 16, -rank(covariance(rank_high, rank_volume, 5))
    yield 17, -rank(ts_rank(close, 10)) * rank(delta(change, 1)) * rank(ts_rank(relative_volume, 5))
    yield 18, -rank(scale_price(stddev(absolute(close - open), 5) + (close - open)) + correlation(close, open, 10))
    return_rank_250 = 1 + rank(ts_sum(returns, 250))
    yield 19, -sign(change_7) * return_rank_250
    yield 20, -rank(open - delay(high, 1)) * rank(open - delay(close, 1)) * rank(open - delay(low, 1))
    average_gap = ts_mean(close, 2) - ts_mean(close, 8)
    close_std = stddev(close, 8)
    yield (
        21,
        where(close_std < average_gap, -1.0, where((average_gap < -close_std) | (relative_volume >= 1), 1.0, -1.0)),
    )
    yield 22, -delta(correlation(high, volume, 5), 5) * rank(stddev(close, 20))
    yield 23, where(ts_mean(high, 20) < high, -scale_price(delta(high, 2)), 0.0)
    growth = delta(ts_mean(close, 100), 100) / delay(close, 100)
    yield (
        24,
        -scale_price(where(growth <= 0.05, close - ts_min(close, 100), delta(close, 3))) / 10,
    )  # Scaled to about 1.
    yield 25, rank(-returns * adv(20) * vwap * (high - close))
    yield 26, -ts_max(correlation(ts_rank(volume, 5), ts_rank(high, 5), 5), 3)
    yield 27, where(rank(ts_mean(correlation(rank_volume, rank_vwap, 6), 2)) > 0.5, -1.0, 1.0)
    yield 28, scale(correlation(adv(20), low, 5) + scale_price(midpoint - close))
    min_rank = ts_min(rank(rank(-rank(delta(close, 5)))), 2)
    lagged_loss_rank = ts_rank(delay(-returns, 6), 5)
    yield 29, ts_min(rank(rank(scale(log(min_rank)))), 5) + lagged_loss_rank
    yield 30, (1 - rank(ts_sum(sign(change), 3))) * ratio(ts_sum(volume, 5), ts_sum(volume, 20))
    decayed_rank = rank(rank(rank(decay_linear(-rank(rank(delta(close, 10))), 10))))
    yield 31, decayed_rank + rank(-delta(close, 3)) + sign(correlation(adv(20), low, 12))
    yield 32, scale(ts_mean(close, 7) - close) + 20 * scale(correlation(vwap, delay(close, 5), 230))
    yield 33, rank(open / close - 1)
    yield 34, rank(2 - rank(ratio(stddev(returns, 2), stddev(returns, 5))) - rank(change))
    yield 35, ts_rank(volume, 32) * (1 - ts_rank(close + high - low, 16)) * (1 - ts_rank(returns, 32))
    yield (
        36,
        2.21 * rank(correlation(close - open, delay(volume, 1), 15))
        + 0.7 * rank(open - close)
        + 0.73 * rank(lagged_loss_rank)
        + rank(absolute(correlation(vwap, adv(20), 6)))
        + 0.6 * rank((ts_mean(close, 200) - open) * (close - open)),
    )
    yield 37, rank(correlation(delay(open - close, 1), close, 200)) + rank(open - close)
    yield 38, -rank(ts_rank(close, 10)) * rank(close / open)
    yield 39, -rank(change_7 * (1 - rank(decay_linear(relative_volume, 9)))) * return_rank_250
    yield 40, -rank(stddev(high, 10)) * correlation(high, volume, 10)
    yield 41, scale_price(sqrt(high * low) - vwap)
    yield 42, rank(vwap - close) / rank(vwap + close)
    yield 43, ts_rank(relative_volume, 20) * ts_rank(-change_7, 8)
    yield 44, -correlation(high, rank_volume, 5)
    sum_correlation_rank = rank(correlation(ts_sum(close, 5), ts_sum(close, 20), 2))
    yield 45, -rank(ts_mean(delay(close, 5), 20)) * correlation(close, volume, 2) * sum_correlation_rank
    acceleration = scale_price(delta(delta(close, 10), 10)) / 10
    yield 46, where(acceleration > 0.25, -1.0, where(acceleration < 0, 1.0, reversal))
    yield 47, rank(1 / close) * relative_volume * high * rank(high - close) / ts_mean(high, 5) - rank(delta(vwap, 5))
    # The paper's formula is proportional to 1 / volatility. The last factor cancels that.
    persistence = correlation(change, delay(change, 1), 250)
    yield 48, ratio(persistence * change / close, ts_sum(returns**2, 250)) * (250 * price_unit / close)
    yield 49, where(acceleration < -0.1, 1.0, reversal)
    yield 50, -ts_max(rank_of_rank_correlation := rank(correlation(rank_volume, rank_vwap, 5)), 5)
    yield 51, where(acceleration < -0.05, 1.0, reversal)
    momentum = rank(ts_sum(returns, 240) - ts_sum(returns, 20))
    yield 52, -scale_price(delta(ts_min(low, 5), 5)) * momentum * ts_rank(volume, 5)
    pressure = (close - low) - (high - close)
    yield 53, -delta(ratio(pressure, close - low), 9)
    yield 54, -ratio(low - close, low - high) * (open / close) ** 5
    min_low = ts_min(low, 12)
    yield 55, -correlation(rank(ratio(close - min_low, ts_max(high, 12) - min_low)), rank_volume, 6)
    yield 56, -rank(ratio(ts_sum(returns, 10), ts_sum(ts_sum(returns, 2), 3))) * rank(returns * close)
    yield 57, -scale_price(close - vwap) / decay_linear(rank(ts_argmax(close, 30)), 2)
    yield 58, -ts_rank(decay_linear(correlation(vwap, volume, 3), 7), 5)
    yield 59, -ts_rank(decay_linear(vwap_with_volume := correlation(vwap, volume, 4), 16), 8)
    flow = scale(rank(ratio(pressure, high - low) * volume))
    yield 60, scale(rank(ts_argmax(close, 10))) - 2 * flow
    yield 61, less(rank(vwap - ts_min(vwap, 16)), rank(correlation(vwap, adv(180), 17)))

    # Most of the remaining alphas compare two terms, of which `term` is the first.
    term = rank(correlation(vwap, ts_sum(adv(20), 22), 9))
    yield 62, -less(term, rank(less(2 * rank_open, rank(midpoint) + rank_high)))
    term = rank(decay_linear(correlation(mix_series(vwap, open, 0.318108), ts_sum(adv(180), 37), 13), 12))
    yield 63, term - rank(decay_linear(delta(close, 2), 8))
    term = rank(correlation(ts_sum(mix_series(open, low, 0.178404), 12), ts_sum(adv(120), 12), 16))
    yield 64, -less(term, rank(delta(mix_series(midpoint, vwap, 0.178404), 3)))
    term = rank(correlation(mix_series(open, vwap, 0.00817205), ts_sum(adv(60), 8), 6))
    yield 65, -less(term, rank(open - ts_min(open, 13)))
    term = rank(decay_linear(delta(vwap, 3), 7))
    yield 66, -(term + ts_rank(decay_linear(ratio(low - vwap, open - midpoint), 11), 6))
    yield 67, -power(rank(high - ts_min(high, 2)), rank(correlation(vwap, adv(20), 6)))
    term = ts_rank(correlation(rank_high, rank(adv(15)), 8), 13)
    yield 68, -less(term, rank(delta(mix_series(close, low, 0.518371), 1)))
    term = rank(ts_max(delta(vwap, 2), 4))
    yield 69, -power(term, ts_rank(correlation(mix_series(close, vwap, 0.490655), adv(20), 4), 9))
    yield 70, -power(rank(delta(vwap, 1)), ts_rank(correlation(close, adv(50), 17), 17))
    term = ts_rank(decay_linear(correlation(ts_rank(close, 3), ts_rank(adv(180), 12), 18), 4), 15)
    yield 71, maximum(term, ts_rank(decay_linear(rank((low + open) - 2 * vwap) ** 2, 16), 4))
    term = rank(decay_linear(correlation(midpoint, adv(40), 8), 10))
    yield 72, term / rank(decay_linear(correlation(ts_rank(vwap, 3), ts_rank(volume, 18), 6), 2))
    term = rank(decay_linear(delta(vwap, 4), 2))
    price = mix_series(open, low, 0.147155)
    yield 73, -maximum(term, ts_rank(decay_linear(-delta(price, 2) / price, 3), 16))
    term = rank(correlation(close, ts_sum(adv(30), 37), 15))
    yield 74, -less(term, rank(correlation(rank(mix_series(high, vwap, 0.0261661)), rank_volume, 11)))
    yield 75, less(rank(vwap_with_volume), rank(correlation(rank_low, rank(adv(50)), 12)))
    term = rank(decay_linear(delta(vwap, 1), 11))
    yield 76, -maximum(term, ts_rank(decay_linear(ts_rank(correlation(low, adv(81), 8), 19), 17), 19))
    yield 77, minimum(rank(decay_linear(midpoint - vwap, 20)), rank(decay_linear(correlation(midpoint, adv(40), 3), 5)))
    term = rank(correlation(ts_sum(mix_series(low, vwap, 0.352233), 19), ts_sum(adv(40), 19), 6))
    yield 78, power(term, rank_of_rank_correlation)
    term = rank(delta(mix_series(close, open, 0.60733), 1))
    yield 79, less(term, rank(correlation(ts_rank(vwap, 3), ts_rank(adv(150), 9), 14)))
    term = rank(sign(delta(mix_series(open, high, 0.868128), 4)))
    yield 80, -power(term, ts_rank(correlation(high, adv(10), 5), 5))
    term = rank(
        product(rank(rank(correlation(vwap, ts_sum(adv(10), 49), 8))), 14)
    )  # A rank is invariant to ^4 and log.
    yield 81, -less(term, rank_of_rank_correlation)
    term = rank(decay_linear(delta(open, 1), 14))
    yield 82, -minimum(term, ts_rank(decay_linear(correlation(volume, open, 17), 6), 13))
    relative_range = (high - low) / ts_mean(close, 5)  # Alpha 83's last factor cancels the price scale.
    yield 83, rank(delay(relative_range, 2)) * rank(rank_volume) * ratio(vwap - close, relative_range) / close
    yield (
        84,
        log(ts_rank(vwap - ts_max(vwap, 15), 20)) * scale_price(delta(close, 4)) / 4,
    )  # The log of the paper's value.
    term = rank(correlation(mix_series(high, close, 0.876703), adv(30), 9))
    yield 85, power(term, rank(correlation(ts_rank(midpoint, 3), ts_rank(volume, 10), 7)))
    yield 86, -less(ts_rank(correlation(close, ts_sum(adv(20), 14), 6), 20), rank(close - vwap))
    term = rank(decay_linear(delta(mix_series(close, vwap, 0.369701), 1), 2))
    yield 87, -maximum(term, ts_rank(decay_linear(absolute(correlation(adv(81), close, 13)), 4), 14))
    term = rank(decay_linear((rank_open + rank_low) - (rank_high + rank_close), 8))
    yield 88, minimum(term, ts_rank(decay_linear(correlation(ts_rank(close, 8), ts_rank(adv(60), 20), 8), 6), 2))
    term = ts_rank(decay_linear(correlation(low, adv(10), 6), 5), 3)
    yield 89, term - ts_rank(decay_linear(delta(vwap, 3), 10), 15)
    yield 90, -power(rank(close - ts_max(close, 4)), ts_rank(correlation(adv(40), low, 5), 3))
    term = ts_rank(decay_linear(decay_linear(correlation(close, volume, 9), 16), 3), 4)
    yield 91, rank(decay_linear(correlation(vwap, adv(30), 4), 2)) - term
    term = ts_rank(decay_linear(less(midpoint + close, low + open), 14), 18)
    yield 92, minimum(term, ts_rank(decay_linear(correlation(rank_low, rank(adv(30)), 7), 6), 6))
    term = ts_rank(decay_linear(correlation(vwap, adv(81), 17), 19), 7)
    yield 93, term / rank(decay_linear(delta(mix_series(close, vwap, 0.524434), 2), 16))
    term = rank(vwap - ts_min(vwap, 11))
    yield 94, -power(term, ts_rank(correlation(ts_rank(vwap, 19), ts_rank(adv(60), 4), 18), 2))
    term = rank(open - ts_min(open, 12))
    yield (
        95,
        less(term, ts_rank(rank(correlation(ts_sum(midpoint, 19), ts_sum(adv(40), 19), 12)), 11)),
    )  # The rank omits ^5.
    term = ts_rank(decay_linear(correlation(rank_vwap, rank_volume, 3), 4), 8)
    argmax_index = ts_argmax(correlation(ts_rank(close, 7), ts_rank(adv(60), 4), 3), 12)
    yield 96, -maximum(term, ts_rank(decay_linear(argmax_index, 14), 13))
    term = ts_rank(decay_linear(ts_rank(correlation(ts_rank(low, 7), ts_rank(adv(60), 17), 4), 18), 15), 6)
    yield 97, term - rank(decay_linear(delta(mix_series(low, vwap, 0.721001), 3), 20))
    term = rank(decay_linear(correlation(vwap, ts_sum(adv(5), 26), 4), 7))
    yield 98, term - rank(decay_linear(ts_rank(ts_argmin(correlation(rank_open, rank(adv(15)), 20), 8), 6), 8))
    term = rank(correlation(ts_sum(midpoint, 19), ts_sum(adv(60), 19), 8))
    yield 99, -less(term, rank(correlation(low, volume, 6)))
    yield 100, (scale(correlation(close, rank(adv(20)), 5) - rank(ts_argmin(close, 30))) - 1.5 * flow) * relative_volume
    yield 101, ratio(close - open, (high - low) + 0.001 * price_unit)
