"""A `process` with `start = "lazy"` runs only for the tests that ask for it.

It stays up while one test after another asks for it, and is stopped before the first that does not. What it
writes while a wide fixture is set up would go into that fixture's checkpoint, for other tests to find. So it
is held back until such fixtures are ready, except for one that asks for it. A wide fixture that was set up
while it ran is torn down before it stops.
"""

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, cast

import pytest

from seamkit.core.schedule import closure
from seamkit.plugin.exports import export
from seamkit.plugin.leases import TEST_LEASES, TestLeases
from seamkit.plugin.needs import lazy_processes, requested_services, services_to_prepare, skip_or_fail
from seamkit.plugin.state import RUN

if TYPE_CHECKING:
    from seamkit.services.process import ProcessLease

#: For each class, module and so on, the lazy processes that some test in it does not need.
_IDLE_WITHIN: pytest.StashKey[dict[object, set[str]]] = pytest.StashKey()


def unwanted_processes(item: pytest.Item, through_fixtures: Iterable[str]) -> set[str]:
    """The lazy processes that a test needs neither itself nor through these leases of its fixtures."""
    if not lazy_processes(item.config):
        return set()
    return _not_needed_by(item) - closure(item.config.stash[RUN].graph, through_fixtures)


def running_processes(test: TestLeases) -> set[str]:
    """The keys of the lazy processes that are running."""
    return {key for key, process in _processes(test) if not process.is_stopped}


def stop_unwanted_processes(item: pytest.Item, through_fixtures: Iterable[str]) -> set[str]:
    """Before the test takes its leases: stop the lazy processes that it does not need. Gives their keys."""
    __tracebackhide__ = True
    test, idle = item.stash[TEST_LEASES], unwanted_processes(item, through_fixtures)
    for key, process in reversed(_processes(test)):
        process.is_held_back = key not in idle
        if key in idle:
            export(item.config, process.env)  # the same whether or not an earlier test has asked
            _stop(test, key, process)
    return idle


def hold_back(test: TestLeases, scope: object, given: Iterable[str]) -> None:
    """Before a wide fixture that is `given` these leases: stop what some test of its scope does not need."""
    __tracebackhide__ = True
    if not (processes := _processes(test)):
        return
    config = test.item.config
    if _IDLE_WITHIN not in config.stash:
        config.stash[_IDLE_WITHIN] = {}
        for item in test.item.session.items:
            idle = _not_needed_by(item)
            for node in item.listchain():
                config.stash[_IDLE_WITHIN].setdefault(node, set()).update(idle)
    unwanted = config.stash[_IDLE_WITHIN].get(scope, set()) - closure(test.run.graph, given)
    for key, process in reversed(processes):
        if key in unwanted and key in test.leases:
            process.is_held_back = True
            _stop(test, key, process)


def release(test: TestLeases, keys: Collection[str]) -> bool:
    """Start the processes that were held back, among these services and those that they depend on.

    Returns whether it has started one that stays up from test to test.
    """
    __tracebackhide__ = True
    has_started = False
    for key, process in _processes(test):
        if process.is_held_back and key in closure(test.run.graph, keys):
            process.is_held_back = False
            has_started |= process.is_stopped and not process.restarts
            if error := test.worker.attempt(key, process.start):
                skip_or_fail(test.item.config, key, error, asked_to_skip=False)
    return has_started


def _not_needed_by(item: pytest.Item) -> set[str]:
    lazy = set(lazy_processes(item.config))
    others = [key for key in services_to_prepare(item) if key not in lazy]
    return lazy - closure(item.config.stash[RUN].graph, [*others, *requested_services(item)])


def _processes(test: TestLeases) -> list[tuple[str, "ProcessLease"]]:
    """The lazy processes' leases, each after those that it depends on."""
    lazy = lazy_processes(test.item.config)
    return [(key, cast("ProcessLease", lease)) for key, lease in list(test.run.leases.items()) if key in lazy]


def _stop(test: TestLeases, key: str, process: "ProcessLease") -> None:
    __tracebackhide__ = True
    if not process.is_stopped:
        # It has run on since the last reset, and may write as it ends.
        used = closure(test.run.graph, [key])
        test.worker.dirty |= used
        test.worker.holds_test_writes |= used
        if error := test.worker.attempt(key, process.stop):
            raise error
