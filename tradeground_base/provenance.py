"""The data ranges that an artifact and its inputs were trained or selected on."""

from collections.abc import Iterable
from datetime import datetime

from tradeground_base.config import BaseConfig


class DataRange(BaseConfig):
    """The half-open time interval [`start`, `end`) of one market."""

    market: str
    start: datetime
    end: datetime
    simulator_seed: int | None = None

    def leaks_into(self, test_range: "DataRange") -> bool:
        """Return whether this range ends after `test_range` starts, on the same data source.

        Real markets are correlated, so they all count as one source. Each simulator seed is a separate source.
        """
        return self.simulator_seed == test_range.simulator_seed and self.end > test_range.start


def merge_data_ranges(*groups: Iterable[DataRange]) -> tuple[DataRange, ...]:
    """Concatenate `groups` in order, without duplicates."""
    return tuple(dict.fromkeys(data_range for group in groups for data_range in group))
