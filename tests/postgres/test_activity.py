"""`activity()` tells no request from a read and from a write, on every kind of server."""

import os
import sys
from contextlib import contextmanager

import psycopg
import pytest

from seamkit import eventually
from support.postgres import Leases, outsider, program, turn, wide

SCHEMA = "create table notes (id serial primary key); create sequence unused"
pytestmark = pytest.mark.filterwarnings("ignore:ERR_POSTGRES_LEFT_OPEN")


@pytest.fixture(scope="module", params=["shared", "dedicated", "bridged", "createdb"])
def db(request, tmp_path_factory, server, bridged, as_role, own_server):
    if request.param == "dedicated":
        with own_server(server="dedicated", migrations={"sql": SCHEMA}) as lease:
            yield lease
        return
    seen = as_role("createdb") if request.param == "createdb" else bridged
    with Leases(tmp_path_factory.mktemp("activity"), server if request.param == "shared" else seen) as leases:
        yield leases.open(SCHEMA)


@pytest.fixture
def quiet(db):
    """Version 14 counts connections late, so there only the log proves that none came and went."""
    return "unknown" if db.server.version.startswith("14.") and db.server.provider == "bridge" else "none"


@contextmanager
def visitor(db):
    """A connection whose backend has left when the block ends. A later departure would show as activity."""
    with outsider(db) as connection:
        pid = connection.info.backend_pid
        yield connection
    with db._address.at("postgres").connect() as admin:
        eventually(lambda: not admin.execute(f"select from pg_stat_get_activity({pid})").rowcount, timeout=30)


@pytest.fixture
def pooled(db):
    with visitor(db) as connection:
        db.adopt_clients()
        db.reset()
        yield connection
        db.reset()


def test_a_read_is_a_read_through_any_connection(db, pooled, quiet):
    def visit():
        with visitor(db) as connection:
            connection.execute("select")

    def write_and_hide():
        with visitor(db) as connection:
            connection.execute("insert into notes default values")
            if connection.info.parameter_status("is_superuser") == "on":
                connection.execute("select pg_stat_reset()")

    for read in (lambda: pooled.execute("table notes"), lambda: db.rows("select"), lambda: db.count("notes")):
        read()
        assert [db.activity(), db.activity()] == ["read", quiet]
    visit()
    assert db.activity() in (["read"] if quiet == "none" else ["read", "unknown"])
    for _ in range(3):
        write_and_hide()
        assert db.activity() == "written"
        db.reset()
    eventually(lambda: db.activity() == quiet, timeout=30)


@pytest.mark.parametrize(
    "write",
    [
        "insert into notes default values",
        "select nextval('unused')",
        "select setval('unused', 9, false)",
        "create table extra ()",
        "select lo_create(0)",
        "begin",
        "select pg_advisory_lock(3)",
        "select pg_advisory_lock(3), 'again'",
        "listen news",
        "set work_mem = '9MB'",
    ],
)
def test_a_write_is_reported_once(db, pooled, quiet, write):
    pooled.execute(write)
    assert [db.activity(), db.activity()] == ["written", quiet]
    pooled.execute("select")
    assert db.activity() == "read"
    pooled.execute("select pg_advisory_unlock_all(); commit")


def test_seamkits_own_work_is_no_request(db, pooled, quiet):
    pooled.execute("create table extra (); insert into notes default values")
    with wide(db):
        assert db.activity() == quiet
        for work in ("set work_mem = '9MB'", "drop table extra"):
            with turn(db):
                pooled.execute(work)
                db.execute("select set_config('app.x', '1', false)")
                db.connect()
                db.evidence()
            assert db.activity() == quiet
    with turn(db, isolation="rollback"):
        assert db.activity() == quiet


SLOW_TO_LEAVE = """#!{python}
import os, psycopg, select, sys
connection = psycopg.connect(sys.argv[-1])
connection.execute("table notes")
if not os.fork():  # It keeps the connection, until half a second after the dump.
    os.closerange(0, 3)
    select.select([], [], [], 0.5)
    os._exit(0)
os.execv("{real}", ["pg_dump", *sys.argv[1:]])
"""


def test_a_dump_whose_backend_is_slow_to_leave_is_no_request(leases, server, monkeypatch):
    db = leases.open(SCHEMA)
    leases.write("bin/pg_dump", SLOW_TO_LEAVE.format(python=sys.executable, real=program(server, "pg_dump")))
    (leases.root / "bin/pg_dump").chmod(0o755)
    monkeypatch.setenv("PATH", str(leases.root / "bin"), prepend=os.pathsep)
    db.execute("create table extra ()")
    with wide(db):
        assert db.activity() in ("none", "unknown")
        assert db.count("pg_stat_activity", {"datname": db.database, "state": "idle in transaction"}) == 0


def test_a_departure_alone_is_no_request(leases, server, bridged):
    for seen, expected in ((server, "none"), (bridged, "unknown")):
        db = leases.open(SCHEMA, server=seen)
        with visitor(db):
            db.reset()
        assert db.activity() == expected


def test_another_workers_requests_are_not_this_ones(leases, server):
    db, other = (leases.open(SCHEMA, server=server) for _ in range(2))
    with turn(db):
        other.execute("insert into notes default values")
        assert (db.activity(), other.activity()) == ("none", "written")


def send_and_reset(db, connection, *statements):
    """One test, as the plugin runs it."""
    with turn(db):
        for statement in statements:
            connection.execute(statement)
        assert db.activity_before_reset() in ("read", "written")


ROLLED_BACK = ("begin", "insert into notes default values", "rollback")
#: Each write, with what holds once it is undone.
WRITES = {
    "insert into notes default values": "not exists (select from notes)",
    "create table extra ()": "to_regclass('extra') is null",
    "explain analyze create table extra as select": "to_regclass('extra') is null",
    "select lo_create(0)": "not exists (select from pg_largeobject_metadata)",
    "select setval('unused', 7, false)": "nextval('unused') = 1",
    "set statement_timeout = '77s'": "current_setting('statement_timeout') = '0'",
}
SERVER_WRITES = {
    "create role extra": "to_regrole('extra') is null",
    "create database extra": "not exists (select from pg_database where datname = 'extra')",
}


def test_tests_that_commit_nothing_cost_one_round_trip_and_hide_no_later_write(db, pooled, monkeypatch):
    is_dedicated = not db._resetter._server_watch
    sent, execute = [], psycopg.Connection.execute

    def counted(connection, *arguments, **options):
        sent.append(connection)
        return execute(connection, *arguments, **options)

    monkeypatch.setattr(psycopg.Connection, "execute", counted)
    for write, is_undone in (WRITES | SERVER_WRITES if is_dedicated else WRITES).items():
        for _ in range(5):
            send_and_reset(db, pooled, *ROLLED_BACK)
        assert pooled.execute("select nextval('notes_id_seq')").fetchone() == (1,)
        send_and_reset(db, pooled, write)
        assert pooled.execute(f"select {is_undone}").fetchone() == (True,), write

    def round_trips():
        with turn(db):
            pooled.execute(";".join(ROLLED_BACK))
            sent.clear()
            db.activity_before_reset()
        return len(sent)

    if is_dedicated:
        eventually(lambda: round_trips() == 1, timeout=30)


def test_a_failed_savepoint_that_is_left_open_does_not_cost_the_connection(db, pooled):
    send_and_reset(db, pooled, *ROLLED_BACK)
    with turn(db):
        pooled.execute("begin; insert into notes default values; savepoint inner_one")
        with pytest.raises(psycopg.errors.DivisionByZero):
            pooled.execute("select 1 / 0")
        db.activity_before_reset()
    assert pooled.execute("select count(*) from notes").fetchone() == (0,)
