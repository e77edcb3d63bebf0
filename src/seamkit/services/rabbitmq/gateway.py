"""The address that a lease gives its clients, and what a reset does on their connections.

The broker's statistics are seconds old, and only a consumer's own connection can cancel it. So clients come
through a gateway, which notes each request, and can send an AMQP method of its own on any connection. The
client never sees the answer to such a method. A worker's connection is left alone: one of a `process`, or of
a wide fixture's thread.
"""

import re
import secrets
import struct
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from socket import SocketType
from typing import NamedTuple

from seamkit.core.clock import poll
from seamkit.network.relay import CHUNK, Conversation, Gateway, Stream, ports_of_this_process
from seamkit.services.rabbitmq.inventory import Address
from seamkit.spi import Activity

#: Seconds for a consumer that still runs to come back.
REJOIN_TIMEOUT = 0.3
_ANSWER_TIMEOUT = 10.0
_GREETING = b"AMQP\x00\x00\x09\x01"
_METHOD, _CONTENT_HEADER, _BODY = 1, 2, 3
_HEARTBEAT = 8
_CONNECTION_CLASS, _CHANNEL_CLASS = 10, 20
# Methods, by class and number. The answer to each has the next number.
_TUNE_OK, _OPEN, _CLOSE = (10, 31), (10, 40), (10, 50)
_CHANNEL_OPEN, _CHANNEL_CLOSE = (20, 10), (20, 40)
_EXCHANGE_DECLARE, _QUEUE_DECLARE, _QUEUE_DECLARED, _QUEUE_DELETE = (40, 10), (50, 10), (50, 11), (50, 40)
_QOS, _CONSUME, _CANCEL, _PUBLISH, _DELIVER = (60, 10), (60, 20), (60, 30), (60, 40), (60, 60)
_GET, _GOT, _ACK_REJECT_NACK = (60, 70), (60, 71), ((60, 80), (60, 90), (60, 120))
_RETURN = (60, 50)
_CONFIRM, _TRANSACT, _COMMIT, _ROLLBACK = (85, 10), (90, 10), (90, 20), (90, 30)
_PASSIVE, _EXCLUSIVE = 1, 4
#: Replies to one channel's own requests, which no other test can send to.
_DIRECT_REPLY = "amq.rabbitmq.reply-to"
#: A consumer's argument that starts it before a stream's end. With a timestamp it chooses for itself.
_REPLAYS = re.compile(rb"\x0fx-stream-offset(?!T|[Sx]\x00\x00\x00\x04next)")
Method = tuple[int, int]


class Consumer(NamedTuple):
    """One `basic.consume`."""

    connection: "_Connection"
    channel: int
    tag: bytes
    queue: Address


class Clients:
    """The application's connections, which come in at `address`. `connect` reaches the broker."""

    def __init__(self, connect: Callable[[], SocketType], has_background_clients: Callable[[], bool]) -> None:
        #: What clients have done. The lease empties this set as it reads it.
        self.seen: set[Activity] = set()
        #: The streams whose earlier messages a consumer has asked for. The lease empties this set too.
        self.replayed: set[Address] = set()
        #: Why the broker closed a channel or a connection, or returned a message. The lease empties this.
        self.errors: deque[str] = deque(maxlen=10_000)
        #: Whether clients come through a further relay, which hides where they are.
        self.are_relayed = False
        self._has_background_clients = has_background_clients
        self._has_process = False
        self._connections: set[_Connection] = set()
        self._gateways = [Gateway(connect, partial(_Connection, self, self._connections))]
        self.address = self._gateways[0].address

    def watch_http(self, connect: Callable[[], SocketType]) -> str:
        """The address of a further gateway, for the management API."""
        self._gateways.append(Gateway(connect, partial(_HttpConnection, self.seen)))
        return self._gateways[-1].address

    def consumers(self) -> frozenset[Consumer]:
        """The present consumers of all connections."""
        return frozenset(found for link in list(self._connections) for found in list(link.consumers.values()))

    def accept_settings(self) -> None:
        """Make the channels' present prefetch the one that a reset goes back to."""
        for connection in list(self._connections):
            connection.accept_settings()

    @contextmanager
    def process_starting(self) -> Iterator[None]:
        """Treat the connections that appear inside the block as a worker's."""
        before = set(self._connections)
        yield
        self._has_process = True
        for connection in self._connections - before:
            connection.is_worker = True

    def put_back(self) -> None:
        """Undo changes of prefetch, and roll back transactions."""
        for connection in list(self._connections):
            if not connection.is_worker:
                connection.put_back()

    def cancel_leftovers(self, kept: Collection[Consumer]) -> list[Address]:
        """Cancel the consumers that are not `kept` or a worker's. Gives the queues of any that return."""
        self._adopt_late_workers(kept)
        if not (left := self._leftovers(kept)):
            return []
        for consumer in left:
            consumer.connection.cancel(consumer)
        returned = poll(lambda: self._leftovers(kept), timeout=REJOIN_TIMEOUT, interval=0.01)
        for consumer in returned:
            consumer.connection.is_worker = True
        return [] if self._has_background_clients() else [consumer.queue for consumer in returned]

    def delete_exclusive(self, queues: Collection[Address]) -> set[Address]:
        """Delete these exclusive queues, each through the connection that declared it.

        Returns the workers' exclusive queues, which stay.
        """
        staying: set[Address] = set()
        for connection in list(self._connections):
            if connection.is_worker:
                staying |= connection.exclusive
                continue
            for queue in connection.exclusive.intersection(queues):
                connection.delete(queue)
        return staying

    def close(self) -> None:
        """Stop listening, and end every connection."""
        for gateway in self._gateways:
            gateway.close()

    def _leftovers(self, kept: Collection[Consumer]) -> set[Consumer]:
        return {found for found in self.consumers() if found not in kept and not found.connection.is_worker}

    def _adopt_late_workers(self, kept: Collection[Consumer]) -> None:
        """Mark the connections of a worker that connected after its start had ended.

        They are those of another process, or beside a wide fixture's thread the very first consumers.
        """
        if not (left := self._leftovers(kept)):
            return
        in_background = self._has_background_clients()
        if not (in_background or self._has_process):
            return
        is_first, own_ports = left == self.consumers(), ports_of_this_process()
        for connection in {consumer.connection for consumer in left}:
            is_elsewhere = self._has_process if self.are_relayed else connection.client_port not in own_ports
            connection.is_worker = is_elsewhere or (in_background and is_first)


class _Connection(Conversation):
    """One client's AMQP connection. Any other protocol than 0-9-1 is passed on, and counts as a write."""

    def __init__(
        self, clients: Clients, connections: "set[_Connection]", requests: Stream, replies: Stream
    ) -> None:
        super().__init__(requests, replies)
        #: Whether it outlasts every checkpoint, as a process's does.
        self.is_worker = False
        #: By channel and tag.
        self.consumers: dict[tuple[int, bytes], Consumer] = {}
        self.exclusive: set[Address] = set()
        self._seen, self._replayed, self._errors = clients.seen, clients.replayed, clients.errors
        self._connections = connections
        self._vhost = ""
        self._last_channel = 65535
        self._speaks_091 = True
        #: Whether its end would give back messages, or take queues with it.
        self._holds_messages_or_queues = False
        #: By open channel: its prefetch for each consumer and for all of them, now and before the test.
        self._prefetch: dict[int, list[int]] = {}
        self._prefetch_before: dict[int, list[int]] = {}
        self._transacted: set[int] = set()
        self._uncommitted: set[int] = set()
        self._declaring_exclusive: set[int] = set()
        #: The answers to the gateway's own methods, each with what the client gets in its place.
        self._awaited: dict[tuple[int, Method], tuple[threading.Event, bytes]] = {}
        connections.add(self)

    def carry_requests(self) -> None:
        try:
            self._speaks_091 = (greeting := self.requests.read(8)) == _GREETING
            self.requests.write(greeting)
            while not self._speaks_091 and (data := self.requests.source.read1(CHUNK)):
                self._seen.add("written")
                self.requests.write(data)
            self._carry_frames()
        finally:
            self._end()

    def carry_replies(self) -> None:
        try:
            self.replies.source.peek(1)  # The client's greeting has come by then.
            if not self._speaks_091:
                super().carry_replies()
            while True:
                kind, channel, frame = _read_frame(self.replies)
                self.replies.write(self._from_broker(channel, frame) if kind == _METHOD else frame)
        finally:
            self._holds_messages_or_queues = False
            self._end()

    def accept_settings(self) -> None:
        self._prefetch_before = {channel: list(counts) for channel, counts in list(self._prefetch.items())}

    def put_back(self) -> None:
        for channel in list(self._uncommitted):
            self._uncommitted.discard(channel)
            self._call(channel, _ROLLBACK, b"")
        for channel, before in list(self._prefetch_before.items()):
            now = self._prefetch.get(channel, before)
            for is_global in (0, 1):
                if now[is_global] != before[is_global]:
                    now[is_global] = before[is_global]
                    self._call(channel, _QOS, struct.pack(">IHB", 0, before[is_global], is_global))

    def cancel(self, consumer: Consumer) -> None:
        """Cancel the consumer, and tell the client as if the broker had done so."""
        if self.consumers.pop((consumer.channel, consumer.tag), None):
            notice = _frame(consumer.channel, _CANCEL, _short_string(consumer.tag) + b"\x01")
            self._call(consumer.channel, _CANCEL, _short_string(consumer.tag) + b"\x00", notice)

    def delete(self, queue: Address) -> None:
        """Delete an exclusive queue, on a channel that the client does not use."""
        self.exclusive.discard(queue)
        channel = next(number for number in range(self._last_channel, 0, -1) if number not in self._prefetch)
        self._call(channel, _CHANNEL_OPEN, b"\x00")
        self._call(channel, _QUEUE_DELETE, b"\x00\x00" + _short_string(queue.name.encode()) + b"\x00")
        self._call(channel, _CHANNEL_CLOSE, struct.pack(">HBHH", 200, 0, 0, 0))

    def _call(self, channel: int, method: Method, arguments: bytes, for_client: bytes = b"") -> None:
        """Send a method to the broker and wait for its answer. The client gets `for_client` in its place."""
        answered, key = threading.Event(), (channel, (method[0], method[1] + 1))
        self._awaited[key] = (answered, for_client)
        if self in self._connections:
            with suppress(OSError):
                self.requests.write(_frame(channel, method, arguments))
                self.requests.flush()
                answered.wait(_ANSWER_TIMEOUT)

    def _carry_frames(self) -> None:
        # A message goes on in one piece, so that no method of the gateway's comes between its frames.
        unfinished: dict[int, list[bytes]] = {}
        missing: dict[int, int] = {}
        while True:
            kind, channel, frame = _read_frame(self.requests)
            if kind == _METHOD:
                frame = self._from_client(channel, frame)
                if _method_of(frame) == _PUBLISH:
                    unfinished[channel] = [frame]
                    continue
            elif kind in (_CONTENT_HEADER, _BODY):
                if kind == _CONTENT_HEADER:
                    missing[channel] = int.from_bytes(frame[11:19])
                else:
                    missing[channel] -= len(frame) - 8
                unfinished[channel].append(frame)
                if missing[channel] > 0:
                    continue
                frame = b"".join(unfinished.pop(channel))
            self.requests.write(frame)

    def _from_client(self, channel: int, frame: bytes) -> bytes:
        """Note what a client's method does, and return the frame to pass on."""
        method, arguments = _method_of(frame), frame[11:-1]
        if method[0] in (_CONNECTION_CLASS, _CHANNEL_CLASS):
            self._note_opening_or_closing(channel, method, arguments)
            return frame
        is_read = method in (_QOS, _GET, _CONFIRM, _TRANSACT)
        if method in (_EXCHANGE_DECLARE, _QUEUE_DECLARE):
            _, rest = _split_short_string(arguments[2:])
            flags = (_split_short_string(rest)[1] if method == _EXCHANGE_DECLARE else rest)[0]
            is_read = bool(flags & _PASSIVE)
            if method == _QUEUE_DECLARE and flags & _EXCLUSIVE and not is_read:
                self._declaring_exclusive.add(channel)
        elif method == _QOS:
            self._prefetch[channel][arguments[6] & 1] = int.from_bytes(arguments[4:6])
        elif method == _CONSUME:
            frame = self._note_consumer(channel, arguments)
        elif method == _CANCEL:
            self.consumers.pop((channel, _split_short_string(arguments)[0]), None)
        elif method == _TRANSACT:
            self._transacted.add(channel)
        elif method in (_COMMIT, _ROLLBACK):
            self._uncommitted.discard(channel)
        elif channel in self._transacted and method in (_PUBLISH, *_ACK_REJECT_NACK):
            self._uncommitted.add(channel)
        self._seen.add("read" if is_read else "written")
        return frame

    def _note_opening_or_closing(self, channel: int, method: Method, arguments: bytes) -> None:
        if method == _TUNE_OK:
            self._last_channel = int.from_bytes(arguments[:2]) or self._last_channel
        elif method == _OPEN:
            self._vhost = _split_short_string(arguments)[0].decode()
            self._seen.add("read")
        elif method == _CHANNEL_OPEN:
            self._prefetch[channel] = [0, 0]
        elif method in (_CLOSE, _CHANNEL_CLOSE):
            if self._holds_messages_or_queues:
                self._seen.add("written")
            if method == _CLOSE:
                self._holds_messages_or_queues = False
                self._end()
            self._forget_channel(channel)

    def _note_consumer(self, channel: int, arguments: bytes) -> bytes:
        """Note a `basic.consume` and return its frame, with a tag added as the broker would add one."""
        name, rest = _split_short_string(arguments[2:])
        tag, rest = _split_short_string(rest)
        tag = tag or f"ctag-{secrets.token_hex(12)}".encode()
        if (queue := name.decode()) != _DIRECT_REPLY:
            self.consumers[channel, tag] = Consumer(self, channel, tag, Address(self._vhost, queue))
            self._holds_messages_or_queues = True
        if _REPLAYS.search(rest):
            self._replayed.add(Address(self._vhost, queue))
        return _frame(channel, _CONSUME, arguments[:2] + _short_string(name) + _short_string(tag) + rest)

    def _from_broker(self, channel: int, frame: bytes) -> bytes:
        """Note what a broker's method does, and return the frame to pass on."""
        method, arguments = _method_of(frame), frame[11:-1]
        if awaited := self._awaited.pop((channel, method), None):
            answered, for_client = awaited
            answered.set()
            return for_client
        if method in (_CLOSE, _CHANNEL_CLOSE, _RETURN):
            reason = _split_short_string(arguments[2:])[0].decode(errors="replace")
            self._errors.append(f"{int.from_bytes(arguments[:2])} {reason}")
        if method in (_DELIVER, _GOT):
            self._holds_messages_or_queues = True
            self._seen.add("written")
        elif method == _CANCEL:
            self.consumers.pop((channel, _split_short_string(arguments)[0]), None)
        elif method == _QUEUE_DECLARED and channel in self._declaring_exclusive:
            self._declaring_exclusive.discard(channel)
            self.exclusive.add(Address(self._vhost, _split_short_string(arguments)[0].decode()))
            self._holds_messages_or_queues = True
        elif method == _CHANNEL_CLOSE:
            self._forget_channel(channel)
        elif method == _CLOSE:
            self._holds_messages_or_queues = False
            self._end()
        return frame

    def _forget_channel(self, channel: int) -> None:
        self._prefetch.pop(channel, None)
        self._prefetch_before.pop(channel, None)
        for channels in (self._transacted, self._uncommitted, self._declaring_exclusive):
            channels.discard(channel)
        for key in list(self.consumers):
            if key[0] == channel:
                self.consumers.pop(key, None)
        for (awaited_on, _), (answered, _) in list(self._awaited.items()):
            if awaited_on == channel:
                answered.set()

    def _end(self) -> None:
        self._connections.discard(self)
        if self._holds_messages_or_queues:
            self._seen.add("written")
        for answered, _ in list(self._awaited.values()):
            answered.set()


class _HttpConnection(Conversation):
    """A connection to the management API, which only notes reads and writes."""

    def __init__(self, seen: set[Activity], requests: Stream, replies: Stream) -> None:
        super().__init__(requests, replies)
        self._seen = seen

    def carry_requests(self) -> None:
        while data := self.requests.source.read1(CHUNK):
            self._seen.add("read" if data.startswith((b"GET ", b"HEAD ")) else "written")
            self.requests.write(data)


def _read_frame(stream: Stream) -> tuple[int, int, bytes]:
    head = stream.read(7)
    kind, channel, size = struct.unpack(">BHI", head)
    if kind not in (_METHOD, _CONTENT_HEADER, _BODY, _HEARTBEAT):
        raise ValueError("these bytes are not AMQP 0-9-1")
    return kind, channel, head + stream.read(size + 1)


def _method_of(frame: bytes) -> Method:
    return struct.unpack_from(">HH", frame, 7)


def _frame(channel: int, method: Method, arguments: bytes) -> bytes:
    return struct.pack(">BHIHH", _METHOD, channel, len(arguments) + 4, *method) + arguments + b"\xce"


def _short_string(text: bytes) -> bytes:
    return bytes([len(text)]) + text


def _split_short_string(data: bytes) -> tuple[bytes, bytes]:
    return data[1 : 1 + data[0]], data[1 + data[0] :]
