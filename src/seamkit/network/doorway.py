"""Makes a warm stack's native servers reachable. They stay in a namespace after their run has ended.

The doorway is a process in that namespace. It holds listeners on the machine's loopback, and relays each to
its server. A later seal has a relay of its own, so the doorway hands that a connected socket instead.
"""

import socket
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from socket import SocketType

from seamkit.core.tasks import in_background
from seamkit.network import ipc, sockets
from seamkit.network.relay import Relay


def socket_name(port: int, worker: str = "") -> str:
    """The file, in a run's folder, at which all or one `worker` get connections for a port of the machine."""
    return f"way{worker}-{port}"  # short, as the path of a socket must be


@contextmanager
def command(holders: Mapping[int, SocketType], folder: Path) -> Iterator[tuple[list[str], list[int]]]:
    """A doorway's command line, and the descriptors that it must inherit.

    `holders` has, for each port of a server, a socket that is bound to a port of the machine.
    """
    argv, descriptors = [sys.executable, "-m", __name__], []
    with ExitStack() as stack:
        for port, holder in holders.items():
            holder.listen(socket.SOMAXCONN)
            path = folder / socket_name(holder.getsockname()[1])
            unix_socket = stack.enter_context(closing(sockets.listening(str(path))))
            path.chmod(0o600)
            argv.append(f"{port}:{holder.fileno()}:{unix_socket.fileno()}")
            descriptors += [holder.fileno(), unix_socket.fileno()]
        yield argv, descriptors


def connect_through(path: str, port: int) -> socket.socket:
    """A connection to the server at a port of the machine, without the relay of the doorway at `path`."""
    with suppress(OSError), closing(sockets.connect(path)) as unix_socket:
        _, [descriptor] = ipc.receive(unix_socket)
        return socket.socket(fileno=descriptor)
    return socket.create_connection(("127.0.0.1", port), 30)  # the file may be a dead doorway's


@contextmanager
def handing_out(path: Path, port: int) -> Iterator[None]:
    """Within the block, let this user's `connect_through` reach a port of this process's network."""
    with closing(sockets.bound(str(path))) as unix_socket:
        path.chmod(0o600)
        unix_socket.listen(socket.SOMAXCONN)
        has_ended = threading.Event()
        serving = in_background("doorway", partial(_hand_out_connections, unix_socket, port, has_ended))
        try:
            yield
        finally:
            path.unlink(missing_ok=True)
            has_ended.set()
            unix_socket.shutdown(socket.SHUT_RDWR)
            serving.result()


def _hand_out_connections(unix_socket: SocketType, port: int, has_ended: threading.Event) -> None:
    while not has_ended.is_set():
        try:
            with closing(sockets.accept(unix_socket)) as client, closing(_connect(port)) as connection:
                ipc.send(client, None, [connection.fileno()])
        except OSError:
            has_ended.wait(0.05)  # the server has died, or there is no descriptor left


def _connect(port: int) -> SocketType:
    return sockets.connect(("127.0.0.1", port), None)


def _serve(arguments: list[str]) -> None:
    import resource

    # Each relayed connection takes two descriptors.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    never = threading.Event()
    for argument in arguments:
        port, listener, unix_socket = map(int, argument.split(":"))
        Relay(SocketType(fileno=listener), partial(_connect, port))
        in_background("doorway", partial(_hand_out_connections, SocketType(fileno=unix_socket), port, never))
    never.wait()


if __name__ == "__main__":
    _serve(sys.argv[1:])
