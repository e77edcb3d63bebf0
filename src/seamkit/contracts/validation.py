"""Validates one value against a schema of the spec, and says in plain words what is wrong.

The validator never sees the spec. `_SchemaExtractor` first extracts a plain JSON Schema by following the
value through the spec. That schema is finite even for a recursive spec, small even for a huge one, and has no
`$ref`. A `$ref` that leads nowhere leaves only the part of the value that reaches it unchecked.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any

import jsonschema_rs

from seamkit.config.limits import MAX_SUBSCHEMAS, PastLimit, require_shallow
from seamkit.config.yaml_reader import Trail
from seamkit.contracts.documents import Documents, Node
from seamkit.contracts.findings import ContractFinding, brief, brief_value, error, unchecked, warning
from seamkit.contracts.schema_walker import (
    branches_of,
    choice_lists,
    constrains_text,
    is_decided,
    is_nullable,
    keyword_of,
    lists_every_tag,
    parts_of,
    properties_of,
    schemas_by_tag,
    subtype_named,
    tag_property,
    types_of,
)

_MAX_SHOWN = 20
JsonSchema = dict[str, Any]
#: Annotations of an extracted schema: where it stands in the spec, and why it allows nothing.
_POINTER, _REASON = "x-pointer", "x-reason"
_LOWER_BOUNDS = ("required", "dependentRequired", "minItems", "minProperties")
_TYPES = frozenset({"string", "number", "integer", "boolean", "object", "array", "null"})
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_INTEGER_BITS = {"int32": 31, "int64": 63}


@dataclass(frozen=True)
class Subject:
    """What is being validated: its name in messages, its error code, and its place in the mapping."""

    name: str
    code: str
    at: Trail = ()


class Validation:
    """One value, and the plain JSON Schema that was extracted for it."""

    def __init__(
        self, documents: Documents, node: Node, value: Any, subject: Subject, mode: ReadMode
    ) -> None:
        self._value = value
        self._subject = subject
        self.schema: JsonSchema = {}
        #: Warnings, and what could not be checked.
        self.remarks: list[ContractFinding] = []
        extractor, position = _SchemaExtractor(documents, mode), _Position([value])
        try:
            require_shallow(value)
            self.schema = extractor.extract(node, position)
        except (PastLimit, RecursionError) as problem:
            reason = problem if isinstance(problem, PastLimit) else "its schemas nest too deeply"
            message = f"{subject.name} was not checked: {reason}"
            self.remarks.append(unchecked(message, node.pointer, subject.at, "ERR_CONTRACT_PAST_LIMIT"))
            return
        for pointer, fault in extractor.faults.items():
            message = f"part of {subject.name} was not checked: in the spec, {fault}"
            self.remarks.append(unchecked(message, pointer, subject.at, "ERR_CONTRACT_SPEC_FAULT"))
        if extractor.undecided and not mode.is_request:
            paths = sorted(extractor.undecided)[:_MAX_SHOWN]
            message = f"{subject.name} is a template at {', '.join(paths)}: --live checks what it renders"
            self.remarks.append(unchecked(message, node.pointer, subject.at, "ERR_CONTRACT_TEMPLATED"))
        pointer = documents.follow(node).pointer
        if paths := list(position.undeclared()):
            self._warn("ERR_CONTRACT_UNDECLARED_PROPERTY", "that the spec does not declare", paths, pointer)
        if paths := sorted(extractor.read_only):
            self._warn("ERR_CONTRACT_READ_ONLY_PROPERTY", "that only responses should have", paths, pointer)

    def _warn(self, code: str, kind: str, paths: list[str], pointer: str) -> None:
        more = f" and {len(paths) - _MAX_SHOWN} more" if len(paths) > _MAX_SHOWN else ""
        message = f"{self._subject.name} has properties {kind}: {', '.join(paths[:_MAX_SHOWN])}{more}"
        self.remarks.append(warning(code, message, pointer, self._subject.at))

    def violations(self) -> list[ContractFinding]:
        """The ways in which the value breaks the schema."""
        try:
            validator = jsonschema_rs.Draft202012Validator(self.schema, validate_formats=True)
            problems = islice(validator.iter_errors(self._value), _MAX_SHOWN)
            causes = (cause for problem in problems for cause in _causes(problem))
            return list(dict.fromkeys(map(self._finding, causes)))
        except ValueError as problem:
            reason = str(problem).splitlines()[0]
            return [unchecked(f"{self._subject.name} was not checked: {reason}", at=self._subject.at)]

    def _finding(self, problem: jsonschema_rs.ValidationError) -> ContractFinding:
        holder: Any = self.schema
        pointer = holder.get(_POINTER, "")
        for step in problem.schema_path[:-1]:
            # The validator reports a property that is named like a number as a number.
            holder = holder[int(step)] if isinstance(holder, list) else holder.get(str(step), {})
            if isinstance(holder, dict) and isinstance(holder.get(_POINTER), str):
                pointer = holder[_POINTER]
        path = "".join(f"/{step}" for step in problem.instance_path)
        where = f"{self._subject.name} at {path}" if path else self._subject.name
        names = [self._subject.name, *map(str, problem.instance_path)]
        actual = brief_value(problem.instance, names, is_secret=holder.get("format") == "password")
        message = f"{where}: {_describe_violation(problem, holder, actual)}"
        return error(self._subject.code, message, pointer, (*self._subject.at, *problem.instance_path))


def _describe_violation(problem: Any, holder: JsonSchema, actual: str) -> str:
    keyword = str(problem.schema_path[-1])
    if _REASON in holder:
        return f"{actual} {holder[_REASON]}"
    if keyword == "required":
        return f"expected the required property {brief(problem.kind.property)}, which is missing"
    if keyword in ("oneOf", "anyOf"):
        count = "several" if "more than one" in problem.message else "none"
        return f"expected one of the {keyword} alternatives, got {actual}, which fits {count}"
    if keyword == "not":
        return f"expected what `not` allows, got {actual}"
    wanted = holder.get(keyword)
    if keyword == "type":
        return f"expected {' or '.join(holder[keyword])}, got {actual}"
    return f"expected {'one of' if keyword == 'enum' else keyword} {brief(wanted, 160)}, got {actual}"


def _causes(problem: Any) -> Iterator[jsonschema_rs.ValidationError]:
    """For a failed `oneOf` or `anyOf`, yield the errors of the closest branch, if one is closest."""
    branches = getattr(problem.kind, "context", None) or []
    distances = [_distance(problem, problems) for problems in branches]
    if branches and all(branches) and distances.count(min(distances)) == 1:
        for nested in branches[distances.index(min(distances))][:_MAX_SHOWN]:
            yield from _causes(nested)
    else:
        yield problem


def _distance(choice: Any, problems: list[Any]) -> tuple[bool, int]:
    depth = len(choice.instance_path)
    wrong_type = any(
        problem.kind.name == "type" and len(problem.instance_path) == depth for problem in problems
    )
    return wrong_type, len(problems)


@dataclass(frozen=True)
class ReadMode:
    """Whether a value is part of a request, whether it is complete, and what its placeholders are."""

    is_request: bool
    #: Whether the real value may hold more than this one.
    partial: bool = False
    #: For a string that stands for another value, that value's type, or "any". None for ordinary strings.
    placeholder_type: Callable[[str], str | None] | None = None


@dataclass(frozen=True)
class _Context:
    """The other schemas that apply at the same position as the one being extracted."""

    #: The ids of the schemas that are being extracted, at which a cycle stops.
    active: frozenset[int] = frozenset()
    #: The schemas that hold together with this one, through `allOf` and `$ref`.
    family: tuple[Node, ...] = ()


_NO_CONTEXT = _Context()


class _SchemaExtractor:
    """Extracts one plain JSON Schema, and notes the parts that cannot be checked."""

    def __init__(self, documents: Documents, mode: ReadMode) -> None:
        self._documents = documents
        self._mode = mode
        self._ref_has_siblings = not str(documents.root.get("openapi") or "3.0").startswith("3.0")
        self._subschemas = 0
        # Counts the placeholders and faults so far. With one inside, `oneOf`, `not` and `if` are relaxed.
        self._uncertainties = 0
        #: What is wrong with each part of the spec that the value reached, by pointer.
        self.faults: dict[str, str] = {}
        #: The paths of read-only properties that a request holds.
        self.read_only: set[str] = set()
        #: The paths of placeholders whose real value the schema restricts.
        self.undecided: set[str] = set()

    def extract(self, node: Node, position: _Position, context: _Context = _NO_CONTEXT) -> JsonSchema:
        """Return the plain JSON Schema for the values at `position`."""
        if node.value is False:
            return _allows_nothing(node, "is not allowed")
        if not isinstance(node.value, dict) or not position.values or id(node.value) in context.active:
            return {}
        self._subschemas += 1
        if self._subschemas > MAX_SUBSCHEMAS:
            raise PastLimit(f"more than the limit of {MAX_SUBSCHEMAS:,} subschemas apply to it")
        family = (*context.family, *parts_of(self._documents, node))
        schema = self._extract_keywords(node, position, _Context(context.active | {id(node.value)}, family))
        if None in position.values and is_nullable(node):
            schema = {"if": {"type": "null"}, "else": schema}
        return schema if context.active else self._allow_placeholders(schema, node, position)

    def _extract_keywords(self, node: Node, position: _Position, context: _Context) -> JsonSchema:
        together = [self.extract(branch, position, context) for branch in node["allOf"].elements()]
        if isinstance(ref := node.get("$ref"), str):
            if target := self._documents.referred(node):
                referred = self.extract(target, position, context)
            else:
                referred = {}
                position.allowed.update(position.members)
                self._fault(node, f"$ref {ref!r} leads nowhere")
            if not self._ref_has_siblings or len(node.value) == 1:
                return referred
            together.append(referred)
        schema = {_POINTER: node.pointer} | _plain_keywords(node, lambda what: self._fault(node, what))
        if position.objects:
            self._add_members(schema, node, position, context)
        if position.arrays:
            self._add_items(schema, node, position)
        if self._mode.partial:
            schema = {key: value for key, value in schema.items() if key not in _LOWER_BOUNDS}
        together += self._choices(node, position, context) + self._conditions(node, position, context)
        return schema | {"allOf": together} if together else schema

    def _add_members(self, schema: JsonSchema, node: Node, position: _Position, context: _Context) -> None:
        declared, extra = node["properties"], node["additionalProperties"]
        patterns = [
            (_pattern_test(text), subschema)
            for text, subschema in node["patternProperties"].members().items()
        ]
        if extra.value is None and node.get("unevaluatedProperties") is not None:
            extra = node["unevaluatedProperties"]
        position.described |= bool(declared.value or patterns)
        members = {}
        for name, member in position.members.items():
            applying = [subschema for test, subschema in patterns if test is None or test(name)]
            if isinstance(declared.value, dict) and name in declared.value:
                applying.append(declared[name])
            if applying:
                members[name] = self._member(applying, member)
            elif extra.value is None or self._declared_nearby(name, extra, context):
                continue
            elif extra.value is False:
                members[name] = _allows_nothing(extra, "is not a declared property")
            else:
                members[name] = self.extract(extra, member)
            position.allowed.add(name)
        schema["properties"] = members
        if node.get("propertyNames") is not None:
            names = _Position([*position.members], position.path)
            schema["propertyNames"] = self.extract(node["propertyNames"], names)
        if "required" in schema:
            position.allowed.update(schema["required"])
            schema["required"] = [name for name in schema["required"] if not self._is_excused(name, context)]

    def _member(self, applying: list[Node], member: _Position) -> JsonSchema:
        if any(map(self._is_for_other_direction, applying)):
            if not self._mode.is_request:
                return _allows_nothing(applying[-1], "is write-only, so no response has it")
            self.read_only.add(member.path)
        extracted = [self.extract(subschema, member) for subschema in applying]
        return extracted[0] if len(extracted) == 1 else {"allOf": extracted}

    def _declared_nearby(self, name: str, extra: Node, context: _Context) -> bool:
        """Whether another branch of the same `allOf` declares the property.

        Spec generators forbid extra properties in each branch, when they mean that for the branches together.
        """
        family = context.family
        if extra.path.endswith("/unevaluatedProperties"):
            return any(name in properties_of(self._documents, part) for part in family)
        return extra.value is False and any(part["properties"].get(name) is not None for part in family)

    def _is_excused(self, name: str, context: _Context) -> bool:
        return any(
            self._is_for_other_direction(part["properties"][name])
            for part in context.family
            if part.get("properties")
        )

    def _is_for_other_direction(self, node: Node) -> bool:
        """Whether the property belongs only to messages in the other direction."""
        return keyword_of(self._documents, node, "readOnly" if self._mode.is_request else "writeOnly") is True

    def _add_items(self, schema: JsonSchema, node: Node, position: _Position) -> None:
        leading = node["prefixItems"].elements() or node["items"].elements()
        rest = node["additionalItems" if isinstance(node.get("items"), list) else "items"]
        if leading:
            schema["prefixItems"] = [
                self.extract(subschema, position.item(index)) for index, subschema in enumerate(leading)
            ]
        schema["items"] = self.extract(rest, position.items)
        if self._mode.placeholder_type:
            schema.pop("uniqueItems", None)
        elif node.get("contains") is not None and not self._mode.partial:
            items = _Position(position.items.values, position.items.path)
            schema["contains"] = self.extract(node["contains"], items)
            counts = {key: node.get(key) for key in ("minContains", "maxContains")}
            schema |= {key: count for key, count in counts.items() if type(count) is int and count >= 0}

    def _choices(self, node: Node, position: _Position, context: _Context) -> list[JsonSchema]:
        name = tag_property(node)
        listed = choice_lists(node)
        if any(is_decided(self._documents, branches, context.active) for branches in listed.values()):
            return []
        if name and position.objects:
            return self._by_tag(node, name, position, context)
        choices = []
        for key, branches in listed.items():
            uncertainties = self._uncertainties
            extracted = [self.extract(branch, position, context) for branch in branches]
            exact = uncertainties == self._uncertainties and not (
                self._mode.partial or name or None in position.values
            )
            choices.append({_POINTER: node.pointer, key if exact else "anyOf": extracted})
        return choices

    def _by_tag(self, node: Node, name: str, position: _Position, context: _Context) -> list[JsonSchema]:
        position.allowed.add(name)
        selected = schemas_by_tag(self._documents, node, name)
        tags = dict.fromkeys(value[name] for value in position.objects if isinstance(value.get(name), str))
        by_case = {tag.lower(): schema for tag, schema in selected.items()}
        closed = lists_every_tag(self._documents, node, name)
        extracted = {}
        for tag in tags:
            schema = selected.get(tag) or subtype_named(self._documents, node, tag)
            if not schema and not node["discriminator"].get("mapping"):
                schema = by_case.get(tag.lower())
            if schema:
                extracted[tag] = self.extract(self._documents.follow(schema), position, context)
            elif self._mode.placeholder_type and self._mode.placeholder_type(tag):
                self.undecided.add(f"{position.path}/{name}")
            elif closed:
                known = {_POINTER: node["discriminator"].pointer, "enum": sorted(selected)}
                extracted[tag] = {"properties": {name: known}}
        rules: list[JsonSchema] = [
            {"if": _tagged(name, [tag]), "then": then} for tag, then in extracted.items()
        ]
        untagged = any(
            not isinstance(value, dict) or value.get(name) not in list(extracted) for value in position.values
        )
        if untagged and (branches := branches_of(node)):
            options = [self.extract(branch, position, context) for branch in branches]
            either = {_POINTER: node.pointer, "anyOf": options}
            rules.append({"if": _tagged(name, list(extracted)), "else": either} if extracted else either)
        return rules

    def _conditions(self, node: Node, position: _Position, context: _Context) -> list[JsonSchema]:
        rules: list[JsonSchema] = [
            {"if": {"type": "object", "required": [name]}, "then": self.extract(subschema, position, context)}
            for name, subschema in node["dependentSchemas"].members().items()
        ]
        for key in ("not", "if"):
            if node.get(key) is None or self._mode.partial:
                continue
            uncertainties = self._uncertainties
            # A property that only a condition names is not declared, so the condition gets a new position.
            apart = _Position(position.values, position.path)
            rule = {key: self.extract(node[key], apart, replace(context, family=()))}
            if uncertainties == self._uncertainties:
                outcomes = ("then", "else") if key == "if" else ()
                rule |= {outcome: self.extract(node[outcome], position, context) for outcome in outcomes}
                rules.append({_POINTER: node.pointer, **rule})
        return rules

    def _allow_placeholders(self, schema: JsonSchema, node: Node, position: _Position) -> JsonSchema:
        placeholder_type = self._mode.placeholder_type
        texts = [value for value in position.values if isinstance(value, str)] if placeholder_type else []
        kinds = {text: kind for text in texts if placeholder_type and (kind := placeholder_type(text))}
        if not kinds:
            return schema
        self._uncertainties += 1
        if constrains_text(self._documents, node):
            self.undecided.add(position.path)
        types = {"number" if name == "integer" else name for name in types_of(self._documents, node)}
        wrong = [text for text, kind in kinds.items() if types and kind != "any" and kind not in types]
        refusal = {_POINTER: node.pointer, _REASON: f"cannot be {' or '.join(sorted(types))}"}
        then = refusal | {"not": {"enum": wrong}} if wrong else {}
        return {"if": {"enum": list(kinds)}, "then": then, "else": schema}

    def _fault(self, node: Node, what: str) -> None:
        self._uncertainties += 1
        self.faults[node.pointer] = what


def _allows_nothing(node: Node, reason: str) -> JsonSchema:
    return {_POINTER: node.pointer, _REASON: reason, "not": {}}


def _tagged(name: str, tags: list[str]) -> JsonSchema:
    return {"type": "object", "required": [name], "properties": {name: {"enum": tags}}}


@dataclass(eq=False)
class _Position:
    """One position in a JSON value, with all the values there. An array's items share one position."""

    values: list[Any]
    path: str = ""
    #: Whether a schema that applies here lists properties.
    described: bool = False
    #: The names of the properties that the schemas here allow.
    allowed: set[str] = field(default_factory=set)

    @cached_property
    def objects(self) -> list[dict[str, Any]]:
        return [value for value in self.values if isinstance(value, dict)]

    @cached_property
    def arrays(self) -> list[list[Any]]:
        return [value for value in self.values if isinstance(value, list)]

    @cached_property
    def members(self) -> dict[str, _Position]:
        """The position of each property of the objects here."""
        positions: dict[str, _Position] = {}
        for owner in self.objects:
            for name, value in owner.items():
                if name not in positions:
                    positions[name] = _Position([], f"{self.path}/{name}")
                positions[name].values.append(value)
        return positions

    @cached_property
    def items(self) -> _Position:
        """The position that all items of the arrays here share."""
        return _Position([item for array in self.arrays for item in array], f"{self.path}/*")

    def item(self, index: int) -> _Position:
        """The position of the items at one index."""
        values = [array[index] for array in self.arrays if index < len(array)]
        return _Position(values, f"{self.path}/{index}")

    def undeclared(self) -> Iterator[str]:
        """The paths of the properties, here and below, that no schema declares."""
        for name, member in self.members.items():
            if self.described and name not in self.allowed:
                yield member.path
            else:
                yield from member.undeclared()
        if self.arrays:
            yield from self.items.undeclared()


@lru_cache(maxsize=1024)
def _pattern_test(pattern: str) -> Callable[[str], bool] | None:
    """A function that tests a text against the pattern. None if the validator cannot compile it."""
    try:
        return jsonschema_rs.Draft202012Validator({"pattern": pattern}).is_valid
    except ValueError:
        return None


def _plain_keywords(node: Node, fault: Callable[[str], None]) -> dict[str, Any]:
    """Convert the keywords that hold no subschema to JSON Schema 2020-12.

    A malformed keyword is left out, and `fault` is called with the reason.
    """
    schema = node.value
    out: dict[str, Any] = {}
    if schema.get("type") is not None:
        types = ["string" if name == "file" else name for name in node["type"].strings()]
        # An unquoted `null` in YAML's list of types is not a string.
        if any(listed.value is None for listed in node["type"].elements()):
            types.append("null")
        if types and _TYPES.issuperset(types):
            out["type"] = list(dict.fromkeys(types))
        else:
            fault(f"type {json.dumps(schema['type'])} is not a JSON Schema type")
    if isinstance(schema.get("enum"), list) and schema["enum"]:
        out["enum"] = _enum(schema["enum"], out.get("type", []))
    if "const" in schema:
        out["const"] = schema["const"]
    if isinstance(schema.get("format"), str):
        out["format"] = schema["format"]
    if schema.get("uniqueItems") is True:
        out["uniqueItems"] = True
    if schema.get("pattern") is not None:
        if _pattern_test(str(schema["pattern"])):
            out["pattern"] = str(schema["pattern"])
        else:
            fault(f"pattern {schema['pattern']!r} is not a regular expression")
    if required := [str(entry.value) for entry in node["required"].elements()]:
        out["required"] = list(dict.fromkeys(required))
    if dependent := {name: needed.strings() for name, needed in node["dependentRequired"].members().items()}:
        out["dependentRequired"] = {name: list(dict.fromkeys(names)) for name, names in dependent.items()}
    return out | _numbers(schema, fault)


def _enum(listed: list[Any], types: list[str]) -> list[Any]:
    if "string" in types and not {"number", "integer", "boolean"} & set(types):
        # In YAML, `enum: [1, true]` under `type: string` has merely lost its quotes.
        listed = [json.dumps(value) if isinstance(value, int | float) else value for value in listed]
    return [*listed, None] if "null" in types and None not in listed else listed


def _numbers(schema: dict[str, Any], fault: Callable[[str], None]) -> dict[str, Any]:
    out: dict[str, Any] = {}
    if bits := _INTEGER_BITS.get(str(schema.get("format"))):
        out = {"minimum": -(2**bits), "maximum": 2**bits - 1}
    for key in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", *_COUNTS):
        value = schema.get(key)
        if value is None or isinstance(value, bool):
            continue
        if not isinstance(value, int | float) or (key == "multipleOf" and value <= 0):
            fault(f"{key} cannot be {value!r}")
        else:
            out[key] = max(0, int(min(value, 2**53))) if key in _COUNTS else value
    for bound in ("minimum", "maximum"):
        if schema.get(exclusive := f"exclusive{bound.title()}") is True and bound in out:
            out[exclusive] = out.pop(bound)
    return out
