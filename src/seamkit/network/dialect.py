"""Finds the requests in a connection's bytes and names them, for faults, sweeps and recordings."""

import sys
import threading
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

_LONGEST = 200
#: How many bytes of a message's start are enough to name it.
KEPT = 4096
#: In place of `KEPT`, where a recording needs all of a message.
WHOLE = sys.maxsize
#: Set during a test that uses `race_sweep`. A relay to a server on this machine then declines TLS, so that a
#: client which only prefers it can be read.
declining_tls = threading.Event()


class Retraction(str):
    """A name that `Dialect.requests` returns to take back an earlier request, which was part of a ping."""


class Unnoticeable(str):
    """The name of a request that no other client can notice, such as BEGIN. `race_sweep` does not hold it."""


class Unreadable(str):
    """The name of a request whose words cannot be read, as when it is compressed. It fails a recording."""


class _Shortened(str):
    """A name that remembers the text from which it was made."""

    source: str | bytes


class LockWaits(NamedTuple):
    """What a server says of its clients' waits. A session has the number that is its `Dialect.session`."""

    #: For each session that waits, the sessions that it waits for, where there are any.
    blockers: Mapping[int, Collection[int]]
    #: The sessions that have not ended, and so may hold locks.
    sessions: Collection[int] = ()


class Dialect:
    """Reads one connection. A service type subclasses it, and names the subclass in `Lease.dialect`.

    This one knows no protocol: whatever the client sends before the server's next bytes is one request.
    A subclass that raises, as it may on encrypted bytes, is replaced by this one for that connection.
    """

    #: The server's number for this connection, where the protocol tells it.
    session: int | None = None
    #: Whether the client will wait for a reply to the bytes that `requests` has last read.
    expects_reply = True
    #: The name of a request that those bytes begin without completing it, if its start can take a lock.
    begun = ""
    #: Whether `answers` must not see a reply before `requests` has seen its request. That is a little slower.
    reads_first = False
    _awaits_reply = _is_encrypted = False

    def requests(self, data: bytes) -> list[str]:
        """Read the next bytes from the client, and return a name for each request that they complete.

        Leave out what a driver sends by itself, such as a login or a heartbeat. That comes and goes with the
        state of a pool, and is not what the user means by the next request.
        """
        self._is_encrypted |= data.startswith(b"\x16\x03")  # a TLS handshake
        if self._awaits_reply:
            return []
        self._awaits_reply = True
        first_line = data[:_LONGEST].partition(b"\r\n")[0].decode("latin-1")
        readable = first_line and first_line.isascii() and first_line.isprintable()
        return [words(first_line, data.partition(b"\r\n")[0]) if readable else "a request"]

    def to_record(self, names: list[str]) -> list[str]:
        """What a recording gets of the bytes for which `requests` has just returned `names`."""
        return [Unreadable("a request")] if self._is_encrypted else names

    def answers(self, data: bytes) -> bool:
        """Read the next bytes from the server. Return whether they show that the latest request was done."""
        self._awaits_reply = False
        return True

    def ask_for_receipt(self) -> bytes:
        """Harmless bytes to send after a request that gets no reply. Their reply shows that it was done."""
        return b""

    def without_receipt(self, data: bytes) -> bytes:
        """The server's bytes without the reply to `ask_for_receipt`, which the client does not expect."""
        return data

    def refusal_of_tls(self, data: bytes) -> bytes:
        """If these bytes from the client ask for TLS, the answer of a server that has none."""
        return b""

    def without_offer_of_tls(self, data: bytes) -> bytes:
        """The server's first bytes, as a server that has no TLS would send them."""
        return data


def words(text: str | bytes, whole: bytes | None = None) -> str:
    """Shorten a request's text to one printable line. `in_full` gives all of it, or else `whole`."""
    line = _one_line(text[: 10 * _LONGEST])
    name = _Shortened(line if len(line) <= _LONGEST else line[:_LONGEST] + "...")
    name.source = whole or text
    return name


def in_full(name: str) -> str:
    """The text of a request with nothing cut off, as a plain string."""
    return _one_line(name.source if isinstance(name, _Shortened) else name)


def _one_line(text: str | bytes) -> str:
    line = " ".join((text.decode(errors="replace") if isinstance(text, bytes) else text).split())
    return line if line.isprintable() else "".join(char if char.isprintable() else "?" for char in line)


class Frames:
    """Splits a stream into messages that begin with their length. Of each, the first `kept` bytes are kept.

    `size` is given a message's first `header` bytes, and gives its whole length, or 0 for bytes that
    are not of the protocol.
    """

    def __init__(self, header: int, size: Callable[[bytes], int], kept: int = KEPT) -> None:
        self._header = header
        self._kept = kept
        self._size = size
        self._start = bytearray()
        self._missing = 0

    @property
    def is_between_messages(self) -> bool:
        """Whether the bytes so far end with a whole message."""
        return not (self._start or self._missing)

    def feed(self, data: bytes) -> list[bytes]:
        """The messages that `data` completes."""
        if self._start and not self._missing:
            data, self._start = bytes(self._start) + data, bytearray()
        messages, at = [], 0
        while at < len(data):
            if not self._missing:
                if len(data) - at < self._header:
                    self._start += data[at:]
                    break
                self._missing = self._size(data[at : at + self._header])
                if self._missing <= 0:
                    raise ValueError("these bytes are not of this protocol")
                if self._missing <= min(len(data) - at, self._kept):  # the usual case, in fewer steps
                    messages.append(data[at : at + self._missing])
                    at, self._missing = at + self._missing, 0
                    continue
            taken = min(self._missing, len(data) - at)
            self._start += data[at : at + min(taken, self._kept - len(self._start))]
            self._missing -= taken
            at += taken
            if not self._missing:
                messages.append(bytes(self._start))
                self._start.clear()
        return messages
