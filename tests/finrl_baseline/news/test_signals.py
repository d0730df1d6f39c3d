from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from finrl_baseline.news.signals import news_signals
from tests.builders import START_TIME, make_bars, make_market, make_stream
from tradeground_base.errors import UserError
from tradeground_data.bars import convert_to_time_column


def make_news_market(hours, **columns):
    news = make_stream(START_TIME + np.array(hours, "m8[h]"), **{"title": "News", **columns})
    return make_market([1] * 4, streams={"news": news})


def test_simultaneous_articles_are_averaged_and_carried_forward():
    market = make_news_market(
        [24, 24, 30, 73],
        sentiment_score=[5, 2, np.nan, 1],
        confidence_score_sentiment=[0.9, 0.3, np.nan, 0],
        risk_score=[1, 2, 5, np.nan],
    )
    assert news_signals(market).T.tolist() == [[0, 0.5, 0.5, 0.5, -2], [0, -1.5, 2, 2, 2]]
    assert news_signals(market, merge="confidence").T.tolist() == [[0, 1.25, 1.25, 1.25, -2], [0, -1.5, 2, 2, 2]]


@given(st.lists(st.tuples(st.integers(-5, 100), st.integers(1, 5)), min_size=1, max_size=30))
def test_signals_match_pandas_merge_asof(articles):
    hours, scores = zip(*sorted(articles), strict=True)
    market = make_news_market(hours, sentiment_score=scores)
    means = market.streams["news"].groupby("available_at", as_index=False)["sentiment_score"].mean()
    decisions = pd.DataFrame({"available_at": convert_to_time_column(market.clock.decided_at)})
    expected = pd.merge_asof(decisions, means)["sentiment_score"].fillna(3) - 3
    assert_allclose(news_signals(market)[:, 0], expected, atol=1e-6)


def test_signal_starts_at_available_at():
    market = make_news_market([0], sentiment_score=[5])
    market.streams["news"]["available_at"] += pd.Timedelta(days=1)
    assert news_signals(market)[:, 0].tolist() == [0, 2, 2, 2, 2]


def test_signals_are_zero_without_scores():
    for market in (make_market([1] * 4), make_news_market([0])):
        assert news_signals(market).tolist() == [[0, 0]] * 5


def test_other_asset_articles_are_excluded():
    titles = ["Bitcoin gains", "Ether falls", "Rates are cut", "Ether lags BTC"]
    market = make_news_market([0, 24, 48, 72], title=titles, sentiment_score=[5, 1, 4, 2])
    market = replace(market, assets={"BTCUSDT": make_bars([1] * 4), "ETHUSDT": make_bars([1] * 4)})
    assert news_signals(market, "BTCUSDT")[:, 0].tolist() == [2, 2, 1, -1, -1]
    assert news_signals(market, "ETHUSDT")[:, 0].tolist() == [0, -2, 1, -1, -1]


@pytest.mark.parametrize("score", [-0.4, 7, "positive"])
def test_out_of_range_scores_are_rejected(score):
    with pytest.raises(UserError, match=f"2024-01-01 05:00 has sentiment_score {score}, which is not from 1 to 5"):
        news_signals(make_news_market([5], sentiment_score=[score]))
