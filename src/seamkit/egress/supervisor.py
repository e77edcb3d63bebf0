"""The supervisor: the one process of a sealed run that stays on the machine's network.

It does what needs that network: downloads, Docker, and the connections to bridged servers. Before it hands
out a server, it has made that server reachable inside the seal at the same address. It also decides what the
doors open. When the sealed process ends or is killed, the supervisor stops its servers.
"""

import json
import os
import re
import resource
import socket
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seamkit.config.project import Project
from seamkit.config.settings import parse_allowed
from seamkit.core.errors import ConfigError, SeamkitError, describe
from seamkit.egress import development
from seamkit.egress.doors import AllowList, entry_for
from seamkit.egress.endpoints import (
    Endpoint,
    KnownTypes,
    canonical,
    endpoints_in,
    endpoints_of,
    is_local,
    local_hosts,
    place,
    places_in,
    proxy_addresses,
    urls_of,
)
from seamkit.egress.errors import cannot_offer, cannot_seal, print_to_stderr
from seamkit.egress.namespace import Namespace
from seamkit.egress.namespace_host import NamespaceHost, RunContext
from seamkit.network import ipc, sockets
from seamkit.network.ipc import IncomingRequest
from seamkit.network.relay import CHUNK, Link, Relay
from seamkit.providers.docker import endpoint as engine_url
from seamkit.providers.inspection import LogMark, send_signal, whole_log
from seamkit.runtime.catalog import import_drivers
from seamkit.runtime.run import Run, RunEnding, close_run
from seamkit.runtime.sharing import StackClient, StackListener
from seamkit.spi import Server

if TYPE_CHECKING:
    import http.client


USE_THE_GUARD = 'Choose egress = "auto" or "guard".'
_DESCRIPTORS_WANTED = 65536
_LONGEST_DETAIL = 4000
# The engine's requests that change which containers run. The last is any TLS record, which may hide one.
_STARTS_OR_STOPS = re.compile(rb"POST \S*/(start|restart|stop|kill|connect)\b|DELETE |\x17\x03")
#: The variables that tell Testcontainers where published ports are.
_HOST_OVERRIDES = ("TESTCONTAINERS_HOST_OVERRIDE", "TC_HOST")
_ENGINE_TIMEOUT = 10.0


class Supervisor:
    """Serves one run. `debugger` is the address at which an editor waits for Python children."""

    def __init__(self, run: Run, has_live_tests: bool, debugger: Endpoint | None) -> None:
        self._run = run
        self._has_live_tests = has_live_tests
        self._debugger = debugger
        self._known = KnownTypes(run.services.values())
        self._has_reported = False
        self._containers: dict[str, Server] = {}

    def serve(self, lifeline: socket.socket) -> None:
        """The main function of the forked process. `lifeline` is a socket to the sealed process.

        It makes the namespace, serves the run until the lifeline closes, and sends back an exit status. A
        program that calls pytest again sends the next run over the lifeline instead.
        """
        allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(allowed, min(most, _DESCRIPTORS_WANTED)), most))
        status = 1
        try:
            with closing(Namespace()) as namespace:
                status, next_run = self._serve_run(namespace, lifeline)
                while next_run:
                    status, next_run = _supervisor_for(next_run)._serve_run(namespace, lifeline)
        except SeamkitError as error:
            _send_error(lifeline, error)
        except Exception:
            print_to_stderr(traceback.format_exc())
        ipc.send(lifeline, status)

    def _serve_run(self, namespace: Namespace, lifeline: socket.socket) -> tuple[int, dict[str, Any] | None]:
        """Return the run's exit status, and the description of the next run if there is one."""
        run = self._run
        with ExitStack() as stack:
            try:
                host, variables = self._prepare(namespace, stack)
            except (SeamkitError, OSError) as error:
                run.close()
                if isinstance(error, SeamkitError):
                    _send_error(lifeline, error)
                else:
                    _send_error(lifeline, cannot_seal(describe(error), USE_THE_GUARD))
                return 1, _wait_for_next_run(lifeline)
            with suppress(OSError):
                ipc.send(lifeline, variables, namespace.handles)
            if run.project.settings.reset == "every_test":
                for service in run.services.values():  # while pytest collects
                    import_drivers(service)
            next_run = _wait_for_next_run(lifeline)
            if findings := host.take_findings():
                print_to_stderr(findings)
            failed = not self._has_reported and self._stop_and_print_report()
            is_blocked = host.saw_attempts and run.project.settings.on_blocked == "fail"
            return int(failed or is_blocked), next_run

    def _prepare(self, namespace: Namespace, stack: ExitStack) -> tuple[NamespaceHost, dict[str, str | None]]:
        """Set the namespace up. Return its host, and the variables to set inside (None means unset)."""
        run = self._run
        engines = tcp_engines()
        allow_list = self._make_allow_list(engines)
        answers: dict[str, Callable[..., object]] = {
            "run": lambda _: run.owner.run,
            "stop_servers": lambda _: self._stop_and_report_to_pytest(),
            "container_log": self._answer_container_log,
            "signal_container": self._answer_signal_container,
        }
        # Without the variable of a proxy that is shut, an attempt shows its real destination.
        shut = {name: where for name, where in proxy_addresses().items() if not allow_list.lists(where)}
        remote_proxies = {name: os.environ[name] for name, where in shut.items() if not is_local(where.host)}
        names, track = local_hosts(run.services.values()), run.workspace.track_placeholder
        context = RunContext(answers, names, allow_list, remote_proxies, track)
        try:
            host = stack.enter_context(closing(NamespaceHost(namespace, context)))
            if self._has_live_tests or allow_list.may_leave_machine():
                host.doors.prepare()
        except OSError as error:
            raise cannot_seal(f"the kernel can give it no way out ({error})", USE_THE_GUARD) from None
        namespace.hide_sockets(self._sockets_to_hide())
        if run.project.settings.allow_docker:
            self._open_engines(namespace, allow_list, stack)
        run.on_server(partial(self._relay_server, host))
        # Not `run.share()`: where an outer run owns the servers, requests would pass this process by.
        listener = stack.enter_context(closing(StackListener(run.workspace.folder / "seal.sock", run.answer)))
        variables = StackClient(str(run.project.root), run.owner.run, str(listener.path)).variables()
        return host, {**variables, **dict.fromkeys(shut)}

    def _make_allow_list(self, engines: set[Endpoint]) -> AllowList:
        run, settings = self._run, self._run.project.settings
        shut = development.forbidden_places(run)
        ports = {port for service in run.services.values() for port in service.local_ports().values()}
        ports |= {port for service in run.services.values() if (port := service.config.local_port)}
        allow_list = AllowList(map(parse_allowed, settings.egress_allow), shut | engines, ports)
        if self._debugger:
            allow_list.grant("debugger", [entry_for(self._debugger)])
        return allow_list

    def _sockets_to_hide(self) -> list[str]:
        """The socket files of the machine's own servers, except those that a service is bridged to."""
        run, known = self._run, self._known
        bridged = {found for server in run.bridged.values() for found in _socket_places(server, known)}
        paths = development.socket_files(run, known)
        paths = [path for path in paths if place(Endpoint(path), known) not in bridged]
        return paths if run.project.settings.allow_docker else paths + development.engine_sockets()

    def _open_engines(self, namespace: Namespace, allow_list: AllowList, stack: ExitStack) -> None:
        """For `allow_docker`: lead each engine's address inside the seal through an `EngineProxy`."""
        docker_address = self._run.project.settings.docker_address
        for path in development.engine_sockets():
            # A socket that this user may not use stays as it is, and so does its error.
            if os.access(path, os.W_OK) and "containerd" not in Path(path).name:
                engine = EngineProxy(Endpoint(path), allow_list, docker_address)
                listener = namespace.listen_at(path, self._run.workspace.track_placeholder)
                stack.callback(Relay(listener, engine.connect, engine.carry).close)
        for address in tcp_engines():
            allow_list.carriers[address.port or 0] = EngineProxy(address, allow_list, docker_address).carry
            allow_list.grant(f"engine at {address}", [entry_for(address)])

    def _relay_server(self, host: NamespaceHost, server: Server) -> None:
        """Make a server reachable inside. `Run` calls this before it hands the server to anyone."""
        if unusable := _check_ports(server, self._known):
            raise unusable
        if server.container:
            self._containers[server.container] = server
        for endpoint in endpoints_of(server, self._known):
            try:
                host.relay_server(endpoint)
            except OSError as error:
                raise cannot_offer(server.key, str(endpoint), error) from None

    def _answer_container_log(self, request: IncomingRequest, container: str, since: float | None) -> None:
        if server := self._containers.get(container):
            log = request.undo.enter_context(tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace"))  # noqa: SIM115
            log.write(whole_log(server, LogMark(0, since) if since else None))
            log.seek(0)
            request.handed_back.append(log.fileno())

    def _answer_signal_container(self, _: IncomingRequest, container: str, number: int) -> bool:
        if server := self._containers.get(container):
            send_signal(server, number)
        return bool(server)

    def _stop_servers(self) -> RunEnding:
        self._run.workspace.defer_removal(self._run.project.settings)
        return RunEnding.of(self._run, close_run(self._run))

    def _stop_and_report_to_pytest(self) -> dict[str, object]:
        """Stop the servers, and return what pytest's summary and run report say about them."""
        self._has_reported = True
        ending = self._stop_servers()
        for event in ending.events:
            event["detail"] = event["detail"][-_LONGEST_DETAIL:]
        return vars(ending)

    def _stop_and_print_report(self) -> bool:
        """Stop the servers where no pytest asked for the report. Return whether the run fails."""
        ending = self._stop_servers()
        for text in ending.lines():
            print_to_stderr(text)
        return ending.is_failure(strict_leaks=self._run.project.settings.strict_leaks)


def check_bridges(run: Run) -> ConfigError | None:
    """The error for the first bridged server that a seal could not relay, if there is one."""
    known = KnownTypes(run.services.values())
    return next(filter(None, (_check_ports(server, known) for server in run.bridged.values())), None)


def _check_ports(server: Server, known: KnownTypes) -> ConfigError | None:
    if all(endpoint.port for endpoint in endpoints_of(server, known)):
        return None
    return cannot_seal(f"the URL of {server.key} gives no port", "Write the port in the URL.")


def _wait_for_next_run(lifeline: socket.socket) -> dict[str, Any] | None:
    with suppress(OSError):
        return dict(ipc.receive(lifeline)[0])
    return None


def _supervisor_for(next_run: dict[str, Any]) -> Supervisor:
    """Adopt the environment that `Seal.renew` has sent, and make the supervisor of that run."""
    os.environ.clear()
    os.environ.update(next_run["variables"])
    sys.path[:] = next_run["import_path"]
    debugger = Endpoint(*next_run["debugger"]) if next_run["debugger"] else None
    return Supervisor(Run(Project.find(Path(next_run["root"]))), next_run["has_live_tests"], debugger)


def _send_error(lifeline: socket.socket, error: SeamkitError) -> None:
    ipc.send(lifeline, [error.code, error.cause, error.evidence, error.remedy])


def tcp_engines() -> set[Endpoint]:
    """The addresses of the container engines that are reached over TCP."""
    urls = (url for url in (engine_url(), os.environ.get("CONTAINER_HOST", "")) if url.startswith("tcp://"))
    usual_port = 2376 if os.environ.get("DOCKER_TLS_VERIFY") else 2375
    return {Endpoint(host, port or usual_port) for url in urls for host, port in endpoints_in(url)}


def _socket_places(server: Server, known: KnownTypes) -> set[Endpoint]:
    """The `place` of each socket file through which a server is bridged."""
    urls = [url for url in urls_of(server) if not any(endpoints_in(url, known))]
    return {found for url in urls for found in places_in(url, known)}


class EngineProxy:
    """Relays requests to Docker or Podman, and opens the ports of the containers that start meanwhile.

    Containers that were running before the proxy was made stay shut.
    """

    def __init__(self, address: Endpoint, allow_list: AllowList, docker_address: str | None) -> None:
        self._address = address
        self._allow_list = allow_list
        self._lock = threading.Lock()
        self.connect = partial(
            sockets.connect, (address.host, address.port) if address.port else address.host
        )
        hosts = [address.host if address.port else "localhost", docker_address]
        self._hosts = [canonical(host) for host in (*hosts, *map(os.environ.get, _HOST_OVERRIDES)) if host]
        running = self._list_containers()
        #: None where the engine did not say. Then no container is known to be new.
        self._earlier = None if running is None else {container["Id"] for container in running}

    def carry(self, link: Link) -> None:
        """Relay one connection. The reply to a start is held back until the container's ports are open."""
        client, server = link.client, link.connect()
        has_asked = threading.Event()

        def note_request(data: bytes) -> None:
            if _STARTS_OR_STOPS.match(data):
                has_asked.set()

        def before_reply(_: bytes) -> None:
            if has_asked.is_set():
                has_asked.clear()
                self._open_new_containers()

        def copy(source: socket.SocketType, sink: socket.SocketType, look: Callable[[bytes], None]) -> None:
            while (data := source.recv(CHUNK)) and not link.is_cut:
                look(data)
                sink.sendall(data)
            link.pass_end(sink)

        link.both_ways(
            partial(copy, client, server, note_request), partial(copy, server, client, before_reply)
        )

    def _open_new_containers(self) -> None:
        with self._lock:
            if self._earlier is not None and (running := self._list_containers()) is not None:
                new = (container for container in running if container["Id"] not in self._earlier)
                entries = [entry_for(where) for container in new for where in self._endpoints_of(container)]
                # Where the kernel cannot lead to other addresses, the ports on loopback are still open.
                with suppress(OSError):
                    self._allow_list.grant(str(self._address), entries)

    def _endpoints_of(self, container: dict[str, Any]) -> Iterator[Endpoint]:
        """Every address of a container. A suite that itself runs in one uses a gateway or an IP."""
        networks = ((container.get("NetworkSettings") or {}).get("Networks") or {}).values()
        gateways = []
        # The addresses of a remote engine's networks mean something else here.
        if not self._address.port or is_local(self._address.host):
            gateways = [network["Gateway"] for network in networks if network.get("Gateway")]
            yield from (Endpoint(network["IPAddress"]) for network in networks if network.get("IPAddress"))
        for port in container.get("Ports") or ():
            if number := port.get("PublicPort"):
                is_everywhere = port.get("IP", "") in ("", "0.0.0.0", "::")
                hosts = [*self._hosts, *gateways] if is_everywhere else [port["IP"]]
                yield from (Endpoint(host, number) for host in hosts)

    def _list_containers(self) -> list[dict[str, Any]] | None:
        import http.client

        with suppress(OSError, ValueError, http.client.HTTPException), closing(self._client()) as client:
            client.request("GET", "/containers/json")
            containers = json.load(client.getresponse())
            return containers if isinstance(containers, list) else None
        return None

    def _client(self) -> "http.client.HTTPConnection":
        import http.client
        import ssl

        host, port = self._address
        if port and os.environ.get("DOCKER_TLS_VERIFY"):
            folder = Path(os.environ.get("DOCKER_CERT_PATH") or Path.home() / ".docker")
            context = ssl.create_default_context(cafile=folder / "ca.pem")
            context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # which Docker's own certificates do not meet
            context.load_cert_chain(folder / "cert.pem", folder / "key.pem")
            return http.client.HTTPSConnection(host, port, timeout=_ENGINE_TIMEOUT, context=context)
        if port:
            return http.client.HTTPConnection(host, port, timeout=_ENGINE_TIMEOUT)
        client = http.client.HTTPConnection("localhost")
        client.sock = socket.socket(fileno=self.connect().detach())
        client.sock.settimeout(_ENGINE_TIMEOUT)
        return client
