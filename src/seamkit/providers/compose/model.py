"""Builds the compose file from which one server of one run is started.

The source is a shipped profile or the user's own compose files. Either way the containers publish no port,
join only internal networks, and use no named volume of the user's. Their names belong to this run, and each
name by which they knew each other still works.
"""

import hashlib
import json
import shlex
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seamkit.config.validation import invalid, suggest
from seamkit.providers.compose.files import as_text, fill_in, image_of, read_profile, relay_definition
from seamkit.providers.docker import EngineError, compose_problem, docker_output
from seamkit.spi import ComposeProfile, Service
from seamkit.spi.server import variable_name

if TYPE_CHECKING:
    from python_on_whales import Container

# Each would publish a port, leave the internal network, collide with another run, or hide an exit.
_DROPPED_KEYS = ("ports", "networks", "container_name", "profiles", "restart", "links", "external_links")


_OF_SERVICE = "service:"


@dataclass(frozen=True)
class UsersProfile(ComposeProfile):
    """A profile whose `file` may also be a folder: the files that plain compose takes there."""

    #: Files that are merged over `file`, in this order.
    overlays: tuple[Path, ...] = ()
    #: Whether containers get copies of their writable bind mounts.
    copies_mounts: bool = False


@dataclass
class Model:
    """The compose services that make up one server."""

    #: The server's own service.
    main: str
    #: The server's host name on `network`.
    hostname: str
    services: dict[str, dict[str, Any]]
    #: The top-level volumes, configs and secrets.
    resources: dict[str, Any] = field(default_factory=dict)
    network: str = "internal"
    #: Servers with the same group may have containers in common, so they start one at a time.
    group: str = ""

    @property
    def target(self) -> str:
        """The compose service at whose address the server listens."""
        return _network_owner(self.main, self.services)

    def needs_port(self, profile: ComposeProfile) -> bool:
        """Whether the server must be told its relay's port."""
        return "${" + variable_name(profile.name, "PORT") in json.dumps(self.services)

    def filled_in(self, variables: dict[str, str]) -> dict[str, Any]:
        """The compose file, with these `SEAMKIT_*` variables in place."""
        document: dict[str, Any] = fill_in({"services": self.services, **self.resources}, variables)
        return document


def build_model(service: Service[Any], profile: ComposeProfile, suffix: str = "") -> Model:
    """The compose services for a server. `suffix` makes a dedicated server's names unique."""
    if profile.file:
        return _from_users_file(service, profile, suffix)
    name = service.key.replace("_", "-") + suffix
    document = read_profile(profile.name, service.project.settings)
    definition = _confined(name, _adjusted(document["services"][profile.name], profile), "internal", [name])
    definition["image"] = image_of(service, profile)
    return Model(
        name, name, {name: definition}, {key: document[key] for key in ("configs",) if key in document}
    )


def relay_for(service: Service[Any], model: Model, ports: Sequence[int], bind: str) -> dict[str, Any]:
    """The definition of a container that publishes these ports of the server, at the address `bind`."""
    routes = [
        [f"TCP-LISTEN:{port},fork,reuseaddr,nodelay,backlog=128", f"TCP:{model.target}:{port},nodelay"]
        for port in ports
    ]
    # One socat serves one port.
    several = " & ".join(shlex.join(["socat", *route]) for route in routes)
    return relay_definition(service.project.settings) | {
        **({"command": routes[0]} if len(routes) == 1 else {"entrypoint": ["sh", "-c", several]}),
        "ports": [f"{bind}::{port}" for port in ports],
    }


def relayed_ports(service: Service[Any], profile: ComposeProfile) -> list[int]:
    """The container's ports that its relay publishes. The profile's own comes first."""
    return list(dict.fromkeys([profile.port, *(port.number for port in service.further_ports().values())]))


def published_ports(relay: "Container") -> dict[int, int]:
    """For each port inside a relay's container, the port on the Docker host."""
    published = (relay.network_settings.ports or {}).items()
    return {int(port.split("/")[0]): int(bindings[0]["HostPort"]) for port, bindings in published if bindings}


def _adjusted(definition: dict[str, Any], profile: ComposeProfile) -> dict[str, Any]:
    """A service's definition with the profile's `overrides` and `arguments`. None removes a key."""
    overrides = as_text(profile.overrides)
    if "environment" in overrides:
        own = definition.get("environment") or {}
        if isinstance(own, list):
            pairs = (assignment.partition("=") for assignment in own)
            own = {name: value if equals else None for name, equals, value in pairs}
        given = overrides["environment"]
        overrides["environment"] = {name: value for name, value in own.items() if name not in given} | {
            name: value for name, value in given.items() if value is not None
        }
    adjusted = {key: value for key, value in (definition | overrides).items() if value is not None}
    if profile.arguments:
        command = adjusted.get("command", [])
        words = shlex.split(command) if isinstance(command, str) else command
        adjusted["command"] = [*words, *as_text(list(profile.arguments))]
    return adjusted


def _confined(name: str, definition: dict[str, Any], network: str, aliases: Iterable[str]) -> dict[str, Any]:
    """A service's definition with no way out: it publishes nothing and joins internal networks only."""
    kept = {key: value for key, value in definition.items() if key not in _DROPPED_KEYS}
    mode = kept.get("network_mode", "")
    if mode == "none" or mode.startswith("service:"):
        return kept
    if mode:
        raise invalid(
            f"the compose service {name!r} sets network_mode, and so would leave the internal network"
        )
    # See relay.yaml for `dns`.
    networks = {"internal": {}, network: {"aliases": list(dict.fromkeys(aliases))}}
    return kept | {"networks": networks, "dns": ["127.0.0.1"]}


def _from_users_file(service: Service[Any], profile: ComposeProfile, suffix: str) -> Model:
    """The model for a service of the user's compose files, with the services that it needs."""
    document = _read_users_files(service.key, profile)
    defined = document["services"]
    defined[profile.name] = _adjusted(defined[profile.name], profile)
    if service.config.image:
        defined[profile.name]["image"] = service.config.image

    ending = _files_id(profile) + suffix
    needed = _with_dependencies(profile.name, defined)
    names = {name: list(_host_names(name, document)) for name in needed}
    others = {
        key.replace("_", "-")
        for key, table in service.project.settings.services.items()
        if key != service.key and table.get("type", key) != service.config.type
    }
    # Where a name would mean two containers, these get a network of their own, which is asked first.
    clashes = suffix or any(others.intersection(aliases) for aliases in names.values())
    network = f"files-{ending}" if clashes else "internal"
    services = {
        f"{name}-{ending}": _confined(name, _renamed(name, document, ending), network, names[name])
        for name in needed
    }
    # Named volumes become this run's own, so that the user's data is neither read nor removed.
    resources: dict[str, Any] = {key: document[key] for key in ("configs", "secrets") if key in document}
    resources["volumes"] = {f"{name}-{ending}": {} for name in document.get("volumes", {})}
    hostname = _network_owner(profile.name, defined)
    return Model(f"{profile.name}-{ending}", hostname, services, resources, network, ending)


def _files_id(profile: ComposeProfile) -> str:
    """A short id of the user's files, so that two keys share the containers that both depend on."""
    own = (profile.overlays, profile.copies_mounts) if isinstance(profile, UsersProfile) else ((), False)
    return hashlib.sha256(repr((profile.file, own)).encode()).hexdigest()[:6]


def _read_users_files(key: str, profile: ComposeProfile) -> dict[str, Any]:
    """The user's service and those that it needs, with variables, includes and extends resolved."""
    try:
        return _ConfigReader(profile).document()
    except EngineError as error:
        if problem := compose_problem():
            raise EngineError(problem) from None
        with suppress(EngineError):
            defined = _ConfigReader(profile).config("--services").split()
            if profile.name not in defined:
                hint = suggest(profile.name, defined)
                raise invalid(f"{key}: {profile.file} has no service {profile.name!r}. {hint}") from None
        raise invalid(f"{key}: compose cannot read {profile.file}: {error}") from None


class _ConfigReader:
    """Has `docker compose config` resolve the user's files."""

    def __init__(self, profile: ComposeProfile) -> None:
        assert profile.file
        self._profile = profile
        overlays = profile.overlays if isinstance(profile, UsersProfile) else ()
        self._files = [] if profile.file.is_dir() else [profile.file, *overlays]
        self._folder = profile.file.parent if self._files else profile.file

    def document(self) -> dict[str, Any]:
        wanted = ("--format", "json", "--", self._profile.name)
        try:
            text = self.config(*wanted)
        except EngineError as error:
            # `config` insists on every service's env file, where `up` reads only those that it needs.
            try:
                needed = self.config("--no-env-resolution", *wanted)
            except EngineError:
                raise error from None
            text = self._compose(
                "--project-directory", self._folder, "-f", "-", "config", *wanted, stdin=needed
            )
        document: dict[str, Any] = json.loads(text)
        return document

    def config(self, *arguments: str) -> str:
        files = [f"--file={file}" for file in self._files]
        try:
            return self._compose(*files, "config", *arguments)
        except EngineError as error:
            if "project name" not in str(error):
                raise
            # The folder's name, which compose would take, has no letter that it allows.
            return self._compose("--project-name=seamkit", *files, "config", *arguments)

    def _compose(self, *arguments: str | Path, stdin: str = "") -> str:
        variables = self._profile.variables
        return docker_output(
            "compose", "--profile=*", *arguments, env=variables, cwd=self._folder, stdin=stdin
        )


def _with_dependencies(name: str, services: dict[str, Any]) -> list[str]:
    """The service `name`, and every service that it depends on."""
    needed = [name]
    for service in needed:
        needs = services[service].get("depends_on", {})
        needed += [other for other in needs if other in services and other not in needed]
    return needed


def _network_owner(name: str, services: dict[str, Any]) -> str:
    """The service in whose network stack `name` runs: itself, but for `network_mode: service:...`."""
    mode = services[name].get("network_mode", "")
    return _network_owner(mode.removeprefix(_OF_SERVICE), services) if mode.startswith(_OF_SERVICE) else name


def _host_names(name: str, document: dict[str, Any]) -> Iterator[str]:
    """Every name by which plain compose lets other services reach this one."""
    definition = document["services"][name]
    yield name
    yield definition.get("container_name") or f"{document['name']}-{name}-1"
    if "hostname" in definition:
        yield definition["hostname"]
    for network in (definition.get("networks") or {}).values():
        yield from (network or {}).get("aliases", [])
    for other in document["services"].values():
        for target, _, alias in (link.partition(":") for link in other.get("links", [])):
            if target == name and alias:
                yield alias


def _renamed(name: str, document: dict[str, Any], ending: str) -> dict[str, Any]:
    """A service's definition, in which the services and volumes that it names end in `ending`."""
    services = document["services"]
    definition = dict(services[name])
    needs = definition.get("depends_on", {})
    definition["depends_on"] = {f"{other}-{ending}": needs[other] for other in needs if other in services}
    for key in ("network_mode", "ipc", "pid"):
        if definition.get(key, "").startswith(_OF_SERVICE):
            definition[key] += f"-{ending}"
    definition["volumes"] = [
        mount | {"source": f"{mount['source']}-{ending}"}
        if mount["type"] == "volume" and mount.get("source")
        else mount
        for mount in definition.get("volumes", [])
    ]
    sources = [entry.partition(":") for entry in definition.get("volumes_from", [])]
    if any(source == "container" for source, _, _ in sources):
        raise invalid(f"the compose service {name!r} takes volumes_from a container that is not this run's")
    definition["volumes_from"] = [f"{source}-{ending}{colon}{mode}" for source, colon, mode in sources]
    if "build" in definition:
        # Without a dedicated server's suffix, so that all of them use one image.
        definition |= {"image": f"seamkit-{ending.partition('-')[0]}-{name}".lower(), "pull_policy": "build"}
    return definition
