"""Breaks the connections between a lease's clients and its server on purpose.

`Network` is `lease.network`, which switches on one fault at a time. `Sweep` is behind `fault_sweep`: it runs
a block once for each request and each reply that can be lost. Both act in the lease's relay, where a
`Dialect` tells where each request ends. During a race, the relay hands the bytes to `turns.py`. During
`lease.recording()`, it tells `recording.py` of each request.
"""

import math
import re
import select
import socket
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Literal, NamedTuple, Self, TypeVar

from seamkit.core.clock import monotonic, pause
from seamkit.core.errors import RuleViolation
from seamkit.core.redaction import redact
from seamkit.network import sockets
from seamkit.network.dialect import Dialect, Retraction, declining_tls
from seamkit.network.recording import Recorder
from seamkit.network.relay import CHUNK, Link, cut_all

if TYPE_CHECKING:
    from seamkit.network.turns import Turns

#: Which half of an exchange to lose.
Loss = Literal["request", "reply"]
_MOST_EVENTS = 200
_SERVER_PATIENCE = 0.5
T = TypeVar("T")
_LOSSES: tuple[Loss, ...] = ("request", "reply")
# Quoted text, and words with a digit: what ids, times and amounts look like.
_VALUE = re.compile(r"'(?:[^']|'')*'?|[\w-]*\d[\w-]*")


@dataclass
class Verdict:
    """What to do to one exchange. `done` is set once it has been done."""

    lose: Loss
    done: bool = False


#: Told of each request, on the relay's threads, before the server gets it.
Judge = Callable[[str], Verdict | None]


class Network:
    """The faults of one lease. Each lasts for a `with` block, at most until the test ends, and they nest."""

    def __init__(self, refuse: Callable[[], AbstractContextManager[None]]) -> None:
        #: For `race_sweep`: the round that holds the requests, and this service's key.
        self.turns: tuple[Turns, str] | None = None
        #: For `Lease.recording`: the blocks that are under way.
        self.recorders: list[Recorder] = []
        self._ended_sessions: set[int | None] = set()
        self._connections: set[Connection] = set()
        self._refuse = refuse
        self._active: list[ExitStack] = []
        self._latencies: list[float] = []
        self._silences = 0
        self._silenced: set[Link] = set()
        self._judges: list[Judge] = []
        self._retractors: list[Callable[[str], None]] = []
        self._links_to_cut: list[Link] = []
        self._lock = threading.Lock()
        self._events: deque[tuple[float, str]] = deque(maxlen=_MOST_EVENTS)
        self._began = monotonic()
        self._has_traffic = False

    def latency(self, seconds: float) -> AbstractContextManager[None]:
        """Deliver each reply that much later."""
        if not 0 <= seconds < math.inf:
            raise ValueError(f"latency takes a number of seconds that is 0 or more, not {seconds!r}")
        return self._fault(f"latency({seconds:g})", _added_to(self._latencies, seconds))

    def down(self) -> AbstractContextManager[None]:
        """Reset the open connections, and refuse new ones."""
        return self._fault("down()", self._refuse())

    def silence(self) -> AbstractContextManager[None]:
        """Let nothing through in either direction. A connection that lost bytes is reset afterwards."""
        return self._fault("silence()", self._silence())

    def lose_reply(self) -> AbstractContextManager[None]:
        """Let the next request take effect, and cut its connection in place of the reply."""
        verdicts = [Verdict("reply")]
        return self._fault("lose_reply()", self.judged_by(lambda _: verdicts.pop() if verdicts else None))

    def judged_by(self, judge: Judge) -> AbstractContextManager[None]:
        """For `fault_sweep`: ask `judge` about each request."""
        return _added_to(self._judges, judge)

    def retracting_to(self, retract: Callable[[str], None]) -> AbstractContextManager[None]:
        """For `fault_sweep`: tell `retract` of each request that turns out to be a driver's own."""
        return _added_to(self._retractors, retract)

    def begin(self) -> None:
        """A test starts: forget the faults of the one before."""
        self._events.clear()
        self._began = monotonic()

    def end_faults(self) -> None:
        """End the faults whose blocks have not been left."""
        while self._active:
            self._active.pop().close()
        while self._links_to_cut:  # the reply that was to be lost may not have come yet
            cut_all([self._links_to_cut.pop()])

    def take_traffic(self) -> bool:
        """Whether a client has sent anything since this was last asked."""
        had_traffic, self._has_traffic = self._has_traffic, False
        return had_traffic

    def has_unread(self) -> bool:
        """Whether a client has sent bytes, or closed its connection, and the relay has yet to act on that."""
        return any(connection.has_unread() for connection in list(self._connections))

    def sessions(self) -> set[int | None]:
        """The server's numbers for all the connections that have passed the relay."""
        return {connection.dialect.session for connection in list(self._connections)} | self._ended_sessions

    def history(self) -> str:
        """Which faults were active during this test, and when."""
        return "\n".join(f"{when - self._began:8.3f} s  {what}" for when, what in list(self._events))

    def carry(self, dialect: Dialect, link: Link) -> None:
        """Move one connection's bytes, subject to the faults."""
        connection = Connection(self, dialect, link)
        self._connections.add(connection)
        try:
            link.both_ways(connection.pass_requests, connection.pass_replies)
        finally:
            self._ended_sessions.add(connection.dialect.session)
            self._connections.discard(connection)

    @contextmanager
    def _fault(self, name: str, effect: AbstractContextManager[None]) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(effect)
            self._note(f"{name} began")
            stack.callback(self._note, f"{name} ended")
            self._active.append(stack)
            yield

    @contextmanager
    def _silence(self) -> Iterator[None]:
        self._silences += 1
        try:
            yield
        finally:
            with self._lock:
                self._silences -= 1
                broken = [] if self._silences else list(self._silenced)
            cut_all(broken)
            self._silenced.difference_update(broken)

    def _is_silenced(self, link: Link) -> bool:
        if self._silences:
            with self._lock:
                if self._silences:
                    self._silenced.add(link)
        return link.is_cut or link in self._silenced

    def _retract(self, request: str) -> None:
        for retract in list(self._retractors):
            retract(request)

    def _judge(self, request: str) -> Verdict | None:
        with self._lock:
            verdicts = [judge(request) for judge in list(self._judges)]
        return next(filter(None, verdicts), None)

    def _note(self, what: str) -> None:
        self._events.append((monotonic(), what))


class Connection:
    """Carries one relayed connection, and applies the faults that are in force to it."""

    def __init__(self, network: Network, dialect: Dialect, link: Link) -> None:
        self.dialect = dialect
        self.link = link
        self.server = link.connect()
        #: Set before the client's bytes are taken from the socket, and until they have been dealt with.
        self.is_reading = False
        #: Whether the client has sent its last bytes.
        self.is_closed = False
        #: Whether its dialect has given up, as on encrypted bytes.
        self.is_unreadable = False
        self._network = network
        self._to_lose: tuple[Verdict, str] | None = None
        self._server_closed = threading.Event()
        self._declines_tls = declining_tls.is_set() and _is_on_this_machine(self.server)

    def has_unread(self) -> bool:
        """Whether the client has sent anything that has not been dealt with."""
        # In this order, since bytes leave the socket only while `is_reading` is set.
        with suppress(ValueError):  # It has just been closed.
            return not self.is_closed and (not sockets.is_idle(self.link.client) or self.is_reading)
        return False

    def pass_requests(self) -> None:
        """Carry the client's bytes until they end."""
        try:
            while self.link.client.recv(1, socket.MSG_PEEK):
                self.is_reading = True
                if not self._pass_request(self.link.client.recv(CHUNK)):
                    self._lose(self._server_closed.wait)
                    return
                self.is_reading = False
        finally:
            if race := self._network.turns:
                race[0].on_close(self)
            self.is_closed = True
        self.link.pass_end(self.server)

    def _pass_request(self, data: bytes) -> bool:
        """Send the client's bytes on, or give them to a race. Return False if a request is to be lost."""
        network, race = self._network, self._network.turns
        network._has_traffic = True
        is_watched = network._judges or race or network.recorders
        if network._is_silenced(self.link):
            if network.recorders:
                self._read(data)
            return True
        if self._declines_tls and (refusal := self.dialect.refusal_of_tls(data)):
            self.link.client.sendall(refusal)
        # With nobody watching a request, the server can work on it while the dialect reads it.
        # The plain dialect goes by the order of requests and replies, so it must read first.
        elif not (is_watched or self.dialect.reads_first or type(self.dialect) is Dialect):
            self.server.sendall(data)
            try:
                self.dialect.requests(data)
            except Exception:
                self._forget_protocol()
        elif not self._may_send(requests := self._read(data)):
            return False
        elif race:
            race[0].on_request(race[1], self, data, requests)
        else:
            self.server.sendall(data)
        return True

    def _read(self, data: bytes) -> list[str]:
        try:
            names = self.dialect.requests(data)
        except Exception:
            self._forget_protocol()
            names = self.dialect.requests(data)
        if self._network.recorders:
            with self._network._lock:
                for recorder in list(self._network.recorders):
                    recorder.note(self, self.dialect.to_record(names))
        return names

    def _forget_protocol(self) -> None:
        self.is_unreadable = True
        session, self.dialect = self.dialect.session, Dialect()
        self.dialect.session = session

    def _may_send(self, requests: list[str]) -> bool:
        """Show the judges these requests. Return False if one is to be lost."""
        for request in requests:
            if isinstance(request, Retraction):
                self._network._retract(request)
        requests = [request for request in requests if not isinstance(request, Retraction)]
        if requests and not self._to_lose:
            # Requests that were sent together, as in a pipeline, can only be lost together.
            request = joined(requests)
            if verdict := self._network._judge(request):
                self._to_lose = verdict, request
                self._network._links_to_cut.append(self.link)
                return verdict.lose == "reply"
        return True

    def pass_replies(self) -> None:
        """Carry the server's bytes until they end."""
        link = self.link
        try:
            while data := self._next_reply():
                if not self._network._latencies:
                    link.client.sendall(data)
                elif not self._delay(data):
                    break
        finally:
            self._server_closed.set()
            if race := self._network.turns:
                race[0].on_reply(self, answers=True)
            if self._to_lose:
                self._lose(self._server_closed.wait)
        if not self._network._is_silenced(link):
            link.pass_end(link.client)

    def _next_reply(self, *, wait: bool = True) -> bytes | None:
        """The server's next bytes, which are empty at the end. Without `wait`, None for dropped bytes."""
        while data := self.server.recv(CHUNK):
            try:
                if self._declines_tls:
                    data = self.dialect.without_offer_of_tls(data)
                answers = self.dialect.answers(data)
                data = self.dialect.without_receipt(data)
            except Exception:
                self._forget_protocol()
                answers = True
            if race := self._network.turns:
                race[0].on_reply(self, answers=answers)
            if self._to_lose:
                if answers and not self._to_lose[0].done:
                    self._lose(self._drain)
            elif data and not self._network._is_silenced(self.link):
                return data
            if not wait:
                return None
        return b""

    def _delay(self, first: bytes) -> bool:
        """Deliver replies late, and read on meanwhile so that a long one is late once. Return False at the
        end.
        """
        latencies, link = self._network._latencies, self.link
        held = deque([(monotonic(), first)])
        more = select.poll()
        more.register(self.server, select.POLLIN)
        is_open = True
        while held and not link.is_cut:
            # Short waits, because the fault may end meanwhile.
            if (wait := min(held[0][0] + sum(latencies) - monotonic(), 0.05)) <= 0:
                link.client.sendall(held.popleft()[1])
            elif not is_open:
                pause(wait)
            elif more.poll(wait * 1000):
                if data := self._next_reply(wait=False):
                    held.append((monotonic(), data))
                is_open = data != b""
        return is_open

    def _lose(self, await_server: Callable[[float], object]) -> None:
        """Cut the connection. The server is told first, so that it has rolled back before the client
        retries.
        """
        assert self._to_lose
        verdict, request = self._to_lose
        if not verdict.done:
            verdict.done = True
            self._network._note(f"lost {describe_loss(verdict.lose, request)}")
            with suppress(OSError):
                self.server.shutdown(socket.SHUT_WR)
                await_server(_SERVER_PATIENCE)
        self.link.cut()

    def _drain(self, patience: float) -> None:
        deadline = monotonic() + patience
        self.server.settimeout(patience)
        while self.server.recv(CHUNK) and monotonic() < deadline:
            pass


def joined(requests: Sequence[str]) -> str:
    """One name for requests that were sent together, as in a pipeline."""
    return "; ".join(requests if len(requests) <= 8 else [*requests[:8], "..."])


def _is_on_this_machine(server: socket.SocketType) -> bool:
    return server.family == socket.AF_UNIX or server.getpeername()[0] in ("127.0.0.1", "::1")


def describe_loss(loss: Loss, request: str) -> str:
    """What was lost, in words."""
    return f"the request `{request}`" if loss == "request" else f"the reply to `{request}`"


@contextmanager
def _added_to(members: list[T], member: T) -> Iterator[None]:
    members.append(member)
    try:
        yield
    finally:
        members.remove(member)


@lru_cache(1024)
def _without_values(request: str) -> str:
    return _VALUE.sub("?", request)


class Exchange(NamedTuple):
    """One request to a service, and its reply."""

    key: str
    request: str

    @property
    def shape(self) -> tuple[str, str]:
        """The exchange without its values, which is the same when a block runs again with fresh ids."""
        return self.key, _without_values(self.request)

    def is_like(self, other: "Exchange") -> bool:
        """Whether both begin with the same word. One with random words never has the same shape twice."""
        return (self.key, self.request.split()[:1]) == (other.key, other.request.split()[:1])

    def __str__(self) -> str:
        return redact(f"{self.key}: {self.request}")


@dataclass
class Round:
    """One run of the block. Its fault is in force inside `with` or `async with`."""

    _networks: Mapping[str, Network] = field(repr=False)
    #: 0 for the round with no fault.
    number: int = 0
    #: What the round with no fault saw, and the position among those of the exchange to lose.
    expected: Sequence[Exchange] = field(default=(), repr=False)
    position: int = 0
    loss: Loss | None = None
    #: This round's exchanges so far.
    seen: list[Exchange] = field(default_factory=list, repr=False)

    def __post_init__(self) -> None:
        self._verdict: Verdict | None = None
        self._cut_at = 0
        self._watching = ExitStack()
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        for key, network in self._networks.items():
            self._watching.enter_context(network.judged_by(partial(self._judge, key)))
            self._watching.enter_context(network.retracting_to(partial(self._retract, key)))
        return self

    def __exit__(self, *_: object) -> None:
        self._watching.close()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()

    def __str__(self) -> str:
        if self.loss is None:
            return "the round with no fault"
        key, request = self.seen[self._cut_at] if self._verdict else self.expected[self.position]
        verb = "lost" if self._verdict and self._verdict.done else "was to lose"
        where = f"exchange {self.position + 1} of {len(self.expected)}, with {key}"
        return redact(f"round {self.number}, which {verb} {describe_loss(self.loss, request)} ({where})")

    @property
    def has_missed_its_fault(self) -> bool:
        """Whether the exchange that it was to lose never came."""
        return self.loss is not None and self._verdict is None

    def trace(self) -> str:
        """This round's exchanges, with the lost one marked."""
        lines = [f"{number:3}  {exchange}" for number, exchange in enumerate(self.seen, 1)]
        if self._verdict:
            lines[self._cut_at] += f"    <-- the {self.loss} was lost"
        return "\n".join(lines)

    def difference(self) -> str | None:
        """How the exchanges up to the fault differed from those of the round with none."""
        for number, (wanted, got) in enumerate(
            zip(self.expected, self.seen[: self._cut_at + 1], strict=False), 1
        ):
            if wanted.shape != got.shape:
                return f"exchange {number} was first `{wanted}`, and in round {self.number} `{got}`"
        return None

    def _judge(self, key: str, request: str) -> Verdict | None:
        with self._lock:
            self.seen.append(Exchange(key, request))
            if self.loss is None or self._verdict or not self._has_reached_its_target():
                return None
            self._verdict, self._cut_at = Verdict(self.loss), len(self.seen) - 1
            return self._verdict

    def _retract(self, key: str, request: str) -> None:
        with self._lock:
            # Nothing up to the cut is taken back, since the cut is known by its position.
            start = self._cut_at + 1 if self._verdict else 0
            later = [at for at in range(start, len(self.seen)) if self.seen[at] == (key, request)]
            if later:
                del self.seen[later[-1]]

    def _has_reached_its_target(self) -> bool:
        """Whether the latest exchange is the one to lose. It goes by shape, since other threads shift
        positions.
        """
        target, latest = self.expected[self.position], self.seen[-1]
        if latest.shape == target.shape:
            before = Counter(exchange.shape for exchange in self.expected[: self.position])[target.shape]
            return Counter(exchange.shape for exchange in self.seen)[target.shape] > before
        is_new = all(latest.shape != exchange.shape for exchange in self.expected)
        return latest.is_like(target) and is_new and len(self.seen) - 1 == self.position


class Sweep:
    """The rounds for one block. They are numbered from `first`, and with `only` just that one is run."""

    def __init__(
        self, networks: Mapping[str, Network], max_rounds: int, first: int, only: int | None
    ) -> None:
        #: The round that is under way.
        self.current: Round | None = None
        #: How many rounds with a fault it has, once the round with none is over.
        self.size = 0
        #: Whether its last round is over.
        self.is_complete = False
        #: Where the rounds did not repeat the first one's exchanges.
        self.differences: list[str] = []
        self._networks = networks
        self._max_rounds = max_rounds
        self._first = first
        self._only = only

    def rounds(self, start_over: Callable[[], None]) -> Iterator[Round]:
        """Yield each round. `start_over` is called after each, and restores the state before the sweep."""
        __tracebackhide__ = True
        self.current = counting = Round(self._networks)
        yield counting
        expected = tuple(counting.seen)
        self._require_usable(counting)
        start_over()
        faults = [(position, loss) for position in range(len(expected)) for loss in _LOSSES]
        self.size = len(faults)
        for number, (position, loss) in enumerate(faults, self._first):
            if self._only in (None, number):
                self.current = faulty = Round(self._networks, number, expected, position, loss)
                yield faulty
                self._require_usable(faulty)
                self.differences += filter(None, [faulty.difference()])
                start_over()
        self.current, self.is_complete = None, True

    def _require_usable(self, ended: Round) -> None:
        __tracebackhide__ = True
        keys = " or ".join(self._networks)
        if not ended.seen and ended.loss:
            raise RuleViolation(
                "ERR_SWEEP_SAW_NOTHING",
                f"the exchanges differ from run to run: round {ended.number} had none with {keys}",
                remedy="A connection that an earlier round cut is dead, and a cached answer needs none. "
                "Connect inside the loop or through a pool, and clear caches there.",
            )
        if not ended.seen:
            raise RuleViolation(
                "ERR_SWEEP_SAW_NOTHING",
                f"the block had no exchange with {keys}, so there is nothing to lose",
                remedy="Call the application inside `with fault:`, and give it the lease's `url` or exports.",
            )
        if ended.has_missed_its_fault:
            raise RuleViolation(
                "ERR_SWEEP_INCOMPLETE",
                f"the exchanges differ from run to run: round {ended.number} never made exchange "
                f"{ended.position + 1}, {ended.expected[ended.position]}, so it could not be lost",
                remedy="Do what is done only once, such as fetching a token, before the sweep. Clear caches "
                "inside the loop, and stop background threads that use the service.",
            )
        if not ended.loss and 2 * len(ended.seen) > self._max_rounds:
            raise RuleViolation(
                "ERR_SWEEP_TOO_LONG",
                f"the block has {len(ended.seen)} exchanges, which make {2 * len(ended.seen)} rounds, "
                f"and the limit is {self._max_rounds}",
                remedy="Sweep a smaller block or fewer services, or pass a larger max_rounds.",
            )
