"""Starts and stops a set of fixtures, and keeps a timeline of both."""

import random
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, wait
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from seamkit.core.clock import monotonic
from seamkit.core.errors import ConfigError, SeamkitError, ServiceUnavailable, TeardownError, describe
from seamkit.core.fixture import Context, HealthPolicy, ServiceFixture, Sleep, wait_until_healthy
from seamkit.core.leaks import LEAK_COUNTER, LeakWatch, report_leaks
from seamkit.core.schedule import Schedule, layers
from seamkit.core.tasks import in_background

Kind = Literal["starting", "started", "healthy", "failed", "stopping", "stopped"]


@dataclass(frozen=True)
class Event:
    """One step in a fixture's life."""

    fixture: str
    kind: Kind
    #: Seconds since the environment was made.
    at: float
    detail: str = ""


class TestEnvironment:
    """Starts fixtures in dependency layers, in parallel within a layer, and stops them in reverse.

    A `start` that raises is not stopped, and one failed stop ends no others. Threads, sockets and (on Linux)
    child processes that appeared during a start and outlive the teardown are a `LeakWarning`, and so is
    whatever a fixture's `leftovers()` names.

    `strict` turns a leak from a warning into an error. `survey=False` limits the leak check to what
    fixtures report themselves, for callers that do other work while fixtures start.
    """

    __test__ = False

    def __init__(
        self,
        fixtures: Iterable[ServiceFixture[Any]],
        *,
        health: HealthPolicy | None = None,
        clock: Callable[[], float] = monotonic,
        rng: random.Random | None = None,
        cancel: threading.Event | None = None,
        sleep: Sleep | None = None,
        stop_timeout: float = 60.0,
        strict: bool = False,
        survey: bool = True,
    ) -> None:
        self.fixtures: dict[str, ServiceFixture[Any]] = {}
        for fixture in fixtures:
            if fixture.name in self.fixtures:
                raise ConfigError("INTEGRATION.DUPLICATE_FIXTURE", f"two fixtures are named {fixture.name!r}")
            self.fixtures[fixture.name] = fixture
        self._schedule = Schedule(
            {name: fixture.depends_on for name, fixture in self.fixtures.items()}, self._start
        )
        self._health = health or HealthPolicy()
        self._ctx = Context(cancel or threading.Event(), clock=clock, rng=rng or random.Random())
        self._sleep = sleep
        self._stop_timeout = stop_timeout
        self._strict = strict
        self._leak_watch = LeakWatch() if survey else None
        self._began = clock()
        self._running: set[str] = set()
        self.events: list[Event] = []
        self.leaks: list[str] = []
        self.counters: Counter[str] = Counter()

    def add(self, fixture: ServiceFixture[Any]) -> None:
        """Take on one more fixture, unless there is one of its name. It is not started yet."""
        kept = self.fixtures.setdefault(fixture.name, fixture)
        self._schedule.graph[kept.name] = kept.depends_on

    def start(self) -> None:
        """Start everything that is not running. After a failure, nothing is left running."""
        try:
            self.ensure(*self.fixtures)
        except BaseException as failure:
            try:
                self.stop()
            except SeamkitError as also:
                failure.add_note(str(also))
            raise

    def ensure(self, *names: str) -> None:
        """Start `names` and what they need, once, from any thread. A failure leaves the others running."""
        with self._leak_watch.watching() if self._leak_watch else nullcontext():
            for layer in layers(self._schedule.graph, names):
                starts = [self._schedule.start(name) for name in layer]
                finished, _ = wait(starts, return_when=FIRST_EXCEPTION)
                for start in starts:
                    if start in finished:
                        start.result()

    def env(self) -> dict[str, str]:
        """The variables of every running fixture."""
        running = [name for layer in layers(self._schedule.graph, set(self._running)) for name in layer]
        return {key: value for name in running for key, value in self.fixtures[name].env().items()}

    def stop(self) -> None:
        """Stop all that started, then look for leaks. Raises `TeardownError` once every stop was tried.

        Starts still under way are cancelled first, by setting the cancel signal.
        """
        teardown = in_background("teardown", self._stop_all)
        try:
            errors, leaks = teardown.result()
        except KeyboardInterrupt:
            teardown.result()  # Ctrl-C must not cancel clean-up; a second one may.
            raise
        try:
            report_leaks(leaks, strict=self._strict)
        except SeamkitError as leaked:
            if not errors:
                raise
            errors.append(leaked)
        if errors:
            raise TeardownError(errors)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _start(self, name: str) -> None:
        fixture = self.fixtures[name]
        policy = fixture.health or self._health
        self._ctx.raise_if_cancelled(f"the start of {fixture.name}")
        self._record(fixture, "starting")
        try:
            fixture.start(self._context(fixture, self._ctx, policy.timeout))
            self._running.add(fixture.name)
            self._record(fixture, "started")
            wait_until_healthy(fixture, policy, self._ctx, self._sleep)
        except Exception as error:
            self._record(fixture, "failed", describe(error))
            if isinstance(error, SeamkitError):
                raise
            cause = f"{fixture.name} did not start: {describe(error)}"
            raise ServiceUnavailable(fixture.error_code("START_FAILED"), cause) from error
        self._record(fixture, "healthy")

    def _stop_all(self) -> tuple[list[SeamkitError], list[str]]:
        starts = self._schedule.forget()
        if not all(start.done() for start in starts.values()):
            self._ctx.cancel.set()
        _, stuck = wait(starts.values(), self._stop_timeout)
        errors = [
            self._stop_failed(name, "its start never returned") for name in starts if starts[name] in stuck
        ]
        leaks: list[str] = []
        running, self._running = self._running, set()
        for name, stop in self._schedule.stop(running, self._stop, self._stop_timeout):
            if not stop.done():
                errors.append(self._stop_failed(name, f"no answer in {self._stop_timeout:g} s"))
            elif error := stop.exception():
                errors.append(self._stop_failed(name, describe(error), error))
            else:
                leaks += stop.result()
        if self._leak_watch and starts:
            leaks += self._leak_watch.survivors()
        self.leaks += leaks
        self.counters[LEAK_COUNTER] += len(leaks)
        return errors, leaks

    def _stop(self, name: str) -> list[str]:
        fixture = self.fixtures[name]
        self._record(fixture, "stopping")
        fresh = replace(self._ctx, cancel=threading.Event())
        fixture.stop(self._context(fixture, fresh, self._stop_timeout))
        self._record(fixture, "stopped")
        return [f"{fixture.name}: {leftover}" for leftover in fixture.leftovers()]

    def _stop_failed(self, name: str, why: str, cause: BaseException | None = None) -> SeamkitError:
        error = SeamkitError(self.fixtures[name].error_code("STOP_FAILED"), f"{name} did not stop: {why}")
        error.__cause__ = cause
        return error

    @staticmethod
    def _context(fixture: ServiceFixture[Any], offered: Context, timeout: float) -> Context:
        ctx = offered if fixture.accepts_context else Context()
        return replace(ctx, deadline=ctx.clock() + timeout)

    def _record(self, fixture: ServiceFixture[Any], kind: Kind, detail: str = "") -> None:
        self.events.append(Event(fixture.name, kind, self._ctx.clock() - self._began, detail))
