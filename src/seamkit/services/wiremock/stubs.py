"""Keeps one lease's stubs, scenarios and body files on a server that other workers share.

Every mapping is rewritten to match only requests with the lease's `X-Seamkit` tag, and otherwise behaves as
it was written. A catch-all stub, the mark, answers the lease's other requests and names its owner. The mark
is created first and removed last, so the reaper can always find what a dead run left.
"""

import hashlib
import itertools
import json
import os
import threading
from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from seamkit.config.limits import Unreadable, read_bytes
from seamkit.contracts.partners import DEFAULT_PRIORITY, Stub
from seamkit.contracts.routing import url_form
from seamkit.core.clock import wall_time
from seamkit.core.errors import ConfigError
from seamkit.services.wiremock.admin import Admin, Refused
from seamkit.spi import Owner
from seamkit.spi.owner import Resource

if TYPE_CHECKING:
    from seamkit.services.wiremock.activity import Call

FIRST_STATE = "Started"
_RENEW_AFTER = 600.0
#: WireMock has no lock that ends with its holder, so another machine's lease lapses when it is this idle.
_LAPSES_AFTER = 24 * 3600.0
#: The proxy adds this header to each request: `<lease>/<test>/<request>/`, then the tags of living stubs.
TAG = "X-Seamkit"
# The lease's stubs come first, then its fallback, so that nobody else's stub ever answers.
_PRIORITY_RANGE = 1_000_000
FALLBACK_PRIORITY = _PRIORITY_RANGE + 1
_PRIORITY_SHIFT = -3 * _PRIORITY_RANGE
_INLINE_BODIES = ("body", "jsonBody", "base64Body")


@dataclass(frozen=True)
class Entry:
    """A stub as it was written, with a label that says where."""

    label: str
    mapping: dict[str, Any]
    #: Whether the request pattern was built from a method and a path, so that it can be matched here.
    is_short_form: bool = False
    #: Whether the response is a template, so that each rendering must be checked against the spec.
    is_template: bool = False

    @property
    def scenario(self) -> str | None:
        """The name of the scenario that it is part of."""
        return self.mapping.get("scenarioName")

    @property
    def fault(self) -> str | None:
        """The connection fault that it answers with."""
        return (self.mapping.get("response") or {}).get("fault")


@dataclass(frozen=True)
class Snapshot:
    """The stubs that were alive at one moment."""

    entries: dict[str, Entry]
    layers: tuple[str, ...]
    answers_left: Mapping[str, int]


def entry_of(stub: Stub) -> Entry:
    """The `Entry` for a stub of the contract's folder. Raises if the stub could not be read."""
    label = f"mappings/{stub.file}:{stub.line}" + (f" #{stub.index}" if stub.index else "")
    if stub.problem:
        raise _invalid_mapping(label, stub.problem.message)
    return Entry(label, stub.mapping)


class LeaseStubs:
    """The stubs of one lease.

    Stubs that are added after a snapshot form a layer, and match only requests that carry the layer's tag. A
    reset makes the proxy stop adding that tag. The stubs are then dead, and `sweep` removes them later.
    """

    def __init__(self, admin: Admin, owner: Owner, key: str, files: Path | None) -> None:
        self.name = owner.name(key, "-")
        self.fallback = str(uuid4())
        #: By id on the server, oldest first. Replaced, never changed: the proxy's threads read it.
        self.entries: dict[str, Entry] = {}
        self._admin = admin
        self._owner = owner
        self._files = files
        self._scoped: dict[str, dict[str, Any]] = {}
        self._sizes: dict[str, int] = {}
        self._layer_numbers = itertools.count()
        self._layers: tuple[str, ...] = ()
        #: How many more requests each stub with `times` may answer.
        self._answers_left: dict[str, int] = {}
        self._answers_lock = threading.Lock()
        self._largest_upload: int | None = None
        self._marked_at = 0.0

    def seed(self, entries: Sequence[Entry]) -> None:
        """Load the contract's stubs."""
        self.entries = {str(uuid4()): entry for entry in entries}
        self._scoped = {id: self.scope(entry) for id, entry in self.entries.items()}
        self._load()

    def reload(self, states: Mapping[str, str]) -> None:
        """Put the living stubs, and these scenario states, on a server that has lost them."""
        _remove_stubs(self._admin, self.name)
        self._largest_upload = None
        self._load()
        for name, state in states.items():
            self.set_scenario(name, state)

    def scope(self, entry: Entry) -> dict[str, Any]:
        """The mapping to send to the server, without an id. Raises if it is malformed, or would call out."""
        mapping = entry.mapping
        try:
            _refuse_outbound(mapping, entry.label)
            # A persistent stub would be written among the server's own mapping files.
            scoped = {key: value for key, value in mapping.items() if key not in ("id", "uuid", "persistent")}
            scoped["request"] = tagged(mapping.get("request") or {}, self.name)
            scoped["response"] = _with_body(mapping, self.name, self._files)
            scoped["priority"] = _priority_of(mapping) + _PRIORITY_SHIFT
            scoped["metadata"] = {**(mapping.get("metadata") or {}), "seamkit-lease": self.name}
        except (AttributeError, TypeError, ValueError, Unreadable) as error:
            raise _invalid_mapping(entry.label, str(error)) from None
        if entry.scenario is not None:
            scoped["scenarioName"] = _scenario_name(self.name, entry.scenario)
        return scoped

    def add(self, entry: Entry, times: int | None = None) -> str:
        """Add a stub to the newest layer, and give its id."""
        id, scoped = str(uuid4()), self.scope(entry)
        tag = self._layers[-1] if times is None else f"{self.name}/{id}"
        scoped["request"] = tagged(scoped["request"], tag)
        scoped["metadata"]["seamkit-layer"] = self._layers[-1]
        self._create(id, entry, scoped)
        self._scoped[id] = scoped
        if times is not None:
            self._answers_left[id] = times
        self.entries = {**self.entries, id: entry}
        self._upload_files_for([entry])
        return id

    def remove(self, id: str) -> None:
        """Take a stub off the server. Only `reload` brings it back."""
        self._admin.call("DELETE", f"/mappings/{id}")
        self.entries = {other_id: entry for other_id, entry in self.entries.items() if other_id != id}
        if self._scoped[id]["metadata"].get("seamkit-layer") == self._layers[-1]:
            del self._scoped[id]  # no snapshot has it

    def reserve_limited_stub(self, call: "Call") -> str | None:
        """If a stub with `times` is to answer the request, count that and return its id.

        The count is kept here because WireMock's scenarios let concurrent requests share one state.
        """
        if not self._answers_left:
            return None
        with self._answers_lock:
            for id, entry in reversed(self.entries.items()):
                left = self._answers_left.get(id)
                if left != 0 and entry.is_short_form and _short_form_matches(entry.mapping["request"], call):
                    if left is None:
                        return None
                    self._answers_left[id] = left - 1
                    return id
        return None

    def cancel_reservation(self, id: str) -> None:
        """Undo `reserve_limited_stub`, because a stub of higher priority has answered."""
        with self._answers_lock:
            if id in self._answers_left:
                self._answers_left[id] += 1

    def tags(self, reserved: str | None) -> tuple[str, ...]:
        """The tags that a request must carry for the living stubs to match it."""
        return (*self._layers, f"{self.name}/{reserved}") if reserved else self._layers

    def size_of(self, id: str | None) -> int:
        """Roughly how many bytes the stub's response has."""
        if not id or (scoped := self._scoped.get(id)) is None:
            return 0
        if id not in self._sizes:
            upload = self._largest_upload if "bodyFileName" in scoped["response"] else 0
            self._sizes[id] = upload or len(json.dumps(scoped["response"]))
        return self._sizes[id]

    def snapshot(self) -> Snapshot:
        """The present stubs. Those that are added from now on are not part of it."""
        taken = Snapshot(self.entries, self._layers, dict(self._answers_left))
        self.restore(taken)
        return taken

    def restore(self, snapshot: Snapshot) -> dict[str, Entry]:
        """Go back to a snapshot. Gives the stubs that are now dead, for `retire`."""
        before, self.entries = self.entries, snapshot.entries
        self._layers = (*snapshot.layers, f"{self.name}/layer{next(self._layer_numbers)}")
        self._answers_left = dict(snapshot.answers_left)
        return {} if before is self.entries else {id: before[id] for id in before if id not in self.entries}

    def retire(self, dead: Mapping[str, Entry]) -> int:
        """Forget dead stubs, and give their size. `sweep` takes them off the server."""
        size = sum(map(self.size_of, dead))
        for id, entry in dead.items():
            del self._scoped[id], self._sizes[id]
            # A dead stub would still keep its scenario's state alive.
            if entry.scenario is not None:
                self._admin.call("DELETE", f"/mappings/{id}")
        return size

    def sweep(self, kept_tags: Sequence[str]) -> None:
        """Remove dead stubs and old requests from the server, except the journals of `kept_tags`."""
        others = "".join(f"(?!{tag}/)" for tag in kept_tags) + self.name
        with suppress(Refused):  # The server may keep no journal.
            self._admin.call("POST", "/requests/remove", from_journals({}, [others]))
        dead = {"expression": "$.seamkit-layer", "matches": f"(?!({'|'.join(self._layers)})$){self.name}/.*"}
        self._admin.call("POST", "/mappings/remove-by-metadata", {"matchesJsonPath": dead})

    def scenarios(self) -> set[str]:
        """The names of the living stubs' scenarios."""
        return {entry.scenario for entry in self.entries.values() if entry.scenario is not None}

    def states(self, scenario: str) -> set[str]:
        """The states that the scenario's stubs name."""
        members = [entry.mapping for entry in self.entries.values() if entry.scenario == scenario]
        keys = ("requiredScenarioState", "newScenarioState")
        return {mapping[key] for mapping in members for key in keys if mapping.get(key) is not None}

    def best_priority(self) -> int:
        """The priority that no stub outranks."""
        return min([1, *(_priority_of(entry.mapping) for entry in self.entries.values())])

    def set_scenario(self, name: str, state: str | None) -> None:
        """Set a scenario's state on the server. None means its first state."""
        path = f"/scenarios/{_scenario_name(self.name, name)}/state"
        self._admin.call("PUT", path, b"" if state is None else {"state": state})

    def moved_scenarios(self) -> dict[str, str]:
        """The state of each scenario that has left its first."""
        names = {_scenario_name(self.name, name): name for name in self.scenarios()}
        found = self._admin.call("GET", "/scenarios")["scenarios"] if names else ()
        moved = (scenario for scenario in found if scenario["state"] != FIRST_STATE)
        return {names[scenario["name"]]: scenario["state"] for scenario in moved if scenario["name"] in names}

    def renew_mark(self) -> None:
        """Show reapers on other machines that the lease is still in use."""
        if wall_time() - self._marked_at > _RENEW_AFTER:
            self._admin.call("PUT", f"/mappings/{self.fallback}", self._mark())

    def _load(self) -> None:
        self._admin.call("POST", "/mappings", self._mark())
        # An import adds its last mapping first, and among equals the newest wins.
        mappings = [{**self._scoped[id], "id": id} for id in reversed(self.entries)]
        try:
            self._admin.call("POST", "/mappings/import", {"mappings": mappings})
        except Refused:
            # One at a time, to learn which it was.
            for id, entry in self.entries.items():
                self._create(id, entry, self._scoped[id])
        self._upload_files_for(self.entries.values())

    def _mark(self) -> dict[str, Any]:
        """Build the catch-all stub, whose metadata names the lease's owner."""
        self._marked_at = wall_time()
        owner = {"mark": self._owner.mark(), "seen": self._marked_at}
        return {
            "id": self.fallback,
            "priority": FALLBACK_PRIORITY + _PRIORITY_SHIFT,
            "request": tagged({}, self.name),
            "response": {"status": 404, "headers": {"Content-Length": "0"}},
            "metadata": {"seamkit-lease": self.name, "seamkit-owner": owner},
        }

    def _create(self, id: str, entry: Entry, scoped: dict[str, Any]) -> None:
        try:
            self._admin.call("POST", "/mappings", {**scoped, "id": id})
        except Refused as error:
            raise _invalid_mapping(entry.label, error.evidence) from None

    def _upload_files_for(self, entries: Iterable[Entry]) -> None:
        """A stub that picks its file by a template needs the whole folder on the server."""
        if self._largest_upload is not None or not self._files:
            return
        if not any(_has_templated_file_name(entry.mapping) for entry in entries):
            return
        self._largest_upload = 0
        for folder, _, names in os.walk(self._files, followlinks=True):
            for path in (Path(folder, name) for name in names):
                name = _file_name(self.name, path.relative_to(self._files).as_posix())
                self._largest_upload = max(self._largest_upload, path.stat().st_size)
                try:
                    self._admin.call("PUT", f"/files/{name}", path.read_bytes())
                except Refused as error:
                    raise ConfigError(
                        "INTEGRATION.WIREMOCK.UPLOAD_FAILED",
                        f"WireMock could not store the body file {path}",
                        error.evidence[:500],
                        "A templated bodyFileName needs a server that can write its __files folder.",
                    ) from None


def forget_requests(admin: Admin, tag: str) -> None:
    """Remove the requests with this tag from the server's journal, if it keeps one."""
    with suppress(Refused):
        admin.call("POST", "/requests/remove", tagged({}, tag))


def evict(admin: Admin, lease: str) -> None:
    """Remove all that the lease has on the server. The mark goes last."""
    forget_requests(admin, lease)
    _remove_stubs(admin, lease)


def _remove_stubs(admin: Admin, lease: str) -> None:
    with suppress(Refused):  # A server without a __files folder cannot list it.
        for name in admin.call("GET", "/files"):
            if name.startswith(f"{lease}."):
                admin.call("DELETE", f"/files/{name}")
    owned = {"matchesJsonPath": {"expression": "$.seamkit-lease", "equalTo": lease}}
    unmarked = {"matchesJsonPath": {"expression": "$.seamkit-owner", "absent": True}}
    admin.call("POST", "/mappings/remove-by-metadata", {"and": [owned, unmarked]})
    admin.call("POST", "/mappings/remove-by-metadata", owned)


def marked_leases(admin: Admin) -> Iterator[Resource]:
    """Every lease that has a mark on the server, for the reaper."""
    marks = admin.call("POST", "/mappings/find-by-metadata", {"matchesJsonPath": "$.seamkit-owner.mark"})
    for metadata in (mapping["metadata"] for mapping in marks["mappings"]):
        if owner := Owner.from_mark(metadata["seamkit-owner"]["mark"]):
            name = metadata["seamkit-lease"]
            lapsed = wall_time() - metadata["seamkit-owner"]["seen"] > _LAPSES_AFTER
            holds_claim = None if owner.is_local else not lapsed
            yield Resource(f"stubs of {name}", owner, partial(evict, admin, name), holds_claim)


def _short_form_matches(pattern: dict[str, Any], call: "Call") -> bool:
    """Whether WireMock will match the call with a pattern that `stub()` built from a path."""
    if pattern["method"] not in ("ANY", call.method):
        return False
    form = url_form(pattern)
    if form.regex:
        return bool(form.regex.fullmatch(call.path))
    return form.text == (call.url if form.key == "url" else call.path)


def tagged(pattern: dict[str, Any], prefix: str) -> dict[str, Any]:
    """The request pattern, narrowed to requests whose tag starts with `prefix`."""
    return {**pattern, "headers": {**(pattern.get("headers") or {}), TAG: {"contains": f"{prefix}/"}}}


def from_journals(pattern: dict[str, Any], tags: Iterable[str]) -> dict[str, Any]:
    """The request pattern, narrowed to the requests of the journals with these tags."""
    wanted = {"matches": f"({'|'.join(tags)})/.*"}
    return {**pattern, "headers": {**(pattern.get("headers") or {}), TAG: wanted}}


def _scenario_name(lease: str, name: object) -> str:
    """A scenario's name on the server, whose admin API cannot address one with a space or a slash."""
    return f"{lease}-{hashlib.sha256(str(name).encode()).hexdigest()[:16]}"


def _file_name(lease: str, name: str) -> str:
    """A body file's name on the server: flat, so that deleting it leaves no folder behind."""
    return f"{lease}.{b64encode(name.encode()).decode().rstrip('=').replace('/', '_')}"


def _priority_of(mapping: dict[str, Any]) -> int:
    """The mapping's priority, within the range that a lease has."""
    priority = mapping.get("priority")
    return (
        DEFAULT_PRIORITY if priority is None else max(-_PRIORITY_RANGE, min(int(priority), _PRIORITY_RANGE))
    )


def _has_templated_file_name(mapping: dict[str, Any]) -> bool:
    response = mapping.get("response") or {}
    return _is_templated(response) and "{{" in str(response.get("bodyFileName"))


def _invalid_mapping(label: str, reason: str) -> ConfigError:
    return ConfigError("INTEGRATION.WIREMOCK.MAPPING_INVALID", f"cannot load the stub {label}", reason)


def _refuse_outbound(mapping: dict[str, Any], label: str) -> None:
    names = []
    for key in ("postServeActions", "serveEventListeners"):
        actions = mapping.get(key) or []
        names += list(actions) if isinstance(actions, dict) else [action.get("name") for action in actions]
    proxies = (mapping.get("response") or {}).get("proxyBaseUrl") is not None
    if proxies or "webhook" in names:
        raise ConfigError(
            "INTEGRATION.WIREMOCK.OUTBOUND_MAPPING",
            f"the stub {label} {'proxies to another host' if proxies else 'calls a webhook'}",
            remedy="Give the stub a response of its own, and send callbacks from the test.",
        )


def _is_templated(response: dict[str, Any]) -> bool:
    return "response-template" in (response.get("transformers") or ())


def _with_body(mapping: dict[str, Any], lease: str, files: Path | None) -> dict[str, Any]:
    """The response with its body file inlined, since the server's folder may be read-only or shared."""
    response = dict(mapping.get("response") or {})
    name = response.pop("bodyFileName", None)
    if name is None or any(response.get(key) is not None for key in _INLINE_BODIES):
        return response
    if _has_templated_file_name(mapping):
        # This is `_file_name`, written in Handlebars.
        encoded = "{{#assign 'seamkit'}}{{#base64 padding=false}}" + name + "{{/base64}}{{/assign}}"
        return {**response, "bodyFileName": lease + "." + encoded + "{{{replace seamkit '/' '_'}}}"}
    path = files and files / name.lstrip("/")
    if not (files and path and path.is_file() and ".." not in Path(name).parts):
        # WireMock loads such a stub, and answers 500 when it is hit.
        return {**response, "bodyFileName": f"{lease}.missing/{name}".replace("..", "_")}
    content = read_bytes(path)
    verbatim = (response.get("transformerParameters") or {}).get("disableBodyFileTemplating")
    if _is_templated(response) and not verbatim:
        return {**response, "body": content.decode(errors="replace")}
    return {**response, "base64Body": b64encode(content).decode()}
