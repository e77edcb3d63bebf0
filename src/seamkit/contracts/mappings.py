"""Reads a WireMock mapping without a server: its grammar, what its matchers accept, and its response.

The grammar is that of WireMock 3.13. One mapping that breaks it stops the whole server from starting.
"""

import base64
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from seamkit.config.limits import PastLimit, Unreadable, read_bytes
from seamkit.config.validation import suggest
from seamkit.config.yaml_reader import Trail
from seamkit.contracts import lenient_json
from seamkit.contracts.findings import ContractFinding, brief_value, error, is_injected, unchecked
from seamkit.contracts.media import header_lists
from seamkit.contracts.partners import FAULTS
from seamkit.contracts.regexes import InvalidRegex, compile_java
from seamkit.contracts.schema_walker import UNKNOWN_VALUE
from seamkit.contracts.traffic_checks import Reply

Rule = Callable[[Any, Trail], Iterator[ContractFinding]]
#: The location in a spec for each key of a request pattern that matches parameters by name.
PARAMETER_LOCATIONS = {"queryParameters": "query", "headers": "header", "cookies": "cookie"}
Matcher = Mapping[str, Any]
_SPECIAL = frozenset(r"\.^$*+?{}[]|()")
# In the order in which WireMock prefers them.
_BODY_KEYS = ("body", "jsonBody", "base64Body", "bodyFileName")
_TEMPLATING = "response-template"
_NAMES = ("bodyFileName", "headers")
_FILE_AT = ("response", "bodyFileName")
_PARAMETER = re.compile(r"\{\{(\{)?\s*parameters((?:\.[\w-]+)+)\s*\}\}(?(1)\})")
_BLOCK = re.compile(r"\{\{\s*[#^~]")


def broken_parts(mapping: Mapping[str, Any]) -> list[ContractFinding]:
    """A finding for each part of the mapping that WireMock would refuse to load."""
    return list(_MAPPING(mapping, ()))


def operator(matcher: Mapping[str, Any]) -> str:
    """The key that says what a matcher does, such as `equalTo`. WireMock takes the first that it knows."""
    several = (key for key in ("hasExactly", "includes", "binaryEqualTo") if key in matcher)
    return next(several, None) or next((key for key in matcher if key in _OPERATORS), "")


def decode_base64(text: str) -> bytes:
    """Decode base64 as WireMock does, with or without padding."""
    return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)


def _broken(at: Trail, reason: str) -> ContractFinding:
    name = ".".join(map(str, at))
    return error("ERR_CONTRACT_BROKEN_MAPPING", f"WireMock cannot load this mapping: {name} {reason}", at=at)


def _rule(test: Callable[[Any], object], expected: str) -> Rule:
    def rule(value: Any, at: Trail) -> Iterator[ContractFinding]:
        with suppress(ValueError, TypeError, Unreadable):
            if test(value):
                return
        # A header's operand may be a credential.
        found = "" if "headers" in at else f", got {brief_value(value, map(str, at))}"
        yield _broken(at, f"must be {expected}{found}")

    return rule


def _object(rules: Mapping[str, Rule], others: Rule | None = None) -> Rule:
    def rule(value: Any, at: Trail) -> Iterator[ContractFinding]:
        if not isinstance(value, dict):
            yield _broken(at, "must be an object")
            return
        for key, member in value.items():
            if (member_rule := rules.get(key, others)) is None:
                yield _broken((*at, key), f"is not a field. {suggest(key, rules)}")
            elif member is not None:
                yield from member_rule(member, (*at, key))

    return rule


def _list(item: Rule, least: int = 0) -> Rule:
    def rule(value: Any, at: Trail) -> Iterator[ContractFinding]:
        if not isinstance(value, list) or len(value) < least:
            yield _broken(at, f"must be a list of at least {least}" if least else "must be a list")
            return
        for index, element in enumerate(value):
            yield from item(element, (*at, index))

    return rule


def _regex(value: Any, at: Trail) -> Iterator[ContractFinding]:
    yield from _STRING(value, at)
    try:
        compile_java(str(value))
    except InvalidRegex as problem:
        yield _broken(at, f"is not a regular expression: {problem}")
    except Unreadable:
        return


def _matcher(value: Any, at: Trail) -> Iterator[ContractFinding]:
    if isinstance(value, dict) and (key := operator(value)):
        yield from _OPERATORS[key](value[key], (*at, key))
    else:
        hint = suggest(next(iter(value), ""), _OPERATORS) if isinstance(value, dict) else ""
        yield _broken(at, f'must be a matcher, such as {{"equalTo": "..."}}. {hint}'.rstrip())


def _headers(value: Any, at: Trail) -> Iterator[ContractFinding]:
    for name, text in value.items() if isinstance(value, dict) else ():
        if not isinstance(text, list):
            yield from _STRING(text, (*at, name))


def _expression(value: Any, at: Trail) -> Iterator[ContractFinding]:
    if isinstance(value, dict) and isinstance(value.get("expression"), str):
        yield from _matcher(value, at)
    else:
        yield from _STRING(value, at)


_ANYTHING = _rule(lambda _: True, "")
_STRING = _rule(lambda value: isinstance(value, str), "a string")
# Jackson converts between numbers, booleans and their text.
_TEXT = _rule(lambda value: not isinstance(value, dict | list), "a string")
_INTEGER = _rule(lambda value: re.fullmatch(r"\s*(-?\d{1,10}(\.\d+)?)?\s*", str(value)), "a whole number")
_OBJECT = _object({}, _ANYTHING)
_BASE64 = _rule(lambda value: decode_base64(value) is not None, "base64")
_JSON = _rule(lambda value: [lenient_json.loads(value)], "JSON")
_UUID = _rule(
    lambda value: re.fullmatch(r"(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|.{24}|", value), "a UUID"
)
_MATCHERS = _object({}, _matcher)


def _fields(rule: Rule, names: str) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


_OPERATORS: dict[str, Rule] = {
    **_fields(_STRING, "equalTo contains doesNotContain equalToXml matchesPathTemplate anything"),
    **_fields(_STRING, "before after equalToDateTime"),
    **_fields(_regex, "matches doesNotMatch"),
    **_fields(_JSON, "equalToJson matchesJsonSchema"),
    **_fields(_expression, "matchesJsonPath matchesXPath"),
    **_fields(_list(_matcher, least=2), "and or"),
    **_fields(_list(_matcher), "hasExactly includes"),
    "not": _matcher,
    "absent": _ANYTHING,
    "binaryEqualTo": _BASE64,
}
_REQUEST = {
    **_fields(_TEXT, "method scheme url urlPath urlPathTemplate"),
    **_fields(_regex, "urlPattern urlPathPattern"),
    **_fields(_matcher, "host clientIp"),
    **_fields(_MATCHERS, "headers pathParameters queryParameters formParameters cookies"),
    **_fields(_OBJECT, "basicAuth basicAuthCredentials customMatcher"),
    **_fields(_ANYTHING, "name matcher"),
    "port": _INTEGER,
    "bodyPatterns": _list(_matcher),
    "multipartPatterns": _list(_object({"headers": _MATCHERS, "bodyPatterns": _list(_matcher)}, _ANYTHING)),
}
_RESPONSE = {
    **_fields(_INTEGER, "status fixedDelayMilliseconds"),
    **_fields(
        _TEXT, "statusMessage body bodyFileName proxyBaseUrl proxyUrlPrefixToRemove fromConfiguredStub"
    ),
    **_fields(_OBJECT, "delayDistribution chunkedDribbleDelay transformerParameters"),
    **_fields(_ANYTHING, "jsonBody textBody"),
    **_fields(_headers, "headers additionalProxyRequestHeaders"),
    **_fields(_list(_TEXT), "transformers removeProxyRequestHeaders"),
    "base64Body": _BASE64,
    "fault": _rule(lambda value: value in FAULTS, f"one of {', '.join(FAULTS)}"),
}
_MAPPING = _object(
    {
        **_fields(_UUID, "id uuid"),
        **_fields(_TEXT, "name persistent scenarioName requiredScenarioState newScenarioState"),
        **_fields(_INTEGER, "priority insertionIndex"),
        **_fields(_ANYTHING, "$schema meta mappings dirty postServeActions serveEventListeners"),
        "metadata": _OBJECT,
        "request": _object(_REQUEST),
        "response": _object(_RESPONSE),
    }
)


def whole_number(value: Any, default: int) -> int:
    """Convert a field that the grammar has accepted as a whole number."""
    return int(float(value)) if str(value).strip() and value is not None else default


def named_matchers(request: Mapping[str, Any], key: str) -> dict[str, Matcher]:
    """The matchers under a key such as `headers`, by name."""
    return {name: matcher for name, matcher in (request.get(key) or {}).items() if matcher}


def and_operands(matcher: Matcher) -> list[Matcher]:
    """The matchers that must all hold for one and the same text."""
    if operator(matcher) == "and":
        return [part for operand in matcher["and"] for part in and_operands(operand)]
    return [matcher]


def fixed_text(matcher: Matcher) -> str | None:
    """The only text that the matcher accepts, or None if there is not exactly one."""
    for part in and_operands(matcher):
        key = operator(part)
        is_plain_regex = key == "matches" and not _SPECIAL & set(part[key])
        if is_plain_regex or (key == "equalTo" and not part.get("caseInsensitive")):
            return str(part[key])
    return None


def accepts(matcher: Matcher, text: str | None) -> bool | None:
    """Whether the matcher accepts `text`, which is None for an absent value. None if that is not known."""
    key = operator(matcher)
    operand = matcher[key]
    if key in ("and", "or"):
        answers = {accepts(part, text) for part in operand}
        decisive = key == "or"
        if decisive in answers:
            return decisive
        return None if None in answers else not decisive
    if key == "not":
        answer = accepts(operand, text)
        return None if answer is None else not answer
    if key == "absent":
        return text is None
    if text is None:
        return False if key in ("equalTo", "contains", "matches") else None
    if key == "equalTo":
        return bool(text.lower() == operand.lower() if matcher.get("caseInsensitive") else text == operand)
    if key in ("contains", "doesNotContain"):
        return (operand in text) == (key == "contains")
    if key in ("matches", "doesNotMatch"):
        with suppress(Unreadable):
            return bool(compile_java(operand).fullmatch(text)) == (key == "matches")
    return None


def is_contradictory(matcher: Matcher) -> bool:
    """Whether the matcher certainly accepts nothing."""
    if any(operator(part) == "absent" for part in and_operands(matcher)):
        return accepts(matcher, None) is False
    text = fixed_text(matcher)
    return text is not None and accepts(matcher, text) is False


def method_of(request: Mapping[str, Any]) -> str:
    """The method that a stub matches, in upper case, or "ANY"."""
    return str(request.get("method") or "ANY").upper()


def status_of(mapping: Mapping[str, Any]) -> int:
    """The HTTP status with which the stub answers."""
    return whole_number((mapping.get("response") or {}).get("status"), 200) or 200


def reply_of(mapping: Mapping[str, Any], files: Path | None) -> tuple[Reply | None, list[ContractFinding]]:
    """Return the stub's response, if it can be checked, and a finding for each part that cannot."""
    response = mapping.get("response") or {}
    transformers = response.get("transformers") or []
    if response.get("fault"):
        return None, []
    if response.get("proxyBaseUrl"):
        return None, [unchecked("the response comes from another server", at=("response", "proxyBaseUrl"))]
    if custom := [str(name) for name in transformers if name != _TEMPLATING]:
        message = f"the response is rewritten by the transformer {', '.join(custom)}"
        return None, [unchecked(message, at=("response", "transformers"))]
    templated = _TEMPLATING in transformers
    key = next((key for key in _BODY_KEYS if response.get(key) is not None), "")
    at = ("response", key) if key else ()
    parameters = response.get("transformerParameters") or {}
    if templated:
        response = {**response, **fill_parameters({name: response.get(name) for name in _NAMES}, parameters)}
    body, findings = _reply_body(response, key, files, templated)
    placeholder_type = None
    as_it_is = key == "base64Body" or (key == "bodyFileName" and parameters.get("disableBodyFileTemplating"))
    if templated and body and not as_it_is:
        text = fill_parameters(body.decode(errors="surrogateescape"), parameters)
        body = text.encode(errors="surrogateescape")
        if "{{" in text and has_fixed_shape(text):
            placeholder_type = rendered_kind
        elif "{{" in text:
            body = None
            message = "the response body is a template: --live checks what it renders"
            findings.append(unchecked(message, at=at, code="ERR_CONTRACT_TEMPLATED"))
    headers = _reply_headers(response.get("headers"), templated)
    is_binary = key in ("bodyFileName", "base64Body")
    if "content-encoding" in headers and is_binary and body and body.startswith(b"\x1f\x8b"):
        body = None
        findings.append(unchecked("the response body is compressed", at=at))
    return Reply(status_of(mapping), headers, body, is_injected(mapping), at, placeholder_type), findings


def _reply_headers(written: object, templated: bool) -> dict[str, list[str]]:
    headers = {
        name: [
            UNKNOWN_VALUE if templated and "{{" in text else text
            for text in (value if isinstance(value, list) else [value])
            if isinstance(text, str)
        ]
        for name, value in (written.items() if isinstance(written, dict) else ())
    }
    return header_lists(headers)


def _reply_body(
    response: Mapping[str, Any], key: str, files: Path | None, templated: bool
) -> tuple[bytes | None, list[ContractFinding]]:
    written = response.get(key, "")
    if key == "bodyFileName":
        return _body_file(str(written), files, templated)
    if key == "base64Body":
        return decode_base64(written), []
    if key == "jsonBody" or not isinstance(written, str):
        written = json.dumps(written, ensure_ascii=False)
    return written.encode(errors="replace"), []


def _body_file(name: str, files: Path | None, templated: bool) -> tuple[bytes | None, list[ContractFinding]]:
    if templated and "{{" in name:
        message = "bodyFileName is a template: --live checks the file that it names"
        return None, [unchecked(message, at=_FILE_AT, code="ERR_CONTRACT_TEMPLATED")]
    if files is None:
        return None, [unchecked("there is no __files folder to read the body from", at=_FILE_AT)]
    path = Path(os.path.normpath(files.absolute() / name))
    try:
        if not path.is_relative_to(os.path.normpath(files.absolute())) or not name.isprintable():
            raise Unreadable("name a file inside __files, with no leading /")
        return read_bytes(path), []
    except PastLimit as problem:
        message = f"__files/{name} was not checked: {problem}"
        return None, [unchecked(message, at=_FILE_AT, code="ERR_CONTRACT_PAST_LIMIT")]
    except Unreadable as problem:
        hint = "; separate folders with /" if "\\" in name else ""
        message = f"cannot read __files/{name}: {problem}{hint}"
        return None, [error("ERR_CONTRACT_MISSING_BODY_FILE", message, at=_FILE_AT)]


def fill_parameters(template: Any, parameters: Mapping[str, Any]) -> Any:
    """Render `{{parameters.name}}` in a text, or in the texts of a structure. A missing one is empty."""
    if isinstance(template, dict):
        return {key: fill_parameters(value, parameters) for key, value in template.items()}
    if not isinstance(template, str):
        return template

    def rendered(match: re.Match[str]) -> str:
        value: Any = parameters
        for name in match[2].split(".")[1:]:
            if isinstance(value, list):
                return match[0]
            value = value.get(name) if isinstance(value, dict) else None
        if isinstance(value, dict | list):
            return match[0]
        if value is None:
            return ""
        return value.encode(errors="replace").decode() if isinstance(value, str) else json.dumps(value)

    return _PARAMETER.sub(rendered, template)


def has_fixed_shape(template: str) -> bool:
    """Whether the template is JSON in which only string values depend on the request."""
    names: list[str] = []
    try:
        json.loads(template, object_pairs_hook=lambda pairs: names.extend(name for name, _ in pairs))
    except (ValueError, RecursionError):
        return False
    return not _BLOCK.search(template) and not any("{{" in name for name in names)


def rendered_kind(text: str) -> str | None:
    """Return "string" for a text that holds a template expression, and None for plain text."""
    return "string" if "{{" in text else None
