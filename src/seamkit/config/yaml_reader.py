"""Reads YAML. There is one function for each meaning that YAML has in the files that seamkit reads.

Each raises `Unreadable` for bad input. PyYAML is slow to import, so it is imported only on a call.
"""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from seamkit.config.limits import MAX_ALIASED_VALUES, MAX_DEPTH, PastLimit, Unreadable, too_deep

if TYPE_CHECKING:
    from yaml import Node

#: Keys and indexes that lead to a value inside a document.
Trail = tuple[str | int, ...]

_WORDS = {
    spelling: value
    for word, value in (("null", None), ("true", True), ("false", False), ("~", None), ("", None))
    for spelling in (word, word.title(), word.upper())
}
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,99})")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|(0|[1-9][0-9]{0,99})(\.[0-9]*)?)([eE][-+]?[0-9]+)?")


def read_values(source: str | bytes, *, fast: bool = False) -> Any:
    """The document with YAML's usual types. `fast` uses libyaml, whose errors do not quote the line."""
    import yaml

    with _reporting_errors():
        return yaml.load(source, _fast_loader() if fast else yaml.SafeLoader)


class TextAtLine(str):
    """A scalar of `read_texts`, with the number of the line on which its text begins."""

    line = 0


def read_texts(text: str) -> Any:
    """The last document, or None. Every scalar is a `TextAtLine`, so `3.10` stays "3.10".

    Tags such as `!reset` and `!reference` are ignored.
    """
    import yaml

    class Loader(yaml.SafeLoader):
        def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
            if isinstance(node, yaml.ScalarNode):
                scalar = TextAtLine("" if node.tag.endswith(":null") else node.value)
                # The text of a block begins below its `|`.
                scalar.line = node.start_mark.line + (2 if node.style in ("|", ">") else 1)
                return scalar
            node.tag = "tag:yaml.org,2002:" + ("map" if isinstance(node, yaml.MappingNode) else "seq")
            return super().construct_object(node, deep=True)

    with _reporting_errors():
        documents = list(yaml.load_all(text, Loader))
    return documents[-1] if documents else None


def read_nodes(text: str) -> "Node | None":
    """The document as PyYAML's nodes, which know their position, for a caller that edits the text."""
    import yaml

    with _reporting_errors():
        root: Node | None = yaml.compose(text, yaml.SafeLoader)
    return root


def node_entries(node: "Node | None") -> "dict[str, Node]":
    """The entries of a mapping node, with those that `<<` merges in. Any other node has none."""
    import yaml

    if not isinstance(node, yaml.MappingNode):
        return {}
    with _reporting_errors():
        yaml.constructor.SafeConstructor().flatten_mapping(node)
    return {key.value: value for key, value in node.value if isinstance(key, yaml.ScalarNode)}


def node_items(node: "Node | None") -> "list[Node]":
    """The items of a sequence node. Any other node stands for a list of one."""
    import yaml

    if isinstance(node, yaml.SequenceNode):
        return list(node.value)
    return [node] if node else []


def node_text(node: "Node | None") -> str:
    """The text of a scalar node. It is empty for null and for any other node."""
    import yaml

    return node.value if isinstance(node, yaml.ScalarNode) and not node.tag.endswith(":null") else ""


def one_line(error: Exception) -> str:
    """The message of an error on one line, without PyYAML's name for a text that has no file."""
    return " ".join(str(error).replace('in "<unicode string>", ', "at ").split())


@contextmanager
def _reporting_errors() -> Iterator[None]:
    import yaml

    try:
        yield
    except yaml.YAMLError as error:
        raise Unreadable(str(error)) from None


def _fast_loader() -> Any:
    import yaml

    return getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def read_as_json(text: str, lines: dict[Trail, int] | None = None) -> Any:
    """The first document as OpenAPI means it: keys, `NO`, `on` and dates stay text.

    The limits on depth and aliases hold while it is read. `lines` is filled with the line of each value
    of the top two levels.
    """
    import yaml

    events = yaml.parse(text, _fast_loader())
    try:
        first = next((event for event in events if isinstance(event, yaml.NodeEvent)), None)
        return (
            None
            if first is None
            else _JsonBuilder(events, {} if lines is None else lines).build(first, 0, ())
        )
    except yaml.MarkedYAMLError as problem:
        line = problem.problem_mark.line + 1 if problem.problem_mark else None
        if "nesting depth" in str(problem.problem):
            raise too_deep(line) from None
        raise Unreadable(f"it is not valid YAML: {problem.problem}", line) from None
    except yaml.YAMLError as problem:
        raise Unreadable(f"it is not valid YAML: {str(problem).splitlines()[0]}") from None


class _JsonBuilder:
    """Builds values from the parser's events, and counts what each alias would expand to."""

    def __init__(self, events: Iterator[Any], lines: dict[Trail, int]) -> None:
        import yaml

        self._yaml = yaml
        self._lines = lines
        self._events = events
        #: The value of each anchor, the number of values in it, and its depth.
        self._anchors: dict[str, tuple[Any, int, int]] = {}
        self._values = self._aliased = self._deepest = 0

    def build(self, event: Any, depth: int, trail: Trail | None = None) -> Any:
        if trail is not None:
            self._lines[trail] = event.start_mark.line + 1
        values_before, deepest_before, self._deepest = self._values, self._deepest, depth
        if isinstance(event, self._yaml.AliasEvent):
            value = self._alias(event, depth)
        else:
            value = self._node(event, depth, trail if depth < 2 else None)
            if event.anchor:
                self._anchors[event.anchor] = value, self._values - values_before, self._deepest - depth
        self._deepest = max(self._deepest, deepest_before)
        return value

    def _alias(self, event: Any, depth: int) -> Any:
        line = event.start_mark.line + 1
        if event.anchor not in self._anchors:
            raise Unreadable(f"the alias *{event.anchor} has no complete anchor before it; use $ref", line)
        value, size, height = self._anchors[event.anchor]
        self._values += size
        self._aliased += size
        self._deepest = depth + height
        if self._aliased > MAX_ALIASED_VALUES:
            raise PastLimit(f"its aliases expand past the limit of {MAX_ALIASED_VALUES:,} values", line)
        if self._deepest > MAX_DEPTH:
            raise too_deep(line)
        return value

    def _node(self, event: Any, depth: int, trail: Trail | None) -> Any:
        self._values += 1
        if depth > MAX_DEPTH:
            raise too_deep(event.start_mark.line + 1)
        if isinstance(event, self._yaml.ScalarEvent):
            return _unquoted_scalar(event.value) if event.implicit[0] else event.value
        if isinstance(event, self._yaml.SequenceStartEvent):
            return [
                self.build(item, depth + 1, None if trail is None else (*trail, index))
                for index, item in enumerate(self._until_end())
            ]
        members: dict[str, Any] = {}
        for key_event in self._until_end():
            key = self.build(key_event, depth + 1)
            value = self.build(next(self._events), depth + 1, None if trail is None else (*trail, str(key)))
            if key != "<<":
                members[getattr(key_event, "value", None) or str(key)] = value
                continue
            for merged in value if isinstance(value, list) else [value]:
                members = (merged if isinstance(merged, dict) else {}) | members
        return members

    def _until_end(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), self._yaml.CollectionEndEvent):
            yield event


def _unquoted_scalar(text: str) -> Any:
    if text in _WORDS:
        return _WORDS[text]
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) and math.isfinite(float(text)) else text
