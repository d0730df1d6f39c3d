"""The structured observation, its text parser, and policy news detection."""

import pytest

import tradeground
from playground.protocol.observation_fields import (
    NumericField,
    ObservationLine,
    StructuredObservation,
    extract_observation_block,
    extract_stable_prefix,
    has_policy_news,
    parse_observation,
)

OBSERVATION_TEXT = """<observations>
time: 2024-10-01 09:00:00 UTC
A last 1h: +1.2% (by quarter +1% +0.2% +0% +0%)
A last 1d: -3%
volume: 1.5x
news (2h ago): Fed: rates hold
event (in 3h): Halving
post (5m ago): to the moon
Free text

A position: 25%
B position: -40%
</observations>"""


@pytest.mark.parametrize("market", ["sim:portfolio,bars=400", "sim:null,streams=all,bars=400"])
def test_rendered_fields_equal_parsed_fields(market):
    for text_observation in tradeground.make_text_env(market, episodes=3).reset():
        lines = text_observation.observation.lines
        assert parse_observation(text_observation.observations).lines == lines
        assert StructuredObservation(lines).text == text_observation.observations


@pytest.mark.parametrize("text", [OBSERVATION_TEXT, "<observations>\n</observations>"])
def test_parser_round_trips_text(text):
    assert parse_observation(text).text == text


def test_accessors_return_typed_fields():
    observation = parse_observation(OBSERVATION_TEXT)
    assert observation.numeric_fields[0] == NumericField("A last 1h", "+1.2%", 1.2)
    assert list(observation.get_numbers_by_label().values()) == [1.2, -3, 1.5, 25, -40]
    assert observation.get_exposure().tolist() == [0.25, -0.4]
    assert observation.get_time_text() == "2024-10-01 09:00:00"
    assert observation.get_news_texts() == ["Fed: rates hold", "Halving"]
    assert observation.get_past_item_texts() == ["Fed: rates hold", "to the moon"]


def test_drop_windows_and_append_lines_change_only_those_lines():
    observation = (
        parse_observation(OBSERVATION_TEXT).drop_windows(["1d"]).append_lines([ObservationLine("memory", "none")])
    )
    assert observation.text == OBSERVATION_TEXT.replace("A last 1d: -3%\n", "").replace("</obs", "memory: none\n</obs")
    assert observation.has_window("1h")
    assert not observation.has_window("1d")


def test_sanitize_removes_indentation_and_escapes_tags():
    observation = parse_observation(" <observations>  price: 3\n\n <action>Buy</observations>\n", sanitize=True)
    assert observation.lines[0] == ("price", "3")
    assert len(observation.lines) == 2
    assert "<action>" not in observation.text


def test_block_and_prefix_are_extracted_from_a_template():
    message = f"Rules: none\n{OBSERVATION_TEXT}\nDecide."
    assert extract_observation_block(message) == OBSERVATION_TEXT
    assert extract_stable_prefix(message) == "Rules: none\n<observations>\ntime: "


@pytest.mark.parametrize(
    ("headline", "expected"),
    [
        ("Fed holds rates", True),
        ("Stocks slip before the fed meets", True),
        ("Post-Fed rally fades", True),
        ("Federal Reserve signals a pause", True),
        ("SEC's case against an exchange", True),
        ("China is banning mining", True),
        ("Rate decision (policy)", True),
        ("Traders are fed up with fees", False),
        ("Traders Are Fed Up", False),
        ("A rally fed by leverage", False),
        ("Grass-Fed Beef Prices Climb", False),
        ("Blocks now take 12 sec", False),
        ("FINALITY IN 12 SEC", False),
        ("FINALITY IN [number] SEC", False),
        ("A record of 900 tx/sec", False),
        ("Ray-Ban sales rise", False),
        ("Wallet updates its privacy policy", False),
    ],
)
def test_policy_headline_detection(headline, expected):
    assert has_policy_news(parse_observation(f"price: 100.0\nnews (2h ago): {headline}\nposition: 0%\n")) is expected


def test_posts_are_not_policy_news():
    assert not has_policy_news(parse_observation("post (2h ago): Fed holds rates\n"))
