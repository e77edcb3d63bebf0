"""Compares two versions of a spec, and reports each change to the stubs and tests that depend on it.

A `Use` (see `uses.py`) says which parts of an operation one stub or request depends on. Only those parts are
compared, by `diff_operations.py` and `diff_values.py`. All other differences are just counted.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Generic, TypeVar

from seamkit.config.limits import Unreadable
from seamkit.contracts.contract import Contract, find_routes
from seamkit.contracts.diff_operations import OperationPair
from seamkit.contracts.diff_values import Change
from seamkit.contracts.documents import Node
from seamkit.contracts.findings import (
    BREAKING_CHANGE,
    HARMLESS_CHANGE,
    NOT_COMPARED,
    NOT_JUDGED,
    ContractFinding,
    error,
    unchecked,
    warning,
)
from seamkit.contracts.mappings import method_of
from seamkit.contracts.operations import PATH_VARIABLE, Operation
from seamkit.contracts.routing import url_form
from seamkit.contracts.schema_walker import DOC_KEYWORDS, NAMED
from seamkit.contracts.uses import Use

_REMOVED = "the operation was removed"
_NO_RUN = "only a whole run can tell whether that breaks a request, so run the tests"
UserT = TypeVar("UserT", bound=Hashable)
_IGNORED_KEYS = DOC_KEYWORDS | {"info", "tags"}
_BELOW_A_KEYWORD = re.compile(
    r"(?<!/properties)(/allOf/\d+)?/(if|then|else|not|xml|dependent\w+|patternProperties)(/.*)?$"
)
_MISSING = Node(None)


class Comparison(Generic[UserT]):
    """Collects the uses of each user, which is a stub or a test, and then gives each user's findings."""

    def __init__(self, old: Contract, new: Contract) -> None:
        self._old, self._new = old, new
        self._earlier, self._later = _by_label(old), _by_label(new)
        self._pairs: dict[tuple[Operation, Operation], OperationPair] = {}
        self._found: dict[Operation, list[tuple[UserT, Use, list[Change]]]] = defaultdict(list)
        self._too_deep: list[tuple[UserT, Operation]] = []
        self._unjudged: list[Change] = []

    def add(self, user: UserT, use: Use, request: Mapping[str, Any] | None = None) -> None:
        """Compare what one use depends on. `request` is a stub's, whose URL must still reach it."""
        old = _find(self._earlier, use.operation)
        if old is None:
            return
        new = _find(self._later, old.label)
        changes = []
        if request is not None and (reached := self._reached(request)) is not None:
            # A prefix may have moved between the servers' URL and the paths.
            added = (found for found in reached if _without_parameter_names(found.label) not in self._earlier)
            new = new or next(added, None)
            if new and new not in reached and old.bases != new.bases:
                was, now = (" or ".join(side.bases) or "/" for side in (old, new))
                text = f"the base path changed from {was} to {now}"
                changes.append(Change(text, "#/servers", "#/servers"))
        if new is None:
            changes.append(Change(_REMOVED, old.node.pointer, "#/paths"))
        else:
            pair = self._pairs.setdefault((old, new), OperationPair(old, new))
            try:
                changes += dict.fromkeys(pair.changes(use))
            except RecursionError:
                self._too_deep.append((user, old))
        self._found[old].append((user, use, changes))

    def findings(self) -> Iterator[tuple[UserT, ContractFinding]]:
        """Yield each change once for each user. It is a warning if the uses are ready for it."""
        for operation, found in self._found.items():
            sent = [change for _, use, changes in found if use.carriers is not None for change in changes]
            has_requests = any(use.carriers is not None for _, use, _ in found)
            unmet = {change.text for change in sent if change.breaking and not change.is_met}
            met = _met([change for _, _, changes in found for change in changes])
            for user, use, changes in found:
                for change in (change for change in changes if not change.is_unused):
                    if not change.is_new_requirement:
                        is_met = change.text in met
                    elif has_requests and use.carriers is None:
                        is_met = change.text not in unmet
                    else:
                        is_met = change.is_met
                    yield user, _finding(operation, change, is_met=is_met)
        for user, operation in self._too_deep:
            message = f"{operation.label} was not compared: its schemas nest too deeply"
            yield user, unchecked(message, operation.node.pointer, code=NOT_COMPARED)

    def unjudged(self) -> Iterator[ContractFinding]:
        """Warn of other changes that could break a request. This is for when no whole run exists."""
        for old in self._old.operations:
            if not (new := _find(self._later, old.label)):
                continue
            changes = [Change("the request has changed", old.node.pointer, new.node.pointer)]
            with suppress(RecursionError):
                changes = list(OperationPair(old, new).changes_to_any_request())
            found_before = self._found.get(old, ())
            reported = {change.text for _, _, listed in found_before for change in listed if change.breaking}
            for change in changes:
                if change.breaking and change.text not in reported:
                    reported.add(change.text)
                    self._unjudged.append(change)
                    message = f"in {old.label}, {change.text}; {_NO_RUN}"
                    found = warning(NOT_JUDGED, message, change.new_pointer)
                    yield replace(found, old_pointer=change.old_pointer)

    def unused_changes(self) -> int:
        """How many differences between the specs concern no use. Documentation and extensions are ignored."""
        changes = [change for found in self._found.values() for _, _, listed in found for change in listed]
        used = [change for change in changes if not change.is_unused] + self._unjudged
        # For what was removed, the new pointer only names the place where it stood.
        reported = {change.old_pointer for change in used}
        reported |= {change.new_pointer for change in used if not change.text.endswith("was removed")}
        # A path goes with its last operation.
        reported |= {change.old_pointer.rpartition("/")[0] for change in used if change.text == _REMOVED}
        old, new = self._old.documents.files, self._new.documents.files
        differences: set[str] = set()
        for name in old.keys() | new.keys():
            differences.update(_differences(old.get(name) or _MISSING, new.get(name) or _MISSING))
        return sum(not _is_reported(pointer, reported) for pointer in differences)

    def _reached(self, request: Mapping[str, Any]) -> list[Operation] | None:
        with suppress(Unreadable):
            method = method_of(request)
            routes = find_routes(self._new.router, method, url_form(request))
            return [] if isinstance(routes, ContractFinding) else [route.operation for route in routes]
        return None


def _by_label(contract: Contract) -> dict[str, Operation]:
    # Some specs have several paths that differ only in the names of their parameters.
    exact = {operation.label: operation for operation in contract.operations}
    return {_without_parameter_names(label): operation for label, operation in exact.items()} | exact


def _find(operations: Mapping[str, Operation], label: str) -> Operation | None:
    return operations.get(label) or operations.get(_without_parameter_names(label))


def _without_parameter_names(label: str) -> str:
    return PATH_VARIABLE.sub("{}", label)


def _met(changes: list[Change]) -> set[str]:
    """The texts of the changes that the uses of one operation, taken together, are ready for."""
    lacking: dict[str, frozenset[str]] = {}
    for change in changes:
        if change.lacking is not None:
            lacking[change.text] = lacking.get(change.text, change.lacking) & change.lacking
    shown_together = {text for text in lacking if not lacking[text]}
    return shown_together | {change.text for change in changes if change.is_met}


def _finding(operation: Operation, change: Change, *, is_met: bool) -> ContractFinding:
    message = f"in {operation.label}, {change.text}"
    if change.is_uncompared and not is_met:
        found = unchecked(message, change.new_pointer, code=NOT_COMPARED)
    elif change.breaking and not is_met:
        found = error(BREAKING_CHANGE, message, change.new_pointer)
    else:
        shown_by = "requests" if change.is_new_requirement else "stubs"
        note = f" (the {shown_by} allow for that already)" if change.breaking else ""
        found = warning(HARMLESS_CHANGE, message + note, change.new_pointer)
    return replace(found, old_pointer=change.old_pointer)


def _is_reported(pointer: str, reported: Collection[str]) -> bool:
    """Whether the pointer is a reported place, or a keyword of that place or of its schema."""
    holder = pointer.rpartition("/")[0]
    # The last is the schema that holds a condition, or a keyword that was not compared.
    places = (pointer, holder, holder.removesuffix("/schema"), _BELOW_A_KEYWORD.sub("", pointer))
    return any(place in reported for place in places)


def _differences(old: Node, new: Node) -> Iterator[str]:
    if old.value == new.value:
        return
    lists = [side for side in (old, new) if isinstance(side.value, list)]
    if lists and lists[0].path.endswith("/required"):
        properties = f"{lists[0].pointer.removesuffix('required')}properties"
        yield from (f"{properties}/{name}" for name in set(old.strings()) ^ set(new.strings()))
    elif lists and lists[0].path.endswith("/parameters"):
        earlier, later = (
            {str([item.get("in"), item.get("name"), item.get("$ref")]): item for item in node.elements()}
            for node in (old, new)
        )
        for key in earlier.keys() | later.keys():
            yield from _differences(earlier.get(key, _MISSING), later.get(key, _MISSING))
    elif isinstance(old.value, dict) and isinstance(new.value, dict):
        for key in old.value.keys() | new.value.keys():
            if old.path.endswith(NAMED) or not (key in _IGNORED_KEYS or key.startswith("x-")):
                yield from _differences(old[key], new[key])
    elif len(lists) == 2 and old.path.endswith("Of") and len(old.value) == len(new.value):
        for pair in zip(old.elements(), new.elements(), strict=True):
            yield from _differences(*pair)
    elif not (len(lists) == 2 and sorted(map(repr, old.value)) == sorted(map(repr, new.value))):
        yield (new if old.value is None else old).pointer
