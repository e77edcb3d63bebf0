"""The one relay, which passes each connection on to a server, and the gateway that is built on it.

A `Relay` accepts connections and makes a `Link` for each. A `carry` function then moves the link's bytes,
with one thread for each direction. The default, `pass_on`, changes nothing. Faults supply another.

A `Gateway` is a relay that reads the server's protocol and may change what it passes on. A lease puts one in
front of a server that cannot report or limit what one worker's clients do.
"""

import io
import os
import select
import socket
import struct
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from socket import SocketType
from typing import Any, TypeVar

from seamkit.core.clock import pause
from seamkit.core.tasks import in_background
from seamkit.network import sockets

CHUNK = 1 << 16
T = TypeVar("T")
Watchers = Sequence[Callable[[bytes], None]]


class Link:
    """A client's connection, and the one to the server that is made for it."""

    def __init__(self, client: SocketType, connect: Callable[[], SocketType]) -> None:
        self.client = client
        #: None until `connect` is called.
        self.server: SocketType | None = None
        self.is_cut = False
        self._connect = connect
        self._resets = False
        self._lock = threading.Lock()
        self._closed = threading.Event()

    def connect(self) -> SocketType:
        """Make a connection to the server, in place of any earlier one."""
        server = self._connect()
        with self._lock:
            if self.server:
                self.server.close()
            self.server = server
        if self.is_cut:
            raise ConnectionAbortedError
        server.settimeout(None)
        sockets.send_at_once(server)
        return server

    def both_ways(self, requests: Callable[[], None], replies: Callable[[], None]) -> None:
        """Run a function for each direction until both return. An `OSError` in either cuts the link."""

        def run(direction: Callable[[], None]) -> None:
            try:
                direction()
            except OSError:
                self.cut()

        other = in_background("relay", partial(run, replies))
        run(requests)
        other.result()

    def pass_end(self, sink: SocketType) -> None:
        """Tell `sink` that its peer sends no more. `sink` may still answer."""
        if not self.is_cut:
            sink.shutdown(socket.SHUT_WR)

    def cut(self, *, reset: bool = True) -> None:
        """End both connections, the client's with a reset unless told otherwise."""
        if not self.is_cut:
            self._resets, self.is_cut = reset, True
        # SHUT_RD wakes the reading thread and sends nothing, so that all the client sees is the reset.
        self._shut_down(socket.SHUT_RD if self._resets else socket.SHUT_RDWR)

    def wait_until_closed(self) -> None:
        """After `cut`, from another thread: return once the client has been sent its reset."""
        if not self._closed.wait(0.5):
            self._shut_down(socket.SHUT_RDWR)  # a thread is writing to a client that does not read
            self._closed.wait(2)

    def serve(self, carry: Callable[["Link"], None]) -> None:
        """Run `carry`, and close both connections."""
        try:
            self.client.settimeout(None)
            sockets.send_at_once(self.client)
            carry(self)
        except OSError:
            self.cut()  # a reset is also the nearest thing to the server's refusal
        finally:
            with self._lock:
                if self._resets:
                    sockets.reset_on_close(self.client)
                for end in filter(None, (self.server, self.client)):
                    end.close()
            self._closed.set()

    def _shut_down(self, how_for_client: int) -> None:
        with self._lock:
            for end in filter(None, (self.client, self.server)):
                only_reading = end is self.client and how_for_client == socket.SHUT_RD
                # One side at a time: macOS refuses SHUT_RDWR whole once the reading side is shut.
                for how in [socket.SHUT_RD] if only_reading else [socket.SHUT_WR, socket.SHUT_RD]:
                    with suppress(OSError):
                        end.shutdown(how)


def pass_on(link: Link, see_requests: Watchers = (), see_replies: Watchers = ()) -> None:
    """Copy the bytes in both directions, unchanged. The watchers of a direction get its bytes first."""
    client, server = link.client, link.connect()
    link.both_ways(
        partial(_copy, link, client, server, see_requests), partial(_copy, link, server, client, see_replies)
    )


class Relay:
    """Accepts connections on listening sockets, and passes each on to one server.

    `connect` reaches the server, or raises `OSError`. `carry` moves one connection's bytes, on a thread of
    its own.
    """

    def __init__(
        self,
        listener: SocketType | Sequence[SocketType],
        connect: Callable[[], SocketType],
        carry: Callable[[Link], None] = pass_on,
    ) -> None:
        self._listeners = list(listener) if isinstance(listener, Sequence) else [listener]
        self._connect = connect
        self._carry = carry
        self._links: set[Link] = set()
        self._woken, self._wake = os.pipe()
        self._accepting = in_background("relay", self._accept)

    def close(self, *, reset: bool = False) -> None:
        """Stop listening, and end every open connection."""
        if not self._listeners:
            return
        os.write(self._wake, b"!")
        self._accepting.result()
        while self._listeners:
            self._listeners.pop().close()
        os.close(self._wake)
        os.close(self._woken)
        cut_all(list(self._links), reset=reset)

    def _accept(self) -> None:
        listeners = {listener.fileno(): listener for listener in self._listeners}
        waiting = select.poll()
        for descriptor in (self._woken, *listeners):
            waiting.register(descriptor, select.POLLIN)
        for listener in listeners.values():
            listener.setblocking(False)
        while self._woken not in (ready := dict(waiting.poll())):
            for descriptor in ready:
                try:
                    link = Link(sockets.accept(listeners[descriptor]), self._connect)
                except OSError:
                    pause(0.05)  # out of descriptors, until a connection ends
                else:
                    self._links.add(link)
                    in_background("relay", partial(self._serve, link))

    def _serve(self, link: Link) -> None:
        try:
            link.serve(self._carry)
        finally:
            self._links.discard(link)


def cut_all(links: Sequence[Link], *, reset: bool = True) -> None:
    """Cut the links, and return once their clients have been told."""
    for link in links:
        link.cut(reset=reset)
    for link in links:
        link.wait_until_closed()


def _copy(link: Link, source: SocketType, sink: SocketType, watchers: Watchers) -> None:
    while (data := source.recv(CHUNK)) and not link.is_cut:
        for watcher in watchers:
            watcher(data)
        sink.sendall(data)
        if len(data) == CHUNK and not watchers and hasattr(os, "splice"):
            _splice(source, sink)
            break
    link.pass_end(sink)


def _splice(source: SocketType, sink: SocketType) -> None:
    """Have the kernel copy the rest. That is faster for bulk, but takes two more descriptors."""
    out_of_pipe, into_pipe = os.pipe()
    try:
        while waiting := os.splice(source.fileno(), into_pipe, CHUNK):
            while waiting:
                waiting -= os.splice(out_of_pipe, sink.fileno(), waiting)
    finally:
        os.close(out_of_pipe)
        os.close(into_pipe)


class Stream:
    """One direction of a connection. What is written is sent on before `source` next waits for bytes."""

    def __init__(self, receive: Callable[[Any], int], send: Callable[[bytes], None]) -> None:
        self.source = io.BufferedReader(_Reader(receive, self.flush), CHUNK)
        self._send = send
        self._unsent: list[bytes] = []
        self._lock = threading.Lock()

    def read(self, size: int) -> bytes:
        """Exactly so many bytes. Raises `EOFError` where the sender has gone."""
        data = self.source.read(size)
        if len(data) < size:
            raise EOFError
        return data

    def write(self, data: bytes) -> None:
        """Pass `data` on in one piece. Any thread may write."""
        with self._lock:
            self._unsent.append(data)

    def flush(self) -> None:
        """Send what has been written."""
        with self._lock:
            if self._unsent:
                data, self._unsent = b"".join(self._unsent), []
                self._send(data)


class Conversation:
    """One client's connection through a gateway. Subclasses read or change it; this one only copies."""

    #: The port of the client's end.
    client_port = 0

    def __init__(self, requests: Stream, replies: Stream) -> None:
        self.requests = requests
        self.replies = replies

    def carry_requests(self) -> None:
        """Runs until the client has no more to send. An `EOFError` means the same."""
        _copy_stream(self.requests)

    def carry_replies(self) -> None:
        """Runs on another thread, until the server has no more to send."""
        _copy_stream(self.replies)


class Gateway:
    """Listens on loopback, and has `converse` make a `Conversation` for each client.

    `connect` reaches the server, over TLS or not.
    """

    def __init__(
        self, connect: Callable[[], SocketType], converse: Callable[[Stream, Stream], Conversation]
    ) -> None:
        listener = sockets.listening(("127.0.0.1", 0))
        #: The host and the port, as a URL has them.
        self.address = f"127.0.0.1:{listener.getsockname()[1]}"
        self._converse = converse
        self._relay = Relay(listener, connect, self._carry)

    def close(self) -> None:
        """Stop listening, and end every connection."""
        self._relay.close()

    def _carry(self, link: Link) -> None:
        client, server = link.client, link.connect()
        ends = _SharedTls(server) if hasattr(server, "cipher") else server
        requests, replies = Stream(client.recv_into, ends.sendall), Stream(ends.recv_into, client.sendall)
        conversation = self._converse(requests, replies)
        conversation.client_port = client.getpeername()[1]

        def run(carry: Callable[[], None], stream: Stream, sink: SocketType) -> None:
            try:
                carry()
            except EOFError:
                pass
            except (ValueError, LookupError, struct.error):  # These bytes are not of the protocol.
                raise ConnectionAbortedError from None
            stream.flush()
            if not link.is_cut:
                SocketType.shutdown(sink, socket.SHUT_WR)  # A TLS socket's own method would stop decrypting.

        link.both_ways(
            partial(run, conversation.carry_requests, requests, server),
            partial(run, conversation.carry_replies, replies, client),
        )


class _Reader(io.RawIOBase):
    def __init__(self, receive: Callable[[Any], int], before_waiting: Callable[[], None]) -> None:
        self._receive = receive
        self._before_waiting = before_waiting

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._before_waiting()
        return self._receive(buffer)


class _SharedTls:
    """A TLS socket behind a lock, since OpenSSL does not let one thread read while another writes."""

    def __init__(self, connection: SocketType) -> None:
        connection.setblocking(False)
        self._connection = connection
        self._lock = threading.Lock()

    def recv_into(self, buffer: Any) -> int:
        return self._when_ready(partial(self._connection.recv_into, buffer))

    def sendall(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._when_ready(partial(self._connection.send, rest[:CHUNK])) :]

    def _when_ready(self, step: Callable[[], T]) -> T:
        import ssl

        while True:
            try:
                with self._lock:
                    return step()
            except (ssl.SSLWantReadError, BlockingIOError):
                event = select.POLLIN
            except ssl.SSLWantWriteError:
                event = select.POLLOUT
            waiting = select.poll()
            waiting.register(self._connection, event)
            waiting.poll(1000)


def take_all(noted: set[T]) -> set[T]:
    """Empty a set and give what it held. Nothing is lost that a gateway's thread adds meanwhile."""
    return {noted.pop() for _ in range(len(noted))}


def ports_of_this_process() -> set[int]:
    """The local ports of its TCP sockets, which tell a test's own client from another program's."""
    import psutil

    return {link.laddr.port for link in psutil.Process().net_connections("tcp") if link.laddr}


def _copy_stream(stream: Stream) -> None:
    while data := stream.source.read1(CHUNK):
        stream.write(data)
