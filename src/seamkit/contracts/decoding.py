"""Turns bodies and parameters, as they are on the wire, into values that a schema can validate.

Parameters are read in each of OpenAPI's styles, and checked here. XML is read as the `xml` keyword lays it
out, and its names are compared without their namespaces.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any
from xml.etree import ElementTree

from seamkit.config.limits import MAX_DEPTH, PastLimit, Unreadable, too_deep
from seamkit.contracts import media
from seamkit.contracts.documents import Documents, Node, dangling
from seamkit.contracts.findings import ContractFinding, error, unchecked, warning
from seamkit.contracts.operations import Operation, Parameter
from seamkit.contracts.schema_walker import (
    UNKNOWN_VALUE,
    child_schema,
    choices_of,
    keyword_of,
    parts_of,
    properties_of,
    types_of,
)
from seamkit.contracts.validation import ReadMode, Subject, Validation

_SCALARS = {"string", "number", "integer", "boolean", "null"}
#: Keywords that describe a body, and ask nothing of it.
_ANNOTATIONS = {"title", "description", "example", "examples", "contentMediaType", "contentEncoding"}
Texts = Mapping[str, list[str]]
_INTEGER = re.compile(r"[-+]?[0-9]{1,300}")
_NUMBER = re.compile(r"[-+]?([0-9]{1,99}\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,2})?")
NOUNS = {
    "path": "path parameter",
    "query": "query parameter",
    "header": "header",
    "cookie": "cookie",
    "formData": "form field",
}
_XSI = "{http://www.w3.org/2001/XMLSchema-instance}"


@dataclass(frozen=True)
class Value:
    """A decoded body. The wrapper tells a JSON null from no result."""

    value: Any


def read_body(
    documents: Documents, schema: Node, body: bytes, media_type: str, subject: Subject
) -> Value | ContractFinding | None:
    """Decode a body, or return a finding that says why not. None if the schema allows any body."""
    types = types_of(documents, schema)
    if "file" in types or keyword_of(documents, schema, "format") == "binary" or schema.value in ({}, True):
        return None
    kind = media.essence(media_type)
    try:
        if media.is_json(kind):
            return Value(media.parse_json(media.decode(body, media_type)))
        if types and types <= _SCALARS:
            is_bytes = not kind.startswith("text/") and "*" not in kind
            return None if is_bytes else Value(scalar(documents, schema, media.decode(body, media_type)))
        if media.is_xml(kind):
            return Value(read_xml(documents, schema, body))
        if "*" in kind or (kind == "text/plain" and body.lstrip()[:1] in (b"{", b"[")):
            return Value(media.parse_json(media.decode(body, media_type)))
    except PastLimit as problem:
        message = f"{subject.name} was not checked: {problem}"
        return unchecked(message, schema.pointer, subject.at, "ERR_CONTRACT_PAST_LIMIT")
    except (ValueError, LookupError, Unreadable) as problem:
        expected = "XML" if kind.endswith("xml") else {"text/plain": "text"}.get(kind, "JSON")
        found = f"but {problem}" if body.strip() else "got an empty body"
        message = f"{subject.name}: expected {expected}, {found}"
        return error(subject.code, message, schema.pointer, subject.at)
    keywords = documents.follow(schema).value
    if isinstance(keywords, dict) and keywords.keys() <= _ANNOTATIONS:
        return None
    message = f"{subject.name} was not checked: a body of type {kind} cannot be compared with a schema"
    return unchecked(message, schema.pointer, subject.at)


@dataclass(frozen=True)
class SentParameters:
    """The parameters at one location of a request. Unless `complete`, the request may have more."""

    location: str
    texts: Texts
    complete: bool = False


def check_parameters(
    operation: Operation, sent: SentParameters, subject: Subject
) -> Iterator[ContractFinding]:
    """Check what was sent at one location: values, missing names and undeclared ones."""
    documents, noun = operation.documents, NOUNS[sent.location]
    claimed: set[str] = set()
    for parameter in operation.parameters(sent.location) if sent.texts or sent.complete else ():
        names = wire_names(documents, parameter, sent.texts)
        claimed.update(names)
        named = replace(subject, name=f"{noun} {parameter.name}")
        if names:
            texts = {name: sent.texts[name] for name in names}
            judged = _check_parameter(documents, parameter, texts, named, partial=not sent.complete)
            yield from (replace(finding, about=named.name) for finding in judged)
        elif sent.complete and is_needed(documents, parameter):
            message = f"expected the required {named.name}, which is missing"
            yield parameter_error(parameter, subject, message)
    if sent.location in ("query", "formData") and (extra := sent.texts.keys() - claimed):
        for name in sorted(extra - operation.api_keys()):
            yield _undeclared(operation, f"{noun} {name}", subject)


def parameter_error(parameter: Parameter, subject: Subject, message: str) -> ContractFinding:
    """An error about one parameter."""
    found = error(subject.code, message, parameter.node.pointer, subject.at)
    return replace(found, about=f"{NOUNS[parameter.location]} {parameter.name}")


def _undeclared(operation: Operation, name: str, subject: Subject) -> ContractFinding:
    if unknown := operation.dangling_parameters():
        return dangling(name, unknown[0], subject.at)
    message = f"{operation.label} declares no {name}"
    return warning("ERR_CONTRACT_UNDECLARED_PARAMETER", message, operation.node.pointer, subject.at)


def is_needed(documents: Documents, parameter: Parameter) -> bool:
    """Whether a request must have the parameter.

    It need not if the parameter has a default, or is an exploded object whose members are all optional.
    """
    if not parameter.required or keyword_of(documents, parameter.schema, "default") is not None:
        return False
    has_required_members = bool(keyword_of(documents, parameter.schema, "required"))
    return has_required_members or not _is_exploded_object(documents, parameter)


def wire_names(documents: Documents, parameter: Parameter, texts: Texts) -> list[str]:
    """The names in `texts` that belong to the parameter, such as `filter[a]` for `filter`."""
    names = [name for name in texts if name == parameter.name or name.startswith(f"{parameter.name}[")]
    if names or not _is_exploded_object(documents, parameter):
        return names
    declared = properties_of(documents, parameter.schema)
    return [name for name in texts if name in declared or not declared]


def _check_parameter(
    documents: Documents, parameter: Parameter, texts: Texts, subject: Subject, *, partial: bool
) -> list[ContractFinding]:
    """Validate one parameter. Its text is ambiguous, so it is valid if any of its readings is."""
    if parameter.node.get("allowEmptyValue") is True and texts.get(parameter.name) == [""]:
        return []
    if any(UNKNOWN_VALUE in listed for listed in texts.values()):
        return []
    first: list[ContractFinding] = []
    for value in readings(documents, parameter, texts):
        validation = Validation(documents, parameter.schema, value, subject, ReadMode(True, partial))
        if not (violations := validation.violations()):
            return validation.remarks
        first = first or violations
    return first


def readings(documents: Documents, parameter: Parameter, texts: Texts) -> Iterator[Any]:
    """The values that the texts may stand for, the likeliest first."""
    schema, types = parameter.schema, types_of(documents, parameter.schema)
    if parameter.name not in texts and texts.keys() != {f"{parameter.name}[]"}:
        yield from _exploded_readings(documents, parameter, texts)
        return
    values = [_without_style_prefix(parameter, text) for listed in texts.values() for text in listed]
    if parameter.is_json or "object" in types:
        try:
            yield media.parse_json(values[0])
        except Unreadable:
            yield values[0]
    pieces = [piece for text in values for piece in text.split(parameter.separator) if text]
    pieces = [piece.strip() for piece in pieces] if parameter.location == "header" else pieces
    if "array" in types:
        items = child_schema(documents, schema, "items")
        repeats = parameter.explode and parameter.location in ("query", "formData")
        stated = parameter.node.get("explode") is True or parameter.node.get("collectionFormat") == "multi"
        if repeats:
            yield [scalar(documents, items, text) for text in values]
        if not (repeats and stated):
            yield [scalar(documents, items, piece) for piece in pieces]
    if "object" in types and not parameter.is_json:
        halves = [half for piece in pieces for half in piece.split("=", 1 if parameter.explode else 0)]
        if len(halves) % 2 == 0:
            yield fields(documents, schema, {k: [v] for k, v in zip(halves[::2], halves[1::2], strict=True)})
    if not parameter.is_json:
        yield from (scalar(documents, schema, values[0]), values[0], _guess_type(values[0]))


def fields(documents: Documents, schema: Node, texts: Texts) -> dict[str, Any]:
    """Build an object from the texts of its members, converting each to the type of its schema."""
    declared = properties_of(documents, schema)
    value = {}
    for name, listed in texts.items():
        member = declared.get(name) or child_schema(documents, schema, "additionalProperties")
        if "array" in types_of(documents, member):
            items = child_schema(documents, member, "items")
            value[name] = [scalar(documents, items, piece) for text in listed for piece in text.split(",")]
        else:
            value[name] = scalar(documents, member, listed[0])
    return value


def scalar(documents: Documents, schema: Node, text: str) -> Any:
    """The text as a number, boolean or null, unless the schema wants a string."""
    types = types_of(documents, schema)
    return text if "string" in types or text in choices_of(documents, schema) else _guess_type(text)


def _guess_type(text: str) -> Any:
    if _INTEGER.fullmatch(text):
        return int(text)
    if _NUMBER.fullmatch(text):
        return float(text)
    return {"true": True, "false": False, "null": None}.get(text.lower(), text)


def _is_exploded_object(documents: Documents, parameter: Parameter) -> bool:
    """Whether each member of the parameter travels as a parameter of its own."""
    plain_form = parameter.style == "form" and parameter.explode and not parameter.is_json
    return plain_form and "object" in types_of(documents, parameter.schema)


def _exploded_readings(documents: Documents, parameter: Parameter, texts: Texts) -> Iterator[Any]:
    prefix = f"{parameter.name}["
    members = {
        name.removeprefix(prefix).removesuffix("]") if name.startswith(prefix) else name: listed
        for name, listed in texts.items()
    }
    # OpenAPI does not define brackets within brackets, or brackets for arrays.
    if not any("[" in name for name in members) and "array" not in types_of(documents, parameter.schema):
        yield fields(documents, parameter.schema, members)


def _without_style_prefix(parameter: Parameter, text: str) -> str:
    if parameter.style == "label":
        return text.removeprefix(".").replace(".", ",") if parameter.explode else text.removeprefix(".")
    if parameter.style == "matrix":
        return text.replace(f";{parameter.name}=", ";").removeprefix(";").replace(";", ",")
    return text


def read_xml(documents: Documents, schema: Node, body: bytes | str) -> Any:
    """Decode an XML body into the value that the schema describes. Raises `Unreadable`."""
    try:
        root = ElementTree.fromstring(body)
    except (ElementTree.ParseError, ValueError, LookupError) as problem:
        raise Unreadable(str(problem)) from None
    return _xml_value(documents, schema, root, 0)


def root_name(documents: Documents, schema: Node) -> str:
    """The name of the outermost element. Empty where the spec gives none."""
    return str(_xml_layout(documents, schema).get("name") or schema.ref_name)


def _xml_value(documents: Documents, schema: Node, element: ElementTree.Element, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise too_deep()
    if element.get(f"{_XSI}nil") in ("true", "1"):
        return None
    types = types_of(documents, schema)
    if "array" in types:
        items = child_schema(documents, schema, "items")
        return [_xml_value(documents, items, child, depth + 1) for child in element]
    if "object" in types or len(element):
        return _xml_members(documents, schema, element, depth + 1)
    return _xml_scalar(documents, schema, element.text or "")


def _xml_members(
    documents: Documents, schema: Node, element: ElementTree.Element, depth: int
) -> dict[str, Any]:
    attributes = {_local_name(name): text for name, text in element.items() if not name.startswith(_XSI)}
    children: dict[str, list[ElementTree.Element]] = defaultdict(list)
    for child in element:
        children[_local_name(child.tag)].append(child)

    def read(node: Node, elements: list[ElementTree.Element]) -> Any:
        values = [_xml_value(documents, node, child, depth) for child in elements]
        return values[0] if len(values) == 1 else values

    required = {name for part in parts_of(documents, schema) for name in part["required"].strings()}
    members: dict[str, Any] = {}
    declared = properties_of(documents, schema)
    for name, node in declared.items():
        layout = _xml_layout(documents, node)
        written = _local_name(layout.get("name") or name)
        if layout.get("attribute") or layout.get("nodeType") == "attribute":
            if written in attributes:
                members[name] = _xml_scalar(documents, node, attributes.pop(written))
        elif layout.get("x-text") or layout.get("nodeType") in ("text", "cdata"):
            members[name] = _xml_scalar(documents, node, element.text or "")
        elif "array" in types_of(documents, node) and not (layout.get("wrapped") or layout.get("nodeType")):
            items = child_schema(documents, node, "items")
            found = children.pop(_local_name(_xml_layout(documents, items).get("name") or written), [])
            # An empty list that is not wrapped leaves no element.
            if found or name in required:
                members[name] = [_xml_value(documents, items, child, depth) for child in found]
        elif written in children:
            members[name] = read(node, children.pop(written))
    # The rest is undeclared. Its names are marked where they would pass for declared properties.
    extra = child_schema(documents, schema, "additionalProperties")
    members |= {
        f"<{name}>" if name in declared else name: read(extra, found) for name, found in children.items()
    }
    return members | {f"@{name}": text for name, text in attributes.items()}


def _xml_scalar(documents: Documents, schema: Node, text: str) -> Any:
    types = types_of(documents, schema)
    if types == {"boolean"} and text.strip() in ("0", "1"):
        return text.strip() == "1"
    return scalar(documents, schema, text if "string" in types else text.strip())


def _xml_layout(documents: Documents, schema: Node) -> dict[str, Any]:
    layout = keyword_of(documents, schema, "xml")
    return layout if isinstance(layout, dict) else {}


def _local_name(name: object) -> str:
    return str(name).rpartition("}")[2].rpartition(":")[2]
