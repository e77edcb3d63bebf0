"""Compares the two schemas of one body or parameter, as far as a used value reaches into them.

A request may become wider, and a response narrower. The other way round, a change is breaking.
A change that is neither known to be harmless nor known to be breaking is reported as not compared.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from itertools import islice, product
from typing import Any

from seamkit.contracts.documents import Node
from seamkit.contracts.findings import brief
from seamkit.contracts.schema_walker import (
    ANYTHING,
    DOC_KEYWORDS,
    UNKNOWN_VALUE,
    Alternative,
    Schema,
    differ,
    is_known,
    kind_of,
)

_UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
_LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_CONSTRAINTS = (*_UPPER_BOUNDS, *_LOWER_BOUNDS, "format", "pattern", "multipleOf", "uniqueItems")
#: The other keywords of JSON Schema that restrict a value. Of these, only a difference is seen.
_UNCOMPARED = (
    *("not", "dependencies", "dependentRequired", "dependentSchemas", "patternProperties", "propertyNames"),
    *("prefixItems", "additionalItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
    *("unevaluatedProperties", "contentEncoding", "contentMediaType", "contentSchema", "$dynamicRef"),
)
_XML_LAYOUT = ("name", "namespace", "attribute", "wrapped", "nodeType")
_MAX_OUTCOMES = 16
_WIDER_FORMAT = {"int32": "int64", "float": "double"}
CONDITIONS = ("if", "then", "else")
#: None where the value does not tell.
Answer = bool | None


@dataclass(frozen=True)
class Change:
    """One difference between the specs, at a part that is used."""

    text: str
    old_pointer: str
    new_pointer: str
    breaking: bool = True
    #: Whether requests must meet a new requirement. If tests sent requests, those decide, and not the stubs.
    is_new_requirement: bool = False
    #: Whether the use shows that the project is ready for it.
    is_met: bool = False
    #: For new values of an enum: those that this use does not show. Several uses may show them all.
    lacking: frozenset[str] | None = None
    #: Whether the use leaves the part out. It then gets no finding, but shows that the project is ready.
    is_unused: bool = False
    #: Whether the specs differ in a way that cannot be called breaking or harmless.
    is_uncompared: bool = False


@dataclass(frozen=True)
class ValueComparison:
    """The comparison of one parameter, header or body."""

    #: Such as "the request body".
    subject: str
    is_request: bool
    #: Whether the value holds all that was sent. A stub's matchers may name only a part.
    is_whole: bool = True
    #: Whether its values travel as text, so that a number is also a string.
    is_text: bool = False
    is_xml: bool = False
    path: str = ""
    #: The pointers of the enclosing schemas, at which the comparison of a recursive schema stops.
    above: frozenset[str] = frozenset()
    #: The places at which `ANYTHING` has been spelled out, anywhere in this comparison.
    spelled_out: set[str] = field(default_factory=set)

    def compare(self, old: Schema, new: Schema, value: Any) -> Iterator[Change]:
        """Yield the changes between two schemas, in the parts that `value` reaches."""
        if old.pointer in self.above and not is_known(value):
            return
        if old.is_dangling or new.is_dangling:
            if old.differs_from(new):
                yield self._uncompared("has a $ref that leads nowhere", old, new)
            return
        if value == ANYTHING:
            for example in self._examples(old):
                yield from self.compare(old, new, example)
            return
        before = old.describing(value)
        after = new.describing(value, before.name)
        found = list(self._types(old, new, before, value))
        yield from found
        yield from self._nullability(old, new, value)
        if any(change.breaking for change in found) and not before.types & new.types:
            return
        yield from self._choices(old, new, before, value)
        yield from self._alternatives(old, new, before, value)
        yield from self._xml_layout(old, new, before, after)
        yield from self._other_keywords(old, new, before, after)
        if differ(old.documents, before.nodes(*CONDITIONS), new.documents, after.nodes(*CONDITIONS)):
            yield from self._conditions(old, new, before, after, value)
        else:
            yield from self._inside(old, new, before, after, value)

    def _inside(
        self, old: Schema, new: Schema, before: Alternative, after: Alternative, value: Any
    ) -> Iterator[Change]:
        """The changes to the constraints, and to the members or items."""
        yield from (self._change(text, old, new) for text in self._constraints(before, after))
        deeper = replace(self, above=self.above | {old.pointer})
        if value is None:
            return
        is_unread = not isinstance(value, dict | list) and (
            self.is_text or not is_known(value) or kind_of(value) not in new.types
        )
        if isinstance(value, dict) or ("object" in before.types and self._may_hold_more(value)):
            yield from deeper._members(old, new, before, after, value if isinstance(value, dict) else {})
        elif (
            (items := before.children("items")) and (later := after.children("items")) and self._items(value)
        ):
            for item in self._items(value):
                yield from deeper._at("*").compare(old.inner(items), new.inner(later), item)
        elif is_unread and before.types - {"null"} in ({"object"}, {"array"}) and old.differs_from(new):
            yield self._uncompared("cannot be read field by field", old, new)

    def _examples(self, old: Schema) -> Iterator[Any]:
        """For `ANYTHING`: a value for each alternative, with all of its fields."""
        if old.pointer not in self.spelled_out:
            self.spelled_out.add(old.pointer)
            for alternative in old.alternatives:
                names = list(alternative.properties)
                if alternative.children("additionalProperties"):
                    names.append("*")
                if names or "object" in alternative.types:
                    yield dict.fromkeys(names, ANYTHING)
                else:
                    yield [ANYTHING] if "array" in alternative.types else UNKNOWN_VALUE

    def _conditions(
        self, old: Schema, new: Schema, before: Alternative, after: Alternative, value: Any
    ) -> Iterator[Change]:
        """Compare the branches that apply. Where the value does not tell which, all must be harmless."""
        earlier, later = self._outcomes(old, before, value), self._outcomes(new, after, value)
        branches = [*before.nodes("then", "else"), *after.nodes("then", "else")]
        can_compare = (
            "object" in before.types
            and len(earlier) * len(later) <= _MAX_OUTCOMES
            and all(branch.value is not False for branch in branches)
        )
        outcomes = [
            [*self._other_keywords(old, new, *pair), *self._inside(old, new, *pair, value)]
            for pair in (product(earlier, later) if can_compare else [(before, after)])
        ]
        certain = [change for change in outcomes[0] if all(change in found for found in outcomes)]
        yield from certain
        doubtful = [change for found in outcomes for change in found if change not in certain]
        if not can_compare or any(change.breaking and not change.is_met for change in doubtful):
            yield self._uncompared("has another `if`, `then` or `else`", old, new)

    def _outcomes(self, schema: Schema, start: Alternative, value: Any) -> list[Alternative]:
        conditions = Conditions(schema, self.is_whole, is_recorded=self.is_request and self.is_whole)
        return list(islice(conditions.outcomes(start, value), _MAX_OUTCOMES + 1))

    def _other_keywords(
        self, old: Schema, new: Schema, before: Alternative, after: Alternative
    ) -> Iterator[Change]:
        """A request may lose any restriction, and a response may gain one."""
        narrow, wide = (before, after) if self.is_request else (after, before)
        keys = [key for key in _UNCOMPARED if wide.nodes(key)]
        # Of a keyword that several parts of an `allOf` have, only the first is compared.
        keys += [key for key in (*_CONSTRAINTS, "enum") if _differ_among(wide.nodes(key))]
        if wide.keyword("items") and not (wide.children("items") and narrow.children("items")):
            keys.append("items")
        if wide.keyword("discriminator") and _tags(narrow) - _tags(wide):
            keys.append("discriminator")
        for key in keys:
            if differ(old.documents, before.nodes(key), new.documents, after.nodes(key)):
                yield self._uncompared(f"has another `{key}`", old, new)

    def _xml_layout(
        self, old: Schema, new: Schema, before: Alternative, after: Alternative
    ) -> Iterator[Change]:
        for key in _XML_LAYOUT if self.is_xml else ():
            usual = self.path.removesuffix("/*").rpartition("/")[2] if key == "name" else None
            was, now = (
                next((xml.get(key) for xml in side.nodes("xml")), None) or usual for side in (before, after)
            )
            # The outermost element's name is compared with the media type.
            if was != now and (self.path or key != "name"):
                yield self._change(f"changed its XML {key} from {brief(was)} to {brief(now)}", old, new)

    def _uncompared(self, reason: str, old: Schema, new: Schema) -> Change:
        text = f"has changed, and was not compared: it {reason}"
        return self._change(text, old, new, is_new_requirement=self.is_request, is_uncompared=True)

    def _at(self, step: str) -> "ValueComparison":
        return replace(self, path=f"{self.path}/{step}")

    def _may_hold_more(self, value: Any) -> bool:
        return self.is_request and not self.is_whole and not is_known(value)

    def _items(self, value: Any) -> list[Any]:
        if isinstance(value, list):
            return value
        if self.is_text:
            return str(value).split(",")
        return [UNKNOWN_VALUE] if self._may_hold_more(value) else []

    def _change(self, text: str, old: Schema, new: Schema, **flags: bool) -> Change:
        where = f"{self.subject} at {self.path}" if self.path else self.subject
        return Change(f"{where} {text}", old.pointer, new.pointer, lacking=None, **flags)

    def _types(self, old: Schema, new: Schema, before: Alternative, value: Any) -> Iterator[Change]:
        # A schema that named no type promised nothing, and a response that gets one only says more.
        if old.types == new.types or not (old.types or self.is_request):
            return
        used = before.types - {"null"}
        if self.is_request:
            takes_any_text = self.is_text and "string" in new.types and used.isdisjoint({"object", "array"})
            breaking = not (takes_any_text or _covers(new.types, used))
        else:
            is_gone = bool(used) and value is not None and not _overlap(new.types, used)
            breaking = is_gone or not _covers(old.types, new.types)
        text = f"changed its type from {_words(old.types)} to {_words(new.types)}"
        # In a request that was sent, only a string is recorded as unknown.
        shows_its_type = not self.is_text and (is_known(value) or (self.is_request and self.is_whole))
        kind = {kind_of(value)}
        is_met = (
            shows_its_type and value is not None and _covers(new.types, kind) and not _covers(old.types, kind)
        )
        yield self._change(
            text, old, new, breaking=breaking, is_new_requirement=self.is_request, is_met=is_met
        )

    def _nullability(self, old: Schema, new: Schema, value: Any) -> Iterator[Change]:
        if new.is_nullable and not old.is_nullable and old.types:
            yield self._change(
                "may now be null", old, new, breaking=not self.is_request, is_met=value is None
            )
        elif self.is_request and old.is_nullable and not new.is_nullable and new.types:
            yield self._change("may no longer be null", old, new)

    def _choices(self, old: Schema, new: Schema, before: Alternative, value: Any) -> Iterator[Change]:
        earlier, later = old.choices(before.types), new.choices(before.types)
        if not self.is_request:
            if earlier is not None and later is None:
                yield self._change(f"is no longer limited to {brief(earlier)}", old, new)
            if earlier and (added := _without(later, earlier)):
                noun = "values" if len(added) > 1 else "value"
                text = f"has the new {noun} {brief(added, 160).strip('[]')}"
                lacking = frozenset(map(repr, _without(added, [value])))
                yield replace(self._change(text, old, new), lacking=lacking)
        elif later is not None and (earlier is None or _without(earlier, later)):
            text = f"takes only {brief(later)} now"
            if earlier is not None:
                text = f"no longer takes {brief(_without(earlier, later))}"
            yield self._change(
                text, old, new, breaking=bool(_without([value], later)), is_new_requirement=True
            )

    def _alternatives(self, old: Schema, new: Schema, before: Alternative, value: Any) -> Iterator[Change]:
        earlier, later = (
            {option.name: option for option in schema.alternatives if option.types != {"null"}}
            for schema in (old, new)
        )
        # One that has the same properties under another name is the same alternative.
        if not self.is_request and len(later) > len(earlier):
            known = [option.properties.keys() for option in old.alternatives]
            for name, option in later.items():
                is_new = name not in earlier and option.properties.keys() not in known
                if is_new and old.types >= option.types:
                    text = f"may now also be a {name or 'new kind of object'}"
                    yield self._change(text, old, new, is_met=new.describing(value) is option)
        elif before.name and before.name not in later and len(later) < len(earlier):
            kept = (before.properties.keys() <= option.properties.keys() for option in later.values())
            if not any(kept):
                yield self._change(f"can no longer be a {before.name}", old, new)

    def _constraints(self, before: Alternative, after: Alternative) -> Iterator[str]:
        narrow, wide = (before, after) if self.is_request else (after, before)
        for key in _CONSTRAINTS:
            inner, outer = narrow.keyword(key), wide.keyword(key)
            if outer is None or outer is False or inner == outer:
                continue
            if _is_number(inner) and _is_number(outer) and key != "multipleOf":
                is_within = (inner < outer) == (key in _UPPER_BOUNDS)
            else:
                is_no_bound = outer == 0 and key in _LOWER_BOUNDS[2:]
                is_within = is_no_bound or (key == "format" and _WIDER_FORMAT.get(str(inner)) == outer)
            if not is_within:
                bounds = before.keyword(key), after.keyword(key)
                was, now = ("none" if bound is None else brief(bound) for bound in bounds)
                yield f"changed its {key} from {was} to {now}"

    def _members(
        self, old: Schema, new: Schema, before: Alternative, after: Alternative, value: dict[str, Any]
    ) -> Iterator[Change]:
        earlier, later = self._properties(old, before), self._properties(new, after)
        extra = before.children("additionalProperties")
        if self.is_request and not self.is_whole:
            value = dict.fromkeys(sorted(before.required & earlier.keys()), UNKNOWN_VALUE) | value
        for name, member in value.items():
            inner = self._at(name)
            if name in earlier and name not in later:
                added = {key: schema for key, schema in later.items() if key not in earlier}
                if new_name := _new_name(name, earlier[name], added):
                    text = f"was removed, or renamed to {new_name}"
                    yield inner._change(text, earlier[name], added[new_name])
                else:
                    holders = (part.pointer for part in after.parts if part.get("properties"))
                    holder = next(holders, new.pointer)
                    yield replace(inner._change("was removed", earlier[name], new), new_pointer=holder)
            elif name in earlier:
                yield from inner.compare(earlier[name], later[name], member)
            elif self.is_request and name not in later and _is_closed(after) and not _is_closed(before):
                yield inner._change("is no longer allowed", old, new)
            elif extra and (nodes := after.properties.get(name) or after.children("additionalProperties")):
                yield from self._at("*").compare(old.inner(extra), new.inner(nodes), member)
        for name in sorted((before.required & earlier.keys() & later.keys()) - after.required):
            inner, is_absent = self._at(name), name not in value
            flags = {"breaking": not self.is_request, "is_met": is_absent, "is_unused": is_absent}
            yield inner._change("is now optional", earlier[name], later[name], **flags)
        for name in sorted(after.required) if self.is_request else ():
            is_new = name not in before.required or (name in before.properties and name not in earlier)
            if is_new and (name in later or name not in after.properties):
                was, now = earlier.get(name, old), later.get(name, new)
                flags = {"is_new_requirement": True, "is_met": name in value}
                yield self._at(name)._change("is now required", was, now, **flags)

    def _properties(self, schema: Schema, alternative: Alternative) -> dict[str, Schema]:
        """The declared properties, but for those that only the other direction has."""
        other_direction = "readOnly" if self.is_request else "writeOnly"
        inner = {name: schema.inner(nodes) for name, nodes in alternative.properties.items()}
        return {
            name: member
            for name, member in inner.items()
            if not member.alternatives[0].keyword(other_direction)
        }


def _is_closed(alternative: Alternative) -> bool:
    return alternative.keyword("additionalProperties") is False


def _differ_among(nodes: list[Node]) -> bool:
    return any(node.value != nodes[0].value for node in nodes)


def _tags(alternative: Alternative) -> set[tuple[Any, str]]:
    """The discriminator's property, alone and with each value that it maps."""
    nodes = alternative.nodes("discriminator")
    return {
        (str(node.get("propertyName")), tag) for node in nodes for tag in ("", *node["mapping"].members())
    }


def _new_name(name: str, removed: Schema, added: dict[str, Schema]) -> str:
    alike = [key for key, schema in added.items() if schema.types == removed.types]
    guess = alike if len(alike) == 1 else get_close_matches(name, added, n=1)
    return guess[0] if guess else ""


def _covers(wide: set[str], narrow: set[str]) -> bool:
    return not wide or (bool(narrow) and narrow <= wide | ({"integer"} if "number" in wide else set()))


def _overlap(first: set[str], second: set[str]) -> bool:
    return any(_covers({a}, {b}) or _covers({b}, {a}) for a in first for b in second)


def _without(values: list[Any] | None, others: list[Any] | None) -> list[Any]:
    """The values that are not in `others`. Texts are compared, since parameters and YAML lose quotes."""
    texts = {brief(other, 10_000).strip('"') for other in others or ()}
    return [value for value in values or () if brief(value, 10_000).strip('"') not in texts]


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _words(types: set[str]) -> str:
    return " or ".join(sorted(types)) or "any"


@dataclass(frozen=True)
class Conditions:
    """Evaluates a schema's `if`, `then` and `else` for a value that may be known only in part."""

    schema: Schema
    #: Whether a member that the value lacks is really absent.
    is_whole: bool
    #: Whether the value comes from a run report, in which numbers and booleans stand only for their types.
    is_recorded: bool

    def outcomes(
        self, alternative: Alternative, value: Any, decided: frozenset[int] = frozenset()
    ) -> Iterator[Alternative]:
        """Yield `alternative` with the branches that apply, once for each possible outcome."""
        open_parts = (
            part for part in alternative.parts if "if" in part.value and id(part.value) not in decided
        )
        if (part := next(open_parts, None)) is None:
            yield alternative
            return
        answer = self._holds(part["if"], value)
        for key in {True: ["then"], False: ["else"], None: ["then", "else"]}[answer]:
            narrowed = alternative
            if isinstance(part.get(key), dict):
                # The branch comes first, so that its narrower keywords are the ones that are read.
                narrowed = self.schema.inner([part[key], *alternative.parts]).describing(value)
            yield from self.outcomes(narrowed, value, decided | {id(part.value)})

    def _holds(self, condition: Node, value: Any) -> Answer:
        if not isinstance(condition.value, dict):
            return bool(condition.value)
        if not is_known(value):
            return None
        keys = condition.value.keys() - DOC_KEYWORDS
        return _all([self._keyword_holds(condition, key, value) for key in keys])

    def _keyword_holds(self, condition: Node, key: str, value: Any) -> Answer:
        node = condition[key]
        if key == "$ref":
            target = self.schema.documents.referred(condition)
            return self._holds(target, value) if target else None
        if key == "allOf":
            return _all([self._holds(branch, value) for branch in node.elements()])
        if key == "anyOf":
            return _not(_all([_not(self._holds(branch, value)) for branch in node.elements()]))
        if key == "not":
            return _not(self._holds(node, value))
        if key == "type":
            return bool(node.strings()) and _covers(set(node.strings()), {kind_of(value)})
        if key in ("const", "enum") and not isinstance(value, dict | list):
            listed = [node.value] if key == "const" else [choice.value for choice in node.elements()]
            return None if self.is_recorded and isinstance(value, int | float) else value in listed
        if key == "required" and isinstance(value, dict):
            return value.keys() >= set(node.strings()) or (False if self.is_whole else None)
        if key == "properties" and isinstance(value, dict):
            absent = True if self.is_whole else None
            members = node.members().items()
            return _all(
                [self._holds(member, value[name]) if name in value else absent for name, member in members]
            )
        return None


def _all(answers: list[Answer]) -> Answer:
    if False in answers:
        return False
    return None if None in answers else True


def _not(answer: Answer) -> Answer:
    return None if answer is None else not answer
