"""The one protocol between the processes of a run, and the requests that a sealed process can make with it.

A request is one connection to a unix socket. Each side sends one line of JSON, and may attach file
descriptors. Whatever the request has set up lasts until the connection closes, so a killed process leaves
nothing behind.

Requests go by default to the supervisor of the seal, which answers in `egress/namespace_host.py`. Requests
for a server go to the socket file of the process that owns it (`runtime/sharing.py`).
"""

import json
import os
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from socket import SocketType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from concurrent.futures import Future

# An abstract name belongs to a network namespace: it answers only inside, whatever the variables say.
CONTROL_SOCKET = "\0seamkit-seal"
#: In the runner's container, this leads to the process on the host that owns the servers.
RUNNER_SOCKET = "/tmp/seamkit-runner.sock"
_LONGEST_MESSAGE = 1 << 18
_MOST_DESCRIPTORS = 16


class SealRequest:
    """Sends one request, and waits for its `answer` and `descriptors`. Its effects last until `close`."""

    def __init__(
        self, name: str, *arguments: object, descriptors: Sequence[int] = (), to: str = CONTROL_SOCKET
    ) -> None:
        # Not `socket.socket`, which pytest-socket and gevent replace.
        self._connection = SocketType(socket.AF_UNIX)
        try:
            self._connection.settimeout(None)  # a test suite may have set a default
            self._connection.connect(to)
            send(self._connection, [name, *arguments], descriptors)
            self.answer, self.descriptors = receive(self._connection)
        except BaseException:
            self._connection.close()
            raise

    def close(self) -> None:
        """End the request, and wait until the other process has undone its effects."""
        with suppress(OSError), closing(self._connection):
            self._connection.shutdown(socket.SHUT_WR)
            self._connection.recv(1)


def ask(name: str, *arguments: object, to: str = CONTROL_SOCKET) -> tuple[Any, list[int]]:
    """Make a request that leaves nothing to undo. Return the answer and its descriptors."""
    request = SealRequest(name, *arguments, to=to)
    request.close()
    return request.answer, request.descriptors


class IncomingRequest:
    """A request as the answering process sees it."""

    def __init__(self, descriptors: list[int], undo: ExitStack) -> None:
        #: The sockets that came with the request.
        self.received = [undo.enter_context(socket.socket(fileno=descriptor)) for descriptor in descriptors]
        #: The file descriptors to send back with the answer.
        self.handed_back: list[int] = []
        #: Clean-up that runs when the asking process closes the request, or dies.
        self.undo = undo


def serve_requests(listener: socket.socket, answers: Mapping[str, Callable[..., object]]) -> "Future[None]":
    """Answer each request on a thread of its own, until `listener` is shut down.

    `answers` has a function for each request's name. It gets the `IncomingRequest` and the arguments.
    """
    from seamkit.core.tasks import in_background  # `egress/launcher.py` must start quickly

    def accept() -> None:
        with suppress(OSError):
            while True:
                in_background("request", partial(answer, listener.accept()[0]))

    def answer(connection: socket.socket) -> None:
        with connection, suppress(OSError), ExitStack() as undo:
            connection.settimeout(None)
            (name, *arguments), descriptors = receive(connection)
            request = IncomingRequest(descriptors, undo)
            try:
                result = answers[name](request, *arguments)
            except Exception as error:
                result = error if isinstance(error, OSError) else OSError(str(error))
            send(connection, result, request.handed_back)
            connection.recv(1)  # returns when the other side closes the request

    listener.listen(socket.SOMAXCONN)
    return in_background("requests", accept)


def send(channel: SocketType, value: object, descriptors: Sequence[int] = ()) -> None:
    """Send one message: a JSON value, or an `OSError` for `receive` to raise."""
    message = {"value": value}
    if isinstance(value, OSError):
        message = {"error": [value.errno, value.strerror or str(value)]}
    line = f"{json.dumps(message)}\n".encode()
    if descriptors:
        socket.send_fds(channel, [line], descriptors)  # type: ignore[arg-type]
    else:
        channel.sendall(line)


def receive(channel: SocketType) -> tuple[Any, list[int]]:
    """Return the next message and its descriptors. Raises `ConnectionResetError` if the sender has gone."""
    data, descriptors, _, _ = socket.recv_fds(channel, _LONGEST_MESSAGE, _MOST_DESCRIPTORS)  # type: ignore[arg-type]
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    if not data:
        raise ConnectionResetError("the process that keeps the seal has gone")
    while not data.endswith(b"\n") and (more := channel.recv(_LONGEST_MESSAGE)):
        data += more
    message = json.loads(data)
    if "error" in message:
        raise OSError(*message["error"])
    return message["value"], descriptors


def is_inside() -> bool:
    """Whether the calling thread is inside a seal."""
    if sys.platform != "linux":
        return False
    with closing(SocketType(socket.AF_UNIX)) as probe:
        probe.settimeout(None)
        return probe.connect_ex(CONTROL_SOCKET) == 0


def in_runner() -> bool:
    """Whether this process is in the runner's container, whose compose file sets the variable."""
    return os.environ.get("SEAMKIT_IN_RUNNER") == "1"


def listen(address: tuple[str, int] | str) -> SocketType:
    """Inside a seal: listen on any port, or at a socket file that no process outside this seal sees."""
    _, [descriptor] = ask("listen", address)
    listener = SocketType(fileno=descriptor)
    listener.settimeout(None)
    return listener


def relay_outside(listeners: Sequence[SocketType], server: tuple[str, int]) -> SealRequest | None:
    """Give `listeners` to the supervisor, which relays them to one of the run's servers in one hop.

    Return None where there is no seal, or `server` is not outside it. The listeners are then still the
    caller's.
    """
    if not is_inside():
        return None
    request = SealRequest("relay", *server, descriptors=[listener.fileno() for listener in listeners])
    if not request.answer:
        request.close()
        return None
    for listener in listeners:
        listener.close()
    return request


def container_log(container: str, since: float | None) -> str | None:
    """Have the supervisor read a container's log. None without a seal, or for another run's container."""
    if in_runner():
        return str(ask("container_log", container, since, to=RUNNER_SOCKET)[0])
    if not is_inside():
        return None
    for descriptor in ask("container_log", container, since)[1]:
        with os.fdopen(descriptor, encoding="utf-8", errors="replace") as log:
            return log.read()
    return None


def signal_container(container: str, number: int) -> bool:
    """Have the supervisor signal a container. False without a seal, or for another run's container."""
    if in_runner():
        return bool(ask("signal_container", container, number, to=RUNNER_SOCKET)[0])
    return is_inside() and bool(ask("signal_container", container, number)[0])
