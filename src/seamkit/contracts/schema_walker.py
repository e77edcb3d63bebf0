"""Answers questions about a schema of the spec, looking through `$ref`, `allOf`, `oneOf` and `anyOf`.

`parts_of` does the walking. The functions after it ask about all of a schema's branches at once. `Schema`
keeps the branches apart, for comparing two specs. Code that builds a value or a schema from a schema finds
its branches with `choice_lists`. Nothing here needs the `contracts` extra.
"""

import re
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import PurePosixPath
from typing import Any

from seamkit.contracts.documents import Documents, Node

#: Stands for a value that is not known, or is not plain text.
UNKNOWN_VALUE = "\0opaque"
EVERY_BRANCH = ("allOf", "oneOf", "anyOf")
_OF_TEXT = ("enum", "const", "pattern", "format", "minLength", "maxLength", "not")
#: Keywords that say nothing of what is valid.
DOC_KEYWORDS = frozenset(
    {"description", "summary", "title", "example", "examples", "externalDocs", "$comment"}
)
#: The keys of these are names that the author chose, and not keywords.
NAMED = ("/properties", "/headers", "/schemas", "/definitions", "/parameters", "/securitySchemes")
#: In place of a value: every field that the older spec declares, at any depth.
ANYTHING = f"{UNKNOWN_VALUE}*"
_MAX_ALTERNATIVES = 500
_KINDS = {bool: "boolean", int: "integer", float: "number", str: "string", dict: "object", list: "array"}
_PLACEHOLDER = re.compile(rf"{UNKNOWN_VALUE}|[$#]\{{json-unit\.|.*\{{\{{")


def parts_of(documents: Documents, node: Node, through: tuple[str, ...] = ("allOf",)) -> Iterator[Node]:
    """Yield the schema and each schema that it includes by `$ref` or a keyword of `through`, once each."""
    pending, seen = [node], set()
    while pending:
        part = pending.pop(0)
        if isinstance(part.value, dict) and id(part.value) not in seen:
            seen.add(id(part.value))
            yield part
            if target := documents.referred(part):
                pending.append(target)
            pending += [branch for key in through if key in part.value for branch in part[key].elements()]


def keyword_of(documents: Documents, node: Node, key: str) -> Any:
    """The keyword's value in the first part of the schema that has it."""
    return next((part.get(key) for part in parts_of(documents, node) if part.get(key) is not None), None)


def types_of(documents: Documents, node: Node) -> set[str]:
    """The types that any branch names or implies. Empty if none does."""
    found = set()
    for part in parts_of(documents, node, EVERY_BRANCH):
        found.update(part["type"].strings())
        found.update(name for key, name in (("properties", "object"), ("items", "array")) if part.get(key))
    return found


def constrains_text(documents: Documents, node: Node) -> bool:
    """Whether the schema has a keyword that can make a string invalid."""
    return any(key in part.value for part in parts_of(documents, node, EVERY_BRANCH) for key in _OF_TEXT)


def properties_of(documents: Documents, node: Node) -> dict[str, Node]:
    """The properties that any branch declares."""
    found: dict[str, Node] = {}
    for part in parts_of(documents, node, EVERY_BRANCH):
        found = part["properties"].members() | found
    return found


def child_schema(documents: Documents, node: Node, key: str) -> Node:
    """The first `items` or `additionalProperties` of any branch."""
    return next((part for part in parts_of(documents, node, EVERY_BRANCH) if part.get(key)), node)[key]


def choices_of(documents: Documents, node: Node) -> list[Any]:
    """The only values that the schema allows, where it lists them."""
    return _choices(keyword_of(documents, node, "const"), keyword_of(documents, node, "enum"))


def _choices(const: Any, enum: Any) -> list[Any]:
    if const is not None:
        return [const]
    return enum if isinstance(enum, list) else []


def is_nullable(node: Node) -> bool:
    """Whether the schema allows null by `nullable` or `x-nullable`."""
    holders = [node, *node["allOf"].elements()]
    return any(holder.get(key) in (True, "true") for holder in holders for key in ("nullable", "x-nullable"))


def tag_property(node: Node) -> str | None:
    """The name of the discriminator's property, whose value is called the tag. None if there is none."""
    name = node["discriminator"].get("propertyName") or node.get("discriminator")
    return name if isinstance(name, str) else None


def choice_lists(node: Node) -> dict[str, list[Node]]:
    """The branches of the schema's `oneOf` and of its `anyOf`, by keyword, where it has any."""
    return {key: branches for key in ("oneOf", "anyOf") if (branches := node[key].elements())}


def branches_of(node: Node) -> list[Node]:
    """The branches of the schema's `oneOf`, or else of its `anyOf`."""
    return next(iter(choice_lists(node).values()), [])


def is_decided(documents: Documents, branches: list[Node], applying: Container[int]) -> bool:
    """Whether a branch's id is in `applying`: a choice is made when a branch that extends it led here."""
    return any(id(documents.follow(branch).value) in applying for branch in branches)


def schemas_by_tag(documents: Documents, node: Node, name: str) -> dict[str, Node]:
    """The schema that each value of the discriminator's property `name` selects."""
    selected: dict[str, Node] = {}
    for branch in branches_of(node):
        target = documents.follow(branch)
        tags = choices_of(documents, properties_of(documents, branch).get(name, Node(None)))
        if len(tags) == 1:
            selected.setdefault(str(tags[0]), branch)
        if branch.get("$ref"):
            selected[target.path.rpartition("/")[2] or PurePosixPath(target.file).stem] = branch
    for tag, mapped in node["discriminator"]["mapping"].members().items():
        reference = Node({"$ref": str(mapped.value)}, mapped.file, mapped.path)
        selected[tag] = _named(documents, str(mapped.value)) or reference
    return selected


def subtype_named(documents: Documents, parent: Node, tag: str) -> Node | None:
    """The schema that `tag` names, if it is `parent` or extends it."""
    schema = _named(documents, tag)
    extends = schema and any(part.value is parent.value for part in parts_of(documents, schema))
    return schema if extends else None


def lists_every_tag(documents: Documents, node: Node, name: str) -> bool:
    """Whether `schemas_by_tag` is complete, so that any other tag is an error."""
    if node["discriminator"].get("mapping"):
        return True
    return bool(branches_of(node)) and all(
        branch.get("$ref")
        and not choices_of(documents, properties_of(documents, branch).get(name, Node(None)))
        for branch in branches_of(node)
    )


def _named(documents: Documents, name: str) -> Node | None:
    root = documents.root
    candidates = root["components"]["schemas"][name], root["definitions"][name]
    return next((schema for schema in candidates if schema.value is not None), None)


def kind_of(value: Any) -> str:
    """The JSON Schema type of a value."""
    return _KINDS.get(type(value), "null")


def is_known(value: Any) -> bool:
    """Whether the value is real, and not a placeholder or a template."""
    return not (isinstance(value, str) and _PLACEHOLDER.match(value))


def differ(old: Documents, earlier: Sequence[Node], new: Documents, later: Sequence[Node]) -> bool:
    """Whether parts of two specs differ in more than documentation, following every `$ref`."""
    pending: list[tuple[Iterable[Node], Iterable[Node]]] = [(earlier, later)]
    seen: set[tuple[int, int]] = set()
    while pending:
        befores, afters = map(list, pending.pop())
        if len(befores) != len(afters):
            return True
        for before, after in zip(befores, afters, strict=True):
            pair = id(before.value), id(after.value)
            if pair in seen or (before.value == after.value and "$ref" not in repr(before.value)):
                continue
            seen.add(pair)
            if isinstance(before.value, dict) and isinstance(after.value, dict):
                was, now = _meaning(old, before), _meaning(new, after)
                if was.keys() != now.keys():
                    return True
                pending.append((was.values(), [now[key] for key in was]))
            elif isinstance(before.value, list) and isinstance(after.value, list):
                pending.append((_in_order(before), _in_order(after)))
            elif before.value != after.value:
                return True
    return False


def _meaning(documents: Documents, node: Node) -> dict[str, Node]:
    """The node's keywords that affect validity, with the target in place of a `$ref`."""
    if node.value.keys() - DOC_KEYWORDS == {"$ref"}:
        node = documents.follow(node)
    members = node.members()
    if node.path.endswith(NAMED):
        return members
    if target := documents.referred(node):
        members["$ref"] = target
    return {
        key: member for key, member in members.items() if not (key in DOC_KEYWORDS or key.startswith("x-"))
    }


def _in_order(listed: Node) -> list[Node]:
    is_set = listed.path.endswith(("/required", "/enum", "/type"))
    return sorted(listed.elements(), key=lambda item: repr(item.value)) if is_set else listed.elements()


@dataclass(eq=False)
class Alternative:
    """The schemas that all apply once a branch of each `oneOf` and `anyOf` has been chosen."""

    parts: list[Node]
    #: The names of the chosen branches, where they are references.
    name: str = ""

    def keyword(self, key: str) -> Any:
        """The keyword's value in the first part that has it."""
        return next((part.get(key) for part in self.parts if part.get(key) is not None), None)

    def nodes(self, *keys: str) -> list[Node]:
        """The nodes of these keywords, from every part that has them."""
        return [part[key] for part in self.parts for key in keys if key in part.value]

    def children(self, key: str) -> list[Node]:
        """The schemas of `items` or `additionalProperties`."""
        return [part[key] for part in self.parts if isinstance(part.get(key), dict)]

    @cached_property
    def properties(self) -> dict[str, list[Node]]:
        """The schemas of each declared property."""
        found: dict[str, list[Node]] = {}
        for part in self.parts:
            for name, node in part["properties"].members().items():
                if node.value is not False:
                    found.setdefault(name, []).append(node)
        return found

    @cached_property
    def required(self) -> set[str]:
        """The names of the required properties."""
        return {name for part in self.parts for name in part["required"].strings()}

    @cached_property
    def choices(self) -> list[Any] | None:
        """The values of `const` or `enum`. None if there is neither."""
        return _choices(self.keyword("const"), self.keyword("enum")) or None

    @cached_property
    def types(self) -> set[str]:
        """The types that the parts name or imply. Empty if any type is allowed."""
        if named := [set(part["type"].strings()) for part in self.parts if part.get("type")]:
            return set.intersection(*named) or named[0]
        if self.choices:
            return {kind_of(choice) for choice in self.choices}
        if self.properties:
            return {"object"}
        return {"array"} if self.keyword("items") else set()

    def fit(self, value: Any) -> tuple[int, ...]:
        """A score for how well this alternative describes `value`. Higher is better."""
        is_container = bool(self.types & {"object", "array"})
        if not isinstance(value, dict | list):
            kind = kind_of(value)
            return int(not is_container), kind in self.types, not self.choices or value in self.choices
        if isinstance(value, list):
            return (int("array" in self.types or not self.types),)
        declared, lacking = value.keys() & self.properties.keys(), self.required - value.keys()
        against = sum(_contradicts(value[name], node) for name in declared for node in self.properties[name])
        return int("object" in self.types or not self.types), -against, len(declared), -len(lacking)


def _contradicts(value: Any, node: Node) -> bool:
    """Whether the value is outside the schema's own `enum` or `const`."""
    if value is None or not is_known(value):
        return False
    if isinstance(node.get("enum"), list):
        return value not in node.get("enum")
    return node.get("const") not in (None, value)


class Schema:
    """The schemas that all apply to one position in a value, expanded into their alternatives."""

    def __init__(self, documents: Documents, nodes: Sequence[Node]) -> None:
        self.documents = documents
        self._nodes = list(nodes)
        self._inner: dict[tuple[str, ...], Schema] = {}
        self.pointer = nodes[0].pointer
        self.alternatives = list(islice(self._expand(self._nodes, frozenset(), ""), _MAX_ALTERNATIVES))

    def differs_from(self, later: "Schema") -> bool:
        """Whether the newer schema differs from this one, at any depth."""
        return differ(self.documents, self._nodes, later.documents, later._nodes)

    def inner(self, nodes: Sequence[Node]) -> "Schema":
        """The `Schema` of a property or an item. It is cached."""
        key = tuple(node.pointer for node in nodes)
        if key not in self._inner:
            self._inner[key] = Schema(self.documents, nodes)
        return self._inner[key]

    @cached_property
    def parts(self) -> list[Node]:
        """The parts of all the alternatives."""
        by_id = {id(part.value): part for option in self.alternatives for part in option.parts}
        return list(by_id.values())

    @cached_property
    def is_dangling(self) -> bool:
        """Whether a part has a `$ref` that leads nowhere."""
        return any(
            isinstance(part.get("$ref"), str) and not self.documents.referred(part) for part in self.parts
        )

    @cached_property
    def types(self) -> set[str]:
        """The types of all the alternatives, without null. Empty if any type is allowed."""
        types = [alternative.types for alternative in self.alternatives]
        return set().union(*types) - {"null"} if all(types) else set()

    @cached_property
    def is_nullable(self) -> bool:
        """Whether null is explicitly allowed."""
        lists_null = any("null" in alternative.types for alternative in self.alternatives)
        return lists_null or any(map(is_nullable, self.parts))

    def choices(self, types: set[str]) -> list[Any] | None:
        """The allowed values of these types, or None unless every such alternative lists its values."""
        listed = [option.choices for option in self.alternatives if option.types & types or not option.types]
        if not listed or None in listed:
            return None
        return [value for choices in listed for value in choices or () if value is not None]

    def describing(self, value: Any, name: str = "") -> Alternative:
        """The alternative for `value`: by its discriminator, else by `name`, else the best fit."""
        candidates = self.alternatives
        for part in self.parts if isinstance(value, dict) else ():
            if (key := tag_property(part)) and isinstance(tag := value.get(key), str):
                chosen = schemas_by_tag(self.documents, part, key).get(tag)
                if chosen := chosen or subtype_named(self.documents, part, tag):
                    candidates = self.inner([*self._nodes, self.documents.follow(chosen)]).alternatives
                    break
        if len(candidates) == 1:
            return candidates[0]
        return max(
            candidates, key=lambda candidate: (bool(name) and candidate.name == name, candidate.fit(value))
        )

    def _expand(self, nodes: list[Node], decided: frozenset[int], name: str) -> Iterator[Alternative]:
        documents = self.documents
        parts = {id(part.value): part for node in nodes for part in parts_of(documents, node)}
        for key, part in parts.items():
            branches = [] if key in decided else branches_of(part)
            if branches and not is_decided(documents, branches, parts):
                for branch in branches:
                    longer = f"{name} {branch.ref_name}".strip()
                    yield from self._expand([*nodes, branch], decided | {key}, longer)
                return
        yield Alternative(list(parts.values()), name)
