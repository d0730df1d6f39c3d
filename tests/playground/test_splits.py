from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest

from playground.splits import split_train_validation
from sft.demonstrations import DemonstrationSet, split_by_time
from tests.builders import generate_random_walk, write_bars
from tradeground.learners import LEARNERS
from tradeground_base.errors import UserError
from tradeground_base.provenance import DataRange

DAYS = np.arange("2024-01-01", "2024-03-01", dtype="datetime64[D]").astype("datetime64[us]")
FEBRUARY = datetime(2024, 2, 1, tzinfo=UTC)


def test_default_split_holds_out_the_last_15_percent():
    assert split_train_validation(range(10, 60)) == (range(10, 53), range(53, 60))
    assert split_train_validation(range(10, 60), gap=3) == (range(10, 50), range(53, 60))
    assert split_train_validation(range(10, 60), round_up=True) == (range(10, 52), range(52, 60))


def test_validation_start_sets_the_boundary():
    assert split_train_validation(range(10, 60), DAYS, FEBRUARY, gap=2) == (range(10, 29), range(31, 60))


@pytest.mark.parametrize(("indices", "timestamps"), [(range(31), DAYS), (range(29, 60), DAYS), (range(60), None)])
def test_validation_start_must_leave_dated_data_on_both_sides(indices, timestamps):
    with pytest.raises(UserError, match=r"validation_start \(2024-02-01"):
        split_train_validation(indices, timestamps, FEBRUARY, gap=2)


@pytest.mark.parametrize("learner", ["dqn", "finrl", "archetype", "ppo", "sft", "rl", "online", "prm", "orm"])
def test_every_learner_accepts_validation_start(learner, tmp_path):
    market = str(write_bars(tmp_path / "bars.csv", generate_random_walk(200)))
    split = (
        LEARNERS[learner].config_class.parse_values({"market": market, "validation_start": "2024-02-01"}).build_split()
    )
    assert split.training.end_bar == 30
    assert split.validation.data_range.start == FEBRUARY


def test_demonstrations_are_held_out_from_validation_start():
    steps = pd.DataFrame({"time": pd.to_datetime(DAYS, utc=True)})
    span = DataRange(market="bars", start=steps["time"].min(), end=steps["time"].max())
    (lessons,) = split_by_time([DemonstrationSet("teacher", steps, None, None, (span,), {}, "row")], FEBRUARY)
    assert lessons.steps["held_out"].tolist() == [False] * 31 + [True] * 29
