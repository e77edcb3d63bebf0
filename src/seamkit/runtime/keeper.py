"""The keeper: a process that `seamkit up` leaves running, and that lends dedicated servers to workers.

A worker holds a server for as long as its connection to the keeper lasts, so a killed run holds nothing.
Nobody can reach a server that is not taken. A native one is in the keeper's network namespace, which has no
way out, and a container's relay is stopped. When a server comes back, the keeper replaces it with a new one,
unless the run ended in order and `Service.prepare_reuse` proves the server as good as new.

Servers are named `<key>@<number>`. Those with one number can reach each other, so they serve one worker.
"""

import copy
import resource
import socket
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from seamkit.core.errors import SeamkitError
from seamkit.core.fixture import Context, HealthPolicy
from seamkit.core.tasks import in_background
from seamkit.network import doorway, ipc, sockets
from seamkit.network.ipc import IncomingRequest
from seamkit.network.relay import Relay
from seamkit.network.tap import SpareTaps, sockets_of
from seamkit.providers.compose.project import ComposeProject
from seamkit.providers.compose.server import ComposeServer
from seamkit.providers.native.confinement import Confinement
from seamkit.providers.native.server import NativeServer
from seamkit.providers.placement import Placement, ServerFixture
from seamkit.runtime.run import Run
from seamkit.runtime.sharing import cannot_listen
from seamkit.runtime.stack import WarmStack, fingerprint
from seamkit.spi import Server, Service

_PORTS_FOR_A_SERVER = 16
# Each relayed connection takes two.
_DESCRIPTORS_WANTED = 8192
#: How long a server that was ready has to answer again.
_STILL_ANSWERS = HealthPolicy(0.01, 10.0, backoff=1.2, max_interval=0.2)


class ReservedPorts(Confinement):
    """The ports of one native server and its replacements. Make it before the keeper leaves the machine.

    They are held on the machine, so that a run finds each free to stand for the server.
    """

    def __init__(self) -> None:
        super().__init__(is_sealed=True, is_wanted=True)
        holders = (sockets.bound(("127.0.0.1", 0)) for _ in range(_PORTS_FOR_A_SERVER))
        self._ports = cycle(list(map(self._hold, holders)))

    def take_port(self) -> int:
        """The next port in turn."""
        return next(self._ports)

    def take_local_port(self, port: int) -> bool:
        """Never: on the machine that port may lead to a development server."""
        return False


class Keeper:
    """Keeps the servers of these names. Those with `ports` and `taps` are native, the others containers."""

    def __init__(
        self, run: Run, names: Sequence[str], ports: dict[str, ReservedPorts], taps: dict[str, SpareTaps]
    ) -> None:
        self._run = run
        self._ports = ports
        self._taps = taps
        self._compose = ComposeProject(run.workspace)
        self._socket = run.workspace.folder / "keeper.sock"
        self._lock = threading.Lock()
        self._records: dict[str, tuple[Server, str]] = {}
        self._slots = {
            name: _Slot(
                run.services[name.partition("@")[0]], partial(self._place, name), partial(self._note, name)
            )
            for name in names
        }

    def start(self) -> None:
        """Wait until every server answers, and begin to serve requests."""
        allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(allowed, min(most, _DESCRIPTORS_WANTED)), most))
        for slot in self._slots.values():
            slot.ready.result()
        try:
            listener = sockets.bound(str(self._socket))
        except OSError as error:
            raise cannot_listen(self._socket, error) from None
        self._socket.chmod(0o600)
        answers: dict[str, Callable[..., object]] = {
            "take": self._take,
            "state": lambda _, name: self._slots[name].state(),
            "offer": lambda request, name, keep: self._slots[name].offer(request, keep=keep),
            "restart": lambda _, name: self._restart(name),
            "ended_in_order": self._ended_in_order,
            "sockets": lambda _, pid: sockets_of(pid),
            "tap": self._lend_tap,
        }
        ipc.serve_requests(socket.socket(fileno=listener.detach()), answers)

    def _place(self, name: str, service: Service[Any]) -> Placement:
        if name in self._ports:
            return NativeServer(service, self._run.site, self._ports[name])
        profile = service.compose_profile()
        assert profile
        return ComposeServer(service, profile, self._compose, is_lent=True)

    def _note(self, name: str, server: Server, settings: str) -> None:
        """Write a server into the record, in which runs and commands look for it."""
        with self._lock:
            self._records[name] = replace(server, keeper=str(self._socket)), settings
            WarmStack.write(self._run.project, self._run.workspace, self._records)

    def _take(self, request: IncomingRequest, name: str, worker: str) -> dict[str, Any] | None:
        """Lend a server until the request ends. None if another worker has it, or one with its number."""
        slot, number = self._slots[name], name.partition("@")[2]
        with self._lock:
            holders = {other.worker for key, other in self._slots.items() if key.endswith(f"@{number}")}
            if slot.worker or holders - {None, worker}:
                return None
            slot.worker = worker
        request.undo.callback(slot.take_back)
        slot.lend(self._socket.parent, worker)
        return asdict(self._records[name][0])

    def _lend_tap(self, request: IncomingRequest, family: int, program: str, pid: int) -> None:
        """Hand back the tap of the server with this process id, set to the packets that `program` chooses."""
        [name] = (name for name, (server, _) in list(self._records.items()) if server.pid == pid)
        sockets.attach_filter(self._taps[name][family], bytes.fromhex(program))
        request.handed_back.append(self._taps[name][family].fileno())

    def _restart(self, name: str) -> dict[str, Any]:
        self._slots[name].restart()
        return asdict(self._records[name][0])

    def _ended_in_order(self, _: IncomingRequest, worker: str) -> None:
        for slot in self._slots.values():
            if slot.worker == worker:
                slot.has_ended_in_order = True


class _Slot:
    """The place of one server, which is replaced from time to time. `note` is told of each change."""

    def __init__(
        self,
        service: Service[Any],
        place: Callable[[Service[Any]], Placement],
        note: Callable[[Server, str], None],
    ) -> None:
        #: The worker that has taken the server.
        self.worker: str | None = None
        self.has_ended_in_order = False
        self._service = service
        self._place = place
        self._note = note
        self._is_kept = False
        self._fixture = ServerFixture(service, place)
        self._settings = ""
        self._make_new: Callable[[], bool] | None = None
        #: What leads to the server while it is taken.
        self._ways = ExitStack()
        #: Done once the server is clean, and raises if it could not be started.
        self.ready: Future[None] = in_background("start", self._start)

    def state(self) -> str:
        """Say "taken", or else wait until the server is ready and say "free" or "dead"."""
        if self.worker:
            return "taken"
        with suppress(Exception):
            self.ready.result()
            self._fixture.placement.check_running()
            return "free"
        return "dead"

    def lend(self, folder: Path, worker: str) -> None:
        """Wait until the server is clean, see that it answers, and open the ways to it."""
        try:
            self.ready.result()
            self._fixture.placement.set_reachable(True)
            self._fixture.probe_again(Context(), _STILL_ANSWERS)
        except Exception as error:
            cause = error.cause if isinstance(error, SeamkitError) else str(error)
            raise OSError(None, cause.rpartition("provider: ")[2]) from None
        server = self._fixture.server
        if server.provider == "native":
            for port in server.loopback_ports:
                self._ways.enter_context(
                    doorway.handing_out(folder / doorway.socket_name(port, worker), port)
                )
            # A server that is told to connect to itself, as by `dblink`, is given its `local_port`.
            for name, local_port in self._service.local_ports().items():
                port = urlsplit(server.variables[name if name == "URL" else f"{name}_URL"]).port or 0
                self._relay(sockets.listening(("127.0.0.1", local_port)), port)

    def offer(self, request: IncomingRequest, *, keep: bool) -> None:
        """Relay the listeners that came with the request. A server to `keep` never comes back."""
        self._is_kept = keep
        for listener in request.received:
            self._relay(listener.dup(), listener.getsockname()[1])

    def restart(self) -> None:
        """Kill the server, and start it again on what it had stored."""
        self._fixture.restart(Context())
        self._note(self._fixture.server, self._settings)

    def take_back(self) -> None:
        """Close the ways to the server, and begin to make it ready for the next worker."""
        if not self._is_kept:
            self._ways.close()
            self.ready = in_background("renew", partial(self._renew, may_reuse=self.has_ended_in_order))
            self.has_ended_in_order = False
            self.worker = None

    def _relay(self, listener: socket.SocketType, port: int) -> None:
        self._ways.callback(Relay(listener, partial(sockets.connect, ("127.0.0.1", port))).close)

    def _renew(self, *, may_reuse: bool) -> None:
        with suppress(Exception):  # then nothing is proved
            if may_reuse and self._make_new and self._make_new():
                self._fixture.placement.set_reachable(False)
                return
        self._fixture.placement.discard()
        self._start()

    def _start(self) -> None:
        service = copy.copy(self._service)
        self._fixture = fixture = ServerFixture(service, self._place)
        self._make_new = None
        try:
            fixture.start(Context())
            fixture.probe_again(Context())
            self._make_new = service.prepare_reuse(fixture.server)
            fixture.placement.set_reachable(False)
        except BaseException:
            fixture.placement.stop()
            raise
        self._settings = fingerprint(service, fixture.server.provider)
        self._note(fixture.server, self._settings)
