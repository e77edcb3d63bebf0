"""Makes sample values for a schema, a matcher or a regular expression, for the live check and for scaffolds.

The values are plain and complete. Generated data would not do for a template that echoes the request: it
leaves out optional fields, and its quotes break the template's JSON.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from seamkit.config.limits import Unreadable
from seamkit.contracts import lenient_json
from seamkit.contracts.documents import Node
from seamkit.contracts.regexes import Pattern, accepts_char, compile_java, parse
from seamkit.contracts.schema_walker import choice_lists

_FORMATS = {
    "date": "2024-01-31",
    "date-time": "2024-01-31T12:00:00Z",
    "time": "12:00:00Z",
    "duration": "P1D",
    "email": "a@example.com",
    "uri": "https://example.com/a",
    "uuid": "00000000-0000-4000-8000-000000000001",
    "ipv4": "192.0.2.1",
    "ipv6": "2001:db8::1",
    "byte": "YQ==",
}
_PLAIN_TEXT = "aaaa"
_MAX_DEPTH = 12
_MAX_VALUES = 2000
_ALPHABET = "1aA" + "".join(map(chr, range(33, 127))) + " "
_MAX_REPEATS = 10_000
_PLACEHOLDERS = {"any-number": 1, "any-boolean": True}
_OFFSET = re.compile(r"now ([+-]\d+) (second|minute|hour|day|month|year)s?")
_DAYS = {"second": 1 / 86400, "minute": 1 / 1440, "hour": 1 / 24, "day": 1, "month": 30, "year": 365}


def example_of(
    schema: Node,
    follow: Callable[[Node], Node],
    *,
    is_response: bool = False,
    optional_depth: int = 3,
    branch: int = 0,
) -> Any:
    """Build a value for the schema.

    It has the optional properties of the top `optional_depth` levels, and takes the branch with the index
    `branch` of each `oneOf` and `anyOf`.
    """
    other_direction = "writeOnly" if is_response else "readOnly"
    budget = iter(range(_MAX_VALUES))

    def build(node: Node, depth: int) -> Any:
        node = follow(node)
        if depth > _MAX_DEPTH or next(budget, None) is None:
            return None
        if given := [choice.value for choice in node["enum"].elements() if choice.value is not None]:
            return given[0]
        if node.get("const") is not None:
            return node.get("const")
        if depth > optional_depth + 1 and node.get("nullable") is True:
            return None
        choices = [option for options in choice_lists(node).values() for option in options]
        parts = node["allOf"].elements() + (choices[branch:] or choices)[:1]
        values = [build(part, depth + 1) for part in parts]
        if choices and (tag := node["discriminator"].get("propertyName")) and isinstance(values[-1], dict):
            values.append({tag: _tag_of(node, parts[-1], values[-1].get(tag))})
        kinds = [kind for kind in node["type"].strings() if kind != "null"]
        if node.get("properties") or "object" in kinds:
            required = node["required"].strings()
            members = node["properties"].members().items()
            wanted = [member for member in members if member[0] in required or depth < optional_depth]
            values.insert(0, {name: _PLAIN_TEXT for name in required if node["properties"].get(name) is None})
            values.append(
                {key: build(of, depth + 1) for key, of in wanted if not follow(of).get(other_direction)}
            )
        if objects := [built for built in values if isinstance(built, dict)]:
            return {key: value for built in objects for key, value in built.items()}
        if "array" in kinds:
            # Below the optional properties, an empty list ends a schema that holds itself.
            least = min(int(_number(node, "minItems", 0)), 100)
            if not least and depth <= optional_depth + 1:
                least = 1
            return [build(node["items"], depth + 1)] * least if least else []
        return values[0] if values else _scalar(node, kinds[0] if kinds else "string")

    return build(schema, 0)


def _tag_of(choice: Node, chosen: Node, built: Any) -> Any:
    """The value of a discriminator that selects the branch."""
    name = chosen.ref_name
    mapped = choice["discriminator"]["mapping"].members().items()
    listed = (tag for tag, target in mapped if str(target.value).rpartition("/")[2] == name)
    return next(listed, name if name and built in (None, _PLAIN_TEXT) else built)


def _scalar(node: Node, kind: str) -> Any:
    if kind == "boolean":
        return True
    if kind in ("integer", "number"):
        least = _number(node, "minimum", _number(node, "exclusiveMinimum", 0))
        value = min(int(least) + 1, _number(node, "maximum", float("inf")))
        return int(value) if kind == "integer" else value
    with suppress(Unreadable):
        for pattern in node["pattern"].strings():
            return text_matching(pattern, maximal=True)
    length = min(_number(node, "maxLength", 4), 4), min(_number(node, "minLength", 0), 10_000)
    return _FORMATS.get(str(node.get("format")), "a" * int(max(length)))


def _number(node: Node, key: str, default: float) -> float:
    value = node.get(key)
    return value if isinstance(value, int | float) and not isinstance(value, bool) else default


def text_matching(regex: str, *, maximal: bool = False) -> str:
    """A text that a Java regular expression matches; `maximal` takes optional parts, and last branches."""
    return _text_for(parse(compile_java(regex)), maximal)


def text_satisfying(matcher: Mapping[str, Any], default: str, *, maximal: bool = False) -> str | None:
    """A text that should satisfy the matcher: `default` if that does. None if it must be absent."""
    if matcher.get("absent"):
        return None
    if "equalTo" in matcher:
        return str(matcher["equalTo"])
    if "contains" in matcher:
        return default if matcher["contains"] in default else str(matcher["contains"])
    if "matches" in matcher:
        fits = compile_java(matcher["matches"]).fullmatch(default)
        return default if fits else text_matching(matcher["matches"], maximal=maximal)
    if "equalToJson" in matcher:
        return json.dumps(json_value(matcher["equalToJson"]))
    if "equalToXml" in matcher:
        return re.sub(r"\$\{xmlunit\.[^}]*\}", "1", matcher["equalToXml"])
    if "or" in matcher:
        return text_satisfying(matcher["or"][-1 if maximal else 0], default, maximal=maximal)
    if "and" in matcher:
        return _satisfying_all(matcher["and"], default, maximal)
    for key, days in (("before", -1), ("after", 1), ("equalToDateTime", 0)):
        if key in matcher:
            is_fixed = not days and not matcher[key].startswith("now")
            return matcher[key] if is_fixed else (_instant(matcher[key]) + timedelta(days)).isoformat()
    # What is left says what the value must not be, so a second try must differ from the first.
    return "-" if maximal else default


def json_value(expected: Any) -> Any:
    """The document of an `equalToJson`, with a value for each placeholder."""
    return _fill_placeholders(lenient_json.loads(expected))


def _fill_placeholders(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _fill_placeholders(member) for key, member in value.items()}
    if isinstance(value, list):
        return [_fill_placeholders(item) for item in value]
    if isinstance(value, str) and (found := re.fullmatch(r"[$#]\{json-unit\.([^}]*)\}(.*)", value, re.S)):
        return text_matching(found[2]) if found[1] == "regex" else _PLACEHOLDERS.get(found[1], "1")
    return value


def _satisfying_all(matchers: list[Mapping[str, Any]], default: str, maximal: bool) -> str | None:
    if all("before" in matcher or "after" in matcher for matcher in matchers):
        limits = sorted(_instant(matcher.get("before") or matcher["after"]) for matcher in matchers)
        if len(limits) > 1:
            return (limits[0] + (limits[-1] - limits[0]) / 2).isoformat()
    text: str | None = default
    for matcher in sorted(matchers, key=lambda matcher: "contains" in matcher):
        if "contains" in matcher:
            text = f"{text}{'' if matcher['contains'] in (text or '') else matcher['contains']}"
        elif not {"not", "doesNotMatch", "doesNotContain"} & matcher.keys():
            text = text_satisfying(matcher, text or "", maximal=maximal)
    return text


def _instant(text: str) -> datetime:
    if not text.startswith("now"):
        return datetime.fromisoformat(text)
    offset = _OFFSET.fullmatch(text)
    return datetime.now(UTC) + timedelta(int(offset[1]) * _DAYS[offset[2]] if offset else 0)


def _text_for(pattern: Pattern, maximal: bool) -> str:
    text = ""
    for operation, argument in pattern:
        name = str(operation)
        if name == "LITERAL":
            text += chr(argument)
        elif name in ("NOT_LITERAL", "ANY", "IN"):
            text += next((char for char in _ALPHABET if accepts_char(name, argument, char)), "é")
        elif name in ("SUBPATTERN", "ATOMIC_GROUP"):
            text += _text_for(argument[3] if name == "SUBPATTERN" else argument, maximal)
        elif name == "BRANCH":
            text += _text_for(argument[1][-1 if maximal else 0], maximal)
        elif name.endswith("_REPEAT"):
            least, most, body = argument
            count = min(most, max(least, 1 if maximal else 0))
            once = _text_for(body, maximal)
            text += once * min(count, _MAX_REPEATS // (len(once) or 1))
    return text
