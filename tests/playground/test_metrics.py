import empyrical
import numpy as np
import pandas as pd
import pytest

from playground import metrics
from tests.builders import REAL_DATA_DIRECTORY, backtest_actions, make_market, requires_real_data
from tradeground_data.source import MarketSource


@pytest.mark.parametrize(("unit", "expected"), [("D", 7.399), ("h", 36.249)])
def test_sharpe_is_annualized_by_bar_interval(unit, expected):
    per_year = make_market([1] * 4, unit=unit).clock.bars_per_year
    assert metrics.compute_sharpe(np.array([0.01, -0.01, 0.02, 0]), per_year) == pytest.approx(expected, abs=5e-4)


def test_weekday_market_has_252_bars_per_year():
    assert MarketSource(market="sample:sp500").load_market().clock.bars_per_year == 252
    assert make_market([1] * 30).clock.bars_per_year == 365


def test_sharpe_is_none_for_constant_equity():
    assert metrics.compute_sharpe(np.zeros(9), 365) is None


def test_max_drawdown_includes_initial_equity():
    assert metrics.compute_max_drawdown(np.array([0.2, -0.25])) == pytest.approx(0.25)
    assert metrics.compute_max_drawdown(np.array([-0.1, 0.5])) == pytest.approx(0.1)


@pytest.mark.parametrize("seed", range(3))
def test_metrics_match_empyrical(seed):
    returns = np.random.default_rng(seed).normal(0, 0.02, 500)
    assert metrics.compute_total_return(returns) == pytest.approx(empyrical.cum_returns_final(returns), rel=1e-12)
    assert metrics.compute_sharpe(returns, 365) == pytest.approx(
        empyrical.sharpe_ratio(returns, annualization=365), rel=1e-12
    )
    assert metrics.compute_max_drawdown(returns) == pytest.approx(-empyrical.max_drawdown(returns), rel=1e-12)
    bars = {"return": returns, **dict.fromkeys(("cost", "turnover", "exposure"), np.zeros(500))}
    actual = metrics.compute_performance_metrics(bars, 1000, 365, risk_free=0.04)
    daily_risk_free = 1.04 ** (1 / 365) - 1
    expected = {
        "annual_return": empyrical.annual_return(returns, annualization=365),
        "volatility": empyrical.annual_volatility(returns, annualization=365),
        "sharpe": empyrical.sharpe_ratio(returns, daily_risk_free, annualization=365),
        "sortino": empyrical.sortino_ratio(returns, daily_risk_free, annualization=365),
        "calmar": empyrical.calmar_ratio(returns, annualization=365),
    }
    assert {key: actual[key] for key in expected} == pytest.approx(expected, rel=1e-9)


def test_round_trip_profit_costs_turnover_and_win_rate():
    # 1,000 buys 9.99001 units at 100 for a fee of 0.999, and they are sold at 120 for a fee of 1.1988.
    run = backtest_actions(make_market([110, 120, 120, 120]), ["Hold"])
    assert metrics.compute_performance_metrics(metrics.compute_bar_series(run), 1000, 365)["win_rate"] is None
    run = backtest_actions(make_market([110, 120, 120, 120], [100, 110, 120, 120]), ["Buy 100%", "Hold", "Sell 100%"])
    actual = metrics.compute_performance_metrics(metrics.compute_bar_series(run), 1000, 365)
    expected = {"profit": 197.6024, "costs_paid": 2.1978, "turnover": 1.999, "win_rate": 2 / 3, "exposure": 0.5}
    assert {key: actual[key] for key in expected} == pytest.approx(expected, abs=1e-4)


@requires_real_data
@pytest.mark.parametrize(
    ("start", "end", "published"),
    [
        ("2023-10-01", "2023-12-01", [39.66, 22.58, 2.97]),
        ("2023-06-17", "2023-08-25", [-0.83, 3.65, -3.19]),
        ("2023-04-12", "2023-06-16", [-15.61, -21.74, -1.17]),
    ],
)
def test_rule_returns_match_cryptotrade_paper(start, end, published):
    market = MarketSource(market=str(REAL_DATA_DIRECTORY / "cryptotrade/bitcoin_daily_price.csv")).load_market()
    close = pd.Series(market.clock.close, market.clock.time).shift()
    bollinger = (close - close.rolling(20).mean()) / close.rolling(20).std()
    action_series = [
        pd.Series("Buy 100%", close.index),
        pd.Series(np.where(close > close.rolling(15).mean(), "Buy 50%", "Sell 50%"), close.index),
        pd.Series(np.select([bollinger < -2, bollinger > 2], ["Buy 50%", "Sell 50%"], "Hold"), close.index),
    ]
    runs = [
        backtest_actions(market, actions[start:end].iloc[:-1], start=start, end=end, fee=0.004, initial_position=0.5)
        for actions in action_series
    ]
    actual = [100 * metrics.compute_total_return(run.returns) for run in runs]
    assert actual == pytest.approx(published, abs=0.5)
