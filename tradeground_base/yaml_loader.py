"""Load YAML within limits on size, depth and alias expansion."""

from typing import Any, BinaryIO, NamedTuple

import yaml

MAX_BYTES = 1_000_000
MAX_DEPTH = 50
MAX_EXPANDED_VALUES = 100_000
MAX_EXPANDED_CHARS = 10_000_000
# PyYAML takes quadratic time over a base-60 number such as 1:1:1.
MAX_NUMBER_CHARS = 100
_TAG_PREFIX = "tag:yaml.org,2002:"


class YamlLimitError(yaml.YAMLError):
    pass


def load_yaml(file: BinaryIO) -> Any:
    """Return the document in `file`, or raise yaml.YAMLError."""
    content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise YamlLimitError(f"it is larger than {MAX_BYTES:,} bytes")
    try:
        return yaml.load(content, _LimitedLoader)
    except (ValueError, LookupError, OverflowError) as error:
        # PyYAML lets these through for a malformed scalar, such as `!!bool maybe` or "\U99999999".
        raise yaml.YAMLError(f"a value cannot be converted to its type ({error!s:.200})") from None


class _Expansion(NamedTuple):
    """The size of a node with every alias replaced by its anchor's node."""

    value_count: int
    char_count: int
    depth: int


class _LimitedLoader(yaml.SafeLoader):
    """Checks each node as it is composed, before any alias or merge key is expanded."""

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        self._depth = 0
        self._value_count = 0
        self._char_count = 0
        self._max_depth_reached = 0
        self._expansions: dict[str, _Expansion] = {}

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        event = self.peek_event()
        if isinstance(event, yaml.AliasEvent):
            node = super().compose_node(parent, index)
            if event.anchor not in self._expansions:
                raise YamlLimitError(f"the alias *{event.anchor} is inside its own anchor")
            self._add_expansion(self._expansions[event.anchor], event)
            return node

        outer_value_count = self._value_count
        outer_char_count = self._char_count
        outer_max_depth = self._max_depth_reached
        self._max_depth_reached = 0
        char_count = len(event.value) if isinstance(event, yaml.ScalarEvent) else 0
        self._add_expansion(_Expansion(1, char_count, 1), event)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if event.anchor:
            self._expansions[event.anchor] = _Expansion(
                self._value_count - outer_value_count,
                self._char_count - outer_char_count,
                self._max_depth_reached - self._depth,
            )
        self._max_depth_reached = max(self._max_depth_reached, outer_max_depth)
        _validate_node(node)
        return node

    def _add_expansion(self, expansion: _Expansion, event: yaml.Event) -> None:
        self._value_count += expansion.value_count
        self._char_count += expansion.char_count
        self._max_depth_reached = max(self._max_depth_reached, self._depth + expansion.depth)
        location = f"by line {event.start_mark.line + 1}" if event.start_mark else ""
        if self._max_depth_reached > MAX_DEPTH:
            raise YamlLimitError(f"{location} it nests more than {MAX_DEPTH} levels")
        if self._value_count > MAX_EXPANDED_VALUES:
            raise YamlLimitError(f"{location} it has more than {MAX_EXPANDED_VALUES:,} values, with aliases expanded")
        if self._char_count > MAX_EXPANDED_CHARS:
            raise YamlLimitError(
                f"{location} it has more than {MAX_EXPANDED_CHARS:,} characters, with aliases expanded"
            )


def _validate_node(node: yaml.Node) -> None:
    type_name = node.tag.removeprefix(_TAG_PREFIX)
    if type_name in ("binary", "set"):
        raise yaml.MarkedYAMLError(problem=f"no setting takes a !!{type_name} value", problem_mark=node.start_mark)
    if type_name in ("int", "float") and len(node.value) > MAX_NUMBER_CHARS:
        line = node.start_mark.line + 1
        raise YamlLimitError(f"line {line} has a number of more than {MAX_NUMBER_CHARS} characters")
    if isinstance(node, yaml.MappingNode):
        # PyYAML would keep the last value of a duplicate key.
        keys = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(problem="a key must be a scalar", problem_mark=key.start_mark)
            if key.value in keys:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r:.200} is set twice", problem_mark=key.start_mark)
            keys.add(key.value)


# A timestamp stays a string, so that the setting which parses it can name itself in an error.
_LimitedLoader.add_constructor(f"{_TAG_PREFIX}timestamp", yaml.SafeLoader.yaml_constructors[f"{_TAG_PREFIX}str"])
