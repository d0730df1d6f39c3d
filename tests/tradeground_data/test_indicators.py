import numpy as np
import pandas as pd
import talib
from numpy.testing import assert_allclose

from tests.builders import generate_random_walk
from tradeground_data import indicators

CLOSE = generate_random_walk(800)
# TA-Lib initializes an EMA with a simple average, and `indicators` with the first value. The difference decays.
AFTER_WARMUP = slice(300, None)


def test_averages_and_changes_match_ta_lib():
    assert_allclose(indicators.compute_change(CLOSE, 4), talib.ROCP(CLOSE, 4))
    assert_allclose(indicators.compute_moving_average(CLOSE, 15), talib.SMA(CLOSE, 15))
    assert_allclose(
        indicators.compute_moving_average_gap(CLOSE), talib.PPO(CLOSE, 10, 30, talib.MA_Type.SMA) / 100, atol=1e-12
    )
    assert_allclose(indicators.compute_relative_level(CLOSE), CLOSE / talib.SMA(CLOSE, 20))


def test_z_score_matches_bollinger_bands():
    upper, middle, _ = talib.BBANDS(CLOSE, 20, 2, 2)
    assert_allclose(indicators.compute_z_score(CLOSE), 2 * (CLOSE - middle) / (upper - middle), atol=1e-7)


def test_rsi_and_macd_match_ta_lib_after_warmup():
    assert_allclose(indicators.compute_rsi(CLOSE)[AFTER_WARMUP], talib.RSI(CLOSE, 14)[AFTER_WARMUP], atol=1e-6)
    assert_allclose(
        (indicators.compute_macd_histogram(CLOSE) * CLOSE)[AFTER_WARMUP], talib.MACD(CLOSE)[2][AFTER_WARMUP], atol=1e-8
    )


def test_volatility_matches_pandas_and_ta_lib():
    actual = indicators.compute_volatility(CLOSE)
    assert_allclose(actual, pd.Series(CLOSE).pct_change().rolling(20).std())
    assert_allclose(actual, talib.STDDEV(talib.ROCP(CLOSE, 1), 20) * np.sqrt(20 / 19))
