"""Helpers that build and import price files for the reader tests."""

import re
import shlex

import numpy as np
import pandas as pd

from tests.support.flags import parse_flags
from tradeground_data.readers.config import ImportConfig
from tradeground_data.readers.importer import read_files
from tradeground_data.tables import MarketTables


def import_texts(directory, texts_by_name, stored=None, **options):
    """Write each text to its file name, and return the streams after importing all onto `stored`."""
    for name, text in texts_by_name.items():
        (directory / name).write_text(text, encoding="utf-8")
    frames = read_files([directory / name for name in texts_by_name], ImportConfig(**options))
    return MarketTables("test", stored or {}).merge_rows(frames).streams


def import_bars(directory, text, name="prices.csv", **options):
    return import_texts(directory, {name: text}, **options)["bars"]


def parse_hint(error):
    """Return the config values of the last flags that the error message suggests adding."""
    flags = re.findall(r"[Aa]dd (--.*?)\.(?: |$)", str(error.value))[-1]
    return parse_flags(ImportConfig, shlex.split(flags))


def make_candles(row_count=40, start="2024-03-04", freq="h", seed=0):
    """Return a random walk in which each bar opens at the previous close."""
    rng = np.random.default_rng(seed)
    path = (200 * np.exp(rng.normal(0, 0.01, row_count + 1).cumsum())).round(2)
    candles = pd.DataFrame({"time": pd.date_range(start, periods=row_count, freq=freq)})
    candles["open"] = path[:-1]
    candles["high"] = (np.maximum(path[:-1], path[1:]) + rng.uniform(0.1, 1, row_count)).round(2)
    candles["low"] = (np.minimum(path[:-1], path[1:]) - rng.uniform(0.1, 1, row_count)).round(2)
    candles["close"] = path[1:]
    candles["volume"] = rng.integers(1, 50, row_count).astype(float)
    return candles


def format_flat_bars(closes, start="2024-01-01"):
    dates = pd.date_range(start, periods=len(closes))
    rows = [f"{date:%Y-%m-%d},{close},{close},{close},{close}\n" for date, close in zip(dates, closes, strict=True)]
    return "date,open,high,low,close\n" + "".join(rows)
