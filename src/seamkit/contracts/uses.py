"""Records which parts of an operation a stub or a request uses, so that two specs can be compared there.

A run report keeps a use without its data: the names, and only those values that the spec itself lists.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, reduce
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs

from pydantic import BaseModel, Field

from seamkit.config.limits import MAX_DEPTH, Unreadable
from seamkit.contracts import lenient_json, media
from seamkit.contracts.decoding import Texts, read_xml
from seamkit.contracts.documents import Documents, Node
from seamkit.contracts.mappings import (
    PARAMETER_LOCATIONS,
    Matcher,
    fixed_text,
    named_matchers,
    operator,
    reply_of,
)
from seamkit.contracts.matcher_checks import implied_bodies
from seamkit.contracts.operations import Content, Operation, carriers
from seamkit.contracts.routing import url_form
from seamkit.contracts.schema_walker import (
    EVERY_BRANCH,
    UNKNOWN_VALUE,
    child_schema,
    choices_of,
    parts_of,
    properties_of,
)
from seamkit.contracts.traffic_checks import FORM, MULTIPART, form_texts, sent_parameters
from seamkit.core.redaction import redact

_BLOCK = re.compile(r"\{\{~?\s*(?:[#/!^]|else\b).*?\}\}", re.S)
_EXPRESSION = re.compile(r"\{\{\{.*?\}\}\}|\{\{.*?\}\}", re.S)
_XML_PLACEHOLDER = re.compile(r"\$\{xmlunit\.[^}]*\}")
_PART_NAME = re.compile(r'(?<!file)name="([^"]+)"')
# An unknown word before the space of an Authorization header may be the secret itself.
_SAFE_CARRIER = re.compile(r"the .*|an .*|(Basic|Bearer|Digest|Dpop|Negotiate|Oauth|Token) credentials")
_OF_SAME_TYPE: dict[type, Any] = {bool: False, int: 0, float: 0.5}


class Message(BaseModel):
    """The content of a request or a response. Its `body` may contain `UNKNOWN_VALUE`."""

    media_type: str = ""
    body: Any = None
    headers: list[str] = Field(default_factory=list)


class Use(BaseModel):
    """The parts of one operation that the project depends on."""

    #: As `GET /pets/{id}`.
    operation: str
    #: The texts of each parameter, by location and name.
    parameters: dict[str, dict[str, list[str]]] = Field(default_factory=dict)
    request: Message = Field(default_factory=Message)
    #: The parts of a sent request that could hold credentials. None for a stub, which shows only a part.
    carriers: list[str] | None = None
    status: int | None = None
    response: Message = Field(default_factory=Message)


def use_of_stub(operation: Operation, mapping: Mapping[str, Any], files: Path | None) -> Use:
    """The parts that a well-formed mapping matches on or answers with."""
    request = mapping.get("request") or {}
    parameters = {location: _matched_texts(request, key) for key, location in PARAMETER_LOCATIONS.items()}
    parameters["header"] = {name.lower(): texts for name, texts in parameters["header"].items()}
    parameters["query"] |= url_form(request).query
    fields = _matched_texts(request, "formParameters")
    for part in request.get("multipartPatterns") or []:
        written = [str(text) for matcher in (part.get("headers") or {}).values() for text in matcher.values()]
        names = [part["name"]] if part.get("name") else _PART_NAME.findall(" ".join(written))
        fields |= {name: [UNKNOWN_VALUE] for name in names}
    bodies = [body for pattern in request.get("bodyPatterns") or [] for body in _matched_bodies(pattern)]
    sent_as = parameters["header"].get("content-type", [UNKNOWN_VALUE])[0]
    for pattern in request.get("bodyPatterns") or []:
        if operator(pattern) == "equalToXml":
            content = operation.request_body()
            sent_as = next(filter(media.is_xml, [sent_as, *(content.schemas if content else ())]), sent_as)
            bodies.append(_xml_body(operation, content, sent_as, str(pattern["equalToXml"])))
    if sent_as == UNKNOWN_VALUE:
        sent_as = FORM if fields else ""
        if request.get("multipartPatterns"):
            sent_as = MULTIPART
    body = reduce(_merged, [*bodies, *([nested(fields)] if fields else [])], UNKNOWN_VALUE)
    use = Use(operation=operation.label, parameters=parameters)
    use.request = Message(media_type=media.essence(sent_as), body=body)
    # A template is read as it is written: its names are what matters here.
    written_response = {**(mapping.get("response") or {}), "transformers": []}
    reply, _ = reply_of({**mapping, "response": written_response}, files)
    if reply:
        media_type = media.essence(reply.headers.get("content-type", [""])[0])
        text = (reply.body or b"").decode("utf-8-sig", errors="replace")
        if reply.body is None:
            body = UNKNOWN_VALUE
        elif text.lstrip().startswith("<"):
            body = _xml_body(operation, operation.response(reply.status), media_type, text)
        else:
            body = _answered_body(text)
        use.status = reply.status
        use.response = Message(media_type=media_type, body=body, headers=sorted(reply.headers))
    return use


def use_of_request(operation: Operation, query: Texts, headers: Texts, body: bytes) -> Use:
    """The parts that a request contained."""
    parameters = sent_parameters(query, headers)
    content_type = headers.get("content-type", [""])[0]
    value: Any = None
    if media.essence(content_type) in (FORM, MULTIPART):
        value = nested(form_texts(body, content_type))
    elif body:
        value = UNKNOWN_VALUE
        with suppress(Unreadable):
            if media.is_xml(content_type):
                schema = schema_for(operation.request_body(), content_type)
                value = read_xml(operation.documents, schema, body)
            else:
                value = media.parse_json(media.decode(body, content_type))
    return Use(
        operation=operation.label,
        parameters=parameters,
        request=Message(media_type=media.essence(content_type), body=value),
        carriers=sorted(carriers(parameters)),
    )


def schema_for(content: Content | None, media_type: str) -> Node:
    """The schema for a media type. If that type is not documented, the likeliest one's is taken."""
    if not (content and content.schemas):
        return Node(None)
    name = media.documented_as(media_type, content.schemas) if "/" in media_type else None
    return content.schemas[name or media.likeliest(content.schemas)]


def nested(texts: Texts) -> dict[str, Any]:
    """Form fields as a value, reading `a[b]` as a member, and `a[0]` and `a[]` as items."""
    tree: dict[str, Any] = {}
    for name, values in texts.items():
        first, *steps = name.replace("]", "").split("[", MAX_DEPTH)
        value: Any = values[0] if len(values) == 1 else list(values)
        for step in reversed(steps):
            value = {step: value} if step and not step.isdecimal() else [value]
        tree[first] = _merged(tree.get(first, UNKNOWN_VALUE), value)
    return tree


def _matched_texts(request: Mapping[str, Any], key: str) -> dict[str, list[str]]:
    return {
        name: [fixed_text(matcher) or UNKNOWN_VALUE]
        for name, matcher in named_matchers(request, key).items()
        if operator(matcher) != "absent"
    }


def _matched_bodies(pattern: Matcher) -> list[Any]:
    key = operator(pattern)
    if key in ("and", "or"):
        return [body for operand in pattern[key] for body in _matched_bodies(operand)]
    if key == "matchesJsonPath":
        return implied_bodies(pattern[key])[:1]
    written = pattern[key] if key == "equalToJson" else fixed_text(pattern)
    if written is None:
        return []
    try:
        return [lenient_json.loads(written)]
    except Unreadable:
        return [nested(parse_qs(written, keep_blank_values=True))] if "=" in written else []


def _xml_body(operation: Operation, content: Content | None, media_type: str, text: str) -> Any:
    """A stub's XML, which may be a template or hold XMLUnit's placeholders."""
    fixed = _XML_PLACEHOLDER.sub("{{}}", _EXPRESSION.sub("{{}}", _BLOCK.sub("", text)))
    with suppress(Unreadable):
        return read_xml(operation.documents, schema_for(content, media_type), fixed.strip())
    return UNKNOWN_VALUE


def _answered_body(text: str) -> Any:
    if not text.strip():
        return None
    with suppress(Unreadable):
        return media.parse_json(text)
    with suppress(Unreadable):
        return media.parse_json(_EXPRESSION.sub("0", _BLOCK.sub("", text)))
    return UNKNOWN_VALUE


def _merged(first: Any, second: Any) -> Any:
    if isinstance(first, dict) and isinstance(second, dict):
        return first | {
            name: _merged(first.get(name, UNKNOWN_VALUE), member) for name, member in second.items()
        }
    if isinstance(first, list) and isinstance(second, list):
        # Each matcher or field tells of a part of an item.
        return [reduce(_merged, [*first, *second], UNKNOWN_VALUE)]
    return first if isinstance(first, dict | list) else second


def for_report(operation: Operation, use: Use) -> str:
    """Serialise a use without its data. Uses that differ only in their data give the same text."""
    documents, parameters = operation.documents, {}
    for location, texts in use.parameters.items():
        declared = {parameter.name: parameter.schema for parameter in operation.parameters(location)}
        parameters[location] = {
            name: [
                _DataRemover(documents, declared[name]).of(values[0]) if name in declared else UNKNOWN_VALUE
            ]
            for name, values in texts.items()
            if values and _is_safe(name)
        }

    def without_data(message: Message, content: Content | None) -> Message:
        remover = _DataRemover(documents, schema_for(content, message.media_type))
        return message.model_copy(update={"body": remover.of(message.body)})

    kept = {
        "parameters": parameters,
        "request": without_data(use.request, operation.request_body()),
        "response": without_data(use.response, operation.response(use.status) if use.status else None),
        "carriers": use.carriers
        and [
            carrier
            for carrier in use.carriers
            if _SAFE_CARRIER.fullmatch(carrier) and _is_safe(carrier.rpartition(" ")[2])
        ],
    }
    return json.dumps(use.model_copy(update=kept).model_dump(exclude_defaults=True), sort_keys=True)


def from_report(text: str) -> Use:
    """Read what `for_report` wrote. Raises `ValueError` for any other text."""
    return Use.model_validate(json.loads(text))


def _is_safe(name: str) -> bool:
    """Whether a name holds no secret. A token can stand where a name should."""
    return redact(name) == name


class _DataRemover:
    """Replaces the data at one position of a value by placeholders of the same type."""

    def __init__(self, documents: Documents, schema: Node) -> None:
        self._documents = documents
        self._schema = schema
        self._members: dict[str, _DataRemover | None] = {}

    def of(self, value: Any) -> Any:
        if isinstance(value, list):
            return list({repr(item): item for item in map(self._items.of, value)}.values())
        if isinstance(value, dict):
            # The keys of a map are data.
            is_map = bool(self._extra.value) and not self._declared
            named = (("*" if is_map else name, item) for name, item in value.items())
            return {name: member.of(item) for name, item in named if (member := self._member(name))}
        if value is None or str(value) in self._listed:
            return value
        return _OF_SAME_TYPE.get(type(value), UNKNOWN_VALUE)

    def _member(self, name: str) -> "_DataRemover | None":
        if name not in self._members:
            is_kept = name in self._declared or _is_safe(name)
            schema = self._declared.get(name, self._extra)
            self._members[name] = _DataRemover(self._documents, schema) if is_kept else None
        return self._members[name]

    @cached_property
    def _declared(self) -> dict[str, Node]:
        return properties_of(self._documents, self._schema)

    @cached_property
    def _extra(self) -> Node:
        return child_schema(self._documents, self._schema, "additionalProperties")

    @cached_property
    def _items(self) -> "_DataRemover":
        return _DataRemover(self._documents, child_schema(self._documents, self._schema, "items"))

    @cached_property
    def _listed(self) -> set[str]:
        """A parameter's one text may be an item of its list."""
        holders = (self._schema, self._items._schema)
        parts = [part for holder in holders for part in parts_of(self._documents, holder, EVERY_BRANCH)]
        return {str(choice) for part in parts for choice in choices_of(self._documents, part)}
