"""Import a million-row, 156-column order book, against `pandas.read_csv`, which only parses it."""

import multiprocessing
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.timing import get_peak_memory_bytes, require_agreement, time_against_peer
from tests.support.order_book import write_order_book

ROW_COUNT = 1_000_000
ROUND_COUNT = 3


def run_benchmark() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory) / "BTC_1sec.csv"
        write_order_book(path, ROW_COUNT)
        file_bytes = path.stat().st_size
        result = time_against_peer(
            lambda: _run_in_subprocess(_import_book, path),
            lambda: _run_in_subprocess(_read_with_pandas, path),
            ROUND_COUNT,
        )
    our_totals, our_bytes = result.our_output
    peer_totals, peer_bytes = result.peer_output
    require_agreement(np.allclose(our_totals, peer_totals, rtol=1e-6), f"totals {our_totals} and {peer_totals}")
    sizes = {"file_gb": file_bytes, "our_peak_gb": our_bytes, "peer_peak_gb": peer_bytes}
    return result.build_report("pandas.read_csv", "rows/s", ROW_COUNT) | {
        name: round(size / 1e9, 2) for name, size in sizes.items()
    }


def _run_in_subprocess(compute_totals: Callable[[Path], list[float]], path: Path) -> tuple[list[float], int]:
    """Return the totals and the peak memory in bytes. A new process isolates each side's peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_run_and_measure_memory, compute_totals, path).result()


def _run_and_measure_memory(compute_totals: Callable[[Path], list[float]], path: Path) -> tuple[list[float], int]:
    totals = compute_totals(path)
    return totals, get_peak_memory_bytes()


def _import_book(path: Path) -> list[float]:
    from tradeground_data.readers.config import ImportConfig
    from tradeground_data.store import import_files

    with tempfile.TemporaryDirectory(dir=path.parent) as output_directory:
        book = import_files([path], Path(output_directory), ImportConfig()).streams["book"]
    depth = book["ask_price_14"] * book["ask_size_14"]
    return [
        len(book),
        book["bid_price_3"].sum(),
        depth.sum(),
        book["bids_limit_notional_7"].astype(float).sum(),
    ]


def _read_with_pandas(path: Path) -> list[float]:
    book = pd.read_csv(path)
    price = book["midpoint"] * (1 + book["bids_distance_3"])
    return [len(book), price.sum(), book["asks_notional_14"].sum(), book["bids_limit_notional_7"].sum()]
