"""What a virtual host or a whole broker holds.

A `Definition` is one queue, exchange, binding or the like. `Inventory` lists, makes and removes them, and
`Routes` works out from them where messages go.
"""

import json
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from seamkit.services.rabbitmq.admin import LIVE, Management, path

#: The kinds in a broker's definitions, each after those that it needs, with the fields that make its path.
_KINDS = {
    "vhosts": ("name",),
    "users": ("name",),
    "user_limits": ("user", "name"),
    "global_parameters": ("name",),
    "permissions": ("vhost", "user"),
    "topic_permissions": ("vhost", "user"),
    "parameters": ("component", "vhost", "name"),
    "policies": ("vhost", "name"),
    "exchanges": ("vhost", "name"),
    "queues": ("vhost", "name"),
    "bindings": (),
}
#: The kinds that can be changed in place. Deleting a user or a virtual host would cut its connections.
REPLACEABLE = ("vhosts", "users", "user_limits", "global_parameters", "permissions", "parameters", "policies")


class Address(NamedTuple):
    """Where a queue is."""

    vhost: str
    name: str


@dataclass(frozen=True)
class Definition:
    """One queue, exchange, binding, policy or the like. Two are equal if all their settings are."""

    kind: str
    text: str

    @cached_property
    def fields(self) -> dict[str, Any]:
        """Its settings, as the management API gives them."""
        return dict(json.loads(self.text))

    @property
    def address(self) -> Address:
        """The address of a queue or an exchange, or of a binding's destination."""
        return Address(self.fields["vhost"], self.fields.get("destination") or self.fields["name"])

    @property
    def path(self) -> str:
        """Its place in the management API."""
        fields = self.fields
        if self.kind == "bindings":
            ends = (fields["source"], fields["destination_type"][0], fields["destination"])
            return path("bindings", fields["vhost"], "e", *ends)
        return path(self.kind.replace("_", "-"), *(fields[name] for name in _KINDS[self.kind]))


class Queue(NamedTuple):
    """A queue as it is now. Only a classic queue's counts are up to date, so the others have none."""

    type: str
    exclusive: bool
    ready: int
    unacknowledged: int

    @property
    def is_readable(self) -> bool:
        """Whether seamkit's own connection can read and purge it."""
        return not self.exclusive and self.type != "stream"


class Inventory:
    """Reads and changes one virtual host, or with None all of the broker."""

    def __init__(self, api: Management, vhost: str | None) -> None:
        self._api = api
        self._vhost = vhost
        self._scope = "" if vhost is None else path(vhost)
        self._closed: set[str] = set()

    def definitions(self) -> frozenset[Definition]:
        """Every definition but exclusive queues, which belong to their connections."""
        listed = self._api.call("GET", f"/definitions{self._scope}")
        if self._vhost is None:
            self._grant_self_new_vhosts(listed)
            _flatten_export(listed)
        place = {} if self._vhost is None else {"vhost": self._vhost}
        return frozenset(
            Definition(kind, json.dumps(entry | place, sort_keys=True))
            for kind in _KINDS
            for entry in listed.get(kind, ())
        )

    def queues(self) -> dict[Address, Queue]:
        """Every queue."""
        found = {}
        for queue in self._api.call("GET", f"/queues{self._scope}{LIVE}&enable_queue_totals=true"):
            counted = queue if queue["type"] == "classic" else {}
            found[Address(queue["vhost"], queue["name"])] = Queue(
                queue["type"],
                queue.get("exclusive") is True,
                counted.get("messages_ready") or 0,
                counted.get("messages_unacknowledged") or 0,
            )
        return found

    def addresses(self) -> set[Address]:
        """The address of every queue. Unlike `queues`, this lists a queue until its deletion is complete."""
        listed = self._api.call("GET", f"/queues{self._scope}{LIVE}")
        return {Address(queue["vhost"], queue["name"]) for queue in listed}

    def clients(self) -> frozenset[str]:
        """The names of the application's connections."""
        names = {
            connection["name"]
            for connection in self._api.connections()
            if connection["user"] != self._api.user and self._vhost in (None, connection["vhost"])
        }
        # A connection that was closed stays listed until its client has answered.
        self._closed &= names
        return frozenset(names - self._closed)

    def disconnect(self, clients: Iterable[str]) -> None:
        """Close these connections, with a reason that their clients will show."""
        for name in clients:
            reason = {"X-Reason": "seamkit's reset closed a connection that a test had left open"}
            self._api.http.request("DELETE", "/api" + path("connections", name) + LIVE, headers=reason)
            self._closed.add(name)

    def make(self, definitions: Collection[Definition]) -> None:
        """Declare these definitions, each after those that it needs."""
        for definition in _in_dependency_order(definitions):
            method = "POST" if definition.kind == "bindings" else "PUT"
            self._api.call(method, definition.path, definition.fields)

    def remove(self, definitions: Collection[Definition]) -> None:
        """Delete these definitions, skipping any that the broker deletes along with another of them."""
        vhosts = {definition.fields["name"] for definition in definitions if definition.kind == "vhosts"}
        gone = {
            (definition.kind, definition.address)
            for definition in definitions
            if definition.kind in ("queues", "exchanges")
        }
        for definition in _in_dependency_order(definitions):
            fields = definition.fields
            if fields.get("vhost") in vhosts:
                continue
            if definition.kind != "bindings":
                self._api.call("DELETE", definition.path)
                continue
            source = ("exchanges", (fields["vhost"], fields["source"]))
            destination = (f"{fields['destination_type']}s", definition.address)
            if source not in gone and destination not in gone:
                for binding in self._api.call("GET", definition.path) or ():
                    if fields.items() <= binding.items():
                        self._api.call("DELETE", definition.path + path(binding["properties_key"]))

    def _grant_self_new_vhosts(self, listed: dict[str, Any]) -> None:
        """Give seamkit rights in the virtual hosts that tests made, and drop its own rights from `listed`."""
        own = [permission for permission in listed["permissions"] if permission["user"] == self._api.user]
        listed["permissions"] = [permission for permission in listed["permissions"] if permission not in own]
        granted = {permission["vhost"] for permission in own}
        for vhost in {entry["name"] for entry in listed["vhosts"]} - granted:
            self._api.grant_all(self._api.user, vhost)


def _flatten_export(listed: dict[str, Any]) -> None:
    """Reshape the broker's export, which nests what the API takes as separate fields or requests."""
    listed["user_limits"] = [
        {"user": user["name"], "name": name, "value": value}
        for user in listed["users"]
        for name, value in dict(user.pop("limits", None) or {}).items()
    ]
    listed["vhosts"] = [
        {"name": vhost["name"], "description": "", "tags": []} | (vhost.get("metadata") or {})
        for vhost in listed["vhosts"]
    ]


def _in_dependency_order(definitions: Collection[Definition]) -> list[Definition]:
    return [definition for kind in _KINDS for definition in definitions if definition.kind == kind]


class Routes:
    """The queues, exchanges, bindings and policies among some definitions."""

    def __init__(self, definitions: Collection[Definition]) -> None:
        self.queues = {item.address: item for item in definitions if item.kind == "queues"}
        self.streams = {
            name
            for name in self.queues
            if self.queues[name].fields["arguments"].get("x-queue-type") == "stream"
        }
        self._exchanges = {item.address: item for item in definitions if item.kind == "exchanges"}
        self._bindings = [item for item in definitions if item.kind == "bindings"]
        policies = (item.fields for item in definitions if item.kind == "policies")
        self._policies = sorted(policies, key=lambda policy: -policy["priority"])

    def dead_letter_queues(self, queue: Address) -> set[Address]:
        """The queues to which the broker may move a message that dies in `queue`."""
        exchange, key = (self._setting(queue, f"dead-letter-{name}") for name in ("exchange", "routing-key"))
        if exchange == "":
            return {Address(queue.vhost, key or queue.name)} & self.queues.keys()
        source = self._exchanges.get(Address(queue.vhost, exchange or ""))
        by_key = key is not None and source is not None and source.fields["type"] == "direct"
        return {
            binding.address
            for binding in self._bindings_from(queue.vhost, exchange)
            if not by_key or binding.fields["routing_key"] == key
        } & self.queues.keys()

    def leads_only_to(self, exchange: str, queue: Address) -> bool:
        """Whether whatever that exchange routes can end nowhere else."""
        source = self._exchanges.get(Address(queue.vhost, exchange))
        if source and (source.fields["internal"] or source.fields["arguments"]):
            return False
        bindings = self._bindings_from(queue.vhost, exchange)
        destinations = {(binding.fields["destination_type"], binding.address) for binding in bindings}
        return destinations == {("queue", queue)}

    def needed_by(self, queue: Address) -> set[Definition]:
        """The queue and its dead-letter queues, with the bindings and exchanges that feed them."""
        queues = {queue, *self.dead_letter_queues(queue)}
        bindings = {binding for binding in self._bindings if binding.address in queues}
        sources = {Address(queue.vhost, binding.fields["source"]) for binding in bindings}
        exchanges = {self._exchanges[source] for source in sources & self._exchanges.keys()}
        return {self.queues[address] for address in queues} | bindings | exchanges

    def _bindings_from(self, vhost: str, exchange: str | None) -> list[Definition]:
        return [
            binding
            for binding in self._bindings
            if (binding.fields["vhost"], binding.fields["source"]) == (vhost, exchange)
        ]

    def _setting(self, queue: Address, name: str) -> str | None:
        """A queue's own argument, or else that of the first policy that matches it."""
        policies = (
            candidate["definition"]
            for candidate in self._policies
            if candidate["vhost"] == queue.vhost
            and candidate["apply-to"] != "exchanges"
            and re.search(candidate["pattern"], queue.name)
        )
        policy: dict[str, Any] = next(policies, {})
        found: str | None = self.queues[queue].fields["arguments"].get(f"x-{name}", policy.get(name))
        return found
