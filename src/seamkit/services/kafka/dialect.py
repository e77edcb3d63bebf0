"""Finds the requests that change something in a connection to Kafka, for faults and races."""

import struct

from seamkit.network.dialect import Dialect, Frames, words

_PRODUCE, _FETCH = 0, 1
# By API key. Fetches, metadata and heartbeats are left out: clients send them on timers of their own.
_NAMES = {
    _PRODUCE: "Produce",
    8: "OffsetCommit",
    19: "CreateTopics",
    20: "DeleteTopics",
    24: "AddPartitionsToTxn",
    25: "AddOffsetsToTxn",
    26: "EndTxn",
    28: "TxnOffsetCommit",
}
_LARGEST = 1 << 28  # a TLS record's first bytes read as more than this


class KafkaDialect(Dialect):
    """A request is named by its API, and a Produce by its first topic too."""

    def __init__(self) -> None:
        self._requests, self._replies = Frames(4, _size), Frames(4, _size)
        self._awaited = 0

    def requests(self, data: bytes) -> list[str]:
        """Name the requests that `data` completes, and note the correlation id of the last one."""
        names = []
        self.expects_reply = False
        for message in self._requests.feed(data):
            api, version, correlation = struct.unpack_from(">hhi", message, 4)
            self.expects_reply |= api != _FETCH  # The broker keeps a fetch until it has records.
            if api in _NAMES:
                self._awaited = correlation
                names.append(_NAMES[api] + (_topic(message, version) if api == _PRODUCE else ""))
        return names

    def answers(self, data: bytes) -> bool:
        """Whether `data` completes the reply to the last request, and not only replies to earlier ones."""
        return any(int.from_bytes(reply[4:8]) >= self._awaited for reply in self._replies.feed(data))


def _size(header: bytes) -> int:
    size = int.from_bytes(header)
    return size + 4 if size < _LARGEST else 0


def _topic(message: bytes, version: int) -> str:
    """The words " to TOPIC" for a Produce request.

    Versions 9 to 12 write lengths as varints. Later ones send the topic's id, so they get no words.
    """
    if not 3 <= version <= 12:
        return ""
    _, at = _string(message, 12, compact=False)  # the client id
    compact = version >= 9
    if compact:
        at += 1  # the header's tags
    _, at = _string(message, at, compact=compact)  # the transactional id
    name, _ = _string(message, at + 6 + (1 if compact else 4), compact=compact)  # acks, timeout and count
    return f" to {words(name)}"


def _string(message: bytes, at: int, *, compact: bool) -> tuple[bytes, int]:
    """Read the string at the position `at`. Returns it, and the position after it."""
    if not compact:
        size, at = struct.unpack_from(">h", message, at)[0], at + 2
    elif message[at] < 128:
        size, at = message[at] - 1, at + 1
    else:
        size, at = message[at] - 129 + (message[at + 1] << 7), at + 2
    return message[at : at + max(size, 0)], at + max(size, 0)
