"""Compares two versions of one operation, in the parts that one stub or request uses."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

from seamkit.contracts import media
from seamkit.contracts.decoding import NOUNS, Texts, is_needed, root_name, wire_names
from seamkit.contracts.diff_values import Change, ValueComparison
from seamkit.contracts.documents import Node
from seamkit.contracts.operations import (
    PATH_VARIABLE,
    Content,
    Operation,
    Parameter,
    Requirement,
    in_words,
    is_met,
    parameter,
    requirements,
    security_of,
)
from seamkit.contracts.schema_walker import ANYTHING, UNKNOWN_VALUE, Schema, differ
from seamkit.contracts.traffic_checks import FORM, MULTIPART, carries_body
from seamkit.contracts.uses import Message, Use, nested, schema_for

_LOCATIONS = ("query", "header", "cookie")


class OperationPair:
    """An operation in the older spec, and in the newer one."""

    def __init__(self, old: Operation, new: Operation) -> None:
        self._old, self._new = old, new
        self._schemas: dict[tuple[bool, str], Schema] = {}

    def changes(self, use: Use) -> Iterator[Change]:
        """Yield the changes that concern `use`."""
        old, new = self._old, self._new
        if new.node.get("deprecated") is True and old.node.get("deprecated") is not True:
            pointers = old.node["deprecated"].pointer, new.node["deprecated"].pointer
            yield Change("the operation is now deprecated", *pointers, breaking=False)
        if change := self._security:
            carried = set(use.carriers or ())
            is_ready = any(is_met(requirement, carried) for requirement in requirements(new))
            was_ready = any(is_met(requirement, carried) for requirement in requirements(old) if requirement)
            # A request that suits both cannot show that it has a new scope, or comes from a new issuer.
            yield replace(change, is_met=use.carriers is not None and is_ready and not was_ready)
        yield from self._request(use)
        if use.status is not None:
            yield from self._response(use.status, use.response)

    def changes_to_any_request(self) -> Iterator[Change]:
        """Yield the changes for a request with all parameters and fields."""
        old, new = self._old, self._new
        earlier, later = (
            [side.item["parameters"], side.node["parameters"], side.node["requestBody"]]
            for side in (old, new)
        )
        if not differ(old.documents, earlier, new.documents, later):
            return
        parameters = {
            place: {sent.name: [ANYTHING] for sent in old.parameters(place)} for place in _LOCATIONS
        }
        form = {sent.name: ANYTHING for sent in old.parameters("formData")}
        content = old.request_body()
        for media_type in content.schemas if content and content.schemas else [""]:
            request = Message(media_type=media_type, body=ANYTHING if content else form or None)
            yield from self._request(Use(operation=old.label, parameters=parameters, request=request))

    def _request(self, use: Use) -> Iterator[Change]:
        old, new = self._old, self._new
        earlier, later = old.dangling_parameters(), new.dangling_parameters()
        if later and differ(old.documents, earlier, new.documents, later):
            yield _dangling("a parameter", old.node, later[0])
        yield from self._path_parameters()
        body = use.request.body if isinstance(use.request.body, dict) else {}
        sent = {location: use.parameters.get(location, {}) for location in _LOCATIONS}
        sent["formData"] = {
            name: [value if isinstance(value, str) else UNKNOWN_VALUE] for name, value in body.items()
        }
        for location, texts in sent.items():
            yield from self._parameters(location, texts, is_whole=use.carriers is not None)
        yield from self._request_body(use)

    @cached_property
    def _security(self) -> Change | None:
        before, after = requirements(self._old), requirements(self._new)
        if set(before) == set(after):
            return None
        is_kept = all(any(_credentials_suffice(held, wanted) for wanted in after) for held in before)
        text = f"the security changed from {in_words(before)} to {in_words(after)}"
        pointers = [security_of(side).pointer for side in (self._old, self._new)]
        if security_of(self._old).value == security_of(self._new).value:
            # The list is the same, so a scheme has changed. Point at that.
            was, now = set().union(*before), set().union(*after)
            for side, only_here in enumerate((was - now, now - was)):
                if only_here:
                    pointers[side] = next(iter(only_here)).node.pointer
        return Change(text, pointers[0], pointers[1], breaking=not is_kept, is_new_requirement=True)

    def _path_parameters(self) -> Iterator[Change]:
        # Their names may change freely, so they go by position.
        earlier, later = (_by_name(side, "path") for side in (self._old, self._new))
        old_names, new_names = PATH_VARIABLE.findall(self._old.path), PATH_VARIABLE.findall(self._new.path)
        for before, after in zip(map(earlier.get, old_names), map(later.get, new_names), strict=False):
            if before and after:
                values = ValueComparison(f"the path parameter {before.name}", is_request=True, is_text=True)
                yield from self._compare(values, before.schema, after.schema, UNKNOWN_VALUE)

    def _parameters(self, location: str, texts: Texts, *, is_whole: bool) -> Iterator[Change]:
        old, new = self._old, self._new
        earlier, later = _by_name(old, location), _by_name(new, location)
        if location == "formData" and not (earlier and later):
            return
        for name, before in earlier.items():
            subject, names = f"the {NOUNS[location]} {name}", wire_names(old.documents, before, texts)
            if not names and (is_whole or not is_needed(old.documents, before)):
                continue
            if (after := later.get(name)) is None:
                added = [later_name for later_name in later if later_name not in earlier]
                hint = f", or renamed to {added[0]}" if len(added) == 1 else ""
                if not new.dangling_parameters():
                    yield Change(f"{subject} was removed{hint}", before.node.pointer, new.node.pointer)
                continue
            pointers = before.node.pointer, after.node.pointer
            if before.required and not after.required:
                yield Change(f"{subject} is now optional", *pointers, breaking=False)
            has_style = self._schema(before.schema, old).types & {"array", "object"}
            if has_style and _style(before) != _style(after):
                yield Change(f"{subject} is written in another style now", *pointers)
            values = ValueComparison(subject, is_request=True, is_whole=is_whole, is_text=True)
            yield from self._compare(values, before.schema, after.schema, _value(before, names, texts))
        for name, after in later.items():
            if is_needed(new.documents, after) and not (name in earlier and earlier[name].required):
                at = earlier[name].node if name in earlier else old.node
                is_sent = bool(wire_names(new.documents, after, texts))
                text = f"the {NOUNS[location]} {name} is now required"
                yield Change(text, at.pointer, after.node.pointer, is_new_requirement=True, is_met=is_sent)

    def _request_body(self, use: Use) -> Iterator[Change]:
        before, after, sent = self._old.request_body(), self._new.request_body(), use.request
        is_whole, has_body = use.carriers is not None, sent.body is not None
        is_shown = has_body and (is_whole or sent.body != UNKNOWN_VALUE)
        if after and after.required and not (before and before.required):
            pointers = (before.node if before else self._old.node).pointer, after.node.pointer
            text = "the request body is now required"
            yield Change(text, *pointers, is_new_requirement=True, is_met=is_shown)
        if not (before and has_body):
            return
        if after and (before.node.get("$ref") or after.node.get("$ref")):
            if before.node.value != after.node.value:
                yield _dangling("the request body", before.node, after.node)
            return
        if not after:
            if (is_shown or before.required) and not self._new.parameters("formData"):
                yield Change("the request body was removed", before.node.pointer, self._new.node.pointer)
            return
        media_type = sent.media_type or media.likeliest([*before.schemas, "-"])
        is_text = media.essence(media_type) in (FORM, MULTIPART)
        values = ValueComparison("the request body", True, is_whole, is_text)
        yield from self._content(values, before, after, sent)

    def _response(self, status: int, answer: Message) -> Iterator[Change]:
        before, after = self._old.response(status), self._new.response(status)
        if before is None:
            return
        if after is None:
            pointers = before.node.pointer, self._new.node["responses"].pointer
            yield Change(f"the {status} response was removed", *pointers, breaking=status < 400)
            return
        if before.node.get("$ref") or after.node.get("$ref"):
            if before.node.value != after.node.value:
                yield _dangling(f"the {status} response", before.node, after.node)
            return
        earlier, later = _headers(self._old, before), _headers(self._new, after)
        for name, header in earlier.items():
            subject = f"the header {header.name} of the {status} response"
            is_absent = name not in answer.headers
            if name not in later:
                if not is_absent:
                    yield Change(f"{subject} was removed", header.node.pointer, after.node.pointer)
                continue
            if header.required and not later[name].required:
                pointers = header.node.pointer, later[name].node.pointer
                yield Change(f"{subject} is now optional", *pointers, is_met=is_absent, is_unused=is_absent)
            if not is_absent:
                values = ValueComparison(subject, is_request=False, is_text=True)
                yield from self._compare(values, header.schema, later[name].schema, UNKNOWN_VALUE)
        if answer.body is not None and carries_body(self._old, status):
            values = ValueComparison(f"the {status} response", is_request=False)
            yield from self._content(values, before, after, answer)

    def _content(
        self, values: ValueComparison, before: Content, after: Content, message: Message
    ) -> Iterator[Change]:
        if not before.schemas:
            return
        pointers = before.node.pointer, after.node.pointer
        used = message.media_type if media.documented_as(message.media_type, before.schemas) else ""
        used = used or media.likeliest(before.schemas)
        is_kept = any(
            media.documented_as(candidate, after.schemas) for candidate in (used, message.media_type or used)
        )
        if not is_kept and not ("*" in used and after.schemas):
            now = " or ".join(after.schemas) or "empty"
            yield Change(f"{values.subject} is no longer {used}, but {now}", *pointers)
        old, new = schema_for(before, used), schema_for(after, message.media_type or used)
        if old.value is not None and new.value is not None:
            was, now = root_name(self._old.documents, old), root_name(self._new.documents, new)
            if media.is_xml(used) and was and now and was != now:
                text = f"{values.subject} is now the element {now}, not {was}"
                yield Change(text, old.pointer, new.pointer)
            yield from self._compare(replace(values, is_xml=media.is_xml(used)), old, new, message.body)
        elif new.value is not None and values.is_request:
            text = f"{values.subject} was not compared: only the newer spec gives it a schema"
            yield Change(text, *pointers, is_uncompared=True)
        elif old.value is not None and after.schemas and not values.is_request:
            yield Change(f"{values.subject} no longer has a schema", *pointers)

    def _compare(self, values: ValueComparison, old: Node, new: Node, value: Any) -> Iterator[Change]:
        return values.compare(self._schema(old, self._old), self._schema(new, self._new), value)

    def _schema(self, node: Node, operation: Operation) -> Schema:
        key = operation is self._old, node.pointer
        if key not in self._schemas:
            self._schemas[key] = Schema(operation.documents, [node])
        return self._schemas[key]


def _by_name(operation: Operation, location: str) -> dict[str, Parameter]:
    return {declared.name: declared for declared in operation.parameters(location)}


def _dangling(subject: str, old: Node, new: Node) -> Change:
    text = f"{subject} has changed, and was not compared: it has a $ref that leads nowhere"
    return Change(text, old.pointer, new.pointer, is_uncompared=True)


def _credentials_suffice(held: Requirement, wanted: Requirement) -> bool:
    """Whether a client with the credentials of `held` meets `wanted`."""
    return all(
        any(
            ours.carrier == credential.carrier
            and ours.scopes >= credential.scopes
            and ours.grants <= credential.grants
            for ours in held
        )
        for credential in wanted
    )


def _style(described: Parameter) -> tuple[object, ...]:
    return described.style, described.explode, described.separator, described.is_json


def _value(described: Parameter, names: list[str], texts: Texts) -> Any:
    members = nested({name: texts[name] for name in names if texts[name]})
    if described.name in texts or not members:
        return next(iter(texts.get(described.name, ())), UNKNOWN_VALUE)
    return members.get(described.name, members)


def _headers(operation: Operation, response: Content) -> dict[str, Parameter]:
    return {
        name.lower(): parameter(name, "header", operation.documents.follow(node))
        for name, node in response.node["headers"].members().items()
        if name.lower() != "content-type"
    }
