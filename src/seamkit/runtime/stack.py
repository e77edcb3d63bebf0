"""`Stack`, the servers that one process owns, and `WarmStack`, those that `seamkit up` left running.

With no seal one process owns them all. In a sealed run the process outside hands each native server over
to the sealed process that asked for it, which starts it as a child in its own network namespace.
"""

import copy
import hashlib
import json
import threading
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seamkit.config.project import Project
from seamkit.config.validation import invalid
from seamkit.core.environment import TestEnvironment
from seamkit.core.errors import describe
from seamkit.core.fixture import Context
from seamkit.core.tasks import in_background
from seamkit.network import ipc
from seamkit.providers import cleanup
from seamkit.providers.docker import (
    STACK_FILE,
    EngineError,
    engine_answers,
    orphaned_projects,
    remove_project,
)
from seamkit.providers.native.confinement import Confinement
from seamkit.providers.placement import Bridge, Existing, Placement, ServerFixture, Site, TakenServer
from seamkit.providers.workspace import Workspace
from seamkit.runtime.catalog import Provider, choose_provider, pin_of, require_drivers
from seamkit.spi import Server, Service, ServiceConfig
from seamkit.spi.server import variable_name

if TYPE_CHECKING:
    from seamkit.providers.compose.plain import PlainStack
    from seamkit.providers.compose.project import ComposeProject


_REAP_SECONDS = 30.0


FORMAT = 1
_KEYS_OF_LEASES = {"export", "depends_on", "start", "migrations", "seed", "stubs"}


class Stack:
    """Starts each server on first use, from any thread, and stops them all at the end."""

    def __init__(
        self,
        project: Project,
        services: dict[str, Service[Any]],
        bridged: dict[str, Server],
        site: Site,
        *,
        is_sealed: bool,
    ) -> None:
        self._project = project
        self._services = services
        self._bridged = bridged
        self._site = site
        self._cancel = threading.Event()
        self._lock = threading.Lock()
        self._fixtures: dict[str, ServerFixture] = {}
        #: By name: the warm server that was taken, or None where there was none to take.
        self._taken: dict[str, TakenServer | None] = {}
        self._taking: dict[str, threading.Lock] = {}
        self._confinement = Confinement(is_sealed=is_sealed, is_wanted=project.settings.egress != "off")
        self._providers: dict[str, Provider] = {}
        self._reapers: dict[str, Future[object]] = {}
        self._compose: ComposeProject | None = None
        self.environment = TestEnvironment([], cancel=self._cancel, survey=False)
        #: Things that the user should know, and that failed nothing.
        self.notices: list[str] = []

    @cached_property
    def warm(self) -> "WarmStack | None":
        """The project's warm stack, if it has one."""
        return WarmStack.find(self._project)

    def notice(self, text: str) -> None:
        """Add to `notices`, once."""
        with self._lock:
            if text not in self.notices:
                self.notices.append(text)

    def server(self, name: str) -> Server:
        """Start a server if need be, and wait until it answers.

        `name` is a service's key, or `<key>@<worker>` for a dedicated server.
        """
        key = name.partition("@")[0]
        service = self._services[key]
        with self._lock:
            if name not in self._fixtures:
                self._fixtures[name] = self._fixture(
                    copy.copy(service) if service.dedicated else service, name
                )
                self.environment.add(self._fixtures[name])
        self.environment.ensure(name)
        server = self._fixtures[name].server
        if server.shared:
            self._reap(f"the server of {key}", partial(service.reap, server))
        if key not in self._bridged:
            self._confinement.allow(server.loopback_ports)
        return server

    def has(self, name: str) -> bool:
        """Whether this process was asked to start that server, or has taken it."""
        return name in self._fixtures or bool(self._taken.get(name))

    def take_warm(self, name: str, *, for_seal: bool) -> TakenServer | None:
        """Take a warm dedicated server for `<key>@<worker>`, if one is free. Each name gets one try."""
        with self._taking.setdefault(name, threading.Lock()):
            if name not in self._taken:
                key, _, worker = name.partition("@")
                self._taken[name] = taken = self._take_first_free(self._services[key], worker)
                if taken and not for_seal:
                    taken.offer_on_machine()
        return self._taken[name]

    def keep_taken(self, keys: Collection[str]) -> bool:
        """Keep these services' warm dedicated servers as they are, and say whether there are any."""
        kept = [taken for taken in self._taken.values() if taken and taken.service.key in keys]
        for taken in kept:
            taken.offer_on_machine(keep=True)
        return bool(kept)

    def needs_native_server(self, service: Service[Any]) -> bool:
        """Whether the service has no server yet, and the native provider would start it."""
        require_drivers(service)
        return not (self.has(service.key) or self._existing(service)) and self._provider(service) == "native"

    def origin(self, service: Service[Any]) -> Server:
        """Where a server that is not bridged will come from, as `provider` and `pin`. This starts nothing."""
        if self.warm and self.warm.serves(service):
            server = self.warm.servers[self.warm.names(service)[0]]
            return Server(service.key, f"{server.provider} (warm)", {"URL": ""}, pin=server.pin)
        provider = self._chosen_provider(service)
        stack = self.plain_stack(service) if provider == "compose" else None
        source = f"compose stack {stack.name}" if stack and not stack.objection else provider
        return Server(service.key, source, {"URL": ""}, pin=pin_of(service, provider))

    def plain_stack(self, service: Service[Any], objection: str = "") -> "PlainStack | None":
        """The stack of plain `docker compose` that runs for this project, with any reason not to use it."""
        if not objection and self._chosen_provider(service) == "native":
            objection = 'the provider is "native"'
            if self._project.settings.provider == "auto":
                objection += ", since Docker's ports or its compose plugin cannot be used from here"
        # A run that uses no container asks Docker only in a project that has such a stack's file.
        if (objection and not (self._project.root / STACK_FILE).exists()) or not engine_answers():
            return None
        from seamkit.providers.compose.plain import PlainStack

        return PlainStack.find(service, objection)

    def install_native(self, service: Service[Any]) -> None:
        """Download the programs of a native server, which a sealed process could not do."""
        from seamkit.providers.native.server import install_for

        install_for(service, self._site, Context(self._cancel))

    def leave_running(self, names: Collection[str]) -> dict[str, Server]:
        """Let these servers be reached from the machine after this process. Returns them, by key."""
        from seamkit.providers.native.server import NativeServer

        servers = {}
        ports: dict[int, int] = {}
        for name in names:
            placement = self._fixtures[name].placement
            server = placement.server
            if self._confinement.is_sealed and isinstance(placement, NativeServer):
                server, own_ports = placement.kept_address()
                ports |= own_ports
            servers[server.key] = server
        if ports:
            self._confinement.open_doorway(ports, self._site.workspace)
        self._confinement.close()
        self._give_back()
        return servers

    def restart(self, name: str) -> Server:
        """Kill a running server, start it again, and wait until it answers."""
        fixture = self._fixtures[name]
        fixture.restart(Context(self._cancel))
        return fixture.server

    def close(self) -> None:
        """Stop every server that was started here."""
        self._cancel.set()
        wait(self._reapers.values(), _REAP_SECONDS)
        for what, reaper in self._reapers.items():
            if reaper.done() and (error := reaper.exception()):
                self.notices.append(f"INTEGRATION.REAP_FAILED: on {what}: {describe(error)}")
        try:
            self.environment.stop()
        finally:
            self._confinement.close()
            self._give_back()

    def _give_back(self) -> None:
        for taken in filter(None, list(self._taken.values())):
            taken.stop()

    def _fixture(self, service: Service[Any], name: str) -> ServerFixture:
        fixture = ServerFixture(service, partial(self._place, name))
        fixture.name = name
        # `Run.server` has started all dependencies. Those in this stack must also stop in order.
        fixture.depends_on = [key for key in fixture.depends_on if key in self._fixtures]
        return fixture

    def _place(self, name: str, service: Service[Any]) -> Placement:
        """Choose where the service's server runs: a bridge, a warm stack, a container or a process."""
        require_drivers(service)
        # A sealed process gets here only for what was handed over to it.
        if not self._confinement.is_sealed:
            if existing := self.take_warm(name, for_seal=False) or self._existing(service):
                if service.key in self._bridged:
                    why = f"{variable_name(service.key, 'URL')} names a server"
                    self._report(service, self.plain_stack(service, why))
                elif service.has_server:
                    self._report(service, self.plain_stack(service, "that of `seamkit up` comes first"))
                return existing
            if self._provider(service) == "compose":
                return self._place_in_container(service)
        from seamkit.providers.native.server import NativeServer

        return NativeServer(service, self._site, self._confinement)

    def _existing(self, service: Service[Any]) -> Placement | None:
        """The placement of a service that needs no new server, or None."""
        if not service.has_server:
            return Existing(service, Server(service.key, "native", {"URL": ""}))
        if service.key in self._bridged:
            return Bridge(service, self._bridged[service.key])
        if not service.dedicated and (server := self._warm_server(service)):
            return Existing(service, server)
        return None

    def _provider(self, service: Service[Any]) -> Provider:
        """Choose the provider of a new server, and begin to remove the folders of dead runs."""
        self._reap("this machine", self._sweep_folders)
        provider = self._chosen_provider(service)
        if provider == "native":
            self._report(service, self.plain_stack(service))
        return provider

    def _report(self, service: Service[Any], stack: "PlainStack | None") -> None:
        """Say that a running stack of plain compose was used, or why it was not."""
        if stack and stack.objection:
            cause = f"the compose stack {stack.name} was passed over for {service.key}: {stack.objection}."
            self.notice(f"INTEGRATION.COMPOSE_STACK_UNUSED: {cause}")
        elif stack:
            self.notice(f"seamkit: {service.key} ran on the compose stack {stack.name}")

    def _chosen_provider(self, service: Service[Any]) -> Provider:
        if service.key not in self._providers:
            self._providers[service.key] = choose_provider(service)
        return self._providers[service.key]

    def _warm_server(self, service: Service[Any]) -> Server | None:
        if warm := self._fitting_stack(service):
            if warm.answers(service):
                return warm.servers[service.key]
            self._pass_over(service, "it does not answer")
        return None

    def _take_first_free(self, service: Service[Any], worker: str) -> TakenServer | None:
        if not (service.dedicated and (warm := self._fitting_stack(service))):
            return None
        has_died = False
        for name in warm.names(service):
            try:
                if taken := TakenServer.take(service, name, str(warm.servers[name].keeper), worker):
                    return taken
            except OSError as error:
                has_died = True
                why = "its keeper has ended" if error.errno else str(error.strerror or error)
                self._pass_over(service, f"it does not answer ({why})")
        if not has_died:
            self.notice(
                f"seamkit: a worker started its own {service.key}, because every warm one was taken. "
                "`seamkit up -n N` keeps more."
            )
        return None

    def _fitting_stack(self, service: Service[Any]) -> "WarmStack | None":
        if not (self.warm and self.warm.names(service)):
            return None
        if self.warm.serves(service):
            return self.warm
        self._pass_over(service, "its configuration has changed")
        return None

    def _pass_over(self, service: Service[Any], why: str) -> None:
        self.notice(
            f"INTEGRATION.WARM_STACK_STALE: the warm {service.key} was not used: {why}. Run `seamkit up`."
        )

    def _place_in_container(self, service: Service[Any]) -> Placement:
        from seamkit.providers.compose.project import ComposeProject
        from seamkit.providers.compose.server import ComposeServer

        profile = service.compose_profile()
        if profile is None:
            raise invalid(f"{service.key} can run on no provider", f"Set SEAMKIT_{service.key.upper()}_URL.")
        with self._lock:
            self._compose = self._compose or ComposeProject(self._site.workspace)
        self._reap("the Docker engine", _sweep_engine)
        stack = self.plain_stack(service)
        return ComposeServer(service, profile, self._compose, stack, partial(self._report, service))

    def _sweep_folders(self) -> None:
        for folder in cleanup.abandoned(self._project.settings.state):
            cleanup.clean(folder)

    def _reap(self, what: str, work: Callable[[], object]) -> None:
        """Remove what dead runs left in one place, in the background and once for each place."""
        with self._lock:
            if self._project.settings.reap and what not in self._reapers and not self._cancel.is_set():
                self._reapers[what] = in_background("reap", work)


def _sweep_engine() -> None:
    if engine_answers():  # If it does not, the server's start says so.
        for project in orphaned_projects():
            remove_project(project)


@dataclass(frozen=True)
class WarmStack:
    """Servers that outlive their run, with that run's folder and a fingerprint of each one's settings.

    A shared server has its service's key as its name. A dedicated one is `<key>@<number>`, and has a keeper.
    """

    folder: Path
    servers: dict[str, Server]
    fingerprints: dict[str, str]

    @classmethod
    def find(cls, project: Project) -> "WarmStack | None":
        """All of the project's stacks merged into one, or None. For a key in two, the larger wins."""
        stacks = sorted(cls.find_all(project), key=lambda stack: len(stack.servers))
        if not stacks:
            return None
        return cls(
            stacks[-1].folder,
            {key: server for stack in stacks for key, server in stack.servers.items()},
            {key: fingerprint for stack in stacks for key, fingerprint in stack.fingerprints.items()},
        )

    @classmethod
    def find_all(cls, project: Project) -> list["WarmStack"]:
        """Every stack of the project: each process that owned servers has left one."""
        stacks = []
        for path in project.settings.state.glob(f"*/{record_name(project)}"):
            with suppress(FileNotFoundError, PermissionError):
                record = json.loads(path.read_text())
                if record["format"] == FORMAT and cleanup.is_ours(path):
                    servers = {key: Server(**fields) for key, fields in record["servers"].items()}
                    stacks.append(cls(path.parent, servers, record["fingerprints"]))
        return stacks

    @staticmethod
    def save(project: Project, workspace: Workspace, running: list[tuple[Service[Any], Server]]) -> None:
        """Record these servers in the workspace that holds them."""
        servers = {
            server.key: (replace(server, shared=True), fingerprint(service, server.provider))
            for service, server in running
        }
        WarmStack.write(project, workspace, servers)

    @staticmethod
    def write(project: Project, workspace: Workspace, servers: Mapping[str, tuple[Server, str]]) -> None:
        """Record each server with its fingerprint, by name."""
        record = {
            "format": FORMAT,
            "servers": {name: asdict(server) for name, (server, _) in servers.items()},
            "fingerprints": {name: settings for name, (_, settings) in servers.items()},
        }
        workspace.write_private(record_name(project), json.dumps(record))

    def names(self, service: Service[Any]) -> list[str]:
        """The names of the servers that a run could use for the service."""
        if service.dedicated:
            return sorted(name for name in self.servers if name.startswith(f"{service.key}@"))
        return [service.key] if service.key in self.servers else []

    def states(self, service: Service[Any]) -> list[str]:
        """Whether each dedicated server is "free", "taken" or "dead". It waits for one that is starting."""
        states = dict.fromkeys(self.names(service), "dead")
        for name in states:
            with suppress(OSError):
                states[name] = ipc.ask("state", name, to=str(self.servers[name].keeper))[0]
        return list(states.values())

    def serves(self, service: Service[Any]) -> bool:
        """Whether the stack has a server for this service that fits today's configuration."""
        if not (names := self.names(service)):
            return False
        server = self.servers[names[0]]
        provider = (
            server.provider if service.project.settings.provider == "auto" else choose_provider(service)
        )
        return {self.fingerprints[name] for name in names} == {fingerprint(service, provider)}

    def answers(self, service: Service[Any]) -> bool:
        """Whether the service's warm server passes its probe, or all its dedicated ones are alive."""
        if service.dedicated:
            return "dead" not in self.states(service)
        with suppress(Exception):
            service.probe(self.servers[service.key])
            return True
        return False


def record_name(project: Project) -> str:
    """The file name of the project's records, which depends on its root alone."""
    return f"warm-{hashlib.sha256(bytes(project.root)).hexdigest()[:16]}.json"


def fingerprint(service: Service[Any], provider: str) -> str:
    """A hash of what decides the server. Migrations, stubs and exports belong to leases, and may change."""
    profile = service.compose_profile()
    if profile is None:
        # Nothing says which of such a type's own keys reach its server.
        settings: object = service.config.model_dump(exclude=set(ServiceConfig.model_fields))
    elif provider == "native":
        # A key that changes the native server changes the container too, and so the profile.
        settings = profile
    else:
        from seamkit.providers.compose.model import build_model

        try:
            settings = profile, build_model(service, profile)
        except EngineError:
            settings = None  # without compose, nothing can fit
    if service.dedicated:  # Its logins and ports are set when it starts.
        settings = settings, service.config.model_dump(exclude=_KEYS_OF_LEASES)
    pin = pin_of(service, "native" if provider == "native" else "compose")
    return hashlib.sha256(
        repr((service.config.type, provider, pin, settings, service.further_ports())).encode()
    ).hexdigest()
