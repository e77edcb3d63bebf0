"""`Run`: one process's view of a run, with the servers that it uses and its own leases on them.

`Run.lease(key)` is the way in. It finds the service's server with `Run.server`, and then has the service
make a lease on it. Which process starts the server depends on the run:

- With no seal, the run's first process starts every server in its `Stack`. Its children, such as xdist
  workers, ask it over a unix socket (`self.server_source`).
- In a sealed run, the supervisor starts containers and probes bridges. For a native server it
  only downloads the programs, and tells the sealed process that asked to start the server itself.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

from seamkit.config.project import Project
from seamkit.config.validation import invalid, suggest
from seamkit.core.clock import monotonic
from seamkit.core.environment import Event
from seamkit.core.errors import SeamkitError, TeardownError, describe
from seamkit.core.leaks import LEAK_COUNTER, LeakDetected, LeakWatch
from seamkit.core.schedule import Schedule, closure
from seamkit.core.tasks import in_background
from seamkit.core.terminal import showing_progress
from seamkit.network import doorway, ipc
from seamkit.network.entrance import Entrance
from seamkit.providers.inspection import why_it_died
from seamkit.providers.placement import Site, bridged_server
from seamkit.providers.workspace import Workspace
from seamkit.runtime.catalog import dependency_graph, import_drivers, import_lease, load_services
from seamkit.runtime.sharing import StackClient, StackListener
from seamkit.runtime.stack import Stack, WarmStack
from seamkit.spi import Lease, LeaseRequest, Owner, Server, Service
from seamkit.spi.lease import Dependency
from seamkit.spi.server import variable_name

_CLOSE_SECONDS = 60.0

# A server that hangs must not cost every later test a whole timeout, so one probe serves many tests.
_FIRST_WAIT, _LATER_WAIT = 5.0, 0.25


class Run:
    """Nothing is started until it is asked for. A failure is remembered, and raised to each later asker."""

    def __init__(self, project: Project, *, is_worker: bool = False, terminal: int = 2) -> None:
        self.project = project
        self.is_worker = is_worker
        self.services = load_services(project)
        self.graph = dependency_graph(self.services)
        self.bridged = {
            key: server for key, service in self.services.items() if (server := bridged_server(service))
        }
        for key in self.bridged:
            if self.services[key].dedicated:
                raise invalid(
                    f"{key} is dedicated, which cannot be bridged: its reset wipes the whole server, "
                    f"and the one that {variable_name(key, 'URL')} names is not seamkit's",
                    f'Unset {variable_name(key, "URL")}, or choose server = "shared" where the type has it.',
                )
        #: The process to ask for servers: the supervisor or the controller. None where there is neither.
        self.server_source = StackClient.inherited(project.root)
        #: Whether this process is inside its run's seal. It then starts native servers itself.
        self._is_sealed = bool(
            self.server_source and ipc.is_inside() and ipc.ask("run")[0] == self.server_source.run
        )
        self.owner = Owner.current(self.server_source.run if self.server_source else None)
        self.workspace = Workspace(project.settings.state, self.owner)
        self.site = Site(self.workspace, terminal)
        self.stack = Stack(project, self.services, self.bridged, self.site, is_sealed=self._is_sealed)
        #: The servers that this process has used or passed on. A dedicated one is its own, else the first.
        self.servers: dict[str, Server] = {}
        self.leases: dict[str, Lease] = {}
        self.counters: Counter[str] = Counter()
        self.leaks: list[str] = []
        self._lock = threading.RLock()
        #: By key, or by `<key>@<worker>` for a dedicated server.
        self._servers_by_name: dict[str, Server] = {}
        self._leasing = Schedule(self.graph, self._make_lease)
        self._entrances: dict[str, Entrance] = {}
        self._outages: dict[str, Outage] = {}
        #: The services for which the servers are to outlive the run.
        self._keys_to_keep: set[str] = set()
        self._server_callbacks: list[Callable[[Server], None]] = []
        self._listener: StackListener | None = None
        self._leak_watch = LeakWatch()
        self._closed = False

    @property
    def events(self) -> list[Event]:
        """The timeline of the servers that this process started."""
        return self.stack.environment.events

    @property
    def serves_every_test(self) -> bool:
        """Whether any test, whichever is selected, will need all the services."""
        return self.project.settings.reset == "every_test" and not self.project.settings.unit_paths

    def service(self, key: str) -> Service[Any]:
        """The service of this key, or an error that suggests one."""
        if key not in self.services:
            raise invalid(f"there is no service {key!r}. {suggest(key, self.services)}")
        return self.services[key]

    def notice(self, text: str) -> None:
        """Tell the user at the end of the run, once, of something that failed nothing."""
        self.stack.notice(text)

    def on_server(self, callback: Callable[[Server], None]) -> None:
        """Call `callback` with each server before it is used: at once for those known already."""
        self._server_callbacks.append(callback)
        for server in (self.bridged | self._servers_by_name).values():
            callback(server)

    def prefetch(self, keys: Iterable[str]) -> None:
        """Begin starting these servers, without waiting."""
        # A JVM takes longest, and can start while the other drivers are imported.
        for key in sorted(keys, key=lambda key: not self.service(key).jvm):
            self._import_drivers(key)
            in_background(f"find-{key}", partial(self.server, key))

    def server(self, key: str) -> Server:
        """The service's server, started if need be. A dedicated one is this process's."""
        self.service(key)
        # Dedicated dependencies are left out, since each worker has its own. The leases keep that order.
        needed = [other for other in self.graph[key] if not self.services[other].dedicated]
        self.prefetch(other for other in needed if other not in self._servers_by_name)
        for other in needed:
            self.server(other)
        return self._find(key, self.owner.worker)

    def origin(self, key: str) -> Server:
        """`Stack.origin`, in the process that chooses providers. A sealed one cannot see Docker."""
        asked = self.server_source and self.server_source.ask(key=key, action="origin")
        return asked or self.stack.origin(self.services[key])

    def keep_running(self, key: str) -> None:
        """Let the service's server outlive the run, in whichever process owns it."""
        self._keys_to_keep.add(key)
        if self.server_source:
            self.server_source.ask(key=key, action="keep")

    def answer(
        self,
        key: str,
        worker: str | None = None,
        action: Literal["find", "find_for_sealed", "restart", "keep", "origin"] = "find",
    ) -> Server | None:
        """Serve another process's request about a server. A dedicated server is that of `worker`."""
        self.service(key)
        worker = worker or self.owner.worker
        match action:
            case "keep":
                self.keep_running(key)
                return None
            case "origin":
                return self.origin(key)
            case "restart":
                return self._restart(key, worker)
            case "find_for_sealed":
                return self._find_for_sealed(key, worker)
        return self._find(key, worker)

    def make_leases(self, keys: Iterable[str]) -> None:
        """Make these leases in parallel. Failures are kept for `lease` to raise."""
        starts = self._leasing.starts
        if missing := [key for key in keys if key not in starts or not starts[key].done()]:
            self.prefetch(missing)
            for key in missing:
                import_lease(self.services[key])
            with self._leak_watch.watching():
                wait([self._leasing.start(key) for key in missing])

    def lease(self, key: str) -> Lease:
        """This process's lease on the service, made if need be."""
        if outage := self._outages.get(key):
            if not outage.is_over():
                raise outage.error.with_traceback(None)
            del self._outages[key]
            if key not in self.leases:
                self._leasing.starts.pop(key, None)  # the outage is why it could not be made
        self.make_leases([key])
        if error := self._leasing.start(key).exception():
            raise error.with_traceback(None)
        return self.leases[key]

    def retry_lease(self, key: str) -> None:
        """Try again to make a lease that failed. If it fails again, `lease` still raises the first error."""
        starts = self._leasing.starts
        failed = {name: starts.pop(name) for name in list(starts) if key in closure(self.graph, [name])}
        self.make_leases([key])
        if key not in self.leases:
            starts.update(failed)

    def diagnose(self, key: str) -> SeamkitError | None:
        """Probe a server after an error. If it has died, return the error that `lease` now raises."""
        service = self.services[key]
        if key not in self._outages and service.has_server:
            if not (outage := Outage.find(service, self.servers[key])):
                return None
            self._outages[key] = outage
        return self._outages[key].error if key in self._outages else None

    def share(self) -> dict[str, str]:
        """Begin to answer child processes, and return the variables by which they find this run."""
        if self.server_source and not self._is_sealed:
            return self.server_source.variables()
        with self._lock:
            self._listener = self._listener or StackListener(
                self.workspace.folder / "stack.sock", self.answer
            )
        root, path = str(self.project.root), str(self._listener.path)
        return StackClient(root, self.owner.run, path, str(self._run_folder())).variables()

    def close(self) -> None:
        """Close leases, then servers. Raises `TeardownError` once all was tried; fills in `leaks`."""
        if self._keys_to_keep and not self._closed:
            keeps_taken = self.stack.keep_taken(self._keys_to_keep)
            if self.leave_running() or keeps_taken:
                self.notice("seamkit: the servers stay up until `seamkit down`")
        if self._closed:
            return
        self._closed = True
        errors = self._close_leases()
        if self._listener:
            self._listener.close()
        leaks: list[str] = []
        for step in (self.stack.close, lambda: leaks.extend(self.workspace.close())):
            try:
                step()
            except Exception as error:
                errors.append(error)
        self._leak_watch.excuse(self.workspace.stopped_by_janitor)
        leaks += self._leak_watch.survivors()
        self.leaks += leaks
        self.counters[LEAK_COUNTER] += len(leaks)
        if errors:
            raise TeardownError(errors)

    def leave_running(self) -> dict[str, Server]:
        """Close the leases, and turn the servers that this process started into a warm stack."""
        errors = self._close_leases()
        kept, self._keys_to_keep = self._keys_to_keep, set()
        names = [
            name
            for name, server in self._servers_by_name.items()
            if self.stack.has(name) and self.services[server.key].has_server
            if not (server.shared or server.keeper)
            # A dedicated server may have no password, so the machine gets only one that was asked for.
            if server.key in kept or not self.services[server.key].dedicated
        ]
        own = self.stack.leave_running(names) if names else {}
        if own:
            WarmStack.save(self.project, self.workspace, [(self.services[key], own[key]) for key in own])
            self.workspace.keep()
            self._closed = True
        if errors:
            raise TeardownError(errors)
        return own

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _find(self, key: str, worker: str) -> Server:
        """The server of a service and a worker: from `server_source`, or else from our own stack."""
        name = f"{key}@{worker}" if self.services[key].dedicated else key
        if name not in self._servers_by_name:
            self._import_drivers(key)
            server = (not self.stack.has(name) and self._ask_source(key, worker)) or self.stack.server(name)
            if self.services[key].has_server:
                for callback in self._server_callbacks:
                    callback(server)
            if worker == self.owner.worker or key not in self.servers:
                self.servers[key] = server
            self._servers_by_name[name] = server
        return self._servers_by_name[name]

    def _find_for_sealed(self, key: str, worker: str) -> Server | None:
        """The server for a sealed process. None tells that process to start a native server itself."""
        service = self.services[key]
        if self._is_sealed and service.dedicated:  # This is the controller, which passes the request on.
            assert self.server_source
            return self.server_source.ask(key=key, worker=worker, action="find_for_sealed")
        # Only `_find` can tell of a shared server that `server_source` has, or of any in the runner.
        is_ours_to_start = not self.server_source or (service.dedicated and not ipc.in_runner())
        if is_ours_to_start and self.stack.take_warm(f"{key}@{worker}", for_seal=True):
            return self._find(key, worker)
        if is_ours_to_start and self.stack.needs_native_server(service):
            self.stack.install_native(service)
            return None
        return self._find(key, worker)

    def _ask_source(self, key: str, worker: str) -> Server | None:
        """The server that `server_source` gives, or None if this process is to start it."""
        if not self.server_source:
            return None
        if not self._is_sealed:
            return self.server_source.ask(key=key, worker=worker)
        server = self.server_source.ask(key=key, worker=worker, action="find_for_sealed")
        if server and (server.shared or server.keeper):
            # Lead the seal's relay straight to a warm stack's socket, which saves a second relay.
            for port in server.loopback_ports:
                name = doorway.socket_name(port, worker if server.keeper else "")
                for path in self.project.settings.state.glob(f"*/{name}"):
                    ipc.ask("serves", port, str(path))
        return server

    def _restart(self, key: str, worker: str) -> Server:
        if self.server_source and not self.stack.has(f"{key}@{worker}"):
            server = self.server_source.ask(key=key, worker=worker, action="restart")
            assert server
            return server
        return self.stack.restart(f"{key}@{worker}")

    def _import_drivers(self, key: str) -> None:
        with self._lock:
            for needed in closure(self.graph, [key]):
                import_drivers(self.services[needed])

    def _make_lease(self, key: str) -> Lease:
        service = self.services[key]
        request = self._lease_request(service)
        try:
            self.leases[key] = service.lease(request)
        except Exception as error:
            request.entrance.close()
            if isinstance(error, SeamkitError):
                raise
            cause = f"cannot make a private slice of {key}: {describe(error)}"
            raise self.diagnose(key) or SeamkitError(
                f"INTEGRATION.{service.code}.LEASE_FAILED", cause
            ) from error
        self._entrances[key] = request.entrance
        return self.leases[key]

    def _lease_request(self, service: Service[Any]) -> LeaseRequest:
        """All that the service needs to make this process's lease."""
        key, config = service.key, service.config
        server = self.server(key)
        upstream = [self.leases[other].env for other in sorted(closure(self.graph, [key]) - {key})]
        return LeaseRequest(
            server,
            self.owner,
            config.export,
            {name: value for exports in upstream for name, value in exports.items()},
            self.workspace,
            dependencies={
                other: Dependency(self.leases[other], self.services[other].reset_disturbs_clients)
                for other in self.graph[key]
            },
            entrance=Entrance(
                key,
                config.local_port,
                config.faults,
                service.traits.socket_files,
                folder=self.workspace.folder if config.local_port else None,
                track=self.workspace.track_placeholder,
            ),
            run_folder=self._run_folder() if service.dedicated else None,
            restart=partial(self._restart, key, self.owner.worker) if service.dedicated else None,
            notice=self.notice,
            progress=partial(showing_progress, self.site.terminal),
            alone=service.dedicated
            or (not (self.is_worker or server.shared) and self._is_first_to_lease(key)),
            is_seam=any(seam.service == key for seam in self.project.settings.seams),
        )

    def _run_folder(self) -> Path:
        """The folder that all processes of the run share."""
        if not self.server_source:
            return self.workspace.folder
        return Path(self.server_source.folder or Path(self.server_source.socket).parent)

    def _is_first_to_lease(self, key: str) -> bool:
        """Whether no other process has leased the service, as one may under `seamkit run`."""
        try:
            (self._run_folder() / f"{key}.leased").touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def _close_leases(self) -> list[BaseException]:
        """Close the leases, dependents first, and return the errors."""
        errors: list[BaseException] = []
        leases, self.leases = self.leases, {}

        def close(key: str) -> None:
            closing = in_background(f"close-{key}", leases[key].close)
            try:
                closing.result(0 if key in self._outages else _CLOSE_SECONDS)
            finally:
                self._entrances.pop(key).close()

        for key, closed in self._leasing.stop(leases, close, _CLOSE_SECONDS):
            if (error := closed.exception()) and not self.diagnose(key):
                code = f"INTEGRATION.{self.services[key].code}.STOP_FAILED"
                errors.append(SeamkitError(code, f"cannot remove the lease on {key}: {describe(error)}"))
        # A keeper replaces the servers of a worker from which it has not heard this.
        for keeper in set() if errors else {server.keeper for server in list(self.servers.values())}:
            if keeper:
                with suppress(OSError):
                    ipc.ask("ended_in_order", self.owner.worker, to=keeper)
        return errors


@dataclass
class Outage:
    """A server that failed a probe. It is over once the server answers again."""

    service: Service[Any]
    server: Server
    error: SeamkitError
    _probe: Future[str] | None = None
    _wait_until: float = 0.0

    @classmethod
    def find(cls, service: Service[Any], server: Server) -> "Outage | None":
        """Probe the server, and return an outage if it does not answer."""
        try:
            service.probe(server)
        except Exception as failure:
            error = SeamkitError(
                f"INTEGRATION.{service.code}.SERVER_DIED",
                f"the server of {service.key} stopped answering during the run",
                f"{why_it_died(server)}\n{describe(failure)}",
                "Look for what ended it: a test, the out-of-memory killer, or a full disk.",
            )
            return cls(service, server, error)
        return None

    def is_over(self) -> bool:
        """Probe again, without waiting long."""
        if self._probe is None or (self._probe.done() and self._probe.exception()):
            self._probe = in_background("probe", partial(self.service.probe, self.server))
            self._wait_until = monotonic() + _FIRST_WAIT
        wait([self._probe], max(_LATER_WAIT, self._wait_until - monotonic()))
        return self._probe.done() and not self._probe.exception()


@dataclass
class RunEnding:
    """What a process reports when its part of a run is over.

    Workers and the supervisor send it to the pytest process that prints the summary. It holds JSON values
    only, so `vars(ending)` can be sent, and `RunEnding(**sent)` rebuilds it.
    """

    #: The steps of the teardown that failed.
    errors: list[str]
    leaks: list[str]
    notices: list[str]
    #: The servers' timeline, each `Event` as a table.
    events: list[dict[str, Any]]

    @classmethod
    def of(cls, run: Run, errors: list[str]) -> "RunEnding":
        """What `run` has to report, with the `errors` that closing it gave."""
        return cls(errors, run.leaks, run.stack.notices, [asdict(event) for event in run.events])

    def add_to(self, run: Run) -> None:
        """Take another process's leaks, notices and events into this process's run."""
        run.leaks += self.leaks
        run.events.extend(Event(**fields) for fields in self.events)
        for notice in self.notices:
            run.notice(notice)

    def is_failure(self, *, strict_leaks: bool) -> bool:
        """Whether it fails a run whose tests have all passed."""
        return bool(self.errors or (self.leaks and strict_leaks))

    def lines(self) -> list[str]:
        """The text to print where there is no pytest summary."""
        leaks = [str(LeakDetected(self.leaks))] if self.leaks else []
        return [*self.notices, *self.errors, *leaks]


def close_run(run: Run) -> list[str]:
    """Close the leases and stop the servers, and give the text of each step that failed."""
    try:
        run.close()
    except TeardownError as failure:
        return [str(error) for error in failure.errors]
    return []
