"""All 101 alphas on a million bars and one thread, against KunQuant at its fastest: float32 and the widest vectors."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np

from benchmarks.timing import get_peak_memory_bytes, require_agreement, time_against_peer
from finrl_baseline.alphas import ALPHA_COUNT, MAX_LOOKBACK_ROWS, alpha_matrix
from finrl_baseline.alphas.matrix import MAX_ALPHA_MAGNITUDE, read_inputs
from tradeground_data.market import Market
from tradeground_data.source import MarketSource

BAR_COUNT = 1_000_000


def run_benchmark() -> dict[str, Any]:
    # Measured first, because a child process on Linux inherits its parent's peak memory.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        peak_bytes = pool.submit(_measure_peak_bytes).result()
    from benchmarks.kunquant_alphas import build_alpha_runner

    market = _simulate_market()
    result = time_against_peer(
        lambda: alpha_matrix(market), build_alpha_runner(read_inputs(market, "SIM")), round_count=15
    )
    # Row 0 precedes the first bar. The peer has NaN where the series has no history yet.
    pairs = zip(
        result.our_output[1:].T, result.peer_output.clip(-MAX_ALPHA_MAGNITUDE, MAX_ALPHA_MAGNITUDE), strict=True
    )
    agreement = [
        np.isclose(our_values, peer_values.T.ravel(), atol=1e-3)[MAX_LOOKBACK_ROWS:].mean()
        for our_values, peer_values in pairs
    ]
    # The peer breaks ties by rounding error, which changes the few alphas that rank mathematically equal values.
    require_agreement(bool(np.mean(agreement) > 0.95 and np.median(agreement) > 0.99), "the alphas")
    return result.build_report("KunQuant (float32)", "alpha values/s", BAR_COUNT * ALPHA_COUNT) | {
        "our_peak_gb": round(peak_bytes / 1e9, 2),
        "values_that_agree": round(float(np.mean(agreement)), 4),
        "alphas_under_95_percent": [number for number, fraction in enumerate(agreement, 1) if fraction < 0.95],
    }


def _simulate_market() -> Market:
    return MarketSource(market=f"sim:null,bars={BAR_COUNT},noise=0.002").load_market()


def _measure_peak_bytes() -> int:
    alpha_matrix(_simulate_market())
    return get_peak_memory_bytes()
