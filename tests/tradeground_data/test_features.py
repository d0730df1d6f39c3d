from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from tradeground_data.bars import convert_to_time_array, convert_to_time_column
from tradeground_data.counterfactual import resample_future
from tradeground_data.features import build_feature_matrix, compute_features
from tradeground_data.market import Market
from tradeground_data.simulator.config import parse_simulation_spec
from tradeground_data.simulator.generate import generate_market

START = np.datetime64("2000-01-01", "us")
HOUR = np.timedelta64(1, "h")


def simulate_spec(spec: str) -> Market:
    return generate_market(*parse_simulation_spec(spec, {}))


def make_rows(hours, **columns) -> pd.DataFrame:
    times = convert_to_time_column(START + (np.array(hours) * 60).astype(int) * np.timedelta64(1, "m"))
    return pd.DataFrame({"time": times, "available_at": times, **columns})


def compute_features_by_label(**streams) -> dict[str, np.ndarray]:
    """Return feature values by label. Row i is the decision at hour i."""
    return {
        feature.label: feature.values
        for feature in compute_features(replace(simulate_spec("null,bars=200"), streams=streams))
    }


def test_book_features_match_reference_values():
    levels = {"bid_price_0": 99, "bid_size_0": 1, "ask_price_0": 101, "ask_size_0": 3, "bid_size_1": 5}
    features = compute_features_by_label(
        book=make_rows([1], asset="SIM", **levels, ask_size_1=np.nan, buy_value=10, sell_value=30)
    )
    labels = ("book imbalance", "best quote imbalance", "order flow", "spread")
    assert [features[label][1] for label in labels] == pytest.approx([1 / 3, -0.5, -0.5, 0.02])
    assert np.isnan(features["spread"][0])


def test_funding_is_scaled_to_eight_hours_and_expires():
    funding = compute_features_by_label(funding=make_rows([0, 8, 12], asset="SIM_USDT", rate=0.0001))["funding per 8h"]
    assert funding[[0, 11, 12, 36]] == pytest.approx([0.0001, 0.0001, 0.0002, 0.0002])
    assert np.isnan(funding[37:]).all()  # four times the mean interval of 6 hours


def test_metric_features_are_scale_invariant_and_ignore_late_revisions():
    rows = make_rows([0, 1, 2, 3, 4, 0], name="TxCnt", value=[1.0, 2, 3, 4, 5, 99])
    rows.loc[5, "available_at"] += pd.Timedelta(hours=5)
    for scale in (1, 1e9):
        features = compute_features_by_label(metrics=rows.assign(value=rows["value"] * scale))
        assert features["TxCnt z-score"][4:6] == pytest.approx(2 / np.sqrt(2.5))
        assert features["TxCnt move"][4:6] == pytest.approx(1)


def test_untraded_asset_label_keeps_its_symbol():
    assert "ETH funding per 8h" in compute_features_by_label(funding=make_rows([0], asset="ETH", rate=0.0))


def test_flow_features_are_limited_to_most_active_tokens():
    tokens = [*(f"T{number}" for number in range(20)), "SIM"]
    flows = make_rows([1] * 21, token=tokens, count=[*range(1, 21), 1], amount=4.0, gas=1.0, large_amount=1.0)
    labels = [label for label in compute_features_by_label(flows=flows) if label.endswith("share")]
    assert labels == [
        "large transfer share",
        *(f"T{number} large transfer share" for number in range(19, 11, -1)),
    ]


def test_news_score_is_latest_bar_mean_and_expires():
    news = make_rows([0.2, 0.7, 0.9, 3], title="x", sentiment_score=[5, 4, np.nan, 1], risk_score=np.nan)
    features = compute_features_by_label(news=news)
    np.testing.assert_array_equal(features["news sentiment"][[0, 1, 2, 3, 27, 28]], [np.nan, 4.5, 4.5, 1, 1, np.nan])
    assert np.isnan(features["news risk"]).all()


def test_news_rate_is_relative_to_baseline():
    rate = compute_features_by_label(news=make_rows([*range(48), *np.arange(47.5, 71.5, 0.5)], title="x"))["news rate"]
    assert rate[[47, 71, 100]] == pytest.approx([1, 2 / (96 / 72), 0])


def test_engagement_is_unavailable_before_collection():
    rows = make_rows([1, 1], id=["a", "b"], likes=[0, 90], reposts=[0, 9], replies=np.nan)
    rows["available_at"] += pd.to_timedelta([4, 9], "h")
    np.testing.assert_allclose(
        compute_features_by_label(engagement=rows)["post engagement"][[4, 5, 9, 10]], [np.nan, 1, 1, 10]
    )


def test_stream_features_have_unit_scale_and_seed_independent_order():
    tables = [compute_features(simulate_spec(f"portfolio,streams=all+book,seed={seed}")) for seed in (1, 2, 3)]
    assert len({tuple((feature.asset, feature.label) for feature in table) for table in tables}) == 1
    rms_values = np.sqrt((build_feature_matrix(tables[0]) ** 2).mean(axis=0))
    for feature, rms in zip(tables[0], rms_values, strict=True):
        is_constant = np.nanstd(feature.values[:-1]) < 1e-9
        assert feature.stream == "bars" or is_constant or 0.1 < rms < 3, feature.label


def test_empty_streams_give_nan_features():
    market = simulate_spec("null,streams=all+book,bars=50")
    table = compute_features(replace(market, streams={name: rows[:0] for name, rows in market.streams.items()}))
    assert all(np.isnan(feature.values).all() for feature in table if feature.stream != "bars")


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("spec", ["hard,streams=all", "portfolio,streams=all+book"])
def test_features_have_no_look_ahead(spec, seed):
    market = simulate_spec(f"{spec},bars=400,seed={seed}")
    bar = int(np.random.default_rng(seed).integers(300))
    resampled = resample_future(market, market.clock.decided_at[bar], seed)
    for original_feature, resampled_feature in zip(compute_features(market), compute_features(resampled), strict=True):
        assert (original_feature.label, original_feature.asset) == (resampled_feature.label, resampled_feature.asset)
        np.testing.assert_array_equal(original_feature.values[: bar + 1], resampled_feature.values[: bar + 1])


def test_resample_future_changes_only_future_rows_of_every_stream():
    market = simulate_spec("portfolio,streams=all+book,bars=400")
    cutoff_time = market.clock.decided_at[100]
    resampled = resample_future(market, cutoff_time, seed=0)
    assert (resampled.planted.switches_up[:101] == market.planted.switches_up[:101]).all()
    assert (resampled.planted.switches_up != market.planted.switches_up).any()
    for name, rows in market.streams.items():
        past_count = (convert_to_time_array(rows["available_at"]) <= cutoff_time).sum()
        pd.testing.assert_frame_equal(resampled.streams[name][:past_count], rows[:past_count])
        assert not resampled.streams[name][past_count:].equals(rows[past_count:]), name
    for asset, bars in resampled.assets.items():
        original_close = market.assets[asset].close
        book = resampled.streams["book"].query("asset == @asset")
        assert (bars.close[100] - original_close[99]) * (original_close[100] - original_close[99]) < 0
        assert (bars.close[100:] != original_close[100:]).all()
        np.testing.assert_allclose((book["bid_price_0"] + book["ask_price_0"]) / 2, bars.close)


def test_resample_future_preserves_ohlc_invariants():
    market = simulate_spec("easy,bars=400")
    bars = resample_future(market, START + 100 * HOUR, seed=0).assets["SIM"]
    assert ((bars.low > 0) & (bars.low <= np.minimum(bars.open, bars.close))).all()
    assert (bars.high >= np.maximum(bars.open, bars.close)).all()
    assert bars.open[100] != market.assets["SIM"].open[100]
    assert bars.close[99] == market.assets["SIM"].close[99]
    assert resample_future(market, START + 400 * HOUR, seed=0).content_hash == market.content_hash
