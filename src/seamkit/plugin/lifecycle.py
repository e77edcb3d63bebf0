"""A test's life, from top to bottom: start, retry, begin, call, verify, evidence, reset.

pytest calls these hooks in the order in which they stand here. `TestLeases` does the work on the leases.
"""

from collections.abc import Generator

import pytest

from seamkit.core.errors import SeamkitError
from seamkit.plugin import (
    budgets,
    coverage,
    django,
    egress,
    evidence,
    flakes,
    lazy,
    sealing,
    sweep,
    unit_tests,
    wide_fixtures,
)
from seamkit.plugin.leases import TEST_LEASES, TestLeases
from seamkit.plugin.needs import CURRENT_TEST, explain_once, requested_services, services_to_prepare
from seamkit.plugin.state import REFUSED, RUN, attach_facts, forget_facts, runs_tests
from seamkit.plugin.worker_leases import WORKER_LEASES


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop(session: pytest.Session) -> Generator[None, object, object]:
    """Start, in the background, every server that a selected test will get."""
    config = session.config
    if runs_tests(config.option) and not session.testsfailed:
        items = getattr(session, "items", ())  # pytest 7.4 has none on an xdist controller
        wanted = config.stash[WORKER_LEASES].wanted = {
            key for item in items for key in _services_to_start(item)
        }
        config.stash[RUN].prefetch(wanted)
    return (yield)


@pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_runtest_protocol")
def pytest_runtest_protocol_start(item: pytest.Item) -> Generator[None, object, object]:
    """Make the leases. Outermost, so that pytest-timeout's clock does not run while templates are built."""
    if runs_tests(item.config.option):
        item.config.stash[RUN].make_leases(_services_to_start(item))
    try:
        return (yield)
    finally:
        forget_facts(item)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
    """Retry: all that follows happens once for each attempt of a flaky test."""
    return flakes.run_with_retries(item, nextitem)


@pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_runtest_setup")
def pytest_runtest_setup_attempt(item: pytest.Item) -> Generator[None, None, None]:
    """Begin an attempt, even one that a mark will skip."""
    forget_facts(item)
    item.stash[TEST_LEASES] = TestLeases(item)
    item.config.stash[CURRENT_TEST] = item
    egress.begin_test(item)
    evidence.forget_last_tests_secrets(item)
    coverage.begin_attempt(item)
    return (yield)


def pytest_runtest_setup(item: pytest.Item) -> None:
    """Give the test clean leases: after skip marks are evaluated, and before any fixture runs."""
    __tracebackhide__ = True
    if runs_tests(item.config.option) and not item.stash.get(REFUSED, False):
        idle = lazy.stop_unwanted_processes(item, wide_fixtures.leases_of_live_fixtures(item))
        item.stash[TEST_LEASES].take(requested_services(item))
        # By default a test also gets the services that it did not name.
        item.stash[TEST_LEASES].take(
            (key for key in services_to_prepare(item) if key not in idle), asked=False
        )
        sealing.offer_leases_to_debugger(item)
        wide_fixtures.prepare_fixtures(item)
        django.close_dead_connections(item)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """Call the test, and verify its leases whether or not it passed."""
    __tracebackhide__ = True
    test = item.stash[TEST_LEASES]
    test.has_own_state = True
    budgets.start_test_clock(item)
    try:
        yield
    except Exception as failure:
        for error in test.verify():
            failure.add_note(f"\n{error}")
        raise
    _fail_on(item, test.verify())


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """Settle each phase's outcome and add the evidence. Outermost, so that no xfail hides a fault."""
    egress.note_xfail(item, call)
    budgets.stop_test_clock(item, call)
    evidence.mark_inconclusive(item, call)
    sweep.name_failed_round(item, call)
    report = yield
    # First what can fail the report, then the evidence of a failure, and only then what can forgive one.
    egress.fail_if_blocked(item, report)
    unit_tests.fail_if_lease_was_taken(item, report)
    evidence.add_to_report(item, report)
    flakes.forgive_quarantined(item, report)
    coverage.credit_if_passed(item, report)
    attach_facts(item, report)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item, nextitem: pytest.Item | None) -> Generator[None, None, None]:
    """Reset, once the test's fixtures are torn down."""
    __tracebackhide__ = True
    test = item.stash[TEST_LEASES]
    test.is_ending = True
    try:
        try:
            yield
        finally:
            wide_fixtures.end_displaced_fixtures(item, nextitem)
    finally:
        del item.stash[TEST_LEASES]
        item.config.stash[CURRENT_TEST] = None
        errors = test.finish()
    _fail_on(item, errors)


def _services_to_start(item: pytest.Item) -> list[str]:
    keys = services_to_prepare(item)
    skipped = keys and any(
        marker.name == "skip" or (marker.name == "skipif" and marker.args[:1] == (True,))
        for marker in item.iter_markers()
    )
    return [] if skipped else keys


def _fail_on(item: pytest.Item, errors: list[SeamkitError]) -> None:
    __tracebackhide__ = True
    if errors:
        pytest.fail("\n".join(explain_once(item.config, error) for error in errors), pytrace=False)
