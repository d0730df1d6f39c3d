"""Action parsing, and the effect of each action kind on exposure."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from playground.agents.time_scales import merge_actions
from playground.engine.actions import (
    BUY,
    HOLD,
    INVALID,
    SELL,
    TARGET,
    ActionSpace,
    ParsedAction,
    TradeAction,
    compute_exposure_change,
)
from playground.protocol.completion import (
    build_completion_pattern,
    format_completion,
    is_complete,
    parse_completion,
    split_completion,
)

SPOT = ActionSpace(["BTCUSDT"])
PERPETUAL = ActionSpace(["BTCUSDT"], -2, 2)
PORTFOLIO = ActionSpace(["A", "B", "C"])

VALID_SPELLINGS = {
    TradeAction(BUY, 0.25): [
        "Buy 25% (of cash)",
        "Buy 25% (of cash, or of a short)",
        "buy 25% of my available cash.",
        "Buy 25% BTC",
        "Buy...25%",
        "Buy 25% of $btc",
        "Buy Bitcoin (BTC) with 25% of cash",
        "Buy BTC/USDT, 25%",
        "BTCUSDT: Buy 25%",
        "Buy 25% of the asset",
        "**Buy 25%**",
        "__Buy__ **25**%",
        "`Buy 25 percent`",
        '"Buy(25%)"',
        "Action: BUY - 25%",
        "Buy\n25\N{FULLWIDTH PERCENT SIGN}",
        "Buy\N{NO-BREAK SPACE}\N{FULLWIDTH DIGIT TWO}\N{FULLWIDTH DIGIT FIVE}%",
        r"\boxed{Buy 25\%}",
        "买入25%",
    ],
    TradeAction(SELL, 0.5): ["Sell 50% (of the holding)", "Sell half", "Sell 50% of my BTC position"],
    TradeAction(SELL, 1.0): ["Sell all", "Sell all of the holdings!"],
    TradeAction(TARGET, 0.125): [
        "Target 12.5% (of equity)",
        "Target 12.5% (of equity, from -200% to 200%)",
        "Target: 12,5%",
        "Target\N{FULLWIDTH COLON}12.5%",
        "Set target position to +12.5%",
        "Target = 12.5% long",
    ],
    TradeAction(TARGET, -0.5): ["Target -50%", "Target \N{MINUS SIGN}50%", "Target 50% short", "Target: **-50%**"],
    TradeAction(HOLD): [
        "Hold.",
        "Hold\N{IDEOGRAPHIC FULL STOP}",
        "*HOLD*",
        "Hold BTC",
        "Hold current position",
        "Hold (no change)",
        "Do nothing",
    ],
}
INVALID_SPELLINGS = {
    "unrecognized_action": [
        "Buy 25% of equity",
        "Sell 25% of cash",
        "Target 25% cash",
        "Target 25% of the position",
        "Sell to 25%",
        "Buy 25% or Hold",
        "Buy 25% if it dips",
        "Do not buy 25%",
        "Buy 25%?",
        "~~Buy 25%~~",
        "Buy 20-25%",
        "Buy 20% 25%",
        "Buy 1,000%",
        "Buy 2 5%",
        "Buy 1e1%",
        "Buy 2\N{SUPERSCRIPT TWO}%",
        "Buy Sell 25%",
        "Target - 25%",
        "Target -25% long",
        "Hold 25%",
        "Hold cash",
        "25%",
        "Invalid",
        "...",
        "Buy 25%" + "." * 300,
    ],
    "missing_percentage": ["Buy", "Buy 25", "Target 0.25", "Buy $25"],
    "unknown_asset": ["Buy 25% ETH", "Hold ETH"],
    "duplicate_asset": ["Buy 25%; Sell 10%", "Buy 25%, 10%", "Hold; Buy 25%"],
    "out_of_range": ["Buy 101%", "Sell -5%", "Target 201%"],
    "empty": [" "],
}


@pytest.mark.parametrize(
    ("text", "expected"), [(text, action) for action, texts in VALID_SPELLINGS.items() for text in texts]
)
def test_unambiguous_spelling_is_valid(text, expected):
    completion = f"<thinking>RSI is low.</thinking>\n<action>{text}</action>"
    assert parse_completion(completion, PERPETUAL) == ParsedAction((expected,))


@pytest.mark.parametrize(
    ("text", "expected_cause"), [(text, cause) for cause, texts in INVALID_SPELLINGS.items() for text in texts]
)
def test_ambiguous_spelling_is_invalid(text, expected_cause):
    assert PERPETUAL.parse_orders(text) == ((TradeAction(INVALID),), expected_cause)


@pytest.mark.parametrize(
    "text",
    [
        "Target A 60%; Target B 40%",
        "Target B 40%; Target A 60%;",
        "target a 60%, b 40%",
        "Target 60% A and 40% B",
        "Target A 60% Target B 40%",
        "- Target asset A 60% (of equity)\n- Target asset B 40% (of equity)",
        "1. A: Target 60%\n2. B: Target 40%\n3. C: Hold",
    ],
)
def test_rebalance_has_one_order_per_asset(text):
    assert PORTFOLIO.parse_orders(text).orders == (TradeAction(TARGET, 0.6, 0), TradeAction(TARGET, 0.4, 1))


@pytest.mark.parametrize(
    ("text", "expected_cause"),
    [
        ("Target A 60%; Target A 40%", "duplicate_asset"),
        ("Target A 60%; Hold A", "duplicate_asset"),
        ("Target A 60%; Target 40%", "missing_asset"),
        ("Target A 60%; Target D 40%", "unknown_asset"),
        ("Target A 60%; Target B 140%", "out_of_range"),
        ("Target A and B 50%", "unrecognized_action"),
        ("Sell A; Buy B 50%", "unrecognized_action"),
    ],
)
def test_one_invalid_order_invalidates_rebalance(text, expected_cause):
    assert PORTFOLIO.parse_orders(text) == ((TradeAction(INVALID),), expected_cause)


def test_alias_of_two_assets_is_invalid():
    action_space = ActionSpace(["BTCUSDT", "BTCEUR", "ETHUSDT"])
    assert action_space.parse_orders("Buy BTC 5%").invalid_cause == "unknown_asset"
    assert action_space.parse_order("Buy ether 5%") == TradeAction(BUY, 0.05, 2)


@given(st.lists(st.tuples(st.sampled_from([BUY, SELL, TARGET]), st.integers(0, 100)), min_size=14, max_size=14))
def test_written_orders_round_trip_for_unusual_tickers(sizes):
    tickers = [
        "ALL",
        "CASH",
        "HOLD",
        "BUY",
        "AND",
        "A",
        "a",
        "BRK.B",
        "^GSPC",
        "600519",
        "1INCH",
        "BTC/USDT:USDT",
        "贵州茅台",
    ]
    action_space = ActionSpace([*tickers, "Brent crude; spot"])
    orders = tuple(TradeAction(kind, percent / 100, index) for index, (kind, percent) in enumerate(sizes))
    assert action_space.parse_orders(action_space.format_orders(orders)).orders == orders


@pytest.mark.parametrize(
    ("completion", "expected_cause"),
    [
        ("", "empty"),
        ("Buy 25%", "no_action_tag"),
        ("<action>Buy 25%", "unclosed_action_tag"),
        ("<action>Buy 25%</action><action>Hold</action>", "multiple_action_tags"),
        ("<think>Maybe <action>Buy 100%</action>", "unclosed_thinking"),
        ("<think><thinking>up</thinking><action>Buy 100%</action>", "unclosed_thinking"),
        ("<think>up</thinking><action>Buy 100%</action>", "unclosed_thinking"),
        ('<thinking step="1">Maybe <action>Buy 100%</action>', "unclosed_thinking"),
        ("<thinking>Use <thinking></thinking>, then <action>Buy 100%</action>", "unclosed_thinking"),
        ("<THINK>Maybe <action>Buy 100%</action></THINK>", "action_in_thinking"),
        ("Maybe <action>Buy 100%</action></think>", "action_in_thinking"),
        ("<thinking>up</thinking><action>Buy 100%</action> is a draft.</think>", "action_in_thinking"),
    ],
)
def test_malformed_completion_has_cause_and_is_incomplete(completion, expected_cause):
    assert parse_completion(completion, SPOT) == ((TradeAction(INVALID),), expected_cause)
    assert not is_complete(completion)


@pytest.mark.parametrize(
    "thinking",
    [
        "<think>Draft: <thinking>up</thinking><action>Buy 100%</action></think><thinking>flat</thinking>",
        "Draft: <thinking>up</thinking><action>Buy 100%</action></think>",
        "I need an <action> tag.</think>",
        "<thinking>Use <thinking></thinking>, then <action>Buy 100%</action></thinking>",
        "<think>\n<think>flat</think>",
        "<thinking>a < thinking> b</thinking>",
    ],
)
def test_only_action_after_thinking_trades(thinking):
    assert split_completion(thinking + "<action>Sell 5%</action>").action == "Sell 5%"


def test_merged_windows_average_every_asset():
    votes = [PORTFOLIO.parse_orders(text) for text in ("Target A 60%; Target B 40%", "Target A 20%", "Buy")]
    assert merge_actions(votes, np.zeros(3), PORTFOLIO).orders == (
        TradeAction(TARGET, 0.4, 0),
        TradeAction(TARGET, 0.2, 1),
    )


def test_merged_windows_keep_most_frequent_cause():
    votes = [parse_completion(text, SPOT) for text in ("Buy", None, None)]
    assert merge_actions(votes, np.zeros(1), SPOT).invalid_cause == "cut_off"


@pytest.mark.parametrize(
    ("action", "exposure", "expected"),
    [
        (TradeAction(BUY, 0.5), [0.2, 0.4], 0.2),
        (TradeAction(BUY, 0.5), [0.8, 0.7], 0.0),
        (TradeAction(BUY, 0.5), [-0.6, 0.4], 0.3),
        (TradeAction(SELL, 0.25), [0.2, 0.4], -0.05),
        (TradeAction(SELL, 0.25), [-0.2, 0.4], 0.0),
        (TradeAction(TARGET, 0.1, 1), [0.2, 0.4], -0.3),
        (TradeAction(HOLD), [0.2, 0.4], 0.0),
        (TradeAction(INVALID), [0.2, 0.4], 0.0),
    ],
)
def test_exposure_change_of_each_action_kind(action, exposure, expected):
    assert compute_exposure_change(action, np.array(exposure)) == pytest.approx(expected)


@pytest.mark.parametrize("assets", [["A"], ["A", "B"], ["A", "B", "C"]], ids=len)
def test_grammar_names_the_asset_only_if_there_are_several(assets):
    pattern = re.compile(build_completion_pattern(ActionSpace(assets)))
    assert bool(pattern.fullmatch(format_completion("", "Buy A 5%"))) == (len(assets) > 1)
    assert bool(pattern.fullmatch(format_completion("", "Buy 5%"))) == (len(assets) == 1)
