"""A fixture is something that is started, polled until it is healthy, and stopped."""

import math
import random
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from seamkit.core.clock import monotonic
from seamkit.core.errors import Cancelled, ConfigError, HealthTimeout, SeamkitError, describe


@dataclass(frozen=True)
class Context:
    """What a fixture gets when it starts or stops: a cancel signal, a deadline on `clock`, and an rng.

    Never name a resource from the rng, because two runs may have the same seed.
    """

    cancel: threading.Event = field(default_factory=threading.Event)
    deadline: float = math.inf
    clock: Callable[[], float] = monotonic
    rng: random.Random = field(default_factory=random.Random)

    def remaining(self) -> float:
        """Seconds until the deadline; never negative."""
        return max(0.0, self.deadline - self.clock())

    def raise_if_cancelled(self, what: str) -> None:
        """Raise an error that names `what`, if the cancel signal is set."""
        if self.cancel.is_set():
            raise Cancelled(what)


Sleep = Callable[[float], object]


@dataclass(frozen=True)
class HealthPolicy:
    """How a fixture is polled, in seconds. Each wait is `backoff` times the last, up to `max_interval`."""

    interval: float = 0.5
    timeout: float = 120.0
    backoff: float = 1.0
    max_interval: float = 5.0

    def __post_init__(self) -> None:
        if min(self.interval, self.timeout, self.max_interval) <= 0 or self.backoff < 1:
            raise ValueError(f"times must be positive and backoff at least 1: {self}")

    def waits(self) -> Iterator[float]:
        """The pauses between checks, without end."""
        wait = self.interval
        while True:
            yield wait
            wait = min(wait * self.backoff, max(self.interval, self.max_interval))


ConfigT = TypeVar("ConfigT")


class ServiceFixture(ABC, Generic[ConfigT]):
    """Something that a `TestEnvironment` starts, waits for and stops."""

    name: str
    config: ConfigT
    depends_on: Sequence[str] = ()
    #: Opt in to the environment's clock, rng and cancel signal. Otherwise `ctx` holds neutral ones.
    accepts_context: bool = False
    #: Overrides the environment's way of polling.
    health: HealthPolicy | None = None

    def __init__(self, name: str, config: ConfigT, depends_on: Sequence[str] | None = None) -> None:
        self.name = name
        self.config = config
        if depends_on is not None:
            self.depends_on = tuple(depends_on)

    @abstractmethod
    def start(self, ctx: Context) -> None:
        """Begin starting. A start that raises must clean up after itself: `stop` is not called."""

    @abstractmethod
    def stop(self, ctx: Context) -> None:
        """Called once after a `start` that returned, whether or not the fixture became healthy."""

    @abstractmethod
    def is_healthy(self) -> bool:
        """Raise `SeamkitError` to give up at once; any other exception counts as "not yet"."""

    def env(self) -> Mapping[str, str]:
        """The environment variables by which others reach this fixture."""
        return {}

    def logs(self) -> str:
        """The server's last log lines, shown when it does not become healthy."""
        return ""

    def leftovers(self) -> Sequence[str]:
        """After `stop`: a description of each container, network or process that is still there."""
        return ()

    def error_code(self, reason: str) -> str:
        """This fixture's error code for `reason`, such as `INTEGRATION.CACHE.START_FAILED`."""
        return f"INTEGRATION.{re.sub(r'[^A-Z0-9]+', '_', self.name.upper())}.{reason}"


def wait_until_healthy(
    fixture: ServiceFixture[Any], policy: HealthPolicy, ctx: Context, sleep: Sleep | None = None
) -> None:
    """Poll the fixture. Raises `HealthTimeout`, `Cancelled`, or the fixture's own `SeamkitError`."""
    began = ctx.clock()
    slept = 0.0
    waits = policy.waits()
    while True:
        ctx.raise_if_cancelled(f"the wait for {fixture.name}")
        complaint = ""
        try:
            if fixture.is_healthy():
                return
        except SeamkitError:
            raise
        except ImportError as error:
            cause = f"{fixture.name} cannot be checked, for want of a module: {error}"
            raise ConfigError("INTEGRATION.MISSING_EXTRA", cause, remedy="Install its driver.") from None
        except Exception as error:
            complaint = f"last check: {describe(error)}"
        # Counting the waits too keeps the timeout alive under an injected clock that stands still.
        elapsed = max(ctx.clock() - began, slept)
        if elapsed >= policy.timeout:
            raise HealthTimeout(fixture.name, elapsed, f"{fixture.logs().rstrip()}\n{complaint}".strip())
        wait = min(next(waits), policy.timeout - elapsed)
        (sleep or ctx.cancel.wait)(wait)
        slept = elapsed + wait
