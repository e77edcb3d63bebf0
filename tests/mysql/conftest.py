import secrets
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from seamkit.config.project import Project
from seamkit.providers.workspace import Workspace
from seamkit.runtime.catalog import load_services
from seamkit.services.mysql.admin import Address, Admin
from seamkit.spi import LeaseRequest, Owner
from support.dedicated import dedicated, dedicated_lease  # noqa: F401


@pytest.fixture(scope="session")
def server(servers):
    return servers("mysql")


@pytest.fixture(scope="session")
def bridged(server):
    return replace(server, provider="bridge", shared=True, log_file=None)


@pytest.fixture(scope="session")
def whole_server(tmp_path_factory):
    """A dedicated server, with awkward.sql as its migration."""
    table = {"type": "mysql", "migrations": str(Path(__file__).with_name("awkward.sql"))}
    with dedicated_lease(tmp_path_factory.mktemp("whole"), "db", table, template_cache=False) as lease:
        yield lease


@pytest.fixture(scope="session")
def admin(server):
    with closing(Admin(Address.of(server))) as connection:
        yield connection


@pytest.fixture(scope="session")
def as_account(bridged, admin):
    """`as_account("all on x.*")` is the bridged server, as a new account with those grants sees it."""

    made = []

    def make(*grants):
        name = f"user_{secrets.token_hex(4)}"
        admin.rows(f"create user {name} identified by 'open sesame'")
        made.append(name)
        for grant in grants:
            rights, _, option = grant.partition(" with ")
            admin.rows(f"grant {rights} to {name} {'with ' + option if option else ''}")
        url = f"mysql+pymysql://{name}:open%20sesame@{bridged.url.partition('@')[2]}"
        return replace(bridged, variables={"URL": url})

    yield make
    for name in made:
        admin.rows(f"drop user {name}")


@pytest.fixture
def service(tmp_path):
    def load(**config):
        table = {"services": {"db": {"type": "mysql", **config}}}
        return load_services(Project.from_table(tmp_path, table))["db"]

    return load


@pytest.fixture
def leases(tmp_path, bridged, service):
    """`leases("create table ...")` is a lease on the bridged server, with that migration."""
    workspace, made, notices = Workspace(tmp_path / ".state", Owner.current()), [], []

    def lease(sql=None, *, server=bridged, owner=None, **config):
        if sql:
            (tmp_path / "schema.sql").write_text(sql, "utf-8")
            config["migrations"] = "schema.sql"
        request = LeaseRequest(server, owner or Owner.current(), workspace=workspace, notice=notices.append)
        made.append(service(**config).lease(request))
        return made[-1]

    lease.notices = notices
    yield lease
    for db in made:
        db.close()
    workspace.close()
