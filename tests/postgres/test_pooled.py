"""The application's connections begin each test as they began the first."""

import asyncio
import subprocess
import sys
from contextlib import closing, contextmanager, nullcontext

import asyncpg
import psycopg
import psycopg2
import pytest

from seamkit.core.errors import RuleViolation
from support.postgres import Leases, outsider, turn, wide

SCHEMA = """
    create type size as enum ('small', 'large'); create domain positive as int check (value > 0);
    create table cups (size size not null);
    create table notes (id serial, tenant text default current_setting('app.tenant', true), n positive);
"""
SWITCH = """
    create function switch(name text) returns text language sql
    as $$ select set_config('app.tenant', name, false) $$
"""
SESSION = """
    select concat_ws(' ', current_user, session_user, current_setting('search_path'),
        current_setting('work_mem'), current_setting('timezone'),
        nullif(current_setting('app.tenant', true), ''), array(select pg_listening_channels()))
"""
CHILD = """
import psycopg, sys
connection = psycopg.connect(sys.argv[1], autocommit=True)
for line in sys.stdin:
    try:
        connection.execute(line)
        print("done", flush=True)
    except psycopg.Error:
        print("ended" if connection.closed else "refused", flush=True)
"""
pytestmark = pytest.mark.filterwarnings("error:ERR_POSTGRES")


@pytest.fixture(scope="module")
def db(tmp_path_factory, server):
    with Leases(tmp_path_factory.mktemp("pooled"), server) as leases:
        yield leases.open(SCHEMA)


@contextmanager
def through(driver, db):
    """Gives a function that runs a statement on one connection, commits, and returns its first value."""
    if driver == "asyncpg":
        with closing(asyncio.new_event_loop()) as loop:
            connection = loop.run_until_complete(asyncpg.connect(db.url))
            yield lambda sql, *params: loop.run_until_complete(connection.fetchval(sql, *params))
            loop.run_until_complete(connection.close())
        return
    with closing((psycopg if driver == "psycopg" else psycopg2).connect(db.url)) as connection:

        def run(sql):
            cursor = connection.cursor()
            cursor.execute(sql)
            found = cursor.fetchone()[0] if cursor.description else None
            connection.commit()
            return found

        yield run


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2", "asyncpg"])
def test_settings_the_role_and_channels_are_put_back(db, driver):
    with through(driver, db) as run:
        with turn(db):
            run("set timezone = 'Asia/Tokyo'")  # A new connection's own set-up stays.
            usual = run(SESSION)
            run("listen early")
        for work in (
            "set search_path to acme",
            "set role pg_monitor",
            "set session authorization pg_monitor",
            "select set_config('app.tenant', 'é', false)",
            "do $$ begin set work_mem = '9MB'; end $$",
            "reset timezone",
            'listen "The news"',
        ):
            with turn(db):
                assert run(SESSION) == usual
                run(work)
                assert run(SESSION) != usual
        assert run(SESSION) == usual


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2", "asyncpg"])
def test_a_new_connections_set_up_ends_when_it_first_uses_a_table(db, driver):
    with through(driver, db) as run:
        with turn(db):
            run("select count(*) from pg_type")
            run("set timezone = 'Asia/Tokyo'")
            run("set work_mem = '9MB'")
            usual = run(SESSION)
            run("select count(*) from cups")
            for work in ("set timezone = 'UTC'", "set search_path to acme", "set role pg_monitor"):
                run(work)
        assert run(SESSION) == usual


@pytest.mark.parametrize("provider", ["native", pytest.param("compose", marks=pytest.mark.docker)])
def test_a_setting_in_the_first_transaction_on_a_table_is_the_tests(db, own_server, provider, request):
    if provider == "compose":
        request.getfixturevalue("docker")
    lease = nullcontext(db) if provider == "native" else own_server(provider, migrations={"sql": SCHEMA})
    with lease as db, through("psycopg", db) as run, outsider(db, autocommit=False) as pooled:
        with turn(db):
            run("set timezone = 'Asia/Tokyo'")
            usual = run(SESSION)
            run("select count(*) from cups")
            run("set work_mem = '9MB'")
            pooled.execute("set timezone = 'Asia/Tokyo'").connection.commit()
            pooled.execute("select set_config('app.tenant', %s, false)", ["acme"])
            pooled.execute("select count(*) from cups").connection.commit()
        assert run(SESSION) == pooled.execute(SESSION).fetchone()[0] == usual


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2", "asyncpg"])
def test_a_tests_prepared_statements_and_cursors_go_and_those_of_the_set_up_stay(db, driver):
    held = """
        select array(select name from pg_prepared_statements where from_sql
                     union select name from pg_cursors where is_holdable)
    """
    with through(driver, db) as run:
        run("prepare usual as select count(*) from cups")
        for _ in range(2):
            with turn(db):
                run("execute usual")
                run("prepare mine as select 1")
                run('declare "The rows" cursor with hold for table cups')
                assert sorted(run(held)) == ["The rows", "mine", "usual"]
            assert run(held) == ["usual"]


@pytest.mark.parametrize("provider", ["native", "bridge"])
def test_what_a_function_sets_is_put_back_too(leases, server, bridged, provider):
    db = leases.open(SCHEMA + SWITCH, server=server if provider == "native" else bridged)
    with through("psycopg", db) as run:
        usual = run(SESSION)
        db.adopt_clients()
        for work in ("select switch('acme')", "set role pg_monitor", "listen news"):
            with turn(db):
                run(work)
                run("select 1")
            assert run(SESSION) == usual


def test_what_a_fixture_sets_lasts_as_long_as_it_does(db):
    with through("psycopg", db) as run:
        usual = run(SESSION)
        db.adopt_clients()
        run("set search_path to acme; listen news")
        with wide(db):
            fixtures = run(SESSION)
            with turn(db):
                run("set search_path to other; unlisten *")
            assert run(SESSION) == fixtures
        assert run(SESSION) == usual


@pytest.mark.parametrize(
    ("work", "outcome"),
    [
        (["set role pg_monitor", "select 1"], "role"),
        (["begin", "set search_path to acme", "commit"], "search_path"),
        (["select set_config('app.tenant', '7', false)"], "app.tenant"),
        (["listen news"], "listening on news"),
        (["declare news cursor with hold for select 1"], "with the cursor news"),
        (["begin", "prepare news as select 1", "rollback"], "with the prepared statement news"),
        (["declare a cursor with hold for select", "prepare b as select", "close a; deallocate all"], None),
        (
            ["set role pg_monitor", "reset role", "listen news", "unlisten *", "update cups set size = size"],
            None,
        ),
        (["begin", "set role pg_monitor", "rollback", "set role nobody", "select 'set role x'"], None),
        (["begin; set local role pg_monitor; commit"], None),
    ],
)
def test_a_connection_of_another_process_that_stays_changed_is_ended(db, work, outcome):
    command = [sys.executable, "-c", CHILD, db.url]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:

        def send(statement):
            print(statement, file=child.stdin, flush=True)
            return child.stdout.readline().strip()

        send("select")
        db.adopt_clients()
        blame = pytest.raises(RuleViolation, match=f"(?s)SESSION_LEFT_SET: test_inner .*another {outcome}")
        if outcome and outcome.endswith("news"):
            blame = pytest.warns(match=f"(?s)LEFT_OPEN: test_inner .*{outcome}")
        with blame if outcome else nullcontext(), turn(db):
            for statement in work:
                send(statement)
        assert send("select") == ("ended" if outcome else "done")


def test_a_listener_that_a_fixtures_thread_opens_late_is_left_alone(db, monkeypatch):
    monkeypatch.setattr(db, "has_background_clients", lambda: True)
    db.adopt_clients()
    for stays in (True, False):
        with turn(db):
            listener = outsider(db)
            listener.execute("listen news")
        with listener:
            assert listener.execute("select pg_listening_channels()").rowcount == stays


def test_no_test_begins_with_a_snapshot_or_a_failed_transaction_from_before(db):
    with outsider(db, autocommit=False) as session:
        session.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        with turn(db):
            db.execute("insert into notes default values")
            assert session.execute("select count(*) from notes").fetchone() == (1,)
        with turn(db):
            assert session.execute("select count(*) from notes").fetchone() == (0,)
            with pytest.raises(psycopg.errors.DivisionByZero):
                session.execute("select 1 / 0")
        assert session.execute("select 1").fetchone() == (1,)


def test_what_a_test_writes_in_a_fixtures_reading_transaction_is_rolled_back(db):
    with outsider(db, autocommit=False) as session:
        began = session.execute("select now() where %s", [True]).fetchone()
        with wide(db):
            with turn(db), session.transaction(force_rollback=True):
                session.execute("insert into notes default values")
            assert session.execute("select now() where %s", [True]).fetchone() == began
            with pytest.warns(match="left in a transaction"), turn(db):
                session.execute("insert into notes default values")
            assert session.execute("table notes").fetchall() == []


@pytest.mark.parametrize("driver", [psycopg, psycopg2])
def test_what_a_test_writes_in_a_fixtures_writing_transaction_is_undone(db, driver):
    write = "insert into cups values ('small')"
    with closing(driver.connect(db.url)) as session:
        cursor = session.cursor()

        def cups():
            cursor.execute("table cups")
            return cursor.rowcount

        cursor.execute(write)
        with wide(db):
            with turn(db):
                cursor.execute(write)
            with turn(db), pytest.raises(driver.DataError):
                cursor.execute("select 1 / 0")
            assert db.activity() == "none"
            with turn(db):  # A session's own savepoint outlives a test that leaves no write.
                cursor.execute(f"savepoint own; {write}; rollback to own")
            assert cups() == 1
            cursor.execute(f"release own; {write}")  # A narrower fixture, which shows in no lock.
            assert db.activity() == "written"
            with wide(db):
                cursor.execute("savepoint narrowest")
                db.adopt_clients()
                with turn(db):
                    cursor.execute("delete from cups")
                assert cups() == 2
                cursor.execute("release narrowest")
            assert cups() == 1
            cursor.execute(f"savepoint own; {write}")
            with wide(db), pytest.warns(match="left in a transaction"), turn(db):
                cursor.execute(f"release own; {write}")  # This takes seamkit's savepoint with it.
            assert cups() == 0


def test_an_enum_keeps_its_oid_when_the_schema_is_made_again(leases):
    db = leases.open("create type size as enum ('small', 'it''s'); create table cups (size size not null)")
    with through("asyncpg", db) as run:
        for _ in range(2):
            assert run("select $1::size", "small") == "small"
            with turn(db):
                db.execute("alter table cups alter size drop not null")


def test_no_connection_keeps_a_type_that_was_made_again(db):
    with through("asyncpg", db) as run, outsider(db, prepare_threshold=0) as pooled:
        insert = "insert into cups values (%s) returning size"
        pooled.execute(insert, ["small"])
        run("select $1::size", "small")
        with turn(db):
            db.execute("alter type size add value 'huge'")
        assert pooled.execute(insert, ["small"]).fetchone() == ("small",)
        with pytest.raises(
            (asyncpg.InterfaceError, asyncpg.PostgresConnectionError, asyncpg.AdminShutdownError)
        ):
            run("select $1::size", "small")
    db.reset()
