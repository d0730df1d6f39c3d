"""Service-specific behavior of each collector, against the mock server."""

import json
import math
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.builders import REAL_DATA_DIRECTORY, requires_real_data
from tests.support.services.chains import OTHER_POOL, OTHER_TOKEN, WALLET
from tests.support.services.prices import HOUR, compute_price, parse_epoch_seconds
from tests.support.services.server import TRUNCATED, clear_yfinance_cache, skip_if_extra_missing
from tradeground_data.collectors.collector import fetch_in_ranges
from tradeground_data.store import read_fetch_records, read_market_tables

PERIOD = "--start 2024-08-01 --end 2024-08-03"


def parse_utc(text):
    return pd.Timestamp(text, tz="UTC")


@pytest.fixture
def stream_fetcher(cli, mock_api):
    def fetch_stream(arguments, stream="bars", *extra_arguments):
        outcome = cli(f"data fetch {arguments} --out m", *extra_arguments)
        assert outcome.code == 0, outcome.err
        return read_market_tables(Path("m")).streams[stream]

    return fetch_stream


@pytest.fixture
def error_fetcher(cli, mock_api):
    return lambda arguments: cli(f"data fetch {arguments} --out m").error


def test_binance_falls_back_from_monthly_to_daily_archives_to_rest(mock_api, stream_fetcher):
    mock_api.binance.days_missing_from_month = {parse_epoch_seconds("2024-08-20")}
    mock_api.binance.page_size = 5
    mock_api.binance.absent = {parse_epoch_seconds("2024-08-05 03:00")}
    bars = stream_fetcher("binance:btcusdt --start 2024-07-30")
    open_seconds = [
        second
        for second in range(parse_epoch_seconds("2024-07-30"), parse_epoch_seconds("2024-09-10 12:00"), HOUR)
        if second != parse_epoch_seconds("2024-08-05 03")
    ]
    assert [time.timestamp() for time in bars["time"]] == open_seconds
    assert list(bars["close"]) == [compute_price(second + HOUR) for second in open_seconds]
    assert (bars["available_at"] - bars["time"] == pd.Timedelta(hours=1)).all()
    assert (bars["buy_volume"] == bars["volume"] / 4).all()
    archives = [
        call.path.partition("-1h-")[2] for call in mock_api.calls["binance-files"] if call.path.endswith(".zip")
    ]
    assert archives == [f"2024-{date}.zip" for date in ("07", "08", "08-20", *(f"09-0{day}" for day in range(1, 10)))]
    # Yesterday's archive is not published yet, so REST serves 37 candles in pages of 5.
    assert sum("klines" in call.path for call in mock_api.calls["binance"]) == 8


def test_binance_parses_both_timestamp_units_and_skips_days_before_listing(mock_api, stream_fetcher):
    mock_api.now = parse_utc("2025-03-20")
    mock_api.binance.listing_time = parse_epoch_seconds("2024-12-30")
    bars = stream_fetcher("binance:BTCUSDT --interval 1d --start 2024-10-01 --end 2025-01-03")
    assert list(bars["time"]) == list(pd.date_range(parse_utc("2024-12-30"), periods=4))
    assert sum("daily" in call.path and "2024-12" not in call.path for call in mock_api.calls["binance-files"]) == 0


@pytest.mark.parametrize("source", ["binance:BTCUSDT", "ccxt:binance:BTC/USDT", "ccxt:coinbaseexchange:BTC/USD"])
def test_unfinished_candle_is_excluded_until_closed_by_exchange_time(mock_api, stream_fetcher, monkeypatch, source):
    if "ccxt" in source:
        pytest.importorskip("ccxt", minversion="4")
    mock_api.binance.idle = {parse_epoch_seconds("2024-09-10 12:00")}
    monkeypatch.setattr(
        "tradeground_data.collectors.http_client.HttpClient.get_current_time",
        staticmethod(lambda: mock_api.now + pd.Timedelta(hours=1)),
    )
    assert stream_fetcher(f"{source} --start 2024-09-10")["time"].iloc[-1] == parse_utc("2024-09-10 11:00")
    mock_api.now = parse_utc("2024-09-10 13:01")
    last = stream_fetcher(source).iloc[-1]
    assert (last["available_at"], last["close"], last["volume"]) == (
        parse_utc("2024-09-10 13:00"),
        compute_price(parse_epoch_seconds("2024-09-10 13")),
        0,
    )


def test_late_candle_is_fetched_by_next_fetch(mock_api, stream_fetcher):
    mock_api.binance.absent = {parse_epoch_seconds("2024-09-10 11:00"), parse_epoch_seconds("2024-09-10 12:00")}
    assert len(stream_fetcher("binance:BTCUSDT --start 2024-09-10")) == 11
    mock_api.binance.absent = set()
    assert len(stream_fetcher("binance:BTCUSDT")) == 12


def test_archive_with_bad_checksum_is_retried_and_never_stored(mock_api, stream_fetcher, error_fetcher):
    wrong_checksum = "0" * 64 + "  file.zip"
    mock_api.inject_fault("binance-files", wrong_checksum, times=math.inf, path="CHECKSUM")
    assert "BTCUSDT-1h-2024-08.zip does not match its checksum" in error_fetcher(f"binance:BTCUSDT {PERIOD}")
    mock_api.inject_fault("binance-files", wrong_checksum, path="CHECKSUM")
    assert len(stream_fetcher(f"binance:BTCUSDT {PERIOD}")) == 48


def test_binance_pagination_retries_rate_limit_and_truncation(mock_api, stream_fetcher):
    mock_api.binance.page_size = 5
    faults = [(429, {"code": -1003}, {"Retry-After": 9}), TRUNCATED]
    mock_api.inject_fault("binance", lambda _: faults.pop(), after=1, times=2, path="klines")
    assert len(stream_fetcher("binance:BTCUSDT --start 2024-09-10")) == 12
    assert 9 in mock_api.sleeps


@pytest.mark.parametrize(("source", "service"), [("binance:BTCUSDT", "binance"), ("ccxt:binance:BTC/USDT", "ccxt")])
@pytest.mark.parametrize(("status", "message"), [(451, "does not serve this region"), (418, "Wait 120 s")])
def test_blocked_region_or_ban_is_not_retried(mock_api, error_fetcher, source, service, status, message):
    if service == "ccxt":
        pytest.importorskip("ccxt", minversion="4")
    mock_api.inject_fault(service, (status, {"code": 0, "msg": "Restricted"}, {"Retry-After": 120}), times=math.inf)
    assert message in error_fetcher(f"{source} --start 2024-09-10")
    assert len(mock_api.calls[service]) == 1


def test_funding_is_fetched_once_monthly_archive_is_published(mock_api, stream_fetcher):
    mock_api.now = parse_utc("2024-09-02")
    assert stream_fetcher("binance-funding:BTCUSDT --start 2024-07-31", "funding")["time"].dt.month.unique() == [7]
    mock_api.now = parse_utc("2024-09-08")
    assert len(stream_fetcher("binance-funding:BTCUSDT", "funding")) == 3 * 32


def test_ccxt_pagination_handles_page_limits_gaps_and_listing_date(cli, mock_api, stream_fetcher):
    pytest.importorskip("ccxt", minversion="4")
    mock_api.binance.page_size = 170
    mock_api.binance.absent = set(range(parse_epoch_seconds("2024-01-20"), parse_epoch_seconds("2024-02-09"), HOUR))
    arguments = "ccxt:coinbaseexchange:BTC/USD ccxt:binance:BTC/USDT --start 2024-01-01 --end 2024-02-20"
    assert "serves no BTC/USD candles before 2024-01-15" in cli(f"data fetch {arguments} --out m").err
    assert stream_fetcher(arguments).groupby("asset").size().to_dict() == {"BTCUSD": 16 * 24, "BTCUSDT": 16 * 24}


def test_kraken_logs_history_limit_and_retries_http_200_errors(cli, mock_api):
    pytest.importorskip("ccxt", minversion="4")
    mock_api.inject_fault("ccxt", {"error": ["EAPI:Rate limit exceeded"]}, times=2, path="OHLC")
    outcome = cli("data fetch ccxt:kraken:BTC/USD --start 2024-06-01 --out m --json")
    assert outcome.json["changed"]["bars"]["rows"] == 719
    assert "kraken serves no BTC/USD candles before 2024-08-11 13:00" in outcome.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("binance:NOPE", "has no pair NOPE"),
        ("ccxt:binance:NO/PE", "does not have market symbol NO/PE"),
        ("ccxt:krakken:BTC/USD", "Did you mean 'kraken'"),
        ("coingecko:nope", "has no such coin"),
        ("coingecko:bitcoin --start 2023-01-01", "limited to the last 365 days"),
        ("yahoo:NOPE", "NOPE"),
        ("coinmetrics:btc:TxTfrValAdjUSD", "restricts a metric to paid plans"),
        (f"uniswap:{WALLET}", "finds no Uniswap v2 pool"),
    ],
)
def test_rejected_request_gives_actionable_error(error_fetcher, arguments, message):
    skip_if_extra_missing(arguments.split(":")[0])
    assert message in error_fetcher(arguments)


def test_outdated_ccxt_version_is_reported(error_fetcher, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("ccxt"), "__version__", "3.0.59")
    assert "ccxt 3.0.59 is too old" in error_fetcher("ccxt:bitstamp:BTC/USD")


def make_etherscan_error(message, result):
    return {"status": "0", "message": message, "result": result}


@pytest.mark.parametrize(
    ("source", "service", "response", "message"),
    [
        (
            "etherscan-token:USDT",
            "etherscan",
            make_etherscan_error("NOTOK", "Invalid API Key"),
            "key in ETHERSCAN_API_KEY",
        ),
        (
            "etherscan-token:USDT",
            "etherscan",
            make_etherscan_error("NOTOK", "Max daily rate limit reached"),
            "tomorrow",
        ),
        ("uniswap:WETH-USDC", "ethereum", {"error": {"code": 4444, "message": "pruned"}}, "archive node"),
        ("uniswap:WETH-USDC", "ethereum", (401, "Must be authenticated"), "Check TRADEGROUND_ETHEREUM_URL"),
        ("coingecko:bitcoin", "coingecko", (400, {"status": {"error_code": 10010}}), "COINGECKO_PRO_API_KEY"),
        ("x:a --max-cost 1", "x", (429, {"type": "https://api.x.com/2/problems/usage-capped"}), "next month"),
        ("x:a --max-cost 1", "x", (403, {"title": "Forbidden"}), "key in X_BEARER_TOKEN, its plan"),
        ("x:a --max-cost 1", "x", {"errors": [{"title": "Invalid query"}]}, "Invalid query"),
        ("gdelt:abc", "gdelt", "The specified phrase is too short.", "too short"),
        ("rss:https://n.example/f", "rss", "<html><body>Just a moment</body></html>", "no feed at n.example"),
        ("rss:https://n.example/f", "rss", "", "no feed at n.example"),
    ],
)
def test_permanent_error_is_not_retried(mock_api, error_fetcher, source, service, response, message):
    mock_api.inject_fault(service, response, times=math.inf)
    assert message in error_fetcher(source)
    assert len(mock_api.calls[service]) == 1


@pytest.mark.parametrize(
    ("source", "service", "response", "stream", "rows"),
    [
        (
            "etherscan-token:USDT",
            "etherscan",
            make_etherscan_error("NOTOK", "Max calls per sec rate limit reached"),
            "transactions",
            34,
        ),
        ("uniswap:WETH-USDC", "ethereum", {"error": {"code": -32005, "message": "rate exceeded"}}, "pool", 24),
        ("fear-greed", "fear-greed", {"data": [], "metadata": {"error": "Busy"}}, "indices", 2),
        ("gdelt:bitcoin", "gdelt", "Please limit requests to one every 5 seconds.", "news", 48),
    ],
)
def test_transient_error_with_http_200_is_retried(mock_api, stream_fetcher, source, service, response, stream, rows):
    mock_api.inject_fault(service, response, times=2)
    assert len(stream_fetcher(f"{source} {PERIOD}", stream)) == rows


def test_coingecko_interval_is_independent_of_range(cli, mock_api, stream_fetcher, monkeypatch):
    monkeypatch.setenv("COINGECKO_API_KEY", "demo")
    assert len(stream_fetcher("coingecko:bitcoin --start 2024-09-10")) == 12
    bars = stream_fetcher("coingecko:bitcoin --start 2024-03-01")
    assert set(bars["time"].diff().dropna()) == {pd.Timedelta(hours=1)}
    assert bars["volume"].isna().all()
    assert (bars["available_at"] == bars["time"]).all()
    assert {call.headers["x-cg-demo-api-key"] for call in mock_api.calls["coingecko"]} == {"demo"}
    daily = cli("data fetch coingecko:bitcoin --interval 1d --start 2024-09-08 --out daily --json").json["changed"]
    assert daily["bars"] == {"rows": 3, "start": "2024-09-08T00:00:00Z", "end": "2024-09-10T00:00:00Z"}


def test_yahoo_adjusts_prices_and_rescales_after_split(mock_api, stream_fetcher):
    pytest.importorskip("yfinance")
    mock_api.now = parse_utc("2024-09-04 15:00")
    bars = stream_fetcher("yahoo:SPY yahoo:EURUSD=X --start 2024-08-29")
    assert sorted(set(bars["time"].dt.day)) == [2, 3, 29, 30]
    assert bars.groupby("asset")["volume"].count().to_dict() == {"EURUSD=X": 0, "SPY": 4}
    assert list(bars["high"]) == pytest.approx(list(bars["close"]))
    mock_api.now = parse_utc("2024-09-10")
    mock_api["yahoo"].split_ratio = 10
    clear_yfinance_cache()
    bars = stream_fetcher("yahoo:SPY").query("asset == 'SPY'")
    assert list(bars["close"]) == pytest.approx(
        [0.0099 * compute_price(time.timestamp() + 13.5 * HOUR) for time in bars["time"]]
    )
    assert list(bars["volume"]) == pytest.approx([1000 / 0.99] * 7)


def test_yahoo_hourly_bars_are_converted_to_utc(mock_api, stream_fetcher):
    pytest.importorskip("yfinance")
    mock_api.now = parse_utc("2024-09-10 16:10")
    assert list(stream_fetcher("yahoo:SPY --interval 1h --start 2024-09-10")["time"].dt.strftime("%H:%M")) == [
        "13:30",
        "14:30",
    ]


@pytest.mark.parametrize(("page_size", "max_range_blocks"), [(1000, 10**9), (8, 3000), (3, 10**9), (1, 500)])
def test_etherscan_pagination_keeps_all_rows_including_equal_transfers(
    mock_api, stream_fetcher, page_size, max_range_blocks
):
    mock_api["etherscan"].page_size = page_size
    mock_api["etherscan"].max_range_blocks = max_range_blocks
    rows = stream_fetcher(f"etherscan-token:USDT {PERIOD}", "transactions")
    assert list(rows.groupby("time").size()) == [3, 3, 13, 3, 3, 3, 3, 3]
    assert set(zip(rows["token"], rows["amount"], strict=True)) == {("USDT", 2e6)}
    assert rows["occurrence"].sum() == 8


@pytest.mark.parametrize("has_log_timestamps", [False, True])
def test_uniswap_halves_range_and_keeps_last_reserves_per_block(mock_api, stream_fetcher, has_log_timestamps):
    mock_api["ethereum"].has_log_timestamps = has_log_timestamps
    pools = stream_fetcher(f"uniswap:WETH-USDC uniswap:{OTHER_POOL} {PERIOD}", "pool")
    assert list(pools["time"].unique()) == list(pd.date_range(parse_utc("2024-08-01"), periods=24, freq="2h"))
    reserves = set(pools[["base", "reserve_base", "quote", "reserve_quote"]].itertuples(index=False, name=None))
    assert reserves == {("WETH", 1000, "USDC", 2.5e6), (OTHER_TOKEN, 5e6, "WETH", 1000)}


def test_chain_collectors_exclude_unfinalized_blocks(stream_fetcher):
    stream_fetcher("uniswap:WETH-USDC etherscan-token:USDT esplora:2 --start 2024-09-09 --max-calls 20000", "pool")
    ends = {name: f"{record.periods[0][1]:%H:%M}" for name, record in read_fetch_records(Path("m")).items()}
    assert ends == {"uniswap:WETH-USDC": "12:17", "etherscan-token:USDT": "12:10", "esplora:2": "00:00"}


@pytest.mark.parametrize("stride", [1, 7])
def test_esplora_handles_non_monotonic_timestamps_and_stride(mock_api, stream_fetcher, stride):
    chain = mock_api["esplora"]
    start = parse_epoch_seconds("2024-08-01 05:45")
    end = parse_epoch_seconds("2024-08-02 11:45")
    rows = stream_fetcher(
        f"esplora:{stride} --start 2024-08-01T05:45 --end 2024-08-02T11:45 --max-calls 30000", "transactions"
    )
    heights = [height for height in range(0, 3000, stride) if start <= chain.get_block_time(height) < end]
    assert rows["hash"].str[:32].value_counts().to_dict() == {
        f"{height:032x}": chain.get_transaction_count(height) for height in heights
    }
    assert set(zip(rows["amount"], rows["gas"], strict=True)) == {(5e-5, 3e-6), (5e-5, 0)}


def test_coin_metrics_paginates_and_excludes_incomplete_day(mock_api, stream_fetcher):
    mock_api.now = parse_utc("2024-09-10 02:00")
    assert len(stream_fetcher("coinmetrics:btc --start 2024-09-04", "metrics")) == 2 * 5
    mock_api.now = parse_utc("2024-09-10 05:00")
    rows = stream_fetcher("coinmetrics:btc", "metrics")
    assert rows.groupby("name").size().to_dict() == {"BTC adractcnt": 6, "BTC txcnt": 6}
    assert set(rows["available_at"] - rows["time"]) == {pd.Timedelta(hours=28)}


def test_x_stops_at_max_cost_and_resumes(cli, mock_api, stream_fetcher):
    arguments = "x:bitcoin --start 2024-09-07 --end 2024-09-10"
    assert "reached --max-cost 0.65" in cli(f"data fetch {arguments} --max-cost 0.65 --out m").err
    assert [call.query["max_results"] for call in mock_api.calls["x"]] == ["100", "30"]
    engagement = stream_fetcher(f"{arguments} --max-cost 5", "engagement")
    assert len(engagement) == 216
    assert mock_api["x"].billed_count == 217  # the post at which the first fetch stopped
    assert set(engagement[["available_at", "reposts"]].itertuples(index=False, name=None)) == {(mock_api.now, 1)}


def test_x_counts_lost_response_as_billed_across_restarts(mock_api, error_fetcher, stream_fetcher):
    replies = [TRUNCATED, (401, {}), TRUNCATED, TRUNCATED]
    mock_api.inject_fault("x", lambda _: replies.pop(0), times=4)
    assert "X_BEARER_TOKEN" in error_fetcher("x:bitcoin --max-cost 1.2")
    error_fetcher("x:bitcoin --max-cost 1.2")
    assert mock_api["x"].billed_count == 240
    assert len(stream_fetcher("x:bitcoin --max-cost 1.3", "posts")) == 19


def test_gdelt_splits_full_ranges_and_parses_invalid_json(mock_api, stream_fetcher):
    mock_api["gdelt"].batch_interval = 900
    mock_api["gdelt"].batch_size = 40
    news = stream_fetcher("gdelt:bitcoin --start 2024-08-01 --end 2024-08-01T06:00", "news")
    assert len(news) == news["url"].nunique() == 24 * 40
    assert (news["available_at"] == news["time"]).all()


def test_rss_item_keeps_first_fetch_time_and_text(mock_api, stream_fetcher):
    first_seen = mock_api.now
    stream_fetcher("rss:https://n.example/f", "news")
    mock_api.now = mock_api.now + pd.Timedelta(hours=6)
    mock_api["rss"].title = "Edited"
    news = stream_fetcher("rss:https://n.example/f", "news")
    assert list(news["available_at"]) == [first_seen] * 5 + [mock_api.now] * 2
    assert list(news["title"].str.split().str[0]) == ["AT&T"] * 5 + ["Edited"] * 2
    assert set(news["text"]) == {"Up 5% & more"}
    assert news["time"].iloc[0] == parse_utc("2024-09-10 00:00")


@given(st.integers(0, 300), st.integers(1, 100), st.integers(1, 100))
def test_fetch_in_ranges_covers_range_exactly_once(length, width, max_allowed_width):
    results = fetch_in_ranges(
        5, 5 + length, width, 64, lambda first, end: None if end - first > max_allowed_width else range(first, end)
    )
    assert [index for _, indices in results for index in indices] == list(range(5, 5 + length))


@requires_real_data
def test_collectors_parse_recorded_responses(mock_api, stream_fetcher):
    def load_sample(name):
        return json.loads((REAL_DATA_DIRECTORY / "api_samples" / f"{name}.json").read_bytes())

    klines = load_sample("binance_klines_BTCUSDT_1h_2024-08")
    mock_api.binance.recorded = {row[0] // 1000: row for row in klines}
    mock_api.now = parse_utc("2024-09-01 01:00")
    bars = stream_fetcher("binance:BTCUSDT --start 2024-08-01 --end 2024-09-01")
    assert list(bars["close"]) == [float(row[4]) for row in klines]

    posts = load_sample("x_api_v2_user_timeline")["data"]
    mock_api.inject_fault("x", {"data": posts, "meta": {"result_count": len(posts)}})
    assert set(stream_fetcher("x:a --max-cost 1 --start 2020", "posts")["id"]) == {post["id"] for post in posts}

    transfers = load_sample("etherscan_tokentx")["res"]

    def serve_recorded_transfers(call):
        if "closest" in call.query:
            return {"status": "1", "result": "0" if call.query["closest"] == "after" else "9999999"}
        page = [row for row in transfers if int(row["blockNumber"]) >= int(call.query["startblock"])]
        return {"status": "1", "result": page if call.query["page"] == "1" else []}

    mock_api.services["etherscan"] = serve_recorded_transfers
    rows = stream_fetcher(f"etherscan-token:{transfers[0]['contractAddress']} --start 2017 --end 2018", "transactions")
    assert sorted(rows["amount"]) == pytest.approx(sorted(int(row["value"]) / 1e18 for row in transfers))
