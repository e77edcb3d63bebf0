"""What happens to the leases during one test.

`take` makes a lease clean and sets its exports, `verify` asks it for broken rules, and `finish` resets it.
A test never begins on a lease that may hold an earlier test's writes: the reset is left out only where the
lease's `activity()` proves that no client sent it a request, and, if the test asked for it, so does its tap.
Inside a Django `TestCase` class, which rolls each test back by itself, it is put off until the class ends.
"""

import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import pytest

from seamkit.config.validation import invalid, suggest
from seamkit.core.errors import RuleViolation, SeamkitError
from seamkit.core.schedule import closure, layers
from seamkit.plugin.coverage import MEASURING
from seamkit.plugin.exports import export
from seamkit.plugin.needs import CURRENT_TEST, is_unit_test, skip_or_fail, would_ask_to_skip
from seamkit.plugin.state import RUN, facts
from seamkit.plugin.worker_leases import WORKER_LEASES
from seamkit.providers.inspection import LogMark, log_mark
from seamkit.spi import Activity, Lease, Service, TestInfo

TEST_LEASES: pytest.StashKey["TestLeases"] = pytest.StashKey()


def current_leases(config: pytest.Config) -> "TestLeases":
    """The leases of the test that is being set up, called or torn down."""
    item = config.stash[CURRENT_TEST]
    assert item
    return item.stash[TEST_LEASES]


class TestLeases:
    """The leases that one attempt of a test holds."""

    __test__ = False

    def __init__(self, item: pytest.Item) -> None:
        self.item = item
        self.run = item.config.stash[RUN]
        self.worker = item.config.stash[WORKER_LEASES]
        self.correlation_id = str(uuid.uuid4())
        #: In the order of their dependencies.
        self.leases: dict[str, Lease] = {}
        self.log_marks: dict[str, LogMark] = {}
        #: Whether the test's body, or a fixture that ends with it, has begun to run.
        self.has_own_state = False
        #: Whether its teardown has begun.
        self.is_ending = False
        #: What went wrong around the teardown of a wide fixture. `finish` reports it.
        self.late_errors: list[SeamkitError | None] = []
        self._has_recorded_usage = False
        #: The leases to which the test has sent a request.
        self._reached: set[str] = set()
        #: The leases that the test or one of its fixtures may have used. No other gives evidence.
        self.active: set[str] = set()
        #: The leases that the test or one of its fixtures was given.
        self.asked: set[str] = set()
        self._measured = item.config.stash.get(MEASURING, False)
        self._slate_is_clean = False

    def take(self, keys: Iterable[str], *, asked: bool = True) -> None:
        """Begin the test on these leases and those they depend on, or skip or fail it."""
        __tracebackhide__ = True
        keys = list(keys)
        if any(self.run.graph[key] for key in keys):
            keys = [key for layer in layers(self.run.graph, keys) for key in layer]
        for key in keys:
            if key not in self.leases and (error := self._begin(key)):
                skip_or_fail(self.item.config, key, error, asked_to_skip=would_ask_to_skip(self.item, key))
            if asked:
                self.asked.add(key)

    def observe(self, key: str, *, before_reset: bool = False) -> None:
        """Count what clients have done to a lease, since it was last asked, as this test's doing."""
        lease, activity = self.run.leases[key], self.worker.observe(key, before_reset=before_reset)
        if activity != "none":
            self.active.add(key)
        if activity in ("written", "unknown"):
            self.worker.holds_test_writes.add(key)
        # Where the type cannot tell, a relay in front of it can. A seam's service always has such a relay.
        seems_used = self._has_relayed_a_request(key) if lease.entrance.faults else key in self.asked
        if activity in ("read", "written") or (activity == "unknown" and seems_used):
            self._reached.add(key)
            self.worker.used.add(key)
            if lease.was_exercised():
                self._credit(key)

    def observe_fixture(self, key: str) -> Activity:
        """What clients have done to a lease since it was last asked. It does not count for this test."""
        activity = self.worker.observe(key)
        if activity != "none":
            self.active.add(key)
        if self._has_relayed_a_request(key) or activity in ("read", "written"):
            self.worker.used.add(key)
        return activity

    def observe_stray(self, key: str) -> None:
        """Notice writes that are neither this test's nor a fixture's to keep, such as a teardown's."""
        if self.observe_fixture(key) in ("written", "unknown"):
            self.worker.holds_test_writes.add(key)

    def record_usage_once(self, *, before_reset: bool = False) -> None:
        """Note what the test has used. What follows, such as a wide fixture's teardown, is not its doing."""
        if self._has_recorded_usage:
            return
        self._has_recorded_usage = True
        for key in list(self.run.leases):
            if is_unit_test(self.item) or self._can_skip_observing(key):
                self.worker.dirty.add(key)
                self.worker.holds_test_writes.add(key)
            else:
                self.observe(key, before_reset=before_reset and key in self.leases)
        for key in sorted(self._reached):
            if (names := self.run.leases[key].touched()) is not None:
                facts(self.item).setdefault("touched", {})[key] = sorted(names)

    def reset_midway(self, keys: list[str]) -> list[SeamkitError]:
        """Reset these leases and the processes that use them, and begin the test on them anew."""
        graph = self.run.graph
        processes = [
            key
            for key, lease in self.leases.items()
            if not lease.resets_data and not closure(graph, [key]).isdisjoint(keys)
        ]
        affected = [key for key in self.run.leases if key in keys or key in processes]
        self.worker.dirty.update(affected)
        errors = [self.worker.make_clean(*affected)]
        self.log_marks |= {key: log_mark(self.leases[key].server) for key in affected if key in self.leases}
        # A reset ends the test's options.
        errors += [
            self.worker.attempt(key, partial(lease.begin, self._info(key)))
            for key, lease in self.leases.items()
            if key in affected and not any(errors)
        ]
        return [error for error in errors if error]

    def verify(self) -> list[SeamkitError]:
        """End the faults, and give the rules that the test has broken."""
        self._end_faults()
        attempts = (self.worker.attempt(key, lease.verify) for key, lease in self.leases.items())
        return [error for error in attempts if error]

    def finish(self) -> list[SeamkitError]:
        """Note which leases the test used, and reset those that need it."""
        self._end_faults()
        while self.worker.dirty_after_next_test:
            self.worker.dirty.add(self.worker.dirty_after_next_test.pop())
        if self._has_recorded_usage:  # before a wide fixture's teardown, whose own writes are strays
            for key in self.run.leases:
                self.observe_stray(key)
        else:
            self.record_usage_once(before_reset=True)
        self._has_recorded_usage = False  # `clean_slate` goes on with the test
        for key, lease in self.leases.items():
            if key not in self.worker.dirty and lease.watches_packets and lease.server.pid:
                lease.entrance.tap.note_idle_test(lease.server.pid, lease.server.keeper)
            # The relay of the faults may still hold a request.
            if key in self.asked and (lease.entrance.faults or not lease.entrance.tap.is_silent()):
                self.worker.dirty.add(key)
            if getattr(lease, "restarts", False):  # Its reset stops a process, which may write as it ends.
                self.worker.dirty |= closure(self.run.graph, [key])
        errors = [error for error in self.late_errors if error] + self.worker.drop_ended_checkpoints()
        self.late_errors.clear()
        return errors + self.worker.reset(self.worker.dirty.intersection(self.leases))

    @contextmanager
    def clean_slate(self) -> Iterator[None]:
        """Run a block on freshly reset leases. A block that fails leaves its state, for the evidence."""
        __tracebackhide__ = True
        if not self._slate_is_clean:
            # What came before the block is not its fault.
            raise_first([error for error in self._start_over() if not isinstance(error, RuleViolation)])
        self._slate_is_clean = False
        yield
        raise_first(self.verify() or self._start_over())
        self._slate_is_clean = True

    def _start_over(self) -> list[SeamkitError]:
        errors = self.finish()
        return errors + [error for key in list(self.leases) if (error := self._begin(key))]

    def _begin(self, key: str) -> SeamkitError | None:
        """Reset the lease if need be, tell it of the test, and set its exports."""
        try:
            lease = self.run.lease(key)
            test = self._info(key)
        except SeamkitError as error:
            return error
        failure = (
            self.worker.check_checkpoints(key)
            or self.worker.make_clean(key)
            or self.worker.attempt(key, lambda: lease.begin(test))
        )
        if failure:
            return failure
        lease.entrance.tap.mark()
        if faults := lease.entrance.faults:
            faults.begin()
        self.leases[key] = lease
        drivers = self.run.services[key].traits.drivers
        lease.has_background_clients = partial(self.worker.background.may_connect, drivers)
        self.log_marks[key] = log_mark(lease.server)
        return self.worker.attempt(key, lambda: export(self.item.config, lease.env))

    def _info(self, key: str) -> TestInfo:
        return TestInfo(self.item.nodeid, self.correlation_id, self._options(key), self._measured)

    def _has_relayed_a_request(self, key: str) -> bool:
        relay = self.run.leases[key].entrance.faults
        return relay is not None and relay.take_traffic()

    def _credit(self, key: str) -> None:
        """Count this test as one that uses the service, for the gate."""
        self.worker.used_by_tests.add(key)
        services = facts(self.item).get("services", [])
        if key not in services:
            facts(self.item)["services"] = [*services, key]

    def _can_skip_observing(self, key: str) -> bool:
        """Whether the lease is known to be used and in need of a reset, and the gate needs no more."""
        return (
            key not in self.leases
            and key in self.worker.holds_test_writes & self.worker.used_by_tests
            and not self._measured
        )

    def _end_faults(self) -> None:
        for lease in self.run.leases.values():
            if faults := lease.entrance.faults:
                faults.end_faults()

    def _options(self, key: str) -> dict[str, Any]:
        """The keywords of the `seamkit` markers that apply to this service; the nearest marker wins."""
        services = self.run.services
        options: dict[str, Any] = {}
        for marker in self.item.iter_markers("seamkit"):
            _check_marker(marker, services)
            if not marker.args or key in marker.args:
                options = {**marker.kwargs, **options}
        return {name: value for name, value in options.items() if name in services[key].test_options}


def _check_marker(marker: pytest.Mark, services: Mapping[str, Service[Any]]) -> None:
    for key in marker.args:
        if key not in services:
            raise invalid(
                f"@pytest.mark.seamkit names {key!r}, which is no service. {suggest(key, services)}"
            )
    known = {option for key in marker.args or services for option in services[key].test_options}
    for option in marker.kwargs:
        if option not in known:
            raise invalid(f"@pytest.mark.seamkit has no option {option!r}. {suggest(option, known)}")


def raise_first(errors: list[SeamkitError]) -> None:
    """Raise the first of these errors, if there is one."""
    __tracebackhide__ = True
    if errors:
        raise errors[0]
