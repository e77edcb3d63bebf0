"""The guard: decides what Python's sockets and the known C drivers may reach, here and in Python children.

`intercept.py` shows each attempt to `Guard.check` or `Guard.check_driver`, which apply three rules in turn:

1. A unit test may use no network at all.
2. No test may use a development address, or a server that was on the machine before the run.
3. No test may reach another host, unless it is allowed or the test is `live`.

A refused attempt raises at once and is also recorded, so it fails its test even if the error is swallowed.
"""

from __future__ import annotations

import json
import os
import pkgutil
import secrets
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from seamkit.config.env_files import with_child_site
from seamkit.config.settings import parse_allowed
from seamkit.core.errors import RuleViolation
from seamkit.core.tasks import in_background
from seamkit.egress import callers
from seamkit.egress.development import DEAD_END, DevelopmentAddresses
from seamkit.egress.endpoints import (
    Endpoint,
    KnownTypes,
    address_of,
    bypass_proxies_for,
    canonical,
    database_in,
    endpoints_of,
    is_local,
    known_proxies,
    local_hosts,
    name_matches,
    place,
    places_in,
    urls_of,
)
from seamkit.egress.errors import (
    STUB_IT,
    Refusal,
    Refusals,
    SharedLog,
    Span,
    blocked,
    breach,
    development_data,
    local_port_advice,
    unguarded_driver,
)
from seamkit.egress.in_child import (
    VARIABLE,
    ParentGuard,
    connection_refused,
    no_such_name,
    pass_on_to_children,
)
from seamkit.egress.inside import SealClient, set_variables
from seamkit.egress.intercept import CONNECTION, LOOK_UP, SOCKET_FILE, DriverCall, DriverWatch, intercept
from seamkit.egress.namespace import is_hidden
from seamkit.network import landlock, routes, sockets
from seamkit.network.ipc import in_runner
from seamkit.network.sockets import listening_ports
from seamkit.runtime.run import Run
from seamkit.runtime.sharing import cannot_listen
from seamkit.spi import Server
from seamkit.spi.traits import client_variables

if TYPE_CHECKING:
    from seamkit.egress.unsealed import Fallback


_ErrorFactory = Callable[[str], Exception]
#: Clients that belong to no type of service, each with what reads its destinations.
_OTHER_CLIENTS = {"uvloop": (("Loop.create_connection",), "seamkit.egress.intercept:loop_destinations")}


class Guard:
    """One process's guard. It hooks into Python only as far as its rules need, so perhaps not at all.

    `seal` is given inside a seal, and `fallback` where `auto` has none. `parent` is the guard of the process
    that started this one. `plugin_modules` returns the module names of pytest's plugins.
    """

    def __init__(
        self,
        run: Run,
        *,
        seal: SealClient | None = None,
        fallback: Fallback | None = None,
        parent: ParentGuard | None = None,
        plugin_modules: Callable[[], set[str]] = set,
    ) -> None:
        #: The test or other step that is running.
        self.during = "start-up"
        self.is_live_test = False
        self.is_unit_test = False
        self.refusals = Refusals()
        #: The well-known ports of loopback that were tried while nothing listened there.
        self.refused_ports: set[int] = set()
        self.known = KnownTypes(run.services.values())
        self.local_hosts = local_hosts(run.services.values())
        self.development = DevelopmentAddresses(run, self.known)
        self.development.on_forbidden = partial(self._start_intercepting, drivers=True)
        self._run = run
        self._settings = settings = run.project.settings
        self._blocks = settings.egress != "off"
        self._seal, self._parent, self._plugin_modules = seal, parent, plugin_modules
        self._preexisting = fallback.earlier if fallback else None
        has_doors = seal or not in_runner()
        other_ways = ", list it in egress_allow, or mark the test `live`" if has_doors else ""
        self._remedy = f"{STUB_IT}{other_ways}."
        self._allowed = [parse_allowed(entry) for entry in settings.egress_allow] if has_doors else []
        self._drivers = self.known.driver_packages()
        self._clients = _native_clients(self.known, with_unknown_destinations=bool(settings.unit_paths))
        self._untried_ports = set(self.known.ports)
        #: The endpoints of the run's servers, as their URLs spell them and as `place` does.
        self._services: set[Endpoint] = set()
        self._server_places: set[Endpoint] = set()
        self._local_ports = {
            Endpoint("localhost", service.config.local_port)
            for service in run.services.values()
            if service.config.local_port
        }
        #: The host names that resolved to each IP address, for the names that a rule mentions.
        self._names_of: dict[str, set[str]] = {}
        # Remembered, because a client made earlier keeps its proxy after the variable has gone.
        self._proxies = known_proxies()
        self._hooks = ExitStack()
        self._sees_sockets = self._sees_drivers = False
        self._children: ChildListener | None = None
        self._process = os.getpid()
        self._landlock_log = SharedLog(fallback.log_file) if fallback and fallback.log_file else None
        #: The function for each request that a Python child can send.
        self._answers: dict[str, Callable[..., Any]] = {
            "check": partial(self._check_for_child, self.check),
            "check_driver": partial(self._check_for_child, self._check_childs_driver),
            "cannot_wrap": lambda *arguments: str(self._record_unguarded_driver(*arguments)),
            "redirect": self.redirect,
            "resolved": self.resolved,
            "connect": self.connect_past_landlock,
            "django": lambda *_: None,
            "fallback": lambda: asdict(fallback) if fallback else None,
        }

        run.on_server(self._allow_server)
        if fallback and (warm := run.stack.warm):
            for server in warm.servers.values():
                self._allow_server(server)
        routes.watchers.append(self._route_added)
        if self._blocks:
            names = [host.removeprefix("*") for host, _ in self._allowed if isinstance(host, str)]
            bypass_proxies_for(["localhost", "127.0.0.1", *names, *self.local_hosts])
        if self._blocks or seal or settings.unit_paths or self.local_hosts:
            self._start_intercepting(drivers=bool(seal or fallback or settings.unit_paths))
        # A seal holds children by itself, but cannot tell the databases of a bridged server apart.
        if self._blocks and (run.bridged or not seal):
            self._guard_children(checks=True)

    def answer_children(self, request: str, answer: Callable[..., Any]) -> None:
        """From now on, answer this request of Python children by calling `answer`."""
        self._answers[request] = answer
        self._guard_children(checks=False)

    def take_refusals(self) -> list[Refusal]:
        """The attempts that were blocked since the last call."""
        self.catch_up()
        return self.refusals.take()

    def catch_up(self) -> None:
        """Collect the attempts that were blocked in forked children, and those that Landlock refused."""
        self.refusals.catch_up()
        for program, host, port in self._landlock_log.take() if self._landlock_log else ():
            endpoint = Endpoint(canonical(host), port)
            if is_local(endpoint.host) and port not in listening_ports():
                self.refused_ports.add(port)  # It would have found nobody anyway.
                continue
            cause = f"{CONNECTION} {endpoint} was blocked by Landlock"
            self._record(blocked(cause, f"during {self.during}\nby {program}", self._port_remedy(endpoint)))

    def attempts_during(self, spans: list[Span]) -> list[str]:
        """Describe what the guard or the seal blocked during any of these spans of time."""
        return self.refusals.during(spans) + (self._seal.attempts_during(spans) if self._seal else [])

    def close(self) -> None:
        """Let everything through again."""
        routes.watchers.remove(self._route_added)
        self._hooks.close()
        self.refusals.close()
        if self._landlock_log:
            self._landlock_log.close()

    def check(self, kind: str, host: str, port: int | None) -> None:
        """Raise unless one of Python's sockets may do this."""
        __tracebackhide__ = True
        endpoint = Endpoint(host) if kind == SOCKET_FILE else Endpoint(canonical(host), port)
        stays_on_machine = kind == SOCKET_FILE or (kind == LOOK_UP and is_local(endpoint.host))
        if self.is_unit_test and not stays_on_machine and not self._is_plugins_own(endpoint):
            self._check_unit_test_rule(f"the network ({kind} {endpoint})")
        offline_error = no_such_name if kind == LOOK_UP else connection_refused
        if kind in (CONNECTION, SOCKET_FILE):
            self._check_server(f"{kind} {endpoint}", endpoint, None, offline_error)
        if not stays_on_machine:
            self._check_other_host(kind, endpoint, offline_error)

    def check_driver(self, call: DriverCall) -> None:
        """Raise unless the driver may connect where its arguments lead."""
        __tracebackhide__ = True
        self._check_unit_test_rule(f"a driver connection ({call.driver}.{call.path})")
        for endpoint, database in self._destinations(call):
            # With no seal, a C library asks the machine's resolver, which may know a real server.
            if self._seal and endpoint.host in self.local_hosts:
                continue
            what = f"{CONNECTION} {endpoint}" + (f", database {database}," if database else "")
            self._check_server(what, endpoint, database, call.error)
            if self._preexisting and not endpoint.host.startswith("/"):
                self._check_other_host(CONNECTION, endpoint, call.error)

    def cannot_wrap(self, driver: str, path: str, why: str) -> NoReturn:
        """Fail the driver's import, and whatever is running even if it swallows that."""
        raise self._record_unguarded_driver(driver, path, why) from None

    def connecting(self, sock: socket.socket, host: str, port: int) -> None:
        """Inside a seal, let a plugin reach its editor, and a worker its controller."""
        endpoint = Endpoint(canonical(host), port)
        if self._seal and port and is_local(endpoint.host):
            where = place(endpoint)
            if where not in self._server_places and where not in self._local_ports:
                is_plugin = self._is_plugins_own(endpoint) or callers.is_tool()
                self._seal.move_socket_outside(sock, port, is_plugin=is_plugin)

    def redirect(self, host: str, port: int | None, family: int) -> tuple[str, int | None] | None:
        """Where a stubbed partner's name, or one of `local_hosts`, really leads."""
        name = canonical(host)
        if port is None and (address := routes.address_of(name)):
            return address, None
        if port is not None and family == socket.AF_INET and (target := routes.target_of(name, port)):
            return target
        if name in self.local_hosts:
            return "::1" if family == socket.AF_INET6 else "127.0.0.1", port
        return None

    def resolved(self, name: str, addresses: list[str]) -> None:
        """Remember the addresses of a name that a rule mentions."""
        name = canonical(name)
        if self._is_listed(name, None) or any(name == host for host, _ in tuple(self.development.forbidden)):
            for address in map(canonical, addresses):
                self._names_of[address] = self._names_of.get(address, set()) | {name}

    def is_closed(self, port: int) -> bool:
        """Whether Landlock refuses every connection to the port."""
        return port in landlock.closed_ports

    def connect_past_landlock(self, descriptor: int, address: Any) -> int:
        """Connect a socket that `check` has allowed to a port that Landlock closes. Return 0 or an errno."""
        if self._parent and self._parent.is_closed(address[1]):
            return self._parent.connect_past_landlock(descriptor, address)
        if self._children and os.getpid() != self._process:  # A forked child has no such thread.
            return self._children.client.connect_past_landlock(descriptor, address)
        return landlock.connect_unrestricted(descriptor, tuple(address))

    def _start_intercepting(self, *, drivers: bool) -> None:
        if not self._sees_sockets:
            self._sees_sockets = True
            self._hooks.callback(intercept(self))
        if drivers and not self._sees_drivers:
            self._sees_drivers = True
            self._hooks.callback(DriverWatch(self._driver_paths(), self).close)

    def _driver_paths(self) -> dict[str, tuple[str, ...]]:
        return {driver: paths for driver, (paths, _) in self._clients.items()}

    def _guard_children(self, *, checks: bool) -> None:
        if not self._children:
            child_settings = {
                "checks": checks,
                "drivers": self._driver_paths(),
                "closed_ports": [*landlock.closed_ports],
            }
            folder = self._run.workspace.folder
            self._children = ChildListener(
                folder, self._answers, child_settings, lambda: not self._is_seamkits_own()
            )
            self._hooks.callback(self._children.close)

    def _check_for_child(
        self, check: Callable[..., None], stack: Any, *arguments: Any
    ) -> dict[str, Any] | None:
        """Run a check for a Python child, and return the error that the child is to raise, if any."""
        callers.child_stack.set(stack)
        try:
            check(*arguments)
        except RuleViolation as error:
            return {"text": str(error), "fails": True}
        except OSError as error:
            return {"text": error.strerror, "fails": False}
        return None

    def _check_childs_driver(self, driver: str, path: str, arguments: Any, keywords: Any, env: Any) -> None:
        client_variables.set(env)
        self.check_driver(DriverCall(driver, path, arguments, keywords, connection_refused))

    def _record_unguarded_driver(self, driver: str, path: str, why: str) -> Exception:
        error = unguarded_driver(driver, path, why)
        self.refusals.add(error.cause, Refusal(str(error), fails=True))
        return error

    def _allow_server(self, server: Server) -> None:
        endpoints = endpoints_of(server, self.known)
        # Replaced whole: other threads are reading them.
        self._services = self._services | endpoints
        self._server_places = self._server_places.union(
            *(places_in(url, self.known) for url in urls_of(server))
        )
        if self._blocks:
            bypass_proxies_for(host for host, _ in endpoints if ":" not in host)

    def _route_added(self, name: str) -> None:
        self._start_intercepting(drivers=False)
        bypass_proxies_for([name])

    def _destinations(self, call: DriverCall) -> Iterator[tuple[Endpoint, str | None]]:
        if reader := self._clients[call.driver][1]:
            for host, port, database in pkgutil.resolve_name(reader)(
                call.driver, call.arguments, call.keywords
            ):
                yield Endpoint(host) if host.startswith("/") else Endpoint(canonical(host), port), database

    def _check_unit_test_rule(self, what: str) -> None:
        __tracebackhide__ = True
        if self.is_unit_test and not callers.child_stack.get() and not callers.is_tooling():
            self._refuse(breach(what, self._evidence()), None)

    def _check_server(
        self, what: str, endpoint: Endpoint, database: str | None, offline_error: _ErrorFactory
    ) -> None:
        """Refuse a development address, or a server of this machine that is not the run's."""
        __tracebackhide__ = True
        where = place(endpoint, self.known)
        if where in self._local_ports:
            return
        places = {where, *(Endpoint(name, endpoint.port) for name in self._names_of.get(endpoint.host, ()))}
        if why := self._why_forbidden(places, database):
            if not self._is_seamkits_own():
                self._refuse(development_data(what, why, self._evidence()), offline_error)
        elif places & self._server_places:
            return
        elif (reason := self._why_not_the_runs_server(endpoint)) and not self._is_allowed_here(
            endpoint, where
        ):
            if not (self._is_seamkits_own() or self._is_plugins_own(endpoint)):
                error = blocked(f"{what} was blocked: {reason}", self._evidence(), self._port_remedy(where))
                self._refuse(error, offline_error)
        elif where == DEAD_END and self.development.has_dead_ends:
            self.refusals.note(f'{what} led nowhere: an export was read too early, so set start = "eager"')
        elif self._seal and endpoint.port is None and is_hidden(endpoint.host):
            self.refusals.note(f"{what} was blocked: the seal hides it")
        elif self._blocks and where.host == "localhost" and where.port in self._untried_ports:
            self._untried_ports.discard(where.port)
            self.refused_ports |= {where.port} - listening_ports()

    def _why_not_the_runs_server(self, endpoint: Endpoint) -> str | None:
        if self._preexisting and self._preexisting.has(endpoint):
            return "that server was running on this machine before the tests"
        if (
            endpoint.port in landlock.closed_ports
            and is_local(endpoint.host)
            and landlock.has_foreign_listener(endpoint.port)
        ):
            return "the tests did not start the server that listens there"
        return None

    def _port_remedy(self, endpoint: Endpoint) -> str:
        where = place(endpoint)
        if where.port is None:
            if self._preexisting and where.host in self._preexisting.engines:
                return "To let tests use Docker or Podman, set allow_docker = true."
            return (
                "Let the application take its address from an export, or bridge the service to that server."
            )
        advice = local_port_advice(where.port, self._run, self.known) if where.host == "localhost" else None
        return advice or f'To let tests use it, add "{where}" to egress_allow.'

    def _why_forbidden(self, places: set[Endpoint], database: str | None) -> str | None:
        """Where this development address was found, or None if the connection does not lead to one."""
        found = [address for where in places for address in self.development.forbidden.get(where, ())]
        found = [address for address in found if not (address.is_web and self.is_live_test)]
        if not found:
            return None
        leases = [
            lease.url
            for lease in tuple(self._run.leases.values())
            if places & set(places_in(lease.url, self.known))
        ]
        if leases or places & self._server_places:
            # The server is also the lease's, and only the database tells the two apart.
            is_leased = database is None or database in map(database_in, leases)
            reasons = (address.why for address in found if address.database == database)
            return None if is_leased else next(reasons, None)
        # What listens on a private loopback is the run's own.
        if self._seal and any(host == "localhost" and port in listening_ports() for host, port in places):
            return None
        return found[0].why

    def _is_allowed_here(self, endpoint: Endpoint, where: Endpoint) -> bool:
        spellings = (endpoint.host, "localhost", "127.0.0.1", "::1")
        return where.port is not None and any(self._is_listed(host, where.port) for host in spellings)

    def _check_other_host(self, kind: str, endpoint: Endpoint, offline_error: _ErrorFactory) -> None:
        """Refuse a host other than this machine, or a proxy, unless it is allowed."""
        __tracebackhide__ = True
        if not self._blocks or self.is_live_test:
            return
        port = None if kind == LOOK_UP else endpoint.port
        if any(
            self._is_listed(host, port) for host in (endpoint.host, *self._names_of.get(endpoint.host, ()))
        ):
            return
        self._proxies.update(known_proxies())
        variable = self._proxies.get(place(endpoint)) if kind == CONNECTION else None
        if (variable or not is_local(endpoint.host)) and not callers.is_tooling():
            if self._seal and self._seal.is_open(Endpoint(endpoint.host, port)):
                return
            cause = f"{self._describe_attempt(kind, endpoint)} was blocked"
            self._refuse(blocked(cause, self._evidence(), self._remedy), offline_error)

    def _describe_attempt(self, kind: str, endpoint: Endpoint) -> str:
        if variable := self._proxies.get(place(endpoint)):
            host = callers.requested_host()
            connection = f"connection to {host}" if host else "connection"
            return f"{connection} through the proxy {endpoint} ({variable})"
        return f"{kind} {endpoint}"

    def _is_listed(self, host: str, port: int | None) -> bool:
        """Whether the address is a service's or in `egress_allow`. With no port, any port of the host
        counts.
        """
        address = address_of(host)
        for listed, listed_port in (*self._services, *self._allowed):
            if isinstance(listed, str):
                has_host = name_matches(listed, host)
            else:
                has_host = address is not None and address in listed
            if has_host and (port is None or listed_port in (None, port)):
                return True
        return False

    def _is_seamkits_own(self) -> bool:
        own = (*self._run.services.values(), *tuple(self._run.leases.values()))
        modules = {type(owner).__module__ for owner in own}
        return callers.is_tooling() or callers.is_seamkit(self._drivers, modules)

    def _is_plugins_own(self, endpoint: Endpoint) -> bool:
        """Whether a pytest plugin is connecting to loopback, as to an editor. A database's port never
        counts.
        """
        return (
            is_local(endpoint.host)
            and endpoint.port not in self.known.ports
            and callers.is_plugin(self._plugin_modules, self._drivers, self._run.project.root)
        )

    def _evidence(self) -> str:
        return f"during {self.during}\nat {callers.calling_line(self._run.project.root)}"

    def _record(self, error: RuleViolation) -> None:
        self.refusals.add(error.cause, Refusal(str(error), fails=self._settings.on_blocked == "fail"))

    def _refuse(self, error: RuleViolation, offline_error: _ErrorFactory | None) -> NoReturn:
        """Record the attempt and raise. Under `on_blocked = "warn"`, raise what being offline would raise."""
        __tracebackhide__ = True
        offline_error = offline_error if self._settings.on_blocked == "warn" else None
        self.refusals.add(error.cause, Refusal(str(error), fails=offline_error is None))
        raise offline_error(str(error)) if offline_error else error


def _native_clients(
    known: KnownTypes, *, with_unknown_destinations: bool
) -> dict[str, tuple[tuple[str, ...], str]]:
    """Map each C driver to its functions that connect, and to the function that reads their destinations."""
    clients: dict[str, tuple[tuple[str, ...], str]] = dict(_OTHER_CLIENTS)
    for traits in reversed(known.traits.values()):
        if with_unknown_destinations or traits.native_destinations:
            clients |= {
                name: (paths, traits.native_destinations) for name, paths in traits.native_clients.items()
            }
    return clients


def leave_parents_guard() -> ParentGuard | None:
    """Stop asking the parent process's guard about each attempt. Return its client, if there is one."""
    if in_child := sys.modules.get("_seamkit.egress.in_child"):
        in_child.stop()
    return ParentGuard(os.environ[VARIABLE]) if VARIABLE in os.environ else None


class ChildListener:
    """Makes Python children start with `in_child.py`, and answers their requests with `answers`.

    `child_settings` reach each child through the environment. `is_wanted` says whether the child that is
    being started should be guarded even though it is given variables of its own.
    """

    def __init__(
        self,
        folder: Path,
        answers: dict[str, Callable[..., Any]],
        child_settings: dict[str, Any],
        is_wanted: Callable[[], bool],
    ) -> None:
        self._answers = answers
        self._token = secrets.token_hex(16)
        self._undo = ExitStack()
        path = folder / "guard.sock"
        try:
            self._socket = sockets.listening(str(path))
        except OSError as error:
            raise cannot_listen(path, error) from None
        self._socket.settimeout(None)
        path.chmod(0o666)  # A child may run as another user. The token keeps strangers out.
        in_background("children", self._accept)
        variables = {VARIABLE: json.dumps({"socket": str(path), "token": self._token, **child_settings})}
        #: The client with which a forked child of this process asks.
        self.client = ParentGuard(variables[VARIABLE])
        changes = variables | with_child_site(os.environ)
        self._undo.callback(set_variables, {name: os.environ.get(name) for name in changes})
        set_variables(changes)
        self._undo.callback(pass_on_to_children(variables, is_wanted))

    def close(self) -> None:
        """Answer no more, and take the variables away."""
        self._undo.close()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _accept(self) -> None:
        with suppress(OSError, RuntimeError):  # Python starts no thread while it exits.
            while True:
                in_background("child", partial(self._answer, sockets.accept(self._socket)))

    def _answer(self, connection: Any) -> None:
        with closing(connection), ExitStack() as stack:
            connection.settimeout(None)
            descriptors = socket.recv_fds(connection, 1, 1)[1]
            for descriptor in descriptors:
                stack.callback(os.close, descriptor)
            token, request, arguments = json.loads(b"".join(iter(lambda: connection.recv(1 << 16), b"")))
            if secrets.compare_digest(token, self._token):
                connection.sendall(json.dumps(self._answers[request](*descriptors, *arguments)).encode())
