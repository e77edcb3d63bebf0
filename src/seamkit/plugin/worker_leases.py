"""What a worker knows about its leases from one test to the next: which need a reset, and to where.

Each lease has a stack of checkpoints, and a reset goes back to the latest. Every checkpoint names the
writers whose writes it adds to the one below. A checkpoint is dropped only when those writers, and the
writers of all checkpoints above it, have ended. `displaced` says which writers must end early for that.
"""

import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import pytest

from seamkit.core.errors import RuleViolation, SeamkitError, describe
from seamkit.core.leaks import child_processes
from seamkit.core.schedule import layers
from seamkit.core.tasks import in_background
from seamkit.runtime.run import Run
from seamkit.spi import Activity

WORKER_LEASES: pytest.StashKey["WorkerLeases"] = pytest.StashKey()
#: A reset runs the event loop of such a driver's connections, which only the tests' own thread may do.
_ASYNC_DRIVERS = {"asyncpg", "aiomysql", "asyncmy"}


@dataclass(eq=False)
class Writer:
    """Something whose writes outlast a reset: a wide fixture, a sweep, or the import of the tests."""

    name: str
    has_ended: bool = False


class WorkerLeases:
    """Which leases need a reset, and the checkpoints that resets go back to."""

    def __init__(self, run: Run) -> None:
        self.run = run
        #: The leases that need a reset before the next test. A mere read makes a lease dirty too.
        self.dirty: set[str] = set()
        #: Those that hold writes from import time in no checkpoint. The first test still sees the writes.
        self.dirty_after_next_test: set[str] = set()
        #: The leases that may hold a test's writes, which no fixture's checkpoint may take in.
        self.holds_test_writes: set[str] = set()
        #: The leases to which a test or a fixture has sent a request.
        self.used: set[str] = set()
        #: The leases to which a test has sent a request, not counting its wide fixtures.
        self.used_by_tests: set[str] = set()
        #: The leases that some selected test gets. No other is ever reset.
        self.wanted: set[str] = set()
        #: Whether a framework is in the middle of a transaction on the lease, which it will roll back.
        self.in_framework_transaction: Callable[[str], bool] = lambda key: False
        self.background = BackgroundClients()
        #: The leases whose last call raised, and whose `activity` is not trusted until a reset has worked.
        self._failing: set[str] = set()
        #: Held during each lease's reset, whose thread may outlast a test that timed out.
        self._resetting = {key: threading.Lock() for key in run.graph}
        self._layers = layers(run.graph, run.graph)
        self._checkpoints: dict[str, list[list[Writer]]] = defaultdict(list)
        self._unsaved: dict[str, list[Writer]] = defaultdict(list)

    def observe(self, key: str, *, before_reset: bool = False) -> Activity:
        """What clients have done to the lease since it was last asked.

        Just `before_reset`, a read may be given as a write, which saves the work of telling them apart.
        """
        lease = self.run.leases[key]
        activity: Activity
        try:
            if key in self._failing or self._resetting[key].locked():
                activity = "unknown"
            elif before_reset and (key in self.holds_test_writes or not self.in_framework_transaction(key)):
                activity = lease.activity_before_reset()
            else:
                activity = lease.activity()
        except Exception:  # The next reset meets the same error, and reports it.
            self._failing.add(key)
            activity = "unknown"
        if activity != "none":
            self.dirty.add(key)
        return activity

    def reset(self, keys: Collection[str]) -> list[SeamkitError]:
        """Reset these leases, side by side where their order allows, and give the errors.

        After a `RuleViolation` a lease is clean too.
        """
        self.dirty.update(keys)
        errors: list[SeamkitError | None] = []
        for stage in self._stages:
            due = []
            for key in stage:
                if key not in keys or self.in_framework_transaction(key):
                    continue  # In such a transaction the reset is put off, and the lease stays dirty.
                if lost := self.unsaved_writers(key):
                    cause = f"a reset of {key} in this test would remove what {lost[0].name} wrote"
                    errors.append(_writes_mixed(cause))
                else:
                    due.append(key)
            errors += self._reset_together(due) if len(due) > 1 else map(self._reset, due)
        return [error for error in errors if error]

    def make_clean(self, *keys: str) -> SeamkitError | None:
        """Reset those that are dirty. A rule that an earlier test broke is not held against this one."""
        errors = self.reset(dirty) if (dirty := self.dirty.intersection(keys)) else []
        return next((error for error in errors if not isinstance(error, RuleViolation)), None)

    def checkpoint(self, keys: Iterable[str], writer: Writer | None = None) -> list[str]:
        """Make the present state of these leases the clean one, and give the keys of those that could.

        The checkpoint lasts as long as `writer`, or with None for the rest of the run.
        """
        writer = writer or Writer("the run")
        saved: list[str] = []

        def save(key: str) -> None:
            if self.run.leases[key].checkpoint():
                self._checkpoints[key].append([*self.unsaved_writers(key), writer])
                self._mark_clean(key)
                saved.append(key)

        for key in keys:
            if not self.in_framework_transaction(key) and (error := self.attempt(key, lambda: save(key))):  # noqa: B023
                raise error
        return saved

    def leave_unsaved(self, key: str, writer: Writer) -> None:
        """Note that the writer's writes are in no checkpoint, so that it must end before the next reset."""
        self._unsaved[key].append(writer)
        self.holds_test_writes.add(key)

    def unsaved_writers(self, key: str) -> list[Writer]:
        """The writers that are alive, and whose writes to the lease are in no checkpoint."""
        return _alive(self._unsaved[key])

    def displaced(self) -> list[Writer]:
        """The writers that are alive, and whose writes the coming resets have to remove."""
        writers = []
        for key in self.run.leases:
            to_drop = self._checkpoints_to_drop(key)
            writers += [writer for checkpoint in to_drop for writer in checkpoint]
            if to_drop or not self.in_framework_transaction(key):
                writers += self._unsaved[key]
        return _alive(writers)

    def check_checkpoints(self, key: str) -> SeamkitError | None:
        """An error where the lease's clean state still holds the writes of a writer that has ended."""
        if not (to_drop := self._checkpoints_to_drop(key)):
            return None
        ended = next(writer for writer in to_drop[0] if writer.has_ended)
        return _writes_mixed(
            f"{ended.name} has ended, and its writes to {key} cannot be removed in this test"
        )

    def drop_ended_checkpoints(self) -> list[SeamkitError]:
        """Drop from the top of each stack those whose writers have all ended. Their leases become dirty."""
        errors = []
        for key, stack in self._checkpoints.items():
            while stack and not _alive(stack[-1]):
                stack.pop()
                self.dirty.add(key)
                self.holds_test_writes.add(key)
                errors.append(self.attempt(key, self.run.leases[key].drop_checkpoint))
        return [error for error in errors if error]

    def attempt(self, key: str, step: Callable[[], object]) -> SeamkitError | None:
        """Call one of a lease's methods. Give its failure as an error that names the cause, or None."""
        try:
            step()
        except RuleViolation as error:
            return error
        except Warning:
            raise  # the user's filters made it an error
        except Exception as error:
            self._failing.add(key)
            if dead := self.run.diagnose(key):
                return dead
            code = f"INTEGRATION.{self.run.services[key].code}.RESET_FAILED"
            cause = f"cannot give the test a clean {key}: {describe(error)}"
            return error if isinstance(error, SeamkitError) else SeamkitError(code, cause)
        return None

    @property
    def _stages(self) -> list[list[str]]:
        """The leases in the order of their resets. A stopped process can no longer write to a database."""
        leases = self.run.leases
        return [
            [key for key in layer if key in leases and leases[key].resets_data == has_data]
            for layer in reversed(self._layers)
            for has_data in (False, True)
        ]

    def _reset_together(self, keys: list[str]) -> list[SeamkitError | None]:
        drivers = _ASYNC_DRIVERS & sys.modules.keys()
        need_this_thread = [key for key in keys if drivers & set(self.run.services[key].traits.drivers)]
        here = need_this_thread or keys[:1]
        others = [in_background(f"reset-{key}", partial(self._reset, key)) for key in keys if key not in here]
        try:
            errors = [self._reset(key) for key in here]
        except Warning:  # The user's filters made it an error. A timeout or Ctrl-C waits for nothing.
            wait(others)
            raise
        wait(others)
        return errors + [other.result() for other in others]

    def _reset(self, key: str) -> SeamkitError | None:
        with self._resetting[key]:
            error = self.attempt(key, self.run.leases[key].reset)
            if error is None or isinstance(error, RuleViolation):
                self._mark_clean(key)
                self._failing.discard(key)
        return error

    def _mark_clean(self, key: str) -> None:
        self.dirty.discard(key)
        self.holds_test_writes.discard(key)
        self._unsaved[key].clear()

    def _checkpoints_to_drop(self, key: str) -> list[list[Writer]]:
        """The lowest checkpoint with a writer that has ended, and all above it."""
        stack = self._checkpoints[key]
        for height, checkpoint in enumerate(stack):
            if any(writer.has_ended for writer in checkpoint):
                return stack[height:]
        return []


def _writes_mixed(cause: str) -> SeamkitError:
    """The error for writes that must be told apart in the middle of a test, and cannot be."""
    return SeamkitError(
        "INTEGRATION.FIXTURE_WRITES_MIXED",
        cause,
        remedy="Name each fixture that is wider than the test among its arguments, in place of a call of "
        "getfixturevalue. pytest then sets them up before anything else writes.",
    )


def _alive(writers: Iterable[Writer]) -> list[Writer]:
    return [writer for writer in writers if not writer.has_ended]


#: Libraries in which a consumer's thread waits, besides a service's own drivers.
_WORKER_PACKAGES = ("asyncio", "celery", "kombu", "rq", "dramatiq", "huey")


class BackgroundClients:
    """The threads and child processes that wide fixtures and imports have started.

    One of them may connect after its fixture has returned, and a reset must not take it for a test's
    leftover. Make this object before any of the project's code is imported.
    """

    def __init__(self) -> None:
        self._threads_at_start = set(threading.enumerate())
        self._threads: set[threading.Thread] = set()
        self._children: set[str] = set()

    def adopt_imported_threads(self) -> None:
        """Take in the threads that have started so far. The children so far are seamkit's own servers."""
        self._threads |= set(threading.enumerate()) - self._threads_at_start

    @contextmanager
    def adopting(self) -> Iterator[None]:
        """Take in the threads and children that start during the block."""
        threads, children = set(threading.enumerate()), set(child_processes())
        yield
        self._threads |= set(threading.enumerate()) - threads
        self._children |= set(child_processes()) - children

    def may_connect(self, drivers: Collection[str]) -> bool:
        """Whether a child is still running, or a thread that could use one of these drivers."""
        if self._children:
            self._children &= set(child_processes())
        self._threads = {thread for thread in self._threads if thread.is_alive()}
        return bool(self._children) or any(_may_connect(thread, drivers) for thread in self._threads)


def _may_connect(thread: threading.Thread, drivers: Collection[str]) -> bool:
    """Whether the thread runs the project's own code or a client library. Other plugins have threads too."""
    innermost = sys._current_frames().get(thread.ident or 0)
    if innermost is None or thread.name.startswith("seamkit-"):
        return False
    for frame, _ in traceback.walk_stack(innermost):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        is_library = package in sys.stdlib_module_names or "-packages/" in frame.f_code.co_filename
        if package in (*drivers, *_WORKER_PACKAGES) or not is_library:
            return True
    return False
