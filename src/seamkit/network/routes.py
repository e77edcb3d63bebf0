"""The table of partners' host names that lead to a stub.

The guard reads it to redirect Python's sockets. Inside a seal, the supervisor redirects every client.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ipaddress import IPv4Address

from seamkit.network import ipc

# Each name has an address of its own, so that several leases can each have port 443.
_FIRST_ADDRESS = IPv4Address("127.83.0.1")
_addresses: dict[str, str] = {}
_targets: dict[tuple[str, int], tuple[str, int]] = {}
_suspensions: list[None] = []
#: Called with each name that is added.
watchers: list[Callable[[str], None]] = []


def add(name: str, port: int, target: tuple[str, int]) -> Callable[[], None]:
    """Lead `name:port` to a listener of this process. Returns the function that undoes it."""
    name = name.lower().rstrip(".")
    address = _addresses.setdefault(name, str(_FIRST_ADDRESS + len(_addresses)))
    request = ipc.SealRequest("route", name, address, port, target) if ipc.is_inside() else None
    _targets[address, port] = target
    for watcher in watchers:
        watcher(name)

    def undo() -> None:
        _targets.pop((address, port), None)
        if request:
            request.close()

    return undo


@contextmanager
def suspended() -> Iterator[None]:
    """Let every name mean the real host, as it must for a `live` test."""
    _suspensions.append(None)
    try:
        yield
    finally:
        _suspensions.pop()


def address_of(name: str) -> str | None:
    """The loopback address that stands for a routed name."""
    address = None if _suspensions else _addresses.get(name)
    return address if any(address == routed for routed, _ in list(_targets)) else None


def target_of(host: str, port: int) -> tuple[str, int] | None:
    """Where a connection to a routed name, or to its address, should really go."""
    return None if _suspensions else _targets.get((_addresses.get(host, host), port))
