"""The rounds of `race_sweep`: which orders of the actors' requests are tried, and in what sequence.

A round follows a `Plan`, and then lets each actor run for as long as it can. Each step at which another actor
could have gone instead gives a new plan. So every order within the bound is tried once. `turns.py` runs a
round.
"""

import asyncio
import copy
import inspect
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from seamkit.core.errors import RuleViolation
from seamkit.core.redaction import redact
from seamkit.core.tasks import in_background
from seamkit.network.actors import Actor, TaskActor, ThreadActor, interrupting_abandoned
from seamkit.network.faults import Exchange
from seamkit.network.turns import Stage, Turns

#: In a serial round, an actor that has sent the same request this often is taken to poll for another's work.
_POLLS_WHEN_SERIAL = 50
_MOST_STEPS = 5000
_Shape = tuple[str, str]


class Move(NamedTuple):
    """One step of an order."""

    actor: int
    #: None where the actor sent nothing, or has not begun.
    exchange: Exchange | None


@dataclass(frozen=True)
class Plan:
    """How a round begins. `source` is the round in which these moves were seen to be possible."""

    moves: tuple[Move, ...] = ()
    #: How often the turn is taken from an actor that could have gone on.
    preemptions: int = 0
    source: int = 0


class Race:
    """One round of `race_sweep`. Call `run` or `run_async` on it once."""

    def __init__(self, sweep: "RaceSweep", number: int, plan: Plan) -> None:
        #: What `--seamkit-round` takes to replay this round.
        self.number = number
        self._sweep = sweep
        self._plan = plan
        self._order: _Order | None = None

    def run(self, *actors: Callable[[], Any], return_exceptions: bool = False) -> list[Any]:
        """Run each function on a thread, in this round's order of requests, and return their results.

        An actor's exception is raised once all have ended, or with `return_exceptions` is its result.
        """
        __tracebackhide__ = True
        order = self._begin(ThreadActor, actors)
        order.run()
        return order.results(return_exceptions)

    async def run_async(
        self, *actors: Callable[[], Awaitable[Any]], return_exceptions: bool = False
    ) -> list[Any]:
        """As `run`, for coroutine functions. Each becomes a task of the running event loop."""
        __tracebackhide__ = True
        order = self._begin(TaskActor, actors)
        with interrupting_abandoned(order.actors):
            await asyncio.wrap_future(in_background("race", order.run))
        return order.results(return_exceptions)

    def __str__(self) -> str:
        if not self._order:
            return f"round {self.number}, before its actors ran"
        switches = _switches(self._order.moves)
        serial = "" if self._plan.preemptions else "a serial order "
        return f"round {self.number}, {serial}with {_count(switches, 'switch', 'switches')} between actors"

    def trace(self) -> str:
        """This round's order, with each actor's requests indented alike."""
        lines = self._order.turns.lines if self._order else []
        width = max((len(line.actor.name) for line in lines), default=0)
        return "\n".join(
            f"{line.actor.name:{width}}  {'    ' * line.actor.number}{redact(line.text)}"
            + (f"    <-- {line.note}" if line.note else "")
            for line in lines
        )

    def table(self) -> list[list[str]]:
        """This round's order with a column for each actor, under a row of their names."""
        if not self._order:
            return []
        actors = self._order.actors
        rows = [[actor.name for actor in actors]]
        for line in self._order.turns.lines:
            text = redact(line.text) + (f" ({line.note})" if line.note else "")
            rows.append([text if actor is line.actor else "" for actor in actors])
        return rows

    def _begin(self, kind: type[ThreadActor | TaskActor], functions: Sequence[Callable[[], Any]]) -> "_Order":
        __tracebackhide__ = True
        for function in functions:
            if not callable(function):
                raise TypeError(f"an actor is a function with no arguments, such as a lambda: {function!r}")
        if self._order or self._sweep.current is not self:
            raise RuntimeError("a race is run once, inside its round: give all the actors to one call")
        actors = [kind(number, function) for number, function in enumerate(functions)]
        self._order = _Order(self._sweep, self._plan, actors)
        return self._order


class _Order:
    """Chooses each step of one round, and keeps the other choices as plans for later rounds."""

    def __init__(self, sweep: "RaceSweep", plan: Plan, actors: Sequence[Actor]) -> None:
        self.actors = actors
        self.turns = Turns(sweep.stage, actors, is_serial=not plan.preemptions)
        self.moves: list[Move] = []
        #: The plans that branch off from this round: the step, the other move, and what it costs.
        self.branches: list[tuple[int, Move, int]] = []
        #: Why the round did not end, and where it could not follow its plan.
        self.stuck: RuleViolation | None = None
        self.deviation = ""
        #: Where it followed its plan with requests that read otherwise.
        self.differences: list[str] = []
        #: How often each actor sent each request.
        self.counts: Counter[tuple[int, _Shape]] = Counter()
        self.has_polled = False
        self._sweep = sweep
        self._plan = plan
        #: The same counts, since another actor last did anything but poll.
        self._streaks: dict[int, Counter[_Shape]] = defaultdict(Counter)

    def run(self) -> None:
        __tracebackhide__ = True
        try:
            self.turns.run(self)
        except RuleViolation as error:
            self.stuck = error
            raise error.with_traceback(None) from None
        if wanted := self._planned():
            self.deviation = self._difference(wanted, "had ended")

    def results(self, return_exceptions: bool) -> list[Any]:
        __tracebackhide__ = True
        # As in `asyncio.gather`, a failed assertion is a result, but a skip or an interrupt is not.
        raised = [
            (actor, actor.error)
            for actor in self.actors
            if actor.error and not (return_exceptions and isinstance(actor.error, Exception))
        ]
        if raised:
            (actor, error), *others = raised
            error.add_note(f"{actor.name} raised this.")
            for other, its_error in others:
                error.add_note(f"{other.name} raised {its_error!r}.")
            raise error
        return [actor.result if actor.error is None else actor.error for actor in self.actors]

    def choose(self, ready: dict[int, Exchange | None]) -> int:
        """The plan's actor, or beyond the plan the one that has the turn, for as long as it can go on."""
        __tracebackhide__ = True
        if len(self.moves) >= _MOST_STEPS:
            raise self.turns.stuck(f"they have sent {_MOST_STEPS} requests")
        last = self.moves[-1].actor if self.moves else None
        # An actor that polls for another's work would go on for ever, so it gives way.
        eager = [actor for actor, exchange in ready.items() if not self._is_polling(actor, exchange)]
        if wanted := self._planned():
            if wanted.actor in ready:
                return wanted.actor
            self.deviation = self._difference(wanted, "had no request to send")
        in_rotation = min(ready, key=lambda actor: (actor <= (last or 0), actor))
        chosen = last if last is not None and last in eager else next(iter(eager), in_rotation)
        # What follows a server's choice may not happen again, so no plan can count on it.
        if not (self.turns.server_has_chosen or self.has_polled):
            others = [Move(actor, ready[actor]) for actor in eager if actor != chosen]
            self.branches += [(len(self.moves), move, int(last in eager)) for move in others]
        return chosen

    def record(self, actor: int, exchange: Exchange | None) -> None:
        """Compare a step with the plan, and count it."""
        wanted = self._planned()
        if wanted and wanted.exchange and wanted.exchange.shape != (exchange and exchange.shape):
            difference = self._difference(wanted, f"sent `{exchange}`" if exchange else "sent nothing")
            if exchange and exchange.is_like(wanted.exchange):
                self.differences.append(difference)
            else:
                self.deviation = difference
        self.moves.append(Move(actor, exchange))
        if exchange:
            self._streaks[actor][exchange.shape] += 1
            self.counts[actor, exchange.shape] += 1
            if self.counts[actor, exchange.shape] > self._usual_count(actor, exchange.shape):
                return
        self._streaks = defaultdict(Counter, {actor: self._streaks[actor]})
        self.turns.renew_timeout()

    def _planned(self) -> Move | None:
        """The plan's move for this step. None beyond the plan, or once the round has left it."""
        return None if self.deviation else next(iter(self._plan.moves[len(self.moves) :]), None)

    def _difference(self, wanted: Move, instead: str) -> str:
        did = f"sent `{wanted.exchange}`" if wanted.exchange else "began"
        now = self._sweep.current and self._sweep.current.number
        return (
            f"after the same {_count(len(self.moves), 'step')}, actor {wanted.actor + 1} {did} in round "
            f"{self._plan.source}, but {instead} in round {now}"
        )

    def _usual_count(self, actor: int, shape: _Shape) -> int:
        """How often the actor can send this request without being taken to poll."""
        if not self._plan.preemptions:
            return _POLLS_WHEN_SERIAL
        return max(self._sweep.serial_counts[actor, shape], 1) + 1

    def _is_polling(self, actor: int, exchange: Exchange | None) -> bool:
        if exchange is None or self._streaks[actor][exchange.shape] < self._usual_count(
            actor, exchange.shape
        ):
            return False
        if not (self._plan.preemptions or self.has_polled):
            # Switching at each of those many polls would show nothing that the first two do not.
            shapes = [(move.actor, move.exchange and move.exchange.shape) for move in self.moves]
            polls = [step for step, shape in enumerate(shapes) if shape == (actor, exchange.shape)]
            self.branches = [branch for branch in self.branches if branch[0] <= polls[1]]
            self.has_polled = True
        return True


class RaceSweep:
    """The rounds for one race.

    With `only`, it runs that round, and before it those whose steps decide which order has that number.
    """

    def __init__(
        self,
        stage: Stage,
        same_as_serial: Callable[[], Any] | None,
        preemptions: int,
        max_rounds: int,
        only: int | None,
    ) -> None:
        self.stage = stage
        #: The number of its first round.
        self.first = 1
        #: The round that is under way.
        self.current: Race | None = None
        #: How many rounds have been given a number.
        self.size = 0
        self.is_complete = False
        #: Where requests read otherwise than in an earlier round.
        self.differences: list[str] = []
        #: The most often that each actor sent each request in a serial round.
        self.serial_counts: Counter[tuple[int, _Shape]] = Counter()
        self._same_as_serial = same_as_serial
        self._awaited_value: list[Any] = []
        self._serial_values: list[Any] = []
        self._preemptions = preemptions
        self._max_rounds = max_rounds
        self._only = only
        self._most_senders = 0
        self._has_polled = False
        #: The plans that have yet to run, by their rank.
        self._plans: dict[tuple[bool, int, int], list[Plan]] = defaultdict(list)

    def rounds(self, start_over: Callable[[], None]) -> Iterator[Race]:
        """Yield each round. `start_over` is called after each, and restores the state before the sweep."""
        __tracebackhide__ = True
        self._plans[False, 0, 0].append(Plan())
        # No plan of a batch comes from another of it, so a replay can go straight to its own.
        while self._plans and not self._has_replayed():
            batch = list(enumerate(self._plans.pop(min(self._plans)), self.first + self.size))
            self.size += len(batch)
            wanted = [(number, plan) for number, plan in batch if number == self._only]
            for number, plan in wanted or batch:
                if number - self.first >= self._max_rounds:
                    raise self._too_long()
                self.current = race = Race(self, number, plan)
                yield race
                self._learn_from(race._order, plan, number)
                start_over()
        self.current = None
        if self._most_senders < 2 and not self._has_replayed():
            raise self._saw_nothing(f"in no round did two actors send a request to {self._keys()}")
        self.is_complete = True

    async def end_round(self) -> None:
        """Under `async for`, call `same_as_serial`, which may then be a coroutine function."""
        if self._same_as_serial:
            value = self._same_as_serial()
            self._awaited_value = [await value if inspect.isawaitable(value) else value]

    def summary(self) -> str:
        """What a sweep that has passed has shown."""
        if self._has_replayed():
            return f"replayed round {self._only}, and left out other orders"
        bound = f"with at most {_count(self._preemptions, 'preemption')}"
        polls = f", and none in a run of over {_POLLS_WHEN_SERIAL} like requests" if self._has_polled else ""
        return f"{_count(self.size, 'order')} tried, {bound}{polls}"

    def _has_replayed(self) -> bool:
        return self._only is not None and 0 < self._only < self.first + self.size

    def _learn_from(self, order: _Order | None, plan: Plan, number: int) -> None:
        __tracebackhide__ = True
        if order is None:
            raise self._saw_nothing(f"round {number} ran no actors")
        if order.stuck:  # The test has caught it.
            raise order.stuck
        if order.deviation:
            raise RuleViolation(
                "ERR_RACE_NOT_REPEATABLE",
                "the requests differ from run to run, so an order could not be tried",
                order.deviation,
                "Do what is done only once, such as fetching a token, before the sweep. Clear caches inside "
                "the loop, seed random choices, and stop background threads that use the service.",
            )
        self.differences += order.differences
        self._has_polled |= order.has_polled
        self._most_senders = max(self._most_senders, order.turns.senders())
        self._compare_with_serial(is_serial=not plan.preemptions)
        if not (plan.preemptions or order.has_polled):
            self.serial_counts |= order.counts
        for step, move, cost in order.branches:
            moves, preemptions = (*order.moves[:step], move), plan.preemptions + cost
            if preemptions > self._preemptions:
                continue
            # Each other actor that has steps left needs at least one more switch.
            unfinished = {later.actor for later in order.moves[step:]} - {move.actor}
            rank = preemptions > 0, _switches(moves) + len(unfinished), preemptions
            self._plans[rank].append(Plan(moves, preemptions, number))

    def _compare_with_serial(self, *, is_serial: bool) -> None:
        __tracebackhide__ = True
        if not self._same_as_serial:
            return
        value = self._awaited_value.pop() if self._awaited_value else self._same_as_serial()
        if inspect.iscoroutine(value):
            value.close()
            raise TypeError("same_as_serial is a coroutine function, so the loop must be `async for`")
        if value in self._serial_values:
            return
        if not is_serial:
            raise RuleViolation(
                "ERR_RACE_NOT_SERIAL",
                f"this order gave {value!r}, which no serial order gave",
                "the serial orders gave " + " or ".join(map(repr, self._serial_values)),
                "Make the actors' steps atomic. Leave fresh ids and times out of the value.",
            )
        with suppress(TypeError, copy.Error):  # A list that later rounds change would always equal itself.
            value = copied if (copied := copy.deepcopy(value)) == value else value
        self._serial_values.append(value)

    def _too_long(self) -> RuleViolation:
        self.current = None
        known = self.size + sum(map(len, self._plans.values()))
        return RuleViolation(
            "ERR_SWEEP_TOO_LONG",
            f"there are {known} or more orders with at most {_count(self._preemptions, 'preemption')}, "
            f"and the limit is {self._max_rounds}. The first {self._max_rounds} passed",
            remedy="Race smaller actors or fewer services, or pass fewer preemptions or a larger max_rounds.",
        )

    def _saw_nothing(self, cause: str) -> RuleViolation:
        return RuleViolation(
            "ERR_SWEEP_SAW_NOTHING",
            f"{cause}, so nothing has raced",
            remedy="In each round, give `race.run` two or more actors that use the lease's `url` or exports.",
        )

    def _keys(self) -> str:
        return " or ".join(self.stage.networks)


def _switches(moves: Sequence[Move]) -> int:
    return sum(before.actor != after.actor for before, after in pairwise(moves))


def _count(number: int, noun: str, plural: str = "") -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"
