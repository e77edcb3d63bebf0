"""A changed migration needs a passed test that touched its tables."""

import json

import pytest

from seamkit.gates.migrated import MigratedTables, changed_tables, sql_in
from support.bridge import bridge
from support.gates import Repository

CONFIG = """
[tool.seamkit]

[tool.seamkit.services.ledger]
type = "postgres"
migrations = "migrations"

[[tool.seamkit.seams]]
paths = ["migrations"]
service = "ledger"
risk = "high"
reason = "Money is recorded here"
"""


@pytest.fixture(autouse=True)
def _no_rehearsal(monkeypatch):
    """These tests edit applied migrations at will, and rehearsals have tests of their own."""
    rules = ("FAILS_ON_DATA", "DIVERGES", "BLOCKS_WRITES", "BREAKS_OLD_CODE")
    monkeypatch.setenv("SEAMKIT_GATE__DISABLE", json.dumps([f"ERR_MIGRATION_{rule}" for rule in rules]))


def tables(*texts, old=""):
    migrated = MigratedTables()
    for number, text in enumerate(texts):
        migrated.add(f"{number}.sql", old, sql_in("1.sql", text.encode()))
    return set().union(*migrated.by_file.values())


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ('\ufeffCREATE TABLE IF NOT EXISTS shop."Orders"(id int references other);\r\n', {"orders"}),
        ("alter table only a add b int; create unique index concurrently i on c (d)", {"a", "c"}),
        ("create index on a (b); create or replace view v as select * from c", {"a", "v"}),
        ("create trigger t after update of x on a for each row execute function f()", {"a"}),
        ("create table a_2024 partition of a default; update b set c = 'x; delete from d'", {"a", "b"}),
        ("alter table a rename to b; drop table if exists c, d", {"b"}),
        (
            "create temp table t (a int); insert into t values (1); insert into schema_migrations values (1)",
            set(),
        ),
        (
            "-- alter table a\n/* create table b */ create function f() as $$ begin; update c set d = 1 $$",
            set(),
        ),
        ("-- +goose Up\ncreate table a (b int);\n-- +goose Down\ndrop table a;", {"a"}),
        ("truncate a, shop.b restart identity", {"a", "b"}),
        ("DO $$ BEGIN IF NOT EXISTS (select from c) THEN alter table a add b int; END IF; END $$;", {"a"}),
        ("DEFINE FIELD name ON TABLE person TYPE string", {"person"}),
    ],
)
def test_the_tables_that_sql_changes(sql, expected):
    assert tables(sql) == expected


def test_only_new_statements_and_surviving_tables_count():
    assert tables("create table a (b int);\ncreate table c (d int);", old="create  table a (b int);") == {"c"}
    assert tables("create table a (b int); create table c (d int)", "drop table a") == {"c"}


@pytest.mark.parametrize(
    ("path", "old", "new", "seen", "expected"),
    [
        ("1.sql", "", "select f()", {"1.sql": {"a", "schema_migrations"}}, {"a"}),
        ("1.sql", "create table a ();", "create table b (id int references a)", {"1.sql": {"a", "b"}}, {"b"}),
        ("1.sql", "create table a ();\n", "create table a ();\nselect f()", {"1.sql": {"a", "b"}}, {"b"}),
        ("1.sql", "select 1;\n", "select 1;\ncall widen('a')", {"": {"a", "b"}}, {"a"}),
        ("1.sql", "", "create table a ()", {"": {"a", "b"}}, {"a"}),
        ("1.down.sql", "", "create table a ()", {"": {"a"}}, set()),
        ("1.py", "add('a')\n", "add('a')\nadd('b')\n", {"1.py": {"a", "b"}}, {"b"}),
        ("1.py", "add('a')\n", "add('a')\nadd(B)\n", {"1.py": {"a", "b"}}, {"a", "b"}),
        ("1.py", "", "UP = 'update a set n = 1'\ndef down(): add('b')\n", {"": {"a", "b"}}, {"a"}),
    ],
)
def test_the_text_only_chooses_among_the_tables_that_the_server_saw(path, old, new, seen, expected):
    old, new = old.encode(), new.encode()
    named = tables(sql_in(path, new), old=sql_in(path, old))
    assert changed_tables(path, old, new, named, seen) == expected


def repository(root, config, files, variables=None):
    shop = Repository(root, variables or {})
    shop.configure(config)
    for path, text in {
        ".gitignore": "__pycache__/\n.coverage*\n",
        "test_shop.py": reads("orders"),
        **files,
    }.items():
        shop.write(path, text)
    shop.begin()
    return shop


def reads(table):
    return f"def test_{table}(ledger):\n    assert ledger.count('{table}') == 0\n"


def untouched(path, names):
    message = f"this migration changes {names}, which no passed test that uses ledger touched"
    return f"ERR_PYRAMID_BY_HABIT_REJECTED {path} {message}"


@pytest.mark.slow
def test_a_test_of_another_table_does_not_do(tmp_path):
    start = "create table orders (id int); create table lines (id int); create index by_id on lines (id)"
    shop = repository(tmp_path, CONFIG, {"migrations/1_start.sql": start})
    shop.write("migrations/2_refunds.sql", "create table refunds (id int); alter table orders add paid bool;")
    shop.write("migrations/3_hidden.sql", "do $$ begin execute 'drop index ' || 'by_id'; end $$")
    shop.pytest().assert_outcomes(passed=1)
    assert shop.blockers()[0].startswith("ERR_GATE_COVERAGE_MISSING migrations/2_refunds.sql")
    shop.pytest("--seamkit-coverage").assert_outcomes(passed=1)
    assert shop.blockers() == [
        untouched("migrations/2_refunds.sql", "refunds"),
        untouched("migrations/3_hidden.sql", "lines"),
    ]
    shop.append("test_shop.py", reads("refunds") + reads("lines"))
    shop.pytest("--seamkit-coverage").assert_outcomes(passed=3)
    assert shop.blockers() == []


ALEMBIC_CONFIG = CONFIG.replace('= "migrations"', '= { command = "alembic upgrade head" }')
CREATES_TABLES = "for n in ('orders', 'invoices', 'notes', 'other'): op.execute(f'create table {n} (id int)')"
ALEMBIC_ENV = """
import asyncio, os
from alembic import context
from sqlalchemy.ext.asyncio import create_async_engine

def migrate(connection):
    context.configure(connection=connection)
    context.run_migrations()

async def main():
    url = os.environ["DATABASE_URL"].replace("postgresql:", "postgresql+asyncpg:")
    async with create_async_engine(url).begin() as connection:
        await connection.run_sync(migrate)

def offline():
    return 1

asyncio.run(main())
"""


def revision(number, body):
    earlier = str(number - 1) if number > 1 else None
    heading = f"from alembic import op\nrevision, down_revision = '{number}', {earlier!r}\n"
    return f"{heading}def upgrade():\n    {body}\n"


@pytest.mark.parametrize("bridged", [False, True])
@pytest.mark.slow
def test_alembic_is_judged_by_what_ran_and_changed_also_from_a_kept_template(tmp_path, servers, bridged):
    files = {
        "alembic.ini": f"[alembic]\nscript_location = migrations\n# {tmp_path}\n",
        "migrations/env.py": f"{ALEMBIC_ENV}open({str(tmp_path / 'builds')!r}, 'a').write('x')\n",
        "migrations/versions/1.py": revision(1, CREATES_TABLES),
    }
    shop = repository(
        tmp_path / "shop", ALEMBIC_CONFIG, files, bridge("ledger", servers("postgres")) if bridged else {}
    )
    shop.write("migrations/versions/2.py", revision(2, "op.drop_column('in' + 'voices', 'id')"))
    shop.write("migrations/versions/3.py", revision(3, "op.execute('delete from notes')"))
    shop.replace("migrations/env.py", "connection=connection", "connection=connection, compare_type=True")
    shop.pytest("--seamkit-coverage").assert_outcomes(passed=1)
    expected = [
        untouched("migrations/versions/2.py", "invoices"),
        untouched("migrations/versions/3.py", "notes"),
    ]
    assert shop.blockers() == expected
    shop.append("test_shop.py", reads("invoices"))
    shop.pytest("--seamkit-coverage").assert_outcomes(passed=2)
    assert shop.blockers() == expected[1:]
    assert (tmp_path / "builds").read_text() == "x"


@pytest.mark.slow
def test_on_mysql_too_a_python_migration_is_judged_by_what_it_changed(tmp_path):
    env = """
        import os, sqlalchemy
        from alembic import context
        url = os.environ["DATABASE_URL"].replace("mysql:", "mysql+pymysql:")
        with sqlalchemy.create_engine(url).begin() as connection:
            context.configure(connection=connection)
            context.run_migrations()
    """
    files = {
        "alembic.ini": "[alembic]\nscript_location = migrations\n",
        "migrations/env.py": env,
        "migrations/versions/1.py": revision(1, CREATES_TABLES),
    }
    shop = repository(tmp_path, ALEMBIC_CONFIG.replace('"postgres"', '"mysql"'), files)
    shop.write("migrations/versions/2.py", revision(2, "op.create_index('by_id', 'invoices', ['id'])"))
    shop.write("migrations/versions/3.py", revision(3, "op.execute('delete from notes where id = 1')"))
    shop.write("migrations/versions/4.py", revision(4, "op.execute('alter table orders add paid bool')"))
    shop.pytest("--seamkit-coverage").assert_outcomes(passed=1)
    assert shop.blockers() == [
        untouched("migrations/versions/2.py", "invoices"),
        untouched("migrations/versions/3.py", "notes"),
    ]


@pytest.mark.slow
def test_a_function_that_migrates_answers_for_its_tables_and_for_lines_that_never_ran(tmp_path):
    program = """
        import psycopg
        def run(url):
            with psycopg.connect(url) as db:
                db.execute("create table orders (id int); create table invoices (id int)")
    """
    config = CONFIG.replace('migrations = "migrations"', 'migrations = { call = "schema:run" }')
    config = config.replace('["migrations"]', '["schema.py", "migrations"]')
    shop = repository(tmp_path, config, {"schema.py": program})
    shop.append("schema.py", "        db.execute('alter table invoices add total int')\n")
    shop.write("migrations/forgotten.py", "def upgrade(db):\n    db.execute('drop table orders')\n")
    shop.pytest("--seamkit-coverage").assert_outcomes(passed=1)
    unseen, invoices = shop.blockers()
    assert unseen.startswith("ERR_GATE_COVERAGE_MISSING migrations/forgotten.py no server saw")
    assert invoices == untouched("schema.py", "invoices")
    shop.append("schema.py", "def unused():\n    return 1\n")
    shop.pytest("--seamkit-coverage").assert_outcomes(passed=1)
    assert shop.blockers()[1].startswith("ERR_INTEG_COVERAGE_GATE_FAILED schema.py:8 ")


DJANGO_MIGRATION = """
from django.db import migrations, models
class Migration(migrations.Migration):
    dependencies = {}
    operations = [{}]
"""


@pytest.mark.parametrize("in_a_step", [True, False])
@pytest.mark.slow
def test_djangos_migrations_are_judged_by_what_each_changed(tmp_path, in_a_step):
    create = (
        "migrations.CreateModel('{0}', [('id', models.AutoField(primary_key=True))], {{'db_table': '{0}'}})"
    )
    settings = "SECRET_KEY = 'x'\nINSTALLED_APPS = ['django.contrib.contenttypes', 'shop']\n"
    settings += "DATABASES = {'default': {'ENGINE': 'django.db.backends.postgresql', 'NAME': 'shop'}}\n"
    # Another process cannot be handed a router that is an object.
    settings += "" if in_a_step else "DATABASE_ROUTERS = [object()]\n"
    files = {
        "settings.py": settings,
        "shop/__init__.py": "",
        "shop/migrations/__init__.py": "",
        "shop/migrations/0001.py": DJANGO_MIGRATION.format(
            [], ", ".join(map(create.format, ["orders", "bills"]))
        ),
        "test_shop.py": "import pytest\npytestmark = pytest.mark.django_db\n" + reads("orders"),
    }
    config = CONFIG.replace('migrations = "migrations"', 'django = "default"').replace('["m', '["shop/m')
    config += '[tool.pytest.ini_options]\nDJANGO_SETTINGS_MODULE = "settings"\n'
    shop = repository(tmp_path, config, files)
    add = "migrations.AddField('{}', 'total', models.IntegerField(null=True))"
    shop.write("shop/migrations/0002.py", DJANGO_MIGRATION.format([("shop", "0001")], add.format("bills")))
    shop.write("shop/migrations/0003.py", DJANGO_MIGRATION.format([("shop", "0002")], add.format("orders")))
    shop.pytest("-pdjango", "--seamkit-coverage").assert_outcomes(passed=1)
    assert shop.blockers() == [untouched("shop/migrations/0002.py", "bills")]
