"""GDELT rejects a time range under an hour, and returns at most 250 articles."""

from pathlib import Path

import pandas as pd
import pytest

from tradeground_data.store import read_market_tables


def fetch_news(cli, arguments):
    outcome = cli(f"data fetch gdelt:bitcoin --out m {arguments}")
    assert outcome.code == 0, outcome.err
    return read_market_tables(Path("m")).streams["news"]


def test_second_fetch_after_15_minutes_adds_one_batch(cli, mock_api):
    mock_api["gdelt"].batch_interval = 900
    start = f"--start {mock_api.now - pd.Timedelta(hours=6):%Y-%m-%dT%H:%M}"
    first_count = len(fetch_news(cli, start))
    mock_api.now += pd.Timedelta(minutes=15)
    news = fetch_news(cli, start)
    assert len(news) == news["url"].nunique() == first_count + 1
    assert news["time"].max() < mock_api.now - pd.Timedelta(hours=1)


@pytest.mark.parametrize("batch_size", [100, 249])
def test_no_article_is_lost_when_an_hour_exceeds_one_response(cli, mock_api, batch_size):
    mock_api["gdelt"].batch_interval = 900
    mock_api["gdelt"].batch_size = batch_size
    news = fetch_news(cli, "--start 2024-08-01 --end 2024-08-01T01:45")
    assert len(news) == news["url"].nunique() == 7 * batch_size
