import json
import lzma
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

from finrl_baseline.alphas import ALPHA_COUNT, MAX_LOOKBACK_ROWS, alpha_matrix
from finrl_baseline.alphas.formulas import build_formulas
from finrl_baseline.alphas.matrix import MAX_ALPHA_MAGNITUDE, AlphaInputs, compute_alphas, read_inputs
from finrl_baseline.alphas.operators import create_input
from tests.builders import (
    REAL_DATA_DIRECTORY,
    START_TIME,
    generate_random_walk,
    make_bars,
    make_market,
    make_stream,
    requires_real_data,
)
from tradeground_base.errors import UserError
from tradeground_data.counterfactual import resample_future
from tradeground_data.market import Market
from tradeground_data.source import MarketSource
from tradeground_data.tables import MarketTables

SIMULATED_SPECS = ["sim:hard,bars=900", "sim:book,bars=900"]


@cache
def load_cached_market(spec):
    return MarketSource(market=str(spec)).load_market()


def read_first_asset_inputs(market):
    return read_inputs(market, next(iter(market.assets)))


def slice_inputs(inputs, rows):
    return AlphaInputs(*(series[rows] for series in inputs))


@cache
def compute_full_and_truncated_alphas(spec):
    inputs = read_first_asset_inputs(load_cached_market(spec))
    return compute_alphas(inputs), [compute_alphas(slice_inputs(inputs, slice(end))) for end in (1, 9, 260, 531, 899)]


@pytest.mark.parametrize("number", range(1, ALPHA_COUNT + 1))
def test_alpha_is_unchanged_by_removing_later_rows(number):
    for full_alphas, truncated in map(compute_full_and_truncated_alphas, SIMULATED_SPECS):
        for truncated_alphas in truncated:
            assert_array_equal(truncated_alphas[:, number - 1], full_alphas[: len(truncated_alphas), number - 1])


@pytest.mark.parametrize("spec", SIMULATED_SPECS)
def test_row_depends_only_on_bars_before_its_decision(spec):
    market = load_cached_market(spec)
    other = resample_future(market, market.clock.decided_at[500], seed=0)
    alphas = alpha_matrix(market)
    resampled_alphas = alpha_matrix(other)
    assert alphas.shape == (901, 101) and not alphas[0].any()
    assert_array_equal(alphas[:501], resampled_alphas[:501])
    assert (alphas[501] != resampled_alphas[501]).any()


def test_every_alpha_number_has_one_formula():
    assert [number for number, _ in build_formulas([*map(create_input, range(6))])] == list(range(1, 102))


def test_alphas_depend_only_on_lookback_rows():
    inputs = read_first_asset_inputs(load_cached_market("sim:hard,bars=20000"))
    full_alphas = compute_alphas(inputs)
    assert_array_equal(
        compute_alphas(slice_inputs(inputs, slice(3001, None)))[MAX_LOOKBACK_ROWS:],
        full_alphas[3001 + MAX_LOOKBACK_ROWS :],
    )


@pytest.mark.parametrize("unit", [2.0**-24, 2.0**10])
def test_alphas_are_invariant_to_price_and_volume_scale(unit):
    inputs = read_first_asset_inputs(load_cached_market(SIMULATED_SPECS[0]))
    other = AlphaInputs(*(series * unit for series in inputs[:-1]), inputs.volume / unit)
    assert_allclose(compute_alphas(other), compute_alphas(inputs), atol=1e-5)


def test_selected_alphas_match_pandas_reference():
    inputs = read_first_asset_inputs(load_cached_market(SIMULATED_SPECS[0]))
    o, h, low, c, vwap, v = map(pd.Series, inputs)
    price_unit = c.diff().abs().rolling(250).mean()

    def compute_rank(x, window=10):
        return x.rolling(window).rank(pct=True)

    acceleration = ((c.shift(20) - c.shift(10)) / 10 - (c.shift(10) - c) / 10) / price_unit
    adv60 = v.rolling(60).mean()
    sums = ((h + low) / 2).rolling(19).sum().rolling(8).corr(adv60.rolling(19).sum())
    expected = {
        3: -compute_rank(o).rolling(10).corr(compute_rank(v)).replace([np.inf, -np.inf], np.nan).fillna(0),
        20: -compute_rank(o - h.shift()) * compute_rank(o - c.shift()) * compute_rank(o - low.shift()),
        35: compute_rank(v, 32) * (1 - compute_rank(c + h - low, 16)) * (1 - compute_rank(c.pct_change(), 32)),
        37: compute_rank((o - c).shift().rolling(200).corr(c)) + compute_rank(o - c),
        41: ((h * low) ** 0.5 - vwap) / price_unit,
        46: np.where(acceleration > 0.25, -1, np.where(acceleration < 0, 1, -c.diff() / price_unit)),
        54: -((low - c) * o**5) / ((low - h) * c**5),
        99: -1.0 * (compute_rank(sums) < compute_rank(low.rolling(6).corr(v))),
        101: (c - o) / (h - low + 0.001 * price_unit),
    }
    alphas = compute_alphas(inputs)[1:]
    for number, values in expected.items():
        assert_allclose(
            alphas[MAX_LOOKBACK_ROWS:, number - 1], values[MAX_LOOKBACK_ROWS:], atol=1e-5, err_msg=f"alpha {number}"
        )


def test_all_alphas_match_pandas_operators(monkeypatch):
    inputs = read_first_asset_inputs(load_cached_market(SIMULATED_SPECS[0]))
    actual = compute_alphas(inputs)[1:]

    def make_rolling_operator(method):
        return lambda x, window: getattr(pd.Series(x).rolling(window), method)().to_numpy()

    def build_windows(x, window):
        return sliding_window_view(np.append(np.full(window - 1, np.nan), x), window)

    def compute_ts_rank(x, window):  # Rounding makes mathematically equal values tie.
        return pd.Series([float(f"{value:.12g}") for value in x]).rolling(window).rank(pct=True).to_numpy()

    def compute_correlation(x, y, window):
        x, y = (pd.DataFrame(build_windows(series, window)) for series in (x, y))
        x, y = (series.sub(series.mean(axis=1), axis=0).round(12) for series in (x, y))
        return ((x * y).sum(axis=1) / np.sqrt((x * x).sum(axis=1) * (y * y).sum(axis=1))).fillna(0).round(9).to_numpy()

    def compute_ratio(numerator, denominator):
        return np.where(denominator == 0, 0, numerator / denominator)

    reference_operators = {
        **{name: getattr(np, name) for name in ("absolute", "log", "maximum", "minimum", "power", "sign", "sqrt")},
        "where": np.where,
        "less": lambda x, y: 1.0 * (x < y),
        "ratio": compute_ratio,
        "scale": lambda x: compute_ratio(x, make_rolling_operator("sum")(abs(x), 10)),
        "delay": lambda x, rows: pd.Series(x).shift(rows).to_numpy(),
        "delta": lambda x, rows: pd.Series(x).diff(rows).to_numpy(),
        "product": lambda x, window: build_windows(x, window).prod(axis=1),
        "covariance": lambda x, y, window: pd.Series(x).rolling(window).cov(pd.Series(y)).round(12).to_numpy(),
        **{f"ts_{method}": make_rolling_operator(method) for method in ("sum", "mean", "min", "max")},
        "stddev": lambda x, window: build_windows(x, window).std(axis=1, ddof=1),
        "ts_rank": compute_ts_rank,
        "rank": lambda x: compute_ts_rank(x, 10),
        "correlation": compute_correlation,
        "decay_linear": lambda x, window: np.average(build_windows(x, window), 1, np.arange(1, window + 1)),
        "ts_argmax": lambda x, window: window - build_windows(x, window)[:, ::-1].argmax(axis=1) * 1.0,
        "ts_argmin": lambda x, window: window - build_windows(x, window)[:, ::-1].argmin(axis=1) * 1.0,
    }
    for name, operator in reference_operators.items():
        monkeypatch.setattr(f"finrl_baseline.alphas.formulas.{name}", operator)
    with np.errstate(all="ignore"):  # before the first full windows
        expected = np.column_stack([values for _, values in build_formulas(inputs)]).clip(
            -MAX_ALPHA_MAGNITUDE, MAX_ALPHA_MAGNITUDE
        )
    agreement = np.isclose(actual, expected, atol=1e-5)[MAX_LOOKBACK_ROWS:].mean(axis=0)
    # Alpha 13 ranks covariances that are often mathematically 0, and a relative tolerance cannot make those tie.
    assert {number for number, fraction in enumerate(agreement, 1) if fraction < 0.99} <= {13}
    assert agreement.min() > 0.98


def test_book_inputs_are_mid_price_bars():
    book = make_stream(
        START_TIME + np.arange(3) * np.timedelta64(1, "s"),
        asset="X",
        bid_price_0=[99.0, 101, 100],
        ask_price_0=[101.0, 103, 102],
        bid_size_0=[1.0, 2, 1],
        bid_size_1=[np.nan, 1, 0],
        ask_size_0=[1.0, 1, 3],
        buy_value=[0.0, 30, np.nan],
        sell_value=[0.0, 0, np.nan],
    )
    inputs = read_first_asset_inputs(MarketTables("test", {"book": book}).to_market())
    assert {name: series.tolist() for name, series in inputs._asdict().items()} == {
        "open": [100, 100, 102],
        "high": [101, 103, 103],
        "low": [99, 99, 100],
        "close": [100, 102, 101],
        "vwap": [100, 102.75, 100.75],
        "volume": [0, 30, 404],
    }


@pytest.mark.parametrize(
    "market",
    [
        make_market([5.0]),
        make_market([5.0] * 400),
        make_market(generate_random_walk(400), volume=0),
        make_market(generate_random_walk(400), generate_random_walk(400), volume=np.nan),
        make_market([1e-9] * 300 + [1e9, 1e-9] * 50),
    ],
    ids=["one bar", "flat", "no trades", "closes only", "extreme prices"],
)
def test_degenerate_markets_give_finite_alphas(market):
    assert np.abs(alpha_matrix(market)).max() <= 10


def test_alphas_are_carried_forward_through_gaps():
    bars_with_gaps = make_bars(generate_random_walk(40, seed=1), skip=(0, 20))
    market = Market("test", {"X": make_bars(generate_random_walk(40)), "Y": bars_with_gaps})
    single_asset_alphas = alpha_matrix(replace(market, assets={"Y": bars_with_gaps}))
    assert_array_equal(alpha_matrix(market, "Y"), single_asset_alphas[[0, *range(20), *range(19, 39)]])
    with pytest.raises(UserError, match="several assets"):
        alpha_matrix(market)
    with pytest.raises(UserError, match="Unknown asset 'Z'"):
        alpha_matrix(market, "Z")


def write_bitstamp_book(directory):
    with lzma.open(REAL_DATA_DIRECTORY / "lob_bitstamp_2015/2015-05-01.log.xz", "rt") as log:
        events = [line.split(" ", 2) for line in log]
    books = [json.loads(body) | {"local_timestamp": time} for time, kind, body in events if kind == "order_book"]
    (directory / "book.jsonl").write_text("\n".join(map(json.dumps, books)))
    return directory / "book.jsonl"


@requires_real_data
@pytest.mark.parametrize(
    "get_path",
    [
        lambda _: REAL_DATA_DIRECTORY / "lob_coinbase_kaggle_1min/BTC_1min_slice.csv.gz",
        write_bitstamp_book,
        lambda _: REAL_DATA_DIRECTORY / "binance_raw_dumps/BTCUSDT-1h-2021-11.csv",
    ],
    ids=["coinbase", "bitstamp", "binance"],
)
def test_real_data_has_no_constant_or_duplicate_alpha(get_path, tmp_path):
    alphas = alpha_matrix(load_cached_market(get_path(tmp_path)))[MAX_LOOKBACK_ROWS:].astype(float)
    assert (np.flatnonzero(alphas.std(axis=0) < 1e-3) + 1).tolist() == []
    is_correlated = np.triu(np.abs(np.corrcoef(alphas.T)), 1) > 0.99
    # Both measure the close's position in the bar's range, which is at one end if the move far exceeds the spread.
    assert {(first + 1, second + 1) for first, second in np.argwhere(is_correlated).tolist()} <= {(54, 101)}


def test_alphas_of_a_new_listing_ignore_the_earlier_listing():
    closes = 100 * np.exp(np.random.default_rng(0).normal(0, 0.01, 120).cumsum())
    closes[60:] *= 100_000
    relisted = alpha_matrix(make_market(closes, closes))
    assert_array_equal(relisted[61:], alpha_matrix(make_market(closes[60:], closes[60:]))[1:])
