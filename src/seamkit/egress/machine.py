"""What lies behind the doors: the user's machine, with its resolver, its servers and its way to other hosts.

The supervisor usually runs on that machine. In the runner it does not, and has the process on the host do
each of these things for it. So nothing here needs Linux.
"""

import re
import socket
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from seamkit.egress.endpoints import Endpoint, address_of, canonical
from seamkit.egress.namespace import connect_to_any, family_of
from seamkit.network import ipc, sockets


class Machine:
    """The machine on which this process runs."""

    def addresses_of(self, name: str) -> list[str]:
        """Resolve a name. Raises `OSError` or `UnicodeError` if there is none such."""
        addresses = resolve(name)
        # Inside, every connection is accepted, so a client would never go on to an address that works.
        return list(filter(_has_route, addresses)) or addresses

    def name_server(self) -> str:
        """The address to ask for a record that `getaddrinfo` cannot fetch."""
        listed = re.search(r"(?m)^nameserver\s+(\S+)", Path("/etc/resolv.conf").read_text())
        return listed[1] if listed else "127.0.0.1"

    def own_addresses(self) -> list[str]:
        """Its addresses other than loopback."""
        import psutil

        found = (address_of(item.address) for items in psutil.net_if_addrs().values() for item in items)
        return [str(address) for address in found if address and not address.is_loopback]

    def listening_ports(self) -> set[int]:
        """The TCP ports at which something listens."""
        return sockets.listening_ports()

    def hidden_places(self) -> set[Endpoint]:
        """The addresses that no door may open, and that the supervisor cannot find out by itself."""
        return set()

    def connect(self, addresses: Sequence[str], port: int) -> socket.socket:
        """A connection to the first address that accepts one."""
        return connect_to_any(addresses, port)

    def connect_udp(self, address: str, port: int) -> socket.socket:
        """A socket that exchanges datagrams with this address."""
        return _connected(family_of(address), socket.SOCK_DGRAM, (address, port))


class RunnersHost(Machine):
    """The machine as a supervisor in the runner's container reaches it. `egress/runner.py` answers.

    For each destination the host offers an address in the container. That is outside the seal, so a test
    gets there only through a door.
    """

    def addresses_of(self, name: str) -> list[str]:
        return list(_ask("addresses_of", name))

    def name_server(self) -> str:
        return str(_ask("name_server"))

    def own_addresses(self) -> list[str]:
        return list(_ask("own_addresses"))

    def listening_ports(self) -> set[int]:
        return set(_ask("listening_ports"))

    def hidden_places(self) -> set[Endpoint]:
        return {Endpoint(*fields) for fields in _ask("hidden_places")}

    def connect(self, addresses: Sequence[str], port: int) -> socket.socket:
        return _connected(socket.AF_INET, socket.SOCK_STREAM, tuple(_ask("offer_tcp", addresses, port)))

    def connect_udp(self, address: str, port: int) -> socket.socket:
        return _connected(socket.AF_UNIX, socket.SOCK_SEQPACKET, _ask("offer_udp", address, port))


def machine_outside() -> Machine:
    """The machine for a supervisor. That of a seal within a seal has only the doors of the outer one."""
    return RunnersHost() if ipc.in_runner() and not ipc.is_inside() else Machine()


def resolve(host: str) -> list[str]:
    """The addresses that this process's resolver gives."""
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(canonical(str(address[0])) for *_, address in found))


def _ask(request: str, *arguments: object) -> Any:
    return ipc.ask(request, *arguments, to=ipc.RUNNER_SOCKET)[0]


def _connected(family: int, kind: int, address: Any) -> socket.socket:
    sock = socket.socket(family, kind)
    try:
        sock.connect(address)
    except OSError:
        sock.close()
        raise
    return sock


def _has_route(address: str) -> bool:
    # Connecting a UDP socket sends nothing.
    with suppress(OSError), _connected(family_of(address), socket.SOCK_DGRAM, (address, 9)):
        return True
    return False
