"""Time that freezegun and time-machine cannot freeze: a frozen deadline never arrives."""

import threading
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def monotonic() -> float:
    """Seconds from an arbitrary start, the same for every process on the machine."""
    return time.clock_gettime(time.CLOCK_MONOTONIC)


def pause(seconds: float) -> None:
    """Wait for real, even where a test has patched `time.sleep`."""
    threading.Event().wait(seconds)


def poll(check: Callable[[], T], *, timeout: float, interval: float) -> T:
    """Call `check` until it returns something true or the time is up, and give its last result."""
    deadline = monotonic() + timeout
    while not (result := check()) and monotonic() < deadline:
        pause(interval)
    return result


_EPOCH_OFFSET = time.time() - monotonic()


def wall_time() -> float:
    """Seconds since the epoch."""
    return monotonic() + _EPOCH_OFFSET
