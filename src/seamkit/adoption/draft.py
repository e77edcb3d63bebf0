"""One service's table while `init` works it out, and which of the project's addresses are that service's."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from seamkit.adoption.clues import Address, Command, FixedAddress
from seamkit.adoption.facts import ProjectFacts, leads_to, names_type
from seamkit.spi import Service, Traits
from seamkit.spi.draft import StartedServer


class ServiceDraft:
    """Implements `seamkit.spi.draft.Draft`, which describes the fields."""

    def __init__(self, key: str, service: type[Service[Any]], facts: ProjectFacts) -> None:
        self.key, self.service, self.traits, self.facts = key, service, service.traits, facts
        self.files, self.reads, self.values = facts.files, facts.reads, facts.values
        self.type_names = facts.types.keys()
        self.asked_for = False
        self.servers = [server for server in facts.servers if facts.type_of(server) == key][:1]
        # An existing suite assumes that it owns its server.
        self.is_dedicated = facts.has_suite and service.has_server and not self.traits.serves_stubs
        self.taken: set[str] = set()
        self.table: dict[str, Any] = {}
        self.exports: dict[str, str] = {}
        self.sources: dict[str, str] = {}

    @property
    def ports(self) -> list[int]:
        usual = self.traits.default_ports
        published = (server.ports.get(port) for server in self.servers for port in (*usual, 0))
        return list(dict.fromkeys((*filter(None, published), *usual)))

    def set(self, key: str, value: object, where: str) -> None:
        self.table[key], self.sources[key] = value, where

    def export(self, name: str, template: str, where: str) -> None:
        if name not in self.taken:
            self.exports[name], self.sources[name] = template, where

    def note(self, text: str) -> None:
        self.facts.notes.append(text)

    def another(self, key: str, where: str) -> "ServiceDraft":
        other = ServiceDraft(key, self.service, self.facts)
        other.table, other.sources, other.taken = {"type": self.key}, {"": where}, self.taken
        return other

    def setup_statements(self, pattern: str) -> Iterator[tuple[re.Match[str], str]]:
        for command in self.setup:
            texts = [word for word in command.words if " " in word] or [command.text]
            yield from ((match, command.where) for text in texts for match in re.finditer(pattern, text))
        for server in self.servers:
            yield from self.files.search(pattern, server.init_scripts)

    @cached_property
    def setup(self) -> list[Command]:
        """The commands that CI runs before the tests, without those of other servers' clients."""
        programs = {command: command.words[0].replace("psql", "postgres") for command in self.facts.job.setup}
        return [command for command in programs if not self.names_another_type(programs[command])]

    @cached_property
    def rivals(self) -> list[StartedServer]:
        """The job's other servers. A type that the user named takes the place of one that has no type."""
        others = [server for server in self.facts.servers if server not in self.servers]
        return others if self.servers else list(filter(self.facts.type_of, others))

    def names_another_type(self, text: str) -> bool:
        """Whether the text, such as `MYSQL_DB_HOST`, names another kind of server and not this one."""
        others = [*self.facts.types.values(), Traits(images=self.traits.assumed_unless)]
        return not names_type(self.traits, text) and any(names_type(other, text) for other in others)

    def is_its_host(self, host: str) -> bool:
        """Whether a host is this machine or the server's container."""
        return Address(host=host).is_local or any(host == server.host for server in self.servers)

    def is_its_address(self, address: Address) -> bool:
        """Whether an address is this service's, by its scheme or its port, and leads to no other server."""
        if any(leads_to(address, rival) for rival in self.rivals):
            return False
        schemes = self.traits.schemes.keys() - {"http", "https"}
        has_its_port = address.port in map(str, self.ports)
        if address.protocol in ("http", "https", "ws"):
            # Every development server listens on 8000, so there only a WebSocket says something.
            return has_its_port and not schemes and (address.port != "8000" or address.protocol == "ws")
        is_named = address.protocol in schemes or names_type(self.traits, address.scheme)
        return is_named or (has_its_port and not self.names_another_type(address.scheme))

    @cached_property
    def written_addresses(self) -> list[FixedAddress]:
        """This service's addresses in the project's files that lead to this machine or its container."""
        found = self.facts.fixed_addresses(self.traits, self.ports)
        near = (fixed for fixed in found if self.is_its_host(fixed.address.host))
        return [fixed for fixed in near if self.is_its_address(fixed.address) or self.is_client(fixed.client)]

    def is_client(self, dotted: str) -> bool:
        """Whether a dotted name is a call that makes a client of this type and of no other."""
        # A library that several types share, such as SQLAlchemy, says nothing without an address.
        own = [re.escape(name) for name in self.traits.drivers if not re.match("sql|django|kombu|boto", name)]
        calls = rf"connect|create_pool|from_url|\w*ConnectionPool|{self.traits.connects}"
        return bool(re.fullmatch(rf"({'|'.join(own)})(\.\w+)*\.({calls})", dotted))
