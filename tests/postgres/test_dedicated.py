"""A server for one worker, under real names, and reset as a whole."""

import getpass
import random
from collections import Counter
from contextlib import suppress
from urllib.parse import urlsplit

import psycopg
import pytest

from support.postgres import databases, dump, outsider, turn, wide

SCHEMA = """
    create role reporting; create table notes (id serial primary key, text text);
    create unlogged table scratch as select 1 as n; insert into notes (text) values ('seeded')
"""
SEEDED = [(1, "seeded")]
SERVER_STATE = """
    select array(select a::text from pg_authid a order by oid),
        array(select row(roleid, member) from pg_auth_members order by 1)::text,
        array(select row(datname, datdba, datconnlimit, datacl, datistemplate) from pg_database
              where datname !~ '^seamkit_' order by datname)::text,
        array(select row(setrole, setconfig) from pg_db_role_setting order by 1)::text,
        array(select slot_name from pg_replication_slots), current_setting('work_mem'),
        (select count(*) from pg_class)
"""
pytestmark = pytest.mark.filterwarnings("error:ERR_POSTGRES")


@pytest.fixture(scope="module")
def db(own_server):
    login = {"database": "shop test", "user": "Shop-Owner", "password": "p@ss:é/"}
    with own_server(server="dedicated", migrations={"sql": SCHEMA}, **login) as lease:
        yield lease


def connect(db, database="postgres", **options):
    return outsider(db, dbname=database, **options)


def run(db, *statements, database="postgres"):
    with connect(db, database) as connection:
        for statement in statements:
            cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


def state(db):
    return [run(db, SERVER_STATE, database=name) for name in ("postgres", "template1")]


def test_the_login_is_the_one_asked_for(db):
    assert db.rows("select current_user, current_database()") == [("Shop-Owner", "shop test")]
    connect(db, user="postgres").close()
    with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
        connect(db, password="wrong")


def test_a_reset_covers_the_whole_server(db):
    before = state(db)
    with outsider(db) as pooled:
        for _ in range(2):
            with turn(db):
                run(db, "create table stray ()", database="template1")
                run(
                    db,
                    "create role reader login in role reporting",
                    "create database reports owner reader is_template true",
                    "create table stray (); grant select on stray to reader",
                    "alter role reporting login; alter role reporting set work_mem = '9MB'",
                    """alter database "shop test" set work_mem = '8MB'""",
                    """revoke temp on database "shop test" from public""",
                    "alter system set work_mem = '7MB'",
                    "select pg_reload_conf(), pg_create_physical_replication_slot('slot')",
                    "drop role reporting; alter role current_user password 'changed'",
                )
                pooled.execute("create table extra (); alter table extra owner to reader")
            assert state(db) == before
        assert pooled.execute("table notes").fetchall() == SEEDED


@pytest.mark.slow
def test_a_fixtures_roles_and_databases_last_as_long_as_it_does(db):
    before = state(db)
    run(db, "create role app", "create database own owner app", "create database lost")
    with connect(db, "own") as inside:
        with wide(db):
            for number in range(2):
                with turn(db):
                    run(db, "drop database lost", "create role guest", "alter role app rename to renamed")
                    inside.execute(f"create table t{number} (); grant all on t{number} to guest")
            assert inside.execute(
                "select count(*) from pg_tables where schemaname = 'public'"
            ).fetchone() == (0,)
            assert run(db, "select 'app'::regrole::text, to_regrole('guest')") == [("app", None)]
        inside.close()
    assert state(db) == before


@pytest.mark.slow
def test_the_suite_may_copy_drop_and_recreate_the_leases_database(db):
    with turn(db):
        assert (db.count("notes"), db.rows("table notes")) == (1, SEEDED)
        run(db, 'create database copy template "shop test"')
        assert db.rows("table notes") == SEEDED
        run(db, 'drop database "shop test"')
        run(db, "create database second template postgres", database="copy")
    with turn(db):
        run(db, "delete from notes", database=db.database)
        run(db, 'alter database "shop test" rename to other')
    assert run(db, "table notes", database=db.database) == SEEDED

    run(db, 'drop database "shop test"')
    with wide(db):
        with turn(db):
            run(db, 'create database "shop test"')
        run(db, 'create database "shop test"')
        with outsider(db) as pooled:
            pooled.execute("create table posts (id serial); insert into posts default values")
            with wide(db):
                assert pooled.execute("table posts").fetchall() == [(1,)]
            pooled.close()

    run(db, 'drop database "shop test"', 'create database "shop test"')
    pooled = outsider(db)
    pooled.execute("create table posts (id serial); insert into posts default values")
    with wide(db):
        for _ in range(2):
            with turn(db):
                assert pooled.execute("insert into posts default values returning id").fetchall() == [(2,)]
        assert pooled.execute("table posts").fetchall() == [(1,)]
    pooled.close()
    assert run(db, "table notes", database=db.database) == SEEDED


@pytest.mark.slow
def test_the_rows_of_a_fixtures_databases_are_reset(db):
    run(db, "create database mine", 'create database copy template "shop test"')
    run(db, "create database frozen encoding 'LATIN1' locale 'C' template template0")
    for name in ("mine", "frozen"):
        run(db, SCHEMA.partition(";")[2], database=name)
    run(db, "alter database frozen allow_connections false")
    with connect(db, "mine") as mine, connect(db, "copy") as copy, wide(db):
        for work in ("delete from notes", "select pg_advisory_xact_lock(1); drop table notes", "select"):
            with turn(db):
                for pooled in (mine, copy):
                    assert pooled.execute("insert into notes default values returning id").fetchone() == (2,)
                    pooled.execute(work)
                assert db.activity() == "written"
                run(db, "create database thawed template frozen", "drop database frozen")
                assert run(db, "table notes", "select getdatabaseencoding()", database="thawed") == [
                    ("LATIN1",)
                ]
        with pytest.warns(match="(?s)left prepared"), turn(db):
            mine.execute("begin; delete from notes; prepare transaction 'forgotten'")
        assert mine.execute("select * from notes for update nowait").fetchall() == SEEDED
        with pytest.warns(match="(?s)advisory lock"), turn(db):
            mine.execute("select pg_advisory_lock(1)")
        assert run(db, "select pg_try_advisory_lock(1)", database="mine") == [(True,)]


def test_a_fixtures_tablespace_and_slot_come_back(db):
    listed = (
        "select spcname::text from pg_tablespace union select slot_name from pg_replication_slots order by 1"
    )
    before = run(db, listed)
    run(db, "set allow_in_place_tablespaces = on", "create tablespace fast location ''")
    run(db, "select pg_create_physical_replication_slot('feed')")
    with wide(db):
        kept = run(db, listed)
        with turn(db):
            run(db, "drop tablespace fast", "select pg_drop_replication_slot('feed')")
        assert run(db, listed) == kept
    assert run(db, listed) == before


def test_a_database_that_a_step_made_is_reset(own_server):
    steps = {"sql": "create database second;\n\\connect second\ncreate table t as select 1 as n;"}
    with own_server(server="dedicated", database="shop", migrations=steps) as db:
        for work, place in [("delete from t", "second"), ("drop database second", "postgres")]:
            with turn(db):
                run(db, work, database=place)
            assert run(db, "table t", database="second") == [(1,)]


IN_A_DATABASE = [
    "insert into notes (text) values ('new')",
    "update notes set text = text || '!'",
    "delete from notes where id = (select min(id) from notes)",
    "truncate notes restart identity",
    "select setval('notes_id_seq', 50, false)",
    "create table notes (id serial primary key, text text)",
    "alter table notes add extra int default 1",
    "drop table notes",
    "grant select on notes to guest",
    "select lo_from_bytea(0, 'x')",
]
ON_THE_SERVER = [
    "create database one",
    'create database two template "shop test"',
    "drop database one",
    "alter database two rename to one",
    "alter database one set work_mem = '9MB'",
    "create role guest",
    "drop role guest",
    "alter role reporting login",
]


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("seed", "steps"), [(1, 5), pytest.param(2, 60, marks=pytest.mark.soak)])
@pytest.mark.slow
def test_random_work_on_the_whole_server_leaves_the_dump_of_the_latest_checkpoint(db, seed, steps):
    chance = random.Random(seed)

    def names():
        with connect(db) as connection:
            return sorted(
                name for name in databases(connection) if not name.startswith(("seamkit_", "template"))
            )

    def work():
        for statement in [*chance.sample(ON_THE_SERVER, 3), *chance.choices(IN_A_DATABASE, k=6)]:
            with suppress(psycopg.Error):
                run(
                    db,
                    statement,
                    database="postgres" if statement in ON_THE_SERVER else chance.choice(names()),
                )

    def everything():
        address = f"host={db.host} port={db.port} user={db.user} password={db.password}"
        lines = [(name, line) for name in names() for line in dump(db.server, f"{address} dbname='{name}'")]
        return Counter([*lines, *run(db, "select rolname, rolcanlogin from pg_roles")])

    saved = [everything()]
    for step in [
        "fixture begins",
        *chance.choices(["test", "fixture begins", "fixture ends"], [4, 1, 1], k=steps),
    ]:
        if step == "fixture begins":
            work()
            assert db.checkpoint()
            saved.append(everything())
            continue
        with turn(db):
            work()
            if step == "fixture ends" and len(saved) > 1:
                db.drop_checkpoint()
                saved.pop()
        assert everything() == saved[-1]
    for _ in saved[1:]:
        db.drop_checkpoint()
    db.reset()
    assert everything() == saved[0]


def test_a_visit_to_any_database_is_activity(db):
    db.reset()
    run(db, "create role visitor")
    assert db.activity() != "none"
    db.reset()
    assert run(db, "select to_regrole('visitor')") == [(None,)]


def survives_a_restart(db):
    url = db.url
    with turn(db):
        db.execute("update notes set text = 'committed'; insert into notes default values")
        lost = outsider(db, autocommit=False)
        lost.execute("delete from notes")
        db.restart()
        lost.close()
        assert (db.url, db.rows("table notes order by id")) == (url, [(1, "committed"), (2, None)])
    for isolation in ("clone", "reset"):
        with turn(db, isolation=isolation):
            assert db.rows("select * from notes, scratch") == [(1, "seeded", 1)]
            assert db.rows("insert into notes default values returning id") == [(2,)]


def test_a_restart_keeps_what_was_committed_and_the_next_reset_is_exact(db):
    survives_a_restart(db)


@pytest.mark.parametrize("provider", ["native", pytest.param("compose", marks=pytest.mark.docker)])
def test_with_no_password_the_system_user_reaches_postgres_itself(own_server, provider, request):
    if provider == "compose":
        request.getfixturevalue("docker")
    with own_server(provider, server="dedicated", password="", migrations={"sql": SCHEMA}) as db:
        assert (db.database, urlsplit(db.url).password) == ("postgres", None)
        with (
            turn(db),
            psycopg.connect(host=db.host, port=db.port, dbname="postgres", user=getpass.getuser()) as mine,
        ):
            mine.execute("drop table notes; create role reader")
        assert db.rows("select to_regrole('reader')") == [(None,)]
        survives_a_restart(db)
