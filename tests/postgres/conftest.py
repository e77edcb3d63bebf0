import os
import secrets
from contextlib import contextmanager
from dataclasses import replace
from urllib.parse import urlsplit

import psycopg
import pytest

from seamkit.config.project import Project
from seamkit.runtime.run import Run
from support.postgres import Leases


@pytest.fixture(scope="session")
def version():
    """The key for SEAMKIT_TEST_POSTGRES_VERSION, if that is set."""
    chosen = os.environ.get("SEAMKIT_TEST_POSTGRES_VERSION")
    return {"version": chosen} if chosen else {}


@pytest.fixture(scope="session")
def server(servers, version):
    return servers("postgres", **version)


@pytest.fixture(scope="session")
def own_server(tmp_path_factory, version):
    """`with own_server(locale="C") as db` is a lease on a server that is started for the block."""

    @contextmanager
    def start(provider="native", **config):
        table = {"provider": provider, "template_cache": False}
        table["services"] = {"postgres": version | config}
        with Run(Project.from_table(tmp_path_factory.mktemp("own"), table)) as run:
            yield run.lease("postgres")

    return start


@pytest.fixture(scope="session")
def bridged(server):
    return replace(server, provider="bridge", shared=True, log_file=None)


@pytest.fixture(scope="session")
def admin(server):
    with psycopg.connect(server.url, autocommit=True) as connection:
        yield connection


@pytest.fixture(scope="session")
def as_role(bridged, admin):
    """`as_role("createdb")` is the bridged server, as a new role with those attributes sees it."""

    def make(attributes):
        name = f"role_{secrets.token_hex(4)}"
        admin.execute(f"create role {name} login password 'open sesame' {attributes}")
        address = urlsplit(bridged.url).netloc.partition("@")[2]
        return replace(bridged, variables={"URL": f"postgresql://{name}:open%20sesame@{address}/postgres"})

    return make


@pytest.fixture
def leases(tmp_path, bridged):
    with Leases(tmp_path, bridged) as made:
        yield made
