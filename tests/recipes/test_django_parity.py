"""Django gives the same results with seamkit as with plain pytest-django, and migrates only once."""

import re
import secrets
import sys
from urllib.parse import urlsplit

import psycopg
import pytest

from support.bridge import bridge

pytestmark = pytest.mark.slow

PYTEST = '[tool.pytest.ini_options]\nDJANGO_SETTINGS_MODULE = "settings"\npythonpath = ["."]\n'
LATE = '[tool.seamkit.services.postgres]\ndjango = "default"\n'
EARLY = LATE + 'start = "eager"\nserver = "dedicated"\nexport.DB_PORT = "{port}"\n'
SHOP = {
    "settings.py": """
        import os

        def entry(name, engine="postgresql", **test):
            login = {key: os.getenv(f"DB_{key}", "") for key in ("HOST", "PORT", "USER", "PASSWORD")}
            name += os.getenv("DB_SUFFIX", "")
            return {"ENGINE": f"django.db.backends.{engine}", "NAME": name, **login, "TEST": test}

        SECRET_KEY = "x"
        INSTALLED_APPS = ["django.contrib.contenttypes", "shop"]
        DATABASES = {"default": entry("shop")}
    """,
    "manage.py": """
        import os
        from django.core.management import execute_from_command_line

        if __name__ == "__main__":
            os.environ["DJANGO_SETTINGS_MODULE"] = "settings"
            execute_from_command_line()
    """,
    "shop/__init__.py": "",
    "shop/models.py": """
        from django.db import models

        class Item(models.Model):
            id = models.AutoField(primary_key=True)
            name = models.CharField(max_length=40)
    """,
    "shop/migrations/__init__.py": "",
    "shop/migrations/0001_initial.py": """
        import os
        from django.db import migrations, models

        def tally(apps, editor):
            with open("runs.txt", "a") as file:
                print(editor.connection.alias, os.getenv("FLAVOUR"), file=file)

        class Migration(migrations.Migration):
            operations = [
                migrations.CreateModel(
                    "Item",
                    [("id", models.AutoField(primary_key=True)), ("name", models.CharField(max_length=40))],
                ),
                migrations.RunPython(tally),
            ]
    """,
}
HEAD = """
        import pytest
        from django.db import connection, connections
        from django.test import TestCase, TransactionTestCase
        from shop.models import Item

        def names(alias="default"):
            return sorted(Item.objects.using(alias).values_list("name", flat=True))
"""
STORES = """
        @pytest.mark.parametrize("run", [1, 2])
        @pytest.mark.django_db
        def test_an_item_is_stored(run):
            Item.objects.create(name="tea")
            assert names() == ["tea"]
"""
#: Each project has one test that fails, to show that the comparison tells outcomes apart.
FAILS = """
        @pytest.mark.django_db
        def test_fails():
            assert names() == ["nothing"]
"""

EVERYDAY = {
    "shop/fixtures/items.json": '[{"model": "shop.item", "fields": {"name": "tea"}}]',
    "shop/apps.py": """
        from django.apps import AppConfig
        from django.db import DatabaseError, connections
        from django.db.models.signals import post_migrate

        def only_once(using, **_):
            connections[using].cursor().execute("create table of_the_app (n int)")

        class Shop(AppConfig):
            name = "shop"

            def ready(self):
                post_migrate.connect(lambda **given: "plan" in given and only_once(**given), self, weak=False)
                is_a_server = __import__("multiprocessing").parent_process()
                for alias in () if is_a_server else ("archive", "default"):
                    try:
                        self.get_model("Item").objects.using(alias).create(name="written at the start")
                    except DatabaseError:
                        pass
    """,
    "conftest.py": """
        from django.db import connections
        from django.db.models.signals import post_migrate

        CALLS = []

        def add_a_table(app_config, using, plan=None, **_):
            if plan and app_config.label == "shop":
                CALLS.append(using)
                connections[using].cursor().execute("create table of_the_conftest (n int)")

        post_migrate.connect(add_a_table)
    """,
    "more_settings": """
        DATABASES |= {
            "replica": entry("replica", MIRROR="default"),
            "archive": entry("archive"),
            "archive_replica": entry("archive_replica", MIRROR="archive"),
            "same_but_for_tests": entry("shop", NAME=entry("another")["NAME"]),
        }
    """,
    "test_shop.py": HEAD
    + """
        import multiprocessing
        from conftest import CALLS

        @pytest.mark.django_db
        def test_each_receiver_was_called_once():
            assert {"of_the_app", "of_the_conftest"} <= set(connection.introspection.table_names())
            assert CALLS.count("default") == 1
            assert names() == []

        class TestFixtures(TransactionTestCase):
            databases = {"default", "archive"}
            fixtures = ["items"]

            @classmethod
            def setUpClass(cls):
                super().setUpClass()
                Item.objects.create(name="until the first flush")

            def test_1(self):
                assert (names(), names("archive")) == (["tea", "until the first flush"], ["tea"])

            def test_2(self):
                assert names() == names("archive") == ["tea"]

            test_3 = test_2

        @pytest.mark.django_db(transaction=True, databases="__all__", reset_sequences=True)
        def test_aliases():
            assert Item.objects.create(name="new").id == 1
            Item.objects.using("archive").create(name="old")
            assert (names("replica"), names("archive_replica")) == (["new"], ["old"])
            assert names("same_but_for_tests") == []

        def serve_as_channels_does():
            entry = connection.settings_dict
            connection.close()
            entry["NAME"] = entry["TEST"]["NAME"] or f"test_{entry['NAME']}"
            Item.objects.create(name="served")

        @pytest.mark.parametrize("method", ["fork", "spawn"])
        @pytest.mark.django_db(transaction=True)
        def test_a_live_server_in_another_process(method):
            connection.close()
            server = multiprocessing.get_context(method).Process(target=__import__("serve").serve)
            server.start(), server.join()
            assert names() == ["served"]
    """,
    "serve.py": """
        import django

        def serve():
            django.setup()
            __import__("test_shop").serve_as_channels_does()
    """,
}
EVERYDAY["more_settings"] += """
        DATABASES["default"]["TEST"]["NAME"] = entry("for_tests")["NAME"]
        DATABASES["same_but_for_tests"]["TEST"]["DEPENDENCIES"] = []
"""
PRE_MIGRATE = {
    "conftest.py": """
        import pytest
        from django.db import connections
        from django.db.models.signals import pre_migrate

        TABLES_AT_FIRST = []

        @pytest.fixture(scope="session")
        def django_db_modify_db_settings():
            look = lambda using, **_: TABLES_AT_FIRST.append(connections[using].introspection.table_names())
            pre_migrate.connect(look, weak=False)
    """,
    "test_shop.py": HEAD
    + """
        from conftest import TABLES_AT_FIRST

        def test_the_receiver_came_before_the_tables(db):
            assert "shop_item" not in TABLES_AT_FIRST[0]
    """,
}
NEEDS_A_FIXTURE = {
    "conftest.py": """
        import builtins, pytest

        @pytest.fixture(scope="session")
        def django_db_modify_db_settings():
            builtins.PREPARED = True
    """,
    "shop/migrations/0002_late.py": """
        from django.db import migrations

        class Migration(migrations.Migration):
            dependencies = [("shop", "0001_initial")]
            operations = [migrations.RunPython(lambda *_: PREPARED)]
    """,
    "test_shop.py": HEAD + STORES,
}
HOOK = {
    "conftest.py": """
        import os

        def pytest_configure():
            os.environ["FLAVOUR"] = "plum"
    """,
    "test_shop.py": HEAD
    + """
        def test_the_migration_saw_the_variable(db):
            assert "None" not in open("runs.txt").read()
    """,
}
QUERY_IN_A_HOOK = {
    "conftest.py": """
        from contextlib import suppress
        from django.db import DatabaseError, connection
        from pytest_django.plugin import blocking_manager_key

        def pytest_sessionstart(session):
            with session.config.stash[blocking_manager_key].unblock(), suppress(DatabaseError):
                connection.cursor().execute("select 1")
    """,
    "test_shop.py": HEAD
    + """
        from django.apps.registry import Apps

        def test_another_registry_is_no_start_of_django(db):
            Item.objects.create(name="tea")
            Apps()
            assert names() == ["tea"]
    """,
}
ENCODING = {
    "more_settings": 'DATABASES["default"] = entry("shop", CHARSET="SQL_ASCII", TEMPLATE="template0")',
    "test_shop.py": HEAD
    + """
        def test_the_encoding(db):
            cursor = connection.cursor()
            cursor.execute("show server_encoding")
            assert cursor.fetchone() == ("SQL_ASCII",)
    """,
}
COLLATION = {
    "more_settings": """
        __import__("pymysql").install_as_MySQLdb()
        DATABASES["default"] = entry("shop", "mysql", CHARSET="utf8mb4", COLLATION="utf8mb4_bin")
    """,
    "test_shop.py": HEAD
    + """
        def test_case_matters(db):
            Item.objects.create(name="Tea")
            assert not Item.objects.filter(name="tea").exists()
    """,
}


def write(project, files):
    for name, text in (SHOP | files).items():
        project.write(name, text)
    with (project.root / "settings.py").open("a") as settings:
        if "more_settings" in files:
            settings.write((project.root / "more_settings").read_text())
        settings.write(f"\n# {secrets.token_hex()}: no earlier template fits")


def outcomes(result):
    return sorted(re.findall(r"(?m)^(PASSED|FAILED|ERROR) (\S+)", result.stdout.str()))


@pytest.mark.parametrize(
    ("files", "table", "passed"),
    [
        pytest.param(EVERYDAY, LATE, 7, id="everyday-late"),
        pytest.param(EVERYDAY, EARLY, 7, id="everyday-early"),
        pytest.param(PRE_MIGRATE, EARLY, 1, id="pre_migrate"),
        pytest.param(NEEDS_A_FIXTURE, LATE, 2, id="needs-a-fixture-late"),
        pytest.param(NEEDS_A_FIXTURE, EARLY, 2, id="needs-a-fixture-early", marks=pytest.mark.soak),
        pytest.param(HOOK, EARLY, 1, id="hook"),
        pytest.param(QUERY_IN_A_HOOK, LATE, 1, id="query-in-a-hook"),
        pytest.param(ENCODING, LATE, 1, id="encoding"),
        pytest.param(COLLATION, LATE.replace("postgres", "mysql"), 1, id="collation"),
        pytest.param(
            NEEDS_A_FIXTURE | {"more_settings": COLLATION["more_settings"]},
            EARLY.replace("postgres", "mysql"),
            2,
            id="needs-a-fixture-mysql",
            marks=pytest.mark.soak,
        ),
    ],
)
def test_the_results_are_those_of_plain_pytest_django(project, servers, files, table, passed):
    write(project, files | {"test_shop.py": files["test_shop.py"].rstrip() + "\n" + FAILS})
    url = urlsplit(servers("mysql" if "mysql" in table else "postgres").url)
    login = {
        "DB_HOST": url.hostname,
        "DB_PORT": url.port,
        "DB_USER": url.username,
        "DB_PASSWORD": url.password,
    }
    project.configure(PYTEST)
    plain = project.pytest("-pdjango", "-rA", env=login | {"DB_SUFFIX": secrets.token_hex(4)})
    plain.assert_outcomes(passed=passed, failed=1)

    project.configure(PYTEST + table)

    assert outcomes(project.pytest("-pdjango", "-rA")) == outcomes(plain)


SETS_THE_MODULE = """
    import os, django
    os.environ["DJANGO_SETTINGS_MODULE"] = "settings"
    django.setup()
"""
CONNECTS = """
    import os, psycopg
    os.environ["FLAVOUR"] = "plum"
    psycopg.connect(os.environ["DATABASE_URL"]).close()
"""


@pytest.mark.parametrize(
    ("config", "conftest", "flavour"),
    [
        pytest.param(
            PYTEST + EARLY + 'local_port = 25432\nexport.DATABASE_URL = "{url}"', CONNECTS, "plum", id="port"
        ),
        pytest.param(
            LATE + 'start = "eager"\nexport.DB_PORT = "{port}"', SETS_THE_MODULE, "None", id="conftest"
        ),
    ],
)
def test_a_service_that_starts_before_django_migrates_once(project, config, conftest, flavour):
    write(project, {"conftest.py": conftest, "test_shop.py": HEAD + STORES})
    project.configure(config)

    for arguments in (["-n2"], ["--reuse-db"]):
        project.pytest("-pdjango", *arguments).assert_outcomes(passed=2)

    assert (project.root / "runs.txt").read_text() == f"default {flavour}\n"


GUESTS = {
    "more_settings": 'DATABASES |= {name: entry(name) for name in ("archive", "meddler", "broken")}',
    "shop/migrations/0002_rows.py": """
        from contextlib import suppress
        from django.db import DatabaseError, migrations

        def add_rows(apps, editor):
            alias, items = editor.connection.alias, apps.get_model("shop", "Item").objects
            assert alias != "broken"
            items.using(alias).create(name="migrated")
            if alias == "meddler":
                with suppress(DatabaseError):
                    items.using("default").create(name="meddled")

        class Migration(migrations.Migration):
            dependencies = [("shop", "0001_initial")]
            operations = [migrations.RunPython(add_rows)]
    """,
    "test_shop.py": HEAD
    + """
        @pytest.mark.parametrize("run", [1, 2])
        @pytest.mark.django_db(transaction=True, databases=["default", "archive"])
        def test_archive(run):
            Item.objects.using("archive").create(name="old")
            assert (names(), names("archive")) == (["migrated"], ["migrated", "old"])

        @pytest.mark.django_db(databases=["default", "meddler"])
        def test_meddler():
            assert (names(), names("meddler")) == (["meddled", "migrated"], ["migrated"])
    """,
}


def test_a_dedicated_servers_template_holds_the_other_aliases_that_migrate_on_their_own(project):
    write(project, GUESTS)
    project.configure(PYTEST + EARLY)
    runs = project.root / "runs.txt"

    def migrated_for(selection, passed):
        runs.write_text("")
        project.pytest("-pdjango", "-k", selection).assert_outcomes(passed=passed)
        return runs.read_text().split()[::2]

    assert migrated_for("archive", 2) == ["default", "archive", "meddler", "broken"]
    assert migrated_for("archive", 2) == []
    assert migrated_for("meddler", 1) == ["meddler"]

    # A change that the template's program cannot have seen.
    changed = """
        connections["archive"].settings_dict["TEST"]["MIGRATE"] = False

        @pytest.mark.django_db(databases=["default", "archive"])
        def test_unmigrated():
            assert names("archive") == []
    """
    project.write("test_shop.py", HEAD + changed)
    assert migrated_for("unmigrated", 1) == []


def test_a_query_at_the_start_gets_an_operational_error_where_no_test_runs(project):
    apps = EVERYDAY["shop/apps.py"].replace("pass", "print(__import__('sys').exc_info()[0])")
    write(project, EVERYDAY | {"shop/apps.py": apps})
    project.configure(PYTEST + LATE)

    result = project.pytest("-pdjango", "--collect-only", "-s")

    assert (result.ret, result.stdout.str().count("django.db.utils.OperationalError")) == (0, 2)


def test_a_receiver_that_the_template_missed_is_called_late_and_reported(project):
    files = {"helper.py": PRE_MIGRATE["conftest.py"], "conftest.py": "from helper import *"}
    write(project, files | {"test_shop.py": PRE_MIGRATE["test_shop.py"].replace(" not in ", " in ")})
    project.configure(PYTEST + LATE)

    result = project.pytest("-pdjango")

    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["*the template was migrated before tests changed the receivers*"])


UNITTEST = """
        class First(TransactionTestCase):
            databases = "__all__"

            def test_aliases(self):
                Item.objects.create(name="new")
                assert (names("replica"), names("archive")) == (["new"], [])

        class Second(First):
            pass
"""


@pytest.mark.parametrize(("kind", "server"), [("postgres", "dedicated"), ("mysql", "shared")])
def test_manage_py_test_runs_sealed_and_in_parallel(project, kind, server):
    settings = EVERYDAY["more_settings"]
    if kind == "mysql":
        settings += """
        __import__("pymysql").install_as_MySQLdb()
        DATABASES = {alias: {**old, "ENGINE": "django.db.backends.mysql"} for alias, old in DATABASES.items()}
        """
    write(project, {"more_settings": settings, "test_shop.py": HEAD + UNITTEST})
    project.configure(LATE.replace("postgres", kind) + f'server = "{server}"')

    result = project.cli("run", "--sealed", "--", sys.executable, "manage.py", "test", "--parallel=2")

    assert result.ret == 0
    result.stderr.fnmatch_lines(["Cloning test database*", "Ran 2 tests*"])


def test_manage_py_test_leaves_the_test_database_of_a_bridged_server_alone(project, servers):
    server, name = servers("postgres"), f"mine_{secrets.token_hex(4)}"
    settings = f'DATABASES["default"]["TEST"]["NAME"] = "{name}"'
    test = """
        class Only(TestCase):
            def test_empty(self):
                assert not names()
    """
    write(project, {"more_settings": settings, "test_shop.py": HEAD + test})
    project.configure(LATE)
    with psycopg.connect(server.url, autocommit=True) as connection:
        connection.execute(f"create database {name}")

        command = [sys.executable, "manage.py", "test", "--noinput"]
        result = project.cli("run", "--", *command, env=bridge("postgres", server))

        connection.execute(f"drop database {name}")  # It fails if Django has dropped it.
    assert result.ret == 0
