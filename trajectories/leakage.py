"""Prevent data leakage: reject stored runs and examples from the test period as training data."""

from datetime import datetime

from playground.config import parse_utc_timestamp
from playground.training_data import find_test_period_start
from tradeground_base.errors import UserError
from tradeground_data.simulator.config import MIN_TRAINING_SEED
from tradeground_data.source import MarketSource
from trajectories.runs import Run


def raise_if_test_run(run: Run, end: datetime | None) -> None:
    """Raise UserError if `run`, or the training data of its agent, overlaps the test data.

    On a simulated market the test data is the test seeds. Otherwise it starts at `end`, which defaults to the start
    of the market's last fifth.
    """
    data_range = run.span
    source = run.parse_config(MarketSource)
    if source.is_simulated:
        raise_if_test_seed(str(run.folder), data_range.simulator_seed)
        return
    test_start = end or _get_default_test_start(run, source)
    test_start_text = format_timestamp_flag(test_start)
    run_end = min(data_range.end, parse_utc_timestamp(run.manifest.config["end"] or data_range.end))
    if run_end > test_start:
        raise UserError(
            f"{run.folder} ends at {format_timestamp_flag(data_range.end)}, "
            f"but the test period begins at {test_start_text}. "
            f"Make the run again with --end {test_start_text}, or pass a later --end here and evaluate after it."
        )
    training_ends = [
        training_range.end
        for training_range in run.manifest.trained_on
        if training_range.simulator_seed == data_range.simulator_seed
    ]
    if training_ends and max(training_ends) > max(test_start, data_range.end):
        raise UserError(
            f"The agent of {run.folder} was trained up to {format_timestamp_flag(max(training_ends))}, "
            f"in the test period. Retrain it with --end {test_start_text}."
        )


def raise_if_test_seed(location: str, seed: int | None) -> None:
    """Raise UserError if `seed` is a simulator test seed. `location` names the data in the message."""
    if seed is not None and seed < MIN_TRAINING_SEED:
        raise UserError(
            f"{location} is from simulator seed {seed}, and seeds below {MIN_TRAINING_SEED} are kept for tests. "
            f"Make the run again with --market sim:PRESET,seed={2 * MIN_TRAINING_SEED}."
        )


def _get_default_test_start(run: Run, source: MarketSource) -> datetime:
    try:
        return find_test_period_start(source.load_market(), None, None)
    except (UserError, OSError):
        raise UserError(
            f"The market of {run.folder} ({source.market}) cannot be loaded, so its test period is unknown. "
            "Pass the start of the test period as --end."
        ) from None


def format_timestamp_flag(timestamp: datetime) -> str:
    """Format `timestamp` as the value of a flag such as --end."""
    return f"{timestamp:%Y-%m-%dT%H:%M:%S}"
