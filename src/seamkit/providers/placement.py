"""`Placement`, the interface of every provider, and `ServerFixture`, which drives it.

`ServerFixture` starts a placement and polls it until the server answers. The placements that start nothing,
`Existing`, `Bridge` and `TakenServer`, are here too. The others are `NativeServer` and `ComposeServer`.
"""

import os
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from typing import Any

from seamkit.config.validation import invalid
from seamkit.core.errors import SeamkitError, ServiceUnavailable, describe
from seamkit.core.fixture import Context, HealthPolicy, ServiceFixture, wait_until_healthy
from seamkit.network import ipc, sockets
from seamkit.providers.inspection import last_words, read_logs
from seamkit.providers.workspace import (
    Workspace,
    disk_full,
    explaining_full_disk,
    is_full,
    tells_of_full_disk,
)
from seamkit.spi import Server, Service, ServiceConfig
from seamkit.spi.server import variable_name


@dataclass(frozen=True)
class Site:
    """The run's workspace and terminal, which all its providers share."""

    workspace: Workspace
    #: A descriptor on which the user sees progress, even while pytest captures output.
    terminal: int = 2


class Placement(ABC):
    """One server, as a provider starts, watches and stops it."""

    server: Server
    #: Set where seamkit's own files started the server, which then needs `Service.bootstrap`.
    secret: str | None = None

    def __init__(self, service: Service[Any]) -> None:
        self.service = service

    @abstractmethod
    def start(self, ctx: Context) -> None:
        """Start the server and set `self.server`. The server need not answer yet."""

    def stop(self) -> None:  # noqa: B027
        """Stop the server. This is safe to call after a start that failed half way."""

    def discard(self) -> None:
        """Stop the server and remove its data, in a process that goes on to start others."""
        self.stop()

    def set_reachable(self, is_reachable: bool) -> None:  # noqa: B027
        """Open or close the ports that the provider has given a warm dedicated server on the machine."""

    def check_running(self) -> None:  # noqa: B027
        """Called before each probe. Raises if the server has exited; may replace `server`."""

    def confirm_ready(self) -> bool:
        """Called after a probe succeeded. Returns whether the provider's own health check passes too."""
        return True

    def run(self, argv: Sequence[str]) -> str:
        """Run a program beside the server, and return its output."""
        raise NotImplementedError(f"nothing can be run beside a {self.server.provider} server")

    def restart(self) -> None:
        """Kill the server, and start it again at the same address on what it had stored."""
        raise NotImplementedError(f"a {self.server.provider} server cannot be restarted")

    def further_variables(self, host: str, ports: Mapping[str, int]) -> dict[str, str]:
        """The `<NAME>_URL` variables for the service's further ports, which are at `ports` on `host`."""
        further = self.service.further_ports()
        return {f"{name}_URL": f"{port.scheme}://{host}:{ports[name]}" for name, port in further.items()}

    def start_failed(self, provider: str, why: str, evidence: str = "", remedy: str = "") -> SeamkitError:
        """The error to raise for a server that `provider` could not start."""
        state = self.service.project.settings.state
        if tells_of_full_disk(evidence) or (provider == "native" and is_full(state)):
            return disk_full(state if provider == "native" else "the Docker engine's storage", evidence)
        other = "compose" if provider == "native" else "native"
        return ServiceUnavailable(
            f"INTEGRATION.{self.service.code}.START_FAILED",
            f"{self.service.key} did not start on the {provider} provider: {why}",
            evidence,
            remedy or f"Run `seamkit doctor`, or try the other provider with SEAMKIT_PROVIDER={other}.",
        )


def bridged_server(service: Service[Any]) -> Server | None:
    """The server that `SEAMKIT_<KEY>_URL` and its companions name, if that variable is set."""
    values = {
        name: os.environ.get(variable_name(service.key, name), "")
        for name in ("URL", *service.bridge_variables)
    }
    variables = {name: value.strip() for name, value in values.items() if value.strip()}
    if "URL" not in variables or not service.has_server:
        return None
    try:
        server = Server(service.key, "bridge", variables, shared=True)
        return replace(server, variables=service.bridge_defaults(server) | variables)
    except ValueError:
        # The parser's own message would quote the value, password and all.
        raise invalid(f"{variable_name(service.key, 'URL')} is not a URL") from None


class Existing(Placement):
    """A server that needs no start and no probe: a warm one, or none for a type without a server."""

    def __init__(self, service: Service[Any], server: Server) -> None:
        super().__init__(service)
        self.server = server

    def start(self, ctx: Context) -> None:
        """Do nothing, since the server is running already."""


class Bridge(Existing):
    """A server of the user's, which `SEAMKIT_<KEY>_URL` names."""

    def start(self, ctx: Context) -> None:
        """Probe the server once. A server that seamkit did not start is not waited for."""
        try:
            self.server = replace(self.server, version=self.service.probe(self.server))
        except SeamkitError:
            raise
        except Exception as error:
            variable = variable_name(self.service.key, "URL")
            raise SeamkitError(
                f"INTEGRATION.{self.service.code}.BRIDGE_UNREACHABLE",
                f"{variable} names {self.server.url}, which does not answer",
                describe(error),
                f"Start that server, correct {variable}, or unset it so that seamkit starts one.",
            ) from None


class TakenServer(Existing):
    """A warm dedicated server, which one worker has from its keeper (`runtime/keeper.py`) until `stop`."""

    def __init__(self, service: Service[Any], server: Server, name: str, hold: sockets.Socket) -> None:
        super().__init__(service, server)
        self._name = name
        self._hold = hold
        self._is_offered = False

    @classmethod
    def take(cls, service: Service[Any], name: str, keeper: str, worker: str) -> "TakenServer | None":
        """Take the server of this name, or return None if it is taken. Raises `OSError` if it has died."""
        with ExitStack() as unless_taken:
            # The keeper may first have to finish starting it.
            hold = sockets.connect(keeper, 2 * service.config.startup_timeout)
            unless_taken.callback(hold.close)
            ipc.send(hold, ["take", name, worker])
            if not (fields := ipc.receive(hold)[0]):
                return None
            unless_taken.pop_all()
        return cls(service, Server(**fields), name, hold)

    def offer_on_machine(self, *, keep: bool = False) -> None:
        """Let the machine's loopback lead to the server until `stop`, or with `keep` until `seamkit down`."""
        ports = (
            self.server.loopback_ports if self.server.provider == "native" and not self._is_offered else ()
        )
        self._is_offered = True
        with ExitStack() as stack:
            listeners = [
                stack.enter_context(closing(sockets.listening(("127.0.0.1", port)))) for port in ports
            ]
            self._ask("offer", keep, descriptors=[listener.fileno() for listener in listeners])

    def restart(self) -> None:
        """Have the keeper restart the server."""
        try:
            self.server = Server(**self._ask("restart"))
        except OSError as error:
            raise self.start_failed(self.server.provider, "its restart failed", str(error)) from None

    def stop(self) -> None:
        """Give the server back. The keeper cleans it after this has returned."""
        with suppress(OSError), closing(self._hold):
            self._hold.shutdown(socket.SHUT_WR)
            self._hold.recv(1)

    def _ask(self, request: str, *arguments: object, descriptors: Sequence[int] = ()) -> Any:
        keeper = str(self.server.keeper)
        with closing(
            ipc.SealRequest(request, self._name, *arguments, descriptors=descriptors, to=keeper)
        ) as sent:
            return sent.answer


class ServerFixture(ServiceFixture[ServiceConfig]):
    """The lifecycle of one server. `place` chooses its provider when it is started."""

    accepts_context = True
    #: Set by `start`.
    placement: Placement

    def __init__(self, service: Service[Any], place: Callable[[Service[Any]], Placement]) -> None:
        super().__init__(service.key, service.config, service.config.depends_on)
        self.health = HealthPolicy(0.01, service.config.startup_timeout, backoff=1.2, max_interval=0.2)
        self._service = service
        self._place = place
        self._bootstrapped = False

    @property
    def server(self) -> Server:
        """Where the server is. Known once it has been started."""
        return self.placement.server

    def start(self, ctx: Context) -> None:
        """Start the server. A start that fails leaves nothing running."""
        self.placement = self._place(self._service)
        try:
            with explaining_full_disk(self._service.project.settings.state / self.name):
                self.placement.start(ctx)
        except BaseException:
            self.placement.stop()
            raise

    def stop(self, ctx: Context) -> None:
        """Stop the server, if seamkit started it."""
        self.placement.stop()

    def restart(self, ctx: Context) -> None:
        """Kill the server, start it again, and wait until it answers."""
        self.placement.restart()
        if not isinstance(self.placement, Existing):
            self.probe_again(ctx)

    def probe_again(self, ctx: Context, policy: HealthPolicy | None = None) -> None:
        """Wait until the server answers a new probe, by default for as long as a start may take."""
        assert self.health
        self.placement.server = replace(self.server, version="")
        wait_until_healthy(self, policy or self.health, ctx)

    def is_healthy(self) -> bool:
        """Bootstrap the server once, probe it, and then ask its provider. Raises if it has exited."""
        placement = self.placement
        if isinstance(placement, Existing):
            return True
        placement.check_running()
        if placement.secret and not self._bootstrapped:
            self._service.bootstrap(placement.server, placement.secret, placement.run)
            self._bootstrapped = True
        if not placement.server.version:
            placement.server = replace(placement.server, version=self._service.probe(placement.server))
        return placement.confirm_ready()

    def env(self) -> Mapping[str, str]:
        """The variables that bridge another run to the server."""
        return self.server.env()

    def logs(self) -> str:
        """The end of the server's log."""
        return last_words(read_logs(self.server))

    def error_code(self, reason: str) -> str:
        """The service's own code for this kind of failure."""
        return f"INTEGRATION.{self._service.code}.{reason}"
