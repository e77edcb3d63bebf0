"""`seamkit rehearse` and the gate's rule, as a user meets them."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from seamkit import eventually
from seamkit.config.project import Project
from seamkit.gates.changes import Changes
from seamkit.gates.trees import changed_migrations
from support.gates import Repository

FAILS, DIVERGES, BLOCKS, BREAKS = (
    f"ERR_MIGRATION_{name}" for name in ("FAILS_ON_DATA", "DIVERGES", "BLOCKS_WRITES", "BREAKS_OLD_CODE")
)
NOTE = "INTEGRATION.REHEARSAL_NOTE"
SEAM = """
[[tool.seamkit.seams]]
paths = ["{}"]
service = "db"
risk = "high"
reason = "Money is recorded here"
"""
SERVICE = '[tool.seamkit.services.db]\ntype = "postgres"\n'
FOLDER = SERVICE + 'migrations = "migrations"\n' + SEAM.format("migrations")
FILES = {
    ".gitignore": "__pycache__/\n.coverage*\n",
    "migrations/1_start.sql": "create table payments (id serial primary key, amount int, memo text);\n",
    "test_payments.py": """
        def test_memo(db):
            db.execute("insert into payments (amount, memo) values (1, 'rent')")
            assert db.rows("select memo from payments") == [("rent",)]
    """,
}


@pytest.fixture
def make(tmp_path):
    repository = Repository(tmp_path / "shop", {})

    def make(config=FOLDER, files=FILES):
        repository.configure(config)
        for path, text in files.items():
            repository.write(path, text)
        repository.begin()
        return repository

    yield make
    repository.end_children()


def rehearse(repository, env=None):
    """The exit status, and by code the findings as lines of text."""
    result = repository.cli("rehearse", "--base", "main", "--format", "json", env=env)
    found = {}
    for finding in json.loads(result.stdout.str())["findings"]:
        line = "{path}:{line} {message}".format(**finding) + ("" if finding["blocks"] else " (warning)")
        found[finding["code"]] = f"{found.get(finding['code'], '')}\n{line}".strip()
    return result.ret, found


def contents(folder):
    return {
        path: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.rglob("*") if path.is_file()
    }


def test_one_rehearsal_finds_each_kind_of_harm_and_touches_nothing(make):
    wrong = "def test_always_wrong(db):\n    assert db.count('payments') == 7\n"
    shop = make(files=FILES | {"test_wrong.py": wrong})
    shop.append("migrations/1_start.sql", "alter table payments add nickname text;\n")
    shop.write("migrations/2_widen.sql", "-- Wider.\nalter table payments alter amount type bigint;\n")
    shop.write("migrations/3_rename.sql", "alter table payments rename memo to remark;\n")
    shop.write("migrations/4_currency.sql", "alter table payments add currency text not null;\n")
    shop.write("test_payments.py", "def test_nothing(): pass\n")
    os.utime(shop.root / ".gitignore", (1, 1))  # `git diff` would now refresh the index.
    before = contents(shop.root)
    status, found = rehearse(shop)
    assert (status, found.keys()) == (1, {FAILS, DIVERGES, BLOCKS, BREAKS})
    assert found[FAILS].startswith(
        "migrations/4_currency.sql:1 `alter table payments add currency text not null`"
    )
    assert found[DIVERGES].startswith("migrations/1_start.sql:0 column payments.nickname is missing after")
    assert found[BLOCKS].startswith(
        "migrations/2_widen.sql:2 `alter table payments alter amount type bigint`"
    )
    assert (
        "rewrites payments while writes to it wait for the ACCESS EXCLUSIVE lock. Add a new" in found[BLOCKS]
    )
    assert found[BREAKS].startswith("migrations/3_rename.sql:1 the base's test_payments.py::test_memo passed")
    assert "test_always_wrong" not in found[BREAKS]
    assert contents(shop.root) == before


def test_nothing_starts_without_a_changed_migration_or_a_configured_base(make, tmp_path):
    shop = make("")
    nowhere = {"SEAMKIT_STATE_DIR": tmp_path / "state"}
    shop.configure(FOLDER)
    status, found = rehearse(shop, nowhere)
    assert (status, found.keys()) == (0, {NOTE})
    assert "the base has no seamkit configuration" in found[NOTE]
    shop.commit()
    shop.append("test_payments.py", "x = 1\n")
    result = shop.cli("rehearse", "--base", "HEAD", env=nowhere)
    assert (result.ret, result.outlines[0][:24]) == (0, "No migration has changed")
    assert not (tmp_path / "state").exists()


@pytest.mark.parametrize(
    ("step", "path", "text", "counts"),
    [
        ('command = "alembic upgrade head"', "db/versions/b.py", "def upgrade(): pass", True),
        ('command = "alembic upgrade head"', "db/models.py", "x = 1", False),
        ('command = "dbmate up"', "db/changes/2.sql", "select 1", True),
        ('command = "knex migrate:latest"', "migrations/2.js", "up()", True),
        ('command = "python tool.py"', "tool.py", "x = 1", True),
        ('command = "python tool.py"', "tool.py", "import steps\nFOLDER = 'ddl'  # The same.\n", False),
        ('call = "tool:run"', "steps.py", "x = 1", True),
        ('call = "tool:run"', "ddl/2.txt", "select 1", True),
        ('call = "tool:run"', "shop.py", "x = 1", False),
        ('command = "make schema", inputs = ["schema"]', "schema/a.hcl", "table", True),
        ('path = "migrations"', "migrations/README.md", "Words", False),
        ('path = "migrations"', "other/migrations/1.sql", "select 1", False),
    ],
)
def test_which_files_count_as_migrations(make, step, path, text, counts):
    shop = make(f"{SERVICE}migrations = {{ {step} }}", {"tool.py": "import steps\nFOLDER = 'ddl'\n"})
    shop.write(path, text)
    changed = changed_migrations(Project.find(shop.root), Changes(shop.root, "main"))
    assert [service.files for service in changed] == ([[path]] if counts else [])


@pytest.mark.slow
def test_the_gate_rehearses_once_for_a_tree_and_takes_waivers(make):
    shop = make()
    shop.write("migrations/2_index.sql", "create index on payments (memo);\n")
    shop.pytest("--seamkit-coverage").assert_outcomes(passed=1)
    first = shop.cli("gate", "--base", "main", "--format", "github")
    assert first.ret == 1
    first.stdout.fnmatch_lines([f"::error file=*migrations/2_index.sql,line=1,title={BLOCKS}::*SHARE lock*"])
    assert "rehearsing" in first.stderr.str()
    report = shop.cli("report", "--base", "main")
    assert BLOCKS in (shop.root / ".seamkit" / "report.html").read_text()
    assert "rehearsing" not in report.stderr.str()
    assert shop.cli("gate", "--base", "main", "--update-baseline").ret == 0
    assert shop.blockers() == []
    (shop.root / "seamkit-baseline.json").unlink()
    waiver = {"code": BLOCKS, "paths": ["migrations/2_*"], "reason": "It has ten rows"}
    assert shop.cli("gate", "--base", "main", env={"SEAMKIT_WAIVERS": json.dumps([waiver])}).ret == 0
    shop.write(
        "migrations/3_index.sql", f"-- seamkit: allow {BLOCKS}: ten rows\ncreate index on payments (amount);"
    )
    shop.replace("pyproject.toml", '"high"', '"medium"')
    [warning] = [finding for finding in shop.findings() if finding.code == BLOCKS]
    assert (warning.path, warning.blocks) == ("migrations/2_index.sql", False)


@pytest.mark.slow
def test_a_base_that_cannot_run_is_a_finding_and_hides_no_other(make):
    shop = make(FOLDER.replace('"high"', '"low"'), FILES | {"conftest.py": "import a_package_that_is_gone\n"})
    shop.write("conftest.py", "")
    shop.write("migrations/2_currency.sql", "alter table payments add currency text not null;")
    status, found = rehearse(shop)
    assert (status, found.keys()) == (1, {FAILS, BREAKS})
    assert "cannot run in today's environment" in found[BREAKS]
    assert "a_package_that_is_gone" in found[BREAKS]
    assert "(warning)" not in found[BREAKS]


@pytest.mark.slow
def test_old_tests_get_old_code_and_only_those_of_other_tables_are_left_out(make, tmp_path):
    ran = tmp_path / "ran"
    files = FILES | {
        "migrations/0_notes.sql": "create table notes (n int);",
        "seed.sql": "create table made_by_the_seed (n int);",
        "src/queries.py": "MEMO = 'select memo from payments'\n",
        "test_payments.py": f"""
            import pathlib, pytest, queries

            @pytest.mark.seamkit(isolation="clone")
            def test_first(db):
                assert db.count("payments") == 0

            def test_memo(db):
                assert db.rows(queries.MEMO) == []

            def test_notes(db):
                pathlib.Path({str(ran)!r}).touch()
                assert db.count("notes") == 0
        """,
    }
    shop = make(FOLDER.replace("migrations =", 'seed = "seed.sql"\nmigrations ='), files)
    shop.variables["PYTHONPATH"] = shop.root / "src"
    shop.pytest("--seamkit-coverage").assert_outcomes(passed=3)
    ran.unlink()
    shop.write("migrations/2_rename.sql", "alter table payments rename memo to remark;")
    assert rehearse(shop)[1].keys() == {BREAKS}
    assert not ran.exists()
    shop.replace("src/queries.py", "memo", "remark")
    assert "test_memo" in rehearse(shop)[1][BREAKS]
    assert ran.exists()  # That run can no longer be shown to have had the base's code.


ALEMBIC = {
    "alembic.ini": "[alembic]\nscript_location = db\n",
    "db/env.py": """
        import os
        from alembic import context
        from sqlalchemy import create_engine

        url = os.environ["DATABASE_URL"].replace("postgresql:", "postgresql+psycopg:")
        with create_engine(url).begin() as connection:
            context.configure(connection=connection)
            context.run_migrations()
    """,
    "test_payments.py": FILES["test_payments.py"],
}


def revision(number, *lines):
    head = f"revision, down_revision = '{number}', {repr(str(number - 1)) if number > 1 else None}"
    return f"import sqlalchemy as sa\nfrom alembic import op\n{head}\ndef upgrade():\n    " + "\n    ".join(
        lines
    )


@pytest.mark.slow
def test_alembic_holds_one_revisions_lock_through_the_next(make):
    config = SERVICE + 'migrations = { command = "python -m alembic upgrade head" }\n' + SEAM.format("db")
    first = revision(1, f"op.execute({FILES['migrations/1_start.sql']!r})")
    shop = make(config, ALEMBIC | {"db/versions/a.py": first})
    shop.write("db/versions/b.py", revision(2, "op.add_column('payments', sa.Column('cents', sa.Integer))"))
    shop.write("db/versions/c.py", revision(3, "op.execute('update payments set cents = amount')"))
    status, found = rehearse(shop)
    assert (status, found.keys()) == (1, {BLOCKS})
    assert found[BLOCKS].startswith(
        "db/versions/c.py:5 `update payments set cents = amount` updates payments"
    )
    assert "which `ALTER TABLE payments ADD COLUMN cents INTEGER` took" in found[BLOCKS]


@pytest.mark.soak
@pytest.mark.parametrize(("guard", "expected"), [("", NOTE), ("if not exists", FAILS)])
def test_a_function_that_never_could_run_twice_is_not_blamed(make, guard, expected):
    code = f"""
        import psycopg

        def run(url):
            with psycopg.connect(url) as db:
                db.execute("create table {guard} notes (n int)")
    """
    shop = make(SERVICE + 'migrations = { call = "tool:run" }', {"tool.py": code})
    shop.append("tool.py", '        db.execute("create table notes (m int)")\n')
    assert rehearse(shop)[1].keys() == {expected}


def django_migration(after, operation):
    return (
        "from django.db import migrations, models\nclass Migration(migrations.Migration):\n"
        f"    dependencies = {[('shop', after)] if after else []}\n"
        f"    operations = [migrations.{operation}]\n"
    )


@pytest.mark.slow
def test_django_drops_the_default_that_old_code_would_need(make):
    config = """
        [tool.pytest.ini_options]
        DJANGO_SETTINGS_MODULE = "settings"
        addopts = "-p pytest_django.plugin"
    """
    fields = "[('id', models.AutoField(primary_key=True)), ('memo', models.TextField())]"
    files = {
        "settings.py": """
            INSTALLED_APPS = ["shop"]
            DATABASES = {"default": {"ENGINE": "django.db.backends.postgresql", "NAME": "shop"}}
        """,
        "shop/__init__.py": "",
        "shop/models.py": """
            from django.db import models

            class Payment(models.Model):
                memo = models.TextField()
        """,
        "shop/migrations/__init__.py": "",
        "shop/migrations/0001_start.py": django_migration("", f"CreateModel('Payment', {fields})"),
        "test_shop.py": """
            import pytest
            from shop.models import Payment

            @pytest.mark.django_db
            def test_create():
                assert Payment.objects.create(memo="rent").id == 1
        """,
    }
    shop = make(config + SERVICE.replace(".db]", ".ledger]") + 'django = "default"\n', files)
    field = "models.IntegerField(default=0, db_index=True)"
    shop.append("shop/models.py", f"    cents = {field}\n")
    shop.write(
        "shop/migrations/0002_cents.py",
        django_migration("0001_start", f"AddField('Payment', 'cents', {field})"),
    )
    status, found = rehearse(shop)
    assert (status, found.keys()) == (0, {BLOCKS, BREAKS})  # With no seam, both are warnings.
    assert found[BLOCKS].startswith("shop/migrations/0002_cents.py:0 `CREATE INDEX")
    assert "test_shop.py::test_create" in found[BREAKS]


@pytest.mark.slow
def test_mysql_has_all_but_the_locks(make):
    start = """
        create table owners (id int primary key auto_increment, kind enum('a', 'b'), data json not null);
        create table payments (id serial, amount int check (amount > 5 or amount = 1), memo text, day date,
            owner int, foreign key (owner) references owners (id));
    """
    shop = make(FOLDER.replace("postgres", "mysql"), FILES | {"migrations/1_start.sql": start})
    shop.append("migrations/1_start.sql", "alter table owners add nickname text;")
    shop.write("migrations/2_rename.sql", "alter table payments rename column memo to remark;")
    shop.write("migrations/3_born.sql", "alter table owners add born date not null;")
    status, found = rehearse(shop)
    assert (status, found.keys()) == (1, {FAILS, DIVERGES, BREAKS, NOTE})
    assert found[FAILS].startswith("migrations/3_born.sql:1")
    assert "column owners.nickname" in found[DIVERGES]
    [note] = found[NOTE].splitlines()
    assert "locks are not observed on MySQL" in note


@pytest.mark.slow
def test_a_killed_rehearsal_leaves_nothing(make, tmp_path):
    began = tmp_path / "began"
    hanging = f"""
        import os, pathlib, signal

        def test_hangs(db):
            pathlib.Path({str(began)!r}).write_text(f"{{os.getpid()}} {{os.getcwd()}}")
            signal.pause()
    """
    shop = make(files=FILES | {"test_payments.py": hanging})
    shop.write("migrations/2_more.sql", "alter table payments add more text;")
    before = contents(shop.root)
    child = shop.spawn([sys.executable, "-m", "seamkit", "rehearse", "--base", "main"])
    assert any("running the base's test_payments.py::test_hangs" in line for line in child.stdout)
    pid, copy = eventually(lambda: began.exists() and began.read_text().split(), timeout=60)
    child.send_signal(signal.SIGKILL)
    eventually(lambda: not Path(copy).exists() and not Path(f"/proc/{pid}/cwd").exists(), timeout=60)
    assert contents(shop.root) == before


@pytest.mark.soak
def test_the_example_takes_in_steps_what_it_refuses_at_once(tmp_path, request):

    checkout = Repository(tmp_path, {})
    for folder in ("examples/settlement", "contracts"):
        source = Path(__file__).parents[2] / folder
        shutil.copytree(source, tmp_path / folder, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    example = Repository(tmp_path / "examples" / "settlement", {})
    request.addfinalizer(example.end_children)
    for file in (example.root / "tests").glob("test_*.py"):
        if file.name != "test_outbox.py":
            file.unlink()
    checkout.begin()
    example.write("migrations/003_topic.sql", "alter table outbox add topic text not null;")
    example.write("migrations/004_index.sql", "create index outbox_topic on outbox (topic);")
    status, found = rehearse(example)
    assert (status, found.keys()) == (1, {FAILS, BLOCKS, BREAKS})
    example.write("migrations/003_topic.sql", "alter table outbox add topic text not null default 'settled';")
    example.write("migrations/004_index.sql", "create index concurrently outbox_topic on outbox (topic);")
    assert rehearse(example) == (0, {})
