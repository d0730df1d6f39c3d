"""Confidence intervals, paired comparisons and the deflated Sharpe ratio, against closed forms and simulations."""

import numpy as np
import pytest
from scipy import stats

from tradeground.evaluation.deflated_sharpe import (
    compute_deflated_sharpe,
    compute_expected_normal_max,
    compute_probabilistic_sharpe,
)
from tradeground.evaluation.statistics import (
    MIN_BAR_COUNT,
    BootstrapResampler,
    compare_agents,
    compute_sharpe_intervals,
)


def test_deflated_sharpe_matches_formula_on_skewed_returns():
    returns = np.random.default_rng(0).exponential(0.01, 60) - 0.007
    ratio = returns.mean() / returns.std(ddof=1)
    variance = 1 - stats.skew(returns) * ratio + (stats.kurtosis(returns, fisher=False) - 1) / 4 * ratio**2
    expected = stats.norm.cdf(ratio * np.sqrt((len(returns) - 1) / variance))
    assert compute_deflated_sharpe(returns, trial_count=1) == pytest.approx(expected, rel=1e-9)


def test_deflated_sharpe_is_none_for_short_or_constant_returns():
    returns = np.random.default_rng(0).normal(0, 0.01, MIN_BAR_COUNT)
    assert compute_deflated_sharpe(returns, trial_count=1) is not None
    assert compute_deflated_sharpe(returns[1:], trial_count=1) is None
    assert compute_deflated_sharpe(np.zeros(100), trial_count=1) is None


def test_constant_equity_has_zero_width_interval():
    assert compare_agents({"cash": np.zeros((1, 100))}).intervals["cash"] == (0, 0)


def test_sharpe_interval_width_matches_normal_standard_error():
    bar_count = 2000
    # At a ratio of 2 per bar, the error of the standard deviation contributes two thirds of the variance.
    returns = np.random.default_rng(0).normal(0.02, 0.01, (1, bar_count))
    low, high = compute_sharpe_intervals({"agent": returns}, bars_per_year=1)["agent"]
    expected_margin = 1.96 * np.sqrt((1 + 2**2 / 2) / bar_count)
    assert (high - low) / 2 == pytest.approx(expected_margin, rel=0.2)


def test_block_length_ignores_noise_common_to_all_agents():
    rng = np.random.default_rng(0)
    persistent_edge = np.repeat(rng.normal(0, 0.001, 20), 50)
    scores = np.array([persistent_edge, -persistent_edge])
    common_noise = rng.normal(0, 0.1, scores.shape[1])
    block_length = BootstrapResampler(scores).block_length
    assert BootstrapResampler(scores + common_noise).block_length == block_length
    assert BootstrapResampler(common_noise[None]).block_length < block_length


def sample_returns(seed, *shape):
    return np.random.default_rng(seed).normal(0, 0.01, shape)


def test_identical_agents_have_zero_difference():
    seeds = sample_returns(0, 3, 200) + np.array([[0.01], [0], [-0.01]])
    comparison = compare_agents({"a": seeds, "b": seeds})
    (pair,) = comparison.differences
    assert (pair.difference, pair.low, pair.high, comparison.winner) == (0, 0, 0, None)


def test_repeated_seeds_equal_single_run_over_long_period():
    returns = sample_returns(0, 1, 20_000) + 0.003
    comparison = compare_agents({"five": returns.repeat(5, axis=0), "one": returns})
    (pair,) = comparison.differences
    assert (pair.difference, pair.low, pair.high, comparison.winner) == (0, 0, 0, None)


def test_pairing_detects_small_difference_under_common_noise():
    market = sample_returns(0, 1, 400)
    comparison = compare_agents({"b": market, "a": market + 2e-4 + sample_returns(1, 1, 400) / 100})
    (pair,) = comparison.differences
    assert 0 < pair.low < pair.difference < pair.high
    assert comparison.winner == "a"
    assert comparison.intervals["a"][0] < comparison.intervals["b"][1]


def test_difference_equals_difference_of_mean_returns():
    first = sample_returns(0, 3, 100) + 0.01
    second = sample_returns(1, 2, 100)
    (pair,) = compare_agents({"a": first, "b": second}).differences
    assert pair.difference == pytest.approx((1 + first).prod(axis=1).mean() - (1 + second).prod(axis=1).mean())


@pytest.mark.parametrize("bar_count", [1000, 20_000])
def test_interval_matches_normal_interval_for_independent_bars(bar_count):
    scores = sample_returns(0, 1, bar_count)
    low, high = compare_agents({"a": scores}, is_compounded=False).intervals["a"]
    assert (high - low) / 2 == pytest.approx(1.96 * 0.01 * bar_count**0.5, rel=0.15)
    low, high = compute_sharpe_intervals({"a": scores}, 365)["a"]
    assert (high - low) / 2 == pytest.approx(1.96 * (365 / bar_count) ** 0.5, rel=0.15)


def test_autocorrelated_scores_widen_interval():
    autocorrelated_scores = np.repeat(sample_returns(0, 1, 100), 40, axis=1)
    low, high = compare_agents({"a": autocorrelated_scores}, is_compounded=False).intervals["a"]
    assert (high - low) / 2 == pytest.approx(1.96 * 40 * 0.01 * 100**0.5, rel=0.25)


def test_multiple_comparison_correction_removes_marginal_win():
    scores = sample_returns(0, 12, 1, 600)
    scores -= scores.mean(axis=2, keepdims=True)
    scores[0] += 2.6 * 0.01 * (2 / 600) ** 0.5
    assert compare_agents(dict(zip("ab", scores, strict=False)), is_compounded=False).winner == "a"
    corrected_comparison = compare_agents(dict(zip("abcdefghijkl", scores, strict=True)), is_compounded=False)
    assert "b" in corrected_comparison.contenders


def test_false_positive_rate_is_low_for_null_agents():
    comparisons = [
        compare_agents(dict(zip("abcdefghij", sample_returns(seed, 10, 1, 120), strict=True))) for seed in range(20)
    ]
    assert not any(comparison.winner for comparison in comparisons)
    assert sum(any(pair.is_significant for pair in comparison.differences) for comparison in comparisons) <= 2


@pytest.mark.parametrize("edge", [0, 0.006])
def test_winner_among_many_agents_requires_real_edge(edge):
    scores = sample_returns(0, 60, 1, 200)
    scores[7] += edge
    assert compare_agents({str(index): seeds for index, seeds in enumerate(scores)}).winner == ("7" if edge else None)


def test_seed_variance_prevents_win():
    seeds = np.array([[0.006], [0.0], [0.0]]) + sample_returns(0, 3, 200) / 10
    comparison = compare_agents({"a": seeds, "b": np.zeros((1, 200))})
    assert (comparison.p_values["b"] < 0.05, comparison.winner) == (True, None)
    assert compare_agents({"a": seeds[:1], "b": np.zeros((1, 200))}).winner == "a"


def test_total_loss_and_constant_difference_give_finite_intervals():
    ruined = np.zeros((1, 50))
    ruined[0, 10] = -1
    comparison = compare_agents({"steady": np.full((1, 50), 2.0**-10), "flat": np.zeros((1, 50)), "ruined": ruined})
    assert comparison.differences[0].is_significant
    assert np.isfinite([[pair.low, pair.high] for pair in comparison.differences]).all()


def test_deflated_sharpe_matches_paper_example():
    # An annual Sharpe of 2.5 over 1,250 days, the best of 100 whose annual ratios have a variance of 1/2.
    threshold = compute_expected_normal_max(100) * (0.5 / 250) ** 0.5
    assert threshold == pytest.approx(0.1132, abs=1e-4)
    probability = compute_probabilistic_sharpe(2.5 / 250**0.5, threshold, 1250, skew=-3, kurtosis=10)
    assert probability == pytest.approx(0.9004, abs=1e-4)


def test_trial_count_deflates_best_null_sharpe():
    best_returns = max(sample_returns(0, 200, 500), key=np.mean)
    assert compute_deflated_sharpe(best_returns, 1) > 0.99
    assert compute_deflated_sharpe(best_returns, 200) < 0.8


def test_deflated_sharpe_is_calibrated_on_null_trials():
    best_returns = [max(sample_returns(seed, 20, 250), key=np.mean) for seed in range(400)]
    probabilities = np.array([compute_deflated_sharpe(returns, 20) for returns in best_returns])
    assert np.median(probabilities) == pytest.approx(0.5, abs=0.06)
    assert np.mean(probabilities > 0.95) < 0.05
