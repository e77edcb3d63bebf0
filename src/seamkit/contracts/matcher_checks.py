"""Checks that a stub's request matchers can be satisfied: by any request at all, and by a valid one.

A matcher is an error only when it is certain to fail. One for dates, XML, a JSON Schema or a complex JSONPath
cannot be proved wrong. It passes if a sample value fits both it and the spec, and is otherwise unchecked.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any
from urllib.parse import parse_qs

import jsonschema_rs

from seamkit.config.limits import Unreadable
from seamkit.config.yaml_reader import Trail
from seamkit.contracts import lenient_json, media
from seamkit.contracts.decoding import (
    NOUNS,
    SentParameters,
    check_parameters,
    is_needed,
    parameter_error,
    read_xml,
)
from seamkit.contracts.documents import Documents, Node
from seamkit.contracts.findings import (
    UNSATISFIABLE,
    ContractFinding,
    badness,
    brief,
    brief_value,
    count_errors,
    error,
    unchecked,
)
from seamkit.contracts.mappings import (
    PARAMETER_LOCATIONS,
    Matcher,
    accepts,
    and_operands,
    decode_base64,
    fixed_text,
    is_contradictory,
    named_matchers,
    operator,
)
from seamkit.contracts.operations import Operation, Parameter
from seamkit.contracts.regexes import PathTrie, Pattern, compile_java, parse
from seamkit.contracts.routing import Route, UrlForm, template_variables
from seamkit.contracts.sample_requests import body_for
from seamkit.contracts.sample_values import example_of
from seamkit.contracts.schema_walker import UNKNOWN_VALUE, choices_of, keyword_of, types_of
from seamkit.contracts.traffic_checks import (
    FORM,
    MULTIPART,
    check_body,
    check_form,
    check_value,
    undescribed_body,
)
from seamkit.contracts.validation import ReadMode, Subject

_NAMED = ("headers", "queryParameters", "pathParameters", "formParameters", "cookies")

_ALPHABETS = {"integer": "-0123456789", "number": "-+.eE0123456789", "uuid": "-0123456789abcdefABCDEF"}
_PLACEHOLDER = re.compile(r"[$#]\{json-unit\.(?:any-(string|number|boolean)\}|(regex)\}|)")
_IGNORE = "${json-unit.ignore}"
_STEP = re.compile(r"\.([\w-]+)|\[['\"]([^'\"]+)['\"]\]|\[(?:\d+|\*)\]")
_PLAIN_PATH = re.compile(rf"\$(?:{_STEP.pattern})+")
_DEEP_SCAN = re.compile(r"\$\.\.([\w-]+)")
_EQUALITY = re.compile(r"\$\.?\[\?\(@((?:\.[\w-]+)+) *== *('[^'\\]*'|\"[^\"\\]*\") *\)\]")
_PLAIN_XPATH = re.compile(r"""(/[\w:-]+(\[@?[\w:-]+ *= *('[^']*'|"[^"]*")\])*)+(/text\(\)|/@[\w:-]+)?""")
#: A sample for each field of a Java date pattern.
_DATE_FIELDS = {
    "yyyy": "2024",
    "MM": "01",
    "dd": "31",
    "HH": "12",
    "mm": "00",
    "ss": "00",
    "SSS": "000",
    "XXX": "Z",
}


def why_never_matches(request: Mapping[str, Any], form: UrlForm) -> list[ContractFinding]:
    """A finding for each reason why no request can match the stub, whatever the spec says."""
    return [
        error("ERR_CONTRACT_NEVER_MATCHES", f"this stub can never match: {reason}", at=("request", *at))
        for at, reason in _reasons(request, form)
    ]


def _reasons(request: Mapping[str, Any], form: UrlForm) -> Iterator[tuple[Trail, str]]:
    method = str(request.get("method") or "ANY")
    if method != method.upper():
        yield ("method",), f"WireMock compares methods exactly; write {method.upper()}"
    if reason := _url_reason(form):
        yield (form.key,), f"{form.key} {reason}"
    for key in _NAMED:
        for name, matcher in named_matchers(request, key).items():
            if is_contradictory(matcher):
                yield (key, name), f"the conditions on {name} contradict one another"
    variables = template_variables(form.text) if form.key == "urlPathTemplate" else []
    for name, matcher in named_matchers(request, "pathParameters").items():
        if name not in variables and accepts(matcher, None) is False:
            yield ("pathParameters", name), f"there is no {{{name}}} in a urlPathTemplate"
    if form.key == "url":
        for name, matcher in named_matchers(request, "queryParameters").items():
            sent: Sequence[str | None] = form.query.get(name, (None,))
            if all(accepts(matcher, text) is False for text in sent):
                reason = f"url fixes the whole query, so {name} cannot match; use urlPath"
                yield ("queryParameters", name), reason
    if is_contradictory({"and": request.get("bodyPatterns") or []}):
        yield ("bodyPatterns",), "the body patterns contradict one another"


def _url_reason(form: UrlForm) -> str | None:
    is_regex = form.key.endswith("Pattern")
    if re.match(r"\^?\w(?![?*{])(?!.*\|)" if is_regex else r"(?!/|\*\*)", form.text) and form.key:
        return "must begin with /"
    if form.key in ("urlPath", "urlPathTemplate") and "?" in form.text:
        return "is compared with the path alone; move the query to queryParameters"
    if form.key == "urlPathPattern" and re.search(r"\\\?\w+=", form.text) and not set("(|") & set(form.text):
        return "is compared with the path alone; use urlPattern or queryParameters"
    if not is_regex and (char := re.search(r"[^!-~]|#", form.text)):
        return f"is compared with the URL as it is sent, which cannot hold {char[0]!r}; percent-encode it"
    return None


def check_url_and_parameters(
    route: Route, form: UrlForm, request: Mapping[str, Any]
) -> Iterator[ContractFinding]:
    """Check the URL's own values, and the matcher of each parameter."""
    operation = route.operation
    subject = Subject("", UNSATISFIABLE, ("request", form.key))
    values = route.path_values()
    path = SentParameters("path", {name: [text] for name, text in values.items()})
    for sent in (path, SentParameters("query", form.query, complete=form.key == "url")):
        yield from check_parameters(operation, sent, subject)
    for parameter in operation.parameters("path") if form.regex else ():
        if parameter.name not in values and f"{{{parameter.name}}}" in route.template:
            yield from _check_open_segment(route, form, parameter, request, subject)
    for key, location in PARAMETER_LOCATIONS.items():
        for name, matcher in named_matchers(request, key).items():
            named = Subject("", UNSATISFIABLE, ("request", key, name))
            yield from check_matcher(
                operation, location, name.lower() if key == "headers" else name, matcher, named
            )


def check_matcher(
    operation: Operation, location: str, name: str, matcher: Matcher, subject: Subject
) -> list[ContractFinding]:
    """Check that the matcher accepts some valid value of the parameter."""
    key = operator(matcher)
    if key == "or":
        outcomes = [check_matcher(operation, location, name, operand, subject) for operand in matcher[key]]
        return min(outcomes, key=badness, default=[])
    parameter = next((declared for declared in operation.parameters(location) if declared.name == name), None)
    if key == "absent":
        if parameter and is_needed(operation.documents, parameter):
            message = f"{NOUNS[location]} {name} is required, and the stub matches only when it is absent"
            return [parameter_error(parameter, subject, message)]
        return []
    operands = matcher[key] if key in ("hasExactly", "includes") else [matcher]
    known = [text for text in map(fixed_text, operands) if text is not None]
    if not known and parameter and (expected := _excluded(operation, parameter, matcher)):
        shown = brief_value(matcher, [name])
        message = f"{NOUNS[location]} {name}: expected {expected}, which {shown} never takes"
        return [parameter_error(parameter, subject, message)]
    if not known and (dates := [text for operand in operands for text in _sample_dates(operand)]):
        samples = (SentParameters(location, {name: [text]}) for text in dates)
        return _by_sample((list(check_parameters(operation, sent, subject)) for sent in samples), subject)
    sent = SentParameters(location, {name: known or [UNKNOWN_VALUE]})
    return list(check_parameters(operation, sent, subject))


def _sample_dates(matcher: Matcher) -> list[str]:
    """Dates in the formats that the matcher reads. Empty if it is not a matcher of dates."""
    for part in and_operands(matcher):
        if operator(part) in ("before", "after", "equalToDateTime"):
            if not (written := str(part.get("actualFormat") or "")):
                return ["2024-01-31T12:00:00Z", "2024-01-31T12:00:00", "2024-01-31"]
            sample = re.sub("|".join(_DATE_FIELDS), lambda field: _DATE_FIELDS[field[0]], written)
            return ["1706702400" if written in ("unix", "epoch") else sample.replace("'", "")]
    return []


def _by_sample(outcomes: Iterable[list[ContractFinding]], subject: Subject) -> list[ContractFinding]:
    """The findings about the best valid sample. With no such sample the matcher is unchecked."""
    message = "no request could be found that is valid and satisfies this matcher"
    valid = (findings for findings in outcomes if not count_errors(findings))
    return min(valid, key=len, default=[unchecked(message, at=subject.at)])


def _excluded(operation: Operation, parameter: Parameter, matcher: Matcher) -> str | None:
    """Describe the parameter's valid values if the matcher accepts none of them. Else return None."""
    listed, kind = _valid_values(operation, parameter)
    if listed:
        return f"one of {brief(listed)}" if all(accepts(matcher, text) is False for text in listed) else None
    for part in and_operands(matcher) if kind else ():
        if operator(part) == "matches":
            with suppress(Unreadable):
                if not _fits(parse(compile_java(part["matches"])), ["{value}"], kind):
                    return kind
    return None


def _check_open_segment(
    route: Route, form: UrlForm, parameter: Parameter, request: Mapping[str, Any], subject: Subject
) -> Iterator[ContractFinding]:
    slot = f"{{{parameter.name}}}"
    if form.key == "urlPathTemplate":
        # The stub has its own names for the segments.
        pairs = zip(route.template.split("/"), form.text.split("/"), strict=False)
        names = [name for ours, theirs in pairs if ours == slot for name in template_variables(theirs)]
        matcher = named_matchers(request, "pathParameters").get(names[0]) if names else None
        if matcher and "**" not in form.text:
            named = replace(subject, at=("request", "pathParameters", names[0]))
            yield from check_matcher(route.operation, "path", parameter.name, matcher, named)
        return
    listed, kind = _valid_values(route.operation, parameter)
    templates = [route.template.replace(slot, text) for text in listed] or [route.template]
    if (listed or kind) and not _fits(form.pattern, templates, kind, parameter.name):
        expected = f"one of {brief(listed)}" if listed else kind
        message = f"path parameter {parameter.name}: expected {expected}, which {form.text} never takes"
        yield parameter_error(parameter, subject, message)


def _valid_values(operation: Operation, parameter: Parameter) -> tuple[list[str], str]:
    """The parameter's valid texts if they can be listed, and its key in `_ALPHABETS` if it has one."""
    documents, schema = operation.documents, parameter.schema
    types = types_of(documents, schema)
    if parameter.is_json or parameter.style in ("label", "matrix") or len(types) != 1:
        return [], ""
    if types == {"boolean"}:
        return ["true", "false", "True", "False"], ""
    listed = [value if isinstance(value, str) else brief(value) for value in choices_of(documents, schema)]
    kind = "uuid" if keyword_of(documents, schema, "format") == "uuid" else types.pop()
    return listed, kind if kind in _ALPHABETS else ""


def _fits(pattern: Pattern, templates: list[str], kind: str, only: str | None = None) -> bool:
    trie: PathTrie[None] = PathTrie()
    for template in templates:
        trie.add(template, None, _ALPHABETS.get(kind), only)
    return any(True for _ in trie.match(pattern, query=True))


def check_body_matchers(operation: Operation, request: Mapping[str, Any]) -> Iterator[ContractFinding]:
    """Report the matchers of the body, form fields and media type that no valid request fits."""
    content = operation.request_body()
    takes_fields = bool(operation.parameters("formData"))
    documented = [FORM, MULTIPART] if takes_fields else list(content.schemas if content else ())
    keys = [
        key for key in ("bodyPatterns", "formParameters", "multipartPatterns") if _asks_for_body(request, key)
    ]
    if not documented:
        yield from (undescribed_body(operation, _subject(key)) for key in keys[:1])
        return
    pointer = content.node.pointer if content else operation.node.pointer
    for name, matcher in named_matchers(request, "headers").items():
        if name.lower() == "content-type" and (text := fixed_text(matcher)):
            if covering := media.documented_as(text, documented):
                documented = [covering]
            else:
                message = f"the request's Content-Type: expected {' or '.join(documented)}, got {text}"
                yield error(UNSATISFIABLE, message, pointer, ("request", "headers", name))
    for key, kind in (("formParameters", FORM), ("multipartPatterns", MULTIPART)):
        if key not in keys:
            continue
        other_multipart = kind == MULTIPART and any("multipart/" in name for name in documented)
        if not (other_multipart or media.documented_as(kind, documented)):
            message = (
                f"the request's Content-Type: expected {' or '.join(documented)}, but {key} needs {kind}"
            )
            yield error(UNSATISFIABLE, message, pointer, ("request", key))
        elif kind == FORM:
            matchers = named_matchers(request, key).items()
            texts = {
                name: [fixed_text(matcher) or UNKNOWN_VALUE]
                for name, matcher in matchers
                if "absent" not in matcher
            }
            covering = media.documented_as(FORM, documented)
            yield from check_form(operation, texts, _subject(key), complete=False, name=covering)
    for index, pattern in enumerate(request.get("bodyPatterns") or []):
        yield from _check_pattern(operation, documented, pattern, _subject("bodyPatterns", index))


def _subject(*at: str | int) -> Subject:
    return Subject("the request body that the stub matches", UNSATISFIABLE, ("request", *at))


def _asks_for_body(request: Mapping[str, Any], key: str) -> bool:
    matchers = named_matchers(request, key).values() if key == "formParameters" else request.get(key) or []
    return any("absent" not in matcher and matcher.get("equalTo") != "" for matcher in matchers)


def _check_pattern(
    operation: Operation, documented: list[str], pattern: Matcher, subject: Subject
) -> list[ContractFinding]:
    key = operator(pattern)
    if key in ("and", "or"):
        outcomes = [_check_pattern(operation, documented, operand, subject) for operand in pattern[key]]
        return list(chain(*outcomes)) if key == "and" else min(outcomes, key=badness, default=[])
    subject = replace(subject, at=(*subject.at, key))
    # The request may be of any documented type: one that fits is enough.
    if key in ("equalToJson", "matchesJsonPath"):
        documented = [name for name in documented if media.is_json(name) or "*" in name] or documented
    return min((_check_as(operation, name, pattern, subject) for name in documented), key=badness)


def _check_as(
    operation: Operation, media_type: str, pattern: Matcher, subject: Subject
) -> list[ContractFinding]:
    key, content, documents = operator(pattern), operation.request_body(), operation.documents
    text = fixed_text(pattern)
    if text and media.essence(media_type) == FORM:
        texts = parse_qs(text, keep_blank_values=True)
        return list(check_form(operation, texts, subject, complete=True, name=media_type))
    if content is None or media_type not in content.schemas:
        return []
    schema = content.schemas[media_type]
    if key == "equalToJson":
        reading = ReadMode(True, pattern.get("ignoreExtraElements") is True, _placeholder)
        return check_value(documents, schema, lenient_json.loads(pattern[key]), subject, reading)
    if key in ("matchesJsonSchema", "matchesXPath", "equalToXml"):
        return _by_sample(_check_samples(documents, schema, media_type, pattern, subject), subject)
    if key == "matchesJsonPath":
        reading = ReadMode(True, True, _placeholder)
        if isinstance(pattern[key], dict) and (dates := _sample_dates(pattern[key])):
            samples = ({"expression": pattern[key]["expression"], "equalTo": text} for text in dates)
            dated = chain(*map(implied_bodies, samples))
            return _by_sample(
                (check_value(documents, schema, body, subject, reading) for body in dated), subject
            )
        if bodies := implied_bodies(pattern[key]):
            outcomes = (check_value(documents, schema, body, subject, reading) for body in bodies)
            return min(outcomes, key=badness)
        bodies = _sample_bodies(pattern, example_of(schema, documents.follow))
        return _by_sample(
            (check_value(documents, schema, body, subject, reading) for body in bodies), subject
        )
    body = decode_base64(pattern[key]) if key == "binaryEqualTo" else (text or "").encode(errors="replace")
    if body and media.is_json(media_type):
        return check_body(documents, schema, body, media_type, subject)
    return []


def _check_samples(
    documents: Documents, schema: Node, media_type: str, pattern: Matcher, subject: Subject
) -> Iterator[list[ContractFinding]]:
    """The findings about each body that can be made for a JSON Schema, an XPath or an XML document."""
    key = operator(pattern)
    path = pattern[key].get("expression") if isinstance(pattern[key], dict) else pattern[key]
    # A matcher that is too odd to make a sample for has none.
    with suppress(Unreadable, ValueError, TypeError, LookupError, jsonschema_rs.ReferencingError):
        if key == "matchesJsonSchema" and (media.is_json(media_type) or "*" in media_type):
            wanted = lenient_json.loads(pattern[key])
            values = [example_of(schema, documents.follow), example_of(Node(wanted), lambda node: node)]
            if all(isinstance(value, dict) for value in values):
                values += [values[0] | values[1], values[1] | values[0]]
            no_documents: dict[str, Any] = {}  # So that a remote $ref is never fetched.
            validator = jsonschema_rs.validator_for(wanted, retriever=no_documents.__getitem__)
            for value in filter(validator.is_valid, values):
                yield check_value(documents, schema, value, subject, ReadMode(is_request=True))
        elif key != "matchesJsonSchema" and (media.is_xml(media_type) or "*" in media_type):
            if types_of(documents, schema) == {"string"} or not schema.value:
                yield []  # The spec allows any document.
            elif key == "equalToXml" or _PLAIN_XPATH.fullmatch(path):
                value = read_xml(documents, schema, body_for([pattern], None, maximal=False))
                reading = ReadMode(True, key == "matchesXPath", lambda text: None if text else "any")
                yield check_value(documents, schema, value, subject, reading)


def _sample_bodies(pattern: Matcher, example: Any) -> list[Any]:
    """Bodies that satisfy a complex JSONPath: one made from the spec's example, and a minimal one."""
    wanted = pattern["matchesJsonPath"]
    scan = _DEEP_SCAN.fullmatch(wanted if isinstance(wanted, str) else wanted["expression"])
    if (isinstance(wanted, dict) and wanted.get("absent")) or (
        scan and f'"{scan[1]}":' in json.dumps(example)
    ):
        return [_IGNORE]
    bodies = []
    for start in (example, None):
        # A path that is too odd to make a sample for has none.
        with suppress(Unreadable, ValueError, TypeError, LookupError):
            bodies.append(json.loads(body_for([pattern], start, maximal=False)))
    return bodies


def _placeholder(text: str) -> str | None:
    match = _PLACEHOLDER.match(text)
    return match and (match[1] or ("string" if match[2] else "any"))


def implied_bodies(operand: Any) -> list[Any]:
    """The smallest bodies that satisfy a `matchesJsonPath`. Empty unless the path is a simple one."""
    path = operand if isinstance(operand, str) else operand["expression"]
    leaves: list[Any] = [_IGNORE]
    if isinstance(operand, str) and (equality := _EQUALITY.fullmatch(path)):
        values = [_nest(f"${equality[1]}", leaf) for leaf in _readings(equality[2][1:-1])]
        # At the root, a filter applies to an object or to each item of an array.
        return [*values, *([value] for value in values)]
    needs_value = isinstance(operand, str) or operator(operand) in ("equalTo", "contains", "matches")
    if not (needs_value and _PLAIN_PATH.fullmatch(path)):
        return []
    if isinstance(operand, dict) and "*" not in path and (text := fixed_text(operand)) is not None:
        leaves = _readings(text)
    return [_nest(path, leaf) for leaf in leaves]


def _readings(text: str) -> list[Any]:
    """WireMock compares the text of what a path selects, or of each item when that is a list."""
    values: list[Any] = [text]
    if re.fullmatch(r"true|false|null|-?(0|[1-9]\d{0,30})(\.\d+)?", text):
        values.append(lenient_json.loads(text))
    return [_IGNORE] if text.startswith(("{", "[")) else [*values, *([value] for value in values)]


def _nest(path: str, leaf: Any) -> Any:
    for step in reversed(list(_STEP.finditer(path))):
        name = step[1] or step[2]
        if name:
            leaf = {name: leaf}
        elif "*" in step[0]:
            # `[*]` selects the members of an object too, so nothing below it is certain.
            leaf = _IGNORE
        else:
            leaf = [leaf]
    return leaf
