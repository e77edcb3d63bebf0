"""The supervisor's side of one namespace: its relays, its doors, its monitor and its control socket.

There is one `NamespaceHost` for pytest's controller and one for each xdist worker. A sealed process sends
requests to the control socket of its own namespace (`network/ipc.py`), and the `_answer_` methods here
answer them. Whatever a request sets up through `request.undo` ends when the asking process closes the
request or dies.
"""

import fcntl
import os
import socket
import tempfile
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from seamkit.core.tasks import in_background
from seamkit.egress.doors import AllowList, Doors
from seamkit.egress.endpoints import Endpoint, canonical, endpoints_in, is_local
from seamkit.egress.errors import cannot_seal
from seamkit.egress.machine import resolve
from seamkit.egress.monitor import PacketMonitor, report
from seamkit.egress.namespace import LOOPBACK, Namespace, connect_to_any
from seamkit.network import sockets
from seamkit.network.doorway import connect_through
from seamkit.network.error_replies import ErrorFinder, ErrorForm
from seamkit.network.ipc import CONTROL_SOCKET, IncomingRequest, serve_requests
from seamkit.network.relay import Link, Relay, pass_on
from seamkit.network.sockets import listening_ports

_MOST_ATTEMPTS_DESCRIBED = 20


@dataclass(frozen=True)
class RunContext:
    """What all the namespaces of a run share."""

    #: The supervisor's own answers, to the requests that are about the run and not about one namespace.
    answers: Mapping[str, Callable[..., object]]
    local_hosts: Collection[str]
    allow_list: AllowList
    #: The variables that name a proxy on another host, which a `live` test may use.
    proxy_variables: Mapping[str, str]
    track_placeholder: Callable[[Path], None]


class NamespaceHost:
    """Serves one namespace from outside it. For a worker's namespace, `outer` is the controller's host."""

    def __init__(
        self, namespace: Namespace, context: RunContext, outer: "NamespaceHost | None" = None
    ) -> None:
        self.namespace = namespace
        self._context = context
        self._outer = outer
        self._workers: list[NamespaceHost] = []
        self._lock = threading.Lock()
        #: The relay that listens inside at each address of a server.
        self._relays: dict[Endpoint, Relay] = {}
        #: The IP addresses to which each server's host name resolves outside.
        self._servers: dict[Endpoint, list[str]] = {}
        #: The namespace in which each port's listener was found, or None for the machine. It is
        #: remembered because a plugin may connect in every test.
        self._listening_in: dict[int, NamespaceHost | None] = {}
        #: The ports at which servers of the run listen in this very namespace.
        self._native_ports: set[int] = set()
        #: How to connect to each port of 127.0.0.1 whose server does not listen on the machine.
        self._connectors: dict[int, Callable[[], socket.socket]] = {}
        #: For each lease that wants its server's errors: a port of that server, and what finds them.
        self._error_finders: list[tuple[int | None, Callable[[], ErrorFinder]]] = []
        #: One item for each pytest session that is running in here.
        self._sessions: list[IncomingRequest] = []
        self._closed = False
        with ExitStack() as stack:
            if outer:
                stack.callback(namespace.close)
            self.doors = stack.enter_context(closing(Doors(namespace, context.allow_list)))
            try:
                self._monitor = stack.enter_context(closing(PacketMonitor(namespace, self.doors)))
            except OSError as error:
                remedy = 'Allow packet sockets (CAP_NET_RAW), or choose egress = "guard".'
                raise cannot_seal(f"blocked attempts could not be seen ({error})", remedy) from None
            self._monitor.names |= {name: ["127.0.0.1"] for name in context.local_hosts}
            control = stack.enter_context(namespace.open_socket(socket.AF_UNIX, socket.SOCK_STREAM))
            control.bind(CONTROL_SOCKET)
            stack.callback(serve_requests(control, self._answers()).result)
            stack.callback(control.shutdown, socket.SHUT_RDWR)
            self._resources = stack.pop_all()

    @property
    def saw_attempts(self) -> bool:
        """Whether anything here, or in a worker, has tried to leave."""
        return any(host._monitor.saw_attempts for host in self._with_workers())

    def take_findings(self) -> str:
        """The error text for the blocked attempts that have not been shown yet, or an empty string."""
        return report([attempt for host in self._with_workers() for attempt in host._monitor.take_attempts()])

    def relay_server(self, endpoint: Endpoint) -> None:
        """Listen inside at a server's own address and relay to it, so that one URL works on both sides."""
        host, port = endpoint
        assert port is not None
        try:
            addresses = resolve(host)
        except (socket.gaierror, UnicodeError):
            return  # the probe of the bridge says so, and only to tests that need it
        self._monitor.permit(endpoint, addresses)
        if host not in addresses:
            self._context.allow_list.learn(host, addresses)
        if any(map(is_local, addresses)):
            self.doors.leave_to_server(port)
        failures = []
        with self._lock:
            self._servers[endpoint] = addresses
            for inside in (Endpoint(address, port) for address in addresses):
                is_here = inside.host == "127.0.0.1" and port in self._native_ports
                try:
                    if not (self._closed or is_here or inside in self._relays):
                        listener = self.namespace.listen_on(inside.host, port)
                        self._relays[inside] = self._relay_to_server(listener, addresses, port)
                except OverflowError:
                    return  # as for a name that does not exist
                except OSError as error:
                    failures.append(error)
        if len(failures) == len(addresses):
            raise failures[0]

    def close(self) -> None:
        """End the relays, the doors and the monitor, here and in the workers' namespaces."""
        with self._lock:
            self._closed = True
        # Closing a packet socket takes the kernel a while, so the workers' are closed side by side.
        inner = [in_background("close-namespace", host.close) for host in self._workers]
        for relay in self._relays.values():
            relay.close()
        for closed in inner:
            closed.result()
        self._resources.close()

    def _with_workers(self) -> Iterator["NamespaceHost"]:
        yield self
        for host in self._workers:
            yield from host._with_workers()

    def _connector_for(self, port: int) -> Callable[[], socket.socket] | None:
        """The function that connects to the native server at `port`. None for a server on the machine."""
        return self._connectors.get(port) or (self._outer._connector_for(port) if self._outer else None)

    def _relay_to_server(
        self, listeners: socket.socket | list[socket.socket], addresses: list[str], port: int
    ) -> Relay:
        def carry(link: Link) -> None:
            finders = [make() for its_port, make in self._error_finders if its_port == port]
            pass_on(link, [each.see_request for each in finders], [each.see_reply for each in finders])

        return Relay(listeners, partial(self._connect_to_server, addresses, port), carry)

    def _connect_to_server(self, addresses: list[str], port: int) -> socket.socket:
        connect = self._connector_for(port) if addresses == ["127.0.0.1"] else None
        return connect() if connect else connect_to_any(addresses, port)

    def _answers(self) -> dict[str, Callable[..., object]]:
        """The function for each request that a process in this namespace can send."""
        return {
            "session": self._answer_session,
            "findings": self._answer_findings,
            "attempts_during": self._answer_attempts_during,
            "tried_sockets": self._answer_tried_sockets,
            "worker": self._answer_worker,
            "open": self._answer_open,
            "is_open": self._answer_is_open,
            "live": self._answer_live,
            "hide": self._answer_hide,
            "machine_port": self._answer_machine_port,
            "serves": self._answer_serves,
            "offer": self._answer_offer,
            "offer_for_command": self._answer_offer_for_command,
            "offer_lease": self._answer_offer_lease,
            "listen": self._answer_listen,
            "tap": self._answer_tap,
            "relay": self._answer_relay,
            "error_replies": self._answer_error_replies,
            "route": self._answer_route,
            "controller_ports": self._answer_controller_ports,
            "way_out": self._answer_way_out,
            **self._context.answers,
        }

    def _answer_session(self, request: IncomingRequest) -> None:
        """Note that a pytest session begins, and hand it the file in which to note its tests."""
        self._sessions.append(request)
        request.undo.callback(self._sessions.remove, request)
        request.handed_back.append(self._monitor.timeline)

    def _answer_findings(self, _: IncomingRequest) -> tuple[str, list[int], list[int]]:
        """The blocked attempts, the ports that refused a connection, and those of them in use outside."""
        findings = self.take_findings()
        # A server's own port refuses the probes while it starts.
        refused = {
            port for host in self._with_workers() for port in host._monitor.refused_ports - host._native_ports
        }
        held = self.doors.machine.listening_ports() if refused else set()
        return findings, sorted(refused), sorted(refused & held)

    def _answer_attempts_during(self, _: IncomingRequest, spans: list[list[float]]) -> list[str]:
        """Describe what was blocked in this namespace during any of these spans of time."""
        attempts = self._monitor.attempts_during(spans)
        held = self.doors.machine.listening_ports() - self._native_ports if attempts else set()
        described = []
        for attempt in attempts:
            if isinstance(attempt, str):
                described.append(attempt)
            elif attempt in held:  # a port that refused inside, and has a listener on the machine
                described.append(f"connection to localhost:{attempt}")
        for path, at in self.namespace.hidden_sockets().items():
            if any(start <= at <= end for start, end in spans):
                described.append(f"connection to the socket {path}")
        return described[:_MOST_ATTEMPTS_DESCRIBED]

    def _answer_tried_sockets(self, _: IncomingRequest) -> list[str]:
        """The hidden socket files that anything has tried, here or in a worker."""
        hidden = (host.namespace.hidden_sockets() for host in self._with_workers())
        return sorted({path for attempts in hidden for path, at in attempts.items() if at})

    def _answer_worker(self, request: IncomingRequest) -> None:
        """Make a namespace for an xdist worker, and hand back the descriptors with which it joins."""
        host = NamespaceHost(Namespace(self.namespace), self._context, self)
        self._workers.append(host)
        request.handed_back += host.namespace.handles

    def _answer_open(self, _: IncomingRequest, host: str, port: int) -> None:
        self.relay_server(Endpoint(host, port))

    def _answer_is_open(self, _: IncomingRequest, host: str, port: int | None) -> bool:
        return self.doors.admits(Endpoint(host, port))

    def _answer_live(self, request: IncomingRequest) -> Mapping[str, str]:
        """Open every outside host while the request lasts. Return the proxy variables to restore."""
        self._monitor.catch_up()
        request.undo.enter_context(self.doors.open_to_all())
        request.undo.callback(self._monitor.catch_up)
        return self._context.proxy_variables

    def _answer_hide(self, _: IncomingRequest, *paths: str) -> None:
        self.namespace.hide_sockets(paths)

    def _answer_machine_port(self, request: IncomingRequest) -> None:
        """Reserve a free port of the machine for a native server, and hand back the socket that holds it."""
        holder = request.undo.enter_context(socket.socket())
        holder.bind(("127.0.0.1", 0))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # so that a debugger can be offered it
        request.handed_back.append(holder.fileno())

    def _answer_serves(self, _: IncomingRequest, port: int, doorway: str | None) -> None:
        """Note that a native server listens at `port`: in here, or behind a warm stack's doorway."""
        if doorway:
            self._connectors[port] = partial(connect_through, doorway, port)
        else:
            self._connectors[port] = partial(self.namespace.connect, ["127.0.0.1"], port)
            self._native_ports.add(port)

    def _answer_offer(self, request: IncomingRequest, port: int, machine_port: int | None = None) -> int:
        """Relay a port of the machine's loopback to `port` in here. Return the machine's port."""
        listener = sockets.listening(("127.0.0.1", port if machine_port is None else machine_port))
        number: int = listener.getsockname()[1]
        request.undo.callback(Relay(listener, partial(self.namespace.connect, LOOPBACK, port)).close)
        return number

    def _answer_offer_for_command(self, request: IncomingRequest, port: int) -> None:
        """Offer a port of `seamkit run`'s command, unless pytest or a server, which may lack a password, has
        it.
        """
        if not (self._sessions or port in self._native_ports):
            self._answer_offer(request, port)

    def _answer_offer_lease(self, request: IncomingRequest, host: str, port: int) -> int:
        """For a person at a debugger: return a port of the machine's loopback that leads to a lease."""
        if Endpoint(canonical(host), port) in self._servers and not self._connector_for(port):
            return port  # the server is on the machine
        with suppress(OSError):
            return self._answer_offer(request, port)
        return self._answer_offer(request, port, 0)

    def _answer_listen(self, request: IncomingRequest, address: Any) -> None:
        """Hand back a listener inside, at a port or at a socket file that only this namespace sees."""
        if isinstance(address, str):
            listener = self.namespace.listen_at(address, self._context.track_placeholder)
        else:
            listener = self.namespace.listen_on(*address)
        request.handed_back.append(request.undo.enter_context(listener).fileno())

    def _answer_tap(self, request: IncomingRequest, family: int, program: str) -> None:
        """Hand back a socket that gets a copy of the TCP packets in here which a BPF program chooses."""
        tap = self.namespace.open_socket(family, socket.SOCK_RAW, socket.IPPROTO_TCP)
        request.handed_back.append(request.undo.enter_context(tap).fileno())
        sockets.attach_filter(tap, bytes.fromhex(program))

    def _answer_relay(self, request: IncomingRequest, host: str, port: int) -> bool:
        """Relay the listeners that came with the request to a server. Return False for an unknown server."""
        if addresses := self._servers.get(Endpoint(canonical(host), port)):
            request.undo.callback(self._relay_to_server(request.received, addresses, port).close)
        return bool(addresses)

    def _answer_error_replies(self, request: IncomingRequest, url: str, form: list[str]) -> None:
        """Hand back a file that gets the errors which the server at `url` sends to new connections."""
        file = request.undo.enter_context(tempfile.TemporaryFile("a+b", buffering=0))  # noqa: SIM115
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)
        request.handed_back.append(file.fileno())
        for port in {endpoint.port for endpoint in endpoints_in(url)}:
            finder = port, partial(ErrorFinder, ErrorForm(*form), file)
            self._error_finders.append(finder)
            request.undo.callback(self._error_finders.remove, finder)

    def _answer_route(
        self, request: IncomingRequest, name: str, address: str, port: int, target: list[Any]
    ) -> None:
        """Make a partner's host name resolve to `address`, and relay that to the stub at `target`."""
        connect = partial(self.namespace.connect, target[:1], target[1])
        request.undo.callback(Relay(self.namespace.listen_on(address, port), connect).close)
        self._monitor.routes[name] = [address]

    def _answer_controller_ports(self, _: IncomingRequest) -> list[int]:
        """For a worker: the ports on which the controller's plugins and conftest.py listen."""
        if not self._outer:
            return []
        relayed = {port for _, port in tuple(self._outer._relays)}
        return sorted(listening_ports(self._outer.namespace.anchor) - relayed - self._outer._native_ports)

    def _answer_way_out(
        self, request: IncomingRequest, family: int, port: int, as_far_as_the_machine: bool
    ) -> None:
        """Hand back a socket of the nearest enclosing namespace in which something listens on `port`."""
        if port in self._native_ports:
            return
        if port not in self._listening_in:
            found: NamespaceHost | None = self
            while found and port not in listening_ports(found.namespace.anchor):
                found = found._outer
            if not found and port not in listening_ports():
                return
            self._listening_in[port] = found
        nearest = self._listening_in[port]
        if nearest is not self and (nearest or as_far_as_the_machine):
            make = nearest.namespace.open_socket if nearest else socket.socket
            request.handed_back.append(request.undo.enter_context(make(family, socket.SOCK_STREAM)).fileno())
