"""One dedicated server for all the tests of a folder, which is reset between them."""

from contextlib import contextmanager

import pytest

from seamkit.config.project import Project
from seamkit.runtime.run import Run


@contextmanager
def dedicated_lease(root, key, table, **settings):
    """Start a native server for the service `key`, and give the lease that has all of it."""
    services = {key: {"server": "dedicated", **table}}
    with Run(Project.from_table(root, {"provider": "native", "services": services, **settings})) as run:
        yield run.lease(key)


@pytest.fixture
def dedicated(whole_server):
    """The lease of the folder's `whole_server` fixture. It goes back to its seeded state after the test."""
    yield whole_server
    while len(whole_server.states) > 1:
        whole_server.drop_checkpoint()
    whole_server.reset()
