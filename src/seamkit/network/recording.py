"""`lease.recording()`: the requests that pass a lease's relay during a block, as a list of texts.

A list that lacks a request would pass a budget wrongly. So a block fails if it had bytes that the dialect
cannot read, or if a connection is seen to go round the relay.
"""

import re
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

from seamkit.core.clock import poll
from seamkit.core.errors import RuleViolation
from seamkit.core.redaction import mask_secrets, redact
from seamkit.network.dialect import Retraction, Unreadable, in_full

if TYPE_CHECKING:
    from seamkit.network.faults import Connection, Network

_PATIENCE = 30.0
_NAMES_A_PASSWORD = re.compile(r"(?i)passw|identified")
#: Where Linux's `tcp_info` counts the bytes that a socket has delivered.
_BYTES_ACKED = slice(120, 128)


def _when_up_to_date(method: Callable[..., Any]) -> Any:
    def read(seen: "Requests", *arguments: Any) -> Any:
        if recorder := seen.recorder:
            recorder.catch_up()
        return method(seen, *arguments)

    return read


class Requests(list[str]):
    """A list that waits for the relay before it is read, since some requests have no reply to wait for."""

    #: None once the block has ended.
    recorder: "Recorder | None" = None

    __len__ = _when_up_to_date(list.__len__)
    __iter__ = _when_up_to_date(list.__iter__)
    __getitem__ = _when_up_to_date(list.__getitem__)
    __contains__ = _when_up_to_date(list.__contains__)
    __eq__ = _when_up_to_date(list.__eq__)
    __ne__ = _when_up_to_date(list.__ne__)
    count = _when_up_to_date(list.count)


class Recorder:
    """One block's requests. The relay calls `note` on its threads, before the server gets the bytes."""

    def __init__(self, network: "Network") -> None:
        self.seen = Requests()
        self.seen.recorder = self
        #: Why `seen` may lack a request.
        self.gap = ""
        self._network = network
        self._by_connection: dict[Connection, list[str]] = {}

    def note(self, connection: "Connection", names: list[str]) -> None:
        """Add the requests that a connection's latest bytes hold."""
        if connection.is_unreadable or any(isinstance(name, Unreadable) for name in names):
            self.gap = "a connection is encrypted, compressed or of another protocol, and cannot be read"
        sent = self._by_connection.setdefault(connection, [])
        for name in names:
            if not isinstance(name, Retraction):
                hide = redact if _NAMES_A_PASSWORD.search(text := in_full(name)) else mask_secrets
                sent.append(hide(text))
                self.seen.append(sent[-1])
            elif sent:
                taken_back = sent.pop()
                places = [at for at, text in enumerate(list.copy(self.seen)) if text == taken_back]
                if places:  # unless the test has cleared the list
                    del self.seen[places[-1]]

    def catch_up(self) -> None:
        """Wait until the relay has read all that clients have sent."""
        if not _has_caught_up(self._network):
            self.gap = f"a client was still sending after {_PATIENCE:g} s"


@contextmanager
def record(key: str, network: "Network", ports: Collection[int], own: Collection[str]) -> Iterator[list[str]]:
    """Record a block. Only the modules in `own` may connect to the `ports` that lie behind the relay."""
    __tracebackhide__ = True

    def goes_round(origin: _Origin) -> bool:
        return origin.port in ports and not any(
            module in own or module.startswith("seamkit.services.") for module in origin.modules
        )

    with _lock:
        sent = {sock: _bytes_sent(sock) for sock, origin in _origins.items() if goes_round(origin)}
    opened: list[_Origin] = []
    recorder = Recorder(network)
    _has_caught_up(network)  # What was sent before the block is not part of it.
    network.recorders.append(recorder)
    _watchers[recorder] = opened.append
    try:
        yield recorder.seen
        recorder.catch_up()
    finally:
        recorder.seen.recorder = None
        del _watchers[recorder]
        network.recorders.remove(recorder)
    if any(map(goes_round, opened)) or any(_bytes_sent(sock) != before for sock, before in sent.items()):
        raise incomplete(key, "a client went round the relay, straight to the server")
    if recorder.gap:
        raise incomplete(key, recorder.gap)


def incomplete(key: str, cause: str) -> RuleViolation:
    """The error for a recording that cannot be trusted."""
    return RuleViolation(
        "ERR_RECORDING_INCOMPLETE",
        f"the recording of {key} may lack requests: {cause}",
        remedy="Give every client the lease's `url` or exports, and turn its TLS and compression off.",
    )


def _has_caught_up(network: "Network") -> bool:
    return poll(lambda: not network.has_unread(), timeout=_PATIENCE, interval=0.001)


class _Origin(NamedTuple):
    """Where a socket connected to, and the modules that were on the stack."""

    port: int
    modules: set[str]


#: The Python sockets that the project's code has connected.
_origins: WeakKeyDictionary[socket.socket, _Origin] = WeakKeyDictionary()
_watchers: dict[Recorder, Callable[[_Origin], None]] = {}
_lock = threading.RLock()


def _note_connect(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "socket.connect" or not isinstance(arguments[1], tuple):
        return
    files = {
        str(frame.f_globals.get("__name__")): frame.f_code.co_filename
        for frame, _ in traceback.walk_stack(sys._getframe(1))
    }
    # A driver's own thread may belong to one of seamkit's clients.
    if any(_is_the_projects(module, file) for module, file in files.items()):
        origin = _Origin(arguments[1][1], set(files))
        with _lock, suppress(TypeError):  # A bare `_socket.socket` has no weak references.
            _origins[arguments[0]] = origin
        for watcher in list(_watchers.values()):
            watcher(origin)


def _is_the_projects(module: str, file: str) -> bool:
    package = module.partition(".")[0]
    return not (package == "seamkit" or package in sys.stdlib_module_names or "-packages/" in file)


def _bytes_sent(sock: socket.socket) -> bytes | None:
    """A value that changes when the socket sends or is closed. Outside Linux, only when it is closed."""
    with suppress(OSError):
        if sys.platform == "linux":
            return sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_ACKED.stop)[_BYTES_ACKED]
    return None if sock.fileno() < 0 else b""


# From the first relay on, because a pool connects long before the block.
sys.addaudithook(_note_connect)
