"""Shows that nobody has sent anything to a server, without asking the server.

A native server inside the seal can be reached only through the seal's loopback. A "tap" is a raw socket to
which the kernel copies the first bytes of each packet that goes to or from the server's ports. A warm
dedicated server is in its keeper's namespace, so it gets a second tap there. Any other server, such as a
container, has ways in that no tap sees, so it is asked after every test.
"""

import socket
import struct
from collections.abc import Callable, Collection
from contextlib import ExitStack, closing, suppress
from socket import SocketType
from typing import Literal, NamedTuple, TypeVar

from seamkit.core.clock import monotonic
from seamkit.network import ipc, sockets

T = TypeVar("T")
#: By address family.
SpareTaps = dict[int, SocketType]
#: Seconds after which the server is asked all the same, because it may change its data by itself.
_LONGEST_TRUST = 1.0
#: The idle tests after which a tap is opened. That takes as long as asking a few times.
_WORTHWHILE = 5
_FIN, _SYN, _RST, _PUSH = 1, 2, 4, 8
_SO_MEMINFO = 55
_SKIP_IPV4_HEADER, _SKIP_NOTHING, _LOAD_BYTE, _LOAD_PORT = 0xB1, 0x01, 0x50, 0x48
_IF_ANY_BIT, _IF_EQUAL, _RETURN = 0x45, 0x15, 0x06
#: Stands for the ports of the packets that did not fit into the queue.
_LOST = 0
#: Added to a client's port in the keeper's namespace, where the same number may be another client's.
_AT_KEEPER = 1 << 16
#: A type that opens connections only to ask its server puts their client ports here.
brief_connections: set[int] = set()


class ServerSockets(NamedTuple):
    """What a tap must know of a server's sockets."""

    #: The ports at which it listens. There are none for a server that has a socket file too.
    ports: list[int]
    families: list[int]
    #: The client ports of its connections to itself.
    inner_ports: list[int]


class Tap:
    """Watches one server. Until it is open, it proves nothing, and `activity` always asks."""

    def __init__(self, local_port: int | None = None) -> None:
        self._local_port = local_port
        self._keeper: str | None = None
        #: The client ports of the connections that have begun in the keeper's namespace during a question.
        self._begun_at_keeper: set[int] = set()
        self._keepers_sockets: list[SocketType] = []
        self._sockets: list[SocketType] = []
        self._server_ports: set[int] = set()
        #: The client ports of `brief_connections`, and of the server's own connections to itself.
        self._ignored_ports: set[int] = set()
        self._calls_itself = self._knows_inner_ports = False
        self._server_pid = self._idle_tests = self._dropped = 0
        self._has_packets_since_mark = self._has_packets_since_asking = True
        #: The client ports that were in use while the server was last asked, and those that are seamkit's.
        self._ports_while_asking: set[int] = set()
        self._own_ports: set[int] = set()
        self._trusted_until = 0.0

    def note_idle_test(self, server_pid: int, keeper: str | None) -> None:
        """Open the tap once that is worth while, if it would see all the server's requests."""
        self._idle_tests += 1
        if self._idle_tests == _WORTHWHILE and ipc.is_inside():
            self._server_pid, self._keeper = server_pid, keeper
            with suppress(OSError):
                self._open(self._look_at_server())

    def mark(self) -> None:
        """Begin the time that `is_silent` speaks of."""
        self._catch_up()
        self._has_packets_since_mark = not self._sockets

    def is_silent(self) -> bool:
        """Whether there has been no packet since `mark`, except while `activity` was asking."""
        self._catch_up()
        return not self._has_packets_since_mark

    def activity(self, ask: Callable[[], T]) -> T | Literal["none"]:
        """Ask the server what clients have done, unless it has said "none" and has had no packet since."""
        if not self._sockets:
            return ask()
        self._catch_up()
        if not self._has_packets_since_asking and monotonic() < self._trusted_until:
            return "none"
        earlier = set() if self._has_packets_since_asking else self._ports_while_asking
        self._has_packets_since_asking, self._trusted_until = True, 0.0
        brief_connections.clear()
        self._begun_at_keeper.clear()
        answer = ask()
        if answer == "none" and self._calls_itself and not self._knows_inner_ports:
            self._ignored_ports.update(self._look_at_server().inner_ports)
            self._knows_inner_ports = True
        ports = self._take_client_ports()
        brief = ports & brief_connections
        # The relay makes one connection for each. If there are no more than that, none is a client's.
        if len(self._begun_at_keeper) == len(brief):
            brief |= self._begun_at_keeper
        self._ports_while_asking = ports - brief
        self._ignored_ports |= brief | brief_connections  # The server has yet to close its end.
        if answer == "none":
            # A client's request may arrive just too late for an answer, and then shows in the next one.
            self._own_ports |= earlier - {_LOST}
            self._has_packets_since_asking = False
            if self._ports_while_asking <= self._own_ports:
                self._trusted_until = monotonic() + _LONGEST_TRUST
        return answer

    def close(self) -> None:
        """Stop watching."""
        while self._sockets:
            self._sockets.pop().close()
        self._has_packets_since_mark = True

    def _look_at_server(self) -> ServerSockets:
        if self._keeper:
            ports, families, inner_ports = ipc.ask("sockets", self._server_pid, to=self._keeper)[0]
            return ServerSockets(ports, families, [port + _AT_KEEPER for port in inner_ports])
        return sockets_of(self._server_pid)

    def _open(self, server: ServerSockets) -> None:
        if not server.ports:
            return
        self._server_ports, self._calls_itself = set(server.ports), bool(server.inner_ports)
        if self._keeper and self._local_port:
            self._server_ports.add(self._local_port)
        with ExitStack() as unless_working, closing(sockets.listening(("127.0.0.1", 0))) as trial:
            unless_working.callback(self.close)
            for family in {socket.AF_INET, *server.families}:
                program = _packet_filter(family, [*self._server_ports, trial.getsockname()[1]]).hex()
                self._sockets.append(_ask_for_tap(family, program))
                # That one sees a request even while a relay still holds it, and the keeper's sees all others.
                if self._keeper:
                    program = _packet_filter(family, server.ports).hex()
                    self._sockets.append(_ask_for_tap(family, program, self._server_pid, to=self._keeper))
                    self._keepers_sockets.append(self._sockets[-1])
            sockets.connect(trial.getsockname()).close()
            if trial.getsockname()[1] in self._take_client_ports():  # so it is on this very loopback
                unless_working.pop_all()

    def _catch_up(self) -> None:
        if self._sockets and self._take_client_ports():
            self._has_packets_since_mark = self._has_packets_since_asking = True

    def _take_client_ports(self) -> set[int]:
        """Empty the queues, and return the client's port of each packet."""
        ports, dropped = set(), 0
        for tap in self._sockets:
            offset = _AT_KEEPER if tap in self._keepers_sockets else 0
            with suppress(BlockingIOError):
                while packet := tap.recv(128):
                    start = 4 * (packet[0] & 15) if tap.family == socket.AF_INET else 0
                    source, destination, flags = struct.unpack_from("!HH9xB", packet, start)
                    port = offset + (destination if source in self._server_ports else source)
                    if flags & _SYN:  # The port may have another owner now.
                        self._own_ports.discard(port)
                        self._ignored_ports.discard(port)
                        if offset:
                            self._begun_at_keeper.add(port)
                    if port not in self._ignored_ports:
                        ports.add(port)
            dropped += struct.unpack("9I", tap.getsockopt(socket.SOL_SOCKET, _SO_MEMINFO, 36))[-1]
        if dropped != self._dropped:  # A lost packet may have begun a client's connection from any port.
            self._dropped, self._ignored_ports, self._knows_inner_ports = dropped, set(), False
            ports.add(_LOST)
        return ports


def spare_taps() -> SpareTaps:
    """Taps in this seal that get no packet until they are given a filter."""
    taps: SpareTaps = {}
    for family in (socket.AF_INET, socket.AF_INET6):
        with suppress(OSError):
            taps[family] = _ask_for_tap(family, _packet_filter(family, ()).hex())
    return taps


def _ask_for_tap(*arguments: object, to: str = ipc.CONTROL_SOCKET) -> SocketType:
    tap = SocketType(fileno=ipc.ask("tap", *arguments, to=to)[1][0])
    tap.setblocking(False)
    return tap


def sockets_of(pid: int) -> ServerSockets:
    """The sockets that a server, or the child of its start script, has in this namespace."""
    import psutil

    held = []
    with suppress(psutil.Error):
        server = psutil.Process(pid)
        for process in [server, *server.children()]:
            if held := process.net_connections("all"):
                break
    if any(found.family == socket.AF_UNIX and found.laddr for found in held):
        return ServerSockets([], [], [])
    listeners = [found for found in held if found.status == "LISTEN"]
    ports = [found.laddr[1] for found in listeners]
    inner_ports = [found.laddr[1] for found in held if found.raddr and found.raddr[1] in ports]
    return ServerSockets(ports, [found.family for found in listeners], inner_ports)


def _packet_filter(family: int, ports: Collection[int]) -> bytes:
    """Classic BPF that keeps the TCP packets of these ports, except for bare acknowledgements.

    A row is: operation, rows skipped if true and if false, operand.
    """
    keep, drop = (_RETURN, 0, 0, 128), (_RETURN, 0, 0, 0)
    rows = [(_SKIP_IPV4_HEADER if family == socket.AF_INET else _SKIP_NOTHING, 0, 0, 0)]
    rows += [(_LOAD_BYTE, 0, 0, 13), (_IF_ANY_BIT, 1, 0, _FIN | _SYN | _RST | _PUSH), drop]
    for offset in (0, 2):  # the source's port, and the destination's
        rows.append((_LOAD_PORT, 0, 0, offset))
        for port in ports:
            rows += [(_IF_EQUAL, 0, 1, port), keep]
    return b"".join(struct.pack("HBBI", *row) for row in (*rows, drop))
