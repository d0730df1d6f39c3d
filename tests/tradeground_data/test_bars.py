import numpy as np
import pandas as pd
import pytest

from tests.builders import generate_random_walk, make_bars
from tradeground_base.errors import UserError
from tradeground_data import indicators
from tradeground_data.bars import parse_interval, resample_bars


@pytest.mark.parametrize(("interval", "rule"), [("4h", "4h"), ("1d", "1D"), ("1w", "W-MON")])
def test_resampling_matches_pandas_and_preserves_gaps(interval, rule):
    bars = make_bars(generate_random_walk(600), volume=2, unit="h", skip=range(45, 100))
    aggregations = {"open": "first", "high": "max", "low": "min", "close": "last", "volume": "sum"}
    frame = pd.DataFrame({name: getattr(bars, name) for name in aggregations}, bars.time)
    expected = frame.resample(rule, closed="left", label="left").agg(aggregations).dropna()
    resampled = resample_bars(bars, parse_interval(interval))
    np.testing.assert_array_equal(resampled.time, expected.index)
    np.testing.assert_array_equal(resampled.available_at, expected.index + parse_interval(interval))
    np.testing.assert_array_equal([getattr(resampled, name) for name in aggregations], expected.T)


def test_resampling_to_shorter_interval_raises():
    with pytest.raises(UserError, match="multiple"):
        resample_bars(make_bars([1, 2, 3]), parse_interval("1h"))


def test_indicators_match_reference_values():
    close = np.array([1.0, 2, 3, 6])
    assert indicators.compute_moving_average_gap(close, 2, 4)[-1] == pytest.approx(4.5 / 3 - 1)
    assert indicators.compute_z_score(close, 4)[-1] == pytest.approx(3 / np.sqrt(3.5))
    assert indicators.compute_rsi(np.array([10.0, 13, 12]), 2)[-1] == pytest.approx(75)
    assert indicators.compute_volatility(close, 2)[-1] == pytest.approx(np.sqrt(0.125))
    assert indicators.compute_z_score(np.ones(30))[-1] == 0
