"""Finds the requests in an AMQP 0-9-1 connection, for faults and races."""

import struct

from seamkit.network.dialect import Dialect, Frames, words

_METHOD, _CONTENT_HEADER, _BODY = 1, 2, 3
_HEARTBEAT = b"\x08\x00\x00\x00\x00\x00\x00\xce"
_PUBLISH, _CONFIRM_SELECT, _CHANNEL_OPEN = (60, 40), (85, 10), (20, 10)
_FLOW, _FLOW_OK = (20, 20), (20, 21)
#: The methods that get no reply: tune-ok, the two close-oks, a publish, and the three acknowledgements.
_UNANSWERED = {(10, 31), (10, 51), (20, 41), _PUBLISH, (60, 80), (60, 90), (60, 120)}
#: By class and method: its name, and how many names follow its first two bytes. The rest is routine.
_REQUESTS = {
    (40, 10): ("exchange.declare", 1),
    (40, 20): ("exchange.delete", 1),
    (40, 30): ("exchange.bind", 3),
    (40, 40): ("exchange.unbind", 3),
    (50, 10): ("queue.declare", 1),
    (50, 20): ("queue.bind", 3),
    (50, 30): ("queue.purge", 1),
    (50, 40): ("queue.delete", 1),
    (50, 50): ("queue.unbind", 3),
    (60, 20): ("basic.consume", 1),
    _PUBLISH: ("basic.publish", 2),
    (60, 70): ("basic.get", 1),
    (60, 80): ("basic.ack", 0),
    (60, 90): ("basic.reject", 0),
    (60, 120): ("basic.nack", 0),
    (90, 20): ("tx.commit", 0),
    (90, 30): ("tx.rollback", 0),
}


class AmqpDialect(Dialect):
    """A request is a method. A publish is complete with the last byte of its body."""

    def __init__(self) -> None:
        self._frames = Frames(7, _frame_size)
        #: By channel, the publish that is under way and how many bytes it lacks.
        self._publishing: dict[int, str] = {}
        self._missing: dict[int, int] = {}
        #: The channels on which the broker confirms each publish.
        self._confirming: set[int] = set()
        #: The channel of the client's last request, and the receipts that have yet to come.
        self._channel = 0
        self._receipts: list[bytes] = []

    def requests(self, data: bytes) -> list[str]:
        """Raises on bytes that are not AMQP 0-9-1."""
        names = []
        self.expects_reply = False
        for frame in self._frames.feed(data):
            kind, channel, size = struct.unpack_from(">BHI", frame)
            if kind == _METHOD:
                method = struct.unpack_from(">HH", frame, 7)
                self.expects_reply |= method not in _UNANSWERED
                if method == _CONFIRM_SELECT:
                    self._confirming.add(channel)
                elif method == _CHANNEL_OPEN:
                    self._confirming.discard(channel)
                elif method == _PUBLISH:
                    self._publishing[channel] = _name(frame, *_REQUESTS[_PUBLISH])
                elif method in _REQUESTS:
                    names.append(_name(frame, *_REQUESTS[method]))
                    self._channel = channel
            elif kind in (_CONTENT_HEADER, _BODY):
                if kind == _CONTENT_HEADER:
                    self._missing[channel] = int.from_bytes(frame[11:19])
                else:
                    self._missing[channel] -= size
                if not self._missing[channel]:
                    names.append(self._publishing.pop(channel))
                    self._channel = channel
                    self.expects_reply |= channel in self._confirming
        return names

    def answers(self, data: bytes) -> bool:
        """Whether the broker's bytes are a reply, as anything but a heartbeat is."""
        return data != _HEARTBEAT

    def ask_for_receipt(self) -> bytes:
        """Ask for the channel's flow to be on, as it always is. A channel does its methods in order."""
        if self._publishing or not self._frames.is_between_messages:
            return b""
        self._receipts.append(_flow_frame(self._channel, _FLOW_OK))
        return _flow_frame(self._channel, _FLOW)

    def without_receipt(self, data: bytes) -> bytes:
        """Take out the broker's channel.flow-ok."""
        for receipt in list(self._receipts):
            if receipt in data:
                self._receipts.remove(receipt)
                data = data.replace(receipt, b"", 1)
        return data


def _flow_frame(channel: int, method: tuple[int, int]) -> bytes:
    return struct.pack(">BHIHH?B", _METHOD, channel, 5, *method, True, _HEARTBEAT[-1])


def _frame_size(header: bytes) -> int:
    if header == b"AMQP\x00\x00\x09":
        return 8
    if header[0] in (_METHOD, _CONTENT_HEADER, _BODY, _HEARTBEAT[0]):
        return 8 + int.from_bytes(header[3:7])
    return 0


def _name(frame: bytes, method: str, count: int) -> str:
    parts, at = [method.encode()], 13
    for _ in range(count):
        parts.append(frame[at + 1 : at + 1 + frame[at]])
        at += 1 + frame[at]
    return words(b" ".join(parts))
