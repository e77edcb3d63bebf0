"""What migrations made comes back on a new server without running them."""

import os
import subprocess
import sys
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import psycopg
import pytest

from seamkit.config.project import Project
from seamkit.config.settings import Settings
from seamkit.core.errors import SeamkitError
from seamkit.runtime.run import Run
from seamkit.spi import Owner
from support.postgres import Leases, dump

COUNT = {"command": [sys.executable, "-c", "open('builds', 'a').write('x')"], "inputs": ["schema.sql"]}
SERVER_WIDE = """
    create role reader login password 'secret'; alter role reader set work_mem = '9MB';
    grant pg_monitor to reader; grant create on database shop to reader;
    alter database shop set app.mode = 'x, y'; alter role shop set app.who = 'me';
    create database other;
    create function positive(n int) returns bool immutable language plpgsql as 'begin return own(n); end';
    create function own(n int) returns bool immutable language sql as 'select n > 0';
    create table checked (n int check (positive(n)), s text);
    insert into checked values (1, e'a\\r\\n\\\\.\\né');
    \\connect other
    create table elsewhere as select 7;
    \\connect template1
    create extension hstore;
"""


@pytest.fixture
def cold(tmp_path):
    """`with cold(...) as (lease, run)` is a run on a new server, with a folder of templates of its own."""
    cache = tmp_path / "cache"
    cache.mkdir()

    @contextmanager
    def run(top=None, **config):
        table = {"provider": "native", "template_cache": True, **(top or {})}
        project = Project.from_table(tmp_path, {**table, "services": {"db": {"type": "postgres", **config}}})
        with pytest.MonkeyPatch.context() as patch, closing(Run(project)) as started:
            started.server("db")  # The programs come from the usual folder.
            patch.setattr(Settings, "cache", cache)
            yield started.lease("db"), started

    return run


def builds(root):
    return len((root / "builds").read_text())


def test_a_new_server_gets_the_same_database_roles_and_settings(cold, tmp_path):
    awkward = Path(__file__).with_name("awkward.sql").read_text("utf-8")
    (tmp_path / "schema.sql").write_text(awkward + SERVER_WIDE, "utf-8")
    login = {"server": "dedicated", "database": "shop", "user": "shop"}
    seed = {"sql": "create table seeded as select now() as at"}
    seen, times = [], set()
    for _ in range(2):
        with cold(migrations=["schema.sql", COUNT], seed=seed, **login) as (db, run):
            assert db.rows("select current_setting('app.who')") == [("me",)]
            with psycopg.connect(db.url, dbname="other", user="reader", password="secret") as reader:
                assert reader.execute("show work_mem").fetchall() == [("9MB",)]
                assert reader.execute("select pg_has_role('pg_monitor', 'member')").fetchall() == [(True,)]
            with psycopg.connect(db.url, dbname="other") as other:
                assert other.execute("table elsewhere").fetchall() == [(7,)]
            with psycopg.connect(db.url, dbname="template1") as other:
                other.execute("select 'a=>1'::hstore")
            times |= set(db.rows("table seeded"))
            seen.append(dump(run.server("db"), db.url, "--no-comments", "--exclude-table=seeded"))
    assert builds(tmp_path) == 1
    assert seen[0] == seen[1]
    assert len(times) == 2


@pytest.mark.parametrize("superuser", [True, False])
@pytest.mark.slow
def test_an_extension_keeps_its_owner(cold, tmp_path, superuser):
    (tmp_path / "schema.sql").write_text('create extension "uuid-ossp"; create extension file_fdw')
    owners = "select extowner::regrole::text from pg_extension where extname <> 'plpgsql'"
    for _ in range(2):
        with cold(migrations=["schema.sql", COUNT], server="dedicated", user="shop", superuser=superuser) as (
            db,
            _,
        ):
            assert db.rows(owners) == [("shop",), ("shop",)]
            assert db.rows("select current_setting('is_superuser')::bool") == [(superuser,)]
    assert builds(tmp_path) == 1


@pytest.mark.slow
def test_rows_that_a_dump_leaves_out_of_an_extensions_table_are_migrated_again(cold, tmp_path):
    change = "update spatial_ref_sys set auth_name = 'ours' where srid = 4326"
    steps = [{"sql": f"create extension postgis; {change}"}]
    for _ in range(2):
        with cold(version="17", extensions=["postgis", "vector"], migrations=steps) as (db, _):
            assert db.count("spatial_ref_sys", {"auth_name": "ours"}) == 1


@pytest.mark.slow
def test_a_change_of_input_or_setting_and_the_flag_each_migrate_again(cold, tmp_path):
    def builds_after(sql="create table t ()", top=None, **config):
        (tmp_path / "schema.sql").write_text(sql)
        with cold(top, migrations=["schema.sql", COUNT], **config) as (db, _):
            assert db.count("t") == 0
        return builds(tmp_path)

    assert [builds_after(), builds_after()] == [1, 1]
    assert builds_after("create table t (n int)") == 2
    assert builds_after(settings={"work_mem": "9MB"}) == 3
    assert builds_after(top={"rebuild_templates": True}) == 4
    assert builds_after(template_cache=False) == 5


@pytest.mark.parametrize(
    "sql",
    [
        "alter system set work_mem = '9MB'; create table t ()",
        "create table t (); alter text search configuration english drop mapping for word",
        "create table t (n int primary key references t); alter table t disable trigger all",
        "create table t (); select pg_replication_origin_create('elsewhere')",
        "create table t (); create function information_schema.f() returns int language sql as 'select 1'",
        "create function f() returns bool immutable language sql as 'select true';"
        " create table t (n int check (f())); insert into t values (1); create role made;"
        " create or replace function f() returns bool immutable language sql as 'select false'",
    ],
)
@pytest.mark.slow
def test_what_a_dump_cannot_bring_back_is_migrated_again(cold, tmp_path, sql):
    (tmp_path / "schema.sql").write_text(sql)
    for _ in range(2):
        with cold(migrations=["schema.sql", COUNT]) as (db, run):
            db.rows("table t")
    assert builds(tmp_path) == 2
    assert "cannot be stored" in str(run.stack.notices)


@pytest.mark.slow
def test_a_new_password_for_the_services_own_role_is_migrated_again(cold, tmp_path):
    (tmp_path / "schema.sql").write_text("alter role postgres password 'chosen'")
    for _ in range(2):
        with (
            cold(migrations="schema.sql", server="dedicated", user="shop") as (db, _),
            psycopg.connect(db.url, user="postgres", password="chosen") as connection,
        ):
            assert connection.info.user == "postgres"


@pytest.mark.slow
def test_workers_with_dedicated_servers_migrate_once(tmp_path):
    (tmp_path / "pyproject.toml").write_text("""
        [tool.seamkit]
        provider = "native"
        [tool.seamkit.services.postgres]
        server = "dedicated"
        superuser = false
        migrations = [
            { sql = "create extension file_fdw; create role reader; create table t ()" },
            { command = "sh -c 'printf x >>builds'" },
        ]
    """)
    (tmp_path / "test_it.py").write_text(
        "def test_it(postgres):\n"
        "    assert postgres.count('t') == 0\n"
        "    assert postgres.count('pg_roles', {'rolname': 'reader'}) == 1\n"
        "    assert postgres.rows('show is_superuser') == [('off',)]\n"
    )
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    command = [sys.executable, "-m", "pytest", "-q", "-n2", "--dist=each"]
    done = subprocess.run(command, cwd=tmp_path, env=env, text=True, capture_output=True, check=False)
    assert "2 passed" in done.stdout, done.stdout + done.stderr
    assert builds(tmp_path) == 1


@pytest.fixture
def warm(tmp_path):
    """A server that outlives its runs, as after `seamkit up`."""
    table = {"provider": "native", "services": {"db": {"type": "postgres"}}}
    run = Run(Project.from_table(tmp_path, table))
    with closing(run), Leases(tmp_path, replace(run.server("db"), shared=True)) as leases:
        yield leases


@pytest.mark.slow
def test_on_a_warm_stack_migrations_find_their_roles_gone_as_on_a_cold_one(warm):
    def create(options):
        code = f"import psycopg; psycopg.connect(autocommit=True).execute('create role r {options}')"
        return [{"command": [sys.executable, "-c", code]}, {"sql": "create table t (); grant all on t to r"}]

    may_log_in = "select rolcanlogin from pg_roles where rolname = 'r'"
    with pytest.raises(SeamkitError, match="MIGRATION_FAILED"):
        # `seamkit up` builds before the server counts as shared.
        warm.open(migrations=[*create(""), {"sql": "fail"}], server=replace(warm.server, shared=False))
    for options, expected in (("login", True), ("", False), ("login", True)):
        db = warm.open(migrations=create(options))
        assert db.rows(may_log_in) == [(expected,)]
        warm.close(db)
    in_use = warm.open(migrations=create("login"))
    assert warm.open("create role r; create table other ()").count("other") == 0
    assert in_use.count("t") == 0


def test_the_flag_rebuilds_a_standing_template_once_in_a_run(warm, monkeypatch):
    warm.write("schema.sql", "create table t as select random()")
    first = warm.open(migrations="schema.sql")
    old = first.rows("table t")
    warm.close(first)
    monkeypatch.setenv("SEAMKIT_REBUILD_TEMPLATES", "1")
    worker = Owner.current()
    workers = [worker, replace(worker, worker="abcd")]
    one, other = (warm.open(migrations="schema.sql", owner=each).rows("table t") for each in workers)
    assert one == other != old
