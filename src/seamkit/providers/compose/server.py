"""Runs one server in a container. Tests reach it through a relay container, which publishes its ports."""

import re
import secrets
import socket
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import wait
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from seamkit.core.clock import monotonic, poll
from seamkit.core.errors import SeamkitError
from seamkit.core.fixture import Context
from seamkit.core.redaction import register_secret
from seamkit.core.tasks import in_background
from seamkit.providers.compose.files import require_pinned
from seamkit.providers.compose.model import (
    Model,
    UsersProfile,
    build_model,
    published_ports,
    relay_for,
    relayed_ports,
)
from seamkit.providers.compose.plain import PlainStack
from seamkit.providers.compose.project import ComposeProject, copy_mounts
from seamkit.providers.docker import (
    EngineError,
    call,
    compose_problem,
    container_logs,
    docker_output,
    inspect_container,
    is_podman,
    published_address,
    remove_containers,
    run_due_healthchecks,
    seems_out_of_reach,
)
from seamkit.providers.inspection import describe_container_exit, last_lines, last_words
from seamkit.providers.native.confinement import bind_free_port, can_bind
from seamkit.providers.placement import Placement
from seamkit.spi import ComposeProfile, Server, Service
from seamkit.spi.server import variable_name

# Each inspection of a container runs the Docker client, which takes CPU from the server that is starting.
_INSPECT_EVERY = 0.5
# Below the ports that Docker, the kernel or a seal picks, so they stay free while a relay is stopped.
_LASTING_PORTS = range(10_000, 16_000)
_NO_ADDRESSES = re.compile("non-overlapping IPv4 address pool|fully subnetted|could not find free subnet")


class ComposeServer(Placement):
    """A server that the compose provider runs, or that it finds in `stack`. `report` is told which it was.

    One that `is_lent` by a keeper has the same ports each time that its relay starts.
    """

    secret: str

    def __init__(
        self,
        service: Service[Any],
        profile: ComposeProfile,
        project: ComposeProject,
        stack: PlainStack | None = None,
        report: Callable[[PlainStack], None] = lambda _: None,
        *,
        is_lent: bool = False,
    ) -> None:
        super().__init__(service)
        self.secret = secrets.token_hex(16)
        register_secret(self.secret)
        self._profile = profile
        self._project = project
        self._stack = stack
        self._report = report
        self._is_lent = is_lent
        self._settings = service.project.settings
        self._address = published_address(self._settings)
        self._containers: list[str] = []
        self._inspected_at = 0.0
        self._runs_healthchecks = False
        self._suffix = project.new_suffix() if service.dedicated else ""
        self._further = {name: port.number for name, port in service.further_ports().items()}
        self._ports = relayed_ports(service, profile)

    def start(self, ctx: Context) -> None:
        """Attach to a stack of plain compose, or else start containers."""
        try:
            model = build_model(self.service, self._profile, self._suffix)
            if self._stack:
                self._attach(model, self._stack)
                self._report(self._stack)
            if not self._stack or self._stack.objection:
                self._bring_up(model, ctx)
        except EngineError as error:
            raise self._start_error(error) from None
        self._inspected_at = monotonic()

    def stop(self) -> None:
        """Remove the server's containers, and its relay. A server of plain compose stays."""
        if self._stack:
            self._stack.release()
        if (later := self._project.workspace.left_to_janitor) is not None:
            later += self._containers
        else:
            remove_containers(self._containers)

    def set_reachable(self, is_reachable: bool) -> None:
        """Start or kill the relay, which is the only way to the server."""
        docker_output("start" if is_reachable else "kill", self._containers[0], timeout=60)

    def restart(self) -> None:
        """Kill the container and start it again. Its relay stays, and with it the address."""
        try:
            if inspect_container(self._container).state.running:
                call(lambda docker: docker.container.kill(self._container))
                call(lambda docker: docker.container.wait(self._container))
            call(lambda docker: docker.container.start(self._container))
        except EngineError as error:
            raise self._start_error(error) from None
        self._inspected_at = monotonic()

    def check_running(self) -> None:
        """Raise if the container has exited."""
        if monotonic() - self._inspected_at > _INSPECT_EVERY:
            self._inspect_health()

    def confirm_ready(self) -> bool:
        """Wait for the healthcheck of a user's service. For a built-in type the probe is enough."""
        return not self._profile.file or self._inspect_health()

    def _start_error(self, error: EngineError) -> SeamkitError:
        evidence = last_lines(str(error))
        if _NO_ADDRESSES.search(evidence):
            remedy = (
                "Each run takes two networks, and Docker's default pools hold about 30. Run `seamkit reap` "
                "and `docker network prune`, or give daemon.json's default-address-pools a size of 24."
            )
            return self.start_failed("compose", "Docker has no address left for a network", evidence, remedy)
        return self.start_failed("compose", compose_problem() or "Docker refused", evidence)

    def _inspect_health(self) -> bool:
        """Whether the container passes its healthcheck, or has none. Raises if it has exited."""
        if self._runs_healthchecks:
            run_due_healthchecks([self._container])
        state = inspect_container(self._container).state
        self._inspected_at = monotonic()
        if not state.running:
            logs = last_words(container_logs(self._container))
            why = describe_container_exit(state.exit_code, state.oom_killed)
            raise self.start_failed("compose", f"it {why}", logs)
        # Podman reports an empty status for a container with no healthcheck.
        return not (state.health and state.health.status) or state.health.status == "healthy"

    def run(self, argv: Sequence[str]) -> str:
        """Run a program in the server's container."""
        # Images with no shell and no PATH keep their program at the root.
        for program in (argv[0], f"/{argv[0]}"):
            try:
                return str(call(lambda docker: docker.execute(self._container, [program, *argv[1:]])))  # noqa: B023
            except EngineError as error:
                if "executable file not found" not in str(error):
                    raise
        raise EngineError(f"the container has no program {argv[0]}")

    def _bring_up(self, model: Model, ctx: Context) -> None:
        """Start the server's containers and its relay, and set `self.server`."""
        profile, project = self._profile, self._project
        # Asked first, so that an engine that does not answer leaves nothing to remove.
        self._runs_healthchecks = is_podman() and bool(profile.file)
        relay_name = f"relay-{self.service.key.replace('_', '-')}{self._suffix}"
        # A remote engine's loopback cannot be reached from here.
        relay = relay_for(
            self.service, model, self._ports, "127.0.0.1" if self._address == "127.0.0.1" else "0.0.0.0"
        )
        if self._is_lent:
            free = (
                port
                for port in secrets.SystemRandom().sample(_LASTING_PORTS, 100)
                if can_bind("127.0.0.1", port)
            )
            relay["ports"] = [entry.replace("::", f":{next(free)}:") for entry in relay["ports"]]
        # Every probe passes through it, which says more than its own check would.
        relay["healthcheck"] = {"disable": True}
        for definition in (relay, *model.services.values()):
            if "build" not in definition:
                require_pinned(definition["image"], self._settings)
        self._containers = [project.container(relay_name)] + [
            project.container(name, number + 1)
            for name, definition in model.services.items()
            for number in range(_replicas(definition))
        ]

        given = {"SECRET": self.secret, "HOSTNAME": model.hostname, "ADDRESS": self._address}
        with closing(bind_free_port()) as holder:
            given["FREE_PORT"] = str(holder.getsockname()[1])
        ports = None
        if model.needs_port(profile):  # then the relay starts first
            project.up({"services": {relay_name: relay}}, ctx)
            ports = self._relay_ports(project.container(relay_name))
            given["PORT"] = str(ports[profile.port])
        document = model.filled_in(
            {variable_name(profile.name, key): given[key] for key in given} | {**profile.variables}
        )
        if isinstance(profile, UsersProfile) and profile.copies_mounts:
            copy_mounts(document, model.group, project, relay["image"], ctx)
        if ports is None:
            document["services"][relay_name] = relay
        starting = in_background("up", partial(project.up, document, ctx, model.group))
        # `up` waits for the dependencies that must be healthy.
        while self._runs_healthchecks and not wait([starting], _INSPECT_EVERY).done:
            run_due_healthchecks(self._containers[1:])
        starting.result()
        ports = ports or self._relay_ports(project.container(relay_name))
        self._set_server(
            model, project.container(model.main), ports, model.hostname, project.network(model.network)
        )

    def _attach(self, model: Model, stack: PlainStack) -> None:
        """Set `self.server` to the stack's, unless the stack has an objection or gets one."""
        if self.service.dedicated and not stack.objection:
            stack.take(self._project)
        if not stack.objection:
            require_pinned(model.services[model.main]["image"], self._settings)
            self.secret = stack.secret
            self._set_server(model, stack.container, stack.ports, stack.hostname, stack.network)
            self.server = replace(self.server, shared=not self.service.dedicated)

    def _relay_ports(self, relay: str) -> dict[int, int]:
        ports = published_ports(inspect_container(relay))
        if not ports.keys() >= {*self._ports}:
            raise EngineError(f"the relay published no port:\n{container_logs(relay)}")
        port = ports[self._profile.port]
        if seems_out_of_reach(self._settings) and not poll(partial(_accepts, port), timeout=5, interval=0.1):
            raise self.start_failed(
                "compose",
                "its port is on the Docker host's loopback, and the tests run in a container with its own",
                remedy="Set docker_address to the host's address as the container sees it, such as "
                "host.docker.internal. Or give the container the host's network, or use the native provider.",
            )
        return ports

    def _set_server(
        self, model: Model, container: str, ports: Mapping[int, int], hostname: str, network: str
    ) -> None:
        service, profile = self.service, self._profile
        self._container = container
        self.server = Server(
            service.key,
            "compose",
            service.variables(self._address, ports[profile.port], self.secret)
            | self.further_variables(self._address, {name: ports[n] for name, n in self._further.items()}),
            pin=model.services[model.main]["image"],
            internal_variables=service.variables(hostname, profile.internal_port or profile.port, self.secret)
            | self.further_variables(hostname, self._further),
            network=network,
            container=container,
        )


def _accepts(port: int) -> bool:
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", port)) == 0


def _replicas(definition: Mapping[str, Any]) -> int:
    return int(definition.get("scale") or definition.get("deploy", {}).get("replicas") or 1)
