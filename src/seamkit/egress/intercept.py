"""Hooks into Python, and shows a checker each connection, datagram and look-up before it is made.

An audit hook and a few patched functions cover Python's sockets. Drivers that connect in C are out of their
sight, so `DriverWatch` wraps each one's connect functions when it is imported. Python children load this
file too, so it uses the standard library alone and runs on Python 3.9.
"""

from __future__ import annotations

import _socket
import os
import socket
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial, reduce, wraps
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from ipaddress import ip_address
from types import ModuleType
from typing import Any, NamedTuple, NoReturn, Protocol

CONNECTION, DATAGRAM, LOOK_UP = "connection to", "UDP to", "DNS look-up of"
SOCKET_FILE = "connection to the socket"
_INTERNET = (socket.AF_INET, socket.AF_INET6)
_SENDING = ("socket.connect", "socket.sendto", "socket.sendmsg")
_LOOKING_UP = ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr", "socket.getnameinfo")
_EVENTS = frozenset(_SENDING + _LOOKING_UP)


class Checker(Protocol):
    """Decides about each attempt. Hosts come as the caller spelt them."""

    def check(self, kind: str, host: str, port: int | None) -> None:
        """Raise to stop the attempt."""

    def connecting(self, sock: socket.socket, host: str, port: int) -> None:
        """Called just before each TCP connection that `check` has allowed."""

    def redirect(self, host: str, port: int | None, family: int) -> tuple[str, int | None] | None:
        """Where a name that seamkit serves really leads. With no port, the address that it stands for."""

    def resolved(self, name: str, addresses: list[str]) -> None:
        """Called with the result of each look-up that `check` has allowed."""

    def is_closed(self, port: int) -> bool:
        """Whether Landlock refuses every connection to the port."""

    def connect_past_landlock(self, descriptor: int, address: Any) -> int:
        """Connect a socket to such a port after all. Gives 0, or the number of the error."""


# A stack, because pytest can be run inside pytest.
_checkers: list[Checker] = []


def intercept(checker: Checker) -> Callable[[], None]:
    """Show `checker` each use of Python's sockets from now on. Return the function that ends this."""
    _install()
    _checkers.append(checker)
    return lambda: _checkers.remove(checker)


@cache
def _install() -> None:
    # An audit hook also sees `_socket` used directly, and functions that were imported earlier.
    sys.addaudithook(_audit)
    # These resolve a name before they raise their audit event.
    for method in ("connect", "connect_ex", "sendto", "sendmsg"):
        setattr(socket.socket, method, _checked_socket_method(method, getattr(socket.socket, method)))
    _wrap_look_up(_socket, "getaddrinfo", lambda found: [entry[4][0] for entry in found])
    _wrap_look_up(socket, "gethostbyname", lambda found: [found])
    _wrap_look_up(socket, "gethostbyname_ex", lambda found: found[2])
    socket.getnameinfo = _wrap_getnameinfo(socket.getnameinfo)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _EVENTS and _checkers:
        __tracebackhide__ = True
        if event in _SENDING:
            _check_address(*arguments)
        elif event == "socket.getnameinfo":
            _checkers[-1].check(LOOK_UP, _text(arguments[0][0]), None)
        # Only a reverse look-up asks a server about an address.
        elif _is_name(arguments[0]) or event == "socket.gethostbyaddr":
            has_port = event == "socket.getaddrinfo" and isinstance(arguments[1], int) and arguments[1] != 0
            _checkers[-1].check(LOOK_UP, _text(arguments[0]), arguments[1] if has_port else None)


def _check_address(sock: socket.socket, address: object) -> None:
    __tracebackhide__ = True
    is_stream = sock.type == socket.SOCK_STREAM
    if sock.family in _INTERNET and isinstance(address, tuple):
        kind, host, port = CONNECTION if is_stream else DATAGRAM, _text(address[0]), address[1]
    elif is_stream and isinstance(address, (str, bytes)) and not os.fsdecode(address).startswith("\0"):
        kind, host, port = SOCKET_FILE, os.path.abspath(os.fsdecode(address)), None  # noqa: PTH100
    else:
        return
    try:
        _checkers[-1].check(kind, host, port)
    except AssertionError:
        # Callers close their socket after an OSError only, and some later test would get the warning.
        if is_stream:
            sock.close()
        raise
    if kind == CONNECTION:
        _checkers[-1].connecting(sock, host, port)


def _checked_socket_method(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def checked(sock: socket.socket, *arguments: Any) -> Any:
        __tracebackhide__ = True
        address = arguments[-1] if arguments else None
        if not (_checkers and _is_host_and_port(address)):
            return method(sock, *arguments)
        assert isinstance(address, tuple)
        checker = _checkers[-1]
        address = checker.redirect(_text(address[0]), address[1], sock.family) or address
        is_tcp = sock.family in _INTERNET and sock.type == socket.SOCK_STREAM
        is_closed = is_tcp and name.startswith("connect") and checker.is_closed(address[1])
        if is_closed or _is_name(address[0]):
            _check_address(sock, address)
        if not is_closed:
            return method(sock, *arguments[:-1], address)
        # The guard knows hosts and callers, which Landlock does not, and has let this one through.
        error = checker.connect_past_landlock(sock.fileno(), (_text(address[0]), *address[1:]))
        if error and name == "connect":
            raise OSError(error, os.strerror(error))
        return None if name == "connect" else error

    return checked


def _wrap_look_up(module: object, name: str, addresses: Callable[[Any], Iterable[str]]) -> None:
    """Patch a resolver function, so that the checker can redirect its name and learns its result."""
    function = getattr(module, name)

    @wraps(function)
    def look_up(host: Any, *arguments: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        if not (_checkers and _is_name(host)):
            return function(host, *arguments, **keywords)
        checker = _checkers[-1]
        served = checker.redirect(_text(host), None, socket.AF_INET)
        found = function(served[0] if served else host, *arguments, **keywords)
        checker.resolved(_text(host), list(addresses(found)))
        return found

    setattr(module, name, look_up)


def _wrap_getnameinfo(
    getnameinfo: Callable[[Any, int], tuple[str, str]],
) -> Callable[[Any, int], tuple[str, str]]:
    """Let a numeric `getnameinfo` pass, since it asks no server. The audit event does not show the flag."""

    @wraps(getnameinfo)
    def wrapper(address: Any, flags: int) -> tuple[str, str]:
        __tracebackhide__ = True
        if flags & socket.NI_NUMERICHOST and not _is_name(address[0]):
            return address[0], getnameinfo(("127.0.0.1", address[1]), flags)[1]
        return getnameinfo(address, flags)

    return wrapper


def _is_host_and_port(address: object) -> bool:
    if not (isinstance(address, tuple) and len(address) >= 2):
        return False
    return isinstance(address[0], (str, bytes)) and isinstance(address[1], int)


def _is_name(host: object) -> bool:
    if not isinstance(host, (str, bytes)):
        return False
    try:
        ip_address(_text(host).partition("%")[0])
    except ValueError:
        return True
    return False


def _text(host: str | bytes | bytearray) -> str:
    return host if isinstance(host, str) else host.decode(errors="replace")


class DriverCall(NamedTuple):
    """A driver is about to connect."""

    driver: str
    #: The callable's name within the driver.
    path: str
    arguments: Sequence[Any]
    keywords: Mapping[str, Any]
    #: What the driver raises when a server does not answer.
    error: Callable[[str], Exception]


class DriverChecker(Protocol):
    """Decides about each connect call of a C driver."""

    def check_driver(self, call: DriverCall) -> None:
        """Raise to stop the call."""

    def cannot_wrap(self, driver: str, path: str, why: str) -> NoReturn:
        """Raise, because the driver's connections would go unseen."""


class ImportWatch:
    """Calls `on_import` with each of these modules: at once if it is imported already, or else when it is."""

    def __init__(self, names: Sequence[str], on_import: Callable[[str, ModuleType], None]) -> None:
        self._names = names
        self._on_import = on_import
        self._finding: set[str] = set()
        for name in names:
            if module := sys.modules.get(name):
                on_import(name, module)
        sys.meta_path.insert(0, self)

    def close(self) -> None:
        """Watch no longer."""
        self._names = ()
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Called by the import system. Give a watched module a loader that calls `on_import` afterwards."""
        if name not in self._names or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = find_spec(name)
        finally:
            self._finding.discard(name)
        if spec and spec.loader:
            spec.loader = _NotifyingLoader(spec.loader, partial(self._on_import, name))  # type: ignore[assignment]
        return spec


class DriverWatch:
    """Shows the checker each connect call. `clients` maps a driver's module to its functions that connect."""

    def __init__(self, clients: Mapping[str, Sequence[str]], checker: DriverChecker) -> None:
        self._clients = clients
        self._checker = checker
        self._undo: list[Callable[[], None]] = []
        self._undo.append(ImportWatch(list(clients), self._wrap).close)

    def close(self) -> None:
        """Give the drivers their own functions back."""
        for undo in reversed(self._undo):
            undo()

    def _wrap(self, driver: str, module: ModuleType) -> None:
        error = getattr(module, "OperationalError", ConnectionRefusedError)
        for path in self._clients[driver]:
            *parents, name = path.split(".")
            try:
                owner = reduce(getattr, parents, module)
                original = vars(owner).get(name) or getattr(owner, name)
                setattr(owner, name, self._checked(original, partial(DriverCall, driver, path, error=error)))
            except (AttributeError, TypeError) as failure:
                self._checker.cannot_wrap(driver, path, str(failure))
            self._undo.append(partial(setattr, owner, name, original))

    def _checked(self, original: Any, describe: Callable[..., DriverCall], skipped: int = 0) -> Any:
        """Wrap a function or class in the check. `skipped` is 1 to leave out `cls` or `self`."""
        from inspect import iscoroutinefunction

        if isinstance(original, classmethod):
            return classmethod(self._checked(original.__func__, describe, 1))
        if isinstance(original, type):
            init = self._checked(original.__init__, describe, 1)  # type: ignore[misc]
            return type(original.__name__, (original,), {"__init__": init, "__module__": original.__module__})

        @wraps(original)
        def checked(*arguments: Any, **keywords: Any) -> Any:
            __tracebackhide__ = True
            self._checker.check_driver(describe(arguments[skipped:], keywords))
            return original(*arguments, **keywords)

        @wraps(original)
        async def checked_later(*arguments: Any, **keywords: Any) -> Any:
            __tracebackhide__ = True
            return await checked(*arguments, **keywords)

        # mock.patch and others ask whether it is a coroutine function.
        return checked_later if iscoroutinefunction(original) else checked


def loop_destinations(
    driver: str, arguments: Sequence[Any], keywords: dict[str, Any]
) -> Iterator[tuple[str, int, None]]:
    """The destination of uvloop's `create_connection(factory, host, port)`, unless it is given a socket."""
    given = dict(zip(("host", "port"), arguments[2:], strict=False)) | keywords
    if isinstance(given.get("host"), str) and str(given.get("port")).isdecimal():
        yield given["host"], int(given["port"]), None


class _NotifyingLoader:
    """Runs a module with its own loader, and then calls `on_import`."""

    def __init__(self, loader: Any, on_import: Callable[[ModuleType], None]) -> None:
        self._loader = loader
        self._on_import = on_import

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        self._on_import(module)
