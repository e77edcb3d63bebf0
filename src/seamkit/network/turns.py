"""Runs one round of `race_sweep`: lets the actors' requests reach their servers one at a time.

One actor has the turn, so every new request is that actor's, whatever pool, thread or child process sent it.
The relay holds the request. A *step* passes one held request on, and follows its actor until that has sent
its next request or has ended. A `Chooser` picks the actor of each step.

If the server says that a request waits for a lock, the step ends there. Its reply is held until the step that
freed it is over. Only where nothing can be asked does time decide, and then only time in which nothing works.
"""

import re
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from textwrap import indent
from typing import Protocol

from seamkit.core.clock import monotonic, pause
from seamkit.core.errors import RuleViolation
from seamkit.core.tasks import in_background
from seamkit.network.actors import Actor, Workload
from seamkit.network.dialect import KEPT, LockWaits, Retraction, Unnoticeable
from seamkit.network.faults import Connection, Exchange, Network
from seamkit.network.relay import cut_all
from seamkit.network.wires import Line, Request, Wire

#: Idle seconds after which an actor is taken to wait inside the process, and a request at a server that
#: cannot be asked is taken to wait there. Both grow by what the serial rounds showed to be usual.
_STALL, _SLOW_REPLY = 0.25, 1.0
#: Idle seconds in which an actor sends what it sends at once, and in which an unobservable effect arrives.
_BURST, _EFFECT = 0.003, 0.03
#: A background job may keep the processes busy, so the two waits above end after this long in any case.
_LONGEST_LULL = 1.0
#: Postgres ends the wait that began first in a deadlock. Waits that begin this far apart keep their order.
_HEAD_START = 0.05
_ENDS_TRANSACTION = re.compile(r"(?i)(commit|rollback)\b")
#: The seconds before a server is first asked about a request, and the most between two looks.
_USUAL_REPLY, _LONGEST_LOOK = 0.005, 0.02
#: Against `timeout`, a second in which the actor computes counts as this much.
_BUSY_WEIGHT = 1 / 3


@dataclass
class Stage:
    """What all rounds of a sweep share."""

    networks: Mapping[str, Network]
    #: By service, `Lease.lock_waits`.
    lock_waits: Mapping[str, Callable[[], LockWaits | None]]
    timeout: float
    workload: Workload = field(default_factory=Workload)
    #: The longest idle time after which an actor went on by itself, in a serial round.
    longest_pause: float = 0.0
    #: Whether an actor has had two requests under way at once, so that its first may not be its last.
    fans_out: bool = False
    #: The actor, the position among its requests, and the shape of each request of the serial rounds.
    usual: set[tuple[int, int, tuple[str, str]]] = field(default_factory=set)


class Chooser(Protocol):
    """Decides the order of a round."""

    def choose(self, ready: dict[int, Exchange | None]) -> int:
        """Pick one of the actors that can move. Each comes with its next request, if it has begun."""

    def record(self, actor: int, exchange: Exchange | None) -> None:
        """Note the request of the chosen actor. None if it has ended or stalled before it sent any."""


class _Wait:
    """One wait of the scheduler. It looks at the processes now and then, at first often."""

    def __init__(self) -> None:
        #: The seconds so far in which nothing worked, all of them, and those that count against `timeout`.
        self.idle = self.total = self.spent = 0.0
        self.interval = 0.001
        self.looked_at = monotonic()

    def has_lasted(self, lull: float) -> bool:
        return self.idle >= lull or self.total >= _LONGEST_LULL


class Turns:
    """The scheduler of one round. The relays' threads call the three `on_` methods."""

    def __init__(self, stage: Stage, actors: Sequence[Actor], *, is_serial: bool) -> None:
        self.lines: list[Line] = []
        #: Whether a server has chosen among requests that waited together. It may choose otherwise next time.
        self.server_has_chosen = False
        self._stage = stage
        self._actors = actors
        self._is_serial = is_serial
        self._changed = threading.Condition()
        self._wires: dict[Connection, Wire] = {}
        self._held: list[Request] = []
        self._sent: list[Request] = []
        self._running: Actor | None = None
        #: Each actor that has stalled, in the order of their latest stalls.
        self._stalls: list[Actor] = []
        #: Counts the requests, replies and ends of actors.
        self._progress = 0
        #: The seconds since `renew_timeout`.
        self._spent = 0.0
        self._spent_at = monotonic()
        self._waiting_before: dict[str, Collection[int]] = {}
        self._is_over = False

    def run(self, chooser: Chooser) -> None:
        """Run the actors to their ends. Raises `RuleViolation` if they do not get there."""
        __tracebackhide__ = True
        for key, network in self._stage.networks.items():
            waits = self._stage.lock_waits[key]()
            self._waiting_before[key] = waits.blockers.keys() if waits else ()
            network.turns = self, key
        try:
            wait = _Wait()
            while not self._is_done():
                if ready := self._ready():
                    self._step(self._actors[chooser.choose(ready)], chooser)
                else:
                    self._look(wait)
                self._settle()
        finally:
            self._end()

    def senders(self) -> int:
        """How many actors have sent a request."""
        return len({request.actor for request in self._sent})

    def renew_timeout(self) -> None:
        """Note that the round has got somewhere."""
        self._spent = 0.0

    def stuck(self, cause: str) -> RuleViolation:
        """The error for a round that does not end, with every actor's stack."""
        stacks = []
        for actor in self._actors:
            if actor.has_started and not actor.has_ended:
                stacks.append(f"{actor.name} is at:\n{indent(''.join(actor.stack().format()), '  ')}")
            else:
                stacks.append(f"{actor.name} has {'ended' if actor.has_ended else 'not begun'}.\n")
        return RuleViolation(
            "ERR_RACE_STUCK",
            f"the actors did not end: {cause}",
            "".join(stacks),
            "See what each one waits for. If one is only slow, pass a larger `timeout` to race_sweep.",
        )

    def on_request(self, key: str, connection: Connection, data: bytes, names: list[str]) -> None:
        """Hold a client's bytes, or pass them on if they are chatter or belong to the step under way."""
        dialect = connection.dialect
        noticeable = [name for name in names if not isinstance(name, Unnoticeable | Retraction)]
        with self._changed:
            actor = self._running or self._actors[0]
            wire = self._wires.setdefault(connection, Wire(key, connection, actor))
            is_request = bool(noticeable or dialect.begun) and not self._is_over
            wire.user = actor
            for name in names:
                if isinstance(name, Retraction) or (name not in noticeable and _ENDS_TRANSACTION.match(name)):
                    wire.preamble = []
                elif name not in noticeable:
                    wire.preamble.append(name)
            request = wire.held[-1] if wire.held else None
            if is_request and not (request and request.actor is actor):
                request = wire.sent if self._continues_step(wire) else self._hold(actor, wire)
            if request and is_request:
                request.names += noticeable
                request.begun, request.is_answered = dialect.begun, not dialect.expects_reply
                self._progress += 1
            if request:
                request.is_awaited |= dialect.expects_reply
            if request and request in wire.held:
                request.data += data
            else:
                wire.owes_reply |= dialect.expects_reply
                wire.outbox.append(data)
            connection.is_reading = False
            self._changed.notify_all()
        if wire.outbox:
            wire.flush()

    def on_reply(self, connection: Connection, *, answers: bool) -> None:
        """Return once the client may have the server's bytes. `answers` is what the dialect said of them."""
        with self._changed:
            if wire := self._wires.get(connection):
                wire.has_reply = wire.waits_since is not None
                wire.owes_reply &= not answers
                if answers and wire.sent and wire.sent.is_under_way:
                    wire.sent.is_answered = True
                    self._progress += 1
                self._changed.notify_all()
                while wire.waits_since is not None:
                    self._changed.wait()

    def on_close(self, connection: Connection) -> None:
        """Return once the server has been sent all that the client sent before it closed the connection."""
        with self._changed:
            connection.is_closed = True
            if not (wire := self._wires.get(connection)):
                return
            wire.owes_reply = False
            self._changed.notify_all()
            while wire.held:
                self._changed.wait()
        wire.flush()

    def _hold(self, actor: Actor, wire: Wire) -> Request:
        request = Request(actor, wire, wire.preamble)
        wire.preamble = []
        wire.held.append(request)
        self._held.append(request)
        return request

    def _continues_step(self, wire: Wire) -> bool:
        """Whether the running actor's bytes are the rest of its last request, such as a long pipeline's."""
        request = wire.sent
        if wire.held or not request or request is not self._last_sent(self._running):
            return False
        return bool(request.begun) or request.is_under_way

    def _last_sent(self, actor: Actor | None) -> Request | None:
        return next((request for request in reversed(self._sent) if request.actor is actor), None)

    def _held_of(self, actor: Actor) -> list[Request]:
        """An actor's held requests. Their arrival on several connections has no order, so they are sorted."""
        requests = [request for request in self._held if request.actor is actor]
        return sorted(requests, key=lambda request: (request.is_awaited, request.exchange.shape))

    def _next_of(self, actor: Actor) -> Request | None:
        with self._changed:
            first_in_line = (request for request in self._held_of(actor) if request is request.wire.held[0])
            return next(first_in_line, None)

    def _waiting(self, actor: Actor | None = None) -> list[Wire]:
        """The connections whose request waits or has a held reply, of one actor or of all."""
        wires = [wire for wire in list(self._wires.values()) if wire.waits_since is not None]
        return [wire for wire in wires if wire.sent and actor in (None, wire.sent.actor)]

    def _is_done(self) -> bool:
        return not self._held and all(actor.has_ended for actor in self._actors)

    def _ready(self) -> dict[int, Exchange | None]:
        ready: dict[int, Exchange | None] = {}
        for actor in self._actors:
            if (request := self._next_of(actor)) or not actor.has_started:
                ready[actor.number] = request.exchange if request else None
        return ready

    def _step(self, actor: Actor, chooser: Chooser) -> None:
        __tracebackhide__ = True
        self._spend(1)
        # An actor starts only now, so that in a serial round it takes no mutex before the others have ended.
        if not actor.has_started:
            self._running, actor.has_started = actor, True
            actor.start(self._note_end)
            self._follow(actor)
        request = self._next_of(actor)
        chooser.record(actor.number, request.exchange if request else None)
        if request:
            self._send(request)
            self._follow(actor, 0 if request.is_awaited else _EFFECT)

    def _note_end(self) -> None:
        with self._changed:
            self._progress += 1
            self._changed.notify_all()

    def _send(self, request: Request) -> None:
        actor, wire = request.actor, request.wire
        for other in self._waiting():
            if other.may_hold_locks and not _ENDS_TRANSACTION.match(request.exchange.request):
                pause((other.waits_since or 0) + _HEAD_START - monotonic())
        with self._changed:
            if wire.sent and wire.waits_since is not None:  # The actors share a connection.
                self._stop_waiting(wire)
                self._stall(wire.sent.actor)
            if self._is_serial:
                self._stage.usual.add(self._habit(actor, request))
            self.lines += [Line(actor, f"{wire.key}: {name}") for name in request.preamble]
            request.line = Line(actor, request.text)
            self.lines.append(request.line)
            self._held.remove(request)
            self._sent.append(request)
            wire.held.popleft()
            receipt = b"" if request.is_awaited or wire.held else wire.connection.dialect.ask_for_receipt()
            request.is_awaited |= bool(receipt)
            wire.outbox.append(request.data + receipt)
            wire.may_hold_locks = bool(wire.sent and not _ENDS_TRANSACTION.match(wire.sent.exchange.request))
            wire.sent, wire.user, wire.owes_reply = request, actor, request.is_awaited and not wire.is_closed
            self._running, request.is_answered = actor, False
            self._changed.notify_all()
        if actor.is_stalled:
            actor.resume()
        if wire.may_block():
            in_background("relay", wire.flush)
        else:
            wire.flush()

    def _follow(self, actor: Actor, lull: float = 0) -> None:
        """Return once the running actor can do no more by itself, and nothing has worked for `lull`."""
        __tracebackhide__ = True
        wait, progress = _Wait(), self._progress
        while True:
            with self._changed:
                if progress != self._progress:
                    if self._is_serial:
                        self._stage.longest_pause = max(self._stage.longest_pause, wait.idle)
                    wait, progress = _Wait(), self._progress
                last = self._last_sent(actor)
                # The connection on which the actor's last request may turn out to wait.
                wire = last.wire if last and last.wire.sent is last and not last.wire.waits_since else None
                is_unanswered = bool(wire and last and last.is_under_way)
                is_paused = not is_unanswered and self._is_paused(actor)
                if is_paused and wait.has_lasted(max(lull, self._burst_of(actor))):
                    break
                if self._await_change(wait, at_least=0 if is_paused else _USUAL_REPLY):
                    continue
            idle_before = wait.idle
            # After part of a reply, the rest of a pipeline may still wait.
            waits = self._stage.lock_waits[wire.key]() if wire and not is_paused else None
            if wire and waits and self._mark_if_waiting(wire, waits, progress):
                continue
            self._measure(wait, is_server_working=bool(waits) if is_unanswered else self._has_chatter(actor))
            if is_paused or (waits and is_unanswered):
                continue
            if wait.idle > idle_before and actor not in self._stalls and actor.is_asleep():
                wait.idle = idle_before
            grace = (_SLOW_REPLY if is_unanswered else _STALL) + 2 * self._stage.longest_pause
            # A wrong guess in a serial round would make an overlap count as serial, so it waits longer.
            may_guess = not self._is_serial or (self._held_of(actor) and not is_unanswered)
            if (may_guess and wait.idle >= grace) or wait.spent >= self._stage.timeout / 2:
                with self._changed:
                    if progress == self._progress:
                        self._give_up_on(actor, wire if is_unanswered else None)
                        break
        self._close_step(actor)

    def _is_paused(self, actor: Actor) -> bool:
        """Whether the actor has ended or waits for a held request, and the relays have read all it sent."""
        has_stopped = (
            actor.has_ended
            or self._waiting(actor)
            or any(request.is_awaited and request.actor is actor for request in self._held)
        )
        return bool(has_stopped) and not any(net.has_unread() for net in self._stage.networks.values())

    def _burst_of(self, actor: Actor) -> float:
        """How long to wait for more from an actor that seems to have paused."""
        held = self._held_of(actor)
        self._stage.fans_out |= not self._stalls and sum(request.is_awaited for request in held) > 1
        is_pipeline = any(len(request.names) > 1 or len(request.data) > KEPT for request in held)
        return _BURST if self._is_serial or self._stage.fans_out or is_pipeline else 0

    def _has_chatter(self, actor: Actor) -> bool:
        """Whether a server owes the actor a reply to something that is no request, such as a login."""
        return any(
            wire.user is actor and wire.owes_reply and wire.waits_since is None
            for wire in list(self._wires.values())
        )

    def _mark_if_waiting(self, wire: Wire, waits: LockWaits, progress: int) -> bool:
        with self._changed:
            if progress != self._progress or not self._all_wait([wire, *self._unanswered(wire.key)], waits):
                return False
            blockers = waits.blockers.get(wire.session or 0, ())
            holders = {other.user.name for other in self._wires_of(wire.key) if other.session in blockers}
            outside = "a lock that no actor holds" if blockers else "the server"
            self._start_waiting(wire, f"waits for {' and '.join(sorted(holders)) or outside}")
            return True

    def _all_wait(self, wires: list[Wire], waits: LockWaits) -> bool:
        """Whether the server has all these connections waiting. Those with no known session go by count."""
        sessions = [wire.session for wire in wires if wire.session is not None]
        others = waits.blockers.keys() - {*sessions, *self._waiting_before[wires[0].key]}
        return waits.blockers.keys() >= set(sessions) and len(others) >= len(wires) - len(sessions)

    def _wires_of(self, key: str) -> list[Wire]:
        return [wire for wire in list(self._wires.values()) if wire.key == key]

    def _unanswered(self, key: str) -> list[Wire]:
        return [
            wire for wire in self._waiting() if wire.key == key and not (wire.has_reply or wire.is_closed)
        ]

    def _start_waiting(self, wire: Wire, note: str) -> None:
        assert wire.sent and wire.sent.line
        wire.waits_since = monotonic()
        wire.sent.line.note = note

    def _stop_waiting(self, wire: Wire) -> None:
        wire.waits_since, wire.has_reply = None, False
        self._changed.notify_all()

    def _give_up_on(self, actor: Actor, unanswered: Wire | None) -> None:
        if unanswered:
            self._start_waiting(unanswered, "gets no reply yet")
            return
        if self.lines[-1:] != [line := Line(actor, "(waits inside the process)")]:
            self.lines.append(line)
        self._stall(actor)

    def _stall(self, actor: Actor) -> None:
        actor.has_woken, actor.is_stalled = False, not actor.has_ended
        self._stalls = [*(other for other in self._stalls if other is not actor), actor]

    def _close_step(self, actor: Actor) -> None:
        """Bring the account up to date."""
        with self._changed:
            if (last := self._last_sent(actor)) and last.line:
                last.line.text = last.text
            line = Line(actor, f"(raises {type(actor.error).__name__})")
            if actor.error and line not in self.lines:
                self.lines.append(line)

    def _settle(self) -> None:
        """Let each actor that the last step has freed go on to its next request."""
        __tracebackhide__ = True
        progress = -1
        while progress != self._progress and not self._is_done():
            self._await_servers()
            progress = self._progress
            for actor in self._actors:
                answered = [wire for wire in self._waiting(actor) if wire.has_reply or wire.is_closed]
                if answered or (actor.is_stalled and actor.has_woken):
                    self._resume(actor, answered)

    def _resume(self, actor: Actor, answered: list[Wire]) -> None:
        __tracebackhide__ = True
        with self._changed:
            self._running = actor
            for wire in answered:
                assert wire.sent
                rivals = [other for other in self._waiting() if other.key == wire.key]
                self.server_has_chosen |= len(rivals) > 1 and wire.session is not None
                self.lines.append(Line(actor, f"(gets the reply to `{wire.sent.text}`)"))
                self._stop_waiting(wire)
                self._progress += 1
        if actor.is_stalled:
            actor.resume()
        self._follow(actor)

    def _await_servers(self) -> None:
        """Return once each waiting request has its reply or still waits, and closed sessions have ended."""
        __tracebackhide__ = True
        wait = _Wait()
        while True:
            verdicts = {self._is_server_settled(key) for key in self._stage.networks}
            is_unobservable = None in verdicts or any(actor.is_stalled for actor in self._actors)
            if False not in verdicts and wait.has_lasted(_EFFECT if is_unobservable else 0):
                break
            self._look(wait, is_server_working=False in verdicts)
        self._hand_requests_to_stalled()

    def _is_server_settled(self, key: str) -> bool | None:
        """None where a request waits at a server that cannot be asked."""
        waiting = self._unanswered(key)
        closing = [
            wire
            for wire in self._wires_of(key)
            if wire.is_closed and wire.sent and wire.session is not None
            if not (wire.is_gone_from_server or wire.held)
        ]
        if not (waiting or closing):
            return True
        waits = self._stage.lock_waits[key]()
        for wire in closing:
            wire.is_gone_from_server = not waits or wire.session not in waits.sessions
        if not waits:
            return None
        if any(not wire.is_gone_from_server and wire.session not in waits.blockers for wire in closing):
            return False
        try:
            TopologicalSorter(waits.blockers).prepare()
        except CycleError:  # A deadlock, which the server will end by itself.
            return False
        return not waiting or self._all_wait(waiting, waits)

    def _hand_requests_to_stalled(self) -> None:
        """Give a stalled actor a request that the running one cannot have sent, since it has sent another.

        That is for an actor which works on a thread or task that is not its own, as behind a web client.
        Nothing stops such a thread as it wakes.
        """
        if not (running := self._running):
            return
        with self._changed:
            awaited = [request for request in self._held if request.actor is running and request.is_awaited]
            own = 0 if running.has_ended or self._waiting(running) else 1
            for actor in self._stalls:
                if actor.is_stalled and not actor.has_woken and actor is not running and len(awaited) > own:
                    usual = self._stage.usual
                    request = max(
                        reversed(awaited),
                        key=lambda request: (
                            (self._habit(actor, request) in usual) - (self._habit(running, request) in usual)
                        ),
                    )
                    awaited.remove(request)
                    request.actor = request.wire.user = actor
                    actor.resume()
            if running.is_stalled and awaited:
                running.resume()

    def _habit(self, actor: Actor, request: Request) -> tuple[int, int, tuple[str, str]]:
        return actor.number, sum(sent.actor is actor for sent in self._sent), request.exchange.shape

    def _look(self, wait: _Wait, *, is_server_working: bool = False) -> None:
        """Wait for a change or for the next look at the processes, whichever comes first."""
        __tracebackhide__ = True
        with self._changed:
            if self._await_change(wait):
                return
        self._measure(wait, is_server_working=is_server_working)

    def _await_change(self, wait: _Wait, at_least: float = 0) -> bool:
        """Return False at once if it is time for a look."""
        if (rest := wait.looked_at + max(wait.interval, at_least) - monotonic()) > 0:
            self._changed.wait(rest)
        return rest > 0

    def _measure(self, wait: _Wait, *, is_server_working: bool) -> None:
        __tracebackhide__ = True
        workload = self._stage.workload
        is_busy = not is_server_working and workload.is_busy(finds_new_children=wait.idle > 4 * _BURST)
        if not (is_busy or is_server_working):
            wait.idle += wait.interval
        wait.total += monotonic() - wait.looked_at
        wait.looked_at, wait.interval = monotonic(), min(2 * wait.interval, _LONGEST_LOOK)
        wait.spent += self._spend(_BUSY_WEIGHT if is_busy else 1)
        started = (actor for actor in self._actors if actor.has_started)
        if wait.total > _EFFECT and any(actor.is_in_debugger() for actor in started):
            self._spent = wait.spent = wait.idle = 0.0

    def _spend(self, weight: float) -> float:
        """Count the time since the last call against the timeout, and return how much that was."""
        __tracebackhide__ = True
        before, self._spent_at = self._spent_at, monotonic()
        # A longer gap is an editor's debugger, which has stopped every thread.
        seconds = weight * min(self._spent_at - before, 1)
        self._spent += seconds
        if self._spent > self._stage.timeout:
            raise self.stuck(f"for {self._stage.timeout:g} s none of them has got any further")
        return seconds

    def _end(self) -> None:
        """Let all bytes pass again. If the round was broken off, end its actors and their connections."""
        left = [actor for actor in self._actors if actor.has_started and not actor.has_ended]
        for actor in left:
            actor.abandon()
        with self._changed:
            self._is_over = True
            for network in self._stage.networks.values():
                network.turns = None
            broken = [wire for wire in self._wires.values() if wire.held or wire.user in left]
            for wire in self._wires.values():
                wire.held.clear()
                self._stop_waiting(wire)
        cut_all([wire.connection.link for wire in broken])
