"""A synthetic order book file, for tests and benchmarks."""

from pathlib import Path

import numpy as np
import pandas as pd

_LEVELS = 15
_DISTINCT_ROWS = 5_000


def write_order_book(path: Path, row_count: int) -> None:
    """Write a CSV in the FinRL task's layout, in which levels are float32 values and most flows are zero."""
    rng = np.random.default_rng(0)
    distinct_count = min(row_count, _DISTINCT_ROWS)
    midpoint = np.round(56_000 + rng.normal(0, 5, distinct_count).cumsum(), 2) + 0.005
    columns = {"midpoint": midpoint.round(3), "spread": np.full(distinct_count, 0.01)}
    columns |= {name: rng.lognormal(8, 2, distinct_count) for name in ("buys", "sells")}
    shape = (_LEVELS, distinct_count)
    for side, sign in (("bids", -1), ("asks", 1)):
        ticks = rng.integers(1, 300, shape).cumsum(axis=0)
        blocks = {
            "distance": sign * (ticks - ticks[0] + 0.5) / 100 / midpoint,
            "notional": rng.lognormal(8, 2, shape),
        }
        for flow, nonzero_fraction in (("cancel", 0.4), ("limit", 0.4), ("market", 0.05)):
            blocks[f"{flow}_notional"] = rng.lognormal(8, 2, shape) * (rng.random(shape) < nonzero_fraction)
        for name, block in blocks.items():
            columns |= {f"{side}_{name}_{level}": row.astype("f4").astype("f8") for level, row in enumerate(block)}
    header, *lines = pd.DataFrame(columns).to_csv(index=False).splitlines()
    times = np.datetime64("2021-04-07T11:32:42.122161") + np.arange(row_count).astype("m8[s]")
    with path.open("w") as file:
        file.write(f",system_time,{header}\n")
        file.writelines(
            f"{row},{str(time).replace('T', ' ')}+00:00,{lines[row % distinct_count]}\n"
            for row, time in enumerate(times)
        )
