"""The `opensearch` service type. Each worker gets a cluster of one node, and so keeps its own index names.

Read `lease.py` first: it has the methods that tests call. `reset.py` saves and restores the cluster,
`admin.py` sends seamkit's requests and tells them from the clients', and `native.py` starts the server.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from seamkit.services.opensearch.traits import TRAITS
from seamkit.spi import (
    Command,
    ComposeProfile,
    Launch,
    Lease,
    LeaseRequest,
    Server,
    Service,
    ServiceConfig,
    Toolchain,
)

#: Settings that say where the node listens, whom it joins and where it writes.
_RESERVED = re.compile(r"(network|discovery|path)\..*|(http|transport)\.(\w+_)?(host|port)")


def _flattened(table: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Each setting with its dotted name, since TOML reads a dotted key without quotes as nested tables."""
    for name, value in table.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            parts = value if isinstance(value, list) else [value]
            words = (str(part).lower() if isinstance(part, bool) else str(part) for part in parts)
            yield prefix + name, ",".join(words)


def _node_settings(table: object) -> object:
    if not isinstance(table, Mapping):
        return table
    settings = dict(_flattened(table))
    for name, value in settings.items():
        # The official image silently ignores a setting of any other form.
        if not (re.fullmatch(r"[a-z0-9_]+\.[a-z0-9_][\w.-]*", name) and re.fullmatch(".+", value)):
            raise ValueError(f"{name} needs a dotted name in lower case, and a value on one line")
        if _RESERVED.fullmatch(name):
            raise ValueError(f"seamkit sets {name} itself")
    return settings


class OpenSearchConfig(ServiceConfig):
    """The keys of an `opensearch` service."""

    #: The server is always dedicated, because a reset covers the whole cluster.
    server: Literal["dedicated"] = "dedicated"
    #: The major version of the server.
    version: Annotated[Literal["3"], BeforeValidator(str)] = "3"
    #: Settings of the node, as in opensearch.yml, such as `{ "indices.query.bool.max_clause_count" = 4096 }`.
    #: seamkit itself sets addresses, discovery and paths.
    settings: Annotated[dict[str, str], BeforeValidator(_node_settings)] = Field(default_factory=dict)


class OpenSearch(Service[OpenSearchConfig]):
    """OpenSearch over plain HTTP, with no login."""

    config_class = OpenSearchConfig
    code = "OPENSEARCH"
    traits = TRAITS
    program = "opensearch"
    jvm = True

    def compose_profile(self) -> ComposeProfile:
        """The shipped profile, without its healthcheck, whose requests would count as a test's."""
        overrides = {"environment": self.config.settings, "healthcheck": {"disable": True}}
        return ComposeProfile("opensearch", 9200, overrides=overrides)

    def toolchains(self) -> Sequence[Toolchain]:
        """conda-forge's build, which brings a JDK."""
        return [Toolchain(f"opensearch-{self.config.version}", conda=(f"opensearch={self.config.version}",))]

    def native_command(self, launch: Launch) -> Command:
        """The command for the server's JVM."""
        from seamkit.services.opensearch.native import command

        return command(launch, self.config.settings)

    def variables(self, host: str, port: int, secret: str) -> dict[str, str]:
        """The server's URL. There is no login."""
        return {"URL": f"http://{host}:{port}"}

    def probe(self, server: Server) -> str:
        """Ask for the version, once every index can be used."""
        from seamkit.services.opensearch.admin import version_when_ready

        return version_when_ready(server.url)

    def lease(self, request: LeaseRequest) -> Lease:
        """Take the whole server."""
        from seamkit.services.opensearch.lease import OpenSearchLease

        return OpenSearchLease(request)


SERVICE = OpenSearch
