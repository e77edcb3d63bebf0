"""Carries any number of connections over one pair of pipes, from the runner's container to its host.

Pipes are the one channel that every Docker engine has: Docker Desktop cannot mount a socket file. The host
calls `Tunnel.offer`, and this file, run as a program in the container, then listens at that address. The
container can reach only what was offered.
"""

import json
import os
import socket
import struct
import sys
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from itertools import count
from pathlib import Path
from queue import SimpleQueue
from socket import SocketType
from typing import IO

from seamkit.core.tasks import in_background
from seamkit.network import sockets
from seamkit.network.sockets import Address

#: A message's kind, its connection's number, and the length of its body.
_HEADER = struct.Struct("!BII")
#: `_LISTEN` and `_OPEN` hold an address in the container. `_DATA` with no body ends one direction, and
#: `_CUT` ends both with a reset.
_LISTEN, _OPEN, _DATA, _CUT = range(4)
_CHUNK = 2**16


class Tunnel:
    """One end of the tunnel."""

    def __init__(self, reader: IO[bytes], writer: IO[bytes]) -> None:
        self._reader = reader
        self._writer = writer
        self._lock = threading.RLock()
        self._numbers = count()
        self._targets: dict[bytes, Callable[[], SocketType]] = {}
        #: For each connection, the messages that have arrived. A slow reader so holds up no other connection.
        self._inboxes: dict[int, SimpleQueue[tuple[int, bytes | None]]] = {}

    def offer(self, address: Address, connect: Callable[[], SocketType]) -> None:
        """Have the other end listen at `address`, and lead each connection to one that `connect` makes here.

        At an abstract name of a unix socket, each message is carried as one datagram.
        """
        name = json.dumps(address).encode()
        with self._lock:
            if name not in self._targets:
                self._targets[name] = connect
                self._send(_LISTEN, 0, name)

    def serve(self) -> None:
        """Act on the other end's messages, in order, until it has gone."""
        while len(header := self._reader.read(_HEADER.size)) == _HEADER.size:
            kind, number, length = _HEADER.unpack(header)
            body = self._reader.read(length)
            if kind == _LISTEN and not self._targets:  # Only the end that offers nothing takes orders.
                if listener := _listen(json.loads(body)):
                    in_background("tunnel", partial(self._accept, listener, body))
            elif kind == _OPEN:
                self._inboxes[number] = SimpleQueue()
                in_background("tunnel", partial(self._connect, number, body))
            elif inbox := self._inboxes.get(number):
                inbox.put((kind, body))
        for inbox in list(self._inboxes.values()):
            inbox.put((_CUT, b""))

    def _accept(self, listener: SocketType, name: bytes) -> None:
        while True:
            connection, number = sockets.accept(listener), next(self._numbers)
            sockets.send_at_once(connection)
            self._inboxes[number] = SimpleQueue()
            self._send(_OPEN, number, name)
            in_background("tunnel", partial(self._carry, number, connection))

    def _connect(self, number: int, name: bytes) -> None:
        try:
            connection = self._targets[name]()
        except (KeyError, OSError):
            del self._inboxes[number]
            self._send(_CUT, number, b"")
        else:
            self._carry(number, connection)

    def _carry(self, number: int, connection: SocketType) -> None:
        inbox = self._inboxes[number]
        is_stream = connection.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE) == socket.SOCK_STREAM

        def send_out() -> None:
            ending = _CUT
            with suppress(OSError):
                while data := connection.recv(_CHUNK):
                    self._send(_DATA, number, data)
                ending = _DATA if is_stream else _CUT
            self._send(ending, number, b"")
            inbox.put((ending, None))  # None stands for the end of this direction.

        with closing(connection):
            connection.settimeout(None)
            sending = in_background("tunnel", send_out)
            try:
                _deliver(inbox, connection)
            except OSError:
                self._send(_CUT, number, b"")
                sockets.reset_on_close(connection)
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RD)  # wakes `send_out`
            del self._inboxes[number]
            sending.result()

    def _send(self, kind: int, number: int, body: bytes) -> None:
        # After the other end has gone, `serve` ends every connection.
        with self._lock, suppress(OSError, ValueError):
            self._writer.write(_HEADER.pack(kind, number, len(body)) + body)
            self._writer.flush()


def _deliver(inbox: SimpleQueue[tuple[int, bytes | None]], connection: SocketType) -> None:
    """Write what arrives until both directions have ended. Raises `OSError` if the connection is cut."""
    open_directions = 2
    while open_directions:
        kind, data = inbox.get()
        if kind == _CUT:
            raise ConnectionResetError
        if data:
            connection.sendall(data)
            continue
        open_directions -= 1
        if data is not None:
            with suppress(OSError):  # the peer has gone, and what it sent is still to be passed on
                connection.shutdown(socket.SHUT_WR)


def _listen(address: str | tuple[str, int]) -> SocketType | None:
    """A listener. None for a socket file that is there already, as one in the project's folder is."""
    if not isinstance(address, str):
        return sockets.listening((*address,))
    if address.startswith("\0"):
        listener = SocketType(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        listener.bind(address)
        listener.listen(socket.SOMAXCONN)
        return listener
    Path(address).parent.mkdir(parents=True, exist_ok=True)
    return None if Path(address).exists() else sockets.listening(address)


if __name__ == "__main__":
    os.umask(0)  # This may be root, and the command another user.
    Tunnel(sys.stdin.buffer, sys.stdout.buffer).serve()
