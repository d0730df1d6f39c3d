from dataclasses import replace

import numpy as np
import pytest

from playground.config import BacktestConfig
from playground.engine.venue_specs import VENUES, list_unused_keys
from playground.scenario import TradingScenario
from tests.builders import backtest_actions, make_market
from tradeground_base.errors import UserError


def test_unknown_venue_error_lists_registered_venues():
    with pytest.raises(UserError, match="'exchange', 'book', 'pool' or 'perpetual'"):
        BacktestConfig.parse_values({"venue": "futures"})


@pytest.mark.parametrize(
    ("venue", "key"), [(name, key) for name, spec in VENUES.items() for key in list_unused_keys(spec)]
)
def test_unused_key_is_rejected(venue, key):
    config = BacktestConfig.parse_values({"venue": venue, key: 2 if key == "leverage" else 0.01})
    with pytest.raises(UserError, match=f"{key} has no effect on the {venue} venue"):
        TradingScenario(make_market([100, 100]), config)


def test_engine_follows_spec_rather_than_name(monkeypatch):
    margin_venue = replace(VENUES["perpetual"], name="exchange", pays_funding=False, default_fee=0.0)
    monkeypatch.setitem(VENUES, "exchange", margin_venue)
    result = backtest_actions(make_market([100, 90, 80]), ["Target -200%"], venue="exchange", leverage=2)
    np.testing.assert_allclose(result.log.equity, [1000, 1200, 1400])
