"""What `turns.py` knows of each connection and each request during one round of a race."""

import select
import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field

from seamkit.network.actors import Actor
from seamkit.network.dialect import KEPT
from seamkit.network.faults import Connection, Exchange, joined


@dataclass
class Line:
    """One line of a round's account. Its text is not yet redacted."""

    actor: Actor
    text: str
    note: str = ""


@dataclass(eq=False)
class Request:
    """What an actor sent on one connection without waiting in between, such as a statement or a pipeline."""

    actor: Actor
    wire: "Wire"
    #: What came before it that no other client can notice, such as BEGIN.
    preamble: list[str]
    names: list[str] = field(default_factory=list)
    #: The name of a part that has only begun, such as a statement that is being prepared.
    begun: str = ""
    data: bytes = b""
    is_awaited: bool = False
    is_answered: bool = False
    line: Line | None = None

    @property
    def exchange(self) -> Exchange:
        """The request as the rounds compare it."""
        return Exchange(self.wire.key, joined(self.names) or self.begun)

    @property
    def text(self) -> str:
        """The request as the account shows it."""
        return ": ".join(self.exchange)

    @property
    def is_under_way(self) -> bool:
        """For one that has been passed on: whether its client still waits for the reply."""
        return self.is_awaited and not (self.is_answered or self.wire.is_closed)


@dataclass(eq=False)
class Wire:
    """One connection's state during the round."""

    key: str
    connection: Connection
    #: The actor that last sent anything on it.
    user: Actor
    held: deque[Request] = field(default_factory=deque)
    preamble: list[str] = field(default_factory=list)
    #: The last request that was passed on, and whether another came before it, whose locks it may hold.
    sent: Request | None = None
    may_hold_locks: bool = False
    #: Whether the server has yet to answer what it was last sent, which may be a driver's chatter.
    owes_reply: bool = False
    #: When `sent` was found to wait, if it still does, and whether its reply has come since and is held.
    waits_since: float | None = None
    has_reply: bool = False
    is_gone_from_server: bool = False
    outbox: deque[bytes] = field(default_factory=deque)
    writing: threading.Lock = field(default_factory=threading.Lock)

    @property
    def is_closed(self) -> bool:
        """Whether the client has closed it."""
        return self.connection.is_closed

    @property
    def session(self) -> int | None:
        """The server's number for it, where that is known."""
        return self.connection.dialect.session

    def flush(self) -> None:
        """Write the outbox to the server."""
        with self.writing, suppress(OSError):
            while self.outbox:
                self.connection.server.sendall(self.outbox.popleft())

    def may_block(self) -> bool:
        """Whether `flush` may have to wait for a server that does not read."""
        room = select.poll()
        with suppress(ValueError):  # It is closed.
            room.register(self.connection.server, select.POLLOUT)
        return self.writing.locked() or sum(map(len, list(self.outbox))) > KEPT or not room.poll(0)
