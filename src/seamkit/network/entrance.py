"""Decides at which address clients reach a lease: the server's own, or a relay's.

A relay is needed for `faults`, and for a `local_port` on which the server does not listen itself. A
`local_port` comes with the type's usual socket files. Neither is ever taken from somebody else's server.
"""

import errno
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from socket import SocketType
from typing import TYPE_CHECKING
from urllib.parse import parse_qs, unquote, urlsplit

from seamkit.config.validation import invalid
from seamkit.core.errors import ConfigError
from seamkit.core.urls import hosts_of, with_hosts
from seamkit.network import ipc, sockets
from seamkit.network.dialect import Dialect
from seamkit.network.relay import Link, Relay, pass_on
from seamkit.network.sockets import SOCKET_SUFFIX, Address
from seamkit.network.tap import Tap

if TYPE_CHECKING:
    from seamkit.network.faults import Network
_OR_SEAL = "Or run in a seal, which has ports of its own: `seamkit doctor` says how to get one here."
#: The fixed ports on which native servers of this process listen themselves, inside a seal.
taken_by_servers: set[int] = set()


class Entrance:
    """One lease's relays. With neither `local_port` nor `faults` there are none.

    `socket_files` are served along with `local_port`. Without a seal they are links to a socket in `folder`,
    and `track` is told of each, so that it is removed after a kill.
    """

    def __init__(
        self,
        key: str = "",
        local_port: int | None = None,
        faults: bool = False,
        socket_files: Sequence[str] = (),
        *,
        folder: Path | None = None,
        track: Callable[[Path], None] = lambda path: None,
    ) -> None:
        self._key = key
        self._local_port = local_port
        self._socket_files = socket_files
        self._folder = folder
        self._track = track
        self._inlets: dict[Address, _Inlet] = {}
        self._refusals = 0
        self._undo = ExitStack()
        #: Tells whether anything has reached the server, by whichever way.
        self.tap = self._undo.enter_context(closing(Tap(local_port)))
        #: The faults that tests can switch on. None unless the service has `faults = true`.
        self.faults: Network | None = None
        if faults:
            self.watch()

    def watch(self) -> None:
        """Lead clients through the relay, which counts their requests, even without `faults`."""
        from seamkit.network.faults import Network

        self.faults = self.faults or Network(self._refusing)

    @property
    def network(self) -> "Network":
        """The faults, or an error that says how to get them."""
        if self.faults is None:
            raise invalid(
                f"the connections to {self._key or 'this service'} cannot fail on purpose",
                f"Add `faults = true` to [tool.seamkit.services.{self._key or '<key>'}].",
            )
        return self.faults

    def open(
        self, url: str, port: int | None = None, *, default_port: int = 80, dialect: type[Dialect] = Dialect
    ) -> str:
        """Return `url` as clients should use it. `port` is for a server that must know it before it starts.

        The first server address that is opened gets `local_port`. Opening one again gives the same answer.
        """
        if not (self._local_port or self.faults):
            return url
        target = self._target(url, default_port)
        if target not in self._inlets:
            if self._local_port and not self._inlets:
                has_server = target == ("127.0.0.1", self._local_port) and target[1] in taken_by_servers
                fixed = LocalPort(
                    self._key,
                    self._local_port,
                    self._socket_files,
                    self._folder,
                    self._track,
                    has_server=has_server,
                )
                self._undo.callback(fixed.close)
                self._open_inlet(target, self._local_port, lambda _: fixed.listen())
            elif self.faults:
                self._open_inlet(target, port or 0, lambda port: [sockets.listening(("127.0.0.1", port))])
            else:
                return url
        inlet = self._inlets[target]
        if dialect is not Dialect:
            inlet.dialect = dialect
        return _with_address(url, f"127.0.0.1:{inlet.port}")

    def close(self) -> None:
        """End every fault and connection, and give the ports and socket files back."""
        if self.faults:
            self.faults.end_faults()
        self._inlets.clear()
        self._undo.close()

    def _target(self, url: str, default_port: int) -> Address:
        """The host and port, or the socket file, to which `url` leads."""
        url = url if "://" in url else f"//{url}"
        parts = urlsplit(url)
        if "," in hosts_of(url) or parts.scheme.endswith("+srv"):
            raise invalid(
                f"{self._key} has several addresses, and local_port and faults can lead to only one",
                "Name one host and port in its URL.",
            )
        # libpq also takes these from the query, and a folder as the host.
        query = {name: values[-1] for name, values in parse_qs(parts.query).items()}
        host = query.get("host") or unquote(parts.hostname or "127.0.0.1")
        port = int(query.get("port") or parts.port or (443 if parts.scheme == "https" else default_port))
        if not host.startswith("/"):
            return host, port
        names = [path.name for path in _socket_paths(self._socket_files, port)]
        return str(Path(host, *names[:1]))

    def _open_inlet(self, target: Address, port: int, listen: Callable[[int], list[SocketType]]) -> None:
        inlet = _Inlet(target, port, listen, self.faults)
        self._undo.callback(inlet.close)
        inlet.listen()
        self._inlets[target] = inlet

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        """Refuse every connection within the block, for `Network.down`. Blocks can be nested."""
        self._refusals += 1
        try:
            if self._refusals == 1:
                for inlet in self._inlets.values():
                    inlet.refuse()
            yield
        finally:
            self._refusals -= 1
            if not self._refusals:
                for inlet in self._inlets.values():
                    inlet.listen()


class _Inlet:
    """The listeners and the relay for one port of the server. `listen` makes listeners at a port, or at 0."""

    def __init__(
        self, target: Address, port: int, listen: Callable[[int], list[SocketType]], faults: "Network | None"
    ) -> None:
        self.port = port
        self.dialect = Dialect
        self._target = target
        self._listen = listen
        self._faults = faults
        self._open: Relay | ipc.SealRequest | SocketType | None = None

    def listen(self) -> None:
        self.close()
        listeners = self._listen(self.port)
        if not listeners:
            return
        self.port = self.port or listeners[0].getsockname()[1]
        if not self._faults and not isinstance(self._target, str):
            self._open = ipc.relay_outside(listeners, self._target)
        self._open = self._open or Relay(listeners, partial(sockets.connect, self._target), self._carry)

    def refuse(self) -> None:
        if isinstance(self._open, Relay):
            self._open.close(reset=True)
        # Keeps the port from other programs. macOS would leave the clients of such a socket waiting.
        if sys.platform == "linux":
            with suppress(PermissionError):
                self._open = sockets.bound(("127.0.0.1", self.port))

    def close(self) -> None:
        if self._open:
            self._open.close()
        self._open = None

    def _carry(self, link: Link) -> None:
        if self._faults:
            self._faults.carry(self.dialect(), link)
        else:
            pass_on(link)


def _with_address(url: str, address: str) -> str:
    if "://" not in url:
        return address
    parts = urlsplit(with_hosts(url, address))
    query = [pair for pair in parts.query.split("&") if not pair.startswith(("host=", "port="))]
    return parts._replace(query="&".join(query)).geturl()


class LocalPort:
    """Listens wherever a client may look for a service's well-known port: IPv4, IPv6 and socket files.

    `track` has a socket file removed if the run is killed. With `has_server`, the server itself is on the
    port.
    """

    def __init__(
        self,
        key: str,
        port: int,
        socket_files: Sequence[str],
        folder: Path | None,
        track: Callable[[Path], None],
        *,
        has_server: bool,
    ) -> None:
        self._track = track
        self._has_server = has_server
        self._key = key
        self._port = port
        self._paths = _socket_paths(socket_files, port)
        self._folder = folder
        self._link_target: Path | None = None
        self._undo = ExitStack()

    def listen(self) -> list[SocketType]:
        """New listeners. Call it again only after closing the earlier ones."""
        with ExitStack() as unless_all_open:
            listeners = []
            for listener in self._listen_in_seal() if ipc.is_inside() else self._listen_on_machine():
                unless_all_open.callback(listener.close)
                listeners.append(listener)
            unless_all_open.pop_all()
        return listeners

    def close(self) -> None:
        """Remove the socket files that were made on the machine."""
        self._undo.close()

    def _listen_in_seal(self) -> Iterator[SocketType]:
        if self._has_server:
            with suppress(OSError):  # most servers have taken this address too
                yield ipc.listen(("::1", self._port))
        else:
            yield from _on_loopback(self._key, self._port, ipc.listen)
        for path in self._paths:
            try:
                listener = ipc.listen(str(path))
            except OSError:
                _require_path_is_free(self._key, path)
            else:
                yield listener

    def _listen_on_machine(self) -> Iterator[SocketType]:
        check_local_port(self._key, self._port)
        yield from _on_loopback(self._key, self._port, sockets.listening)
        if not self._paths:
            return
        if self._link_target is None:
            folder = self._undo.enter_context(tempfile.TemporaryDirectory(prefix="port-", dir=self._folder))
            self._link_target = Path(folder, f"{self._port}{SOCKET_SUFFIX}")
            for path in self._paths:
                _require_path_is_free(self._key, path)
                if path.is_file():
                    continue
                with suppress(FileNotFoundError, PermissionError):  # such a folder holds nobody's socket
                    path.unlink(missing_ok=True)
                    self._track(path)
                    path.symlink_to(self._link_target)
                    self._undo.callback(_unlink, path, self._link_target)
        self._link_target.unlink(missing_ok=True)
        yield sockets.listening(str(self._link_target))


def check_local_port(key: str, port: int, socket_files: Sequence[str] = ()) -> None:
    """For a run that shares the machine's loopback: raise unless `local_port` can be served there."""
    # Outside Linux, a server that listens on all addresses does not stop a bind to one of them.
    hosts = ("127.0.0.1", "::1", *(() if sys.platform == "linux" else ("0.0.0.0", "::")))
    for probe in _on_loopback(key, port, sockets.bound, hosts):
        probe.close()
    for path in _socket_paths(socket_files, port):
        _require_path_is_free(key, path)


def _on_loopback(
    key: str,
    port: int,
    take: Callable[[tuple[str, int]], SocketType],
    hosts: Sequence[str] = ("127.0.0.1", "::1"),
) -> Iterator[SocketType]:
    for host in hosts:
        with _explaining_bind_errors(key, port):
            try:
                yield take((host, port))
            except OSError as error:
                lacks_ipv6 = ":" in host and error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)
                if not lacks_ipv6:
                    raise


@contextmanager
def _explaining_bind_errors(key: str, port: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            cause, remedy = f"{_who_uses_port(port)} is using it", "Stop that program."
        else:
            cause, remedy = str(error.strerror).lower(), "Choose a port above 1023."
        raise ConfigError(
            "INTEGRATION.LOCAL_PORT_UNAVAILABLE",
            f"{key} cannot be served at port {port} of this machine: {cause}",
            remedy=f"{remedy} {_OR_SEAL}",
        ) from None


def _socket_paths(patterns: Sequence[str], port: int) -> list[Path]:
    """The socket files for a port, each once although /var/run is usually a link to /run."""
    paths = (Path(pattern.replace("{port}", str(port))) for pattern in patterns)
    return list(dict.fromkeys(path.parent.resolve() / path.name for path in paths))


def _unlink(path: Path, target: Path) -> None:
    with suppress(OSError):
        if path.readlink() == target:  # a server may since have put its own socket there
            path.unlink()


def _require_path_is_free(key: str, path: Path) -> None:
    """Raise unless `path` is missing, a killed run's link, or a plain file such as a seal's mount point."""
    if not os.path.lexists(path) or path.is_file():
        return
    holder = "another server"
    if path.is_symlink() and str(path.readlink()).endswith(SOCKET_SUFFIX):
        try:
            sockets.connect(str(path.readlink()), 1).close()
        except (FileNotFoundError, ConnectionRefusedError):
            return
        except OSError:
            pass
        holder = "another run of seamkit"
    raise ConfigError(
        "INTEGRATION.LOCAL_PORT_UNAVAILABLE",
        f"{key} cannot be served at {path}: that socket file belongs to {holder}, which tests would reach",
        remedy=f"Stop it, or remove the file if it has already stopped. {_OR_SEAL}",
    )


def _who_uses_port(port: int) -> str:
    import psutil

    for process in psutil.process_iter():
        with suppress(psutil.Error):
            for connection in process.net_connections("tcp"):
                if connection.laddr[1] == port and connection.status == psutil.CONN_LISTEN:
                    return f"{process.name()} (process {process.pid})"
    return f"a program that this user cannot see (`sudo lsof -i :{port}` names it)"
