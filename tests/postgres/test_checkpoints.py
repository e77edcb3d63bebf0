"""What a wide fixture made lasts as long as it does, and so do its connections."""

import random
import re
import runpy
from contextlib import suppress
from pathlib import Path

import psycopg
import pytest

from seamkit.core.errors import SeamkitError
from support.postgres import Leases, dump, identity, outsider, turn, wide

SCHEMA = """
    create table notes (id serial primary key, text text);
    create table replies (note int references notes);
    insert into notes (text) values ('seeded')
"""
SEEDED = [(1, "seeded")]
pytestmark = pytest.mark.filterwarnings("error:ERR_POSTGRES")


@pytest.fixture(scope="module", params=["superuser", "createdb"])
def db(request, tmp_path_factory, server, as_role):
    seen = server if request.param == "superuser" else as_role("createdb")
    with Leases(tmp_path_factory.mktemp("9MB"), seen) as leases:
        yield leases.open(SCHEMA)


@pytest.fixture
def pooled(db):
    with outsider(db) as connection:
        yield connection


def notes(db):
    return db.committed("table notes order by id")


def test_checkpoints_nest(db):
    db.execute("insert into notes (text) values ('session')")
    with wide(db):
        db.execute("delete from notes where id = 1; insert into notes (text) values ('module')")
        with wide(db):
            for _ in range(2):
                with turn(db):
                    assert notes(db) == [(2, "session"), (3, "module")]
                    assert db.rows("insert into notes default values returning id") == [(4,)]
                    db.execute("update notes set text = 'edited'")
        assert notes(db) == [*SEEDED, (2, "session")]
    with turn(db):
        assert db.rows("insert into notes default values returning id") == [(2,)]
    assert notes(db) == SEEDED


def test_a_fixtures_tables_are_reset_and_go_with_it(db, pooled):
    before = identity(db)
    pooled.execute("create type tone as enum ('kind'); create table posts (id serial primary key, tone tone)")
    pooled.execute("insert into posts (tone) values ('kind')")
    with wide(db):
        for work in ["update posts set tone = null", "create index on posts (tone); truncate posts"] * 2:
            with turn(db):
                assert pooled.execute("table posts").fetchall() == [(1, "kind")]
                assert pooled.execute("select nextval('posts_id_seq')").fetchone() == (2,)
                pooled.execute(work)
    assert pooled.execute("select to_regclass('posts'), to_regtype('tone')").fetchone() == (None, None)
    assert identity(db) == before


@pytest.mark.parametrize("isolation", ["reset", "clone"])
def test_what_a_fixture_made_comes_back_after_a_test_dropped_it(db, server, isolation):
    db.execute("create table posts (id serial primary key, text text); insert into posts (text) values ('a')")
    db.execute("update notes set text = 'fixture'; select lo_from_bytea(77, 'kept')")
    db.execute(f"alter database {db.database} set work_mem = '9MB'")
    with wide(db):
        with turn(db, isolation=isolation):
            db.execute("drop table posts; alter table notes drop column text; select lo_unlink(77)")
        with turn(db):
            assert db.rows("insert into posts (text) values ('b') returning id") == [(2,)]
            assert db.rows("select posts.text, notes.text from posts, notes where posts.id = 1") == [
                ("a", "fixture")
            ]
            assert db.connect(autocommit=True).execute(
                "select lo_get(77), current_setting('work_mem')"
            ).fetchall() == [(b"kept", "9MB")]
    assert db.rows("select to_regclass('posts'), current_setting('work_mem')") == [(None, "4MB")]
    assert notes(db) == SEEDED


@pytest.mark.slow
def test_with_no_pg_dump_a_lost_definition_is_an_error_and_not_a_false_start(tmp_path, bridged, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with Leases(tmp_path, bridged, cache_dir=str(tmp_path / "cache")) as leases:
        db = leases.open(SCHEMA)
        db.execute("create table posts ()")
        with wide(db), pytest.raises(SeamkitError, match=r"(?s)RESET_FAILED.*no pg_dump"), turn(db):
            db.execute("drop table posts")
        assert notes(db) == SEEDED


ADDITIONS = """
    create schema extra;
    create table extra.t (id int generated always as identity primary key, n int references notes);
    create table parts (n int) partition by list (n); create table part partition of parts default;
    create index on notes (text); create view v as table notes; create materialized view m as table notes;
    alter table notes add constraint short check (id < 99), add tag uuid unique default gen_random_uuid();
    create domain d as int check (value > 0); create type pair as (a int, b d); create sequence s;
    create function f() returns trigger language plpgsql as 'begin return new; end';
    create trigger t before insert on notes for each row execute function f();
    create policy p on notes using (true); create statistics st on id, text from notes;
    create extension citext; insert into notes (text) values ('mine')
"""


@pytest.mark.parametrize(
    "work", [ADDITIONS, "explain analyze create table x as table notes"], ids=["all", "explain"]
)
def test_what_a_test_made_is_dropped_in_place(db, server, pooled, work):
    before, table = dump(server, db.url), db.committed("select 'notes'::regclass::oid")
    for _ in range(2):
        with turn(db):
            pooled.execute(work)
    assert dump(server, db.url) == before
    assert pooled.execute("select 'notes'::regclass::oid").fetchall() == table


@pytest.mark.slow
def test_a_pool_survives_a_test_that_drops_the_whole_schema(db, server, pooled):
    modern = pooled.info.server_version >= 150000
    # In 14 a dump spells out the usual grants of a `public` that is not initdb's own.
    options = [] if modern else ["--no-privileges"]
    before = dump(server, db.url, *options)
    owns_public = db.user == "postgres" or modern
    everything = (
        "drop schema public cascade; create schema public" if owns_public else "drop table notes, replies"
    )
    for work in (everything, "alter table notes rename to x", "insert into notes default values"):
        with turn(db):
            pooled.execute(work)
        assert pooled.execute("table notes").fetchall() == SEEDED
    assert dump(server, db.url, *options) == before


@pytest.mark.parametrize("db", ["superuser"], indirect=True)
def test_a_pools_temporary_table_is_dropped_under_it(db, pooled):
    with turn(db):
        pooled.execute("create temp table notes (); insert into notes default values")
    assert pooled.execute("table notes").fetchall() == SEEDED


@pytest.mark.slow
def test_an_awkward_schema_is_rebuilt_in_place(tmp_path, server):
    awkward = (
        Path(__file__)
        .with_name("awkward.sql")
        .read_text("utf-8")
        .removesuffix("insert into animals values ('owl');\n")
    )
    with Leases(tmp_path, server) as leases:
        db = leases.open(awkward)
        before = dump(server, db.url)
        with outsider(db) as pooled:
            for work in (
                "drop table accounts cascade",
                "delete from payments; update many set n = 0 where id = 1",
            ):
                with turn(db):
                    pooled.execute(work)
        assert sorted(dump(server, db.url)) == sorted(before)


def test_a_transaction_that_only_read_is_left_open(db):
    with outsider(db, autocommit=False) as session:
        with turn(db):
            began = session.execute("select now() from notes").fetchone()
        for _ in range(2):
            with turn(db):
                db.execute("insert into notes default values")
            assert session.execute("select now() from notes").fetchall() == [began]


def test_a_session_that_read_a_tests_table_stays_usable(db):
    with outsider(db, autocommit=False) as session:
        with turn(db):
            db.execute("create table extra ()")
            session.execute("table extra")
        assert session.execute("select to_regclass('extra')").fetchone() == (None,)


def test_a_transaction_from_before_the_test_is_left_and_undone_when_it_commits(db):
    session = db.connect()
    session.execute("insert into notes (text) values ('pending')")
    with wide(db):
        for _ in range(2):
            with turn(db):
                db.execute("insert into replies values (null)")
                session.execute("insert into notes default values")
        # Only a superuser's connection can show seamkit what it has written.
        is_undone = session.info.parameter_status("is_superuser") == "on"
        assert session.execute("select count(*) from notes").fetchone() == (2 if is_undone else 4,)
        with turn(db):
            session.execute("update notes set text = 'late'")
            session.commit()
        assert (notes(db), db.count("replies")) == (SEEDED, 0)
    assert session.closed


def test_a_fixtures_advisory_lock_is_its_own(db, pooled):
    pooled.execute("select pg_advisory_lock(5)")
    with wide(db):
        with turn(db):
            assert db.rows("select pg_try_advisory_lock(5)") == [(False,)]
        assert pooled.execute("select pg_advisory_unlock(5)").fetchone() == (True,)


def test_a_fixtures_rows_are_not_blamed_on_a_test_under_rollback(leases):
    db = leases.open(SCHEMA, isolation="rollback")
    with turn(db):
        db.execute("insert into notes (text) values ('fixture')")
        assert db.checkpoint()
        db.execute("delete from notes")
    assert len(notes(db)) == 2
    with turn(db):
        db.drop_checkpoint()
    assert notes(db) == SEEDED


@pytest.mark.soak
@pytest.mark.timeout(1800)
def test_random_fixtures_and_tests_leave_the_dump_of_the_latest_checkpoint(tmp_path, server):
    reset_tests = runpy.run_path(str(Path(__file__).with_name("test_reset.py")))
    # After a clone a checkpoint's view can only be refreshed, so it would differ if it was stale.
    schema = re.sub(
        r"(?s)create materialized view.*", "", Path(__file__).with_name("awkward.sql").read_text("utf-8")
    )
    works = [*reset_tests["CHEAP"].values(), *list(reset_tests["COSTLY"].values())[:10]]
    chance = random.Random(0)
    with Leases(tmp_path, server) as leases:
        db = leases.open(schema)

        def work():
            with outsider(db) as connection:
                for statement in chance.sample(works, 3):
                    with suppress(psycopg.Error):
                        connection.execute(statement)

        dumps = [sorted(dump(server, db.url))]
        for step in chance.choices(["test", "fixture begins", "fixture ends"], [4, 1, 1], k=120):
            if step == "fixture begins":
                work()
                assert db.checkpoint()
                dumps.append(sorted(dump(server, db.url)))
                continue
            with turn(db, isolation=chance.choices(["reset", "clone"], [6, 1])[0]):
                work()
                if step == "fixture ends" and len(dumps) > 1:
                    db.drop_checkpoint()
                    dumps.pop()
            assert sorted(dump(server, db.url)) == dumps[-1]
