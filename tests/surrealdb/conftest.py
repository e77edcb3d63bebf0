import shutil
from contextlib import ExitStack, suppress

import pytest

from seamkit import RuleViolation
from seamkit.services.surrealdb.admin import Root
from support.leases import open_lease


@pytest.fixture(scope="session")
def server(servers):
    if not shutil.which("surreal"):
        pytest.skip("`surreal` is not on PATH: run `make test-surrealdb`")
    return servers("surrealdb")


@pytest.fixture(scope="session")
def root(server):
    return Root(server)


@pytest.fixture
def namespaces(root):
    """Gives the names of the server's namespaces."""
    return lambda: set(root.query("INFO FOR ROOT")[0]["namespaces"])


def close(lease):
    with suppress(RuleViolation):  # These tests make namespaces and users of their own on purpose.
        lease.close()


@pytest.fixture
def leases(server, project):
    """`leases(seed="seed.surql")` is a lease, with the files of `project`."""
    with ExitStack() as stack:

        def lease(on=server, owner=None, **table):
            made = open_lease(on, project.root, "surrealdb", owner, **table)
            stack.callback(close, made)
            return made

        yield lease
