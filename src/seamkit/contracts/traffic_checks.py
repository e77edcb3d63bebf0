"""Checks one concrete request or response against one operation of the spec."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from email.parser import BytesParser
from functools import lru_cache
from typing import Any
from urllib.parse import parse_qs

from seamkit.config.yaml_reader import Trail
from seamkit.contracts import media
from seamkit.contracts.decoding import (
    SentParameters,
    Texts,
    Value,
    check_parameters,
    fields,
    read_body,
    readings,
)
from seamkit.contracts.documents import Documents, Node, dangling
from seamkit.contracts.findings import (
    CREDENTIALS,
    TEMPLATED,
    ContractFinding,
    count_errors,
    error,
    unchecked,
    warning,
)
from seamkit.contracts.operations import (
    Content,
    Operation,
    carriers,
    in_words,
    is_met,
    parameter,
    requirements,
    security_of,
)
from seamkit.contracts.routing import Route
from seamkit.contracts.schema_walker import UNKNOWN_VALUE, properties_of
from seamkit.contracts.validation import ReadMode, Subject, Validation

FORM, MULTIPART = "application/x-www-form-urlencoded", "multipart/form-data"
_BODY = Subject("the request body", "ERR_CONTRACT_INVALID_REQUEST")
_BODILESS = (204, 205, 304)
_HEADERS: Trail = ("response", "headers")
# Content-Type is checked with the body, and the server writes the others itself.
_SKIPPED_HEADERS = ("content-type", "content-length", "transfer-encoding", "date")


def sent_parameters(query: Texts, headers: Texts) -> dict[str, dict[str, list[str]]]:
    """A request's texts, by location and name."""
    pairs = [pair.strip().partition("=") for line in headers.get("cookie", []) for pair in line.split(";")]
    cookies = {name: [value] for name, _, value in pairs}
    return {"query": dict(query), "header": dict(headers), "cookie": cookies}


def check_request(
    route: Route, query: Texts, headers: Texts, body: bytes, *, security: bool = False
) -> Iterator[ContractFinding]:
    """Check a request's parameters and body. With `security`, check its credentials too."""
    operation, sent = route.operation, sent_parameters(query, headers)
    path = {name: [value] for name, value in route.path_values().items()}
    yield from check_parameters(operation, SentParameters("path", path), _BODY)
    for location, texts in sent.items():
        yield from check_parameters(operation, SentParameters(location, texts, complete=True), _BODY)
    if security:
        wanted, carried = requirements(operation), carriers(sent)
        if not any(is_met(requirement, carried) for requirement in wanted):
            message = f"the request meets no security scheme of {operation.label}: send {in_words(wanted)}"
            yield replace(error(_BODY.code, message, security_of(operation).pointer), about=CREDENTIALS)
    content_type = headers.get("content-type", [""])[0]
    content = operation.request_body()
    if operation.parameters("formData"):
        yield from check_form(operation, form_texts(body, content_type), _BODY, complete=True)
    elif not body:
        if content and content.required:
            yield error(_BODY.code, "expected a request body, got none", content.node.pointer)
    elif not (content and content.schemas):
        yield undescribed_body(operation, _BODY)
    elif not (name := media.documented_as(content_type, content.schemas)):
        expected = " or ".join(content.schemas)
        message = f"the request's Content-Type: expected {expected}, got {content_type or 'none'}"
        yield error(_BODY.code, message, content.node.pointer)
    elif media.essence(content_type) in (FORM, MULTIPART):
        yield from check_form(operation, form_texts(body, content_type), _BODY, complete=True, name=name)
    else:
        yield from check_body(operation.documents, content.schemas[name], body, content_type or name, _BODY)


def undescribed_body(operation: Operation, subject: Subject) -> ContractFinding:
    """The finding for a request body of which the spec says nothing."""
    node = operation.documents.follow(operation.node["requestBody"])
    for holder in (node, *operation.dangling_parameters()):
        if holder.get("$ref"):
            return dangling("the request body", holder, subject.at)
    message = f"the spec describes no request body for {operation.label}"
    return warning("ERR_CONTRACT_BODY_NOT_DESCRIBED", message, operation.node.pointer, subject.at)


def check_body(
    documents: Documents, schema: Node, body: bytes, media_type: str, subject: Subject
) -> list[ContractFinding]:
    """Read a request's body, and check it against the schema."""
    read = None if schema.value is None else read_body(documents, schema, body, media_type, subject)
    if not isinstance(read, Value):
        return [read] if read else []
    return check_value(documents, schema, read.value, subject, ReadMode(is_request=True))


def check_value(
    documents: Documents, schema: Node, value: Any, subject: Subject, reading: ReadMode
) -> list[ContractFinding]:
    """Validate a value, and return its errors and warnings."""
    validation = Validation(documents, schema, value, subject, reading)
    return validation.violations() + validation.remarks


def check_form(
    operation: Operation, texts: Texts, subject: Subject, *, complete: bool, name: str | None = None
) -> Iterator[ContractFinding]:
    """Check a form's fields against the media type `name`, or else against Swagger 2.0's `formData`."""
    content = operation.request_body()
    if name is None or content is None:
        yield from check_parameters(operation, SentParameters("formData", texts, complete), subject)
        return
    documents, schema = operation.documents, content.schemas[name]
    # `a[b]=c` and `a={...}` encode structure in ways that the spec leaves to the partner.
    declared = properties_of(documents, schema)
    plain, opaque = {}, {}
    for key, listed in texts.items():
        stem = key if key in declared else key.partition("[")[0]
        if stem != key or UNKNOWN_VALUE in listed or listed[0].startswith(("{", "[")):
            opaque[stem] = UNKNOWN_VALUE
        else:
            plain[key] = listed
    reading = ReadMode(True, not complete, lambda text: "any" if text == UNKNOWN_VALUE else None)
    yield from check_value(documents, schema, fields(documents, schema, plain) | opaque, subject, reading)


def form_texts(body: bytes, content_type: str) -> Texts:
    """The fields of a URL-encoded or multipart form. A file is `UNKNOWN_VALUE`."""
    if media.essence(content_type) != MULTIPART:
        return parse_qs(body.decode(errors="replace"), keep_blank_values=True)
    texts: dict[str, list[str]] = {}
    for part in BytesParser().parsebytes(f"Content-Type: {content_type}\r\n\r\n".encode() + body).walk():
        if name := part.get_param("name", header="content-disposition"):
            payload = part.get_payload(decode=True)
            is_text = part.get_content_type() == "text/plain" and not part.get_filename()
            text = (
                payload.decode(errors="replace") if is_text and isinstance(payload, bytes) else UNKNOWN_VALUE
            )
            texts.setdefault(str(name), []).append(text)
    return texts


@dataclass(frozen=True)
class Reply:
    """A response to check. That of a stub may be known only in part."""

    status: int
    #: By lower-case name. A value that is not known is `UNKNOWN_VALUE`.
    headers: Texts
    #: None when it is not known.
    body: bytes | None
    #: Whether it imitates a failure that the spec need not list.
    injected: bool = False
    body_at: Trail = ()
    placeholder_type: Callable[[str], str | None] | None = None


def carries_body(operation: Operation, status: int) -> bool:
    """Whether HTTP lets such a response have a body."""
    return operation.method != "HEAD" and status >= 200 and status not in _BODILESS


def check_response(operation: Operation, reply: Reply) -> Iterator[ContractFinding]:
    """Check the reply against the operation's response for its status."""
    # An injected failure imitates a proxy or a crash, which no catch-all response describes.
    if reply.injected and str(reply.status) not in operation.statuses and reply.status >= 400:
        return
    content = operation.response(reply.status)
    if content is None:
        if not reply.injected:
            yield _undocumented(operation, reply.status)
        return
    if content.node.get("$ref"):
        yield dangling("the response", content.node, ("response",))
        return
    for name, header in content.node["headers"].members().items():
        if name.lower() not in _SKIPPED_HEADERS:
            yield from _check_header(operation.documents, name, operation.documents.follow(header), reply)
    if carries_body(operation, reply.status):
        yield from _check_content(operation, content, reply)


def _undocumented(operation: Operation, status: int) -> ContractFinding:
    pointer, at = operation.node["responses"].pointer, ("response", "status")
    if not (documented := [key for key in operation.statuses if key != "$ref"]):
        message = f"the response was not checked: the spec lists no response for {operation.label}"
        return unchecked(message, pointer, at, "ERR_CONTRACT_SPEC_FAULT")
    message = f"the status of {operation.label}: expected one of {', '.join(documented)}, got {status}"
    return error("ERR_CONTRACT_UNDOCUMENTED_STATUS", message, pointer, at)


def _check_header(documents: Documents, name: str, node: Node, reply: Reply) -> list[ContractFinding]:
    subject = Subject(f"response header {name}", "ERR_CONTRACT_RESPONSE_HEADER", (*_HEADERS, name))
    header, texts = parameter(name, "header", node), reply.headers.get(name.lower())
    if not texts:
        message = f"expected the required {subject.name}, which is missing"
        return [error(subject.code, message, node.pointer, _HEADERS)] if header.required else []
    if node.get("$ref"):
        return [dangling(subject.name, node, subject.at)]
    if UNKNOWN_VALUE in texts:
        return [unchecked(f"{subject.name} is a template", node.pointer, subject.at, TEMPLATED)]
    first: list[ContractFinding] = []
    for value in readings(documents, header, {name: texts}):
        findings = _check_response_value(documents, header.schema, value, subject, ReadMode(is_request=False))
        if not count_errors(findings):
            return findings
        first = first or findings
    return first


def _check_content(operation: Operation, content: Content, reply: Reply) -> Iterator[ContractFinding]:
    subject = Subject("the response body", "ERR_CONTRACT_RESPONSE_BODY", reply.body_at or ("response",))
    actual = reply.headers.get("content-type", [""])[0]
    schema = Node(None)
    if content.schemas:
        if actual == UNKNOWN_VALUE:
            yield unchecked("Content-Type is a template", content.node.pointer, _HEADERS, TEMPLATED)
        elif content.typed and not _is_documented(actual, tuple(content.schemas)):
            found = actual or "none (WireMock adds none, even for jsonBody)"
            message = f"the response's Content-Type: expected {' or '.join(content.schemas)}, got {found}"
            yield error(
                "ERR_CONTRACT_CONTENT_TYPE", message, content.node.pointer, (*_HEADERS, "Content-Type")
            )
        name = media.documented_as(actual, content.schemas) if "/" in actual else None
        if name is None:
            name = actual = media.likeliest(content.schemas)
        schema = content.schemas[name]
    if reply.body is None:
        return
    if schema.value is None:
        if reply.body.strip():
            message = f"the spec describes no body for {reply.status} from {operation.label}"
            yield warning("ERR_CONTRACT_BODY_NOT_DESCRIBED", message, content.node.pointer, subject.at)
        return
    read = read_body(operation.documents, schema, reply.body, actual, subject)
    if isinstance(read, Value):
        reading = ReadMode(is_request=False, placeholder_type=reply.placeholder_type)
        yield from _check_response_value(operation.documents, schema, read.value, subject, reading)
    elif read:
        if b"{{" in reply.body and not reply.placeholder_type:
            hint = ". WireMock renders {{...}} only for a stub that names the response-template transformer"
            read = replace(read, message=read.message + hint)
        yield read


@lru_cache(maxsize=1024)
def _is_documented(actual: str, documented: tuple[str, ...]) -> bool:
    from seamkit.contracts.conformance import content_type_conforms

    # schemathesis stops at a malformed media type in the spec, and knows no `application/*+json`.
    if "/" in actual and (covering := media.documented_as(actual, documented)) and "*+" in covering:
        return True
    wellformed = [media.essence(name) for name in documented if "/" in media.essence(name)]
    return content_type_conforms(wellformed, actual)


def _check_response_value(
    documents: Documents, schema: Node, value: Any, subject: Subject, reading: ReadMode
) -> list[ContractFinding]:
    from seamkit.contracts.conformance import value_conforms

    validation = Validation(documents, schema, value, subject, reading)
    conforms = value_conforms(validation.schema, value)
    if conforms is None:
        return validation.violations() + validation.remarks
    if conforms:
        return validation.remarks
    explained = [finding for finding in validation.violations() if finding.severity == "error"]
    bare = error(subject.code, f"{subject.name}: schemathesis rejects it", schema.pointer, subject.at)
    return (explained or [bare]) + validation.remarks
