"""Matching of funding symbols to assets, and deduplication of settlements."""

import numpy as np
import pytest

from tests.builders import START_TIME, backtest_actions, make_bars, make_stream
from tradeground_data.market import Market
from tradeground_data.symbols import match_symbols

HOUR = np.timedelta64(3600, "s")
SECOND = np.timedelta64(1, "s")
SPELLINGS = [
    "BTCUSDT",
    "btcusdt",
    "BTC/USDT:USDT",
    "BTC_USDT_USDT",
    "BTC-USDT-SWAP",
    "BTC_USDT",
    "BINANCE:BTCUSDT.P",
    "BTCUSDT_UMCBL",
    "XBTUSDTM",
    "PF_XBTUSD",
    "BTCUSD_PERP",
    "BTC-PERP",
    "BTC-PERPETUAL",
    "BTC-USD",
    "tBTCF0:USTF0",
    "BTCF0:USTF0",
    "TBTCF0:USTF0",
    "BTCUSDT_PERP.A",
    "BTCUSDT.6",
    "BTC-PERPETUAL.2",
    "BTCUSDT-LINEAR.BYBIT",
    "BTC-USDT-SWAP.OKX",
    "PERP_BTC_USDT",
    "BINANCEFTS_PERP_BTC_USDT",
    "BTC-PERP-INTX",
    "BTC",
]


def compute_funding_paid(times, symbols, rates, assets=("BTCUSDT", "ETHUSDT"), hours=10):
    """Return the funding paid on a position of 1,000 in the first asset, at a constant price."""
    bars = dict.fromkeys(assets, make_bars([100] * hours, unit="h"))
    market = Market("test", bars, {"funding": make_stream(times, asset=symbols, rate=rates)})
    return backtest_actions(market, [f"Target {assets[0]} 100%"], venue="perpetual", fee=0).log.funding_paid.sum()


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_funding_symbol_matching_is_symmetric(spelling):
    times = [START_TIME + 8 * HOUR] * 2
    assert compute_funding_paid(times, [spelling, "ETH/USDT:USDT"], [0.01, 0.03]) == pytest.approx(10)
    assert match_symbols(spelling, ["ETHUSDT", "BTCUSDT", "BTCDOMUSDT", "WBTCUSDT"]) == ["BTCUSDT"]


@pytest.mark.parametrize(
    ("asset", "symbols", "expected"),
    [
        ("BTCUSDC", ["BTC/USDT:USDT", "BTC/USDC:USDC"], ["BTC/USDC:USDC"]),
        ("ETHBTC", ["ETHUSDT", "BTCUSDT"], []),
        ("ETH/BTC:BTC", ["ETHUSDT", "ETHBTC"], ["ETHBTC"]),
        ("BTCEUR", ["BTCUSDT"], []),
        ("BNBUSD", ["BNB-USD", "BNBBUSD"], ["BNB-USD"]),
        ("SHIBUSD", ["SHIB-USD", "BTC-USD"], ["SHIB-USD"]),
        ("PERPUSDT", ["PERP-USDT-SWAP", "BTC-PERP"], ["PERP-USDT-SWAP"]),
        ("PERPUSDT", ["PERP_USDT", "PERP_BTC_USDT", "PERP_PERP_USDT"], ["PERP_USDT", "PERP_PERP_USDT"]),
        ("PEPEUSDT", ["1000PEPEUSDT", "PEPE2USDT"], ["1000PEPEUSDT"]),
        ("PEPEUSDT", ["KPEPE", "BTC"], ["KPEPE"]),
        ("1000SHIBUSDT", ["SHIB1000USDT", "BTCUSDT"], ["SHIB1000USDT"]),
        ("BABYDOGEUSDT", ["1MBABYDOGEUSDT", "DOGEUSDT"], ["1MBABYDOGEUSDT"]),
        ("CATUSDT", ["1000CATUSDT", "CATUSDT"], ["CATUSDT"]),
        ("INCHUSDT", ["1INCHUSDT"], []),
        ("AVAUSDT", ["KAVAUSDT", "kavausdt"], []),
        ("TRXUSDT", ["TTRXF0:USTF0", "TBTCF0:USTF0"], ["TTRXF0:USTF0"]),
        ("TRXUSDT", ["TRXF0:USTF0", "BTCF0:USTF0"], ["TRXF0:USTF0"]),
        ("BRK.A", ["BRK.B"], []),
        ("USDCUSDT", ["USDC/USDT:USDT", "BTCUSDC"], ["USDC/USDT:USDT"]),
    ],
)
def test_similar_pairs_are_distinguished(asset, symbols, expected):
    assert match_symbols(asset, symbols) == expected


def test_sole_asset_ignores_funding_of_other_pair():
    assert compute_funding_paid([START_TIME + 8 * HOUR], "ETH/USDT:USDT", 0.01, ["BTCUSDT"]) == pytest.approx(0.1)
    assert compute_funding_paid([START_TIME + 8 * HOUR], "ASSET", 0.01, ["BTCUSDT"]) == pytest.approx(10)


def test_unmatched_asset_and_symbols_are_logged(capsys):
    times = [START_TIME + 8 * HOUR] * 2
    compute_funding_paid(times, ["BTC-PERP", "ETH-PERP"], 0.01)
    assert capsys.readouterr().err == ""
    compute_funding_paid(times, ["CONTRACT_7", "ETH-PERP"], 0.01)
    assert capsys.readouterr().err == (
        "No funding symbol matches BTCUSDT, so --funding-rate 0.0001 applies. "
        "Funding symbols that match no asset: CONTRACT_7.\n"
    )


@pytest.mark.parametrize("offsets_ms", [[0, 0], [0, 7], [-1, 0], [2000], [-1], [0, 15_000]])
def test_settlement_is_charged_once_despite_timestamp_jitter(offsets_ms):
    times = START_TIME + 8 * HOUR + np.array(offsets_ms, "m8[ms]")
    symbols = ["BTCUSDT", "BTC/USDT:USDT"][: len(times)]
    assert compute_funding_paid(times, symbols, 0.01) == pytest.approx(10)


@pytest.mark.parametrize("step", [HOUR, 60 * SECOND])
def test_forward_filled_rate_is_charged_once_per_settlement(step):
    times = np.arange(START_TIME, START_TIME + 20 * HOUR, step)
    rates = 0.001 * (1 + (times - START_TIME) // (8 * HOUR))
    assert compute_funding_paid(times, "BTCUSDT", rates, hours=20) == pytest.approx(2 + 3)


def test_hourly_funding_is_charged_every_hour():
    times = START_TIME + np.arange(1, 11) * HOUR
    assert compute_funding_paid(times, "BTCUSDT", 0.001) == pytest.approx(10)
    assert compute_funding_paid(times, "BTCUSDT", [0.001, 0.002] * 5) == pytest.approx(15)
