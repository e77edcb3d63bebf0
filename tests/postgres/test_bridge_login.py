"""Whatever tests and programs send to a bridged server, its other databases and roles survive."""

import json
import secrets
from dataclasses import replace
from pathlib import Path

import psycopg
import pytest

from seamkit import eventually
from seamkit.core.errors import ConfigError, SeamkitError
from seamkit.services.postgres.admin import Address
from seamkit.spi import TestInfo
from support.postgres import Leases, databases, outsider, turn

SCHEMA = """
    create schema billing; create type size as enum ('small');
    create domain d as int; create extension citext;
    create table billing.bills (id serial primary key, size size); insert into billing.bills default values;
    create view bills as table billing.bills; create function one() returns int return 1;
    create table parts (n int) partition by list (n); create table part partition of parts default;
    select lo_create(7)
"""
PROGRAM = "import psycopg, sys\npsycopg.connect(sys.argv[1], autocommit=True).execute({!r})"
UNSAFE = r"(?s)INTEGRATION\.POSTGRES\.BRIDGE_UNSAFE.*"


@pytest.fixture(scope="module")
def shop(admin, server):
    """A developer's database and role, with a table that anyone may write."""
    name = f"shop_{secrets.token_hex(4)}"
    admin.execute(f"create role {name}")
    admin.execute(f"create database {name}")
    with psycopg.connect(Address.of(server).at(name).url) as connection:
        connection.execute("create table orders as select 1 as id; grant all on orders to public")
    yield name
    admin.execute(f"drop database {name}")
    admin.execute(f"drop role {name}")


def test_a_test_cannot_harm_the_rest_but_owns_what_was_migrated(leases, shop):
    role = f"reader_{secrets.token_hex(4)}"
    leases.write("schema.sql", f"{SCHEMA}; create role {role}; grant select on bills to {role}")
    leases.write("alter.py", PROGRAM.format("alter table billing.bills add note text"))
    db = leases.open(migrations=["schema.sql", {"command": "alter.py {url}"}], trust_bridge=False)
    with turn(db):
        for harm in (
            f"drop database {shop}",
            f"drop role {shop}",
            "alter role postgres password 'x'",
            "alter system set work_mem = 99",
            "set role postgres",
            "copy (select) to program 'true'",
        ):
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                db.execute(harm)
        with pytest.raises(psycopg.OperationalError, match="seamkit_keeps_tests_out"):
            outsider(db, dbname=shop)
    for _ in range(2):
        with turn(db):
            assert db.rows("insert into billing.bills (note) values ('a') returning id") == [(2,)]
            db.execute(f"set role {role}; table bills; reset role")
            db.execute(
                "drop schema billing cascade; drop table parts; drop function one; select lo_unlink(7)"
            )


def test_a_migration_program_cannot_drop_a_database(leases, shop, admin):
    leases.write("drop.py", PROGRAM.format(f"drop database {shop}"))
    with pytest.raises(SeamkitError, match=r"(?s)must be owner of database.*SQL step"):
        leases.open(migrations={"command": "drop.py {url}"}, trust_bridge=False)
    assert shop in databases(admin)


def test_a_role_that_may_create_roles_gets_a_restricted_login_too(leases, shop, as_role, admin):
    seen = as_role("createdb createrole")
    admin.execute(f"alter database {shop} owner to {Address.of(seen).user}")
    db = leases.open(SCHEMA, server=seen)
    for _ in range(2):
        with turn(db):
            assert db.rows("delete from bills returning id") == [(1,)]
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                db.execute(f"drop database {shop}")


def test_where_no_login_can_be_restricted_the_bridge_must_be_trusted(leases, shop, as_role):
    seen = as_role("createdb")
    with pytest.raises(ConfigError, match=f"{UNSAFE}the database {shop}.*lacks CREATEROLE.*trust_bridge"):
        leases.open(server=seen)
    assert "BRIDGE_UNSAFE" in repr(next(leases.service().check_bridge(seen, 1)))
    assert leases.open(server=seen, trust_bridge=True).user == Address.of(seen).user
    with pytest.raises(ConfigError, match=f"{UNSAFE}superuser = true"):
        leases.open(superuser=True, trust_bridge=False)


def test_an_empty_server_needs_nothing(leases, own_server):
    with own_server() as first:
        db = leases.open(server=replace(first.server, provider="bridge", shared=True), trust_bridge=False)
        assert db.rows("select current_user, current_setting('is_superuser')") == [("postgres", "on")]
        leases.close(db)


@pytest.mark.slow
def test_a_bridge_with_no_password_is_restricted_unless_it_refuses_the_login(tmp_path, own_server):
    def is_refused():
        try:
            psycopg.connect(first.url, user="nobody").close()
        except psycopg.OperationalError as error:
            return "pg_hba.conf" in str(error)

    def set_rules(*users):
        rules = [
            f"host all {user} all {'trust' if user == 'postgres' else 'scram-sha-256'}\n" for user in users
        ]
        Path(first.rows("show hba_file")[0][0]).write_text("".join(rules))
        first.execute("select pg_reload_conf()")

    with own_server(server="dedicated", user="postgres", password="") as first:
        first.execute("create database shop")
        seen = replace(first.server, provider="bridge", shared=True, variables={"URL": first.url})
        assert not Address.of(seen).password
        set_rules("postgres", "seamkit")
        eventually(is_refused, timeout=30)
        with Leases(tmp_path, seen, cache_dir=str(tmp_path / "cache")) as leases:
            with pytest.raises(ConfigError, match=f"{UNSAFE}the database shop.*pg_hba.conf"):
                leases.open(trust_bridge=False)
            set_rules("postgres", "all")
            eventually(lambda: not is_refused(), timeout=30)
            db, other = leases.open(trust_bridge=False), leases.open(trust_bridge=False)
            assert db.user.startswith("seamkit_login_")
            assert (other.user, other.password) == (db.user, db.password)
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                db.connect(autocommit=True).execute("drop database shop")
        # The password comes from this machine's secret, so that nobody else can work it out.
        with Leases(tmp_path, seen, cache_dir=str(tmp_path / "elsewhere")) as leases:
            assert leases.open(trust_bridge=False).password != db.password


def test_a_restricted_login_is_reaped_a_day_after_it_last_owned_a_database(leases, shop, as_role, admin):
    seen = as_role("createdb createrole")
    admin.execute(f"alter database {shop} owner to {Address.of(seen).user}")
    db = leases.open(server=seen)
    login, reap = db.user, leases.service().reap
    [(recent,)] = admin.execute("select shobj_description(%s::regrole, 'pg_authid')", [login])
    long_ago = json.dumps({"seamkit_dated": 1, "used": 1000.0})

    def reaped_with(mark, *, dry_run=False):
        admin.execute(f"comment on role {login} is '{mark}'")
        return f"role {login}" in reap(seen, dry_run=dry_run)

    assert not reaped_with(long_ago)
    leases.close(db)
    owned = admin.execute("select datname from pg_database where datdba = %s::regrole", [login])
    for (name,) in owned.fetchall():
        admin.execute(f"alter database {name} is_template false")
        admin.execute(f"drop database {name}")
    assert not reaped_with(recent)
    assert not reaped_with("my own notes")
    assert reaped_with(long_ago, dry_run=True)
    assert reaped_with(long_ago)
    assert not admin.execute("select from pg_roles where rolname = %s", [login]).rowcount


def test_a_bridge_tells_which_tables_the_application_used(leases):
    db = leases.open("create table seen (); create table written (n int); create table unused ()")
    db.begin(TestInfo("test_inner", "correlation", measured=True))
    with outsider(db) as pooled:
        pooled.execute("insert into written values (1)")
        pooled.execute("table seen")
        db.activity()
        touched = db.touched()
    if db.server.version.startswith("14."):  # Its statistics arrive late.
        assert touched is None
    else:
        assert {"seen", "written", "unused"} & touched == {"seen", "written"}
