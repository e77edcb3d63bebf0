"""Tests under `unit_paths` may use no service, driver connection or network."""

from collections.abc import Generator
from functools import partial

import pytest

from seamkit.config.validation import invalid
from seamkit.egress.errors import breach
from seamkit.plugin.egress import GUARD, fail_report
from seamkit.plugin.leases import TEST_LEASES
from seamkit.plugin.needs import is_unit_test, requested_services
from seamkit.plugin.state import REFUSED, RUN


def enforce_unit_paths(config: pytest.Config) -> None:
    """Switch the rule on, where the project has unit tests."""
    project = config.stash[RUN].project
    for path in ((project.root / path).resolve() for path in project.settings.unit_paths):
        if not path.exists():
            raise invalid(f"tool.seamkit.unit_paths names {path}, which does not exist")
    if project.settings.unit_paths:
        config.pluginmanager.register(_UnitRule(), "seamkit.unit-rule")


def fail_if_lease_was_taken(item: pytest.Item, report: pytest.TestReport) -> None:
    """Fail a unit test that took a lease through `request.getfixturevalue`, which shows only afterwards."""
    if report.when == "teardown":
        item.config.stash[GUARD].is_unit_test = False
    elif report.when == "call" and is_unit_test(item) and (keys := sorted(item.stash[TEST_LEASES].asked)):
        fail_report(report, [_uses_services(keys)])


def _uses_services(keys: list[str]) -> str:
    return str(breach(f"a service ({', '.join(keys)})"))


class _UnitRule:
    """Tells the guard when a unit test is collected or runs, and refuses one that asks for a service."""

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        guard = collector.config.stash[GUARD]
        guard.is_unit_test = isinstance(collector, pytest.File) and is_unit_test(collector)
        try:
            return (yield)
        finally:
            guard.is_unit_test = False

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if is_unit_test(item) and requested_services(item):
            item.stash[REFUSED] = True

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if is_unit_test(item):
            if keys := requested_services(item):
                pytest.fail(_uses_services(keys), pytrace=False)
            item.config.stash[GUARD].is_unit_test = True

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, request: pytest.FixtureRequest) -> Generator[None, object, object]:
        try:
            return (yield)
        finally:
            # A wider fixture is torn down during whichever test comes last, which may never have used it.
            if request.scope in ("session", "package"):
                request.addfinalizer(partial(setattr, request.config.stash[GUARD], "is_unit_test", False))
