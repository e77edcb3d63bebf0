"""A fixture for each service, `correlation_id`, `clean_slate`, and the markers."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from types import ModuleType

import pytest

from seamkit.plugin.leases import current_leases
from seamkit.plugin.needs import LEASE_FIXTURE, requested_services
from seamkit.plugin.state import REBUILD_OPTION, RUN
from seamkit.spi import Lease


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("seamkit").addoption(
        REBUILD_OPTION,
        action="store_true",
        help="Run the migrations again, whatever the template cache holds.",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "integration: uses a real service; seamkit applies it by itself")
    config.addinivalue_line(
        "markers", "seamkit(*services, **options): per-test options, such as isolation='clone'"
    )
    holder = ModuleType("seamkit.services")
    for key, service in config.stash[RUN].services.items():
        setattr(holder, key, _fixture_for(key, service.config.type))
    config.pluginmanager.register(holder, "seamkit.service-fixtures")


@pytest.hookimpl(trylast=True)
def pytest_itemcollected(item: pytest.Item) -> None:
    if requested_services(item):
        item.add_marker("integration")


@pytest.fixture
def correlation_id(request: pytest.FixtureRequest) -> str:
    """An id of this test's own, to send along and to look for in records and journals."""
    return current_leases(request.config).correlation_id


# Session-wide, because Hypothesis refuses fixtures of one test.
@pytest.fixture(scope="session")
def clean_slate(pytestconfig: pytest.Config) -> Callable[[], AbstractContextManager[None]]:
    """`with clean_slate():` runs a block, such as one Hypothesis example, on freshly reset leases."""
    return lambda: current_leases(pytestconfig).clean_slate()


def _fixture_for(key: str, kind: str) -> object:
    def lease(request: pytest.FixtureRequest) -> Lease:
        __tracebackhide__ = True
        test = current_leases(request.config)
        test.take([key])
        return test.leases[key]

    lease.__doc__ = f"This worker's private slice of the {kind} service {key!r}, clean for each test."
    setattr(lease, LEASE_FIXTURE, True)
    # The lease lives as long as the worker, so fixtures of any scope can use it. `lifecycle` cleans it.
    return pytest.fixture(lease, name=key, scope="session")
