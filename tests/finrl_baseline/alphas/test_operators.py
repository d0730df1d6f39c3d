import numpy as np
import pandas as pd
import pytest
import talib
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from finrl_baseline.alphas import operators as op
from finrl_baseline.alphas.operators import create_input
from finrl_baseline.alphas.program import CHUNK_ROWS, AlphaProgram
from tests.builders import generate_random_walk

PRICE = generate_random_walk(CHUNK_ROWS + 300).round(1)  # with ties
VOLUME = np.random.default_rng(1).lognormal(size=len(PRICE))
WINDOWS = [2, 3, 10, 37, 64, 250]


def evaluate_operator(operator, *arguments):
    """Evaluate `operator`. Array arguments become input columns, and scalars are passed unchanged."""
    columns = [argument for argument in arguments if isinstance(argument, np.ndarray)]
    formula = operator(*map(create_input, range(len(columns))), *arguments[len(columns) :])
    return AlphaProgram([formula]).compute_outputs(columns)[0, 1:]


def assert_close_after_warmup(actual, expected, window, **tolerances):
    """Compare from the first full rolling window, before which the reference libraries return NaN."""
    assert_allclose(actual[window:], expected[window:], **tolerances)


def make_argmax_reference(find_index):
    return lambda rows, window: rows.apply(lambda values: window - find_index(values[::-1]), raw=True)


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize(
    ("operator", "reference"),
    [
        (op.ts_sum, lambda rows, _: rows.sum()),
        (op.ts_mean, lambda rows, _: rows.mean()),
        (op.ts_min, lambda rows, _: rows.min()),
        (op.ts_max, lambda rows, _: rows.max()),
        (op.stddev, lambda rows, _: rows.std()),
        (op.ts_rank, lambda rows, _: rows.rank(pct=True)),
        (op.product, lambda rows, _: rows.apply(np.prod, raw=True)),
        (op.ts_argmax, make_argmax_reference(np.argmax)),
        (op.ts_argmin, make_argmax_reference(np.argmin)),
        (op.delay, lambda rows, window: rows.obj.shift(window)),
        (op.delta, lambda rows, window: rows.obj.diff(window)),
    ],
)
def test_operator_matches_pandas(operator, reference, window):
    values = PRICE / 100
    expected = reference(pd.Series(values).rolling(window), window)
    assert_close_after_warmup(evaluate_operator(operator, values, window), expected, window, rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("window", WINDOWS)
def test_binary_operators_match_pandas(window):
    price = generate_random_walk(len(VOLUME))
    rows = pd.Series(price).rolling(window)
    volume = pd.Series(VOLUME)
    assert_close_after_warmup(
        evaluate_operator(op.covariance, price, VOLUME, window), rows.cov(volume), window, atol=1e-9
    )
    assert_close_after_warmup(
        evaluate_operator(op.correlation, price, VOLUME, window), rows.corr(volume), window, atol=1e-4
    )


@pytest.mark.parametrize("window", [5, 20, 230])
def test_operators_match_ta_lib(window):
    assert_close_after_warmup(evaluate_operator(op.decay_linear, PRICE, window), talib.WMA(PRICE, window), window)
    assert_close_after_warmup(evaluate_operator(op.ts_mean, PRICE, window), talib.SMA(PRICE, window), window)
    assert_close_after_warmup(evaluate_operator(op.ts_max, PRICE, window), talib.MAX(PRICE, window), window)
    assert_close_after_warmup(
        evaluate_operator(op.correlation, PRICE, VOLUME, window), talib.CORREL(PRICE, VOLUME, window), window, atol=1e-7
    )
    assert_close_after_warmup(
        evaluate_operator(op.stddev, PRICE, window) ** 2 * (window - 1) / window,
        talib.VAR(PRICE, window),
        window,
        atol=1e-7,
    )


def test_rank_and_scale_use_ten_row_window():
    values = np.array([100.0] * 40 + [1, 2, 3, 4, -5, 6, 7, 8, 9, 5])
    assert evaluate_operator(op.rank, values)[-1] == pytest.approx(0.6)
    assert evaluate_operator(op.scale, values)[-1] == pytest.approx(5 / 50)


@pytest.mark.parametrize("window", [5, 230])
def test_constant_series_has_zero_correlation(window):
    flat = np.full(len(VOLUME), 60_000.07)
    assert not evaluate_operator(op.correlation, flat, VOLUME, window)[window - 1 :].any()
    assert not evaluate_operator(op.stddev, flat, window)[window - 1 :].any()


def test_small_changes_are_resolved_at_high_prices():
    cents = np.tile([1.0, 3, 2, 5, 4], 10)
    assert evaluate_operator(op.correlation, 1e5 + cents / 100, cents, 5)[-1] == pytest.approx(1)
    assert evaluate_operator(op.ts_rank, 1e5 + cents / 100, 5)[-1] == pytest.approx(0.8)


def test_rounding_error_preserves_ties():
    assert evaluate_operator(op.ts_rank, np.tile([0.3, 0.1 + 0.2], 20), 2)[-1] == 0.75
    assert set(evaluate_operator(op.correlation, generate_random_walk(len(VOLUME)), VOLUME, 2)[1:]) == {-1, 1}


def test_series_is_padded_with_first_row():
    assert evaluate_operator(op.ts_sum, np.array([2.0, 3]), 4).tolist() == [8, 9]


def test_arithmetic_and_comparisons_match_numpy():
    x = np.array([1.0, 2, 3, 0.5])
    y = np.array([2.0, 2, -1, 4])
    for formula in (
        lambda x, y: (1 - x) * -y / (2 + x) + 3 / y - 2 * x**2 + x**5,
        lambda x, y: (x < y) * 1 + (x <= y) * 2 + (x > 1) * 4 + (x >= 2) * 8 + ((x < 1) | (y < 0)) * 16,
    ):
        assert_allclose(evaluate_operator(formula, x, y), formula(x, y))


def test_shared_subexpressions_match_separate_programs():
    x = create_input(0)
    common = op.rank(op.delta(x, 3))
    outputs = [common, op.ts_sum(common, 90) * op.delay(x, 7), x, op.log(common) - op.delay(common, 40), common]
    assert_array_equal(
        AlphaProgram(outputs).compute_outputs([PRICE]),
        [AlphaProgram([output]).compute_outputs([PRICE])[0] for output in outputs],
    )


def test_ratio_is_zero_for_zero_denominator():
    assert evaluate_operator(op.ratio, np.array([1.0, 0, 6]), np.array([0.0, 0, 3])).tolist() == [0, 0, 2]


@given(st.integers(2, 250), st.integers(0, CHUNK_ROWS), st.integers(250, 300))
def test_row_depends_only_on_its_rolling_window(window, first_row, row_count):
    rows_slice = slice(first_row, first_row + row_count)
    for operator in (op.ts_sum, op.ts_rank, op.decay_linear, op.stddev, op.ts_argmax):
        assert_array_equal(
            evaluate_operator(operator, PRICE[rows_slice], window)[window - 1 :],
            evaluate_operator(operator, PRICE, window)[rows_slice][window - 1 :],
        )
