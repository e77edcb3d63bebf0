"""The doors: the ways out of a seal, for `egress_allow`, for new containers and for `live` tests.

`AllowList` says what is open for the whole run, and each namespace has `Doors` that carry the traffic. Both
live in the supervisor. A door to the machine's loopback is a plain relay. For other hosts, nftables rules in
the namespace redirect packets to a `_Forwarder`, which passes them on. The kernel refuses all else.
`machine.py` has what lies behind the doors.
"""

import os
import selectors
import socket
import struct
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from ipaddress import IPv4Network, IPv6Network, ip_network
from pathlib import Path
from typing import Any, NamedTuple

from seamkit.core.tasks import in_background
from seamkit.egress.endpoints import Endpoint, address_of, canonical, is_local, name_matches
from seamkit.egress.machine import Machine, machine_outside
from seamkit.egress.namespace import LOOPBACK, Namespace, family_of
from seamkit.network.relay import CHUNK, Link, Relay, cut_all, pass_on

#: One thing to open or shut: a name, `*.domain` or network, and a port or None for every port.
Entry = tuple[str | IPv4Network | IPv6Network, int | None]


class Rule(NamedTuple):
    """Opens or shuts a network, at one port or with None at all. The first rule that matches decides."""

    network: IPv4Network | IPv6Network
    port: int | None
    is_open: bool


_STAYS_INSIDE = [Rule(ip_network(network), None, False) for network in ("127.0.0.0/8", "::1")]
_EVERYWHERE = [Rule(ip_network(network), None, True) for network in ("0.0.0.0/0", "::/0")]
_WEB_PORTS = (80, 443)
# By family: the level, and the options to take foreign addresses and to be told a datagram's destination.
_TPROXY_OPTIONS = {socket.AF_INET: (socket.SOL_IP, 19, 20), socket.AF_INET6: (socket.IPPROTO_IPV6, 75, 74)}
_MOST_UDP_FLOWS = 256
#: The client's address and the destination of some datagrams.
_Flow = tuple[Any, Endpoint]

# The numbers of linux/netfilter/nf_tables.h. The messages are written here so that `nft` is not needed.
_NETLINK_NETFILTER = 12
_SUBSYSTEM, _BATCH_BEGIN, _BATCH_END = 10, 16, 17
_NEW_TABLE, _NEW_CHAIN, _NEW_RULE, _DELETE_RULES = 0, 3, 6, 8
_REQUEST, _CREATE, _APPEND, _NESTED = 0x1, 0x400, 0x800, 0x8000
_BOTH_FAMILIES, _FAMILIES = 1, {4: 2, 6: 10}
_PREROUTING, _ACCEPT = 0, 1
_VERDICT_REGISTER, _REGISTER = 0, 1
_META_FAMILY, _META_PROTOCOL = 15, 16
_NETWORK_HEADER, _TRANSPORT_HEADER = 1, 2
_DESTINATION_OFFSETS = {4: 16, 6: 24}
_TABLE_NAME = b"seamkit\0"
_RULES_IN_A_BATCH = 300
_Value = int | bytes | Mapping[int, "_Value"] | list[Mapping[int, "_Value"]]


def entry_for(endpoint: Endpoint) -> Entry:
    """The entry that matches this endpoint and no other."""
    return (ip_network(endpoint.host) if address_of(endpoint.host) else endpoint.host), endpoint.port


class AllowList:
    """The addresses that tests may reach outside the seal.

    `allowed` comes from `egress_allow`. `shut` has the development addresses, which neither `allowed` nor a
    `live` test opens. `local_ports` are the services' fixed ports, which no door may take.
    """

    def __init__(
        self, allowed: Iterable[Entry], shut: Iterable[Endpoint], local_ports: Collection[int]
    ) -> None:
        self.machine = machine_outside()
        self._allowed = list(allowed)
        shut = {*shut, *self.machine.hidden_places()}
        self._shut = [entry_for(endpoint) for endpoint in shut if not endpoint.host.startswith("/")]
        self._local_ports = local_ports
        #: What seamkit itself has seen to belong to the run, such as a new container's ports.
        self._granted: dict[str, list[Entry]] = {}
        self._addresses: dict[str, list[str]] = {}
        self._lock = threading.Lock()
        #: By port: a function that relays connections in place of `pass_on`, as for a container engine.
        self.carriers: dict[int, Callable[[Link], None]] = {}
        #: Called whenever the open addresses have changed.
        self.watchers: list[Callable[[], None]] = []
        # A client finds these names without asking the seal's name server.
        with suppress(OSError):
            for line in Path("/etc/hosts").read_text(errors="replace").splitlines():
                address, *names = line.partition("#")[0].split() or [""]
                if address_of(address):
                    for name in names:
                        self._addresses.setdefault(canonical(name), []).append(canonical(address))

    def grant(self, source: str, entries: Iterable[Entry]) -> None:
        """Open `entries`, in place of whatever the same `source` opened before."""
        self._granted = {**self._granted, source: list(entries)}
        self._notify_watchers()

    def learn(self, name: str, addresses: list[str]) -> None:
        """Note the addresses of a name. Its earlier ones stay open, since a client may remember them."""
        with self._lock:
            known = list(dict.fromkeys([*addresses, *self._addresses.get(name, ())]))
            self._addresses = {**self._addresses, name: known}
        self._notify_watchers()

    def has_name(self, name: str) -> bool:
        """Whether any port of the name is open."""
        return any(_matches(host, name) for host, _ in (*self._allowed, *self._all_granted()))

    def lists(self, endpoint: Endpoint) -> bool:
        """Whether `egress_allow` names this `place`, without resolving any name."""
        address = address_of(endpoint.host)
        for host, port in self._allowed:
            if endpoint.host == "localhost":
                is_meant = _is_loopback(host)
            elif isinstance(host, str):
                is_meant = _matches(host, endpoint.host)
            else:
                is_meant = address is not None and address in host
            if is_meant and port in (None, endpoint.port):
                return True
        return False

    def may_leave_machine(self) -> bool:
        """Whether an entry can mean another host."""
        return not all(_is_loopback(host) for host, _ in self._allowed)

    def siblings_of(self, address: str) -> list[str]:
        """Return `address`, and then the other addresses of the host names that resolve to it."""
        others = (other for known in self._addresses.values() if address in known for other in known)
        return list(dict.fromkeys([address, *others]))

    def rules(self, *, is_live: bool) -> list[Rule]:
        """The rules for every address but loopback. The list is empty where nothing is open."""
        granted, allowed = self._as_rules(self._all_granted(), True), self._as_rules(self._allowed, True)
        if not (granted or allowed or is_live):
            return []
        own = list(map(ip_network, self.machine.own_addresses()))
        shut = self._as_rules(self._shut, False)
        # A server of this machine usually listens on all its addresses.
        shut += [Rule(network, port, False) for port in self._shut_local_ports() for network in own]
        live = [*(Rule(network, None, False) for network in own), *_EVERYWHERE] if is_live else []
        return [*_STAYS_INSIDE, *granted, *shut, *allowed, *live]

    def loopback_doors(self) -> set[tuple[tuple[str, ...], int]]:
        """The ports of the machine's loopback that are open now, each with its addresses."""
        doors = set(self._on_loopback(self._all_granted(), ()))
        if any(_is_loopback(network) for network, _ in self._resolved(self._allowed)):
            listening = self.machine.listening_ports() - self._shut_local_ports()
            doors |= {door for door in self._on_loopback(self._allowed, listening) if door[1] in listening}
        return {door for door in doors if door[1] not in self._local_ports}

    def _on_loopback(
        self, entries: Iterable[Entry], listening: Iterable[int]
    ) -> Iterator[tuple[tuple[str, ...], int]]:
        for host, port in entries:
            # A partner's name that leads here must not open every server of the machine.
            every_port = listening if _is_loopback(host) else _WEB_PORTS
            ports = [port] if port else every_port
            for network, _ in self._resolved([(host, port)]):
                if network.is_loopback:
                    address = str(network.network_address)
                    is_usual = address in LOOPBACK or network.num_addresses > 1
                    yield from ((LOOPBACK if is_usual else (address,), number) for number in ports)

    def _shut_local_ports(self) -> set[int]:
        return {port for network, port in self._resolved(self._shut) if port and _is_loopback(network)}

    def _as_rules(self, entries: Iterable[Entry], is_open: bool) -> list[Rule]:
        rules = {Rule(network, port, is_open) for network, port in self._resolved(entries)}
        return sorted((rule for rule in rules if not rule.network.is_loopback), key=str)

    def _resolved(self, entries: Iterable[Entry]) -> Iterator[tuple[IPv4Network | IPv6Network, int | None]]:
        for host, port in entries:
            if _is_loopback(host) and (isinstance(host, str) or host.is_unspecified):
                yield ip_network(LOOPBACK[0]), port
            elif not isinstance(host, str):
                yield host, port
            else:
                for name, addresses in self._addresses.items():
                    if _matches(host, name):
                        yield from ((ip_network(address), port) for address in addresses)

    def _all_granted(self) -> list[Entry]:
        return [entry for entries in self._granted.values() for entry in entries]

    def _notify_watchers(self) -> None:
        for watcher in tuple(self.watchers):
            watcher()


class Doors:
    """Keeps one namespace's ways out in step with an `AllowList`."""

    def __init__(self, namespace: Namespace, allow_list: AllowList) -> None:
        self._namespace = namespace
        self._allow_list = allow_list
        self.machine = allow_list.machine
        self._lock = threading.RLock()
        self._live_tests = 0
        self._rules: list[Rule] = []
        self._forwarder: _Forwarder | None = None
        self._relays: dict[tuple[tuple[str, ...], int], Relay] = {}
        self._servers_ports: set[int] = set()
        self._closed = False
        self.refresh()
        allow_list.watchers.append(self.refresh)

    @property
    def is_live(self) -> bool:
        """Whether a `live` test is running in the namespace."""
        return self._live_tests > 0

    def prepare(self) -> "_Forwarder":
        """Start the forwarder. Raises `OSError` if the kernel cannot redirect packets to it."""
        with self._lock:
            if not self._forwarder:
                self._forwarder = _Forwarder(self._namespace, self.machine, self._make_link, self.admits)
            return self._forwarder

    @contextmanager
    def open_to_all(self) -> Iterator[None]:
        """Within the block, every other host is open. Connections that only that allowed end with it."""
        with self._lock:
            self.prepare()
            self._live_tests += 1
        try:
            self.refresh()
            yield
        finally:
            with self._lock:
                self._live_tests -= 1
                self.refresh()

    def admits(self, endpoint: Endpoint) -> bool:
        """Whether an address other than loopback, or a name, is open. With no port, at any port."""
        if not (address := address_of(endpoint.host)):
            return self.is_live or self._allow_list.has_name(endpoint.host)
        for rule in self._rules:
            is_any_port = endpoint.port is None and rule.is_open
            if address in rule.network and (is_any_port or rule.port in (None, endpoint.port)):
                return rule.is_open
        return False

    def look_up(self, name: str) -> list[str] | None:
        """Resolve an allowed name with the machine's resolver. Return None if there is no such name."""
        try:
            addresses = self.machine.addresses_of(name)
        except (OSError, UnicodeError):
            return None
        self._allow_list.learn(name, addresses)
        return addresses

    def note_refusal(self, port: int) -> None:
        """Refresh the doors if `port` is allowed, since its server may have started only lately."""
        if self._allow_list.lists(Endpoint("localhost", port)):
            self.refresh()

    def leave_to_server(self, port: int) -> None:
        """Keep every door off this port of loopback, because a server of the run is about to be relayed
        there.
        """
        with self._lock:
            self._servers_ports.add(port)
            self._apply(set(self._relays), self._rules)

    def refresh(self) -> None:
        """Open what has become open, and shut the rest."""
        with self._lock:
            if not self._closed:
                self._apply(self._allow_list.loopback_doors(), self._allow_list.rules(is_live=self.is_live))

    def close(self) -> None:
        """Shut every door."""
        self._allow_list.watchers.remove(self.refresh)
        with self._lock:
            self._closed = True
            self._apply(set(), [])
            if self._forwarder:
                self._forwarder.close()

    def _apply(self, on_loopback: set[tuple[tuple[str, ...], int]], rules: list[Rule]) -> None:
        on_loopback = {door for door in on_loopback if door[1] not in self._servers_ports}
        for door in self._relays.keys() - on_loopback:
            self._relays.pop(door).close()
        for addresses, port in on_loopback - self._relays.keys():
            listeners = []
            for address in addresses:
                with suppress(OSError):  # something inside has the port, or there is no IPv6
                    listeners.append(self._namespace.listen_on(address, port))
            if listeners:
                carry = self._allow_list.carriers.get(port, pass_on)
                self._relays[addresses, port] = Relay(
                    listeners, partial(self.machine.connect, addresses, port), carry
                )
        if rules != self._rules:
            forwarder = self.prepare()
            self._rules = rules
            forwarder.set_rules(rules)

    def _make_link(self, client: socket.socket, destination: Endpoint) -> tuple[Link, Callable[[Link], None]]:
        host, port = destination.host, destination.port or 0
        addresses = [
            other for other in self._allow_list.siblings_of(host) if self.admits(Endpoint(other, port))
        ]
        link = Link(client, partial(self.machine.connect, addresses or [host], port))
        return link, self._allow_list.carriers.get(port, pass_on)


class _Forwarder:
    """Receives the connections and datagrams that the rules redirect, and passes them on."""

    def __init__(
        self,
        namespace: Namespace,
        machine: Machine,
        make_link: Callable[[socket.socket, Endpoint], tuple[Link, Callable[[Link], None]]],
        admits: Callable[[Endpoint], bool],
    ) -> None:
        self._namespace, self._machine, self._make_link, self._admits = namespace, machine, make_link, admits
        self._links: dict[Link, Endpoint] = {}
        #: The socket that faces the client, and the one that faces the outside.
        self._flows: dict[_Flow, tuple[socket.socket, socket.socket]] = {}
        self._ports: dict[tuple[int, int], int] = {}
        with ExitStack() as stack:
            self._selector = stack.enter_context(selectors.DefaultSelector())
            self._kernel = stack.enter_context(
                namespace.open_socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_NETFILTER)
            )
            self._listen(4, LOOPBACK[0], stack)
            with suppress(OSError):  # IPv6 may be switched off
                self._listen(6, LOOPBACK[1], stack)
            self._stop, stopped = map(stack.enter_context, socket.socketpair())
            self._selector.register(stopped, selectors.EVENT_READ)
            # A rule that no packet matches, to learn whether the kernel has all that rules need.
            _replace_rules(self._kernel, [Rule(ip_network("0.0.0.0"), 0, True)], self._ports)
            self._resources = stack.pop_all()
        self._serving = in_background("doors", self._serve)

    def set_rules(self, rules: list[Rule]) -> None:
        """Replace the kernel's rules, and cut the connections that are no longer allowed."""
        _replace_rules(self._kernel, rules, self._ports)
        cut_all([link for link, destination in list(self._links.items()) if not self._admits(destination)])

    def close(self) -> None:
        self._stop.send(b"!")
        self._serving.result()
        while self._flows:
            self._end_flow(next(iter(self._flows)))
        self._resources.close()

    def _listen(self, version: int, address: str, stack: ExitStack) -> None:
        listener = stack.enter_context(self._transparent_socket((address, 0), socket.SOCK_STREAM))
        listener.listen(socket.SOMAXCONN)
        receiver = stack.enter_context(self._transparent_socket((address, 0), socket.SOCK_DGRAM))
        level, _, tell_destination = _TPROXY_OPTIONS[receiver.family]
        receiver.setsockopt(level, tell_destination, 1)
        self._selector.register(listener, selectors.EVENT_READ, partial(self._accept, listener))
        self._selector.register(receiver, selectors.EVENT_READ, partial(self._begin_udp_flow, receiver))
        self._ports[version, socket.IPPROTO_TCP] = listener.getsockname()[1]
        self._ports[version, socket.IPPROTO_UDP] = receiver.getsockname()[1]

    def _transparent_socket(self, address: tuple[str, int], kind: int) -> socket.socket:
        """A socket inside that can receive, and send from, the address of another host."""
        sock = self._namespace.open_socket(family_of(address[0]), kind)
        try:
            level, transparent, _ = _TPROXY_OPTIONS[sock.family]
            sock.setsockopt(level, transparent, 1)
            # Its connections must not keep a test from listening at the port that they were made to.
            sock.setsockopt(
                socket.SOL_SOCKET, socket.SO_REUSEADDR, kind == socket.SOCK_STREAM or address[1] > 0
            )
            sock.bind(address)
            sock.setblocking(False)
        except OSError:
            sock.close()
            raise
        return sock

    def _serve(self) -> None:
        while True:
            for ready, _ in self._selector.select():
                if ready.data is None:
                    return
                with suppress(OSError):  # one client's trouble
                    ready.data()

    def _accept(self, listener: socket.socket) -> None:
        client = listener.accept()[0]
        destination = Endpoint(*client.getsockname()[:2])
        if not self._admits(destination):  # it has connected to the listener's own port
            client.close()
            return
        link, carry = self._make_link(client, destination)
        self._links[link] = destination
        in_background("relay", partial(link.serve, carry)).add_done_callback(lambda _: self._links.pop(link))

    def _begin_udp_flow(self, receiver: socket.socket) -> None:
        data, [(_, _, original)], _, client = receiver.recvmsg(CHUNK, 64)
        packed = original[4:8] if receiver.family == socket.AF_INET else original[8:24]
        host, port = socket.inet_ntop(receiver.family, packed), int.from_bytes(original[2:4])
        destination = Endpoint(host, port)
        if not self._admits(destination):
            return
        flow = client, destination
        if flow not in self._flows:
            if len(self._flows) >= _MOST_UDP_FLOWS:
                self._end_flow(next(iter(self._flows)))  # the oldest
            with ExitStack() as unless_connected:
                inside = unless_connected.enter_context(
                    self._transparent_socket((host, port), socket.SOCK_DGRAM)
                )
                outside = unless_connected.enter_context(self._machine.connect_udp(host, port))
                outside.setblocking(False)
                inside.connect(client)
                unless_connected.pop_all()
            self._flows[flow] = inside, outside
            for source, sink in ((inside, outside), (outside, inside)):
                self._selector.register(
                    source, selectors.EVENT_READ, partial(self._forward_datagram, source, sink, flow)
                )
        self._flows[flow][1].send(data)

    def _forward_datagram(self, source: socket.socket, sink: socket.socket, flow: _Flow) -> None:
        data = source.recv(CHUNK)
        if not data and source.type == socket.SOCK_SEQPACKET:  # the runner's tunnel has ended it
            self._end_flow(flow)
        elif self._admits(flow[1]):
            sink.send(data)

    def _end_flow(self, flow: _Flow) -> None:
        for end in self._flows.pop(flow):
            self._selector.unregister(end)
            end.close()


def _matches(host: object, name: str) -> bool:
    return isinstance(host, str) and name_matches(host, name)


def _is_loopback(host: str | IPv4Network | IPv6Network) -> bool:
    if isinstance(host, str):
        return is_local(host)
    return host.is_loopback or (host.num_addresses == 1 and host.is_unspecified)


def _replace_rules(
    kernel: socket.socket, rules: Sequence[Rule], ports: Mapping[tuple[int, int], int]
) -> None:
    """Replace the namespace's nftables rules. `ports` has the forwarder's port by IP version and protocol."""
    chain: dict[int, _Value] = {1: _TABLE_NAME, 2: _TABLE_NAME}
    batch = [
        _netlink_message(_NEW_TABLE, _CREATE, {1: _TABLE_NAME}),
        _netlink_message(
            _NEW_CHAIN, _CREATE, {1: _TABLE_NAME, 3: _TABLE_NAME, 4: {1: _PREROUTING, 2: 0}, 7: b"filter\0"}
        ),
        _netlink_message(_DELETE_RULES, 0, chain),
    ]
    for rule in rules:
        for (version, protocol), port in ports.items():
            if version == rule.network.version:
                steps = list(_rule_steps(rule, protocol, port))
                batch.append(_netlink_message(_NEW_RULE, _CREATE | _APPEND, {**chain, 4: steps}))
    # A batch takes effect as a whole, but has to fit into the socket's buffer.
    for start in range(0, len(batch), _RULES_IN_A_BATCH):
        _commit(kernel, batch[start : start + _RULES_IN_A_BATCH])


def _rule_steps(rule: Rule, protocol: int, target_port: int) -> Iterator[Mapping[int, _Value]]:
    """The nftables expressions that match a rule's destination and, if it is open, redirect the packet."""
    network = rule.network
    mask = network.netmask.packed
    yield _step("meta", {1: _REGISTER, 2: _META_FAMILY})
    yield _must_equal(bytes([_FAMILIES[network.version]]))
    yield _step("meta", {1: _REGISTER, 2: _META_PROTOCOL})
    yield _must_equal(bytes([protocol]))
    yield _load_from_packet(_NETWORK_HEADER, _DESTINATION_OFFSETS[network.version], len(mask))
    yield _step("bitwise", {1: _REGISTER, 2: _REGISTER, 3: len(mask), 4: {1: mask}, 5: {1: bytes(len(mask))}})
    yield _must_equal(network.network_address.packed)
    if rule.port is not None:
        yield _load_from_packet(_TRANSPORT_HEADER, 2, 2)
        yield _must_equal(rule.port.to_bytes(2))
    if rule.is_open:
        yield _step("immediate", {1: _REGISTER, 2: {1: target_port.to_bytes(2)}})
        yield _step("tproxy", {1: _FAMILIES[network.version], 3: _REGISTER})
    # Either way, later rules are not tried. A packet that was not redirected is refused in the namespace.
    yield _step("immediate", {1: _VERDICT_REGISTER, 2: {2: {1: _ACCEPT}}})


def _load_from_packet(header: int, offset: int, length: int) -> Mapping[int, _Value]:
    return _step("payload", {1: _REGISTER, 2: header, 3: offset, 4: length})


def _must_equal(value: bytes) -> Mapping[int, _Value]:
    return _step("cmp", {1: _REGISTER, 2: 0, 3: {1: value}})


def _step(name: str, attributes: Mapping[int, _Value]) -> Mapping[int, _Value]:
    return {1: f"{name}\0".encode(), 2: attributes}


def _encode_attributes(attributes: Mapping[int, _Value]) -> bytes:
    encoded = b""
    for kind, value in attributes.items():
        flags = 0 if isinstance(value, int | bytes) else _NESTED
        if isinstance(value, int):
            data = value.to_bytes(4)
        elif isinstance(value, list):
            data = b"".join(_encode_attributes({1: item}) for item in value)
        else:
            data = value if isinstance(value, bytes) else _encode_attributes(value)
        encoded += struct.pack("HH", 4 + len(data), kind | flags) + data + bytes(-len(data) % 4)
    return encoded


def _netlink_message(kind: int, flags: int, attributes: Mapping[int, _Value]) -> bytes:
    body = struct.pack("!BBH", _BOTH_FAMILIES, 0, 0) + _encode_attributes(attributes)
    return _with_header(_SUBSYSTEM << 8 | kind, flags, body)


def _with_header(kind: int, flags: int, body: bytes) -> bytes:
    return struct.pack("IHHII", 16 + len(body), kind, flags | _REQUEST, 0, 0) + body


def _commit(kernel: socket.socket, messages: Sequence[bytes]) -> None:
    marker = struct.pack("!BBH", 0, 0, _SUBSYSTEM)
    kernel.send(
        b"".join([_with_header(_BATCH_BEGIN, 0, marker), *messages, _with_header(_BATCH_END, 0, marker)])
    )
    # The kernel has reported every error by the time that `send` returns.
    numbers = []
    while True:
        try:
            numbers.append(-struct.unpack_from("i", kernel.recv(4096, socket.MSG_DONTWAIT), 16)[0])
        except BlockingIOError:
            break
    if number := next(filter(None, numbers), 0):
        raise OSError(number, f"nftables with tproxy: {os.strerror(number)}")
