"""Migrations and seeds, and when a template is built."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from seamkit.core.errors import ConfigError, SeamkitError
from seamkit.services.postgres.template import sqlscript
from seamkit.sql.layouts import read_scripts
from seamkit.sql.template import GateWatch
from support.postgres import Leases, databases, dump, program, turn

COUNTED = """
import os, psycopg

def migrate(url):
    assert url == os.environ["DATABASE_URL"] == os.environ["APP_URL"]
    with open({log!r}, "a") as log, psycopg.connect(url) as connection:
        log.write("built\\n")
        connection.execute("create table {table} ()")
"""


@pytest.mark.parametrize(
    ("ordered", "left_out"),
    [
        (
            [
                "V1__a.sql",
                "V3__b.sql",
                "V3.2__c.sql",
                "V3_9__d.sql",
                "V3.10__e.sql",
                "V10__f.sql",
                "R__v.sql",
            ],
            ["U3__b.sql"],
        ),
        (
            ["2_a.up.sql", "10_b.up.sql", "11_scale_down.SQL"],
            ["2_a.down.sql", "10_b.rollback.sql", "._2_a.up.sql", "x.md"],
        ),
        (["1_a_up.sql", "002.do.b.sql"], ["1_a_down.sql", "002.undo.b.sql"]),
        (["9_a/up.sql", "10_b/migration.sql", "step2.sql", "step10.sql"], ["9_a/down.sql"]),
    ],
)
def test_files_run_in_natural_order_without_their_undo_files(leases, ordered, left_out):
    for name in [*ordered, *left_out]:
        leases.write(f"m/{name}", "")
    assert [script.name for script in read_scripts(leases.root / "m", leases.root / "m")] == ordered


@pytest.mark.parametrize(
    "statement",
    [
        "select ';', 'it''s;', E'\\';', '\\', \"a;\"\";b\";",
        "select /* ; /* nested ; */ ; */ 1 -- ; '\n;",
        "do $a$ begin perform $$;$$; end $a$;",
        "select a$b$c, $1;",
        "create function f() returns int begin atomic select case when true then 1 end; select 2; end;",
        "create rule r as on insert to t do (select 1; select 2);",
    ],
)
def test_a_semicolon_inside_a_statement_does_not_end_it(statement):
    first, second = sqlscript.split(f"-- head\n;\n{statement}\nselect 2")
    assert (first.line, first.text) == (3, statement)
    assert (second.line, second.text) == (4 + statement.count("\n"), "select 2")


def test_files_as_migration_tools_and_editors_write_them(leases):
    leases.write("m/1.sql", "\ufeffcreate type e as enum ('a');\r\ncreate table t (n int, v e, s text);\r\n")
    leases.write(
        "m/2.sql",
        "create index concurrently i on t (n);\nalter type e add value 'b';\n"
        "insert into t values (1, 'b', 'é')",
    )
    leases.write(
        "m/3.sql", "-- migrate:up\nlock table t;\ninsert into t values (2);\n-- migrate:down\ndrop table t;"
    )
    leases.write("m/4.sql", "begin;\ninsert into t values (3);\ncommit;\n-- the end")
    leases.write("m/5.sql", "")
    leases.write("seed.sql", "copy t (n, s) from stdin;\r\n4\ta;'\r\n\\.\r\ninsert into t values (5);")
    db = leases.open(migrations="m", seed="seed.sql")
    assert db.rows("select n, s from t") == [(1, "é"), (2, None), (3, None), (4, "a;'"), (5, None)]


def test_a_carriage_return_in_a_literal_is_kept_whatever_ends_the_lines(leases):
    for number, end in enumerate(["\n", "\r\n", "\r"]):
        text = "a\rb" if end == "\r" else "a\r\nb"
        lines = ["-- Up", f"create table t{number} as select '{text}', $${text}$$ s;", "-- Down", "fail;"]
        leases.write(f"m/{number}.sql", end.join(lines))
    rows = leases.open(migrations="m").rows("table t0 union all table t1 union all table t2")
    assert rows == [("a\r\nb", "a\r\nb"), ("a\r\nb", "a\r\nb"), ("a\rb", "a\rb")]


def test_pg_dump_output_is_a_migration_and_shows_nothing_of_seamkit(leases, server, request):
    first = leases.open(request.path.with_name("awkward.sql").read_text("utf-8"))
    output = subprocess.check_output([program(server, "pg_dump"), first.url])
    assert b"seamkit" not in output
    leases.write("m/1_dump.sql", output)
    leases.write("m/2_more.sql", "select from accounts")  # The dump has emptied search_path.
    second = leases.open(migrations="m")
    renamed = [
        line.replace(second.database, first.database) for line in dump(server, second.url, "--no-comments")
    ]
    differing = set(renamed) ^ set(dump(server, first.url, "--no-comments"))
    assert differing == {"stale: [(2,)]", "stale: [(3,)]"}  # A restore refreshes views.


def test_for_the_gate_the_server_notes_what_each_file_changes_and_nothing_of_that_stays(
    leases, server, admin, request, monkeypatch
):
    admin.execute("create database somebodys")  # So that programs get a restricted login.
    request.addfinalizer(lambda: admin.execute("drop database somebodys"))
    watch = GateWatch(leases.root, lambda: ["fill.py"])
    monkeypatch.setattr(GateWatch, "current", watch)
    leases.write(
        "m/1.sql", "create table a (n int) partition by list (n); create table b (); create table c ()"
    )
    leases.write("m/2.sql", "create table a1 partition of a default; comment on table b is 'no change'")
    leases.write(
        "m/3.sql", "create index concurrently i on a1 (n); alter table c rename to d; create table e ()"
    )
    leases.write("m/4.sql", "drop index concurrently i; drop table e; create temp table f ()")
    program = "import psycopg\nwith psycopg.connect() as db: db.execute('truncate b; create table g ()')"
    leases.write("fill.py", program)
    db = leases.open(migrations=["m", {"command": "fill.py"}], trust_bridge=False)
    assert db.user.startswith("seamkit_login_")
    changed = {path: names for path, names in watch.records[server.key].tables.items() if names}
    assert changed == {
        "m/1.sql": ["a", "b", "d"],
        "m/2.sql": ["a"],
        "m/3.sql": ["a", "d"],
        "m/4.sql": ["a"],
        "fill.py": ["b", "g"],
    }
    assert db.rows("select from pg_trigger where tgname = 'seamkit_migrated'") == []
    awkward = request.path.with_name("awkward.sql").read_text("utf-8")
    assert leases.open(awkward).rows("select to_regclass('information_schema.seamkit_migrated')") == [(None,)]


def test_alembic_finds_no_difference(leases):
    import sqlalchemy as sa
    from alembic.autogenerate import compare_metadata
    from alembic.migration import MigrationContext

    db = leases.open("create table t (id serial primary key); insert into t default values")
    models = sa.MetaData()
    sa.Table("t", models, sa.Column("id", sa.Integer, primary_key=True))
    with turn(db), sa.create_engine("postgresql+psycopg://", creator=db.connect).connect() as connection:
        context = MigrationContext.configure(connection, opts={"include_schemas": True})
        assert compare_metadata(context, models) == []
        assert db.rows("table information_schema.triggers") == []


def test_what_migrations_set_on_the_database_reaches_every_clone(leases):
    db = leases.open("""
        do $$ begin
            execute format('alter database %I set search_path = "a b", public', current_database());
            execute format('alter database %I set app.mode = ''x, y''', current_database());
            execute format('grant create on database %I to pg_monitor', current_database());
        end $$""")
    query = """select current_setting('search_path'), current_setting('app.mode'),
               has_database_privilege('pg_monitor', current_database(), 'create')"""
    for _ in range(3):
        with turn(db, isolation="clone"):
            assert db.rows(query) == [('"a b", public', "x, y", True)]


def test_a_connection_that_the_migrator_leaves_open_does_not_block_cloning(leases):
    leases.write("leave.py", """
import os, psycopg, signal, sys
connection = psycopg.connect(sys.argv[1], autocommit=True)
connection.execute("create table t ()")
connection.pgconn.send_query(b"select pg_sleep(600)")
os._exit(0)
""")  # fmt: skip
    assert leases.open(migrations={"command": "leave.py {url}"}).rows("table t") == []


def test_a_template_is_built_once_for_each_set_of_inputs(tmp_path, bridged, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "postgresql://127.0.0.1:1/development")
    log = tmp_path / "builds"
    config = {"migrations": {"call": "schema:migrate"}, "export": {"APP_URL": "{url}"}}

    def tables_in(checkout, table):
        with Leases(tmp_path / checkout, bridged) as leases:
            leases.write("schema.py", COUNTED.format(log=str(log), table=table))
            return leases.open(**config).rows("select tablename from pg_tables where schemaname = 'public'")

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(tables_in, "abc", ["one"] * 3)) == [[("one",)]] * 3
    assert tables_in("a", "one") == [("one",)]
    assert log.read_text() == "built\n"
    assert tables_in("a", "two") == [("two",)]
    assert log.read_text() == "built\n" * 2


def test_inputs_say_which_files_rebuild_the_template(leases):
    command = [sys.executable, "-c", "open('builds', 'a').write('x')"]
    for path in ("schema/a.txt", "unrelated.py", "schema/b.txt"):
        leases.write(path, "")
        leases.open(migrations={"command": command, "inputs": ["schema"]})
    assert (leases.root / "builds").read_text() == "xx"


def test_a_real_alembic_project_migrates(leases):
    leases.write("alembic.ini", "[alembic]\nscript_location = alembic\n")
    leases.write("alembic/env.py", """
import os, sqlalchemy
from alembic import context
with sqlalchemy.create_engine(os.environ["APP_URL"]).begin() as connection:
    context.configure(connection=connection)
    context.run_migrations()
""")  # fmt: skip
    leases.write("alembic/versions/one.py", 'revision = "one"\ndown_revision = None\ndef upgrade(): pass\n')
    db = leases.open(
        migrations={"command": "alembic upgrade head", "inputs": ["alembic.ini", "alembic/**/*.py"]},
        export={"APP_URL": "postgresql+psycopg://{user}:{password}@{host}:{port}/{database}"},
    )
    assert db.rows("table alembic_version") == [("one",)]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (
            "select 1;\n\ncreate table t (\n  n int,\n  m nope\n);",
            r'm/2_bad\.sql:5\n.*type "nope" does not exist',
        ),
        ("create table t (n int);\ncopy t from stdin;\n1\nx\n\\.\n", r"2_bad\.sql:4\n.*invalid input syntax"),
        ("select 1;\nselect 'never ends;", r"2_bad\.sql:2\n.*unterminated quoted string"),
        ("select 1;\n/* never ends\nselect 2;", r"2_bad\.sql:2\n.*unterminated /\* comment"),
        *(
            pytest.param(
                f"-- Up\nselect 1;{opener * 100_000}", r"sql:2\n +unterminated /\* comment$", id=opener
            )
            for opener in ("/*", "/* ")
        ),
        ("\n\\connect production\n", r"2_bad\.sql:2\n.*\\connect is a psql command"),
        ("begin;\ncreate table t ();", "COMMIT is missing"),
        ("select 'é'".encode("latin-1"), "not UTF-8"),
        ("select 1".encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_a_failed_migration_names_the_file_and_line_and_leaves_nothing(leases, admin, content, expected):
    leases.write("m/2_bad.sql", content)
    before = databases(admin)
    with pytest.raises(SeamkitError, match=rf"(?s)INTEGRATION\.POSTGRES\.MIGRATION_FAILED.*{expected}"):
        leases.open(migrations="m")
    assert databases(admin) <= before


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (
            "sh -c 'echo no luck with $DATABASE_URL; exit 3'",
            r"exit status 3\n.*no luck with postgresql://postgres:\*\*\*@",
        ),
        ("no-such-program", "not found"),
        ("true && true", "No shell runs it"),
    ],
)
def test_a_failed_seed_command_gives_its_output(leases, command, expected):
    with pytest.raises(SeamkitError, match=rf"(?s)INTEGRATION\.POSTGRES\.SEED_FAILED.*{expected}"):
        leases.open(seed={"command": command})


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"migrations": "alembic upgrade head"}, r"no file or folder.*\n.*command ="),
        ({"migrations": "versions"}, "holds Python files"),
        ({"migrations": {"command": "true", "inputs": ["nope/*.py"]}}, "matches no file"),
        ({"migrations": {"command": "true", "call": "a:b"}}, "exactly one of"),
        ({"migrations": {"comand": "true"}}, "Did you mean 'command'"),
        ({"seed": {"call": "seeds.run"}}, "package.module:function"),
        ({"version": 13}, "cannot be '13'"),
    ],
)
def test_bad_settings_are_named(leases, config, expected):
    leases.write("versions/one.py", "")
    with pytest.raises(ConfigError, match=expected):
        leases.open(**config)


def test_a_role_without_createdb_is_told_so(leases, as_role):
    with pytest.raises(ConfigError, match=r"INTEGRATION\.POSTGRES\.PERMISSION_DENIED"):
        leases.open(server=as_role(""))


def test_a_sql_step_has_placeholders(leases):
    step = {"sql": "create table t as select ${n} as n, ${on} as b", "placeholders": {"n": 3, "on": True}}
    assert leases.open(migrations=step).rows("table t") == [(3, True)]


def test_flyways_callbacks_share_the_session_of_their_migration(leases):
    leases.write("m/beforeMigrate.sql", "create schema app; drop schema ${flyway:defaultSchema}")
    leases.write("m/beforeEachMigrate.sql", "set search_path = app")
    leases.write("m/V1__a.sql", "create table t as select '${flyway:user}' = current_user as same")
    assert leases.open(migrations="m").rows("table app.t") == [(True,)]


def test_liquibases_changesets_run_where_their_conditions_hold(leases):
    db = leases.open("""--liquibase formatted sql
--changeset a:1 dbms:postgresql
create table t (n int)
--rollback drop table t
--changeset a:2 dbms:oracle,h2
insert into t values (2)
--changeset a:3 endDelimiter:/
--preconditions onFail:MARK_RAN
--precondition-sql-check expectedResult:0 select count(*) from t
insert into t values (3)
/
--changeset a:4
--preconditions onFail:MARK_RAN
--precondition-sql-check expectedResult:0 select count(*) from t
insert into t values (4)
""")
    assert db.rows("table t") == [(3,)]


def test_a_migrator_is_told_that_seamkits_server_has_no_tls(leases, server, monkeypatch):
    monkeypatch.setenv("PGSSLMODE", "require")
    code = "import psycopg; psycopg.connect(autocommit=True).execute('create table t ()')"
    assert leases.open(server=server, migrations={"command": [sys.executable, "-c", code]}).count("t") == 0


def test_a_missing_extension_names_the_key_that_provides_it(leases, server):
    with pytest.raises(SeamkitError, match=r'Give the service extensions = \["postgis"\]'):
        leases.open("create extension postgis", server=server)


def test_a_command_imports_what_the_tests_can(leases, monkeypatch):
    leases.write("src/shop_models.py", "")
    leases.write("shop_settings.py", "")
    leases.write("bin/migrate.py", "import shop_models, shop_settings; open('ran', 'w')")
    monkeypatch.syspath_prepend(leases.root / "src")
    leases.open(migrations={"command": "python bin/migrate.py"})
    assert (leases.root / "ran").exists()
