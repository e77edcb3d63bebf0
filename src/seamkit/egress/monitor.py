"""Sees what sealed processes try to reach, and is their only name server.

The monitor blocks no packet: the namespace does that. It reads the packets on the private loopback and
records each one that no server or door takes, so that a C library or a child process cannot fail unseen. It
passes a DNS question on only for a name that is allowed.
"""

import fcntl
import os
import selectors
import socket
import struct
import tempfile
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

from seamkit.core.clock import wall_time
from seamkit.core.tasks import in_background
from seamkit.egress.doors import Doors
from seamkit.egress.endpoints import Endpoint, is_local
from seamkit.egress.errors import STUB_IT, blocked
from seamkit.egress.machine import Machine
from seamkit.egress.namespace import RESOLVER, Namespace
from seamkit.network.sockets import attach_filter

_EVERY_PROTOCOL, _IPV4 = 3, 0x0800
_SO_TIMESTAMP = 29
_TIMEVAL = struct.Struct("ll")
_MOST_SHOWN = 50
_MOST_REMEMBERED = 10_000
_RESOLVER_PATIENCE = 5.0
_TCP, _UDP = 6, 17
_PACKET_TYPE, _OUTGOING = 0xFFFF_F004, 4
_LOAD_WORD, _LOAD_BYTE, _LOAD_BYTE_AFTER_HEADER, _HEADER_LENGTH = 0x20, 0x30, 0x50, 0xB1
_LOAD_WORD_AFTER_HEADER = 0x40
_SHIFT_RIGHT, _AND, _JUMP, _IF_EQUAL, _RETURN = 0x74, 0x54, 0x05, 0x15, 0x06
_SYN, _RST, _ACK = 0x02, 0x04, 0x10
#: Classic BPF. It keeps packets sent to anything but loopback, and of TCP only the first, so that the
#: services' own traffic wakes nobody. A row is: operation, rows skipped if true and if false, operand.
_OUTGOING_FILTER = b"".join(
    struct.pack("HBBI", *row)
    for row in (
        (_LOAD_WORD, 0, 0, _PACKET_TYPE),
        (_IF_EQUAL, 0, 18, _OUTGOING),
        (_LOAD_BYTE, 0, 0, 0),
        (_SHIFT_RIGHT, 0, 0, 4),
        (_IF_EQUAL, 7, 0, 6),
        # IPv4: destination, protocol, TCP flags
        (_LOAD_BYTE, 0, 0, 16),
        (_IF_EQUAL, 13, 0, 127),
        (_LOAD_BYTE, 0, 0, 9),
        (_IF_EQUAL, 0, 10, _TCP),
        (_HEADER_LENGTH, 0, 0, 0),
        (_LOAD_BYTE_AFTER_HEADER, 0, 0, 13),
        (_JUMP, 0, 0, 5),
        # IPv6: the same
        (_LOAD_WORD, 0, 0, 24),
        (_IF_EQUAL, 6, 0, 0),
        (_LOAD_BYTE, 0, 0, 6),
        (_IF_EQUAL, 0, 3, _TCP),
        (_LOAD_BYTE, 0, 0, 53),
        # Both
        (_AND, 0, 0, _SYN | _ACK),
        (_IF_EQUAL, 0, 1, _SYN),
        (_RETURN, 0, 0, 128),
        (_RETURN, 0, 0, 0),
    )
)
#: Keeps the resets that answer a connection to a port of IPv4 where nothing listens.
_REFUSAL_FILTER = b"".join(
    struct.pack("HBBI", *row)
    for row in (
        (_LOAD_BYTE, 0, 0, 9),
        (_IF_EQUAL, 0, 6, _TCP),
        (_HEADER_LENGTH, 0, 0, 0),
        (_LOAD_BYTE_AFTER_HEADER, 0, 0, 13),
        (_IF_EQUAL, 0, 3, _RST | _ACK),
        (_LOAD_WORD_AFTER_HEADER, 0, 0, 4),  # the sequence number, which only such a reset leaves at 0
        (_IF_EQUAL, 0, 1, 0),
        (_RETURN, 0, 0, 128),
        (_RETURN, 0, 0, 0),
    )
)
_RECORD_FAMILIES = {1: socket.AF_INET, 28: socket.AF_INET6}


class DnsQuestion(NamedTuple):
    """What a DNS query asks."""

    name: str
    record_type: int
    #: The query up to the end of its question.
    raw: bytes

    @classmethod
    def parse(cls, query: bytes) -> "DnsQuestion | None":
        """Read a query. Return None for one that is cut short."""
        labels, at = [], 12
        while at < len(query) and query[at]:
            labels.append(query[at + 1 : at + 1 + query[at]])
            at += 1 + query[at]
        if at + 5 > len(query):
            return None
        name = b".".join(labels).decode("ascii", "backslashreplace").lower()
        return cls(name, int.from_bytes(query[at + 1 : at + 3]), query[: at + 5])

    @property
    def asks_for_address(self) -> bool:
        """False for a record such as SRV or TXT."""
        return self.record_type in _RECORD_FAMILIES

    def answer(self, addresses: Iterable[str] | None) -> bytes:
        """Build the reply. None means that there is no such name. Doors shut again, so nothing may be
        cached.
        """
        family = _RECORD_FAMILIES.get(self.record_type)
        found = [
            socket.inet_pton(family, address)
            for address in addresses or ()
            if family and (":" in address) == (family == socket.AF_INET6)
        ]
        header = struct.pack("!5H", 0x8583 if addresses is None else 0x8580, 1, len(found), 0, 0)
        records = (struct.pack("!HHHIH", 0xC00C, self.record_type, 1, 0, len(data)) + data for data in found)
        return self.raw[:2] + header + self.raw[12:] + b"".join(records)


class PacketMonitor:
    """Watches one namespace, on a thread of the supervisor."""

    def __init__(self, namespace: Namespace, doors: Doors) -> None:
        self._doors = doors
        self.saw_attempts = False
        #: The addresses that the name server gives for each name.
        self.names: dict[str, list[str]] = {}
        #: Partners' names that lead to a lease, except during a `live` test.
        self.routes: dict[str, list[str]] = {}
        #: The ports of loopback at which a connection found no listener.
        self.refused_ports: set[int] = set()
        self._lock = threading.Lock()
        self._servers: set[Endpoint] = set()
        #: Attempts that have not been shown yet, each with the time it was first made.
        self._attempts: dict[str, float] = {}
        #: Every recent attempt with its time. A port stands for a refused connection to loopback.
        self._history: deque[tuple[float, str | int]] = deque(maxlen=_MOST_REMEMBERED)
        with ExitStack() as stack:
            self._outgoing = stack.enter_context(namespace.open_socket(socket.AF_PACKET, socket.SOCK_DGRAM))
            attach_filter(self._outgoing, _OUTGOING_FILTER)
            self._outgoing.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMP, 1)
            self._outgoing.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 22)
            self._outgoing.bind(("lo", _EVERY_PROTOCOL))
            self._refusals = stack.enter_context(namespace.open_socket(socket.AF_PACKET, socket.SOCK_DGRAM))
            attach_filter(self._refusals, _REFUSAL_FILTER)
            self._refusals.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMP, 1)
            self._refusals.bind(("lo", _IPV4))
            self._resolver = stack.enter_context(namespace.open_socket(socket.AF_INET, socket.SOCK_DGRAM))
            self._resolver.bind(RESOLVER)
            self._stop, self._stopped = map(stack.enter_context, socket.socketpair())
            #: A file in which the sealed processes note the start of each test.
            self.timeline = stack.enter_context(tempfile.TemporaryFile("a+b")).fileno()
            fcntl.fcntl(self.timeline, fcntl.F_SETFL, os.O_APPEND)
            self._resources = stack.pop_all()
        self._watching = in_background("watch", self._serve)

    def permit(self, endpoint: Endpoint, addresses: list[str]) -> None:
        """Resolve a server's name to `addresses`, and do not count connections to it as blocked attempts."""
        self.names[endpoint.host] = addresses
        self._servers.update(Endpoint(address, endpoint.port) for address in addresses)

    def catch_up(self) -> None:
        """Read the packets that are waiting. Call it before the doors change, since it judges by them."""
        with self._lock:
            self._read_packets()
            self._read_refusals()
            self._answer_questions()

    def attempts_during(self, spans: Sequence[Sequence[float]]) -> list[str | int]:
        """The distinct attempts, and ports of loopback that refused, within any of these spans of time."""
        self.catch_up()
        with self._lock:
            found = (what for at, what in self._history if any(start <= at <= end for start, end in spans))
            return list(dict.fromkeys(found))

    def take_attempts(self) -> list[str]:
        """Return the attempts that have not been shown yet, each with the test that was running."""
        self.catch_up()
        with self._lock:
            attempts, self._attempts = self._attempts, {}
        if not attempts:
            return []
        timeline = os.pread(self.timeline, os.fstat(self.timeline).st_size, 0).decode(errors="replace")
        entries = [entry.split(" ", 2) for entry in timeline.split("\0")[:-1]]
        return [attempt + _running_at(at, entries) for attempt, at in attempts.items()]

    def close(self) -> None:
        """Stop watching."""
        self._stop.send(b"!")
        self._watching.result()
        self._resources.close()

    def _serve(self) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(self._outgoing, selectors.EVENT_READ, self._read_packets)
            selector.register(self._resolver, selectors.EVENT_READ, self._answer_questions)
            selector.register(self._refusals, selectors.EVENT_READ, self._read_refusals)
            selector.register(self._stopped, selectors.EVENT_READ)
            while True:
                for ready, _ in selector.select():
                    if ready.data is None:
                        return
                    with self._lock, suppress(OSError):  # whoever asked has gone
                        ready.data()

    def _read_packets(self) -> None:
        with suppress(BlockingIOError):
            while True:
                packet, at = _next_packet(self._outgoing)
                kind, endpoint = _destination_of(packet)
                is_server = kind == "connection to" and endpoint in self._servers
                if not (is_server or (endpoint.port and self._doors.admits(endpoint))):
                    self._record(f"{kind} {endpoint}", at)

    def _read_refusals(self) -> None:
        with suppress(BlockingIOError):
            while True:
                packet, at = _next_packet(self._refusals)
                if port := _refusing_port(packet):
                    self.refused_ports.add(port)
                    self._history.append((at, port))
                    self._doors.note_refusal(port)

    def _answer_questions(self) -> None:
        with suppress(BlockingIOError):
            while True:
                query, client = self._resolver.recvfrom(1024, socket.MSG_DONTWAIT)
                if question := DnsQuestion.parse(query):
                    self._answer(question, query, client)

    def _answer(self, question: DnsQuestion, query: bytes, client: Any) -> None:
        name = question.name
        addresses = (None if self._doors.is_live else self.routes.get(name)) or self.names.get(name)
        if not addresses and is_local(name):
            addresses = ["127.0.0.1"]
        # Servers ask for the names of their peers, and every peer in here is permitted.
        if not (addresses or name.endswith((".in-addr.arpa", ".ip6.arpa"))):
            if self._doors.admits(Endpoint(name)):
                in_background("look-up", partial(self._ask_outside, question, query, client))
                return
            self._record(f"DNS look-up of {name}", wall_time())
        self._resolver.sendto(question.answer(addresses), client)

    def _ask_outside(self, question: DnsQuestion, query: bytes, client: Any) -> None:
        reply = question.answer(None)
        with suppress(OSError):
            if question.asks_for_address:
                reply = question.answer(self._doors.look_up(question.name))
            else:
                reply = _ask_name_server(self._doors.machine, query)
        self._resolver.sendto(reply, client)

    def _record(self, attempt: str, at: float) -> None:
        self.saw_attempts = True
        self._history.append((at, attempt))
        if len(self._attempts) < _MOST_SHOWN:
            self._attempts.setdefault(attempt, at)


def report(attempts: list[str]) -> str:
    """The error text for these attempts, or an empty string where there are none."""
    if not attempts:
        return ""
    count = f"{_MOST_SHOWN} or more" if len(attempts) >= _MOST_SHOWN else len(attempts)
    return str(
        blocked(
            f"the seal stopped attempts to reach {count} destination(s)",
            "\n".join(attempts[:_MOST_SHOWN]),
            f"{STUB_IT}. Otherwise list it in egress_allow, or mark the test `live`.",
        )
    )


def _next_packet(tap: socket.socket) -> tuple[bytes, float]:
    packet, [(_, _, stamp)], _, _ = tap.recvmsg(128, 64, socket.MSG_DONTWAIT)
    seconds, microseconds = _TIMEVAL.unpack(stamp)
    return packet, seconds + microseconds / 1e6


def _ask_name_server(machine: Machine, query: bytes) -> bytes:
    """Pass on a query for a record that `getaddrinfo` cannot fetch, such as SRV for `mongodb+srv://`."""
    with machine.connect_udp(machine.name_server(), 53) as server:
        server.settimeout(_RESOLVER_PATIENCE)
        server.send(query)
        return server.recv(1 << 16)


def _running_at(moment: float, entries: list[list[str]]) -> str:
    """The words ", during <test>" for a moment, from the timeline's entries of time, process and test."""
    by_process = {process: test for at, process, test in entries if float(at) <= moment}
    tests = " or ".join(sorted(filter(None, by_process.values())))
    return f", during {tests}" if tests else ""


def _destination_of(packet: bytes) -> tuple[str, Endpoint]:
    """Return the kind of attempt that an IP packet is, and where it was going."""
    if packet[0] >> 4 == 6:
        protocol, host, payload = packet[6], socket.inet_ntop(socket.AF_INET6, packet[24:40]), packet[40:]
        has_ports = True
    else:
        protocol, host, payload = packet[9], socket.inet_ntoa(packet[16:20]), packet[(packet[0] & 15) * 4 :]
        has_ports = int.from_bytes(packet[6:8]) & 0x1FFF == 0  # only the first fragment has them
    if protocol in (_TCP, _UDP) and has_ports:
        kind = "connection to" if protocol == _TCP else "UDP to"
        return kind, Endpoint(host, int.from_bytes(payload[2:4]))
    return "packet to", Endpoint(host)


def _refusing_port(packet: bytes) -> int | None:
    """The port that sent a TCP reset, if it is a port of loopback."""
    start = (packet[0] & 15) * 4
    return int.from_bytes(packet[start : start + 2]) if packet[12] == 127 else None
