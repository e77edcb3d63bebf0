"""Runs that share a server harm neither each other nor its user's databases."""

import json
import os
import signal
from contextlib import closing
from dataclasses import replace

import psycopg
import pytest

from seamkit import eventually
from seamkit.core.errors import RuleViolation, SeamkitError
from seamkit.services.postgres.admin import UNMARKED, Address, Admin, owner_lock
from seamkit.spi import Owner, TestInfo
from support.bridge import bridge
from support.postgres import databases, dump, identity, outsider, turn, wide
from support.project import UserProject

SCHEMA = "create table notes (id serial primary key, text text); insert into notes (text) values ('seeded')"
LONG_AGO = json.dumps({"seamkit_dated": 1, "used": 1000.0})


@pytest.fixture
def seen(as_role):
    """As a role of its own, which can reap nothing of other tests'."""
    return as_role("createdb")


@pytest.fixture
def maker(seen):
    with closing(Admin(Address.of(seen))) as made:
        yield made


def test_only_the_databases_of_dead_owners_are_reaped(leases, seen, maker, admin):
    def make(owner, name=None, mark=None):
        maker.create(name or owner.name("db"), "template0", mark or owner.mark())
        return name or owner.name("db")

    def dead(**changes):
        return replace(Owner.current(), started=-1.0, **changes)

    alive_here = make(Owner.current())
    alive_elsewhere = make(dead(host="elsewhere"))
    maker.hold(owner_lock(alive_elsewhere))
    not_marked = make(dead(), mark="my own notes")
    renamed = make(dead(), name=f"seamkit_mine_{Owner.current().run}")
    half_made = dead().name("db")
    maker.connection.execute(f"create database {half_made} connection limit {UNMARKED}")
    # A mark that is already on users' servers.
    mark = '{"seamkit":1,"run":"01020304","worker":"0a0b0c","host":"gone","pid":1,"started":1.0}'
    doomed = [make(dead()), make(dead(host="elsewhere")), half_made, make(Owner.from_mark(mark), mark=mark)]

    expected = sorted(f"database {name}" for name in doomed)
    assert sorted(leases.service().reap(seen, dry_run=True)) == expected
    assert set(doomed) <= databases(admin)
    assert sorted(leases.service().reap(seen)) == expected
    assert not set(doomed) & databases(admin)
    assert {alive_here, alive_elsewhere, not_marked, renamed} <= databases(admin)


def test_a_live_lease_from_another_machine_is_kept_by_its_lock(leases, seen):
    other_url = replace(seen, variables={"URL": seen.url.removesuffix("postgres") + "template1"})
    db = leases.open(server=other_url, owner=replace(Owner.current(), host="elsewhere"))
    assert leases.service().reap(seen) == []
    assert db.rows("select 1") == [(1,)]


def test_old_templates_are_pruned_unless_in_use(leases, seen, maker, admin):
    db = leases.open(SCHEMA, server=seen)
    query = "select datname from pg_database where datdba = %s::regrole and datname ^@ 'seamkit_template_'"
    [(template,)] = admin.execute(query, [db.user])
    maker.mark(template, LONG_AGO)
    assert leases.service().reap(seen) == []
    leases.close(db)
    eventually(lambda: leases.service().reap(seen) == [f"database {template}"], timeout=30)


def test_only_so_many_templates_are_kept(leases, seen, maker, monkeypatch):
    monkeypatch.setattr("seamkit.services.postgres.server.ownership.MOST_TEMPLATES", 1)
    names = [f"seamkit_template_{maker.address.user}_{age}" for age in (1, 2)]
    for age, name in enumerate(names):
        maker.create(name, "template0", json.dumps({"seamkit_dated": 1, "used": 1e12 - age}))
    assert leases.service().reap(seen) == [f"database {names[1]}"]


def test_a_template_that_lost_its_mark_is_neither_used_nor_dropped(leases, seen, maker, admin):
    leases.close(leases.open(server=seen))
    [(template,)] = admin.execute(
        "select datname from pg_database where datdba = %s::regrole", [maker.address.user]
    )
    maker.mark(template, "mine now")
    with pytest.raises(SeamkitError, match=r"INTEGRATION\.POSTGRES\.NAME_TAKEN"):
        leases.open(server=seen)
    assert leases.service().reap(seen) == []


@pytest.mark.parametrize("isolation", ["reset", "rollback"])
def test_keep_sets_the_database_aside_until_it_is_old(leases, seen, maker, isolation):
    db = leases.open(SCHEMA, server=seen)
    with turn(db, isolation=isolation):
        db.execute("update notes set text = 'failed'")
        url = db.keep().removeprefix("psql ").strip("'")
    assert db.rows("select text from notes") == [("seeded",)]
    leases.close(db)
    assert leases.service().reap(seen) == []
    with psycopg.connect(url) as kept:
        assert kept.execute("select text from notes").fetchall() == [("failed",)]
        name = kept.info.dbname
    maker.mark(name, LONG_AGO)
    assert leases.service().reap(seen) == [f"database {name}"]


@pytest.mark.slow
def test_on_a_warm_stack_a_clean_database_passes_to_the_next_run(leases, server):
    warm, seen = replace(server, shared=True), set()
    for work in ["update notes set text = ''", "insert into notes default values"] * 2:
        db = leases.open(f"{SCHEMA} -- warm", server=warm)
        assert db.rows("table notes") == [(1, "seeded")]
        seen.add(identity(db))
        db.execute(work)  # With no reset after it, as under `seamkit run`.
        leases.close(db)
    assert len(seen) == 1

    db, beside = (leases.open(f"{SCHEMA} -- warm", server=warm) for _ in range(2))
    assert identity(beside) not in seen
    db.execute("drop table notes")
    leases.close(db)
    assert leases.open(f"{SCHEMA} -- warm", server=warm).rows("table notes") == [(1, "seeded")]


def test_the_urls_other_parts_carry_over_but_never_its_database(leases, bridged):
    url = bridged.url.replace("postgresql:", "postgresql+psycopg:") + "?dbname=postgres&application_name=mine"
    db = leases.open(server=replace(bridged, variables={"URL": url}))
    assert db.rows("select current_database(), current_setting('application_name')") == [
        (db.database, "mine")
    ]
    assert db.database.startswith("seamkit_")


def test_what_a_test_leaves_on_a_shared_server_fails_it_by_name(leases, own_server):
    with own_server() as beside:
        db = leases.open(SCHEMA, server=beside.server)
        with turn(db):
            db.execute("create role brief")
            db.execute("drop role brief")
            beside.execute("create role theirs")
        for work, named in [
            ("create role acme", "the role acme was made"),
            ("create database acme", "the database acme was made"),
            ("alter role theirs set work_mem = 99", "the role theirs was changed"),
            ("alter system set work_mem = 99", "the server setting work_mem was made"),
        ]:
            with pytest.raises(RuleViolation, match=f"(?s)LEFT_ON_SERVER: test_inner .*{named}"), turn(db):
                db.execute(work)
        assert db.rows("select to_regrole('acme')") == [(None,)]

        db.execute("create database mine")
        with outsider(db, dbname="mine") as inside:
            inside.execute("create table t (n int)")
            assert (db.activity(), db.checkpoint()) == ("written", True)
            with turn(db):
                inside.execute("insert into t values (1)")
            assert inside.execute("table t").fetchall() == []
        with turn(db):
            db.execute("drop database mine")
            db.drop_checkpoint()

        with turn(db), outsider(db, dbname="postgres") as unattributed:
            unattributed.execute("create role nobodys")
        beside.close, close_beside = (lambda: None), beside.close
        close_beside()
        with pytest.raises(RuleViolation, match=r"(?s)a test of this run .*the role nobodys was made"):
            leases.close(db)


def test_a_shared_server_that_one_worker_has_alone_is_put_back(own_server):
    with own_server() as db:
        db.execute("create role fixtures")
        with wide(db):
            for _ in range(2):
                with turn(db):
                    db.execute("create role acme; drop role fixtures")
                    db.execute("create database acme")
        assert db.rows("select to_regrole('acme'), to_regrole('fixtures')") == [(None, None)]


@pytest.mark.slow
def test_rows_in_another_database_are_put_back_or_fail_the_test(leases, own_server):
    steps = {"sql": "create database reports"}
    with own_server(migrations=steps) as alone:
        for _ in range(2):
            with turn(alone), outsider(alone, dbname="reports") as inside:
                inside.execute("create table t as select 1 as n")

        db = leases.open(server=alone.server)  # As one of several workers, whose others have ended.
        alone.close, close_alone = (lambda: None), alone.close
        close_alone()
        for name in ("reports", "postgres"):
            with outsider(db, dbname=name) as inside:
                db.begin(TestInfo("a fixture", ""))
                inside.execute("create table t (n int)")
                assert (db.activity(), db.checkpoint()) == ("written", True)
                with turn(db):
                    inside.execute("insert into t values (2); delete from t")
                changed = f"(?s)LEFT_ON_SERVER: test_inner .*the table t in the database {name} was changed"
                with pytest.raises(RuleViolation, match=changed), turn(db):
                    inside.execute("insert into t values (2)")
        leases.close(db)


CHECKOUT = """
    import os, pathlib, pytest
    from seamkit import eventually

    @pytest.mark.parametrize("number", range(20))
    def test_alone(db, number):
        assert db.rows("select tablename from pg_tables where schemaname = 'public'") == [("{table}",)]
        assert db.rows("insert into {table} default values returning id") == [(2,)]
        pathlib.Path(os.environ["FLAGS"], os.environ["NAME"] + db.database).touch()
        eventually(pathlib.Path(os.environ["FLAGS"], "go").exists, timeout=200)
        if number % 10 == 9:
            db.execute("create table extra ()")
"""


@pytest.mark.slow
def test_four_runs_share_a_server_and_one_is_killed(tmp_path, server, admin, request):
    name = f"precious_{Owner.current().run}"
    admin.execute(f"create database {name}")
    url = Address.of(server).at(name).url
    with psycopg.connect(url) as connection:
        connection.execute(SCHEMA)
    before = dump(server, url)
    flags = tmp_path / "flags"
    flags.mkdir()
    env = bridge("db", replace(server, variables={"URL": url})) | {"FLAGS": flags}
    checkouts = {table: UserProject(tmp_path / table) for table in ("left_table", "right_table")}
    for table, checkout in checkouts.items():
        request.addfinalizer(checkout.end_children)
        checkout.configure('[tool.seamkit.services.db]\ntype = "postgres"\nmigrations = "m"')
        checkout.write("m/1.sql", f"create table {table} (id serial); insert into {table} default values")
        checkout.write("test_it.py", CHECKOUT.format(table=table))

    victim, *others = [
        checkout.spawn(checkout.pytest_command("-n", "2"), env=env | {"NAME": number})
        for number, checkout in enumerate([*checkouts.values()] * 2)
    ]
    eventually(lambda: len(list(flags.iterdir())) == 8, timeout=200)
    leased = {flag.name[1:] for flag in flags.iterdir()}
    abandoned = {flag.name[1:] for flag in flags.glob("0*")}
    os.killpg(victim.pid, signal.SIGKILL)
    victim.wait()

    def reaped():
        checkout.cli("reap", env=env)
        return leased & databases(admin) == leased - abandoned

    eventually(reaped, timeout=60)
    (flags / "go").touch()
    for run in others:
        output = run.communicate()[0]
        assert run.returncode == 0 and "20 passed" in output, output
    assert not [each for each in databases(admin) if each.startswith(tuple(leased))]
    assert dump(server, url) == before
