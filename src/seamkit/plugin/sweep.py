"""The `fault_sweep` and `race_sweep` fixtures, which share the numbering, the restore and the replay."""

import os
import re
import shlex
import warnings
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

import pytest

from seamkit.config.validation import invalid
from seamkit.core.errors import RuleViolation
from seamkit.network.dialect import declining_tls
from seamkit.plugin.leases import TestLeases, current_leases, raise_first
from seamkit.plugin.state import RUN, facts, facts_of
from seamkit.plugin.worker_leases import Writer
from seamkit.spi import Lease

if TYPE_CHECKING:
    from seamkit.network.faults import Round
    from seamkit.network.races import Race

#: How many rounds with a fault a sweep may have, unless the test allows more.
MAX_ROUNDS = 200
_OPTION = "--seamkit-round"
_SWEEPS: pytest.StashKey["Sweeps"] = pytest.StashKey()
_DIFFERENCES_SHOWN = 5
#: A longer order is left out of the run report. The failure's text has it.
_LONGEST_TABLE = 300
_REQUIRES_TLS = re.compile(r"(?i)ssl[-_]?mode=(require|verify)")
RoundT = TypeVar("RoundT", "Round", "Race")


class _Sweep(Protocol[RoundT]):
    """What `faults.Sweep` and `races.RaceSweep` have in common."""

    current: RoundT | None
    size: int
    is_complete: bool
    differences: list[str]

    def rounds(self, start_over: Callable[[], None]) -> Iterator[RoundT]:
        """Yield each round, and call `start_over` after it."""


class Rounds(Generic[RoundT]):
    """A sweep's rounds, for `for` or `async for`. Under `async for`, `after_each` is awaited after each."""

    def __init__(
        self, rounds: Iterator[RoundT], after_each: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        self._rounds: Iterator[RoundT] = rounds
        self._after_each = after_each

    def __iter__(self) -> Iterator[RoundT]:
        return self._rounds

    async def __aiter__(self) -> AsyncIterator[RoundT]:
        __tracebackhide__ = True
        for next_round in self._rounds:
            yield next_round
            if self._after_each:
                await self._after_each()


class Sweeps:
    """One test's sweeps. Their rounds are numbered in one series, so that a number names one round."""

    def __init__(self, test: TestLeases) -> None:
        self._test = test
        self._only: int | None = test.item.config.getoption(_OPTION)
        #: Those that have begun, each with the name of its fixture.
        self._sweeps: list[tuple[str, _Sweep[Any]]] = []
        self._asked_for = 0
        # Held here: were Python to close them as a failure leaves the loop, the evidence would be gone.
        self._unfinished = ExitStack()

    def of_faults(self, *leases: Lease, max_rounds: int = MAX_ROUNDS) -> Rounds["Round"]:
        """One round with no fault, then two for each exchange: without its request, and without its reply."""
        __tracebackhide__ = True
        from seamkit.network.faults import Sweep

        keys = self._take("fault_sweep", leases)

        def rounds() -> Generator["Round", None, None]:
            __tracebackhide__ = True
            networks = {key: self._test.leases[key].network for key in keys}
            sweep = Sweep(networks, max_rounds, self._next_number(), self._only)
            yield from self._rounds("fault_sweep", keys, sweep)

        return Rounds(self._unfinished.enter_context(closing(rounds())))

    def of_races(
        self,
        *leases: Lease,
        same_as_serial: Callable[[], Any] | None = None,
        preemptions: int = 2,
        max_rounds: int = 500,
        timeout: float = 10,
    ) -> Rounds["Race"]:
        """One round for each order of the actors' requests: the serial ones, then by fewest switches."""
        __tracebackhide__ = True
        from seamkit.network.races import RaceSweep
        from seamkit.network.turns import Stage

        if not (same_as_serial is None or callable(same_as_serial)):
            raise TypeError(f"same_as_serial takes a function, not its result: {same_as_serial!r}")
        if not (preemptions >= 0 and max_rounds >= 1 and timeout > 0):
            raise ValueError("race_sweep needs preemptions of 0 or more, and max_rounds and timeout above 0")
        swept = {key: self._test.leases[key] for key in self._take("race_sweep", leases)}
        networks = {key: lease.network for key, lease in swept.items()}
        stage = Stage(networks, {key: lease.lock_waits for key, lease in swept.items()}, timeout)
        sweep = RaceSweep(stage, same_as_serial, preemptions, max_rounds, self._only)

        def rounds() -> Generator["Race", None, None]:
            __tracebackhide__ = True
            sweep.first = self._next_number()
            yield from self._rounds("race_sweep", list(swept), sweep)
            facts(self._test.item).setdefault("race_summaries", []).append(sweep.summary())

        return Rounds(self._unfinished.enter_context(closing(rounds())), sweep.end_round)

    def explain(self) -> str | None:
        """The round that is under way, its exchanges, and how to run it alone."""
        name, current = self._current()
        if not current:
            return None
        lines = [f"{name}: this is {current}", current.trace()]
        if current.number:
            item = self._test.item
            path = os.path.relpath(item.path, item.config.invocation_params.dir)
            nodeid = f"{path}::{item.nodeid.partition('::')[2]}"
            lines.append(f"To replay it: pytest {shlex.quote(nodeid)} {_OPTION}={current.number}")
        return "\n".join(filter(None, lines))

    def race_table(self) -> list[list[str]]:
        """The order of the race that is under way, if one is, for the HTML report."""
        name, current = self._current()
        return current.table() if name == "race_sweep" else []

    def require_complete(self) -> None:
        """Raise unless every sweep has been looped over to its end."""
        __tracebackhide__ = True
        if sum(sweep.is_complete for _, sweep in self._sweeps) < self._asked_for:
            what = (
                "was left before its last round"
                if len(self._sweeps) == self._asked_for
                else "was never looped over"
            )
            raise RuleViolation(
                "ERR_SWEEP_INCOMPLETE",
                f"a sweep {what}, so not every fault or order was tried",
                remedy="Loop over the sweep with `for`, with no `break`, `return` or skip in the loop.",
            )

    def close(self) -> None:
        """End the sweeps that a failure or a `break` has left."""
        __tracebackhide__ = True
        has_ended = self._sweeps and all(sweep.is_complete for _, sweep in self._sweeps)
        self._unfinished.close()
        size = self._next_number() - 1
        if has_ended and self._only is not None and not 0 < self._only <= size:
            raise invalid(f"{_OPTION}={self._only} names no round: this test has rounds 1 to {size}")

    def _take(self, name: str, leases: Sequence[Lease]) -> list[str]:
        __tracebackhide__ = True
        keys = [
            key for key, lease in self._test.run.leases.items() if any(lease is given for given in leases)
        ]
        if not leases or len(keys) != len(set(map(id, leases))):
            raise TypeError(f"{name} takes one or more leases, as in {name}(ledger, cache)")
        self._test.take(keys)
        self._asked_for += 1
        return keys

    def _next_number(self) -> int:
        return 1 + sum(sweep.size for _, sweep in self._sweeps)

    def _current(self) -> tuple[str, Any]:
        """The name of the innermost sweep that is under way, and its round."""
        under_way = [(name, sweep.current) for name, sweep in self._sweeps if sweep.current]
        return under_way[-1] if under_way else ("", None)

    def _rounds(self, name: str, keys: list[str], sweep: _Sweep[RoundT]) -> Iterator[RoundT]:
        __tracebackhide__ = True
        test = self._test
        # What the test has sent so far counts for it, and a checkpoint would hide that.
        for key in test.leases:
            test.observe(key)
        writer = Writer("a sweep")
        try:
            saved = test.worker.checkpoint(test.leases, writer)
            for key in keys:
                if key not in saved and (
                    test.leases[key].resets_data or test.run.services[key].code == "COMPOSE"
                ):
                    raise RuleViolation(
                        "ERR_SWEEP_CANNOT_RESTORE",
                        f"{key} cannot be put back, so each round would inherit the last one's data",
                        remedy="Under Django, use transaction=True. A type of your own needs checkpoints. "
                        "Give a compose service that stores nothing `stateless = true`.",
                    )
                if key not in saved:
                    _warn(f"{name}: seamkit never resets {key}, so each round inherits the last one's data")
            self._sweeps.append((name, sweep))
            yield from sweep.rounds(lambda: self._start_over(saved))
        finally:
            writer.has_ended = True
        raise_first(test.worker.drop_ended_checkpoints())
        if sweep.differences:
            _warn(
                f"{name}: the exchanges differ from run to run. Every round was run all the same, but some "
                "had other exchanges than an earlier one, or had them in another order.\n    "
                + "\n    ".join(sweep.differences[:_DIFFERENCES_SHOWN])
            )

    def _start_over(self, keys: list[str]) -> None:
        __tracebackhide__ = True
        worker = self._test.worker
        for key, lease in self._test.leases.items():
            if error := worker.attempt(key, lease.verify):
                raise error
            self._test.observe(key)
        raise_first(self._test.reset_midway(keys))


def pytest_addoption(parser: pytest.Parser) -> None:
    """Add the option that replays one round."""
    parser.getgroup("seamkit").addoption(
        _OPTION, type=int, metavar="N", help="Replay this round of a fault_sweep or a race_sweep."
    )


def pytest_runtest_setup(item: pytest.Item) -> None:
    """Have a racing test's connections unencrypted from the start, since its fixtures may fill a pool."""
    declining_tls.clear()
    if "race_sweep" in getattr(item, "fixturenames", ()):
        bridged = item.config.stash[RUN].bridged.values()
        if not any(_REQUIRES_TLS.search(server.url) for server in bridged):
            declining_tls.set()


def pytest_terminal_summary(terminalreporter: Any) -> None:
    """Say how far each `race_sweep` that passed has looked."""
    for report in terminalreporter.stats.get("passed", ()):
        for summary in facts_of(report).get("race_summaries", ()):
            terminalreporter.line(f"race_sweep: {report.nodeid}: {summary}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """Fail a test that would pass or skip although one of its sweeps did not get to its end."""
    __tracebackhide__ = True
    try:
        yield
    except pytest.skip.Exception:
        if (sweeps := item.stash.get(_SWEEPS, None)) and sweeps.explain():
            sweeps.require_complete()
        raise
    if sweeps := item.stash.get(_SWEEPS, None):
        sweeps.require_complete()


def name_failed_round(item: pytest.Item, call: pytest.CallInfo[None]) -> None:
    """Name the round in the failure's own message."""
    sweeps = item.stash.get(_SWEEPS, None)
    if call.when == "call" and call.excinfo and sweeps and (note := sweeps.explain()):
        call.excinfo.value.add_note(f"\n{note}")
        if 0 < len(table := sweeps.race_table()) <= _LONGEST_TABLE:
            facts(item)["race"] = table


@pytest.fixture
def _seamkit_sweeps(request: pytest.FixtureRequest) -> Iterator[Sweeps]:
    with closing(Sweeps(current_leases(request.config))) as sweeps:
        request.node.stash[_SWEEPS] = sweeps
        yield sweeps
        del request.node.stash[_SWEEPS]


@pytest.fixture
def fault_sweep(_seamkit_sweeps: Sweeps) -> Callable[..., Rounds["Round"]]:
    """`for fault in fault_sweep(*leases): with fault: ...` loses each request and each reply in turn."""
    return _seamkit_sweeps.of_faults


@pytest.fixture
def race_sweep(_seamkit_sweeps: Sweeps) -> Callable[..., Rounds["Race"]]:
    """`for race in race_sweep(*leases): race.run(*actors)` tries the orders of the actors' requests.

    It takes `same_as_serial=None`, `preemptions=2`, `max_rounds=500` and `timeout=10`.
    """
    return _seamkit_sweeps.of_races


def _warn(text: str) -> None:
    warnings.warn(text, stacklevel=4)
