"""Makes Postgres leases in this process, and plays the plugin's part around a test."""

import re
import subprocess
from contextlib import contextmanager
from pathlib import Path

import psutil
import psycopg

from seamkit.config.project import Project
from seamkit.providers.workspace import Workspace
from seamkit.runtime.catalog import load_services
from seamkit.spi import LeaseRequest, Owner, TestInfo


class Leases:
    def __init__(self, root, server, **settings):
        self.root = root
        self.settings = settings
        self.server = server
        self._open = []
        self._workspace = Workspace(root / ".state", Owner.current())

    def write(self, path, content):
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content.encode() if isinstance(content, str) else content)

    def service(self, **config):
        table = {**self.settings, "services": {"db": {"type": "postgres", **config}}}
        project = Project.from_table(self.root, table)
        return load_services(project)["db"]

    def open(self, sql=None, *, server=None, owner=None, **config):
        if sql:
            self.write("schema.sql", sql)
            config["migrations"] = "schema.sql"
        server = server or self.server
        # Other tests' databases are on the same server, and most tests want its superuser all the same.
        if server.provider == "bridge" and "//postgres:" in server.url and "trust_bridge" not in config:
            config = {"trust_bridge": True, "superuser": True} | config
        service = self.service(**config)
        request = LeaseRequest(server, owner or Owner.current(), service.config.export, {}, self._workspace)
        lease = service.lease(request)
        self._open.append(lease)
        return lease

    def close(self, lease):
        self._open.remove(lease)
        lease.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for lease in self._open:
            lease.close()
        self._workspace.close()


@contextmanager
def turn(lease, **options):
    lease.activity()  # What the outer test has done to the server so far is not this one's doing.
    lease.begin(TestInfo("test_inner", "correlation", options))
    try:
        yield
    finally:
        lease.reset()


@contextmanager
def wide(lease):
    """The life of a wide fixture, whose set-up has just run."""
    assert lease.checkpoint()
    try:
        yield
    finally:
        lease.drop_checkpoint()
        lease.reset()


def outsider(lease, **options):
    """A connection that the lease knows nothing of, like one in an application's pool."""
    return psycopg.connect(lease.url, **{"autocommit": True, **options})


def identity(lease):
    """Changes when the database is exchanged for a fresh clone."""
    return lease.committed("select oid from pg_database where datname = current_database()")[0][0]


def databases(admin):
    return {name for (name,) in admin.execute("select datname from pg_database")}


def program(server, name):
    """A client program of the native server's own version."""
    return Path(psutil.Process(server.pid).exe()).with_name(name)


def dump(server, url, *options):
    """pg_dump's output, which holds the order of rows too, and what it leaves out: views' rows, settings."""
    text = subprocess.check_output([program(server, "pg_dump"), "--create", *options, url], text=True)
    lines = [line for line in text.splitlines() if not re.match(r"\\(un)?restrict", line)]
    with psycopg.connect(url) as connection:
        query = "select oid::regclass::text, relispopulated from pg_class where relkind = 'm' order by 1"
        for name, populated in connection.execute(query).fetchall():
            lines.append(f"{name}: {populated and sorted(connection.execute(f'table {name}'))}")
    return lines
