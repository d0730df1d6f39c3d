"""Parse and format completions, which consist of a `<thinking>` block and one `<action>` block."""

import re
from typing import NamedTuple

from playground.engine.action_parser import InvalidCause
from playground.engine.actions import ORDER_SEPARATOR, ActionSpace, ParsedAction

THINKING_START_TAG = "<thinking>"
THINKING_END_TAG = "</thinking>"
ACTION_END_TAG = "</action>"
# Reasoning models use <think> natively.
_TAG = re.compile(
    r"<(?P<indent>\s*+)(?P<slash>/?)\s*+(?P<name>thinking|think|action)(?:\s[^<>]*+)?>", re.IGNORECASE | re.ASCII
)
_TAG_ESCAPES = str.maketrans(
    {
        "<": "\N{SINGLE LEFT-POINTING ANGLE QUOTATION MARK}",
        ">": "\N{SINGLE RIGHT-POINTING ANGLE QUOTATION MARK}",
    }
)
_PERCENT_PATTERN = r"100|[1-9]?[0-9](\.[0-9]{1,2})?"
_STOP_PERCENT_PATTERN = r"([1-9][0-9]?(\.[0-9]{1,2})?|0\.[0-9]?[1-9])%"
_STOPS_PATTERN = f"(, stop-loss {_STOP_PERCENT_PATTERN})?(, take-profit {_STOP_PERCENT_PATTERN})?"
# The thinking may hold a comparison, but no tag.
_THINKING_PATTERN = rf"{THINKING_START_TAG}([^<]|<[=0-9$+-]|< [^\s</])*{THINKING_END_TAG}"
HOLD_PATTERN = rf"{_THINKING_PATTERN}\n<action>Hold{ACTION_END_TAG}"
"""The grammar of a completion that places no order."""
_MAX_PERMUTED_ASSETS = 4
_MAX_ENUMERATED_ASSETS = 64


class ParsedCompletion(NamedTuple):
    thinking: str
    action: str | None
    """The text of the only action outside the thinking. None if there are none or several, or a tag is open."""
    invalid_cause: InvalidCause | None = None
    """Why `action` is None."""


def split_completion(text: str) -> ParsedCompletion:
    """Split a completion into its thinking and its action text, in time linear in its length."""
    thinking_spans: list[slice] = []
    action_spans: list[slice] = []
    open_name = None
    content_start = 0
    depth = 0
    previous_tag_end = 0
    has_action_tag = False
    for tag in _TAG.finditer(text):
        name = tag["name"].lower()
        has_action_tag |= name == "action" and not tag["slash"]
        if not tag["slash"]:
            if open_name is None:
                open_name = name
                content_start = tag.end()
                depth = 1
            elif name == open_name and not tag["indent"] and text[previous_tag_end : tag.start()].strip():
                # A model that quotes the format nests a pair of tags. A doubled opening tag is not nesting, nor is
                # "< think>", which `build_completion_pattern` allows as text.
                depth += 1
        elif name == open_name:
            depth -= 1
            if depth == 0:
                spans = action_spans if name == "action" else thinking_spans
                spans.append(slice(content_start, tag.start()))
                open_name = None
        elif name != "action" and open_name in (None, "action"):
            # The chat template opened the thinking, so all text before this closing tag is thinking.
            thinking_spans = [slice(0, tag.start())]
            action_spans = []
            open_name = None
        previous_tag_end = tag.end()

    if open_name not in (None, "action"):
        thinking_spans.append(slice(content_start, None))
    thinking = "\n".join(text[span].strip() for span in thinking_spans)
    if open_name == "action":
        return ParsedCompletion(thinking, None, InvalidCause.UNCLOSED_ACTION_TAG)
    if open_name is not None:
        return ParsedCompletion(thinking, None, InvalidCause.UNCLOSED_THINKING)
    if len(action_spans) > 1:
        return ParsedCompletion(thinking, None, InvalidCause.MULTIPLE_ACTION_TAGS)
    if not action_spans:
        return ParsedCompletion(
            thinking, None, InvalidCause.ACTION_IN_THINKING if has_action_tag else InvalidCause.NO_ACTION_TAG
        )
    return ParsedCompletion(thinking, text[action_spans[0]].strip())


def parse_completion(text: str | None, action_space: ActionSpace) -> ParsedAction:
    """Return the orders of a completion, or the cause of its being invalid. `text` is None if it was cut off."""
    if text is None:
        return ParsedAction.from_cause(InvalidCause.CUT_OFF)
    if not text.strip():
        return ParsedAction.from_cause(InvalidCause.EMPTY)
    parsed_completion = split_completion(text)
    if parsed_completion.invalid_cause:
        return ParsedAction.from_cause(parsed_completion.invalid_cause)
    return action_space.parse_orders(parsed_completion.action or "")


def strip_thinking(text: str) -> str:
    """Return the text after the last thinking tag, or "" if that tag opens a thinking block."""
    thinking_tags = [tag for tag in _TAG.finditer(text) if tag["name"].lower() != "action"]
    if not thinking_tags:
        return text
    return text[thinking_tags[-1].end() :] if thinking_tags[-1]["slash"] else ""


def is_complete(text: str) -> bool:
    """Return whether generation can stop. An action quoted inside the thinking does not end the completion."""
    return split_completion(text).action is not None


def format_completion(thinking: str, action: str) -> str:
    return f"{THINKING_START_TAG}{escape_tags(thinking)}{THINKING_END_TAG}\n<action>{action}{ACTION_END_TAG}"


def format_history_turn(completion: str, action: str) -> str:
    """Render a completion again for later prompts, so that a tag in the model's text cannot forge an observation."""
    return format_completion(split_completion(completion).thinking, action)


def escape_tags(text: str) -> str:
    """Replace angle brackets with similar characters, so that `text` contains no protocol or chat template tag."""
    return text.translate(_TAG_ESCAPES)


def build_completion_pattern(action_space: ActionSpace) -> str:
    """Return a regular expression for constrained decoding, which matches valid completions.

    An action has at most one order per asset. With more than 4 assets its orders follow the market's asset order,
    because a pattern that allows every permutation without a repeat has exponential size. With more than 64 assets
    even that pattern approaches the limits of grammar engines, so a repeated asset is left to the parser to reject.
    """
    symbols = action_space.asset_symbols
    assets = [f" {re.escape(symbol)}" for symbol in symbols] if len(symbols) > 1 else [""]
    orders = [_build_order_pattern(asset, action_space) for asset in assets]
    if len(orders) <= _MAX_PERMUTED_ASSETS:
        action = _match_any_order(orders)
    elif len(orders) <= _MAX_ENUMERATED_ASSETS:
        action = _match_subsequence(orders)
    else:
        order = _build_order_pattern(f"({'|'.join(assets)})", action_space)
        action = f"{order}({ORDER_SEPARATOR}{order})*"
    return rf"{_THINKING_PATTERN}\n<action>(Hold|{action}){ACTION_END_TAG}"


def _build_order_pattern(asset: str, action_space: ActionSpace) -> str:
    if action_space.lowest_target == 0 and action_space.highest_target == 1:
        return f"(Buy|Sell|Target){asset} ({_PERCENT_PATTERN})%{_STOPS_PATTERN}"
    sign = "-?" if action_space.lowest_target < 0 else ""
    # Above 100%, targets are multiples of 5%.
    max_percent = int(action_space.highest_target * 100)
    hundreds = "|".join(map(str, range(1, max_percent // 100)))
    target_percents = [_PERCENT_PATTERN, *map(str, range(max(max_percent // 100 * 100, 105), max_percent + 1, 5))]
    if hundreds:
        target_percents.append(f"({hundreds})[0-9][05]")
    return (
        f"((Buy|Sell){asset} ({_PERCENT_PATTERN})|Target{asset} {sign}({'|'.join(target_percents)}))%{_STOPS_PATTERN}"
    )


def _match_any_order(orders: list[str]) -> str:
    """Return a pattern for one or more of `orders`, each at most once, in any sequence."""
    if len(orders) == 1:
        return orders[0]
    return "|".join(
        f"{order}({ORDER_SEPARATOR}({_match_any_order(orders[:index] + orders[index + 1 :])}))?"
        for index, order in enumerate(orders)
    )


def _match_subsequence(orders: list[str]) -> str:
    """Return a pattern for one or more of `orders`, each at most once, in the given sequence."""
    if len(orders) == 1:
        return orders[0]
    return f"({_match_subsequence(orders[:-1])})({ORDER_SEPARATOR}{orders[-1]})?|{orders[-1]}"
